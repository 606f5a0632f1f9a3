//! Polling the lanes, and handing what they give to the protocols.

use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use weftlink_transport::{Capabilities, Event, LinkId};

use super::lane::{LOOPBACK, Lane, LinkUser};

use super::{Core, Endpoint, Fault, PeerId, trace};
use crate::wire::{Header, kind};

/// How long new links and deaths may go unnoticed while the endpoint is busy.
const MAINTAIN_EVERY: Duration = Duration::from_millis(1);
const POLLS_PER_CLOCK_READ: u32 = 1024;
/// For a caller that spins outside, and may pause between its calls.
const POLLS_PER_COARSE_READ: u32 = 8;
const MOST_POLLS_AT_ONCE: u32 = 256;
/// How often a caller that spins in vain also looks at the lanes that have cooled.
const POLLS_PER_COLD_POLL: u32 = 128;
const WATCH_EVERY: Duration = Duration::from_millis(100);

/// What is done with a message.
pub(super) trait Deliver {
    fn deliver(
        &mut self,
        core: &mut Core,
        from: PeerId,
        header: Header,
        payload: &[u8],
    ) -> Result<(), Fault>;
}

struct Usual;

impl Deliver for Usual {
    #[inline(always)]
    fn deliver(
        &mut self,
        core: &mut Core,
        from: PeerId,
        header: Header,
        payload: &[u8],
    ) -> Result<(), Fault> {
        core.on_message(from, header, payload)
    }
}

impl Endpoint {
    /// Takes at most one event from each lane, and sends what is queued. Returns whether anything
    /// happened. One event at a time lets a caller post its next receive before the message for it
    /// is looked at.
    pub fn progress(&mut self) -> bool {
        self.spin(&mut 1)
    }

    /// Makes [`progress`](Self::progress) until something happens, and returns whether it has. Each
    /// try counts one off `polls_left`, which must be above zero.
    // A copy in each wait would be no faster, and takes long to compile.
    #[inline(never)]
    pub fn spin(&mut self, polls_left: &mut u32) -> bool {
        loop {
            *polls_left -= 1;
            // No `spin_loop`: it lasts as long as several polls, and so delays every message.
            let happened = self.poll_once(&mut Usual);
            if happened || *polls_left == 0 {
                return happened;
            }
        }
    }

    /// Makes progress for as long as something happens, up to `most` times.
    #[inline(never)]
    pub(crate) fn progress_in_burst(&mut self, most: usize) {
        (0..most.min(MOST_POLLS_AT_ONCE as usize)).all(|_| self.poll_once(&mut Usual));
    }

    /// `deliver` gets the messages that come in order over a peer's only link.
    #[inline(always)]
    pub(super) fn poll_once(&mut self, deliver: &mut impl Deliver) -> bool {
        self.polls = self.polls.wrapping_add(1);
        let mut happened = false;
        if self.polls.is_multiple_of(POLLS_PER_CLOCK_READ) {
            happened = self.maintain_after(self.now(), MAINTAIN_EVERY);
        }
        for index in 0..self.lanes.len() {
            if self.lanes[index].warmth > 0 {
                happened |= self.poll_lane(index, deliver);
            }
        }
        if !self.core.active.is_empty() {
            happened |= self.pump();
        }
        if !self.greetings.is_empty() {
            happened |= self.send_greetings();
        }
        self.core.ops.stirred |= happened;
        happened
    }

    /// Makes progress for a caller that does not wait, and may not come back for a long time.
    pub fn catch_up(&mut self) {
        self.maintain_on_a_new_tick();
        for _ in 0..MOST_POLLS_AT_ONCE {
            if !self.progress() {
                break;
            }
        }
    }

    /// Like [`catch_up`](Self::catch_up), for a caller that spins: it stops as soon as `is_done`,
    /// so the next message stays in the fabric until its receive has been posted.
    #[inline(always)]
    pub fn progress_until(&mut self, mut is_done: impl FnMut(&mut Self) -> bool) -> bool {
        for _ in 0..MOST_POLLS_AT_ONCE {
            if is_done(self) {
                return true;
            }
            if !self.progress() {
                if self.polls.is_multiple_of(POLLS_PER_COARSE_READ) {
                    self.maintain_on_a_new_tick();
                }
                if self.polls.is_multiple_of(POLLS_PER_COLD_POLL) {
                    self.poll_every_lane();
                }
                break;
            }
        }
        false
    }

