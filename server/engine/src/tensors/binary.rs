//! Tensors as little-endian bytes. A `BYTES` element is a 32-bit length and then its bytes.

use bytes::{Buf, Bytes};
use millrace_ir::{DType, Tensor, Text};

use super::{Admit, Layout};
use crate::error::{Code, Error, Result};

pub fn decode(Layout { dtype, shape, count }: Layout, mut raw: Bytes, admit: &mut Admit<'_>) -> Result<Tensor> {
    if dtype != DType::Text {
        admit(copied_bytes(dtype, &raw))?;
        return Tensor::from_bytes(dtype, shape, raw).map_err(|error| Error::invalid(error.message));
    }
    // A shape that outruns its data is refused below. The list is copied once, into the tensor.
    let most = count.min(raw.len() / 4);
    admit(2 * most * size_of::<Text>())?;
    let mut texts = Vec::with_capacity(most);
    for index in 0..count {
        let len = raw.try_get_u32_le().ok().map(|len| len as usize).filter(|&len| len <= raw.len());
        let len = len.ok_or_else(|| Error::invalid(format!("element {index} runs past the tensor's binary data")))?;
        texts.push(raw.split_to(len));
    }
    if !raw.is_empty() {
        return Err(Error::invalid(format!("{} bytes are left after the {count} elements of {shape:?}", raw.len())));
    }
    Ok(Tensor::from_texts(shape, texts)?)
}

/// What [`Tensor::from_bytes`] allocates.
pub fn copied_bytes(dtype: DType, raw: &[u8]) -> usize {
    let is_misaligned = !raw.as_ptr().addr().is_multiple_of(dtype.size());
    if is_misaligned || (dtype == DType::Bool && raw.iter().any(|&byte| byte > 1)) { raw.len() } else { 0 }
}

pub fn encode(tensor: &Tensor) -> Result<Bytes> {
    if let Some(bytes) = tensor.bytes() {
        return Ok(bytes.clone());
    }
    let mut raw = Vec::new();
    for text in tensor.data::<Text>() {
        let len = u32::try_from(text.len()).map_err(|_| Code::TooLarge.error("an element is over 4 GiB"))?;
        raw.extend_from_slice(&len.to_le_bytes());
        raw.extend_from_slice(text);
    }
    Ok(raw.into())
}
