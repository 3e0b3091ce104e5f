//! Writes an ensemble's steps as calls.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use millrace_engine::catalog::{Settings, TensorInfo};
use millrace_ir::{DType, DeclaredOutput, TensorSpec};
use serde_json::{Value, json};

use super::{Found, Member};
use crate::protocol::config::{Config, Tensor};
use crate::protocol::describe::sizes;
use crate::protocol::messages::EnsembleStep;

const BATCH: &str = "batch";

/// A tensor as a model takes or gives it.
#[derive(Clone)]
struct Form {
    dtype: Option<DType>,
    /// With any batch axis, and with -1 for a size that varies. None if the rank varies.
    shape: Option<Vec<i64>>,
    is_batched: bool,
}

impl Form {
    fn of_member(tensor: &TensorInfo, member: &Member) -> Self {
        Self {
            dtype: DType::from_name(&tensor.datatype),
            shape: tensor.shape.as_ref().map(|_| sizes(tensor)),
            is_batched: member.settings.has_batch_axis(&member.signature),
        }
    }

    fn of_ensemble(tensor: &Tensor, config: &Config) -> Self {
        let (dims, is_batched) = (tensor.reshape.as_ref().unwrap_or(&tensor.dims), config.max_batch_size > 0);
        let shape = is_batched.then_some(-1).into_iter().chain(dims.iter().copied()).collect();
        Self { dtype: tensor.dtype, shape: Some(shape), is_batched }
    }

    /// The operator and axis that turn this into `wanted`, if the two differ as Triton allows. It has no scalars, and
    /// gives them an axis of 1; and it takes a tensor with no batch axis for a batch of one.
    fn conversion(&self, wanted: &Self) -> Result<Option<(&'static str, usize)>> {
        if let (Some(given), Some(wanted)) = (self.dtype, wanted.dtype) {
            ensure!(given == wanted, "it is {given}, but must be {wanted}");
        }
        let (Some(from), Some(to)) = (&self.shape, &wanted.shape) else { return Ok(None) };
        let agree = |one: &[i64], other: &[i64]| {
            one.len() == other.len() && one.iter().zip(other).all(|(&a, &b)| a == b || a < 0 || b < 0)
        };
        if agree(from, to) {
            return Ok(None);
        }
        let (op, long, short, has_extra_batch) = match from.len() > to.len() {
            true => ("Squeeze", from, to, self.is_batched && !wanted.is_batched),
            false => ("Unsqueeze", to, from, wanted.is_batched && !self.is_batched),
        };
        let scalar = (short.len() <= 1 && long.last() == Some(&1)).then_some(short.len());
        let fits = |&axis: &usize| axis < long.len() && agree(&[&long[..axis], &long[axis + 1..]].concat(), short);
        let axis = scalar.into_iter().chain(has_extra_batch.then_some(0)).find(fits);
        Ok(Some((op, axis.with_context(|| format!("it has the shape {from:?}, but must have {to:?}"))?)))
    }
}

struct Drawing<'a> {
    config: &'a Config,
    ops: Vec<Value>,
    constants: Vec<Value>,
    /// By the ensemble's tensor: the value that holds it as it was written, and its form.
    tensors: BTreeMap<&'a str, (String, Form)>,
    /// Of the tensors, and of the values and nodes that were added.
    names: BTreeSet<String>,
}

