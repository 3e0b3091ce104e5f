//! Prepares a template's source for MiniJinja. Lines keep their numbers.

use std::collections::BTreeSet;
use std::ops::Range;

use minijinja::Error;
use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;

use super::fault;
use super::limits::CHECK;
use super::list::APPEND;

const MAX_BYTES: usize = 1 << 20;
/// MiniJinja recurses along a chain of operators or of `elif`s, with no bound of its own.
const MAX_TOKENS_IN_TAG: usize = 600;
const MAX_OPEN_BRANCHES: usize = 100;

/// After these words a bracket opens a list. After any other it takes an item.
const KEYWORDS: [&str; 7] = ["in", "if", "elif", "else", "and", "or", "not"];

type Placed<'a> = (Token<'a>, Range<usize>);
/// Text to put in place of a part of the source.
type Edit = (Range<usize>, String);

pub fn prepare(source: &str, syntax: &SyntaxConfig) -> Result<String, Error> {
    if source.len() > MAX_BYTES {
        return Err(fault(format!("it is larger than {MAX_BYTES} bytes")));
    }
    // Jinja reads every line ending as a line feed.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let (mut edits, mut tag, mut branches) = (Vec::new(), Vec::new(), Vec::new());
    for token in tokenize(&source, false, syntax.clone()) {
        // The parser finds the same fault, and says where it is.
        let Ok((token, span)) = token else { break };
        match token {
            Token::TemplateData(_) | Token::VariableStart | Token::BlockStart => {}
            Token::VariableEnd | Token::BlockEnd => {
                check_literals(&tag, &mut edits);
                check_arithmetic(&tag, matches!(token, Token::BlockEnd), &mut edits);
                check_tuples(&tag, matches!(token, Token::BlockEnd), &mut edits);
                if matches!(token, Token::BlockEnd) {
                    count_branches(&tag, &mut branches)?;
                    edit_statement(&tag, &mut edits);
                }
                tag.clear();
            }
            Token::Ident(name @ (CHECK | APPEND)) => return Err(fault(format!("the name {name} is reserved"))),
            _ if tag.len() == MAX_TOKENS_IN_TAG => return Err(fault("an expression is too long")),
            token => tag.push((token, span.start_offset as usize..span.end_offset as usize)),
        }
    }

    edits.sort_by_key(|(range, _)| range.start);
    let (mut prepared, mut copied) = (String::new(), 0);
    for (range, text) in edits {
        prepared.extend([&source[copied..range.start], &text]);
        copied = range.end;
    }
    Ok(prepared + &source[copied..])
}

