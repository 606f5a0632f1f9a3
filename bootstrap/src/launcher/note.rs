//! A note beside the key file, by which rank 0 names its host where no launcher can be asked.
//!
//! It holds that name alone, so one that a killed job has left behind is rarely wrong.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use sha2::{Digest, Sha256};
use tempfile::TempPath;
use weftlink_transport::settings::Settings;

use super::by_name::is_host;
use crate::deadline::Deadline;
use crate::{Error, key_file};

const PAUSE: Duration = Duration::from_millis(50);

pub(super) fn path(job: &str, settings: &Settings) -> Result<PathBuf, Error> {
    let name = format!("host-1-{}", hex::encode(&Sha256::digest(job)[..16]));
    Ok(key_file::path(settings)?.with_file_name(name))
}

/// The note lasts until the result is dropped.
pub(super) fn write(path: &Path) -> Result<TempPath, Error> {
    let write = || {
        key_file::draft(path, rustix::system::uname().nodename().to_bytes())?.persist(path)?;
        TempPath::try_from_path(path)
    };
    write().map_err(|cause| failed(format_args!("cannot write {}: {cause}", path.display())))
}

pub(super) fn wait_for(path: &Path, timeout: Duration) -> Result<String, Error> {
    let deadline = Deadline::after(timeout);
    loop {
        // Opening the folder makes NFS forget that the note was missing.
        let _ = path.parent().map(fs::read_dir);
        let text = File::open(path).and_then(|file| io::read_to_string(file.take(256)));
        if let Some(host) = text.ok().filter(|host| is_host(host)) {
            return Ok(host);
        }
        if deadline.has_passed() {
            let path = path.display();
            return Err(failed(format_args!("rank 0 did not write {path} within {timeout:?}")));
        }
        std::thread::sleep(PAUSE.min(deadline.remaining()));
    }
}

fn failed(cause: std::fmt::Arguments<'_>) -> Error {
    let cause = format!(
        "it is left to Open MPI 5 until MPI_Init, so the hosts must share a folder, but {cause}; \
         call MPI_Init first, or name rank 0's host and a free port in WEFTLINK_ROOT"
    );
    Error::Launcher { launcher: "PMIx", cause }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_note_names_this_host_until_it_is_dropped() {
        let home = tempfile::tempdir().unwrap();
        let path = home.path().join("folder/note");
        let note = write(&path).unwrap();
        let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
        assert_eq!(wait_for(&path, PAUSE).unwrap(), host.trim());
        drop(note);
        let message = wait_for(&path, PAUSE).unwrap_err().to_string();
        assert!(message.contains("rank 0 did not write") && message.contains("MPI_Init first"));
    }
}
