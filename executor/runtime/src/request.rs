//! A checked request, and the means to stop it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use millrace_ir::{Axis, Error, ErrorKind, Plan, Result, Tensor, TensorSpec, element_count, show_shape};
use millrace_ops::collective::Group;

use crate::{Profile, Resident};

/// Ends a request between two steps or turns of a loop, or within a long step. Clones control the same request.
#[derive(Clone, Debug, Default)]
pub struct Control {
    deadline: Option<Instant>,
    cancelled: Arc<AtomicBool>,
    group: Option<Arc<dyn Group>>,
    /// Where to record each step, if that is wanted.
    pub profile: Option<Arc<Profile>>,
}

impl Control {
    pub fn new(deadline: Option<Instant>) -> Self {
        Self { deadline, ..Self::default() }
    }

    /// For a fresh attempt at the same request, whose profile starts again.
    #[must_use]
    pub fn renewed(&self, deadline: Option<Instant>) -> Self {
        self.profile.iter().for_each(|profile| profile.clear());
        Self { deadline, cancelled: Arc::default(), ..self.clone() }
    }

    /// Gives a request for a plan of several ranks the means to reach the others.
    #[must_use]
    pub fn with_group(self, group: Arc<dyn Group>) -> Self {
        Self { group: Some(group), ..self }
    }

    pub fn group(&self) -> Option<&dyn Group> {
        self.group.as_deref()
    }

    pub fn cancel(&self) {
        self.cancelled.store(true, Ordering::Relaxed);
    }

    /// Fails once nobody wants the answer any more, or another rank has failed.
    pub fn check(&self) -> Result<()> {
        if self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            Err(Error::new(ErrorKind::DeadlineExceeded, "the request ran past its timeout"))
        } else if self.cancelled.load(Ordering::Relaxed) {
            Err(Error::new(ErrorKind::Cancelled, "the request was cancelled"))
        } else {
            self.group().map_or(Ok(()), Group::check)
        }
    }
}

pub struct Request {
    pub control: Control,
    pub(crate) plan: Arc<Plan>,
    /// By the plan's inputs. One that the fetches do not need may be absent.
    pub(crate) feeds: Vec<Option<Tensor>>,
    /// Positions among the plan's outputs.
    pub(crate) fetches: Vec<usize>,
    pub(crate) resident: Option<Arc<Resident>>,
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidRequest, message)
}

impl Request {
    /// Checks inputs and the names of outputs against the signature (E7). No names means all outputs.
    pub fn new(plan: &Arc<Plan>, inputs: Vec<(String, Tensor)>, outputs: &[String]) -> Result<Self> {
        let mut feeds = vec![None; plan.inputs.len()];
        let mut named_sizes = HashMap::new();
        for (index, (name, tensor)) in inputs.into_iter().enumerate() {
            let position = find(&plan.inputs, &name, index, "input")?;
            if feeds[position].replace(check_feed(&plan.inputs[position], tensor, &mut named_sizes)?).is_some() {
                return Err(invalid(format!("input '{name}' is given twice")));
            }
        }
        let mut fetches = Vec::new();
        let mut fetched = vec![false; plan.outputs.len()];
        for (index, name) in outputs.iter().enumerate() {
            let position = find(&plan.outputs, name, index, "output")?;
            if std::mem::replace(&mut fetched[position], true) {
                return Err(invalid(format!("output '{name}' is asked for twice")));
            }
            fetches.push(position);
        }
        if outputs.is_empty() {
            fetches.extend(0..plan.outputs.len());
        }
        for input in fetches.iter().flat_map(|&fetch| &plan.needs[fetch]).map(|&input| input as usize) {
            if feeds[input].is_none() {
                let spec = &plan.inputs[input];
                let missing = || invalid(format!("input '{}' ({}) is missing", spec.name, describe(spec)));
                feeds[input] = Some(default_feed(spec, &named_sizes).ok_or_else(missing)?);
            }
        }
        Ok(Self { control: Control::default(), plan: plan.clone(), feeds, fetches, resident: None })
    }

