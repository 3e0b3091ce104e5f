//! Operators that keep a tensor's elements in their order.

use millrace_ir::{DType, Dim, MAX_RANK, Result, Shape, ensure, show_shape};

use super::{if_known, listed};
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Role, Stop, Types, axis_indices};

enum Reshaping {
    Identity,
    Reshape(Zeros),
    Flatten { axis: i64 },
    Squeeze,
    Unsqueeze,
}

/// What a size of 0 means to `Reshape`.
struct Zeros {
    /// Whether it is a size, and does not copy the operand's.
    allowed: bool,
    /// See [`COMPUTED_AXES`].
    computed: Vec<i64>,
}

/// The attribute of `Reshape` that lists axes whose size inference takes as it is computed. If such a size comes out as
/// 0, and would copy another than 0, the request is refused.
pub const COMPUTED_AXES: &str = "$computed_axes";

/// The axes at which a 0 could copy another size, where the target only regroups factors of an operand that is then
/// empty.
pub fn axes_in_doubt(shape: &[Dim], target: &[Dim]) -> Vec<i64> {
    let total = Dim::product(shape);
    let is_factor = |size: &Dim| may_be_zero(size) && (shape.contains(size) || divides(size, &total));
    let factors: Vec<_> = target.iter().filter(|size| is_factor(size)).collect();
    let regroups = (quotient(shape.iter().collect(), factors.clone()) * Dim::product(factors)).same(&total);
    let in_doubt = |(size, own): (&Dim, &Dim)| regroups && is_factor(size) && !size.same(own);
    (0..).zip(target.iter().zip(shape)).filter(|(_, sizes)| in_doubt(*sizes)).map(|(axis, _)| axis).collect()
}

fn may_be_zero(size: &Dim) -> bool {
    size.known().is_none() && !Dim::ONE.at_most(size)
}

fn divides(size: &Dim, whole: &Dim) -> bool {
    (whole.div_floor(size) * size).same(whole)
}

pub fn identity(_: &mut Attributes<'_>) -> Result<Box<dyn Operator>> {
    Ok(Box::new(Reshaping::Identity))
}

pub fn reshape(attributes: &mut Attributes<'_>) -> Result<Box<dyn Operator>> {
    let computed = attributes.ints(COMPUTED_AXES)?.unwrap_or_default();
    Ok(Box::new(Reshaping::Reshape(Zeros { allowed: attributes.flag("allowzero", false)?, computed })))
}

pub fn flatten(attributes: &mut Attributes<'_>) -> Result<Box<dyn Operator>> {
    Ok(Box::new(Reshaping::Flatten { axis: attributes.int_or("axis", 1)? }))
}

pub fn squeeze(_: &mut Attributes<'_>) -> Result<Box<dyn Operator>> {
    Ok(Box::new(Reshaping::Squeeze))
}

pub fn unsqueeze(_: &mut Attributes<'_>) -> Result<Box<dyn Operator>> {
    Ok(Box::new(Reshaping::Unsqueeze))
}

impl Operator for Reshaping {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        match self {
            Self::Reshape(_) | Self::Unsqueeze => operands.index(1).map(drop)?,
            _ => operands.optional_index(1)?,
        }
        Ok(vec![operands.get(0)?])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let shape = operands.shape(0)?;
        Ok(vec![match *self {
            Self::Identity => shape.to_vec(),
            Self::Reshape(ref zeros) => reshaped(shape, &listed(operands, 1)?, zeros)?,
            Self::Flatten { axis } => flattened(shape, axis)?,
            Self::Squeeze => squeezed(shape, operands)?,
            Self::Unsqueeze => unsqueezed(shape, operands)?,
        }])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        results[0].copy_from(operands.get(0)?)
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        let rank = operands.rank(0);
        let first_named = |added: usize| {
            let axes = operands.ints(1).ok().filter(|_| operands.constant_from(1))?;
            axis_indices(&axes, rank + added * axes.len()).ok()?.into_iter().min()
        };
        match self {
            Self::Identity => rank,
            Self::Flatten { axis: 1 } => 1,
            Self::Squeeze => first_named(0).unwrap_or(0),
            Self::Unsqueeze => first_named(1).unwrap_or(0),
            Self::Reshape(_) | Self::Flatten { .. } => 0,
        }
    }

    fn role(&self) -> Role {
        Role::View
    }
}

