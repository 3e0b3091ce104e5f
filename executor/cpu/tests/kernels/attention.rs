//! Attention and rotary embedding.

use std::ops::Range;

use fastrand::Rng;
use millrace_ir::Tensor;
use millrace_ops::fused::{Attention, RotaryEmbedding, Window};

use crate::harness::{check, noise, oracle, pick, sprinkled, tuned};

fn any_window(rng: &mut Rng) -> Window {
    let mut side = || rng.bool().then(|| pick(rng, [0, 0, 1, 7, 30, 230]));
    Window { before: side(), after: side() }
}

#[test]
fn attention() {
    check(300, |rng| {
        let [batch, queries, keys] =
            [rng.usize(1..3), pick(rng, [1, 1, 3, 5, 53, 53, 400]), pick(rng, [0, 1, 2, 16, 37])];
        let keys = if queries < 400 && rng.u32(..5) == 0 { 450 } else { keys };
        let (depth, width) = (pick(rng, [0, 1, 8, 19]), pick(rng, [1, 16, 21, if queries < 9 { 83 } else { 2 }]));
        let (group, key_heads) = (pick(rng, [1, 1, 2, if queries < 400 { 5 } else { 1 }]), rng.usize(1..3));
        let (heads, shares_heads) = (group * key_heads, (group > 1 && key_heads > 1) || rng.bool());
        let mut permutation = |movable| {
            let mut perm = Attention::UNMOVED;
            rng.shuffle(&mut perm[..movable]);
            perm
        };
        let movable = if keys % 2 == 0 { 3 } else { 4 };
        let step = Attention {
            perms: [permutation(3), permutation(movable), permutation(movable)],
            out_perm: permutation(3),
            scale: rng.f32() - 0.3,
            window: any_window(rng),
            shares_heads,
            nan_to_zero: rng.bool(),
            masked_to_zero: rng.bool(),
        };
        let value_heads = pick(rng, [1, key_heads, key_heads]);
        let shapes =
            [[batch, heads, queries, depth], [batch, key_heads, keys, depth], [batch, value_heads, keys, width]];
        let mut operands = Vec::new();
        for (perm, shape) in step.perms.into_iter().zip(shapes) {
            let mut stored = [0; 4];
            perm.into_iter().zip(shape).for_each(|(axis, size)| stored[axis] = size);
            operands.push(Some(noise(rng, &stored)));
        }
        let mask = [batch, heads, queries, keys].map(|size| pick(rng, [1, size]));
        let rank = rng.usize(..=4);
        operands.push(rng.bool().then(|| sprinkled(rng, &mask[4 - rank..], &[f32::NEG_INFINITY, f32::MIN])));
        for _ in [Attention::OFFSETS, Attention::LENGTHS] {
            let list = (0..pick(rng, [1, batch])).map(|_| rng.i64(-2..keys as i64 + 2)).collect();
            operands.push(rng.bool().then(|| Tensor::vector(list)));
        }
        (step.op(), operands)
    });
}

/// Some of the slices along the first axis.
fn tokens(all: &Tensor, range: Range<usize>) -> Tensor {
    let (mut shape, len) = (all.shape().to_vec(), all.view().len() / all.shape()[0]);
    shape[0] = range.len();
    Tensor::from_vec(shape, all.data::<f32>()[range.start * len..range.end * len].to_vec())
}

#[test]
fn the_length_of_a_chunk_changes_no_bit() {
    const LENGTH: usize = 430;
    for seed in 0..12 {
        let rng = &mut Rng::with_seed(seed);
        let window = if seed % 2 == 0 { Window::CAUSAL } else { any_window(rng) };
        // The tokens are the first axis, as in a cache that grows.
        let (perms, out_perm) = ([[1, 2, 0, 3]; 3], [2, 0, 1, 3]);
        let op = Attention { perms, out_perm, window, scale: 0.4, shares_heads: true, ..Attention::default() }.op();
        let (group, depth, width) = (pick(rng, [1, 2, 4]), pick(rng, [5, 16, 35]), pick(rng, [3, 16, 70]));
        let [q, k, mut v] =
            [(2 * group, depth), (2, depth), (2, width)].map(|(heads, len)| noise(rng, &[LENGTH, 1, heads, len]));
        if seed % 3 == 0 {
            let mut elements = v.data::<f32>().to_vec();
            elements[(LENGTH - 20) * 2 * width] = f32::INFINITY;
            v = Tensor::from_vec(v.shape().to_vec(), elements);
        }
        let padding = rng.bool().then(|| sprinkled(rng, &[LENGTH], &[f32::NEG_INFINITY]));
        let attend = |chunk: Range<usize>| {
            let held = 0..window.after.map_or(LENGTH, |after| LENGTH.min(chunk.end + after));
            let [q, k, v] = [(&q, &chunk), (&k, &held), (&v, &held)].map(|(all, part)| Some(tokens(all, part.clone())));
            let (mask, offset) = (padding.as_ref().map(|all| tokens(all, held)), vec![chunk.start as i64]);
            let like = noise(&mut Rng::with_seed(0), &[chunk.len(), 1, 2 * group, width]);
            tuned(&op, &[q, k, v, mask, Some(Tensor::vector(offset))], &like)
        };
        let (whole, mut start) = (attend(0..LENGTH), 0);
        while start < LENGTH {
            let chunk = start..LENGTH.min(start + pick(rng, [1, 1, 2, 3, 4, 17, 60]));
            for ((set, part), (_, whole)) in attend(chunk.clone()).into_iter().zip(&whole) {
                let same = part.view().bytes() == tokens(whole, chunk.clone()).view().bytes();
                assert!(same, "seed {seed}: tokens {chunk:?} on {set}");
            }
            start = chunk.end;
        }
    }
}

#[test]
fn rotary_embedding() {
    let case = |rng: &mut Rng| {
        let step = RotaryEmbedding { heads_first: rng.bool(), interleaved: rng.bool() };
        let ([batch, length, heads], pairs) = ([3, 40, 4].map(|most| rng.usize(1..most)), pick(rng, [0, 1, 8, 21, 32]));
        let mut shape = [batch, length, length, 2 * pairs + pick(rng, [0, 0, 3])];
        shape[step.heads_axis()] = heads;
        let tables = [(); 2].map(|()| vec![pick(rng, [1, batch]), pick(rng, [1, length, length]), pairs]);
        (step.op(), [&shape[..], &tables[0], &tables[1]].map(|shape| Some(noise(rng, shape))).to_vec())
    };
    check(100, case);
    for (op, operands) in (0..30).map(|seed| case(&mut Rng::with_seed(seed))) {
        let Some(expected) = oracle(&op, &operands) else { continue };
        assert!(tuned(&op, &operands, &expected).iter().all(|(_, result)| *result == expected), "{op:?}");
    }
}
