//! Decoders with past and present tensors, as step plans.

mod decoders;
mod precision;
mod sharded;

use std::sync::Arc;

use millrace_compiler::{Options, compile, is_decoder};
use millrace_cpu::{Cpu, CpuTarget};
use millrace_ir::step::{self, PAGE_TOKENS};
use millrace_ir::{DType, ErrorKind, Plan, Program, Result, Tensor};
use millrace_ops::fused::{PagedAttention, cast};
use millrace_runtime::{Model, Prepared, Resident};
use millrace_testing::{Source, difference, explained, noise, request, run, run_batch};

use self::decoders::{CONTEXT, DEPTH, Decoder, LAYERS, VOCABULARY};

const SEQUENCES: usize = 3;
const PAGES_EACH: usize = CONTEXT / PAGE_TOKENS + 1;

fn page(program: &Program) -> Result<Plan> {
    compile(program, &Options { paged: true, ..Options::default() }, &CpuTarget)
}

fn layers(plan: &Plan) -> Vec<PagedAttention> {
    plan.root.steps.iter().filter_map(|step| PagedAttention::of(&step.op)).collect()
}

fn integers(numbers: impl IntoIterator<Item = usize>) -> Tensor {
    Tensor::vector(numbers.into_iter().map(|number| number as i64).collect())
}

struct Stepper(Model, Arc<Resident>);

impl Stepper {
    fn new(source: &Source) -> Self {
        let program = source.import().unwrap();
        assert!(is_decoder(&program));
        let plan = Arc::new(Plan::from_bytes(&page(&program).unwrap().to_bytes()).unwrap());
        assert_eq!(plan.inputs, step::inputs());
        let resident = Arc::new(Resident::new(&plan, SEQUENCES * PAGES_EACH).unwrap());
        Self(Prepared::new(plan, &Cpu::new(1)).unwrap().load_in_memory(&program).unwrap(), resident)
    }

    /// Each token comes with its position and its sequence.
    fn step(&self, tokens: &[[usize; 3]], rows: &[usize]) -> Result<Tensor> {
        let column = |index: usize| integers(tokens.iter().map(|token| token[index]));
        let pages = integers((0..SEQUENCES * PAGES_EACH).rev()).reshaped(vec![SEQUENCES, PAGES_EACH])?;
        let names = [step::TOKENS, step::POSITIONS, step::SEQUENCES, step::PAGES, step::ROWS];
        let inputs = [column(0), column(1), column(2), pages, integers(rows.iter().copied())];
        let request = request(&self.0, &names.into_iter().zip(inputs).collect::<Vec<_>>(), &[])?;
        Ok(run_batch(&self.0, &[request.with_resident(self.1.clone())?]).remove(0)?.remove(0))
    }
}

/// The logits of a call of the program as it is written, which replaces the past with the present.
fn call(model: &Model, tokens: &[usize], past: &mut Vec<Tensor>) -> Tensor {
    let (held, mut pasts) = (past[0].shape()[2], past.iter());
    let (total, row) = (held + tokens.len(), |list: Tensor| list.clone().reshaped(vec![1, list.view().len()]).unwrap());
    let feed = |name: &str| match name {
        "input_ids" => row(integers(tokens.iter().copied())),
        "attention_mask" => row(integers(vec![1; total])),
        "position_ids" => row(integers(held..total)),
        "use_cache_branch" => integers([held]),
        _ => pasts.next().unwrap().clone(),
    };
    let specs = &model.plan().inputs;
    let fed = specs.iter().map(|spec| &*spec.name).map(feed).zip(specs);
    let inputs: Vec<_> = fed.map(|(tensor, spec)| (&*spec.name, cast(tensor.view(), spec.dtype).unwrap())).collect();
    let mut outputs = run(model, &inputs, &[]).unwrap();
    *past = outputs.split_off(1);
    outputs.remove(0)
}

