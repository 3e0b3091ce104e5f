//! Bounds on JSON Schemas, checked before llguidance sees them.
//!
//! llguidance counts the steps that it takes, but one step may copy a large part of a schema: it multiplies out
//! `allOf`, and any `anyOf`, `oneOf`, `enum` or `$ref` that has other keywords beside it. So the size of the result is
//! estimated first.

use std::collections::HashMap;

use serde_json::Value;

/// For all of a request's schemas together.
const MAX_BYTES: usize = 256 << 10;
const MAX_EXPANDED_BYTES: f64 = (32 << 20) as f64;
const MAX_STEPS: usize = 100_000;
const MAX_DEPTH: usize = 100;
/// llguidance recurses through each reference once, so this bounds its stack.
const MAX_DEPTH_ALONG_REFERENCES: usize = 1000;
/// The work on an object grows with the square of its properties.
const MAX_PROPERTIES: usize = 500;
/// llguidance divides in 32 bits, unchecked.
const MAX_DIVISOR_DIGITS: usize = 8;
/// About what llguidance holds for one schema.
const NODE_BYTES: f64 = 128.0;

const ANNOTATIONS: [&str; 8] =
    ["title", "description", "default", "examples", "$comment", "$schema", "$defs", "definitions"];

type Outcome<T> = Result<T, String>;

pub(crate) fn check<'a>(schemas: impl IntoIterator<Item = &'a Value>) -> Outcome<()> {
    let (mut bytes, mut expanded, mut steps) = (0, 0.0, 0);
    for root in schemas {
        bytes += root.to_string().len();
        if bytes > MAX_BYTES {
            return Err(format!("the schema is larger than {MAX_BYTES} bytes"));
        }
        let mut walk =
            Walk { root, steps: &mut steps, following: Vec::new(), depths: HashMap::new(), definitions: 0.0 };
        expanded += walk.size(root, false, 0)?.bytes + walk.definitions;
        if expanded > MAX_EXPANDED_BYTES || walk.depths.values().sum::<usize>() > MAX_DEPTH_ALONG_REFERENCES {
            return Err(too_complex());
        }
    }
    Ok(())
}

fn too_complex() -> String {
    "the schema is too complex once its allOf, anyOf, oneOf and $ref are multiplied out".into()
}

#[derive(Clone, Copy)]
struct Size {
    /// The most alternatives at any place in it.
    alternatives: f64,
    bytes: f64,
}

impl Size {
    const LEAF: Self = Self { alternatives: 1.0, bytes: NODE_BYTES };

    fn beside(self, other: Self) -> Self {
        Self { alternatives: self.alternatives.max(other.alternatives), bytes: self.bytes + other.bytes }
    }

    fn or(self, other: Self) -> Self {
        Self { alternatives: self.alternatives + other.alternatives, bytes: self.bytes + other.bytes }
    }

    fn and(self, other: Self) -> Self {
        let bytes = self.bytes * other.alternatives + other.bytes * self.alternatives;
        Self { alternatives: self.alternatives * other.alternatives, bytes }
    }
}

struct Walk<'a, 'b> {
    root: &'a Value,
    steps: &'b mut usize,
    following: Vec<&'a str>,
    /// The deepest place that refers to each target.
    depths: HashMap<&'a str, usize>,
    definitions: f64,
}

impl<'a> Walk<'a, '_> {
    /// A reference is copied in only where it `is_merged` with another schema.
    fn size(&mut self, schema: &'a Value, is_merged: bool, depth: usize) -> Outcome<Size> {
        *self.steps += 1;
        if depth > MAX_DEPTH {
            return Err(format!("the schema is nested more than {MAX_DEPTH} deep"));
        }
        if *self.steps > MAX_STEPS {
            return Err(too_complex());
        }
        let depth = depth + 1;
        let keywords = match schema {
            Value::Object(keywords) => keywords,
            Value::Array(items) => return Ok(self.all(items, is_merged, depth, Size::beside)?.beside(Size::LEAF)),
            Value::String(text) => return Ok(Size { bytes: NODE_BYTES + text.len() as f64, ..Size::LEAF }),
            _ => return Ok(Size::LEAF),
        };
        let constraints = keywords.keys().filter(|key| !ANNOTATIONS.contains(&key.as_str())).count();
        let has_choice = ["anyOf", "oneOf", "$ref"].iter().any(|key| keywords.contains_key(*key));
        let has_several =
            keywords.get("allOf").and_then(Value::as_array).is_some_and(|parts| parts.len() + constraints > 2);
        let is_merged = is_merged || has_several || (has_choice && constraints > 1);

        let (mut own, mut merged) = (Size::LEAF, Size::LEAF);
        for (key, value) in keywords {
            match (key.as_str(), value) {
                ("$defs" | "definitions", Value::Object(named)) if self.following.is_empty() => {
                    let size = self.all(named.values(), false, depth, Size::beside)?;
                    self.definitions += size.bytes;
                }
                // A reference may point into any of these.
                (key, _) if ANNOTATIONS.contains(&key) => {
                    if self.following.is_empty() {
                        self.definitions += self.size(value, false, depth)?.bytes;
                    }
                }
                ("multipleOf", Value::Number(divisor)) => {
                    if divisor.as_f64().is_none_or(|it| it.to_string().replace('.', "").len() > MAX_DIVISOR_DIGITS) {
                        return Err(format!("a multipleOf in the schema has more than {MAX_DIVISOR_DIGITS} digits"));
                    }
                }
                ("allOf", Value::Array(parts)) => merged = merged.and(self.all(parts, is_merged, depth, Size::and)?),
                ("anyOf" | "oneOf" | "enum", Value::Array(parts)) => {
                    merged = merged.and(self.all(parts, is_merged, depth, Size::or)?);
                }
                ("$ref", Value::String(target)) => {
                    let deepest = self.depths.entry(target).or_default();
                    *deepest = depth.max(*deepest);
                    if is_merged {
                        merged = merged.and(self.follow(target, depth)?);
                    }
                }
                ("properties" | "patternProperties", Value::Object(named)) => {
                    if named.len() > MAX_PROPERTIES {
                        return Err(format!("an object in the schema has more than {MAX_PROPERTIES} properties"));
                    }
                    own = own.beside(self.all(named.values(), is_merged, depth, Size::beside)?);
                    own.bytes += named.keys().map(String::len).sum::<usize>() as f64;
                }
                _ => own = own.beside(self.size(value, is_merged, depth)?),
            }
        }
        Some(own.and(merged)).filter(|size| size.bytes <= MAX_EXPANDED_BYTES).ok_or_else(too_complex)
    }

    fn all(
        &mut self,
        schemas: impl IntoIterator<Item = &'a Value>,
        is_merged: bool,
        depth: usize,
        join: fn(Size, Size) -> Size,
    ) -> Outcome<Size> {
        let sizes: Outcome<Vec<Size>> = schemas.into_iter().map(|it| self.size(it, is_merged, depth)).collect();
        Ok(sizes?.into_iter().reduce(join).unwrap_or(Size::LEAF))
    }

    fn follow(&mut self, target: &'a str, depth: usize) -> Outcome<Size> {
        if self.following.contains(&target) {
            return Ok(Size::LEAF);
        }
        let found = target.strip_prefix('#').and_then(|pointer| self.root.pointer(pointer));
        let found = found.ok_or_else(|| format!("the $ref {target:.100} does not point into the schema"))?;
        self.following.push(target);
        let size = self.size(found, true, depth);
        self.following.pop();
        size
    }
}
