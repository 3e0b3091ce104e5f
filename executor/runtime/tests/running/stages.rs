//! Runs that are bound again after steps whose sizes depend on data.

use std::sync::Arc;

use millrace_compiler::{Options, compile};
use millrace_cpu::CpuTarget;
use millrace_ir::{ErrorKind, Op, Result, Tensor, Text, Value, heap};
use millrace_runtime::{Backend, Kernel, Model, Plain, Prepared, Request, Workspace};
use millrace_testing::mock_device::MockDevice;
use millrace_testing::{Counting, MEMORY_LIMIT, Source, difference, floats, noise, request, run, run_batch};

/// Counts only the launches of the product with `w`.
#[derive(Default)]
struct Head(Counting);

impl Backend for Head {
    fn prepare(&self, op: &Op, operands: &[Option<&Value>]) -> Result<Option<Box<dyn Kernel>>> {
        let is_head = operands.iter().flatten().any(|it| it.constant.is_some() && it.fact.sizes() == Some(vec![4, 6]));
        if is_head { self.0.prepare(op, operands) } else { Ok(None) }
    }
}

fn with_head(source: Source) -> Source {
    source.weights("w", &[4, 6]).ops("y = MatMul rows w")
}

/// `is_kept` marks the rows of `x` that start above 0, and `count` is their number.
fn choosing(ops: &str) -> Source {
    let source = Source::new("x:FP32[n,4]", "y").ops(
        "first = Gather x #0 axis=1; is_kept = Greater first 0; ones = Cast is_kept to=INT64; count = ReduceSum ones",
    );
    source.ops(ops)
}

