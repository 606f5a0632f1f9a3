//! `weftlink run`.

use std::ffi::OsString;
use std::process::ExitCode;

use crate::backends::parse_backend;
use crate::launch::{Launch, launch, parse_ranks};

#[derive(clap::Args)]
pub(crate) struct Run {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = parse_ranks)]
    #[arg(allow_negative_numbers = true)]
    ranks: usize,

    /// Use only this backend, or these, separated by commas
    #[arg(long, value_name = "NAME", value_parser = parse_backend)]
    backend: Option<String>,

    /// Let every rank run on any core, even when there are enough to give each its own
    #[arg(long)]
    no_bind: bool,

    /// When a rank fails, let the others run on. The job then succeeds if the last to end does
    #[arg(long)]
    keep_going: bool,

    /// The program and its arguments. Only rank 0 gets standard input
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Run {
    pub(crate) fn execute(mut self) -> ExitCode {
        launch(&Launch {
            ranks: self.ranks,
            backend: self.backend,
            bind: !self.no_bind,
            keep_going: self.keep_going,
            program: self.command.remove(0),
            arguments: self.command,
        })
    }
}
