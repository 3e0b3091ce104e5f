//! `com.microsoft.Tokenizer`, which cuts strings into words or characters for scikit-learn's vectorisers.

use std::ops::Range;

use millrace_ir::heap::{self, Collect};
use millrace_ir::{DType, Dim, Result, Shape, Text, bail, ensure, show_shape};

use super::pattern::{Longest, Searcher};
use super::utf8;
use crate::pace::Pace;
use crate::pointwise::Built;
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types};

const MOST_SEPARATORS: usize = 256;
/// What `mark` puts before and after each string's tokens.
const MARKS: [Text; 2] = [Text::from_static(b"\x02"), Text::from_static(b"\x03")];

enum Mode {
    Characters,
    /// Each cuts the pieces that those before it left.
    Separators(Vec<Longest>),
    Matches(Box<Longest>),
}

pub(crate) struct Tokenizer {
    mode: Mode,
    marks: bool,
    pad: Text,
    fewest_characters: usize,
}

/// A piece of a string, after that string's position.
type Piece<'a> = (usize, &'a str);

impl Tokenizer {
    pub fn build(attributes: &mut Attributes<'_>) -> Built {
        let marks = attributes.required("mark", Attributes::int)? != 0;
        let pad = Text::copy_from_slice(attributes.required("pad_value", Attributes::text)?.as_bytes());
        let fewest_characters = attributes.required("mincharnum", Attributes::count)?;
        let mode = match (attributes.texts("separators")?.as_deref(), attributes.text("tokenexp")?) {
            (Some([only]), _) if only.is_empty() => Mode::Characters,
            (Some(separators), _) => {
                let count = separators.len();
                let fits = (1..=MOST_SEPARATORS).contains(&count);
                ensure!(fits, "attribute 'separators' has {count} patterns, but must have 1 to {MOST_SEPARATORS}");
                let compile = |pattern: &Text| Longest::new("separators", utf8(pattern)?);
                Mode::Separators(separators.iter().map(compile).collect::<Result<_>>()?)
            }
            (None, Some(".")) => Mode::Characters,
            (None, None | Some("")) => bail!("Tokenizer needs attribute 'separators' or 'tokenexp'"),
            (None, Some(pattern)) => Mode::Matches(Box::new(Longest::new("tokenexp", pattern)?)),
        };
        let is_possible = fewest_characters == 1 || !matches!(mode, Mode::Characters);
        ensure!(is_possible, "attribute 'mincharnum' is {fewest_characters}, but each token is one character");
        Ok(Box::new(Self { mode, marks, pad, fewest_characters }))
    }

    fn is_long_enough(&self, token: &str) -> bool {
        token.chars().nth(self.fewest_characters - 1).is_some()
    }

    fn tokens<'a>(&self, mut pieces: Vec<Piece<'a>>, pace: &mut Pace<'_>) -> Result<Vec<Piece<'a>>> {
        match &self.mode {
            Mode::Characters => {
                let characters = |(row, text): Piece<'a>| text.split_inclusive(|_| true).map(move |it| (row, it));
                let paced = pieces.into_iter().flat_map(characters).map(|token| pace.spend(16).map(|()| token));
                paced.try_collect_reserved()
            }
            Mode::Matches(pattern) => self.matches(&pieces, pattern.searcher(), pace),
            Mode::Separators(separators) => {
                for separator in separators {
                    pieces = self.split(&pieces, separator.searcher(), pace)?;
                }
                Ok(pieces)
            }
        }
    }

    fn matches<'a>(
        &self,
        texts: &[Piece<'a>],
        mut pattern: Searcher<'_>,
        pace: &mut Pace<'_>,
    ) -> Result<Vec<Piece<'a>>> {
        let mut tokens = Vec::new();
        for &(row, text) in texts {
            let mut from = 0;
            while let Some(Range { start, end }) = pattern.find(text, from, pace)? {
                // A longer match may start inside one that is too short.
                from = after_character(text, start);
                if self.is_long_enough(&text[start..end]) {
                    heap::push(&mut tokens, (row, &text[start..end]));
                    from = end;
                }
            }
        }
        Ok(tokens)
    }

    fn split<'a>(
        &self,
        texts: &[Piece<'a>],
        mut separator: Searcher<'_>,
        pace: &mut Pace<'_>,
    ) -> Result<Vec<Piece<'a>>> {
        let mut tokens = Vec::new();
        for &(row, text) in texts {
            let mut from = 0;
            while from < text.len() {
                let Range { start, end } = separator.find(text, from, pace)?.unwrap_or(text.len()..text.len());
                if self.is_long_enough(&text[from..start]) {
                    heap::push(&mut tokens, (row, &text[from..start]));
                }
                // As in ONNX Runtime, an empty separator takes the character after it.
                from = if start < end { end } else { after_character(text, start) };
            }
        }
        Ok(tokens)
    }
}

