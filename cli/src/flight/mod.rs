//! `weftlink flight`.

mod verdict;

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use weftlink::transport::settings::Settings;
use weftlink_bootstrap::MAX_RANKS;
use weftlink_engine::flight::{CallState, Folder, Record, VERSION};

use self::verdict::{Records, list};
use crate::error::{Error, Result};
use crate::output::Output;

/// A waiting rank looks for a request every second.
const ANSWERED_WITHIN: Duration = Duration::from_secs(3);
const MAX_RECORD_BYTES: u64 = 64 << 20;
const REQUESTS_SHOWN: usize = 4;

#[derive(clap::Args)]
pub(crate) struct Flight {
    /// One job's folder, or a folder of jobs, of which the latest is read [default: WEFTLINK_FLIGHT_DIR,
    /// or ~/.local/state/weftlink/flight]
    #[arg(value_name = "DIR")]
    folder: Option<PathBuf>,

    /// First ask the ranks that are waiting, in any job that uses this folder of jobs, to write theirs
    #[arg(long)]
    request: bool,
}

impl Flight {
    pub(crate) fn execute(self) -> Result<ExitCode> {
        let folder = match self.folder {
            Some(path) => Folder::at(path),
            None => Folder::find(&Settings::from_env())?.ok_or(Error::NoFlightFolder)?,
        };
        let changed =
            |job: &PathBuf| (job.clone(), job.metadata().and_then(|it| it.modified()).ok());
        let mut stale = Vec::new();
        if self.request {
            stale.extend(folder.jobs().iter().map(changed));
            folder.request().map_err(|cause| unreadable(folder.path(), cause))?;
            std::thread::sleep(ANSWERED_WITHIN);
        }
        let latest = folder.jobs().into_iter().find(|job| !stale.contains(&changed(job)));
        let job = latest.unwrap_or_else(|| folder.path().to_owned());
        let records = read_job(&job)?;
        let size = records.values().next().ok_or_else(|| Error::NoRecords(job.clone()))?.size;
        let mut lines =
            vec![format!("{}: {} of {size} ranks wrote a record", job.display(), records.len())];
        lines.extend(summary(&records, size));
        lines.push(verdict::find(&records, size));
        let mut output = Output::of_rank(0);
        // A record may hold a user's text.
        lines.iter().for_each(|line| output.line(line.replace(char::is_control, " ")));
        output.finish().map(|()| ExitCode::SUCCESS)
    }
}

fn unreadable(path: &Path, cause: impl ToString) -> Error {
    Error::Record { path: path.to_owned(), cause: cause.to_string() }
}

fn read_job(job: &Path) -> Result<Records> {
    let mut records = Records::new();
    for entry in std::fs::read_dir(job).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.starts_with("rank-") && name.ends_with(".json") {
            let record = read_record(&entry.path())?;
            let is_alien = |first: &Record| (&first.job, first.size) != (&record.job, record.size);
            if records.values().next().is_some_and(is_alien) {
                return Err(unreadable(job, "it has records of two jobs; give each a folder"));
            }
            records.insert(record.rank, record);
        }
    }
    Ok(records)
}

fn read_record(path: &Path) -> Result<Record> {
    #[derive(serde::Deserialize)]
    struct Versioned {
        version: u32,
    }
    let mut bytes = Vec::new();
    let read =
        std::fs::File::open(path).and_then(|it| it.take(MAX_RECORD_BYTES).read_to_end(&mut bytes));
    read.map_err(|cause| unreadable(path, cause))?;
    let damaged =
        |cause| unreadable(path, format_args!("it is no flight record ({cause}); remove it"));
    let Versioned { version } = serde_json::from_slice(&bytes).map_err(damaged)?;
    if version != VERSION {
        let cause = format_args!(
            "its format has version {version}; read it with the release that wrote it"
        );
        return Err(unreadable(path, cause));
    }
    let record: Record = serde_json::from_slice(&bytes).map_err(damaged)?;
    if record.rank >= record.size || record.size > MAX_RANKS {
        return Err(unreadable(path, "its rank or its size is out of range; remove it"));
    }
    Ok(record)
}

/// What the ranks were doing. Those with the same story share it.
fn summary(records: &Records, size: usize) -> Vec<String> {
    let mut stories = BTreeMap::<Vec<String>, Vec<usize>>::new();
    for rank in 0..size {
        let story = records.get(&rank).map_or_else(|| vec!["no record".to_owned()], story);
        stories.entry(story).or_default().push(rank);
    }
    let mut stories = Vec::from_iter(stories);
    stories.sort_by_key(|(_, ranks)| ranks[0]);
    let paragraph = |(story, ranks): (Vec<String>, Vec<usize>)| {
        let lines = story.into_iter().map(|line| format!("  {line}"));
        [format!("{}:", list(ranks))].into_iter().chain(lines)
    };
    stories.into_iter().flat_map(paragraph).collect()
}

fn story(record: &Record) -> Vec<String> {
    let mut lines = Vec::new();
    for communicator in &record.communicators {
        let unfinished = communicator.calls.iter().find(|call| call.state != CallState::Ended);
        let Some(call) = unfinished.or(communicator.calls.last()) else { continue };
        let verb = match call.state {
            CallState::UnderWay => "is in",
            CallState::Ended => "was last in",
            CallState::Failed => "failed in",
        };
        lines.push(format!(
            "{verb} {} (collective {} of communicator {})",
            call.call, call.number, communicator.id
        ));
    }
    lines.extend(
        record.requests.iter().take(REQUESTS_SHOWN).map(|it| format!("waits for {}", it.waits_for)),
    );
    lines.extend(record.error.iter().map(|error| format!("error: {}", error.text)));
    if lines.is_empty() { vec!["has called nothing".to_owned()] } else { lines }
}
