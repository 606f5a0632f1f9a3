//! `weftlink trace`, and `weftlink trace report`.

mod record;
mod report;
mod session;

use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub(crate) struct Trace {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    record: record::Record,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Read traces, and say where the time went and which rank was late
    Report(report::Arguments),
}

type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("cannot run {program}: {cause}; install the package {package}")]
    Missing { program: &'static str, package: &'static str, cause: io::Error },
    #[error("{what} failed: {said}")]
    Tool { what: String, said: String },
    #[error("{0:?} already holds something, and a trace is never overwritten; name a new folder")]
    Occupied(PathBuf),
    #[error("cannot {action} {path:?}: {cause}")]
    File { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("cannot {action}: {cause}")]
    System { action: &'static str, cause: io::Error },
    #[error("there is nothing to report")]
    NothingToReport,
}

/// For `map_err`: the failure to do `action` to a file.
fn cannot(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::File { action, path: path.to_owned(), cause }
}

/// For `map_err`: the failure to start a program that comes with `package`.
fn missing(program: &'static str, package: &'static str) -> impl FnOnce(io::Error) -> Error {
    move |cause| match cause.kind() {
        io::ErrorKind::NotFound => Error::Missing { program, package, cause },
        _ => cannot("run", Path::new(program))(cause),
    }
}

impl Trace {
    pub(crate) fn execute(self) -> crate::error::Result<ExitCode> {
        match self.action {
            Some(Action::Report(report)) => report.execute(),
            None => Ok(self.record.execute()?),
        }
    }
}
