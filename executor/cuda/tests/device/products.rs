//! Matrix products in every type and encoding, by every way that they can go.

use std::sync::Arc;

use fastrand::Rng;
use millrace_compiler::{Options, Quantize, compile};
use millrace_cuda::CudaTarget;
use millrace_cuda::driver::{Pool, Precision};
use millrace_ir::{DType, Device, Op, Target, Tensor, Threshold, Value};
use millrace_ops::fused::cast;
use millrace_runtime::{Model, Plain, Prepared};
use millrace_testing::{Source, explained, noise, request, run};
use serde_json::json;

use crate::harness::{OnGpu, assert_close, calls, oracle, pool, with_fault};

const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => 3e-3,
        DType::BF16 => 3e-2,
        _ => 2e-6,
    }
}

fn floats(mut source: Source, name: &str, dtype: DType, shape: &[usize]) -> Source {
    let seed = source.0["constants"].as_array().unwrap().len() as u64;
    source.constant(name, dtype.name(), shape, json!(noise(shape, seed).data::<f32>()));
    source
}

fn bytes(mut source: Source, name: &str, dtype: DType, shape: &[usize], random: &mut Rng) -> Source {
    let least = if dtype == DType::I8 { -128 } else { 0 };
    let levels = Vec::from_iter((0..shape.iter().product()).map(|_: usize| random.i32(least..least + 256)));
    source.constant(name, dtype.name(), shape, json!(levels));
    source
}

/// Noise for each input of a model, with `rows` for any size that is not fixed.
fn inputs<'a>(source: &'a Source, rows: usize, random: &mut Rng) -> Vec<(&'a str, Tensor)> {
    let input = |spec: &'a serde_json::Value| {
        let sizes = spec["shape"].as_array().unwrap().iter();
        let shape = Vec::from_iter(sizes.map(|size| size.as_u64().map_or(rows, |size| size as usize)));
        let dtype = DType::all().find(|dtype| dtype.name() == spec["datatype"]).unwrap();
        let range = if dtype.size() == 1 { 0..256 } else { -16..16 };
        let integers = Vec::from_iter((0..shape.iter().product()).map(|_: usize| random.i64(range.clone())));
        let tensor = if dtype.is_float() { noise(&shape, random.u64(..)) } else { Tensor::from_vec(shape, integers) };
        (spec["name"].as_str().unwrap(), cast(tensor.view(), dtype).unwrap())
    };
    source.0["inputs"].as_array().unwrap().iter().map(input).collect()
}

/// Each batch is a list of its requests' rows.
#[track_caller]
fn compare(gpu: &OnGpu<'_>, oracle: &Model, source: &Source, batches: &[&[usize]], tolerance: f64) {
    let mut random = Rng::with_seed(0);
    for &rows in batches {
        let batch = Vec::from_iter(rows.iter().map(|&rows| inputs(source, rows, &mut random)));
        let requests = Vec::from_iter(batch.iter().map(|inputs| request(&gpu.model, inputs, &[]).unwrap()));
        for (answer, inputs) in gpu.run(&requests).into_iter().zip(&batch) {
            let case = format!("{rows:?} rows of {} in {}", source.0["inputs"], source.0["ops"]);
            assert_close(&answer.unwrap(), &run(oracle, inputs, &[]).unwrap(), tolerance, &case);
        }
    }
}

#[track_caller]
fn check<'a>(pool: &'a Pool, source: &Source, batches: &[&[usize]], tolerance: f64) -> OnGpu<'a> {
    let program = source.import().unwrap();
    let gpu = OnGpu::load(pool, &program, &Options::default());
    compare(&gpu, &oracle(&program), source, batches, tolerance);
    gpu
}

/// On both sides of each count of rows at which the way changes.
const BATCHES: &[&[usize]] = &[&[1], &[3], &[2, 0, 5], &[9, 7], &[17], &[30, 3], &[70]];

