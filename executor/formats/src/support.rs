//! Refuses, in one error, every operator that is not implemented.

use std::collections::{BTreeMap, BTreeSet};

use millrace_ir::{Error, Result};

use crate::written::{Import, Offset};

/// Operators that programs may use although no graph holds them: importing or splicing rewrites them.
fn rewritten() -> impl Iterator<Item = (&'static str, &'static str)> {
    let standard = ["Constant", "Scatter", "Upsample"].into_iter().chain(crate::containers::names());
    standard.map(|name| ("", name)).chain([crate::upgrade::FLEX_ATTENTION, crate::calls::CALL])
}

/// The domain and name of each operator that a program may use, sorted. ONNX's own domain is empty.
pub fn operators() -> BTreeSet<(&'static str, &'static str)> {
    millrace_ops::operators().chain(rewritten()).collect()
}

/// No real program comes near this. It bounds the message, and the search for near matches.
const MOST_LISTED: usize = 250;

pub(crate) type IsKnown = fn(domain: &str, name: &str) -> bool;

/// Takes the domain, name and place of each use of an operator.
pub(crate) fn check(uses: &[(&str, &str, Offset)], import: &Import<'_>, is_known: IsKnown) -> Result<()> {
    let mut unknown = BTreeMap::new();
    for &(domain, name, at) in uses {
        if !(is_known(domain, name) || rewritten().any(|known| known == (domain, name))) {
            unknown.entry((domain, name)).or_insert(at);
        }
    }
    if unknown.is_empty() {
        return Ok(());
    }
    // Finding a place reads the whole text, so only the first few get one.
    let describe = |(index, (&(domain, name), &at)): (usize, (&(&str, &str), &Offset))| {
        let hint = nearest_operator(name).map(|near| format!(" (did you mean {near}?)")).unwrap_or_default();
        format!("{}{}{hint}", spell(domain, name), import.place(at.filter(|_| index < 8)))
    };
    let mut listed: Vec<_> = unknown.iter().take(MOST_LISTED).enumerate().map(describe).collect();
    if unknown.len() > MOST_LISTED {
        listed.push(format!("and {} more", unknown.len() - MOST_LISTED));
    }
    let plural = if unknown.len() == 1 { "" } else { "s" };
    Err(Error::unsupported(format!("unsupported operator{plural}: {}", listed.join("; "))))
}

fn spell(domain: &str, name: &str) -> String {
    match (domain, name) {
        (_, "") => "one with no name".to_owned(),
        ("", _) => name.to_owned(),
        _ => format!("{domain}.{name}"),
    }
}

fn nearest_operator(name: &str) -> Option<String> {
    let operators = || operators().into_iter();
    let near = nearest(name, operators().map(|operator| operator.1))?;
    let (domain, _) = operators().find(|operator| operator.1 == near)?;
    Some(match domain {
        "" if near == name => format!("{near} in ONNX's own domain"),
        "" => near.to_owned(),
        _ => format!("{near} in domain '{domain}'"),
    })
}

/// The candidate that a word is most likely a misspelling of: about one slip in four letters, whatever their case.
pub(crate) fn nearest<'a>(word: &str, candidates: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let (word, most) = (word.to_lowercase(), (word.len() + 1) / 4);
    let similar = candidates.filter(|candidate| candidate.len().abs_diff(word.len()) <= most);
    let scored = similar.map(|candidate| (strsim::osa_distance(&word, &candidate.to_lowercase()), candidate));
    scored.min().filter(|(distance, _)| *distance <= most).map(|(_, candidate)| candidate)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde_json::json;

    use super::*;
    use crate::onnx::testing::{block, file, function, graph, node};
    use crate::testing::{check_refusals, import, plain, program, refusal};

    #[test]
    fn every_unknown_operator_is_listed_once() {
        let body = block("body", graph(&[], [node("n = FrobInBlock(x)", [])], &["n"]));
        let nodes = [node("a = FrobTwice(x)", []), node("b = FrobTwice(ghost)", []), node("c = other.Twiddle(x)", [])];
        let nodes = nodes.into_iter().chain([node("d = Loop(x)", [body]), node("y = f.Used(x)", [])]);
        let functions = [("y = Used(x)", "y = FrobInCall(x)"), ("y = Unused(x)", "y = FrobUnused(x)")];
        let found = refusal(import(file(nodes, functions.map(|(name, body)| function(name, [node(body, [])])))));
        assert_eq!(found, "Unsupported: unsupported operators: FrobInBlock; FrobInCall; FrobTwice; other.Twiddle");
    }

    #[test]
    fn a_flood_of_unknown_operators_is_counted() {
        let nodes = (0..MOST_LISTED + 3).map(|index| node(&format!("y = Frob{index}(x)"), []));
        check_refusals([(file(nodes, []), "; and 3 more")]);
    }

    #[test]
    fn the_real_table_gives_hints_and_hides_fused_operators() {
        let refused = |op| refusal(crate::import(program(21, [op]).into(), &BTreeMap::new()));
        assert!(refused(plain("y = reshape(x,a)")).ends_with("reshape at ops[0], line 1 (did you mean Reshape?)"));
        assert!(refused(json!({"op": "Reshape", "domain": "nn", "outputs": ["y"]})).contains("in ONNX's own domain"));
        let fused = json!({"op": "Pointwise", "domain": millrace_ir::FUSED_DOMAIN, "outputs": ["y"]});
        assert!(refused(fused).starts_with("Unsupported: unsupported operator: millrace.fused.Pointwise"));
    }

    #[test]
    fn only_near_words_match() {
        let cases = [("Matmul", Some("MatMul")), ("Rleu", Some("Relu")), ("Sofmax", Some("Softmax")), ("Frob", None)];
        for (word, expected) in cases {
            assert_eq!(nearest(word, ["Floor", "MatMul", "Relu", "Selu", "Softmax"].into_iter()), expected);
        }
    }
}