    /// Gives a request the memory of its plan's resident values, which one run at a time may use.
    pub fn with_resident(self, resident: Arc<Resident>) -> Result<Self> {
        if !resident.suits(&self.plan) {
            return Err(invalid("the cache was made for another plan".to_owned()));
        }
        Ok(Self { resident: Some(resident), ..self })
    }

    /// Those that were given or have taken their defaults, by name.
    pub fn inputs(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.plan.inputs.iter().zip(&self.feeds).filter_map(|(spec, feed)| Some((spec.name.as_str(), feed.as_ref()?)))
    }

    /// The names of the results, in their order.
    pub fn output_names(&self) -> impl Iterator<Item = &str> {
        self.fetches.iter().map(|&fetch| self.plan.outputs[fetch].name.as_str())
    }

    pub fn size_bytes(&self) -> usize {
        self.feeds.iter().flatten().map(Tensor::size_bytes).sum()
    }
}

/// Most clients keep the model's order, so `likely` is tried first.
fn find(specs: &[TensorSpec], name: &str, likely: usize, side: &str) -> Result<usize> {
    if specs.get(likely).is_some_and(|spec| spec.name == name) {
        return Ok(likely);
    }
    specs.iter().position(|spec| spec.name == name).ok_or_else(|| {
        const SHOWN: usize = 16;
        let names: Vec<_> = specs.iter().take(SHOWN).map(|spec| format!("'{}'", spec.name)).collect();
        let more = if specs.len() > SHOWN { " and more" } else { "" };
        let names = if names.is_empty() { "none".to_owned() } else { names.join(", ") };
        invalid(format!("the model has no {side} '{name}'; it has {names}{more}"))
    })
}

/// It has the shape of an input that was given, so a request cannot make it larger than itself.
fn default_feed(spec: &TensorSpec, named_sizes: &HashMap<&str, (usize, &str)>) -> Option<Tensor> {
    let (element, axes) = spec.default.zip(spec.shape.as_ref())?;
    let sizes = axes.iter().map(|axis| if let Axis::Named(name) = axis { named_sizes.get(&**name) } else { None });
    let sizes = sizes.collect::<Option<Vec<_>>>().filter(|sizes| sizes.windows(2).all(|it| it[0].1 == it[1].1))?;
    let shape: Vec<_> = sizes.iter().map(|size| size.0).collect();
    let count = element_count(&shape).ok()?;
    Some(Tensor::from_vec(shape, vec![element; count]))
}

fn describe(spec: &TensorSpec) -> String {
    spec.shape.as_ref().map_or(spec.dtype.to_string(), |shape| format!("{} {}", spec.dtype, show_shape(shape)))
}

fn check_feed<'a>(
    spec: &'a TensorSpec,
    tensor: Tensor,
    named_sizes: &mut HashMap<&'a str, (usize, &'a str)>,
) -> Result<Tensor> {
    let name = &spec.name;
    if tensor.dtype() != spec.dtype {
        return Err(invalid(format!("input '{name}' is {}, but the model takes {}", tensor.dtype(), spec.dtype)));
    }
    let Some(axes) = &spec.shape else { return Ok(tensor) };
    // Triton has no rank 0, so its clients send a scalar as [1].
    if axes.is_empty() && tensor.shape() == [1] {
        return tensor.reshaped(Vec::new());
    }
    let (shape, wanted) = (tensor.shape(), || show_shape(axes));
    let fits = |(axis, size): (&Axis, &usize)| !matches!(axis, Axis::Fixed(fixed) if fixed != size);
    if axes.len() != shape.len() || !axes.iter().zip(shape).all(fits) {
        return Err(invalid(format!("input '{name}' has shape {shape:?}, but the model takes {}", wanted())));
    }
    for (axis, &size) in axes.iter().zip(shape) {
        let Axis::Named(label) = axis else { continue };
        let (first, owner) = *named_sizes.entry(label).or_insert((size, name));
        if first != size {
            return Err(invalid(format!(
                "input '{name}' has shape {shape:?} for {}, but '{label}' is {first} in input '{owner}'",
                wanted()
            )));
        }
    }
    Ok(tensor)
}
