//! How a handler pulls from its call's input, and pushes to its output.

use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use weftlink_engine::{Endpoint, Ticket};

use super::sessions::{Sessions, cause_of};
use super::transfers::{Record, failed};
use super::{CallKey, Request};
use crate::rpc::clock::{self, NEVER};
use crate::rpc::hub::Entry;
use crate::rpc::wire::{self, Header};
use crate::rpc::{Error, ErrorKind, Readable, Result, Span, Writable};
use crate::waking::unparker;

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Pull,
    Push,
}

impl Request {
    /// Fills `buffer` from the client's input, from byte `offset` on. On a polling thread this holds
    /// up that thread's other calls, so a server with slow clients uses workers or
    /// [`start_pull`](Self::start_pull).
    ///
    /// # Errors
    /// [`Invalid`](ErrorKind::Invalid) for a range that is not within the input, or why the call has
    /// been given up. Nothing touches the buffer afterwards.
    pub fn pull(&self, offset: usize, buffer: &mut (impl Writable + ?Sized)) -> Result<()> {
        self.start(Direction::Pull, offset, buffer.span_mut(), ()).wait().0
    }

    /// Writes `data` to the client's output, from byte `offset` on. It is there when the client has
    /// the reply.
    ///
    /// # Errors
    /// As for [`pull`](Self::pull).
    pub fn push(&self, offset: usize, data: &(impl Readable + ?Sized)) -> Result<()> {
        self.start(Direction::Push, offset, data.span(), ()).wait().0
    }

    /// Starts what [`pull`](Self::pull) does.
    pub fn start_pull<B: Writable + 'static>(
        &self,
        offset: usize,
        mut buffer: B,
    ) -> Transfer<'_, B> {
        self.start(Direction::Pull, offset, buffer.span_mut(), buffer)
    }

    /// Starts what [`push`](Self::push) does.
    pub fn start_push<B: Readable + 'static>(&self, offset: usize, data: B) -> Transfer<'_, B> {
        self.start(Direction::Push, offset, data.span(), data)
    }

    /// The span must last until the transfer has ended or been dropped, and for ever if it leaks.
    fn start<B>(
        &self,
        direction: Direction,
        offset: usize,
        span: Span,
        buffer: B,
    ) -> Transfer<'_, B> {
        let (name, len) = match direction {
            Direction::Pull => ("input", self.input_bytes()),
            Direction::Push => ("output", self.output_bytes()),
        };
        let state = if offset.checked_add(span.len()).is_none_or(|end| end > len) {
            let cause = format!(
                "{} bytes at offset {offset} lie outside the {len}-byte {name} that the call lends",
                span.len()
            );
            Err(Error::after_running(ErrorKind::Invalid, cause))
        } else {
            let (call, timeout) = (self.arrival.key, self.home.timeout);
            let deadline = self.arrival.deadline.min(clock::after(timeout));
            let expected = (direction == Direction::Pull).then_some(span.len());
            let started = self.with(|endpoint, sessions| {
                // SAFETY: a transfer ends all access to its buffer before it lets go of it.
                let ticket =
                    Some(unsafe { sessions.post(endpoint, call, direction, offset, span) }?);
                let record = Record { call, ticket, expected, deadline, result: None, waker: None };
                endpoint.stir();
                Ok(sessions.transfers.records.insert(record))
            });
            started.flatten()
        };
        Transfer { request: self, state: Some(state), buffer: Some(buffer) }
    }
}

