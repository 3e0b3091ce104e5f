//! The functions that a recurrent layer may name for its gates.

use millrace_ir::{Error, Result, ensure};

use crate::Attributes;
use crate::activation::{elu, hard_sigmoid, leaky, sigmoid, softplus};
use crate::number::Float;

#[derive(Clone, Copy)]
pub(super) enum Activation {
    Relu,
    Tanh,
    Sigmoid,
    Affine { alpha: f32, beta: f32 },
    LeakyRelu { alpha: f32 },
    ThresholdedRelu { alpha: f32 },
    ScaledTanh { alpha: f32, beta: f32 },
    HardSigmoid { alpha: f32, beta: f32 },
    Elu { alpha: f32 },
    Softsign,
    Softplus,
}

impl Activation {
    /// Reads as many for each direction as there are `defaults`.
    pub(super) fn read(attributes: &mut Attributes<'_>, defaults: &[Self], directions: usize) -> Result<Vec<Self>> {
        let names = attributes.texts("activations")?.unwrap_or_default();
        // Only the functions that have a parameter take one from its list.
        let mut alphas = attributes.floats("activation_alpha")?.unwrap_or_default().into_iter();
        let mut betas = attributes.floats("activation_beta")?.unwrap_or_default().into_iter();
        let (mut alpha, mut beta) = (|or| alphas.next().unwrap_or(or), |or| betas.next().unwrap_or(or));
        if names.is_empty() {
            return Ok(defaults.repeat(directions));
        }
        // ONNX's own default for `RNN` names two, even for one direction.
        let (count, needed) = (names.len(), defaults.len() * directions);
        let fits = count == needed || (count, needed) == (2, 1);
        ensure!(fits, "attribute 'activations' has {count} names, but needs {needed}");
        let parse = |name: &[u8]| {
            let name = String::from_utf8_lossy(name);
            Ok(match name.to_ascii_lowercase().as_str() {
                "relu" => Self::Relu,
                "tanh" => Self::Tanh,
                "sigmoid" => Self::Sigmoid,
                "affine" => Self::Affine { alpha: alpha(1.0), beta: beta(0.0) },
                "leakyrelu" => Self::LeakyRelu { alpha: alpha(0.01) },
                "thresholdedrelu" => Self::ThresholdedRelu { alpha: alpha(1.0) },
                "scaledtanh" => Self::ScaledTanh { alpha: alpha(1.0), beta: beta(1.0) },
                "hardsigmoid" => Self::HardSigmoid { alpha: alpha(0.2), beta: beta(0.5) },
                "elu" => Self::Elu { alpha: alpha(1.0) },
                "softsign" => Self::Softsign,
                "softplus" => Self::Softplus,
                _ => return Err(Error::unsupported(format!("activation '{name}' is not supported"))),
            })
        };
        names[..needed].iter().map(|name| &name[..]).map(parse).collect()
    }

    pub(super) fn apply<T: Float>(self, values: &mut [T]) {
        fn map<T: Copy>(values: &mut [T], function: impl Fn(T) -> T) {
            values.iter_mut().for_each(|value| *value = function(*value));
        }
        let (zero, one, wide) = (T::ZERO, T::ONE, |parameter: f32| T::from_f64(parameter.into()));
        match self {
            Self::Relu => map(values, |x| x.greatest(zero)),
            Self::Tanh => map(values, T::tanh),
            Self::Sigmoid => map(values, sigmoid),
            Self::Affine { alpha, beta } => map(values, |x| wide(alpha) * x + wide(beta)),
            Self::LeakyRelu { alpha } => map(values, |x| leaky(x, wide(alpha))),
            Self::ThresholdedRelu { alpha } => map(values, |x| if x < wide(alpha) { zero } else { x }),
            Self::ScaledTanh { alpha, beta } => map(values, |x| wide(alpha) * (wide(beta) * x).tanh()),
            Self::HardSigmoid { alpha, beta } => map(values, |x| hard_sigmoid(x, alpha.into(), beta.into())),
            Self::Elu { alpha } => map(values, |x| elu(x, alpha.into())),
            Self::Softsign => map(values, |x| x / (one + x.abs())),
            Self::Softplus => map(values, softplus),
        }
    }
}
