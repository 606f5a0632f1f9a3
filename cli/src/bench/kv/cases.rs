//! The ways to move the bytes. Each even rank sends to the next, and a last even rank only looks on.
//! A rank that is alone sends from one agent to another.

use std::ops::DerefMut;
use std::time::Duration;

use weftlink::kv::{Agent, Event, Layout, Pages, Peer, Pool, Ticket};
use weftlink::transport::settings::Settings;
use weftlink::{Builder, Communicator, Reach, SharedBuffer};

use super::Shape;
use crate::bench::data::{Pattern, mix};
use crate::error::{Error, Result};

pub(super) trait Case {
    fn name(&self) -> &'static str;

    /// Fills the source.
    fn prepare(&mut self, pattern: Pattern) -> Result<()>;

    /// Does this rank's part in one transfer.
    fn run(&mut self) -> Result<()>;

    /// How many of the destination's bytes are wrong.
    fn count_wrong(&self, pattern: Pattern) -> Result<u64>;
}

/// The bytes of one page or message of a pair.
fn contents(pattern: Pattern, (pair, place): (usize, usize)) -> impl Iterator<Item = u8> {
    let seed = pattern.noise(pair, place);
    (0..).flat_map(move |word| mix(seed ^ word).to_le_bytes())
}

fn fill(bytes: &mut [u8], contents: impl Iterator<Item = u8>) {
    bytes.iter_mut().zip(contents).for_each(|(byte, value)| *byte = value);
}

fn differences(bytes: &[u8], contents: impl Iterator<Item = u8>) -> u64 {
    bytes.iter().zip(contents).filter(|(byte, value)| *byte != value).count() as u64
}

/// The ends of a pair that this rank has: the source, and then the destination.
pub(super) struct Pairing {
    number: usize,
    timeout: Duration,
    ends: [Option<(Agent, Peer)>; 2],
}

impl Pairing {
    pub(super) fn connect(world: &Communicator, settings: &Settings) -> Result<Self> {
        let (rank, size) = (world.rank(), world.size());
        let identity = weftlink::transport::host::identity(None).unwrap_or_default();
        let mut hosts = vec![0; size];
        world.allgather(
            &[identity.into_iter().fold(0, |it, byte| mix(it ^ u64::from(byte)))],
            &mut hosts,
        )?;
        let is_one_host = hosts.iter().all(|&host| host == hosts[0]);
        let reach = if is_one_host { Reach::ThisHost } else { Reach::AnyHost };
        let builder =
            Builder::new().backend(settings.text("WEFTLINK_BACKEND")?.unwrap_or_default());
        let start = |is_here: bool| is_here.then(|| builder.clone().kv_agent(reach)).transpose();
        let source = start(size == 1 || rank % 2 == 0 && rank + 1 < size)?;
        let destination = start(size == 1 || rank % 2 == 1)?;

        let own =
            destination.as_ref().map_or([0; Ticket::BYTES], |agent| agent.ticket().to_bytes());
        let mut tickets = vec![own; size];
        world.allgather(&[own], &mut tickets)?;
        let (mut ends, timeout) = ([None, None], crate::job::start_up_timeout(settings)?);
        if let Some(agent) = source {
            let peer = agent.connect(&Ticket::from_bytes(&tickets[(rank + 1) % size])?)?;
            ends[0] = Some((agent, peer));
        }
        // A source that has failed shows here, and not as a wait for it.
        world.barrier()?;
        if let Some(agent) = destination {
            let Event::Connected(peer) = next_event(&agent, timeout)? else {
                return Err(unexpected());
            };
            ends[1] = Some((agent, peer));
        }
        Ok(Self { number: rank / 2, timeout, ends })
    }

    pub(super) fn backend(&self) -> &str {
        self.ends.iter().flatten().next().map_or("", |(_, peer)| peer.backend())
    }

    /// The scattered pages come first.
    pub(super) fn cases<'a>(
        &'a self,
        world: &'a Communicator,
        shape: Shape,
    ) -> Result<Vec<Box<dyn Case + 'a>>> {
        let (pages, bytes) = (shape.pages, shape.bytes());
        let scattered = [1, 2].map(|seed| {
            let mut list = Vec::from_iter((0..pages).map(|page| 2 * page));
            list.sort_by_key(|&page| mix(u64::from(page) << 2 | seed));
            list
        });
        let (layers, page_bytes) = (shape.layers as usize, shape.page_bytes as usize);
        let transfers = |name, (layers, pages, page_bytes), lists| {
            let layout = Layout::new(layers, pages, page_bytes);
            let allocate = |end: &Option<(Agent, Peer)>| {
                end.as_ref().map(|(agent, _)| agent.allocate(name, &layout)).transpose()
            };
            let pools = [allocate(&self.ends[0])?, allocate(&self.ends[1])?];
            let starter = shape.pull.into();
            let case = Transfers { name, pairing: self, pools, lists, layers, page_bytes, starter };
            Ok::<Box<dyn Case>, Error>(Box::new(case))
        };
        let mut cases = vec![
            transfers("scattered pages", (layers, 2 * pages as usize, page_bytes), scattered)?,
            transfers("one page", (1, 1, bytes), [vec![0], vec![0]])?,
        ];
        if world.size() > 1 {
            let len = if self.ends.iter().any(Option::is_some) { bytes } else { 0 };
            let shared = SharedBuffer::zeroed(len)?;
            cases.push(Box::new(Message { name: "one message", world, buffer: vec![0; len] }));
            cases.push(Box::new(Message { name: "one shared message", world, buffer: shared }));
        }
        Ok(cases)
    }
}

