//! Inputs and results of any sizes pass through the ring of pinned memory unharmed.

use millrace_compiler::Options;
use millrace_ir::Tensor;
use millrace_testing::{Source, request};

use crate::harness::{OnGpu, calls, pool};

/// With no budget, the ring has two chunks of this many elements.
const CHUNK: usize = (1 << 20) / size_of::<i64>();

#[test]
fn copies_of_any_sizes_arrive_whole_and_in_order() {
    let Some(pool) = pool() else { return };
    let source = Source::new("a:INT64[n] b:INT64[m]", "both minus").ops("both = Concat a b axis=0; minus = Neg b");
    let gpu = OnGpu::load(&pool, &source.import().unwrap(), &Options::default());
    let mut random = fastrand::Rng::with_seed(0);
    for turn in 0..24 {
        let mut numbers = |most: usize| {
            let len = [0, 1, random.usize(..100), CHUNK / 2, CHUNK, random.usize(..most)][random.usize(..6)].min(most);
            let first = random.i64(0..1 << 60);
            Vec::from_iter(first..first + len as i64)
        };
        let batch = Vec::from_iter((0..1 + turn % 4).map(|_| [numbers(3 * CHUNK), numbers(CHUNK / 2)]));
        let requests = batch.iter().map(|[a, b]| {
            request(&gpu.model, &[("a", Tensor::vector(a.clone())), ("b", Tensor::vector(b.clone()))], &[]).unwrap()
        });
        for (answer, [a, b]) in gpu.run(&Vec::from_iter(requests)).into_iter().zip(&batch) {
            let answer = answer.unwrap();
            assert!(answer[0].data::<i64>() == [&a[..], b].concat(), "turn {turn}");
            assert!(answer[1].data::<i64>().iter().copied().eq(b.iter().map(|it| -it)), "turn {turn}");
        }
    }
    assert!(calls("cuMemHostAlloc").is_none_or(|pins| pins.len() == 1));
    assert!(calls("cuEventSynchronize").is_none_or(|waits| waits.len() > 10));
}

#[test]
fn small_neighbours_share_a_copy() {
    let Some(pool) = pool() else { return };
    let program = Source::new("x:FP32[n,64]", "y").ops("y = Neg x").import().unwrap();
    let gpu = OnGpu::load(&pool, &program, &Options::default());
    let one = |rows| request(&gpu.model, &[("x", millrace_testing::noise(&[rows, 64], 0))], &[]).unwrap();
    assert!(gpu.run(&[1, 5, 2, 9].map(one)).iter().all(Result::is_ok));
    // The inputs, the results and the records of faults.
    assert!(calls("cuMemcpy").is_none_or(|copies| copies.len() <= 3), "{:?}", calls("cuMemcpy"));
    assert!(calls("cuEvent").is_none_or(|events| events.is_empty()));
}
