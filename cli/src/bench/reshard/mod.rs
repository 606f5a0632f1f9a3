//! `weftlink bench reshard`.

use std::process::ExitCode;

use crate::error::Result;

#[derive(clap::Args)]
pub(super) struct Reshard {}

impl Reshard {
    pub(super) fn execute(self) -> Result<ExitCode> {
        Ok(ExitCode::FAILURE)
    }
}
