//! Random and very large graphs.

use std::collections::{BTreeSet, HashMap};

use fastrand::Rng;
use millrace_ir::Order;

use super::super::{Policy, annotate, cut, merge};
use super::*;
use crate::{schedule, sizes};

/// Nodes of random support on recent values and a constant, with views between some.
fn random(seed: u64) -> Case {
    let mut rng = Rng::with_seed(seed);
    let (mut names, mut lines, mut outputs) = (vec!["x".to_owned()], Vec::new(), Vec::new());
    let (reach, share) = (rng.usize(2..12), rng.f32());
    for index in 0..rng.usize(1..30) {
        let name = format!("{}{index}", if rng.f32() < share { "N" } else { "n" });
        let [a, b] = [(); 2].map(|()| names[rng.usize(names.len().saturating_sub(reach)..names.len())].clone());
        lines.push(match rng.u8(..10) {
            0..3 => format!("{name} {a}"),
            3 => format!("{name} {a} w"),
            4 => format!(r#"v{index} = Flatten({a}){{"axis": 0}}; {name}v v{index}; {name} = Reshape({name}v,shape)"#),
            _ => format!("{name} {a} {b}"),
        });
        outputs.extend((rng.u8(..4) == 0).then(|| name.clone()));
        names.push(name);
    }
    outputs.extend(names.pop());
    outputs.dedup();
    let constants = [weights("w", &[8]), constant("shape", "INT64", &[2], json!([4, 8]))];
    Case::new(&[4, 8], &constants, nodes(&lines.join(";")), &outputs.join(" "))
}

#[test]
fn random_graphs_keep_the_rules_and_their_answers() {
    for seed in 0..150 {
        let mut case = random(seed);
        case.options.order = [Order::Auto, Order::Program, Order::Priority, Order::Memory][seed as usize % 4];
        let placed = case.place(&EAGER);
        assert_eq!(placed.plan, compile(&case.program, &case.options, &EAGER).unwrap());
        let suits_gpu = |step: &crate::ExplainedStep| step.nodes[0].starts_with('N');
        assert!(placed.explanation.steps.iter().all(|step| suits_gpu(step) == (step.device == Device::Cuda)));
        case.place(&REALISTIC);
    }
}

#[test]
fn other_orders_keep_the_regions() {
    for seed in 0..40 {
        let case = random(seed);
        let Placed { plan, explanation } = case.place(&EAGER);
        for order in [Order::Program, Order::Priority, Order::Memory] {
            let other = explain(&plan, &case.options, order, &BTreeMap::new()).unwrap();
            let steps =
                |it: &Explanation| it.steps.iter().map(|it| (it.region, it.nodes.clone())).collect::<BTreeSet<_>>();
            assert!(other.steps.is_sorted_by_key(|step| step.region));
            assert_eq!((steps(&other), &other.regions), (steps(&explanation), &explanation.regions));
        }
    }
}

/// The block as placement finds it, with the nodes as they were written.
fn unplaced(case: &Case) -> Block {
    compile_unoptimised(&case.program, &case.options, &CpuTarget).unwrap().root
}

fn annotate_eagerly(block: &mut Block) {
    annotate::annotate(block, &sizes::typical_shapes(block, &HashMap::new()), policy(), false);
}

fn policy() -> Policy<'static> {
    static NONE: BTreeSet<String> = BTreeSet::new();
    Policy { target: &EAGER, cpu_ops: &NONE }
}

#[test]
fn running_a_pass_twice_changes_nothing() {
    for seed in 0..60 {
        let mut block = unplaced(&random(seed));
        let passes: [fn(&mut Block); 3] = [annotate_eagerly, merge::merge, |block| cut::cut(block, policy())];
        for pass in passes {
            pass(&mut block);
            let once = block.clone();
            pass(&mut block);
            assert_eq!(block, once, "seed {seed}");
        }
    }
}

#[test]
fn merging_with_no_budget_to_search_keeps_the_rules() {
    for seed in 0..150 {
        let mut block = unplaced(&random(seed));
        annotate_eagerly(&mut block);
        merge::merge_within(&mut block, 0);
        cut::cut(&mut block, policy());
        let sizes = sizes::typical_bytes(&block, &HashMap::new());
        schedule::assign_buffers(&mut block, &sizes);
        rules::check(&block, &EAGER);
    }
}

// A search for a detour round each of the side nodes would cross the rest of the chain.
#[test]
fn a_graph_of_100_000_steps_and_50_000_regions() {
    let mut block = unplaced(&Case::of("A x; side x; b A side; C b", "C"));
    let (unit, values) = (std::mem::take(&mut block.steps), block.values.len() as u32 - 1);
    for copy in 0..25_000 {
        let shifted = |id: &mut millrace_ir::ValueId| id.0 += copy * values;
        for (index, mut step) in unit.iter().cloned().enumerate() {
            step.inputs.iter_mut().flatten().filter(|_| index != 1).for_each(shifted);
            step.outputs.iter_mut().for_each(shifted);
            block.steps.push(step);
        }
    }
    block.values.resize(100_001, block.values[0].clone());
    block.outputs = block.steps[99_999].outputs.clone();
    super::super::place(&mut block, &HashMap::new(), policy());
    crate::lower::schedule(&mut block, &HashMap::new(), &Options::default());
    assert_eq!(block.regions.len(), 50_001);
}