impl Sessions {
    /// # Safety
    /// The span stays valid until the ticket has been taken or cancelled.
    unsafe fn post(
        &mut self,
        endpoint: &mut Endpoint,
        call: CallKey,
        direction: Direction,
        offset: usize,
        span: Span,
    ) -> Result<Ticket> {
        self.transfers.pulls = self.transfers.pulls.wrapping_add(1);
        let (id, offset, transfer) = (call.id, offset as u64, self.transfers.pulls);
        let (None, Some(session)) = (self.ending_of(call, None), self.session_of(call)) else {
            let kind = self.ending_of(call, None).unwrap_or(ErrorKind::ConnectionLost);
            return Err(Error::after_running(kind, cause_of(kind)));
        };
        let line = &mut session.line;
        if direction == Direction::Push {
            let header = Header::Push { id, offset };
            // SAFETY: the caller's promise.
            return unsafe { line.post(endpoint, header, span.whole(), false) }.map_err(failed);
        }
        line.check(endpoint).map_err(failed)?;
        let selector = line.connection.selector(Some(Header::Pulled { transfer }.encode().0));
        // SAFETY: the caller's promise.
        let ticket =
            unsafe { endpoint.post_receive_into(selector, span.whole()) }.map_err(failed)?;
        let mut range = Vec::with_capacity(wire::PAIR_BYTES);
        wire::push_pair(&mut range, [offset, span.len() as u64]);
        line.send(endpoint, Header::Pull { id, transfer }, &mut range);
        self.enlist(call.peer());
        Ok(ticket)
    }
}

/// A pull or a push under way, and its buffer, which comes back with the result.
/// [`wait`](Self::wait) for it, or `.await` it under any executor.
///
/// # Cancel safety
/// Dropping it cancels it. If bytes are moving, that blocks for up to 200 ms.
#[must_use = "a transfer that is dropped is cancelled"]
pub struct Transfer<'a, B> {
    request: &'a Request,
    /// The place of its record, or why it could not start. `None` once it is over.
    state: Option<Result<usize>>,
    buffer: Option<B>,
}

const OVER: &str = "a transfer was used after it had given its result";

impl<B> Transfer<'_, B> {
    /// Blocks until it is over.
    #[must_use = "the transfer may have failed"]
    pub fn wait(mut self) -> (Result<()>, B) {
        let home = &self.request.home;
        if let Some(Ok(index)) = self.state.as_ref().filter(|_| home.entry() == Entry::Direct) {
            // Nobody else polls. The transfer has its own deadline.
            let _ = home.hub.wait(Entry::Direct, NEVER, |endpoint, sessions| {
                sessions.advance(endpoint);
                sessions.transfers.records[*index].result.as_ref().map(drop)
            });
        }
        let waker = unparker();
        loop {
            match Pin::new(&mut self).poll(&mut Context::from_waker(&waker)) {
                Poll::Ready(output) => return output,
                Poll::Pending => std::thread::park(),
            }
        }
    }

    fn result(&self, index: usize, waker: &Waker) -> Poll<Result<()>> {
        self.request.with(|endpoint, Sessions { transfers, woken, .. }| {
            let record = &mut transfers.records[index];
            record.reap(endpoint, woken);
            record.result.clone().map(Poll::Ready).unwrap_or_else(|| {
                woken.replace(&mut record.waker, waker);
                Poll::Pending
            })
        })?
    }

    fn end(&mut self) {
        let Some(Ok(index)) = self.state.take() else { return };
        let stalled = self.request.with(|endpoint, Sessions { transfers, woken, .. }| {
            transfers.remove(endpoint, index, woken)
        });
        if let Ok(Some(ticket)) = stalled {
            self.request.home.hub.end_access(&[ticket]);
        }
    }
}

impl<B> Unpin for Transfer<'_, B> {}

impl<B> Future for Transfer<'_, B> {
    type Output = (Result<()>, B);

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let result = match self.state.clone().expect(OVER) {
            Ok(index) => ready!(self.result(index, context.waker())),
            Err(error) => Err(error),
        };
        self.end();
        Poll::Ready((result, self.buffer.take().expect(OVER)))
    }
}

impl<B> Drop for Transfer<'_, B> {
    fn drop(&mut self) {
        self.end();
    }
}

impl<B> std::fmt::Debug for Transfer<'_, B> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Transfer").finish_non_exhaustive()
    }
}
