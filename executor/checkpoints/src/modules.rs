//! Reads what sentence-transformers saves around a network: the modules that follow it, and their options.

use millrace_ir::{Error, Op, Result, bail, ensure};
use serde::Deserialize;

use crate::Files;
use crate::config::{Config, parse_file};
use crate::task::Pooling;
use crate::weights::{WEIGHTS_FILE, missing_module_weights};

pub const MODULES_FILE: &str = "modules.json";
/// The options of the network's own module.
pub const TRANSFORMER_FILE: &str = "sentence_bert_config.json";
/// The options of the whole model, such as its prompts.
pub const MODEL_FILE: &str = "config_sentence_transformers.json";
const MAX_MODULES: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
pub(crate) enum Mode {
    #[serde(rename = "cls")]
    Cls,
    #[serde(rename = "max")]
    Max,
    #[serde(rename = "mean")]
    Mean,
    /// The sum over the square root of the count.
    #[serde(rename = "mean_sqrt_len_tokens")]
    MeanSqrt,
    /// Each token weighs as much as its place, counted from 1.
    #[serde(rename = "weightedmean")]
    WeightedMean,
    #[serde(rename = "lasttoken")]
    Last,
}

impl From<Pooling> for Mode {
    fn from(pooling: Pooling) -> Self {
        match pooling {
            Pooling::Mean => Self::Mean,
            Pooling::Cls => Self::Cls,
            Pooling::Last => Self::Last,
            Pooling::Max => Self::Max,
        }
    }
}

/// How releases before 6 name the modes, in the order in which their results are joined.
const MODE_FLAGS: [(&str, Mode); 6] = [
    ("pooling_mode_cls_token", Mode::Cls),
    ("pooling_mode_max_tokens", Mode::Max),
    ("pooling_mode_mean_tokens", Mode::Mean),
    ("pooling_mode_mean_sqrt_len_tokens", Mode::MeanSqrt),
    ("pooling_mode_weightedmean_tokens", Mode::WeightedMean),
    ("pooling_mode_lasttoken", Mode::Last),
];

/// A module that follows the pooling. Its weights are in its folder.
pub(crate) enum Layer {
    Dense { folder: String, inputs: usize, outputs: usize, has_bias: bool, activation: Option<Op>, is_residual: bool },
    Norm { folder: String, width: usize },
    Normalize,
}

pub(crate) struct Modules {
    /// Empty if no module pools.
    pub modes: Vec<Mode>,
    pub pools_prompt: bool,
    pub layers: Vec<Layer>,
    pub is_cross_encoder: bool,
}

#[derive(Deserialize)]
struct Entry {
    #[serde(default)]
    path: String,
    r#type: String,
}

fn entries(file: &[u8]) -> Result<Vec<Entry>> {
    let entries: Vec<Entry> = parse_file(MODULES_FILE, file)?;
    ensure!(
        entries.len() <= MAX_MODULES,
        "{MODULES_FILE} has {} modules, and the limit is {MAX_MODULES}",
        entries.len()
    );
    Ok(entries)
}

/// The folders in which the modules that a [`MODULES_FILE`] lists have their own files.
pub fn module_folders(file: &[u8]) -> Result<Vec<String>> {
    Ok(entries(file)?.into_iter().map(|entry| entry.path).filter(|path| !path.is_empty()).collect())
}

/// Names a module whose weights a version does not have.
pub fn check_module_weights(files: &Files, has: impl Fn(&str) -> bool) -> Result<()> {
    for layer in Modules::read(files)?.layers {
        if let Layer::Dense { folder, .. } | Layer::Norm { folder, .. } = layer {
            let file = format!("{folder}/{WEIGHTS_FILE}");
            has(&file).then_some(()).ok_or_else(|| missing_module_weights(&file))?;
        }
    }
    Ok(())
}