/// It has `kept` such rows, and two others.
fn rows(kept: usize, seed: u64) -> [(&'static str, Tensor); 1] {
    let mut elements = noise(&[kept + 2, 4], seed).data::<f32>().to_vec();
    for (row, elements) in elements.chunks_mut(4).enumerate() {
        elements[0] = elements[0].abs() * if (1..=kept).contains(&row) { 1.0 } else { -1.0 };
    }
    [("x", Tensor::from_vec(vec![kept + 2, 4], elements))]
}

fn alone(model: &Model, requests: &[Request]) -> Vec<Result<Vec<Tensor>>> {
    requests.chunks(1).flat_map(|request| run_batch(model, request)).collect()
}

fn kinds(answers: &[Result<Vec<Tensor>>]) -> Vec<Option<ErrorKind>> {
    answers.iter().map(|answer| answer.as_ref().err().map(|error| error.kind)).collect()
}

#[test]
fn a_product_after_a_late_step_is_one_launch_with_the_same_bits() {
    let growing = Source::new("turn going seen", "going more").ops("more = Concat seen x axis=0");
    let picking = Source::new("turn going", "going row").ops("row = Gather x turn");
    let cases = [
        choosing("at = NonZero is_kept; list = Reshape at [-1]; rows = Gather x list"),
        choosing("rows = Compress x is_kept axis=0"),
        choosing("rows,at = TopK x count axis=0"),
        choosing("rows = Slice x [0] count [0]"),
        choosing("size = Concat count [1] [1] axis=0; copies = Expand x size; rows = Reshape copies [-1,4]"),
        choosing(
            "boxes = Unsqueeze x [0]; scores = Reshape first [1,1,-1];
             picked = NonMaxSuppression boxes scores [9] 0.3 0; list = Gather picked #2 axis=1; rows = Gather x list",
        ),
        choosing("turns = Squeeze count; rows = Loop turns true x").block("body", growing),
        choosing("turns = Squeeze count; rows = Loop turns true").block("body", picking),
    ];
    for source in cases.map(with_head) {
        let (backend, feeds) = (Head::default(), [(3, 0), (7, 1), (0, 2), (3, 3), (1, 4)].map(|it| rows(it.0, it.1)));
        let (model, oracle) = (source.try_load(&backend).unwrap(), source.oracle().unwrap());
        let requests = feeds.each_ref().map(|feeds| request(&model, feeds, &[]).unwrap());
        let together = run_batch(&model, &requests);
        assert_eq!(backend.0.take_launches(), 1, "{}", source.0["ops"]);
        assert_eq!(together, alone(&model, &requests));
        for (answer, feeds) in together.into_iter().zip(&feeds) {
            assert_eq!(difference(&answer.unwrap(), &run(&oracle, feeds, &[]).unwrap()), None);
        }
    }
}

#[test]
fn texts_of_any_length_share_a_launch_after_their_tokeniser() {
    let source = Source::new("text:BYTES[n]", "y").weights("table", &[6, 4]).ops(
        "ids,mask = millrace.Tokenize text; words = Gather table ids; weights = Cast mask to=FP32;
         column = Unsqueeze weights [2]; rows = Mul words column",
    );
    let files = [("vocab.txt".to_owned(), "[UNK]\n[CLS]\n[SEP]\na\nb\n[PAD]".into())].into();
    let program = millrace_formats::import(with_head(source).0.to_string().into(), &files).unwrap();
    let (plan, backend) = (compile(&program, &Options::default(), &CpuTarget).unwrap(), Head::default());
    let model = Prepared::new(Arc::new(plan), &backend).unwrap().load_in_memory(&program).unwrap();
    let texts: [&[&'static [u8]]; 4] = [&[b"\xff"], &[b"a b a"], &[b"b", b"a a b b"], &[b""]];
    let requests = texts.map(|texts| {
        let texts = Tensor::vector(texts.iter().copied().map(Text::from_static).collect());
        request(&model, &[("text", texts)], &[]).unwrap()
    });
    let together = run_batch(&model, &requests);
    assert_eq!(backend.0.take_launches(), 1);
    let shapes = together.iter().map(|answer| Some(answer.as_ref().ok()?[0].shape().to_vec()));
    assert_eq!(Vec::from_iter(shapes), [None, Some(vec![1, 5, 6]), Some(vec![2, 6, 6]), Some(vec![1, 2, 6])]);
    assert_eq!(together, alone(&model, &requests));
}

#[test]
fn a_request_that_fails_in_a_later_stage_fails_alone() {
    let source = Source::new("size:INT64[1] at:INT64[]", "y").weights("seed", &[1]).ops(
        "filled = Expand seed size; table = Reshape filled [-1,4]; row = Gather table at; rows = Unsqueeze row [0]",
    );
    let model = with_head(source).load();
    // These fail in sizing the late step, in admitting it, in binding what follows, and in running that.
    let cases = [(8, 1), (-1, 0), (1 << 40, 0), (12, 2), (7, 0), (8, 2), (4, 0)];
    let requests = cases.map(|(size, at): (i64, i64)| {
        request(&model, &[("size", Tensor::vector(vec![size])), ("at", Tensor::scalar(at))], &[]).unwrap()
    });
    let (together, failed) = (run_batch(&model, &requests), Some(ErrorKind::ExecutionFailed));
    assert_eq!(kinds(&together), [None, failed, Some(ErrorKind::TooLarge), None, failed, failed, None]);
    for (position, node) in [(1, "'filled'"), (2, "'filled'"), (4, "'table'"), (5, "'row'")] {
        let error = together[position].clone().unwrap_err();
        assert!(error.message.contains(node), "{error}");
    }
    let answered = |answers: Vec<Result<_>>| Vec::from_iter(answers.into_iter().flatten());
    assert_eq!(answered(together), answered(alone(&model, &requests)));
}

#[test]
fn requests_that_are_pruned_to_other_stages_share_a_batch() {
    let source = Source::new("x:FP32[n,4]", "kept once y").weights("v", &[4, 4]).ops(
        "h = MatMul x v; first = Gather x #0 axis=1; is_kept = Greater first 0; kept = Compress h is_kept axis=0;
         once = Unique first; rows = Tanh h",
    );
    let (source, backend) = (with_head(source), Head::default());
    let (model, oracle) = (source.try_load(&backend).unwrap(), source.oracle().unwrap());
    let wanted: [&[&str]; 5] = [&["y"], &["kept", "y"], &["once", "y"], &[], &["kept"]];
    let requests = Vec::from_iter((0..5).map(|at| request(&model, &rows(at, 1), wanted[at]).unwrap()));
    let together = run_batch(&model, &requests);
    assert_eq!(backend.0.take_launches(), 1);
    for (at, answer) in together.iter().enumerate() {
        assert_eq!(difference(answer.as_ref().unwrap(), &run(&oracle, &rows(at, 1), wanted[at]).unwrap()), None);
    }
    assert_eq!(together, alone(&model, &requests));
}

#[test]
fn a_cached_binding_is_used_only_for_the_same_sizes_from_before_its_stage() {
    let source = Source::new("x:FP32[n] other:FP32[m]", "y")
        .ops("once = Unique x; size = Shape other; wide = Concat once other axis=0; y = Slice wide [0] size");
    let (model, oracle) = (source.load(), source.oracle().unwrap());
    let cases: [(&[f32], usize); 5] = [(&[1., 2.], 3), (&[1., 2.], 4), (&[1., 1.], 4), (&[2., 1., 2.], 3), (&[5.], 0)];
    for (x, len) in [cases, cases].concat() {
        let feeds = [("x", floats(x)), ("other", noise(&[len], 0))];
        assert_eq!(run(&model, &feeds, &[]), run(&oracle, &feeds, &[]));
    }
}

#[test]
fn bindings_are_cached_and_grow_only_with_the_program() {
    let kept_for = |steps: usize| {
        let ops = (0..steps).map(|at| format!("u{at} = Unique v{at}; v{} = Sub u{at} v0;", at + 1));
        let model = Source::new("v0:FP32[1]", &format!("v{steps}")).ops(&ops.collect::<String>()).load();
        let requests = [request(&model, &[("v0", floats(&[1.0]))], &[]).unwrap()];
        let once = || assert_eq!(run_batch(&model, &requests), [Ok(vec![floats(&[1.0 - steps as f32])])]);
        let (((), cold_peak), kept) = heap::measure(|| heap::measure_peak(once));
        let (((), warm_peak), more) = heap::measure(|| heap::measure_peak(once));
        // A binding that was made again would be held until the run ends.
        assert!(!cfg!(debug_assertions) || warm_peak + kept / 2 < cold_peak, "{kept}, {cold_peak} and {warm_peak}");
        assert_eq!(more, 0);
        kept
    };
    assert!(kept_for(400) < 5 * kept_for(100));
}

#[test]
fn a_stage_gives_its_memory_back_but_for_what_later_ones_read() {
    const LARGE: usize = MEMORY_LIMIT / 16;
    let len = LARGE / size_of::<f32>();
    let fits = |last_reads: &str, limit: usize| {
        let source = Source::new("x:FP32[1] len:INT64[1]", "y").ops(&format!(
            "a = Expand x len; end = Slice a [-1] [{len}]; u = Unique end;
             b = Expand u len; start = Slice b [0] [1]; v = Unique start;
             at = Cast v to=INT64; y = Gather {last_reads} at"
        ));
        let (model, mut workspace) = (source.load(), Workspace::new(limit));
        let requests = [request(&model, &[("x", floats(&[0.0])), ("len", Tensor::vector(vec![len as i64]))], &[])];
        let requests = requests.map(Result::unwrap);
        // A second run would find less room if the first had kept any.
        [(); 2].map(|()| {
            let mut fits = false;
            model.run(&mut workspace, &requests, &mut |_, answer| fits = answer.is_ok());
            fits
        })
    };
    assert_eq!(fits("x", 3 * LARGE / 2), [true; 2]);
    assert_eq!(fits("a", 3 * LARGE / 2), [false; 2]);
    assert_eq!(fits("a", 5 * LARGE / 2), [true; 2]);
}

#[test]
fn a_device_replays_each_stage_whose_own_sizes_repeat() {
    let source = Source::new("x:FP32[n,4] is_kept:BOOL[n]", "y").weights("v", &[4, 4]).weights("w", &[4, 4]).ops(
        "h = MatMul x v; a = Abs h; kept = Compress a is_kept axis=0; p = MatMul kept w; first = Slice h [0] [1] [0];
         y = Sub p first",
    );
    let (device, oracle) = (MockDevice::load(&source, &Plain), source.oracle().unwrap());
    let launches = [[1, 2], [1, 2], [2, 2], [1, 2]].iter().zip(0..).map(|(counts, seed)| {
        let batch = counts.map(|count| {
            let is_kept = Tensor::from_bools(vec![3], (0..3).map(|row| (row + seed) % 3 < count));
            [("x", noise(&[3, 4], seed + 10 * count)), ("is_kept", is_kept)]
        });
        let answers = device.run(&batch.each_ref().map(|feeds| request(&device.model, feeds, &[]).unwrap()));
        for (answer, feeds) in answers.into_iter().zip(&batch) {
            assert_eq!(difference(&answer.unwrap(), &run(&oracle, feeds, &[]).unwrap()), None);
        }
        device.launches.take()
    });
    let launches = Vec::from_iter(launches);
    assert_eq!(launches[1].len() + launches[3].len(), 0, "{launches:?}");
    // New counts launch only the second stage, whose product is one call for both requests.
    assert!(launches[2].len() < launches[0].len() && launches[2].contains(&1), "{launches:?}");
}

#[test]
fn a_later_stage_that_does_not_fit_on_the_device_fails_its_batch_and_leaks_nothing() {
    let source = Source::new("x:FP32[1] size:INT64[1]", "y").ops("h = Neg x; wide = Expand h size; y = Sub wide h");
    let mut device = MockDevice::load(&source, &Plain);
    device.limit = 4096;
    let kinds_of = |sizes: &[i64]| {
        let feeds = |&size| [("x", floats(&[1.0])), ("size", Tensor::vector(vec![size]))];
        kinds(&device.run(&Vec::from_iter(sizes.iter().map(|it| request(&device.model, &feeds(it), &[]).unwrap()))))
    };
    assert_eq!(kinds_of(&[300, 300]), [Some(ErrorKind::TooLarge); 2]);
    assert_eq!(kinds_of(&[300]), [None]);
}
