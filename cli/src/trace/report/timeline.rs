//! Writes the events as they pass, in the Trace Event format that Perfetto opens.
//!
//! A rank is a process there. Slices on one track must nest and requests overlap, so each range takes
//! the first track of its kind that is free.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, BufWriter, Write};

use serde_json::{Map, Value, json};
use weftlink_tracing::{Origin, Range, Type};

use super::clocks::hash_of;
use super::event::{Event, Packet};

/// A track of one rank. The first is for the marks that belong to no request.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Track(u32);

struct Process {
    id: usize,
    tracks: u32,
    /// For each kind of range, how many tracks it has and which are free.
    kinds: HashMap<&'static str, (usize, BTreeSet<Track>)>,
}

pub(super) struct Timeline {
    file: BufWriter<File>,
    is_empty: bool,
    start: Option<i64>,
    processes: HashMap<Origin, Process>,
}

impl Timeline {
    pub(super) fn new(file: File) -> io::Result<Self> {
        let mut file = BufWriter::new(file);
        file.write_all(br#"{"displayTimeUnit":"ns","traceEvents":["#)?;
        Ok(Self { file, is_empty: true, start: None, processes: HashMap::new() })
    }

    pub(super) fn finish(mut self) -> io::Result<()> {
        self.file.write_all(b"\n]}\n")?;
        self.file.flush()
    }

    pub(super) fn begin(&mut self, event: &Event, range: &'static Range) -> io::Result<Track> {
        let process = self.process(event.origin)?;
        let (count, free) = process.kinds.entry(range.name).or_default();
        let track = match free.pop_first() {
            Some(track) => track,
            None => {
                (*count, process.tracks) = (*count + 1, process.tracks + 1);
                let name = format!("{} {count}", range.name);
                let (id, track) = (process.id, Track(process.tracks));
                self.name("thread_name", id, track, &name)?;
                track
            }
        };
        self.place(event, track, json!({"ph": "B", "name": event.title(), "args": fields(event)}))?;
        Ok(track)
    }

    pub(super) fn end(&mut self, event: &Event, range: &Range, track: Track) -> io::Result<()> {
        self.process(event.origin)?.kinds.entry(range.name).or_default().1.insert(track);
        self.place(event, track, json!({"ph": "E", "args": fields(event)}))
    }

    /// `track` is that of the event's request, if it has one.
    pub(super) fn mark(&mut self, event: &Event, track: Option<Track>) -> io::Result<()> {
        let arrow = |phase: &str, packet: Packet| {
            // JavaScript's numbers hold 53 bits.
            let id = hash_of((event.origin.job, packet)) >> 11;
            json!({"ph": phase, "bp": "e", "cat": "message", "name": "message", "id": id})
        };
        let mark = json!({"ph": "i", "s": "t", "name": event.name(), "args": fields(event)});
        self.place(event, track.unwrap_or_default(), mark)?;
        // Coming after the mark, an arrow holds on to it. One that joined the requests themselves
        // would be turned round by Perfetto whenever the receive had begun first.
        match (event.name(), track) {
            ("eager_send_start" | "control_send_start", Some(track)) if event.announces() => {
                self.place(event, track, arrow("s", event.outgoing()))
            }
            ("recv_match", Some(track)) => self.place(event, track, arrow("f", event.incoming())),
            _ => Ok(()),
        }
    }

    fn process(&mut self, origin: Origin) -> io::Result<&mut Process> {
        if !self.processes.contains_key(&origin) {
            let id = self.processes.len() + 1;
            self.processes.insert(origin, Process { id, tracks: 0, kinds: HashMap::new() });
            let name = format!("rank {} of job {:x}", origin.rank, origin.job >> 48);
            self.name("process_name", id, Track(0), &name)?;
            self.name("thread_name", id, Track(0), "marks")?;
        }
        Ok(self.processes.get_mut(&origin).expect("it was added"))
    }

    fn name(&mut self, what: &str, process: usize, track: Track, name: &str) -> io::Result<()> {
        let (pid, tid) = (process, track.0 + 1);
        self.write(
            &json!({"ph": "M", "name": what, "pid": pid, "tid": tid, "args": {"name": name}}),
        )
    }

    fn place(&mut self, event: &Event, track: Track, mut record: Value) -> io::Result<()> {
        let since_start = event.time - *self.start.get_or_insert(event.time);
        record["ts"] = (since_start as f64 / 1000.0).into();
        record["pid"] = self.process(event.origin)?.id.into();
        record["tid"] = (track.0 + 1).into();
        self.write(&record)
    }

    fn write(&mut self, record: &Value) -> io::Result<()> {
        self.file.write_all(if std::mem::take(&mut self.is_empty) { b"\n" } else { b",\n" })?;
        Ok(serde_json::to_writer(&mut self.file, record)?)
    }
}

fn fields(event: &Event) -> Map<String, Value> {
    let value = |name, kind| match kind {
        Type::Text | Type::Id => Value::from(event.text(name)),
        Type::Rank => event.number(name).cast_signed().into(),
        Type::Small | Type::Large => event.number(name).into(),
    };
    let fields = event.description.fields.iter();
    fields.map(|field| (field.name.to_owned(), value(field.name, field.kind))).collect()
}
