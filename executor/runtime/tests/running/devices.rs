//! Plans that are split between the host and a device.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use millrace_ir::{Device, ErrorKind, Op, Result, Tensor, Value};
use millrace_ops::{Inputs, Output};
use millrace_runtime::{Backend, Kernel, Plain};
use millrace_testing::mock_device::MockDevice;
use millrace_testing::{Source, difference, floats, noise, request, run};

type Feeds<'a> = Vec<(&'a str, Tensor)>;

fn regions(device: &MockDevice) -> Vec<Device> {
    device.model.plan().root.regions.iter().map(|region| region.device).collect()
}

fn run_all(device: &MockDevice, batch: &[Feeds<'_>]) -> Vec<Result<Vec<Tensor>>> {
    device.run(&batch.iter().map(|feeds| request(&device.model, feeds, &[]).unwrap()).collect::<Vec<_>>())
}

/// Each request of the batch gets what the oracle gives it alone.
#[track_caller]
fn check(source: &Source, device: &MockDevice, batch: &[Feeds<'_>]) {
    let oracle = source.oracle().unwrap();
    for (feeds, answer) in batch.iter().zip(run_all(device, batch)) {
        assert_eq!(difference(&answer.unwrap(), &run(&oracle, feeds, &[]).unwrap()), None, "{}", source.0["ops"]);
    }
}

fn rows(counts: &[usize], seed: u64) -> Vec<Feeds<'static>> {
    counts.iter().zip(seed..).map(|(&count, seed)| vec![("x", noise(&[count, 4], seed))]).collect()
}

/// One side of a meeting. The time limit only turns a deadlock into a failure.
struct Meeting(Sender<()>, Mutex<Receiver<()>>);

impl Meeting {
    fn attend(&self) {
        self.0.send(()).unwrap();
        self.1.lock().unwrap().recv_timeout(Duration::from_secs(60)).expect("the other region never started");
    }
}

#[derive(Clone)]
struct WaitingHost(Arc<Meeting>);

impl Backend for WaitingHost {
    fn prepare(&self, op: &Op, _: &[Option<&Value>]) -> Result<Option<Box<dyn Kernel>>> {
        Ok(op.is("Abs").then(|| Box::new(self.clone()) as _))
    }
}

impl Kernel for WaitingHost {
    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        self.0.attend();
        millrace_ops::build(&Op::new("Abs"), 1, 1)?.eval(operands, results)
    }
}

// E11
#[test]
fn independent_regions_overlap_whichever_is_written_first() {
    for ops in ["a = Abs x; b = Neg x", "b = Neg x; a = Abs x"] {
        let source = Source::new("x:FP32[n,4]", "a b").ops(ops);
        let ((to_host, at_host), (to_device, at_device)) = (channel(), channel());
        let mut device = MockDevice::load(&source, &WaitingHost(Arc::new(Meeting(to_device, at_host.into()))));
        let meeting = Meeting(to_host, at_device.into());
        device.before_kernel = Arc::new(move || meeting.attend());
        assert_eq!(regions(&device).len(), 2);
        check(&source, &device, &rows(&[3], 0));
    }
}

#[test]
fn a_merged_step_is_one_call_and_another_gets_all_its_calls_at_once() {
    let source = Source::new("x:FP32[n,4]", "y").weights("w", &[4, 4]).ops("h = MatMul x w; y = CumSum h #0");
    let device = MockDevice::load(&source, &Plain);
    check(&source, &device, &rows(&[2, 5, 0, 1], 0));
    assert_eq!(*device.launches.borrow(), [1, 3]);
}

#[test]
fn only_equal_bindings_are_replayed_and_with_new_data() {
    let source = Source::new("x:FP32[n,4]", "y").weights("w", &[4, 4]).ops("h = MatMul x w; y = Sub h x");
    let device = MockDevice::load(&source, &Plain);
    let batches: [&[usize]; 5] = [&[2, 3], &[3, 2], &[2, 3], &[2], &[3, 2]];
    let replays = batches.iter().zip(0..).map(|(counts, seed)| {
        check(&source, &device, &rows(counts, 10 * seed));
        device.replays.get()
    });
    assert_eq!(replays.collect::<Vec<_>>(), [0, 0, 1, 1, 2]);
}

#[test]
fn copies_do_not_cut_a_region_into_several_replays() {
    let source = Source::new("x:FP32[n,4] late:FP32[n,4]", "early y").weights("w", &[4, 64]).weights("v", &[64, 4]);
    let source =
        source.ops("h = Neg x; early = Reshape h [-1]; wide = MatMul h w; back = MatMul wide v; y = Sub back late");
    let device = MockDevice::load(&source, &Plain);
    for seed in 0..2 {
        check(&source, &device, &[vec![("x", noise(&[2, 4], seed)), ("late", noise(&[2, 4], 9))]]);
    }
    assert_eq!((device.replays.get(), device.launches.borrow().len()), (1, 4));
}

#[test]
fn a_launch_parameter_that_is_data_is_never_replayed() {
    let source = Source::new("x:FP32[3,3] axis:INT64[]", "y").ops("h = Neg x; y = CumSum h axis");
    let device = MockDevice::load(&source, &Plain);
    assert_eq!(regions(&device), [Device::Cuda]);
    for axis in [0i64, 1, 0] {
        check(&source, &device, &[vec![("x", noise(&[3, 3], 1)), ("axis", Tensor::scalar(axis))]]);
    }
}

