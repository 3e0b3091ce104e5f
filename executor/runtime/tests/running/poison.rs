//! A debug build fails a request that would get bytes which its own run never wrote.

use millrace_ir::{ErrorKind, Op, Result, Tensor, Value};
use millrace_ops::{Inputs, Output};
use millrace_runtime::{Backend, Kernel, poison};
use millrace_testing::{Source, floats, run};

/// Every step writes zeros to all but its last element.
struct Forgetful;

impl Backend for Forgetful {
    fn prepare(&self, _: &Op, _: &[Option<&Value>]) -> Result<Option<Box<dyn Kernel>>> {
        Ok(Some(Box::new(Self)))
    }
}

impl Kernel for Forgetful {
    fn launch(&self, _: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        results[0].data::<f32>()?.iter_mut().rev().skip(1).for_each(|element| *element = 0.0);
        Ok(())
    }
}

#[test]
fn a_kernel_that_leaves_an_element_unwritten_is_named() {
    if !poison::IS_ON {
        return millrace_needs::skip("a release build poisons nothing");
    }
    let inputs = [("x", floats(&[1.0])), ("size", Tensor::vector(vec![1i64 << 19]))];
    // The second is sized late.
    for (size, last) in [("[3]", 2), ("size", (1 << 19) - 1)] {
        let source = Source::new("x:FP32[1] size:INT64[1]", "y").ops(&format!("e = Expand x {size}; y = Neg e"));
        let error = run(&source.try_load(&Forgetful).unwrap(), &inputs, &[]).unwrap_err();
        assert_eq!(error.kind, ErrorKind::Internal);
        assert!(error.message.contains("'e'") && error.message.contains(&format!("element {last} of")), "{error}");
    }
}