impl Modules {
    pub fn read(files: &Files) -> Result<Self> {
        let model = Config::of_file(files, MODEL_FILE)?;
        model.refuse_unless("model_type", &["\"SentenceTransformer\"", "\"CrossEncoder\""])?;
        let is_cross_encoder = model.text("model_type")?.as_deref() == Some("CrossEncoder");
        let mut modules = Self { modes: Vec::new(), pools_prompt: true, layers: Vec::new(), is_cross_encoder };
        let Some(file) = files.get(MODULES_FILE) else { return Ok(modules) };
        for (position, Entry { path, r#type }) in entries(file)?.into_iter().enumerate() {
            let is_own = !r#type.contains('.') || r#type.starts_with("sentence_transformers.");
            match (r#type.rsplit('.').next().filter(|_| is_own), modules.is_pooled()) {
                (Some("Transformer"), _) if position == 0 => {}
                (Some("Dropout"), _) => {}
                (Some("Pooling"), false) => modules.read_pooling(&module_config(files, &path)?)?,
                (Some("Dense"), true) => modules.layers.push(dense(&module_config(files, &path)?, path)?),
                (Some("LayerNorm"), true) => {
                    let width = module_config(files, &path)?.required_size("dimension")?;
                    modules.layers.push(Layer::Norm { folder: path, width });
                }
                (Some("Normalize"), true) => modules.layers.push(Layer::Normalize),
                _ => {
                    return Err(Error::unsupported(format!(
                        "{MODULES_FILE}: the module '{type:.200}' is not supported there; a Transformer may be \
                         followed by one Pooling, and then by Dense, LayerNorm, Dropout and Normalize"
                    )));
                }
            }
        }
        Ok(modules)
    }

    pub fn is_pooled(&self) -> bool {
        !self.modes.is_empty()
    }

    fn read_pooling(&mut self, config: &Config) -> Result<()> {
        let wanted = "cls, max, mean, mean_sqrt_len_tokens, weightedmean or lasttoken, or a list of up to 6 of them";
        let one = config.get::<Mode>("pooling_mode", wanted).map(|mode| mode.map(|mode| vec![mode]));
        match one.or_else(|_| config.get::<Vec<Mode>>("pooling_mode", wanted))? {
            Some(modes) if (1..=MODE_FLAGS.len()).contains(&modes.len()) => self.modes = modes,
            Some(_) => return Err(config.invalid("pooling_mode", wanted)),
            None => {
                for (flag, mode) in MODE_FLAGS {
                    self.modes.extend(config.flag(flag, false)?.then_some(mode));
                }
                self.modes.extend(self.modes.is_empty().then_some(Mode::Mean));
            }
        }
        self.pools_prompt = config.flag("include_prompt", true)?;
        Ok(())
    }
}

fn module_config(files: &Files, folder: &str) -> Result<Config> {
    let name = format!("{folder}/config.json");
    match files.get(&name) {
        Some(file) => Config::parse(&name, file),
        None => bail!("{MODULES_FILE} needs the file '{name:.200}', which must be uploaded under that whole name"),
    }
}

fn dense(config: &Config, folder: String) -> Result<Layer> {
    for key in ["module_input_name", "module_output_name"] {
        config.refuse_unless(key, &["\"sentence_embedding\"", "\"scores\""])?;
    }
    let class = config.text("activation_function")?.unwrap_or_else(|| "torch.nn.Tanh".into());
    let activation = match class.strip_prefix("torch.").and_then(|class| class.rsplit('.').next()) {
        Some("Identity") => None,
        Some(name @ ("Tanh" | "Sigmoid")) => Some(Op::new(name)),
        Some("ReLU") => Some(Op::new("Relu")),
        Some("GELU") => Some(Op::new("Gelu")),
        Some("SiLU") => Some(Op::new("Swish")),
        _ => {
            let advice = "; there are torch's Identity, Tanh, Sigmoid, ReLU, GELU and SiLU";
            return Err(config.unsupported("activation_function", advice));
        }
    };
    Ok(Layer::Dense {
        folder,
        inputs: config.required_size("in_features")?,
        outputs: config.required_size("out_features")?,
        has_bias: config.flag("bias", true)?,
        activation,
        is_residual: config.flag("use_residual", false)?,
    })
}
