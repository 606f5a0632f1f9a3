//! One rank's part in a case: two transports, and the steps that cases are made of.
//!
//! Every method that waits or exchanges is collective: all ranks must call it in the same order.

use std::rc::Rc;
use std::time::{Duration, Instant};

use super::buffer::{Buffer, Kind};
use super::endpoint::{Endpoint, Style};
use super::lockstep::{Checked, Ranks, Stop};
use crate::{Attributes, Backend, Capabilities, LinkId, Options};

/// How long a rank that gets nowhere polls before it asks how the others are doing.
const PATIENCE: Duration = Duration::from_micros(500);
/// How long a busy one does.
const ROUND: Duration = Duration::from_millis(100);
/// How many idle polls pass between rounds of maintenance.
const IDLE_POLLS: u32 = 16;
/// A transport that takes this much with nobody receiving has no bound.
const MAX_BUFFERED: usize = 256 << 20;

/// Which of a rank's transports a wait polls.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Polling {
    Both,
    Origin,
    Target,
    Neither,
}

/// The two links that a rank has after all have connected once.
#[derive(Clone, Copy)]
pub(super) struct Links {
    /// From this origin to the target of rank `next`.
    pub(super) out: LinkId,
    pub(super) next: usize,
    /// To this target from the origin of rank `previous`.
    pub(super) into: LinkId,
    pub(super) previous: usize,
}

pub(super) struct Ring<'a> {
    pub(super) origin: Endpoint,
    pub(super) target: Endpoint,
    /// Declared after the transports, so that they outlive them however the case ends.
    buffers: Vec<Rc<Buffer>>,
    pub(super) backend: &'a dyn Backend,
    pub(super) options: &'a Options,
    pub(super) ranks: &'a mut dyn Ranks,
    /// The address of each rank's target.
    pub(super) addresses: Vec<Vec<u8>>,
    /// The ranks that this one reaches, which for shared memory are those of its host.
    reached: Vec<usize>,
    /// Whether each region that it registers is a part of a pinned one.
    pub(super) nests: bool,
}

impl<'a> Ring<'a> {
    pub(super) fn open(
        backend: &'a dyn Backend,
        options: &'a Options,
        ranks: &'a mut dyn Ranks,
    ) -> Checked<Self> {
        let origin = Endpoint::new(backend.open_preferred(options)?);
        let target = Endpoint::new(backend.open_preferred(options)?);
        let addresses = ranks.exchange(target.transport.address())?;
        let reaches = |rank: &usize| origin.transport.reaches(&addresses[*rank]);
        ensure!(reaches(&ranks.rank()), "a transport does not reach another in its own process");
        let reached = (0..addresses.len()).filter(reaches).collect();
        Ok(Self {
            origin,
            target,
            buffers: Vec::new(),
            backend,
            options,
            ranks,
            addresses,
            reached,
            nests: false,
        })
    }

    /// Gives every post time to complete, and anything surplus time to show.
    pub(super) fn finish(mut self) -> Checked {
        self.until(Polling::Both, "every post to complete", |ring| {
            Ok(ring.origin.pending + ring.target.pending == 0)
        })?;
        self.linger(Polling::Both)
    }

    pub(super) fn attributes(&self) -> &Attributes {
        self.origin.transport.attributes()
    }

    pub(super) fn require(&self, capability: Capabilities, name: &str) -> Checked {
        let offered = self.attributes().capabilities.contains(capability);
        if offered { Ok(()) } else { Err(Stop::NotOffered(name.into())) }
    }

    pub(super) fn allocate(&mut self, kind: Kind, len: usize) -> Checked<Rc<Buffer>> {
        let buffer = Rc::new(Buffer::zeroed(kind, len)?);
        self.buffers.push(buffer.clone());
        Ok(buffer)
    }

    /// A transport that nobody knows, to put in the place of one that is to be dropped.
    pub(super) fn spare(&self) -> Checked<Endpoint> {
        Ok(Endpoint::new(self.backend.open_preferred(self.options)?))
    }

    /// Returns each rank's number.
    pub(super) fn share(&mut self, mine: usize) -> Checked<Vec<usize>> {
        let all = self.ranks.exchange(&(mine as u64).to_le_bytes())?;
        let number = |bytes: Vec<u8>| Some(u64::from_le_bytes(bytes.try_into().ok()?) as usize);
        all.into_iter().map(number).collect::<Option<_>>().ok_or(Stop::Abandoned(String::new()))
    }

    /// Waits for all ranks, without polling.
    pub(super) fn barrier(&mut self) -> Checked {
        self.ranks.exchange(&[]).map(drop)
    }

    /// Polls until `condition` has held on every rank. It is called before each poll, until it
    /// first holds. No rank waits in the job's exchange for long while another needs it to poll.
    pub(super) fn until(
        &mut self,
        polling: Polling,
        awaited: &str,
        mut condition: impl FnMut(&mut Self) -> Checked<bool>,
    ) -> Checked {
        let mut held = false;
        loop {
            let started = Instant::now();
            let (mut idle_polls, mut idle_since) = (0, started);
            loop {
                let activity = self.activity();
                held = held || condition(self)?;
                self.poll(polling, idle_polls % IDLE_POLLS == IDLE_POLLS / 2)?;
                if self.activity() != activity {
                    (idle_polls, idle_since) = (0, Instant::now());
                    if started.elapsed() > ROUND {
                        break;
                    }
                    continue;
                }
                idle_polls += 1;
                if idle_polls % IDLE_POLLS == 0 {
                    if held || idle_since.elapsed() > PATIENCE {
                        break;
                    }
                    std::thread::yield_now();
                }
            }
            ensure!(held || !self.ranks.is_overdue(), "timed out waiting for {awaited}");
            if self.share(held.into())?.iter().all(|&held| held == 1) {
                return Ok(());
            }
        }
    }

