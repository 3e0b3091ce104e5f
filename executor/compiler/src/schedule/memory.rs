//! The `memory` order: the best of several heuristics, then an exact search, one stretch at a time (M5, M7, M8).

use std::ops::Range;

use super::dag::{Dag, Progress};
use super::heuristics::{self, Walks};
use super::{Bytes, exact};

/// The nodes and edges that the exact search may visit in one stretch.
const STRETCH_BUDGET: usize = 1 << 20;
/// What it may visit in a whole block, beyond `STEP_BUDGET` for each step.
const BLOCK_BUDGET: usize = 1 << 21;
const STEP_BUDGET: usize = 64;
/// The nodes and edges that trials of later places for side branches may visit.
const DELAY_BUDGET: usize = 1 << 18;

pub(super) fn least_peak(dag: &Dag, program: Vec<usize>) -> Vec<usize> {
    let stretches = stretches(dag, &program);
    if stretches.len() == program.len() {
        return program;
    }
    let walks = Walks::new(dag);
    // This order has every side branch wait for its reader, so another replaces it only to lower the peak.
    let patient = walks.deepest_operand_first();
    let patient_peaks = peaks(dag, &patient, &stretches);

    let (mut best, mut best_peaks) = (patient.clone(), patient_peaks.clone());
    for order in [program, walks.earliest_operand_first(), walks.latest_operand_first(), heuristics::least_growth(dag)]
    {
        for ((stretch, peak), least) in stretches.iter().zip(peaks(dag, &order, &stretches)).zip(&mut best_peaks) {
            if peak < *least {
                *least = peak;
                best[stretch.clone()].copy_from_slice(&order[stretch.clone()]);
            }
        }
    }
    let peak = search(dag, &mut best, &stretches, &best_peaks);
    for (stretch, _) in stretches.into_iter().zip(patient_peaks).filter(|&(_, patient_peak)| patient_peak <= peak) {
        best[stretch.clone()].copy_from_slice(&patient[stretch]);
    }
    if best == patient { best } else { delay_side_branches(dag, &walks, best, peak) }
}

/// Cuts an order on both sides of each node that all others either lead to or follow from.
///
/// Every order runs the same nodes in each stretch, with the same values live at its ends, so each is ordered alone.
fn stretches(dag: &Dag, order: &[usize]) -> Vec<Range<usize>> {
    let places = dag.places(order);
    let first_followers = dag.first_followers(|node| places[node]);
    let mut last_leaders = vec![None; dag.nodes.len()];
    for &node in &dag.topological {
        let through = |&maker: &usize| if dag.nodes[maker].is_free { last_leaders[maker] } else { Some(places[maker]) };
        last_leaders[node] = dag.nodes[node].before.iter().filter_map(through).max();
    }

    let mut leads_the_rest = vec![false; order.len()];
    let mut lowest_leader = Some(usize::MAX);
    for (place, &node) in order.iter().enumerate().rev() {
        leads_the_rest[place] = lowest_leader >= Some(place);
        lowest_leader = lowest_leader.min(last_leaders[node]);
    }
    let (mut stretches, mut start, mut highest_follower) = (Vec::new(), 0, 0);
    for (place, &node) in order.iter().enumerate() {
        if leads_the_rest[place] && highest_follower <= place {
            stretches.extend([start..place, place..place + 1]);
            start = place + 1;
        }
        highest_follower = highest_follower.max(first_followers[node].unwrap_or(usize::MAX));
    }
    stretches.push(start..order.len());
    stretches.retain(|stretch| !stretch.is_empty());
    stretches
}

fn peaks(dag: &Dag, order: &[usize], stretches: &[Range<usize>]) -> Vec<Bytes> {
    let mut progress = Progress::new(dag);
    stretches.iter().map(|stretch| progress.run_all(&order[stretch.clone()])).collect()
}

/// Searches each stretch that could set the block's peak, and returns that peak.
fn search(dag: &Dag, order: &mut [usize], stretches: &[Range<usize>], peaks: &[Bytes]) -> Bytes {
    let fixed = stretches.iter().zip(peaks).filter(|(stretch, _)| stretch.len() == 1);
    let mut block_peak = fixed.map(|(_, &peak)| peak).fold(dag.largest_step(), Bytes::max);
    let mut progress = Progress::new(dag);
    let mut spare = BLOCK_BUDGET;
    for (stretch, &peak) in stretches.iter().zip(peaks) {
        let nodes = &mut order[stretch.clone()];
        spare += STEP_BUDGET * nodes.len();
        let mut budget = spare.min(STRETCH_BUDGET);
        spare -= budget;
        block_peak = block_peak.max(exact::improve(&mut progress, nodes, peak, block_peak, &mut budget));
        spare += budget;
        progress.run_all(nodes);
    }
    block_peak
}

