//! Paged attention, against plain evaluation with its cache on the host.

use std::ops::Range;
use std::sync::Arc;

use fastrand::Rng;
use millrace_compiler::Options;
use millrace_cuda::driver::Pool;
use millrace_ir::DType::{self, BF16, F16, F32};
use millrace_ir::step::{self, PAGE_TOKENS};
use millrace_ir::{Program, Tensor};
use millrace_ops::composite::draw_program;
use millrace_ops::fused::{PagedAttention, Span};
use millrace_runtime::{Model, Request, Resident};
use millrace_testing::{request, run_batch};

use crate::attention::{input, spoilt, tolerance};
use crate::harness::{OnGpu, assert_close, calls, oracle, pool, rounds};

/// Sequences that grow together, on the GPU and on the host.
pub struct Decoding<'a> {
    pub gpu: OnGpu<'a>,
    oracle: Model,
    caches: [Arc<Resident>; 2],
    /// By sequence.
    tables: Vec<Vec<i64>>,
}

impl<'a> Decoding<'a> {
    pub fn new(pool: &'a Pool, program: &Program, random: &mut Rng, lengths: &[usize]) -> Self {
        let (gpu, oracle) = (OnGpu::load(pool, program, &Options::default()), oracle(program));
        let counts = lengths.iter().map(|len| len.div_ceil(PAGE_TOKENS));
        let mut pages = Vec::from_iter(0..counts.clone().sum::<usize>() as i64);
        random.shuffle(&mut pages);
        let caches = [&gpu.model, &oracle].map(|model| Arc::new(Resident::new(model.plan(), pages.len()).unwrap()));
        Self { gpu, oracle, caches, tables: counts.map(|count| pages.drain(..count).collect()).collect() }
    }

    fn request(
        &self,
        side: usize,
        chunks: &[(usize, Range<usize>)],
        inputs: &[(&str, Tensor)],
        outputs: &[&str],
    ) -> Request {
        let places =
            (0..).zip(chunks).flat_map(|(row, (_, positions))| positions.clone().map(move |at| (at as i64, row)));
        let (positions, rows): (Vec<i64>, Vec<i64>) = places.unzip();
        let columns = chunks.iter().map(|(_, positions)| positions.end.div_ceil(PAGE_TOKENS)).max().unwrap_or(0);
        // Pages past a sequence's end are never read.
        let table = |(sequence, positions): &(usize, Range<usize>)| {
            let mut table = self.tables[*sequence][..positions.end.div_ceil(PAGE_TOKENS)].to_vec();
            table.resize(columns, -1);
            table
        };
        let tables = Tensor::from_vec(vec![chunks.len(), columns], chunks.iter().flat_map(table).collect());
        let paging = [
            (step::POSITIONS, Tensor::vector(positions)),
            (step::SEQUENCES, Tensor::vector(rows)),
            (step::PAGES, tables),
        ];
        let request = request([&self.gpu.model, &self.oracle][side], &[inputs, &paging].concat(), outputs).unwrap();
        request.with_resident(self.caches[side].clone()).unwrap()
    }

    /// Runs these positions of these sequences.
    #[track_caller]
    pub fn check(&self, chunks: &[(usize, Range<usize>)], inputs: &[(&str, Tensor)], tolerance: f64, case: &str) {
        self.check_outputs(chunks, inputs, &[], tolerance, case);
    }

    #[track_caller]
    fn check_outputs(
        &self,
        chunks: &[(usize, Range<usize>)],
        inputs: &[(&str, Tensor)],
        outputs: &[&str],
        tolerance: f64,
        case: &str,
    ) {
        let expected = run_batch(&self.oracle, &[self.request(1, chunks, inputs, outputs)]).remove(0).unwrap();
        let answer = self.gpu.run(&[self.request(0, chunks, inputs, outputs)]).remove(0).unwrap();
        assert_close(&answer, &expected, tolerance, &format!("{case}, {chunks:?}"));
    }
}

