//! No operator panics, hangs or takes memory that it has not reserved, whatever its attributes and operands are.
//!
//! Random nodes rarely get past the first check, so each trial is a small change to one that got far. The table's test
//! finds such nodes by itself, and each case that an operator's own tests pass is a starting point too.
//! `HOSTILE_ROUNDS=100` searches a hundred times as long.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use millrace_ir::heap::{self, Budget};
use millrace_ir::{Attribute, DType, Error, ErrorKind, Fact, Op, Result, Tensor, Text, View, element_count};

use crate::number::converted;
use crate::testing::cast;
use crate::{Inputs, Output, RunContext, Types, build, merging};

const MEMORY_LIMIT: usize = 1 << 16;
/// For trials whose operands are enlarged until anything in proportion to them shows.
const LARGE_LIMIT: usize = 8 << 20;
/// What an operator may hold beyond what it has reserved: shapes, strides and a composite's drawing.
const MOST_UNRESERVED: usize = 12 << 10;

const EXTREMES: [i64; 8] = [i64::MIN, -1 << 40, 100, i32::MAX as i64, 1 << 32, 1 << 40, 1 << 62, i64::MAX];

struct Left(Cell<usize>);

impl Budget for Left {
    fn take(&self, bytes: usize) -> Result<()> {
        self.0.set(self.0.get().checked_sub(bytes).ok_or_else(|| Error::too_large("no room"))?);
        Ok(())
    }
}

/// A request that expires after being asked about a few times, so that only work which never asks can hang.
struct Impatient(Cell<usize>);

impl RunContext for Impatient {
    fn run(&self, _: usize, _: &[View<'_>]) -> Result<Vec<Tensor>> {
        Err(Error::invalid("there are no blocks"))
    }

    fn output_facts(&self, _: usize) -> Vec<Fact> {
        Vec::new()
    }

    fn check_wanted(&self) -> Result<()> {
        self.0.set(self.0.get() + 1);
        if self.0.get() < 4 { Ok(()) } else { Err(Error::new(ErrorKind::DeadlineExceeded, "too slow")) }
    }
}

#[derive(Clone, Debug)]
pub struct Trial {
    pub op: Op,
    pub operands: Vec<Option<Tensor>>,
    pub results: usize,
}

/// Past the checks of attributes, types and shapes, and evaluated to something.
pub const EVALUATED: usize = 4;

fn integer(rng: &mut Rng) -> i64 {
    match rng.u8(..8) {
        0 => EXTREMES[rng.usize(..EXTREMES.len())],
        1 => rng.i64(-4..9),
        _ => rng.i64(0..3),
    }
}

fn float(rng: &mut Rng) -> f32 {
    let odd = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 1e-30, 0.5];
    odd.get(rng.usize(..24)).copied().unwrap_or_else(|| integer(rng) as f32)
}

fn text(rng: &mut Rng) -> Text {
    Text::from_static([&b""[..], b"1", b"a b", b"\xff", b"ij,jk->ik", b"...i"][rng.usize(..6)])
}

fn tensor(rng: &mut Rng, dtype: DType, shape: Vec<usize>) -> Tensor {
    let Some(count) = element_count(&shape).ok().filter(|&count| count <= 1 << 10) else {
        return tensor(rng, dtype, Vec::new());
    };
    match dtype {
        DType::Text => Tensor::from_vec(shape, (0..count).map(|_| text(rng)).collect()),
        _ if dtype.is_float() => cast(&Tensor::from_vec(shape, (0..count).map(|_| float(rng)).collect()), dtype),
        _ => cast(&Tensor::from_vec(shape, (0..count).map(|_| integer(rng)).collect()), dtype),
    }
}

fn any_tensor(rng: &mut Rng) -> Tensor {
    let common = [DType::F32, DType::I64].get(rng.usize(..3)).copied();
    let dtype = common.or_else(|| rng.choice(DType::all().collect::<Vec<_>>())).unwrap_or_default();
    let shape = (0..rng.usize(..5)).map(|_| [0, 1, 1, 1, 2, 2, 3, 4][rng.usize(..8)]).collect();
    tensor(rng, dtype, shape)
}

/// Another shape or other elements.
fn changed_tensor(rng: &mut Rng, old: &Tensor) -> Tensor {
    let (mut shape, count) = (old.shape().to_vec(), old.view().len());
    let axis = rng.usize(..shape.len().max(1));
    match rng.u8(..8) {
        0 | 1 if count > 0 && old.dtype().is_integer() => {
            let mut elements = converted::<i64>(old.view()).into_owned();
            elements[rng.usize(..count)] =
                if rng.bool() { integer(rng) } else { EXTREMES[rng.usize(..EXTREMES.len())] };
            return cast(&Tensor::from_vec(shape, elements), old.dtype());
        }
        2 if shape.len() < 6 => shape.insert(axis, rng.usize(..3)),
        _ if shape.is_empty() => {}
        3 => _ = shape.remove(axis),
        4 | 5 => shape[axis] = rng.usize(..5),
        // An empty tensor can claim any other size.
        6 if count == 0 && shape[axis] != 0 => shape[axis] = 1 << 40,
        _ => {}
    }
    tensor(rng, old.dtype(), shape)
}

