//! What follows the last hidden states, and so what a program's outputs are. Pooling belongs here too.

use std::collections::BTreeMap;

use millrace_ir::Result;
use millrace_ops::Inferred;
use millrace_ops::composite::Wire;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::Files;
use crate::config::{Config, parse_file};
use crate::families::{Family, Kind};
use crate::layers::Network;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Head {
    None,
    SequenceClassification,
    TokenClassification,
    QuestionAnswering,
    CausalLm,
}

/// How the names in `architectures` end. An encoder that was saved from pre-training is used without that head.
const ENCODER_HEADS: &[(&str, Head)] = &[
    ("ForSequenceClassification", Head::SequenceClassification),
    ("ForTokenClassification", Head::TokenClassification),
    ("ForQuestionAnswering", Head::QuestionAnswering),
    ("ForMaskedLM", Head::None),
    ("ForPreTraining", Head::None),
    ("Model", Head::None),
];
const DECODER_HEADS: &[(&str, Head)] =
    &[("ForCausalLM", Head::CausalLm), ("LMHeadModel", Head::CausalLm), ("Model", Head::None)];

impl Head {
    pub fn of(config: &Config, family: &Family, files: &Files) -> Result<Self> {
        let architectures: Vec<String> = config.get("architectures", "a list of strings")?.unwrap_or_default();
        let is_pooled = is_pooled(files)?;
        let Some(architecture) = architectures.first() else { return Ok(Self::None) };
        let heads = if matches!(family.kind, Kind::Encoder { .. }) { ENCODER_HEADS } else { DECODER_HEADS };
        // The first Llamas are spelt `LLaMA`.
        let fits = |ending: &str| {
            family.classes.iter().any(|class| architecture.eq_ignore_ascii_case(&format!("{class}{ending}")))
        };
        let Some(&(_, head)) = heads.iter().find(|(ending, _)| fits(ending)) else {
            let endings: Vec<_> = heads.iter().map(|(ending, _)| *ending).collect();
            let (classes, endings) = (family.classes.join(" or "), endings.join(", "));
            let advice = format!("; the name must be {classes} and then one of {endings}");
            return Err(config.unsupported("architectures", &advice));
        };
        Ok(if is_pooled { Self::None } else { head })
    }

    pub fn draw<'t>(
        self,
        network: &Network<'t>,
        family: &Family,
        hidden: Wire<'t>,
    ) -> Inferred<Vec<(&'static str, Wire<'t>)>> {
        Ok(match (self, &family.kind) {
            (Self::None, _) => vec![("last_hidden_state", hidden)],
            (_, Kind::Decoder { logits }) => vec![("logits", logits(network, hidden)?)],
            (Self::SequenceClassification, Kind::Encoder { classify, .. }) => {
                vec![("logits", classify(network, hidden)?)]
            }
            (Self::QuestionAnswering, Kind::Encoder { token_features, span_layer, .. }) => {
                let both = network.linear(span_layer, token_features(network, hidden)?, 2, true)?;
                vec![("start_logits", both.at(2, 0)?), ("end_logits", both.at(2, 1)?)]
            }
            (_, Kind::Encoder { token_features, .. }) => {
                vec![("logits", classifier(network, "classifier", token_features(network, hidden)?)?)]
            }
        })
    }
}

/// Whether sentence-transformers pools the hidden states, whatever head `architectures` names.
fn is_pooled(files: &Files) -> Result<bool> {
    #[derive(Deserialize)]
    struct Module {
        r#type: String,
    }

    let Some(file) = files.get("modules.json") else { return Ok(false) };
    let modules: Vec<Module> = parse_file("modules.json", file)?;
    Ok(modules.iter().any(|module| module.r#type.rsplit('.').next() == Some("Pooling")))
}

/// The layer that gives a logit for each label.
pub(crate) fn classifier<'t>(network: &Network<'t>, name: &str, x: Wire<'t>) -> Inferred<Wire<'t>> {
    let labels = match network.config.get::<BTreeMap<String, IgnoredAny>>("id2label", "an object")? {
        Some(labels) if !labels.is_empty() => labels.len(),
        _ => network.config.size("num_labels", 2)?,
    };
    network.linear(name, x, labels, true)
}

/// The names of a decoder's token embedding and of its output layer, either of which may stand for both.
pub(crate) fn tied_names(network: &Network<'_>, embedding: &'static str, is_tied: bool) -> Result<[&'static str; 2]> {
    let is_tied = network.config.flag("tie_word_embeddings", is_tied)?;
    let stored = |name| network.weights.has(&format!("{name}.weight"));
    Ok(match (stored(embedding), stored("lm_head")) {
        (true, false) if is_tied => [embedding; 2],
        (false, true) if is_tied => ["lm_head"; 2],
        _ => [embedding, "lm_head"],
    })
}
