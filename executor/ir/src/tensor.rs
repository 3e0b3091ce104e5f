//! Dense row-major tensors: shared and immutable, borrowed, or being written.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use bytes::Bytes;
use half::{bf16, f16};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::heap::Collect;
use crate::{DType, Error, MAX_RANK, Result, ensure, heap};

/// Arena slots and packed weights start on a multiple of this: a cache line, and the widest vector.
pub const ALIGNMENT: usize = 64;

/// An element of a `BYTES` tensor. Copies share their characters.
pub type Text = Bytes;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Data<'a> {
    Bytes(&'a [u8]),
    Texts(&'a [Text]),
}

#[derive(Debug)]
pub enum DataMut<'a> {
    Bytes(&'a mut [u8]),
    Texts(&'a mut [Text]),
}

/// A Rust type that tensor data can be read as. Only its width has to match, so moving FP32 as `u32` is fine.
pub trait Element: Clone + Default + Send + Sync + 'static {
    const DTYPE: DType;

    /// Panics if numbers are read as text or text as numbers.
    fn read(data: Data<'_>) -> &[Self];
    fn write(data: DataMut<'_>) -> &mut [Self];
    fn as_data(elements: &[Self]) -> Data<'_>;
}

macro_rules! numeric_elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;

            fn read(data: Data<'_>) -> &[Self] {
                match data {
                    // An empty slice's address need not be aligned.
                    Data::Bytes([]) => &[],
                    Data::Bytes(bytes) => bytemuck::cast_slice(bytes),
                    Data::Texts(_) => panic!("text read as numbers"),
                }
            }

            fn write(data: DataMut<'_>) -> &mut [Self] {
                match data {
                    DataMut::Bytes([]) => &mut [],
                    DataMut::Bytes(bytes) => bytemuck::cast_slice_mut(bytes),
                    DataMut::Texts(_) => panic!("text written as numbers"),
                }
            }

            fn as_data(elements: &[Self]) -> Data<'_> {
                Data::Bytes(bytemuck::cast_slice(elements))
            }
        }
    )*};
}

numeric_elements!(u8 => U8, u16 => U16, u32 => U32, u64 => U64, i8 => I8, i16 => I16, i32 => I32, i64 => I64);
numeric_elements!(f16 => F16, bf16 => BF16, f32 => F32, f64 => F64);

impl Element for Text {
    const DTYPE: DType = DType::Text;

    fn read(data: Data<'_>) -> &[Self] {
        let Data::Texts(texts) = data else { panic!("numbers read as text") };
        texts
    }

    fn write(data: DataMut<'_>) -> &mut [Self] {
        let DataMut::Texts(texts) = data else { panic!("numbers written as text") };
        texts
    }

    fn as_data(elements: &[Self]) -> Data<'_> {
        Data::Texts(elements)
    }
}

/// The number of elements in a shape. It is an error if the sizes that are not zero overflow, so that no product of
/// some of a real tensor's sizes can.
pub fn element_count(shape: &[usize]) -> Result<usize> {
    ensure!(shape.len() <= MAX_RANK, "a tensor has {} axes, and the limit is {MAX_RANK}", shape.len());
    let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size.max(1)));
    match count.filter(|&count| count <= isize::MAX as usize / ALIGNMENT) {
        Some(count) => Ok(if shape.contains(&0) { 0 } else { count }),
        None => Err(Error::too_large(format!("a tensor of shape {shape:?} is too large to address"))),
    }
}

pub fn byte_size(dtype: DType, shape: &[usize]) -> Result<usize> {
    Ok(element_count(shape)? * dtype.size())
}

/// A borrowed tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct View<'a> {
    pub dtype: DType,
    pub shape: &'a [usize],
    pub raw: Data<'a>,
}

impl<'a> View<'a> {
    pub fn of<T: Element>(shape: &'a [usize], elements: &'a [T]) -> Self {
        Self { dtype: T::DTYPE, shape, raw: T::as_data(elements) }
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    pub fn data<T: Element>(&self) -> &'a [T] {
        assert_eq!(size_of::<T>(), self.dtype.size(), "{} read at another width", self.dtype);
        T::read(self.raw)
    }

    /// Panics for `BYTES` tensors, whose elements are not in one piece.
    pub fn bytes(&self) -> &'a [u8] {
        u8::read(self.raw)
    }

    pub fn to_tensor(&self) -> Tensor {
        let storage = match self.raw {
            Data::Bytes(bytes) => Storage::Bytes(aligned_copy(bytes)),
            Data::Texts(texts) => Storage::texts(texts),
        };
        Tensor { dtype: self.dtype, shape: self.shape.to_vec(), storage }
    }
}