/// At the end of the text, this is beyond it.
fn after_character(text: &str, at: usize) -> usize {
    at + text[at..].chars().next().map_or(1, char::len_utf8)
}

impl Operator for Tokenizer {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        Ok(vec![operands.exactly(0, DType::Text)?])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let shape = operands.shape(0)?;
        ensure!(matches!(shape.len(), 1 | 2), "input 0 has shape {}, but must have 1 or 2 axes", show_shape(shape));
        Ok(vec![[shape, &[Dim::Unknown]].concat()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (shape, texts, mut pace) = (operands.get(0)?.shape, operands.get(0)?.data::<Text>(), Pace::new(operands));
        // Copies of one long string share its characters, but their tokens will not.
        results[0].admit(DType::U8, &[texts.iter().map(Text::len).sum()])?;
        let texts = texts.iter().enumerate().map(|(row, text)| utf8(text).map(|text| (row, text)));
        let tokens = self.tokens(texts.try_collect_reserved()?, &mut pace)?;
        let rows = || tokens.chunk_by(|one, next| one.0 == next.0);
        // If no string has a token, none has marks.
        let width = rows().map(|row| row.len() + 2 * usize::from(self.marks)).max().unwrap_or(0);
        results[0].set_shape(&[shape, &[width]].concat())?;

        let ([opening, closing], mut rows) = (MARKS.map(|mark| self.marks.then_some(mark)), rows().peekable());
        for (index, into) in results[0].data::<Text>()?.chunks_mut(width.max(1)).enumerate() {
            pace.spend(64 * width)?;
            let row = rows.next_if(|row| row[0].0 == index).unwrap_or_default();
            let copies = row.iter().map(|(_, token)| Text::from(heap::copied(token.as_bytes())));
            let mut marked = opening.clone().into_iter().chain(copies).chain(closing.clone());
            into.fill_with(|| marked.next().unwrap_or_else(|| self.pad.clone()));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::{Op, Tensor, Text};

    use crate::pointwise::tests::texts;
    use crate::testing::*;

    fn op() -> Op {
        crate::microsoft::op("Tokenizer").with("mark", 0).with("mincharnum", 1).with("pad_value", "#")
    }

    fn separated(separators: &[&'static str]) -> Op {
        op().with("separators", Vec::from_iter(separators.iter().map(|it| Text::from(*it))))
    }

    fn table(shape: &[usize], tokens: &'static str) -> [Tensor; 1] {
        [words(tokens).reshaped(shape.to_vec()).unwrap()]
    }

    #[test]
    fn tokens_are_the_longest_matches() {
        let matching = |pattern| op().with("tokenexp", pattern);
        check([
            case(matching(r"\w+"), [texts(&["a grün", "", "b"])]).gives(table(&[3, 3], "a gr n # # # b # #")),
            case(matching("a|ab|b+?"), [words("abbba")]).gives(table(&[1, 3], "ab bb a")),
            case(matching("ab|bcd").with("mincharnum", 3), [words("abcd")]).gives(table(&[1, 1], "bcd")),
            case(matching("^a|b*"), [words("aaéb")]).gives(table(&[1, 2], "a b")),
            case(matching(".").with("mark", 1), table(&[1, 2], "é\n "))
                .gives(table(&[1, 2, 4], "\x02 é \n \x03 \x02 \x03 # #")),
            case(matching("x").with("mark", 1), [words("a b")]).gives([texts(&[]).reshaped(vec![2, 0]).unwrap()]),
        ]);
    }

    #[test]
    fn separators_cut_in_turn() {
        check([
            case(separated(&[",", "^a"]), [words("ab,ac,,a")]).gives(table(&[1, 2], "b c")),
            case(separated(&["-|->"]).with("mincharnum", 2), [words("é->éé-abc")]).gives(table(&[1, 2], "éé abc")),
            case(separated(&[""]), [words("aé b")]).gives(table(&[2, 2], "a é b #")),
            case(separated(&[r"\b"]), [words("ab")]).gives(table(&[1, 1], "b")),
        ]);
    }

    #[test]
    fn faults_are_named() {
        check([
            case(op(), [words("a")]).fails("'separators' or 'tokenexp'"),
            case(separated(&[]), [words("a")]).fails("has 0 patterns"),
            case(separated(&["("]), [words("a")]).fails("'separators' cannot be used"),
            case(separated(&[""]).with("mincharnum", 2), [words("a")]).fails("one character"),
            case(separated(&[" "]), table(&[1, 1, 1], "a")).fails("1 or 2 axes"),
            case(separated(&[" "]), [Tensor::vector(vec![Text::from_static(&[255])])]).fails("not UTF-8"),
        ]);
    }
}
