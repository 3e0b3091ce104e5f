//! Runs fused pointwise operators, one vector loop for each, on a chunk that stays in the first-level cache.

use millrace_ir::{Formula, Op, Term};
use millrace_ops::fused::RoundTrip;

use crate::Isa;
use crate::maths::{self, at_least, at_most, greatest, least};
use crate::simd::{MAX_LANES, Select, Simd, SimdBase, SimdFloat, Wide, read, vectorized, write};

/// The most elements that one call of [`Program::run`] takes.
pub const CHUNK: usize = 512;
const MAX_TERMS: usize = 64;

#[derive(Clone, Copy, PartialEq)]
enum Function {
    Add,
    Sub,
    Mul,
    Div,
    Min,
    Max,
    Clip,
    Neg,
    Abs,
    Sqrt,
    Reciprocal,
    Floor,
    Ceil,
    Round,
    Square,
    Cube,
    Relu,
    /// The slope is the second argument.
    Leaky,
    Exp,
    /// The second argument's first lanes are the two scales and the two bounds.
    RoundTrip,
    Sigmoid,
    Tanh,
    Erf,
    Gelu,
    GeluTanh,
    /// α is the second argument.
    Swish,
    /// α and β are the second and third.
    HardSigmoid,
    HardSwish,
}

enum Instruction {
    Operand(usize),
    Scalar([f32; MAX_LANES]),
    Apply(Function, [usize; 3]),
}

pub struct Program {
    instructions: Vec<Instruction>,
}

/// Where a term's elements are. `step` is 1, or 0 for one vector that stands for all.
#[derive(Clone, Copy)]
struct Place {
    start: *const f32,
    step: usize,
}

impl Program {
    /// `None` if an operator has no vector form here.
    pub fn new(formula: &Formula) -> Option<Self> {
        let mut program = Self { instructions: Vec::new() };
        let mut positions: Vec<usize> = Vec::new();
        for term in &formula.terms {
            let instruction = match term {
                Term::Operand(index) => Instruction::Operand(*index),
                Term::Scalar(value) => Instruction::Scalar([*value; MAX_LANES]),
                Term::Apply(op, arguments) => {
                    program.translate(op, arguments.iter().map(|&at| positions[at]).collect())?
                }
            };
            positions.push(program.instructions.len());
            program.instructions.push(instruction);
        }
        let applies = matches!(program.instructions.last(), Some(Instruction::Apply(..)));
        (applies && program.instructions.len() <= MAX_TERMS).then_some(program)
    }

    /// The program for a product's activation: `Some(None)` if it has none.
    pub fn of_activation(activation: Option<&Formula>) -> Option<Option<Self>> {
        activation.map_or(Some(None), |formula| Self::new(formula).map(Some))
    }

    fn translate(&mut self, op: &Op, mut arguments: Vec<usize>) -> Option<Instruction> {
        let (alpha, beta) = (|default| op.float("alpha").unwrap_or(default), op.float("beta").unwrap_or(0.5));
        let (function, parameters) = match (op.standard_name(), &arguments[..]) {
            ("Add", [_, _]) => (Function::Add, vec![]),
            ("Sub", [_, _]) => (Function::Sub, vec![]),
            ("Mul", [_, _]) => (Function::Mul, vec![]),
            ("Div", [_, _]) => (Function::Div, vec![]),
            ("Min", [_, _]) => (Function::Min, vec![]),
            ("Max", [_, _]) => (Function::Max, vec![]),
            ("PRelu", [_, _]) => (Function::Leaky, vec![]),
            ("Clip", [_, _, _]) => (Function::Clip, vec![]),
            ("Pow", [_, power]) => match self.instructions[*power] {
                Instruction::Scalar([2.0, ..]) => (Function::Square, vec![]),
                Instruction::Scalar([3.0, ..]) => (Function::Cube, vec![]),
                _ => return None,
            },
            ("Neg", _) => (Function::Neg, vec![]),
            ("Abs", _) => (Function::Abs, vec![]),
            ("Sqrt", _) => (Function::Sqrt, vec![]),
            ("Reciprocal", _) => (Function::Reciprocal, vec![]),
            ("Floor", _) => (Function::Floor, vec![]),
            ("Ceil", _) => (Function::Ceil, vec![]),
            ("Round", _) => (Function::Round, vec![]),
            ("Relu", _) => (Function::Relu, vec![]),
            ("LeakyRelu", _) => (Function::Leaky, vec![alpha(0.01)]),
            ("Exp", _) => (Function::Exp, vec![]),
            ("Sigmoid", _) => (Function::Sigmoid, vec![]),
            ("Tanh", _) => (Function::Tanh, vec![]),
            ("Erf", _) => (Function::Erf, vec![]),
            ("Gelu", _) if op.text("approximate") == Some("tanh") => (Function::GeluTanh, vec![]),
            ("Gelu", _) => (Function::Gelu, vec![]),
            ("Swish", _) => (Function::Swish, vec![alpha(1.0)]),
            ("HardSigmoid", _) => (Function::HardSigmoid, vec![alpha(0.2), beta]),
            ("HardSwish", _) => (Function::HardSwish, vec![]),
            _ => {
                let (RoundTrip { there, scale_back }, mut lanes) = (RoundTrip::of(op)?, [0.0; MAX_LANES]);
                lanes[..4].copy_from_slice([[there.scale, scale_back], there.bounds()].as_flattened());
                arguments.push(self.instructions.len());
                self.instructions.push(Instruction::Scalar(lanes));
                (Function::RoundTrip, vec![])
            }
        };
        for parameter in parameters {
            arguments.push(self.instructions.len());
            self.instructions.push(Instruction::Scalar([parameter; MAX_LANES]));
        }
        Some(Instruction::Apply(function, [0, 1, 2].map(|index| *arguments.get(index).unwrap_or(&arguments[0]))))
    }

