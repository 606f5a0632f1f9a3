//! A call, as its handler sees it.

use std::borrow::Cow;
use std::fmt::Display;
use std::marker::PhantomData;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use serde::Serialize;
use weftlink_engine::Endpoint;

use super::poller::Home;
use super::sessions::{Arrival, Sessions, cause_of};
use super::{CallKey, HandlerError};
use crate::rpc::clock::{self, NEVER};
use crate::rpc::hub::Entry;
use crate::rpc::{Error, ErrorKind, Result, method, wire};

/// A call that a handler has been given. It has one reply: later ones are ignored, and with none
/// the call fails.
pub struct Request {
    pub(super) home: Arc<Home>,
    pub(super) arrival: Arrival,
    pub(super) is_open: bool,
    /// It is not the one that its polling thread uses for call after call.
    pub(super) is_deferred: bool,
    reply: Vec<u8>,
}

impl Request {
    pub(super) fn vacant(home: Arc<Home>) -> Self {
        let arrival = Arrival::default();
        Self { home, arrival, is_open: false, is_deferred: false, reply: Vec::new() }
    }

    #[inline(always)]
    pub(super) fn with<T>(
        &self,
        action: impl FnOnce(&mut Endpoint, &mut Sessions) -> T,
    ) -> Result<T> {
        self.home.hub.with(self.home.entry(), action)
    }

    pub(crate) fn key(&self) -> CallKey {
        self.arrival.key
    }

    pub(crate) fn method(&self) -> u64 {
        self.arrival.method
    }

    /// The bytes that came in the message.
    #[inline]
    pub fn argument(&self) -> &[u8] {
        &self.arrival.argument
    }

