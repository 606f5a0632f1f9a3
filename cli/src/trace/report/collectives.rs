//! Time by collective, and who kept whom waiting.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::Serialize;

use super::event::Event;

/// Calls that some traced ranks have made and others may yet. Beyond this, the oldest is closed.
const MAX_OPEN_CALLS: usize = 50_000;

/// A communicator's `comm` and `leader`.
type Communicator = (u64, u64);

/// The calls of one operation and algorithm whose sizes lie between two powers of two.
#[derive(Default, Serialize)]
pub(super) struct Timing {
    pub(super) operation: String,
    pub(super) algorithm: String,
    pub(super) min_bytes: u64,
    pub(super) max_bytes: u64,
    pub(super) calls: u64,
    /// Of one rank's time in one call.
    pub(super) mean_ns: u64,
    pub(super) longest_ns: u64,
    /// The part of that time that passed before the last rank had arrived.
    pub(super) waiting_share: f64,
    pub(super) gb_per_s: f64,
    #[serde(skip)]
    sums: Sums,
}

#[derive(Default)]
struct Sums {
    visits: f64,
    bytes: f64,
    time: f64,
    waiting: f64,
}

/// The calls that a rank was the last to enter, while another was waiting inside.
#[derive(Clone, Default, Serialize)]
pub(super) struct Lateness {
    pub(super) rank: i64,
    pub(super) calls: u64,
    pub(super) total_ns: u64,
    pub(super) worst_ns: u64,
    pub(super) worst_operation: String,
    pub(super) worst_comm: u64,
    pub(super) worst_number: u64,
}

/// One collective, over all its ranks.
struct Call {
    timing: usize,
    size: u64,
    /// The ranks that have yet to leave it, whether or not they have entered.
    ranks_left: u64,
    /// The ranks that are in it, and since when.
    inside: BTreeMap<i64, i64>,
    /// The same, by time.
    entered: BTreeSet<(i64, i64)>,
    last_arrival: i64,
    /// Who that was, and how long another had then been waiting.
    late: (i64, u64),
}

#[derive(Default)]
pub(super) struct Collectives {
    timings: Vec<Timing>,
    timing_of: HashMap<(String, String, u32), usize>,
    late: BTreeMap<i64, Lateness>,
    /// By number first, so that the first is the oldest.
    calls: BTreeMap<(u64, Communicator), Call>,
    /// The last number that each rank of a communicator entered.
    progress: HashMap<Communicator, BTreeMap<i64, u64>>,
}

fn call_of(event: &Event) -> (u64, Communicator) {
    (event.number("number"), (event.number("comm"), event.number("leader")))
}

impl Collectives {
    pub(super) fn begin(&mut self, event: &Event) {
        let (key, rank, time) = (call_of(event), event.origin.rank, event.time);
        self.progress.entry(key.1).or_default().insert(rank, key.0);
        if !self.calls.contains_key(&key) {
            if self.calls.len() >= MAX_OPEN_CALLS
                && let Some((key, call)) = self.calls.pop_first()
            {
                self.close(key, &call);
            }
            let call = self.new_call(event);
            self.calls.insert(key, call);
        }
        let call = self.calls.get_mut(&key).expect("it was added");
        let waited = call.entered.first().map_or(0, |&(since, _)| time.abs_diff(since));
        (call.last_arrival, call.late) = (time, (rank, waited));
        call.inside.insert(rank, time);
        call.entered.insert((time, rank));
    }

    fn new_call(&mut self, event: &Event) -> Call {
        let (operation, algorithm) = (event.text("operation"), event.text("algorithm"));
        let size = event.number("size");
        let class = (operation, algorithm, size.leading_zeros());
        let index = *self.timing_of.entry(class).or_insert_with_key(|(operation, algorithm, _)| {
            let (operation, algorithm) = (operation.clone(), algorithm.clone());
            self.timings.push(Timing {
                operation,
                algorithm,
                min_bytes: size,
                ..Timing::default()
            });
            self.timings.len() - 1
        });
        let timing = &mut self.timings[index];
        timing.calls += 1;
        (timing.min_bytes, timing.max_bytes) =
            (timing.min_bytes.min(size), timing.max_bytes.max(size));
        Call {
            timing: index,
            size,
            ranks_left: event.number("ranks"),
            inside: BTreeMap::new(),
            entered: BTreeSet::new(),
            last_arrival: event.time,
            late: (0, 0),
        }
    }

