//! Merges annotated steps into regions, between which there is no cycle.
//!
//! *Phases* alternate between the CPU and the GPU, and each step is in the earliest that its operands allow. No path
//! leaves a phase and comes back, so neighbours within one merge with no search. Only neighbours in different phases
//! need one. If those searches pass a budget, each phase becomes one region: that leaves no pair to merge either, but
//! less to overlap.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use millrace_ir::{Block, Device, Region, StepKind};

use super::{Sets, makers};

/// The edges that searches may follow, beyond `STEP_BUDGET` for each step.
const BLOCK_BUDGET: usize = 1 << 20;
const STEP_BUDGET: usize = 8;

/// Gives each step its region, and each region its device. Regions are numbered in an order in which they can run.
pub fn merge(block: &mut Block) {
    merge_within(block, BLOCK_BUDGET + STEP_BUDGET * block.steps.len());
}

pub(super) fn merge_within(block: &mut Block, budget: usize) {
    let mut merger = Merger::new(block);
    if merger.merge_across_phases(budget).is_none() {
        merger.merge_whole_phases();
    }
    merger.merge_twins();
    let order = merger.running_order();
    let mut numbers = vec![None; block.steps.len()];
    order.iter().zip(0..).for_each(|(&region, number)| numbers[region] = Some(number));
    for (index, step) in block.steps.iter_mut().enumerate() {
        step.region = numbers[merger.sets.find(index)];
    }
    block.regions =
        order.into_iter().map(|region| Region { device: merger.device(region), needs: Vec::new() }).collect();
}

/// A region is named by its earliest step.
struct Merger {
    /// By step. A view or arithmetic on shapes is in the phase of its latest operand, or in none.
    phases: Vec<Option<usize>>,
    /// From the maker of a value to a reader, where both have phases.
    edges: Vec<(usize, usize)>,
    sets: Sets,
}

/// The regions that a region reads, and those that read it.
type Neighbours = (Vec<usize>, Vec<usize>);

impl Merger {
    fn new(block: &Block) -> Self {
        let makers = makers(block);
        let mut phases: Vec<Option<usize>> = Vec::with_capacity(block.steps.len());
        let (mut edges, mut sets) = (Vec::new(), Sets::new(block.steps.len()));
        for (index, (step, joint)) in block.steps.iter().zip(block.joint_predecessors()).enumerate() {
            let before = step.operands().filter_map(|operand| makers[operand.index()]).chain(joint);
            let before: Vec<_> = before.filter(|&maker| phases[maker].is_some()).collect();
            let mut phase = before.iter().filter_map(|&maker| phases[maker]).max();
            if step.kind == StepKind::Compute {
                let (earliest, device) = (phase.unwrap_or(0), block.value(step.outputs[0]).device);
                phase = Some(earliest + usize::from(earliest % 2 != device.index()));
            }
            for maker in before {
                edges.push((maker, index));
                if phases[maker] == phase {
                    sets.unite(maker, index);
                }
            }
            phases.push(phase);
        }
        Self { phases, edges, sets }
    }

    fn device(&self, step: usize) -> Device {
        Device::ALL[self.phases[step].unwrap_or(0) % 2]
    }

    fn region_edges(&mut self) -> BTreeSet<(usize, usize)> {
        let edges = self.edges.iter().map(|&(from, to)| (self.sets.find(from), self.sets.find(to)));
        edges.filter(|(from, to)| from != to).collect()
    }

    fn neighbours(&mut self) -> BTreeMap<usize, Neighbours> {
        let regions =
            (0..self.phases.len()).filter(|&step| self.phases[step].is_some() && self.sets.find(step) == step);
        let mut neighbours: BTreeMap<_, _> = regions.map(|region| (region, Neighbours::default())).collect();
        for (from, to) in self.region_edges() {
            neighbours.entry(to).or_default().0.push(from);
            neighbours.entry(from).or_default().1.push(to);
        }
        neighbours
    }

