//! Reading the completion queue, which is also what makes the provider progress.

use std::ops::Range;
use std::ptr::null_mut;

use weftlink_transport::{Error, ErrorKind, Result};

use super::library::text;
use super::sys::{self, call};
use super::{Fabric, RECEIVE_SLOTS, Slot};

const BATCH: usize = 16;

pub(crate) enum Completion<Note> {
    /// A frame has arrived. Its bytes stay until the next [`Fabric::next_completion`].
    Frame(*const [u8]),
    /// A peer's write has landed, with this completion data.
    Written(u64),
    /// A send or a transfer has ended. Its slot's bytes stay until the next post.
    Ended(Note, Result<*const u8>),
    /// The endpoint can no longer be relied on.
    Broken(Error),
    /// Something that needs no answer.
    Other,
}

/// Completions that have been read, and not yet handed out.
#[derive(Default)]
pub(super) struct Batch {
    entries: [sys::fi_cq_data_entry; BATCH],
    unread: Range<usize>,
}

impl<Note> Fabric<Note> {
    #[inline]
    pub(crate) fn next_completion(&mut self) -> Option<Completion<Note>> {
        if let Err(error) = self.post_receives() {
            // One receive fewer is better than a poll that fails for ever.
            self.unposted.pop();
            return Some(Completion::Broken(error));
        }
        if self.batch.unread.is_empty() {
            let (queue, entries) = (self.endpoint.queue, self.batch.entries.as_mut_ptr());
            // SAFETY: the queue is open, and has the format of these entries.
            match unsafe { call!((*queue).ops, read(queue, entries.cast(), BATCH)) } {
                count @ 0.. => self.batch.unread = 0..count as usize,
                status if status == -(libc::EAGAIN as isize) => return None,
                status => return Some(self.read_error(status)),
            }
        }
        let entry = self.batch.entries[self.batch.unread.next()?];
        // Without `FI_RX_CQ_DATA` this takes no receive, whatever its context may be.
        if entry.flags & sys::FI_REMOTE_WRITE != 0 {
            let has_data = entry.flags & sys::FI_REMOTE_CQ_DATA != 0;
            return Some(if has_data {
                Completion::Written(entry.data)
            } else {
                Completion::Other
            });
        }
        Some(match self.slots.find(entry.op_context) {
            Some(slot) if slot.0 < RECEIVE_SLOTS => {
                self.unposted.push(slot);
                let len = entry.len.min(self.profile.max_frame);
                Completion::Frame(std::ptr::slice_from_raw_parts(self.slots.buffer(slot).0, len))
            }
            Some(slot) => self.end(slot, Ok(())),
            None => Completion::Other,
        })
    }

    fn end(&mut self, slot: Slot, result: Result<()>) -> Completion<Note> {
        let Some(note) = self.notes[slot.0].take() else { return Completion::Other };
        self.free.push(slot);
        Completion::Ended(note, result.map(|()| self.slots.buffer(slot).0.cast_const()))
    }

    #[cold]
    fn read_error(&mut self, mut status: isize) -> Completion<Note> {
        let (queue, mut entry) = (self.endpoint.queue, sys::fi_cq_err_entry::default());
        if status == -(sys::FI_EAVAIL as isize) {
            // SAFETY: the queue is open, and the entry is as large as our interface's.
            status = unsafe { call!((*queue).ops, readerr(queue, &mut entry, 0)) };
        }
        if status == -(libc::EAGAIN as isize) || status == -(libc::EINTR as isize) {
            return Completion::Other;
        }
        if let Err(error) = self.endpoint.library.check("read its completions", status) {
            return Completion::Broken(error);
        }
        match self.slots.find(entry.op_context) {
            // A stranger's frame was too long, or a peer's broke off, which its link will show.
            Some(slot) if slot.0 < RECEIVE_SLOTS => {
                if !self.unposted.contains(&slot) {
                    self.unposted.push(slot);
                }
                Completion::Other
            }
            Some(slot) => self.end(slot, Err(self.explain(&entry))),
            None => Completion::Other,
        }
    }

    fn explain(&self, entry: &sys::fi_cq_err_entry) -> Error {
        let (queue, code) = (self.endpoint.queue, entry.err.saturating_abs());
        let mut cause = self.endpoint.library.describe(code);
        // SAFETY: the queue is open, and the entry's data lasts until it is next read.
        let detail = unsafe {
            let mut room = [0; 256];
            (*(*queue).ops).strerror.filter(|_| entry.prov_errno != 0).map(|strerror| {
                let data = if entry.err_data_size == 0 { null_mut() } else { entry.err_data };
                text(strerror(queue, entry.prov_errno, data, room.as_mut_ptr(), room.len() - 1))
            })
        };
        if let Some(detail) = detail.filter(|detail| !detail.is_empty() && *detail != cause) {
            cause = format!("{cause} ({detail})");
        }
        if [libc::EACCES, libc::EKEYREJECTED, sys::FI_ENOKEY as i32].contains(&code) {
            let cause =
                format_args!("the peer refused an access: {cause}; its key is wrong or old");
            return Error::new(ErrorKind::Access, cause);
        }
        let cause = format_args!(
            "libfabric failed to reach the peer: {cause}; \
             the peer has ended or refused a key, or the network has failed"
        );
        Error::new(ErrorKind::Closed, cause)
    }
}
