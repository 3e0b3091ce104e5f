//! Finds neighbouring requests that one launch of a merged step can serve.

use millrace_ir::ValueId;

use crate::Control;
use crate::arena::Extent;
use crate::model::Site;
use crate::scope::Scope;

/// The rows of several requests, as one tensor for each operand that is not constant and each result.
pub(crate) struct Merged {
    pub requests: usize,
    pub tensors: Vec<(ValueId, Vec<usize>, Extent)>,
    /// For a collective, what reaches the other ranks of all these requests.
    pub control: Option<Control>,
}

impl Merged {
    /// Merges the first request with as many of the next as continue its rows. `None` if none does.
    pub fn find(site: Site<'_>, index: usize, scopes: &[Scope<'_>]) -> Option<Self> {
        if site.block.steps[index].row_axes == 0 || scopes.len() < 2 {
            return None;
        }
        let mut merged = Self::alone(site, index, &scopes[0])?;
        for scope in &scopes[1..] {
            if !Self::alone(site, index, scope).is_some_and(|next| merged.absorb(&next)) {
                break;
            }
        }
        let step = &site.block.steps[index];
        if let Some(group) = scopes[0].control.group().filter(|_| step.op.is_joint()) {
            let request = |scope: &Scope<'_>| Some((scope.position, scope.shape(step.outputs[0])?.to_vec()));
            let requests = scopes[..merged.requests].iter().map(request).collect::<Option<_>>()?;
            merged.control = Some(Control::default().with_group(group.merged(requests)?));
        }
        (merged.requests > 1).then_some(merged)
    }

    pub fn alone(site: Site<'_>, index: usize, scope: &Scope<'_>) -> Option<Self> {
        if !scope.takes(index) {
            return None;
        }
        let step = &site.block.steps[index];
        let axes = step.row_axes as usize;
        let leading = scope.shape(step.outputs[0])?.get(..axes)?;
        let varying = step.operands().filter(|&operand| site.block.value(operand).constant.is_none());
        let tensors = varying.chain(step.outputs.iter().copied()).map(|value| {
            let mut shape = scope.shape(value).filter(|shape| shape.starts_with(leading))?.to_vec();
            shape[..axes].fill(1);
            shape[0] = leading.iter().product();
            Some((value, shape, scope.extent(site.base(value))?))
        });
        Some(Self { requests: 1, tensors: tensors.collect::<Option<_>>()?, control: None })
    }

    fn absorb(&mut self, next: &Self) -> bool {
        let pairs = || self.tensors.iter().zip(&next.tensors);
        if !pairs()
            .all(|((_, shape, extent), (_, more, after))| shape[1..] == more[1..] && extent.end() == after.offset)
        {
            return false;
        }
        for ((_, shape, extent), (_, more, after)) in self.tensors.iter_mut().zip(&next.tensors) {
            shape[0] += more[0];
            extent.len += after.len;
        }
        self.requests += 1;
        true
    }

    pub fn get(&self, value: ValueId) -> Option<(&[usize], Extent)> {
        self.tensors.iter().find(|tensor| tensor.0 == value).map(|(_, shape, extent)| (&shape[..], *extent))
    }
}