fn reshaped(shape: &[Dim], target: &[Dim], zeros: &Zeros) -> Result<Shape> {
    let mismatch = || format!("cannot reshape {} to {}", show_shape(shape), show_shape(target));
    let copies = |axis: usize| !zeros.allowed && target.get(axis).is_some_and(|size| size.is(0));
    let is_computed = |axis: usize| zeros.computed.contains(&(axis as i64));
    // A symbolic size that comes out as 0 copies the operand's, so it stands only where that is then 0 too. A copied
    // axis also takes no part in finding a -1.
    let stands = |axis: usize, size: &Dim| {
        let Some(own) = shape.get(axis).filter(|_| !zeros.allowed && may_be_zero(size)) else { return true };
        let vanishes = || {
            divides(size, own) || size.div_floor(own).known().is_some_and(|times| times > 0 && (own * times).same(size))
        };
        size.same(own) || is_computed(axis) || (!target.iter().any(|size| size.is(-1)) && vanishes())
    };
    let mut result = Shape::new();
    let mut open = None;
    for (axis, size) in target.iter().enumerate() {
        ensure!(size.known().is_none_or(|size| size >= -1), "{}: {size} is not a size", mismatch());
        ensure!(!size.is(-1) || open.replace(axis).is_none(), "{}: only one size can be -1", mismatch());
        ensure!(!copies(axis) || axis < shape.len(), "{}: there is no axis {axis} to copy", mismatch());
        ensure!(
            !(copies(axis) && is_computed(axis) && shape[axis].differs(&Dim::ZERO)),
            "{}: the 0 that was computed for axis {axis} would copy {}, which is not supported before a product; \
             set allowzero to mean 0",
            mismatch(),
            shape[axis]
        );
        result.push(match size {
            _ if copies(axis) => shape[axis].clone(),
            _ if (Dim::ZERO.at_most(size) || shape.contains(size)) && stands(axis, size) => size.clone(),
            // It may come out as -1, or copy.
            _ => Dim::Unknown,
        });
    }
    if let Some(open) = open {
        let own = shape.iter().enumerate().filter(|(axis, _)| !copies(*axis));
        let given = result.iter().enumerate().filter(|(axis, _)| !copies(*axis) && *axis != open);
        let given: Vec<_> = given.map(|(_, size)| size).collect();
        ensure!(!given.iter().any(|size| size.is(0)), "{}: -1 is ambiguous beside a 0", mismatch());
        result[open] = quotient(own.map(|(_, size)| size).collect(), given);
    }
    let (before, after) = (Dim::product(shape), Dim::product(&result));
    let concrete = shape.iter().chain(target).all(|size| size.known().is_some());
    let decided = concrete || (before.known().is_some() && after.known().is_some());
    ensure!(!decided || before.same(&after), "{}", mismatch());
    Ok(result)
}

/// One product over another. Cancelling common factors first keeps sums from being multiplied out.
fn quotient(mut above: Vec<&Dim>, mut below: Vec<&Dim>) -> Dim {
    below.retain(|size| above.iter().position(|other| other.same(size)).map(|at| above.swap_remove(at)).is_none());
    Dim::product(above).div_floor(&Dim::product(below))
}

fn flattened(shape: &[Dim], axis: i64) -> Result<Shape> {
    let rank = shape.len() as i64;
    ensure!((-rank..=rank).contains(&axis), "axis {axis} is out of range for rank {rank}");
    let (outer, inner) = shape.split_at((if axis < 0 { axis + rank } else { axis }) as usize);
    Ok(vec![Dim::product(outer), Dim::product(inner)])
}

fn squeezed(shape: &[Dim], operands: &Facts<'_>) -> Inferred<Shape> {
    if !operands.has(1) {
        let decided = shape.iter().all(|size| size.is(1) || size.differs(&Dim::ONE));
        return decided.then(|| shape.iter().filter(|size| !size.is(1)).cloned().collect()).ok_or(Stop::Unknown);
    }
    let (count, rank) = (listed(operands, 1)?.len(), shape.len());
    ensure!(count <= rank, "cannot remove {count} axes from a tensor of rank {rank}");
    let Some(axes) = if_known(operands.ints(1))? else {
        // A scalar's shape would count as settled, and the axes would never be checked.
        return (count < rank).then(|| vec![Dim::Unknown; rank - count]).ok_or(Stop::Unknown);
    };
    let axes = axis_indices(&axes, rank)?;
    for &axis in &axes {
        ensure!(!shape[axis].differs(&Dim::ONE), "cannot remove axis {axis}, whose size is {}", shape[axis]);
    }
    Ok((0..rank).filter(|axis| !axes.contains(axis)).map(|axis| shape[axis].clone()).collect())
}

