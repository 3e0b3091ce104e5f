//! The settings under which a program answers as its configuration says.
//!
//! What only repeats the program is left out, so that configurations with one meaning give equal settings.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use millrace_engine::catalog::{Classes, InitialState, Reshape, Settings, StatePair};
use millrace_ir::{Axis, DType, DeclaredOutput, TensorSpec, show_shape};

use super::{Config, State, Tensor};

impl Config {
    /// `inputs` and `outputs` are the program's.
    pub fn settings(&self, inputs: &[TensorSpec], outputs: &[DeclaredOutput]) -> Result<Settings> {
        let mut listed_inputs = Vec::new();
        for tensor in &self.inputs {
            let spec = inputs.iter().find(|spec| spec.name == tensor.name);
            let spec = spec.with_context(|| format!("input {:?} is not one of the program's", tensor.name))?;
            check_type(tensor.dtype, Some(spec.dtype)).with_context(|| format!("input {:?}", tensor.name))?;
            ensure!(
                !tensor.is_optional || spec.default.is_some() || self.is_ensemble,
                "input.optional is not supported for {:?}: a request must send each input that its outputs need",
                tensor.name
            );
            listed_inputs.push((tensor, spec.shape.as_deref()));
        }
        let mut listed_outputs = Vec::new();
        for tensor in &self.outputs {
            let spec = outputs.iter().find(|spec| spec.name == tensor.name);
            let spec = spec.with_context(|| format!("output {:?} is not one of the program's", tensor.name))?;
            check_type(tensor.dtype, spec.dtype).with_context(|| format!("output {:?}", tensor.name))?;
            listed_outputs.push((tensor, spec.shape.as_deref()));
        }

        let batch_axis = self.batch_axis(listed_inputs.iter().chain(&listed_outputs));
        let is_batched = batch_axis == Some(true);
        let mut settings = Settings { batch_axis, classes: Classes::AllAxes, ..Settings::default() };
        for (tensor, _) in listed_inputs {
            let reshape = tensor.reshape.as_ref().and_then(|shape| reshape(&tensor.dims, shape, is_batched));
            settings.reshape_inputs.extend(reshape.map(|it| (tensor.name.clone(), it)));
        }
        for (tensor, axes) in listed_outputs {
            // Triton has no scalars, and gives one the shape of its dims.
            let scalar = (axes == Some(&[]) && !is_batched).then_some(&[][..]);
            let shape = tensor.reshape.as_deref().or(scalar);
            let reshape = shape.and_then(|shape| reshape(shape, &tensor.dims, is_batched));
            settings.reshape_outputs.extend(reshape.map(|it| (tensor.name.clone(), it)));
            settings.labels.extend(tensor.label_file.clone().map(|file| (tensor.name.clone(), file)));
        }

        let listed: BTreeSet<String> = self.outputs.iter().map(|tensor| tensor.name.clone()).collect();
        let all = outputs.iter().map(|spec| spec.name.clone());
        if listed != all.filter(|name| self.state.iter().all(|state| state.output != *name)).collect::<BTreeSet<_>>() {
            settings.outputs = listed;
        }
        let sent = inputs.iter().filter(|spec| self.state.iter().all(|state| state.input != spec.name));
        let sent_axes: Vec<&Axis> = sent.flat_map(|spec| spec.shape.iter().flatten()).collect();
        for state in &self.state {
            let initial = state.initial(inputs, &sent_axes);
            let initial = initial.with_context(|| format!("sequence_batching.state {:?}", state.input))?;
            settings.state.push(StatePair { input: state.input.clone(), output: state.output.clone(), initial });
        }
        if self.max_queue_size > 0 {
            settings.max_queue = self.max_queue_size;
        }
        if self.max_sequence_idle_microseconds > 0 && !self.state.is_empty() {
            settings.max_sequence_idle_microseconds = self.max_sequence_idle_microseconds;
        }
        Ok(settings)
    }

    /// Triton works this out from the program unless both sides are listed. Then the listed `dims` must agree.
    fn batch_axis<'a>(&self, mut listed: impl Iterator<Item = &'a (&'a Tensor, Option<&'a [Axis]>)>) -> Option<bool> {
        if self.max_batch_size > 0 || (!self.inputs.is_empty() && !self.outputs.is_empty()) {
            return Some(self.max_batch_size > 0);
        }
        listed.find_map(|(tensor, axes)| {
            let dims = tensor.reshape.as_ref().or(Some(&tensor.dims).filter(|dims| !dims.is_empty()))?;
            Some((*axes)?.len() == dims.len() + 1)
        })
    }
}

impl State {
    /// None if that is how a state starts anyway. `sent_axes` are those of the inputs that requests send.
    fn initial(&self, inputs: &[TensorSpec], sent_axes: &[&Axis]) -> Result<Option<InitialState>> {
        let spec = inputs.iter().find(|spec| spec.name == self.input).context("the program has no such input")?;
        check_type(self.dtype, Some(spec.dtype))?;
        check_type(self.initial.as_ref().and_then(|it| it.dtype), Some(spec.dtype)).context("initial_state")?;
        let Some(axes) = &spec.shape else { return Ok(None) };
        let (dims, file) = self.initial.as_ref().map_or((&self.dims, None), |it| (&it.dims, it.file.clone()));
        let is_sent = |axis: &Axis| matches!(axis, Axis::Named(_)) && sent_axes.contains(&axis);
        let shape = match &dims[..] {
            _ if dims.len() == axes.len() => dims.clone(),
            [] if self.initial.is_none() => return Ok(None),
            [1] if axes.is_empty() => Vec::new(),
            // Triton's sequences have one row. Zeros may as well have as many as the request.
            _ if dims.len() + 1 == axes.len() => {
                [&[if file.is_none() && is_sent(&axes[0]) { -1 } else { 1 }], &dims[..]].concat()
            }
            _ => bail!("its dims are {dims:?}, but the program takes {}", show_shape(axes)),
        };
        let is_usual = |(axis, &size): (&Axis, &i64)| match axis {
            _ if size == -1 => true,
            Axis::Fixed(fixed) => *fixed as i64 == size,
            _ => size == 0 && !is_sent(axis),
        };
        Ok((file.is_some() || !axes.iter().zip(&shape).all(is_usual)).then_some(InitialState { shape, file }))
    }
}

fn reshape(from: &[i64], to: &[i64], is_batched: bool) -> Option<Reshape> {
    let whole = |dims: &[i64]| is_batched.then_some(-1).into_iter().chain(dims.iter().copied()).collect();
    (from != to).then(|| Reshape { from: whole(from), to: whole(to) })
}

fn check_type(configured: Option<DType>, declared: Option<DType>) -> Result<()> {
    let (Some(configured), Some(declared)) = (configured, declared) else { return Ok(()) };
    ensure!(configured == declared, "its data_type is {configured}, but the program's is {declared}");
    Ok(())
}