/// Checks the step plan against the plain evaluation of the program, and its bits in any chunks and company.
#[track_caller]
fn check_source(source: &Source, key_heads: usize) -> Plan {
    let (stepper, mut rng) = (Stepper::new(source), fastrand::Rng::with_seed(7));
    let texts = [CONTEXT, 19, 5].map(|length| (0..length).map(|_| rng.usize(..VOCABULARY)).collect::<Vec<_>>());
    let token = |sequence: usize, position: usize| [texts[sequence][position], position, sequence];
    let (mut alone, models) = (Vec::new(), [source.oracle().unwrap(), source.load()]);
    for (sequence, text) in texts.iter().enumerate() {
        let all: Vec<_> = (0..text.len()).collect();
        let logits = stepper.step(&all.iter().map(|&at| token(sequence, at)).collect::<Vec<_>>(), &all).unwrap();
        assert_eq!((logits.dtype(), logits.shape()), (DType::F32, &[text.len(), VOCABULARY][..]));
        for model in &models {
            // A prompt, and then one token at a time.
            let mut past = vec![noise(&[1, key_heads, 0, DEPTH], 0); 2 * LAYERS];
            for end in text.len() - 3..=text.len() {
                let expected = call(model, &text[past[0].shape()[2]..end], &mut past).data::<f32>().to_vec();
                let actual = logits.data::<f32>()[end * VOCABULARY - expected.len()..end * VOCABULARY].to_vec();
                assert_eq!(difference(&[Tensor::vector(actual)], &[Tensor::vector(expected)]), None);
            }
        }
        alone.push(logits);
    }
    (0..stepper.1.max_pages()).for_each(|page| stepper.1.release(page));
    let mut done = [0; SEQUENCES];
    while done.iter().zip(&texts).any(|(&done, text)| done < text.len()) {
        let (mut order, mut tokens) = ([0, 1, 2], Vec::new());
        rng.shuffle(&mut order);
        for sequence in order {
            let end = texts[sequence].len().min(done[sequence] + [1, 1, 2, 7][rng.usize(..4)]);
            tokens.extend((std::mem::replace(&mut done[sequence], end)..end).map(|at| token(sequence, at)));
        }
        let rows: Vec<_> = (0..tokens.len()).filter(|_| rng.bool()).collect();
        let row = |&row: &usize| &alone[tokens[row][2]].data::<f32>()[tokens[row][1] * VOCABULARY..][..VOCABULARY];
        let expected = Tensor::from_vec(vec![rows.len(), VOCABULARY], rows.iter().flat_map(row).copied().collect());
        assert_eq!(stepper.step(&tokens, &rows).unwrap(), expected);
    }
    assert!(layers(stepper.0.plan()).iter().map(|layer| layer.key_heads).eq([key_heads; LAYERS]));
    Plan::clone(stepper.0.plan())
}

#[track_caller]
fn check(decoder: Decoder) -> Plan {
    check_source(&decoder.source(), decoder.key_heads)
}

#[track_caller]
fn check_refused(source: &Source, words: &[&str]) {
    source.load();
    let error = page(&source.import().unwrap()).map(drop).unwrap_err();
    assert_eq!(error.kind, ErrorKind::Unsupported);
    assert!(words.iter().all(|word| error.message.contains(word)), "{error} lacks one of {words:?}");
}

#[test]
fn spelled_out_attention_is_paged() {
    assert_eq!(check(Decoder::gpt2()).max_context, Some(CONTEXT));
    assert_eq!(check(Decoder::older_gpt2()).max_context, Some(CONTEXT));
    assert_eq!(check(Decoder::llama()).max_context, Some(1 << 17));
}

#[test]
fn attention_operators_are_paged() {
    for decoder in [Decoder::standard(), Decoder::group_query(), Decoder::multi_head()] {
        assert_eq!(check(decoder).max_context, Some(CONTEXT));
    }
    let rotated = "qr@ = com.microsoft.RotaryEmbedding q@ place cosines sines;
        kr@ = com.microsoft.RotaryEmbedding k@ place cosines sines; y@,present";
    let apart = Decoder::group_query().with("y@,present", rotated).with("Attention q@ k@", "Attention qr@ kr@");
    let apart = apart.with("cosines sines num_heads", "num_heads").with(" do_rotary=1", "");
    check(apart.with("x0 =", "place = Unsqueeze at [0]; x0 ="));
}

