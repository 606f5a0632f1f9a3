//! Non-blocking calls on borrowed slices.

use std::cell::RefCell;
use std::marker::PhantomData;

use bytemuck::Pod;
use smallvec::SmallVec;
use weftlink_memory::device::{DeviceSlice, DeviceSliceMut, Gpu};

use crate::channel::raw_bytes;
use crate::{
    Channel, Outcome, RawBuffer, Result, SharedEndpoint, Source, Status, Tag, Ticket, Window,
};

/// Starts operations on slices that outlive it. As with [`std::thread::scope`], they have all
/// ended when the scope does, whatever became of their requests.
pub struct Scope<'scope, 'env: 'scope> {
    channel: &'env Channel,
    /// Each operation, and `Ticket::DONE` in place of one that has been waited for.
    started: RefCell<SmallVec<[(&'env SharedEndpoint, Ticket); 16]>>,
    lifetimes: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

/// An operation of a [`Scope`]. If it is not waited for, the scope does that at its end.
pub struct ScopedRequest<'scope, 'env> {
    scope: &'scope Scope<'scope, 'env>,
    index: Option<usize>,
}

/// Marks a scoped operation whose buffer lies in host memory.
#[derive(Debug)]
pub enum InHost {}

/// Marks a scoped operation whose buffer lies in device memory.
#[derive(Debug)]
pub enum InDevice {}

/// A receive or a get of a [`Scope`], which gives its buffer back when it is waited for.
///
/// `Memory` says where that lies: [`InHost`] or [`InDevice`].
pub struct ScopedReceive<'scope, 'env, T, Memory = InHost> {
    request: ScopedRequest<'scope, 'env>,
    buffer: *mut [T],
    gpu: Option<Gpu>,
    /// The status of a get. A receive learns its own.
    known: Option<Status>,
    memory: PhantomData<Memory>,
}

impl<'scope, 'env> Scope<'scope, 'env> {
    pub(crate) fn run<T>(
        channel: &'env Channel,
        body: impl for<'any> FnOnce(&'any Scope<'any, 'env>) -> Result<T>,
    ) -> Result<T> {
        /// Runs on success, error and panic alike. The body cannot reach it, so cannot forget it.
        struct CancelTheRest<'a, 'env>(&'a RefCell<SmallVec<[(&'env SharedEndpoint, Ticket); 16]>>);
        impl Drop for CancelTheRest<'_, '_> {
            fn drop(&mut self) {
                let mut started = self.0.borrow_mut();
                started.retain(|(_, ticket)| *ticket != Ticket::DONE);
                for group in started.chunk_by(|a, b| std::ptr::eq(a.0, b.0)) {
                    group[0].0.cancel(&group.iter().map(|(_, ticket)| *ticket).collect::<Vec<_>>());
                }
            }
        }
        let scope = Scope { channel, started: RefCell::default(), lifetimes: PhantomData };
        let _cancel = CancelTheRest(&scope.started);
        let value = body(&scope)?;
        let count = scope.started.borrow().len();
        (0..count).try_for_each(|index| scope.wait(index).map(drop))?;
        Ok(value)
    }

    fn track(
        &'scope self,
        endpoint: &'env SharedEndpoint,
        ticket: Ticket,
    ) -> ScopedRequest<'scope, 'env> {
        let mut started = self.started.borrow_mut();
        // A scope that waits as it goes does not grow.
        while started.last().is_some_and(|(_, ticket)| *ticket == Ticket::DONE) {
            started.pop();
        }
        let index = (ticket != Ticket::DONE).then(|| {
            started.push((endpoint, ticket));
            started.len() - 1
        });
        ScopedRequest { scope: self, index }
    }

    /// Takes charge of an operation that has been started on memory which is lent for `'scope`.
    ///
    /// # Safety
    /// The ticket is of this endpoint, and is used nowhere else.
    #[doc(hidden)]
    pub unsafe fn adopt(
        &'scope self,
        endpoint: &'env SharedEndpoint,
        ticket: Ticket,
    ) -> ScopedRequest<'scope, 'env> {
        self.track(endpoint, ticket)
    }

    fn wait(&self, index: usize) -> Result<Outcome> {
        let (endpoint, ticket) = self.started.borrow()[index];
        let outcome = endpoint.wait(ticket);
        self.started.borrow_mut()[index].1 = Ticket::DONE;
        outcome
    }

    /// Starts to send `data` to rank `to`.
    ///
    /// # Errors
    /// A rank that is out of range, or known to be gone.
    pub fn send<T: Pod>(
        &'scope self,
        data: &'scope [T],
        to: usize,
        tag: u64,
    ) -> Result<ScopedRequest<'scope, 'env>> {
        // SAFETY: the slice is borrowed until the scope has ended the operation.
        let ticket =
            unsafe { self.channel.post_send(bytemuck::cast_slice::<T, u8>(data), to, tag, true) }?;
        Ok(self.track(self.channel.endpoint(), ticket))
    }

    /// Starts to receive into `buffer`.
    ///
    /// # Errors
    /// A rank that is out of range, or known to be gone.
    pub fn recv<T: Pod>(
        &'scope self,
        buffer: &'scope mut [T],
        source: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<ScopedReceive<'scope, 'env, T>> {
        let (source, tag, buffer) = (source.into(), tag.into(), &raw mut *buffer);
        // SAFETY: the slice is borrowed until the scope has ended the operation.
        let ticket = unsafe { self.channel.post_recv(raw_bytes(&mut *buffer), source, tag) }?;
        Ok(ScopedReceive::new(self.track(self.channel.endpoint(), ticket), (buffer, None), None))
    }

    /// Starts a [`Window::put`].
    ///
    /// # Errors
    /// As for that call.
    pub fn put<T: Pod>(
        &'scope self,
        window: &'env Window,
        data: &'scope [T],
        rank: usize,
        offset: usize,
    ) -> Result<ScopedRequest<'scope, 'env>> {
        let data = RawBuffer::host(bytemuck::cast_slice::<T, u8>(data));
        // SAFETY: the slice is borrowed until the scope has ended the operation.
        let ticket = unsafe { window.post_put(data, rank, offset) }?;
        Ok(self.track(window.endpoint(), ticket))
    }

    /// Starts a [`Window::get`].
    ///
    /// # Errors
    /// As for that call.
    pub fn get<T: Pod>(
        &'scope self,
        window: &'env Window,
        buffer: &'scope mut [T],
        rank: usize,
        offset: usize,
    ) -> Result<ScopedReceive<'scope, 'env, T>> {
        let known = Some(Status { source: rank, tag: 0, bytes: size_of_val(buffer) });
        let buffer = &raw mut *buffer;
        // SAFETY: the slice is borrowed until the scope has ended the operation.
        let ticket =
            unsafe { window.post_get(RawBuffer::host(raw_bytes(&mut *buffer)), rank, offset) }?;
        Ok(ScopedReceive::new(self.track(window.endpoint(), ticket), (buffer, None), known))
    }
}

