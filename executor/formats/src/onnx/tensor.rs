//! Tensors, however ONNX stores them, to literals.

use bytes::Bytes;
use millrace_ir::heap;
use millrace_ir::{
    DType, Data, DataMut, Error, Literal, OwnedData, Result, Tensor, bail, byte_size, element_count, ensure,
};

use super::external::Files;
use super::proto;
use crate::limits::{Allowance, check_rank};

pub(super) fn blame(tensor: &proto::Tensor, error: Error) -> Error {
    if tensor.name.is_empty() {
        error.within("a tensor")
    } else {
        error.within(format_args!("tensor '{}'", tensor.name))
    }
}

pub(super) fn dense(tensor: &proto::Tensor, files: &Files<'_>, allowance: &mut Allowance) -> Result<Literal> {
    read_dense(tensor, files, allowance).map_err(|error| blame(tensor, error))
}

pub(super) fn sparse(tensor: &proto::SparseTensor, files: &Files<'_>, allowance: &mut Allowance) -> Result<Literal> {
    let Some(named) = &tensor.values else { bail!("a sparse tensor has no values") };
    let values = dense(named, files, allowance)?.to_tensor()?;
    let indices = match &tensor.indices {
        Some(indices) => dense(indices, files, allowance)?.to_tensor()?,
        None => Tensor::vector::<i64>(Vec::new()),
    };
    scatter(&values, &indices, &tensor.dims, allowance).map(Literal::Tensor).map_err(|error| blame(named, error))
}

pub(super) fn shape(dims: &[i64]) -> Result<Vec<usize>> {
    check_rank(dims.len())?;
    let sizes = dims.iter().map(|&size| usize::try_from(size)).collect::<Result<Vec<_>, _>>();
    let sizes = sizes.map_err(|_| Error::invalid(format!("its shape {dims:?} has a negative size")))?;
    // No file could hold such a tensor, so the fault is the program's.
    element_count(&sizes).map_err(|error| Error::invalid(error.message))?;
    Ok(sizes)
}

fn read_dense(tensor: &proto::Tensor, files: &Files<'_>, allowance: &mut Allowance) -> Result<Literal> {
    if tensor.segment.is_some() {
        return Err(Error::unsupported("tensors in segments are not supported"));
    }
    let (dtype, shape) = (DType::from_onnx_code(tensor.data_type.into())?, shape(&tensor.dims)?);
    let size = byte_size(dtype, &shape)?;
    if !tensor.is_external && tensor.raw_data.is_empty() {
        let typed = typed(tensor, dtype, shape)?;
        allowance.count_bytes(typed.size_bytes())?;
        return Ok(Literal::Tensor(typed));
    }
    ensure!(dtype != DType::Text, "strings cannot be stored as raw or external data");
    let bytes = if tensor.is_external { files.data(tensor, size)? } else { tensor.raw_data.clone() };
    ensure!(bytes.len() == size, "{dtype} {shape:?} takes {size} bytes, but its data has {}", bytes.len());
    // These bytes are shared, but any number of tensors may name them, and each is packed later.
    allowance.count_bytes(size)?;
    if dtype == DType::Bool && heap::mapped_parts(&bytes).flatten().any(|&byte| byte > 1) {
        return Literal::Raw { dtype, shape, bytes }.to_tensor().map(Literal::Tensor);
    }
    Ok(Literal::Raw { dtype, shape, bytes })
}

/// Reads the repeated field that holds elements of this type.
fn typed(tensor: &proto::Tensor, dtype: DType, shape: Vec<usize>) -> Result<Tensor> {
    let flat = match dtype {
        DType::F32 => Tensor::vector(heap::copied(&tensor.float_data)),
        DType::F64 => Tensor::vector(heap::copied(&tensor.double_data)),
        DType::I32 => Tensor::vector(heap::copied(&tensor.int32_data)),
        DType::I64 => Tensor::vector(heap::copied(&tensor.int64_data)),
        DType::U64 => Tensor::vector(heap::copied(&tensor.uint64_data)),
        DType::Text => Tensor::vector(heap::copied(&tensor.string_data)),
        DType::U32 => narrowed(dtype, &mut tensor.uint64_data.iter().map(|&value| value.into()))?,
        DType::Bool => narrowed(dtype, &mut tensor.int32_data.iter().map(|&value| (value != 0).into()))?,
        DType::U8 | DType::I8 | DType::U16 | DType::I16 | DType::F16 | DType::BF16 => {
            narrowed(dtype, &mut tensor.int32_data.iter().map(|&value| value.into()))?
        }
    };
    let (needed, given) = (element_count(&shape)?, flat.view().len());
    ensure!(needed == given, "{dtype} {shape:?} has {needed} elements, but its data has {given}");
    flat.reshaped(shape)
}

