//! Operator tests as data.

use millrace_ir::{DType, Data, Dim, Op, Result, Symbol, Tensor, View, shape_of};

use crate::hostile::Trial;
use crate::number::converted;
use crate::{Facts, Operand, Output, build, merging};

pub fn floats(shape: &[usize], elements: &[f32]) -> Tensor {
    Tensor::from_vec(shape.to_vec(), elements.to_vec())
}

pub fn ints(shape: &[usize], elements: &[i64]) -> Tensor {
    Tensor::from_vec(shape.to_vec(), elements.to_vec())
}

/// A list of axes, sizes or the like.
pub fn list(elements: &[i64]) -> Tensor {
    Tensor::vector(elements.to_vec())
}

pub fn bools(shape: &[usize], elements: &[u8]) -> Tensor {
    Tensor::from_bools(shape.to_vec(), elements.iter().map(|&element| element != 0))
}

/// 0, 1, 2 and so on, as FP32.
pub fn counting(shape: &[usize]) -> Tensor {
    Tensor::from_vec(shape.to_vec(), (0..shape.iter().product()).map(|index: usize| index as f32).collect())
}

pub fn cast(tensor: &Tensor, dtype: DType) -> Tensor {
    let mut output = Output::on_heap(dtype, Some(tensor.shape().to_vec()), usize::MAX);
    output.copy_from(tensor.view()).and_then(|()| output.into_tensor()).unwrap()
}

pub struct Case {
    op: Op,
    operands: Vec<Option<Tensor>>,
    expected: Result<Vec<Tensor>, &'static str>,
}

/// Starts a case. Operands are tensors, or options of them where some are left out.
pub fn case<T: Into<Option<Tensor>>>(op: Op, operands: impl IntoIterator<Item = T>) -> Case {
    Case { op, operands: operands.into_iter().map(Into::into).collect(), expected: Ok(Vec::new()) }
}

impl Case {
    pub fn gives(self, results: impl IntoIterator<Item = Tensor>) -> Self {
        Self { expected: Ok(results.into_iter().collect()), ..self }
    }

    /// Expects an error whose message holds these words.
    pub fn fails(self, words: &'static str) -> Self {
        Self { expected: Err(words), ..self }
    }

    fn fault(&self) -> Option<String> {
        let views: Vec<_> = self.operands.iter().map(|operand| operand.as_ref().map(Tensor::view)).collect();
        let count = self.expected.as_ref().map_or(1, Vec::len);
        let actual = build(&self.op, views.len(), count).and_then(|operator| operator.evaluate(&views, 1 << 24));
        match (&self.expected, &actual) {
            (Ok(expected), Ok(actual)) if expected.iter().zip(actual).all(|(a, b)| close(a, b)) => {
                let trial = Trial { op: self.op.clone(), operands: self.operands.clone(), results: count };
                let symbolic = [true, false].into_iter().find_map(|known| self.symbolic_fault(actual, known));
                let is_small = self.operands.iter().flatten().all(|operand| operand.view().len() <= 512);
                let merging = || merging::fault(&build(&self.op, views.len(), count).ok()?, &self.operands, actual);
                symbolic.or_else(merging).or_else(|| is_small.then(|| trial.explore(60).err())?)
            }
            (Err(words), Err(error)) if error.message.contains(words) => None,
            _ => Some(format!("gave {actual:?}, not {:?}", self.expected)),
        }
    }

    /// Checks symbolic inference on the real operands, and again with each of the first one's sizes made 0 or 1.
    fn symbolic_fault(&self, results: &[Tensor], lists_known: bool) -> Option<String> {
        let sizes = self.operands.first()?.as_ref()?.shape();
        let shrunk = |(&from, to): (&usize, usize)| {
            let resized = |(index, tensor): (usize, &Option<Tensor>)| {
                tensor
                    .as_ref()
                    .map(|it| if index == 0 || it.dtype().is_float() { shrink(it, from, to) } else { it.clone() })
            };
            let case = case(self.op.clone(), self.operands.iter().enumerate().map(resized));
            let views: Vec<_> = case.operands.iter().map(|operand| operand.as_ref().map(Tensor::view)).collect();
            let results = build(&case.op, views.len(), results.len()).ok()?.evaluate(&views, 1 << 24).ok()?;
            Some(format!("with {to} for {from}, {}", case.false_claim(&results, lists_known)?))
        };
        let mut changes = sizes.iter().flat_map(|size| (0..2.min(*size)).map(move |to| (size, to)));
        self.false_claim(results, lists_known).or_else(|| changes.find_map(shrunk))
    }