    fn maintain_on_a_new_tick(&mut self) {
        let coarse_time = clock_gettime(ClockId::MonotonicCoarse);
        if self.environment.is_some() {
            self.maintain_after(self.now(), MAINTAIN_EVERY);
        } else if coarse_time != std::mem::replace(&mut self.last_coarse_time, coarse_time) {
            self.maintain_now();
        }
    }

    pub(crate) fn maintain_now(&mut self) -> bool {
        self.maintain_after(self.now(), Duration::ZERO)
    }

    /// Does the slow chores, if they have not been done for `interval`.
    #[cold]
    pub(crate) fn maintain_after(&mut self, now: Instant, interval: Duration) -> bool {
        if now.saturating_duration_since(self.last_maintained) < interval {
            return false;
        }
        self.last_maintained = now;
        weftlink_tracing::refresh();
        self.limit_strangers();
        let mut found = false;
        for lane in &mut self.lanes {
            lane.pins.maintain(&mut *lane.transport);
            if lane.transport.maintain() {
                found = true;
                lane.warm();
            }
        }
        // The pump does it too, but only while their peers are there.
        found |= self.core.ops.stagings.is_busy() && self.core.reap_copies();
        self.choose_lanes_to_poll();
        self.poll_every_lane();
        if !self.core.ops.detached.is_empty() {
            self.free_detached();
        }
        if now.saturating_duration_since(self.last_watched) >= WATCH_EVERY {
            self.last_watched = now;
            self.watch_groups();
            self.core.ops.registrations.maintain(&mut self.lanes);
            self.watch_strangers();
            self.watch_for_faults();
            weftlink_tracing::look_for_daemon();
        }
        self.watch_rails(now);
        if self.has_errands() {
            self.run_errands();
            found = true;
        }
        self.core.ops.stirred |= found;
        found
    }

    /// A lane with links is always polled, unless its system calls would slow a lane without any.
    pub(super) fn choose_lanes_to_poll(&mut self) {
        let is_cheap = |lane: &Lane| !lane.attributes.poll_enters_kernel;
        let lanes = &mut self.lanes[LOOPBACK + 1..];
        let cheap_in_use = lanes.iter().any(|lane| lane.open_links > 0 && is_cheap(lane));
        for lane in lanes {
            let always = lane.open_links > 0 && (is_cheap(lane) || !cheap_in_use);
            lane.cooling = (!always).into();
        }
    }

    /// Includes the lanes that have cooled in the next `progress`.
    pub(crate) fn poll_every_lane(&mut self) {
        for lane in self.lanes[LOOPBACK + 1..].iter_mut().filter(|lane| lane.open_links > 0) {
            lane.warmth = lane.warmth.max(1);
        }
    }

    /// Prepares to sleep, and adds the descriptors to sleep on. Returns `None` if there is work to
    /// do first, and otherwise whether those descriptors cover every lane.
    pub(crate) fn arm(&mut self, handles: &mut impl Extend<RawFd>) -> Option<bool> {
        if self.has_errands()
            || self.core.ops.stagings.is_busy()
                && (self.core.reap_copies() || self.core.ops.stagings.is_busy())
        {
            return None;
        }
        let mut covered = !self.core.ops.stagings.has_queue();
        for (index, lane) in self.lanes.iter_mut().enumerate() {
            let handle = lane.transport.wait_handle().map(|handle| handle.as_raw_fd());
            if handle.is_none() && index != LOOPBACK {
                covered = false;
            } else if !lane.transport.arm() {
                lane.warm();
                return None;
            }
            handles.extend(handle);
        }
        Some(covered)
    }

    #[inline(always)]
    fn poll_lane(&mut self, index: usize, deliver: &mut impl Deliver) -> bool {
        let Lane { transport, links, warmth, cooling, attributes, .. } = &mut self.lanes[index];
        // The event is matched where it lies: see `copy::HeaderWords` for what a move would cost.
        match transport.poll() {
            None => {
                *warmth -= *cooling;
                return false;
            }
            Some(Event::Message { link: id, header: raw, payload }) => {
                let link = &mut links[id.0 as usize];
                if trace::is_on() {
                    self.core.trace_arrival((index, &link.user), raw, payload);
                }
                let header = Header::read(raw);
                let result = match link.user {
                    LinkUser::Peer(peer) if link.reorder.admit(&header) => {
                        deliver.deliver(&mut self.core, peer, header, payload)
                    }
                    LinkUser::Rail(peer, rail) => {
                        self.core.on_rail_message((peer, rail.into()), Header::read(raw), payload)
                    }
                    _ => {
                        let ordered = attributes.capabilities.contains(Capabilities::ORDERED);
                        link.reorder.keep(Header::read(raw), payload, ordered)
                    }
                };
                if result.is_err() || !link.reorder.is_empty() {
                    self.deliver_kept(index, id, result);
                }
            }
            Some(Event::Completed { token, result }) => self.on_completed(index, token, result),
            Some(Event::Notified { link, value }) => match links[link.0 as usize].user {
                LinkUser::Peer(peer) => self.core.on_notified(peer, value),
                LinkUser::Rail(peer, rail) => {
                    self.core.hear_on(peer, rail.into());
                    self.core.on_notified(peer, value);
                }
                _ => {}
            },
            Some(Event::Accepted { link }) => self.await_hello(index, link),
            Some(Event::Closed { link, cause }) => match links[link.0 as usize].user {
                LinkUser::Rail(peer, rail) => self.fail_rail(peer, rail.into(), &cause),
                LinkUser::Handshake(_) => self.on_greeting_closed(index, link, &cause),
                _ => self.end_link(index, link, &cause, false),
            },
            Some(_) => {}
        }
        self.lanes[index].warm();
        true
    }

