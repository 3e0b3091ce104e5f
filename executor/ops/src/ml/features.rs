//! Operators that select, scale and mend features.

use millrace_ir::{DType, Dim, Op, Tensor, ensure};

use super::{numbers_to_fp32, one_of};
use crate::composite::{Wire, composite};
use crate::pointwise::Built;
use crate::{Attributes, Inferred, Types};

fn same_numbers(operands: &Types<'_>) -> millrace_ir::Result<Vec<DType>> {
    Ok(vec![operands.number(0)?])
}

/// An attribute with one number for each feature of `x`, or one for all.
fn per_feature<'t>(x: Wire<'t>, numbers: &Tensor, name: &str) -> Inferred<Wire<'t>> {
    let (count, width) = (numbers.view().len(), x.shape().pop().unwrap_or(Dim::ONE));
    ensure!(count == 1 || !width.differs(&count.into()), "the input has {width} features, but '{name}' has {count}");
    let numbers = if count == 1 { numbers.clone().reshaped(Vec::new())? } else { numbers.clone() };
    x.trace.constant(numbers).cast(x.dtype())
}

/// FP64 stays, and any other number becomes FP32.
fn as_float(x: Wire<'_>) -> Inferred<Wire<'_>> {
    if x.dtype() == DType::F64 { Ok(x) } else { x.cast(DType::F32) }
}

pub(super) fn extractor(_: &mut Attributes<'_>) -> Built {
    composite(
        |operands| operands.index(1).and(operands.get(0)).map(|dtype| vec![dtype]),
        |trace| {
            let (x, indices) = (trace.operand(0)?, trace.operand(1)?);
            let x = if x.rank() == 1 { x.unsqueezed(&[0])? } else { x };
            Ok(vec![x.gathered(-1, indices.reshaped(&[Dim::product(&indices.shape())])?)?])
        },
    )
}

pub(super) fn binarizer(attributes: &mut Attributes<'_>) -> Built {
    let threshold = attributes.float_or("threshold", 0.0)?;
    composite(same_numbers, move |trace| Ok(vec![as_float(trace.operand(0)?)?.with_number("Greater", threshold)?]))
}

pub(super) fn scaler(attributes: &mut Attributes<'_>) -> Built {
    let offset = Tensor::vector(attributes.floats("offset")?.unwrap_or(vec![0.0]));
    let scale = Tensor::vector(attributes.floats("scale")?.unwrap_or(vec![1.0]));
    composite(numbers_to_fp32, move |trace| {
        let x = as_float(trace.operand(0)?)?;
        Ok(vec![x.with("Sub", per_feature(x, &offset, "offset")?)?.with("Mul", per_feature(x, &scale, "scale")?)?])
    })
}

pub(super) fn normalizer(attributes: &mut Attributes<'_>) -> Built {
    let reduction = attributes.choice("norm", &[("MAX", "ReduceMax"), ("L1", "ReduceL1"), ("L2", "ReduceL2")])?;
    composite(numbers_to_fp32, move |trace| {
        let x = as_float(trace.operand(0)?)?;
        ensure!(matches!(x.rank(), 1 | 2), "the input must have 1 or 2 axes");
        let norm = x.reduced(reduction, x.rank() - 1)?;
        Ok(vec![x.with("Div", norm.with_number("Equal", 0)?.select(x.number(1)?, norm)?)?])
    })
}

pub(super) fn imputer(attributes: &mut Attributes<'_>) -> Built {
    let imputed = one_of([
        ("imputed_value_floats", attributes.floats("imputed_value_floats")?.map(Tensor::vector)),
        ("imputed_value_int64s", attributes.ints("imputed_value_int64s")?.map(Tensor::vector)),
    ])?;
    let (float, int) =
        (attributes.float_or("replaced_value_float", 0.0)?, attributes.int_or("replaced_value_int64", 0)?);
    composite(same_numbers, move |trace| {
        let x = trace.operand(0)?;
        let fits = x.dtype().is_float() == imputed.dtype().is_float();
        ensure!(fits, "the input is {}, but the imputed values are {}", x.dtype(), imputed.dtype());
        let is_missing = match x.dtype().is_float() {
            true if float.is_nan() => x.then(Op::new("IsNaN"))?,
            true => x.with_number("Equal", float)?,
            false => x.cast(DType::I64)?.with("Equal", trace.constant(Tensor::scalar(int)))?,
        };
        Ok(vec![is_missing.select(per_feature(x, &imputed, "imputed_value")?, x)?])
    })
}

pub(super) fn vectorizer(attributes: &mut Attributes<'_>) -> Built {
    let widths = attributes.required("inputdimensions", Attributes::ints)?;
    ensure!(widths.iter().all(|&width| u32::try_from(width).is_ok()), "attribute 'inputdimensions' must hold sizes");
    let count = widths.len();
    let types = move |operands: &Types<'_>| {
        ensure!(operands.count() == count, "attribute 'inputdimensions' must have a size for each input");
        (0..count).try_for_each(|index| operands.number(index).map(drop)).map(|()| vec![DType::F32])
    };
    composite(types, move |trace| {
        let columns = widths.iter().enumerate().map(|(index, &wanted)| {
            let x = trace.operand(index)?.cast(DType::F32)?;
            let x = x.then(Op::new("Flatten").with("axis", i64::from(x.rank() > 1)))?;
            // Features beyond the stated size are cut, and those that are missing are zero.
            match wanted - x.width()? as i64 {
                0 => Ok(x),
                more => x.with("Pad", trace.list(&[0, 0, 0, more])),
            }
        });
        Ok(vec![trace.concat(columns.collect::<Inferred<Vec<_>>>()?, 1)?])
    })
}

