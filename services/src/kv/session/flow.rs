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
    window: VecDeque<Message>,
    bytes: usize,
    parcels: usize,
    runs: Vec<Range<usize>>,
    spare: Vec<Parcel>,
}

pub(super) struct Message {
    pub(super) ticket: Ticket,
    key: Key,
    number: u64,
    layer: usize,
    cut: Cut,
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
        let (announced, window, runs, spare) = Default::default();
        Self { connection, side, announced, window, bytes: 0, parcels: 0, runs, spare }
    }

    /// The exchange has a plan, and that many layers.
    pub(super) fn queue(&mut self, key: Key, layers: usize) {
        self.announced.pop_back_if(|(last, _)| *last == key);
        self.announced.push_back((key, layers));
    }

    /// Takes an exchange out, and gives its messages, which keep their parcels.
    pub(super) fn remove(&mut self, key: Key) -> Vec<Message> {
        self.announced.retain(|(other, _)| *other != key);
        let (removed, kept): (Vec<_>, Vec<_>) = self.window.drain(..).partition(|it| it.key == key);
        self.window.extend(kept);
        removed.iter().for_each(|message| self.count_off(message));
        removed
    }

    fn count_off(&mut self, message: &Message) {
        self.bytes -= message.cut.len;
        self.parcels -= usize::from(message.parcel.is_some());
    }

    /// Returns whether it posted any.
    pub(super) fn post(
        &mut self,
        endpoint: &mut Endpoint,
        exchanges: &mut Exchanges,
    ) -> Result<bool, (Key, Error)> {
        let mut posts = 0;
        while let Some(&(key, layers)) = self.announced.front()
            && posts < POSTS_AT_ONCE
            && self.window.len() < WINDOW_MESSAGES
            && self.bytes < WINDOW_BYTES
            && self.parcels < WINDOW_PARCELS
        {
            match exchanges.get_mut(&key).filter(|exchange| exchange.posted < layers) {
                Some(exchange) => {
                    self.post_next(endpoint, key, exchange).map_err(|it| (key, it))?
                }
                None => drop(self.announced.pop_front()),
            }
            posts += 1;
        }
        Ok(posts > 0)
    }

    fn post_next(&mut self, endpoint: &mut Endpoint, key: Key, it: &mut Exchange) -> Result<()> {
        let (layer, number) = (it.first_layer + it.posted, it.messages);
        let plan = it.plan.as_mut().expect("only an exchange with a plan is queued");
        let cut = plan.next(self.side, &mut self.runs);
        let mut parcel = None;
        let buffer = if let [run] = &self.runs[..] {
            it.store.buffer(layer, run)
        } else {
            let Parcel { bytes, runs } = parcel.insert(self.spare.pop().unwrap_or_default());
            std::mem::swap(runs, &mut self.runs);
            bytes.resize(cut.len, 0);
            if self.side == Side::Source {
                it.store.gather(endpoint, (layer, runs), bytes)?;
            }
            RawBuffer::host(&raw mut bytes[..])
        };
        let connection = self.connection;
        // SAFETY: the message keeps its parcel, and the exchange its store, until the ticket has been
        // taken or forced to end. Others may use the same pages meanwhile, but the engine only
        // copies them, under the lock that every access to a pool holds.
        let ticket = unsafe {
            match self.side {
                Side::Source => {
                    endpoint.check_can_send(connection)?;
                    let envelope = Envelope { stamp: number, ..connection.envelope(key.0) };
                    endpoint.post_send_from(connection.peer(), envelope, buffer, true)
                }
                Side::Destination => {
                    let selector = connection.selector(Some(key.at_other_end().0));
                    endpoint.post_receive_into(selector, buffer)
                }
            }
        }?;
        it.messages += 1;
        it.posted += usize::from(cut.ends_layer);
        self.bytes += cut.len;
        self.parcels += usize::from(parcel.is_some());
        self.window.push_back(Message { ticket, key, number, layer, cut, parcel });
        Ok(())
    }

    /// Takes the oldest message if it has ended, and says whose it was and how that went.
    pub(super) fn reap(
        &mut self,
        endpoint: &mut Endpoint,
        exchanges: &mut Exchanges,
    ) -> Option<(Key, Result<()>)> {
        let outcome = endpoint.take(self.window.front()?.ticket)?;
        let message = self.window.pop_front()?;
        self.count_off(&message);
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
        if self.window.is_empty() && self.announced.is_empty() {
            self.spare.clear();
        }
        Some((message.key, result))
    }
}

impl Message {
    fn unpack(&self, endpoint: &mut Endpoint, exchange: &Exchange, got: Outcome) -> Result<()> {
        if (got.stamp, got.len) != (self.number, self.cut.len) {
            return Err(Error::abandoned(endpoint.name(got.peer), "it has left out some pages"));
        }
        let Some(Parcel { bytes, runs }) = &self.parcel else { return Ok(()) };
        exchange.store.scatter(endpoint, (self.layer, runs), bytes)
    }
}
