//! The command line.

mod backup;
mod client;
mod database_wait;
mod doctor;
mod logging;
mod private_folder;
mod sample;
mod secret_files;
mod serve;
mod sidecar;
mod sources;
mod storage;
mod terminal;
mod traces;

use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use self::logging::LogFormat;

/// Serves models: upload a Hugging Face checkpoint or an ONNX file, and it is stored, compiled and run.
#[derive(Parser)]
#[command(name = "millrace", version)]
#[command(after_help = "Examples:
  millrace serve model.onnx
  millrace push embed=hf://sentence-transformers/all-MiniLM-L6-v2
  millrace bench embed --texts 32

Most commands have examples in their --help. The exit status is 0 for success, 1 for failure and 2 for wrong usage.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Store each PATH as a model, then serve all that is stored
    Serve(Box<serve::Arguments>),
    /// Join this node's server to a cluster, for models with several ranks
    Sidecar(sidecar::Arguments),
    /// Upload a model, or all those of a Triton repository, to a server
    Push(client::push::Arguments),
    /// Wait for an upload that a server is compiling in the background
    Follow(client::follow::Arguments),
    /// List a server's models, or describe one
    Models(client::models::Arguments),
    /// Download a version's program and files
    Pull(client::pull::Arguments),
    /// Show or set how a model's versions share its requests
    Traffic(client::traffic::Arguments),
    /// Send a model's requests back to an earlier version
    Rollback(client::traffic::Rollback),
    /// Delete a model, or one of its versions
    Delete(client::delete::Arguments),
    /// Load a model on one server, ahead of its requests
    Load(client::load::Arguments),
    /// Free a model's memory on one server, which refuses its requests until it is loaded
    Unload(client::load::Arguments),
    /// Make, list and revoke keys
    Keys(client::keys::Arguments),
    /// List the servers that share a database
    Nodes(client::nodes::Arguments),
    /// Run a model on a picture, a sound, or the inputs in a file
    Infer(client::infer::Arguments),
    /// Talk to a model that generates
    Chat(client::chat::Arguments),
    /// Show the steps that a model was compiled to, and its memory
    Plan(client::plan::Arguments),
    /// Measure a model's throughput and latency, and where its time goes
    Bench(client::bench::Arguments),
    /// Exit with status 0 only if the server, or a model, is ready
    Ready(client::ready::Arguments),
    /// Check this machine's CPU and CUDA, the store and the server
    Doctor(doctor::Arguments),
    /// Copy a SQLite store to a new file, even while its server runs
    Backup(backup::Arguments),
    /// Print a script that completes these commands in a shell
    #[command(after_help = "Examples:
  source <(millrace completions bash)
  millrace completions zsh > ~/.zfunc/_millrace
  millrace completions fish > ~/.config/fish/completions/millrace.fish")]
    Completions { shell: Shell },
}

pub fn run() -> ExitCode {
    // SAFETY: this is the first thing that `main` does, so there is no other thread.
    if let Err(error) = unsafe { secret_files::load() } {
        LogFormat::Text.report_fatal(&error);
        return ExitCode::FAILURE;
    }
    let command = Cli::try_parse().unwrap_or_else(|error| terminal::exit_with_usage(error)).command;
    let log_format = match &command {
        Command::Serve(arguments) => Some(arguments.log_format),
        Command::Sidecar(arguments) => Some(arguments.log_format),
        _ => None,
    };
    log_format.into_iter().for_each(LogFormat::start);
    let outcome = match command {
        Command::Serve(arguments) => serve::run(*arguments),
        Command::Sidecar(arguments) => sidecar::run(arguments),
        Command::Push(arguments) => on_this_thread(arguments.run()),
        Command::Follow(arguments) => on_this_thread(arguments.run()),
        Command::Models(arguments) => on_this_thread(arguments.run()),
        Command::Pull(arguments) => on_this_thread(arguments.run()),
        Command::Traffic(arguments) => on_this_thread(arguments.run()),
        Command::Rollback(arguments) => on_this_thread(arguments.run()),
        Command::Delete(arguments) => on_this_thread(arguments.run()),
        Command::Load(arguments) => on_this_thread(arguments.run(true)),
        Command::Unload(arguments) => on_this_thread(arguments.run(false)),
        Command::Keys(arguments) => on_this_thread(arguments.run()),
        Command::Nodes(arguments) => on_this_thread(arguments.run()),
        Command::Infer(arguments) => on_this_thread(arguments.run()),
        Command::Chat(arguments) => on_this_thread(arguments.run()),
        Command::Plan(arguments) => on_this_thread(arguments.run()),
        Command::Bench(arguments) => on_this_thread(arguments.run()),
        Command::Ready(arguments) => on_this_thread(arguments.run()),
        Command::Doctor(arguments) => on_this_thread(arguments.run()),
        Command::Backup(arguments) => on_this_thread(arguments.run()),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "millrace", &mut script);
            terminal::print(&String::from_utf8_lossy(&script))
        }
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            log_format.unwrap_or(LogFormat::Text).report_fatal(&error);
            ExitCode::FAILURE
        }
    }
}

fn on_this_thread(command: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().context("cannot start")?;
    let outcome = runtime.block_on(command);
    // A name lookup that hangs is not waited for.
    runtime.shutdown_background();
    outcome
}

fn positive_duration(text: &str) -> Result<std::time::Duration> {
    let duration = humantime::parse_duration(text)?;
    ensure!(!duration.is_zero(), "the time must be above zero");
    Ok(duration)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_flag_is_a_variable_and_every_example_parses() {
        Cli::command().debug_assert();
        let cli = Cli::command();
        for command in cli.get_subcommands().flat_map(|command| command.get_subcommands().chain([command])) {
            for (flag, variable) in command.get_arguments().filter_map(|it| Some((it.get_long()?, it.get_env()))) {
                let expected = format!("MILLRACE_{}", flag.to_uppercase().replace('-', "_"));
                assert_eq!(variable, Some(expected.as_ref()));
            }
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            for example in help.lines().filter(|line| line.starts_with("  millrace ") && !line.contains('>')) {
                let words =
                    example.split(['#', '&']).next().unwrap().split_whitespace().map(|word| word.trim_matches('\''));
                // A variable may give what an example leaves out.
                let fault = Cli::try_parse_from(words).err().map(|error| error.kind());
                assert!(matches!(fault, None | Some(clap::error::ErrorKind::MissingRequiredArgument)), "{example}");
            }
        }
    }
}
