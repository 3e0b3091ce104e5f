//! Every method that this CPU has, since a kernel only ever chooses one for each instruction set.

use millrace_ir::{Data, DataMut, OwnedData, Tensor, View};
use millrace_ops::{NoBlocks, evaluate};

use super::*;
use crate::Isa;

#[test]
fn every_method_sums_exactly() {
    let methods: Vec<_> = Isa::available().flat_map(|isa| Method::available(isa).map(move |it| (isa, it))).collect();
    for seed in 0..60 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (groups, channels, filters) = (rng.usize(1..3), rng.usize(1..20), rng.usize(1..70));
        let shapes = [vec![1, 3, rng.usize(2..9), groups * channels], vec![groups * filters, channels, 2, 3]];
        // From weights that never saturate AVX2's sums, through a few that would, to many.
        let calm = [u32::MAX, 200, 1][seed as usize % 3];
        let [x, weights] = [(&shapes[0], 1), (&shapes[1], calm)].map(|(shape, calm)| {
            let dtype = if rng.bool() { DType::U8 } else { DType::I8 };
            let centre = if dtype == DType::U8 { 128 } else { 0 };
            let byte = |_| {
                if rng.u32(..calm) > 0 { rng.i8(-32..=32) as u8 ^ centre } else { [0, 127, 128, 255][rng.usize(..4)] }
            };
            Tensor::from_bytes(dtype, shape.clone(), (0..shape.iter().product::<usize>()).map(byte).collect()).unwrap()
        });
        let zeros = [&x, &weights].map(|it| Tensor::from_bytes(it.dtype(), vec![], vec![rng.u8(..)].into()).unwrap());
        let inner = Op::new("ConvInteger").with("pads", vec![1i64, 0, 0, 1]).with("group", groups as i64);
        let op = QuantizedProduct { convolution: Some(inner), ending: Ending::Sums, ..<_>::default() }.op();
        let views = [Some(&x), Some(&weights), None, None, None, Some(&zeros[0]), Some(&zeros[1])]
            .map(|it| it.map(Tensor::view));
        let expected = evaluate(&op, &views).unwrap();
        for &(isa, method) in &methods {
            let kernel =
                IntegerProduct::new(Cpu::with_isa(1, isa), method, &op, weights.shape(), weights.dtype()).unwrap();
            let packing = kernel.packing().unwrap();
            let mut memory = OwnedData::zeroed(DType::U8, packing.size_bytes());
            let DataMut::Bytes(packed) = memory.as_mut() else { unreachable!() };
            packing.pack(weights.view(), packed);
            let mut views = views;
            views[1] = Some(View { raw: Data::Bytes(packed), ..weights.view() });
            let mut results = [Output::on_heap(DType::I32, Some(expected.shape().to_vec()), usize::MAX)];
            kernel.launch(&Inputs::new(&views, &NoBlocks), &mut results).unwrap();
            let [result] = results;
            assert!(result.into_tensor().unwrap() == expected, "seed {seed}, {method:?}");
        }
    }
}
