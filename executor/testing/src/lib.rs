//! Writes small programs tersely, and runs them, for the tests of the compiler and the runtime.

#![forbid(unsafe_code)]

pub mod group;
pub mod mock_device;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use millrace_compiler::{Explanation, Options, compile, compile_unoptimised, explain};
use millrace_cpu::{Cpu, CpuTarget};
use millrace_ir::{DType, Op, Program, Result, Tensor, Value};
use millrace_ops::number::converted;
use millrace_ops::{Inputs, Output};
use millrace_runtime::{Backend, Kernel, Model, Packing, Plain, Prepared, Request, Workspace};
use serde_json::{Value as Json, json};

pub const MEMORY_LIMIT: usize = 64 << 20;

/// A JSON program.
#[derive(Clone, Debug)]
pub struct Source(pub Json);

impl Source {
    /// `inputs` is like `x:FP32[n,4] at:INT64[]`; a block's are bare names. `outputs` are names.
    pub fn new(inputs: &str, outputs: &str) -> Self {
        let input = |text: &str| {
            let Some((name, (datatype, shape))) =
                text.split_once(':').and_then(|(name, rest)| Some((name, rest.split_once('[')?)))
            else {
                return json!(text);
            };
            let axes = shape.trim_end_matches(']').split_terminator(',');
            let shape: Vec<_> = axes.map(|axis| axis.parse::<u64>().map_or(json!(axis), |size| json!(size))).collect();
            json!({"name": name, "datatype": datatype, "shape": shape})
        };
        let inputs: Vec<_> = inputs.split_whitespace().map(input).collect();
        Self(
            json!({"opset": 24, "inputs": inputs, "constants": [], "ops": [], "outputs": outputs.split_whitespace().collect::<Vec<_>>()}),
        )
    }

    fn push(&mut self, list: &str, item: Json) {
        self.0[list].as_array_mut().unwrap().push(item);
    }

    pub fn constant(&mut self, name: &str, datatype: &str, shape: &[usize], data: Json) {
        self.push("constants", json!({"name": name, "datatype": datatype, "shape": shape, "data": data}));
    }

    /// Adds a constant of seeded noise.
    pub fn weights(mut self, name: &str, shape: &[usize]) -> Self {
        let seed = name.bytes().fold(0, |seed, byte| seed * 31 + u64::from(byte));
        self.constant(name, "FP32", shape, json!(noise(shape, seed).data::<f32>()));
        self
    }

    /// Adds nodes like `h = MatMul x w; a,b = Split h axis=1 num_outputs=2`. An operand may also be `_` for none, an
    /// FP32 number, an INT64 number such as `#3`, an INT64 list, or `true`.
    pub fn ops(mut self, text: &str) -> Self {
        for line in text.split(';').filter(|line| !line.trim().is_empty()) {
            let words: Vec<_> = line.split_whitespace().collect();
            let (mut inputs, mut attributes) = (Vec::new(), json!({}));
            for word in &words[3..] {
                match word.split_once('=') {
                    Some((name, value)) => attributes[name] = serde_json::from_str(value).unwrap_or(json!(value)),
                    None => inputs.push(self.operand(words[0], inputs.len(), word)),
                }
            }
            let outputs: Vec<_> = words[0].split(',').collect();
            let (domain, op) = words[2].rsplit_once('.').unwrap_or(("", words[2]));
            self.push(
                "ops",
                json!({"op": op, "domain": domain, "inputs": inputs, "outputs": outputs, "attributes": attributes}),
            );
        }
        self
    }

    fn operand(&mut self, node: &str, position: usize, word: &str) -> String {
        let (datatype, shape, data) = match serde_json::from_str(word.trim_start_matches('#')) {
            Ok(Json::Array(list)) => ("INT64", vec![list.len()], list),
            Ok(flag @ Json::Bool(_)) => ("BOOL", vec![], vec![flag]),
            Ok(number) => (if word.starts_with('#') { "INT64" } else { "FP32" }, vec![], vec![number]),
            Err(_) => return word.trim_start_matches('_').to_owned(),
        };
        let name = format!("{node}.{position}");
        self.constant(&name, datatype, &shape, json!(data));
        name
    }

    /// Gives the last node a block.
    pub fn block(mut self, name: &str, mut block: Self) -> Self {
        block.0.as_object_mut().unwrap().remove("opset");
        self.0["ops"].as_array_mut().unwrap().last_mut().unwrap()["attributes"][name] = block.0;
        self
    }

    pub fn import(&self) -> Result<Program> {
        millrace_formats::import(self.0.to_string().into(), &Default::default())
    }

    pub fn try_load(&self, backend: &dyn Backend) -> Result<Model> {
        let program = self.import()?;
        let plan = compile(&program, &Options::default(), &CpuTarget)?;
        // As the server does, and as a replica would find it.
        Prepared::new(Arc::new(millrace_ir::Plan::from_bytes(&plan.to_bytes())?), backend)?.load_in_memory(&program)
    }

