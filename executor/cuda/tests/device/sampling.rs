//! `Sample` chooses what the CPU chooses, for every mix of options.

use fastrand::Rng;
use millrace_compiler::{Options, compile};
use millrace_cpu::CpuTarget;
use millrace_cuda::CudaTarget;
use millrace_cuda::driver::Pool;
use millrace_ir::{Program, Tensor, step};
use millrace_runtime::Request;
use millrace_sampling::{DRAW_WORDS, Draw, Drawn, Draws, Fault, Shifts, read_draw, read_drawn};
use millrace_testing::Source;

use crate::harness::{OnGpu, calls, pool, rounds};

const NEVER: f32 = f32::NEG_INFINITY;
/// How far the sums of weights may differ, as a share of their total.
const ROUNDING: f64 = 2e-6;

fn program(width: usize) -> Program {
    Source::new(&format!("x:FP32[rows,{width}]"), step::LOGITS).ops("logits = Identity x").import().unwrap()
}

fn sampling() -> Options {
    Options { samples: true, ..Options::default() }
}

fn load(pool: &Pool, width: usize) -> OnGpu<'_> {
    OnGpu::load(pool, &program(width), &sampling())
}

/// A row, and what its draw borrows.
struct Row {
    logits: Vec<f32>,
    shifts: [(Vec<u32>, Vec<f32>); 2],
    repeated: Vec<u32>,
    mask: Vec<u32>,
    gaps: Vec<[u32; 2]>,
    options: Draw<'static>,
}

impl Row {
    fn new(random: &mut Rng, width: usize) -> Self {
        let tokens = if random.bool() { width } else { random.usize(width.div_ceil(2)..=width) };
        let mut one_of = |values: &[f32]| *random.choice(values).unwrap();
        let mut options = Draw {
            repetition_penalty: one_of(&[1.25, 0.5, 1e38]),
            temperature: one_of(&[0.0, 1e-40, 0.3, 0.7, 1.0, 1.0, 2.0, 2.0]),
            top_k: one_of(&[0.0, 0.0, 0.0, 0.0, 1.0, 7.0, 300.0, 0.9 * tokens as f32, 1e18]) as usize,
            top_p: one_of(&[1.0, 1.0, 1.0, 0.0, 0.43, 0.5, 0.953, 0.999]),
            min_p: one_of(&[0.0, 0.0, 0.0, 0.05, 1.0]),
            ..Draw::greedy(tokens)
        };
        options.fraction =
            *random.choice(&[0.0, 1.0 - f64::EPSILON]).filter(|_| random.u8(..16) == 0).unwrap_or(&random.f64());
        options.logprobs = random.choice([None, None, None, Some(0), Some(3), Some(20)]).unwrap();
        options.forced = (random.u8(..12) == 0).then(|| random.u32(..width as u32));

        let is_plain = random.bool();
        let has = |random: &mut Rng| !is_plain && random.bool();
        let listed = |random: &mut Rng| {
            let (is_there, share) = (has(random), random.f32().powi(3));
            Vec::from_iter((0..width as u32 + 3).filter(|_| is_there && random.f32() < share))
        };
        let shifts =
            [(); 2].map(|()| listed(random).into_iter().map(|id| (id, random.i8(-12..12) as f32 / 4.0)).unzip());
        let (repeated, is_sparse) = (listed(random), random.bool());
        let words = if has(random) { tokens.div_ceil(32) + random.usize(..2) } else { 0 };
        let mask =
            (0..words).map(|_| if is_sparse && random.usize(..words) > 1 { 0 } else { random.u32(..) }).collect();
        let count = if has(random) { 2 } else { 0 };
        let gaps = (0..count).map(|_| [(); 2].map(|()| random.u32(..width as u32 + 9))).collect();
        Self { logits: logits(random, width), shifts, repeated, mask, gaps, options }
    }

    fn draw(&self) -> Draw<'_> {
        let [bias, penalties] = self.shifts.each_ref().map(|(tokens, amounts)| Shifts { tokens, amounts });
        Draw { bias, penalties, repeated: &self.repeated, mask: &self.mask, gaps: &self.gaps, ..self.options }
    }
}

fn logits(random: &mut Rng, width: usize) -> Vec<f32> {
    let kind = random.u8(..16);
    let logit = |_| match kind {
        0 => *random.choice(&[0.0, -0.0]).unwrap(),
        1 => f32::from_bits(7f32.to_bits() + random.u32(..40)),
        2 => *random.choice(&[f32::MAX, f32::MIN, 1e30, -1e30, 0.0, 1e-42]).unwrap(),
        3 if random.usize(..width) > 2 => NEVER,
        // Few distinct values, so that there are ties.
        4..=7 => random.i32(-40..40) as f32 / 4.0,
        8..=10 => (random.f32() + random.f32() + random.f32()) * 2.0 - 30.0,
        _ => -2.0 * (1.0 - random.f32()).ln(),
    };
    let mut logits = Vec::from_iter((0..width).map(logit));
    if random.u8(..12) == 0 {
        let place = if random.bool() { width - 1 } else { random.usize(..width) };
        logits[place] = *random.choice(&[f32::NAN, -f32::NAN, f32::INFINITY]).unwrap();
    }
    logits
}