fn unsqueezed(shape: &[Dim], operands: &Facts<'_>) -> Inferred<Shape> {
    let rank = shape.len() + listed(operands, 1)?.len();
    ensure!(rank <= MAX_RANK, "a result would have {rank} axes, and the limit is {MAX_RANK}");
    let Some(axes) = if_known(operands.ints(1))? else { return Ok(vec![Dim::Unknown; rank]) };
    let mut axes = axis_indices(&axes, rank)?;
    axes.sort_unstable();
    let mut result = shape.to_vec();
    axes.into_iter().for_each(|axis| result.insert(axis, Dim::ONE));
    Ok(result)
}

#[cfg(test)]
mod tests {
    use millrace_ir::{Dim, Op};

    use crate::testing::*;

    #[test]
    fn reshape() {
        let to = |from: &[usize], target: &[i64]| case(Op::new("Reshape"), [counting(from), list(target)]);
        let literally = |from: &[usize], target: &[i64]| {
            case(Op::new("Reshape").with("allowzero", 1), [counting(from), list(target)])
        };
        check([
            to(&[2, 3, 4], &[4, -1]).gives([counting(&[4, 6])]),
            to(&[2, 3, 4], &[0, -1, 2]).gives([counting(&[2, 6, 2])]),
            to(&[1, 1], &[]).gives([counting(&[])]),
            to(&[2, 0], &[-1, 7]).gives([counting(&[0, 7])]),
            to(&[0, 3, 4], &[0, -1]).gives([counting(&[0, 12])]),
            to(&[0, 3], &[3, 0]).fails("cannot reshape [0, 3] to [3, 0]"),
            to(&[6], &[4, -1]).fails("cannot reshape"),
            to(&[6], &[-1, -1]).fails("only one"),
            to(&[6], &[-2, -3]).fails("-2 is not a size"),
            to(&[6], &[6, 0]).fails("no axis 1"),
            to(&[6], &[i64::MAX, i64::MAX, -1]).fails("cannot reshape"),
            literally(&[0, 3], &[3, 0]).gives([counting(&[3, 0])]),
            literally(&[0, 3], &[0, -1]).fails("ambiguous"),
        ]);
    }

    #[test]
    fn reshape_carries_symbols() {
        let [batch, length] = symbols();
        let shape = [batch.clone(), &length + 1, 384.into()];
        let infer = |target: &[Dim]| infer_with_lists(&Op::new("Reshape"), Some(&shape), &[target], 1).remove(0);
        let heads = infer(&[batch.clone(), &length + 1, (-1).into(), 32.into()]);
        assert_eq!(heads, [batch.clone(), &length + 1, 12.into(), 32.into()]);
        assert_eq!(infer(&[(-1).into(), 384.into()]), [&batch * (&length + 1), 384.into()]);
        assert_eq!(infer(&[&length - 1, 384.into()]), [Dim::Unknown, 384.into()]);
        assert_eq!(infer(&[384.into(), batch.clone(), (-1).into()]), [384.into(), Dim::Unknown, Dim::Unknown]);
    }

    #[test]
    fn other_views() {
        let flatten = |axis: i64| case(Op::new("Flatten").with("axis", axis), [counting(&[2, 3, 4])]);
        let squeeze = |axes: &[i64]| case(Op::new("Squeeze"), [counting(&[1, 3, 1]), list(axes)]);
        let unsqueeze = |axes: &[i64]| case(Op::new("Unsqueeze"), [counting(&[2, 3]), list(axes)]);
        check([
            case(Op::new("Identity"), [words("a b")]).gives([words("a b")]),
            flatten(0).gives([counting(&[1, 24])]),
            flatten(-1).gives([counting(&[6, 4])]),
            flatten(3).gives([counting(&[24, 1])]),
            flatten(i64::MIN).fails("out of range"),
            case(Op::new("Squeeze"), [counting(&[1, 3, 1])]).gives([counting(&[3])]),
            squeeze(&[-1]).gives([counting(&[1, 3])]),
            squeeze(&[]).gives([counting(&[1, 3, 1])]),
            squeeze(&[1]).fails("whose size is 3"),
            unsqueeze(&[-1, 0, 2]).gives([counting(&[1, 2, 1, 3, 1])]),
            unsqueeze(&[3]).fails("axis 3 is out of range"),
            unsqueeze(&[0, -4]).fails("named twice"),
        ]);
    }
}
