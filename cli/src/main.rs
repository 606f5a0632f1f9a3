//! The `weftlink` command.

mod backends;
mod bench;
mod check;
mod conversion;
mod error;
mod flight;
mod gpus;
mod info;
mod job;
mod launch;
mod lock;
mod manual;
mod offload;
mod output;
mod plan;
mod run;
mod sockets;
mod trace;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use weftlink::transport::settings::Settings;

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
    /// Measure an operation at each size, and check its results
    Bench(bench::Bench),
    /// Run the conformance suite on the backends
    Check(check::Check),
    /// Predict the time of each algorithm of a collective, and show the choice
    Plan(plan::Plan),
    /// Measure this machine, and write the choices that beat the defaults to a file
    Tune(bench::Tune),
    /// List the backends and their devices, and why any is unavailable
    Info,
    /// Record a command's trace events with LTTng, or report on a trace
    Trace(trace::Trace),
    /// Merge the flight records of a job that failed or hangs, and name the culprit
    Flight(flight::Flight),
    /// Run the collectives of other processes, on a DPU or a spare core
    #[command(subcommand)]
    Offload(offload::Offload),
    /// Serve distributed locks, or hold one while a command runs
    #[command(subcommand)]
    Lock(lock::Lock),
    /// Run an unchanged program with its TCP connections on shared memory or RDMA
    Sockets(sockets::Sockets),
    /// Write the man pages and the shell completions
    Manual(manual::Manual),
}

fn main() -> ExitCode {
    let outcome = execute(Arguments::parse().command);
    outcome.unwrap_or_else(|error| {
        output::report(error);
        ExitCode::FAILURE
    })
}

fn execute(command: Command) -> error::Result<ExitCode> {
    weftlink::log_to_stderr(&Settings::from_env(), Some(log::Level::Warn))?;
    match command {
        Command::Run(run) => Ok(run.execute()),
        Command::Bench(bench) => bench.execute(),
        Command::Check(check) => check.execute(),
        Command::Plan(plan) => plan.execute(),
        Command::Tune(tune) => tune.execute(),
        Command::Flight(flight) => flight.execute(),
        Command::Offload(offload) => offload.execute(),
        Command::Lock(lock) => lock.execute(),
        Command::Sockets(sockets) => sockets.execute(),
        Command::Manual(manual) => manual.execute(Arguments::command()),
        Command::Info => info::execute(),
        Command::Trace(trace) => trace.execute(),
    }
}