/// Zeroed heap memory for a tensor that is being written.
#[derive(Debug)]
pub enum OwnedData {
    /// Words, so that every element type is aligned, and how many of their bytes are used.
    Words(Vec<u64>, usize),
    Texts(Vec<Text>),
}

impl OwnedData {
    pub fn zeroed(dtype: DType, count: usize) -> Self {
        match dtype {
            DType::Text => Self::Texts(heap::filled(Text::new(), count)),
            _ => Self::Words(heap::filled(0, (count * dtype.size()).div_ceil(8)), count * dtype.size()),
        }
    }

    pub fn as_mut(&mut self) -> DataMut<'_> {
        match self {
            Self::Words(words, len) => DataMut::Bytes(&mut bytemuck::cast_slice_mut(words)[..*len]),
            Self::Texts(texts) => DataMut::Texts(texts),
        }
    }

    pub fn into_tensor(self, dtype: DType, shape: Vec<usize>) -> Tensor {
        let storage = match self {
            Self::Words(words, len) => Storage::Bytes(Bytes::from_owner(Elements(words)).slice(..len)),
            Self::Texts(texts) => Storage::moved_texts(texts),
        };
        Tensor { dtype, shape, storage }
    }
}

struct Elements<T>(Vec<T>);

impl<T: Element> AsRef<[u8]> for Elements<T> {
    fn as_ref(&self) -> &[u8] {
        u8::read(T::as_data(&self.0))
    }
}

fn aligned_copy(bytes: &[u8]) -> Bytes {
    aligned_join([bytes], bytes.len())
}

/// One copy of parts that are `len` bytes in all, aligned for every element type.
pub(crate) fn aligned_join<'a>(parts: impl IntoIterator<Item = &'a [u8]>, len: usize) -> Bytes {
    let (mut words, mut start) = (heap::filled(0u64, len.div_ceil(8)), 0);
    for part in parts {
        bytemuck::cast_slice_mut(&mut words)[start..][..part.len()].copy_from_slice(part);
        start += part.len();
    }
    Bytes::from_owner(Elements(words)).slice(..len)
}

/// An immutable tensor, cheap to clone. Tensors are equal when their bits are.
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    storage: Storage,
}

#[derive(Clone, Serialize, Deserialize)]
enum Storage {
    Bytes(Bytes),
    Texts(Arc<[Text]>),
}

impl Storage {
    fn texts(texts: &[Text]) -> Self {
        // A string's first copy allocates the count of its sharers.
        heap::reserve_for::<[Text; 2]>(texts.len());
        Self::Texts(texts.into())
    }

    fn moved_texts(texts: Vec<Text>) -> Self {
        heap::reserve_for::<Text>(texts.len());
        Self::Texts(texts.into())
    }
}

impl Tensor {
    /// Takes little-endian elements, copying them only if they are misaligned or hold a `BOOL` above 1.
    pub fn from_bytes(dtype: DType, shape: Vec<usize>, mut bytes: Bytes) -> Result<Self> {
        ensure!(dtype != DType::Text, "a BYTES tensor cannot be read from raw data");
        let size = byte_size(dtype, &shape)?;
        ensure!(size == bytes.len(), "{dtype} {shape:?} takes {size} bytes, but {} were given", bytes.len());
        if dtype == DType::Bool && bytes.iter().any(|&byte| byte > 1) {
            heap::reserve(size);
            bytes = bytes.iter().map(|&byte| byte.min(1)).collect();
        } else if !bytes.as_ptr().addr().is_multiple_of(dtype.size()) {
            bytes = aligned_copy(&bytes);
        }
        Ok(Self { dtype, shape, storage: Storage::Bytes(bytes) })
    }

    /// Panics if the shape does not hold exactly these elements.
    pub fn from_vec<T: Element>(shape: Vec<usize>, elements: Vec<T>) -> Self {
        assert_eq!(element_count(&shape), Ok(elements.len()), "the elements do not fill {shape:?}");
        let storage = match T::as_data(&elements) {
            Data::Texts(texts) => Storage::texts(texts),
            Data::Bytes(_) => Storage::Bytes(Bytes::from_owner(Elements(elements))),
        };
        Self { dtype: T::DTYPE, shape, storage }
    }

