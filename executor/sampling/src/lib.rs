//! Chooses a token from a row of logits. It keeps no state: a [`Draw`] says all that decides the choice.
//!
//! [`Draw::sample`] chooses on the CPU. For a device, [`Draws`] packs a step's draws into tensors, and [`read_drawn`]
//! unpacks what comes back.

#![forbid(unsafe_code)]

mod draw;
mod filters;
mod logits;
mod tensors;

pub use draw::{Choice, Draw, Drawn, Fault, Shifts};
pub use logits::Logprobs;
pub use tensors::{DRAW_WORDS, DRAWN_WORDS, Draws, read_draw, read_drawn, write_drawn};
