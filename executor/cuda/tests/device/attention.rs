//! Attention over whole tensors, against plain evaluation.

use fastrand::Rng;
use millrace_compiler::Options;
use millrace_ir::DType::{self, BF16, F16, F32, I64};
use millrace_ir::{Axis, Op, Program, Tensor, TensorSpec};
use millrace_ops::composite::draw_program;
use millrace_ops::evaluate;
use millrace_ops::fused::{Attention, Window, cast};
use millrace_testing::{noise, request};

use crate::harness::{OnGpu, assert_close, pool, rounds};

const NAMES: [&str; 6] = ["q", "k", "v", "mask", "offsets", "lengths"];
const BY_TOKEN: [usize; 4] = [0, 2, 1, 3];

/// Weights and results are rounded to the type.
pub fn tolerance(dtype: DType) -> f64 {
    match dtype {
        F16 => 2e-3,
        BF16 => 1.6e-2,
        _ => 1e-5,
    }
}

/// An input whose sizes of 0 are any.
pub fn input(name: &str, dtype: DType, sizes: &[usize]) -> TensorSpec {
    let axis = |(at, &size)| if size == 0 { Axis::Named(format!("{name}{at}")) } else { Axis::Fixed(size) };
    TensorSpec { name: name.into(), dtype, shape: Some(sizes.iter().enumerate().map(axis).collect()), default: None }
}

/// Noise, in which so many elements are not finite.
pub fn spoilt(random: &mut Rng, dtype: DType, shape: &[usize], count: usize) -> Tensor {
    let mut elements = noise(shape, random.u64(..)).data::<f32>().to_vec();
    for _ in 0..count.min(elements.len()) {
        let at = random.usize(..elements.len());
        elements[at] = random.choice([f32::NAN, f32::INFINITY, f32::NEG_INFINITY]).unwrap();
    }
    cast(Tensor::from_vec(shape.to_vec(), elements).view(), dtype).unwrap()
}

struct Case {
    dtype: DType,
    depths: [usize; 2],
    attention: Attention,
    /// Its type, and whether it has one row for all queries.
    mask: Option<(DType, bool)>,
    has_bounds: bool,
}

impl Case {
    /// The shape of Q, K or V that is `[batch, heads, length, depth]` once it is transposed.
    fn shape(&self, index: usize, [batch, heads, length]: [usize; 3]) -> [usize; 4] {
        let (mut shape, sizes) = ([0; 4], [batch, heads, length, self.depths[index / 2]]);
        self.attention.perms[index].into_iter().zip(sizes).for_each(|(place, size)| shape[place] = size);
        shape
    }

    fn program(&self) -> Program {
        let mut specs = Vec::from_iter((0..3).map(|at| Some(input(NAMES[at], self.dtype, &self.shape(at, [0; 3])))));
        specs.push(self.mask.map(|(dtype, has_one_row)| input("mask", dtype, &[0, 0, has_one_row.into(), 0])));
        specs.extend(NAMES[4..].iter().map(|name| self.has_bounds.then(|| input(name, I64, &[0]))));
        let program = draw_program(specs.iter().flatten().cloned().collect(), |trace| {
            let mut given = (0..).map_while(|index| trace.optional(index));
            let operands = [0, 1, 2, 3, 4, 5].map(|at| specs[at].as_ref().and_then(|_| given.next()));
            Ok(vec![("y", trace.apply(self.attention.op(), operands)?)])
        });
        program.unwrap()
    }

    fn operands(&self, random: &mut Rng, longest: usize) -> Vec<Option<Tensor>> {
        let (batch, key_heads, queries) = (random.usize(1..3), random.usize(1..3), random.usize(1..longest));
        let keys = random.choice([queries, queries, random.clone().usize(..longest), 1]).unwrap();
        let heads = key_heads * if self.attention.shares_heads { random.usize(1..3) } else { 1 };
        let or_one = |random: &mut Rng, size| if random.u8(..4) == 0 { 1 } else { size };
        let outer = [
            [batch, heads, queries],
            [or_one(random, batch), key_heads, keys],
            [or_one(random, batch), or_one(random, key_heads), keys],
        ];
        let is_odd = random.bool();
        let mut operands = Vec::from_iter((0..3).map(|index| {
            let count = if is_odd { random.usize(..2 + index) } else { 0 };
            Some(spoilt(random, self.dtype, &self.shape(index, outer[index]), count))
        }));
        operands.push(self.mask.map(|(dtype, has_one_row)| {
            let rows = if has_one_row { 1 } else { or_one(random, queries) };
            let shape = [or_one(random, batch), or_one(random, heads), rows, or_one(random, keys)];
            let mut mask = noise(&shape, random.u64(..)).data::<f32>().to_vec();
            for row in mask.chunks_mut(shape[3].max(1)) {
                let cut = random.choice([0, random.clone().usize(..=row.len()), row.len() / 2]).unwrap();
                let hidden = if random.bool() { &mut row[cut..] } else { &mut row[..cut] };
                hidden.fill(random.choice([f32::NEG_INFINITY, f32::NEG_INFINITY, f32::MIN]).unwrap());
            }
            cast(Tensor::from_vec(shape.to_vec(), mask).view(), dtype).unwrap()
        }));
        operands.extend([-9..keys as i64 / 2 + 1, -1..keys as i64 * 3 / 2 + 1].map(|range| {
            let list = (0..or_one(random, batch)).map(|_| random.i64(range.clone()));
            Some(Tensor::vector(list.collect())).filter(|_| self.has_bounds)
        }));
        operands
    }
}

