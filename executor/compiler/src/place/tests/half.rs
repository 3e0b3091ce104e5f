//! FP16 is fused for a GPU that supports it, and for no other. The CPU has the same steps in FP32.

use millrace_ir::DType;

use super::*;

fn half(name: &str, shape: &[usize]) -> Json {
    constant(name, "FP16", shape, json!(numbers(shape.iter().product())))
}

fn number(name: &str, value: f64) -> Json {
    constant(name, "FP16", &[], json!([value]))
}

#[track_caller]
fn check_fused(shape: &[usize], constants: &[Json], text: &str, expected: &str) {
    let case = Case::typed(DType::F16, shape, constants, nodes(text), "y");
    assert_eq!(case.place(&REALISTIC).regions(), format!("cuda: {expected}"));
    let steps = |plan: Plan| plan.root.steps.into_iter().map(|step| step.op).collect::<Vec<_>>();
    let written = steps(compile_unoptimised(&case.program, &case.options, &CpuTarget).unwrap());
    let on_cpu = steps(compile(&case.program, &case.options, &CpuTarget).unwrap());
    let computing = on_cpu.iter().filter(|op| !op.is("Cast") && !op.is("Transpose"));
    assert_eq!(computing.count(), expected.split(' ').count(), "{on_cpu:?}");
    let single = |_: &Op, operands: &[Option<&Value>]| operands.iter().flatten().all(|it| it.fact.dtype != DType::F16);
    let mut unfused = steps(compile(&case.program, &case.options, &MockGpu { takes: single, ..EAGER }).unwrap());
    // Its products and its softmax are done in FP32.
    unfused.retain(|op| !op.is("Cast") && !op.is_fused("Transfer"));
    assert_eq!(unfused, written);
}

#[test]
fn a_linear_layer_takes_its_bias_residual_and_gelu() {
    let constants =
        [half("w", &[8, 8]), half("k", &[8]), number("root", 2f64.sqrt()), number("one", 1.0), number("h", 0.5)];
    let text = r#"g = Gemm(x,w,k){"transB": 1}; s = Add(g,x); d = Div(s,root); e = Erf(d); p = Add(e,one);
        m = Mul(s,p); y = Mul(m,h)"#;
    check_fused(&[4, 8], &constants, text, "g+s+d+e+p+m+y");
}

#[test]
fn a_convolution_takes_its_batch_normalisation() {
    let constants = [half("w", &[2, 2, 3, 3]), half("k", &[2]), constant("v", "FP16", &[2], json!([0.5, 2.0]))];
    let text =
        r#"c = Conv(x,w); n = BatchNormalization(c,k,k,k,v); r = Relu(n); y = MaxPool(r){"kernel_shape": [2, 2]}"#;
    check_fused(&[1, 2, 5, 5], &constants, text, "c+n+r y");
}

#[test]
fn attention_is_one_step() {
    let text = r#"k = Transpose(x){"perm": [0, 1, 3, 2]}; s = MatMul(x,k); d = Mul(s,scale); m = Add(d,mask);
        p = Softmax(m); y = MatMul(p,x)"#;
    check_fused(&[1, 2, 3, 4], &[number("scale", 0.5), half("mask", &[3])], text, "k+s+d+m+p+y");
}

#[test]
fn a_normalisation_and_a_chain_are_one_step_each() {
    let constants = [half("k", &[8]), number("tiny", 1e-3), constant("last", "INT64", &[1], json!([-1]))];
    let text = "q = Mul(x,x); m = ReduceMean(q,last); e = Add(m,tiny); r = Sqrt(e); n = Div(x,r); s = Mul(n,k);
        t = Tanh(s); y = Mul(t,x)";
    check_fused(&[4, 8], &constants, text, "q+m+e+r+n+s t+y");
}