/// Layers with every part of an epilogue and with none, either way round, and of depths that suit each kernel.
fn layers(dtype: DType, weights: DType) -> Source {
    let mut source = Source::new(&format!("x:{0}[n,1184] r:{0}[n,21] odd:{0}[n,13]", dtype.name()), "y z w");
    for (name, shape) in [("u", [1184, 21]), ("v", [3, 1184]), ("o", [13, 70])] {
        source = floats(source, &format!("{name}0"), weights, &shape)
            .ops(&format!("{name} = Cast {name}0 to={}", dtype.name()));
    }
    floats(floats(source, "b", dtype, &[21]), "c", dtype, &[70]).ops(
        "p = MatMul x u; q = Add p b; s = Add q r; y = Relu s; t = Transpose v; z = MatMul x t; m = MatMul odd o; w = Add m c",
    )
}

#[test]
fn linear_layers_take_weights_of_each_float_type() {
    let Some(pool) = pool() else { return };
    for [dtype, weights] in [[0, 0], [1, 1], [2, 2], [0, 1], [0, 2]].map(|pair| pair.map(|at| FLOATS[at])) {
        let gpu = check(&pool, &layers(dtype, weights), BATCHES, tolerance(dtype));
        let held = explained(&gpu.model).weights_bytes as usize;
        assert!(held < (24 * 1184 + 13 * 70 + 200) * weights.size(), "{weights} weights take {held} bytes");
    }
}

fn in_blocks(dtype: DType, [bits, block, depth, columns]: [usize; 4], zero_points: Option<DType>) -> Source {
    let (mut random, blocks) = (Rng::with_seed(block as u64), depth.div_ceil(block));
    let source = Source::new(&format!("x:{0}[n,{depth}] r:{0}[n,{columns}]", dtype.name()), "y");
    let source = bytes(source, "q", DType::U8, &[columns, blocks, block * bits / 8], &mut random);
    let source = floats(floats(source, "s", dtype, &[columns * blocks]), "b", dtype, &[columns]);
    let source = match zero_points {
        Some(DType::U8) => bytes(source, "z", DType::U8, &[columns * (blocks * bits).div_ceil(8)], &mut random),
        _ => floats(source, "z", dtype, &[columns * blocks]),
    };
    let (zero, sizes) =
        (zero_points.map_or("_", |_| "z"), format!("K={depth} N={columns} bits={bits} block_size={block}"));
    source.ops(&format!("p = com.microsoft.MatMulNBits x q s {zero} _ b {sizes}; a = Add p r; y = Abs a"))
}

#[test]
fn linear_layers_take_weights_in_blocks() {
    let Some(pool) = pool() else { return };
    let cases = [
        (DType::F32, [4, 32, 4384, 9], None),
        (DType::F32, [8, 16, 96, 17], Some(DType::F32)),
        (DType::F32, [2, 64, 352, 8], Some(DType::U8)),
        (DType::F32, [4, 16, 45, 3], Some(DType::U8)),
        (DType::F16, [4, 256, 416, 12], Some(DType::U8)),
        (DType::F16, [2, 16, 288, 5], None),
        (DType::F16, [8, 32, 160, 20], None),
    ];
    for (dtype, sizes, zero_points) in cases {
        check(&pool, &in_blocks(dtype, sizes, zero_points), BATCHES, tolerance(dtype).max(1e-5));
    }
}

#[test]
fn wide_layers_take_two_tiles_a_block_and_large_ones_go_in_strips() {
    let Some(pool) = pool() else { return };
    for dtype in [DType::F32, DType::F16] {
        check(&pool, &in_blocks(dtype, [4, 32, 32, 4101], None), &[&[9]], tolerance(dtype));
    }
    Threshold::shrink(u64::MAX);
    for weights in [DType::F16, DType::BF16] {
        check(&pool, &layers(DType::F32, weights), &[&[70], &[60, 90]], tolerance(DType::F32));
    }
}

#[test]
fn a_row_of_a_decoding_step_has_the_same_bits_among_any_others() {
    let Some(pool) = pool() else { return };
    for source in [layers(DType::F32, DType::BF16), layers(DType::BF16, DType::BF16)] {
        let (gpu, mut random) = (OnGpu::load(&pool, &source.import().unwrap(), &Options::default()), Rng::with_seed(1));
        let requests = [0; 16].map(|_| request(&gpu.model, &inputs(&source, 1, &mut random), &["y"]).unwrap());
        let all = gpu.run(&requests);
        assert!([0..1, 3..6, 4..12, 15..16].into_iter().all(|part| gpu.run(&requests[part.clone()]) == all[part]));
    }
}

