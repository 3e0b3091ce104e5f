//! Attention operators become one fused step, with no square mask and no repeated heads.

use millrace_compiler::{Options, compile, explain};
use millrace_cpu::CpuTarget;
use millrace_ir::{Op, Target, Tensor, Value};
use millrace_ops::fused::Attention;
use millrace_runtime::{Plain, Prepared};
use millrace_testing::{Source, difference, noise, run};

#[test]
fn the_arena_is_linear_in_the_length() {
    let inputs = "q:FP32[1,s,2048] k:FP32[1,s,512] v:FP32[1,s,512] open:BOOL[1,1,1,s] flags:INT32[1,s] \
                  past:FP32[1,8,s,64] last:INT32[1] cos:FP32[1,s,32]";
    let heads = "q_num_heads=32 kv_num_heads=8";
    for nodes in [
        format!("y = Attention q k v is_causal=1 {heads}"),
        format!("y = Attention q k v open is_causal=1 left_window_size=1023 {heads}"),
        format!("y = Attention q k v open left_window_size=64 right_window_size=64 {heads}"),
        format!("y,keys,values,scores = Attention q k v _ past past is_causal=1 {heads}"),
        format!("r = RotaryEmbedding q cos cos num_heads=32; y = Attention r k v is_causal=1 {heads}"),
        "y = com.microsoft.MultiHeadAttention q q q _ flags num_heads=32 unidirectional=1".to_owned(),
        "total = Shape q start=1 end=2; \
         y = com.microsoft.GroupQueryAttention q k v _ _ last total num_heads=32 kv_num_heads=8 local_window_size=99"
            .to_owned(),
    ] {
        let options = Options::default();
        let plan = compile(&Source::new(inputs, "y").ops(&nodes).import().unwrap(), &options, &CpuTarget).unwrap();
        let arena = |length| explain(&plan, &options, plan.order, &[("s".into(), length)].into()).unwrap().arena_bytes;
        // The result alone takes 64 MiB.
        assert!(arena(8192) < 200 << 20 && arena(16384) <= 2 * arena(8192), "{nodes}: {}", arena(8192));
    }
}

#[test]
fn a_rotated_causal_layer_has_no_other_steps() {
    let source = Source::new("q:FP32[b,s,16] k:FP32[b,s,8] cos:FP32[b,s,2] sin:FP32[b,s,2]", "y").ops(
        "a = RotaryEmbedding q cos sin num_heads=4; b = RotaryEmbedding k cos sin num_heads=2;
         y = Attention a b k q_num_heads=4 kv_num_heads=2 is_causal=1 left_window_size=3",
    );
    let feeds = [("q", 16), ("k", 8), ("cos", 2), ("sin", 2)];
    let feeds = feeds.map(|(name, width)| (name, noise(&[2, 9, width], name.as_bytes()[0].into())));
    assert_eq!(source.check(&feeds), ["RotaryEmbedding", "RotaryEmbedding", "Attention"]);
}

/// As a GPU is for heads that are too deep.
struct WithoutAttention;

impl Target for WithoutAttention {
    fn name(&self) -> &str {
        "cpu"
    }

    fn supports(&self, op: &Op, operands: &[Option<&Value>]) -> bool {
        Attention::of(op).is_none() && CpuTarget.supports(op, operands)
    }
}

#[test]
fn a_target_with_no_kernel_gets_products_that_agree_with_the_step() {
    let inputs = "q:FP32[b,4,s,3] k:FP32[b,2,t,3] past:FP32[b,2,p,3] mask:FP32[b,4,s,t] open:BOOL[b,1,1,u] n:INT64[b]";
    let open = Tensor::from_bools(vec![2, 1, 1, 7], (0..14).map(|at| at % 7 > 2 * (at / 7)));
    let floats = [("q", [2, 4, 4, 3]), ("k", [2, 2, 5, 3]), ("past", [2, 2, 2, 3]), ("mask", [2, 4, 4, 5])];
    let mut feeds = floats.map(|(name, shape)| (name, noise(&shape, shape[2] as u64))).to_vec();
    feeds.extend([("open", open), ("n", Tensor::vector(vec![5i64, 2]))]);
    for operands in ["", "mask", "open past past", "_ _ _ n", "mask _ _ n"] {
        for window in ["", "is_causal=1", "is_causal=1 left_window_size=1", "left_window_size=0 right_window_size=2"] {
            let source = Source::new(inputs, "y").ops(&format!("y = Attention q k k {operands} {window}"));
            assert!(source.check(&feeds).contains(&"Attention".to_owned()));
            let program = source.import().unwrap();
            let plan = compile(&program, &Options::default(), &WithoutAttention).unwrap();
            assert!(plan.root.steps.iter().any(|step| step.op.is("Softmax")));
            let apart = Prepared::new(plan.into(), &Plain).unwrap().load_in_memory(&program).unwrap();
            let [actual, expected] = [&source.load(), &apart].map(|model| run(model, &feeds, &[]).unwrap());
            assert_eq!(difference(&actual, &expected), None, "{operands} {window}");
        }
    }
}
