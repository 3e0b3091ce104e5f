//! A version's inputs, outputs and task. They are stored with it, so describing a model never loads it.

use millrace_checkpoints::{EMBEDDING, Medium, POOLING_MASK, Task};
use millrace_ir::{Axis, Plan, Tensor, TensorSpec};
use serde::{Deserialize, Serialize};

use super::Settings;
use super::reshape::{Reshape, convert};
use crate::error::{Error, Result};
#[cfg(feature = "schema")]
use crate::tensors::Datatype;

/// A size, the name of a size that varies, or -1 for one that varies and has no name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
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

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
pub struct TensorInfo {
    pub name: String,
    #[cfg_attr(feature = "schema", schema(value_type = Datatype))]
    pub datatype: String,
    /// Null if even the number of axes varies.
    #[cfg_attr(feature = "schema", schema(required))]
    pub shape: Option<Vec<Dimension>>,
    /// Whether a request may leave this input out.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub optional: bool,
}

impl TensorInfo {
    fn axes(&self) -> &[Dimension] {
        self.shape.as_deref().unwrap_or_default()
    }

    /// `own` and `shown` are the two ends of `reshape`.
    fn show_as(&mut self, reshape: &Reshape, own: &[i64], shown: &[i64]) -> Result<()> {
        let Reshape { from, to } = reshape;
        let invalid =
            |why| Error::invalid(format!("settings: cannot reshape {:?} from {from:?} to {to:?}: {why}", self.name));
        if !reshape.is_sound() {
            return Err(invalid("they must have as many elements, and as many sizes of -1".into()));
        }
        let axes = self.shape.clone().unwrap_or_else(|| vec![Dimension::Size(-1); own.len()]);
        let misfit = || invalid(format!("the program has {}", serde_json::json!(axes)));
        self.shape = Some(convert(&axes, own, shown).ok_or_else(misfit)?);
        Ok(())
    }
}

fn named<'a>(tensors: &'a mut [TensorInfo], name: &str, setting: &str) -> Result<&'a mut TensorInfo> {
    let missing = || Error::invalid(format!("settings: {setting}: the model has no such tensor as {name:?}"));
    tensors.iter_mut().find(|tensor| tensor.name == name).ok_or_else(missing)
}

impl From<&TensorSpec> for TensorInfo {
    fn from(spec: &TensorSpec) -> Self {
        let dimension = |axis: &Axis| match axis {
            Axis::Fixed(size) => Dimension::Size(*size as i64),
            Axis::Named(name) => Dimension::Name(name.to_string()),
            Axis::Free => Dimension::Size(-1),
        };
        let shape = spec.shape.as_ref().map(|axes| axes.iter().map(dimension).collect());
        Self {
            name: spec.name.to_string(),
            datatype: spec.dtype.name().into(),
            shape,
            optional: spec.default.is_some(),
        }
    }
}

/// Whether a tensor of a plan is the program's own, and not one that was added for its task.
pub fn is_shown(name: &str) -> bool {
    ![EMBEDDING, POOLING_MASK].contains(&name)
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signature {
    pub inputs: Vec<TensorInfo>,
    pub outputs: Vec<TensorInfo>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task: Option<Task>,
    #[serde(default, skip_serializing_if = "Medium::is_text")]
    pub medium: Medium,
    /// Why a version that has a tokeniser or a preprocessor has no task.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task_fault: Option<String>,
    /// Whether it generates, but takes no chat.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub lacks_template: bool,
}

impl Signature {
    /// What clients see. State is the server's business, so it is left out. Fails if the settings do not fit the plan.
    pub fn of(plan: &Plan, settings: &Settings) -> Result<Self> {
        let describe =
            |specs: &[TensorSpec]| specs.iter().filter(|it| is_shown(&it.name)).map(TensorInfo::from).collect();
        let (mut inputs, mut outputs): (Vec<TensorInfo>, Vec<TensorInfo>) =
            (describe(&plan.inputs), describe(&plan.outputs));
        inputs.retain(|input| settings.state.iter().all(|pair| pair.input != input.name));
        for name in &settings.outputs {
            named(&mut outputs, name, "outputs")?;
        }
        outputs.retain(|output| settings.outputs.is_empty() || settings.outputs.contains(&output.name));
        for name in settings.labels.keys() {
            named(&mut outputs, name, "labels")?;
        }
        for (name, reshape) in &settings.reshape_inputs {
            named(&mut inputs, name, "reshape_inputs")?.show_as(reshape, &reshape.to, &reshape.from)?;
        }
        for (name, reshape) in &settings.reshape_outputs {
            named(&mut outputs, name, "reshape_outputs")?.show_as(reshape, &reshape.from, &reshape.to)?;
        }
        if settings.outputs.is_empty() {
            outputs.retain(|output| settings.state.iter().all(|pair| pair.output != output.name));
        }
        Ok(Self { inputs, outputs, ..Self::default() })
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