    /// Delivers the kept messages whose turn has come, and acts on any fault.
    #[cold]
    fn deliver_kept(&mut self, lane: usize, id: LinkId, mut result: Result<(), Fault>) {
        while result.is_ok() {
            let link = &mut self.lanes[lane].links[id.0 as usize];
            let Some((header, payload)) = link.reorder.pop() else { break };
            result = match link.user {
                LinkUser::Peer(peer) => self.core.on_message(peer, header, &payload),
                LinkUser::Rail(peer, rail) => {
                    self.core.on_rail_message((peer, rail.into()), header, &payload)
                }
                _ => self.on_greeting((lane, id), &header, &payload),
            };
        }
        match result.and_then(|()| self.check_stranger(lane, id)) {
            Ok(()) => {}
            Err(Fault::Left) => self.end_link(lane, id, &"it has finished", true),
            Err(Fault::Protocol(cause)) => self.end_link(lane, id, &cause, false),
        }
    }

    /// Ends a link, and with it its peer.
    #[cold]
    fn end_link(&mut self, lane: usize, link: LinkId, cause: &dyn std::fmt::Display, left: bool) {
        let (LinkUser::Peer(id) | LinkUser::Rail(id, _)) =
            self.lanes[lane].links[link.0 as usize].user
        else {
            return self.end_handshake(lane, link, cause);
        };
        let peer = &self.core.peers[id];
        let left = left || peer.has_left;
        self.lose_peer(id, if left { peer.left() } else { peer.lost(cause) }, !left);
    }
}

impl Core {
    #[inline(always)]
    pub(super) fn on_message(
        &mut self,
        from: PeerId,
        header: Header,
        payload: &[u8],
    ) -> Result<(), Fault> {
        if header.kind == kind::EAGER {
            self.on_eager(from, header, payload)
        } else {
            // A copy, so that the usual path need not keep the header in memory.
            self.on_other_message(from, &{ header }, payload)
        }
    }

    /// Credit may have come back for sends that were waiting for it.
    pub(super) fn resume_sends(&mut self, peer: PeerId) {
        if !self.peers[peer].sends.is_empty() {
            self.activate(peer);
        }
    }

    #[inline(never)]
    fn on_other_message(
        &mut self,
        from: PeerId,
        header: &Header,
        payload: &[u8],
    ) -> Result<(), Fault> {
        self.peers[from].credit.regain(header.credit);
        self.peers[from].tally.link.received.add(payload.len());
        self.resume_sends(from);
        match header.kind {
            kind::OFFER => self.on_offer(from, header, payload),
            kind::MORE => self.on_more(from, header, payload),
            kind::ACCEPT => self.on_accept(from, header, payload),
            kind::DATA => self.on_data(from, header, payload),
            kind::DONE => self.on_done(from, header),
            kind::WITHDRAW => self.on_withdraw(from, header),
            kind::CREDIT => Ok(()),
            kind::ABORT => self.on_abort(from, header, payload),
            kind::GOODBYE | kind::FAREWELL => self.on_goodbye(from),
            kind::HALT => self.on_halt(from, header),
            kind::HALTED => self.on_halted(from, header),
            kind::HANG_UP => self.on_hang_up(from, header),
            kind::RAIL_DOWN => self.on_rail_down(from, header, payload),
            kind::PUT => self.on_put(from, header, payload),
            kind::QUERY => self.on_query(from, header, payload),
            kind::REPLY => self.on_reply(from, header, payload),
            kind::CRASHED..=kind::AGREE => self.on_fault_message(from, header, payload),
            _ => Err(Fault::Protocol("it sent a message of an unknown kind")),
        }
    }
}