/// A value like the old one, or of any kind where there is none.
fn attribute(rng: &mut Rng, old: Option<&Attribute>) -> Attribute {
    let len = rng.usize(..5);
    match (old.cloned(), rng.u8(..8)) {
        (Some(Attribute::Ints(mut values)), 2..) if !values.is_empty() => {
            let at = rng.usize(..values.len());
            values[at] = integer(rng);
            values.into()
        }
        (Some(Attribute::Int(_)), _) | (None, 0..3) => integer(rng).into(),
        (Some(Attribute::Ints(_)), _) | (None, 3) => (0..len).map(|_| integer(rng)).collect::<Vec<_>>().into(),
        (Some(Attribute::Float(_)), _) | (None, 4) => float(rng).into(),
        (Some(Attribute::Floats(_)), _) | (None, 5) => (0..len).map(|_| float(rng)).collect::<Vec<_>>().into(),
        (Some(Attribute::Texts(_)), _) => (0..len).map(|_| text(rng)).collect::<Vec<_>>().into(),
        (Some(Attribute::Tensor(old)), _) => changed_tensor(rng, &old).into(),
        (None, 6) => any_tensor(rng).into(),
        _ => Attribute::Text(text(rng)),
    }
}

impl Trial {
    /// Counts in `stage` the checks that it passes.
    fn attempt(&self, stage: &mut usize, limit: usize) -> Result<()> {
        let views: Vec<_> = self.operands.iter().map(|operand| operand.as_ref().map(Tensor::view)).collect();
        let operator = build(&self.op, views.len(), self.results)?;
        *stage += 1;
        let dtypes: Vec<_> = views.iter().map(|view| view.map(|view| view.dtype)).collect();
        let types = operator.types(&Types::new(&dtypes, &[]))?;
        *stage += 1;
        let sized = types.into_iter().zip(operator.sizes(&views)?);
        *stage += 1;
        let mut results: Vec<_> = sized.map(|(dtype, sizes)| Output::on_heap(dtype, sizes, limit)).collect();
        // The runtime admits the results that are sized before it evaluates.
        results.iter().try_for_each(|it| it.shape().map_or(Ok(()), |shape| it.admit(it.dtype(), &shape)))?;
        let tensors = heap::within(&Left(Cell::new(4 * LARGE_LIMIT)), || {
            operator.eval(&Inputs::new(&views, &Impatient(Cell::new(0))), &mut results)?;
            results.into_iter().map(Output::into_tensor).collect::<Result<Vec<_>>>()
        })??;
        if limit == LARGE_LIMIT {
            return Ok(());
        }
        *stage += usize::from(tensors.iter().any(|tensor| !tensor.view().is_empty()));
        merging::fault(&operator, &self.operands, &tensors).map_or(Ok(()), |fault| Err(Error::internal(fault)))
    }

    /// How far it got, or else what it did that no operator may.
    fn run(&self, limit: usize) -> Result<usize, String> {
        let mut stage = 0;
        let outcome = catch_unwind(AssertUnwindSafe(|| self.attempt(&mut stage, limit)));
        let unreserved = heap::take_overdraft();
        match outcome {
            Err(_) => Err(format!("panicked on {self:?}")),
            Ok(Err(error)) if error.kind == ErrorKind::Internal => Err(format!("gave '{error}' on {self:?}")),
            _ if unreserved > MOST_UNRESERVED => Err(format!("took {unreserved} bytes unreserved on {self:?}")),
            Ok(_) => Ok(stage),
        }
    }

    fn change_attribute(&mut self, rng: &mut Rng) {
        let Some(name) = rng.choice(crate::table::attribute_names(&self.op, self.results)) else { return };
        let old = self.op.attributes.remove(name);
        if old.is_some() && rng.u8(..8) == 0 {
            return;
        }
        self.op.set(name, attribute(rng, old.as_ref()));
        // A refusal lists the strings that would do.
        let refusal = build(&self.op, self.operands.len(), self.results).err().map(|error| error.message);
        if let Some((_, choices)) = refusal.as_ref().and_then(|message| message.split_once("must be one of ")) {
            self.op.set(name, rng.choice(choices.split(", ").collect::<Vec<_>>()).unwrap_or_default());
        }
    }

