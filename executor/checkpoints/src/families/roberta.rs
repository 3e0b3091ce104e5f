//! RoBERTa and XLM-RoBERTa: BERT with positions that skip padding.

use millrace_ir::{DType, Op};
use millrace_ops::Inferred;
use millrace_ops::composite::Wire;

use super::Family;
use super::bert::{Encoder, NAMES, encoder};
use crate::heads::classifier;
use crate::layers::Network;

pub(super) const ROBERTA: Family = Family {
    model_type: "roberta",
    classes: &["Roberta", "XLMRoberta"],
    prefix: "roberta",
    has_token_types: true,
    body: |network| body(network, 50265),
    kind: encoder(classify),
};

pub(super) const XLM_ROBERTA: Family =
    Family { model_type: "xlm-roberta", body: |network| body(network, 30522), ..ROBERTA };

fn body<'t>(network: &Network<'t>, default_vocabulary: usize) -> Inferred<Wire<'t>> {
    let positions = positions(network, network.config.index("pad_token_id", 1)?)?;
    Encoder::read(&network.config, default_vocabulary)?.draw(network, &NAMES, positions, network.key_mask()?)
}

/// Tokens are counted from `pad + 1`. A pad token is not counted, and has the position `pad`.
pub(super) fn positions<'t>(network: &Network<'t>, pad: usize) -> Inferred<Wire<'t>> {
    let counts = network.tokens()?.ids.with_number("Equal", pad as f64)?.then(Op::new("Not"))?.cast(DType::I64)?;
    counts.with_number("CumSum", 1)?.with("Mul", counts)?.with_number("Add", pad as f64)
}

pub(super) fn classify<'t>(network: &Network<'t>, hidden: Wire<'t>) -> Inferred<Wire<'t>> {
    let pooled = network.linear("classifier.dense", hidden.at(1, 0)?, hidden.width()?, true)?;
    classifier(network, "classifier.out_proj", pooled.then(Op::new("Tanh"))?)
}
