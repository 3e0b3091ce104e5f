//! Devices with a mock back end, whose one kernel negates, panics on 13, and stops at a gate on 0.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::mpsc;

use futures_util::future::join_all;
use futures_util::poll;
use millrace_cpu::{Cpu, CpuTarget};
use millrace_ir::{Op, Value};
use millrace_ops::{Inputs, Output};
use millrace_runtime::{Backend, Kernel, Prepared};
use parking_lot::Mutex;
use prometheus_client::metrics::histogram::Histogram;

use super::*;
use crate::devices::Precision;
use crate::error::{Code, Result};
use crate::memory::Ledger;

#[derive(Clone)]
struct Mock {
    gate: Arc<Mutex<mpsc::Receiver<()>>>,
    /// The number of elements in each launch.
    launches: Arc<Mutex<Vec<usize>>>,
}

impl Backend for Mock {
    fn prepare(&self, _: &Op, _: &[Option<&Value>]) -> millrace_ir::Result<Option<Box<dyn Kernel>>> {
        Ok(Some(Box::new(self.clone())))
    }
}

impl Kernel for Mock {
    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> millrace_ir::Result<()> {
        let numbers = operands.get(0)?.data::<f32>();
        self.launches.lock().push(numbers.len());
        assert!(!numbers.contains(&13.0), "a kernel's bug");
        if numbers.contains(&0.0) {
            self.gate.lock().recv().unwrap();
        }
        results[0].data::<f32>()?.iter_mut().zip(numbers).for_each(|(result, number)| *result = -number);
        Ok(())
    }
}

struct Bench {
    device: Arc<Device>,
    queue: Arc<VersionQueue>,
    model: Arc<Runnable>,
    mock: Mock,
    open_gate: mpsc::Sender<()>,
}

impl Bench {
    fn new(threads: usize, memory: usize) -> Self {
        let source = br#"{"inputs": [{"name": "x", "datatype": "FP32", "shape": ["n", 1]}],
            "ops": [{"op": "Neg", "inputs": ["x"], "outputs": ["y"]}], "outputs": ["y"]}"#;
        let program = millrace_formats::import(source[..].into(), &BTreeMap::new()).unwrap();
        let plan = millrace_compiler::compile(&program, &Default::default(), &CpuTarget).unwrap();
        let (open_gate, gate) = mpsc::channel();
        let mock = Mock { gate: Arc::new(Mutex::new(gate)), launches: Arc::default() };
        let model = Prepared::new(Arc::new(plan), &mock).unwrap().load_in_memory(&program).unwrap();
        let model = Arc::new(Runnable { model, on_gpus: None, _plan_memory: None });
        let settings = QueueSettings { precision: Precision::Exact, max_batch: 32, max_waiting: 1024 };
        let queue = VersionQueue::new("m", settings, Histogram::new([]), Histogram::new([]));
        let ledger = Ledger::of(memory);
        let device = Device::new(Cpu::new(threads), ledger.clone(), KeptScratch::new(&ledger), None);
        Self { device, queue, model, mock, open_gate }
    }

    async fn run(&self, request: Request, reserved: Option<Reserved>) -> Result<Outcome> {
        let (slot, model, arrived) = (self.queue.rejoin(), self.model.clone(), Instant::now());
        let deadline = arrived + Duration::from_secs(120);
        self.device
            .run(Task {
                slot,
                model,
                weights_bytes: 0,
                input_bytes: request.size_bytes(),
                request,
                overdraft: 0,
                priority: 0,
                arrived,
                deadline,
                reserved,
                group: None,
                cache: None,
                span: crate::trace::Span::default(),
                traceparents: Vec::new(),
            })
            .await
    }

    async fn negate(&self, number: f32, rows: usize) -> Result<f32, Code> {
        let input = Tensor::from_vec(vec![rows, 1], vec![number; rows]);
        let (mut request, mut reserved) =
            (Request::new(self.model.plan(), vec![("x".into(), input)], &[]).unwrap(), None);
        loop {
            match self.run(request, reserved).await.map_err(|error| error.code)? {
                Outcome::Finished(finished) => return Ok(finished.outputs[0].data()[0]),
                Outcome::HandedBack { request: again, need } => {
                    let host = self.device.ledger.take(need.host, "it").await.unwrap();
                    (request, reserved) = (again, Some(Reserved { host, gpu: None }));
                }
            }
        }
    }

    /// Gives the answers to `numbers`, which all arrive while every lane is stopped at the gate.
    async fn negate_behind_the_gate(&self, lanes: usize, numbers: &[f32]) -> Vec<Result<f32, Code>> {
        let all = std::iter::repeat_n(&0.0, lanes).chain(numbers);
        let mut answers = pin!(join_all(all.map(|&number| self.negate(number, 1))));
        assert!(poll!(&mut answers).is_pending());
        while self.mock.launches.lock().len() < lanes {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        assert_eq!(self.mock.launches.lock().len(), lanes, "more runs than lanes");
        (0..lanes).for_each(|_| self.open_gate.send(()).unwrap());
        answers.await.split_off(lanes)
    }
}

#[tokio::test]
async fn a_panic_in_a_shared_launch_fails_one_request() {
    let bench = Bench::new(1, 1 << 20);
    assert_eq!(bench.negate_behind_the_gate(1, &[1.0, 13.0, 2.0]).await, [Ok(-1.0), Err(Code::Internal), Ok(-2.0)]);
    assert_eq!(bench.mock.launches.lock()[1], 3);
    assert_eq!(bench.negate(3.0, 1).await, Ok(-3.0));
}

#[tokio::test]
async fn as_many_runs_as_threads_compute_at_once() {
    assert_eq!(Bench::new(3, 1 << 20).negate_behind_the_gate(3, &[1.0; 9]).await, [Ok(-1.0); 9]);
}

#[tokio::test]
async fn a_request_waits_for_the_room_that_another_holds() {
    let bench = Bench::new(1, 1 << 20);
    let held = bench.device.ledger.record(1 << 20);
    let mut answer = pin!(bench.negate(1.0, 60_000));
    assert!(tokio::time::timeout(Duration::from_millis(50), &mut answer).await.is_err());
    drop(held);
    assert_eq!(answer.await, Ok(-1.0));
    assert_eq!(bench.negate(1.0, 100_000).await, Err(Code::TooLarge), "its input, arena and output could never fit");
}
