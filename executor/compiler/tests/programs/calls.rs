//! Programs that call others, against their callees evaluated plainly and alone.

use std::sync::Arc;

use bytes::Bytes;
use millrace_compiler::{Options, Quantize, compile};
use millrace_cpu::{Cpu, CpuTarget};
use millrace_formats::{Callee, splice};
use millrace_ir::{DType, Program, Result, Tensor};
use millrace_ops::fused::cast;
use millrace_runtime::{Model, Prepared};
use millrace_testing::group::Ranks;
use millrace_testing::{Source, difference, explained, floats, noise, request, run, run_batch};

use crate::quantize::bits;

fn callee(model: &str, source: &Source) -> Callee {
    Callee { model: model.into(), version: 1, program: source.import().unwrap(), ..Callee::default() }
}

fn spliced(source: &Source, callees: &[&Callee]) -> Result<Program> {
    let mut program = source.import()?;
    splice(&mut program, callees).map(|()| program)
}

fn prepare(program: &Program, quantize: Quantize) -> Result<Prepared> {
    let plan = compile(program, &Options { quantize, ..Options::default() }, &CpuTarget)?;
    Prepared::new(Arc::new(plan), &Cpu::new(1))
}

fn load(source: &Source, callees: &[&Callee]) -> Result<Model> {
    let program = spliced(source, callees)?;
    prepare(&program, Quantize::None)?.load_in_memory(&program)
}

fn plainly(source: &Source, inputs: &[(&str, Tensor)]) -> Vec<Tensor> {
    run(&source.oracle().unwrap(), inputs, &[]).unwrap()
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T>, words: &str) {
    let message = outcome.err().map_or("no error".into(), |error| error.message);
    assert!(message.contains(words), "{message}");
}

#[test]
fn any_chain_of_calls_has_the_steps_and_the_answer_of_the_whole() {
    let pieces = [
        "Y = MatMul X W",
        "Y = Relu X",
        "Y = Add X B",
        "T = MatMul X W; Y = Add T X",
        "Y = Softmax X",
        "T = Sigmoid X; Y = Mul T X",
        "Y = LayerNormalization X B",
        "Y = Identity X",
    ];
    let written = |piece: &str, at: usize, source: Source| {
        let names = [("X", format!("v{at}")), ("Y", format!("v{}", at + 1)), ("T", format!("t{at}"))];
        let names = names.into_iter().chain([("W", format!("w{at}")), ("B", format!("b{at}"))]);
        let ops = names.fold(format!("{piece} "), |ops, (word, name)| {
            ops.replace(&format!("{word} "), &format!("{name} ")).replace(&format!("{word};"), &format!("{name};"))
        });
        source.weights(&format!("w{at}"), &[24, 24]).weights(&format!("b{at}"), &[24]).ops(&ops)
    };
    for seed in 0..40 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let empty = Source::new("v0:FP32[rows,24]", "v4");
        let (mut whole, mut pipeline, mut callees) = (empty.clone(), empty, Vec::new());
        for at in 0..4 {
            let (piece, next) = (rng.choice(pieces).unwrap(), at + 1);
            whole = written(piece, at, whole);
            let alone = written(piece, at, Source::new(&format!("v{at}:FP32[n,24]"), &format!("v{next}")));
            callees.push(callee(&format!("m{at}"), &alone));
            pipeline = match rng.u8(..4) {
                0 => written(piece, at, pipeline),
                _ => pipeline.ops(&format!("v{next} = millrace.Call v{at} model=m{at}")),
            };
        }
        let (model, inputs) = (load(&pipeline, &Vec::from_iter(&callees)).unwrap(), [("v0", noise(&[3, 24], seed))]);
        assert_eq!(difference(&run(&model, &inputs, &[]).unwrap(), &plainly(&whole, &inputs)), None, "{seed}");
        let ops = |model: &Model| Vec::from_iter(model.plan().root.steps.iter().map(|it| (it.op.clone(), it.row_axes)));
        assert_eq!(ops(&model), ops(&whole.load()), "{seed}");
    }
}