#[test]
fn a_fault_fails_its_own_request_and_names_the_node() {
    let source = Source::new("x:FP32[n] at:INT64[k]", "y").ops("h = Neg x; picked = Gather h at; y = Abs picked");
    let device = MockDevice::load(&source, &Plain);
    let feeds = |at: i64| vec![("x", floats(&[1.0, 2.0, 3.0])), ("at", Tensor::vector(vec![at]))];
    let answers = run_all(&device, &[feeds(0), feeds(7), feeds(2)]);
    assert_eq!([&answers[0], &answers[2]], [&Ok(vec![floats(&[1.0])]), &Ok(vec![floats(&[3.0])])]);
    let error = answers[1].clone().unwrap_err();
    assert_eq!(Err(error), run(&source.oracle().unwrap(), &feeds(7), &[]));
    check(&source, &device, &[feeds(2), feeds(1), feeds(0)]);
}

#[test]
fn running_out_of_device_memory_fails_the_batch_and_only_one_request_alone() {
    let mut device = MockDevice::load(&Source::new("x:FP32[n,4]", "y").ops("y = Neg x"), &Plain);
    device.limit = 4096;
    let kinds_of = |counts: &[usize]| -> Vec<_> {
        run_all(&device, &rows(counts, 0)).into_iter().map(|answer| answer.err().map(|error| error.kind)).collect()
    };
    let counts = [100, 1000, 100, 100];
    assert_eq!(kinds_of(&counts), [Some(ErrorKind::TooLarge); 4]);
    let kinds = counts.map(|count| kinds_of(&[count])[0]);
    assert_eq!(kinds, [None, Some(ErrorKind::TooLarge), None, None]);
}

#[test]
fn steps_whose_sizes_depend_on_data_run_on_the_device() {
    let source = Source::new("x:FP32[n,4] ends:INT64[1]", "y size").weights("w", &[2, 2]).ops(
        "h = Neg x; end = Add ends ends; cut = Slice h [0] end; pairs = Reshape cut [-1,2]; size = Shape pairs;
         p = MatMul pairs w; a = Abs p; y = Sub a p",
    );
    let device = MockDevice::load(&source, &Plain);
    let feeds = |end: i64| vec![("x", noise(&[6, 4], 1)), ("ends", Tensor::vector(vec![end]))];
    check(&source, &device, &[feeds(1), feeds(3), feeds(2)]);
    check(&source, &device, &[feeds(2), feeds(1), feeds(1)]);
    // In each batch only the late step has a call for each request, and the product after it is merged.
    let launches = device.launches.take();
    assert_eq!(launches.iter().filter(|&&calls| calls > 1).count(), 2, "{launches:?}");
    assert_eq!(launches.last(), Some(&1));
}

#[test]
fn a_loop_body_uses_the_device_between_its_owner_s_regions() {
    let body = Source::new("turn go value", "go next").ops("p = MatMul value w; t = Tanh p; next = Sub t h");
    let source = Source::new("x:FP32[n,4]", "y side")
        .weights("w", &[4, 4])
        .ops("h = Neg x; side = Add x x; looped = Loop #4 _ x")
        .block("body", body)
        .ops("y = Sub looped h");
    let device = MockDevice::load(&source, &Plain);
    check(&source, &device, &rows(&[2, 3], 0));
    assert!(device.replays.get() > 0);
}

#[test]
fn random_splits_give_the_oracle_s_answers() {
    let mut most_regions = 0;
    for seed in 0..150 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut names = vec!["x".to_owned()];
        let mut ops = String::new();
        for index in 0..16 {
            let [a, b] = [(); 2].map(|()| names[rng.usize(names.len().saturating_sub(6)..names.len())].clone());
            let choices = [
                format!("MatMul {a} w"),
                format!("Sub {a} {b}"),
                format!("CumSum {a} #0"),
                format!("Reshape {a} [-1,4]"),
                format!("Tanh {a}"),
                format!("Max {a} {b} w0"),
            ];
            ops += &format!("v{index} = {};", rng.choice(choices).unwrap());
            names.push(format!("v{index}"));
        }
        let source = Source::new("x:FP32[n,4]", "v5 v9 v12 v13 v14 v15");
        let source = source.weights("w", &[4, 4]).weights("w0", &[4]).ops(&ops);
        let device = MockDevice::load(&source, &Plain);
        most_regions = regions(&device).len().max(most_regions);
        for round in 0..2 {
            check(&source, &device, &rows(&[3, 1, 2], round));
        }
        let feeds = &rows(&[3], 7)[0];
        let pruned = device.run(&[&["v9"], &["v15"]].map(|wanted| request(&device.model, feeds, wanted).unwrap()));
        let pruned: Vec<_> = pruned.into_iter().flat_map(Result::unwrap).collect();
        assert_eq!(difference(&pruned, &run(&source.oracle().unwrap(), feeds, &["v9", "v15"]).unwrap()), None, "{ops}");
    }
    assert!(most_regions >= 6);
}
