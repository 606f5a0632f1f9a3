//! The transfers of a call's bytes: a long argument, and what its handler pulls and pushes.

use weftlink_engine::{Endpoint, Outcome, Ticket};

use super::{Calls, Moving, malformed};
use crate::rpc::wire::{self, Header};
use crate::rpc::{ErrorKind, Result, Span};

impl Calls {
    #[inline(never)]
    pub(super) fn reap(&mut self, endpoint: &mut Endpoint) {
        for index in (0..self.moving.len()).rev() {
            let (key, mut failure) = (self.moving[index], None);
            let entry = &mut self.entries[key];
            entry.tickets.retain(|&(ticket, what)| {
                let Some(outcome) = endpoint.take(ticket) else { return true };
                // If its input has not arrived, that is for the handler to judge.
                failure = failure.take().or(outcome.err().filter(|_| what != Moving::Input));
                false
            });
            if entry.tickets.is_empty() {
                self.moving.swap_remove(index);
            }
            if let Some(cause) = failure.filter(|_| !matches!(entry.result, Some(Err(_)))) {
                entry.result = None;
                let cause = format!("a transfer of its bytes has failed: {cause}");
                self.give_up(endpoint, key, ErrorKind::ConnectionLost, &cause);
            }
            self.wake_if_ready(key);
        }
    }

    /// A call that has been given up lends nothing, and the server will soon hear of that.
    fn lender(&self, id: u32) -> Option<(usize, [Span; 2])> {
        let key = self.window.get(wire::slot_of(id)).filter(|slot| slot.0 == id)?.1?;
        Some((key, self.entries[key].order.lent.as_deref().copied().unwrap_or([Span::EMPTY; 2])))
    }

    #[inline(never)]
    pub(super) fn on_pull(
        &mut self,
        endpoint: &mut Endpoint,
        (id, transfer): (u32, u32),
        mut bytes: Vec<u8>,
    ) -> Result<()> {
        let Some(((key, [input, _]), line)) = self.lender(id).zip(self.line.as_ref()) else {
            return Ok(());
        };
        let part = wire::pop_pair(&mut bytes).and_then(|[offset, len]| input.part(offset, len));
        let part = part.ok_or_else(malformed)?;
        self.spare.keep(bytes);
        // SAFETY: the promise to `start`, and the part lies within the input.
        let posted = unsafe { line.post(endpoint, Header::Pulled { transfer }, part, false) };
        self.on_posted(endpoint, key, posted, Moving::Input);
        Ok(())
    }

    #[inline(never)]
    pub(super) fn on_push(
        &mut self,
        endpoint: &mut Endpoint,
        (id, offset): (u32, u64),
        found: Outcome,
    ) -> Result<()> {
        let Some(connection) = self.line.as_ref().map(|line| line.connection) else {
            return Ok(());
        };
        let Some((key, [_, output])) = self.lender(id) else {
            endpoint.discard_waiting(connection, found.tag);
            return Ok(());
        };
        let part = output.part(offset, found.len as u64).ok_or_else(malformed)?;
        // SAFETY: the promise to `start`, and the part lies within the output.
        let posted = unsafe { endpoint.post_receive_into(connection.selector(None), part) };
        self.on_posted(endpoint, key, posted, Moving::Output);
        Ok(())
    }

    fn on_posted(
        &mut self,
        endpoint: &mut Endpoint,
        key: usize,
        posted: weftlink_engine::Result<Ticket>,
        what: Moving,
    ) {
        match posted {
            Ok(ticket) => self.watch(key, ticket, what),
            // The end of the connection is about to show.
            Err(_) if self.line.as_ref().is_some_and(|it| it.check(endpoint).is_err()) => {
                self.give_up(endpoint, key, ErrorKind::ConnectionLost, "the connection has ended");
            }
            Err(cause) => {
                let cause = format!("the memory that it lends cannot be used: {cause}");
                self.give_up(endpoint, key, ErrorKind::Invalid, &cause);
            }
        }
    }
}
