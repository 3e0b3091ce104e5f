//! Which inputs a graph's outputs depend on.

use crate::{Graph, Result, ensure, heap};

/// The most pairs of an output and an input that it needs.
const MAX_NEEDS: usize = 1 << 24;
const MAX_INPUTS: usize = 1 << 16;

impl Graph {
    /// For each output, the inputs that it depends on as the program is written. Optimising never changes what a
    /// request must send.
    pub fn needs(&self) -> Result<Vec<Vec<u32>>> {
        ensure!(
            self.inputs.len() <= MAX_INPUTS,
            "the program has {} inputs, and the limit is {MAX_INPUTS}",
            self.inputs.len()
        );
        let mut needs = vec![Vec::new(); self.outputs.len()];
        let mut total = 0;
        for (first, inputs) in (0..).step_by(64).zip(self.inputs.chunks(64)) {
            let mut reached = vec![0u64; self.values.len()];
            inputs.iter().enumerate().for_each(|(bit, input)| reached[input.index()] |= 1 << bit);
            for node in &self.nodes {
                let bits = node.operands().fold(0, |bits, operand| bits | reached[operand.index()]);
                node.outputs.iter().for_each(|output| reached[output.index()] = bits);
            }
            for (needed, output) in needs.iter_mut().zip(&self.outputs) {
                let bits = reached[output.index()];
                needed.extend(
                    (0..u64::BITS - bits.leading_zeros()).filter(|bit| bits >> bit & 1 == 1).map(|bit| first + bit),
                );
                heap::reserve(0);
                total += bits.count_ones() as usize;
            }
            ensure!(
                total <= MAX_NEEDS,
                "the outputs depend on the inputs in over {MAX_NEEDS} ways, which is the limit"
            );
        }
        Ok(needs)
    }
}
