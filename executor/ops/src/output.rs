//! Where an operator writes one result.

use millrace_ir::heap;
use millrace_ir::{DType, Data, DataMut, Element, Error, OwnedData, Result, Tensor, View, byte_size};

use crate::number::{Number, convert};

pub struct Output<'a> {
    dtype: DType,
    shape: Option<Vec<usize>>,
    memory: Memory<'a>,
    limit: usize,
}

enum Memory<'a> {
    Lent(&'a mut [u8]),
    Unallocated,
    Owned(OwnedData),
    Finished(Tensor),
}

impl<'a> Output<'a> {
    /// A result that goes into memory of exactly its size, aligned for its type.
    pub fn lent(dtype: DType, shape: Vec<usize>, memory: &'a mut [u8], limit: usize) -> Self {
        Self { dtype, shape: Some(shape), memory: Memory::Lent(memory), limit }
    }

    /// A result that is allocated when first written, unless it is above `limit` bytes.
    pub fn on_heap(dtype: DType, shape: Option<Vec<usize>>, limit: usize) -> Self {
        Self { dtype, shape, memory: Memory::Unallocated, limit }
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The shape that inference gave. Inference leaves a size open only when the operator must call
    /// [`Output::set_shape`] or when it overflowed, so this is an error for such a size.
    pub fn shape(&self) -> Result<Vec<usize>> {
        self.shape.clone().ok_or_else(|| Error::too_large("the size of a result overflows"))
    }

    /// The most bytes that a temporary may take.
    pub(crate) fn limit(&self) -> usize {
        self.limit
    }

    pub fn is_known_empty(&self) -> bool {
        self.shape.as_ref().is_some_and(|shape| shape.contains(&0))
    }

    /// Charges a temporary of this type and shape, on top of all that the operator holds by now. It is to be allocated
    /// before the next one is admitted.
    pub fn admit(&self, dtype: DType, shape: &[usize]) -> Result<()> {
        self.check_size(dtype, shape).map(heap::reserve)
    }

    /// Refuses what could never fit, and charges nothing.
    pub(crate) fn check_size(&self, dtype: DType, shape: &[usize]) -> Result<usize> {
        let size = byte_size(dtype, shape)?;
        if size <= self.limit {
            return Ok(size);
        }
        let limit = self.limit;
        Err(Error::too_large(format!(
            "{dtype} {shape:?} needs {size} bytes, and the memory limit (--memory-limit) leaves {limit}"
        )))
    }

    /// Gives the shape of a result whose size depends on data.
    pub fn set_shape(&mut self, shape: &[usize]) -> Result<()> {
        match &self.shape {
            Some(inferred) if inferred != shape => {
                Err(Error::internal(format!("a result has shape {shape:?}, but inference gave {inferred:?}")))
            }
            Some(_) => Ok(()),
            None => self.check_size(self.dtype, shape).map(|_| self.shape = Some(shape.to_vec())),
        }
    }

    pub fn raw(&mut self) -> Result<DataMut<'_>> {
        if let Memory::Unallocated = self.memory {
            let shape = self.shape()?;
            self.admit(self.dtype, &shape)?;
            self.memory = Memory::Owned(OwnedData::zeroed(self.dtype, shape.iter().product()));
        }
        match &mut self.memory {
            Memory::Lent(bytes) => Ok(DataMut::Bytes(bytes)),
            Memory::Owned(owned) => Ok(owned.as_mut()),
            _ => Err(Error::internal("a result was written twice")),
        }
    }

    /// The elements to write, as any type of the result's width.
    pub fn data<T: Element>(&mut self) -> Result<&mut [T]> {
        assert_eq!(size_of::<T>(), self.dtype.size(), "{} written at another width", self.dtype);
        Ok(T::write(self.raw()?))
    }

    /// Lets `fill` write the elements as `T`, and converts them if the result has another type. This is how 16-bit
    /// floats are computed in `f32` and rounded once.
    pub fn compute<T: Number>(&mut self, fill: impl FnOnce(&mut [T]) -> Result<()>) -> Result<()> {
        if self.dtype == T::DTYPE {
            return fill(self.data()?);
        }
        let shape = self.shape()?;
        self.admit(T::DTYPE, &shape)?;
        let mut elements = vec![T::ZERO; shape.iter().product()];
        fill(&mut elements)?;
        self.copy_from(View::of(&shape, &elements))
    }

    /// Writes the elements of a tensor with as many of them, converting numbers to the result's type.
    pub fn copy_from(&mut self, source: View<'_>) -> Result<()> {
        let dtype = self.dtype;
        match (source.raw, self.raw()?) {
            (Data::Texts(from), DataMut::Texts(to)) => to.clone_from_slice(from),
            (Data::Bytes(from), DataMut::Bytes(to)) if source.dtype == dtype => to.copy_from_slice(from),
            (_, to) => convert(source, dtype, to),
        }
        Ok(())
    }

    /// Gives the whole result, shape included, without a copy where the result is on the heap.
    pub fn set(&mut self, tensor: Tensor) -> Result<()> {
        self.set_shape(tensor.shape())?;
        if tensor.dtype() == self.dtype && matches!(self.memory, Memory::Unallocated) {
            self.memory = Memory::Finished(tensor);
            return Ok(());
        }
        self.copy_from(tensor.view())
    }

    /// What was written. Lent memory is copied.
    pub fn into_tensor(mut self) -> Result<Tensor> {
        let shape = self.shape()?;
        if self.is_known_empty() && matches!(self.memory, Memory::Unallocated) {
            self.raw()?;
        }
        match self.memory {
            Memory::Lent(bytes) => Ok(View { dtype: self.dtype, shape: &shape, raw: Data::Bytes(bytes) }.to_tensor()),
            Memory::Owned(owned) => Ok(owned.into_tensor(self.dtype, shape)),
            Memory::Finished(tensor) => Ok(tensor),
            Memory::Unallocated => Err(Error::internal("a result was not written")),
        }
    }
}