/// Gives the program, and the settings that it answers under.
pub fn draw(config: &Config, members: &Found<'_>) -> Result<(Value, Settings)> {
    let steps = config.steps_in_order()?;
    let written = steps.iter().flat_map(|step| step.output_map.values());
    let names = written.chain(config.inputs.iter().map(|input| &input.name)).cloned().collect();
    let mut drawing = Drawing { config, ops: Vec::new(), constants: Vec::new(), tensors: BTreeMap::new(), names };
    let (mut inputs, mut specs) = (Vec::new(), Vec::new());
    for input in &config.inputs {
        let (name, form) = (&input.name, Form::of_ensemble(input, config));
        let dtype = input.dtype.with_context(|| format!("input {name:?} needs a data_type"))?;
        let mut shape = json!(form.shape);
        if form.is_batched {
            shape[0] = json!(BATCH);
        }
        inputs.push(json!({"name": name, "datatype": dtype.name(), "shape": shape}));
        specs.push(TensorSpec { name: name.clone(), dtype, shape: None, default: None });
        drawing.tensors.insert(name, (name.clone(), form));
    }
    for step in steps {
        let member = &members[&(step.model_name.as_str(), step.model_version)];
        drawing.call(step, member).with_context(|| format!("the step of {:?}", step.model_name))?;
    }
    let declare = |output: &Tensor| DeclaredOutput { name: output.name.clone(), dtype: None, shape: None };
    let settings = config.settings(&specs, &Vec::from_iter(config.outputs.iter().map(declare)))?;
    let outputs = Vec::from_iter(config.outputs.iter().map(|output| &output.name));
    Ok((json!({"inputs": inputs, "constants": drawing.constants, "ops": drawing.ops, "outputs": outputs}), settings))
}

impl<'a> Drawing<'a> {
    fn call(&mut self, step: &'a EnsembleStep, member: &Member) -> Result<()> {
        let port = |side: &str, ports: &[TensorInfo], name: &str| {
            let names = || Vec::from_iter(ports.iter().map(|it| &it.name));
            let port = ports.iter().find(|it| it.name == name);
            let port = port.with_context(|| format!("the model has no {side} {name:?}, only {:?}", names()))?;
            anyhow::Ok(Form::of_member(port, member))
        };
        let mut operands = Vec::new();
        for (own, tensor) in &step.input_map {
            let (value, form) = self.tensors[tensor.as_str()].clone();
            let conversion = form.conversion(&port("input", &member.signature.inputs, own)?);
            operands.push(match conversion.with_context(|| format!("{tensor:?} does not fit its input {own:?}"))? {
                Some(conversion) => {
                    let converted = self.fresh(tensor);
                    self.convert(conversion, &value, &converted);
                    converted
                }
                None => value,
            });
        }
        let is_unmapped = |input: &&TensorInfo| !input.optional && !step.input_map.contains_key(&input.name);
        if let Some(input) = member.signature.inputs.iter().find(is_unmapped) {
            bail!("its input {:?} is not in the input_map", input.name);
        }

        let mut results = Vec::new();
        for (own, tensor) in &step.output_map {
            let form = port("output", &member.signature.outputs, own)?;
            let output = self.config.outputs.iter().find(|output| output.name == *tensor);
            let conversion = output.map_or(Ok(None), |output| form.conversion(&Form::of_ensemble(output, self.config)));
            let value = match conversion.with_context(|| format!("its output {own:?} does not fit {tensor:?}"))? {
                Some(conversion) => {
                    let written = self.fresh(tensor);
                    self.convert(conversion, &written, tensor);
                    written
                }
                None => tensor.clone(),
            };
            results.push(value.clone());
            self.tensors.insert(tensor, (value, form));
        }
        let [inputs, outputs] = [&step.input_map, &step.output_map].map(|map| Vec::from_iter(map.keys()));
        let attributes =
            json!({"model": step.model_name, "version": member.number, "inputs": inputs, "outputs": outputs});
        let name = self.fresh(&step.model_name);
        self.ops.push(json!({
            "op": "Call", "domain": "millrace", "name": name, "inputs": operands, "outputs": results, "attributes": attributes,
        }));
        Ok(())
    }

    fn convert(&mut self, (op, axis): (&str, usize), from: &str, to: &str) {
        let axes = self.fresh("axes");
        self.constants.push(json!({"name": axes, "datatype": "INT64", "shape": [1], "data": [axis]}));
        self.ops.push(json!({"op": op, "inputs": [from, axes], "outputs": [to]}));
    }

    /// `name`, or that with a number if it is taken.
    fn fresh(&mut self, name: &str) -> String {
        let mut fresh = name.to_owned();
        for number in self.ops.len() + 1.. {
            if self.names.insert(fresh.clone()) {
                break;
            }
            fresh = format!("{name}.{number}");
        }
        fresh
    }
}
