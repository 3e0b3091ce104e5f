//! One rank's part of one cache of keys and values.
//!
//! The driver decides what each page holds. The rank charges its own memory for the pages that it writes, and reads no
//! others, so it may drop them all between steps without telling anybody.

use std::collections::HashSet;
use std::sync::Arc;

use millrace_collectives::proto::CacheUse;
use millrace_ir::step::{self, PAGE_TOKENS};
use millrace_ir::{DType, Tensor};
use millrace_runtime::Resident;

use super::tables::Tables;
use crate::devices::Runnable;
use crate::error::{Code, Error, Result};
use crate::loading::Loaded;
use crate::memory::Charge;
use crate::scheduler::{Device, Tenancy, page_bytes};

const WHAT: &str = "the cache of keys and values";

#[derive(Default)]
pub(super) struct RankCache {
    serial: u64,
    tables: Tables,
    pages: Option<Pages>,
    /// From a step until the driver pauses. Meanwhile neither the pages nor the weights are evicted.
    in_use: Option<(Arc<Runnable>, Option<Tenancy>)>,
}

struct Pages {
    resident: Arc<Resident>,
    written: HashSet<u32>,
    /// On the host. A GPU charges for them itself.
    charge: Option<Charge>,
    page_bytes: usize,
}

impl RankCache {
    /// Completes a step's inputs, and finds room for the pages that it is the first to write.
    pub fn prepare(
        &mut self,
        device: &Device,
        (steps, model): (&Loaded, &Arc<Runnable>),
        how: &CacheUse,
        inputs: &mut Vec<(String, Tensor)>,
    ) -> Result<Arc<Resident>> {
        let lost = || Code::Unavailable.error(format!("a rank has lost {WHAT}"));
        let changes = how.tables.as_ref().filter(|_| self.release(how)).ok_or_else(lost)?;
        self.tables = self.tables.changed(how.serial, changes).ok_or_else(lost)?;
        let tables = self.tables.padded(changes.columns as usize);
        let pages = match &mut self.pages {
            Some(pages) => pages,
            none => none.insert(Pages {
                resident: Arc::new(Resident::new(&steps.plan, how.max_pages as usize)?),
                written: HashSet::new(),
                charge: device.gpu().is_none().then(|| device.ledger.nothing()),
                page_bytes: page_bytes(steps),
            }),
        };
        let new = pages.first_written(&tables, inputs).ok_or_else(lost)?;
        self.in_use.get_or_insert_with(|| (model.clone(), device.tenancy()));
        pages.add(new, device, steps, changes.rows.len())?;
        inputs.push((step::PAGES.into(), tables));
        Ok(pages.resident.clone())
    }

    /// A step has ended.
    pub fn hold_weights(&mut self, steps: &Loaded) {
        if let Some((_, Some(tenancy))) = &mut self.in_use {
            tenancy.hold_weights(steps.on_gpus.as_deref());
        }
    }

    pub fn pause(&mut self, how: &CacheUse) {
        if self.release(how) {
            self.in_use = None;
        }
    }

    pub fn is_evictable(&self) -> bool {
        self.in_use.is_none() && self.pages.is_some()
    }

    pub fn evict(&mut self) {
        self.pages = None;
    }

    /// False, with nothing done, for a use that a later one has overtaken.
    fn release(&mut self, how: &CacheUse) -> bool {
        if how.serial <= self.serial {
            return false;
        }
        self.serial = how.serial;
        if let Some(Pages { resident, written, charge, page_bytes }) = &mut self.pages {
            how.released.iter().filter(|page| written.remove(page)).for_each(|&page| resident.release(page as usize));
            charge.iter_mut().for_each(|charge| charge.shrink_to(written.len() * *page_bytes));
        }
        true
    }
}

impl Pages {
    /// The pages that a step begins. `None` if it would read any other that has not been written here.
    fn first_written(&self, tables: &Tensor, inputs: &[(String, Tensor)]) -> Option<HashSet<u32>> {
        let list = |name| Some(inputs.iter().find(|it| it.0 == name && it.1.dtype() == DType::I64)?.1.data::<i64>());
        let (columns, mut new, mut last) = (tables.shape()[1], HashSet::new(), None);
        for (&sequence, &position) in list(step::SEQUENCES)?.iter().zip(list(step::POSITIONS)?) {
            let table = tables.data::<i64>().chunks(columns.max(1)).nth(usize::try_from(sequence).ok()?)?;
            let position = usize::try_from(position).ok()?;
            if last.replace((sequence, position + 1)) != Some((sequence, position)) {
                let earlier = table.get(..position.div_ceil(PAGE_TOKENS))?;
                earlier.iter().all(|&page| self.written.contains(&(page as u32))).then_some(())?;
            }
            new.extend(Some(*table.get(position / PAGE_TOKENS)? as u32).filter(|page| !self.written.contains(page)));
        }
        Some(new)
    }

    fn add(&mut self, new: HashSet<u32>, device: &Device, steps: &Loaded, sequences: usize) -> Result<()> {
        let (ledger, count) = (device.own_ledger(), self.written.len() + new.len());
        // A request that waits for room on this node gets it from the newest sequence, as it would from a driver here.
        if !new.is_empty() && sequences > 1 && (1..=self.written.len() * self.page_bytes).contains(&ledger.lacking()) {
            return Err(ledger.no_room(WHAT));
        }
        if let Some(charge) = self.charge.as_mut().filter(|_| !new.is_empty()) {
            let most = device.max_pages(steps, 0);
            if count > most {
                return Err(outgrown(most, ledger.flag()));
            }
            if !charge.try_grow(new.len() * self.page_bytes) {
                return Err(ledger.no_room(WHAT));
            }
        }
        self.written.extend(new);
        Ok(())
    }
}

fn outgrown(pages: usize, flag: &str) -> Error {
    Code::TooLarge.error(format!("{flag} leaves a rank room for a cache of only {} tokens", pages * PAGE_TOKENS))
}
