//! Calls that are under way.

use std::borrow::Cow;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use super::core::Owner;
use crate::rpc::Result;
use crate::rpc::clock::{self, Time};

/// For this long a future asks to be polled again at once, since a thread's help would be slower.
const POLL_AGAIN_FOR: Time = 200_000;

/// A call under way. [`wait`](Self::wait) for it, or `.await` it under any executor. It advances
/// while any of its client's calls is waited for or awaited.
///
/// # Cancel safety
/// Dropping it cancels the call: the server skips it, or tells its handler.
#[must_use = "a call that is dropped is cancelled"]
pub struct Call<R> {
    pub(super) owner: Arc<Owner>,
    pub(super) name: Cow<'static, str>,
    /// Its key and its deadline, or why it could not start. `None` once the result has been given.
    pub(super) state: Option<Result<(usize, Time)>>,
    pub(super) first_polled: Option<Time>,
    pub(super) decode: fn(Vec<u8>) -> Result<R>,
}

const OVER: &str = "a call was used after it had given its result";

impl<R> Call<R> {
    /// Blocks until the reply has come, or the deadline.
    ///
    /// # Errors
    /// The call's own.
    pub fn wait(mut self) -> Result<R> {
        let mut reply = Vec::new();
        let started = self.state.clone().expect(OVER);
        let result = started.and_then(|started| self.owner.0.finish(started, &mut reply));
        self.state = None;
        self.conclude(result.map(|()| reply))
    }

    /// Gives the call up, unless its reply has been read.
    ///
    /// # Errors
    /// [`Cancelled`](crate::rpc::ErrorKind::Cancelled), which says whether it may have run, or the
    /// call's own.
    pub fn cancel(mut self) -> Result<R> {
        let started = self.state.take().expect(OVER);
        self.conclude(started.and_then(|(key, _)| self.owner.0.cancel(key)))
    }

    fn conclude(&self, result: Result<Vec<u8>>) -> Result<R> {
        let result = result.and_then(self.decode);
        result.map_err(|error| error.of_call(&self.name, &self.owner.0.server))
    }
}

impl<R> Future for Call<R> {
    type Output = Result<R>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<R>> {
        let this = &mut *self;
        let result = match this.state.clone().expect(OVER) {
            Err(error) => Err(error),
            Ok(started) => {
                let (core, mut is_slow) = (&this.owner.0, false);
                let tested = core.test(started, |endpoint, calls| {
                    let now = clock::now();
                    is_slow = now > *this.first_polled.get_or_insert(now) + POLL_AGAIN_FOR;
                    if is_slow {
                        calls.wake_when_ready(started.0, context.waker());
                        endpoint.stir();
                    }
                });
                let Some(result) = tested else {
                    if !(is_slow && core.drive()) {
                        context.waker().wake_by_ref();
                    }
                    return Poll::Pending;
                };
                result
            }
        };
        this.state = None;
        Poll::Ready(this.conclude(result))
    }
}

impl<R> Drop for Call<R> {
    fn drop(&mut self) {
        if let Some(Ok((key, _))) = self.state {
            let _ = self.owner.0.cancel(key);
        }
    }
}

impl<R> std::fmt::Debug for Call<R> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_tuple("Call").field(&self.name).finish()
    }
}

/// A [`Call`] that owns the input and the output that it lends. They come back with its result.
///
/// # Cancel safety
/// Dropping it cancels the call. If a transfer is under way, that blocks for up to 200 ms.
#[must_use = "a call that is dropped is cancelled"]
#[derive(Debug)]
pub struct LendingCall<R, I, O> {
    // First, so that all access has ended before the buffers are freed.
    pub(super) call: Call<R>,
    pub(super) buffers: Option<(I, O)>,
}

impl<R, I, O> LendingCall<R, I, O> {
    /// Blocks until the reply has come, or the deadline.
    #[must_use = "the call may have failed"]
    pub fn wait(self) -> (Result<R>, I, O) {
        let result = self.call.wait();
        let (input, output) = self.buffers.expect(OVER);
        (result, input, output)
    }

    /// As [`Call::cancel`].
    pub fn cancel(self) -> (Result<R>, I, O) {
        let result = self.call.cancel();
        let (input, output) = self.buffers.expect(OVER);
        (result, input, output)
    }
}

impl<R, I, O> Unpin for LendingCall<R, I, O> {}

impl<R, I, O> Future for LendingCall<R, I, O> {
    type Output = (Result<R>, I, O);

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let result = ready!(Pin::new(&mut self.call).poll(context));
        let (input, output) = self.buffers.take().expect(OVER);
        Poll::Ready((result, input, output))
    }
}
