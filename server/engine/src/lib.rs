//! The serving core, with no HTTP and no command line. [`Engine`] holds its parts.
//!
//! Each module uses only those in the groups above its own; `tests/layers.rs` fails on a cycle.

pub mod error;
pub mod metrics;

pub mod feed;
pub mod host;
pub mod tensors;
pub mod text;
pub mod trace;

pub mod memory;

pub mod devices;

pub mod keys;
pub mod loading;
pub mod scheduler;

pub mod catalog;

mod runner;
pub mod sequences;
mod step_profile;

pub mod cluster;
mod sweep;

mod failover;
mod sharing;

pub mod inference;
mod rollout;

pub mod admitted;

pub mod generator;

pub mod deploy;
pub mod readiness;

mod engine;

pub mod upkeep;

pub use engine::{Engine, Limits};
