//! Buffers that are more than plain host memory: those of a GPU, and those that their owner has
//! registered.
//!
//! A NIC that can reach such a buffer reads or writes it directly. Any other bytes of a GPU's are
//! staged, so the protocols are the same, and a peer never learns where a buffer lies.

mod home;
mod reach;
mod registrations;
mod staging;

use std::rc::Rc;

use bytemuck::Pod;
use weftlink_memory::device::{DeviceSlice, DeviceSliceMut, Gpu};

pub(super) use self::home::Home;
pub use self::reach::GpuDirect;
pub(super) use self::reach::Reach;
pub(super) use self::registrations::Registrations;
pub use self::registrations::{Claim, Registration};
pub(super) use self::staging::{SLOT_LEN, Stagings};
use super::lane::{Lane, SHORTEST_EAGER_LIMIT};
use super::op::{Op, OpId, Ops, Role};
use super::{Endpoint, Envelope, PeerId, Selector, Sink, Ticket};
use crate::Result;

/// Less of a GPU's memory is staged even where it need not be, which spares a round trip.
const SHORTEST_DIRECT: usize = 16 << 10;

/// Some bytes, and where they lie.
#[derive(Clone, Copy, Debug)]
pub struct RawBuffer {
    pub(crate) bytes: *mut [u8],
    place: Place,
}

#[derive(Clone, Copy, Debug)]
enum Place {
    Host,
    Device(Gpu),
    Within(Registration),
}

impl RawBuffer {
    /// Host memory.
    #[inline(always)]
    pub fn host(bytes: *const [u8]) -> Self {
        Self { bytes: bytes.cast_mut(), place: Place::Host }
    }

    /// Memory of this GPU, or of the host.
    #[inline(always)]
    pub fn on(gpu: Option<Gpu>, bytes: *const [u8]) -> Self {
        let place = gpu.filter(|_| !bytes.is_empty()).map_or(Place::Host, Place::Device);
        Self { bytes: bytes.cast_mut(), place }
    }

    /// Memory of any kind. [`Gpu::holding`] says what it costs to find out which.
    ///
    /// # Errors
    /// If a runtime fails.
    #[inline(always)]
    pub fn detect(bytes: *const [u8]) -> Result<Self> {
        Ok(Self::on(Gpu::holding(bytes.cast())?, bytes))
    }

    /// Its bytes, if they are plain host memory.
    pub(super) fn on_host(self) -> Option<*const [u8]> {
        matches!(self.place, Place::Host).then_some(self.bytes.cast_const())
    }

    /// Part of what has been [registered](Endpoint::register).
    #[inline(always)]
    pub fn within(registration: Registration, bytes: *const [u8]) -> Self {
        let place = if bytes.is_empty() { Place::Host } else { Place::Within(registration) };
        Self { bytes: bytes.cast_mut(), place }
    }
}

fn bytes_of<T>(start: *const T, len: usize) -> *const [u8] {
    std::ptr::slice_from_raw_parts(start.cast(), len * size_of::<T>())
}

impl<T: Pod> From<DeviceSlice<'_, T>> for RawBuffer {
    fn from(slice: DeviceSlice<'_, T>) -> Self {
        Self::on(Some(slice.gpu()), bytes_of(slice.as_ptr(), slice.len()))
    }
}

impl<T: Pod> From<&mut DeviceSliceMut<'_, T>> for RawBuffer {
    fn from(slice: &mut DeviceSliceMut<'_, T>) -> Self {
        slice.slice(..).into()
    }
}

/// Where an op's buffer lies.
#[derive(Default)]
pub(super) struct Placement {
    gpu: Option<Gpu>,
    /// The range around it that fabrics may be given as a whole.
    pub(super) home: Option<Rc<Home>>,
    /// A NIC may have written to it.
    needs_flush: bool,
    awaits_slot: bool,
}

impl Op {
    #[inline(always)]
    pub(super) fn gpu(&self) -> Option<Gpu> {
        self.extra.as_ref()?.placement.gpu
    }

    pub(super) fn home(&self) -> Option<&Rc<Home>> {
        self.extra.as_ref()?.placement.home.as_ref()
    }

    /// Whether this many of its bytes should go through its home, if the lane can reach that.
    pub(super) fn is_direct(&self, lane: (usize, &mut Lane), len: usize) -> bool {
        let shortest = if self.gpu().is_some() { SHORTEST_DIRECT } else { lane.1.eager_limit + 1 };
        len >= shortest && self.home().is_some_and(|home| home.region(lane).is_some())
    }

    /// Notes that a fabric is being given its buffer to write.
    pub(super) fn expect_remote_writes(&mut self) {
        self.extra().placement.needs_flush = true;
    }

    fn placed(mut self, placement: Placement) -> Self {
        self.extra().placement = placement;
        self
    }
}

impl Ops {
    /// Gives a receive in registered host memory its home, which a short message never needs.
    pub(super) fn find_home(&mut self, id: OpId) {
        if let Some(home) = self.registrations.home_of(id) {
            self.table[id].extra().placement.home = Some(home);
        }
    }
}

