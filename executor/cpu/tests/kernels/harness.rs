//! Runs a kernel and its operator's plain evaluation, and compares them.

use std::sync::LazyLock;

use fastrand::Rng;
use millrace_cpu::{Cpu, Isa};
use millrace_ir::{ConstId, DType, Data, DataMut, Fact, Op, OwnedData, Result, Tensor, Value, View};
use millrace_ops::number::converted;
use millrace_ops::{Inputs, NoBlocks, Output, RunContext, build};
use millrace_runtime::{Backend, Kernel};

pub static CPUS: LazyLock<Vec<[Cpu; 2]>> =
    LazyLock::new(|| Isa::available().map(|isa| [1, 3].map(|threads| Cpu::with_isa(threads, isa))).collect());

pub fn noise(rng: &mut Rng, shape: &[usize]) -> Tensor {
    Tensor::from_vec(shape.to_vec(), (0..shape.iter().product()).map(|_: usize| 4.0 * rng.f32() - 2.0).collect())
}

/// Noise with a few of these values in it.
pub fn sprinkled(rng: &mut Rng, shape: &[usize], values: &[f32]) -> Tensor {
    let plain = noise(rng, shape);
    Tensor::from_vec(
        shape.to_vec(),
        plain.data().iter().map(|&x| if rng.u32(..40) == 0 { *rng.choice(values).unwrap() } else { x }).collect(),
    )
}

pub fn pick<const N: usize>(rng: &mut Rng, sizes: [usize; N]) -> usize {
    sizes[rng.usize(..N)]
}

/// The byte that a result holds until it is written.
pub const DIRT: u8 = 0x55;

fn launch(cpu: &Cpu, op: &Op, operands: &[Option<Tensor>], like: &Tensor) -> Option<Tensor> {
    launch_within(&NoBlocks, cpu, op, operands, like).map(|(outcome, result)| outcome.map(|()| result).unwrap())
}

/// The kernel for these operands, as constants.
pub fn prepare(cpu: &Cpu, op: &Op, operands: &[Option<Tensor>]) -> Option<Box<dyn Kernel>> {
    let value = |tensor: &Tensor| Value {
        name: String::new(),
        fact: Fact::of(tensor.view()),
        constant: Some(ConstId(0)),
        ..Value::default()
    };
    let values: Vec<_> = operands.iter().map(|operand| operand.as_ref().map(value)).collect();
    cpu.prepare(op, &values.iter().map(Option::as_ref).collect::<Vec<_>>()).unwrap()
}

/// `None` if there is no kernel.
pub fn launch_within(
    context: &dyn RunContext,
    cpu: &Cpu,
    op: &Op,
    operands: &[Option<Tensor>],
    like: &Tensor,
) -> Option<(Result<()>, Tensor)> {
    let kernel = prepare(cpu, op, operands)?;
    let mut views: Vec<_> = operands.iter().map(|operand| operand.as_ref().map(Tensor::view)).collect();
    let packed = kernel.packing().map(|packing| {
        let mut memory = OwnedData::zeroed(DType::U8, packing.size_bytes());
        let DataMut::Bytes(bytes) = memory.as_mut() else { unreachable!() };
        packing.pack(views[packing.operand()].unwrap(), bytes);
        (packing.operand(), memory.into_tensor(DType::U8, vec![packing.size_bytes()]))
    });
    if let Some((operand, packed)) = &packed {
        views[*operand] = views[*operand].map(|view| View { raw: Data::Bytes(packed.data()), ..view });
    }
    let mut results = [Output::on_heap(like.dtype(), Some(like.shape().to_vec()), usize::MAX)];
    if let DataMut::Bytes(dirty) = results[0].raw().unwrap() {
        dirty.fill(DIRT);
    }
    let outcome = kernel.launch(&Inputs::new(&views, context), &mut results);
    let [result] = results;
    Some((outcome, result.into_tensor().unwrap()))
}

/// `None` if the operator refuses the operands, or its result is empty.
pub fn oracle(op: &Op, operands: &[Option<Tensor>]) -> Option<Tensor> {
    let views: Vec<_> = operands.iter().map(|operand| operand.as_ref().map(Tensor::view)).collect();
    let results = build(op, views.len(), 1).and_then(|operator| operator.evaluate(&views, usize::MAX));
    results.ok()?.pop().filter(|result| !result.view().is_empty())
}