/// `branches` has a count for each `if` that is open.
fn count_branches(tag: &[Placed<'_>], branches: &mut Vec<usize>) -> Result<(), Error> {
    match (tag.first(), branches.last_mut()) {
        (Some((Token::Ident("if"), _)), _) => branches.push(1),
        (Some((Token::Ident("elif"), _)), Some(count)) => *count += 1,
        (Some((Token::Ident("endif"), _)), _) => drop(branches.pop()),
        _ => {}
    }
    if branches.iter().sum::<usize>() > MAX_OPEN_BRANCHES { Err(fault("an if has too many branches")) } else { Ok(()) }
}

fn edit_statement(tag: &[Placed<'_>], edits: &mut Vec<Edit>) {
    match tag {
        // transformers' own tag marks the assistant's words for training, and prints its body.
        [(Token::Ident("generation"), range)] => edits.push((range.clone(), "with".into())),
        [(Token::Ident("endgeneration"), range)] => edits.push((range.clone(), "endwith".into())),
        [(Token::Ident("set"), _), rest @ .., (_, last)] => {
            // In a block that sets through a filter, `=` gives the filter an argument.
            let Some(sign) = rest.iter().position(|it| matches!(it.0, Token::Assign | Token::Pipe)) else { return };
            if matches!(rest[sign].0, Token::Pipe) {
                return;
            }
            let is_stored = rest[..sign].iter().any(|it| matches!(it.0, Token::Dot));
            if is_stored && let Some(plus) = appending_plus(&tag[sign + 2..]) {
                let opening = (rest[sign].1.clone(), format!("= {APPEND}("));
                return edits.extend([opening, (plus, ",".into()), (last.end..last.end, ")".into())]);
            }
            edits.push((rest[sign].1.clone(), format!("= {CHECK}((")));
            edits.push((last.end..last.end, format!("), {is_stored})")));
        }
        _ => {}
    }
}

/// Where the `+` is, if an expression is a name with any attributes, plus a literal list.
fn appending_plus(expression: &[Placed<'_>]) -> Option<Range<usize>> {
    let [(Token::Ident(_), _), rest @ ..] = expression else { return None };
    let mut rest = rest;
    while let [(Token::Dot, _), (Token::Ident(_), _), after @ ..] = rest {
        rest = after;
    }
    let [(Token::Plus, plus), (Token::BracketOpen, _), items @ .., (Token::BracketClose, _)] = rest else {
        return None;
    };
    let depth = items.iter().try_fold(0usize, |depth, (token, _)| match token {
        Token::BracketOpen => Some(depth + 1),
        Token::BracketClose => depth.checked_sub(1),
        _ => Some(depth),
    });
    (depth == Some(0)).then(|| plus.clone())
}

fn check_literals(tag: &[Placed<'_>], edits: &mut Vec<Edit>) {
    // For each open bracket or brace, where it starts if it is a literal's.
    let mut open = Vec::new();
    for (index, (token, range)) in tag.iter().enumerate() {
        match token {
            Token::BracketOpen | Token::BraceOpen => {
                let is_literal = matches!(token, Token::BraceOpen) || !ends_with_value(&tag[..index]);
                open.push(is_literal.then_some(range.start));
            }
            Token::BracketClose | Token::BraceClose => {
                edits.extend(open.pop().flatten().into_iter().flat_map(|start| check(start, range.end)));
            }
            _ => {}
        }
    }
}

/// A tuple can hold a value twice.
fn check_tuples(tag: &[Placed<'_>], is_statement: bool, edits: &mut Vec<Edit>) {
    // The names that a statement assigns to are not values.
    let first = match tag.first() {
        Some((Token::Ident("for"), _)) => tag.iter().position(|it| matches!(it.0, Token::Ident("in"))),
        Some((Token::Ident("set"), _)) if is_statement => tag.iter().position(|it| matches!(it.0, Token::Assign)),
        _ => Some(0),
    };
    // For each open bracket of any kind, its place and whether it holds a comma.
    let mut open = Vec::new();
    for (index, (token, range)) in tag.iter().enumerate().skip(first.unwrap_or(0)) {
        match token {
            Token::ParenOpen | Token::BracketOpen | Token::BraceOpen => open.push((index, false)),
            Token::Comma => open.last_mut().into_iter().for_each(|it| it.1 = true),
            Token::BracketClose | Token::BraceClose => drop(open.pop()),
            Token::ParenClose => {
                let is_assigned = matches!(tag.get(index + 1), Some((Token::Assign, _)));
                if let Some((start, true)) = open.pop()
                    && !is_assigned
                    && !ends_with_value(&tag[..start])
                {
                    edits.extend(check(tag[start].1.start, range.end));
                }
            }
            _ => {}
        }
    }
}

/// A sum of lists, or a list times a number, costs no fuel, since its items are made only when they are read.
fn check_arithmetic(tag: &[Placed<'_>], is_statement: bool, edits: &mut Vec<Edit>) {
    let mut spans = BTreeSet::new();
    for (index, (token, _)) in tag.iter().enumerate().filter(|(_, it)| matches!(it.0, Token::Mul | Token::Plus)) {
        let is_sum = matches!(token, Token::Plus);
        let before = operand_length(tag, (usize::from(is_statement)..index).rev(), -1, is_sum);
        let after = operand_length(tag, index + 1..tag.len(), 1, is_sum);
        let (first, last) = (index - before, index + after);
        // What `set` assigns is checked anyway.
        let is_assigned = matches!(&tag[..first], [(Token::Ident("set"), _), .., (Token::Assign, _)]);
        if before > 0 && after > 0 && !(is_assigned && last + 1 == tag.len()) {
            spans.insert((tag[first].1.start, tag[last].1.end));
        }
    }
    edits.extend(spans.into_iter().flat_map(|(start, end)| check(start, end)));
}

/// How many of these tokens come before one that binds less tightly than `*`, or in a sum than `+`.
///
/// `direction` is -1 if they run backwards.
fn operand_length(tag: &[Placed<'_>], places: impl Iterator<Item = usize>, direction: i32, is_sum: bool) -> usize {
    use Token::*;
    let mut depth = 0;
    let is_inside = |&place: &usize| {
        let (before, next) = (&tag[..place], tag.get(place + 1));
        let is_loose = match tag[place].0 {
            ParenOpen | BracketOpen | BraceOpen => {
                depth += direction;
                false
            }
            ParenClose | BracketClose | BraceClose => {
                depth -= direction;
                false
            }
            Comma | Colon | Assign | Eq | Ne | Gt | Gte | Lt | Lte => true,
            Plus | Tilde => !is_sum,
            // With no value before it, it spreads a call's arguments.
            Mul | Pow => !ends_with_value(before),
            Ident(_) if matches!(before, [.., (Ident("is"), _)] | [.., (Ident("is"), _), (Ident("not"), _)]) => false,
            Minus => !is_sum && ends_with_value(before),
            Ident("recursive") => next.is_none() && ends_with_value(before),
            Ident(_) => !ends_with_value(&tag[..=place]),
            _ => false,
        };
        depth > 0 || (depth == 0 && !is_loose)
    };
    places.take_while(is_inside).count()
}

fn check(start: usize, end: usize) -> [Edit; 2] {
    [(start..start, format!(" {CHECK}(")), (end..end, ")".into())]
}

fn ends_with_value(tokens: &[Placed<'_>]) -> bool {
    match tokens {
        [.., (Token::Dot, _), _] => true,
        [.., (Token::Ident(word), _)] => !KEYWORDS.contains(word),
        [.., (Token::Str(_) | Token::String(_) | Token::Int(_) | Token::Int128(_) | Token::Float(_), _)] => true,
        [.., (Token::ParenClose | Token::BracketClose | Token::BraceClose, _)] => true,
        _ => false,
    }
}
