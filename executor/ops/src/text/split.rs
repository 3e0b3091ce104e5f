//! `StringSplit`.

use millrace_ir::heap::{self, Collect};
use millrace_ir::{DType, Dim, Result, Shape, Tensor, Text};

use super::utf8;
use crate::pointwise::Built;
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types};

pub(super) struct StringSplit {
    /// Empty for runs of white space.
    delimiter: String,
    most_splits: usize,
}

impl StringSplit {
    pub fn build(attributes: &mut Attributes<'_>) -> Built {
        let delimiter = attributes.text("delimiter")?.unwrap_or_default().to_owned();
        let most_splits = attributes.int("maxsplit")?.and_then(|most| most.try_into().ok()).unwrap_or(usize::MAX);
        Ok(Box::new(Self { delimiter, most_splits }))
    }

    fn pieces<'a>(&'a self, text: &'a str) -> impl Iterator<Item = &'a str> {
        let on_space = self.delimiter.is_empty();
        let mut rest = Some(if on_space { text.trim() } else { text }).filter(|text| !(on_space && text.is_empty()));
        (0..).map_while(move |splits| {
            let text = rest.take()?;
            let halves = match on_space {
                _ if splits == self.most_splits => None,
                true => text.split_once(char::is_whitespace).map(|(piece, after)| (piece, after.trim_start())),
                false => text.split_once(&self.delimiter),
            };
            rest = halves.map(|halves| halves.1);
            Some(halves.map_or(text, |halves| halves.0))
        })
    }
}

impl Operator for StringSplit {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        operands.exactly(0, DType::Text).map(|_| vec![DType::Text, DType::I64])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let shape = operands.shape(0)?;
        Ok(vec![[shape, &[Dim::Unknown]].concat(), shape.to_vec()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (shape, texts) = (operands.get(0)?.shape, operands.get(0)?.data::<Text>());
        // Copies of one long string share its characters, but their pieces will not.
        results[0].admit(DType::U8, &[texts.iter().map(Text::len).sum()])?;
        let count = |text: &Text| Ok(self.pieces(utf8(text)?).count() as i64);
        let counts = texts.iter().map(count).try_collect_reserved()?;
        let width = counts.iter().copied().max().unwrap_or(0) as usize;
        results[0].set_shape(&[shape, &[width]].concat())?;
        for (row, text) in results[0].data::<Text>()?.chunks_mut(width.max(1)).zip(texts) {
            row.fill(Text::new());
            let pieces = self.pieces(utf8(text)?).map(|piece| Text::from(heap::copied(piece.as_bytes())));
            row.iter_mut().zip(pieces).for_each(|(to, piece)| *to = piece);
        }
        let Some(result) = results.get_mut(1) else { return Ok(()) };
        result.set(Tensor::from_vec(shape.to_vec(), counts))
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::{Op, Tensor, Text};

    use crate::pointwise::tests::texts;
    use crate::testing::*;

    #[test]
    fn rows_are_padded_to_the_longest() {
        let op = || Op::new("StringSplit");
        let rows = |pieces: &[&'static str], counts: &[i64]| {
            let width = pieces.len() / counts.len().max(1);
            [texts(pieces).reshaped(vec![counts.len(), width]).unwrap(), list(counts)]
        };
        check([
            case(op(), [texts(&[" a \t é ", "  "])]).gives(rows(&["a", "é", "", ""], &[2, 0])),
            case(op().with("maxsplit", 1), [texts(&["a  b c "])]).gives(rows(&["a", "b c"], &[2])),
            case(op().with("delimiter", "--"), [texts(&["--a---", "b"])])
                .gives(rows(&["", "a", "-", "b", "", ""], &[3, 1])),
            case(op().with("delimiter", ",").with("maxsplit", 0), [texts(&["a,b"])]).gives(rows(&["a,b"], &[1])),
            case(op(), [texts(&[])]).gives(rows(&[], &[])),
            case(op(), [Tensor::scalar(Text::from_static(&[255]))]).fails("not UTF-8"),
        ]);
    }
}
