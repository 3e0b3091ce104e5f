//! The type of a GPU's cache.

use millrace_compiler::{Options, compile};
use millrace_ir::{DType, Device};
use millrace_testing::Source;

use super::decoders::{Decoder, LAYERS};
use crate::precision::{Gpu, steps};

#[test]
fn the_cache_has_the_type_that_is_asked_for_or_written() {
    let wide = Decoder::gpt2().with("-3.4e38", "-60000.0").source();
    let written = |half: DType| Source(serde_json::from_str(&wide.0.to_string().replace("FP32", half.name())).unwrap());
    let asked = [DType::F16, DType::BF16].map(|half| (wide.clone(), Some(half), half));
    let given = [DType::F32, DType::F16, DType::BF16].map(|half| (written(half), None, half));
    for (source, half, expected) in asked.into_iter().chain(given) {
        let options = Options { paged: true, half, ..Options::default() };
        let plan = compile(&source.import().unwrap(), &options, &Gpu).unwrap();
        let cache = Vec::from_iter(plan.resident.iter().map(|value| (value.device, value.dtype)));
        assert_eq!(cache, [(Device::Cuda, expected); LAYERS]);
        // The logits are cast. So are the first norm's operand and result, if its tiny tables stay in FP32.
        let found = steps(&plan.root);
        let casts = if half.is_some() { 3 } else { usize::from(expected != DType::F32) };
        assert_eq!(found.matches("Cast").count(), casts, "{found}");
    }
}
