//! Reads traces with Babeltrace, one process for each, and merges their events by time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{BufRead, BufReader, Seek};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use super::clocks::Correction;
use super::event::Event;
use super::folders::{Part, Trace};
use crate::trace::{Error, Result, missing};

/// What Babeltrace said beside the events.
#[derive(Default)]
pub(super) struct Remarks {
    pub(super) lost_events: u64,
    pub(super) lost_packets: u64,
    pub(super) problems: Vec<String>,
}

pub(super) struct Reader<'a> {
    path: &'a Path,
    is_cut: bool,
    child: Child,
    lines: BufReader<ChildStdout>,
    complaints: File,
    line: Vec<u8>,
    event: Event,
}

impl<'a> Reader<'a> {
    pub(super) fn open(trace: &'a Trace, part: &Part) -> Result<Self> {
        let no_file = |cause| Error::System { action: "make a temporary file", cause };
        let complaints = tempfile::tempfile().map_err(no_file)?;
        let mut command = Command::new("babeltrace2");
        command.args(["convert", "--clock-seconds", "--no-delta", "--color=never"]);
        // From inside, so that no character of the folder's name means anything to Babeltrace.
        command.args(["--input-format=ctf", "."]).current_dir(&part.folder);
        command.stdin(Stdio::null()).stdout(Stdio::piped());
        command.stderr(complaints.try_clone().map_err(no_file)?);
        let mut child = command.spawn().map_err(missing("babeltrace2", "babeltrace2"))?;
        let lines = BufReader::with_capacity(64 << 10, child.stdout.take().expect("it is piped"));
        let (path, is_cut) = (trace.path.as_path(), part.is_cut);
        Ok(Self { path, is_cut, child, lines, complaints, line: Vec::new(), event: Event::blank() })
    }

    pub(super) fn next(&mut self) -> Option<&mut Event> {
        loop {
            self.line.clear();
            self.lines.read_until(b'\n', &mut self.line).ok().filter(|&len| len > 0)?;
            if self.event.parse(&String::from_utf8_lossy(&self.line)).is_some() {
                return Some(&mut self.event);
            }
        }
    }

    fn finish(&mut self, remarks: &mut Remarks) {
        let succeeded = self.child.wait().is_ok_and(|status| status.success());
        let _ = self.complaints.rewind();
        let mut last = "it gave no reason".to_owned();
        for line in BufReader::new(&self.complaints).split(b'\n').map_while(|line| line.ok()) {
            let line = String::from_utf8_lossy(&line);
            let mut words = line.trim_start_matches("WARNING: Tracer discarded ").split(' ');
            match (words.next().and_then(|count| count.parse::<u64>().ok()), words.next()) {
                (Some(count), Some("event" | "events")) => {
                    remarks.lost_events = remarks.lost_events.saturating_add(count);
                }
                (Some(count), Some("packet" | "packets")) => {
                    remarks.lost_packets = remarks.lost_packets.saturating_add(count);
                }
                // The last of an error's causes is the deepest.
                _ if !line.trim().is_empty() => last = line.trim().to_owned(),
                _ => {}
            }
        }
        if !succeeded && !self.is_cut {
            let path = self.path;
            remarks.problems.push(format!("Babeltrace could not read all of {path:?}: {last}"));
        }
    }
}

impl Drop for Reader<'_> {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Shows every event to `visit`, in the order of their corrected times.
pub(super) fn merge(
    traces: &[Trace],
    corrections: &[Correction],
    mut visit: impl FnMut(&Event) -> Result<()>,
) -> Result<Remarks> {
    let mut readers = Vec::new();
    for (trace, correction) in traces.iter().zip(corrections) {
        for part in &trace.parts {
            readers.push((Reader::open(trace, part)?, correction));
        }
    }
    let advance = |(reader, correction): &mut (Reader<'_>, &Correction), index: usize| {
        let event = reader.next()?;
        event.time = correction.apply(event.time);
        Some(Reverse((event.time, index)))
    };
    let mut earliest: BinaryHeap<_> =
        readers.iter_mut().zip(0..).filter_map(|(reader, index)| advance(reader, index)).collect();
    while let Some(Reverse((_, index))) = earliest.pop() {
        visit(&readers[index].0.event)?;
        earliest.extend(advance(&mut readers[index], index));
    }
    let mut remarks = Remarks::default();
    readers.iter_mut().for_each(|(reader, _)| reader.finish(&mut remarks));
    Ok(remarks)
}
