//! How transfers end. The program hears of an end only once nothing touches the pages.

use std::time::{Duration, Instant};

use weftlink_engine::{Endpoint, Error, Result, Ticket};

use super::flow::Message;
use super::{Exchange, Session};
use crate::kv::plan::Side;
use crate::kv::wire::{Frame, Key};
use crate::kv::{Event, Notification};

/// How long messages get to stop by themselves, before their link is closed if that is needed.
pub(in crate::kv) const GRACE: Duration = Duration::from_secs(2);
/// The same, once a timeout has shown that the peer is stalled.
const SHORT_GRACE: Duration = Duration::from_millis(200);

pub(super) struct Ending {
    key: Key,
    error: Error,
    /// The peer has withdrawn a message, and its frame with the reason is still to come.
    awaits_cause: bool,
    messages: Vec<(Ticket, Message)>,
    deadline: Instant,
}

impl Session {
    pub(super) fn finish_if_whole(&mut self, endpoint: &mut Endpoint, key: Key) {
        match self.exchanges.get(&key).filter(|it| it.done == it.layers) {
            Some(it) if it.side == Side::Destination => self.line.tell(endpoint, key, &Frame::Done),
            Some(it) if it.is_confirmed => {}
            _ => return,
        }
        self.finish(endpoint, key, Ok(()));
    }

    /// None of the exchange's messages is left.
    fn finish(&mut self, endpoint: &Endpoint, key: Key, result: Result<()>) {
        let Some(exchange) = self.exchanges.remove(&key) else { return };
        self.weights[usize::from(key.is_ours())] -= exchange.weight;
        exchange.trace_end(endpoint, self.connection.peer(), result.is_err());
        if let Some(status) = &exchange.status {
            self.woken.extend(status.finish(result));
        } else if let Some(tag) = exchange.notice_tag() {
            let (peer, pool) = (self.peer.clone(), exchange.store.name.clone());
            let direction = exchange.direction;
            self.events.add(Event::Notified(Notification { peer, tag, pool, direction, result }));
        }
    }

    /// Withdraws an exchange's messages, unless it has failed already.
    fn fail(&mut self, endpoint: &mut Endpoint, key: Key, error: Error) -> Option<&mut Ending> {
        let exchange = self.exchanges.get_mut(&key).filter(|it| !it.has_failed)?;
        exchange.has_failed = true;
        let messages = self.flows[exchange.side as usize].remove(key);
        messages.iter().for_each(|(ticket, _)| endpoint.withdraw(*ticket));
        let grace = if matches!(error, Error::Timeout { .. }) { SHORT_GRACE } else { GRACE };
        let deadline = Instant::now() + grace;
        self.endings.push(Ending { key, error, awaits_cause: false, messages, deadline });
        self.endings.last_mut()
    }

    /// Fails a transfer, and tells the peer why.
    pub(in crate::kv) fn give_up(&mut self, endpoint: &mut Endpoint, key: Key, error: Error) {
        let cause = match &error {
            // Its own words would have the peer read that it is gone itself.
            Error::PeerLost { .. } => "it has closed the connection".to_owned(),
            error => error.to_string(),
        };
        if self.fail(endpoint, key, error).is_some() {
            self.line.tell(endpoint, key, &Frame::GiveUp(cause));
        }
    }

    /// Gives up the transfers that are meant. Returns how many of them have yet to end.
    pub(in crate::kv) fn fail_all(
        &mut self,
        endpoint: &mut Endpoint,
        error: &Error,
        is_meant: impl Fn(&Exchange) -> bool,
    ) -> usize {
        let meant = self.exchanges.iter().filter(|(_, exchange)| is_meant(exchange));
        let keys = Vec::from_iter(meant.map(|(&key, _)| key));
        keys.iter().for_each(|&key| self.give_up(endpoint, key, error.clone()));
        keys.len()
    }

    pub(super) fn on_failed_message(&mut self, endpoint: &mut Endpoint, key: Key, error: Error) {
        let awaits_cause = matches!(error, Error::Abandoned { .. });
        self.give_up(endpoint, key, error);
        if let Some(ending) = self.endings.last_mut().filter(|ending| ending.key == key) {
            ending.awaits_cause = awaits_cause;
        }
    }

    pub(super) fn on_given_up(&mut self, endpoint: &mut Endpoint, key: Key, error: Error) {
        match self.endings.iter_mut().find(|it| it.key == key && it.awaits_cause) {
            Some(ending) => (ending.error, ending.awaits_cause) = (error, false),
            None => drop(self.fail(endpoint, key, error)),
        }
    }

    /// Returns whether any has ended.
    pub(super) fn settle_endings(&mut self, endpoint: &mut Endpoint, now: Instant) -> bool {
        let can_hear = !self.is_closing();
        let is_over = |ending: &mut Ending| {
            ending.messages.retain(|(ticket, _)| endpoint.take(*ticket).is_none());
            if now < ending.deadline {
                return ending.messages.is_empty() && !(ending.awaits_cause && can_hear);
            }
            ending.messages.iter().for_each(|(ticket, _)| endpoint.force_end(*ticket));
            true
        };
        let over = Vec::from_iter(self.endings.extract_if(.., is_over));
        let happened = !over.is_empty();
        over.into_iter().for_each(|it| self.finish(endpoint, it.key, Err(it.error)));
        happened
    }
}
