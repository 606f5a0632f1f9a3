//! `weftlink bench moe`.

use std::process::ExitCode;

use crate::error::Result;

#[derive(clap::Args)]
pub(super) struct Moe {}

impl Moe {
    pub(super) fn execute(self) -> Result<ExitCode> {
        Ok(ExitCode::FAILURE)
    }
}