    pub fn load(&self) -> Model {
        self.try_load(&Cpu::new(1)).unwrap()
    }

    /// Every node as written, evaluated plainly.
    pub fn oracle(&self) -> Result<Model> {
        let program = self.import()?;
        let plan = compile_unoptimised(&program, &Options::default(), &CpuTarget)?;
        Prepared::new(Arc::new(plan), &Plain)?.load_in_memory(&program)
    }

    /// Checks the optimised program against the oracle, and gives each step's operator.
    #[track_caller]
    pub fn check(&self, inputs: &[(&str, Tensor)]) -> Vec<String> {
        let model = self.load();
        let expected = run(&self.oracle().unwrap(), inputs, &[]).unwrap();
        assert_eq!(difference(&run(&model, inputs, &[]).unwrap(), &expected), None, "{}", self.0["ops"]);
        explained(&model).steps.into_iter().map(|step| step.op).collect()
    }
}

pub fn explained(model: &Model) -> Explanation {
    explain(model.plan(), &Options::default(), model.plan().order, &Default::default()).unwrap()
}

pub fn noise(shape: &[usize], seed: u64) -> Tensor {
    let mut rng = fastrand::Rng::with_seed(seed);
    Tensor::from_vec(shape.to_vec(), (0..shape.iter().product()).map(|_: usize| 2.0 * rng.f32() - 1.0).collect())
}

pub fn floats(elements: &[f32]) -> Tensor {
    Tensor::vector(elements.to_vec())
}

pub fn request(model: &Model, inputs: &[(&str, Tensor)], outputs: &[&str]) -> Result<Request> {
    let inputs = inputs.iter().map(|(name, tensor)| ((*name).to_owned(), tensor.clone())).collect();
    model.request(inputs, &outputs.iter().map(|&name| name.to_owned()).collect::<Vec<_>>())
}

pub fn run_batch(model: &Model, requests: &[Request]) -> Vec<Result<Vec<Tensor>>> {
    let mut answers = vec![None; requests.len()];
    model.run(&mut Workspace::new(MEMORY_LIMIT), requests, &mut |position, answer| {
        assert!(answers[position].replace(answer).is_none(), "answered twice");
    });
    answers.into_iter().map(|answer| answer.expect("never answered")).collect()
}

pub fn run(model: &Model, inputs: &[(&str, Tensor)], outputs: &[&str]) -> Result<Vec<Tensor>> {
    run_batch(model, &[request(model, inputs, outputs)?]).remove(0)
}

/// Where two lists of results differ by more than rounding.
pub fn difference(actual: &[Tensor], expected: &[Tensor]) -> Option<String> {
    let differs = |(actual, expected): &(&Tensor, &Tensor)| {
        if (actual.dtype(), expected.dtype(), actual.shape()) != (DType::F32, DType::F32, expected.shape()) {
            return actual != expected;
        }
        let (actual, expected) = (converted::<f64>(actual.view()), converted::<f64>(expected.view()));
        let scale = expected.iter().filter(|value| value.is_finite()).fold(1.0, |most, value| value.abs().max(most));
        !actual
            .iter()
            .zip(expected.iter())
            .all(|(a, b)| a == b || (a - b).abs() <= 1e-4 * scale || (a.is_nan() && b.is_nan()))
    };
    if actual.len() != expected.len() {
        return Some(format!("there are {} results, not {}", actual.len(), expected.len()));
    }
    actual.iter().zip(expected).find(differs).map(|(actual, expected)| format!("{actual:?} is not {expected:?}"))
}

/// The CPU back end, counting what is asked of its kernels.
#[derive(Default)]
pub struct Counting {
    prepared: AtomicUsize,
    launched: Arc<AtomicUsize>,
}

impl Counting {
    pub fn prepared(&self) -> usize {
        self.prepared.load(Ordering::Relaxed)
    }

    /// Launches since this was last asked.
    pub fn take_launches(&self) -> usize {
        self.launched.swap(0, Ordering::Relaxed)
    }
}

impl Backend for Counting {
    fn prepare(&self, op: &Op, operands: &[Option<&Value>]) -> Result<Option<Box<dyn Kernel>>> {
        self.prepared.fetch_add(1, Ordering::Relaxed);
        Ok(Cpu::new(1).prepare(op, operands)?.map(|kernel| Box::new(Counted(kernel, self.launched.clone())) as _))
    }
}

struct Counted(Box<dyn Kernel>, Arc<AtomicUsize>);

impl Kernel for Counted {
    fn packing(&self) -> Option<Arc<dyn Packing>> {
        self.0.packing()
    }

    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        self.1.fetch_add(1, Ordering::Relaxed);
        self.0.launch(operands, results)
    }
}