/// What the kernel gives on each instruction set. Threads must not change it.
pub fn tuned(op: &Op, operands: &[Option<Tensor>], like: &Tensor) -> Vec<(&'static str, Tensor)> {
    let on = |cpus: &'static [Cpu; 2]| {
        let set = cpus[0].instruction_set();
        let [Some(alone), Some(shared)] = cpus.each_ref().map(|cpu| launch(cpu, op, operands, like)) else {
            panic!("no kernel for {op:?} on {set}");
        };
        assert!(alone == shared, "threads changed the bits of {op:?} on {set}");
        (set, alone)
    };
    CPUS.iter().map(on).collect()
}

/// Holds each element to what `tolerance` gives for its expected value.
pub fn compare(what: &str, op: &Op, operands: &[Option<Tensor>], expected: &Tensor, tolerance: impl Fn(f64) -> f64) {
    let shapes: Vec<_> = operands.iter().map(|operand| operand.as_ref().map(Tensor::shape)).collect();
    let wanted = converted::<f64>(expected.view());
    for (set, result) in tuned(op, operands, expected) {
        for (at, (&got, &want)) in converted::<f64>(result.view()).iter().zip(wanted.iter()).enumerate() {
            let near = expected.dtype().is_float() && want.is_finite() && (got - want).abs() <= tolerance(want);
            assert!(
                got == want || near || (got.is_nan() && want.is_nan()),
                "element {at} is {got:e}, not {want:e}: {what}, {set}, {op:?} on {shapes:?}"
            );
        }
    }
}

/// Makes one FP32 operand odd, and says how. There is one large number at most, so that no order of a sum matters.
fn spoil(rng: &mut Rng, operands: &mut [Option<Tensor>]) -> Option<String> {
    let mut floats: Vec<_> = operands.iter_mut().enumerate().filter_map(|(at, it)| Some((at, it.as_mut()?))).collect();
    floats.retain(|(_, it)| it.dtype() == DType::F32 && !it.view().is_empty());
    let chosen = if rng.bool() { 0 } else { rng.choice(0..floats.len())? };
    let (position, operand) = floats.into_iter().nth(chosen)?;
    let (mut shape, mut elements) = (operand.shape().to_vec(), operand.data::<f32>().to_vec());
    let place = rng.usize(..elements.len());
    let how = match rng.u32(..8) {
        0..=2 => {
            let odd = rng.choice([f32::NAN, f32::INFINITY, f32::NEG_INFINITY])?;
            elements[place] = odd;
            format!("one {odd}")
        }
        3..=5 => {
            let odd = rng.choice([1e3, -1e5, 1e9, -1e20, 1e30, f32::MAX, f32::MIN])?;
            elements[place] = odd;
            format!("one {odd:e}")
        }
        7 if position == 0 && !shape.is_empty() => {
            let axis = rng.usize(..shape.len());
            (shape[axis], elements) = (0, Vec::new());
            "an empty axis".to_owned()
        }
        _ => {
            let odd = rng.choice([0.0, -0.0, 1e-41, f32::MIN_POSITIVE, 1.3, f32::NAN])?;
            elements.fill(odd);
            format!("all {odd:e}")
        }
    };
    *operand = Tensor::from_vec(shape, elements);
    Some(format!("{how} in operand {position}"))
}

/// Checks `count` cases, leaving out those that the operator refuses or that have an empty result.
///
/// Each is checked again with odd values. Those loosen the tolerance only of the elements that they make large.
/// `TEST_KERNEL_ROUNDS` multiplies the count.
pub fn check(count: u64, case: impl Fn(&mut Rng) -> (Op, Vec<Option<Tensor>>)) {
    let count = count * std::env::var("TEST_KERNEL_ROUNDS").map_or(1, |rounds| rounds.parse().unwrap());
    let mut checked = 0;
    for seed in 0..count {
        let rng = &mut Rng::with_seed(seed);
        let (op, mut operands) = case(rng);
        let Some(expected) = oracle(&op, &operands) else { continue };
        let scale =
            converted::<f64>(expected.view()).iter().filter(|x| x.is_finite()).fold(1.0, |most, x| x.abs().max(most));
        compare(&format!("seed {seed}"), &op, &operands, &expected, |_| 2e-5 * scale);
        checked += 1;
        if let Some(how) = spoil(rng, &mut operands)
            && let Some(expected) = oracle(&op, &operands)
        {
            compare(&format!("seed {seed}, {how}"), &op, &operands, &expected, |want| 1e-4 * want.abs().max(scale));
        }
    }
    assert!(checked > count / 2, "only {checked} cases were valid");
}