    /// Products do this one while their results are in registers.
    pub fn is_relu(&self) -> bool {
        matches!(self.instructions[..], [Instruction::Operand(0), Instruction::Apply(Function::Relu, _)])
    }

    /// Floats of scratch memory that running needs.
    pub fn scratch_len(&self) -> usize {
        self.instructions.len() * CHUNK
    }

    /// Roughly what one element costs, in multiply-adds.
    pub fn cost(&self) -> usize {
        let cost = |instruction: &Instruction| match instruction {
            Instruction::Apply(function, _) if *function as u8 >= Function::Exp as u8 => 24,
            _ => 6,
        };
        self.instructions.iter().map(cost).sum()
    }

    /// Computes up to [`CHUNK`] elements. Each operand has as many as `out`.
    pub fn run(&self, isa: Isa, operands: &[&[f32]], out: &mut [f32], scratch: &mut [f32]) {
        assert!(operands.iter().all(|operand| operand.len() == out.len()));
        // SAFETY: every operand is as long as `out`.
        vectorized!(isa, simd => unsafe { self.chunk(simd, &|index| operands[index].as_ptr(), out.as_mut_ptr(), out.len(), scratch) });
    }

    /// Applies a program of one operand to any number of elements.
    pub fn run_in_place(&self, isa: Isa, values: &mut [f32], scratch: &mut [f32]) {
        let (whole, tail) = values.split_at_mut(values.len() / MAX_LANES * MAX_LANES);
        for chunk in whole.chunks_mut(CHUNK).chain(tail.chunks_mut(CHUNK)) {
            let (start, len) = (chunk.as_mut_ptr(), chunk.len());
            // SAFETY: the operand is the result, which is allowed.
            vectorized!(isa, simd => unsafe { self.chunk(simd, &|_| start.cast_const(), start, len, scratch) });
        }
    }

    /// # Safety
    /// `out` and each operand must have `len` elements. An operand is `out` itself or does not overlap it.
    #[inline(always)]
    unsafe fn chunk<S: Simd>(
        &self,
        simd: S,
        operand: &dyn Fn(usize) -> *const f32,
        out: *mut f32,
        len: usize,
        scratch: &mut [f32],
    ) {
        assert!(len <= CHUNK && scratch.len() >= self.scratch_len());
        let whole = len.next_multiple_of(MAX_LANES);
        let scratch = scratch.as_mut_ptr();
        let mut places = [std::mem::MaybeUninit::<Place>::uninit(); MAX_TERMS];
        for (index, instruction) in self.instructions.iter().enumerate() {
            let own = scratch.wrapping_add(index * CHUNK);
            let last = index + 1 == self.instructions.len();
            // SAFETY: each term owns CHUNK floats of scratch, and reads only earlier terms. Memory that is not
            // scratch is used directly only when `len` is whole vectors.
            unsafe {
                let place = match instruction {
                    Instruction::Scalar(lanes) => Place { start: lanes.as_ptr(), step: 0 },
                    Instruction::Operand(position) if whole == len => Place { start: operand(*position), step: 1 },
                    Instruction::Operand(position) => {
                        own.copy_from_nonoverlapping(operand(*position), len);
                        Place { start: own, step: 1 }
                    }
                    Instruction::Apply(function, [a, b, c]) => {
                        let to = if last && whole == len { out } else { own };
                        let arguments = [places[*a].assume_init(), places[*b].assume_init(), places[*c].assume_init()];
                        function.apply(simd, arguments, to, whole);
                        if last && whole != len {
                            out.copy_from_nonoverlapping(own, len);
                        }
                        Place { start: to, step: 1 }
                    }
                };
                places[index].write(place);
            }
        }
    }
}

