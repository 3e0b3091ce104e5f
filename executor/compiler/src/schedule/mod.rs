//! The order of a block's steps, and where their results lie in the arena.
//!
//! `sizes` is always each value's bytes at the typical dimensions, by `ValueId`. Compute steps and transfers are
//! scheduled. The others are *free*: they take no memory, and run as soon as their operands exist.

mod buffers;
mod dag;
mod exact;
mod heuristics;
mod liveness;
mod memory;
mod overlap;
mod placement;
#[cfg(test)]
mod testing;
mod transfers;

use std::cell::LazyCell;
use std::collections::BTreeMap;

use millrace_ir::{Block, Order, Step, StepKind};

pub use buffers::assign_buffers;
use dag::{Dag, Progress};
pub use liveness::{live_bytes, peak_live_bytes};

/// Wide enough that no sum of sizes overflows.
type Bytes = u128;

/// Reorders the steps of each region. They must come in an order in which they can run, and which one makes no difference.
pub fn order_steps(block: &mut Block, sizes: &[u64], order: Order, priorities: &BTreeMap<String, i64>) {
    let dag = Dag::new(block, sizes);
    let frugal = LazyCell::new(|| memory::least_peak(&dag, heuristics::program(&dag)));
    // `auto` favours speed, unless that peaks more than 25% above the memory order.
    let is_affordable = |peak: Bytes| 4 * peak <= 5 * dag.largest_step() || 4 * peak <= 5 * dag.peak(&frugal);
    let chosen = match order {
        Order::Program => heuristics::program(&dag),
        Order::Priority => heuristics::by_priority(&dag, |step| priority(&block.steps[step], priorities)),
        Order::Memory => frugal.clone(),
        Order::Auto => {
            let program = heuristics::program(&dag);
            if is_affordable(dag.peak(&program)) { program } else { frugal.clone() }
        }
    };
    let mut progress = Progress::new(&dag);
    progress.run_all(&chosen);
    let mut steps: Vec<_> = block.steps.drain(..).map(Some).collect();
    block.steps.extend(progress.finished().iter().filter_map(|&node| steps[dag.nodes[node].step].take()));
    assert_eq!(block.steps.len(), steps.len(), "an order has every step once");
    block.steps.sort_by_key(|step| step.region);
    if order != Order::Memory && block.steps.iter().any(|step| step.kind == StepKind::Transfer) {
        let unmoved = block.steps.clone();
        transfers::move_to_ends(block);
        if order == Order::Auto && !is_affordable(peak_live_bytes(block, sizes).into()) {
            block.steps = unmoved;
        }
    }
}

