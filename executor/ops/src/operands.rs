//! A node's operands at each stage: their types, what is known of them, and their data.

use std::borrow::Cow;

use millrace_ir::{Block, DType, Data, DataMut, Dim, Element, Error, Fact, Result, Tensor, View, bail, ensure};

use crate::collective::Group;
use crate::number::{Number, converted};
use crate::{Inferred, Stop};

fn missing(index: usize) -> Error {
    Error::invalid(format!("input {index} is required"))
}

/// The position of an axis that may count from the end.
pub fn axis_index(axis: i64, rank: usize) -> Result<usize> {
    let index = if axis < 0 { axis + rank as i64 } else { axis };
    ensure!((0..rank as i64).contains(&index), "axis {axis} is out of range for rank {rank}");
    Ok(index as usize)
}

/// The positions of axes that may count from the end, and may not repeat.
pub fn axis_indices(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    let mut indices = Vec::new();
    for &axis in axes {
        let index = axis_index(axis, rank)?;
        ensure!(!indices.contains(&index), "axis {axis} is named twice");
        indices.push(index);
    }
    Ok(indices)
}

pub struct Types<'a> {
    operands: &'a [Option<DType>],
    /// The outputs of each block that the node owns.
    pub blocks: &'a [Vec<Fact>],
}

impl<'a> Types<'a> {
    pub fn new(operands: &'a [Option<DType>], blocks: &'a [Vec<Fact>]) -> Self {
        Self { operands, blocks }
    }

    pub fn count(&self) -> usize {
        self.operands.len()
    }

    pub fn optional(&self, index: usize) -> Option<DType> {
        self.operands.get(index).copied().flatten()
    }

    pub fn get(&self, index: usize) -> Result<DType> {
        self.optional(index).ok_or_else(|| missing(index))
    }

    /// The type of a required operand that must be `wanted`: `expect(0, "a float type", DType::is_float)`.
    pub fn expect(&self, index: usize, wanted: &str, allows: impl Fn(DType) -> bool) -> Result<DType> {
        let dtype = self.get(index)?;
        ensure!(allows(dtype), "input {index} is {dtype}, but must be {wanted}");
        Ok(dtype)
    }

    pub fn float(&self, index: usize) -> Result<DType> {
        self.expect(index, "a float type", DType::is_float)
    }

    pub fn number(&self, index: usize) -> Result<DType> {
        self.expect(index, "a number type", DType::is_number)
    }

    /// Checks a required operand that holds indices, axes or sizes.
    pub fn index(&self, index: usize) -> Result<DType> {
        self.expect(index, "INT64 or INT32", |dtype| matches!(dtype, DType::I64 | DType::I32))
    }

    pub fn optional_index(&self, index: usize) -> Result<()> {
        self.optional(index).map_or(Ok(()), |_| self.index(index).map(drop))
    }

    /// Checks that a required operand has this type.
    pub fn exactly(&self, index: usize, dtype: DType) -> Result<DType> {
        self.expect(index, dtype.name(), |actual| actual == dtype)
    }

    /// Checks that an operand has this type if it is there.
    pub fn optional_exactly(&self, index: usize, dtype: DType) -> Result<()> {
        self.optional(index).map_or(Ok(()), |_| self.exactly(index, dtype).map(drop))
    }
}

/// What is known of one operand.
#[derive(Clone, Copy, Debug)]
pub struct Operand<'a> {
    pub dtype: DType,
    pub shape: &'a [Dim],
    /// Its data, where that is at hand.
    pub tensor: Option<View<'a>>,
    /// The elements of a small integer tensor, where they follow from symbols.
    pub elements: Option<&'a [Dim]>,
    /// Whether it is the same for every request, even if its data is not at hand.
    pub constant: bool,
}

impl<'a> Operand<'a> {
    pub fn shaped(dtype: DType, shape: &'a [Dim]) -> Self {
        Self { dtype, shape, tensor: None, elements: None, constant: false }
    }