impl Endpoint {
    /// A [`post_send`](Self::post_send) from memory of any kind.
    ///
    /// # Errors
    /// As for that call, or a buffer that overruns its registration or its device's allocation.
    ///
    /// # Safety
    /// As for that call. Kernels that wrote the buffer have finished.
    #[inline(always)]
    pub unsafe fn post_send_from(
        &mut self,
        to: PeerId,
        envelope: Envelope,
        data: RawBuffer,
        may_batch: bool,
    ) -> Result<Ticket> {
        // SAFETY: the caller's promise.
        unsafe {
            match data.place {
                Place::Host => self.post_send(to, envelope, data.bytes, may_batch),
                _ => self.post_placed_send(to, envelope, data, may_batch),
            }
        }
    }

    #[inline(never)]
    unsafe fn post_placed_send(
        &mut self,
        to: PeerId,
        envelope: Envelope,
        data: RawBuffer,
        may_batch: bool,
    ) -> Result<Ticket> {
        let ticket = if data.bytes.len() <= SHORTEST_EAGER_LIMIT && self.gpu_of(data)?.is_none() {
            // SAFETY: the caller's promise.
            unsafe { self.post_send(to, envelope, data.bytes, may_batch) }?
        } else {
            self.core.check_context(envelope.context, envelope.tag)?;
            let op = Op::new(Role::Send, to, envelope, data.bytes.cast(), data.bytes.len());
            let op = op.placed(self.placement_of(data)?);
            let ticket = self.queue(op, false)?;
            if data.bytes.len() < SHORTEST_DIRECT {
                self.core.ops.stage_early(ticket.id());
            }
            ticket
        };
        if ticket != Ticket::DONE {
            self.core.ops.registrations.note_use(ticket.id(), data);
        }
        Ok(ticket)
    }

    /// A [`post_receive`](Self::post_receive) into memory of any kind. Once it is complete, the
    /// GPU can see the bytes.
    ///
    /// # Errors
    /// As for that call, or a buffer that overruns its registration or its device's allocation.
    ///
    /// # Safety
    /// As for that call.
    #[inline(always)]
    pub unsafe fn post_receive_into(
        &mut self,
        selector: Selector,
        buffer: RawBuffer,
    ) -> Result<Ticket> {
        // SAFETY: the caller's promise.
        unsafe {
            match buffer.place {
                Place::Host => {
                    self.post_receive(selector, Sink { buffer: buffer.bytes, combine: None })
                }
                _ => self.post_placed_receive(selector, buffer),
            }
        }
    }

    #[inline(never)]
    unsafe fn post_placed_receive(
        &mut self,
        selector: Selector,
        buffer: RawBuffer,
    ) -> Result<Ticket> {
        let placement = self.gpu_of(buffer)?.map(|_| self.placement_of(buffer)).transpose()?;
        let sink = Sink { buffer: buffer.bytes, combine: None };
        // SAFETY: the caller's promise.
        unsafe {
            self.post_receive_and(selector, sink, |ops, id| {
                ops.registrations.note_use(id, buffer);
                if let Some(placement) = placement {
                    ops.table[id].extra().placement = placement;
                }
            })
        }
    }

    /// Queues an access to a window.
    #[inline(always)]
    pub(super) fn queue_placed(&mut self, op: Op, buffer: RawBuffer) -> Result<Ticket> {
        if matches!(buffer.place, Place::Host) {
            return self.queue(op, false);
        }
        let op = op.placed(self.placement_of(buffer)?);
        let ticket = self.queue(op, false)?;
        self.core.ops.registrations.note_use(ticket.id(), buffer);
        Ok(ticket)
    }

    /// Copies between a buffer and as many bytes of host memory, and waits for the end.
    ///
    /// # Safety
    /// Both are valid for the copy, and lie apart.
    #[inline(always)]
    pub(crate) unsafe fn copy(
        &self,
        buffer: RawBuffer,
        host: *mut u8,
        to_host: bool,
    ) -> Result<()> {
        let (start, len) = (buffer.bytes.cast::<u8>(), buffer.bytes.len());
        let (source, target) = if to_host { (start, host) } else { (host, start) };
        // SAFETY: the caller's promise.
        unsafe {
            match self.gpu_of(buffer)? {
                None => weftlink_transport::copy::bytes(source, target, len),
                Some(gpu) => {
                    gpu.allocation_of(buffer.bytes)?;
                    gpu.copy(source, target, len)?;
                }
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn gpu_of(&self, buffer: RawBuffer) -> Result<Option<Gpu>> {
        match buffer.place {
            Place::Host => Ok(None),
            Place::Device(gpu) => Ok(Some(gpu)),
            Place::Within(id) => Ok(self.core.ops.registrations.holding(id, buffer.bytes)?.gpu),
        }
    }

    fn placement_of(&mut self, buffer: RawBuffer) -> Result<Placement> {
        let Ops { registrations, stagings, .. } = &mut self.core.ops;
        let (gpu, home) = match buffer.place {
            Place::Host => (None, None),
            Place::Within(id) => {
                let home = registrations.holding(id, buffer.bytes)?;
                (home.gpu, Some(home.clone()))
            }
            Place::Device(gpu) => {
                let allocation = gpu.allocation_of(buffer.bytes)?;
                stagings.prepare(gpu)?;
                let could_be_direct = buffer.bytes.len() >= SHORTEST_DIRECT
                    && self.lanes.iter_mut().any(|lane| lane.could_reach(gpu, false));
                let allocation = allocation.filter(|_| could_be_direct);
                (
                    Some(gpu),
                    allocation.and_then(|at| registrations.cached(gpu, at, &mut self.lanes)),
                )
            }
        };
        Ok(Placement { gpu, home, ..Placement::default() })
    }
}
