//! Paged attention against plain evaluation, which is held to dense attention, and its bits under every schedule.

use std::cell::RefCell;
use std::ops::Range;

use fastrand::Rng;
use half::f16;
use millrace_cpu::Cpu;
use millrace_ir::step::{PAGE_TOKENS, first_position};
use millrace_ir::{Error, ErrorKind, Fact, Result, Tensor, View};
use millrace_ops::fused::{Attention, PagedAttention, Span, Window};
use millrace_ops::{Inputs, Pages, RunContext, build};

use crate::harness::{CPUS, DIRT, launch_within, noise, oracle, pick};

struct Cache {
    /// Pairs of elements, if those are FP16.
    elements: RefCell<Vec<f32>>,
    page_len: usize,
    is_cancelled: bool,
}

impl Cache {
    fn new(settings: &PagedAttention, pages: usize, stale: f32) -> Self {
        let page_len = settings.resident_value().page_bytes() / size_of::<f32>();
        let stale = if settings.has_half_cache { bytemuck::cast([f16::from_f32(stale); 2]) } else { stale };
        Self { elements: RefCell::new(vec![stale; pages * page_len]), page_len, is_cancelled: false }
    }
}

impl RunContext for Cache {
    fn run(&self, _: usize, _: &[View<'_>]) -> Result<Vec<Tensor>> {
        unreachable!()
    }

    fn output_facts(&self, _: usize) -> Vec<Fact> {
        unreachable!()
    }

    fn check_wanted(&self) -> Result<()> {
        if self.is_cancelled { Err(Error::new(ErrorKind::Cancelled, "gone")) } else { Ok(()) }
    }

    fn resident_pages(&self) -> Result<usize> {
        Ok(self.elements.borrow().len() / self.page_len)
    }

    fn with_resident(&self, _: usize, _: &[usize], work: &mut dyn FnMut(Pages<'_>) -> Result<()>) -> Result<()> {
        let len = self.page_len * size_of::<f32>();
        work(Pages { bytes: bytemuck::cast_slice_mut(&mut self.elements.borrow_mut()), stride: len, len })
    }
}

/// Q, K and V, each `[length, width]`.
type Sequence = [Tensor; 3];

fn sequence(rng: &mut Rng, settings: &PagedAttention, len: usize) -> Sequence {
    let &PagedAttention { heads, key_heads, depth, value_depth, .. } = settings;
    [heads * depth, key_heads * depth, key_heads * value_depth].map(|width| noise(rng, &[len, width]))
}

fn any_settings(rng: &mut Rng) -> PagedAttention {
    let (key_heads, depth) = (rng.usize(1..4), pick(rng, [1, 5, 8, 16, 24, 40]));
    PagedAttention {
        resident: 0,
        heads: key_heads * pick(rng, [1, 1, 2, 3, 4, 7]),
        key_heads,
        depth,
        value_depth: pick(rng, [depth, depth, 3, 33, 80]),
        scale: if rng.u8(..8) == 0 { -0.2 } else { 0.3 },
        reach: rng.bool().then(|| pick(rng, [0, 1, 3, 15, 16, 50, 127, 140])),
        span: Span::ALL,
        has_half_cache: rng.bool(),
    }
}

fn any_span(rng: &mut Rng) -> Span {
    let first = pick(rng, [0, 0, 5, 16, 128, 130]);
    Span { first, last: pick(rng, [first, first + 11, first + 127, first + 140, Span::ALL.last]) }
}

/// A step over these positions of each sequence. With no CPU it is evaluated plainly.
fn step(
    cpu: Option<&Cpu>,
    settings: &PagedAttention,
    cache: &Cache,
    chunks: &[(&Sequence, Range<usize>)],
    tables: Tensor,
) -> (Result<()>, Tensor) {
    let tokens = chunks.iter().map(|(_, positions)| positions.len()).sum();
    let [q, k, v] = [0, 1, 2].map(|part| {
        let width = chunks[0].0[part].shape()[1];
        let rows = chunks.iter().flat_map(|(it, at)| &it[part].data::<f32>()[at.start * width..at.end * width]);
        Tensor::from_vec(vec![tokens, width], rows.copied().collect())
    });
    let places = (0..).zip(chunks).flat_map(|(row, (_, positions))| positions.clone().map(move |at| (at as i64, row)));
    let (positions, rows): (Vec<i64>, Vec<i64>) = places.unzip();
    let operands = [q, k, v, Tensor::vector(positions), Tensor::vector(rows), tables].map(Some);
    launch(cpu, settings, cache, &operands)
}

fn launch(
    cpu: Option<&Cpu>,
    settings: &PagedAttention,
    cache: &Cache,
    operands: &[Option<Tensor>; 6],
) -> (Result<()>, Tensor) {
    let Some(cpu) = cpu else {
        let views = operands.each_ref().map(|operand| operand.as_ref().map(Tensor::view));
        let results = build(&settings.op(), 6, 1).unwrap().evaluate_within(&Inputs::new(&views, cache), usize::MAX);
        return (Ok(()), results.unwrap().remove(0));
    };
    let shape = operands[0].as_ref().map_or(vec![1], |q| vec![q.shape()[0], settings.heads * settings.value_depth]);
    let like = Tensor::from_vec(shape.clone(), vec![0f32; shape.iter().product()]);
    launch_within(cache, cpu, &settings.op(), operands, &like).unwrap()
}

/// Runs sequences together in shuffled pages, `size` tokens of each at a time, and gives each one's results.
fn run(
    rng: &mut Rng,
    cpu: Option<&Cpu>,
    settings: &PagedAttention,
    sequences: &[Sequence],
    size: fn(&mut Rng) -> usize,
) -> Vec<Vec<f32>> {
    let (width, lens) = (settings.heads * settings.value_depth, sequences.iter().map(|it| it[0].shape()[0]));
    let columns = lens.clone().max().unwrap().div_ceil(PAGE_TOKENS);
    let mut pages: Vec<_> = (0..(sequences.len() * columns) as i64).collect();
    rng.shuffle(&mut pages);
    let cache = Cache::new(settings, pages.len(), rng.choice([f32::NAN, f32::INFINITY, 1e30]).unwrap());
    let mut results = vec![Vec::new(); sequences.len()];
    while results.iter().zip(lens.clone()).any(|(result, len)| result.len() < len * width) {
        let next = |(done, len): (&Vec<f32>, usize)| done.len() / width..len.min(done.len() / width + size(rng));
        let chunks: Vec<_> = sequences.iter().zip(results.iter().zip(lens.clone()).map(next)).collect();
        // Pages past the end, and before the window, are never read.
        let mut tables = pages.clone();
        for (table, (_, positions)) in tables.chunks_mut(columns).zip(&chunks) {
            table[positions.end.div_ceil(PAGE_TOKENS)..].fill(-1);
            table[..settings.seen(positions.start).start / PAGE_TOKENS].fill(i64::MAX);
        }
        let (outcome, result) =
            step(cpu, settings, &cache, &chunks, Tensor::from_vec(vec![chunks.len(), columns], tables));
        outcome.unwrap();
        let mut elements = result.data::<f32>().iter();
        for (result, (_, positions)) in results.iter_mut().zip(chunks) {
            result.extend(elements.by_ref().take(positions.len() * width));
        }
    }
    results
}

fn at_once(_: &mut Rng) -> usize {
    1 << 20
}

#[track_caller]
fn assert_near(got: &[f32], wanted: &[f32], what: &str) {
    assert_eq!(got.len(), wanted.len());
    for (at, (&got, &want)) in got.iter().zip(wanted).enumerate() {
        let is_near = want.is_finite() && (got - want).abs() <= 3e-5 * want.abs().max(1.0);
        assert!(got == want || is_near || (got.is_nan() && want.is_nan()), "{got} at {at} is not {want}: {what}");
    }
}

fn dense(settings: &PagedAttention, qkv: [&Tensor; 3], window: Window) -> Tensor {
    let rounded = |tensor: &Tensor| {
        let round = |&it: &f32| if settings.has_half_cache { f16::from_f32(it).to_f32() } else { it };
        Tensor::from_vec(tensor.shape().to_vec(), tensor.data().iter().map(round).collect())
    };
    let qkv = [qkv[0], &rounded(qkv[1]), &rounded(qkv[2])];
    let parted = |(tensor, heads): (&Tensor, usize)| {
        tensor.clone().reshaped(vec![1, tensor.shape()[0], heads, tensor.shape()[1] / heads]).ok()
    };
    let (heads, by_token) = ([settings.heads, settings.key_heads, settings.key_heads], [0, 2, 1, 3]);
    let dense = Attention {
        perms: [by_token; 3],
        out_perm: by_token,
        scale: settings.scale,
        window,
        shares_heads: true,
        ..Attention::default()
    };
    oracle(&dense.op(), &Vec::from_iter(qkv.into_iter().zip(heads).map(parted))).unwrap()
}

#[test]
fn plain_evaluation_is_dense_causal_attention() {
    for seed in 0..12 {
        let rng = &mut Rng::with_seed(seed);
        let (settings, len) = (any_settings(rng), rng.usize(1..50));
        let sequence = sequence(rng, &settings, len);
        let wanted = dense(&settings, sequence.each_ref(), Window { before: settings.reach, ..Window::CAUSAL });
        let got = run(rng, None, &settings, &[sequence], |rng| rng.usize(1..20));
        assert_near(&got[0], wanted.data(), &format!("seed {seed}"));
    }
}

#[test]
fn a_token_has_the_same_bits_under_every_schedule() {
    let rounds: u64 = std::env::var("TEST_KERNEL_ROUNDS").map_or(1, |rounds| rounds.parse().unwrap());
    for seed in 0..24 * rounds {
        let rng = &mut Rng::with_seed(seed);
        let settings =
            PagedAttention { span: if seed % 2 == 0 { Span::ALL } else { any_span(rng) }, ..any_settings(rng) };
        // Plain evaluation is slow, so only narrow heads go through several blocks.
        let longest = if settings.heads * (settings.depth + settings.value_depth) < 200 { 300 } else { 60 };
        let lens = [rng.usize(longest * 3 / 4..longest), rng.usize(1..40), rng.usize(1..40)];
        let mut sequences = lens.map(|len| sequence(rng, &settings, len));
        if let Some(odd) = rng.choice([f32::NAN, f32::INFINITY, f32::NEG_INFINITY]).filter(|_| seed % 3 == 0) {
            let spoilt = &mut sequences[0][rng.usize(..3)];
            let mut elements = spoilt.data::<f32>().to_vec();
            elements[rng.usize(..spoilt.view().len())] = odd;
            *spoilt = Tensor::from_vec(spoilt.shape().to_vec(), elements);
        }
        let wanted = run(rng, None, &settings, &sequences, at_once).concat();
        for [alone, shared] in CPUS.iter() {
            let what = format!("seed {seed}, {}, {settings:?}", alone.instruction_set());
            let whole = run(rng, Some(alone), &settings, &sequences, at_once).concat();
            assert_near(&whole, &wanted, &what);
            let sizes: [fn(&mut Rng) -> usize; 3] = [|_| 1, |rng| rng.usize(1..5), |rng| rng.usize(1..90)];
            for (size, cpu) in sizes.into_iter().flat_map(|size| [(size, alone), (size, shared)]) {
                let company = rng.usize(1..=3);
                let got = run(rng, Some(cpu), &settings, &sequences[..company], size).concat();
                assert!(got.iter().zip(&whole).all(|(a, b)| a.to_bits() == b.to_bits()), "other bits: {what}");
            }
        }
    }
}

#[test]
fn the_halves_of_cross_attention_are_dense_attention_to_what_was_stored() {
    for seed in 0..12 {
        let rng = &mut Rng::with_seed(seed);
        let (keys, queries) = (pick(rng, [1, 16, 23, 150, 260]), pick(rng, [1, 3, 20]));
        let settings = PagedAttention { reach: None, span: Span { first: 0, last: keys - 1 }, ..any_settings(rng) };
        let ([q, ..], [_, k, v]) = (sequence(rng, &settings, queries), sequence(rng, &settings, keys));
        let wanted = dense(&settings, [&q, &k, &v], Window::default());

        let positions = [0..keys, first_position(keys)..first_position(keys) + queries];
        let mut pages = Vec::from_iter(0..positions[1].end.div_ceil(PAGE_TOKENS) as i64);
        rng.shuffle(&mut pages);
        let operands = |[q, k, v]: [Option<&Tensor>; 3], positions: &Range<usize>| {
            let places = Tensor::vector(positions.clone().map(|at| at as i64).collect());
            let rows = Tensor::vector(vec![0i64; positions.len()]);
            let tables = Tensor::from_vec(vec![1, pages.len()], pages.clone());
            [q.cloned(), k.cloned(), v.cloned(), Some(places), Some(rows), Some(tables)]
        };
        for cpu in CPUS.iter().flatten().map(Some).chain([None]) {
            let cache = Cache::new(&settings, pages.len(), 1e30);
            let stored = launch(cpu, &settings, &cache, &operands([None, Some(&k), Some(&v)], &positions[0]));
            assert_eq!(stored, (Ok(()), Tensor::vector(vec![0f32])));
            let bits = || bytemuck::cast_slice::<f32, u32>(&cache.elements.borrow()).to_vec();
            let before = bits();
            let (outcome, got) = launch(cpu, &settings, &cache, &operands([Some(&q), None, None], &positions[1]));
            assert!(outcome.is_ok() && before == bits());
            assert_near(got.data(), wanted.data(), &format!("seed {seed}"));
        }
    }
}

const NARROW: PagedAttention = PagedAttention {
    resident: 0,
    heads: 2,
    key_heads: 1,
    depth: 16,
    value_depth: 16,
    scale: 0.25,
    reach: None,
    span: Span::ALL,
    has_half_cache: false,
};

#[test]
fn values_whose_sum_overflows_still_have_a_mean() {
    let rng = &mut Rng::with_seed(0);
    let [q, k, _] = sequence(rng, &NARROW, 140);
    let sequences = [[q, k, Tensor::from_vec(vec![140, 16], vec![3e38f32; 140 * 16])]];
    for cpu in CPUS.iter().flatten() {
        assert_near(&run(rng, Some(cpu), &NARROW, &sequences, at_once)[0], &[3e38; 140 * 32], cpu.instruction_set());
    }
}

#[test]
fn a_key_too_large_for_a_half_cache_spoils_the_result_and_is_not_passed_over() {
    let (rng, settings) = (&mut Rng::with_seed(0), PagedAttention { has_half_cache: true, ..NARROW });
    let (mut keys, [.., v]) = (vec![0f32; 2 * 16], sequence(rng, &settings, 2));
    keys[0] = -7e4;
    let sequences = [[Tensor::from_vec(vec![2, 32], vec![1e-6f32; 64]), Tensor::from_vec(vec![2, 16], keys), v]];
    for cpu in CPUS.iter().flatten().map(Some).chain([None]) {
        assert!(run(rng, cpu, &settings, &sequences, at_once)[0].iter().all(|it| it.is_nan()));
    }
}

#[test]
fn a_sequence_reads_the_shared_pages_that_a_later_one_writes_in_the_same_step() {
    let rng = &mut Rng::with_seed(0);
    let sequences = [sequence(rng, &NARROW, 40)];
    for cpu in CPUS.iter().flatten() {
        let whole = run(rng, Some(cpu), &NARROW, &sequences, at_once).remove(0);
        let (chunks, tables) = ([(&sequences[0], 32..40), (&sequences[0], 0..35)], vec![2i64, 0, 1, 2, 0, 3]);
        let cache = Cache::new(&NARROW, 4, f32::NAN);
        let (outcome, result) = step(Some(cpu), &NARROW, &cache, &chunks, Tensor::from_vec(vec![2, 3], tables));
        assert_eq!((outcome, result.data()), (Ok(()), &[&whole[32 * 32..], &whole[..35 * 32]].concat()[..]));
    }
}

#[test]
fn a_long_prompt_stops_early() {
    let (long, pages) = (sequence(&mut Rng::with_seed(0), &NARROW, 6400), 6400 / PAGE_TOKENS);
    for [cpu, _] in CPUS.iter() {
        let cache = Cache { is_cancelled: true, ..Cache::new(&NARROW, pages, 0.0) };
        let tables = Tensor::from_vec(vec![1, pages], (0..pages as i64).collect());
        let (outcome, result) = step(Some(cpu), &NARROW, &cache, &[(&long, 0..6400)], tables);
        assert_eq!(outcome.unwrap_err().kind, ErrorKind::Cancelled);
        let bytes = result.view().bytes();
        assert!(bytes[bytes.len() / 4..].iter().all(|&byte| byte == DIRT));
    }
}
