//! The handle to a client.

mod call;
mod calls;
mod core;
mod dial;

use std::borrow::Cow;
use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use weftlink_engine::Endpoint;

pub use self::call::{Call, LendingCall};
use self::calls::{Argument, Calls, Order};
use self::core::{Core, Owner};
use super::clock::{self, Time};
use super::{Error, ErrorKind, Method, Readable, Result, Span, Writable, id_of, method, wire};

/// A thread keeps buffers up to this size between its typed calls.
const LARGEST_KEPT: usize = 64 << 10;

/// Calls one server. Any number of threads and tasks can use it, or clones of it, at once.
///
/// Calls are sent in the order of their start, each at most once. After the connection has ended,
/// the next call makes a new one, and fails as [`NoConnection`](ErrorKind::NoConnection) if it cannot.
///
/// | | Typed | Raw bytes |
/// | --- | --- | --- |
/// | Blocking | [`call`](Self::call) | [`call_raw`](Self::call_raw) |
/// | In flight, or async | [`start`](Self::start) | [`start_raw`](Self::start_raw) |
/// | One-way | [`send`](Self::send) | [`send_raw`](Self::send_raw) |
///
/// The first two rows have `_lending` forms, which pass an input and an output by reference.
#[derive(Clone)]
pub struct Client {
    owner: Arc<Owner>,
    timeout: Time,
}

impl Client {
    /// For the crate that links the backends.
    #[doc(hidden)]
    pub fn connect(
        endpoint: Endpoint,
        server: &str,
        timeout: Duration,
    ) -> weftlink_engine::Result<Self> {
        let client = Self::unconnected(endpoint, (wire::SERVICE, server), timeout);
        let made = client.owner.0.dial(&|| false)?;
        let _ = client.owner.0.with(|endpoint, calls| calls.end_dialling(endpoint, Ok(made)));
        Ok(client)
    }

    pub(crate) fn unconnected(
        endpoint: Endpoint,
        service_and_server: (&'static str, &str),
        timeout: Duration,
    ) -> Self {
        let core = Arc::new(Core::new(endpoint, service_and_server, timeout));
        Self { owner: Arc::new(Owner(core)), timeout: clock::nanoseconds(timeout) }
    }

    /// A handle to the same connection whose calls have this long, from their start. The handler is
    /// told how much is left. The default is `WEFTLINK_TIMEOUT`.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { owner: self.owner.clone(), timeout: clock::nanoseconds(timeout) }
    }

    /// The server's address, as it was given.
    pub fn server(&self) -> &str {
        &self.owner.0.server
    }

    /// The name of the backend that carries its calls, while it has a connection.
    pub fn backend(&self) -> Option<String> {
        self.owner.0.with(|endpoint, calls| calls.backend(endpoint)).ok()?
    }

    /// Calls a method, and blocks until its reply has come.
    ///
    /// # Errors
    /// Any [`ErrorKind`]. The error says whether the handler [may have run](Error::may_have_run).
    #[inline]
    pub fn call<A: Serialize, R: DeserializeOwned>(
        &self,
        method: Method<A, R>,
        argument: &A,
    ) -> Result<R> {
        self.call_typed(method, argument, None)
    }

    /// The same, while the handler may [pull](super::Request::pull) any part of `input` and
    /// [push](super::Request::push) to any part of `output`. Nothing touches them afterwards.
    ///
    /// # Errors
    /// As for [`call`](Self::call). The output may then be partly written.
    pub fn call_lending<A: Serialize, R: DeserializeOwned>(
        &self,
        method: Method<A, R>,
        argument: &A,
        input: &(impl Readable + ?Sized),
        output: &mut (impl Writable + ?Sized),
    ) -> Result<R> {
        self.call_typed(method, argument, Some([input.span(), output.span_mut()]))
    }

    #[inline(always)]
    fn call_typed<A: Serialize, R: DeserializeOwned>(
        &self,
        method: Method<A, R>,
        argument: &A,
        lent: Option<[Span; 2]>,
    ) -> Result<R> {
        let result = with_buffers(|[bytes, reply]| {
            encode(argument, bytes)?;
            let lent = lend(bytes, lent);
            self.run(method.name, Order { lent, ..self.order(method.id, bytes) }, reply)?;
            decode(reply)
        });
        result.map_err(|error| error.of_call(method.name, self.server()))
    }

