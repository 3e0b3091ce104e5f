//! Checks an operator's `row_axes` against its evaluation: merged requests must get the bits that each gets alone,
//! whichever operands are constant.

use millrace_ir::{DType, Tensor, shape_of};

use crate::{Facts, Instance, Operand};

/// Operands beyond this many are all constant or all not.
const CHOSEN_OPERANDS: usize = 6;

/// What goes wrong when `operands`, which give `results`, are merged with those of another request.
pub fn fault(operator: &Instance, operands: &[Option<Tensor>], results: &[Tensor]) -> Option<String> {
    if operands.iter().flatten().chain(results).any(|it| it.dtype() == DType::Text || it.view().is_empty()) {
        return None;
    }
    (0..1usize << operands.len().min(CHOSEN_OPERANDS)).find_map(|choice| {
        let is_constant = |index: usize| choice >> index.min(CHOSEN_OPERANDS - 1) & 1 == 1;
        let fault = fault_with(operator, operands, results, &is_constant)?;
        let constants: Vec<_> = (0..operands.len()).filter(|&index| is_constant(index)).collect();
        Some(format!("cannot be merged as it says when operands {constants:?} are constant: {fault}"))
    })
}

fn fault_with(
    operator: &Instance,
    operands: &[Option<Tensor>],
    results: &[Tensor],
    is_constant: &dyn Fn(usize) -> bool,
) -> Option<String> {
    let shapes: Vec<_> = operands.iter().map(|it| it.as_ref().map(|it| shape_of(it.shape()))).collect();
    let fact = |index: usize| {
        let (tensor, shape) = (operands[index].as_ref()?, shapes[index].as_ref()?);
        Some(match is_constant(index) {
            true => Operand { constant: true, ..Operand::of(tensor.view(), shape) },
            false => Operand::shaped(tensor.dtype(), shape),
        })
    };
    let claimed = operator.row_axes(&Facts::new(&(0..operands.len()).map(fact).collect::<Vec<_>>()));
    let varying = (0..operands.len()).filter(|&index| !is_constant(index)).filter_map(|index| operands[index].as_ref());
    let aligned = |it: &Tensor| it.shape().iter().zip(results[0].shape()).take_while(|(a, b)| a == b).count();
    let axes = Some(varying.chain(results).map(aligned).fold(claimed, usize::min)).filter(|&axes| axes > 0)?;

    let with_varying = |change: &dyn Fn(&Tensor) -> Tensor| -> Vec<_> {
        let changed = |index, tensor: &Tensor| if is_constant(index) { tensor.clone() } else { change(tensor) };
        operands.iter().enumerate().map(|(index, tensor)| Some(changed(index, tensor.as_ref()?))).collect()
    };
    let evaluate = |operands: Vec<Option<Tensor>>| {
        operator.evaluate(&operands.iter().map(|it| it.as_ref().map(Tensor::view)).collect::<Vec<_>>(), 1 << 26)
    };
    let others = match evaluate(with_varying(&reversed)) {
        Ok(others) => others,
        Err(error) => return Some(format!("it fails on other data of the same shapes: {error}")),
    };
    let expected: Vec<_> = results.iter().zip(&others).map(|(first, second)| joined(first, second, axes)).collect();
    let actual = evaluate(with_varying(&|tensor| joined(tensor, &reversed(tensor), axes)));
    (actual.as_ref() != Ok(&expected)).then(|| format!("it gives {actual:?}, not {expected:?}"))
}

fn reversed(tensor: &Tensor) -> Tensor {
    let bytes: Vec<_> = tensor.view().bytes().chunks(tensor.dtype().size()).rev().flatten().copied().collect();
    Tensor::from_bytes(tensor.dtype(), tensor.shape().to_vec(), bytes.into()).unwrap()
}

/// The rows of two tensors of one shape, as the runtime lays them out.
fn joined(first: &Tensor, second: &Tensor, axes: usize) -> Tensor {
    let mut shape = first.shape().to_vec();
    let rows: usize = shape[..axes].iter().product();
    shape[..axes].fill(1);
    shape[0] = 2 * rows;
    Tensor::from_bytes(first.dtype(), shape, [first.view().bytes(), second.view().bytes()].concat().into()).unwrap()
}
