//! One connection, and the transfers that either end has started on it.
//!
//! The end that starts a transfer sends `Open`, and the other answers `Accept` or `Refuse`. The
//! source announces layers with `Sending`, and their messages follow. The destination ends it with
//! `Done`, or either end with `GiveUp`. A frame or a message for a transfer that has ended here is
//! dropped, so neither end waits for the other in order to forget one.

mod ending;
mod exchange;
mod flow;
mod line;
mod protocol;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use weftlink_engine::{Connection, Endpoint, Error};
use weftlink_transport::unwind;

pub(super) use self::ending::GRACE;
pub(super) use self::exchange::Exchange;
use self::flow::Flow;
use self::line::Line;
use super::book::Pools;
use super::event::Events;
use super::plan::Side;
use super::wire::{FRAME_TAG, Frame, Key};
use super::{Event, Peer};

/// So that one peer's flood leaves time for the others.
const FRAMES_AT_ONCE: usize = 64;

pub(super) struct Session {
    pub(super) connection: Connection,
    pub(super) peer: Peer,
    pub(super) woken: Vec<Waker>,
    events: Arc<Events>,
    timeout: Duration,
    line: Line,
    exchanges: BTreeMap<Key, Exchange>,
    last_number: u64,
    /// The weight of the exchanges that the peer has started, and of ours.
    weights: [usize; 2],
    /// By [`Side`].
    flows: [Flow; 2],
    /// The exchanges that have failed, and whose pages may still be in use.
    endings: Vec<ending::Ending>,
    /// When a message of pages last ended.
    moved_at: Instant,
    closing_since: Option<Instant>,
}

impl Session {
    pub(super) fn new(
        connection: Connection,
        peer: Peer,
        events: Arc<Events>,
        timeout: Duration,
    ) -> Self {
        Self {
            connection,
            line: Line::new(connection, peer.name()),
            peer,
            woken: Vec::new(),
            events,
            timeout,
            exchanges: BTreeMap::new(),
            last_number: 0,
            weights: [0; 2],
            flows: [Side::Source, Side::Destination].map(|side| Flow::new(connection, side)),
            endings: Vec::new(),
            moved_at: Instant::now(),
            closing_since: None,
        }
    }

    pub(super) fn greet(&mut self, endpoint: &mut Endpoint) {
        self.line.tell(endpoint, Key::default(), &Frame::Hello);
    }

    /// Whether only a frame from the peer could give it work.
    pub(super) fn is_idle(&self) -> bool {
        self.exchanges.is_empty() && self.line.is_idle() && !self.is_closing()
    }

    pub(super) fn is_closing(&self) -> bool {
        self.closing_since.is_some()
    }

    /// Returns whether it did anything.
    pub(super) fn advance(&mut self, endpoint: &mut Endpoint, pools: &Pools, now: Instant) -> bool {
        let (mut happened, mut loss) = (false, None);
        for _ in 0..if self.is_closing() { 0 } else { FRAMES_AT_ONCE } {
            let heard = self.line.hear(endpoint).transpose();
            let Some(heard) = heard else { break };
            happened = true;
            loss = heard.and_then(|(key, frame)| self.on_frame(endpoint, pools, key, frame)).err();
            if loss.is_some() {
                break;
            }
        }
        // Before a loss is acted on, for what had arrived whole still counts.
        for side in [Side::Destination, Side::Source] {
            happened |= self.move_pages(endpoint, side, now);
        }
        self.drop_stale_pages(endpoint);
        if let Some(error) = loss.or(self.line.flush(endpoint).err()) {
            self.close(endpoint, error);
        }
        happened | self.settle_endings(endpoint, now)
    }

    fn move_pages(&mut self, endpoint: &mut Endpoint, side: Side, now: Instant) -> bool {
        let mut happened = false;
        while let Some((key, reaped)) =
            self.flows[side as usize].reap(endpoint, &mut self.exchanges)
        {
            (happened, self.moved_at) = (true, now);
            match reaped {
                Ok(()) => self.finish_if_whole(endpoint, key),
                Err(error) => self.on_failed_message(endpoint, key, error),
            }
        }
        match self.flows[side as usize].post(endpoint, &mut self.exchanges) {
            Ok(posted) => happened || posted,
            Err((key, error)) => {
                self.on_failed_message(endpoint, key, error);
                true
            }
        }
    }

    /// Messages of transfers that have ended would keep the peer's credit for ever.
    fn drop_stale_pages(&mut self, endpoint: &mut Endpoint) {
        while endpoint.has_waiting()
            && let Ok(Some(oldest)) = endpoint.probe(self.connection.selector(None))
            && oldest.tag != FRAME_TAG
            && self.exchanges.get(&Key(oldest.tag).at_other_end()).is_none_or(|it| it.has_failed)
        {
            endpoint.discard_waiting(self.connection, oldest.tag);
        }
    }

    /// Fails the transfers that have stood still for the timeout.
    pub(super) fn inspect(&mut self, endpoint: &mut Endpoint, now: Instant) {
        let (name, timeout, moved_at) = (self.peer.name(), self.timeout, self.moved_at);
        let overdue = |(&key, it): (&Key, &Exchange)| {
            // Any other may be waiting behind those that do move.
            let since = if it.is_held() { it.active_at } else { it.active_at.max(moved_at) };
            (!it.has_failed && now.saturating_duration_since(since) > timeout)
                .then(|| (key, it.timed_out(timeout, name)))
        };
        for (key, error) in Vec::from_iter(self.exchanges.iter().filter_map(overdue)) {
            self.give_up(endpoint, key, error);
        }
    }

    /// Starts to end the connection. The first cause is the one that is kept.
    pub(super) fn close(&mut self, endpoint: &mut Endpoint, error: Error) {
        if !self.is_closing() {
            self.closing_since = Some(Instant::now());
            self.fail_all(endpoint, &error, |_| true);
            unwind::contain(|| log::info!("disconnected from {:?}: {error}", self.peer));
            self.peer.0.loss.get_or_init(|| error);
        }
    }

    /// Returns whether the session is over.
    pub(super) fn try_to_hang_up(&mut self, endpoint: &mut Endpoint, now: Instant) -> bool {
        let Some((since, cause)) = self.closing_since.zip(self.peer.0.loss.get()) else {
            return false;
        };
        let is_over =
            self.exchanges.is_empty() && (self.line.has_told_all() || now > since + GRACE);
        if is_over {
            self.line.hang_up(endpoint);
            self.events.add(Event::Disconnected { peer: self.peer.clone(), cause: cause.clone() });
        }
        is_over
    }
}
