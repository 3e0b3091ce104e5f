//! Products and look-ups whose weights are narrower than FP32.

use fastrand::Rng;
use millrace_ir::{DType, Op, Tensor};
use millrace_ops::fused::{Blocks, Coding, Linear, Lookup, cast};

use crate::harness::{check, compare, noise, oracle, pick, sprinkled, tuned};
use crate::with_epilogue;

type Case = (Op, Vec<Option<Tensor>>);

fn halves(rng: &mut Rng, shape: &[usize]) -> Tensor {
    // The last is subnormal in FP16.
    cast(sprinkled(rng, shape, &[0.0, -0.0, -3e-6]).view(), if rng.bool() { DType::F16 } else { DType::BF16 }).unwrap()
}

fn blocks(rng: &mut Rng, rows: usize, depth: usize) -> (Blocks, Tensor) {
    let bits = pick(rng, [2, 4, 8]);
    blocks_of(rng, bits, rows, depth)
}

fn blocks_of(rng: &mut Rng, bits: usize, rows: usize, depth: usize) -> (Blocks, Tensor) {
    let coding = Coding { bits, block: pick(rng, [16, 32, 1024]) };
    let layout = Blocks { coding, depth, has_zero_points: rng.bool(), rounds_activations: false };
    let shape = vec![rows, layout.count(), layout.block_words()];
    let words = (0..shape.iter().product()).map(|at: usize| match at % layout.block_words() {
        // Short scales, as FP16 ones are. With others, a level at its zero point is 0 only to rounding.
        0 => (rng.u32(100..1100) as f32 / 1024.0 / coding.middle()).to_bits(),
        1 if layout.has_zero_points => (rng.u32(..1 << coding.bits) as f32).to_bits(),
        _ => rng.u32(..),
    });
    (layout, Tensor::from_vec(shape.clone(), words.collect()))
}

/// One size at a time crosses its block's edge. Two passes over a depth of 789 part within a word.
fn sizes(rng: &mut Rng) -> [usize; 3] {
    let mut sizes = [pick(rng, [1, 1, 2, 7, 13, 17]), pick(rng, [1, 5, 32, 80]), pick(rng, [1, 7, 24, 53])];
    let axis = rng.usize(..3);
    sizes[axis] = pick(rng, [sizes[axis], [157, 789, 300][axis]]);
    sizes
}

fn product_with_halves(rng: &mut Rng) -> Case {
    let ([rows, depth, columns], transposed) = (sizes(rng), rng.bool());
    let (input, weights) =
        (noise(rng, &[rows, depth]), halves(rng, &if transposed { [columns, depth] } else { [depth, columns] }));
    with_epilogue(rng, Linear { transposed, ..Linear::default() }.op(), input, weights)
}

fn product_with_blocks(rng: &mut Rng) -> Case {
    let [rows, depth, columns] = sizes(rng);
    let (input, (layout, weights)) = (noise(rng, &[rows, depth]), blocks(rng, columns, depth));
    with_epilogue(rng, Linear::of_blocks(layout).op(), input, weights)
}

#[test]
fn products_with_rounded_activations() {
    check(100, |rng| {
        let [rows, depth, columns] = sizes(rng);
        let (input, (layout, weights)) = (noise(rng, &[rows, depth]), blocks_of(rng, 4, columns, depth));
        with_epilogue(rng, Linear::of_blocks(Blocks { rounds_activations: true, ..layout }).op(), input, weights)
    });
}

#[test]
fn products_with_16_bits() {
    check(150, product_with_halves);
}

#[test]
fn a_weight_that_is_not_finite_reaches_only_its_column() {
    for seed in 0..60 {
        let rng = &mut Rng::with_seed(seed);
        let (op, mut operands) = product_with_halves(rng);
        let weights = operands[1].take().unwrap();
        let mut elements = cast(weights.view(), DType::F32).unwrap().data::<f32>().to_vec();
        elements[rng.usize(..weights.view().len())] = rng.choice([f32::NAN, f32::INFINITY, f32::NEG_INFINITY]).unwrap();
        operands[1] = cast(Tensor::from_vec(weights.shape().to_vec(), elements).view(), weights.dtype()).ok();
        compare(&format!("seed {seed}"), &op, &operands, &oracle(&op, &operands).unwrap(), |_| 1e-3);
    }
}

#[test]
fn products_with_few_bits() {
    check(150, product_with_blocks);
}

#[test]
fn a_row_has_the_same_bits_alone_as_among_others() {
    let first_row = |matrix: &Tensor| {
        Tensor::from_vec(vec![1, matrix.shape()[1]], matrix.data::<f32>()[..matrix.shape()[1]].to_vec())
    };
    for seed in 0..150 {
        let (op, all) = [product_with_halves, product_with_blocks][seed % 2](&mut Rng::with_seed(seed as u64));
        let one = [all[0].as_ref().map(first_row), all[1].clone(), all[2].clone(), all[3].as_ref().map(first_row)];
        let [together, alone] = [&all[..], &one].map(|operands| tuned(&op, operands, &oracle(&op, operands).unwrap()));
        for ((set, together), (_, alone)) in together.iter().zip(&alone) {
            assert!(first_row(together) == *alone, "seed {seed} on {set}");
        }
    }
}

#[test]
fn lookups() {
    check(150, |rng| {
        let [count, width, rows] = sizes(rng);
        let (blocks, table) = match rng.u32(..3) {
            0 => (None, noise(rng, &[rows, width])),
            1 => (None, halves(rng, &[rows, width])),
            _ => Some(blocks(rng, rows, width)).map(|(layout, table)| (Some(layout), table)).unwrap(),
        };
        let indices = Tensor::vector((0..count).map(|_| rng.i64(-(rows as i64)..rows as i64)).collect());
        let indices = if rng.bool() { indices } else { cast(indices.view(), DType::I32).unwrap() };
        (Lookup { blocks, tied: rng.bool() }.op(), vec![Some(table), Some(indices)])
    });
}

#[test]
fn casts_give_the_bits_of_plain_evaluation() {
    // Every 16-bit pattern; then the numbers at and beside each tie of either type, with a tail.
    let bytes = Tensor::vector((0..=u16::MAX).collect()).bytes().unwrap().clone();
    let near_ties =
        (0..1u32 << 20).step_by(7).flat_map(|high| [0, 1, 0xFFF].map(|low| f32::from_bits(high << 12 | low)));
    let singles = Tensor::vector(near_ties.chain([65519.99, 65520.0, f32::INFINITY, -0.0]).collect());
    for dtype in [DType::F16, DType::BF16] {
        let halves = Tensor::from_bytes(dtype, vec![1 << 16], bytes.clone()).unwrap();
        for (from, to) in [(halves, DType::F32), (singles.clone(), dtype)] {
            let (op, operands) = (Op::new("Cast").with("to", to.onnx_code()), [Some(from)]);
            let expected = oracle(&op, &operands).unwrap();
            for (set, result) in tuned(&op, &operands, &expected) {
                assert!(result == expected, "{dtype} to {to} on {set}");
            }
        }
    }
}