fn inputs(rows: &[Row]) -> Vec<(String, Tensor)> {
    let mut draws = Draws::default();
    rows.iter().for_each(|row| draws.push(&row.draw()));
    let logits = Vec::from_iter(rows.iter().flat_map(|row| &row.logits).copied());
    let logits = Tensor::from_vec(vec![rows.len(), logits.len() / rows.len()], logits);
    [("x".to_owned(), logits)].into_iter().chain(draws.into_inputs()).collect()
}

fn request(gpu: &OnGpu<'_>, inputs: Vec<(String, Tensor)>) -> Request {
    gpu.model.request(inputs, &[]).unwrap()
}

/// Says whether rounding gave another token than the CPU's.
#[track_caller]
fn assert_agrees(words: &[u32], draw: Result<Draw<'_>, Fault>, logits: &[f32], case: &str) -> bool {
    let got = read_drawn(words, draw.is_ok_and(|draw| draw.logprobs.is_some()));
    let token = |drawn: &Drawn| drawn.as_ref().map(|choice| choice.token).map_err(|fault| *fault);
    let wanted = draw.and_then(|draw| draw.sample(logits));
    let (Ok(choice), Ok(draw), true) = (&got, draw, wanted.is_ok()) else {
        assert_eq!(got, wanted, "{case}");
        return false;
    };
    let is_other = token(&got) != token(&wanted);
    let near = |[by, share]: [f64; 2]| {
        let top_p = if draw.top_p < 1.0 { (draw.top_p + share as f32).max(0.0) } else { 1.0 };
        let fraction = (draw.fraction + by).clamp(0.0, 1.0 - f64::EPSILON);
        Draw { fraction, top_p, ..draw }.sample(logits).unwrap().token
    };
    let is_near = |share| (near([-ROUNDING, share])..=near([ROUNDING, share])).contains(&choice.token);
    assert!(!is_other || [0.0, -ROUNDING, ROUNDING].into_iter().any(is_near), "{case}: {got:?}, not {wanted:?}");
    if is_other {
        // However unlikely it is, it must be allowed.
        let alone = [[0, choice.token], [choice.token + 1, u32::MAX]];
        assert!(Draw { gaps: &[draw.gaps, &alone].concat(), ..draw }.sample(logits).is_ok(), "{case}");
    }

    let scored = Draw { forced: Some(choice.token), ..draw }.sample(logits).unwrap();
    let [got, wanted] = [choice, &scored].map(|choice| {
        let pairs = choice.logprobs.iter().flat_map(|it| [(it.token, it.logprob)].into_iter().chain(it.top.clone()));
        Vec::from_iter(pairs)
    });
    // The CPU's FP64 loses the total beside a vast logit.
    let vast = logits.iter().fold(0.0, |most, &logit| logit.max(most)) * 1e-15;
    let is_close = |(a, b): (&(u32, f32), &(u32, f32))| {
        a.0 == b.0 && (a.1 == b.1 || (a.1 - b.1).abs() <= 2e-6 * (1.0 + a.1.abs().min(b.1.abs())) + vast)
    };
    assert!(got.len() == wanted.len() && got.iter().zip(&wanted).all(is_close), "{case}: {got:?}, not {wanted:?}");
    is_other
}

/// Runs batches of one or two requests, and gives how many tokens of random fractions differ by rounding.
fn compare(gpu: &OnGpu<'_>, width: usize, seeds: std::ops::Range<u64>, most_rows: usize) -> usize {
    let mut others = 0;
    for seed in seeds {
        let random = &mut Rng::with_seed(seed);
        let step = |random: &mut Rng| Vec::from_iter((0..random.usize(1..=most_rows)).map(|_| Row::new(random, width)));
        let batch = Vec::from_iter((0..1 + seed % 2).map(|_| step(random)));
        let requests = Vec::from_iter(batch.iter().map(|rows| request(gpu, inputs(rows))));
        for (answer, rows) in gpu.run(&requests).into_iter().zip(&batch) {
            let drawn = answer.unwrap().remove(0);
            for (words, row) in drawn.data::<u32>().chunks(drawn.shape()[1]).zip(rows) {
                let case = format!("seed {seed}, width {width}, {:?}", row.options);
                let is_other = assert_agrees(words, Ok(row.draw()), &row.logits, &case);
                others += usize::from(is_other && (1e-9..1.0 - 1e-9).contains(&row.options.fraction));
            }
        }
    }
    others
}

