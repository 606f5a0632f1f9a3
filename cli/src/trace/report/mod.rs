//! `weftlink trace report`. Events stream through it, and only what is unfinished is kept.

mod clocks;
mod collectives;
mod event;
mod folders;
mod job;
mod open;
mod reader;
mod text;
mod timeline;
mod traffic;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use serde::Serialize;

use self::clocks::{Correction, Sample};
use self::folders::{Trace, find_traces};
use self::job::{Job, Summary};
use self::reader::{Reader, Remarks};
use self::timeline::Timeline;
use super::{Error, Result, cannot};
use crate::output::{Output, count_of, report as say};

/// It rises when a field is removed or changes its meaning.
const JSON_VERSION: u32 = 1;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Print one JSON document
    #[arg(long)]
    json: bool,

    /// Also write a timeline for Perfetto to this new file
    #[arg(long, value_name = "FILE")]
    timeline: Option<PathBuf>,

    /// Traces, or folders that hold them
    #[arg(value_name = "DIR", required = true)]
    folders: Vec<PathBuf>,
}

#[derive(Serialize)]
struct Report {
    format_version: u32,
    events: u64,
    lost_events: u64,
    /// What could not be read.
    problems: Vec<String>,
    /// What limits the conclusions.
    notes: Vec<String>,
    traces: Vec<TraceSummary>,
    jobs: Vec<Summary>,
}

#[derive(Serialize)]
struct TraceSummary {
    folder: String,
    host: String,
    clock_ahead_ns: i64,
    clock_drift_ppm: f64,
    clock_within_ns: Option<i64>,
}

/// Whether a folder that was just recorded holds any of Weftlink's events.
pub(super) fn holds_events(folder: &Path) -> bool {
    find_traces(&[folder.to_owned()], &mut Vec::new()).iter().any(|trace| trace.has_events)
}

impl Arguments {
    pub(super) fn execute(self) -> crate::error::Result<ExitCode> {
        let mut problems = Vec::new();
        let traces = find_traces(&self.folders, &mut problems);
        problems.iter().for_each(say);
        if traces.is_empty() {
            return Err(Error::NothingToReport.into());
        }
        let mut report = match &self.timeline {
            Some(path) => analyse_into(&traces, path),
            None => analyse(&traces, None),
        }?;
        report.problems.iter().for_each(say);
        report.problems.splice(..0, problems);
        if report.events == 0 {
            say("the traces hold no events that can be read");
            return Err(Error::NothingToReport.into());
        }

        let mut output = Output::of_rank(0);
        if self.json {
            output.line(serde_json::to_string_pretty(&report).expect("every key is a string"));
        } else {
            text::print(&report, &mut output);
        }
        output.finish()?;
        Ok(if report.problems.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

/// Also writes a timeline, whole or not at all.
fn analyse_into(traces: &[Trace], path: &Path) -> Result<Report> {
    let file = File::create_new(path).map_err(cannot("make the new file", path))?;
    let write = || {
        let mut timeline = Timeline::new(file).map_err(cannot("write", path))?;
        let report = analyse(traces, Some(&mut timeline))?;
        timeline.finish().map(|()| report).map_err(cannot("write", path))
    };
    write().inspect_err(|_| drop(fs::remove_file(path)))
}

fn analyse(traces: &[Trace], mut timeline: Option<&mut Timeline>) -> Result<Report> {
    let corrections = align_clocks(traces)?;
    let (mut jobs, mut events, mut start) = (BTreeMap::<u64, (i64, Job)>::new(), 0, None);
    let remarks = reader::merge(traces, &corrections, |event| {
        events += 1;
        start.get_or_insert(event.time);
        let (_, job) = jobs.entry(event.origin.job).or_insert_with(|| (event.time, Job::default()));
        let observed = job.observe(event, timeline.as_deref_mut());
        observed.map_err(|cause| Error::System { action: "write the timeline", cause })
    })?;

    let mut jobs = Vec::from_iter(jobs);
    jobs.sort_by_key(|(_, (began, _))| *began);
    let summarise = |(trace, correction): (&Trace, &Correction)| TraceSummary {
        folder: trace.path.display().to_string(),
        host: trace.host.clone(),
        clock_ahead_ns: correction.ahead_ns,
        clock_drift_ppm: correction.drift * 1e6,
        clock_within_ns: correction.within_ns,
    };
    Ok(Report {
        format_version: JSON_VERSION,
        events,
        lost_events: remarks.lost_events,
        notes: notes(&remarks, jobs.iter().map(|(_, (_, job))| job.forgotten()).sum()),
        problems: remarks.problems,
        traces: traces.iter().zip(&corrections).map(summarise).collect(),
        jobs: jobs.into_iter().map(|(id, (_, job))| job.finish(id, start.unwrap_or(0))).collect(),
    })
}

/// With several traces, this reads each of them a first time.
fn align_clocks(traces: &[Trace]) -> Result<Vec<Correction>> {
    let mut sample = Sample::default();
    for (index, trace) in traces.iter().enumerate().filter(|_| traces.len() > 1) {
        for part in &trace.parts {
            let mut reader = Reader::open(trace, part)?;
            while let Some(event) = reader.next() {
                sample.observe(index, event);
            }
        }
    }
    Ok(sample.corrections(traces.len()))
}

fn notes(remarks: &Remarks, forgotten: usize) -> Vec<String> {
    let mut notes = Vec::new();
    for (count, what) in [(remarks.lost_events, "event"), (remarks.lost_packets, "buffer")] {
        if count > 0 {
            notes.push(format!(
                "the tracer lost {}, so counts are low, and what seems never to end may have ended",
                count_of(count as usize, what)
            ));
        }
    }
    if forgotten > 0 {
        let limit = open::LIMIT;
        notes.push(format!("over {limit} requests were open at once, so {forgotten} are left out"));
    }
    notes
}
