//! JSON values that know where they stand in their text.

use std::collections::HashSet;
use std::fmt::Display;

use millrace_ir::heap;
use millrace_ir::{Error, Result};
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::support::nearest;

fn last_line(text: &[u8]) -> usize {
    1 + text.iter().filter(|&&byte| byte == b'\n').count()
}

/// The path and line of the value that starts at an offset. Only errors need it, so it is found by reading again.
pub(crate) fn place(text: &str, offset: usize) -> String {
    let mut path = String::new();
    let mut within = Json::parse(text).ok();
    while let Some(value) = within.filter(|value| value.offset() < offset) {
        let holds = |child: &Json<'_>| offset < child.offset() + child.text.len();
        let step = if value.is_list() {
            value.children().enumerate().find(|(_, item)| holds(item)).map(|(index, item)| (format!("[{index}]"), item))
        } else {
            let found = value.pairs().find(|(_, member)| holds(member));
            found.map(|(key, member)| (format!(".{}", key.text.trim_matches('"')), member))
        };
        within = step.inspect(|(step, _)| path.push_str(step)).map(|(_, child)| child);
    }
    let path = if path.is_empty() { "the top level" } else { path.strip_prefix('.').unwrap_or(&path) };
    format!("{path}, line {}", last_line(&text.as_bytes()[..offset]))
}

/// A value with valid syntax, which is taken apart only when asked. Numbers keep their digits.
#[derive(Clone, Copy)]
pub(super) struct Json<'a> {
    document: &'a str,
    pub text: &'a str,
}

impl<'a> Json<'a> {
    pub fn parse(document: &'a str) -> Result<Self> {
        let root: &RawValue = serde_json::from_str(document).map_err(|error| {
            let line = document.lines().nth(error.line().saturating_sub(1)).unwrap_or_default();
            let rest = line.get(error.column().saturating_sub(1)..).unwrap_or_default();
            let bare = rest.starts_with("NaN") || rest.starts_with("Infinity");
            let hint = if bare { r#"; write "NaN", "Infinity" and "-Infinity" in quotes"# } else { "" };
            Error::invalid(format!("the program is not valid JSON: {error}{hint}"))
        })?;
        Ok(Self { document, text: root.get() })
    }

    pub fn offset(self) -> usize {
        self.text.as_ptr().addr() - self.document.as_ptr().addr()
    }

    pub fn blame(self, error: Error) -> Error {
        error.within(format_args!("at {}", place(self.document, self.offset())))
    }

    pub fn fault(self, message: impl Display) -> Error {
        self.blame(Error::invalid(message.to_string()))
    }

    pub fn expected(self, what: impl Display) -> Error {
        let found = match self.text {
            _ if self.is_object() => "an object",
            _ if self.is_list() => "a list",
            text if text.len() <= 48 => text,
            _ if self.is_string() => "a long string",
            _ => "a long number",
        };
        self.fault(format_args!("expected {what}, but found {found}"))
    }

    pub fn is_null(self) -> bool {
        self.text == "null"
    }

    pub fn is_string(self) -> bool {
        self.text.starts_with('"')
    }

    pub fn is_list(self) -> bool {
        self.text.starts_with('[')
    }

    pub fn is_object(self) -> bool {
        self.text.starts_with('{')
    }

    pub fn string(self) -> Result<String> {
        serde_json::from_str(self.text).map_err(|_| self.expected("a string"))
    }

    /// A number with no fraction. `2.0` and `1e3` count while a double holds them exactly.
    pub fn integer(self) -> Option<i128> {
        let exact = |value: &f64| value.fract() == 0.0 && value.abs() < (1u64 << f64::MANTISSA_DIGITS) as f64;
        self.text.parse().ok().or_else(|| self.text.parse().ok().filter(exact).map(|value| value as i128))
    }

    pub fn int(self) -> Result<i64> {
        self.integer().and_then(|value| value.try_into().ok()).ok_or_else(|| self.expected("a 64-bit integer"))
    }

    /// The spelling of NaN or an infinity that this string holds.
    pub fn non_finite(self) -> Option<&'a str> {
        matches!(self.text, r#""NaN""# | r#""Infinity""# | r#""-Infinity""#).then(|| self.text.trim_matches('"'))
    }

    /// A list's items, or an object's keys and values in turn. Lazy, since a list can be most of the file.
    fn children(self) -> Items<'a> {
        Items { document: self.document, rest: self.text.get(1..).unwrap_or_default() }
    }

    pub fn list(self) -> Result<Items<'a>> {
        if self.is_list() { Ok(self.children()) } else { Err(self.expected("a list")) }
    }

    fn pairs(self) -> impl Iterator<Item = (Self, Self)> {
        let mut children = self.children();
        std::iter::from_fn(move || children.next().zip(children.next()))
    }

    /// An object's members, whatever their keys.
    pub fn members(self) -> Result<impl Iterator<Item = Result<(String, Self)>>> {
        if !self.is_object() {
            return Err(self.expected("an object"));
        }
        let mut seen = HashSet::new();
        Ok(self.pairs().map(move |(key, value)| match key.string()? {
            key if seen.insert(key.clone()) => Ok((key, value)),
            key => Err(value.fault(format_args!("key '{key}' is given twice"))),
        }))
    }

    pub fn has_key(self, wanted: &str) -> bool {
        self.is_object() && self.pairs().any(|(key, _)| key.string().is_ok_and(|key| key == wanted))
    }

    /// An object that may have only these keys.
    pub fn object(self, keys: &[&str]) -> Result<Object<'a>> {
        let known = |member: Result<(String, Self)>| match member? {
            (key, value) if keys.contains(&key.as_str()) => Ok((key, value)),
            (key, value) => Err(value.fault(match nearest(&key, keys.iter().copied()) {
                Some(near) => format!("unknown key '{key}' (did you mean '{near}'?)"),
                None => format!("unknown key '{key}' (the keys here are {})", keys.join(", ")),
            })),
        };
        Ok(Object { whole: self, members: self.members()?.map(known).collect::<Result<_>>()? })
    }
}

#[derive(Clone, Default)]
pub(super) struct Items<'a> {
    document: &'a str,
    rest: &'a str,
}

impl<'a> Iterator for Items<'a> {
    type Item = Json<'a>;

    fn next(&mut self) -> Option<Json<'a>> {
        // The syntax is valid, so only the closing bracket fails to be a value.
        let rest = self.rest.trim_start_matches([' ', '\t', '\r', '\n', ',', ':']);
        let text = <&RawValue>::deserialize(&mut serde_json::Deserializer::from_str(rest)).ok()?.get();
        self.rest = &rest[text.len()..];
        // Whatever the earlier items became is charged here. A string is unescaped and then copied.
        heap::reserve(if text.starts_with('"') { 2 * text.len() } else { 0 });
        Some(Json { document: self.document, text })
    }
}

pub(super) struct Object<'a> {
    whole: Json<'a>,
    members: Vec<(String, Json<'a>)>,
}

impl<'a> Object<'a> {
    pub fn get(&self, key: &str) -> Option<Json<'a>> {
        self.members.iter().find(|member| member.0 == key).map(|member| member.1)
    }

    pub fn required(&self, key: &str) -> Result<Json<'a>> {
        self.get(key).ok_or_else(|| self.whole.fault(format_args!("key '{key}' is missing")))
    }

    pub fn list_or_empty(&self, key: &str) -> Result<Items<'a>> {
        self.get(key).map_or(Ok(Items::default()), Json::list)
    }

    pub fn string_or_empty(&self, key: &str) -> Result<String> {
        self.get(key).map_or(Ok(String::new()), Json::string)
    }
}