/// A peer that dies is an event too, so only one that has stopped can use up this time.
fn next_event(agent: &Agent, timeout: Duration) -> Result<Event> {
    let waiting_for = || "the other rank of the pair".to_owned();
    let event = agent.next_event(timeout)?;
    Ok(event.ok_or_else(|| weftlink::Error::timeout(timeout, waiting_for(), &[]))?)
}

fn unexpected() -> Error {
    weftlink::Error::Malformed("an agent has a peer that is not of this job".to_owned()).into()
}

/// Pairs are by end, as in [`Pairing`].
struct Transfers<'a> {
    name: &'static str,
    pairing: &'a Pairing,
    pools: [Option<Pool>; 2],
    lists: [Vec<u32>; 2],
    layers: usize,
    page_bytes: usize,
    starter: usize,
}

impl Transfers<'_> {
    /// The layer, the page at this end, and what names its contents.
    fn places(&self, end: usize) -> impl Iterator<Item = (usize, u32, (usize, usize))> {
        let pages = move |layer| self.lists[end].iter().map(move |&page| (layer, page));
        let places = (0..self.layers).flat_map(pages).enumerate();
        places.map(|(place, (layer, page))| (layer, page, (self.pairing.number, place)))
    }
}

impl Case for Transfers<'_> {
    fn name(&self) -> &'static str {
        self.name
    }

    fn prepare(&mut self, pattern: Pattern) -> Result<()> {
        let Some(pool) = &self.pools[0] else { return Ok(()) };
        let mut bytes = vec![0; self.page_bytes];
        for (layer, page, place) in self.places(0) {
            fill(&mut bytes, contents(pattern, place));
            pool.write(layer, page, &bytes)?;
        }
        Ok(())
    }

    fn run(&mut self) -> Result<()> {
        let (here, there, ends) = (self.starter, 1 - self.starter, &self.pairing.ends);
        if let Some(((_, peer), pool)) = ends[here].as_ref().zip(self.pools[here].as_ref()) {
            let pages =
                Pages::new(pool, &self.lists[here], self.name, &self.lists[there]).notify(0);
            if here == 0 { peer.push(&pages) } else { peer.pull(&pages) }?.wait()?;
        }
        match ends[there]
            .as_ref()
            .map(|(agent, _)| next_event(agent, self.pairing.timeout))
            .transpose()?
        {
            None => Ok(()),
            Some(Event::Notified(notification)) => Ok(notification.result?),
            Some(Event::Disconnected { cause, .. }) => Err(cause.into()),
            Some(_) => Err(unexpected()),
        }
    }

    fn count_wrong(&self, pattern: Pattern) -> Result<u64> {
        let Some(pool) = &self.pools[1] else { return Ok(0) };
        let (mut bytes, mut wrong) = (vec![0; self.page_bytes], 0);
        for (layer, page, place) in self.places(1) {
            pool.read(layer, page, &mut bytes)?;
            wrong += differences(&bytes, contents(pattern, place));
        }
        Ok(wrong)
    }
}

/// A send and a receive of the job. The buffer of a rank that looks on is empty.
struct Message<'a, B> {
    name: &'static str,
    world: &'a Communicator,
    buffer: B,
}

impl<B: DerefMut<Target = [u8]>> Case for Message<'_, B> {
    fn name(&self) -> &'static str {
        self.name
    }

    fn prepare(&mut self, pattern: Pattern) -> Result<()> {
        if self.world.rank().is_multiple_of(2) {
            fill(&mut self.buffer, contents(pattern, (self.world.rank() / 2, 0)));
        }
        Ok(())
    }

    fn run(&mut self) -> Result<()> {
        match self.world.rank() {
            _ if self.buffer.is_empty() => {}
            rank if rank % 2 == 0 => self.world.send(&self.buffer[..], rank + 1, 0)?,
            rank => drop(self.world.recv(&mut self.buffer[..], rank - 1, 0)?),
        }
        Ok(())
    }

    fn count_wrong(&self, pattern: Pattern) -> Result<u64> {
        let rank = self.world.rank();
        Ok(if rank % 2 == 1 {
            differences(&self.buffer, contents(pattern, (rank / 2, 0)))
        } else {
            0
        })
    }
}
