//! The `millrace` binary.

mod api;
mod cli;
mod connections;
mod console;
mod dependencies;
mod protocol;
mod wire;

fn main() -> std::process::ExitCode {
    cli::run()
}