    pub fn of(tensor: View<'a>, shape: &'a [Dim]) -> Self {
        Self { tensor: Some(tensor), ..Self::shaped(tensor.dtype, shape) }
    }
}

pub struct Facts<'a> {
    operands: &'a [Option<Operand<'a>>],
    /// The outputs of each block that the node owns, when compiling. Sizes in them are known or `Unknown`.
    pub blocks: &'a [Vec<Fact>],
}

/// More numbers than any list of axes, sizes or pads has. It keeps a vast operand from being converted.
const MAX_LIST: usize = 1 << 16;

impl<'a> Facts<'a> {
    pub fn new(operands: &'a [Option<Operand<'a>>]) -> Self {
        Self { operands, blocks: &[] }
    }

    pub fn count(&self) -> usize {
        self.operands.len()
    }

    pub fn optional(&self, index: usize) -> Option<Operand<'a>> {
        self.operands.get(index).copied().flatten()
    }

    pub fn has(&self, index: usize) -> bool {
        self.optional(index).is_some()
    }

    pub fn present(&self) -> impl Iterator<Item = Operand<'a>> + use<'a> {
        self.operands.iter().copied().flatten()
    }

    pub fn get(&self, index: usize) -> Result<Operand<'a>> {
        self.optional(index).ok_or_else(|| missing(index))
    }

    pub fn shape(&self, index: usize) -> Result<&'a [Dim]> {
        Ok(self.get(index)?.shape)
    }

    /// The rank of an operand, or 0 if it is left out.
    pub fn rank(&self, index: usize) -> usize {
        self.optional(index).map_or(0, |operand| operand.shape.len())
    }

    /// Whether all operands from `first` on are constant or left out.
    pub fn constant_from(&self, first: usize) -> bool {
        self.operands.iter().skip(first).flatten().all(|operand| operand.constant)
    }

    /// The elements of a short list of integers, each known, symbolic or [`Dim::Unknown`]. Stops if its length is unknown.
    pub fn dims(&self, index: usize) -> Inferred<Vec<Dim>> {
        let operand = self.get(index)?;
        let count = Dim::product(operand.shape).size().ok_or(Stop::Unknown)?;
        ensure!(count <= MAX_LIST, "input {index} has {count} elements, but should be a short list");
        Ok(match (operand.tensor, operand.elements) {
            _ if count == 0 => Vec::new(),
            (Some(tensor), _) => converted::<i64>(tensor).iter().map(|&value| value.into()).collect(),
            (None, Some(elements)) => elements.to_vec(),
            (None, None) => vec![Dim::Unknown; count],
        })
    }

    /// The elements of a short list of integers. Stops unless all are known.
    pub fn ints(&self, index: usize) -> Inferred<Vec<i64>> {
        self.dims(index)?.iter().map(|dim| dim.known().ok_or(Stop::Unknown)).collect()
    }

    pub fn optional_ints(&self, index: usize) -> Inferred<Option<Vec<i64>>> {
        self.optional(index).map(|_| self.ints(index)).transpose()
    }

    /// The one element of an integer operand.
    pub fn dim(&self, index: usize) -> Inferred<Dim> {
        self.check_single(index)?;
        match self.dims(index) {
            Err(Stop::Unknown) => Ok(Dim::Unknown),
            dims => Ok(dims?.remove(0)),
        }
    }

    /// Refuses an operand that cannot hold exactly one element.
    pub fn check_single(&self, index: usize) -> Result<()> {
        let count = Dim::product(self.shape(index)?);
        ensure!(!count.differs(&Dim::ONE), "input {index} must have one element, but has {count}");
        Ok(())
    }

    /// The elements of a short list of numbers, or `None` if they are not known yet.
    pub fn floats(&self, index: usize) -> Result<Option<Vec<f64>>> {
        let Some(tensor) = self.get(index)?.tensor else { return Ok(None) };
        ensure!(tensor.len() <= MAX_LIST, "input {index} has {} elements, but should be a short list", tensor.len());
        Ok(Some(converted::<f64>(tensor).into_owned()))
    }
}

