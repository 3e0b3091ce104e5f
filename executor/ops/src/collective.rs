//! Operators that every rank of a request runs together, and `Rank`.
//!
//! The compiler gives each its `$ranks` and `$instance`. Without them there is one rank, and each is the identity.

mod device;
mod group;
mod reduction;

use std::ops::Div;

use millrace_ir::{DType, Data, Dim, Element, Error, Op, OwnedData, Result, Shape, Tensor, View, ensure, show_shape};

pub use self::device::{
    Agreement, Connection, Connector, DeviceStretch, DeviceTensors, Offer, Peers, Terms, ThreadWatch, Watch,
};
pub use self::group::{Collective, Group, Kind};
pub use self::reduction::Reduction;
use crate::microsoft::DOMAIN as MICROSOFT_DOMAIN;
use crate::number::{Number, converted};
use crate::{Attributes, Definition, Facts, Inferred, Inputs, Operator, Output, Role, Types, axis_index};

pub const DOMAIN: &str = "millrace";

pub(crate) const TABLE: &[Definition] = &[
    Definition::new("AllGather", (1, 1), |it| Exchange::boxed(Written::AllGather(axis(it)?), it)),
    Definition::new("AllReduce", (1, 1), |it| Exchange::boxed(Written::AllReduce(reduction(it)?), it)),
    Definition::new("AllToAll", (1, 1), |it| Exchange::boxed(Written::AllToAll(Some(axis(it)?)), it)),
    Definition::new("Broadcast", (1, 1), |it| Exchange::boxed(Written::Broadcast(it.int_or("root", 0)?), it)),
    Definition::new("Rank", (0, 0), |it| Ok(Box::new(Rank(it.int("$rank")?)))),
    Definition::new("ReduceScatter", (1, 1), |it| {
        Exchange::boxed(Written::ReduceScatter(reduction(it)?, axis(it)?), it)
    }),
];

/// C16 to C18. Each operand is exchanged in turn, and gives the result at its position.
pub(crate) const MICROSOFT_TABLE: &[Definition] = &[
    Definition::new("AllGather", (1, Definition::MANY), |it| {
        check_group_size(it)?;
        Exchange::boxed(Written::AllGather(axis(it)?), it)
    }),
    Definition::new("AllReduce", (1, Definition::MANY), |it| Exchange::boxed(Written::AllReduce(Reduction::Sum), it)),
    Definition::new("AllToAll", (1, Definition::MANY), |it| {
        check_group_size(it)?;
        Exchange::boxed(Written::AllToAll(None), it)
    }),
];

pub fn is_rank(op: &Op) -> bool {
    op.domain == DOMAIN && op.name == "Rank"
}

/// Whether ranks exchange data in this operator.
pub fn is_collective(op: &Op) -> bool {
    let table = match op.domain.as_str() {
        DOMAIN if !is_rank(op) => TABLE,
        MICROSOFT_DOMAIN => MICROSOFT_TABLE,
        _ => &[],
    };
    table.iter().any(|definition| definition.name == op.name)
}

/// A collective between several ranks, if its shares lie one after another whatever its operand's shape.
pub fn flat(op: &Op) -> Option<Collective> {
    let (mut attributes, axis) = (Attributes::new(op, 1), 0);
    let reduction = reduction(&mut attributes).ok()?;
    let kind = match op.name.as_str() {
        _ if !is_collective(op) || op.int("axis").is_some_and(|axis| axis != 0) => return None,
        "AllReduce" => Kind::AllReduce { reduction },
        "AllGather" => Kind::AllGather { axis },
        "ReduceScatter" => Kind::ReduceScatter { reduction, axis },
        "AllToAll" => Kind::AllToAll { axis },
        _ => Kind::Broadcast { root: op.int("root").unwrap_or(0) as usize },
    };
    Some(Collective { instance: op.int("$instance")? as u32, kind })
}

fn axis(attributes: &mut Attributes<'_>) -> Result<i64> {
    attributes.int_or("axis", 0)
}

fn reduction(attributes: &mut Attributes<'_>) -> Result<Reduction> {
    attributes.choice("reduction", &Reduction::SPELLINGS)
}

fn check_group_size(attributes: &mut Attributes<'_>) -> Result<()> {
    let ranks = attributes.int_or("$ranks", 1)?;
    let stated = attributes.int_or("group_size", ranks)?;
    ensure!(ranks == 1 || stated == ranks, "group_size is {stated}, but the model has {ranks} ranks");
    Ok(())
}

/// `None` until the program is specialised to a rank.
struct Rank(Option<i64>);

impl Operator for Rank {
    fn types(&self, _: &Types<'_>) -> Result<Vec<DType>> {
        Ok(vec![DType::I64])
    }