    /// Takes them, with no copy.
    pub fn take_argument(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.arrival.argument)
    }

    /// How many bytes the client has lent to [`pull`](Self::pull) from.
    pub fn input_bytes(&self) -> usize {
        self.arrival.lent[0] as usize
    }

    /// How many it has lent to [`push`](Self::push) to.
    pub fn output_bytes(&self) -> usize {
        self.arrival.lent[1] as usize
    }

    /// A number above 0 for the connection that it came on, which no other in this process has.
    pub fn client(&self) -> u64 {
        self.arrival.key.client
    }

    /// How long its caller will still wait, as counted from the call's arrival. Give it to
    /// [`with_timeout`](crate::rpc::Client::with_timeout) for the handler's own calls. A timeout of
    /// over three days is [`Duration::MAX`].
    pub fn time_left(&self) -> Duration {
        if self.arrival.deadline == NEVER {
            Duration::MAX
        } else {
            clock::until(self.arrival.deadline)
        }
    }

    /// Whether nobody wants its reply any more: the deadline has passed, the client has cancelled it
    /// or is gone, or the server has stopped.
    pub fn is_cancelled(&self) -> bool {
        self.ending().is_some()
    }

    fn ending(&self) -> Option<ErrorKind> {
        let is_polling = self.home.entry() == Entry::Direct;
        let ending = self.with(|endpoint, sessions| {
            if is_polling {
                endpoint.catch_up();
                sessions.look_at_clock(endpoint);
                sessions.advance(endpoint);
            }
            sessions.ending_of(self.key(), None)
        });
        let is_late = self.time_left().is_zero();
        ending.unwrap_or(Some(ErrorKind::Forked)).or(is_late.then_some(ErrorKind::Timeout))
    }

    /// Ends once it [is cancelled](Self::is_cancelled). Only one task at a time can await this.
    ///
    /// # Cancel safety
    /// Dropping the future changes nothing.
    pub async fn cancelled(&self) {
        std::future::poll_fn(|context| {
            match self.with(|_, sessions| sessions.ending_of(self.key(), Some(context.waker()))) {
                Ok(None) => Poll::Pending,
                _ => Poll::Ready(()),
            }
        })
        .await;
    }

    /// Takes the call with it, to be answered later and from any thread.
    #[must_use = "a request that is dropped fails its call"]
    pub fn defer(&mut self) -> Self {
        let argument = self.take_argument();
        Self {
            home: self.home.clone(),
            arrival: Arrival { argument, ..self.arrival },
            is_open: std::mem::take(&mut self.is_open),
            is_deferred: true,
            reply: Vec::new(),
        }
    }

    /// Replies with bytes, and never blocks. A [`Vec`] is sent with no copy.
    #[inline]
    pub fn reply<'a>(&mut self, bytes: impl Into<Cow<'a, [u8]>>) {
        match bytes.into() {
            Cow::Owned(bytes) => self.reply = bytes,
            Cow::Borrowed(bytes) => bytes.clone_into(&mut self.reply),
        }
        self.send_reply();
    }

    /// Fails the call as [`Failed`](ErrorKind::Failed), with up to 2,048 bytes of text.
    pub fn fail(&mut self, cause: impl Display) {
        self.reject(&Error::after_running(ErrorKind::Failed, cause));
    }

    #[inline]
    pub(super) fn reply_with(&mut self, result: Result<impl Serialize, HandlerError>) {
        match result.map(|value| method::encode(&value, &mut self.reply)) {
            Ok(Ok(())) => self.send_reply(),
            Ok(Err(cause)) => {
                self.reject(&Error::after_running(
                    ErrorKind::Invalid,
                    format!("its reply {cause}"),
                ));
            }
            Err(cause) => self.fail(cause),
        }
    }

    #[inline]
    fn send_reply(&mut self) {
        let (len, limit) = (self.reply.len(), self.home.max_message);
        if len <= limit {
            return self.close(None);
        }
        let cause = format!(
            "its reply has {len} bytes, and the server's limit is {limit}; \
             push it to lent memory, or raise the server's max_message_bytes"
        );
        self.reject(&Error::after_running(ErrorKind::TooLarge, cause));
    }

    #[cold]
    pub(crate) fn reject(&mut self, error: &Error) {
        if self.is_open {
            log::debug!("a call of client {} fails: {error}", self.client());
        }
        let cause = error.cause();
        self.reply = cause[..cause.floor_char_boundary(wire::LONGEST_CAUSE)].into();
        self.close(Some((error.kind(), error.may_have_run())));
    }

    /// For a call that has had to wait. Returns whether it is still wanted.
    pub(super) fn skip_if_cancelled(&mut self) -> bool {
        let Some(kind) = self.ending() else { return true };
        self.reject(&Error::before_running(kind, cause_of(kind)));
        false
    }

    #[cold]
    pub(super) fn reject_as_unanswered(&mut self) {
        self.fail("its handler gave no reply");
    }

    #[inline]
    fn close(&mut self, failure: Option<(ErrorKind, bool)>) {
        if !std::mem::take(&mut self.is_open) {
            return;
        }
        let (entry, key) = (self.home.entry(), self.key());
        // In a forked child the call is the parent's.
        let _ = self.home.hub.with(entry, |endpoint, sessions| {
            sessions.reply(endpoint, key, failure, &mut self.reply);
            if entry == Entry::Asking {
                endpoint.stir();
            }
        });
    }
}

impl Request {
    #[cold]
    pub(super) fn reject_for_panic(&mut self, panic: &dyn std::any::Any) {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("it gave no text");
        let cause = format_args!("its handler panicked: {text}");
        self.reject(&Error::after_running(ErrorKind::Panicked, cause));
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if self.is_open && std::thread::panicking() {
            self.reject(&Error::after_running(ErrorKind::Panicked, "its handler panicked"));
        } else if self.is_open {
            self.reject_as_unanswered();
        }
    }
}

impl std::fmt::Debug for Request {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Request").field("client", &self.client()).finish_non_exhaustive()
    }
}

/// A [`Request`] that is to be answered with an `R`, at any time and from any thread. Dropping it
/// fails the call.
#[derive(Debug)]
#[must_use = "a responder that is dropped fails its call"]
pub struct Responder<R> {
    pub(super) request: Request,
    pub(super) reply: PhantomData<fn(R)>,
}

impl<R: Serialize> Responder<R> {
    /// Answers the call, and never blocks.
    pub fn reply(mut self, result: Result<R, HandlerError>) {
        self.request.reply_with(result);
    }
}

impl<R> std::ops::Deref for Responder<R> {
    type Target = Request;

    fn deref(&self) -> &Request {
        &self.request
    }
}
