//! Starting transfers, and acting on the peer's frames.

use std::sync::Arc;
use std::time::Instant;

use weftlink_engine::{Endpoint, Error, Result};

use super::exchange::OWN_WEIGHT;
use super::{Exchange, Session};
use crate::kv::book::Pools;
use crate::kv::event::MOST_UNREAD;
use crate::kv::plan::Side;
use crate::kv::status::Status;
use crate::kv::store::Store;
use crate::kv::wire::{Frame, Key, Open};
use crate::kv::{Event, Notification};

const MOST_TRANSFERS: usize = 4096;
/// What one end may have started. The other takes twice as much, for it may learn later of an end.
const MOST_WEIGHT: usize = MOST_TRANSFERS * OWN_WEIGHT;

fn too_many() -> String {
    format!(
        "too many transfers with one peer are unfinished: the limit is {MOST_TRANSFERS}, of which \
         every {OWN_WEIGHT} pages take one more; wait for some"
    )
}

impl Session {
    pub(in crate::kv) fn start(
        &mut self,
        endpoint: &mut Endpoint,
        place: (&Arc<Store>, usize),
        open: Open,
    ) -> Result<(Key, Arc<Status>)> {
        let status = Arc::<Status>::default();
        let exchange = Exchange::new(place, open.clone(), Some(status.clone()));
        if self.weights[1] + exchange.weight > MOST_WEIGHT {
            return Err(Error::Argument(too_many()));
        }
        self.last_number += 1;
        let key = Key::ours(self.last_number);
        self.admit(endpoint, key, exchange);
        self.line.tell(endpoint, key, &Frame::Open(open.into()));
        Ok((key, status))
    }

    fn admit(&mut self, endpoint: &Endpoint, key: Key, mut exchange: Exchange) {
        if weftlink_tracing::is_on() {
            exchange.trace_begin(endpoint, self.connection.peer());
        }
        self.weights[usize::from(key.is_ours())] += exchange.weight;
        self.exchanges.insert(key, exchange);
    }

    /// Lets that many layers go, which the transfer has.
    pub(in crate::kv) fn release(&mut self, endpoint: &mut Endpoint, key: Key, layers: usize) {
        let exchange = self.exchanges.get_mut(&key);
        let Some(exchange) = exchange.filter(|it| !it.has_failed && it.released < layers) else {
            return;
        };
        (exchange.released, exchange.active_at) = (layers, Instant::now());
        match exchange.side {
            Side::Source => self.announce(endpoint, key),
            Side::Destination => self.line.tell(endpoint, key, &Frame::Release(layers)),
        }
    }

    /// Queues the layers that a source can send now.
    fn announce(&mut self, endpoint: &mut Endpoint, key: Key) {
        if let Some(it) = self.exchanges.get_mut(&key)
            && it.side == Side::Source
            && it.plan.is_some()
            && it.announced < it.released
        {
            it.announced = it.released;
            self.line.tell(endpoint, key, &Frame::Sending(it.announced));
            self.flows[Side::Source as usize].queue(key, it.announced);
        }
    }

    /// An error ends the connection.
    pub(super) fn on_frame(
        &mut self,
        endpoint: &mut Endpoint,
        pools: &Pools,
        key: Key,
        frame: Frame,
    ) -> Result<()> {
        let name = self.peer.name();
        match (frame, self.exchanges.get_mut(&key)) {
            (Frame::Open(open), None) => self.on_open(endpoint, pools, key, *open),
            (Frame::Hello, _) | (_, None) => {}
            (Frame::Refuse(cause), _) => {
                let error = Error::Argument(format!("{name} refused the transfer: {cause}"));
                self.on_given_up(endpoint, key, error);
            }
            (Frame::GiveUp(cause), _) => {
                self.on_given_up(endpoint, key, Error::abandoned(name, cause))
            }
            (_, Some(it)) if it.has_failed => {}
            (Frame::Accept(layout), Some(it)) if it.plan.is_none() => {
                it.make_plan(&layout).map_err(|cause| Error::peer_lost(name, cause))?;
                self.announce(endpoint, key);
            }
            (Frame::Release(layers), Some(it))
                if !key.is_ours() && it.side == Side::Source && layers <= it.layers =>
            {
                self.release(endpoint, key, layers);
            }
            (Frame::Sending(layers), Some(it))
                if it.side == Side::Destination
                    && it.plan.is_some()
                    && (it.announced + 1..=it.released).contains(&layers) =>
            {
                it.announced = layers;
                self.flows[Side::Destination as usize].queue(key, layers);
            }
            (Frame::Done, Some(it)) if it.side == Side::Source && it.cut == it.layers => {
                it.is_confirmed = true;
                self.finish_if_whole(endpoint, key);
            }
            _ => return Err(Error::peer_lost(name, "it sent a frame out of turn")),
        }
        Ok(())
    }

    fn on_open(&mut self, endpoint: &mut Endpoint, pools: &Pools, key: Key, open: Open) {
        if open.tag.is_some() && self.events.is_full() {
            let cause = format!("its program has {MOST_UNREAD} events unread; have it read them");
            return self.line.tell(endpoint, key, &Frame::GiveUp(cause));
        }
        let (tag, pool, direction) = (open.tag, open.pool.clone(), open.direction);
        match self.judge(pools, open) {
            Ok(exchange) => {
                self.line.tell(endpoint, key, &Frame::Accept(exchange.store.layout.clone()));
                self.admit(endpoint, key, exchange);
            }
            Err(error) => {
                let cause = error.to_string();
                let is_mistake = matches!(error, Error::Argument(_));
                let answer = if is_mistake { Frame::Refuse(cause) } else { Frame::GiveUp(cause) };
                self.line.tell(endpoint, key, &answer);
                if let Some(tag) = tag {
                    let (peer, result) = (self.peer.clone(), Err(error));
                    self.events.add(Event::Notified(Notification {
                        peer,
                        tag,
                        pool,
                        direction,
                        result,
                    }));
                }
            }
        }
    }

    fn judge(&self, pools: &Pools, open: Open) -> Result<Exchange> {
        let name = &open.pool;
        let offered = pools.get(name).ok_or_else(|| {
            Error::Argument(format!("there is no pool named {name:?}; register it first"))
        })?;
        if let Some(tag) = open.tag.filter(|tag| offered.revoked.contains(tag)) {
            return Err(Error::Cancelled(format!("the transfer with the revoked tag {tag}")));
        }
        let (ours, theirs) = (&offered.store.layout, open.layout.clone());
        if open.first_layer.is_none() && open.layers != ours.layers {
            return Err(Error::Argument(format!(
                "pool {name:?} has {} layers, and the other pool {}; say which layers to move",
                ours.layers, open.layers
            )));
        }
        let first_layer = open.first_layer.unwrap_or(0);
        ours.check_layers(first_layer, open.layers, name).map_err(Error::Argument)?;
        ours.check_pages(&open.pages[1], name).map_err(Error::Argument)?;
        let mut exchange = Exchange::new((&offered.store, first_layer), open, None);
        if self.weights[0] + exchange.weight > 2 * MOST_WEIGHT {
            return Err(Error::Argument(too_many()));
        }
        exchange.make_plan(&theirs).map_err(Error::Argument)?;
        Ok(exchange)
    }
}