#[test]
fn a_fused_step_names_each_model_that_it_is_from() {
    let product = callee("product", &Source::new("x:FP32[n,8]", "y").weights("w", &[8, 8]).ops("y = MatMul x w"));
    let mut outer =
        callee("outer", &Source::new("x:FP32[n,8]", "y").ops("p = millrace.Call x model=product; y = Add p x"));
    splice(&mut outer.program, &[&product]).unwrap();
    let source = Source::new("x:FP32[rows,8]", "y").ops("h = millrace.Call x model=outer; y = Relu h");
    let [step] = &explained(&load(&source, &[&outer]).unwrap()).steps[..] else { panic!("not one step") };
    assert_eq!(step.nodes, ["h/p/y", "h/y", "y"]);
    assert_eq!(step.models, [Some(("product".into(), 1)), Some(("outer".into(), 1)), None]);
}

#[test]
fn calls_run_inside_blocks_and_may_have_blocks() {
    let choosing = Source::new("x:FP32[n] c:BOOL[]", "y").weights("k", &[1]).ops("y = If c");
    let choosing = choosing
        .block("then_branch", Source::new("", "a").ops("a = Mul x k"))
        .block("else_branch", Source::new("", "b").ops("b = Add x 3"));
    let body = Source::new("i go h", "go next").ops("odd = Equal i #1; next = millrace.Call h odd model=m");
    let source = Source::new("x:FP32[n]", "y").ops("y = Loop #3 true x").block("body", body);
    let once = |x, c| plainly(&choosing, &[("x", x), ("c", Tensor::from_bools(Vec::new(), [c]))]).remove(0);
    let expected = [false, true, false].into_iter().fold(floats(&[1.0, 2.0]), once);
    let model = load(&source, &[&callee("m", &choosing)]).unwrap();
    assert_eq!(difference(&run(&model, &[("x", floats(&[1.0, 2.0]))], &[]).unwrap(), &[expected]), None);
}