#[test]
fn numbers_that_are_not_finite_reach_only_their_own_sums() {
    let Some(pool) = pool() else { return };
    for [dtype, weights] in [[DType::F32, DType::BF16], [DType::BF16; 2]] {
        let source = floats(Source::new(&format!("x:{}[n,32]", dtype.name()), "y"), "w", weights, &[32, 9]);
        let mut program = source.ops(&format!("v = Cast w to={}; y = MatMul x v", dtype.name())).import().unwrap();
        let spoil = |shape: &[usize], odd: &[(usize, f32)], dtype| {
            let mut values = noise(shape, 1).data::<f32>().to_vec();
            odd.iter().for_each(|&(at, value)| values[at] = value);
            cast(Tensor::from_vec(shape.to_vec(), values).view(), dtype).unwrap()
        };
        program.literals[0] =
            millrace_ir::Literal::Tensor(spoil(&[32, 9], &[(0, f32::INFINITY), (10, f32::NAN)], weights));
        let (gpu, oracle) = (OnGpu::load(&pool, &program, &Options::default()), oracle(&program));
        let odd = [(0, 1.0), (32, 0.0), (70, f32::NEG_INFINITY), (100, f32::from_bits(0x7f80_0001)), (130, f32::MAX)];
        for rows in [5, 20] {
            let x = [("x", spoil(&[rows, 32], &odd[..if rows == 5 { 4 } else { 5 }], dtype))];
            let answer = gpu.run(&[request(&gpu.model, &x, &[]).unwrap()]).remove(0).unwrap();
            assert_close(
                &answer,
                &run(&oracle, &x, &[]).unwrap(),
                tolerance(dtype),
                &format!("{rows} rows of {dtype}"),
            );
        }
    }
}

/// A head of one output, `Gemm` with each kind of addend, and stacks of matrices that broadcast.
fn assorted(dtype: DType) -> Source {
    let inputs = "x:T[n,40] r:T[n,7] a:T[2,1,n,5] b:T[3,5,66] t:T[40,n]".replace('T', dtype.name());
    let source = Source::new(&inputs, "head added scaled turned stacked");
    let constants: [(_, &[usize]); 4] = [("w", &[40, 1]), ("bias", &[1]), ("v", &[7, 40]), ("c", &[1, 7])];
    constants.into_iter().fold(source, |source, (name, shape)| floats(source, name, dtype, shape)).ops(
        "p = MatMul x w; head = Add p bias; added = Gemm x v r transB=1 alpha=0.5 beta=2.0;
         scaled = Gemm x v c transB=1 beta=0.5; turned = Gemm t v transA=1 transB=1 alpha=3.0; stacked = MatMul a b",
    )
}

#[test]
fn products_of_any_shape_are_right_on_our_kernel_and_on_the_library() {
    let Some(pool) = pool() else { return };
    for shrunk in [0, u64::MAX] {
        Threshold::shrink(shrunk);
        for dtype in FLOATS {
            check(&pool, &assorted(dtype), &[&[1], &[4, 0, 67]], tolerance(dtype));
        }
    }
}

#[test]
fn no_request_fails_when_the_library_refuses_and_it_is_asked_only_once() {
    if pool().is_none() {
        return;
    }
    Threshold::shrink(u64::MAX);
    for fault in ["heuristic-refuses-epilogues", "matmul-refuses-epilogues", "heuristic-refuses", "matmul-refuses"] {
        with_fault(fault, || {
            let pool = pool().unwrap();
            for source in [assorted(DType::F32), assorted(DType::F16), layers(DType::F32, DType::BF16)] {
                let dtype = if source.0["inputs"][0]["datatype"] == "FP16" { DType::F16 } else { DType::F32 };
                let gpu = check(&pool, &source, &[&[20]], tolerance(dtype));
                let (asked, called) = (calls("cublasLtMatmulAlgoGetHeuristic"), calls("cublasLtMatmul "));
                // Enough for a graph to be captured and replayed.
                compare(&gpu, &oracle(&source.import().unwrap()), &source, &[&[20][..]; 3], tolerance(dtype));
                assert_eq!(calls("cublasLtMatmulAlgoGetHeuristic"), asked, "{fault}");
                assert_eq!(calls("cublasLtMatmul ") == called, !fault.ends_with("epilogues"), "{fault}");
            }
        });
    }
}

