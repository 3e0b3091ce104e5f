//! The families of models, by `model_type`.

mod bert;
mod dinov2;
mod distilbert;
mod gemma3;
mod gpt2;
mod llama;
mod mistral;
mod modernbert;
mod mpnet;
mod phi3;
mod qwen;
mod resnet;
mod roberta;
mod vit;
mod whisper;

use millrace_ir::Result;
use millrace_ops::Inferred;
use millrace_ops::composite::Wire;

use crate::config::Config;
use crate::layers::Network;

const FAMILIES: [&Family; 17] = [
    &bert::BERT,
    &distilbert::DISTILBERT,
    &roberta::ROBERTA,
    &roberta::XLM_ROBERTA,
    &mpnet::MPNET,
    &modernbert::MODERNBERT,
    &llama::LLAMA,
    &mistral::MISTRAL,
    &qwen::QWEN2,
    &qwen::QWEN3,
    &gemma3::GEMMA3_TEXT,
    &phi3::PHI3,
    &gpt2::GPT2,
    &vit::VIT,
    &resnet::RESNET,
    &dinov2::DINOV2,
    &whisper::WHISPER,
];

pub(crate) struct Family {
    pub model_type: &'static str,
    /// How the names in `architectures` may start.
    pub classes: &'static [&'static str],
    /// The body's name in a model that has a head.
    pub prefix: &'static str,
    pub has_token_types: bool,
    /// Gives the last hidden states.
    pub body: for<'t> fn(&Network<'t>) -> Inferred<Wire<'t>>,
    pub kind: Kind,
}

/// Layers that read the last hidden states.
type Top = for<'t> fn(&Network<'t>, Wire<'t>) -> Inferred<Wire<'t>>;

pub(crate) enum Kind {
    Encoder {
        /// Gives each sequence's logits.
        classify: Top,
        /// Gives what the last layer of a head for tokens or for questions reads.
        token_features: Top,
        /// The name of that layer, for questions.
        span_layer: &'static str,
    },
    Decoder {
        logits: Top,
    },
    /// An encoder of `input_features`, and a decoder that attends to it.
    Speech {
        logits: Top,
    },
    /// It takes `pixel_values`.
    Vision {
        /// The height and width of its pictures, unless it takes any.
        size: fn(&Config) -> Result<Option<[usize; 2]>>,
        /// Gives `pooler_output`, if the checkpoint has what that needs.
        pool: for<'t> fn(&Network<'t>, Wire<'t>) -> Inferred<Option<Wire<'t>>>,
        classify: Top,
    },
}

impl Family {
    pub fn of(config: &Config) -> Result<&'static Self> {
        let model_type = config.text("model_type")?;
        let Some(family) = FAMILIES.into_iter().find(|family| Some(family.model_type) == model_type.as_deref()) else {
            let advice = format!(
                "; the families are {}. For another, serve the ONNX file that `optimum-cli export onnx` makes",
                FAMILIES.map(|family| family.model_type).join(", ")
            );
            return Err(config.unsupported("model_type", &advice));
        };
        // `transformers` reads these for every family.
        config.refuse_unless("quantization_config", &[])?;
        config.refuse_unless("transformers_weights", &[])?;
        config.refuse_unless("configuration_files", &[])?;
        config.refuse_unless("pruned_heads", &["{}"])?;
        config.refuse_unless("per_layer_config", &["{}"])?;
        config.refuse_unless("add_cross_attention", &["false"])?;
        if matches!(family.kind, Kind::Encoder { .. } | Kind::Vision { .. }) {
            config.refuse_unless("is_decoder", &["false"])?;
            config.refuse_unless("is_causal", &["false"])?;
        } else {
            config.refuse_unless("is_causal", &["true"])?;
        }
        if family.model_type != gemma3::GEMMA3_TEXT.model_type {
            config.refuse_unless("use_bidirectional_attention", &["false"])?;
        }
        // Phi-3's checkpoints still name the code that `transformers` has since taken in.
        let has_own_code = config.section("auto_map")?.keys().any(|class| class.starts_with("AutoModel"));
        if has_own_code && family.model_type != phi3::PHI3.model_type {
            return Err(config.unsupported("auto_map", ", since a checkpoint's own code is never run"));
        }
        Ok(family)
    }
}