    pub fn from_texts(shape: Vec<usize>, texts: Vec<Text>) -> Result<Self> {
        let count = element_count(&shape)?;
        ensure!(count == texts.len(), "shape {shape:?} holds {count} elements, but {} were given", texts.len());
        Ok(Self { dtype: DType::Text, shape, storage: Storage::moved_texts(texts) })
    }

    /// Panics if the shape does not hold exactly these elements.
    pub fn from_bools(shape: Vec<usize>, flags: impl IntoIterator<Item = bool>) -> Self {
        Self { dtype: DType::Bool, ..Self::from_vec(shape, flags.into_iter().map(u8::from).collect_reserved()) }
    }

    pub fn scalar<T: Element>(element: T) -> Self {
        Self::from_vec(Vec::new(), vec![element])
    }

    pub fn vector<T: Element>(elements: Vec<T>) -> Self {
        Self::from_vec(vec![elements.len()], elements)
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn view(&self) -> View<'_> {
        let raw = match &self.storage {
            Storage::Bytes(bytes) => Data::Bytes(bytes),
            Storage::Texts(texts) => Data::Texts(texts),
        };
        View { dtype: self.dtype, shape: &self.shape, raw }
    }

    pub fn data<T: Element>(&self) -> &[T] {
        self.view().data()
    }

    /// The elements' bytes, or `None` for a `BYTES` tensor.
    pub fn bytes(&self) -> Option<&Bytes> {
        match &self.storage {
            Storage::Bytes(bytes) => Some(bytes),
            Storage::Texts(_) => None,
        }
    }

    /// Bytes held, with the characters of a `BYTES` tensor.
    pub fn size_bytes(&self) -> usize {
        match &self.storage {
            Storage::Bytes(bytes) => bytes.len(),
            Storage::Texts(texts) => texts.iter().map(|text| text.len() + size_of::<Text>()).sum(),
        }
    }

    pub fn reshaped(self, shape: Vec<usize>) -> Result<Self> {
        ensure!(element_count(&shape)? == self.view().len(), "cannot reshape {:?} to {shape:?}", self.shape);
        Ok(Self { shape, ..self })
    }
}

impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        self.view() == other.view()
    }
}

impl Eq for Tensor {}

impl Hash for Tensor {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.view().hash(state);
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn first<T: Element + fmt::Debug>(tensor: &Tensor, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.debug_list().entries(tensor.data::<T>().iter().take(64)).finish()
        }
        write!(f, "{} {:?} ", self.dtype, self.shape)?;
        let show = match self.dtype {
            DType::Bool | DType::U8 => first::<u8>,
            DType::U16 => first::<u16>,
            DType::U32 => first::<u32>,
            DType::U64 => first::<u64>,
            DType::I8 => first::<i8>,
            DType::I16 => first::<i16>,
            DType::I32 => first::<i32>,
            DType::I64 => first::<i64>,
            DType::F16 => first::<f16>,
            DType::BF16 => first::<bf16>,
            DType::F32 => first::<f32>,
            DType::F64 => first::<f64>,
            DType::Text => first::<Text>,
        };
        show(self, f)
    }
}

impl Serialize for Tensor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.dtype, &self.shape, &self.storage).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Tensor {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let tensor = match Deserialize::deserialize(deserializer)? {
            (dtype, shape, Storage::Bytes(bytes)) => Self::from_bytes(dtype, shape, bytes),
            (_, shape, Storage::Texts(texts)) => Self::from_texts(shape, heap::copied(&texts)),
        };
        tensor.map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    #[test]
    fn aligned_bytes_are_shared_and_others_copied() {
        let whole = aligned_copy(&[0, 0, 0, 128, 63, 0, 0, 0]);
        let shared = Tensor::from_bytes(DType::F32, vec![2], whole.clone()).unwrap();
        assert_eq!(shared.bytes().unwrap().as_ptr(), whole.as_ptr());
        assert_eq!(Tensor::from_bytes(DType::F32, vec![], whole.slice(1..5)).unwrap().data::<f32>(), [1.0]);
    }

    #[test]
    fn booleans_are_normalised() {
        let tensor = Tensor::from_bytes(DType::Bool, vec![3], Bytes::from_static(&[0, 1, 7])).unwrap();
        assert_eq!(tensor, Tensor::from_bools(vec![3], [false, true, true]));
    }

    #[test]
    fn an_empty_shape_cannot_hide_an_overflow() {
        assert_eq!(element_count(&[0, 1 << 20]), Ok(0));
        assert_eq!(element_count(&[0, 1 << 40, 1 << 40]).unwrap_err().kind, ErrorKind::TooLarge);
    }
}
