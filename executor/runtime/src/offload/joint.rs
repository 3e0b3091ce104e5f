//! Collectives whose tensors are on the device.

use millrace_ir::{Error, Result};

use super::{Offload, missing};

impl Offload<'_, '_, '_> {
    /// Runs the step for all its requests together. Each then learns from its group how it fared.
    pub(super) fn exchange(&mut self, index: usize) {
        let takers: Vec<_> = self.takers(index).collect();
        let outcome = self.exchange_for(index, &takers);
        for scope in takers {
            if let Err(error) = outcome.clone().and_then(|()| self.scopes[scope].control.check()) {
                self.fail(scope, Some(index), error);
            }
        }
    }

    fn exchange_for(&self, index: usize, takers: &[usize]) -> Result<()> {
        let Some(&first) = takers.first() else { return Ok(()) };
        let calls: Vec<_> =
            takers.iter().map(|&it| self.call(index, it, None)).collect::<Option<_>>().ok_or_else(missing)?;
        let alone = || Error::internal("a plan for several ranks was run without a group");
        let own = self.scopes[first].control.group().ok_or_else(alone)?;
        let requests =
            takers.iter().zip(&calls).map(|(&it, call)| (self.scopes[it].position, call.results[0].shape.to_vec()));
        let shared = (takers.len() > 1).then(|| own.merged(requests.collect()).ok_or_else(alone)).transpose()?;
        let kernel = self.site.prepared.steps[index].device_kernel.ok_or_else(missing)?;
        self.queue.exchange(kernel, shared.as_deref().unwrap_or(own), &calls)
    }
}
