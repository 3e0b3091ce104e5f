//! Reads attributes into an operator's typed struct, and refuses those that nobody reads.

use millrace_ir::{AttachedFiles, Attribute, DType, Dim, Error, Formula, NEEDED_BY, Op, Result, Tensor, Text, bail};

use crate::files::{FILES, FOLDER};

pub struct Attributes<'a> {
    op: &'a Op,
    results: usize,
    pub(crate) read: Vec<&'static str>,
    delegated: bool,
}

impl<'a> Attributes<'a> {
    pub fn new(op: &'a Op, results: usize) -> Self {
        Self { op, results, read: vec![NEEDED_BY], delegated: false }
    }

    pub fn op(&self) -> &'a Op {
        self.op
    }

    /// How many results the node has.
    pub fn results(&self) -> usize {
        self.results
    }

    fn get<T>(
        &mut self,
        name: &'static str,
        expected: &str,
        convert: impl FnOnce(&'a Attribute) -> Option<T>,
    ) -> Result<Option<T>> {
        self.read.push(name);
        let Some(attribute) = self.op.attributes.get(name) else { return Ok(None) };
        match convert(attribute) {
            Some(value) => Ok(Some(value)),
            None => bail!("attribute '{name}' of {} must be {expected}", self.op.name),
        }
    }

    /// Reads an attribute that has no default: `attributes.required("axis", Attributes::int)`.
    pub fn required<T>(
        &mut self,
        name: &'static str,
        read: impl FnOnce(&mut Self, &'static str) -> Result<Option<T>>,
    ) -> Result<T> {
        read(self, name)?.ok_or_else(|| Error::invalid(format!("{} needs attribute '{name}'", self.op.name)))
    }

    pub fn int(&mut self, name: &'static str) -> Result<Option<i64>> {
        self.get(name, "an integer", Attribute::int)
    }

    pub fn int_or(&mut self, name: &'static str, default: i64) -> Result<i64> {
        Ok(self.int(name)?.unwrap_or(default))
    }

    /// A number of things: at least 1, and small enough to multiply a size by.
    pub fn count(&mut self, name: &'static str) -> Result<Option<usize>> {
        let count = |attribute: &Attribute| attribute.int().filter(|count| (1..=i32::MAX.into()).contains(count));
        Ok(self.get(name, "an integer from 1 to 2147483647", count)?.map(|count| count as usize))
    }

    pub fn count_or(&mut self, name: &'static str, default: usize) -> Result<usize> {
        Ok(self.count(name)?.unwrap_or(default))
    }

    pub fn flag(&mut self, name: &'static str, default: bool) -> Result<bool> {
        Ok(self.int(name)?.map_or(default, |value| value != 0))
    }

    pub fn float(&mut self, name: &'static str) -> Result<Option<f32>> {
        self.get(name, "a number", Attribute::float)
    }

    pub fn float_or(&mut self, name: &'static str, default: f32) -> Result<f32> {
        Ok(self.float(name)?.unwrap_or(default))
    }

    pub fn text(&mut self, name: &'static str) -> Result<Option<&'a str>> {
        self.get(name, "a string", Attribute::text)
    }

    /// One of a set of strings. The first is the default.
    pub fn choice<T: Copy>(&mut self, name: &'static str, choices: &[(&str, T)]) -> Result<T> {
        let Some(text) = self.text(name)? else { return Ok(choices[0].1) };
        match choices.iter().find(|(spelling, _)| *spelling == text) {
            Some((_, choice)) => Ok(*choice),
            None => {
                let spellings = choices.iter().map(|choice| choice.0).collect::<Vec<_>>().join(", ");
                bail!("attribute '{name}' of {} is '{text}', but must be one of {spellings}", self.op.name)
            }
        }
    }

    /// An element type, by ONNX's number or by its name in the protocol. ONNX's 0 means none.
    pub fn dtype(&mut self, name: &'static str) -> Result<Option<DType>> {
        let code = |attribute: &Attribute| {
            attribute.int().or(attribute.text().and_then(DType::from_name).map(DType::onnx_code))
        };
        let code = self.get(name, "an element type, such as 1 or \"FP32\"", code)?;
        code.filter(|&code| code != 0).map(DType::from_onnx_code).transpose()
    }

    pub fn ints(&mut self, name: &'static str) -> Result<Option<Vec<i64>>> {
        self.get(name, "a list of integers", |attribute| attribute.ints().map(<[i64]>::to_vec))
    }

    pub fn floats(&mut self, name: &'static str) -> Result<Option<Vec<f32>>> {
        self.get(name, "a list of numbers", |attribute| match attribute {
            Attribute::Floats(values) => Some(values.clone()),
            _ => attribute.ints().map(|values| values.iter().map(|&value| value as f32).collect()),
        })
    }

    pub fn texts(&mut self, name: &'static str) -> Result<Option<Vec<Text>>> {
        self.get(name, "a list of strings", |attribute| match attribute {
            Attribute::Texts(texts) => Some(texts.clone()),
            _ => attribute.ints().filter(|values| values.is_empty()).map(|_| Vec::new()),
        })
    }

    pub fn tensor(&mut self, name: &'static str) -> Result<Option<Tensor>> {
        self.get(
            name,
            "a tensor",
            |attribute| if let Attribute::Tensor(it) = attribute { Some(it.clone()) } else { None },
        )
    }

    pub fn dims(&mut self, name: &'static str) -> Result<Option<Vec<Dim>>> {
        self.get(name, "sizes", |attribute| if let Attribute::Dims(it) = attribute { Some(it.clone()) } else { None })
    }

    pub fn formula(&mut self, name: &'static str) -> Result<Option<Formula>> {
        self.get(
            name,
            "a formula",
            |attribute| if let Attribute::Formula(it) = attribute { Some(it.clone()) } else { None },
        )
    }

    /// The files that the importer gave to one of the [operators that read any](crate::files).
    pub fn files(&mut self) -> Result<&'a AttachedFiles> {
        self.text(FOLDER)?;
        let files = |attribute: &'a Attribute| if let Attribute::Files(it) = attribute { Some(it) } else { None };
        self.required(FILES, |this, name| this.get(name, "files", files))
    }

    /// Leaves the attributes that are not read to be checked by an operator that this one wraps.
    pub(crate) fn delegate(&mut self) {
        self.delegated = true;
    }

    /// Refuses any attribute that was not read.
    pub fn finish(mut self) -> Result<()> {
        if self.delegated {
            return Ok(());
        }
        let Some(stray) = self.op.attributes.keys().find(|name| !self.read.contains(&name.as_str())) else {
            return Ok(());
        };
        self.read.retain(|name| !name.starts_with('$'));
        let known = if self.read.is_empty() { "none".to_owned() } else { self.read.join(", ") };
        bail!("{} has no attribute '{stray}' (it takes {known})", self.op.name)
    }
}
