//! `weftlink lock`.

mod run;
mod serve;

use std::process::ExitCode;
use std::time::Duration;

use weftlink::Builder;
use weftlink::transport::settings::parse_duration;

use crate::error::Result;

const DEFAULT_ADDRESS: &str = "127.0.0.1:7420";

#[derive(clap::Subcommand)]
pub(crate) enum Lock {
    /// Serve locks and objects, until SIGTERM or SIGINT
    Serve(serve::Serve),
    /// Hold a lock while a command runs
    Run(run::Run),
}

impl Lock {
    pub(crate) fn execute(self) -> Result<ExitCode> {
        match self {
            Self::Serve(serve) => serve.execute(),
            Self::Run(run) => run.execute(),
        }
    }
}

fn builder(backend: Option<&str>) -> Builder {
    backend.into_iter().fold(Builder::new(), Builder::backend)
}

fn parse_time(text: &str) -> Result<Duration, &'static str> {
    parse_duration(text).ok_or("it must be a time above zero, such as 500ms, 30s or 10min")
}

fn system(action: &'static str) -> impl Fn(nix::Error) -> weftlink::transport::Error {
    move |cause| weftlink::transport::Error::system(action, std::io::Error::from(cause))
}
