//! A decoder as the program of one step of generation, with the signature of [`millrace_ir::step`].

use std::cell::Cell;

use millrace_ir::{Error, Program, Result, step};
use millrace_ops::Inferred;
use millrace_ops::composite::{Trace, Wire, draw_program};
use millrace_ops::fused::PagedAttention;

use crate::config::Config;
use crate::families::{Family, Kind};
use crate::layers::{Attention, Network, without_wrapping};
use crate::weights::Weights;
use crate::{CONFIG_FILE, Files};

/// As [`crate::import`], but attention keeps its keys and values in pages. The checkpoint must be a decoder.
pub fn import_step(config: &[u8], files: &Files) -> Result<Program> {
    let config = Config::parse(CONFIG_FILE, config)?;
    let family = Family::of(&config)?;
    let Kind::Decoder { logits } = &family.kind else {
        return Err(Error::unsupported("the checkpoint has no language-model head, so it cannot generate"));
    };
    let weights = Weights::read(files, family.prefix)?;
    draw_program(step::inputs(), |trace| {
        let network = Network::for_step(trace, config, weights)?;
        let logits = logits(&network, (family.body)(&network)?)?;
        Ok(vec![(step::LOGITS, logits.with("Squeeze", trace.list(&[0]))?)])
    })
}

/// What a step's layers read besides the tokens. To them, all its tokens are one row of a batch.
pub(crate) struct Step<'t> {
    pub positions: Wire<'t>,
    sequences: Wire<'t>,
    pages: Wire<'t>,
    pub rows: Wire<'t>,
    /// How many layers of attention have been drawn.
    layers: Cell<usize>,
}

impl<'t> Step<'t> {
    pub fn new(trace: &'t Trace<'t>) -> Inferred<Self> {
        let (positions, sequences, pages) = (trace.operand(1)?, trace.operand(2)?, trace.operand(3)?);
        Ok(Self { positions, sequences, pages, rows: without_wrapping(trace.operand(4)?)?, layers: Cell::new(0) })
    }

    pub fn attention(&self, [q, k, v]: [Wire<'t>; 3], how: Attention) -> Inferred<Wire<'t>> {
        let Attention { heads, key_heads, is_causal, scale, reach } = how;
        if !is_causal {
            return Err(
                Error::unsupported("the checkpoint's tokens attend to later ones, so it cannot generate").into()
            );
        }
        let (depth, value_depth) = (q.width()? / heads, v.width()? / key_heads);
        let scale = scale.unwrap_or((depth as f64).sqrt().recip()) as f32;
        let resident = self.layers.replace(self.layers.get() + 1);
        let attention = PagedAttention { resident, heads, key_heads, depth, value_depth, scale, reach };
        q.trace.apply(attention.op(), [q, k, v, self.positions, self.sequences, self.pages])
    }
}
