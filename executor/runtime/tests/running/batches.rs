//! Lists of requests.

use millrace_ir::{ErrorKind, Tensor};
use millrace_testing::{Counting, MEMORY_LIMIT, Source, explained, noise, request, run_batch};

#[test]
fn rows_of_any_length_share_one_launch_and_mixing_steps_do_not() {
    let backend = Counting::default();
    let source = Source::new("x:FP32[batch,length,8]", "y").weights("w", &[8, 8]);
    let model = source
        .ops("h = MatMul x w; turned = Transpose h perm=[0,2,1]; mixed = MatMul h turned; y = Softmax mixed")
        .try_load(&backend)
        .unwrap();
    let merged: Vec<_> = explained(&model).steps.iter().map(|step| step.merged).collect();
    assert_eq!(merged, [true; 4]);
    let requests =
        [[1, 3, 8], [2, 5, 8], [1, 5, 8]].map(|shape| request(&model, &[("x", noise(&shape, 0))], &[]).unwrap());
    let together = run_batch(&model, &requests);
    // The first product takes all three. The other kernels can join only the two of equal length.
    assert_eq!(backend.take_launches(), 1 + 2 + 2 + 2);
    assert_eq!(together, requests.map(|request| run_batch(&model, &[request]).remove(0)));
}

#[test]
fn a_failing_or_cancelled_request_spares_the_others() {
    let source = Source::new("at:INT64[n]", "y").weights("table", &[10, 8]).weights("w", &[8, 8]);
    let model = source.ops("rows = Gather table at; y = MatMul rows w").load();
    let requests = [1i64, 99, 2, 3, 4].map(|at| request(&model, &[("at", Tensor::vector(vec![0, at]))], &[]).unwrap());
    requests[3].control.cancel();
    let together = run_batch(&model, &requests);
    let kinds: Vec<_> = together.iter().map(|answer| answer.as_ref().err().map(|error| error.kind)).collect();
    assert_eq!(kinds, [None, Some(ErrorKind::ExecutionFailed), None, Some(ErrorKind::Cancelled), None]);
    assert_eq!(together, requests.map(|request| run_batch(&model, &[request]).remove(0)));
}

#[test]
fn a_batch_that_is_too_large_is_refused_whole_and_only_a_vast_request_is_refused_alone() {
    let ops = "size = Shape x start=1; zeros = ConstantOfShape size; y = Slice zeros [0] [1]";
    let model = Source::new("x:FP32[0,n]", "y").ops(ops).load();
    let third = MEMORY_LIMIT / 3 / size_of::<f32>();
    let requests =
        [third, 1 << 40, third, third, third].map(|size| request(&model, &[("x", noise(&[0, size], 0))], &[]).unwrap());
    let kinds: Vec<_> =
        run_batch(&model, &requests).into_iter().map(|answer| answer.err().map(|error| error.kind)).collect();
    assert_eq!(kinds, [Some(ErrorKind::TooLarge); 5]);
    let alone = requests.map(|request| run_batch(&model, &[request]).remove(0).err().map(|error| error.kind));
    assert_eq!(alone, [None, Some(ErrorKind::TooLarge), None, None, None]);
}
