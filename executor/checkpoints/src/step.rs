//! A decoder as the program of one step of generation, with the signature of [`millrace_ir::step`].

use std::cell::{Cell, RefCell};

use millrace_ir::{Axis, DType, Error, Program, Result, TensorSpec, step};
use millrace_ops::Inferred;
use millrace_ops::composite::{Trace, Wire, draw_program};
use millrace_ops::fused::{PagedAttention, Span};

use crate::config::Config;
use crate::families::{Family, Kind};
use crate::layers::{Attention, Network, without_wrapping};
use crate::speech::Features;
use crate::weights::Weights;
use crate::{CONFIG_FILE, Files};

/// As [`crate::import`], but attention keeps its keys and values in pages. The checkpoint must have a decoder.
pub fn import_step(config: &[u8], files: &Files) -> Result<Program> {
    let config = Config::parse(CONFIG_FILE, config)?;
    let family = Family::of(&config)?;
    let (logits, source) = match family.kind {
        Kind::Decoder { logits } => (logits, None),
        Kind::Speech { logits } => (logits, Some(Features::read(&config, files)?)),
        _ => return Err(Error::unsupported("the checkpoint has no language-model head, so it cannot generate")),
    };
    let (weights, mut inputs) = (Weights::read(files, family.prefix)?, step::inputs());
    inputs.extend(source.map(|features| {
        let shape = Some(vec![Axis::Fixed(features.window_samples())]);
        TensorSpec { name: step::SOURCE.into(), dtype: DType::F32, shape, default: None }
    }));
    draw_program(inputs, |trace| {
        let network = Network::for_step(trace, config, weights, Step::new(trace, source)?)?;
        let logits = logits(&network, (family.body)(&network)?)?;
        let mut outputs = vec![(step::LOGITS, logits.with("Squeeze", trace.list(&[0]))?)];
        if let Some(step) = network.step().filter(|_| source.is_some()) {
            trace.enter(step::ENCODED);
            outputs.push((step::ENCODED, trace.concat(step.stored.take(), 0)?));
        }
        Ok(outputs)
    })
}

/// What a step's layers read besides the tokens. To them, all its tokens are one row of a batch.
pub(crate) struct Step<'t> {
    /// Counted from a sequence's first token.
    pub positions: Wire<'t>,
    /// The inputs that say where each token is in the cache: its position, its sequence, and the pages.
    paging: [Option<Wire<'t>>; 3],
    pub rows: Wire<'t>,
    /// What an encoder reads.
    source: Option<Features>,
    /// How many layers of attention have been drawn.
    layers: Cell<usize>,
    /// The results of the nodes that store the encoder's keys and values.
    stored: RefCell<Vec<Wire<'t>>>,
}

impl<'t> Step<'t> {
    fn new(trace: &'t Trace<'t>, source: Option<Features>) -> Inferred<Self> {
        trace.enter("inputs");
        let (paging, rows) = ([1, 2, 3].map(|index| trace.optional(index)), without_wrapping(trace.operand(4)?)?);
        let mut positions = trace.operand(1)?;
        if let Some(source) = source {
            positions =
                without_wrapping(positions.with_number("Sub", step::first_position(source.positions()) as f64)?)?;
        }
        Ok(Self { positions, paging, rows, source, layers: Cell::new(0), stored: RefCell::default() })
    }

    /// Those of the source, as a batch of one.
    pub fn features(&self) -> Inferred<Wire<'t>> {
        let source = self.source.ok_or_else(|| Error::internal("a decoder has asked for an encoder's input"))?;
        source.draw(self.rows.trace.operand(5)?)
    }

    pub fn attention(&self, qkv: [Wire<'t>; 3], how: Attention) -> Inferred<Wire<'t>> {
        if !how.is_causal {
            return Err(
                Error::unsupported("the checkpoint's tokens attend to later ones, so it cannot generate").into()
            );
        }
        let span = Span { first: step::first_position(self.encoded_positions()), ..Span::ALL };
        let layer = paged(self.layers.replace(self.layers.get() + 1), qkv, how, span)?;
        self.apply(layer, qkv.map(Some))
    }

    /// Its keys and values lie in the resident value of the last [`Self::attention`], before that one's own. Storing and
    /// reading are two nodes, so that a run needs either the encoder or the decoder.
    pub fn cross_attention(&self, [q, k, v]: [Wire<'t>; 3], how: Attention) -> Inferred<Wire<'t>> {
        let span = Span { first: 0, last: self.encoded_positions().saturating_sub(1) };
        let layer = paged(self.layers.get().saturating_sub(1), [q, k, v], how, span)?;
        self.stored.borrow_mut().push(self.apply(layer, [None, Some(k), Some(v)])?);
        self.apply(layer, [Some(q), None, None])
    }

    fn encoded_positions(&self) -> usize {
        self.source.map_or(0, Features::positions)
    }

    fn apply(&self, layer: PagedAttention, qkv: [Option<Wire<'t>>; 3]) -> Inferred<Wire<'t>> {
        self.rows.trace.apply(layer.op(), qkv.into_iter().chain(self.paging))
    }
}

fn paged(resident: usize, [q, _, v]: [Wire<'_>; 3], how: Attention, span: Span) -> Inferred<PagedAttention> {
    let Attention { heads, key_heads, scale, reach, .. } = how;
    let (depth, value_depth) = (q.width()? / heads, v.width()? / key_heads);
    let scale = scale.unwrap_or((depth as f64).sqrt().recip()) as f32;
    Ok(PagedAttention { resident, heads, key_heads, depth, value_depth, scale, reach, span, has_half_cache: false })
}
