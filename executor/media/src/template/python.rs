//! Makes MiniJinja behave as transformers' Jinja does. As there, a template cannot change a list or a map.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{ValueKind, from_args};
use minijinja::{AutoEscape, Environment, Error, State, Value};

use super::{fault, json, limits};

/// A format can pad each of its fields to 255 characters.
const MAX_TIME_FORMAT_BYTES: usize = 256;

pub fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_unknown_method_callback(method);
    environment.add_filter("tojson", json::tojson);
    environment.add_function("raise_exception", |message: String| Err::<Value, _>(fault(message)));
    environment.add_function("strftime_now", strftime_now);
    environment.remove_global("debug");
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        use ValueKind::{Iterable, Map, Seq, String, Undefined};
        matches!(value.kind(), Seq | Iterable | String | Map | Undefined)
    });
    Ok(environment)
}

fn strftime_now(format: &str) -> Result<String, Error> {
    if format.len() > MAX_TIME_FORMAT_BYTES {
        return Err(fault("the format of strftime_now is too long"));
    }
    jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(|error| fault(error.to_string()))
}

/// The methods of strings that MiniJinja's own list lacks, and then that list.
fn method(state: &mut State, value: &Value, name: &str, args: &[Value]) -> Result<Value, Error> {
    if let (Some(format), "format") = (value.as_str(), name) {
        limits::pay_for_format(state, format, args)?;
    }
    let (Some(text), "removeprefix" | "removesuffix" | "partition" | "rpartition") = (value.as_str(), name) else {
        return minijinja_contrib::pycompat::unknown_method_callback(state, value, name, args);
    };
    let (part,): (&str,) = from_args(args)?;
    let three = |parts: [&str; 3]| Value::from(parts.map(Value::from).to_vec());
    Ok(match name {
        "removeprefix" => text.strip_prefix(part).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(part).unwrap_or(text).into(),
        "partition" => three(text.split_once(part).map_or([text, "", ""], |(head, tail)| [head, part, tail])),
        _ => three(text.rsplit_once(part).map_or(["", "", text], |(head, tail)| [head, part, tail])),
    })
}
