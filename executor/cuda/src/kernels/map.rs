//! Generated kernels that compute each element from the same element of their operands.

use millrace_ir::{DType, Formula, Result, Term};
use millrace_ops::broadcast::broadcast_walk;
use millrace_ops::fused::{BIAS, RESIDUAL};

use super::launch::{arguments, type_name, walk_words};
use super::{Node, expression};
use crate::command::{Activation, Address, Argument};
use crate::lowered::Stream;
use crate::{Call, DeviceTensor, Lowered, Source};

/// Keeps a thread's operands in registers.
const MAX_OPERANDS: usize = 12;

/// With up to this many operands of 16 bits or fewer, a thread takes eight elements, and so loads 16 bytes at a time.
const MAX_WIDE_OPERANDS: usize = 4;

#[derive(Clone)]
pub struct Map {
    pub source: Source,
    /// The neighbours that a thread takes.
    width: usize,
}

impl Map {
    /// The expression reads the operands as `x0`, `x1` and so on, widened. Its value is converted to `R`, the result.
    pub fn new(operands: &[DType], result: DType, expression: &str) -> Option<Self> {
        let each = |line: &dyn Fn(usize, &str) -> String| {
            let lines = operands.iter().enumerate().map(|(index, &dtype)| line(index, type_name(dtype)));
            lines.collect::<Vec<_>>().join(" ")
        };
        let load = |i: usize, _: &str| {
            format!("auto pack{i} = load_pack<WIDTH>(from{i} + offsets[{0}], walk.strides[{0}][0], count);", i + 1)
        };
        let widest = operands.iter().chain([&result]).map(|dtype| dtype.size()).max();
        let width = if widest == Some(2) && operands.len() <= MAX_WIDE_OPERANDS { 8 } else { 4 };
        let blanks = [
            ("width", &*width.to_string()),
            ("R", type_name(result)),
            ("T", type_name(*operands.first().filter(|_| operands.len() <= MAX_OPERANDS)?)),
            ("tensors", &(operands.len() + 1).to_string()),
            ("parameters", &each(&|i, dtype| format!("const {dtype}* from{i},"))),
            ("loads", &each(&load)),
            ("elements", &each(&|i, _| format!("auto x{i} = widen(pack{i}.at[i]);"))),
            ("expression", expression),
        ];
        Some(Self { source: Source::new("map", include_str!("cu/map.cu"), &blanks), width })
    }

    pub fn launch(&self, stream: &mut Stream, to: &DeviceTensor, from: &[&DeviceTensor], fault: Address) -> Result<()> {
        let tensors = [&[to], from].concat();
        let walk = broadcast_walk(&to.shape, &tensors.iter().map(|tensor| &tensor.shape[..]).collect::<Vec<_>>());
        let mut arguments: Vec<_> = tensors.into_iter().map(Argument::from).collect();
        let packs = walk.run_len().div_ceil(self.width) * walk.run_count();
        arguments.extend(arguments![walk_words(&walk)?, packs, fault, stream.step]);
        stream.launch(&self.source, packs, arguments);
        Ok(())
    }

    /// A step that maps its first `count` operands, of which some may be left out.
    pub fn lowered(self, count: usize) -> Lowered {
        Lowered::new(vec![self.source.clone()], move |call, stream| {
            let operands: Vec<_> = (0..count).filter_map(|index| call.optional(index)).collect();
            self.launch(stream, &call.results[0], &operands, call.fault)
        })
    }
}

/// Adds the bias and the residual to a library's result in place, and applies the activation.
pub struct Epilogue {
    map: Option<Map>,
    pub activates: bool,
    /// The activation, if the libraries have one like it.
    pub library_activation: Option<Activation>,
}

impl Epilogue {
    pub fn new(node: &Node<'_>, activation: Option<&Formula>) -> Option<Self> {
        let activates = activation.is_some();
        let is_idle = !activates && node.operand(BIAS).or(node.operand(RESIDUAL)).is_none();
        let map = if is_idle { None } else { Some(Self::after(node, activation, 1, "")?) };
        Some(Self { map, activates, library_activation: activation.and_then(library_activation) })
    }

    /// A map of `sums` tensors and then the addends. `prefix` leaves their total in `x0`, and ends in a comma.
    pub fn after(node: &Node<'_>, activation: Option<&Formula>, sums: usize, prefix: &str) -> Option<Map> {
        let operands = sums + [BIAS, RESIDUAL].into_iter().filter_map(|index| node.operand(index)).count();
        let sum: String = (sums..operands).map(|index| format!("x0 += x{index}, ")).collect();
        let expression = format!("({prefix}{sum}{})", expression::of_activation(activation)?);
        Map::new(&vec![node.result; operands], node.result, &expression)
    }

    pub fn sources(&self) -> Vec<Source> {
        self.map.iter().map(|map| map.source.clone()).collect()
    }

    /// The bias runs along the axis that has `trailing` others after it.
    pub fn launch(&self, stream: &mut Stream, call: &Call<'_>, trailing: usize) -> Result<()> {
        let Some(map) = &self.map else { return Ok(()) };
        let (result, bias) = (&call.results[0], call.optional(BIAS).map(|bias| along_axis(bias, trailing)));
        let operands: Vec<_> = [Some(result), bias.as_ref(), call.optional(RESIDUAL)].into_iter().flatten().collect();
        map.launch(stream, result, &operands, 0)
    }
}

fn library_activation(formula: &Formula) -> Option<Activation> {
    let [Term::Operand(0), Term::Apply(op, _)] = &formula.terms[..] else { return None };
    match op.standard_name() {
        "Relu" => Some(Activation::Relu),
        "Gelu" => Some(Activation::Gelu),
        _ => None,
    }
}

/// A vector that broadcasts along the axis that has `trailing` others after it.
pub fn along_axis(vector: &DeviceTensor, trailing: usize) -> DeviceTensor {
    vector.reshaped([vec![vector.len()], vec![1; trailing]].concat())
}
