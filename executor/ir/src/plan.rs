//! A compiled program: plain data that serves every shape.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::heap::Collect;
use crate::{
    AttachedFiles, Attribute, ConstId, DType, Device, Error, Fact, Op, Origin, Result, Tensor, TensorSpec, Value,
    ValueId, heap,
};

/// How steps are ordered. Orders change memory and time, never results.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Order {
    #[default]
    Auto,
    Program,
    Priority,
    Memory,
}

/// How narrow a plan's weights are made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Quantize {
    #[default]
    None,
    Int8,
    /// Embedding tables and output heads keep 8 bits.
    Int4,
}

impl Quantize {
    pub const ALL: [Self; 3] = [Self::None, Self::Int8, Self::Int4];
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub target: String,
    pub order: Order,
    /// This plan is for one of the `ranks` devices that run each request together.
    pub rank: u32,
    pub ranks: u32,
    /// What every rank holds or computes whole although the compiler was to shard it, and why.
    pub unsharded: Vec<String>,
    #[serde(deserialize_with = "heap::deserialize_list")]
    pub inputs: Vec<TensorSpec>,
    #[serde(deserialize_with = "heap::deserialize_list")]
    pub outputs: Vec<TensorSpec>,
    /// For each output, the positions of the inputs that the program as written needs for it.
    #[serde(deserialize_with = "heap::deserialize_list")]
    pub needs: Vec<Vec<u32>>,
    /// What stays from one run to the next. An ordinary plan has none.
    #[serde(deserialize_with = "heap::deserialize_list")]
    pub resident: Vec<ResidentValue>,
    /// For a step plan that the compiler made of a decoder, the most tokens that a sequence may have.
    pub max_context: Option<usize>,
    /// For a step plan that chooses its rows' tokens itself, how many logits a row has.
    pub sampled_logits: Option<usize>,
    /// By `ConstId`, each after those that it is derived from.
    #[serde(deserialize_with = "heap::deserialize_list")]
    pub constants: Vec<Constant>,
    pub root: Block,
}

/// A buffer that one step of a plan reads and writes, and that outlives the run.
///
/// It is cut into pages, whose number is not the plan's to say. Page `n` of all resident values lies together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResidentValue {
    pub page_elements: usize,
    pub dtype: DType,
    /// The same for all of a plan's.
    pub device: Device,
}

impl ResidentValue {
    pub fn page_bytes(&self) -> usize {
        self.page_elements * self.dtype.size()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Constant {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub source: Source,
}

/// A small constant itself, or the recipe for a large one.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Source {
    Inline(Tensor),
    /// One of the program's literals, and the hash of its bytes.
    Literal {
        index: u32,
        digest: [u8; 32],
    },
    /// Result `output` of the `outputs` that an operator gives on other constants.
    Derived {
        op: Op,
        inputs: Vec<Option<ConstId>>,
        outputs: u32,
        output: u32,
    },
}

/// The root of a plan, or the body of a step such as `Loop`. Its inputs and outputs are on the host.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Block {
    #[serde(deserialize_with = "heap::deserialize_list")]
    pub values: Vec<Value>,
    pub inputs: Vec<ValueId>,
    pub outputs: Vec<ValueId>,
    /// In running order: the steps that have no region, then each region's in turn.
    #[serde(deserialize_with = "heap::deserialize_list")]
    pub steps: Vec<Step>,
    /// Each comes after those that it needs.
    pub regions: Vec<Region>,
    /// The layout of one arena a device: each buffer comes after those that it rests on.
    #[serde(deserialize_with = "heap::deserialize_list")]
    pub buffers: Vec<Buffer>,
}

