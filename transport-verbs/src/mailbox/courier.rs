//! The thread that acknowledges letters, and repeats ours until they are acknowledged.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};

use super::socket::Socket;
use super::{Mail, Shared};
use crate::wire::{Address, Letter, kind};

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// Bounds both the letters that wait for a poll and those that are remembered.
const MAX_LETTERS: usize = 1 << 16;

pub(super) struct Courier {
    socket: Socket,
    address: Address,
    shared: Arc<Shared>,
    patience: Duration,
    unacknowledged: HashMap<u64, Outgoing>,
    /// The sender's instance and the id of recent letters, by which a repeat is known.
    seen: HashSet<(u64, u64)>,
    seen_in_order: VecDeque<(u64, u64)>,
}

struct Outgoing {
    to: Address,
    letter: Letter,
    due: Instant,
    pause: Duration,
    /// The sum of its pauses. A clock would also count the time that this process was stopped.
    waited: Duration,
}

impl Courier {
    pub(super) fn new(
        socket: Socket,
        address: Address,
        shared: Arc<Shared>,
        patience: Duration,
    ) -> Self {
        Self {
            socket,
            address,
            shared,
            patience,
            unacknowledged: HashMap::new(),
            seen: HashSet::new(),
            seen_in_order: VecDeque::new(),
        }
    }

    pub(super) fn run(mut self) {
        loop {
            self.socket.arm();
            while let Some(letter) = self.socket.receive() {
                self.on_letter(letter);
            }
            for outgoing in self.shared.outgoing.take() {
                let Some((to, letter)) = outgoing else { return };
                self.send(to, letter);
            }
            self.repeat_what_is_due();
            self.sleep();
        }
    }

    fn send(&mut self, to: Address, letter: Letter) {
        let is_for_same_end = |other: &Outgoing| other.letter.end == letter.end;
        if letter.kind == kind::PROBE && self.unacknowledged.values().any(is_for_same_end) {
            return;
        }
        self.socket.send(&to, &letter);
        let (due, pause) = (Instant::now() + FIRST_PAUSE, FIRST_PAUSE);
        self.unacknowledged
            .insert(letter.id, Outgoing { to, letter, due, pause, waited: Duration::ZERO });
    }

    fn on_letter(&mut self, letter: Letter) {
        if letter.to_instance != self.address.instance || !self.address.reaches(&letter.from) {
            return;
        }
        if letter.kind == kind::RECEIPT {
            self.unacknowledged.remove(&letter.id);
            return;
        }
        let name = (letter.from.instance, letter.id);
        if letter.kind != kind::PROBE && !self.seen.contains(&name) {
            if self.shared.incoming.items().len() >= MAX_LETTERS {
                return;
            }
            self.remember(name);
            self.shared.incoming.put(Mail::Letter(letter));
        }
        let (from, to_instance) = (self.address, letter.from.instance);
        self.socket
            .send(&letter.from, &Letter { kind: kind::RECEIPT, from, to_instance, ..letter });
    }

    fn remember(&mut self, name: (u64, u64)) {
        if self.seen.len() == MAX_LETTERS
            && let Some(oldest) = self.seen_in_order.pop_front()
        {
            self.seen.remove(&oldest);
        }
        self.seen.insert(name);
        self.seen_in_order.push_back(name);
    }

    fn repeat_what_is_due(&mut self) {
        let now = Instant::now();
        self.unacknowledged.retain(|_, outgoing| {
            if outgoing.due > now {
                return true;
            }
            outgoing.waited += outgoing.pause;
            if outgoing.waited >= self.patience {
                if outgoing.letter.kind != kind::GOODBYE {
                    self.shared.incoming.put(Mail::Undelivered(outgoing.letter.end.opposite()));
                }
                return false;
            }
            // Sending can take a while where a host has gone, and that is time waited too.
            let started = Instant::now();
            self.socket.send(&outgoing.to, &outgoing.letter);
            outgoing.waited += started.elapsed().min(2 * LONGEST_PAUSE);
            outgoing.pause = LONGEST_PAUSE.min(2 * outgoing.pause);
            outgoing.due = Instant::now() + outgoing.pause;
            true
        });
    }

    fn sleep(&self) {
        let due = self.unacknowledged.values().map(|outgoing| outgoing.due).min();
        let pause = due.map(|due| due.saturating_duration_since(Instant::now()));
        let timeout = pause.and_then(|pause| Timespec::try_from(pause).ok());
        let mut handles = [
            PollFd::from_borrowed_fd(self.socket.wake_handle(), PollFlags::IN),
            PollFd::new(&self.shared.outgoing.bell, PollFlags::IN),
        ];
        // A failure is only an early wake-up.
        let _ = rustix::event::poll(&mut handles, timeout.as_ref());
    }
}
