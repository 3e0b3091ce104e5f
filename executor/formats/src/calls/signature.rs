//! Joins a call's operands and results to its callee's inputs and outputs, as a request and its reply would be.

use std::cmp::Reverse;
use std::collections::HashMap;

use millrace_ir::heap;
use millrace_ir::{Axis, Error, Node, Op, Result, Tensor, TensorSpec, ValueId, bail, ensure, show_shape};
use millrace_ops::fused::Conform;

use super::Written;
use super::splice::Site;

/// How many of the axes with one name are tried as the one that another is held to.
const MOST_LEADERS: usize = 8;

/// An axis of a value.
type Size = (ValueId, usize);

/// An axis of an input that is held to no other of its name.
struct Leader {
    input: usize,
    axis: usize,
}

/// A call's inputs, while they are checked.
struct Feeds<'a> {
    /// By the callee's inputs.
    values: Vec<Option<ValueId>>,
    /// By the callee's inputs, the call's results that depend on it, rising.
    users: Vec<Vec<usize>>,
    leaders: HashMap<&'a str, Vec<Leader>>,
    /// By the callee's inputs, its axes that are leaders.
    leading: Vec<Vec<(&'a str, usize)>>,
}

impl Feeds<'_> {
    fn size(&self, input: usize, axis: usize) -> Size {
        (self.values[input].expect("a leader is given"), axis)
    }

    /// A leader that is there whenever this input is needed. Holding it to another would undo pruning.
    fn leader_for(&self, name: &str, input: usize) -> Option<Size> {
        let covers =
            |it: &&Leader| self.users[input].iter().all(|user| self.users[it.input].binary_search(user).is_ok());
        self.leaders.get(name)?.iter().take(MOST_LEADERS).find(covers).map(|it| self.size(it.input, it.axis))
    }
}

