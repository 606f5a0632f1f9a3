//! Messages from one rank to another.

use bytemuck::Pod;
#[cfg(doc)]
use weftlink_engine::Error;
use weftlink_engine::{Counters, OwnedBuffer, Request, Result, Scope, Source, Status, Tag};
use weftlink_memory::device::{DeviceSlice, DeviceSliceMut};

use super::Communicator;

impl Communicator {
    /// Sends `data` to rank `to`, and returns when `data` may be reused.
    ///
    /// That may be before the message has been received, or only after, so two ranks must not both
    /// send first: use a [`scope`](Self::scope). Messages from one rank that a receive could take
    /// are matched in the order in which they were sent.
    ///
    /// # Errors
    /// [`Error::RankOutOfRange`], [`Error::PeerLost`], [`Error::Abandoned`] or [`Error::Timeout`].
    #[inline]
    pub fn send<T: Pod>(&self, data: &[T], to: usize, tag: u64) -> Result<()> {
        self.channel.send(bytemuck::cast_slice(data), to, tag)
    }

    /// Receives one message into the start of `buffer`. The source and the tag may each be
    /// [`Any`](weftlink_engine::Any).
    ///
    /// # Errors
    /// [`Error::MessageTooLarge`], or as for [`send`](Self::send). A receive from any source fails
    /// when a rank has crashed, or when all the others have finished.
    #[inline]
    pub fn recv<T: Pod>(
        &self,
        buffer: &mut [T],
        source: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<Status> {
        self.channel.recv(bytemuck::cast_slice_mut(buffer), source.into(), tag.into())
    }

    /// A [`send`](Self::send) from device memory. The receiver's may be of any kind.
    ///
    /// # Errors
    /// As for that call, or [`Error::System`] if the GPU fails.
    pub fn send_device<'a, T: Pod>(
        &self,
        data: impl Into<DeviceSlice<'a, T>>,
        to: usize,
        tag: u64,
    ) -> Result<()> {
        self.channel.send_device(data.into(), to, tag)
    }

    /// A [`recv`](Self::recv) into device memory. When it returns, the GPU can see the bytes.
    ///
    /// # Errors
    /// As for that call, or [`Error::System`] if the GPU fails.
    pub fn recv_device<'a, T: Pod>(
        &self,
        buffer: impl Into<DeviceSliceMut<'a, T>>,
        source: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<Status> {
        self.channel.recv_device(buffer.into(), source.into(), tag.into())
    }

    /// Waits for a message and describes it, without receiving it.
    ///
    /// # Errors
    /// [`Error::RankOutOfRange`], [`Error::PeerLost`] or [`Error::Timeout`].
    pub fn probe(&self, source: impl Into<Source>, tag: impl Into<Tag>) -> Result<Status> {
        self.channel.probe(source.into(), tag.into())
    }

    /// Describes a message that is waiting, if there is one.
    ///
    /// # Errors
    /// [`Error::RankOutOfRange`] or [`Error::PeerLost`].
    pub fn try_probe(
        &self,
        source: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<Option<Status>> {
        self.channel.try_probe(source.into(), tag.into())
    }

    /// Starts a [`send`](Self::send). The request gives the buffer back, with any error.
    pub fn start_send<B: OwnedBuffer>(&self, buffer: B, to: usize, tag: u64) -> Request<B> {
        self.channel.start_send(buffer, to, tag)
    }

    /// Starts a [`recv`](Self::recv). The request gives the buffer back, with any error.
    pub fn start_recv<B: OwnedBuffer>(
        &self,
        buffer: B,
        source: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Request<B, Status> {
        self.channel.start_recv(buffer, source.into(), tag.into())
    }

    /// Runs `body`, which can start operations on borrowed slices, and then waits for them all. If
    /// it fails or panics, or one of them fails, the rest are cancelled.
    ///
    /// # Errors
    /// The error of `body`, or else that of the first operation that failed and was not waited for.
    pub fn scope<'env, T>(
        &'env self,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<T>,
    ) -> Result<T> {
        self.channel.scope(body)
    }

    /// What has passed between this process and a rank, and what is waiting. It makes no progress.
    ///
    /// # Errors
    /// [`Error::RankOutOfRange`].
    pub fn counters(&self, rank: usize) -> Result<Counters> {
        let peer = self.channel.peer(rank)?;
        // SAFETY: the endpoint stays in its place.
        unsafe { self.channel.endpoint().with_endpoint(|endpoint| endpoint.counters(peer)) }
    }
}