#[test]
fn every_mix_of_options_draws_what_the_cpu_draws() {
    let Some(pool) = pool() else { return };
    let rounds = rounds() as u64;
    let mut others = 0;
    for (width, batches, rows) in [(1, 3, 8), (5, 8, 12), (333, 16, 12), (2048, 4, 8), (4099, 24, 10), (32_003, 4, 4)] {
        let first = width as u64 * 1000;
        others += compare(&load(&pool, width), width, first..first + batches * rounds, rows);
    }
    assert!(others as u64 <= rounds, "{others} tokens differ");
}

#[test]
fn the_largest_vocabularies_and_steps_fit() {
    let Some(pool) = pool() else { return };
    // Equal logits have the largest sum, and only their places tell where a cut falls.
    for (width, top_k, top_p, token) in [(1 << 19, 0, 1.0, 3 << 17), (262_208, 100_000, 0.5, 37_500)] {
        let gpu = load(&pool, width);
        let options = Draw { temperature: 1.0, top_k, top_p, fraction: 0.75, ..Draw::greedy(width) };
        let (shifts, repeated, mask, gaps) = Default::default();
        let row = Row { logits: vec![2.0; width], shifts, repeated, mask, gaps, options };
        let drawn = gpu.run(&[request(&gpu, inputs(&[row]))]).remove(0).unwrap();
        assert_eq!(drawn[0].data::<u32>(), [0, token, 0, 0]);
    }
    assert!(compare(&load(&pool, 151_936), 151_936, 2..3, 3) + compare(&load(&pool, 40), 40, 0..1, 300) <= 1);

    let gpu = load(&pool, 7);
    let none = [("x".to_owned(), Tensor::from_vec(vec![0, 7], Vec::<f32>::new()))];
    let inputs = none.into_iter().chain(Draws::default().into_inputs()).collect();
    assert_eq!(gpu.run(&[request(&gpu, inputs)]).remove(0).unwrap()[0].shape(), [0, 4]);
}

#[test]
fn a_draw_that_makes_no_sense_fails_only_its_row() {
    let Some(pool) = pool() else { return };
    let (width, mut refused) = (70, 0);
    let gpu = load(&pool, width);
    for seed in 0..8 {
        let random = &mut Rng::with_seed(seed);
        let rows = Vec::from_iter((0..2 * DRAW_WORDS).map(|_| Row::new(random, width)));
        let mut inputs = inputs(&rows);
        let (mut draws, lists, top) = (inputs[1].1.data::<u32>().to_vec(), inputs[2].1.clone(), inputs[3].1.shape()[0]);
        let odd = [0, 71, 1 << 31, u32::MAX, u32::MAX - 1, f32::INFINITY.to_bits(), (-1f32).to_bits(), 2f32.to_bits()];
        (0..DRAW_WORDS).for_each(|word| draws[2 * word * DRAW_WORDS + word] = odd[(seed as usize + word) % odd.len()]);
        inputs[1].1 = Tensor::from_vec(vec![rows.len(), DRAW_WORDS], draws.clone());
        let drawn = gpu.run(&[request(&gpu, inputs)]).remove(0).unwrap().remove(0);
        for (at, words) in drawn.data::<u32>().chunks(drawn.shape()[1]).enumerate() {
            let draw = read_draw(&draws.as_chunks().0[at], lists.data(), top);
            refused += usize::from(words[0] == Fault::BadDraw as u32);
            // A list that has moved may name a token twice, and then any result will do.
            if at % 2 == 1 || at / 2 < DRAW_WORDS / 2 || draw.is_err() {
                assert_agrees(words, draw, &rows[at].logits, &format!("seed {seed}, row {at}"));
            }
        }
    }
    assert!(refused > 80, "{refused}");
}

#[test]
fn steps_with_other_options_share_a_graph() {
    let Some(pool) = pool() else { return };
    compare(&load(&pool, 50), 50, 0..1, 1);
    let gpu = load(&pool, 60);
    (0..30).for_each(|seed| _ = compare(&gpu, 60, 2 * seed..2 * seed + 1, 1));
    if let Some((replays, captures)) = calls("cuGraphLaunch").zip(calls("cuGraphInstantiate")) {
        assert!(replays.len() >= 26 && captures.len() <= 2, "{} and {}", replays.len(), captures.len());
    }
}

#[test]
fn only_a_target_with_the_kernel_samples() {
    let plan = compile(&program(9), &sampling(), &CudaTarget).unwrap();
    assert_eq!((plan.sampled_logits, &plan.outputs[0].name[..], plan.root.regions.len()), (Some(9), step::DRAWN, 1));
    let unchanged = |width, target| {
        let [with, without] = [sampling(), Options::default()].map(|it| compile(&program(width), &it, target).unwrap());
        with.to_bytes() == without.to_bytes()
    };
    assert!(unchanged(9, &CpuTarget as &dyn millrace_ir::Target) && unchanged((1 << 19) + 1, &CudaTarget));
    let other = Source::new("x:FP32[n,9]", "y").ops("y = Relu x").import().unwrap();
    assert!(compile(&other, &sampling(), &CudaTarget).unwrap_err().message.contains("one output is 'logits'"));
}