fn widths(layer: PagedAttention) -> [(&'static str, usize); 3] {
    let PagedAttention { heads, key_heads, depth, value_depth, .. } = layer;
    [("q", heads * depth), ("k", key_heads * depth), ("v", key_heads * value_depth)]
}

/// Two layers, of which the second has a window, and other keys and values.
fn program(dtype: DType, layer: PagedAttention, reach: usize) -> Program {
    let mut inputs = Vec::from_iter(widths(layer).map(|(name, width)| input(name, dtype, &[0, width])));
    inputs.extend_from_slice(&step::inputs()[1..4]);
    let program = draw_program(inputs, |trace| {
        let mut operands = [0, 1, 2, 3, 4, 5].map(|index| trace.optional(index));
        let whole = trace.apply(layer.op(), operands)?;
        for index in [1, 2] {
            operands[index] = Some(trace.operand(index)?.with_number("Mul", -1)?);
        }
        let windowed = trace.apply(PagedAttention { resident: 1, reach: Some(reach), ..layer }.op(), operands)?;
        Ok(vec![("whole", whole), ("windowed", windowed)])
    });
    program.unwrap()
}

pub fn layer([key_heads, group, depth, value_depth]: [usize; 4]) -> PagedAttention {
    PagedAttention {
        resident: 0,
        heads: key_heads * group,
        key_heads,
        depth,
        value_depth,
        scale: 0.4,
        reach: None,
        span: Span::ALL,
        has_half_cache: false,
    }
}

fn tokens(
    random: &mut Rng,
    dtype: DType,
    layer: PagedAttention,
    count: usize,
    odd: bool,
) -> [(&'static str, Tensor); 3] {
    widths(layer).map(|(name, width)| {
        let odd = usize::from(odd && random.u8(..6) == 0);
        (name, spoilt(random, dtype, &[count, width], odd))
    })
}

/// Each size is key heads, heads that share one, depth, depth of values, and the longest sequence.
fn check(dtypes: &[DType], sizes: &[[usize; 5]]) {
    let Some(pool) = pool() else { return };
    for (seed, &[sizes @ .., longest]) in sizes.iter().cycle().take(rounds() * sizes.len()).enumerate() {
        let (random, dtype, layer) = (&mut Rng::with_seed(seed as u64), dtypes[seed % dtypes.len()], layer(sizes));
        let (reach, lengths) = ([70, 15, 0, 16, 130][seed % 5], [longest, longest / 2, 18, 5]);
        let decoding = Decoding::new(&pool, &program(dtype, layer, reach), random, &lengths);
        let mut done = [0; 4];
        while done != lengths {
            let mut chunks = Vec::new();
            for (sequence, (done, length)) in done.iter_mut().zip(lengths).enumerate() {
                // Each ends with a few single tokens.
                let most = (length - *done).saturating_sub(3).max(1);
                let len = random.choice([0, 1, 1, 2, 17, 90]).unwrap().min(most).min(length - *done);
                chunks.extend((len > 0).then_some((sequence, *done..*done + len)));
                *done += len;
            }
            random.shuffle(&mut chunks);
            let inputs = tokens(random, dtype, layer, chunks.iter().map(|it| it.1.len()).sum(), seed % 3 == 1);
            decoding.check(&chunks, &inputs, tolerance(dtype), &format!("seed {seed}, {dtype}, {layer:?}"));
        }
    }
}

#[test]
fn tensor_cores_agree_with_plain_evaluation() {
    check(
        &[F16, BF16],
        &[[2, 3, 16, 16, 280], [2, 1, 5, 19, 200], [1, 2, 128, 128, 140], [1, 1, 256, 256, 80], [1, 70, 8, 8, 134]],
    );
}

#[test]
fn fp32_agrees_with_plain_evaluation() {
    check(&[F32], &[[2, 3, 16, 16, 200], [2, 1, 5, 19, 150], [1, 2, 128, 96, 80], [1, 18, 4, 256, 40]]);
}

#[test]
fn tokens_attend_to_their_own_and_to_an_encoders_keys_in_one_cache() {
    let Some(pool) = pool() else { return };
    for (seed, (dtype, keys)) in (0..).zip([(F16, 300), (F32, 150), (F16, 7)]) {
        let (random, layer, first) = (&mut Rng::with_seed(seed), layer([2, 3, 16, 16]), step::first_position(keys));
        let mut inputs = Vec::from_iter(widths(layer).map(|(name, width)| input(name, dtype, &[0, width])));
        inputs.extend_from_slice(&step::inputs()[1..4]);
        let program = draw_program(inputs, |trace| {
            let apply = |span, absent: &[usize]| {
                let operands = [0, 1, 2, 3, 4, 5].map(|at| trace.optional(at).filter(|_| !absent.contains(&at)));
                trace.apply(PagedAttention { span, ..layer }.op(), operands)
            };
            let (own, encoded) = (Span { first, ..Span::ALL }, Span { first: 0, last: keys - 1 });
            Ok(vec![("stored", apply(encoded, &[0])?), ("own", apply(own, &[])?), ("cross", apply(encoded, &[1, 2])?)])
        });
        let decoding = Decoding::new(&pool, &program.unwrap(), random, &[first + 40; 2]);
        let mut run = |chunks: &[(usize, Range<usize>)], outputs: &[&str]| {
            let inputs = tokens(random, dtype, layer, chunks.iter().map(|it| it.1.len()).sum(), false);
            decoding.check_outputs(chunks, &inputs, outputs, tolerance(dtype), &format!("{dtype}, {keys} keys"));
        };
        (0..2).for_each(|sequence| run(&[(sequence, 0..keys)], &["stored"]));
        for ranges in [[0..1, 0..30], [1..5, 30..31], [5..6, 31..32], [6..7, 32..33], [7..8, 33..34]] {
            run(&Vec::from_iter((0..).zip(ranges.map(|it| first + it.start..first + it.end))), &["own", "cross"]);
        }
    }
}

#[test]
fn a_sequence_reads_the_shared_pages_that_a_later_one_writes_in_the_same_step() {
    let Some(pool) = pool() else { return };
    let (random, layer) = (&mut Rng::with_seed(0), layer([2, 3, 16, 16]));
    let mut decoding = Decoding::new(&pool, &program(F16, layer, 70), random, &[40, 40]);
    decoding.tables[0] = [&decoding.tables[1][..2], &decoding.tables[0][2..]].concat();
    decoding.check(&[(0, 32..40), (1, 0..35)], &tokens(random, F16, layer, 43, false), tolerance(F16), "");
}

#[test]
fn decoding_many_sequences_replays_a_graph_as_they_grow() {
    let Some(pool) = pool() else { return };
    let (random, layer) = (&mut Rng::with_seed(0), layer([2, 3, 16, 16]));
    let decoding = Decoding::new(&pool, &program(F16, layer, 70), random, &[160; 140]);
    let mut step = |chunks: &[(usize, Range<usize>)]| {
        let inputs = tokens(random, F16, layer, chunks.iter().map(|it| it.1.len()).sum(), false);
        decoding.check(chunks, &inputs, tolerance(F16), "");
    };
    // More chunks than a block has threads.
    step(&Vec::from_iter((0..140).map(|sequence| (sequence, 0..if sequence == 0 { 120 } else { 1 }))));
    let count = |name| calls(name).map(|calls| calls.len());
    let mut warm = None;
    for turn in 0..30 {
        step(&[(0, 120 + turn..121 + turn), (139, 1 + turn..2 + turn)]);
        warm = if turn == 3 { count("cuGraphLaunch") } else { warm };
    }
    assert_eq!(count("cuGraphLaunch"), warm.map(|replays| replays + 26));
}
