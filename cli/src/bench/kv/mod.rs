//! `weftlink bench kv`.

use std::process::ExitCode;

use crate::error::Result;

#[derive(clap::Args)]
pub(super) struct Kv {}

impl Kv {
    pub(super) fn execute(self) -> Result<ExitCode> {
        Ok(ExitCode::FAILURE)
    }
}
