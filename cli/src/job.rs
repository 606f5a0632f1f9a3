//! How a subcommand that needs several ranks joins a launcher's job, or starts its own.

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use weftlink::Communicator;
use weftlink::transport::Backend;
use weftlink::transport::settings::{Settings, parse_duration};
use weftlink_bootstrap::Place;

use crate::backends::{self, parse_backend};
use crate::error::{Error, Result};
use crate::launch::{Launch, launch, parse_ranks};
use crate::output::report;

const DEFAULT_RANKS: usize = 2;
const DEFAULT_START_UP_TIMEOUT: Duration = Duration::from_secs(600);
const BACKEND: &str = "WEFTLINK_BACKEND";

#[derive(clap::Args)]
pub(crate) struct JobArguments {
    /// How many ranks to start [default: 2, or the job of the launcher that started this]
    #[arg(short = 'n', long, value_name = "N", value_parser = parse_ranks)]
    #[arg(allow_negative_numbers = true)]
    ranks: Option<usize>,

    /// Use only this backend, or these, separated by commas [default: WEFTLINK_BACKEND, or all]
    #[arg(long, value_name = "NAME", value_parser = parse_backend)]
    backend: Option<String>,
}

/// This process, as one rank of a job.
pub(crate) struct Rank {
    pub(crate) job: Place,
    /// The environment's, with `--backend` in place of its variable.
    pub(crate) settings: Settings,
}

impl JobArguments {
    /// Calls `work` if this process is a rank. If not, starts copies of it that are.
    pub(crate) fn on_every_rank(&self, work: impl FnOnce(&Rank) -> Result<()>) -> Result<ExitCode> {
        self.run(true, work)
    }

    /// The same, for ranks that choose their own cores.
    pub(crate) fn on_every_unbound_rank(
        &self,
        work: impl FnOnce(&Rank) -> Result<()>,
    ) -> Result<ExitCode> {
        self.run(false, work)
    }

    fn run(&self, bind: bool, work: impl FnOnce(&Rank) -> Result<()>) -> Result<ExitCode> {
        let mut settings = Settings::from_env();
        if let Some(names) = &self.backend {
            settings.set(BACKEND, names);
        }
        let Some(job) = Place::find(&settings, start_up_timeout(&settings)?)? else {
            return self.start_copies(&settings, bind);
        };
        let this = Rank { job, settings };
        let outcome = match self.ranks {
            Some(asked) if asked != this.job.size => {
                Err(Error::RanksDisagree { asked, started: this.job.size })
            }
            _ => work(&this),
        };
        match outcome {
            Ok(()) => return Ok(ExitCode::SUCCESS),
            Err(Error::Verdict(verdict)) if this.job.rank == 0 => report(verdict),
            Err(Error::Verdict(_)) => {}
            Err(error) => report(format_args!("rank {}: {error}", this.job.rank)),
        }
        Ok(ExitCode::FAILURE)
    }

    fn start_copies(&self, settings: &Settings, bind: bool) -> Result<ExitCode> {
        // Refused once here, rather than by every rank.
        named_backends(settings)?;
        Ok(launch(&Launch {
            ranks: self.ranks.unwrap_or(DEFAULT_RANKS),
            backend: self.backend.clone(),
            bind,
            keep_going: false,
            program: std::env::current_exe().map_err(Error::OwnPath)?.into(),
            arguments: std::env::args_os().skip(1).collect(),
        }))
    }
}

impl Rank {
    pub(crate) fn communicator(&self) -> Result<Communicator> {
        Ok(weftlink::Builder::new().backend(self.backends()?).init()?)
    }

    /// The names that were asked for, or nothing.
    pub(crate) fn backends(&self) -> Result<&str> {
        Ok(self.settings.text(BACKEND)?.unwrap_or_default())
    }
}

/// The backends that the user asked for, if any.
pub(crate) fn named_backends(settings: &Settings) -> Result<Option<Vec<Arc<dyn Backend>>>> {
    settings.text(BACKEND)?.map(backends::find).transpose()
}

pub(crate) fn start_up_timeout(settings: &Settings) -> Result<Duration> {
    Ok(timeout(settings)?.unwrap_or(DEFAULT_START_UP_TIMEOUT))
}

pub(crate) fn timeout(settings: &Settings) -> Result<Option<Duration>> {
    let expected = "a time above zero, such as 30s or 10min";
    Ok(settings.parse("WEFTLINK_TIMEOUT", expected, parse_duration)?)
}