    fn shapes(&self, _: &Facts<'_>) -> Inferred<Vec<Shape>> {
        Ok(vec![Shape::new()])
    }

    fn eval(&self, _: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        results[0].set(Tensor::scalar(self.0.unwrap_or(0)))
    }

    fn role(&self) -> Role {
        if self.0.is_some() { Role::Compute } else { Role::Random }
    }
}

/// A [`Kind`] whose axis may count from the end.
#[derive(Clone, Copy)]
enum Written {
    AllReduce(Reduction),
    AllGather(i64),
    ReduceScatter(Reduction, i64),
    /// With no axis, it cuts the flat tensor.
    AllToAll(Option<i64>),
    Broadcast(i64),
}

struct Exchange {
    written: Written,
    ranks: usize,
    instance: u32,
    results: usize,
}

impl Exchange {
    fn boxed(written: Written, attributes: &mut Attributes<'_>) -> Result<Box<dyn Operator>> {
        let ranks = attributes.int_or("$ranks", 1)?.max(1);
        if let Written::Broadcast(root) = written {
            ensure!(ranks == 1 || (0..ranks).contains(&root), "root is {root}, but the ranks are 0 to {}", ranks - 1);
        }
        let instance = attributes.int_or("$instance", 0)? as u32;
        Ok(Box::new(Self { written, ranks: ranks as usize, instance, results: attributes.results() }))
    }

    fn kind(&self, axes: usize) -> Result<Kind> {
        let index = |axis| axis_index(axis, axes);
        Ok(match self.written {
            Written::AllReduce(reduction) => Kind::AllReduce { reduction },
            Written::AllGather(axis) => Kind::AllGather { axis: index(axis)? },
            Written::ReduceScatter(reduction, axis) => Kind::ReduceScatter { reduction, axis: index(axis)? },
            Written::AllToAll(axis) => Kind::AllToAll { axis: axis.map_or(Ok(0), index)? },
            Written::Broadcast(root) => Kind::Broadcast { root: root as usize },
        })
    }

    fn shape(&self, operand: &[Dim]) -> Result<Shape> {
        let (mut shape, ranks) = (operand.to_vec(), Dim::from(self.ranks));
        if self.ranks == 1 {
            return Ok(shape);
        }
        let share = |size: &Dim| {
            let divides = size.size().is_none_or(|size| size.is_multiple_of(self.ranks));
            ensure!(divides, "shape {} cannot be cut into {ranks} equal shares", show_shape(operand));
            Ok::<_, Error>(size.div_floor(&ranks))
        };
        match self.kind(operand.len())? {
            _ if matches!(self.written, Written::AllToAll(None)) => _ = share(&Dim::product(operand))?,
            Kind::AllGather { axis } => shape[axis] = &operand[axis] * &ranks,
            Kind::ReduceScatter { axis, .. } => shape[axis] = share(&operand[axis])?,
            Kind::AllToAll { axis } => _ = share(&operand[axis])?,
            Kind::AllReduce { .. } | Kind::Broadcast { .. } => {}
        }
        Ok(shape)
    }

    /// Exchanges shares that are interleaved, as they are when an axis before theirs has several rows.
    fn exchange(&self, group: &dyn Group, kind: Kind, operand: View<'_>, result: &mut Output<'_>) -> Result<()> {
        let (collective, dtype) = (Collective { instance: self.instance, kind }, operand.dtype);
        let rows: usize = operand.shape[..kind.axis().unwrap_or(0)].iter().product();
        if rows <= 1 || operand.is_empty() {
            return group.exchange(collective, operand, u8::write(result.raw()?));
        }
        let scratch = |shape: &[usize]| {
            result.admit(dtype, shape).map(|()| OwnedData::zeroed(dtype, shape.iter().product::<usize>()))
        };
        let sends_shares = !matches!(kind, Kind::AllGather { .. });
        let mut sent = sends_shares.then(|| scratch(operand.shape)).transpose()?;
        let operand = sent.as_mut().map_or(operand, |sent| {
            let sent = u8::write(sent.as_mut());
            transpose(operand.bytes(), rows, self.ranks, sent);
            View { raw: Data::Bytes(sent), ..operand }
        });
        if matches!(kind, Kind::ReduceScatter { .. }) {
            return group.exchange(collective, operand, u8::write(result.raw()?));
        }
        let mut received = scratch(&result.shape()?)?;
        let received = u8::write(received.as_mut());
        group.exchange(collective, operand, received)?;
        transpose(received, self.ranks, rows, u8::write(result.raw()?));
        Ok(())
    }