/// Elements whose bits are stored in wider integers, which writers extend with or without the sign.
fn narrowed(dtype: DType, values: &mut dyn ExactSizeIterator<Item = i128>) -> Result<Tensor> {
    let (count, width) = (values.len(), dtype.size());
    let range = -(1 << (8 * width - 1))..1 << (8 * width);
    let mut bytes = heap::with_capacity(count * width);
    for value in values {
        ensure!(range.contains(&value), "{value} does not fit {dtype}");
        bytes.extend_from_slice(&value.to_le_bytes()[..width]);
    }
    Tensor::from_bytes(dtype, vec![count], Bytes::from(bytes))
}

fn scatter(values: &Tensor, indices: &Tensor, dims: &[i64], allowance: &mut Allowance) -> Result<Tensor> {
    let (dtype, shape, count) = (values.dtype(), shape(dims)?, values.view().len());
    let elements = element_count(&shape)?;
    ensure!(indices.dtype() == DType::I64, "its sparse indices are {}, not INT64", indices.dtype());
    // An index is either a position in the flat tensor or one coordinate for each axis.
    let extents = match indices.shape() {
        [rows] if *rows == count => vec![elements],
        [rows, rank] if *rows == count && *rank == shape.len() => shape.clone(),
        other => bail!("sparse indices of shape {other:?} do not fit {count} values and {} axes", shape.len()),
    };
    allowance.spend_bytes(byte_size(dtype, &shape)?)?;
    let (mut dense, width) = (OwnedData::zeroed(dtype, elements), dtype.size());
    for from in 0..count {
        let index = &indices.data::<i64>()[from * extents.len()..][..extents.len()];
        let step = |flat: usize, (&at, &extent): (&i64, &usize)| {
            usize::try_from(at).ok().filter(|&at| at < extent).map(|at| flat * extent + at)
        };
        let Some(to) = index.iter().zip(&extents).try_fold(0, step) else {
            bail!("sparse index {index:?} is out of range for shape {shape:?}");
        };
        match (dense.as_mut(), values.view().raw) {
            (DataMut::Texts(dense), Data::Texts(values)) => dense[to] = values[from].clone(),
            (DataMut::Bytes(dense), Data::Bytes(values)) => {
                dense[to * width..][..width].copy_from_slice(&values[from * width..][..width]);
            }
            _ => unreachable!("both have one type"),
        }
    }
    Ok(dense.into_tensor(dtype, shape))
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;
    use millrace_ir::Literal;

    use crate::onnx::testing::*;
    use crate::testing::{check_imports, check_refusals, import};

    fn stored(tensor: Tensor) -> Bytes {
        with_initializers([tensor])
    }

    fn in_int32(data_type: i32, data: [i32; 2]) -> Bytes {
        stored(Tensor { int32_data: data.into(), ..tensor(data_type, &[2]) })
    }

    fn raw(data_type: i32, dims: &[i64], data: &'static [u8]) -> Tensor {
        Tensor { raw_data: data.into(), ..tensor(data_type, dims) }
    }

    fn sparse(dims: &[i64], index_dims: &[i64], indices: &[i64]) -> SparseTensor {
        let indices = Tensor { int64_data: indices.into(), ..tensor(7, index_dims) };
        SparseTensor { values: Some(raw(2, &[2], &[7, 9])), indices: Some(indices), dims: dims.into() }
    }

    fn stored_sparse(tensor: SparseTensor) -> Bytes {
        encode(&model(Graph { sparse_initializers: vec![tensor], ..reading_w() }, []))
    }

    #[test]
    fn every_type_is_read_from_its_field() {
        check_imports([
            (stored(Tensor { float_data: vec![0.5], ..tensor(1, &[]) }), "y = Neg(FP32 [] [0.5])"),
            (stored(Tensor { double_data: vec![0.1], ..tensor(11, &[1]) }), "y = Neg(FP64 [1] [0.1])"),
            (stored(Tensor { int64_data: vec![-1 << 40], ..tensor(7, &[]) }), "y = Neg(INT64 [] [-1099511627776])"),
            (stored(Tensor { uint64_data: vec![1 << 31], ..tensor(12, &[]) }), "y = Neg(UINT32 [] [2147483648])"),
            (stored(Tensor { uint64_data: vec![1 << 32], ..tensor(13, &[]) }), "y = Neg(UINT64 [] [4294967296])"),
            (stored(Tensor { string_data: vec!["a".into()], ..tensor(8, &[]) }), r#"y = Neg(BYTES [] [b"a"])"#),
            (in_int32(2, [0, 255]), "y = Neg(UINT8 [2] [0, 255])"),
            (in_int32(3, [-128, 255]), "y = Neg(INT8 [2] [-128, -1])"),
            (in_int32(4, [1, 65535]), "y = Neg(UINT16 [2] [1, 65535])"),
            (in_int32(5, [1, -32768]), "y = Neg(INT16 [2] [1, -32768])"),
            (in_int32(6, [1, -70000]), "y = Neg(INT32 [2] [1, -70000])"),
            (in_int32(9, [0, 256]), "y = Neg(BOOL [2] [0, 1])"),
            (in_int32(10, [0x3C00, 0xC000]), "y = Neg(FP16 [2] [1.0, -2.0])"),
            (in_int32(16, [0x3F80, 0xC000]), "y = Neg(BF16 [2] [1.0, -2.0])"),
            (stored(raw(9, &[2], &[0, 7])), "y = Neg(BOOL [2] [0, 1])"),
            (stored(raw(1, &[3, 0], &[])), "y = Neg(FP32 [3, 0] [])"),
        ]);
    }

    #[test]
    fn raw_data_is_not_copied() {
        let weights = || raw(1, &[1], &[0, 0, 128, 63]);
        for file in [stored(weights()), file([node("y = Constant()", [value(weights())])], [])] {
            let program = import(file.clone()).unwrap();
            let [Literal::Raw { bytes, .. }] = &program.literals[..] else { panic!("{:?}", program.literals) };
            assert!(file.as_ptr_range().contains(&bytes.as_ptr()));
            assert_eq!(
                (&bytes[..], program.graph.nodes.iter().any(|it| it.op.is("Constant"))),
                (&[0, 0, 128, 63][..], false)
            );
        }
    }

    #[test]
    fn sparse_tensors_become_dense() {
        let expected = "y = Neg(UINT8 [2, 3] [0, 7, 0, 0, 0, 9])";
        let attribute =
            Attribute { sparse_tensor: Some(sparse(&[2, 3], &[2], &[1, 5]).into()), ..attribute("sparse_value") };
        check_imports([
            (stored_sparse(sparse(&[2, 3], &[2], &[1, 5])), expected),
            (stored_sparse(sparse(&[2, 3], &[2, 2], &[0, 1, 1, 2])), expected),
            (file([node("w = Constant()", [attribute]), node("y = Neg(w)", [])], []), expected),
        ]);
    }

    #[test]
    fn bad_tensors_are_refused() {
        check_refusals([
            (stored(raw(1, &[2], &[0; 7])), "InvalidProgram: tensor 'w': FP32 [2] takes 8 bytes, but its data has 7"),
            (stored(tensor(1, &[1 << 40])), "has 1099511627776 elements, but its data has 0"),
            (stored(tensor(1, &[1 << 40, 1 << 40])), "InvalidProgram: tensor 'w': a tensor of shape"),
            (stored(tensor(1, &[-1])), "negative"),
            (stored(tensor(1, &[1; 33])), "33 axes"),
            (stored(tensor(14, &[0])), "Unsupported: tensor 'w': ONNX element type 14"),
            (stored(raw(8, &[1], b"a")), "strings cannot"),
            (stored(Tensor { segment: Some(Unread {}), ..tensor(1, &[0]) }), "segments"),
            (in_int32(2, [0, 256]), "256 does not fit UINT8"),
            (stored_sparse(sparse(&[2, 3], &[2, 2], &[0, 3, 1, 0])), "index [0, 3] is out of range"),
            (stored_sparse(sparse(&[2, 3], &[2], &[-1, 0])), "index [-1] is out of range"),
            (stored_sparse(sparse(&[2, 3], &[1], &[0])), "do not fit 2 values"),
            (stored_sparse(sparse(&[1 << 30], &[2], &[0, 1])), "expands to more than 256 MiB"),
        ]);
    }
}
