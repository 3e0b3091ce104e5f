//! Integer products, and look-ups in their weights.

use fastrand::Rng;
use millrace_ir::{DType, DataMut, Op, OwnedData, Tensor};
use millrace_ops::fused::{Groups, IntegerLinear, IntegerLookup, QuantizeWeights, cast};

use crate::harness::{CPUS, check, compare, noise, oracle, pick, prepare, sprinkled, tuned};
use crate::with_epilogue;

/// One size at a time is large: more than a band of rows, than a batch of blocks, or than a round of panels.
fn sizes(rng: &mut Rng) -> [usize; 3] {
    let mut sizes = [pick(rng, [1, 1, 2, 4, 8, 13]), pick(rng, [1, 31, 64, 97]), pick(rng, [1, 7, 16, 37])];
    let axis = rng.usize(..3);
    sizes[axis] = pick(rng, [sizes[axis], [131, 333, 150][axis]]);
    sizes
}

fn quantized(matrix: Tensor, bits: usize) -> (Groups, Tensor) {
    let groups = Groups { bits, depth: matrix.shape()[1] };
    (groups, oracle(&QuantizeWeights { groups, transposed: true }.op(), &[Some(matrix)]).unwrap())
}

fn product(rng: &mut Rng, [rows, depth, columns]: [usize; 3]) -> (Op, Vec<Option<Tensor>>) {
    let (groups, weights) = quantized(sprinkled(rng, &[columns, depth], &[0.0, 9.0]), pick(rng, [4, 8]));
    let input = sprinkled(rng, &[rows, depth], &[0.0, -30.0]);
    with_epilogue(rng, IntegerLinear { groups, activation: None }.op(), input, weights)
}

#[test]
fn products() {
    check(120, |rng| {
        let sizes = sizes(rng);
        product(rng, sizes)
    });
}

#[test]
fn no_sum_saturates() {
    // A row meets its own pattern, and that negated: the largest sums that levels of its length can have.
    let patterns: [fn(usize) -> bool; 5] =
        [|_| true, |at| at % 8 == 0, |at| at % 16 == 0, |at| at % 8 < 2, |at| at % 16 < 3];
    let rows = patterns
        .iter()
        .flat_map(|is_set| [1.0, -1.0].map(|sign| (0..64).map(move |at| if is_set(at) { sign } else { 0f32 })));
    let matrix = Tensor::from_vec(vec![10, 64], rows.flatten().collect());
    for bits in [4, 8] {
        let (groups, weights) = quantized(matrix.clone(), bits);
        let (op, operands) = (IntegerLinear { groups, activation: None }.op(), [Some(matrix.clone()), Some(weights)]);
        compare("patterns", &op, &operands, &oracle(&op, &operands).unwrap(), |_| 1e-4);
    }
}

#[test]
fn a_row_has_the_same_bits_alone_as_among_others() {
    for seed in 0..40 {
        let rng = &mut Rng::with_seed(seed);
        // The last is enough for each thread to have bands of its own.
        let sizes = [pick(rng, [2, 9, 23, 250, 800]), pick(rng, [40, 128]), pick(rng, [20, 90])];
        let ((op, all), index) = (product(rng, sizes), rng.usize(..sizes[0]));
        let row = |matrix: &Tensor| {
            let width = matrix.shape()[1];
            Tensor::from_vec(vec![1, width], matrix.data::<f32>()[index * width..][..width].to_vec())
        };
        let (one, like) = (
            [all[0].as_ref().map(row), all[1].clone(), all[2].clone(), all[3].as_ref().map(row)],
            noise(rng, &[sizes[0], sizes[2]]),
        );
        for ((set, together), (_, alone)) in tuned(&op, &all, &like).iter().zip(tuned(&op, &one, &row(&like))) {
            assert!(row(together) == alone, "seed {seed} on {set}");
        }
    }
}

#[test]
fn lookups() {
    check(60, |rng| {
        let [count, width, rows] = sizes(rng);
        let (groups, table) = quantized(noise(rng, &[rows, width]), pick(rng, [4, 8]));
        let indices = Tensor::vector((0..count).map(|_| rng.i64(-(rows as i64)..rows as i64)).collect());
        (IntegerLookup(groups).op(), vec![Some(table), Some(indices)])
    });
}

#[test]
fn packing_quantises_as_the_recipe_does() {
    for seed in 0..40 {
        let rng = &mut Rng::with_seed(seed);
        let ([_, depth, columns], transposed) = (sizes(rng), rng.bool());
        let matrix = sprinkled(rng, &if transposed { [columns, depth] } else { [depth, columns] }, &[0.0, 50.0, -3e-6]);
        let matrix = cast(matrix.view(), rng.choice([DType::F32, DType::F16, DType::BF16]).unwrap()).unwrap();
        let recipe = QuantizeWeights { groups: Groups { bits: pick(rng, [4, 8]), depth }, transposed };
        let words = oracle(&recipe.op(), &[Some(matrix.clone())]).unwrap();
        for cpu in CPUS.iter().flatten() {
            let operands = [Some(words.clone()), Some(Tensor::scalar(0i64))];
            let packing = prepare(cpu, &IntegerLookup(recipe.groups).op(), &operands).unwrap().packing().unwrap();
            let packed =
                [(packing.absorb(&recipe.op()).unwrap(), &matrix), (packing, &words)].map(|(packing, from)| {
                    let mut memory = OwnedData::zeroed(DType::U8, packing.size_bytes());
                    let DataMut::Bytes(bytes) = memory.as_mut() else { unreachable!() };
                    packing.pack(from.view(), bytes);
                    bytes.to_vec()
                });
            assert!(packed[0] == packed[1], "seed {seed} on {}", cpu.instruction_set());
        }
    }
}