    /// Calls a method with bytes, which are sent from where they lie. The reply's own buffer takes
    /// the place of `reply`, whose old one is used for a later reply.
    ///
    /// # Errors
    /// As for [`call`](Self::call).
    #[inline]
    pub fn call_raw(&self, method: &str, argument: &[u8], reply: &mut Vec<u8>) -> Result<()> {
        let result = self.run(method, self.order(id_of(method), argument), reply);
        result.map_err(|error| error.of_call(method, self.server()))
    }

    /// [`call_lending`](Self::call_lending), with bytes.
    ///
    /// # Errors
    /// As for that call.
    pub fn call_raw_lending(
        &self,
        method: &str,
        argument: &[u8],
        reply: &mut Vec<u8>,
        input: &(impl Readable + ?Sized),
        output: &mut (impl Writable + ?Sized),
    ) -> Result<()> {
        let mut bytes = argument.to_vec();
        let lent = lend(&mut bytes, Some([input.span(), output.span_mut()]));
        let result = self.run(method, Order { lent, ..self.order(id_of(method), &bytes) }, reply);
        result.map_err(|error| error.of_call(method, self.server()))
    }

    /// Makes a one-way call, and returns once it has been sent. It blocks only while this client has
    /// [too many calls](super::Config::max_calls_per_client) or no connection. The handler runs even
    /// if this client ends first.
    ///
    /// # Errors
    /// Only those that show at this end. Nobody learns of a failure at the server.
    pub fn send<A: Serialize, R>(&self, method: Method<A, R>, argument: &A) -> Result<()> {
        with_buffers(|[bytes, _]| {
            encode(argument, bytes).map_err(|error| error.of_call(method.name, self.server()))?;
            self.send_raw(method.name, bytes)
        })
    }

    /// [`send`](Self::send), with bytes.
    ///
    /// # Errors
    /// As for that call.
    pub fn send_raw(&self, method: &str, argument: &[u8]) -> Result<()> {
        self.exchange((method, self.timeout), argument, None)
    }

    /// A blocking call with its own timeout. With no place for a reply it is one-way.
    #[inline]
    pub(crate) fn exchange(
        &self,
        (method, timeout): (&str, Time),
        argument: &[u8],
        reply: Option<&mut Vec<u8>>,
    ) -> Result<()> {
        let is_one_way = reply.is_none();
        let order = Order { timeout, is_one_way, ..self.order(id_of(method), argument) };
        let result = self.run(method, order, reply.unwrap_or(&mut Vec::new()));
        result.map_err(|error| error.of_call(method, self.server()))
    }

    /// Starts a call, and never blocks.
    pub fn start<A: Serialize, R: DeserializeOwned>(
        &self,
        method: Method<A, R>,
        argument: &A,
    ) -> Call<R> {
        self.start_typed(method, argument, None)
    }

    /// Starts what [`call_lending`](Self::call_lending) does.
    pub fn start_lending<A: Serialize, R: DeserializeOwned, I, O>(
        &self,
        method: Method<A, R>,
        argument: &A,
        input: I,
        mut output: O,
    ) -> LendingCall<R, I, O>
    where
        I: Readable + 'static,
        O: Writable + 'static,
    {
        let call = self.start_typed(method, argument, Some([input.span(), output.span_mut()]));
        LendingCall { call, buffers: Some((input, output)) }
    }

    /// Starts what [`call_raw`](Self::call_raw) does.
    pub fn start_raw(
        &self,
        method: impl Into<Cow<'static, str>>,
        argument: Vec<u8>,
    ) -> Call<Vec<u8>> {
        self.start_with((method.into(), self.timeout), Ok(argument), None, Ok)
    }

    /// Starts what [`call_raw_lending`](Self::call_raw_lending) does.
    pub fn start_raw_lending<I: Readable + 'static, O: Writable + 'static>(
        &self,
        method: impl Into<Cow<'static, str>>,
        argument: Vec<u8>,
        input: I,
        mut output: O,
    ) -> LendingCall<Vec<u8>, I, O> {
        let lent = Some([input.span(), output.span_mut()]);
        let call = self.start_with((method.into(), self.timeout), Ok(argument), lent, Ok);
        LendingCall { call, buffers: Some((input, output)) }
    }