    fn changed(&self, rng: &mut Rng) -> Self {
        let mut next = self.clone();
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..next.operands.len().max(1));
            match (rng.u8(..16), next.operands.get(at).cloned().flatten()) {
                (0..4, _) => next.change_attribute(rng),
                (4, _) => next.results = rng.usize(1..4),
                (5, _) if rng.bool() => _ = next.operands.pop(),
                (5, _) => next.operands.push(Some(any_tensor(rng))),
                _ if next.operands.is_empty() => {}
                (6, _) => next.operands[at] = rng.bool().then(|| any_tensor(rng)),
                (7, _) => next.operands[at] = next.operands[rng.usize(..next.operands.len())].clone(),
                // Operands that must agree on a size have to change together.
                (8 | 9, Some(old)) if !old.shape().is_empty() => {
                    let from = old.shape()[rng.usize(..old.shape().len())];
                    let to = [0, 0, 1, 5, 1 << 40][rng.usize(..5)];
                    for operand in next.operands.iter_mut().flatten().filter(|it| it.shape().contains(&from)) {
                        let shape = operand.shape().iter().map(|&size| if size == from { to } else { size });
                        *operand = tensor(rng, operand.dtype(), shape.collect());
                    }
                }
                (11.., Some(old)) => next.operands[at] = Some(changed_tensor(rng, &old)),
                _ => next.operands[at] = Some(any_tensor(rng)),
            }
        }
        next
    }

    /// Runs with much longer axes: each alone, and all that have one size. The elements repeat.
    fn enlarge(&self) -> Result<(), String> {
        const ELEMENTS: usize = 1 << 14;
        let tensors = || self.operands.iter().enumerate().filter_map(|(at, it)| Some((at, it.as_ref()?)));
        let axes: Vec<_> = tensors()
            .flat_map(|(at, it)| it.shape().iter().enumerate().map(move |(axis, &size)| (at, axis, size)))
            .collect();
        let (mut choices, most) = (BTreeSet::new(), tensors().map(|(_, it)| it.view().len()).max().unwrap_or(0));
        for &chosen in axes.iter().filter(|_| most > 0) {
            choices.insert(vec![chosen]);
            choices.insert(axes.iter().copied().filter(|it| it.2 == chosen.2).collect());
            choices.insert(axes.iter().copied().filter(|it| (it.1, it.2) == (chosen.1, chosen.2)).collect());
        }
        for choice in choices {
            let mut large = self.clone();
            let repeats = |at| choice.iter().filter(|it| it.0 == at).count();
            let root = tensors().map(|(at, _)| repeats(at)).max().unwrap_or(1) as f64;
            let factor = ((ELEMENTS / most) as f64).powf(1.0 / root) as usize;
            for (at, old) in tensors().filter(|&(at, _)| repeats(at) > 0) {
                let times = |axis| if choice.iter().any(|it| (it.0, it.1) == (at, axis)) { factor } else { 1 };
                let shape: Vec<_> =
                    old.shape().iter().enumerate().map(|(axis, size)| size.saturating_mul(times(axis))).collect();
                let Ok(count) = element_count(&shape) else { continue };
                let copies = count / old.view().len().max(1);
                large.operands[at] = Some(match old.bytes() {
                    Some(bytes) => Tensor::from_bytes(old.dtype(), shape, bytes.repeat(copies).into()).unwrap(),
                    None => Tensor::from_vec(shape, old.data::<Text>().iter().cycle().take(count).cloned().collect()),
                });
            }
            large.run(LARGE_LIMIT)?;
        }
        Ok(())
    }

    /// Tries changes to this, and to those that get as far as any has. Gives how far that is.
    pub fn explore(self, trials: usize) -> Result<usize, String> {
        let rounds = std::env::var("HOSTILE_ROUNDS").map_or(1, |rounds| rounds.parse().expect("a number"));
        let mut rng = Rng::with_seed(BuildHasherDefault::<DefaultHasher>::new().hash_one((&self.op, &self.operands)));
        let (mut furthest, mut parents) = (self.run(MEMORY_LIMIT)?, vec![self]);
        // A case is enlarged as it stands, and a long search enlarges some of what it finds too.
        let mut enlargements = trials * rounds / 500;
        parents[0].enlarge()?;
        for _ in 0..trials * rounds {
            let next = parents[rng.usize(..parents.len())].changed(&mut rng);
            let stage = next.run(MEMORY_LIMIT)?;
            if stage == EVALUATED && enlargements > 0 {
                enlargements -= 1;
                next.enlarge()?;
            }
            if stage > furthest {
                furthest = stage;
                parents.clear();
            }
            // A trial that is well-shaped but empty is one step from many corners.
            if stage >= furthest.min(EVALUATED - 1) {
                parents.push(next);
            }
        }
        Ok(furthest)
    }
}

#[test]
fn no_operator_in_the_table_misbehaves() {
    let (mut faults, mut unreached, mut count) = (Vec::new(), Vec::new(), 0);
    for (domain, definition) in crate::table::definitions() {
        let op = Op { domain: domain.to_owned(), ..Op::new(definition.name) };
        let operands = vec![Some(Tensor::from_vec(vec![1; 3], vec![1f32])); definition.operands.0];
        match (Trial { op, operands, results: 1 }).explore(1000) {
            Ok(EVALUATED) => {}
            Ok(_) => unreached.push(definition.name),
            Err(fault) => faults.push(fault),
        }
        count += 1;
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    eprintln!("Only their own cases lead into the evaluation of {}", unreached.join(", "));
    assert!(unreached.len() < count / 2, "the trials no longer get far enough to prove anything");
}
