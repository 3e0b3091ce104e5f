//! Weights stay as narrow as they were written, and a table that is also a product's matrix is held once.

use millrace_compiler::{Options, compile};
use millrace_cpu::{Cpu, CpuTarget};
use millrace_ir::{DType, Literal, Tensor, heap};
use millrace_runtime::Prepared;
use millrace_testing::group::Ranks;
use millrace_testing::{Source, difference, explained, noise, run};
use serde_json::json;

const ROWS: usize = 96;
const WIDTH: usize = 64;

/// A program with a table `t`, in FP32 and cast from `dtype`.
fn with_table(inputs: &str, dtype: DType, ops: &str) -> Source {
    let mut source = Source::new(inputs, "y");
    source.constant("written", dtype.name(), &[ROWS, WIDTH], json!(noise(&[ROWS, WIDTH], 1).data::<f32>()));
    source.ops("t = Cast written to=FP32").ops(ops)
}

pub fn packed_bytes(source: &Source) -> usize {
    Prepared::new(source.load().plan().clone(), &Cpu::new(1)).unwrap().weights_len()
}

fn ids(ids: &[i64]) -> [(&'static str, Tensor); 1] {
    [("ids", Tensor::vector(ids.to_vec()))]
}

#[test]
fn a_cast_before_a_product_keeps_the_weights_narrow() {
    let spellings = [
        (ROWS, "y = MatMul x t"),
        (WIDTH, "w = Transpose t; y = MatMul x w"),
        (WIDTH, "n = Transpose written; w = Cast n to=FP32; y = MatMul x w"),
        (WIDTH, "y = Gemm x t transB=1"),
        (48, "w = Reshape t [48,128]; y = MatMul x w"),
        (WIDTH, "a,b = Split t num_outputs=2; c = Concat b a axis=0; w = Transpose c; y = MatMul x w"),
    ];
    for dtype in [DType::F16, DType::BF16] {
        for (depth, ops) in spellings {
            let source = with_table(&format!("x:FP32[n,{depth}]"), dtype, ops);
            assert_eq!(source.check(&[("x", noise(&[3, depth], 2))]).len(), 1, "{ops}");
            assert_eq!(packed_bytes(&source), 2 * ROWS * WIDTH, "{ops}");
        }
    }
}

#[test]
fn weights_that_are_computed_after_their_cast_are_not_rounded() {
    let source = with_table("x:FP32[n,96]", DType::BF16, "w = Mul t 1.001; y = MatMul x w");
    source.check(&[("x", noise(&[3, ROWS], 2))]);
    assert_eq!(packed_bytes(&source), 4 * ROWS * WIDTH);
}

#[test]
fn a_table_stays_narrow_and_is_held_once() {
    let spellings = [
        ("y = Gather t ids", &["Gather"][..]),
        ("r = Gather written ids; y = Cast r to=FP32", &["Gather"]),
        ("r = Gather t ids; w = Transpose t; y = MatMul r w", &["Gather", "MatMul"]),
    ];
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        for (ops, steps) in spellings {
            let source = with_table("ids:INT64[n]", dtype, ops);
            assert_eq!(source.check(&ids(&[95, 0, -2, 30])), steps, "{dtype}: {ops}");
            assert_eq!(packed_bytes(&source), dtype.size() * ROWS * WIDTH, "{dtype}: {ops}");
            assert!(run(&source.load(), &ids(&[0, 96]), &[]).unwrap_err().message.contains("index 96 is out of range"));
        }
    }
}

#[test]
fn ranks_keep_their_shares_narrow() {
    let source = with_table("ids:INT64[n]", DType::BF16, "r = Gather t ids; w = Transpose t; y = MatMul r w");
    let (program, inputs) = (source.import().unwrap(), ids(&[95, 0, -2, 30]));
    let expected = run(&source.oracle().unwrap(), &inputs, &[]).unwrap();
    let ranks = Ranks::load(&program, 2, &Options::default()).unwrap();
    for (answer, model) in ranks.run(&inputs, &[]).0.into_iter().zip(&ranks.0) {
        assert_eq!(difference(&answer.unwrap(), &expected), None);
        // Half of the table, and the numbers of its rows.
        assert!((explained(model).weights_bytes as usize) < ROWS * WIDTH + 8 * ROWS);
    }
}

#[test]
fn packing_reads_a_misaligned_matrix_where_it_lies() {
    // More than one strip, either way round.
    let (shape, x) = ([1100, 1100], [("x", noise(&[2, 1100], 2))]);
    let matrix = millrace_ops::fused::cast(noise(&shape, 1).view(), DType::BF16).unwrap();
    let shifted = Tensor::vector([&[0], matrix.view().bytes()].concat()).bytes().unwrap().slice(1..);
    for ops in ["y = MatMul x t", "w = Transpose t; y = MatMul x w"] {
        let mut program = with_table("x:FP32[n,1100]", DType::BF16, ops).import().unwrap();
        program.literals[0] = Literal::Raw { dtype: DType::BF16, shape: shape.to_vec(), bytes: shifted.clone() };
        let plan = std::sync::Arc::new(compile(&program, &Options::default(), &CpuTarget).unwrap());
        let prepared = Prepared::new(plan.clone(), &Cpu::new(3)).unwrap();
        let len = prepared.weights_len();
        let (model, peak) = heap::measure_peak(|| prepared.load_in_memory(&program).unwrap());
        assert!(peak < len + len / 8, "{peak} bytes to pack {len}");
        let plain = Prepared::new(plan, &millrace_runtime::Plain).unwrap().load_in_memory(&program).unwrap();
        assert_eq!(difference(&run(&model, &x, &[]).unwrap(), &run(&plain, &x, &[]).unwrap()), None);
    }
}