#[test]
fn the_librarys_activations_are_used_only_when_precision_allows() {
    let Some(pool) = pool() else { return };
    let source = Source::new("x:FP32[n,24] r:FP32[n,9]", "y z").weights("u", &[24, 9]).weights("v", &[24, 9]);
    let source = source
        .weights("b", &[9])
        .ops("p = MatMul x u; q = Add p b; s = Add q r; y = Relu s; m = MatMul x v; z = Gelu m");
    let mut gpu = check(&pool, &source, &[&[5]], tolerance(DType::F32));
    let count =
        |epilogue| calls("cublasLtMatmul ").map(|calls| calls.iter().filter(|it| it.contains(epilogue)).count());
    let counts = || count("epilogue=6").zip(count("epilogue=32")).zip(calls("cuLaunchKernel").map(|it| it.len()));
    assert!(counts().is_none_or(|counts| counts == ((0, 0), 2)));
    gpu.precision = Precision::Tf32;
    compare(&gpu, &oracle(&source.import().unwrap()), &source, &[&[5]], 2e-3);
    assert!(counts().is_none_or(|counts| counts == ((1, 1), 2)));
}

/// Plans for the host with the GPU's operators, so that plain evaluation has the same quantised weights.
struct LikeCuda;

impl Target for LikeCuda {
    fn name(&self) -> &str {
        "like cuda"
    }

    fn supports(&self, op: &Op, operands: &[Option<&Value>]) -> bool {
        CudaTarget.supports(op, operands)
    }
}

#[test]
fn quantised_weights_stay_so_and_a_tied_table_is_held_once() {
    let Some(pool) = pool() else { return };
    // With the bits that a weight takes, on average.
    let cases = [(DType::F32, Quantize::Int8, 8.5), (DType::BF16, Quantize::Int4, 6.5)];
    for (dtype, quantize, bits) in cases {
        let source = floats(floats(Source::new("ids:INT64[n]", "y"), "t", dtype, &[96, 128]), "w", dtype, &[128, 128]);
        let source = source.ops("r = Gather t ids; h = MatMul r w; u = Transpose t; y = MatMul h u");
        let (program, options) = (source.import().unwrap(), Options { quantize, ..Options::default() });
        let gpu = OnGpu::load(&pool, &program, &options);
        assert_eq!(gpu.model.device_weights().len() as f64, f64::from((96 + 128) * 128) * bits / 8.0);
        let plan = Arc::new(compile(&program, &options, &LikeCuda).unwrap());
        let plain = Prepared::new(plan, &Plain).unwrap().load_in_memory(&program).unwrap();
        // The last case is widened in strips.
        Threshold::shrink(if quantize == Quantize::Int4 { u64::MAX } else { 0 });
        compare(&gpu, &plain, &source, BATCHES, tolerance(dtype));
        compare(&gpu, &oracle(&program), &source, &[&[9]], if bits > 8.0 { 0.02 } else { 0.15 });
        let stray = request(&gpu.model, &[("ids", Tensor::vector(vec![96i64]))], &[]).unwrap();
        assert!(gpu.run(&[stray]).remove(0).unwrap_err().message.contains("index 96 is out of range"));
    }
}

#[test]
fn a_narrow_table_stays_narrow_and_shares_its_copy_with_the_head() {
    let Some(pool) = pool() else { return };
    for (dtype, width) in [(DType::BF16, 64), (DType::F16, 37), (DType::F32, 3)] {
        let source = floats(Source::new("ids:INT32[n,2]", "r y"), "t", dtype, &[400, width]);
        let source = source.ops("w = Cast t to=FP32; r = Gather w ids; u = Transpose w; y = MatMul r u");
        let gpu = check(&pool, &source, &[&[1], &[0, 3, 20]], tolerance(DType::F32));
        assert_eq!(gpu.model.device_weights().len(), 400 * width * dtype.size());
    }
}

