//! Rotary position embedding, and the scalings of its frequencies.

use std::f64::consts::TAU;

use millrace_ir::heap::Collect;
use millrace_ir::{DType, Op, Result, Tensor, ensure};
use millrace_ops::Inferred;
use millrace_ops::composite::Wire;

use crate::config::Config;
use crate::layers::Network;

/// Deeper than any head.
const MAX_DEPTH: usize = 4096;

/// Those of any scaling that is implemented. Another key may well change the angles, so it is refused.
const KNOWN_KEYS: [&str; 15] = [
    "attention_factor",
    "beta_fast",
    "beta_slow",
    "factor",
    "finetuned",
    "high_freq_factor",
    "low_freq_factor",
    "mscale",
    "mscale_all_dim",
    "original_max_position_embeddings",
    "partial_rotary_factor",
    "rope_theta",
    "rope_type",
    "truncate",
    "type",
];

/// What a configuration says of the rotation, whether `transformers` 4 or 5 wrote it.
pub(crate) struct Rope {
    pub parameters: Config,
    theta: f64,
    /// The context that the model was first trained with.
    original_length: f64,
    /// The share of each head that turns.
    share: f64,
}

/// Where a family whose layers differ finds the rotation of one type of layer, in a file without `rope_parameters`.
pub(crate) struct LayerType {
    pub name: &'static str,
    pub theta_key: &'static str,
    pub default_theta: f64,
    /// Whether `rope_scaling` applies.
    pub is_scaled: bool,
}

impl Rope {
    /// For a family with one rotation. `context` is its default for `max_position_embeddings`.
    pub fn read(config: &Config, context: usize) -> Result<Self> {
        let scaling = config.section("rope_scaling")?;
        let parameters = if scaling.keys().next().is_some() { scaling } else { config.section("rope_parameters")? };
        let mut rope = Self::new(config, parameters, config.number("rope_theta", 1e4)?, context)?;
        rope.original_length = config.number("original_max_position_embeddings", rope.original_length)?;
        Ok(rope)
    }

    pub fn of_layer_type(config: &Config, layer_type: &LayerType, context: usize) -> Result<Self> {
        let all = config.section("rope_parameters")?;
        if let Some(stray) = all.keys().find(|key| !matches!(*key, "full_attention" | "sliding_attention")) {
            return Err(all.unsupported(stray, "; this family has parameters for each type of layer"));
        }
        let scaling = if layer_type.is_scaled { config.section("rope_scaling")? } else { Config::default() };
        let theta = config.number(layer_type.theta_key, layer_type.default_theta)?;
        Self::new(config, all.section(layer_type.name)?.updated(scaling), theta, context)
    }

    fn new(config: &Config, parameters: Config, theta: f64, context: usize) -> Result<Self> {
        let context = config.number("max_position_embeddings", context as f64)?;
        Ok(Self {
            theta: parameters.number("rope_theta", theta)?,
            original_length: parameters.number("original_max_position_embeddings", context)?,
            share: parameters.number("partial_rotary_factor", config.number("partial_rotary_factor", 1.0)?)?,
            parameters,
        })
    }

