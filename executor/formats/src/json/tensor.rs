//! Tensors in JSON programs.

use millrace_ir::{DType, Error, Result, Tensor, element_count};

use super::document::{Items, Json, Object};
use crate::json_data::{Misfit, read_data};
use crate::limits::check_rank;

pub(super) const KEYS: &[&str] = &["name", "datatype", "shape", "data"];

pub(super) fn datatype(json: Json<'_>) -> Result<DType> {
    json.string().ok().and_then(|name| DType::from_name(&name)).ok_or_else(|| {
        json.expected(format_args!("one of {}", DType::all().map(DType::name).collect::<Vec<_>>().join(", ")))
    })
}

pub(super) fn axes(json: Json<'_>) -> Result<Items<'_>> {
    let axes = json.list()?;
    check_rank(axes.clone().count()).map_err(|error| json.blame(error))?;
    Ok(axes)
}

pub(super) fn read(object: &Object<'_>) -> Result<Tensor> {
    let dtype = datatype(object.required("datatype")?)?;
    let (sizes, data) = (object.required("shape")?, object.required("data")?);
    let size = |axis: Json<'_>| {
        axis.integer().and_then(|size| usize::try_from(size).ok()).ok_or_else(|| axis.expected("a size of 0 or more"))
    };
    let shape = axes(sizes)?.map(size).collect::<Result<Vec<_>>>()?;
    let count = element_count(&shape).map_err(|error| sizes.fault(error))?;

    if data.is_list() && data.list()?.next().is_some_and(Json::is_list) {
        check_nesting(data, &shape, dtype)?;
    } else if data.is_list() {
        data.list()?.try_for_each(|element| check_nesting(element, &[], dtype))?;
    } else {
        check_nesting(data, &[], dtype)?;
    }
    read_data(dtype, shape, count, data.text).map_err(|misfit| match misfit {
        Misfit::Element { text, .. } => {
            let mut element = data;
            element.text = text;
            unfit(element, dtype)
        }
        Misfit::Count { shape, given } => {
            data.fault(format_args!("shape {shape:?} has {count} elements, but the data has {given}"))
        }
    })
}

/// A program is held to more than a request is. Nested lists must follow the shape, so that a transposed matrix is
/// caught, and null is not NaN.
fn check_nesting(data: Json<'_>, shape: &[usize], dtype: DType) -> Result<()> {
    let Some((&size, inner)) = shape.split_first() else {
        return if data.is_list() || data.is_null() { Err(unfit(data, dtype)) } else { Ok(()) };
    };
    let given = data.list()?.try_fold(0, |given, item| check_nesting(item, inner, dtype).map(|()| given + 1))?;
    if given != size {
        return Err(data.fault(format_args!("the shape needs {size} items in this list, but it has {given}")));
    }
    Ok(())
}

pub(super) fn float(json: Json<'_>) -> Result<f32> {
    check_nesting(json, &[], DType::F32)?;
    let scalar = read_data(DType::F32, Vec::new(), 1, json.text).map_err(|_| unfit(json, DType::F32))?;
    Ok(scalar.data::<f32>()[0])
}

