//! Keeps the recent bindings of one block, each under the words that decide it.

use std::collections::HashMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use millrace_ir::{Block, Result, StepKind, heap};

use super::{Binding, Bound, describe};
use crate::model::Site;
use crate::scope::{Late, Scope};
use crate::timeline::Source;

/// What a binding takes for a value of ordinary rank.
const VALUE_BYTES: usize = size_of::<Bound>() + 64;
/// What a cache takes to find one binding, beside its key.
const ENTRY_BYTES: usize = 128;
/// The most that all caches of the process hold together, beyond what is charged with their plans.
const SHARED_BYTES: usize = 8 << 20;
/// Comes before the time of a pruned step in a key.
const PRUNED: usize = usize::MAX - 1;

#[derive(Default)]
struct Entries {
    bindings: HashMap<Vec<usize>, Arc<Binding>>,
    bytes: usize,
}

/// The caches that have some of [`SHARED_BYTES`], and how much of it they have.
static SHARERS: Mutex<(Vec<Weak<Mutex<Entries>>>, usize)> = Mutex::new((Vec::new(), 0));

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) struct BindingCache {
    /// Enough for the bindings of one request, unless many steps are late.
    pub own_bytes: usize,
    entries: Arc<Mutex<Entries>>,
    /// By a late step's time, where the binding that last began with it ended. That tells which values a key must
    /// describe. The end is part of the key, so a wrong one can only miss.
    ends: Vec<AtomicUsize>,
}

impl BindingCache {
    pub fn new(block: &Block) -> Self {
        let numbers = block.steps.iter().filter(|step| matches!(step.kind, StepKind::Measure | StepKind::Arithmetic));
        let own_bytes = 1024 + VALUE_BYTES * (block.values.len() + numbers.count());
        Self { own_bytes, entries: Arc::default(), ends: (1..=block.steps.len()).map(AtomicUsize::new).collect() }
    }

    /// The scope's next binding.
    pub fn bind(&self, site: Site<'_>, scope: &Scope<'_>) -> Result<Arc<Binding>> {
        let late = scope.late.as_ref().map(|late| (late, &self.ends[scope.bound_until()]));
        let mut key =
            late.map_or_else(|| first_key(scope), |(late, end)| later_key(site, scope, late, end.load(Relaxed)));
        if let Some(binding) = lock(&self.entries).bindings.get(&key) {
            return Ok(binding.clone());
        }
        let (binding, bytes) = heap::measure(|| Binding::new(site, scope));
        let binding = binding?;
        if let Some((late, end)) = late.filter(|_| key[0] != binding.times.end) {
            end.store(binding.times.end, Relaxed);
            key = later_key(site, scope, late, binding.times.end);
        }
        let bytes = bytes + size_of::<Binding>() + key.capacity() * size_of::<usize>() + ENTRY_BYTES;
        let binding = Arc::new(Binding { bytes, ..binding });
        heap::uncounted(|| self.keep(key, binding.clone()));
        Ok(binding)
    }

    fn keep(&self, key: Vec<usize>, binding: Arc<Binding>) {
        let (bytes, beyond_own) = (binding.bytes, |bytes: usize| bytes.saturating_sub(self.own_bytes));
        if beyond_own(bytes) > SHARED_BYTES {
            return;
        }
        let (sharers, used) = &mut *lock(&SHARERS);
        let held = match &*lock(&self.entries) {
            entries if entries.bindings.contains_key(&key) => return,
            entries => entries.bytes,
        };
        let mut shared = beyond_own(held + bytes) - beyond_own(held);
        // Binding costs far less than running, so starting afresh is as good as any eviction rule.
        if *used + shared > SHARED_BYTES {
            let all = sharers.drain(..).filter_map(|entries| entries.upgrade()).chain([self.entries.clone()]);
            all.for_each(|entries| *lock(&entries) = Entries::default());
            (*used, shared) = (0, beyond_own(bytes));
        }
        if shared > 0 {
            sharers.push(Arc::downgrade(&self.entries));
            *used += shared + ENTRY_BYTES;
        }
        let entries = &mut *lock(&self.entries);
        entries.bytes += bytes;
        entries.bindings.insert(key, binding);
    }
}

/// The shapes fed and the outputs fetched.
fn first_key(scope: &Scope<'_>) -> Vec<usize> {
    let mut key = Vec::with_capacity(1 + 4 * scope.feeds.len() + scope.fetches.len());
    key.push(0);
    scope.feeds.iter().for_each(|feed| describe(&mut key, feed.map(|feed| feed.shape), None));
    key.extend(scope.fetches);
    key
}

/// The late step's shapes, and what the steps after it take from before it, up to the one at `end`.
fn later_key(site: Site<'_>, scope: &Scope<'_>, late: &Late, end: usize) -> Vec<usize> {
    let (timeline, start) = (&site.prepared.timeline, scope.bound_until());
    let mut key = Vec::with_capacity(16);
    key.extend([end, start, late.runs.into()]);
    late.results.iter().for_each(|result| describe(&mut key, result.shape.as_deref(), None));
    for (time, index) in timeline.steps(start + 1..timeline.end().min(end + 1)) {
        heap::reserve(0);
        if !scope.needs(index) {
            key.extend([PRUNED, time]);
            continue;
        }
        for operand in site.block.steps[index].operands() {
            match timeline.life(operand).source {
                Source::Constant(_) => {}
                Source::Result { time, .. } if time > start => {}
                _ => describe(&mut key, scope.shape(operand), scope.number(site.base(operand))),
            }
        }
    }
    key
}
