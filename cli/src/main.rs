//! The `weftlink` command.

mod launch;
mod run;

use std::fmt::Display;
use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Starts and examines Weftlink jobs.
#[derive(Parser)]
#[command(name = "weftlink", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start a program as the ranks of a job on this host
    Run(run::Run),
}

fn main() -> ExitCode {
    match Arguments::parse().command {
        Command::Run(run) => run.execute(),
    }
}

/// Reads the value of `--backend`.
fn parse_backend(name: &str) -> Result<String, String> {
    match name.trim() {
        "" => Err("a backend's name cannot be empty".to_owned()),
        name => Ok(name.to_owned()),
    }
}

/// Prints a line on stderr: in one write, so that ranks' output cannot split it, and without
/// panicking if nobody reads.
fn report(message: impl Display) {
    let _ = std::io::stderr().write_all(format!("weftlink: {message}\n").as_bytes());
}