/// Steps that run in sequence on one device.
///
/// A region may start once those that it needs have finished, so regions on different devices overlap (E11), and the
/// buffers allow for that (M10). Running all the steps one after another is valid too.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Region {
    pub device: Device,
    /// Positions in [`Block::regions`], rising: those whose values it reads, and the one before it on its device.
    pub needs: Vec<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub op: Op,
    pub kind: StepKind,
    pub inputs: Vec<Option<ValueId>>,
    pub outputs: Vec<ValueId>,
    pub blocks: Vec<Block>,
    pub origins: Vec<Origin>,
    /// Where the step stands in the written program. It breaks every tie between orders.
    pub position: u32,
    /// How many leading axes of its results, and of each operand that is not constant, are independent rows.
    /// Above 0 the step is merged: a batch runs it once, over the rows of all its requests.
    pub row_axes: u32,
    /// A position in [`Block::regions`]. Only views and arithmetic on shapes can have none: those that depend on no
    /// region, which come before them all. The others go with the last region that they depend on, and run on the host.
    pub region: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StepKind {
    Compute,
    /// The result is the first operand's memory under another shape, so it keeps that memory alive.
    View,
    /// Reads only the shapes of its operands, so it keeps none of their data alive. Its result is not in the arena.
    Measure,
    /// Arithmetic on a few numbers that come from shapes and constants, done once when shapes are bound.
    /// Its results are not in the arena.
    Arithmetic,
    /// Copies its one operand to the other device. The operand is never a view or a constant.
    ///
    /// It belongs to a GPU region: the first that reads the copy, or the one that makes the operand. So only GPU
    /// regions touch GPU memory. A later step of the same region may read a copy to the host, as a host operand.
    Transfer,
}

impl StepKind {
    /// Whether its results take memory of their own, in the arena of their device.
    pub fn has_buffers(self) -> bool {
        matches!(self, Self::Compute | Self::Transfer)
    }
}

impl Step {
    pub fn operands(&self) -> impl Iterator<Item = ValueId> + '_ {
        self.inputs.iter().copied().flatten()
    }

    /// How errors name this step.
    pub fn label(&self) -> String {
        Origin::label(&self.origins, &self.op)
    }
}

/// The memory of one result of a compute step or transfer, on that value's device.
///
/// A buffer starts where the highest of those that it rests on ends, so offsets for any shapes follow in one pass.
/// Of two buffers on a device that are live together, one always rests on the other, directly or through others.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Buffer {
    pub value: ValueId,
    /// Positions in [`Block::buffers`].
    pub rests_on: Vec<u32>,
}

impl Block {
    pub fn value(&self, id: ValueId) -> &Value {
        &self.values[id.index()]
    }

    pub fn fact(&self, id: ValueId) -> &Fact {
        &self.value(id).fact
    }

    /// For each value, the one whose memory it is: itself, unless it is a view.
    pub fn bases(&self) -> Vec<ValueId> {
        let mut bases: Vec<_> = (0..self.values.len() as u32).map(ValueId).collect();
        for step in self.steps.iter().filter(|step| step.kind == StepKind::View) {
            if let Some(operand) = step.inputs[0] {
                bases[step.outputs[0].index()] = bases[operand.index()];
            }
        }
        bases
    }

    /// By step, the joint step that must run before it although it may read nothing of that one (C15).
    pub fn joint_predecessors(&self) -> Vec<Option<usize>> {
        let mut last = None;
        let steps = self.steps.iter().enumerate();
        steps.map(|(index, step)| if step.op.is_joint() { last.replace(index) } else { None }).collect()
    }

    /// Lets steps with equal files hold and parse them once.
    fn share_files(&mut self, seen: &mut HashMap<[u8; 32], AttachedFiles>) {
        for step in &mut self.steps {
            for attribute in step.op.attributes.values_mut() {
                if let Attribute::Files(files) = attribute {
                    *files = seen.entry(*files.digest()).or_insert_with(|| files.clone()).clone();
                }
            }
            step.blocks.iter_mut().for_each(|block| block.share_files(seen));
        }
    }

    /// The device that runs a compute step.
    pub fn device(&self, step: &Step) -> Device {
        step.region.map_or(Device::Cpu, |region| self.regions[region as usize].device)
    }

    /// Each buffer's offset in its device's arena and, by [`Device::index`], the arenas' sizes, for these sizes in
    /// bytes. `None` on overflow.
    pub fn lay_out(&self, size_of: impl FnMut(ValueId) -> usize) -> Option<(Vec<usize>, [usize; 2])> {
        self.lay_out_pile(&self.buffers, size_of)
    }

