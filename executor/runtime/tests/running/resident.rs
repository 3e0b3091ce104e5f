//! Values that stay between runs.

use std::sync::Arc;

use millrace_compiler::{Options, compile};
use millrace_cpu::{Cpu, CpuTarget};
use millrace_ir::step::{self, PAGE_TOKENS};
use millrace_ir::{Axis, DType, ErrorKind, Plan, Program, Result, Tensor, TensorSpec};
use millrace_ops::composite::draw_program;
use millrace_ops::fused::{PagedAttention, Span};
use millrace_runtime::{Backend, Model, Plain, Prepared, Request, Resident, Workspace, poison};
use millrace_testing::{MEMORY_LIMIT, Source, request, run_batch};

const DEPTH: usize = 32;

/// Layers that each give the mean of `x` over a sequence so far. Only the first is read.
fn program(numbers: &[usize]) -> Program {
    let shape = Some(vec![Axis::Named(step::TOKENS.into()), Axis::Fixed(DEPTH)]);
    let mut inputs = step::inputs()[..4].to_vec();
    inputs[0] = TensorSpec { name: "x".into(), dtype: DType::F32, shape, default: None };
    let drawn = draw_program(inputs, |trace| {
        let operands = [0, 0, 0, 1, 2, 3].map(|index| trace.optional(index));
        let layer = |&resident| {
            let (depth, value_depth) = (DEPTH, DEPTH);
            let mean = PagedAttention {
                resident,
                heads: 1,
                key_heads: 1,
                depth,
                value_depth,
                scale: 0.0,
                reach: None,
                span: Span::ALL,
                has_half_cache: false,
            };
            trace.apply(mean.op(), operands)
        };
        let layers = numbers.iter().map(layer).collect::<Result<Vec<_>, _>>()?;
        Ok(vec![("mean", layers[0]), ("twice", trace.operand(0)?.with_number("Mul", 2)?)])
    });
    drawn.unwrap()
}

fn load(numbers: &[usize], backend: &dyn Backend) -> Model {
    let program = program(numbers);
    let plan = Plan::from_bytes(&compile(&program, &Options::default(), &CpuTarget).unwrap().to_bytes()).unwrap();
    Prepared::new(Arc::new(plan), backend).unwrap().load_in_memory(&program).unwrap()
}

fn cache(model: &Model, pages: usize) -> Arc<Resident> {
    Arc::new(Resident::new(&model.plan().outline(), pages).unwrap())
}

/// For one token, all of whose elements are `x`.
fn token(model: &Model, x: f32, [position, sequence, page]: [i64; 3], output: &str) -> Request {
    let inputs = [
        ("x", Tensor::from_vec(vec![1, DEPTH], vec![x; DEPTH])),
        (step::POSITIONS, Tensor::vector(vec![position])),
        (step::SEQUENCES, Tensor::vector(vec![sequence])),
        (step::PAGES, Tensor::from_vec(vec![1, 1], vec![page])),
    ];
    request(model, &inputs, &[output]).unwrap()
}

fn answer(model: &Model, cache: &Arc<Resident>, request: Request) -> Result<f32> {
    Ok(run_batch(model, &[request.with_resident(cache.clone())?]).remove(0)?[0].data()[0])
}

fn mean(model: &Model, cache: &Arc<Resident>, x: f32, position: i64, page: i64) -> f32 {
    answer(model, cache, token(model, x, [position, 0, page], "mean")).unwrap()
}

#[test]
fn a_page_keeps_what_was_written_until_it_is_released() {
    let model = load(&[0], &Plain);
    let cache = cache(&model, 3);
    assert_eq!(mean(&model, &cache, 2.0, 0, 1), 2.0);
    assert_eq!([0; 2].map(|_| mean(&model, &cache, 4.0, 1, 1)), [3.0; 2]);
    assert_eq!([(2.0, 0), (4.0, 1)].map(|(value, position)| mean(&model, &cache, value, position, 2)), [2.0, 3.0]);
    [1, 1, 0, 99].into_iter().for_each(|page| cache.release(page));
    assert_eq!(mean(&model, &cache, 9.0, 2, 2), 5.0);
    let forgotten = mean(&model, &cache, 9.0, 2, 1);
    assert!(if poison::IS_ON { forgotten.is_nan() } else { forgotten == 3.0 });
}

#[test]
fn a_step_that_writes_runs_only_for_the_outputs_that_need_it() {
    let (model, reader) = (load(&[0, 1], &Plain), load(&[1, 0], &Plain));
    assert_eq!(model.plan().outline().page_bytes(), Some(2 * 2 * DEPTH * PAGE_TOKENS * size_of::<f32>()));
    let cache = cache(&model, 1);
    assert_eq!([(&model, 2.0), (&reader, 6.0)].map(|(model, x)| mean(model, &cache, x, 0, 0)), [2.0, 6.0]);
    assert_eq!(answer(&model, &cache, token(&model, 9.0, [0; 3], "twice")), Ok(18.0));
    assert_eq!([&model, &reader].map(|model| mean(model, &cache, 4.0, 1, 0)), [3.0, 5.0]);
    let x = Tensor::from_vec(vec![1, DEPTH], vec![0f32; DEPTH]);
    assert!(request(&model, &[("x", x.clone())], &["twice"]).is_ok());
    assert!(request(&model, &[("x", x)], &["mean"]).is_err_and(|error| error.message.contains("is missing")));
}

