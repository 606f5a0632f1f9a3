//! Writes the man pages and the shell completions, for an installation.

use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap_complete::{Generator, Shell};

use crate::error::{Error, Result};

/// Where each shell looks, within `share`.
const COMPLETIONS: [(Shell, &str); 3] = [
    (Shell::Bash, "bash-completion/completions/weftlink"),
    (Shell::Fish, "fish/vendor_completions.d/weftlink.fish"),
    (Shell::Zsh, "zsh/site-functions/_weftlink"),
];

#[derive(clap::Args)]
pub(crate) struct Manual {
    /// Such as /usr/local/share or ~/.local/share
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
}

impl Manual {
    pub(crate) fn execute(self, command: clap::Command) -> Result<ExitCode> {
        let written = write(command, &self.output);
        written.map_err(|cause| Error::Unwritable { path: self.output, cause })?;
        Ok(ExitCode::SUCCESS)
    }
}

fn write(command: clap::Command, share: &Path) -> io::Result<()> {
    let pages = share.join("man/man1");
    std::fs::create_dir_all(&pages)?;
    clap_mangen::generate_to(command.clone(), pages)?;
    let mut command = command.bin_name("weftlink");
    command.build();
    for (shell, place) in COMPLETIONS {
        let (path, mut script) = (share.join(place), Vec::new());
        shell.try_generate(&command, &mut script)?;
        path.parent().map(std::fs::create_dir_all).transpose()?;
        std::fs::write(path, script)?;
    }
    Ok(())
}
