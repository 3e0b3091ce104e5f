//! One step of one sequence, for each kind of recurrent layer.

use millrace_ir::heap;

use super::activation::Activation;
use crate::matmul::product::dot;
use crate::number::Float;

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Plain,
    Gru { linear_before_reset: bool },
    Lstm { couples_gates: bool },
}

impl Kind {
    pub(super) fn gates(self) -> usize {
        match self {
            Self::Plain => 1,
            Self::Gru { .. } => 3,
            Self::Lstm { .. } => 4,
        }
    }

    pub(super) fn default_activations(self) -> &'static [Activation] {
        match self {
            Self::Plain => &[Activation::Tanh],
            Self::Gru { .. } => &[Activation::Sigmoid, Activation::Tanh],
            Self::Lstm { .. } => &[Activation::Sigmoid, Activation::Tanh, Activation::Tanh],
        }
    }
}

/// The weights of one direction. Those that are left out are empty.
pub(super) struct Weights<'a, T> {
    pub(super) input: &'a [T],
    pub(super) hidden: &'a [T],
    /// The input's, then the hidden state's.
    pub(super) bias: &'a [T],
    pub(super) peepholes: &'a [T],
}

pub(super) struct Cell<'a, T> {
    kind: Kind,
    weights: Weights<'a, T>,
    activations: &'a [Activation],
    clip: T,
    gates: Vec<T>,
    scratch: Vec<T>,
}

#[inline]
fn add_products<T: Float>(sums: &mut [T], a: &[T], b: &[T]) {
    sums.iter_mut().zip(a).zip(b).for_each(|((sum, &a), &b)| *sum += a * b);
}

/// Adds to each sum a row of `matrix` times `vector`, and that row's bias if there is one. Rows start at `first`.
fn add_affine<T: Float>(sums: &mut [T], first: usize, matrix: &[T], bias: &[T], vector: &[T]) {
    for (row, sum) in (first..).zip(sums) {
        *sum += dot(&matrix[row * vector.len()..][..vector.len()], vector) + bias.get(row).copied().unwrap_or(T::ZERO);
    }
}

impl<'a, T: Float> Cell<'a, T> {
    pub(super) fn new(
        kind: Kind,
        weights: Weights<'a, T>,
        activations: &'a [Activation],
        clip: f32,
        size: usize,
    ) -> Self {
        let (gates, scratch) = (heap::filled(T::ZERO, kind.gates() * size), heap::filled(T::ZERO, size));
        Self { kind, weights, activations, clip: T::from_f64(clip.into()), gates, scratch }
    }

    /// Takes the states one step on. Only an LSTM uses `memory`.
    pub(super) fn advance(&mut self, input: &[T], hidden: &mut [T], memory: &mut [T]) {
        let Self { weights, activations, clip, gates, scratch, .. } = self;
        let size = hidden.len();
        let (input_bias, hidden_bias) = weights.bias.split_at(weights.bias.len() / 2);
        let recur = |sums: &mut [T], gate: usize, state: &[T]| {
            add_affine(sums, gate * size, weights.hidden, hidden_bias, state);
        };
        let activate = |which: usize, values: &mut [T]| {
            values.iter_mut().for_each(|value| *value = value.greatest(-*clip).least(*clip));
            activations[which].apply(values);
        };
        gates.fill(T::ZERO);
        add_affine(gates, 0, weights.input, input_bias, input);
        match self.kind {
            Kind::Plain => {
                recur(gates, 0, hidden);
                activate(0, gates);
                hidden.copy_from_slice(gates);
            }
            Kind::Gru { linear_before_reset } => {
                let (switches, candidate) = gates.split_at_mut(2 * size);
                recur(switches, 0, hidden);
                activate(0, switches);
                let (update, reset) = switches.split_at(size);
                scratch.fill(T::ZERO);
                if linear_before_reset {
                    recur(scratch, 2, hidden);
                    add_products(candidate, reset, scratch);
                } else {
                    add_products(scratch, reset, hidden);
                    recur(candidate, 2, scratch);
                }
                activate(1, candidate);
                for ((hidden, &update), &candidate) in hidden.iter_mut().zip(update).zip(&*candidate) {
                    *hidden = (T::ONE - update) * candidate + update * *hidden;
                }
            }
            Kind::Lstm { couples_gates } => {
                recur(gates, 0, hidden);
                let (admit, rest) = gates.split_at_mut(size);
                let (emit, rest) = rest.split_at_mut(size);
                let (keep, candidate) = rest.split_at_mut(size);
                let open = |values: &mut [T], gate: usize, memory: &[T]| {
                    add_products(values, weights.peepholes.get(gate * size..).unwrap_or_default(), memory);
                    activate(0, values);
                };
                open(admit, 0, memory);
                if couples_gates {
                    keep.iter_mut().zip(&*admit).for_each(|(keep, &admit)| *keep = T::ONE - admit);
                } else {
                    open(keep, 2, memory);
                }
                activate(1, candidate);
                memory.iter_mut().zip(&*keep).for_each(|(memory, &keep)| *memory *= keep);
                add_products(memory, admit, candidate);
                open(emit, 1, memory);
                // As in ONNX Runtime, `clip` bounds the gates and not the memory.
                hidden.copy_from_slice(memory);
                activations[2].apply(hidden);
                hidden.iter_mut().zip(&*emit).for_each(|(hidden, &emit)| *hidden *= emit);
            }
        }
    }
}