#[test]
fn products_of_bytes_are_exact() {
    let Some(pool) = pool() else { return };
    let mut random = Rng::with_seed(2);
    for [left, right] in [[DType::U8, DType::I8], [DType::I8, DType::U8]] {
        let inputs = format!("a:{0}[n,131] each:{0}[n] s:{0}[2,n,6] t:{1}[3,1,6,n]", left.name(), right.name());
        let mut source = Source::new(&inputs, "bare shifted stacked rounded");
        let constants: [(_, _, &[usize]); 4] =
            [("w", right, &[131, 67]), ("zs", right, &[67]), ("za", left, &[]), ("zb", right, &[])];
        for (name, dtype, shape) in constants {
            source = bytes(source, name, dtype, shape, &mut random);
        }
        let source = source.weights("scales", &[67]).ops(
            "bare = MatMulInteger a w; shifted = MatMulInteger a w each zs; stacked = MatMulInteger s t za zb;
             rounded = QLinearMatMul a 0.01 za w scales zs 20.0 zb",
        );
        check(&pool, &source, &[&[1], &[5, 0, 70]], 0.0);
    }
}

#[test]
fn a_dynamically_quantised_layer_has_the_answers_of_the_cpu() {
    let Some(pool) = pool() else { return };
    let mut random = Rng::with_seed(3);
    let source = bytes(Source::new("x:FP32[1,n,70]", "y q s z"), "w", DType::I8, &[70, 70], &mut random);
    let source = bytes(source, "zw", DType::I8, &[70], &mut random).weights("sw", &[70]).weights("b", &[70]).ops(
        "q,s,z = DynamicQuantizeLinear x; p = MatMulInteger q w z zw; f = Cast p to=FP32; both = Mul s sw;
         scaled = Mul f both; biased = Add scaled b; sum = Add biased x; y = Relu sum",
    );
    let gpu = check(&pool, &source, &[&[1], &[0], &[3, 130, 9]], 0.0);
    assert!(explained(&gpu.model).steps.iter().any(|step| step.op.contains("QuantizedLinear")));
    let oracle = oracle(&source.import().unwrap());
    for odd in [0.0, f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        let x = [(
            "x",
            Tensor::from_vec(vec![1, 1, 70], [[odd, odd.min(1.0)], [0.0; 2]].concat().repeat(18)[..70].to_vec()),
        )];
        let answer = gpu.run(&[request(&gpu.model, &x, &[]).unwrap()]).remove(0).unwrap();
        assert_close(&answer, &run(&oracle, &x, &[]).unwrap(), 0.0, &format!("{odd}"));
    }
}

#[test]
fn quantised_networks_do_not_go_back_and_forth() {
    let devices = |layer: &str| {
        let (source, random) = (Source::new("x0:FP32[n,64,56,56]", "x3"), &mut Rng::with_seed(4));
        let source = bytes(bytes(source, "w", DType::I8, &[64, 64, 1, 1], random), "m", DType::I8, &[56, 56], random);
        let source = bytes(bytes(source, "z", DType::U8, &[], random), "zw", DType::I8, &[], random);
        let layer = format!("{layer}; a# = Add y# x@; x# = Relu a#");
        let numbered = |at: usize| layer.replace('#', &(at + 1).to_string()).replace('@', &at.to_string());
        let program = (0..3).fold(source, |source, at| source.ops(&numbered(at))).import().unwrap();
        let plan = compile(&program, &Options::default(), &CudaTarget).unwrap();
        Vec::from_iter(plan.root.regions.iter().map(|region| region.device))
    };
    let dynamic = |product| {
        format!("q#,s#,z# = DynamicQuantizeLinear x@; p# = {product} z#; f# = Cast p# to=FP32; y# = Mul f# s#")
    };
    let fixed = |step: &str| format!("q# = QuantizeLinear x@ 0.1 z; {step}; y# = DequantizeLinear p# 0.3 z");
    let qdq =
        "d# = DequantizeLinear q# 0.1 z; v# = DequantizeLinear w 0.2 zw; c# = Conv d# v#; p# = QuantizeLinear c# 0.3 z";
    for layer in [dynamic("MatMulInteger q# m"), fixed("p# = QLinearMatMul q# 0.1 z m 0.2 zw 0.3 z"), fixed(qdq)] {
        assert_eq!(devices(&layer), [Device::Cuda], "{layer}");
    }
    for layer in [dynamic("ConvInteger q# w"), fixed("p# = QLinearConv q# 0.1 z w 0.2 zw 0.3 z")] {
        assert_eq!(devices(&layer), [Device::Cpu], "{layer}");
    }
}