/// The same calls on device memory.
impl<'scope, 'env> Scope<'scope, 'env> {
    /// A [`send`](Self::send) from device memory.
    ///
    /// # Errors
    /// As for that call.
    pub fn send_device<T: Pod>(
        &'scope self,
        data: impl Into<DeviceSlice<'scope, T>>,
        to: usize,
        tag: u64,
    ) -> Result<ScopedRequest<'scope, 'env>> {
        // SAFETY: the memory is borrowed until the scope has ended the operation.
        let ticket = unsafe { self.channel.post_send_from(data.into().into(), to, tag, true) }?;
        Ok(self.track(self.channel.endpoint(), ticket))
    }

    /// A [`recv`](Self::recv) into device memory.
    ///
    /// # Errors
    /// As for that call.
    pub fn recv_device<T: Pod>(
        &'scope self,
        buffer: impl Into<DeviceSliceMut<'scope, T>>,
        source: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<ScopedReceive<'scope, 'env, T, InDevice>> {
        let (mut buffer, source, tag) = (buffer.into(), source.into(), tag.into());
        // SAFETY: the memory is borrowed until the scope has ended the operation.
        let ticket = unsafe { self.channel.post_recv_into((&mut buffer).into(), source, tag) }?;
        let request = self.track(self.channel.endpoint(), ticket);
        Ok(ScopedReceive::new(request, place_of(buffer), None))
    }

    /// Starts a [`Window::put_device`].
    ///
    /// # Errors
    /// As for that call.
    pub fn put_device<T: Pod>(
        &'scope self,
        window: &'env Window,
        data: impl Into<DeviceSlice<'scope, T>>,
        rank: usize,
        offset: usize,
    ) -> Result<ScopedRequest<'scope, 'env>> {
        // SAFETY: the memory is borrowed until the scope has ended the operation.
        let ticket = unsafe { window.post_put(data.into().into(), rank, offset) }?;
        Ok(self.track(window.endpoint(), ticket))
    }

    /// Starts a [`Window::get_device`].
    ///
    /// # Errors
    /// As for that call.
    pub fn get_device<T: Pod>(
        &'scope self,
        window: &'env Window,
        buffer: impl Into<DeviceSliceMut<'scope, T>>,
        rank: usize,
        offset: usize,
    ) -> Result<ScopedReceive<'scope, 'env, T, InDevice>> {
        let mut buffer = buffer.into();
        let known = Some(Status { source: rank, tag: 0, bytes: buffer.len() * size_of::<T>() });
        // SAFETY: the memory is borrowed until the scope has ended the operation.
        let ticket = unsafe { window.post_get((&mut buffer).into(), rank, offset) }?;
        Ok(ScopedReceive::new(self.track(window.endpoint(), ticket), place_of(buffer), known))
    }
}

impl ScopedRequest<'_, '_> {
    /// Blocks until the operation has ended.
    ///
    /// # Errors
    /// As for the blocking form of the call.
    pub fn wait(self) -> Result<()> {
        self.outcome().map(drop)
    }

