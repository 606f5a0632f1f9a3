//! The messages that carry pages one way on a connection.
//!
//! Both ends post them in the order of the source's announcements, a window at a time. So memory
//! and the engine's queues stay short however many transfers are open.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use weftlink_engine::{Connection, Endpoint, Envelope, Error, Outcome, RawBuffer, Result, Ticket};

use super::Exchange;
use crate::kv::plan::{Cut, Side};
use crate::kv::wire::Key;

const WINDOW_MESSAGES: usize = 64;
const WINDOW_BYTES: usize = 16 << 20;
/// Few enough to stay in the cache.
const WINDOW_PARCELS: usize = 4;
/// A send may copy as it is posted, and the lock is held meanwhile.
const POSTS_AT_ONCE: usize = 16;

type Exchanges = BTreeMap<Key, Exchange>;

pub(super) struct Flow {
    connection: Connection,
    side: Side,
    /// Each exchange, and the count of layers up to which it is to be posted.
    announced: VecDeque<(Key, usize)>,
    /// The window: first those that the engine has, and then those that it is to get.
    posted: VecDeque<(Ticket, Message)>,
    prepared: VecDeque<Message>,
    bytes: usize,
    parcels: usize,
    runs: Vec<Range<usize>>,
    spare: Vec<Parcel>,
}

pub(super) struct Message {
    key: Key,
    number: u64,
    layer: usize,
    cut: Cut,
    /// Its place in the layer, unless it has a parcel.
    run: Range<usize>,
    parcel: Option<Parcel>,
}

/// The bytes of a message that is not one run at this end.
#[derive(Default)]
struct Parcel {
    bytes: Vec<u8>,
    runs: Vec<Range<usize>>,
}

impl Flow {
    pub(super) fn new(connection: Connection, side: Side) -> Self {
        let (announced, posted, prepared, runs, spare) = Default::default();
        Self { connection, side, announced, posted, prepared, bytes: 0, parcels: 0, runs, spare }
    }

    /// The exchange has a plan, and that many layers.
    pub(super) fn queue(&mut self, key: Key, layers: usize) {
        self.announced.pop_back_if(|(last, _)| *last == key);
        self.announced.push_back((key, layers));
    }

    /// Takes an exchange out, and gives its posted messages, which keep their parcels.
    pub(super) fn remove(&mut self, key: Key) -> Vec<(Ticket, Message)> {
        self.announced.retain(|(other, _)| *other != key);
        self.prepared.retain(|message| message.key != key);
        let (removed, kept): (Vec<_>, Vec<_>) =
            self.posted.drain(..).partition(|(_, message)| message.key == key);
        self.posted.extend(kept);
        let left = || self.prepared.iter().chain(self.posted.iter().map(|(_, message)| message));
        self.bytes = left().map(|message| message.cut.len).sum();
        self.parcels = left().filter(|message| message.parcel.is_some()).count();
        removed
    }

    /// Returns whether it got any further.
    pub(super) fn post(
        &mut self,
        endpoint: &mut Endpoint,
        exchanges: &mut Exchanges,
    ) -> Result<bool, (Key, Error)> {
        let mut happened = false;
        while let Some(&(key, layers)) = self.announced.front()
            && self.prepared.len() < POSTS_AT_ONCE
            && self.prepared.len() + self.posted.len() < WINDOW_MESSAGES
            && self.bytes < WINDOW_BYTES
            && self.parcels < WINDOW_PARCELS
        {
            match exchanges.get_mut(&key).filter(|exchange| exchange.cut < layers) {
                Some(exchange) => self.prepare(endpoint, key, exchange).map_err(|it| (key, it))?,
                None => drop(self.announced.pop_front()),
            }
            happened = true;
        }
        while let Some(key) = self.prepared.front().map(|message| message.key) {
            let (count, ticket) = self.post_first(endpoint, exchanges).map_err(|it| (key, it))?;
            if count == 0 {
                break;
            }
            self.posted.extend(self.prepared.drain(..count).map(|message| (ticket, message)));
            happened = true;
        }
        Ok(happened)
    }