/// What an operator may ask of the run that it is part of.
pub trait RunContext {
    /// Runs a block that the node owns, in a fresh child scope.
    fn run(&self, block: usize, inputs: &[View<'_>]) -> Result<Vec<Tensor>>;

    /// What the compiler found of a block's outputs.
    fn output_facts(&self, block: usize) -> Vec<Fact>;

    /// A block's steps, and the plan's constants where they are at hand.
    fn compiled(&self, _block: usize) -> Option<(&Block, &[Option<Tensor>])> {
        None
    }

    /// Fails once the request has passed its deadline or been cancelled. Long evaluations ask now and then.
    fn check_wanted(&self) -> Result<()>;

    /// The size of all the model's weights on the host, which tells whether they could stay in cache between runs.
    fn weights_bytes(&self) -> usize {
        0
    }

    /// The request's other ranks, if it has any.
    fn group(&self) -> Option<&dyn Group> {
        None
    }

    /// How many pages each resident value has.
    fn resident_pages(&self) -> Result<usize> {
        Err(Error::invalid("there is no cache outside a request"))
    }

    /// Lends `work` one of the plan's resident values, of which it will write only the pages in `written`.
    fn with_resident(
        &self,
        _value: usize,
        _written: &[usize],
        _work: &mut dyn FnMut(Pages<'_>) -> Result<()>,
    ) -> Result<()> {
        Err(Error::invalid("there is no cache outside a request"))
    }
}

/// The pages of one resident value. Each has `len` bytes, and starts `stride` after the one before.
pub struct Pages<'a> {
    pub bytes: &'a mut [u8],
    pub stride: usize,
    pub len: usize,
}

impl Pages<'_> {
    #[inline]
    pub fn page<E: Element>(&self, page: usize) -> &[E] {
        E::read(Data::Bytes(&self.bytes[page * self.stride..][..self.len]))
    }

    #[inline]
    pub fn page_mut<E: Element>(&mut self, page: usize) -> &mut [E] {
        E::write(DataMut::Bytes(&mut self.bytes[page * self.stride..][..self.len]))
    }
}

/// For evaluating outside a request.
pub struct NoBlocks;

impl RunContext for NoBlocks {
    fn run(&self, _: usize, _: &[View<'_>]) -> Result<Vec<Tensor>> {
        Err(Error::internal("a block cannot run outside a request"))
    }

    fn output_facts(&self, _: usize) -> Vec<Fact> {
        Vec::new()
    }

    fn check_wanted(&self) -> Result<()> {
        Ok(())
    }
}

pub struct Inputs<'a> {
    operands: &'a [Option<View<'a>>],
    pub blocks: &'a dyn RunContext,
}

impl<'a> Inputs<'a> {
    pub fn new(operands: &'a [Option<View<'a>>], blocks: &'a dyn RunContext) -> Self {
        Self { operands, blocks }
    }

    pub fn all(&self) -> &'a [Option<View<'a>>] {
        self.operands
    }

    pub fn optional(&self, index: usize) -> Option<View<'a>> {
        self.operands.get(index).copied().flatten()
    }

    pub fn get(&self, index: usize) -> Result<View<'a>> {
        self.optional(index).ok_or_else(|| missing(index))
    }

    /// An operand's elements as `T`, borrowed if that is their type.
    pub fn numbers<T: Number>(&self, index: usize) -> Result<Cow<'a, [T]>> {
        Ok(converted(self.get(index)?))
    }

    pub fn optional_numbers<T: Number>(&self, index: usize) -> Option<Cow<'a, [T]>> {
        self.optional(index).map(converted)
    }

    /// The one element of an operand, as `T`.
    pub fn scalar<T: Number>(&self, index: usize) -> Result<T> {
        match self.numbers::<T>(index)?[..] {
            [value] => Ok(value),
            ref values => bail!("input {index} must have one element, but has {}", values.len()),
        }
    }

    pub fn optional_scalar<T: Number>(&self, index: usize) -> Result<Option<T>> {
        self.optional(index).map(|_| self.scalar(index)).transpose()
    }
}
