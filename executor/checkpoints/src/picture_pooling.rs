//! Adds the nodes that make a picture's embedding. By default that is the vector which its publisher's model pools.

use millrace_ir::{DType, Program, Result, bail, ensure};
use millrace_ops::composite::draw_program;

use crate::Files;
use crate::config::Config;
use crate::modules::Layer;
use crate::pooling::{EMBEDDING, append, apply, pool, spec};
use crate::task::{Choices, Pooling};

const HIDDEN: &str = "last_hidden_state";
const POOLED: &str = "pooler_output";
/// With the most finished first.
const SOURCES: [&str; 3] = ["image_embeds", POOLED, HIDDEN];
/// By `model_type`, how hidden states are pooled and how many axes they have. Other models have layers after their pooling.
const POOLINGS: [(&str, Pooling, usize); 8] = [
    ("deit", Pooling::Cls, 3),
    ("dinov2", Pooling::Cls, 3),
    ("dinov2_with_registers", Pooling::Cls, 3),
    ("mobilenet_v2", Pooling::Mean, 4),
    ("regnet", Pooling::Mean, 4),
    ("resnet", Pooling::Mean, 4),
    ("swin", Pooling::Mean, 3),
    ("vit", Pooling::Cls, 3),
];

/// The output that an embedding is made from, if one has a name that says so.
pub(crate) fn source(outputs: &[&str]) -> Option<usize> {
    SOURCES.iter().find_map(|name| outputs.iter().position(|output| output == name))
}

pub(crate) fn add_embedding(program: &mut Program, config: &Config, choices: Choices) -> Result<()> {
    let names: Vec<_> = program.outputs.iter().map(|output| output.name.as_str()).collect();
    let hidden = names.iter().position(|name| *name == HIDDEN).filter(|_| choices.pooling.is_some());
    let source = hidden.or(source(&names)).unwrap_or(0);
    let Some(output) = program.outputs.get(source) else { bail!("there is no output") };
    let (name, dtype, model_type) = (&output.name, output.dtype.unwrap_or(DType::F32), config.text("model_type")?);
    let known = POOLINGS.iter().find(|(family, ..)| model_type.as_deref() == Some(family));
    // A map of features keeps its axes when it is pooled.
    let usual_rank = match known.map_or(3, |&(.., rank)| rank) {
        3 if name != HIDDEN => 2,
        rank => rank,
    };
    let rank = output.shape.as_ref().map_or(usual_rank, Vec::len);
    ensure!(dtype.is_float() && (2..=4).contains(&rank), "the output '{name}' must be floats with 2 to 4 axes");

    let pooling = match (choices.pooling, rank == 2 || name == POOLED, known.filter(|_| name == HIDDEN)) {
        (Some(_), true, _) => bail!("settings: pooling cannot undo what the output '{name}' has had done"),
        (None, true, _) => Pooling::Mean,
        (Some(pooling), ..) | (None, _, Some(&(_, pooling, _))) => pooling,
        _ => bail!("its files do not say how '{name}' becomes one vector; choose with the setting pooling"),
    };
    let has_order = rank == 3 || matches!(pooling, Pooling::Mean | Pooling::Max);
    ensure!(has_order, "settings: pooling must be mean or max, since '{name}' is a map of features");

    let axes = [&["batch", "width"][..], &["batch", "patches", "width"], &["batch", "width", "rows", "columns"]];
    let head = draw_program(vec![spec("hidden", dtype, axes[rank - 2])], |trace| {
        trace.enter("millrace.pooling");
        let mut x = trace.operand(0)?.cast(DType::F32)?;
        if rank == 3 {
            x = pool(x, x.number(1)?.stretched(&x.shape()[..2])?, pooling.into())?;
        } else if rank == 4 {
            let reduction = if pooling == Pooling::Max { "ReduceMax" } else { "ReduceMean" };
            x = x.reduced(reduction, 2)?.with("Squeeze", trace.list(&[2, 3]))?;
        }
        if choices.normalize == Some(true) {
            x = apply(&Layer::Normalize, x, &Files::new())?;
        }
        Ok(vec![(EMBEDDING, x)])
    })?;
    append(program, source, head);
    Ok(())
}
