//! A long merged launch does not go on for a request that has left, and does not fail the others.

use std::sync::{Arc, Mutex};

use millrace_ir::{ErrorKind, Op, Result, Value};
use millrace_ops::{Inputs, Output};
use millrace_runtime::{Backend, Control, Kernel};
use millrace_testing::{Source, floats, request, run_batch};

/// Copies its operand. If that holds a 0, it cancels the control and works until it is stopped.
#[derive(Clone, Default)]
struct Endless(Arc<Mutex<Control>>);

impl Backend for Endless {
    fn prepare(&self, _: &Op, _: &[Option<&Value>]) -> Result<Option<Box<dyn Kernel>>> {
        Ok(Some(Box::new(self.clone())))
    }
}

impl Kernel for Endless {
    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        while operands.get(0)?.data::<f32>().contains(&0.0) {
            self.0.lock().unwrap().cancel();
            operands.blocks.check_wanted()?;
        }
        results[0].copy_from(operands.get(0)?)
    }
}

#[test]
fn the_launch_starts_again_without_the_request_that_left() {
    let backend = Endless::default();
    let model = Source::new("x:FP32[n]", "y").ops("y = Abs x").try_load(&backend).unwrap();
    for leaves in 0..3 {
        let inputs = [0, 1, 2].map(|index| floats(&[(index as f32 - leaves as f32).abs()]));
        let requests = inputs.each_ref().map(|x| request(&model, &[("x", x.clone())], &[]).unwrap());
        *backend.0.lock().unwrap() = requests[leaves].control.clone();
        for (index, (answer, x)) in run_batch(&model, &requests).into_iter().zip(inputs).enumerate() {
            let expected = if index == leaves { Err(ErrorKind::Cancelled) } else { Ok(vec![x]) };
            assert_eq!(answer.map_err(|error| error.kind), expected);
        }
    }
}