    fn prepare(&mut self, endpoint: &mut Endpoint, key: Key, it: &mut Exchange) -> Result<()> {
        let (layer, number) = (it.first_layer + it.cut, it.messages);
        let plan = it.plan.as_mut().expect("only an exchange with a plan is queued");
        let cut = plan.next(self.side, &mut self.runs);
        let (run, mut parcel) = (self.runs.first().cloned().unwrap_or_default(), None);
        if self.runs.len() > 1 {
            let Parcel { bytes, runs } = parcel.insert(self.spare.pop().unwrap_or_default());
            std::mem::swap(runs, &mut self.runs);
            bytes.resize(cut.len, 0);
            if self.side == Side::Source {
                it.store.gather(endpoint, (layer, runs), bytes)?;
            }
        }
        it.messages += 1;
        it.cut += usize::from(cut.ends_layer);
        self.bytes += cut.len;
        self.parcels += usize::from(parcel.is_some());
        self.prepared.push_back(Message { key, number, layer, cut, run, parcel });
        Ok(())
    }

    /// Gives how many of the prepared messages it has posted, and their ticket. There is one or more.
    fn post_first(
        &mut self,
        endpoint: &mut Endpoint,
        exchanges: &Exchanges,
    ) -> Result<(usize, Ticket)> {
        let (connection, key) = (self.connection, self.prepared[0].key);
        let describe = |message: &mut Message| {
            let envelope = Envelope { stamp: message.number, ..connection.envelope(message.key.0) };
            (envelope, message.buffer(&exchanges[&message.key]))
        };
        // SAFETY: the message keeps its parcel, and the exchange its store, until the ticket has been
        // taken or forced to end. Others may use the same pages meanwhile, but the engine only
        // copies them, under the lock that every access to a pool holds.
        let ticket = unsafe {
            if self.side == Side::Destination {
                let selector = connection.selector(Some(key.at_other_end().0));
                endpoint.post_receive_into(selector, describe(&mut self.prepared[0]).1)?
            } else {
                endpoint.check_can_send(connection)?;
                let all = self.prepared.iter_mut().map(describe);
                if let Some(sent) = endpoint.send_several(connection.peer(), all) {
                    return Ok((sent, Ticket::DONE));
                }
                let (envelope, buffer) = describe(&mut self.prepared[0]);
                endpoint.post_send_from(connection.peer(), envelope, buffer, true)?
            }
        };
        Ok((1, ticket))
    }

    /// Takes the oldest message if it has ended, and says whose it was and how that went.
    pub(super) fn reap(
        &mut self,
        endpoint: &mut Endpoint,
        exchanges: &mut Exchanges,
    ) -> Option<(Key, Result<()>)> {
        let outcome = endpoint.take(self.posted.front()?.0)?;
        let (_, message) = self.posted.pop_front()?;
        self.bytes -= message.cut.len;
        self.parcels -= usize::from(message.parcel.is_some());
        let exchange = exchanges.get_mut(&message.key)?;
        let result = match self.side {
            // The peer may have left before the engine heard that it had this one.
            Side::Source if exchange.is_confirmed => Ok(()),
            Side::Source => outcome.map(drop),
            Side::Destination => outcome.and_then(|got| message.unpack(endpoint, exchange, got)),
        };
        if result.is_ok() && message.cut.ends_layer {
            exchange.finish_layer();
        }
        self.spare.extend(message.parcel);
        if self.bytes == 0 && self.announced.is_empty() {
            self.spare.clear();
        }
        Some((message.key, result))
    }
}

impl Message {
    fn buffer(&mut self, exchange: &Exchange) -> RawBuffer {
        match &mut self.parcel {
            Some(Parcel { bytes, .. }) => {
                RawBuffer::host(std::ptr::slice_from_raw_parts_mut(bytes.as_mut_ptr(), bytes.len()))
            }
            None => exchange.store.buffer(self.layer, &self.run),
        }
    }

    fn unpack(&self, endpoint: &mut Endpoint, exchange: &Exchange, got: Outcome) -> Result<()> {
        if (got.stamp, got.len) != (self.number, self.cut.len) {
            return Err(Error::abandoned(endpoint.name(got.peer), "it has left out some pages"));
        }
        let Some(Parcel { bytes, runs }) = &self.parcel else { return Ok(()) };
        exchange.store.scatter(endpoint, (self.layer, runs), bytes)
    }
}
