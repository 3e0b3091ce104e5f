//! State that grows in place gives the answers of the program as written.

use std::sync::Arc;

use millrace_compiler::{Options, compile};
use millrace_cpu::{Cpu, CpuTarget};
use millrace_runtime::Prepared;
use millrace_testing::{Source, difference, explained, noise, run};

#[test]
fn a_decoders_cache_is_not_copied_for_each_token() {
    let source = Source::new("x:FP32[1,2,new,8] past:FP32[1,2,old,8]", "y present").ops(
        "joined = Concat past x axis=-2; present = Identity joined; k = Transpose joined perm=[0,1,3,2];
         s = MatMul x k; p = Softmax s; a = MatMul p joined; n = Shape past start=2 end=3; f = Cast n to=1; y = Add a f",
    );
    let (program, oracle) = (source.import().unwrap(), source.oracle().unwrap());
    let options = Options { state: vec![("past".into(), "present".into())], ..Options::default() };
    let plan = Arc::new(compile(&program, &options, &CpuTarget).unwrap());
    let model = Prepared::new(plan.clone(), &Cpu::new(1)).unwrap().load_in_memory(&program).unwrap();
    // One puts the new token in order, and the other runs only if `present` is asked for.
    assert_eq!(explained(&model).steps.iter().filter(|step| step.nodes.is_empty()).count(), 1);

    let (mut written, mut carried, mut moves) = (noise(&[1, 2, 0, 8], 0), noise(&[0, 1, 2, 8], 0), 0);
    for token in 0..30 {
        let x = noise(&[1, 2, if token == 0 { 80 } else { 1 }, 8], token);
        let mut expected = run(&oracle, &[("x", x.clone()), ("past", written)], &[]).unwrap();
        let feed = |x| run(&model, &[("x", x), ("past", carried.clone())], &["y", "present", &plan.carrier("present")]);
        // A request whose result is dropped, as a failed one's is, must leave no trace.
        if token == 10 {
            feed(noise(x.shape(), 99)).unwrap();
        }
        let mut actual = feed(x).unwrap();
        assert_eq!(difference(&actual[..2], &expected), None, "token {token}");
        moves += usize::from(actual[2].data::<f32>().as_ptr() != carried.data().as_ptr());
        (written, carried) = (expected.remove(1), actual.remove(2));
    }
    assert_eq!(moves, 2);
}
