//! `RegexFullMatch`. Matching never backtracks, so its time is linear in the text.

use millrace_ir::{DType, Error, Result, Shape, Text, ensure};
use regex::bytes::{Regex, RegexBuilder};

use crate::pace::Pace;
use crate::pointwise::Built;
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types};

pub(super) struct RegexFullMatch(Regex);

/// Respells what RE2 reads otherwise than the `regex` crate: its short classes and word boundaries are ASCII, it
/// quotes with `\Q`, and it has no operations on classes.
fn from_re2(pattern: &str) -> String {
    let (mut spelt, mut rest) = (String::new(), pattern);
    // In a class, what was left of the pattern at its first member.
    let mut class = None;
    while let Some(first) = rest.chars().next() {
        let is_first_member = class == Some(rest.len());
        rest = &rest[first.len_utf8()..];
        match first {
            '\\' => spelt += &escape(&mut rest),
            '[' if class.is_none() => {
                class = Some(rest.strip_prefix('^').unwrap_or(rest).len());
                spelt.push('[');
            }
            '[' if rest.starts_with(':') && rest.contains(":]") => {
                let (name, after) = rest.split_once(":]").unwrap_or_default();
                (spelt, rest) = (format!("{spelt}[{name}:]"), after);
            }
            ']' if class.is_some() && !is_first_member => {
                class = None;
                spelt.push(']');
            }
            '[' | ']' | '&' | '~' if class.is_some() => spelt.extend(['\\', first]),
            '-' if class.is_some() && (is_first_member || spelt.ends_with('-') && !spelt.ends_with(r"\-")) => {
                spelt += r"\-";
            }
            _ => spelt.push(first),
        }
    }
    spelt
}

/// Takes what follows a backslash.
fn escape(rest: &mut &str) -> String {
    let Some(letter) = rest.chars().next() else { return r"\".to_owned() };
    *rest = &rest[letter.len_utf8()..];
    let negation = if letter.is_ascii_uppercase() { "^" } else { "" };
    match letter {
        'd' | 'D' => format!("[{negation}0-9]"),
        's' | 'S' => format!(r"[{negation}\t\n\f\r ]"),
        'w' | 'W' => format!("[{negation}0-9A-Za-z_]"),
        'b' | 'B' => format!(r"(?-u:\{letter})"),
        '<' | '>' => letter.to_string(),
        'Q' => {
            let (quoted, after) = rest.split_once(r"\E").unwrap_or((rest, ""));
            *rest = after;
            regex::escape(quoted)
        }
        _ => format!(r"\{letter}"),
    }
}

impl RegexFullMatch {
    pub fn build(attributes: &mut Attributes<'_>) -> Built {
        /// Bytes of a pattern, and of its compiled form.
        const LIMITS: (usize, usize) = (1 << 16, 1 << 22);
        let written = attributes.text("pattern")?.unwrap_or_default();
        ensure!(written.len() <= LIMITS.0, "attribute 'pattern' is over {} bytes", LIMITS.0);
        let compile = |pattern: &str| {
            let regex = RegexBuilder::new(pattern).octal(true).size_limit(LIMITS.1).build();
            regex.map_err(|error| Error::invalid(format!("attribute 'pattern' cannot be used: {error}")))
        };
        // Alone first, since the group around it could balance a stray bracket.
        let pattern = from_re2(written);
        compile(&pattern)?;
        Ok(Box::new(Self(compile(&format!(r"\A(?:{pattern})\z"))?)))
    }
}

impl Operator for RegexFullMatch {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        operands.exactly(0, DType::Text).map(|_| vec![DType::Bool])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        Ok(vec![operands.shape(0)?.to_vec()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let mut pace = Pace::new(operands);
        for (to, text) in results[0].data::<u8>()?.iter_mut().zip(operands.get(0)?.data::<Text>()) {
            pace.spend(text.len().saturating_mul(self.0.as_str().len()))?;
            *to = self.0.is_match(text).into();
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::Op;

    use crate::testing::*;

    #[test]
    fn patterns_mean_what_they_do_in_re2() {
        let with = |pattern, texts| case(Op::new("RegexFullMatch").with("pattern", pattern), [words(texts)]);
        let table = [
            ("a|ab", "ab abc"),
            (r"\d\w\S", "1_é ٣_é"),
            (r"[^\W\d]+", "ab é"),
            (r"(?i)\p{Greek}é", "λÉ lé"),
            (r"a\bé", "aé ab"),
            (r"\Q.*\E\<", ".*< a<"),
            (r"[a&&b[]+", "&[b c"),
            (r"[][:digit:]]+", "]1 d"),
            (r"[+--]", ", a"),
        ];
        check(table.map(|(pattern, texts)| with(pattern, texts).gives([bools(&[2], &[1, 0])])));
        check(
            ["a)|(b", r"(?=a)", "a{1000}{1000}", "\\"].map(|pattern| with(pattern, "a").fails("'pattern' cannot be")),
        );
    }
}
