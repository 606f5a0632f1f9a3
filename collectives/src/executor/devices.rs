//! A collective's own work on buffers that may lie in GPUs. The CPU does it, a piece at a time.

use std::ptr::slice_from_raw_parts_mut;

use weftlink_engine::{RawBuffer, Result};
use weftlink_memory::device::Gpu;

use super::{Bound, Scratch};

pub(super) const PIECE: usize = 1 << 20;

/// Knows which addresses are not the host's. Only the input and the output can be such.
#[derive(Default)]
pub(super) struct Devices {
    buffers: [Option<(*const [u8], Gpu)>; 2],
    /// Pieces of a left and a right operand, and of a result.
    pieces: [Scratch; 3],
}

impl Devices {
    pub(super) fn new(bound: &Bound, [input, output]: [Option<Gpu>; 2]) -> Self {
        let (from, to) = (bound.input, bound.output.cast_const());
        let buffers = [input.map(|gpu| (from, gpu)), output.map(|gpu| (to, gpu))];
        Self { buffers, ..Self::default() }
    }

    pub(super) fn are_used(&self) -> bool {
        self.buffers.iter().any(Option::is_some)
    }

    pub(super) fn holding(&self, address: *const u8) -> Option<Gpu> {
        let holds = |bytes: *const [u8]| address.addr().wrapping_sub(bytes.addr()) < bytes.len();
        self.buffers.into_iter().flatten().find_map(|(bytes, gpu)| holds(bytes).then_some(gpu))
    }

    pub(super) fn describe(&self, bytes: *mut [u8]) -> RawBuffer {
        RawBuffer::on(self.holding(bytes.cast()), bytes)
    }

    /// # Safety
    /// Both are valid, and are the same or lie apart.
    pub(super) unsafe fn copy(&mut self, source: *const u8, target: *mut [u8]) -> Result<()> {
        let (start, len) = (target.cast::<u8>(), target.len());
        // SAFETY: the caller's promise.
        unsafe {
            match (self.holding(source), self.holding(start)) {
                _ if source == start => {}
                (None, None) => weftlink_transport::copy::bytes(source, start, len),
                (Some(from), Some(to)) if from != to => {
                    for offset in (0..len).step_by(PIECE) {
                        let len = PIECE.min(len - offset);
                        let piece = self.read(0, source.wrapping_add(offset), len)?;
                        to.copy(piece, start.wrapping_add(offset), len)?;
                    }
                }
                (Some(gpu), _) | (_, Some(gpu)) => gpu.copy(source, start, len)?,
            }
        }
        Ok(())
    }

    /// Where the CPU can read some bytes, which may be in this one of the `pieces`.
    ///
    /// # Safety
    /// They are valid.
    pub(super) unsafe fn read(
        &mut self,
        piece: usize,
        start: *const u8,
        len: usize,
    ) -> Result<*const u8> {
        let Some(gpu) = self.holding(start) else { return Ok(start) };
        let copy = self.pieces[piece].at_least(len)?.as_mut_ptr();
        // SAFETY: the caller's promise.
        unsafe { gpu.copy(start, copy, len) }?;
        Ok(copy)
    }

    /// Has `fill` write all of `target`, or a copy of it that the CPU can write.
    ///
    /// # Safety
    /// It is valid.
    pub(super) unsafe fn write(
        &mut self,
        target: *mut [u8],
        fill: impl FnOnce(*mut [u8]),
    ) -> Result<()> {
        let Some(gpu) = self.holding(target.cast()) else {
            fill(target);
            return Ok(());
        };
        let copy = self.pieces[2].at_least(target.len())?.as_mut_ptr();
        fill(slice_from_raw_parts_mut(copy, target.len()));
        // SAFETY: the caller's promise.
        Ok(unsafe { gpu.copy(copy, target.cast(), target.len()) }?)
    }

    /// Gives `kernel` a result and two operands that the CPU can use, in whole elements.
    ///
    /// # Safety
    /// All three are valid, and each operand is the result or lies apart from it.
    pub(super) unsafe fn combine(
        &mut self,
        (into, left, right): (*mut [u8], *const u8, *const u8),
        element: usize,
        mut kernel: impl FnMut(*mut [u8], *const u8, *const u8),
    ) -> Result<()> {
        let step = (PIECE / element).max(1) * element;
        for offset in (0..into.len()).step_by(step) {
            let len = step.min(into.len() - offset);
            let target = slice_from_raw_parts_mut(into.cast::<u8>().wrapping_add(offset), len);
            // SAFETY: the caller's promise.
            unsafe {
                let ours = self.read(0, left.wrapping_add(offset), len)?;
                let theirs = if right == left {
                    ours
                } else {
                    self.read(1, right.wrapping_add(offset), len)?
                };
                self.write(target, |target| kernel(target, ours, theirs))?;
            }
        }
        Ok(())
    }
}
