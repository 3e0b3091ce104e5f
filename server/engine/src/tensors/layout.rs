//! What a request says of a tensor before its elements.

use millrace_ir::{DType, MAX_RANK, element_count};

use crate::error::{Error, Result};

pub struct Layout {
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// The elements that the shape claims.
    pub count: usize,
}

impl Layout {
    pub fn new(datatype: &str, shape: &[i64]) -> Result<Self> {
        let dtype = dtype_named(datatype)?;
        if shape.len() > MAX_RANK {
            return Err(Error::invalid(format!("it has {} axes, and the limit is {MAX_RANK}", shape.len())));
        }
        let negative = |_| Error::invalid(format!("shape {shape:?} has a negative size; give the real one"));
        let shape: Vec<usize> =
            shape.iter().map(|&size| usize::try_from(size).map_err(negative)).collect::<Result<_>>()?;
        let count = element_count(&shape).map_err(|error| Error::invalid(error.message))?;
        Ok(Self { dtype, shape, count })
    }
}

pub fn dtype_named(name: &str) -> Result<DType> {
    DType::from_name(name).ok_or_else(|| {
        let known: Vec<&str> = DType::all().map(DType::name).collect();
        Error::invalid(format!("{name:?} is not a datatype; use one of {}", known.join(", ")))
    })
}
