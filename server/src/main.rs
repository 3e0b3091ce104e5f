//! The `millrace` binary.

mod api;
mod cache;
mod cli;
mod cluster;
mod connections;
mod console;
mod devices;
mod error;
mod host;
mod inference;
mod keys;
mod memory;
mod metrics;
mod models;
mod protocol;
mod scheduler;
mod sequences;
mod service;
mod wire;

fn main() -> std::process::ExitCode {
    cli::run()
}