fn named(operands: &[Option<Tensor>]) -> Vec<(&'static str, Tensor)> {
    NAMES.into_iter().zip(operands).filter_map(|(name, tensor)| Some((name, tensor.clone()?))).collect()
}

fn plainly(op: &Op, operands: &[Option<Tensor>]) -> Tensor {
    evaluate(op, &Vec::from_iter(operands.iter().map(|it| it.as_ref().map(Tensor::view)))).unwrap()
}

fn check(dtypes: &[DType], depths: &[[usize; 2]]) {
    let Some(pool) = pool() else { return };
    for (seed, &depths) in depths.iter().cycle().take(rounds() * depths.len()).enumerate() {
        let (random, dtype) = (&mut Rng::with_seed(seed as u64), dtypes[seed % dtypes.len()]);
        let [q, k, v, out_perm] = [0; 4].map(|_| {
            let mut perm = if random.bool() { BY_TOKEN } else { Attention::UNMOVED };
            random.shuffle(&mut perm[..if seed % 4 == 3 { 4 } else { 0 }]);
            perm
        });
        let windows = [Window::CAUSAL, Window::default(), Window { before: Some(20), after: Some(3) }];
        let attention = Attention {
            perms: [q, k, v],
            out_perm,
            scale: random.choice([0.4, 0.4, -0.3]).unwrap(),
            window: windows[seed % 3],
            shares_heads: random.bool(),
            nan_to_zero: seed % 5 == 2,
            masked_to_zero: seed % 5 > 2 || seed == 1,
        };
        let masks = [None, Some((F32, true)), Some((dtype, false)), Some((F32, false)), Some((dtype, true))];
        let case = Case { dtype, depths, attention, mask: masks[(seed + seed / 5) % 5], has_bounds: random.bool() };
        let gpu = OnGpu::load(&pool, &case.program(), &Options::default());
        for _ in 0..2 {
            let longest = if depths[0] > 64 { 80 } else { 150 };
            let batch = [longest, 20, 4].map(|longest| case.operands(random, longest));
            let requests = batch.each_ref().map(|it| request(&gpu.model, &named(it), &[]).unwrap());
            for (answer, operands) in gpu.run(&requests).into_iter().zip(&batch) {
                let shapes = Vec::from_iter(operands.iter().flatten().map(Tensor::shape));
                let what = format!("seed {seed}, {dtype}, {attention:?}, {shapes:?}");
                assert_close(&answer.unwrap(), &[plainly(&attention.op(), operands)], tolerance(dtype), &what);
            }
        }
    }
}

#[test]
fn tensor_cores_agree_with_plain_evaluation() {
    check(&[F16, BF16], &[[64, 64], [16, 16], [32, 8], [24, 40], [5, 3], [128, 128], [256, 256], [136, 72], [8, 8]]);
}

#[test]
fn fp32_agrees_with_plain_evaluation() {
    check(&[F32], &[[64, 64], [5, 3], [80, 96], [24, 40], [128, 128], [256, 130]]);
}

#[test]
fn a_key_that_a_query_does_not_see_has_no_part_in_its_result() {
    let Some(pool) = pool() else { return };
    let attention = Attention { window: Window { before: Some(30), ..Window::CAUSAL }, ..Attention::default() };
    for dtype in [F16, F32] {
        let case = Case { dtype, depths: [16; 2], attention, mask: None, has_bounds: true };
        let gpu = OnGpu::load(&pool, &case.program(), &Options::default());
        let mut elements = noise(&[100, 16], 0).data::<f32>().to_vec();
        [40, 90].into_iter().for_each(|key| elements[key * 16..][..16].fill(f32::NAN));
        let [q, k] = [noise(&[1, 1, 100, 16], 1), Tensor::from_vec(vec![1, 1, 100, 16], elements)];
        let [q, k] = [q, k].map(|it| cast(it.view(), dtype).ok());
        let operands = [q, k.clone(), k, None, Some(Tensor::vector(vec![0i64])), Some(Tensor::vector(vec![90i64]))];
        let answer = gpu.run(&[request(&gpu.model, &named(&operands), &[]).unwrap()]).remove(0).unwrap();
        for (query, row) in cast(answer[0].view(), F32).unwrap().data::<f32>().chunks(16).enumerate() {
            assert!(row.iter().all(|it| it.is_nan() == (40..=70).contains(&query)), "{dtype}, query {query}");
        }
        assert_close(&answer, &[plainly(&attention.op(), &operands)], tolerance(dtype), "");
    }
}
