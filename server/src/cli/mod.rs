//! The command line.

mod logging;
mod paths;
mod sample;
mod serve;
mod sidecar;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Serves tensor programs: upload an ONNX file, and it is stored, compiled and run.
#[derive(Parser)]
#[command(name = "millrace", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Store each PATH as a model, then serve all that is stored
    Serve(serve::Arguments),
    /// Join this node's server to a cluster, for models with several ranks
    Sidecar(sidecar::Arguments),
}

pub fn run() -> ExitCode {
    let command = Cli::parse().command;
    let (Command::Serve(serve::Arguments { log_format, .. }) | Command::Sidecar(sidecar::Arguments { log_format, .. })) =
        command;
    log_format.start();
    let outcome = match command {
        Command::Serve(arguments) => serve::run(arguments),
        Command::Sidecar(arguments) => sidecar::run(arguments),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            log_format.report_fatal(&error);
            ExitCode::FAILURE
        }
    }
}
