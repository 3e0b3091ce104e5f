//! A block's steps in the order in which one thread takes them, and when each value is made and last needed.
//!
//! A step's *time* is its place in that order. It is the step's index too, unless the block has regions on a device.

use std::ops::Range;

use millrace_ir::{Block, DType, Device, StepKind, ValueId};

use crate::phases::Phase;

pub(crate) enum Source {
    /// Its position among the block's inputs.
    Input(usize),
    /// Its shape.
    Constant(Option<Vec<usize>>),
    /// Results are numbered in the order in which they are made.
    Result { time: usize, number: usize },
}

pub(crate) struct Life {
    pub source: Source,
    /// The last time at which its memory is needed. For an output, that is after every step.
    pub last: usize,
    /// A position in [`Block::buffers`].
    pub buffer: Option<u32>,
    /// Whether a merged step on the host reads it, so that a batch wants its requests' parts side by side.
    pub is_read_merged: bool,
}

pub(crate) struct Timeline {
    /// By time.
    steps: Vec<usize>,
    /// By step.
    times: Vec<usize>,
    /// By time, how many results come before it. There is one more, for the end.
    results_before: Vec<usize>,
    /// By value.
    lives: Vec<Life>,
}

impl Timeline {
    pub fn new(block: &Block, phases: &[Phase], bases: &[ValueId]) -> Self {
        let steps: Vec<_> = phases.iter().flat_map(Phase::steps).collect();
        let life = |value: &millrace_ir::Value| Life {
            source: Source::Constant(value.constant.and_then(|_| value.fact.sizes())),
            last: usize::MAX,
            buffer: None,
            is_read_merged: false,
        };
        let mut lives: Vec<_> = block.values.iter().map(life).collect();
        (0..).zip(&block.inputs).for_each(|(position, input)| lives[input.index()].source = Source::Input(position));
        (0..).zip(&block.buffers).for_each(|(position, it)| lives[it.value.index()].buffer = Some(position));

        let (mut times, mut results_before) = (vec![0; steps.len()], vec![0; steps.len() + 1]);
        for (time, &index) in steps.iter().enumerate() {
            let step = &block.steps[index];
            times[index] = time;
            results_before[time + 1] = results_before[time] + step.outputs.len();
            for (number, output) in (results_before[time]..).zip(&step.outputs) {
                lives[output.index()].source = Source::Result { time, number };
            }
            let merges = step.row_axes > 0 && block.device(step) == Device::Cpu;
            for operand in step.operands().filter(|_| step.kind != StepKind::Measure) {
                let life = &mut lives[bases[operand.index()].index()];
                life.last = time;
                life.is_read_merged |= merges && block.fact(operand).dtype != DType::Text;
            }
            step.outputs.iter().for_each(|output| lives[bases[output.index()].index()].last = time);
        }
        block.outputs.iter().for_each(|output| lives[bases[output.index()].index()].last = usize::MAX);
        Self { steps, times, results_before, lives }
    }

    /// The time after the last step.
    pub fn end(&self) -> usize {
        self.steps.len()
    }

    /// The step at a time, or `None` from the end on.
    pub fn step(&self, time: usize) -> Option<usize> {
        self.steps.get(time).copied()
    }

    /// Each of these times with its step.
    pub fn steps(&self, times: Range<usize>) -> impl Iterator<Item = (usize, usize)> + '_ {
        times.map(|time| (time, self.steps[time]))
    }

    pub fn time(&self, step: usize) -> usize {
        self.times[step]
    }

    /// The numbers of the results that are made at these times.
    pub fn results(&self, times: Range<usize>) -> Range<usize> {
        self.results_before[times.start]..self.results_before[times.end]
    }

    pub fn life(&self, value: ValueId) -> &Life {
        &self.lives[value.index()]
    }

    /// A result's number.
    pub fn number(&self, value: ValueId) -> Option<usize> {
        if let Source::Result { number, .. } = self.life(value).source { Some(number) } else { None }
    }
}
