//! `millrace.Tokenize`, which turns texts into a model's tokens with its version's tokeniser.

use std::sync::Arc;

use millrace_ir::heap::{self, Collect};
use millrace_ir::{DType, Dim, Error, ErrorKind, Op, Result, Shape, Text, ensure, show_shape};
use millrace_media::{Cut, Encoded, Fitted, Length, Side, Tokenizer};

use crate::composite::composite;
use crate::pace::Pace;
use crate::pointwise::Built;
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types};

/// For a tokeniser whose files state no limit.
const DEFAULT_MAX_TOKENS: usize = 512;
/// One text cannot be interrupted, and the limit bounds how much of it is read.
const MOST_TOKENS: usize = 1 << 17;
/// Tokenising a byte takes about as long as this many arithmetic operations.
const BYTE_WORK: usize = 512;
/// The ids, the mask and the types.
const PLANES: usize = 3;

/// The results are planes of one tensor, so that the compiler knows them to be of one length.
pub(super) fn build(attributes: &mut Attributes<'_>) -> Built {
    let types = Tokens::build(attributes)?;
    let stacked = Op { attributes: attributes.op().attributes.clone(), ..Op::fused("Tokens") };
    composite(
        move |operands| types.types(operands).map(|_| vec![DType::I64; PLANES]),
        move |trace| {
            let planes = trace.apply(stacked.clone(), [trace.optional(0), trace.optional(1)])?;
            (0..PLANES as i64).map(|plane| planes.at(0, plane)).collect()
        },
    )
}

/// Gives `[PLANES, texts, longest]`.
pub(super) struct Tokens {
    tokenizer: Arc<Tokenizer>,
    length: Length,
}

impl Tokens {
    pub fn build(attributes: &mut Attributes<'_>) -> Built {
        let chosen = attributes.count("max_input_tokens")?;
        let most = chosen.unwrap_or(0);
        ensure!(most <= MOST_TOKENS, "attribute 'max_input_tokens' is {most}, and the limit is {MOST_TOKENS}");
        let cut = if attributes.flag("truncate", false)? { Cut::Longer } else { Cut::Nothing };
        let omits_special_tokens = !attributes.flag("add_special_tokens", true)?;
        let tokenizer = attributes.files()?.parsed(|files| {
            heap::reserve(Tokenizer::READING_BYTES * files.values().map(Text::len).sum::<usize>());
            Tokenizer::read(files, false)
        })?;
        let most = chosen.or(tokenizer.max_tokens()).unwrap_or(DEFAULT_MAX_TOKENS).min(MOST_TOKENS);
        Ok(Box::new(Self { tokenizer, length: Length { most, cut, omits_special_tokens, ..Length::default() } }))
    }

    fn encode(&self, first: &[u8], second: Option<&[u8]>, pace: &mut Pace<'_>) -> Result<Encoded> {
        let refusal = |message| Error::new(ErrorKind::InvalidRequest, message);
        let utf8 = |bytes| str::from_utf8(bytes).map_err(|error| refusal(format!("it is not UTF-8: {error}")));
        let text = millrace_media::Text { first: utf8(first)?, second: second.map(utf8).transpose()? };
        let (mut length, parts) = (self.length, || [text.first].into_iter().chain(text.second));
        loop {
            pace.spend(BYTE_WORK.saturating_mul(parts().map(|part| part.len() + 8).sum()))?;
            heap::reserve(parts().map(|part| self.tokenizer.working_bytes(part, length)).sum());
            match self.tokenizer.encode(text, length)? {
                Fitted::Fits(encoded) => return Ok(Encoded { sources: Vec::new(), ..encoded }),
                Fitted::TooLong { tokens, is_exact } => {
                    let (over, most) = (if is_exact { "" } else { "over " }, length.most);
                    let remedy = match length.cut {
                        Cut::Nothing => "shorten it, or give the node the attribute truncate to have it cut",
                        _ => "the special tokens leave no room",
                    };
                    return Err(refusal(format!("it has {over}{tokens} tokens, and the limit is {most}; {remedy}")));
                }
                Fitted::Unread { bytes } => {
                    let unread =
                        || format!("it has few tokens in its first {bytes} bytes, and no more of a text is read");
                    length = length.reading_further().ok_or_else(|| Error::too_large(unread()))?;
                }
            }
        }
    }
}

