//! Refuses the key by which JSON could get round the bounds on its depth and memory.
//!
//! A `serde_json::Value` takes the string under this key as more JSON, and parses it with a fresh bound on depth. So
//! users' JSON must be checked before it is parsed into anything that holds a `Value`.

use millrace_ir::{Result, ensure};

const RESERVED: &str = "$serde_json::private::RawValue";

/// An error's message starts with "not".
pub fn check_json_keys(json: &str) -> Result<()> {
    let is_reserved = |rest: &str| {
        let after = RESERVED.chars().try_fold(rest, past).and_then(|after| after.strip_prefix('"'));
        after.is_some_and(|after| after.trim_start().starts_with(':'))
    };
    let has_it = json.match_indices('"').any(|(at, _)| is_reserved(&json[at + 1..]));
    ensure!(!has_it, "not allowed to have the key {RESERVED}, which is reserved");
    Ok(())
}

/// What follows a character, if the text starts with that or with its escape.
fn past(text: &str, character: char) -> Option<&str> {
    text.strip_prefix(character).or_else(|| {
        let (digits, rest) = text.strip_prefix(r"\u")?.split_at_checked(4)?;
        (u32::from_str_radix(digits, 16) == Ok(character.into())).then_some(rest)
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn each_spelling_that_the_parser_acts_on_is_refused() {
        let escaped = String::from_iter(RESERVED.chars().map(|each| format!(r"\u{:04X}", u32::from(each))));
        for key in [RESERVED, &escaped, &RESERVED.replace(':', r"\u003a")] {
            let json = format!("[{{\"{key}\"\n : \"[1]\"}}]");
            assert_eq!(serde_json::from_str::<Value>(&json).unwrap(), json!([[1]]));
            assert!(check_json_keys(&json).is_err(), "{json}");
        }
    }

    #[test]
    fn a_text_may_speak_of_it() {
        let json = json!({"a": RESERVED, "b": json!({RESERVED: "1"}).to_string(), "c": "\"$"});
        assert_eq!(check_json_keys(&json.to_string()), Ok(()));
    }
}