    /// As [`Self::lay_out`], for another pile of some of its values.
    pub fn lay_out_pile(
        &self,
        buffers: &[Buffer],
        mut size_of: impl FnMut(ValueId) -> usize,
    ) -> Option<(Vec<usize>, [usize; 2])> {
        let mut arenas = [0; 2];
        let mut offsets = Vec::with_capacity(buffers.len());
        let mut ends: Vec<usize> = Vec::with_capacity(buffers.len());
        for buffer in buffers {
            let offset = buffer.rests_on.iter().map(|&below| ends[below as usize]).max().unwrap_or(0);
            offsets.push(offset);
            let end = offset.checked_add(size_of(buffer.value).checked_next_multiple_of(crate::ALIGNMENT)?)?;
            ends.push(end);
            let arena = &mut arenas[self.value(buffer.value).device.index()];
            *arena = end.max(*arena);
        }
        Some((offsets, arenas))
    }
}

impl Plan {
    /// The memory of one page of all resident values, in whole 4 KiB. `None` if the plan has none.
    pub fn page_bytes(&self) -> Option<usize> {
        Some(self.resident.iter().map(ResidentValue::page_bytes).reduce(|a, b| a + b)?.next_multiple_of(4 << 10))
    }

    /// Where its resident values live. `None` if it has none.
    pub fn resident_device(&self) -> Option<Device> {
        self.resident.first().map(|value| value.device)
    }

    /// All but the steps and constants: enough to describe the program, and to check requests for it.
    #[must_use]
    pub fn outline(&self) -> Self {
        Self {
            target: self.target.clone(),
            unsharded: self.unsharded.clone(),
            inputs: self.inputs.iter().cloned().collect_reserved(),
            outputs: self.outputs.iter().cloned().collect_reserved(),
            needs: self.needs.iter().cloned().collect_reserved(),
            resident: heap::copied(&self.resident),
            constants: Vec::new(),
            root: Block::default(),
            ..*self
        }
    }

    /// The plan behind a checksum. The encoding belongs to one build of the compiler.
    pub fn to_bytes(&self) -> Vec<u8> {
        let len = postcard::serialize_with_flavor(self, postcard::ser_flavors::Size::default());
        let mut bytes = heap::filled(0, blake3::OUT_LEN + len.expect("a plan is plain data"));
        let (checksum, body) = bytes.split_at_mut(blake3::OUT_LEN);
        postcard::to_slice(self, body).expect("the plan was measured");
        checksum.copy_from_slice(blake3::hash(body).as_bytes());
        bytes
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let damaged = || Error::internal("the stored plan is damaged");
        let (checksum, body) = bytes.split_at_checked(blake3::OUT_LEN).ok_or_else(damaged)?;
        if blake3::hash(body) != *checksum {
            return Err(damaged());
        }
        let mut plan: Self = postcard::from_bytes(body).map_err(|_| damaged())?;
        plan.root.share_files(&mut HashMap::new());
        Ok(plan)
    }
}

impl Constant {
    pub fn size_bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }

    pub fn inline(&self) -> Option<&Tensor> {
        if let Source::Inline(tensor) = &self.source { Some(tensor) } else { None }
    }

    /// For each constant, a hash of its content or of its recipe. Equal hashes mean equal tensors.
    pub fn digests(constants: &[Self]) -> Vec<[u8; 32]> {
        let mut digests: Vec<[u8; 32]> = heap::with_capacity(constants.len());
        for Self { dtype, shape, source } in constants {
            let described = match source {
                Source::Inline(tensor) => postcard::to_stdvec(&(0u8, tensor)),
                Source::Literal { digest, .. } => postcard::to_stdvec(&(1u8, dtype, shape, digest)),
                Source::Derived { op, inputs, outputs, output } => {
                    let inputs: Vec<_> = inputs.iter().map(|input| input.map(|id| digests[id.index()])).collect();
                    postcard::to_stdvec(&(2u8, op, inputs, outputs, output))
                }
            };
            digests.push(blake3::hash(&described.expect("constants are plain data")).into());
        }
        digests
    }
}