fn unfit(element: Json<'_>, dtype: DType) -> Error {
    match dtype {
        DType::Text => element.expected("a string"),
        DType::Bool => element.expected(format_args!("true or false for {dtype}")),
        _ if dtype.is_float() => element.expected(format_args!("a number that fits {dtype}")),
        _ => element.expected(format_args!("an integer that fits {dtype}")),
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::{check_imports, check_refusals};

    fn constant(datatype: &str, shape: &str, data: &str) -> String {
        let constant = format!(r#"{{"name": "w", "datatype": "{datatype}", "shape": {shape}, "data": {data}}}"#);
        format!(
            r#"{{"constants": [{constant}], "ops": [{{"op": "F", "inputs": ["w"], "outputs": ["y"]}}], "outputs": ["y"]}}"#
        )
    }

    #[test]
    fn every_datatype_is_exact() {
        let pair = |datatype, data| constant(datatype, "[2]", data);
        check_imports([
            (pair("BOOL", "[true, 0]"), "y = F(BOOL [2] [1, 0])"),
            (pair("UINT8", "[0, 255]"), "y = F(UINT8 [2] [0, 255])"),
            (pair("UINT16", "[2.0, 65535]"), "y = F(UINT16 [2] [2, 65535])"),
            (pair("UINT32", "[1e3, 4294967295]"), "y = F(UINT32 [2] [1000, 4294967295])"),
            (pair("UINT64", "[0, 18446744073709551615]"), "y = F(UINT64 [2] [0, 18446744073709551615])"),
            (pair("INT8", "[-128, 127]"), "y = F(INT8 [2] [-128, 127])"),
            (pair("INT16", "[-32768, -0]"), "y = F(INT16 [2] [-32768, 0])"),
            (pair("INT32", "[-2147483648, 1]"), "y = F(INT32 [2] [-2147483648, 1])"),
            (pair("INT64", "[-9007199254740993, 1]"), "y = F(INT64 [2] [-9007199254740993, 1])"),
            (pair("FP16", r#"[65504, "NaN"]"#), "y = F(FP16 [2] [65504.0, NaN])"),
            (pair("BF16", r#"[1.5, "Infinity"]"#), "y = F(BF16 [2] [1.5, inf])"),
            // Each is so near the midpoint of two numbers that FP32 would round it to that.
            (pair("FP16", "[1.0004882813, -1.0014648437]"), "y = F(FP16 [2] [1.0009766, -1.0009766])"),
            (pair("FP16", "[65519.999, 1e-60]"), "y = F(FP16 [2] [65504.0, 0.0])"),
            (pair("BF16", "[1.003906251, 1.00390625]"), "y = F(BF16 [2] [1.0078125, 1.0])"),
            // Just above the midpoint of two floats, which is the nearest double.
            (pair("FP32", "[1.00000005960464477539062501, -0]"), "y = F(FP32 [2] [1.0000001, -0.0])"),
            (pair("FP64", r#"[0.1, "-Infinity"]"#), "y = F(FP64 [2] [0.1, -inf])"),
            (pair("BYTES", r#"["a,]\"", "NaN"]"#), r#"y = F(BYTES [2] [b"a,]\"", b"NaN"])"#),
        ]);
    }

    #[test]
    fn data_is_flat_or_nested() {
        check_imports([
            (constant("INT8", "[2, 1]", "[1, 2]"), "y = F(INT8 [2, 1] [1, 2])"),
            (constant("INT8", "[2, 1]", "[ [1] ,\n[2] ]"), "y = F(INT8 [2, 1] [1, 2])"),
            (constant("INT8", "[]", "[1]"), "y = F(INT8 [] [1])"),
            (constant("INT8", "[]", "1"), "y = F(INT8 [] [1])"),
            (constant("INT8", "[2, 0]", "[[], []]"), "y = F(INT8 [2, 0] [])"),
            (constant("INT8", "[2, 0]", "[]"), "y = F(INT8 [2, 0] [])"),
        ]);
    }

    #[test]
    fn a_slip_is_named_with_its_place() {
        let one = |datatype, element| constant(datatype, "[]", element);
        check_refusals([
            (
                constant("UINT8", "[2]", "[1,\n256]"),
                "constants[0].data[1], line 2: expected an integer that fits UINT8",
            ),
            (one("UINT8", "-1"), "found -1"),
            (one("INT32", "1.5"), "found 1.5"),
            (one("INT64", "9223372036854775808"), "fits INT64"),
            (one("INT64", "9007199254740993.0"), "fits INT64"),
            (one("FP32", "1e39"), "fits FP32"),
            (one("FP16", "70000"), "fits FP16"),
            (one("BF16", "1e39"), "fits BF16"),
            (one("FP32", r#""1""#), "fits FP32"),
            (one("FP32", "null"), "found null"),
            (one("FP32", "NaN"), "in quotes"),
            (one("FP32", "-Infinity"), "in quotes"),
            (one("BOOL", "2"), "true or false"),
            (one("BYTES", "1"), "expected a string"),
            (one("float", "1"), "constants[0].datatype, line 1: expected one of BOOL, UINT8"),
            (constant("INT8", "[3]", "[1, 2]"), "has 3 elements, but the data has 2"),
            (constant("INT8", "[1000000000000]", "[]"), "but the data has 0"),
            (constant("INT8", "[2, 1]", "[[1, 2]]"), "data[0], line 1: the shape needs 1 items in this list"),
            (constant("INT8", "[1]", "[[1]]"), "data[0], line 1: expected an integer that fits INT8, but found a list"),
            (constant("INT8", "[-1]", "[]"), "shape[0], line 1: expected a size"),
            (constant("INT8", "[4294967296, 4294967296]", "[]"), "InvalidProgram: at constants[0].shape"),
            (constant("INT8", &format!("{:?}", [1; 33]), "[1]"), "33 axes"),
        ]);
    }
}