impl Function {
    /// # Safety
    /// `len` is whole vectors, for which the arguments are readable and `to` is writable.
    #[inline(always)]
    unsafe fn apply<S: Simd>(self, simd: S, arguments: [Place; 3], to: *mut f32, len: usize) {
        macro_rules! each {
            (|$($name:ident),*| $result:expr) => {
                for at in (0..len).step_by(MAX_LANES) {
                    let [$($name,)* ..] = arguments;
                    // SAFETY: the caller's duty.
                    $(let $name: Wide<S> = unsafe { read(simd, $name.start.add(at * $name.step)) };)*
                    let result = $result;
                    // SAFETY: the caller's duty.
                    unsafe { write(result, to.add(at)) };
                }
            };
        }
        let (zero, one) = (Wide::splat(simd, 0.0), Wide::splat(simd, 1.0));
        match self {
            Self::Add => each!(|a, b| a + b),
            Self::Sub => each!(|a, b| a - b),
            Self::Mul => each!(|a, b| a * b),
            Self::Div => each!(|a, b| a / b),
            Self::Min => each!(|a, b| least(a, b)),
            Self::Max => each!(|a, b| greatest(a, b)),
            Self::Clip => each!(|x, low, high| least(greatest(x, low), high)),
            Self::Neg => each!(|x| -x),
            Self::Abs => each!(|x| x.abs()),
            Self::Sqrt => each!(|x| x.sqrt()),
            Self::Reciprocal => each!(|x| one / x),
            Self::Floor => each!(|x| x.floor()),
            Self::Ceil => each!(|x| x.ceil()),
            Self::Round => each!(|x| x.round_ties_even()),
            Self::RoundTrip => {
                // SAFETY: the caller's duty.
                let [there, back, least, most] = unsafe { arguments[1].start.cast::<[f32; 4]>().read() };
                let bounds = [Wide::splat(simd, least), Wide::splat(simd, most)];
                each!(|x| maths::nearest_within(simd, x / there, bounds) * back);
            }
            Self::Square => each!(|x| x * x),
            Self::Cube => each!(|x| x * x * x),
            Self::Relu => each!(|x| at_least(x, zero)),
            Self::Leaky => each!(|x, slope| x.simd_lt(zero).select(x * slope, x)),
            Self::Exp => each!(|x| maths::exp(simd, x)),
            Self::Sigmoid => each!(|x| maths::sigmoid(simd, x)),
            Self::Tanh => each!(|x| maths::tanh(simd, x)),
            Self::Erf => each!(|x| maths::erf(simd, x)),
            // SAFETY: the caller's duty.
            Self::Gelu => unsafe {
                const IN_STEP: usize = 3;
                for first in (0..len).step_by(IN_STEP * MAX_LANES) {
                    // The last vector is done again in place of those that are lacking.
                    let place = |index: usize| (first + index * MAX_LANES).min(len - MAX_LANES);
                    let (x, mut xs) = (arguments[0], [zero; IN_STEP]);
                    for (index, vector) in xs.iter_mut().enumerate() {
                        *vector = read(simd, x.start.add(place(index) * x.step));
                    }
                    for (index, result) in maths::gelus(simd, xs).into_iter().enumerate() {
                        write(result, to.add(place(index)));
                    }
                }
            },
            Self::GeluTanh => each!(|x| maths::gelu_tanh(simd, x)),
            Self::Swish => each!(|x, alpha| x * maths::sigmoid(simd, x * alpha)),
            Self::HardSigmoid => each!(|x, alpha, beta| at_most(at_least(x * alpha + beta, zero), one)),
            Self::HardSwish => {
                each!(|x| x * at_most(at_least(x * Wide::splat(simd, 1.0 / 6.0) + Wide::splat(simd, 0.5), zero), one));
            }
        }
    }
}
