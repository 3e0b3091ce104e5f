//! Lets a profile run one step of generation, on a cache of its own.

use std::sync::Arc;

use millrace_ir::{DType, Plan, Tensor, step};
use millrace_runtime::Resident;
use millrace_sampling::{DRAW_WORDS, Draw, Draws};

use crate::error::Result;
use crate::loading::Loaded;
use crate::memory::Charge;

/// Whether a request is for a plan that generates, and not for the model's own.
pub fn is_step(inputs: &[(String, Tensor)]) -> bool {
    inputs.iter().any(|(name, _)| name == step::PAGES)
}

/// A cache with all the pages that the inputs name, which are charged to `memory`.
pub async fn cache_for(steps: &Loaded, inputs: &[(String, Tensor)], memory: &mut Charge) -> Result<Arc<Resident>> {
    let tables = inputs.iter().filter(|(name, tensor)| name == step::PAGES && tensor.dtype() == DType::I64);
    let last = tables.flat_map(|(_, pages)| pages.data::<i64>()).copied().max().unwrap_or(0);
    let pages = last.max(0) as usize + 1;
    memory.grow(pages.saturating_mul(steps.plan.page_bytes().unwrap_or(0)), "the step's pages").await?;
    Ok(Arc::new(Resident::new(&steps.plan, pages)?))
}

/// If the plan samples, makes each row greedy, so that the same inputs serve on any device.
pub async fn add_draws(plan: &Plan, inputs: &mut Vec<(String, Tensor)>, memory: &mut Charge) -> Result<()> {
    let len = |wanted| inputs.iter().find(|(name, _)| name == wanted).map(|(_, tensor)| tensor.view().len());
    if let (Some(logits), Some(rows), None) = (plan.sampled_logits, len(step::ROWS), len(step::DRAWS)) {
        memory.grow(2 * rows * size_of::<[u32; DRAW_WORDS]>(), "the step's draws").await?;
        let (mut draws, greedy) = (Draws::default(), Draw::greedy(logits));
        (0..rows).for_each(|_| draws.push(&greedy));
        inputs.extend(draws.into_inputs());
    }
    Ok(())
}