#[test]
fn a_call_that_does_not_fit_is_refused_by_name() {
    let add = callee("add", &Source::new("a:FP32[n,2] b:FP32[n,2]", "y").ops("y = Add a b"));
    let cases = [
        ("y = millrace.Call x model=add", "input 'b' is missing"),
        ("y = millrace.Call x x x model=add", "the call has 3 inputs, but the model has 2: 'a', 'b'"),
        ("y,z = millrace.Call x x model=add", "the call has 2 outputs, but the model has 1"),
        (r#"y = millrace.Call x x model=add inputs=["a","c"]"#, "the model has no input 'c'; it has 'a', 'b'"),
        (r#"y = millrace.Call x x model=add inputs=["a","a"]"#, "input 'a' is named twice"),
        (r#"y = millrace.Call x x model=add inputs=["a"]"#, "its attribute 'inputs' names 1"),
        (r#"y = millrace.Call x x model=add outputs=["z"]"#, "the model has no output 'z'"),
        ("y = millrace.Call x whole model=add", "input 'b' is INT64, but the model takes FP32"),
        ("y = millrace.Call x half model=add", "input 'b' is FP16, but the model takes FP32"),
        ("y = millrace.Call flat x model=add", "input 'a' has shape [2], but the model takes [n, 2]"),
        (
            "y = millrace.Call x row model=add",
            "input 'b' has shape [1, 2], but the model takes [n, 2], where axis 0 must be 3",
        ),
    ];
    let source = Source::new("x:FP32[3,2] row:FP32[1,2] flat:FP32[2] whole:INT64[3,2] half:FP16[3,2]", "y");
    for (ops, words) in cases {
        assert_refused(load(&source.clone().ops(ops), &[&add]), words);
        assert_refused(load(&source.clone().ops(ops), &[&add]), r#"model "add" version 1"#);
    }
    for (attributes, words) in
        [("", "needs attribute 'model'"), ("model=add version=0", "at least 1"), ("model=add v=1", "no attribute 'v'")]
    {
        assert_refused(load(&source.clone().ops(&format!("y = millrace.Call x x {attributes}")), &[&add]), words);
    }
}

#[test]
fn sizes_that_cannot_be_proved_are_checked_for_each_request() {
    let add = callee("add", &Source::new("a:FP32[n,2] b:FP32[n,2]", "y").ops("y = Add a b"));
    let source = Source::new("p:FP32[i,j] q:FP32[k,2] r:FP32[m,2]", "y z");
    let model = load(&source.ops("y = millrace.Call p q model=add; z = millrace.Call r r model=add"), &[&add]).unwrap();
    let inputs = |p: [usize; 2], q| [("p", noise(&p, 1)), ("q", noise(&[q, 2], 2)), ("r", noise(&[5, 2], 3))];
    // Each of the bad ones would broadcast.
    let requests =
        [inputs([3, 2], 3), inputs([3, 1], 3), inputs([3, 2], 1)].map(|it| request(&model, &it, &[]).unwrap());
    let [good, narrow, short] = run_batch(&model, &requests).try_into().unwrap();
    assert_eq!(good.unwrap().iter().map(Tensor::shape).collect::<Vec<_>>(), [[3, 2], [5, 2]]);
    assert_refused(narrow, "input 'a' has shape [3, 1], but the model takes [n, 2]");
    assert_refused(short.clone(), "input 'b' has shape [1, 2]");
    assert_refused(short, r#"model "add" version 1"#);
}

#[test]
fn an_operand_of_any_rank_takes_the_shape_that_its_callee_declares() {
    let (layers, mut source) = (two_layers(), Source::new("x:FP32[]", "y").ops("y = millrace.Call x model=m"));
    source.0["inputs"][0].as_object_mut().unwrap().remove("shape");
    let model = load(&source, &[&callee("m", &layers)]).unwrap();
    let steps = |model: &Model| Vec::from_iter(explained(model).steps.into_iter().map(|it| (it.op, it.merged)));
    assert_eq!(steps(&model), steps(&layers.load()));

    let inputs = [&[3, 64][..], &[1, 64], &[1, 1, 64]].map(|shape| [("x", noise(shape, 1))]);
    let requests = inputs.each_ref().map(|it| request(&model, it, &[]).unwrap());
    let [three, one, deep] = run_batch(&model, &requests).try_into().unwrap();
    assert_eq!(difference(&three.unwrap(), &plainly(&layers, &inputs[0])), None);
    assert_eq!(difference(&one.unwrap(), &plainly(&layers, &inputs[1])), None);
    assert_refused(deep, "input 'x' has shape [1, 1, 64], but the model takes [n, 64]");
}

#[test]
fn pruning_crosses_the_border_and_keeps_the_checks_that_matter() {
    let three = Source::new("a:FP32[n] b:FP32[n]", "p q sum").ops("p = Neg a; q = Abs b; sum = Add a b");
    let three = callee("m", &three);
    let model =
        load(&Source::new("a:FP32[i] b:FP32[j]", "p q s").ops("p,q,s = millrace.Call a b model=m"), &[&three]).unwrap();
    assert_eq!(run(&model, &[("b", floats(&[-2.0]))], &["q"]).unwrap(), [floats(&[2.0])]);
    assert_eq!(run(&model, &[("a", floats(&[1.0])), ("b", floats(&[2.0]))], &["s"]).unwrap(), [floats(&[3.0])]);
    let unequal = [("a", floats(&[1.0, 2.0])), ("b", floats(&[2.0]))];
    assert_refused(run(&model, &unequal, &["s"]), "'n' of inputs 'a' and 'b' must be one size, but is 2 and 1");

    let source = Source::new("x:FP32[n]", "y").ops(r#"y = millrace.Call x model=m inputs=["b"] outputs=["q"]"#);
    assert_eq!(explained(&load(&source, &[&three]).unwrap()).steps.len(), 1);
}

#[test]
fn a_call_may_name_what_it_leaves_out_at_the_end() {
    let both = callee("m", &Source::new("a:FP32[n] b:FP32[n]", "p q").ops("p = Neg a; q = Abs b"));
    let calls = [
        r#"y = millrace.Call x _ model=m inputs=["b","a"] outputs=["q"]"#,
        r#"y, = millrace.Call x x model=m outputs=["q","p"]"#,
    ];
    for ops in calls {
        let model = load(&Source::new("x:FP32[n]", "y").ops(ops), &[&both]).unwrap();
        assert_eq!(run(&model, &[("x", floats(&[2.0]))], &[]).unwrap(), [floats(&[2.0])], "{ops}");
    }
}

#[test]
fn defaults_and_reshapes_are_as_a_client_finds_them() {
    let masked = Source::new("ids:INT64[b,s] mask:INT64[b,s]", "y").ops("y = Mul ids mask");
    let mut masked = callee("m", &masked);
    masked.program.inputs[1].default = Some(3);
    masked.reshape_inputs.insert("ids".into(), [vec![-1, 2, 2], vec![-1, 4]]);
    masked.reshape_outputs.insert("y".into(), [vec![-1, 4], vec![-1, 1, 4]]);
    let model = load(&Source::new("x:INT64[n,i,j]", "y").ops("y = millrace.Call x model=m"), &[&masked]).unwrap();
    let x = |shape: &[usize]| [("x", Tensor::from_vec(shape.to_vec(), vec![1i64, 2, 3, 4]))];
    assert_eq!(run(&model, &x(&[1, 2, 2]), &[]).unwrap(), [Tensor::from_vec(vec![1, 1, 4], vec![3i64, 6, 9, 12])]);
    assert_refused(run(&model, &x(&[1, 4, 1]), &[]), "input 'ids' has shape [1, 4, 1], but the model takes [-1, 2, 2]");
}

#[test]
fn sixteen_bits_cross_the_border_as_they_do_any_edge() {
    let source = |ops| Source::new("x:FP16[n,4]", "y").ops(ops);
    let [exp, tanh] = [("exp", "y = Exp x"), ("tanh", "y = Tanh x")].map(|(name, ops)| callee(name, &source(ops)));
    let model = load(&source("h = millrace.Call x model=exp; y = millrace.Call h model=tanh"), &[&exp, &tanh]).unwrap();
    let (whole, inputs) =
        (source("h = Exp x; y = Tanh h").load(), [("x", cast(noise(&[2, 4], 1).view(), DType::F16).unwrap())]);
    assert_eq!(run(&model, &inputs, &[]), run(&whole, &inputs, &[]));
    assert_eq!(model.plan().root.steps.len(), whole.plan().root.steps.len());
}

fn two_layers() -> Source {
    let source = Source::new("x:FP32[n,64]", "y").weights("u", &[64, 64]).weights("v", &[64, 64]);
    source.ops("h = MatMul x u; r = Relu h; y = MatMul r v")
}

#[test]
fn a_callee_is_quantised_as_it_is_alone_and_nothing_else_is() {
    let (exact, narrow) = (callee("exact", &two_layers()), callee("narrow", &two_layers()));
    let narrow = Callee { quantize: Quantize::Int4, ..narrow };
    let alone = |callee: &Callee, x: Tensor| {
        let model = prepare(&callee.program, callee.quantize).unwrap().load_in_memory(&callee.program).unwrap();
        run(&model, &[("x", x)], &[]).unwrap().remove(0)
    };
    let ops = "a = millrace.Call x model=narrow; b = millrace.Call a model=narrow; y = millrace.Call b model=exact";
    let model = load(&Source::new("x:FP32[n,64]", "y").ops(ops), &[&exact, &narrow]).unwrap();
    let x = noise(&[3, 64], 1);
    assert_ne!(alone(&exact, x.clone()), alone(&narrow, x.clone()));
    let expected = [&narrow, &narrow, &exact].into_iter().fold(x.clone(), |x, callee| alone(callee, x));
    assert_eq!(run(&model, &[("x", x)], &[]).unwrap(), [expected]);
}

#[test]
fn a_selection_that_moves_into_a_callee_leaves_its_encodings_as_they_are() {
    let source = Source::new("x:FP32[b,n,64]", "y").weights("u", &[64, 64]).weights("v", &[64, 64]);
    let source = source.ops("h = MatMul x u; t = Softmax h; y = MatMul t v");
    let (narrow, x) =
        (Callee { quantize: Quantize::Int4, ..callee("narrow", &source) }, [("x", noise(&[1, 3, 64], 1))]);
    let alone = prepare(&narrow.program, narrow.quantize).unwrap().load_in_memory(&narrow.program).unwrap();
    let caller = Source::new("x:FP32[b,n,64]", "y").ops("a = millrace.Call x model=narrow; y = Gather a #0 axis=1");
    let [whole, first] = [alone, load(&caller, &[&narrow]).unwrap()].map(|it| run(&it, &x, &[]).unwrap().remove(0));
    assert_eq!(first.data::<f32>(), &whole.data::<f32>()[..64]);
}

#[test]
fn a_callee_that_picks_rows_of_its_input_is_quantised_as_it_is_alone() {
    let source = Source::new("x:FP32[n,64]", "y").weights("u", &[64, 64]).weights("v", &[64, 64]);
    let source = source.ops("h = MatMul x u; best = ArgMax h keepdims=0; rows = Gather x best; y = MatMul rows v");
    let narrow = Callee { quantize: Quantize::Int4, ..callee("narrow", &source) };
    let alone = prepare(&narrow.program, narrow.quantize).unwrap().load_in_memory(&narrow.program).unwrap();
    let called = load(&Source::new("x:FP32[n,64]", "y").ops("y = millrace.Call x model=narrow"), &[&narrow]).unwrap();
    assert_eq!([bits(alone.plan()), bits(called.plan())], [[4, 8]; 2]);
}

#[test]
fn a_product_in_one_callee_is_sharded_with_one_in_the_next() {
    let layer = |name: &str, shape: [usize; 2]| {
        let source = Source::new(&format!("x:FP32[n,{}]", shape[0]), "y").weights(name, &shape);
        callee(name, &source.ops(&format!("y = MatMul x {name}")))
    };
    let source = Source::new("x:FP32[n,16]", "y");
    let pipeline = source.clone().ops("h = millrace.Call x model=up; r = Relu h; y = millrace.Call r model=down");
    let whole = source
        .weights("up", &[16, 64])
        .weights("down", &[64, 16])
        .ops("h = MatMul x up; r = Relu h; y = MatMul r down");
    let programs = [spliced(&pipeline, &[&layer("up", [16, 64]), &layer("down", [64, 16])]), whole.import()];
    let inputs = [("x", noise(&[2, 16], 1))];
    let [called, written] =
        programs.map(|it| Ranks::load(&it.unwrap(), 2, &Options::default()).unwrap().run(&inputs, &[]));
    assert_eq!((called.1.len(), &called), (1, &written));
}

#[test]
fn a_caller_packs_only_the_weights_that_its_callee_lacks() {
    let layers = callee("m", &two_layers());
    let source = Source::new("x:FP32[n,64]", "y").weights("own", &[64, 64]);
    let source = source.ops("a = millrace.Call x model=m; b = MatMul a own; y = millrace.Call b model=m");
    let program = spliced(&source, &[&layers]).unwrap();
    let pack = |prepared: &Prepared, program: &Program| {
        let mut memory = memmap2::MmapMut::map_anon(prepared.weights_len()).unwrap();
        prepared.pack_weights(program, &mut memory, None).unwrap();
        Bytes::from_owner(memory)
    };
    let (lender, mut borrower) =
        (prepare(&layers.program, Quantize::None).unwrap(), prepare(&program, Quantize::None).unwrap());
    let (whole_len, whole_key) = (borrower.weights_len(), borrower.weights_key().to_owned());
    assert!(!borrower.borrow_weights(&prepare(&layers.program, Quantize::Int8).unwrap()));
    assert!(borrower.borrow_weights(&lender) && !borrower.borrow_weights(&lender));
    assert_eq!([3 * borrower.weights_len(), 3 * lender.weights_len()], [whole_len, 2 * whole_len]);
    assert_ne!(borrower.weights_key(), whole_key);

    let (own, lent) = (pack(&borrower, &program), pack(&lender, &layers.program));
    let (model, inputs) = (borrower.load(own, &[lent], None).unwrap(), [("x", noise(&[2, 64], 1))]);
    assert_eq!(run(&model, &inputs, &[]), run(&load(&source, &[&layers]).unwrap(), &inputs, &[]));
}

#[test]
fn calls_that_multiply_or_nest_too_far_are_refused() {
    let chain = |count: usize, op: &str| {
        let ops: Vec<_> =
            (0..count).map(|at| format!("v{} = {}", at + 1, op.replace('@', &format!("v{at}")))).collect();
        Source::new("v0:FP32[n]", &format!("v{count}")).ops(&ops.join(";"))
    };
    let long = callee("m", &chain(1100, "Neg @"));
    assert_refused(spliced(&chain(1000, "millrace.Call @ model=m"), &[&long]), "the limit of 2000000 nodes and values");

    let nested = |ops: &str| {
        let wrap = |inner: Source, outer: Source| {
            outer.ops("y = If c").block("then_branch", inner).block("else_branch", Source::new("", "c"))
        };
        let blocks = (0..8).fold(Source::new("", "y").ops(ops), |inner, _| wrap(inner, Source::new("", "y")));
        wrap(blocks, Source::new("c:BOOL[]", "y"))
    };
    let deep = callee("m", &nested("y = Not c"));
    assert_refused(spliced(&nested("y = millrace.Call c model=m"), &[&deep]), "nested deeper than the limit of 16");
}
