//! A version's inputs and outputs. They are stored with it, so describing a model never loads it.

use millrace_ir::{Axis, Plan, Tensor, TensorSpec};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::StatePair;
use crate::error::Result;
use crate::wire::Datatype;

/// A size, the name of a size that varies, or -1 for one that varies and has no name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(untagged)]
pub enum Dimension {
    Size(i64),
    Name(String),
}

impl Dimension {
    pub fn fixed_size(&self) -> Option<usize> {
        match self {
            Self::Size(size) => usize::try_from(*size).ok(),
            Self::Name(_) => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct TensorInfo {
    pub name: String,
    #[schema(value_type = Datatype)]
    pub datatype: String,
    /// Null if even the number of axes varies.
    #[schema(required)]
    pub shape: Option<Vec<Dimension>>,
}

impl TensorInfo {
    fn axes(&self) -> &[Dimension] {
        self.shape.as_deref().unwrap_or_default()
    }
}

impl From<&TensorSpec> for TensorInfo {
    fn from(spec: &TensorSpec) -> Self {
        let dimension = |axis: &Axis| match axis {
            Axis::Fixed(size) => Dimension::Size(*size as i64),
            Axis::Named(name) => Dimension::Name(name.to_string()),
            Axis::Free => Dimension::Size(-1),
        };
        let shape = spec.shape.as_ref().map(|axes| axes.iter().map(dimension).collect());
        Self { name: spec.name.to_string(), datatype: spec.dtype.name().into(), shape }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signature {
    pub inputs: Vec<TensorInfo>,
    pub outputs: Vec<TensorInfo>,
}

impl Signature {
    /// State is the server's business, so it is left out.
    pub fn of(plan: &Plan, state: &[StatePair]) -> Self {
        let describe = |specs: &[TensorSpec]| specs.iter().map(TensorInfo::from).collect();
        let (mut inputs, mut outputs): (Vec<TensorInfo>, Vec<TensorInfo>) =
            (describe(&plan.inputs), describe(&plan.outputs));
        inputs.retain(|input| state.iter().all(|pair| pair.input != input.name));
        outputs.retain(|output| !plan.carriers.contains(&output.name));
        outputs.retain(|output| state.iter().all(|pair| pair.output != output.name));
        Self { inputs, outputs }
    }

    /// Whether Triton would take the first axis for a batch. A program of plain vectors is taken to have none.
    pub fn has_batch_axis(&self) -> bool {
        let starts_free = |info: &TensorInfo| info.axes().first().is_some_and(|axis| axis.fixed_size().is_none());
        self.inputs.iter().chain(&self.outputs).all(starts_free) && self.inputs.iter().any(|info| info.axes().len() > 1)
    }

    /// Gives the rows of a request that has a batch axis. Triton's clients send a batch of scalars as `[N, 1]`.
    pub fn fit_batch(&self, inputs: &mut [(String, Tensor)]) -> Result<usize> {
        for (name, tensor) in &mut *inputs {
            if let [rows, 1] = *tensor.shape()
                && self.inputs.iter().any(|info| info.axes().len() == 1 && info.name == *name)
            {
                *tensor = tensor.clone().reshaped(vec![rows])?;
            }
        }
        Ok(inputs.first().and_then(|(_, tensor)| tensor.shape().first().copied()).unwrap_or(1))
    }
}