    fn outcome(&self) -> Result<Outcome> {
        self.index.map_or(Ok(Outcome::default()), |index| self.scope.wait(index))
    }
}

fn place_of<T: Pod>(mut buffer: DeviceSliceMut<'_, T>) -> (*mut [T], Option<Gpu>) {
    (std::ptr::slice_from_raw_parts_mut(buffer.as_mut_ptr(), buffer.len()), Some(buffer.gpu()))
}

impl<'scope, 'env, T, Memory> ScopedReceive<'scope, 'env, T, Memory> {
    #[inline(always)]
    fn new(
        request: ScopedRequest<'scope, 'env>,
        (buffer, gpu): (*mut [T], Option<Gpu>),
        known: Option<Status>,
    ) -> Self {
        Self { request, buffer, gpu, known, memory: PhantomData }
    }

    #[inline(always)]
    fn status(&self) -> Result<Status> {
        let outcome = self.request.outcome()?;
        Ok(self.known.unwrap_or_else(|| self.request.scope.channel.status(outcome)))
    }
}

impl<'scope, T> ScopedReceive<'scope, '_, T> {
    /// Blocks until the data is there, and gives the whole buffer back.
    ///
    /// # Errors
    /// As for the blocking form of the call.
    pub fn wait(self) -> Result<(Status, &'scope mut [T])> {
        let status = self.status()?;
        // SAFETY: the slice was lent for `'scope`, and the operation, its only user, has ended.
        Ok((status, unsafe { &mut *self.buffer }))
    }
}

impl<'scope, T: Pod> ScopedReceive<'scope, '_, T, InDevice> {
    /// The same, for a buffer in device memory.
    ///
    /// # Errors
    /// As for the blocking form of the call.
    pub fn wait(self) -> Result<(Status, DeviceSliceMut<'scope, T>)> {
        let (status, gpu) = (self.status()?, self.gpu.expect("device memory has a GPU"));
        // SAFETY: the memory was lent for `'scope`, and the operation, its only user, has ended.
        Ok((status, unsafe { DeviceSliceMut::on(gpu, self.buffer) }))
    }
}

impl std::fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Scope").finish_non_exhaustive()
    }
}

impl std::fmt::Debug for ScopedRequest<'_, '_> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("ScopedRequest").finish_non_exhaustive()
    }
}

impl<T, Memory> std::fmt::Debug for ScopedReceive<'_, '_, T, Memory> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("ScopedReceive").finish_non_exhaustive()
    }
}