fn priority(step: &Step, priorities: &BTreeMap<String, i64>) -> i64 {
    if step.kind == StepKind::Transfer {
        return i64::MIN;
    }
    step.origins.iter().map(|origin| priorities.get(&origin.name).copied().unwrap_or(0)).min().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::testing::{ORDERS, Sketch, X, greedy_trap, random, two_branches};
    use super::*;

    #[test]
    fn two_towers_run_one_at_a_time() {
        let mut towers = Sketch::new();
        let (a1, b1) = (towers.compute("a1", &[X], 10), towers.compute("b1", &[X], 10));
        let (a2, b2) = (towers.compute("a2", &[a1], 1), towers.compute("b2", &[b1], 1));
        towers.finish("y", &[a2, b2], 0);
        assert_eq!(towers.outcome(Order::Program), ("a1 b1 a2 b2 y".into(), 21));
        assert_eq!(towers.outcome(Order::Memory), ("a1 a2 b1 b2 y".into(), 12));
    }

    #[test]
    fn priorities_choose_among_ready_steps() {
        assert_eq!(greedy_trap().prioritised(&[("b1", -1), ("b2", -1)]).names(), "b1 b2 a1 a2 y");
        assert_eq!(greedy_trap().prioritised(&[("b2", -1), ("y", i64::MIN)]).names(), "a1 a2 b1 b2 y");
        assert_eq!(greedy_trap().prioritised(&[]).names(), "a1 a2 b1 b2 y");
    }

    #[test]
    fn a_fused_step_takes_the_lowest_priority_of_its_nodes() {
        let mut fused = greedy_trap();
        let origin = millrace_ir::Origin { name: "relu".into(), ..fused.block.steps[0].origins[0].clone() };
        fused.block.steps[0].origins.push(origin);
        assert_eq!(fused.prioritised(&[("a1", 1)]).names(), "a1 a2 b1 b2 y");
        assert_eq!(fused.prioritised(&[("a1", 2), ("relu", 1)]).names(), "b1 b2 a1 a2 y");
        assert_eq!(fused.prioritised(&[("a1", 2), ("relu", -2), ("b1", -1)]).names(), "a1 b1 a2 b2 y");
    }

    #[test]
    fn free_steps_hold_nothing_back() {
        let mut sketch = Sketch::new();
        let other = sketch.compute("other", &[X], 1);
        let first = sketch.compute("first", &[X], 1);
        let shape = sketch.step(StepKind::Measure, "shape", &[first], &[8])[0];
        let flat = sketch.step(StepKind::View, "flat", &[first, shape], &[1])[0];
        let second = sketch.compute("second", &[flat], 1);
        sketch.finish("y", &[other, second], 1);
        assert_eq!(sketch.prioritised(&[("first", -1), ("second", -1), ("flat", 9)]).names(), "first second other y");

        sketch.block.steps[0].position = 50;
        sketch.block.steps[3].position = 99;
        assert_eq!(sketch.ordered(Order::Program).names(), "first second other y");
    }

    #[test]
    fn auto_leaves_the_written_order_only_to_save_over_a_quarter() {
        // As written these peak at 100 plus the second size, and at best at 100.
        assert_eq!(two_branches([1, 25, 99, 1]).outcome(Order::Auto), ("a1 a2 b1 b2 y".into(), 125));
        assert_eq!(two_branches([1, 26, 99, 1]).outcome(Order::Auto), ("b1 b2 a1 a2 y".into(), 100));
    }

    #[test]
    fn orders_are_topological_and_ignore_the_order_that_they_are_given() {
        for seed in 0..150 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut sketch = random(&mut rng, seed as usize % 30);
            sketch.block.steps.iter_mut().for_each(|step| step.position = rng.u32(..12));
            let shuffled = sketch.shuffled(&mut rng);
            for order in ORDERS {
                let ordered = sketch.ordered(order);
                assert!(ordered.is_topological() && ordered.block.steps.len() == sketch.block.steps.len());
                assert_eq!(ordered.block, shuffled.ordered(order).block, "seed {seed}, {order:?}");
            }
        }
    }

    #[test]
    fn a_chain_of_100_000_steps() {
        let mut chain = Sketch::new();
        let last = (1..100_000).fold(X, |last, _| chain.compute("", &[last], 64));
        chain.finish("y", &[last], 64);
        let chain = chain.ordered(Order::Memory).packed();
        assert_eq!((chain.peak(), chain.arena()), (128, 128));
    }

    #[test]
    fn a_fan_of_100_000_steps() {
        let mut fan = Sketch::new();
        let root = fan.compute("root", &[X], 64);
        let wide: Vec<_> = (0..50_000).map(|_| fan.compute("", &[root], 640)).collect();
        let narrow: Vec<_> = wide.iter().map(|&value| fan.compute("", &[value], 64)).collect();
        fan.finish("y", &narrow, 64);
        let fan = fan.ordered(Order::Auto).packed();
        assert_eq!(fan.peak(), 50_000 * 64 + 640);
        assert!(fan.arena() <= fan.peak() + fan.peak() / 10);
        assert!(fan.block.buffers.iter().map(|buffer| buffer.rests_on.len()).sum::<usize>() <= 300_000);
    }

    #[test]
    fn absurd_sizes_saturate() {
        for order in ORDERS {
            let huge = two_branches([u64::MAX; 4]).ordered(order).packed();
            assert_eq!(huge.peak(), u64::MAX);
            assert_eq!(huge.block.lay_out(|_| usize::MAX / 2), None);
        }
    }
}
