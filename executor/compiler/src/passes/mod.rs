//! The passes that follow inference. Each is graph in, graph out, and all but `quantize` keep results up to
//! rounding.

mod activations;
mod attention;
mod chains;
pub mod dead;
mod epilogues;
mod integers;
mod layout;
mod linear;
mod lookups;
mod normalization;
mod projections;
pub mod quantize;
mod requantizing;
mod selections;
mod sensitivity;
mod shares;
pub mod transposes;

use millrace_ir::{Device, Graph};

use crate::constants::Constants;
use crate::place::Policy;

pub struct Context<'a, 'p> {
    pub constants: &'a mut Constants<'p>,
    pub policy: Policy<'a>,
}

impl Context<'_, '_> {
    fn is_for_cpu(&self) -> bool {
        self.policy.target.device() == Device::Cpu
    }
}

pub struct Pass {
    pub name: &'static str,
    run: fn(&mut Graph, &mut Context<'_, '_>),
}

impl Pass {
    /// Runs on a graph and on every block inside it.
    pub fn apply(&self, graph: &mut Graph, context: &mut Context<'_, '_>) {
        graph.nodes.iter_mut().flat_map(|node| &mut node.blocks).for_each(|block| self.apply(block, context));
        (self.run)(graph, context);
    }
}

/// These come before sharding, which needs to know what nodes compute.
pub const RECOGNITION: &[Pass] = &[
    Pass { name: "removing dead nodes", run: dead::remove },
    Pass { name: "joining transposes", run: transposes::join },
    Pass { name: "recognising normalisations", run: normalization::recognise },
    Pass { name: "recognising activations", run: activations::recognise },
    Pass { name: "recognising attention", run: attention::recognise },
    Pass { name: "recognising linear layers", run: linear::recognise },
];

pub const FUSION: &[Pass] = &[
    Pass { name: "recognising quantised layers", run: integers::recognise },
    Pass { name: "rounding in place of requantising", run: requantizing::round_in_place },
    Pass { name: "recognising look-ups", run: lookups::recognise },
    Pass { name: "moving the axes of collectives first", run: shares::lead_with_axis },
    Pass { name: "moving channels last", run: layout::channels_last },
    Pass { name: "removing unused layouts", run: dead::remove },
    Pass { name: "cancelling layout changes", run: transposes::join },
    Pass { name: "absorbing scales, biases and residuals", run: epilogues::absorb_sums },
    Pass { name: "fusing pointwise chains", run: chains::fuse },
    Pass { name: "absorbing activations", run: epilogues::absorb_activations },
    Pass { name: "absorbing conversions of bytes", run: requantizing::absorb },
    Pass { name: "selecting rows early", run: selections::hoist },
];

/// These come after all that choose types and encodings.
pub const LAST: &[Pass] = &[Pass { name: "joining Q, K and V", run: projections::join }];