impl Operator for Tokens {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        operands.exactly(0, DType::Text)?;
        operands.optional_exactly(1, DType::Text).map(|()| vec![DType::I64])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let texts = operands.shape(0)?;
        ensure!(texts.len() == 1, "input 0 has shape {}, but must be a list of texts", show_shape(texts));
        if let Some(second) = operands.optional(1) {
            let is_paired = matches!(second.shape, [count] if !count.differs(&texts[0]));
            ensure!(is_paired, "input 1 has shape {}, but input 0 has {}", show_shape(second.shape), show_shape(texts));
        }
        Ok(vec![vec![PLANES.into(), texts[0].clone(), Dim::Unknown]])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (seconds, mut pace) = (operands.optional(1).map(|it| it.data::<Text>()), Pace::new(operands));
        let encode = |(index, first): (usize, &Text)| {
            let encoded = self.encode(first, seconds.map(|seconds| &*seconds[index]), &mut pace);
            encoded.map_err(|error| error.within(format_args!("text {index}")))
        };
        let rows = operands.get(0)?.data::<Text>().iter().enumerate().map(encode).try_collect_reserved()?;
        let longest = rows.iter().map(|row| row.ids.len()).max().unwrap_or(0);
        results[0].set_shape(&[PLANES, rows.len(), longest])?;

        let (ids, rest) = results[0].data::<i64>()?.split_at_mut(rows.len() * longest);
        ids.fill(self.tokenizer.pad().into());
        rest.fill(0);
        let (mask, types) = rest.split_at_mut(ids.len());
        for (index, row) in rows.iter().enumerate() {
            let padding = if self.tokenizer.padding_side() == Side::Left { longest - row.ids.len() } else { 0 };
            for (at, (&id, &kind)) in (index * longest + padding..).zip(row.ids.iter().zip(&row.types)) {
                (ids[at], mask[at], types[at]) = (id.into(), 1, kind.into());
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::{AttachedFiles, Op, Tensor, Text};

    use crate::collective::DOMAIN;
    use crate::files::FILES;
    use crate::pointwise::tests::texts;
    use crate::testing::*;

    fn op(config: &'static str) -> Op {
        let files = [("vocab.txt", "[UNK]\n[CLS]\n[SEP]\na\nb\n##b\n[PAD]"), ("tokenizer_config.json", config)];
        let files = AttachedFiles::new(files.map(|(name, file)| (name.to_owned(), file.into())).into());
        Op { domain: DOMAIN.to_owned(), ..Op::new("Tokenize") }.with(FILES, files)
    }

    #[test]
    fn texts_are_padded_to_the_longest() {
        let rows = |elements| ints(&[2, 4], elements);
        let pair = |elements| ints(&[1, 6], elements);
        check([
            case(op("{}"), [texts(&["Ab", ""])])
                .gives([rows(&[1, 3, 5, 2, 1, 2, 6, 6]), rows(&[1, 1, 1, 1, 1, 1, 0, 0])]),
            case(op(r#"{"padding_side": "left"}"#), [texts(&["Ab", "ж"])])
                .gives([rows(&[1, 3, 5, 2, 6, 1, 0, 2]), rows(&[1, 1, 1, 1, 0, 1, 1, 1])]),
            case(op("{}"), [texts(&["a"]), texts(&["b b"])]).gives([
                pair(&[1, 3, 2, 4, 4, 2]),
                pair(&[1; 6]),
                pair(&[0, 0, 0, 1, 1, 1]),
            ]),
            case(op("{}").with("add_special_tokens", false), [texts(&[""])]).gives([ints(&[1, 0], &[])]),
            case(op("{}"), [texts(&[])]).gives([ints(&[0, 0], &[])]),
        ]);
    }

    #[test]
    fn nothing_is_cut_unless_that_is_asked_for() {
        let (short, input) = (|| op(r#"{"model_max_length": 4}"#), || [texts(&["a a", "b a b"])]);
        let long = |text: &str, count| [Tensor::vector(vec![Text::from(text.repeat(count))])];
        check([
            case(short(), input()).fails("text 1: it has 5 tokens, and the limit is 4"),
            case(short().with("truncate", true), input()).gives([ints(&[2, 4], &[1, 3, 3, 2, 1, 4, 3, 2])]),
            case(short().with("max_input_tokens", 5), input()).gives([ints(&[2, 5], &[1, 3, 3, 2, 6, 1, 4, 3, 4, 2])]),
            case(short().with("max_input_tokens", 2).with("truncate", true), input()).fails("leave no room"),
            case(op(r#"{"model_max_length": 1e30}"#), long("a ", 40_000)).fails("tokens, and the limit is 512"),
            case(short().with("max_input_tokens", 1 << 20), input()).fails("the limit is 131072"),
        ]);
    }

    #[test]
    fn bad_input_is_named() {
        check([
            case(op("{}"), [Tensor::vector(vec![Text::from_static(&[255])])]).fails("text 0: it is not UTF-8"),
            case(op("{}"), [words("a b"), words("a")]).fails("input 1 has shape [1], but input 0 has [2]"),
            case(op("{}"), [Tensor::scalar(Text::new())]).fails("a list of texts"),
            case(op("{"), [words("a")]).fails("tokenizer_config.json is damaged"),
        ]);
    }
}
