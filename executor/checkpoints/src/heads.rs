//! What follows the last hidden states, and so what a program's outputs are.

use millrace_ir::{Result, bail};
use millrace_ops::Inferred;
use millrace_ops::composite::Wire;

use crate::Files;
use crate::config::Config;
use crate::families::{Family, Kind};
use crate::layers::Network;
use crate::modules::Modules;
use crate::task::Task;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Head {
    None,
    SequenceClassification,
    ImageClassification,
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
const SPEECH_HEADS: &[(&str, Head)] = &[("ForConditionalGeneration", Head::CausalLm), ("Model", Head::CausalLm)];
const VISION_HEADS: &[(&str, Head)] = &[
    ("ForImageClassification", Head::ImageClassification),
    ("ForMaskedImageModeling", Head::None),
    ("Model", Head::None),
];

impl Head {
    /// The head for a task that was chosen, or else the one that was saved.
    pub fn of(config: &Config, family: &Family, files: &Files, task: Option<Task>) -> Result<Self> {
        // sentence-transformers pools the hidden states, whatever head `architectures` names.
        let (saved, is_pooled) = (Self::saved(config, family)?, Modules::read(files)?.is_pooled());
        Ok(match (task, &family.kind) {
            (None | Some(Task::Transcribe), Kind::Speech { .. }) => Self::CausalLm,
            (None | Some(Task::Rerank), _) if is_pooled => Self::None,
            (None, _) => saved,
            (Some(Task::Embed), _) => Self::None,
            (Some(Task::Rerank | Task::Classify), Kind::Encoder { .. }) => Self::SequenceClassification,
            (Some(Task::Tag), Kind::Encoder { .. }) => Self::TokenClassification,
            (Some(Task::Answer), Kind::Encoder { .. }) => Self::QuestionAnswering,
            (Some(Task::Generate), Kind::Decoder { .. }) => Self::CausalLm,
            (Some(Task::Classify), Kind::Vision { .. }) => Self::ImageClassification,
            (Some(task), _) => bail!("settings: a model of the family {} cannot {task}", family.model_type),
        })
    }

    fn saved(config: &Config, family: &Family) -> Result<Self> {
        let Some(architecture) = config.architecture()? else { return Ok(Self::None) };
        let heads = match family.kind {
            Kind::Encoder { .. } => ENCODER_HEADS,
            Kind::Decoder { .. } => DECODER_HEADS,
            Kind::Speech { .. } => SPEECH_HEADS,
            Kind::Vision { .. } => VISION_HEADS,
        };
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
        Ok(head)
    }

    pub fn draw<'t>(
        self,
        network: &Network<'t>,
        family: &Family,
        hidden: Wire<'t>,
    ) -> Inferred<Vec<(&'static str, Wire<'t>)>> {
        Ok(match (self, &family.kind) {
            (Self::None, Kind::Vision { pool, .. }) => {
                let pooled = pool(network, hidden)?.map(|pooled| ("pooler_output", pooled));
                [("last_hidden_state", hidden)].into_iter().chain(pooled).collect()
            }
            (Self::None, _) => vec![("last_hidden_state", hidden)],
            (_, Kind::Vision { classify, .. }) => vec![("logits", classify(network, hidden)?)],
            (_, Kind::Decoder { logits } | Kind::Speech { logits }) => vec![("logits", logits(network, hidden)?)],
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

/// The layer that gives a logit for each label.
pub(crate) fn classifier<'t>(network: &Network<'t>, name: &str, x: Wire<'t>) -> Inferred<Wire<'t>> {
    network.linear(name, x, network.config.label_count()?, true)
}

/// The names of a decoder's token embedding and of its output layer, either of which may stand for both.
pub(crate) fn tied_names(network: &Network<'_>, embedding: &'static str, is_tied: bool) -> Result<[&'static str; 2]> {
    tied_pair(network, [embedding, "lm_head"], is_tied)
}

/// As [`tied_names`], for an output layer of another name.
pub(crate) fn tied_pair(
    network: &Network<'_>,
    [embedding, head]: [&'static str; 2],
    is_tied: bool,
) -> Result<[&'static str; 2]> {
    let is_tied = network.config.flag("tie_word_embeddings", is_tied)?;
    let stored = |name| network.weights.has(&format!("{name}.weight"));
    Ok(match (stored(embedding), stored(head)) {
        (true, false) if is_tied => [embedding; 2],
        (false, true) if is_tied => [head; 2],
        _ => [embedding, head],
    })
}