    /// Polls for long enough that what is on its way is likely to arrive.
    pub(super) fn linger(&mut self, polling: Polling) -> Checked {
        for _ in 0..2 {
            for round in 0..128 {
                self.poll(polling, round % 64 == 0)?;
            }
            self.barrier()?;
        }
        Ok(())
    }

    fn activity(&self) -> u64 {
        self.origin.activity + self.target.activity
    }

    fn poll(&mut self, polling: Polling, maintain: bool) -> Checked {
        let sides = [(&mut self.origin, Polling::Origin), (&mut self.target, Polling::Target)];
        for (endpoint, side) in sides {
            if polling == side || polling == Polling::Both {
                if maintain {
                    endpoint.transport.maintain();
                }
                endpoint.poll()?;
            }
        }
        Ok(())
    }

    /// The ranks `distance` places after and before this one, among those that it reaches.
    pub(super) fn neighbours(&self, distance: usize) -> (usize, usize) {
        let count = self.reached.len();
        let position = self.reached.partition_point(|&rank| rank < self.ranks.rank());
        let at = |steps: usize| self.reached[(position + steps) % count];
        (at(distance), at(count - distance % count))
    }

    /// Links every rank to the next.
    pub(super) fn link(&mut self) -> Checked<Links> {
        self.link_at(1)
    }

    /// Links every rank to the one `distance` places on, and sends a message each way.
    pub(super) fn link_at(&mut self, distance: usize) -> Checked<Links> {
        let (next, previous) = self.neighbours(distance);
        let known = self.target.accepted.len();
        let out = self.origin.connect(&self.addresses[next])??;
        self.until(Polling::Both, "a link", |ring| {
            let refusal = ring.origin.history(out).closed.clone();
            refusal.map_or(Ok(ring.target.accepted.len() > known), |cause| Err(cause.into()))
        })?;
        ensure!(self.target.accepted.len() == known + 1, "a link was accepted that nobody made");
        let links = Links { out, next, into: self.target.accepted[known], previous };
        self.send_both_ways(&[links], &[(0, Style::PLAIN)])?;
        self.deliver(Polling::Both, links)?;
        Ok(links)
    }

    /// Sends messages of these lengths from the origin.
    pub(super) fn send(&mut self, links: Links, messages: &[(usize, Style)]) -> Checked {
        let mut rest = messages;
        self.until(Polling::Both, "room to send", |ring| {
            send_some(&mut ring.origin, links.out, &mut rest)
        })
    }

    /// Sends messages of these lengths from both ends of all these links at once.
    pub(super) fn send_both_ways(&mut self, all: &[Links], messages: &[(usize, Style)]) -> Checked {
        let mut rests = vec![(messages, messages); all.len()];
        self.until(Polling::Both, "room to send", |ring| {
            let mut done = true;
            for (links, (forth, back)) in all.iter().zip(&mut rests) {
                done &= send_some(&mut ring.origin, links.out, forth)?;
                done &= send_some(&mut ring.target, links.into, back)?;
            }
            Ok(done)
        })
    }

    /// Sends the largest messages from the origin, without polling, until it is busy. This is not
    /// collective.
    pub(super) fn fill(&mut self, links: Links, style: Style) -> Checked {
        let len = self.attributes().max_payload;
        while self.origin.send(links.out, len, style)? {
            let sent = self.origin.history(links.out).sent;
            ensure!(sent * len < MAX_BUFFERED, "sends are never busy, so memory has no bound");
        }
        Ok(())
    }

    /// Waits until all that was sent on the links, either way, has arrived.
    pub(super) fn deliver(&mut self, polling: Polling, links: Links) -> Checked {
        let forth = self.share(self.origin.history(links.out).sent)?[links.previous];
        let back = self.share(self.target.history(links.into).sent)?[links.next];
        self.until(polling, "messages to arrive", |ring| {
            Ok(has_received(&ring.target, links.into, forth)?
                && has_received(&ring.origin, links.out, back)?)
        })
    }
}

/// Sends from the front of `messages` until the link is busy, and says whether none is left.
pub(super) fn send_some(
    endpoint: &mut Endpoint,
    link: LinkId,
    messages: &mut &[(usize, Style)],
) -> Checked<bool> {
    while let Some((&(len, style), rest)) = messages.split_first()
        && endpoint.send(link, len, style)?
    {
        *messages = rest;
    }
    Ok(messages.is_empty())
}

fn has_received(endpoint: &Endpoint, link: LinkId, sent: usize) -> Checked<bool> {
    let history = endpoint.history(link);
    let received = history.received();
    ensure!(received <= sent, "{received} messages arrived, but only {sent} were sent");
    match &history.closed {
        Some(cause) if received < sent => Err(cause.clone().into()),
        _ => Ok(received == sent),
    }
}
