//! Reads that have ended when their call returns.
//!
//! Where the kernel allows it, the `shm` provider does a read itself, with `process_vm_readv`
//! (`smr_rma_fast` in its source), and whether it does so never changes for a peer. Such a read can
//! be given a user's buffer, for there is never anything left to stop. Otherwise the provider asks
//! the peer, and fills the buffer in some later call. A first read into a slot shows which it is.

use std::ffi::c_void;

use weftlink_transport::{Error, ErrorKind, Result};

use super::sys::{self, TRY_AGAIN, call};
use super::{Destination, Fabric, Use};

/// Somewhere in a peer's region.
#[derive(Clone, Copy)]
pub(crate) struct Source {
    pub(crate) address: u64,
    pub(crate) key: u64,
}

/// Tells a pull's completion from that of a trial that ended late. It is never written to, for
/// the provider needs no context.
const PULL: *mut c_void = std::ptr::dangling_mut();

impl<Note> Fabric<Note> {
    /// Finds out whether reads from this peer end within their call. `word` is eight bytes of its
    /// memory that are never zero. Returns false if there is no room to find out now.
    ///
    /// # Errors
    /// [`Unsupported`](ErrorKind::Unsupported) if they do not.
    pub(crate) fn prove_pulls(&mut self, from: Destination, word: Source) -> Result<bool> {
        let is_proven = match self.pulls_from.get(&from) {
            Some(&known) => known,
            None => {
                let Some(found) = self.try_pull(from, word) else { return Ok(false) };
                self.pulls_from.insert(from, found);
                found
            }
        };
        let cause = "the system does not let libfabric read this peer's memory by itself";
        is_proven.then_some(true).ok_or_else(|| Error::new(ErrorKind::Unsupported, cause))
    }

    /// Rules out pulls from a peer without trying one.
    pub(crate) fn forbid_pulls(&mut self, from: Destination) {
        self.pulls_from.insert(from, false);
    }

    fn try_pull(&mut self, from: Destination, word: Source) -> Option<bool> {
        let slot = self.next_free_slot()?;
        let (buffer, context) = (self.slots.buffer(slot).0.cast::<u64>(), self.slots.context(slot));
        // SAFETY: the slot is free and aligned, and is given up if the provider may still fill it.
        let (is_posted, has_come) = unsafe {
            buffer.write_volatile(0);
            let is_posted =
                self.post_read(from, (buffer.cast(), size_of::<u64>()), word, context)?;
            (is_posted, buffer.read_volatile() != 0)
        };
        if is_posted && !has_come {
            self.free.pop();
            self.uses[slot.0] = Use::Lost;
        }
        Some(has_come)
    }

    /// Fills `local` before it returns. `None` means that there was no room, and `Some(false)` that
    /// the peer's memory could not be read.
    ///
    /// # Safety
    /// [`prove_pulls`](Self::prove_pulls) has said true, and `local` is valid for writes.
    pub(crate) unsafe fn pull(
        &mut self,
        from: Destination,
        local: (*mut u8, usize),
        source: Source,
    ) -> Option<bool> {
        // SAFETY: the caller's promise.
        let is_posted = unsafe { self.post_read(from, local, source, PULL) }?;
        Some(is_posted && self.take_pull_completion())
    }

    /// # Safety
    /// `local` is valid for writes for as long as the read lasts.
    unsafe fn post_read(
        &self,
        from: Destination,
        (local, len): (*mut u8, usize),
        Source { address, key }: Source,
        context: *mut c_void,
    ) -> Option<bool> {
        let (raw, none) = (self.endpoint.raw, std::ptr::null_mut());
        // SAFETY: the caller's promise.
        let read = |len, context| unsafe {
            call!((*raw).rma, read(raw, local.cast(), len, none, from.0, address, key, context))
        };
        // Later releases also answer a failed read with `FI_EAGAIN`. An empty one cannot fail.
        for _ in 0..2 {
            match read(len, context) {
                TRY_AGAIN if read(0, none) == TRY_AGAIN => return None,
                TRY_AGAIN => {}
                status => return Some(status >= 0),
            }
        }
        Some(false)
    }

    /// A read that failed has none: its error goes to the other queue, without a context.
    fn take_pull_completion(&mut self) -> bool {
        let (queue, mut entry) = (self.endpoint.read_queue, sys::fi_cq_data_entry::default());
        // SAFETY: the queue is open, and has the format of these entries.
        unsafe {
            loop {
                match call!((*queue).ops, read(queue, (&raw mut entry).cast(), 1)) {
                    1 if entry.op_context == PULL => return true,
                    1 => {}
                    status if status == -(sys::FI_EAVAIL as isize) => {
                        let mut error = sys::fi_cq_err_entry::default();
                        if call!((*queue).ops, readerr(queue, &mut error, 0)) < 0 {
                            return false;
                        }
                    }
                    _ => return false,
                }
            }
        }
    }
}