#[test]
fn quantised_weights_and_a_norm_of_each_head_are_kept() {
    let product = "logits = com.microsoft.MatMulNBits x2 codes scales K=16 N=23 block_size=16";
    let look_up =
        "more = com.microsoft.GatherBlockQuantized table input_ids scales block_size=16; x0 = Add embedded more";
    let norm =
        "f@ = Reshape q@ [0,-1,4]; g@ = RMSNormalization f@ small; h@ = Reshape g@ [0,-1,16]; qr@ = RotaryEmbedding h@";
    let decoder = Decoder::standard().with("logits = MatMul x2 head", product).with("x0 = Identity embedded", look_up);
    let source = decoder.with("qr@ = RotaryEmbedding q@", norm).source();
    let mut source = source.weights("scales", &[VOCABULARY, 1]).weights("small", &[DEPTH]);
    let bytes: Vec<_> = (0..VOCABULARY * 8).map(|index| index * 37 % 256).collect();
    source.constant("codes", "UINT8", &[VOCABULARY, 1, 8], bytes.clone().into());
    source.constant("table", "UINT8", &[VOCABULARY, 8], bytes.into());
    check_source(&source, 2);
}

#[test]
fn windows_are_found_however_wide() {
    let reaches = |plan: Plan| layers(&plan).into_iter().map(|layer| layer.reach).collect::<Vec<_>>();
    assert_eq!(reaches(check(Decoder::llama().windowed(6))), [Some(5); LAYERS]);
    assert_eq!(reaches(check(Decoder::llama().windowed(40_000))), [Some(39_999); LAYERS]);
    let narrow = Decoder::group_query().with("do_rotary=1", "do_rotary=1 local_window_size=9");
    assert_eq!(reaches(check(narrow)), [Some(8); LAYERS]);
    let second_only = Decoder::gpt2().windowed(3).with("mask = Where", "mask0 = Where earlier 0.0 -1e9; mask1 = Where");
    assert_eq!(reaches(check(second_only.with("scaled@ mask", "scaled@ mask@"))), [None, Some(2)]);
}

#[test]
fn any_function_of_a_position_is_kept() {
    let placed = |nodes: &str| Decoder::gpt2().with("placed = Gather places position_ids;", nodes);
    check(placed("wrapped = Mod at #29; placed = Gather places wrapped;"));
    check(placed("odd = Equal at #31; moved = Where odd #2 at; placed = Gather places moved;"));
    check(placed("from = Unsqueeze past [0]; to = Unsqueeze total [0]; placed = Slice places from to;"));
    check(placed("to = Unsqueeze total [0]; cut = Slice places [0] to; placed = Gather cut position_ids;"));
    let shifted = placed("later = Add position_ids #2; longer = Pad places [2,0,0,0]; placed = Gather longer later;");
    assert_eq!(check(shifted).max_context, Some(CONTEXT));
}

#[test]
fn a_mask_that_is_cut_from_a_square_shortens_the_context() {
    let square = "all = Unsqueeze keys [1]; square = LessOrEqual keys all; seen = Gather square at;";
    assert_eq!(check(Decoder::llama().with("seen = LessOrEqual keys column;", square)).max_context, Some(2048));
}

#[test]
fn a_decoder_may_take_one_token_a_call() {
    let mut source = Decoder::standard().with("is_causal=1", "is_causal=0").source();
    source.0["inputs"][0]["shape"][1] = 1.into();
    let (single, causal) = (Stepper::new(&source), Stepper::new(&Decoder::standard().source()));
    let tokens = [[4, 0, 0], [9, 1, 0], [2, 2, 0], [7, 0, 1]];
    assert_eq!(single.step(&tokens, &[0, 1, 2, 3]).unwrap(), causal.step(&tokens, &[0, 1, 2, 3]).unwrap());
}

