//! Blocks with dependencies and sizes but no meaning.

use std::collections::BTreeMap;

use fastrand::Rng;
use millrace_ir::{Block, Op, Order, Origin, Step, StepKind, Value, ValueId};

use super::{assign_buffers, order_steps, peak_live_bytes};

/// The input of every sketch.
pub const X: ValueId = ValueId(0);

pub const ORDERS: [Order; 4] = [Order::Program, Order::Memory, Order::Auto, Order::Priority];

#[derive(Clone)]
pub struct Sketch {
    pub block: Block,
    pub sizes: Vec<u64>,
}

impl Sketch {
    pub fn new() -> Self {
        Self { block: Block { values: vec![Value::default()], inputs: vec![X], ..Block::default() }, sizes: vec![1000] }
    }

    pub fn step(&mut self, kind: StepKind, name: &str, operands: &[ValueId], sizes: &[u64]) -> Vec<ValueId> {
        let outputs: Vec<_> = (self.sizes.len() as u32..).take(sizes.len()).map(ValueId).collect();
        self.sizes.extend(sizes);
        self.block.values.resize(self.sizes.len(), Value::default());
        let position = self.block.steps.len() as u32;
        self.block.steps.push(Step {
            op: Op::new(""),
            kind,
            inputs: operands.iter().copied().map(Some).collect(),
            outputs: outputs.clone(),
            blocks: Vec::new(),
            origins: vec![Origin { name: name.to_owned(), op: String::new(), position, callee: None }],
            position,
            row_axes: 0,
            region: None,
        });
        outputs
    }

    pub fn compute(&mut self, name: &str, operands: &[ValueId], size: u64) -> ValueId {
        self.step(StepKind::Compute, name, operands, &[size])[0]
    }

    /// Computes an output of the block.
    pub fn finish(&mut self, name: &str, operands: &[ValueId], size: u64) -> ValueId {
        let output = self.compute(name, operands, size);
        self.block.outputs.push(output);
        output
    }

    pub fn ordered(&self, order: Order) -> Self {
        self.ordered_with(order, &BTreeMap::new())
    }

    pub fn prioritised(&self, priorities: &[(&str, i64)]) -> Self {
        self.ordered_with(Order::Priority, &priorities.iter().map(|&(name, number)| (name.into(), number)).collect())
    }

    fn ordered_with(&self, order: Order, priorities: &BTreeMap<String, i64>) -> Self {
        let mut ordered = self.clone();
        order_steps(&mut ordered.block, &self.sizes, order, priorities);
        ordered
    }

    /// The same steps in a random topological order.
    pub fn shuffled(&self, rng: &mut Rng) -> Self {
        let mut shuffled = self.clone();
        let count = self.block.steps.len();
        for start in 0..count {
            let ready: Vec<_> = (start..count).filter(|&next| shuffled.can_run(next, start)).collect();
            shuffled.block.steps.swap(start, rng.choice(ready).unwrap());
        }
        shuffled
    }

    pub fn packed(mut self) -> Self {
        assign_buffers(&mut self.block, &self.sizes);
        self
    }

    /// Whether the first `finished` steps make all that this one needs.
    pub fn can_run(&self, step: usize, finished: usize) -> bool {
        let is_pending = |value| self.block.steps[finished..].iter().any(|step| step.outputs.contains(&value));
        !self.block.steps[step].operands().any(is_pending)
    }

    pub fn is_topological(&self) -> bool {
        (0..self.block.steps.len()).all(|step| self.can_run(step, step))
    }

    /// The compute steps in running order.
    pub fn names(&self) -> String {
        let steps = self.block.steps.iter().filter(|step| step.kind == StepKind::Compute);
        steps.map(|step| step.origins[0].name.as_str()).collect::<Vec<_>>().join(" ")
    }

    pub fn peak(&self) -> u64 {
        peak_live_bytes(&self.block, &self.sizes)
    }

    pub fn arena(&self) -> u64 {
        self.block.lay_out(|value| self.sizes[value.index()] as usize).unwrap().1[0] as u64
    }

    pub fn outcome(&self, order: Order) -> (String, u64) {
        let ordered = self.ordered(order);
        (ordered.names(), ordered.peak())
    }
}

/// x → a1 → a2 and x → b1 → b2 with these sizes, written in that order, and y from a2 and b2.
pub fn two_branches([a1, a2, b1, b2]: [u64; 4]) -> Sketch {
    let mut sketch = Sketch::new();
    let a1 = sketch.compute("a1", &[X], a1);
    let a2 = sketch.compute("a2", &[a1], a2);
    let b1 = sketch.compute("b1", &[X], b1);
    let b2 = sketch.compute("b2", &[b1], b2);
    sketch.finish("y", &[a2, b2], 0);
    sketch
}

pub fn greedy_trap() -> Sketch {
    two_branches([2, 6, 10, 1])
}

/// Steps of every kind, with repeated operands, several results, empty results and results that nobody reads.
pub fn random(rng: &mut Rng, steps: usize) -> Sketch {
    let mut sketch = Sketch::new();
    for _ in 0..steps {
        let operands: Vec<_> = (0..rng.usize(1..=3)).map(|_| ValueId(rng.u32(..sketch.sizes.len() as u32))).collect();
        let (kind, results) = match rng.u8(..12) {
            0 | 1 => (StepKind::View, 1),
            2 => (StepKind::Measure, 1),
            3 => (StepKind::Compute, 2),
            _ => (StepKind::Compute, 1),
        };
        let sizes: Vec<_> = (0..results).map(|_| rng.u64(..6) * rng.u64(1..200)).collect();
        let result = sketch.step(kind, "", &operands, &sizes)[0];
        if kind == StepKind::Measure {
            sketch.step(StepKind::Arithmetic, "", &[result], &[8]);
        } else if rng.u8(..5) == 0 {
            sketch.block.outputs.push(result);
        }
    }
    sketch
}