    /// Merges until no pair is left. `None` if that takes more than the budget.
    fn merge_across_phases(&mut self, budget: usize) -> Option<()> {
        let mut search = Search { after: vec![Vec::new(); self.phases.len()], budget };
        let mut pairs = self.region_edges();
        pairs.iter().for_each(|&(from, to)| search.after[from].push(to));
        pairs.retain(|&(from, to)| self.device(from) == self.device(to));
        let mut has_merged = true;
        while std::mem::take(&mut has_merged) {
            search.spend(pairs.len())?;
            for &(from, to) in &pairs {
                let (from, to) = (self.sets.find(from), self.sets.find(to));
                if from != to && !search.finds_detour(&mut self.sets, from, to)? {
                    let mut after = [from, to].map(|region| std::mem::take(&mut search.after[region]));
                    after.sort_by_key(Vec::len);
                    let [fewer, mut more] = after;
                    more.extend(fewer);
                    search.after[self.sets.unite(from, to)] = more;
                    has_merged = true;
                }
            }
        }
        Some(())
    }

    fn merge_whole_phases(&mut self) {
        // Every later phase reads the one before it, which keeps that one's neighbours apart.
        let is_read = self.edges.iter().any(|&(from, to)| (self.phases[from], self.phases[to]) == (Some(0), Some(1)));
        let mut firsts = BTreeMap::new();
        self.sets = Sets::new(self.phases.len());
        for (step, phase) in self.phases.iter().enumerate().filter_map(|(step, phase)| Some((step, (*phase)?))) {
            self.sets.unite(step, *firsts.entry(if phase == 0 && !is_read { 2 } else { phase }).or_insert(step));
        }
    }

    /// Regions of one device with the same neighbours gain nothing from being apart.
    fn merge_twins(&mut self) {
        let mut firsts = BTreeMap::new();
        for (region, neighbours) in self.neighbours() {
            let first = *firsts.entry((self.device(region), neighbours)).or_insert(region);
            self.sets.unite(first, region);
        }
    }

    /// Regions go in waves of those that are ready together, the GPU's first, so that both devices have work.
    fn running_order(&mut self) -> Vec<usize> {
        let neighbours = self.neighbours();
        let mut waiting = vec![0; self.phases.len()];
        neighbours.iter().for_each(|(&region, (before, _))| waiting[region] = before.len());
        let mut ready: Vec<_> = neighbours.keys().copied().filter(|&region| waiting[region] == 0).collect();
        let mut order = Vec::with_capacity(neighbours.len());
        while !ready.is_empty() {
            ready.sort_by_key(|&region| (self.device(region) == Device::Cpu, region));
            for region in std::mem::take(&mut ready) {
                order.push(region);
                for &next in &neighbours[&region].1 {
                    waiting[next] -= 1;
                    ready.extend((waiting[next] == 0).then_some(next));
                }
            }
        }
        assert_eq!(order.len(), neighbours.len(), "regions form no cycle");
        order
    }
}

/// Searches the regions as merged so far.
struct Search {
    /// By region, a step of each region that reads it.
    after: Vec<Vec<usize>>,
    budget: usize,
}

impl Search {
    fn spend(&mut self, work: usize) -> Option<()> {
        self.budget = self.budget.checked_sub(work)?;
        Some(())
    }

    /// Whether a path leaves `from` and reaches `to` through a third region. `None` if the budget is spent.
    fn finds_detour(&mut self, sets: &mut Sets, from: usize, to: usize) -> Option<bool> {
        let mut seen = BTreeSet::from([from]);
        let mut queue = VecDeque::from([from]);
        while let Some(region) = queue.pop_front() {
            self.spend(self.after[region].len())?;
            for next in self.after[region].iter().map(|&step| sets.find(step)) {
                if next == to && region != from {
                    return Some(true);
                }
                if next != to && seen.insert(next) {
                    queue.push_back(next);
                }
            }
        }
        Some(false)
    }
}
