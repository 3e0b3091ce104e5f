//! Which buffer rests on which (M9, M11).

use millrace_ir::{ALIGNMENT, Block, DType, Device, pile_up};

use super::{Bytes, liveness, overlap, placement};

/// Gives a buffer to each result of a compute step or transfer, except text, for the block's current order.
///
/// The typical sizes decide only which buffer is dropped onto the pile first. Each rests on whatever is on top during
/// its life, which keeps buffers that are live together apart at any sizes.
pub fn assign_buffers(block: &mut Block, sizes: &[u64]) {
    let mut lifetimes = liveness::lifetimes(block, sizes);
    lifetimes.retain(|lifetime| block.fact(lifetime.value).dtype != DType::Text);
    for lifetime in &mut lifetimes {
        // What is empty at the typical sizes may not be at others.
        lifetime.size = lifetime.size.max(1).next_multiple_of(ALIGNMENT as Bytes);
    }
    overlap::stretch(block, &mut lifetimes);
    block.buffers.clear();
    for device in Device::ALL {
        let own: Vec<_> = lifetimes.iter().copied().filter(|it| block.value(it.value).device == device).collect();
        let mut pile: Vec<_> = placement::place(&own).into_iter().zip(own).collect();
        pile.sort_by_key(|&(offset, _)| offset);
        pile_up(pile.into_iter().map(|(_, it)| (it.value, it.first..=it.last)), &mut block.buffers);
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::{Buffer, Order, StepKind, ValueId};

    use super::super::dag::distinct;
    use super::super::testing::{ORDERS, Sketch, X, random};
    use super::*;

    /// Writes each result's name over its bytes in running order, and checks that every read finds the name intact.
    fn check_no_overlap(block: &Block, sizes: &[usize]) {
        let (offsets, [arena, _]) = block.lay_out(|value| sizes[value.index()]).unwrap();
        let mut spans = vec![0..0; sizes.len()];
        for (buffer, offset) in block.buffers.iter().zip(offsets) {
            assert_eq!(offset % ALIGNMENT, 0);
            spans[buffer.value.index()] =
                offset / ALIGNMENT..(offset + sizes[buffer.value.index()]).div_ceil(ALIGNMENT);
        }
        let bases = block.bases();
        let mut memory = vec![X; arena / ALIGNMENT];
        let is_intact = |memory: &[ValueId], value: ValueId| {
            let base = bases[value.index()];
            memory[spans[base.index()].clone()].iter().all(|&owner| owner == base)
        };
        for step in block.steps.iter().filter(|step| matches!(step.kind, StepKind::Compute | StepKind::View)) {
            step.outputs.iter().for_each(|&result| memory[spans[result.index()].clone()].fill(result));
            assert!(step.operands().chain(step.outputs.iter().copied()).all(|value| is_intact(&memory, value)));
        }
        assert!(block.outputs.iter().all(|&output| is_intact(&memory, output)));
    }

    fn check_at_random_sizes(sketch: &Sketch, rng: &mut fastrand::Rng) {
        let block = &sketch.block;
        let computed = block.steps.iter().filter(|step| step.kind == StepKind::Compute);
        let results = distinct(computed.flat_map(|step| step.outputs.clone()));
        assert_eq!(distinct(block.buffers.iter().map(|buffer| buffer.value)), results);
        assert_eq!(block.buffers.len(), results.len());
        for _ in 0..4 {
            let sizes: Vec<_> = block.values.iter().map(|_| rng.usize(..3) * rng.usize(..300)).collect();
            check_no_overlap(block, &sizes);
        }
    }

    #[test]
    fn values_that_are_live_together_never_overlap_at_any_sizes() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let sketch = random(&mut rng, seed as usize % 40).ordered(ORDERS[seed as usize % 3]).packed();
            check_at_random_sizes(&sketch, &mut rng);
        }
    }

    #[test]
    fn a_graph_too_wide_for_first_fit_is_still_packed() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut sketch = random(&mut rng, 6000);
        sketch.sizes.iter_mut().for_each(|size| *size = size.next_multiple_of(ALIGNMENT as u64));
        let sketch = sketch.packed();
        check_at_random_sizes(&sketch, &mut rng);
        assert!(sketch.arena() <= sketch.peak() + sketch.peak() / 10);
    }

    #[test]
    fn text_is_not_in_the_arena() {
        let mut sketch = Sketch::new();
        let words = sketch.compute("words", &[X], 100);
        sketch.block.values[words.index()].fact.dtype = DType::Text;
        let y = sketch.finish("y", &[words], 1);
        assert_eq!(sketch.packed().block.buffers, [Buffer { value: y, rests_on: vec![] }]);
    }

    #[derive(Clone, Copy, Debug)]
    enum Fusion {
        Nothing,
        Epilogues,
        /// The three projections are one product, and attention is one step.
        Attention,
    }

    fn transformer(fusion: Fusion, width: u64, batch: u64, length: u64) -> Sketch {
        let (hidden, scores) = (4 * batch * length * width, 4 * batch * 12 * length * length);
        let mut net = Sketch::new();
        let product = |net: &mut Sketch, operand, residual: &[ValueId], size| match fusion {
            Fusion::Nothing => {
                let product = net.compute("product", &[operand], size);
                net.compute("epilogue", &[&[product], residual].concat(), size)
            }
            _ => net.compute("product", &[&[operand], residual].concat(), size),
        };
        let mask = net.compute("mask", &[X], 4 * batch * length);
        let embeddings = [hidden, hidden / batch, hidden].map(|size| net.compute("gather", &[X], size));
        let mut state = net.compute("sum", &embeddings, hidden);
        for _ in 0..6 {
            let mixed = if let Fusion::Attention = fusion {
                let all = product(&mut net, state, &[], 3 * hidden);
                net.compute("attention", &[all, mask], hidden)
            } else {
                let [query, key, value] = [(); 3].map(|()| {
                    let projected = product(&mut net, state, &[], hidden);
                    let heads = net.step(StepKind::View, "heads", &[projected], &[hidden])[0];
                    net.compute("transpose", &[heads], hidden)
                });
                let raw = net.compute("scores", &[query, key], scores);
                let weights = net.compute("softmax", &[raw, mask], scores);
                let mixed = net.compute("mix", &[weights, value], hidden);
                net.compute("transpose", &[mixed], hidden)
            };
            let attended = product(&mut net, mixed, &[state], hidden);
            let normal = net.compute("norm", &[attended], hidden);
            let wide = product(&mut net, normal, &[], 4 * hidden);
            let narrow = product(&mut net, wide, &[normal], hidden);
            state = net.compute("norm", &[narrow], hidden);
        }
        net.block.outputs.push(state);
        net.finish("pooled", &[state], hidden / length);
        net
    }

    fn resnet(has_bottlenecks: bool, fuses_sums: bool, batch: u64, side: u64) -> Sketch {
        let image = |channels: u64, stride: u64| 4 * batch * channels * side.div_ceil(stride).pow(2);
        let mut net = Sketch::new();
        let stem = [image(3, 1), image(64, 2), image(64, 4)];
        let mut state = stem.into_iter().fold(X, |last, size| net.compute("stem", &[last], size));
        for (stage, blocks) in [3, 4, 6, 3].into_iter().enumerate() {
            let (channels, stride) = (64 << stage, 4 << stage);
            let size = image(if has_bottlenecks { 4 * channels } else { channels }, stride);
            for block in 0..blocks {
                let mut main = state;
                if has_bottlenecks {
                    let stride = if block == 0 && stage > 0 { stride / 2 } else { stride };
                    main = net.compute("reduce", &[main], image(channels, stride));
                }
                main = net.compute("conv", &[main], image(channels, stride));
                if !fuses_sums {
                    main = net.compute("conv", &[main], size);
                }
                let shortcut = if block == 0 { net.compute("project", &[state], size) } else { state };
                state = net.compute("sum", &[main, shortcut], size);
            }
        }
        let pooled = net.compute("pool", &[state], 4 * batch * 2048);
        net.finish("logits", &[pooled], 4 * batch * 1000);
        net
    }

    /// Plans `typical`, then lays it out at its own sizes and at those of each of `others`.
    fn check_tight(typical: &Sketch, others: &[Sketch], what: &str) {
        for order in [Order::Auto, Order::Program, Order::Memory] {
            let mut planned = typical.ordered(order).packed();
            for (case, real) in [typical].into_iter().chain(others).enumerate() {
                planned.sizes.clone_from(&real.sizes);
                let ratio = planned.arena() as f64 / planned.peak() as f64;
                assert!(ratio <= 1.1, "{what}, {order:?}, case {case}: {ratio:.3}");
            }
        }
    }

    #[test]
    fn transformers_pack_within_a_tenth_of_the_peak() {
        for fusion in [Fusion::Nothing, Fusion::Epilogues, Fusion::Attention] {
            for width in [384, 768] {
                // Unfused scores shrink with the square of the length, which leaves gaps at short ones.
                let lengths: &[u64] = if let Fusion::Attention = fusion { &[128, 16, 512] } else { &[128, 512] };
                let others: Vec<_> = lengths.iter().map(|&length| transformer(fusion, width, 8, length)).collect();
                check_tight(&transformer(fusion, width, 1, 128), &others, &format!("{fusion:?}, width {width}"));
            }
        }
    }

    #[test]
    fn resnets_pack_within_a_tenth_of_the_peak() {
        for kind @ (has_bottlenecks, fuses_sums) in [(true, true), (true, false), (false, true), (false, false)] {
            let at = |batch, side| resnet(has_bottlenecks, fuses_sums, batch, side);
            check_tight(&at(1, 128), &[at(8, 128), at(8, 224), at(1, 601)], &format!("{kind:?}"));
        }
    }
}