    /// Infers with a symbol for each size of the first operand, and checks what that claims against the real results.
    fn false_claim(&self, results: &[Tensor], lists_known: bool) -> Option<String> {
        let sizes = self.operands.first()?.as_ref()?.shape();
        let mut shapes: Vec<_> = self.operands.iter().map(|it| it.as_ref().map(|it| shape_of(it.shape()))).collect();
        shapes[0] = Some((0..sizes.len() as u32).map(|axis| Dim::symbol(Symbol(axis))).collect());
        let operands = self.operands.iter().zip(&shapes).enumerate().map(|(index, (tensor, shape))| {
            let (tensor, shape) = (tensor.as_ref()?, shape.as_ref()?);
            Some(if lists_known && index > 0 {
                Operand::of(tensor.view(), shape)
            } else {
                Operand::shaped(tensor.dtype(), shape)
            })
        });
        let operator = build(&self.op, self.operands.len(), results.len()).ok()?;
        let inferred = match operator.shapes(&Facts::new(&operands.collect::<Vec<_>>())) {
            Ok(shapes) => shapes?,
            Err(error) => return Some(format!("symbolic inference failed: {error}")),
        };
        let agrees = |(dim, &size): (&Dim, &usize)| {
            dim.is_unknown() || dim.substitute(&mut |symbol| sizes[symbol.0 as usize].into()) == size.into()
        };
        let holds = inferred
            .iter()
            .zip(results)
            .all(|(shape, result)| shape.len() == result.shape().len() && shape.iter().zip(result.shape()).all(agrees));
        (!holds).then(|| format!("symbolic inference gave {inferred:?}"))
    }
}

/// The first elements of a tensor, in its shape with the smaller size `to` in place of `from`.
fn shrink(tensor: &Tensor, from: usize, to: usize) -> Tensor {
    let shape: Vec<_> = tensor.shape().iter().map(|&size| if size == from { to } else { size }).collect();
    let count: usize = shape.iter().product();
    let raw = match tensor.view().raw {
        Data::Bytes(bytes) => Data::Bytes(&bytes[..count * tensor.dtype().size()]),
        Data::Texts(texts) => Data::Texts(&texts[..count]),
    };
    View { dtype: tensor.dtype(), shape: &shape, raw }.to_tensor()
}

fn close(expected: &Tensor, actual: &Tensor) -> bool {
    if !expected.dtype().is_float() || (expected.dtype(), expected.shape()) != (actual.dtype(), actual.shape()) {
        return expected == actual;
    }
    let tolerance = if expected.dtype().size() == 2 { 1e-2 } else { 1e-4 };
    let near = |(a, b): (&f64, &f64)| {
        a == b || (a.is_nan() && b.is_nan()) || (a.is_finite() && (a - b).abs() <= tolerance * a.abs().max(0.1))
    };
    converted::<f64>(expected.view()).iter().zip(converted::<f64>(actual.view()).iter()).all(near)
}

/// Runs every case, and reports all that fail.
#[track_caller]
pub fn check(cases: impl IntoIterator<Item = Case>) {
    let describe = |(index, case): (usize, Case)| Some(format!("case {index} ({}) {}", case.op.name, case.fault()?));
    let faults: Vec<_> = cases.into_iter().enumerate().filter_map(describe).collect();
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

/// The shapes that an operator infers from an FP32 operand of this shape, if any, and lists of symbolic integers.
pub fn infer_with_lists(op: &Op, shape: Option<&[Dim]>, lists: &[&[Dim]], results: usize) -> Vec<Vec<Dim>> {
    let lengths: Vec<_> = lists.iter().map(|list| [list.len().into()]).collect();
    let lists = lists.iter().zip(&lengths);
    let lists = lists.map(|(list, length)| Operand { elements: Some(list), ..Operand::shaped(DType::I64, length) });
    let data = shape.map(|shape| Operand::shaped(DType::F32, shape));
    let operands: Vec<_> = data.into_iter().chain(lists).map(Some).collect();
    build(op, operands.len(), results).unwrap().shapes(&Facts::new(&operands)).unwrap().unwrap()
}

/// Distinct symbolic sizes.
pub fn symbols<const N: usize>() -> [Dim; N] {
    std::array::from_fn(|index| Dim::symbol(Symbol(index as u32)))
}

/// A `BYTES` vector with one element for each word.
pub fn words(text: &'static str) -> Tensor {
    Tensor::vector(text.split(' ').map(millrace_ir::Text::from).collect())
}
