//! Bounds on what a template may do.
//!
//! MiniJinja's fuel pays for instructions, and for strings and lists before they are made. It does not see how deep a
//! value is nested, or how often it holds the same part. Printing, comparing or dropping such a value would exhaust
//! the stack or the memory, so `source.rs` has each value that is assigned, added, multiplied or put together checked here.

use minijinja::value::{Rest, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value, filters, functions};
use serde_json::Value as Json;

use super::{fault, list};

/// The name under which templates call [`check`].
pub const CHECK: &str = "__checked";
/// One unit of fuel pays for an instruction, or for so many bytes.
pub const BYTES_PER_FUEL: usize = 64;
/// A request's JSON is at most 128 deep.
pub const MAX_DEPTH: usize = 150;

const BASE_FUEL: u64 = 500_000;
const MAX_FUEL: u64 = 8_000_000;
const BASE_OUTPUT_BYTES: usize = 1 << 20;
const RECURSION: usize = 200;
/// Each may be the name `map`, and so one more level of recursion.
const MAX_MAP_ARGUMENTS: usize = 8;

pub struct Limits {
    pub fuel: u64,
    pub output_bytes: usize,
}

impl Limits {
    pub fn for_input<'a>(input: impl Iterator<Item = &'a Json>) -> Self {
        let (mut values, mut bytes) = (0, 0);
        let mut unread: Vec<&Json> = input.collect();
        while let Some(value) = unread.pop() {
            values += 1;
            match value {
                Json::String(text) => bytes += text.len(),
                Json::Array(items) => unread.extend(items),
                Json::Object(fields) => {
                    bytes += fields.keys().map(String::len).sum::<usize>();
                    unread.extend(fields.values());
                }
                _ => {}
            }
        }
        Self {
            fuel: MAX_FUEL.min(BASE_FUEL + (200 * values + bytes) as u64),
            output_bytes: BASE_OUTPUT_BYTES + 200 * values + 8 * bytes,
        }
    }
}

pub fn install(environment: &mut Environment<'_>) {
    environment.set_recursion_limit(RECURSION);
    // Debug information would copy the variables into each error.
    environment.set_debug(false);
    environment.add_function(CHECK, check);
    environment.add_function(list::APPEND, list::append);
    environment.add_function("dict", checked(Value::from_function(functions::dict)));
    environment.add_function("namespace", checked(Value::from_function(functions::namespace)));
    environment.add_filter("batch", checked(Value::from_function(filters::batch)));
    environment.add_filter("chain", checked(Value::from_function(filters::chain)));
    environment.add_filter("groupby", checked(Value::from_function(filters::groupby)));
    environment.add_filter("map", map);
    environment.add_filter("slice", checked(Value::from_function(filters::slice)));
    environment.add_filter("zip", checked(Value::from_function(filters::zip)));
}

/// For a function or filter whose result can hold a value twice.
fn checked(function: Value) -> impl Fn(&mut State, Rest<ValueOrKwargs>) -> Result<Value, Error> {
    move |state, args| {
        let value = function.call(state, &args.into_values())?;
        check(state, value, None)
    }
}

/// MiniJinja's own would drop the keyword arguments of the filter that it applies.
fn map(state: &mut State, items: Value, args: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    if args.len() > MAX_MAP_ARGUMENTS {
        return Err(fault("map has too many arguments"));
    }
    let Some(name) = args.first().and_then(|name| name.as_str()).map(str::to_owned) else {
        let attributes = filters::map(state, items, args)?;
        return check(state, attributes.into(), None);
    };
    let mut args = args.into_values();
    let apply = |item| {
        args[0] = item;
        args.iter().try_for_each(|arg| walk(state, arg, false, 0))?;
        let result = state.apply_filter(&name, &args)?;
        walk(state, &result, false, 1).map(|()| result)
    };
    items.try_iter()?.map(apply).collect::<Result<Vec<_>, _>>().map(Value::from)
}

/// MiniJinja charges for `str.format` only afterwards. Any number in a format may be a width, and any field may print
/// every argument.
pub fn pay_for_format(state: &State, format: &str, args: &[Value]) -> Result<(), Error> {
    let mut fields = format.split('{').skip(1).map(|field| field.split('}').next().unwrap_or_default());
    let printed: u64 = args.iter().map(|arg| arg.to_string().len() as u64).sum();
    fields.try_for_each(|field| {
        let numbers = field.split(|it: char| !it.is_ascii_digit()).filter(|digits| !digits.is_empty());
        let bytes = numbers.map(|digits| digits.parse().unwrap_or(u64::MAX)).fold(printed, u64::saturating_add);
        state.consume_fuel(bytes / BYTES_PER_FUEL as u64)
    })
}

/// Returns `value`, having paid for its whole size. `is_stored` if it is about to be put into a namespace.
pub fn check(state: &mut State, value: Value, is_stored: Option<bool>) -> Result<Value, Error> {
    if value.as_object().is_some() {
        walk(state, &value, is_stored == Some(true), 0)?;
    }
    Ok(value)
}

fn walk(state: &mut State, value: &Value, is_stored: bool, depth: usize) -> Result<(), Error> {
    state.consume_fuel(1 + (value.as_str().map_or(0, str::len) / BYTES_PER_FUEL) as u64)?;
    let Some(object) = value.as_object() else { return Ok(()) };
    if depth > MAX_DEPTH {
        return Err(fault(format!("a value is nested more than {MAX_DEPTH} deep")));
    }
    // It could grow after this check, or come to hold its holder.
    if is_stored && object.type_name().ends_with("::Namespace") {
        return Err(fault("a namespace cannot be put into a namespace"));
    }
    let mut inside = |item: Value| walk(state, &item, is_stored, depth + 1);
    match object.try_iter_pairs().filter(|_| value.kind() == ValueKind::Map) {
        Some(pairs) => pairs.flat_map(<[Value; 2]>::from).try_for_each(&mut inside),
        None => object.try_iter().into_iter().flatten().try_for_each(&mut inside),
    }
}
