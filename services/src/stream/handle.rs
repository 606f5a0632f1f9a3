//! A stream, as a Rust program has it.

use std::io::{self, ErrorKind, Read, Write};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_io::{AsyncRead, AsyncWrite};
use weftlink_engine::{Connection, Endpoint};

use super::hub::{Hub, State};
use super::{Flow, Signals, StreamId};

/// Bytes in order in each direction, on the fastest backend that both ends have.
///
/// It is [`Read`] and [`Write`], and `futures_io`'s [`AsyncRead`] and [`AsyncWrite`], which need no
/// particular runtime and are cancel safe. So is `&Stream`, which lets one thread read while another
/// writes. A write waits while the other end's buffer is full. Dropping it ends both directions.
///
/// | Error | Cause |
/// | --- | --- |
/// | [`ConnectionReset`](ErrorKind::ConnectionReset) | The other end or its link has died. A read first gives the bytes that arrived |
/// | [`BrokenPipe`](ErrorKind::BrokenPipe) | A write after [`finish`](Self::finish), or after the other end was dropped |
/// | [`TimedOut`](ErrorKind::TimedOut) | A blocking call has waited for the [timeout](Self::set_timeout) |
pub struct Stream {
    hub: Arc<Hub>,
    id: StreamId,
    connection: Connection,
    timeout: Option<Duration>,
}

fn reset(flow: &Flow) -> io::Error {
    match &flow.loss {
        Some(loss) => io::Error::new(ErrorKind::ConnectionReset, loss.clone()),
        None => io::Error::new(ErrorKind::ConnectionReset, "the stream was never accepted"),
    }
}

impl Stream {
    pub(super) fn new(hub: Arc<Hub>, id: StreamId, connection: Connection) -> Self {
        Self { hub, id, connection, timeout: None }
    }

    /// Ends this direction only: the other end reads all that was written, and then end of file.
    /// [`AsyncWrite::poll_close`] does the same.
    ///
    /// # Errors
    /// In a forked child.
    pub fn finish(&self) -> io::Result<()> {
        self.hub.call(|endpoint, state| {
            state.mux.say(endpoint, self.id, Signals::FINISH);
            let writers = std::mem::take(&mut state.waiting_for(self.id).writers);
            state.woken.extend(writers);
        })
    }

    /// Bounds the wait of each blocking call. At first there is no bound.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
    }

    fn try_read(
        &self,
        endpoint: &mut Endpoint,
        State { mux, .. }: &mut State,
        buffer: &mut [u8],
    ) -> Option<io::Result<usize>> {
        // SAFETY: it is a slice.
        let count = unsafe { mux.read(endpoint, self.id, buffer) };
        let flow = &mux[self.id];
        if count > 0 || buffer.is_empty() || flow.heard.contains(Signals::FINISH) {
            return Some(Ok(count));
        }
        flow.is_severed().then(|| Err(reset(flow)))
    }

    fn try_write(
        &self,
        endpoint: &mut Endpoint,
        State { mux, .. }: &mut State,
        bytes: &[u8],
    ) -> Option<io::Result<usize>> {
        mux.catch_up(endpoint);
        let flow = &mux[self.id];
        if flow.said.contains(Signals::FINISH) || flow.heard.contains(Signals::CLOSE) {
            return Some(Err(ErrorKind::BrokenPipe.into()));
        }
        if flow.is_severed() {
            return Some(Err(reset(flow)));
        }
        let count = mux.write(endpoint, self.id, bytes);
        (count > 0 || bytes.is_empty()).then_some(Ok(count))
    }

    fn try_flush(&self, endpoint: &mut Endpoint, state: &mut State) -> Option<io::Result<()>> {
        state.mux.catch_up(endpoint);
        let flow = &state.mux[self.id];
        if flow.loss.is_some() {
            return Some(Err(reset(flow)));
        }
        state.mux.is_drained(endpoint).then_some(Ok(()))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _ = self.hub.call(|endpoint, state| {
            state.mux.say(endpoint, self.id, Signals::FINISH | Signals::CLOSE | Signals::GONE);
            state.remove_stream(endpoint, self.id);
            endpoint.hang_up(self.connection);
        });
    }
}

impl std::fmt::Debug for Stream {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Stream").field("timeout", &self.timeout).finish_non_exhaustive()
    }
}

macro_rules! implement_io {
    ($($handle:ty),*) => {$(
        impl Read for $handle {
            fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
                self.hub.block(
                    self.timeout,
                    |endpoint, state| self.try_read(endpoint, state, buffer),
                    |state| &mut state.waiting_for(self.id).readers,
                )
            }
        }

        impl Write for $handle {
            fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
                self.hub.block(
                    self.timeout,
                    |endpoint, state| self.try_write(endpoint, state, bytes),
                    |state| &mut state.waiting_for(self.id).writers,
                )
            }

            /// Waits until what was written would arrive even if this process ended.
            fn flush(&mut self) -> io::Result<()> {
                self.hub.block(
                    self.timeout,
                    |endpoint, state| self.try_flush(endpoint, state),
                    |state| &mut state.flushing,
                )
            }
        }

        impl AsyncRead for $handle {
            fn poll_read(
                self: Pin<&mut Self>,
                context: &mut Context<'_>,
                buffer: &mut [u8],
            ) -> Poll<io::Result<usize>> {
                self.hub.poll(
                    context,
                    |endpoint, state| self.try_read(endpoint, state, buffer),
                    |state| &mut state.waiting_for(self.id).readers,
                )
            }
        }

        impl AsyncWrite for $handle {
            fn poll_write(
                self: Pin<&mut Self>,
                context: &mut Context<'_>,
                bytes: &[u8],
            ) -> Poll<io::Result<usize>> {
                self.hub.poll(
                    context,
                    |endpoint, state| self.try_write(endpoint, state, bytes),
                    |state| &mut state.waiting_for(self.id).writers,
                )
            }

            fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
                self.hub.poll(
                    context,
                    |endpoint, state| self.try_flush(endpoint, state),
                    |state| &mut state.flushing,
                )
            }

            fn poll_close(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
                self.finish()?;
                self.poll_flush(context)
            }
        }
    )*};
}

implement_io!(Stream, &Stream);