/// Moves each side branch to just before its first reader, where that keeps the order within `peak`.
fn delay_side_branches(dag: &Dag, walks: &Walks, mut order: Vec<usize>, peak: Bytes) -> Vec<usize> {
    let is_side_branch = |&end: &usize| {
        let has_deeper_operand =
            |&reader: &usize| walks.depths[end] + usize::from(!dag.nodes[reader].is_free) < walks.depths[reader];
        walks.depths[end] > 0 && dag.nodes[end].after.iter().any(has_deeper_operand)
    };
    let trial_work: usize = dag.nodes.iter().map(|node| 1 + node.before.len()).sum();
    let mut is_delayed = vec![false; dag.nodes.len()];
    for end in (0..dag.nodes.len()).rev().filter(is_side_branch).take(DELAY_BUDGET / trial_work) {
        let mut delays = is_delayed.clone();
        let mut branch = vec![end];
        while let Some(node) = branch.pop() {
            delays[node] = true;
            branch.extend(dag.nodes[node].before.iter().filter(|&&maker| dag.nodes[maker].after.len() == 1));
        }
        let places = dag.places(&order);
        let roots = order.iter().filter(|&&node| !delays[node]).chain(&order).copied();
        let trial = walks.walk(roots, |node| places[walks.proxies[node]]);
        if dag.peak(&trial) <= peak {
            (order, is_delayed) = (trial, delays);
        }
    }
    order
}

#[cfg(test)]
mod tests {
    use millrace_ir::{Order, StepKind};

    use super::super::testing::{Sketch, X, greedy_trap, random};
    use super::*;

    #[test]
    fn the_greedy_trap() {
        assert_eq!(greedy_trap().outcome(Order::Memory), ("b1 b2 a1 a2 y".into(), 11));
    }

    /// The lowest peak over every topological order of the steps from `start` on, free ones included.
    fn brute_force(sketch: &mut Sketch, start: usize) -> u64 {
        let mut least = None;
        for next in start..sketch.block.steps.len() {
            if sketch.can_run(next, start) {
                sketch.block.steps.swap(start, next);
                least = Some(brute_force(sketch, start + 1).min(least.unwrap_or(u64::MAX)));
                sketch.block.steps.swap(start, next);
            }
        }
        least.unwrap_or_else(|| sketch.peak())
    }

    #[test]
    fn random_graphs_match_brute_force() {
        for seed in 0..400 {
            let mut sketch = random(&mut fastrand::Rng::with_seed(seed), 5 + seed as usize % 4);
            let least = brute_force(&mut sketch, 0);
            assert_eq!(sketch.ordered(Order::Memory).peak(), least, "seed {seed}");
            assert!(4 * sketch.ordered(Order::Auto).peak() <= 5 * least, "seed {seed}");
        }
    }

    #[test]
    fn large_graphs_are_no_worse_than_any_heuristic() {
        for (seed, steps) in [40, 80, 120, 400].into_iter().enumerate() {
            let sketch = random(&mut fastrand::Rng::with_seed(seed as u64), steps);
            let peak = Bytes::from(sketch.ordered(Order::Memory).peak());
            let dag = Dag::new(&sketch.block, &sketch.sizes);
            let walks = Walks::new(&dag);
            let greedy = [heuristics::program(&dag), heuristics::least_growth(&dag)];
            let walked = [walks.deepest_operand_first(), walks.earliest_operand_first(), walks.latest_operand_first()];
            assert!(greedy.iter().chain(&walked).all(|order| peak <= dag.peak(order)), "{steps} steps");
        }
    }

    #[test]
    fn a_long_graph_is_exact_between_the_nodes_that_every_path_crosses() {
        let mut sketch = Sketch::new();
        let mut joined = sketch.compute("start", &[X], 0);
        for _ in 0..300 {
            let fork = sketch.step(StepKind::View, "fork", &[joined], &[0])[0];
            // Only the middle branch first, then the last, stays at 21. No heuristic finds that.
            let ends = [(2, 6), (20, 1), (15, 2)].map(|(wide, narrow)| {
                let wide = sketch.compute("wide", &[fork], wide);
                sketch.compute("narrow", &[wide], narrow)
            });
            joined = sketch.compute("join", &ends, 0);
        }
        assert_eq!(sketch.ordered(Order::Memory).peak(), 21);
    }

    #[test]
    fn a_side_branch_waits_unless_running_it_early_lowers_the_peak() {
        for (wide, expected) in [(2, "a b c side small y"), (200, "side small a b c y")] {
            let mut sketch = Sketch::new();
            let side = sketch.compute("side", &[X], wide);
            let small = sketch.compute("small", &[side], 1);
            let main = ["a", "b", "c"].iter().fold(X, |last, name| sketch.compute(name, &[last], 10));
            sketch.finish("y", &[small, main], 50);
            assert_eq!(sketch.ordered(Order::Memory).names(), expected);
        }
    }

    #[test]
    fn a_side_branch_waits_in_an_order_that_another_rule_found() {
        let mut sketch = Sketch::new();
        let side = sketch.compute("side", &[X], 0);
        let small = sketch.compute("small", &[side], 0);
        let wide = sketch.compute("wide", &[X], 200);
        let narrow = sketch.compute("narrow", &[wide], 1);
        let main = ["a", "b", "c"].iter().fold(X, |last, name| sketch.compute(name, &[last], 10));
        sketch.finish("y", &[small, narrow, main], 1);
        assert_eq!(sketch.ordered(Order::Memory).names(), "wide narrow a b c side small y");
    }
}
