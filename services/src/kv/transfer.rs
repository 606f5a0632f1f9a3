//! The handle to a transfer that this end has started.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use weftlink_engine::{Error, Result};

use super::Peer;
use super::status::Status;
use super::wire::Key;

/// A push or a pull under way. [`wait`](Self::wait) for it, or `.await` it under any executor.
///
/// **Its pages here are safe to reuse once it is done**, whether it has succeeded, failed or been
/// cancelled. After a failure the destination's pages hold some mixture of old and new bytes.
///
/// # Cancel safety
/// A dropped transfer runs on. One that still has layers to release is cancelled.
#[must_use = "only its end says that the pages are safe to reuse"]
pub struct Transfer {
    pub(super) peer: Peer,
    pub(super) key: Key,
    pub(super) status: Arc<Status>,
    pub(super) layers: usize,
    pub(super) released: AtomicUsize,
}

impl Transfer {
    fn check_count(&self, count: usize) -> Result<()> {
        if count > self.layers {
            let cause =
                format!("{count} layers are out of range: the transfer has {}", self.layers);
            return Err(Error::Argument(cause));
        }
        self.peer.check_process()
    }

    /// Lets its first `count` layers go, if it is [layer by layer](super::Pages::layer_by_layer).
    /// The kernels that use those layers' pages must have finished.
    ///
    /// # Errors
    /// [`Error::Argument`] if it has fewer. Its own failure shows only at its end.
    pub fn release_layers(&self, count: usize) -> Result<()> {
        self.check_count(count)?;
        if self.released.fetch_max(count, Relaxed) < count {
            self.peer.if_connected(|endpoint, session| session.release(endpoint, self.key, count));
        }
        Ok(())
    }

    /// How many of its first layers this end is done with: a pull's have arrived, and a push's may
    /// be overwritten.
    pub fn layers_done(&self) -> usize {
        self.peer.check_process().map_or(0, |()| self.status.layers_done())
    }

    /// Blocks until [`layers_done`](Self::layers_done) is at least `count`.
    ///
    /// # Errors
    /// [`Error::Argument`] if it has fewer, or its own if it ends before that.
    pub fn wait_for_layers(&self, count: usize) -> Result<()> {
        self.check_count(count)?;
        self.status.wait(count)
    }

    /// Whether it has ended, so that [`wait`](Self::wait) returns at once.
    pub fn is_done(&self) -> bool {
        self.peer.check_process().is_err() || self.status.is_done()
    }

    /// Blocks until it has ended. Success means that every page is at its destination.
    ///
    /// # Errors
    /// [`Error::Argument`] if the peer has refused it, [`Error::Cancelled`], [`Error::Abandoned`],
    /// [`Error::PeerLost`], or [`Error::Timeout`] if nothing has moved for that long.
    pub fn wait(&self) -> Result<()> {
        self.peer.check_process()?;
        self.status.wait(usize::MAX)
    }

    /// Starts to give it up, unless it has ended. It is done within about two seconds, also if the
    /// peer has stalled. The peer may still find that it has succeeded.
    pub fn cancel(&self) {
        let error = Error::Cancelled("the transfer".to_owned());
        self.peer.if_connected(|endpoint, session| session.give_up(endpoint, self.key, error));
    }
}

impl Future for Transfer {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        self.peer.check_process()?;
        self.status.poll(context.waker())
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        if *self.released.get_mut() < self.layers {
            self.cancel();
        }
    }
}

impl std::fmt::Debug for Transfer {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = formatter.debug_struct("Transfer");
        fields.field("peer", &self.peer).field("layers", &self.layers).finish_non_exhaustive()
    }
}