    /// Sums in a type that is wide enough for the sum, and rounds once.
    fn mean<T: Number + Div<Output = T>>(
        &self,
        group: &dyn Group,
        kind: Kind,
        operand: View<'_>,
        result: &mut Output<'_>,
    ) -> Result<()> {
        result.admit(T::DTYPE, operand.shape)?;
        let (wide, shape) = (converted::<T>(operand), result.shape()?);
        let mut sums = Output::on_heap(T::DTYPE, Some(shape.clone()), usize::MAX);
        self.exchange(group, kind, View::of(operand.shape, &wide), &mut sums)?;
        let sums = sums.data::<T>()?;
        sums.iter_mut().for_each(|sum| *sum = *sum / T::from_u64(self.ranks as u64));
        result.copy_from(View::of(&shape, sums))
    }
}

/// Copies `rows` by `columns` equal pieces to `columns` by `rows`.
fn transpose(from: &[u8], rows: usize, columns: usize, to: &mut [u8]) {
    let len = from.len() / (rows * columns);
    for (index, piece) in from.chunks_exact(len).enumerate() {
        to[(index % columns * rows + index / columns) * len..][..len].copy_from_slice(piece);
    }
}

impl Operator for Exchange {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        let check = |index| match self.written {
            Written::AllReduce(_) | Written::ReduceScatter(..) => operands.number(index),
            _ => operands.expect(index, "a number type or BOOL", |dtype| dtype.is_number() || dtype == DType::Bool),
        };
        (0..operands.count()).map(check).collect()
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        Ok(operands.present().map(|operand| self.shape(operand.shape)).collect::<Result<_>>()?)
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        for (index, result) in results.iter_mut().enumerate() {
            let operand = operands.get(index)?;
            if self.ranks == 1 {
                result.copy_from(operand)?;
                continue;
            }
            let alone = || Error::internal(format!("a plan for {} ranks was run without a group", self.ranks));
            let (group, kind) = (operands.blocks.group().ok_or_else(alone)?, self.kind(operand.rank())?);
            match operand.dtype {
                _ if kind.reduction() != Some(Reduction::Mean) => self.exchange(group, kind, operand, result),
                DType::F64 => self.mean::<f64>(group, kind, operand, result),
                DType::U64 => self.mean::<u64>(group, kind, operand, result),
                dtype if dtype.is_float() => self.mean::<f32>(group, kind, operand, result),
                _ => self.mean::<i64>(group, kind, operand, result),
            }?;
        }
        Ok(())
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        let keeps_rows = matches!(self.written, Written::AllReduce(_) | Written::Broadcast(_));
        if keeps_rows && operands.count() == 1 { operands.rank(0) } else { 0 }
    }

    fn role(&self) -> Role {
        match (self.ranks, self.results) {
            (1, 1) => Role::View,
            (1, _) => Role::Compute,
            _ => Role::Collective,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{bools, case, check, counting, words};

    fn op(domain: &str, name: &str) -> Op {
        Op { domain: domain.into(), ..Op::new(name) }
    }

    #[test]
    fn with_one_rank_each_is_the_identity() {
        let tables = [(DOMAIN, TABLE), (MICROSOFT_DOMAIN, MICROSOFT_TABLE)];
        let ops = tables.into_iter().flat_map(|(domain, table)| table.iter().map(move |it| op(domain, it.name)));
        check(ops.filter(is_collective).map(|op| case(op, [counting(&[2, 3])]).gives([counting(&[2, 3])])));
    }

    #[test]
    fn what_cannot_be_exchanged_is_refused() {
        let of_two = |domain, name| op(domain, name).with("$ranks", 2);
        check([
            case(op(DOMAIN, "AllReduce"), [bools(&[1], &[1])]).fails("must be a number type"),
            case(op(DOMAIN, "AllGather"), [words("a")]).fails("a number type or BOOL"),
            case(op(DOMAIN, "AllReduce").with("reduction", "avg"), [counting(&[2])]).fails("sum, mean, min"),
            case(of_two(DOMAIN, "Broadcast").with("root", 2), [counting(&[2])]).fails("the ranks are 0 to 1"),
            case(of_two(DOMAIN, "AllGather").with("axis", 1), [counting(&[2])]).fails("axis 1 is out of range"),
            case(of_two(DOMAIN, "ReduceScatter"), [counting(&[3, 2])]).fails("2 equal shares"),
            case(of_two(DOMAIN, "AllToAll"), [counting(&[3, 2])]).fails("2 equal shares"),
            case(of_two(MICROSOFT_DOMAIN, "AllToAll"), [counting(&[3, 3])]).fails("2 equal shares"),
            case(of_two(MICROSOFT_DOMAIN, "AllGather").with("group_size", 4), [counting(&[2])])
                .fails("group_size is 4"),
            case(of_two(DOMAIN, "AllReduce"), [counting(&[0])]).fails("without a group"),
        ]);
    }
}