#[test]
fn bad_indices_and_caches_are_refused() {
    for backend in [&Plain as &dyn Backend, &Cpu::new(2)] {
        let model = load(&[0], backend);
        let own = cache(&model, 2);
        for (place, words) in [
            ([-1, 0, 0], "position -1"),
            ([PAGE_TOKENS as i64, 0, 0], "position 16"),
            ([0, 1, 0], "sequence 1"),
            ([0, i64::MIN, 0], "sequence -"),
            ([0, 0, 2], "page 2"),
            ([0, 0, -1], "page -1"),
        ] {
            let error = answer(&model, &own, token(&model, 1.0, place, "mean")).unwrap_err();
            assert!(error.kind == ErrorKind::InvalidRequest && error.message.contains(words), "{error}");
        }
        let (first, other) = (|| token(&model, 1.0, [0; 3], "mean"), cache(&load(&[0, 1], backend), 2));
        assert!(run_batch(&model, &[first()]).remove(0).unwrap_err().message.contains("has no cache"));
        assert!(answer(&model, &other, first()).unwrap_err().message.contains("another plan"));
        assert_eq!(answer(&model, &own, first()), Ok(1.0));
        assert!([0, usize::MAX].iter().all(|&pages| Resident::new(model.plan(), pages).is_err()));
    }
    let ordinary = Source::new("x:FP32[n]", "y").ops("y = Neg x").load();
    assert!(ordinary.plan().page_bytes().is_none() && Resident::new(ordinary.plan(), 1).is_err());
    for numbers in [[0, 0], [0, 2]] {
        assert!(
            compile(&program(&numbers), &Options::default(), &CpuTarget).unwrap_err().message.contains("of its own")
        );
    }
}

#[test]
fn a_step_that_pauses_makes_nobody_wait() {
    const TOKENS: usize = 160;
    let model = Arc::new(load(&[0], &Plain));
    let cache = cache(&model, 11);
    mean(&model, &cache, 2.0, 0, 10);
    let inputs = [
        ("x", Tensor::from_vec(vec![TOKENS, DEPTH], vec![1f32; TOKENS * DEPTH])),
        (step::POSITIONS, Tensor::vector((0..TOKENS as i64).collect())),
        (step::SEQUENCES, Tensor::vector(vec![0i64; TOKENS])),
        (step::PAGES, Tensor::from_vec(vec![1, 10], (0..10i64).collect())),
    ];
    let long = request(&model, &inputs, &["mean"]).unwrap().with_resident(cache.clone()).unwrap();
    let (mut workspace, (refusals, refused)) = (Workspace::new(MEMORY_LIMIT), std::sync::mpsc::channel());
    let (other, shared) = (model.clone(), cache.clone());
    workspace.set_pause(Some(Box::new(move || {
        let Err(error) = answer(&other, &shared, token(&other, 4.0, [1, 0, 10], "mean")) else { return Ok(()) };
        shared.release(10);
        refusals.send(error.clone()).unwrap();
        Err(error)
    })));
    model.run(&mut workspace, &[long], &mut |_, outcome| assert!(outcome.is_err()));
    assert!(refused.try_recv().unwrap().message.contains("another run is using the cache"));
    // The failed step gave the cache back, and the release then took effect.
    assert_ne!(mean(&model, &cache, 4.0, 1, 10), 3.0);
}

#[cfg(target_os = "linux")]
#[test]
fn only_pages_in_use_take_memory() {
    const PAGES: usize = 5_000_011;
    let model = load(&[0, 1], &Plain);
    let (cache, page_kib) = (cache(&model, PAGES), model.plan().page_bytes().unwrap() >> 10);
    // The cache is by far the process's largest mapping.
    let resident_kib = || {
        let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let field = |name| maps.lines().filter_map(move |line| line.strip_prefix(name)?.split_whitespace().next());
        let kib = |text: &str| text.parse::<usize>().unwrap();
        field("Size:").map(kib).zip(field("Rss:").map(kib)).max().unwrap().1
    };
    let pages = (0..200).map(|page| page * 1000);
    pages.clone().for_each(|page| assert_eq!(mean(&model, &cache, 1.0, 0, page as i64), 1.0));
    // The system may join the mapping to another test's small cache, and its pages may be larger than 4 KiB.
    assert!((200 * page_kib..=210 * page_kib.max(64)).contains(&resident_kib()));
    pages.for_each(|page| cache.release(page));
    assert!(resident_kib() < 100 * page_kib);
}
