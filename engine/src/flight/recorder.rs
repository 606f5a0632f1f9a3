//! Where records go, and when one has been asked for.

use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use weftlink_transport::settings::{Settings, parse_switch};

use super::{Record, VERSION};
use crate::{Error, Result};

const SETTING: &str = "WEFTLINK_FLIGHT_DIR";
const JOB_PREFIX: &str = "job-";
/// How many jobs' records the default folder holds.
const JOBS_KEPT: usize = 32;

/// The folder that has a folder of records for each job.
#[derive(Clone, Debug)]
pub struct Folder {
    path: PathBuf,
    is_default: bool,
}

impl Folder {
    /// The one that the user has set, or the default. `None` if records are off, or there is no home.
    ///
    /// # Errors
    /// If the setting is not text.
    pub fn find(settings: &Settings) -> Result<Option<Self>> {
        let setting = settings.text(SETTING)?;
        let state =
            std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|it| it.is_absolute());
        let state = state.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
        Ok(match (setting, setting.and_then(parse_switch)) {
            (_, Some(false)) => None,
            // The program may change its working folder later.
            (Some(path), None) => std::path::absolute(path).ok().map(Self::at),
            _ => state.map(|state| Self { path: state.join("weftlink/flight"), is_default: true }),
        })
    }

    /// The one at this path.
    pub fn at(path: PathBuf) -> Self {
        Self { path, is_default: false }
    }

    /// Its path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The jobs' folders, the one that was last written to first.
    pub fn jobs(&self) -> Vec<PathBuf> {
        let entries = std::fs::read_dir(&self.path).into_iter().flatten().flatten();
        let jobs = entries.filter(|it| it.file_name().to_string_lossy().starts_with(JOB_PREFIX));
        let mut jobs = Vec::from_iter(jobs.map(|entry| entry.path()));
        jobs.sort_by_cached_key(|job| std::cmp::Reverse(changed_at(job)));
        jobs
    }

    /// Asks every rank that uses this folder, and is in a long wait, to write its record.
    ///
    /// # Errors
    /// If the folder cannot be written to.
    pub fn request(&self) -> io::Result<()> {
        make_folder(&self.path)?;
        std::fs::write(self.request_file(), "\n")
    }

    fn request_file(&self) -> PathBuf {
        self.path.join("request")
    }
}

fn changed_at(path: &Path) -> Option<SystemTime> {
    path.metadata().and_then(|it| it.modified()).ok()
}

fn make_folder(path: &Path) -> io::Result<()> {
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Writes one rank's records.
#[derive(Debug)]
pub(crate) struct Recorder {
    folder: Option<Folder>,
    blank: Record,
    /// The time of the last request that needs no record. Hosts' clocks differ, so only a change counts.
    last_request: Mutex<Option<SystemTime>>,
}

impl Recorder {
    pub(crate) fn new(folder: Option<Folder>, job: u64, rank: usize, size: usize) -> Self {
        let job = format!("{job:016x}");
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let process = std::process::id();
        let blank =
            Record { version: VERSION, job, rank, size, host, process, ..Record::default() };
        let last_request = folder.as_ref().and_then(|folder| changed_at(&folder.request_file()));
        Self { folder, blank, last_request: Mutex::new(last_request) }
    }

    pub(crate) fn blank(&self) -> Record {
        self.blank.clone()
    }

    /// Whether there has been a request since the last call.
    pub(crate) fn take_request(&self) -> bool {
        let time = self.folder.as_ref().and_then(|folder| changed_at(&folder.request_file()));
        let mut last = self.last_request.lock().unwrap_or_else(PoisonError::into_inner);
        std::mem::replace(&mut *last, time) != time && time.is_some()
    }

    /// Replaces this rank's file, and gives its path.
    pub(crate) fn write(&self, record: &Record) -> Result<PathBuf> {
        let folder = self.folder.as_ref().ok_or_else(|| {
            Error::Argument(format!("flight records have no folder; name one in {SETTING}"))
        })?;
        let job = folder.path.join(format!("{JOB_PREFIX}{}", record.job));
        let path = job.join(format!("rank-{}.json", record.rank));
        let is_first = !job.exists();
        let write = || {
            make_folder(&job)?;
            let mut file = tempfile::NamedTempFile::new_in(&job)?;
            file.write_all(&serde_json::to_vec_pretty(record)?)?;
            io::Result::Ok(file.persist(&path)?)
        };
        let action = format_args!("write a flight record in {} ({SETTING})", job.display());
        write().map_err(|cause| weftlink_transport::Error::system(action, cause))?;
        if is_first && folder.is_default {
            // Another rank may be removing the same.
            folder.jobs().iter().skip(JOBS_KEPT).for_each(|old| drop(std::fs::remove_dir_all(old)));
        }
        Ok(path)
    }
}