    /// The key that names the scaling.
    pub fn type_key(&self) -> &'static str {
        self.parameters.either("rope_type", "type")
    }

    /// Turns whole heads.
    pub fn draw<'t>(&self, network: &Network<'t>, depth: usize) -> Inferred<Rotation<'t>> {
        if self.share != 1.0 {
            let holder = if self.parameters.has("partial_rotary_factor") { &self.parameters } else { &network.config };
            return Err(holder.unsupported("partial_rotary_factor", " in this family").into());
        }
        self.draw_partial(network, depth)
    }

    /// Turns as much of each head as `partial_rotary_factor` says.
    pub fn draw_partial<'t>(&self, network: &Network<'t>, depth: usize) -> Inferred<Rotation<'t>> {
        let turned = (depth as f64 * self.share) as usize;
        ensure!(
            turned.is_multiple_of(2) && (2..=depth.min(MAX_DEPTH)).contains(&turned),
            "config.json rotates {turned} of a head's {depth} elements, but that must be even, from 2 to {MAX_DEPTH}"
        );
        let (frequencies, gain) = self.frequencies(turned)?;
        let is_finite = frequencies.iter().all(|it| it.is_finite()) && (gain as f32).is_finite();
        ensure!(is_finite, "config.json's rotary parameters give frequencies that are not finite");

        // Tables for the whole context could be larger than the weights, so each request makes the rows that it needs.
        network.trace.enter("rotary_emb");
        let positions = network.positions()?.cast(DType::F32)?.unsqueezed(&[2])?;
        let angles = positions.with("Mul", network.trace.constant(Tensor::vector(frequencies)))?;
        let [cos, sin] = ["Cos", "Sin"].map(|name| {
            let table = angles.then(Op::new(name))?;
            if gain == 1.0 { Ok(table) } else { table.with_number("Mul", gain) }
        });
        Ok(Rotation { cos: cos?, sin: sin?, turned })
    }

    /// Each pair's angle for one position, and the factor of the cosines and sines.
    fn frequencies(&self, turned: usize) -> Result<(Vec<f32>, f64)> {
        let parameters = &self.parameters;
        // Rounded where `transformers` rounds, since a late position multiplies any difference.
        let plain = |pair| 1.0 / libm::pow(self.theta, f64::from((2 * pair) as f32 / turned as f32)) as f32;
        let (slowed_shares, gain): (Box<dyn Fn(usize) -> f64>, _) =
            match parameters.text(self.type_key())?.as_deref().unwrap_or("default") {
                "default" => (Box::new(|_| 0.0), 1.0),
                "linear" => (Box::new(|_| 1.0), 1.0),
                "llama3" => {
                    let low = parameters.required_number("low_freq_factor")?;
                    let high = parameters.required_number("high_freq_factor")?;
                    let turns = move |pair| self.original_length * f64::from(plain(pair)) / TAU;
                    (Box::new(move |pair| 1.0 - ramp(turns(pair), low, high)), 1.0)
                }
                "yarn" => {
                    let [first, last] = self.yarn_range(turned)?;
                    (Box::new(move |pair| ramp(pair as f64, first, last)), self.yarn_gain()?)
                }
                _ => {
                    return Err(parameters.unsupported(self.type_key(), "; there are default, linear, llama3 and yarn"));
                }
            };
        if let Some(unknown) = parameters.keys().find(|key| !KNOWN_KEYS.contains(key)) {
            return Err(parameters.unsupported(unknown, ""));
        }
        let is_scaled = (0..turned / 2).any(|pair| slowed_shares(pair) != 0.0);
        let factor = if is_scaled { parameters.required_number("factor")? } else { 1.0 };
        let scaled = |pair| {
            let (frequency, share) = (f64::from(plain(pair)), slowed_shares(pair));
            (frequency * (1.0 - share) + frequency / factor * share) as f32
        };
        Ok(((0..turned / 2).map(scaled).collect_reserved(), gain))
    }

    /// The pairs between which YaRN goes from the plain frequencies to the slowed ones.
    fn yarn_range(&self, turned: usize) -> Result<[f64; 2]> {
        let pair = |turns: f64| {
            turned as f64 * libm::log(self.original_length / (turns * TAU)) / (2.0 * libm::log(self.theta))
        };
        let mut first = pair(self.parameters.number("beta_fast", 32.0)?);
        let mut last = pair(self.parameters.number("beta_slow", 1.0)?);
        if self.parameters.flag("truncate", true)? {
            (first, last) = (first.floor(), last.ceil());
        }
        let (first, last) = (first.max(0.0), last.min(turned as f64 - 1.0));
        Ok([first, if first == last { last + 0.001 } else { last }])
    }

    fn yarn_gain(&self) -> Result<f64> {
        let factor = self.parameters.required_number("factor")?;
        let gain = |scale: f64| 0.1 * scale * libm::log(factor.max(1.0)) + 1.0;
        let scale = |key| self.parameters.get::<f64>(key, "a number").map(|it| it.filter(|&scale| scale != 0.0));
        let derived =
            scale("mscale")?.zip(scale("mscale_all_dim")?).map_or(gain(1.0), |(own, all)| gain(own) / gain(all));
        self.parameters.number("attention_factor", derived)
    }
}

/// 0 up to `start`, 1 from `end`, and a line between them.
fn ramp(at: f64, start: f64, end: f64) -> f64 {
    ((at - start) / (end - start)).clamp(0.0, 1.0)
}

/// The cosines and sines of each token's angles.
#[derive(Clone, Copy)]
pub(crate) struct Rotation<'t> {
    cos: Wire<'t>,
    sin: Wire<'t>,
    turned: usize,
}

impl<'t> Rotation<'t> {
    pub fn apply(self, x: Wire<'t>, heads: usize) -> Inferred<Wire<'t>> {
        let mut op = Op::new("RotaryEmbedding").with("num_heads", heads as i64);
        if self.turned * heads < x.width()? {
            op.set("rotary_embedding_dim", self.turned as i64);
        }
        x.trace.apply(op, [x, self.cos, self.sin])
    }
}