impl<'a> Site<'_, 'a> {
    pub(super) fn connect(&mut self, node: &Node, written: &Written) -> Result<()> {
        let (callee, needs) = (self.surveyed.callee, &self.surveyed.needs);
        let (inputs, outputs) = (&callee.program.inputs, &callee.program.outputs);
        let names: Vec<_> = inputs.iter().map(|input| input.name.as_str()).collect();
        let fed = positions(&names, written.inputs.as_deref(), node.inputs.len(), "input")?;
        let names: Vec<_> = outputs.iter().map(|output| output.name.as_str()).collect();
        let taken = positions(&names, written.outputs.as_deref(), node.outputs.len(), "output")?;
        ensure!(!taken.is_empty(), "the call takes none of its outputs");

        let (values, users) = (heap::filled(None, inputs.len()), heap::filled(Vec::new(), inputs.len()));
        let mut feeds =
            Feeds { values, users, leaders: HashMap::new(), leading: heap::filled(Vec::new(), inputs.len()) };
        for (result, &output) in taken.iter().enumerate() {
            needs[output].iter().for_each(|&input| heap::push(&mut feeds.users[input as usize], result));
        }
        let mut given: Vec<_> = fed.into_iter().zip(&node.inputs).filter_map(|(at, id)| Some((at, (*id)?))).collect();
        given.sort_by_key(|&(input, _)| (Reverse(feeds.users[input].len()), input));
        for (input, operand) in given {
            self.feed(&mut feeds, input, operand);
        }
        for (input, spec) in inputs.iter().enumerate() {
            if feeds.values[input].is_none() && !feeds.users[input].is_empty() {
                let missing = || Error::invalid(format!("input '{}' is missing", spec.name));
                feeds.values[input] = Some(self.default_feed(&feeds, spec).ok_or_else(missing)?);
            }
        }

        let results = self.copy(&feeds.values, &taken);
        for ((mut result, output), &name) in results.into_iter().zip(taken).zip(&node.outputs) {
            result = self.compare_leaders(&feeds, &needs[output], result);
            if let Some(reshape) = callee.reshape_outputs.get(names[output]) {
                result = self.reshape(result, &format!("output '{}'", names[output]), reshape);
            }
            self.add(Op::new("Identity"), vec![Some(result)], Some(name));
        }
        Ok(())
    }

    fn feed(&mut self, feeds: &mut Feeds<'a>, input: usize, mut operand: ValueId) {
        let callee = self.surveyed.callee;
        let spec = &callee.program.inputs[input];
        let what = format!("input '{}'", spec.name);
        if let Some(reshape) = callee.reshape_inputs.get(&spec.name) {
            operand = self.reshape(operand, &what, reshape);
        }
        // An axis may be held to an earlier one of the same input.
        feeds.values[input] = Some(operand);
        let mut wanted = Vec::new();
        for (axis, declared) in spec.shape.iter().flatten().enumerate() {
            wanted.push(match declared {
                Axis::Fixed(size) => Wanted::Number(*size as i64),
                Axis::Free => Wanted::Number(Conform::ANY),
                Axis::Named(name) => feeds.leader_for(name, input).map(Wanted::Size).unwrap_or_else(|| {
                    heap::push(feeds.leaders.entry(name).or_default(), Leader { input, axis });
                    feeds.leading[input].push((name, axis));
                    Wanted::Number(Conform::ANY)
                }),
            });
        }
        let wanted = spec.shape.as_ref().map(|_| self.list(&wanted));
        let declared = spec.shape.as_deref().map(show_shape).unwrap_or_default();
        let conform = Conform { what, dtype: Some(spec.dtype), declared };
        feeds.values[input] = Some(self.add(conform.op(), vec![Some(operand), wanted], None));
    }

    /// It takes its sizes from the inputs that are given.
    fn default_feed(&mut self, feeds: &Feeds<'_>, spec: &TensorSpec) -> Option<ValueId> {
        let (element, axes) = spec.default.zip(spec.shape.as_ref())?;
        let size = |axis: &Axis| {
            let Axis::Named(name) = axis else { return None };
            feeds.leaders.get(name.as_str())?.first().map(|it| Wanted::Size(feeds.size(it.input, it.axis)))
        };
        let shape = self.list(&axes.iter().map(size).collect::<Option<Vec<_>>>()?);
        Some(self.add(Op::new("ConstantOfShape").with("value", Tensor::vector(vec![element])), vec![Some(shape)], None))
    }

    /// Leaders with one name meet only in the results that need both, so they are compared there.
    fn compare_leaders(&mut self, feeds: &Feeds<'_>, needs: &[u32], mut result: ValueId) -> ValueId {
        let (specs, mut firsts) = (&self.surveyed.callee.program.inputs, HashMap::new());
        for input in needs.iter().map(|&input| input as usize) {
            for &(name, axis) in &feeds.leading[input] {
                let (first, first_axis) = *firsts.entry(name).or_insert((input, axis));
                if first != input {
                    let sizes = [feeds.size(first, first_axis), feeds.size(input, axis)];
                    let [one, other] = sizes.map(|size| Some(self.list(&[Wanted::Size(size)])));
                    let what = format!("'{name}' of inputs '{}' and '{}'", specs[first].name, specs[input].name);
                    let conform = Conform { what, dtype: None, declared: String::new() };
                    result = self.add(conform.op(), vec![Some(result), None, one, other], None);
                }
            }
        }
        result
    }

    fn reshape(&mut self, value: ValueId, what: &str, [from, to]: &[Vec<i64>; 2]) -> ValueId {
        let wanted = self.constant(Tensor::vector(from.clone()));
        let conform = Conform { what: what.into(), dtype: None, declared: show_shape(from) };
        let value = self.add(conform.op(), vec![Some(value), Some(wanted)], None);
        let mut free = (0..from.len()).filter(|&axis| from[axis] == Conform::ANY);
        let size = |&size: &i64| match (size == Conform::ANY).then(|| free.next()).flatten() {
            Some(axis) => Wanted::Size((value, axis)),
            None => Wanted::Number(size),
        };
        let shape = self.list(&to.iter().map(size).collect::<Vec<_>>());
        self.add(Op::new("Reshape").with("allowzero", true), vec![Some(value), Some(shape)], None)
    }

    /// A list of sizes, as a value.
    fn list(&mut self, sizes: &[Wanted]) -> ValueId {
        let number = |size: &Wanted| if let Wanted::Number(number) = size { Some(*number) } else { None };
        if let Some(numbers) = sizes.iter().map(number).collect::<Option<Vec<_>>>() {
            return self.constant(Tensor::vector(numbers));
        }
        let part = |size: &Wanted| match *size {
            Wanted::Number(number) => self.constant(Tensor::vector(vec![number])),
            Wanted::Size((value, axis)) => {
                let shape = Op::new("Shape").with("start", axis as i64).with("end", axis as i64 + 1);
                self.add(shape, vec![Some(value)], None)
            }
        };
        let parts = sizes.iter().map(part).map(Some).collect();
        self.add(Op::new("Concat").with("axis", 0), parts, None)
    }
}

/// An element of a list of sizes.
enum Wanted {
    Number(i64),
    Size(Size),
}

/// For each of a call's `count` operands or results, its position among the callee's `names`.
fn positions(names: &[&str], chosen: Option<&[String]>, count: usize, side: &str) -> Result<Vec<usize>> {
    let listed = || {
        const SHOWN: usize = 16;
        let shown: Vec<_> = names.iter().take(SHOWN).map(|name| format!("'{name}'")).collect();
        let more = if names.len() > SHOWN { " and more" } else { "" };
        if shown.is_empty() { "none".to_owned() } else { shown.join(", ") + more }
    };
    let Some(chosen) = chosen else {
        ensure!(count <= names.len(), "the call has {count} {side}s, but the model has {}: {}", names.len(), listed());
        return Ok((0..count).collect());
    };
    ensure!(chosen.len() == count, "the call has {count} {side}s, but its attribute '{side}s' names {}", chosen.len());
    let mut unused: HashMap<_, _> = names.iter().copied().zip(0..).collect();
    let position = |name: &String| match unused.remove(name.as_str()) {
        Some(position) => Ok(position),
        None if names.contains(&name.as_str()) => bail!("{side} '{name}' is named twice"),
        None => bail!("the model has no {side} '{name}'; it has {}", listed()),
    };
    chosen.iter().map(position).collect()
}
