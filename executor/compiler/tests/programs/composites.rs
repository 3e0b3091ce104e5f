//! Operators that stand for graphs of others must become tuned steps, and agree with their plain evaluation.

use fastrand::Rng;
use millrace_cpu::{Cpu, Isa};
use millrace_ir::{DType, ErrorKind, Tensor};
use millrace_ops::fused::cast;
use millrace_testing::{Source, difference, explained, noise, request, run, run_batch};
use serde_json::{Value as Json, json};

/// Puts the last node in a domain.
fn within(domain: &str, mut source: Source) -> Source {
    source.0["ops"].as_array_mut().unwrap().last_mut().unwrap()["domain"] = json!(domain);
    source
}

fn with_constant(mut source: Source, name: &str, datatype: &str, data: Vec<u8>) -> Source {
    let constant = json!({"name": name, "datatype": datatype, "shape": [data.len()], "data": data});
    source.0["constants"].as_array_mut().unwrap().push(constant);
    source
}

/// The one step must agree with the oracle, and give the same bits alone, merged and on several threads.
#[track_caller]
fn check_one_merged_step(source: &Source, step: &str, inputs: &[Tensor], seed: u64) {
    let oracle = source.oracle().unwrap();
    let expected: Vec<_> = inputs.iter().map(|x| run(&oracle, &[("x", x.clone())], &[]).unwrap()).collect();
    for isa in Isa::available() {
        let [alone, shared] = [1, 3].map(|threads| source.try_load(&Cpu::with_isa(threads, isa)).unwrap());
        assert!(matches!(&explained(&alone).steps[..], [only] if only.op == step && only.merged), "seed {seed}");
        let requests: Vec<_> = inputs.iter().map(|x| request(&shared, &[("x", x.clone())], &[]).unwrap()).collect();
        for ((x, together), expected) in inputs.iter().zip(run_batch(&shared, &requests)).zip(&expected) {
            let answer = run(&alone, &[("x", x.clone())], &[]).unwrap();
            assert_eq!(difference(&answer, expected), None, "seed {seed}");
            assert_eq!(together.unwrap(), answer, "seed {seed}: merging changed the bits");
            assert_eq!(
                run(&shared, &[("x", x.clone())], &[]).unwrap(),
                answer,
                "seed {seed}: threads changed the bits"
            );
        }
    }
}

/// Trees of uneven depth that share nodes. They have one target or several, and gather in any way.
fn random_trees(rng: &mut Rng, datatype: &str) -> Json {
    let (count, targets) = (60, rng.usize(1..3));
    let mut ints =
        |count: usize, below: &dyn Fn(usize) -> usize| (0..count).map(|at| rng.usize(..below(at))).collect::<Vec<_>>();
    let tensor = |datatype: &str, data: Json| json!({"datatype": datatype, "shape": [count], "data": data});
    let floats = |seed| tensor(datatype, json!(noise(&[count], seed as u64).data::<f32>()));
    let [trees, aggregate, seed] = ints(3, &|at| [4, 6, 1000][at])[..] else { unreachable!() };
    let (trees, aggregate) = ([1, 8, 13, 900][trees], [1, 1, 1, 0, 2, 3][aggregate]);
    let mut attributes = json!({
        "n_targets": targets, "aggregate_function": aggregate,
        "tree_roots": ints(trees, &|_| count), "leaf_targetids": ints(count, &|_| targets),
        "leaf_weights": floats(seed), "nodes_splits": floats(seed + 1), "nodes_featureids": ints(count, &|_| 5),
        "nodes_modes": tensor("UINT8", json!(ints(count, &|_| 4))), "nodes_missing_value_tracks_true": ints(count, &|_| 2),
    });
    for side in ["true", "false"] {
        attributes[format!("nodes_{side}nodeids")] = json!(ints(count, &|at| at.max(1)));
        let is_leaf = ints(count, &|at| if at < 6 { 1 } else { 9 }).into_iter().map(|draw| usize::from(draw == 0));
        attributes[format!("nodes_{side}leafs")] = is_leaf.collect();
    }
    attributes
}

#[test]
fn tree_ensembles_are_one_step_whose_bits_never_change() {
    for seed in 0..24 {
        let dtype = if seed % 3 == 0 { DType::F64 } else { DType::F32 };
        let mut source = Source::new(&format!("x:{dtype}[n,5]"), "y").ops("y = TreeEnsemble x");
        source.0["ops"][0]["attributes"] = random_trees(&mut Rng::with_seed(seed), dtype.name());
        let inputs = [1, 8, 3, 75].map(|rows| {
            let mut elements = noise(&[rows, 5], seed + rows as u64).data::<f32>().to_vec();
            elements.iter_mut().step_by(7).for_each(|element| *element = f32::NAN);
            cast(Tensor::from_vec(vec![rows, 5], elements).view(), dtype).unwrap()
        });
        check_one_merged_step(&within("ai.onnx.ml", source), "Forest", &inputs, seed);
    }
}