#[test]
fn a_decoder_may_take_only_a_prompt_or_one_token() {
    let square = "index = Range #0 new #1; column = Unsqueeze index [1]; seen = LessOrEqual index column;";
    let gpt2 = || Decoder::gpt2().with("column = Unsqueeze at [1]; seen = LessOrEqual keys column;", square);
    check(gpt2());
    check_refused(&gpt2().with("LessOrEqual index column", "GreaterOrEqual index column").source(), &["not causal"]);
}

#[test]
fn a_head_may_take_only_the_last_token() {
    check(Decoder::gpt2().with("logits = MatMul x2", "final = Slice x2 [-1] [9999999] [1]; logits = MatMul final"));
    check(Decoder::standard().with("logits = MatMul x2", "final = Gather x2 #-1 axis=1; logits = MatMul final"));
}

#[test]
fn both_branches_of_a_merged_decoder_must_agree() {
    let decoder = Decoder::gpt2().windowed(20);
    let plan = check_source(&decoder.merged_with(decoder.clone()), 4);
    assert_eq!(layers(&plan)[0].reach, Some(19));
    check_refused(&decoder.merged_with(decoder.clone().with("Div s@ 2.0", "Div s@ 3.0")), &["same for a prompt"]);
    check_refused(&decoder.merged_with(Decoder::gpt2()), &["not causal with one window"]);
}

#[test]
fn what_is_not_causal_attention_is_refused_by_name() {
    let (gpt2, llama) = (Decoder::gpt2, Decoder::llama);
    let seen = |nodes: &str| llama().with("seen = LessOrEqual keys column;", nodes);
    let alibi = "far = Cast keys to=1; bias = Mul slopes far; plain = Where shown 0.0 -3.4e38; mask = Add plain bias;";
    let blocks =
        "a = Div keys #8192; b = Div column #8192; c = Equal a b; d = LessOrEqual keys column; seen = And c d;";
    let sink = llama().windowed(5000).with(
        "seen = And earlier near;",
        "sink = Equal keys #0; either = Or near sink;
        seen = And earlier either;",
    );
    let cases = [
        (seen("seen = GreaterOrEqual keys #0;"), ["node 'o0'", "not causal"]),
        (seen("ahead = Add column #1; seen = LessOrEqual keys ahead;"), ["node 'o0'", "not causal"]),
        (seen("index = Sub column past; seen = LessOrEqual keys index;"), ["node 'o0'", "not causal"]),
        (seen("prefix = Max column #3; seen = LessOrEqual keys prefix;"), ["node 'o0'", "not causal"]),
        (seen(blocks), ["node 'o0'", "not causal"]),
        (sink, ["node 'o0'", "gaps"]),
        (gpt2().with("mask = Where shown 0.0 -3.4e38;", alibi), ["node 'o0'", "ALiBi"]),
        (gpt2().with("-3.4e38", "-20.0"), ["node 'o0'", "bias"]),
        (
            seen("id = Transpose input_ids; most = Min column id; seen = LessOrEqual keys most;"),
            ["node 'seen'", "tokens"],
        ),
        (gpt2().with("Div s@ 2.0", "Tanh s@"), ["node 'scaled0'", "scores"]),
        (gpt2().with("masked@ axis=-1", "masked@ axis=1"), ["node 'p0'", "scores"]),
        (Decoder::standard().with("is_causal=1", "is_causal=0"), ["(Attention)", "not causal"]),
        (Decoder::multi_head().with("unidirectional=1", ""), ["(MultiHeadAttention)", "not causal"]),
    ];
    cases.iter().for_each(|(decoder, words)| check_refused(&decoder.source(), words));
}

