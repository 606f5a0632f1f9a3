//! Ending links. A link is first *doomed*, which is possible anywhere, and then *reaped*, which
//! polls the completion queue and so must not happen in the midst of doing that.

use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use weftlink_transport::{Error, ErrorKind, LinkId};

use super::{Links, PORT_IS_DOWN, Ready};
use crate::ibv::{DeviceEvent, sys};
use crate::link::{Link, State, Trial};
use crate::wire::kind;

/// How long a device gets to report a queue pair's last receive. Some never do.
const LAST_RECEIVE_PATIENCE: Duration = Duration::from_millis(2);
const PORT_WAS_DOWN: &str = "this host's RDMA port was down for a moment; check its cable";

impl Links {
    /// Ends a link, and tells its peer.
    #[cold]
    pub(super) fn doom(&mut self, id: LinkId, cause: Error) {
        let Link { state, peer, end, .. } = *self.link(id);
        if state != State::Ended {
            self.mailbox.send(&peer, kind::GOODBYE, end, None);
            self.doom_quietly(id, cause);
        }
    }

    pub(super) fn doom_quietly(&mut self, id: LinkId, cause: Error) {
        let link = self.link(id);
        if link.state != State::Ended {
            (link.state, link.cause) = (State::Ended, Some(cause));
            self.doomed.push(id);
        }
    }

    #[cold]
    pub(super) fn break_down(&mut self, what: impl std::fmt::Display) {
        let cause = format_args!("the RDMA device has failed: {what}; see `dmesg`");
        let cause = self.breakdown.get_or_insert(Error::new(ErrorKind::System, cause)).clone();
        self.ids().into_iter().for_each(|id| self.doom(id, cause.clone()));
    }

    #[inline]
    pub(super) fn reap(&mut self) {
        while let Some(id) = self.doomed.pop() {
            self.destroy_queue_pair(id);
        }
    }

    /// Afterwards the device touches nothing for the link, and all its events are `ready`.
    #[cold]
    fn destroy_queue_pair(&mut self, id: LinkId) {
        self.post_batch();
        let link = &self.table[id.0 as usize];
        let (Some(queue_pair), Some(cause)) = (&link.queue_pair, link.cause.clone()) else {
            return;
        };
        let number = queue_pair.number;
        // Destroying discards the queue pair's completions, and with them their shared receive
        // buffers. So it is stopped first, and those are collected.
        if queue_pair.enter(sys::IBV_QPS_ERR, &Default::default(), 0).is_ok() {
            self.await_last_receive(number);
        }
        while self.harvest() {}
        self.link(id).queue_pair = None;
        while self.harvest() {}
        self.by_queue_pair.remove(&number);
        self.retire(id, u64::MAX, || Err(cause.clone()));
        self.ready.push_back(Ready::Closed { link: id, cause });
    }

    fn await_last_receive(&mut self, number: u32) {
        let deadline = Instant::now() + LAST_RECEIVE_PATIENCE;
        while !self.read_device_events().contains(&number)
            && let Some(left) = deadline.checked_duration_since(Instant::now())
        {
            let mut handle =
                [PollFd::from_borrowed_fd(self.domain.context.event_handle(), PollFlags::IN)];
            // A failure is only an early wake-up.
            let _ = rustix::event::poll(&mut handle, Timespec::try_from(left).ok().as_ref());
        }
    }

    /// Returns the queue pairs that have had their last receive.
    pub(super) fn read_device_events(&mut self) -> Vec<u32> {
        let mut finished = Vec::new();
        while let Some(event) = self.domain.context.next_event() {
            match event {
                DeviceEvent::LastReceive(number) => finished.push(number),
                DeviceEvent::QueuePairFailed(number, what) => {
                    if let Some(&id) = self.by_queue_pair.get(&number) {
                        let cause =
                            format!("the link to {} has failed: {what}", self.link(id).peer);
                        self.doom(id, Error::new(ErrorKind::Closed, cause));
                    }
                }
                DeviceEvent::Fatal(what) => self.break_down(what),
                DeviceEvent::PortDown(port) if port == self.route.port => self.begin_trials(),
                DeviceEvent::PortDown(_) | DeviceEvent::Other => {}
            }
        }
        finished
    }

    pub(crate) fn disconnect(&mut self, id: LinkId) {
        if self.get(id).is_err() {
            return;
        }
        self.doom(id, Error::new(ErrorKind::Closed, "the link was disconnected"));
        self.reap();
        self.by_end.remove(&self.table.remove(id.0 as usize).end);
        self.ready.retain(|event| match *event {
            Ready::Message { link, slot, .. } if link == id => {
                self.receives.recycle(slot);
                false
            }
            Ready::Notified { link, .. }
            | Ready::Accepted { link }
            | Ready::Closed { link, .. } => link != id,
            _ => true,
        });
    }

    /// Probes the links whose peers have been silent, since nothing else shows that one has died.
    pub(super) fn on_tick(&mut self) {
        self.is_ticking = !self.by_queue_pair.is_empty();
        self.wake.set_ticking(self.is_ticking);
        for index in 0..self.table.capacity() {
            let Some(link) = self.table.get_mut(index) else { continue };
            if std::mem::take(&mut link.was_heard) {
                continue;
            }
            match link.state {
                State::Calling | State::Answered => {
                    self.mailbox.send(&link.peer, kind::PROBE, link.end, None)
                }
                State::Open if link.under_way() == 0 || !link.is_all_signalled() => {
                    self.probe(LinkId(index as u32))
                }
                // A completion is due anyway, with success or with an error.
                State::Open | State::Ended => {}
            }
        }
        self.judge_trials();
    }

    fn begin_trials(&mut self) {
        for (_, link) in &mut self.table {
            let since = link.trial.filter(|trial| trial.next_id.is_none()).map(|trial| trial.since);
            link.trial = Some(Trial { since: since.unwrap_or_else(Instant::now), next_id: None });
        }
    }

    /// Soft-RoCE can stop without any completion when its own port goes down, however briefly.
    fn judge_trials(&mut self) {
        if self.table.iter().all(|(_, link)| link.trial.is_none() || link.state != State::Open) {
            return;
        }
        while self.harvest() {}
        let (is_up, patience) = (self.route.is_up(), Link::retry_time(self.config.ack_timeout));
        for id in self.ids() {
            let Link { trial: Some(trial), state: State::Open, .. } = *self.link(id) else {
                continue;
            };
            if !self.link(id).is_all_signalled() {
                self.probe(id);
            }
            let link = self.link(id);
            match trial.next_id {
                None if is_up => {
                    link.trial =
                        Some(Trial { since: Instant::now(), next_id: Some(link.next_id()) })
                }
                Some(next_id) if link.has_ended_all_before(next_id) => link.trial = None,
                _ if link.under_way() > 0 && trial.since.elapsed() > patience => {
                    let cause = if is_up { PORT_WAS_DOWN } else { PORT_IS_DOWN };
                    self.doom(id, Error::new(ErrorKind::Closed, cause));
                }
                _ => {}
            }
        }
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        if self.mailbox.is_staffed() {
            for (_, link) in self.table.iter().filter(|(_, link)| link.state != State::Ended) {
                self.mailbox.send(&link.peer, kind::GOODBYE, link.end, None);
            }
        }
    }
}
