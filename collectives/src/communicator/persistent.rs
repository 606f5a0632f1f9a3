//! Collectives that are planned once, and started many times.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytemuck::Pod;
use weftlink_engine::{Error, Request, Result};
use weftlink_memory::device::{DeviceSlice, DeviceSliceMut};
use weftlink_transport::MemoryKind;

use super::Communicator;
use crate::executor::{Bound, Plan};
use crate::{Collective, Op, OwnedBuffers};

/// A collective with its buffers and its plan. [`start`](Self::start) it, and then
/// [`wait`](Self::wait) for it or `.await` a `&mut` of it, any number of times.
///
/// Each start counts as a collective call, so all ranks make them in the same order.
///
/// # Cancel safety
/// Awaiting a `&mut` of it loses nothing when that is dropped. Dropping one that runs does not
/// cancel it.
pub struct Persistent<T, B: OwnedBuffers<T>> {
    communicator: Communicator,
    collective: Collective<T>,
    plan: Plan,
    is_mapped: bool,
    /// One of these two holds the buffers.
    idle: Option<B>,
    running: Option<Request<B>>,
}

impl Communicator {
    /// Plans a collective on buffers that the result then owns. This is itself a collective.
    ///
    /// The ranks find out whether all their buffers can be mapped, as [`SharedBuffer`]s on one host
    /// can. If so, a direct form may be chosen.
    ///
    /// [`SharedBuffer`]: weftlink_memory::SharedBuffer
    ///
    /// # Errors
    /// As for [`run`](Self::run).
    pub fn persistent<T: Pod, B: OwnedBuffers<T>>(
        &self,
        collective: &Collective<T>,
        mut buffers: B,
    ) -> Result<Persistent<T, B>> {
        let (_, mut bound) = self.prepare(collective, &buffers.lend())?;
        bound.call.mapped = self.can_all_map(&bound)?;
        Ok(Persistent {
            communicator: self.share(),
            collective: collective.clone(),
            plan: Plan::new(&self.group, &bound)?,
            is_mapped: bound.call.mapped,
            idle: Some(buffers),
            running: None,
        })
    }

    /// It is a collective.
    pub(super) fn can_all_map(&self, bound: &Bound) -> Result<bool> {
        let can_be_mapped = |buffer: *const [u8]| {
            let kind = weftlink_memory::kind_of(buffer.cast(), buffer.len());
            buffer.is_empty() || matches!(kind, MemoryKind::Shared { .. })
        };
        let mut is_mapped = [u8::from(can_be_mapped(bound.input) && can_be_mapped(bound.output))];
        self.allreduce_in_place(&mut is_mapped, Op::Min)?;
        Ok(is_mapped == [1])
    }
}

fn is_running() -> Error {
    Error::Argument("the persistent collective is running; wait for it first".to_owned())
}

fn lies_in(memory: &str, call: &str) -> Error {
    Error::Argument(format!("that buffer lies in {memory} memory; call `{call}`"))
}

impl<T: Pod, B: OwnedBuffers<T>> Persistent<T, B> {
    /// Starts it on what the input now holds.
    ///
    /// # Errors
    /// [`Error::Argument`] if it has not been waited for since its last start.
    pub fn start(&mut self) -> Result<()> {
        let buffers = self.idle.as_mut().ok_or_else(is_running)?;
        let lent = buffers.lend();
        let mut bound: Bound = self.communicator.bind(&self.collective, &lent)?;
        bound.call.mapped = self.is_mapped;
        // SAFETY: the request keeps the buffers, untouched, for as long as the ticket is in use.
        self.running = self.idle.take().map(|buffers| unsafe {
            let ticket = self.communicator.launch(&self.collective, (self.plan, bound), lent.gpus);
            Request::adopt(&self.communicator.channel, buffers, Ok(ticket))
        });
        Ok(())
    }

    /// Makes progress without waiting, and says whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&mut self) -> bool {
        self.running.as_mut().is_none_or(Request::is_done)
    }

    /// Blocks until it has ended, if it is running.
    ///
    /// # Errors
    /// As for [`Communicator::run`].
    pub fn wait(&mut self) -> Result<()> {
        let Some((result, buffers)) = self.running.take().map(Request::wait) else { return Ok(()) };
        self.idle = Some(buffers);
        result
    }

    /// The input, or the buffer in place.
    ///
    /// # Errors
    /// As for [`start`](Self::start), or if it lies in the other kind of memory.
    pub fn input_mut(&mut self) -> Result<&mut [T]> {
        match self.idle.as_mut().map(B::input).ok_or_else(is_running)? {
            // SAFETY: the buffer is idle, and borrowed with `self`.
            (elements, None) => Ok(unsafe { &mut *elements }),
            _ => Err(lies_in("device", "device_input_mut")),
        }
    }

    /// The same, in device memory.
    ///
    /// # Errors
    /// As for [`input_mut`](Self::input_mut).
    pub fn device_input_mut(&mut self) -> Result<DeviceSliceMut<'_, T>> {
        match self.idle.as_mut().map(B::input).ok_or_else(is_running)? {
            // SAFETY: the buffer is idle, and borrowed with `self`.
            (elements, Some(gpu)) => Ok(unsafe { DeviceSliceMut::on(gpu, elements) }),
            _ => Err(lies_in("host", "input_mut")),
        }
    }

    /// The output, or the buffer in place.
    ///
    /// # Errors
    /// As for [`input_mut`](Self::input_mut).
    pub fn output(&self) -> Result<&[T]> {
        match self.idle.as_ref().map(B::output).ok_or_else(is_running)? {
            // SAFETY: the buffer is idle, and borrowed with `self`.
            (elements, None) => Ok(unsafe { &*elements }),
            _ => Err(lies_in("device", "device_output")),
        }
    }

    /// The same, in device memory.
    ///
    /// # Errors
    /// As for [`input_mut`](Self::input_mut).
    pub fn device_output(&self) -> Result<DeviceSlice<'_, T>> {
        match self.idle.as_ref().map(B::output).ok_or_else(is_running)? {
            // SAFETY: the buffer is idle, and borrowed with `self`.
            (elements, Some(gpu)) => Ok(unsafe { DeviceSlice::on(gpu, elements) }),
            _ => Err(lies_in("host", "output")),
        }
    }

    /// The name of its algorithm.
    pub fn algorithm(&self) -> &'static str {
        self.plan.name
    }

    /// Waits for it if it is running, and gives the buffers back.
    #[must_use = "the collective may have failed"]
    pub fn into_buffers(mut self) -> (Result<()>, B) {
        (self.wait(), self.idle.take().expect("it has been waited for"))
    }
}

impl<T, B: OwnedBuffers<T>> Unpin for Persistent<T, B> {}

/// It is ready when [`wait`](Persistent::wait) would return, and can be awaited after each start.
impl<T, B: OwnedBuffers<T>> Future for Persistent<T, B> {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let Some(request) = &mut self.running else { return Poll::Ready(Ok(())) };
        let (result, buffers) = ready!(Pin::new(request).poll(context));
        (self.idle, self.running) = (Some(buffers), None);
        Poll::Ready(result)
    }
}

impl<T, B: OwnedBuffers<T>> std::fmt::Debug for Persistent<T, B> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = formatter.debug_struct("Persistent");
        fields.field("collective", &self.collective).field("running", &self.running.is_some());
        fields.finish_non_exhaustive()
    }
}