#[cfg(test)]
mod tests {
    use crate::ml::op;
    use crate::testing::{case, check, counting, floats, ints, list};

    #[test]
    fn features_are_selected_and_joined() {
        let joined = op("FeatureVectorizer").with("inputdimensions", vec![1i64, 2]);
        check([
            case(op("ArrayFeatureExtractor"), [counting(&[2, 3]), list(&[2])]).gives([floats(&[2, 1], &[2.0, 5.0])]),
            case(op("ArrayFeatureExtractor"), [list(&[7, 8]), ints(&[2, 1], &[1, 0])]).gives([ints(&[1, 2], &[8, 7])]),
            case(op("ArrayFeatureExtractor"), [counting(&[2, 3]), list(&[3])]).fails("out of range"),
            case(joined, [counting(&[2, 2]), ints(&[2, 1], &[5, 6])])
                .gives([floats(&[2, 3], &[0.0, 5.0, 0.0, 2.0, 6.0, 0.0])]),
        ]);
    }

    #[test]
    fn features_are_scaled_and_mended() {
        let square = |elements: [f32; 4]| [floats(&[2, 2], &elements)];
        let scaler = || op("Scaler").with("offset", vec![1f32, 2.0]).with("scale", vec![2f32]);
        let normalizer = |norm| op("Normalizer").with("norm", norm);
        let imputer = || op("Imputer").with("imputed_value_floats", vec![7f32, 8.0]);
        check([
            case(scaler(), [counting(&[2, 2])]).gives(square([-2.0, -2.0, 2.0, 2.0])),
            case(scaler(), [counting(&[2, 3])]).fails("'offset' has 2"),
            case(op("Binarizer").with("threshold", -0.5), [list(&[-1, 0])]).gives([list(&[0, 1])]),
            case(normalizer("MAX"), square([0.0, 0.0, 3.0, -4.0])).gives(square([0.0, 0.0, 1.0, -4.0 / 3.0])),
            case(normalizer("L1"), square([0.0, 0.0, 1.0, -4.0])).gives(square([0.0, 0.0, 0.2, -0.8])),
            case(normalizer("L2"), square([0.0, 0.0, 3.0, -4.0])).gives(square([0.0, 0.0, 0.6, -0.8])),
            case(imputer(), [counting(&[2, 2])]).gives(square([7.0, 1.0, 2.0, 3.0])),
            case(imputer().with("replaced_value_float", f32::NAN), square([0.0, f32::NAN, f32::NAN, 1.0]))
                .gives(square([0.0, 8.0, 7.0, 1.0])),
            case(imputer(), [list(&[1, 2])]).fails("imputed values are FP32"),
        ]);
    }
}