    pub(crate) fn start_within(
        &self,
        (method, timeout): (&'static str, Time),
        argument: Vec<u8>,
    ) -> Call<Vec<u8>> {
        self.start_with((method.into(), timeout), Ok(argument), None, Ok)
    }

    fn start_typed<A: Serialize, R: DeserializeOwned>(
        &self,
        method: Method<A, R>,
        argument: &A,
        lent: Option<[Span; 2]>,
    ) -> Call<R> {
        let mut bytes = Vec::new();
        let argument = encode(argument, &mut bytes).map(|()| bytes);
        self.start_with((method.name.into(), self.timeout), argument, lent, |reply| decode(&reply))
    }

    /// What is lent must last until the call has ended or been dropped, and for ever if it leaks.
    fn start_with<R>(
        &self,
        (name, timeout): (Cow<'static, str>, Time),
        argument: Result<Vec<u8>>,
        lent: Option<[Span; 2]>,
        decode: fn(Vec<u8>) -> Result<R>,
    ) -> Call<R> {
        let state = argument.and_then(|mut bytes| {
            let lent = lend(&mut bytes, lent);
            let order = Order {
                argument: Argument::Owned(bytes),
                lent,
                timeout,
                ..self.order(id_of(&name), &[])
            };
            // SAFETY: the order owns the argument, and a `LendingCall` what is lent.
            self.owner.0.with(|endpoint, calls| unsafe { calls.start(endpoint, &name, order) })
        });
        Call { owner: self.owner.clone(), name, state: Some(state), first_polled: None, decode }
    }

    #[inline(always)]
    fn order(&self, method: u64, argument: &[u8]) -> Order {
        let (argument, timeout) = (Argument::Borrowed(argument), self.timeout);
        Order { method, argument, lent: None, timeout, is_one_way: false }
    }

    /// What the order points to must be borrowed by the caller.
    fn run(&self, name: &str, order: Order, reply: &mut Vec<u8>) -> Result<()> {
        struct CancelOnDrop<'a>(&'a Core, usize);
        impl Drop for CancelOnDrop<'_> {
            fn drop(&mut self) {
                let _ = self.0.cancel(self.1);
            }
        }
        let core = &*self.owner.0;
        // SAFETY: every exit from here takes the call out, and ends all access to its buffers.
        let start = |endpoint: &mut _, calls: &mut Calls| unsafe {
            calls.start_or_finish(endpoint, (name, order), reply)
        };
        let Some(started) = core.with(start)? else { return Ok(()) };
        let unfinished = CancelOnDrop(core, started.0);
        let result = core.finish(started, reply);
        std::mem::forget(unfinished);
        result
    }
}

impl std::fmt::Debug for Client {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Client").field("server", &self.server()).finish_non_exhaustive()
    }
}

#[inline(always)]
fn lend(argument: &mut Vec<u8>, lent: Option<[Span; 2]>) -> Option<Box<[Span; 2]>> {
    wire::push_pair(argument, lent?.map(|span| span.len() as u64));
    lent.map(Box::new)
}

/// Lends this thread's buffers for an argument and a reply.
#[inline(always)]
pub(crate) fn with_buffers<T>(action: impl FnOnce(&mut [Vec<u8>; 2]) -> T) -> T {
    thread_local!(static KEPT: Cell<[Vec<u8>; 2]> = const { Cell::new([Vec::new(), Vec::new()]) });
    // They are gone only while the thread exits.
    let mut buffers = KEPT.try_with(Cell::take).unwrap_or_default();
    let value = action(&mut buffers);
    if buffers.iter().all(|buffer| buffer.capacity() <= LARGEST_KEPT) {
        let _ = KEPT.try_with(|kept| kept.set(buffers));
    }
    value
}

#[inline(always)]
fn encode(argument: &impl Serialize, bytes: &mut Vec<u8>) -> Result<()> {
    method::encode(argument, bytes).map_err(|cause| {
        Error::before_running(ErrorKind::Invalid, format_args!("its argument {cause}"))
    })
}

#[inline(always)]
fn decode<R: DeserializeOwned>(reply: &[u8]) -> Result<R> {
    method::decode(reply).map_err(|cause| {
        Error::after_running(ErrorKind::Invalid, format_args!("its reply {cause}"))
    })
}
