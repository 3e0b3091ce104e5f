//! A list that a template builds in a loop, with `set space.items = space.items + [item]`.
//!
//! Checking the whole sum at each turn would take fuel that grows with the square of the list's size. A [`List`] holds
//! only items that have been checked, so adding to one pays only for the new items and for copying some references.

use std::sync::Arc;

use minijinja::value::{Enumerator, Object, ObjectRepr, ValueKind};
use minijinja::{Error, State, Value};

use super::fault;
use super::limits::{BYTES_PER_FUEL, check};

/// The name under which templates call [`append`].
pub const APPEND: &str = "__appended";
const MAX_TAIL: usize = 64;

/// Each sum shares the head of the list before it, and copies the tail. A tail that grows long joins a new head.
#[derive(Clone, Debug, Default)]
struct List {
    head: Arc<[Value]>,
    tail: Vec<Value>,
}

impl Object for List {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Seq
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let index = key.as_usize()?;
        self.head.get(index).or_else(|| self.tail.get(index - self.head.len())).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Seq(self.head.len() + self.tail.len())
    }
}

/// `start + more`, checked as a value that is put into a namespace. `more` is a list.
pub fn append(state: &mut State, start: Value, more: Value) -> Result<Value, Error> {
    if !matches!(start.kind(), ValueKind::Seq | ValueKind::Iterable) || start.is_tuple() {
        let kind = if start.is_tuple() { "tuple".into() } else { start.kind().to_string() };
        return Err(fault(format!("a list can be added only to a list, not to {kind}")));
    }
    let mut list = match start.downcast_object_ref::<List>() {
        Some(list) => list.clone(),
        None => List { tail: check(state, start, Some(true))?.try_iter()?.collect(), ..List::default() },
    };
    list.tail.extend(check(state, more, Some(true))?.try_iter()?);
    let is_joined = list.tail.len() > MAX_TAIL;
    let copied = list.tail.len() + if is_joined { list.head.len() } else { 0 };
    state.consume_fuel((copied * size_of::<Value>() / BYTES_PER_FUEL) as u64)?;
    if is_joined {
        list = List { head: list.head.iter().cloned().chain(list.tail).collect(), tail: Vec::new() };
    }
    Ok(Value::from_object(list))
}
