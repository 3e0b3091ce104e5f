//! `StringNormalizer`, which drops stop words and changes case.

use std::collections::HashSet;

use millrace_ir::heap;
use millrace_ir::{DType, Dim, Error, Result, Shape, Tensor, Text, ensure, show_shape};

use super::utf8;
use crate::pointwise::Built;
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types};

#[derive(Clone, Copy, PartialEq)]
enum Case {
    Kept,
    Lower,
    Upper,
}

pub(super) struct StringNormalizer {
    case: Case,
    /// The case in which stop words are held and compared.
    compared: Case,
    stop_words: HashSet<Text>,
    /// Whether the locale knows the case of ASCII letters only.
    ascii: bool,
}

impl StringNormalizer {
    pub fn build(attributes: &mut Attributes<'_>) -> Built {
        let locale = attributes.text("locale")?.unwrap_or_default();
        // These are the languages in which one letter maps to another than it does elsewhere.
        if ["tr", "az"].contains(&locale.split(['_', '-', '.']).next().unwrap_or_default()) {
            return Err(Error::unsupported(format!("locale '{locale}' is not supported")));
        }
        let cases = [("NONE", Case::Kept), ("LOWER", Case::Lower), ("UPPER", Case::Upper)];
        let mut this = Self {
            case: attributes.choice("case_change_action", &cases)?,
            compared: if attributes.flag("is_case_sensitive", false)? { Case::Kept } else { Case::Lower },
            stop_words: HashSet::new(),
            ascii: matches!(locale, "C" | "POSIX"),
        };
        let stop_words = attributes.texts("stopwords")?.unwrap_or_default();
        this.stop_words = stop_words.iter().map(|word| this.in_case(word, this.compared)).collect::<Result<_>>()?;
        Ok(Box::new(this))
    }

    /// Maps letter to letter, as C's locales do, so `ß` stays as it is.
    fn in_case(&self, text: &Text, case: Case) -> Result<Text> {
        let change = |letter: char| match case {
            _ if self.ascii && !letter.is_ascii() => None,
            Case::Upper => Some(letter.to_uppercase()).filter(|upper| upper.len() == 1)?.next(),
            _ => letter.to_lowercase().next(),
        };
        Ok(match case {
            Case::Kept => text.clone(),
            _ => utf8(text)?.chars().map(|letter| change(letter).unwrap_or(letter)).collect::<String>().into(),
        })
    }
}

impl Operator for StringNormalizer {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        Ok(vec![operands.exactly(0, DType::Text)?])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let shape = operands.shape(0)?;
        let is_row = shape.len() == 1 || (shape.len() == 2 && !shape[0].differs(&Dim::ONE));
        ensure!(is_row, "input 0 has shape {}, but must be a list or one row", show_shape(shape));
        Ok(vec![[&vec![Dim::ONE; shape.len() - 1][..], &[Dim::Unknown]].concat()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (input, mut kept) = (operands.get(0)?, Vec::new());
        results[0].admit(DType::U8, &[input.data::<Text>().iter().map(Text::len).sum()])?;
        for text in input.data::<Text>() {
            heap::reserve(4 * text.len());
            if self.stop_words.is_empty() || !self.stop_words.contains(&self.in_case(text, self.compared)?) {
                heap::push(&mut kept, self.in_case(text, self.case)?);
            }
        }
        kept.resize(kept.len().max(1), Text::new());
        results[0].set(Tensor::from_texts([&input.shape[..input.rank() - 1], &[kept.len()]].concat(), kept)?)
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::{Op, Text};

    use crate::testing::*;

    #[test]
    fn stop_words_go_and_case_changes() {
        let op = |action| {
            Op::new("StringNormalizer").with("case_change_action", action).with("stopwords", vec![Text::from("Él")])
        };
        let row = |text| words(text).reshaped(vec![1, 1]).unwrap();
        check([
            case(op("NONE"), [words("éL Maß")]).gives([words("Maß")]),
            case(op("UPPER").with("is_case_sensitive", 1), [words("él Él Maß")]).gives([words("ÉL MAß")]),
            case(op("LOWER").with("locale", "C"), [words("ÉL ÀB")]).gives([words("Àb")]),
            case(op("LOWER"), [row("él")]).gives([row("")]),
            case(op("LOWER"), [words("a b").reshaped(vec![2, 1]).unwrap()]).fails("a list or one row"),
            case(op("LOWER").with("locale", "tr_TR.UTF-8"), [words("I")]).fails("locale 'tr_TR.UTF-8'"),
        ]);
    }
}