#[test]
fn what_depends_on_the_call_is_refused_by_name() {
    let placed = |nodes: &str| Decoder::gpt2().with("placed = Gather places position_ids;", nodes);
    let mixed = |nodes: &str| Decoder::gpt2().with("logits = MatMul x2", &format!("{nodes}; logits = MatMul z"));
    let stretched = "most = ReduceMax position_ids keepdims=0; long = Greater most #4096; factor = Where long 0.5 1.0;
        plain = Cast place to=1; turn = Mul plain factor;";
    let cases = [
        (placed("index = Range #0 new #1; placed = Gather places index;"), ["node 'x0'", "'placed' depends"]),
        (placed("back = Sub total at; placed = Gather places back;"), ["node 'x0'", "'placed' depends"]),
        (Decoder::llama().with("turn = Cast place to=1;", stretched), ["node 'qc0'", "'cos' depends"]),
        (mixed("mean = ReduceMean x2 [1]; z = Sub x2 mean"), ["node 'mean'", "mixes tokens"]),
        (mixed("z = CumSum x2 #1"), ["node 'z'", "mix tokens"]),
        (mixed("z = Softmax x2 axis=1"), ["node 'z'", "mix tokens"]),
        (mixed("z = Slice x2 [-1] [-9999999] [1] [-1]"), ["node 'z'", "mixes tokens"]),
        (mixed("t = Transpose x2 perm=[0,2,1]; z = Reshape t [0,-1,16]"), ["node 'z'", "mixes tokens"]),
        (mixed("b,s,o = DynamicQuantizeLinear x2; z = DequantizeLinear b s o"), ["node 'b'", "mixes tokens"]),
        (mixed("count = Cast total to=1; z = Div x2 count"), ["node 'z'", "tokens"]),
    ];
    cases.iter().for_each(|(decoder, words)| check_refused(&decoder.source(), words));
}

#[test]
fn a_cache_must_only_grow() {
    let keys = |nodes: &str| Decoder::gpt2().with("present.@.key = Concat past.@.key kh@ axis=-2;", nodes);
    let faded = keys("all@ = Concat past.@.key kh@ axis=2; present.@.key = Mul all@ 0.9;");
    let crossed = Decoder::gpt2().with("Concat past.@.key kh@", "Concat past.@.value kh@");
    let cases = [
        (keys("present.@.key = Concat kh@ past.@.key axis=2;"), ["node 'present.0.key'", "past tensor"]),
        (faded, ["present tensor", "'past.0.key'"]),
        (crossed.with("Concat past.@.value vh@", "Concat past.@.key vh@"), ["present tensor", "'past.0.key'"]),
        (Decoder { inputs: "image:FP32[3]", ..Decoder::standard() }, ["cannot generate", "input 'image'"]),
    ];
    cases.iter().for_each(|(decoder, words)| check_refused(&decoder.source(), words));
    let plain = Source::new("input_ids:INT64[n]", "logits").ops("logits = Cast input_ids to=1");
    assert!(!is_decoder(&plain.import().unwrap()));
    check_refused(&plain, &["a decoder takes"]);
}

#[test]
fn a_step_checks_its_indices() {
    let stepper = Stepper::new(&Decoder::older_gpt2().source());
    let fails = |token, rows: &[usize]| stepper.step(&[token], rows).unwrap_err().message;
    assert!(fails([0, CONTEXT, 0], &[0]).contains("a context of 48"));
    for (token, row) in [([usize::MAX, 0, 0], 0), ([0, usize::MAX, 0], 0), ([0, 0, 0], usize::MAX), ([0, 0, 0], 1)] {
        assert!(fails(token, &[row]).contains("out of range"));
    }
}

#[test]
fn only_the_wanted_rows_pass_the_last_attention() {
    let stepper = Stepper::new(&Decoder::llama().source());
    let root = &stepper.0.plan().root;
    let rows = &root.fact(root.inputs[4]).shape.as_ref().unwrap()[0];
    let products = root.steps.iter().filter(|step| step.op.is_fused("Linear"));
    let is_narrow = products.map(|step| root.fact(step.outputs[0]).shape.as_ref().unwrap()[0].same(rows));
    assert_eq!(is_narrow.filter(|&is_narrow| is_narrow).count(), 2);
    assert!(explained(&stepper.0).steps.iter().all(|step| !["Expand", "Softmax", "Transpose"].contains(&&*step.op)));
}
