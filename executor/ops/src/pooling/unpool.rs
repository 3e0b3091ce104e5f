//! `MaxUnpool`: puts pooled maxima back where they came from.

use millrace_ir::{DType, Result, Shape, bail, ensure, shape_of, show_shape};

use crate::shape::may_be_equal;
use crate::window::{TransposedWindow, Window, spatial};
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types, with_float};

struct MaxUnpool {
    window: TransposedWindow,
    kernel: Shape,
}

pub(super) fn build(attributes: &mut Attributes<'_>) -> Result<Box<dyn Operator>> {
    let window = Window::read(attributes, &["kernel_shape", "pads", "strides"])?;
    Ok(Box::new(MaxUnpool { kernel: shape_of(&window.required_kernel()?), window: window.into() }))
}

impl Operator for MaxUnpool {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        operands.index(1)?;
        operands.optional_index(2)?;
        Ok(vec![operands.float(0)?])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let (values, indices) = (operands.shape(0)?, operands.shape(1)?);
        let alike = may_be_equal(values, indices);
        ensure!(alike, "the indices have shape {}, but the values {}", show_shape(indices), show_shape(values));
        if !operands.has(2) {
            let output = self.window.output(spatial(values)?, &self.kernel)?;
            return Ok(vec![[&values[..2], &output].concat()]);
        }
        let shape = operands.dims(2)?;
        ensure!(shape.len() == values.len(), "output shape {} must have {} axes", show_shape(&shape), values.len());
        Ok(vec![shape])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let indices = operands.numbers::<i64>(1)?;
        with_float!(results[0].dtype(), T => results[0].compute::<T>(|to| {
            to.fill(0.0);
            for (&index, &value) in indices.iter().zip(operands.numbers::<T>(0)?.iter()) {
                match usize::try_from(index).ok().filter(|&at| at < to.len()) {
                    Some(at) => to[at] = value,
                    None => bail!("index {index} is out of range for a result of {} elements", to.len()),
                }
            }
            Ok(())
        }))
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::Op;

    use crate::testing::{case, check, floats, ints, list};

    #[test]
    fn max_unpool() {
        let op = || Op::new("MaxUnpool").with("kernel_shape", vec![2i64]).with("strides", vec![2i64]);
        let (values, at) = (|| floats(&[1, 1, 2], &[5., 6.]), |a, b| ints(&[1, 1, 2], &[a, b]));
        check([
            case(op(), [values(), at(1, 2)]).gives([floats(&[1, 1, 4], &[0., 5., 6., 0.])]),
            case(op().with("pads", vec![1i64, 0]), [values(), at(0, 2)]).gives([floats(&[1, 1, 3], &[5., 0., 6.])]),
            case(op(), [values(), at(0, 4), list(&[1, 1, 5])]).gives([floats(&[1, 1, 5], &[5., 0., 0., 0., 6.])]),
            case(op(), [values(), at(0, 4)]).fails("index 4 is out of range"),
            case(op(), [values(), at(-1, 0)]).fails("index -1 is out of range"),
            case(op(), [values(), list(&[0, 1])]).fails("the indices have shape [2]"),
            case(op(), [values(), at(0, 1), list(&[5])]).fails("must have 3 axes"),
        ]);
    }
}