#[test]
fn products_with_few_bits_are_one_step_whose_bits_never_change() {
    for seed in 0..36 {
        let rng = &mut Rng::with_seed(seed);
        let (bits, block) = (rng.choice([2, 4, 4, 8]).unwrap(), rng.choice([16, 32, 128]).unwrap());
        let (depth, columns) = (rng.choice([1usize, 19, 64, 208]).unwrap(), rng.choice([1, 20, 64, 150]).unwrap());
        let blocks = depth.div_ceil(block);
        let optional =
            format!("{} _ {}", rng.choice(["_", "zeros", "shifts"]).unwrap(), rng.choice(["_", "bias"]).unwrap());
        let mut source = Source::new(&format!("x:FP32[n,{depth}]"), "y")
            .weights("scales", &[columns, blocks])
            .weights("shifts", &[columns, blocks])
            .weights("bias", &[columns])
            .ops(&format!(
                "y = MatMulNBits x b scales {optional} K={depth} N={columns} bits={bits} block_size={block}"
            ));
        for (name, width) in [("b", blocks * block * bits / 8), ("zeros", (blocks * bits).div_ceil(8))] {
            source = with_constant(source, name, "UINT8", (0..columns * width).map(|_| rng.u8(..)).collect());
        }
        let inputs = [1, 2, 1, 9].map(|rows| noise(&[rows, depth], seed));
        check_one_merged_step(&within("com.microsoft", source), "MatMulNBits", &inputs, seed);
    }
}

#[test]
fn weights_of_four_bits_stay_that_small() {
    let source = Source::new("x:FP32[n,1024]", "y").weights("scales", &[1024, 8]);
    let source = source.ops("y = MatMulNBits x b scales K=1024 N=1024 block_size=128");
    let source = with_constant(within("com.microsoft", source), "b", "UINT8", vec![0x5A; 1 << 19]);
    assert_eq!(explained(&source.load()).weights_bytes, (1 << 19) + 4 * 1024 * 8);
}

#[test]
fn attention_is_fused_whatever_its_heads_masks_and_past() {
    let inputs = "q:FP32[b,s,16] k:FP32[b,s,8] mask:FP32[rows,keys] past:FP32[b,2,p,4]";
    let feeds = [("q", &[2, 3, 16][..]), ("k", &[2, 3, 8]), ("mask", &[3, 4]), ("past", &[2, 2, 2, 4])];
    let feeds = feeds.map(|(name, shape)| (name, noise(shape, shape.len() as u64)));
    for rest in ["_ past past", "_ past past is_causal=1", "mask past past left_window_size=2"] {
        let source = Source::new(inputs, "y").ops(&format!("y = Attention q k k {rest} q_num_heads=4 kv_num_heads=2"));
        let steps = source.check(&feeds);
        assert!(steps.contains(&"Attention".to_owned()), "{steps:?}");
        assert!(!steps.contains(&"Softmax".to_owned()) && steps.contains(&"Concat".to_owned()), "{steps:?}");
    }
}

#[test]
fn a_fused_encoder_layer_has_the_steps_of_a_plain_one() {
    let source = Source::new("x:FP32[b,s,8]", "y").weights("w", &[8, 24]).weights("wb", &[24]);
    let source = source.weights("o", &[8, 8]).weights("g", &[8]);
    let source = within("com.microsoft", source.ops("a = Attention x w wb num_heads=2"));
    let source = within("com.microsoft", source.ops("h = MatMul a o; n = SkipLayerNormalization h x g g g"));
    let source = within("com.microsoft", source.ops("f = MatMul n o; y = BiasGelu f g"));
    let steps = source.check(&[("x", noise(&[2, 5, 8], 0))]);
    // Linear layers go by their node, so the first three are the projections.
    assert_eq!(steps, ["Attention", "Attention", "Attention", "Attention", "MatMul", "LayerNormalization", "MatMul"]);
}

#[test]
fn with_too_little_known_a_composite_is_drawn_for_each_request() {
    let mut source = Source::new("x", "y").ops("y = Attention x x x");
    source.0["inputs"][0] = json!({"name": "x", "datatype": "FP32"});
    let (model, x) = (source.load(), noise(&[1, 2, 3, 4], 0));
    let shaped = Source::new("x:FP32[1,2,3,4]", "y").ops("y = Attention x x x").load();
    let [actual, expected] = [&model, &shaped].map(|model| run(model, &[("x", x.clone())], &[]).unwrap());
    assert_eq!(difference(&actual, &expected), None);
    assert_eq!(run(&model, &[("x", noise(&[2], 0))], &[]).unwrap_err().kind, ErrorKind::ExecutionFailed);
}
