//! Batches of many shapes share a few graphs, and get the right answers from them.

use millrace_compiler::Options;
use millrace_ir::Tensor;
use millrace_testing::{Source, noise, request, run};

use crate::harness::{OnGpu, assert_close, calls, oracle, pool};

/// Products over all tokens and over all requests, between steps that run once a request.
fn encoder() -> Source {
    let source = Source::new("ids:INT64[1,n] x:FP32[1,n,24]", "y pooled");
    source.weights("table", &[50, 24]).weights("up", &[24, 40]).weights("bias", &[40]).weights("head", &[40, 3]).ops(
        "rows = Gather table ids; running = CumSum rows #1; sum = Add running x;
         wide = MatMul sum up; shifted = Add wide bias; y = Tanh shifted;
         mean = ReduceMean y [1] keepdims=0; pooled = MatMul mean head",
    )
}

fn inputs(random: &mut fastrand::Rng, len: usize) -> [(&'static str, Tensor); 2] {
    let ids = Tensor::from_vec(vec![1, len], (0..len).map(|_| random.i64(0..50)).collect());
    [("ids", ids), ("x", noise(&[1, len, 24], random.u64(..)))]
}

#[test]
fn mixed_batches_replay_shared_graphs() {
    let Some(pool) = pool() else { return };
    let program = encoder().import().unwrap();
    let (gpu, oracle) = (OnGpu::load(&pool, &program, &Options::default()), oracle(&program));
    let mut random = fastrand::Rng::with_seed(0);
    let count = |name| calls(name).map(|calls| calls.len());
    let mut warm = None;
    for turn in 0..160 {
        let lengths = Vec::from_iter((0..random.usize(5..=12)).map(|_| random.usize(1..30)));
        let batch = Vec::from_iter(lengths.iter().map(|&len| inputs(&mut random, len)));
        let requests = Vec::from_iter(batch.iter().map(|inputs| request(&gpu.model, inputs, &[]).unwrap()));
        for (answer, inputs) in gpu.run(&requests).into_iter().zip(&batch) {
            assert_close(&answer.unwrap(), &run(&oracle, inputs, &[]).unwrap(), 1e-4, &format!("{lengths:?}"));
        }
        if turn == 99 {
            warm = count("cuGraphLaunch").zip(count("cuGraphInstantiate"));
        }
    }
    if let Some((replays, captures)) = warm {
        assert!(count("cuGraphLaunch") >= Some(replays + 56) && count("cuGraphInstantiate") <= Some(captures + 4));
    }
}

#[test]
fn the_steps_after_a_size_that_depends_on_data_replay_shared_graphs() {
    let Some(pool) = pool() else { return };
    let source = Source::new("x:FP32[n,24] end:INT64[1]", "y").weights("up", &[24, 40]).weights("head", &[40, 40]);
    let source = source.ops(
        "wide = MatMul x up; all = Tanh wide; mean = ReduceMean all [0]; cut = Slice all [0] end [0];
         scores = MatMul cut head; y = Sub scores mean",
    );
    let program = source.import().unwrap();
    let (gpu, oracle) = (OnGpu::load(&pool, &program, &Options::default()), oracle(&program));
    let mut random = fastrand::Rng::with_seed(2);
    let counts = || ["cuGraphLaunch", "cuGraphInstantiate", "cuMemAlloc"].map(|name| Some(calls(name)?.len()));
    let mut warm = [None; 3];
    for turn in 0..80 {
        let feeds = |_| [("x", noise(&[20, 24], random.u64(..))), ("end", Tensor::vector(vec![random.i64(1..20)]))];
        let batch = Vec::from_iter((0..4).map(feeds));
        let requests = Vec::from_iter(batch.iter().map(|inputs| request(&gpu.model, inputs, &[]).unwrap()));
        for (answer, inputs) in gpu.run(&requests).into_iter().zip(&batch) {
            assert_close(&answer.unwrap(), &run(&oracle, inputs, &[]).unwrap(), 1e-4, &format!("turn {turn}"));
        }
        if turn == 59 {
            warm = counts();
        }
    }
    if let [Some(replays), Some(captures), allocations] = warm {
        // Each of the last twenty runs has two stages.
        let now = counts();
        assert!(now[0] >= Some(replays + 36) && now[1] <= Some(captures + 2), "{warm:?}, and then {now:?}");
        assert_eq!(now[2], allocations);
    }
}

#[test]
fn a_replay_fails_only_the_request_with_a_bad_index_and_prunes_each_to_its_own_outputs() {
    let Some(pool) = pool() else { return };
    let program = encoder().import().unwrap();
    let (gpu, oracle) = (OnGpu::load(&pool, &program, &Options::default()), oracle(&program));
    let mut random = fastrand::Rng::with_seed(1);
    // Long enough for the shapes to get a graph of their own.
    for turn in 0..36 {
        let mut batch = [7, 0, 20, 3].map(|len| inputs(&mut random, len));
        let (bad, outputs) = ([0, 2, 3][turn % 3], [&[][..], &["y"], if turn < 24 { &[] } else { &["y"] }, &[]]);
        batch[bad][0].1 = Tensor::from_vec(batch[bad][0].1.shape().to_vec(), vec![50i64; batch[bad][0].1.shape()[1]]);
        let requests = Vec::from_iter((0..4).map(|at| request(&gpu.model, &batch[at], outputs[at]).unwrap()));
        for (at, answer) in gpu.run(&requests).into_iter().enumerate() {
            match run(&oracle, &batch[at], outputs[at]) {
                Ok(expected) => assert_close(&answer.unwrap(), &expected, 1e-4, &format!("turn {turn}")),
                Err(_) => assert!(at == bad && answer.unwrap_err().message.contains("index 50 is out of range")),
            }
        }
    }
}
