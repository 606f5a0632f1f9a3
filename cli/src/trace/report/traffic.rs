//! Traffic by pair and rail, and time spent in queues.

use std::collections::BTreeMap;

use serde::Serialize;

use super::event::{Event, Packet};
use super::open::Open;

/// What went from one rank to another over one rail.
#[derive(Default, Serialize)]
pub(super) struct Flow {
    pub(super) from: i64,
    pub(super) to: i64,
    pub(super) rail: u64,
    pub(super) device: String,
    /// Whole messages, control messages and segments.
    pub(super) packets: u64,
    /// Of the user's data.
    pub(super) bytes: u64,
}

/// How long one rank's messages to another waited in one place.
#[derive(Serialize)]
pub(super) struct Wait {
    pub(super) from: i64,
    pub(super) to: i64,
    pub(super) queue: Queue,
    pub(super) count: u64,
    pub(super) total_ns: u64,
    pub(super) longest_ns: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Queue {
    /// For a connection, credit or room.
    Sender,
    /// For a receive to be posted.
    Receiver,
}

#[derive(Default)]
pub(super) struct Traffic {
    /// A rail may have had several devices, and the two ranks may call theirs differently.
    flows: BTreeMap<(i64, i64, u64), Vec<Flow>>,
    waits: BTreeMap<(i64, i64, Queue), Wait>,
    /// By rank and request.
    queued: Open<(i64, u64), ()>,
    unmatched: Open<Packet, ()>,
}

impl Traffic {
    /// `posted` gives the time at which the event's request began.
    pub(super) fn observe(&mut self, event: &Event, posted: impl FnOnce() -> Option<i64>) {
        let (rank, time) = (event.origin.rank, event.time);
        match event.name() {
            "eager_send_finish" | "control_send_finish" | "segment_send_finish" => {
                self.count(rank, event.peer(), event);
            }
            // The rank that has the data knows nothing of these.
            "segment_recv" if matches!(event.raw("way"), "read" | "map") => {
                self.count(event.peer(), rank, event);
            }
            "eager_recv" | "control_recv" if event.announces() => {
                self.unmatched.begin(event.incoming(), time, ());
            }
            "recv_match" => {
                if let Some((arrived, ())) = self.unmatched.end(&event.incoming())
                    && let Some(posted) = posted().filter(|&posted| posted > arrived)
                {
                    self.waited((event.peer(), rank, Queue::Receiver), posted.abs_diff(arrived));
                }
            }
            "queue_insert" => {
                self.queued.begin((rank, event.number("request")), time, ());
            }
            "queue_remove" => {
                if let Some((since, ())) = self.queued.end(&(rank, event.number("request"))) {
                    self.waited((rank, event.peer(), Queue::Sender), time.abs_diff(since));
                }
            }
            _ => {}
        }
    }

    fn count(&mut self, from: i64, to: i64, event: &Event) {
        let (rail, device) = (event.number("rail"), event.raw("device"));
        let flows = self.flows.entry((from, to, rail)).or_default();
        let index = flows.iter().position(|flow| flow.device == device).unwrap_or_else(|| {
            flows.push(Flow { from, to, rail, device: device.to_owned(), ..Flow::default() });
            flows.len() - 1
        });
        flows[index].packets += 1;
        flows[index].bytes = flows[index].bytes.saturating_add(event.number("size"));
    }

    fn waited(&mut self, key @ (from, to, queue): (i64, i64, Queue), time: u64) {
        let none = Wait { from, to, queue, count: 0, total_ns: 0, longest_ns: 0 };
        let wait = self.waits.entry(key).or_insert(none);
        (wait.count, wait.total_ns) = (wait.count + 1, wait.total_ns.saturating_add(time));
        wait.longest_ns = wait.longest_ns.max(time);
    }

    pub(super) fn forgotten(&self) -> usize {
        self.queued.forgotten + self.unmatched.forgotten
    }

    /// Both lists have the largest first.
    pub(super) fn finish(self) -> (Vec<Flow>, Vec<Wait>) {
        let mut flows: Vec<_> = self.flows.into_values().flatten().collect();
        flows.sort_by_key(|flow| std::cmp::Reverse(flow.bytes));
        let mut waits: Vec<_> = self.waits.into_values().collect();
        waits.sort_by_key(|wait| std::cmp::Reverse(wait.total_ns));
        (flows, waits)
    }
}
