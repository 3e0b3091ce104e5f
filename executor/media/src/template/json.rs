//! The `tojson` filter, which is Python's `json.dumps`.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, State, Value};

use super::fault;
use super::limits::{BYTES_PER_FUEL, MAX_DEPTH};

const MAX_INDENT: i64 = 1024;

pub fn tojson(state: &State, value: &Value, ensure_ascii: Option<Value>, options: Kwargs) -> Result<String, Error> {
    let is_set = |value: Option<Value>| value.is_some_and(|it| it.is_true());
    let indent = options.get::<Option<Value>>("indent")?.map(|indent| match (indent.as_str(), indent.as_i64()) {
        (Some(text), _) => Ok(text.to_owned()),
        (_, Some(width @ ..=MAX_INDENT)) => Ok(" ".repeat(width.max(0) as usize)),
        _ => Err(fault(format!("the indent of tojson must be a string, or a number up to {MAX_INDENT}"))),
    });
    let indent = indent.transpose()?;
    let [comma, colon] = match options.get::<Option<Vec<String>>>("separators")? {
        Some(given) => given.try_into().map_err(|_| fault("tojson takes two separators"))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let is_ascii = is_set(options.get::<Option<Value>>("ensure_ascii")?.or(ensure_ascii));
    let sorts_keys = is_set(options.get("sort_keys")?);
    options.assert_all_used()?;

    let mut writer = Writer { state, indent, comma, colon, is_ascii, sorts_keys, text: String::new(), paid: 0 };
    writer.value(value, 0)?;
    Ok(writer.text)
}

struct Writer<'a, 'template, 'env> {
    state: &'a State<'template, 'env>,
    indent: Option<String>,
    comma: String,
    colon: String,
    is_ascii: bool,
    sorts_keys: bool,
    text: String,
    /// The fuel that `text` has cost so far.
    paid: usize,
}

impl Writer<'_, '_, '_> {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        self.pay(0)?;
        if depth > MAX_DEPTH {
            return Err(fault(format!("a value is nested more than {MAX_DEPTH} deep")));
        }
        match value.kind() {
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable => self.items("[]", value.try_iter()?.map(|it| (None, it)), depth)?,
            ValueKind::Map => {
                let mut pairs: Vec<_> =
                    value.as_object().and_then(|it| it.try_iter_pairs()).into_iter().flatten().collect();
                if self.sorts_keys {
                    pairs.sort_by(|a, b| a.0.cmp(&b.0));
                }
                self.items("{}", pairs.into_iter().map(|(key, item)| (Some(key), item)), depth)?;
            }
            _ => self.text += &scalar(value)?,
        }
        Ok(())
    }

    fn items(
        &mut self,
        brackets: &str,
        items: impl Iterator<Item = (Option<Value>, Value)>,
        depth: usize,
    ) -> Result<(), Error> {
        self.text += &brackets[..1];
        let mut is_empty = true;
        for (key, item) in items {
            if !std::mem::take(&mut is_empty) {
                self.text += &self.comma;
            }
            self.new_line(depth + 1)?;
            if let Some(key) = key {
                self.string(&key.as_str().map_or_else(|| scalar(&key), |text| Ok(text.into()))?);
                self.text += &self.colon;
            }
            self.value(&item, depth + 1)?;
        }
        if !is_empty {
            self.new_line(depth)?;
        }
        self.text += &brackets[1..];
        Ok(())
    }

    fn new_line(&mut self, depth: usize) -> Result<(), Error> {
        let Some(width) = self.indent.as_ref().map(String::len) else { return Ok(()) };
        self.pay(width * depth)?;
        self.text.push('\n');
        self.text.extend(std::iter::repeat_n(self.indent.as_deref(), depth).flatten());
        Ok(())
    }

    fn string(&mut self, text: &str) {
        let quoted = serde_json::Value::from(text).to_string();
        if !self.is_ascii {
            return self.text += &quoted;
        }
        for next in quoted.chars() {
            match next {
                ' '..='~' => self.text.push(next),
                _ => self.text.extend(next.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}"))),
            }
        }
    }

    /// Pays for a step, for what has been written, and for `bytes` more.
    fn pay(&mut self, bytes: usize) -> Result<(), Error> {
        let owed = ((self.text.len() + bytes) / BYTES_PER_FUEL).saturating_sub(self.paid);
        self.paid += owed;
        self.state.consume_fuel(1 + owed as u64)
    }
}

fn scalar(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::None => Ok("null".into()),
        ValueKind::Bool => Ok(value.is_true().to_string()),
        ValueKind::Number if value.is_integer() => Ok(value.to_string()),
        ValueKind::Number => f64::try_from(value.clone()).map(float),
        kind => Err(fault(format!("tojson cannot write a value that is {kind}"))),
    }
}

/// Rust and Python turn to an exponent at the same sizes, but Python gives it a sign and two digits.
fn float(value: f64) -> String {
    let text = format!("{value:?}").replace("inf", "Infinity");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
