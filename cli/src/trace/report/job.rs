//! Follows the events of one job, and sums them up.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::rc::Rc;

use serde::Serialize;
use weftlink_tracing::events::REQUEST;
use weftlink_tracing::{Range, Shape};

use super::collectives::{Collectives, Lateness, Timing};
use super::event::Event;
use super::open::Open;
use super::timeline::{Timeline, Track};
use super::traffic::{Flow, Traffic, Wait};

/// The first ones matter most, and a failing job may have any number.
const MAX_LISTED: usize = 1000;

/// Times count from the first event of all the traces.
#[derive(Serialize)]
pub(super) struct Summary {
    pub(super) job: String,
    pub(super) ranks: Vec<i64>,
    pub(super) duration_ns: u64,
    pub(super) late_ranks: Vec<Lateness>,
    pub(super) collectives: Vec<Timing>,
    pub(super) traffic: Vec<Flow>,
    pub(super) queued: Vec<Wait>,
    pub(super) unfinished_count: usize,
    pub(super) unfinished: Vec<Unfinished>,
    pub(super) failure_count: usize,
    pub(super) failures: Vec<Failure>,
}

/// A request or a collective that began and did not end.
#[derive(Serialize)]
pub(super) struct Unfinished {
    pub(super) rank: i64,
    pub(super) operation: String,
    pub(super) began_ns: i64,
    pub(super) peer: Option<i64>,
    pub(super) comm: Option<u64>,
    pub(super) tag: Option<u64>,
    pub(super) number: Option<u64>,
    pub(super) bytes: Option<u64>,
    pub(super) request: Option<String>,
    pub(super) caller: Option<String>,
    pub(super) absent_ranks: Vec<i64>,
}

#[derive(Serialize)]
pub(super) struct Failure {
    pub(super) rank: i64,
    pub(super) at_ns: i64,
    pub(super) event: &'static str,
    pub(super) cause: String,
}

/// The fields that are kept of a range until it ends.
const KEPT: [&str; 8] = ["peer", "comm", "tag", "number", "size", "request", "caller", "leader"];

struct Begun {
    title: Rc<str>,
    fields: [u64; KEPT.len()],
    /// A bit for each that the event had.
    present: u8,
    track: Track,
}

type Key = (i64, &'static str, [u64; 2]);

fn key_of(event: &Event, range: &Range) -> Key {
    let part = |at: usize| range.key.get(at).map_or(0, |name| event.number(name));
    (event.origin.rank, range.name, [part(0), part(1)])
}

#[derive(Default)]
pub(super) struct Job {
    ranks: BTreeSet<i64>,
    span: Option<(i64, i64)>,
    titles: HashSet<Rc<str>>,
    open: Open<Key, Begun>,
    collectives: Collectives,
    traffic: Traffic,
    failure_count: usize,
    failures: Vec<Failure>,
}

impl Job {
    pub(super) fn observe(
        &mut self,
        event: &Event,
        timeline: Option<&mut Timeline>,
    ) -> io::Result<()> {
        self.ranks.insert(event.origin.rank);
        self.span.get_or_insert((event.time, event.time)).1 = event.time;
        let request = || self.open.get(&key_of(event, &REQUEST));
        self.traffic.observe(event, || request().map(|(began, _)| *began));
        match event.name() {
            "collective_begin" => self.collectives.begin(event),
            "collective_end" => self.collectives.end(event),
            "error" | "rail_failure" => self.note_failure(event),
            "disconnect" if event.number("failed") != 0 => self.note_failure(event),
            _ => {}
        }
        match (event.description.shape, timeline) {
            (Shape::Begins(range), timeline) => {
                let track = timeline.map(|timeline| timeline.begin(event, range)).transpose()?;
                let begun = self.keep(event, track.unwrap_or_default());
                self.open.begin(key_of(event, range), event.time, begun);
            }
            (Shape::Ends(range), timeline) => {
                if let (Some((_, begun)), Some(timeline)) =
                    (self.open.end(&key_of(event, range)), timeline)
                {
                    timeline.end(event, range, begun.track)?;
                }
            }
            (Shape::Mark, Some(timeline)) => {
                let request = event.find("request").filter(|&request| request != 0);
                let begun = request.and_then(|_| self.open.get(&key_of(event, &REQUEST)));
                timeline.mark(event, begun.map(|(_, begun)| begun.track))?;
            }
            (Shape::Mark, None) => {}
        }
        Ok(())
    }

    fn keep(&mut self, event: &Event, track: Track) -> Begun {
        let title = self.titles.get(event.title()).cloned().unwrap_or_else(|| {
            let title = Rc::<str>::from(event.title());
            self.titles.insert(title.clone());
            title
        });
        let found = KEPT.map(|name| event.find(name));
        let present =
            found.iter().rev().fold(0, |bits, field| bits << 1 | u8::from(field.is_some()));
        Begun { title, fields: found.map(Option::unwrap_or_default), present, track }
    }

    fn note_failure(&mut self, event: &Event) {
        self.failure_count += 1;
        if self.failures.len() < MAX_LISTED {
            let (rank, at_ns, cause) = (event.origin.rank, event.time, event.text("cause"));
            self.failures.push(Failure { rank, at_ns, event: event.name(), cause });
        }
    }

    /// How many beginnings had to be forgotten before their ends came.
    pub(super) fn forgotten(&self) -> usize {
        self.open.forgotten + self.traffic.forgotten()
    }

    pub(super) fn finish(mut self, job: u64, start: i64) -> Summary {
        let mut open: Vec<_> = self.open.iter().collect();
        open.sort_by_key(|(key, (began, _))| (*began, *key));
        let unfinished_count = open.len();
        let unfinished = (open.into_iter().take(MAX_LISTED))
            .map(|((rank, ..), (began, begun))| self.describe(*rank, began - start, begun))
            .collect();
        self.failures.iter_mut().for_each(|failure| failure.at_ns -= start);
        let (collectives, late_ranks) = self.collectives.finish();
        let (traffic, queued) = self.traffic.finish();
        Summary {
            job: format!("{job:#x}"),
            ranks: self.ranks.into_iter().collect(),
            duration_ns: self.span.map_or(0, |(first, last)| last.abs_diff(first)),
            late_ranks,
            collectives,
            traffic,
            queued,
            unfinished_count,
            unfinished,
            failure_count: self.failure_count,
            failures: self.failures,
        }
    }

    fn describe(&self, rank: i64, began_ns: i64, begun: &Begun) -> Unfinished {
        let [peer, comm, tag, number, bytes, request, caller, leader] =
            std::array::from_fn(|at| (begun.present >> at & 1 == 1).then_some(begun.fields[at]));
        let id = |id: Option<u64>| id.filter(|&id| id != 0).map(|id| format!("{id:#x}"));
        let call = comm.zip(leader).zip(number);
        let absent = call.map(|(on, number)| self.collectives.absent_from(on, number));
        Unfinished {
            rank,
            operation: begun.title.to_string(),
            began_ns,
            peer: peer.map(u64::cast_signed),
            comm,
            tag,
            number,
            bytes,
            request: id(request),
            caller: id(caller),
            absent_ranks: absent.unwrap_or_default(),
        }
    }
}