    pub(super) fn end(&mut self, event: &Event) {
        let (key, rank) = (call_of(event), event.origin.rank);
        let Some(call) = self.calls.get_mut(&key) else { return };
        if let Some(since) = call.inside.remove(&rank) {
            call.entered.remove(&(since, rank));
            if event.number("failed") == 0 {
                let (timing, time) = (&mut self.timings[call.timing], event.time.abs_diff(since));
                timing.longest_ns = timing.longest_ns.max(time);
                timing.sums.visits += 1.0;
                timing.sums.bytes += call.size as f64;
                timing.sums.time += time as f64;
                timing.sums.waiting += (call.last_arrival - since) as f64;
            }
        }
        call.ranks_left = call.ranks_left.saturating_sub(1);
        if call.ranks_left == 0
            && let Some(call) = self.calls.remove(&key)
        {
            self.close(key, &call);
        }
    }

    fn close(&mut self, (number, (comm, _)): (u64, Communicator), call: &Call) {
        let (rank, waited @ 1..) = call.late else { return };
        let late = self.late.entry(rank).or_insert(Lateness { rank, ..Lateness::default() });
        (late.calls, late.total_ns) = (late.calls + 1, late.total_ns.saturating_add(waited));
        if waited > late.worst_ns {
            (late.worst_ns, late.worst_comm, late.worst_number) = (waited, comm, number);
            late.worst_operation.clone_from(&self.timings[call.timing].operation);
        }
    }

    /// The ranks that entered earlier collectives of a communicator, but not this one.
    pub(super) fn absent_from(&self, communicator: Communicator, number: u64) -> Vec<i64> {
        let ranks = self.progress.get(&communicator).into_iter().flatten();
        ranks.filter(|(_, last)| **last < number).map(|(rank, _)| *rank).collect()
    }

    /// Both lists have the most time first.
    pub(super) fn finish(mut self) -> (Vec<Timing>, Vec<Lateness>) {
        while let Some((key, call)) = self.calls.pop_first() {
            self.close(key, &call);
        }
        self.timings.retain(|timing| timing.sums.time > 0.0);
        for timing in &mut self.timings {
            let Sums { visits, bytes, time, waiting } = timing.sums;
            (timing.mean_ns, timing.gb_per_s) = ((time / visits) as u64, bytes / time);
            timing.waiting_share = waiting / time;
        }
        self.timings.sort_by(|a, b| b.sums.time.total_cmp(&a.sums.time));
        let mut late: Vec<_> = self.late.into_values().collect();
        late.sort_by_key(|late| std::cmp::Reverse(late.total_ns));
        (self.timings, late)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One call of 1,000 bytes on three ranks, of which these enter and leave at these times.
    fn summarise(visits: &[(u64, u64)]) -> (Vec<Timing>, Vec<Lateness>) {
        let fields = r#"comm = 1, ranks = 3, number = 4, operation = "x", size = 1000"#;
        let mut events = Vec::new();
        for (rank, &(begin, end)) in (0..).zip(visits) {
            events.push(Event::made(begin, "collective_begin", rank, fields));
            events.push(Event::made(end, "collective_end", rank, fields));
        }
        events.sort_by_key(|event| event.time);
        let mut collectives = Collectives::default();
        for event in &events {
            match event.name() {
                "collective_begin" => collectives.begin(event),
                _ => collectives.end(event),
            }
        }
        collectives.finish()
    }

    #[test]
    fn the_last_rank_is_late_by_the_longest_wait_for_it() {
        let (timings, late) = summarise(&[(10, 110), (100, 110), (20, 110)]);
        let [Lateness { rank: 1, calls: 1, total_ns: 90_000, worst_number: 4, .. }] = late[..]
        else {
            panic!("{}", serde_json::json!(late));
        };
        let timing = &timings[0];
        assert_eq!((timing.calls, timing.mean_ns, timing.longest_ns), (1, 66_666, 100_000));
        assert_eq!((timing.waiting_share, timing.gb_per_s), (0.85, 0.015));
    }

    #[test]
    fn a_rank_that_nobody_waited_for_is_not_late() {
        assert!(summarise(&[(10, 11), (20, 21), (90, 91)]).1.is_empty());
    }

    #[test]
    fn a_call_counts_although_some_ranks_were_not_traced() {
        assert_eq!(summarise(&[(10, 60), (50, 60)]).1[0].total_ns, 40_000);
    }
}
