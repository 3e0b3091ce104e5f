//! Spectra, and the windows and filters that go with them.

mod fft;
mod filters;
mod spectrum;

use self::filters::CosineWindow;
use crate::Definition;

pub(crate) const TABLE: &[Definition] = &[
    Definition::new("BlackmanWindow", (1, 1), |attributes| CosineWindow::build(attributes, [0.42, 0.5, 0.08])),
    Definition::new("DFT", (1, 3), spectrum::Dft::build),
    Definition::new("HammingWindow", (1, 1), |attributes| {
        let (alpha, beta) = (attributes.float_or("alpha", 0.54)?, attributes.float_or("beta", 0.46)?);
        CosineWindow::build(attributes, [alpha.into(), beta.into(), 0.0])
    }),
    Definition::new("HannWindow", (1, 1), |attributes| CosineWindow::build(attributes, [0.5, 0.5, 0.0])),
    Definition::new("MelWeightMatrix", (5, 5), filters::MelWeights::build),
    Definition::new("STFT", (2, 4), spectrum::Stft::build),
];
