//! RE2's patterns, and `RegexFullMatch`. A search's time is linear in the text.

use std::ops::Range;

use millrace_ir::{DType, Error, Result, Shape, Text, ensure, heap};
use regex_automata::meta::{Cache, Regex};
use regex_automata::nfa::thompson::WhichCaptures;
use regex_automata::util::syntax;
use regex_automata::{Anchored, Input, MatchKind};

use crate::pace::Pace;
use crate::pointwise::Built;
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types};

const MOST_WRITTEN_BYTES: usize = 1 << 16;
const MOST_COMPILED_BYTES: usize = 1 << 22;
/// For the states of one automaton, which are made as a text needs them.
const CACHE_BYTES: usize = 1 << 20;

pub(super) struct RegexFullMatch {
    regex: Regex,
    pattern_bytes: usize,
}

/// Respells what RE2 reads otherwise than the `regex` crate: its short classes and word boundaries are ASCII, it
/// quotes with `\Q`, a brace that holds no count is a brace, and it has no operations on classes.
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
            '{' if !starts_with_count(rest) => spelt += r"\{",
            _ => spelt.push(first),
        }
    }
    spelt
}

/// Whether what follows a brace is `n}`, `n,}` or `n,m}`.
fn starts_with_count(rest: &str) -> bool {
    let is_digit = |it: char| it.is_ascii_digit();
    let after = rest.trim_start_matches(is_digit);
    after.len() < rest.len() && after.strip_prefix(',').unwrap_or(after).trim_start_matches(is_digit).starts_with('}')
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
        'p' | 'P' | 'x' if rest.starts_with('{') => {
            let (braced, after) = rest.split_at(rest.find('}').unwrap_or(rest.len()));
            *rest = after;
            match (letter, braced.strip_prefix("{^")) {
                ('p', Some(name)) => format!(r"\P{{{name}"),
                ('P', Some(name)) => format!(r"\p{{{name}"),
                _ => format!(r"\{letter}{braced}"),
            }
        }
        'Q' => {
            let (quoted, after) = rest.split_once(r"\E").unwrap_or((rest, ""));
            *rest = after;
            regex_syntax::escape(quoted)
        }
        _ => format!(r"\{letter}"),
    }
}

/// Checks the pattern in an attribute, and respells it.
fn respelt(attribute: &str, written: &str) -> Result<String> {
    ensure!(written.len() <= MOST_WRITTEN_BYTES, "attribute '{attribute}' is over {MOST_WRITTEN_BYTES} bytes");
    Ok(from_re2(written))
}

fn compile(attribute: &str, pattern: &str, kind: MatchKind) -> Result<Regex> {
    let config = Regex::config().match_kind(kind).which_captures(WhichCaptures::Implicit);
    let config = config.nfa_size_limit(Some(MOST_COMPILED_BYTES)).hybrid_cache_capacity(CACHE_BYTES);
    heap::reserve(0);
    Regex::builder().configure(config).syntax(syntax::Config::new().octal(true)).build(pattern).map_err(|error| {
        let why = error.syntax_error().map_or_else(|| "it is too large".to_owned(), ToString::to_string);
        Error::invalid(format!("attribute '{attribute}' cannot be used: {why}"))
    })
}

/// A pattern under RE2's option `longest_match`: of the matches that start first, the longest wins.
pub(super) struct Longest {
    /// Finds where a match starts, which is the same under either rule.
    first: Regex,
    all: Regex,
}

/// A pattern with the memory for its searches.
pub(super) struct Searcher<'a> {
    pattern: &'a Longest,
    caches: [Cache; 2],
}

impl Longest {
    pub fn new(attribute: &str, written: &str) -> Result<Self> {
        let pattern = respelt(attribute, written)?;
        let compiled = |kind| compile(attribute, &pattern, kind);
        Ok(Self { first: compiled(MatchKind::LeftmostFirst)?, all: compiled(MatchKind::All)? })
    }

    pub fn searcher(&self) -> Searcher<'_> {
        // The first has an automaton for each direction.
        heap::reserve(4 * (self.first.memory_usage() + self.all.memory_usage()) + 3 * CACHE_BYTES);
        Searcher { pattern: self, caches: [&self.first, &self.all].map(Regex::create_cache) }
    }
}

impl Searcher<'_> {
    /// The first match at or after `from`. Anchors and word boundaries still see the whole text.
    pub fn find(&mut self, text: &str, from: usize, pace: &mut Pace<'_>) -> Result<Option<Range<usize>>> {
        let Some(left) = text.len().checked_sub(from) else { return Ok(None) };
        // Any search may read to the end.
        pace.spend(left + 64)?;
        let (Longest { first, all }, [for_first, for_all]) = (self.pattern, &mut self.caches);
        let Some(found) = first.search_with(for_first, &Input::new(text).range(from..)) else { return Ok(None) };
        let longest = all.search_half_with(for_all, &Input::new(text).range(found.start()..).anchored(Anchored::Yes));
        Ok(Some(found.start()..longest.map_or(found.end(), |end| end.offset())))
    }
}

impl RegexFullMatch {
    pub fn build(attributes: &mut Attributes<'_>) -> Built {
        let pattern = respelt("pattern", attributes.text("pattern")?.unwrap_or_default())?;
        let compiled = |pattern: &str| compile("pattern", pattern, MatchKind::LeftmostFirst);
        // Alone first, since the group around it could balance a stray bracket.
        compiled(&pattern)?;
        Ok(Box::new(Self { regex: compiled(&format!(r"\A(?:{pattern})\z"))?, pattern_bytes: pattern.len() }))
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
            pace.spend(text.len().saturating_mul(self.pattern_bytes))?;
            *to = self.regex.is_match(&text[..]).into();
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
            (r"{a{,2}b{2,}", "{a{,2}bb {abb"),
            (r"\p{^Greek}\x{e9}", "lé λé"),
        ];
        check(table.map(|(pattern, texts)| with(pattern, texts).gives([bools(&[2], &[1, 0])])));
        check(
            ["a)|(b", r"(?=a)", "a{1000}{1000}", "\\"].map(|pattern| with(pattern, "a").fails("'pattern' cannot be")),
        );
    }
}
