//! Reading the completion queue, which is also what makes the provider progress.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::null_mut;

use weftlink_transport::{Error, ErrorKind, Result};

use super::library::text;
use super::sys::{self, TRY_AGAIN, call};
use super::{Fabric, Slot, Use};

const BATCH: usize = 16;
const IDLE_LOOKS: usize = 32;
const MAX_DISCARDED: usize = 1 << 20;

/// What a look at the queue found.
pub(crate) enum Found {
    Nothing,
    /// A frame has arrived with this label. Its bytes stay until the next [`Fabric::look`].
    Frame(u64, *const [u8]),
    /// Something else, which [`Fabric::take_completion`] must be called for.
    Completion,
}

pub(crate) enum Completion<Note> {
    /// A peer's write has landed, with this completion data.
    Written(u64),
    /// A send or a transfer has ended. Its slot's bytes stay until the next post.
    Ended(Note, Result<*const u8>),
    /// The endpoint can no longer be relied on.
    Broken(Error),
    /// Something that needs no answer.
    Other,
}

enum Trouble {
    Receives(Error),
    Queue(isize),
}

/// Completions that have been read, and not yet handed out.
#[derive(Default)]
pub(super) struct Batch {
    entries: [sys::fi_cq_data_entry; BATCH],
    unread: Range<usize>,
    /// What stands in the way of the next entry.
    trouble: Option<Trouble>,
}

impl<Note> Fabric<Note> {
    #[inline(always)]
    pub(crate) fn look(&mut self) -> Found {
        if self.lacks_receives()
            && let Err(error) = self.post_receives()
        {
            self.batch.trouble = Some(Trouble::Receives(error));
            return Found::Completion;
        }
        if self.batch.unread.is_empty() {
            let (queue, entries) = (self.endpoint.queue, self.batch.entries.as_mut_ptr());
            // SAFETY: the queue is open, and has the format of these entries.
            match unsafe { call!((*queue).ops, read(queue, entries.cast(), BATCH)) } {
                count @ 1.. => self.batch.unread = 0..count as usize,
                0 | TRY_AGAIN => return Found::Nothing,
                status => {
                    self.batch.trouble = Some(Trouble::Queue(status));
                    return Found::Completion;
                }
            }
        }
        let sys::fi_cq_data_entry { op_context, flags, len, data, .. } =
            self.batch.entries[self.batch.unread.start];
        // Without `FI_RX_CQ_DATA` a peer's write takes no receive, whatever its context may be.
        let Some(slot) =
            self.find_receive(op_context).filter(|_| flags & sys::FI_REMOTE_WRITE == 0)
        else {
            return Found::Completion;
        };
        self.batch.unread.start += 1;
        self.end_receive(slot);
        let len = len.min(self.profile.max_frame);
        // SAFETY: the provider has filled this much of the slot, and no longer holds it.
        let bytes = unsafe { std::slice::from_raw_parts(self.slots.buffer(slot).0, len) };
        match bytes.split_first_chunk() {
            Some((label, rest)) if !self.profile.has_label_apart => {
                Found::Frame(u64::from_le_bytes(*label), rest)
            }
            _ => Found::Frame(data, bytes),
        }
    }

    #[inline(always)]
    fn find_receive(&self, context: *mut c_void) -> Option<Slot> {
        self.slots.find(context).filter(|slot| matches!(self.uses[slot.0], Use::Receive))
    }

    pub(crate) fn take_completion(&mut self) -> Completion<Note> {
        let entry = match self.batch.trouble.take() {
            Some(Trouble::Receives(error)) => return Completion::Broken(error),
            Some(Trouble::Queue(status)) => return self.read_error(status),
            None => self.batch.unread.next().map(|index| self.batch.entries[index]),
        };
        let Some(sys::fi_cq_data_entry { op_context, flags, data, .. }) = entry else {
            return Completion::Other;
        };
        if flags & sys::FI_REMOTE_WRITE == 0 {
            self.slots.find(op_context).map_or(Completion::Other, |slot| self.end(slot, Ok(())))
        } else if flags & sys::FI_REMOTE_CQ_DATA != 0 {
            Completion::Written(data)
        } else {
            Completion::Other
        }
    }

    /// Starts the latest post, for its caller may not poll again for a long time.
    #[inline]
    pub(crate) fn start_queued_post(&mut self) {
        if !self.profile.queues_posts {
            return;
        }
        let (queue, mut unused) = (self.endpoint.queue, sys::fi_cq_data_entry::default());
        // On a new connection, the provider's own greeting goes first.
        for _ in 0..2 {
            // SAFETY: the queue is open. A read of no entries only makes progress, and leaves any
            // error for the next `look`.
            unsafe { call!((*queue).ops, read(queue, (&raw mut unused).cast(), 0)) };
        }
    }

    /// Reads the queue until it stays empty. The provider's own messages do not show in it.
    pub(super) fn discard_completions(&mut self) {
        let mut idle_looks = 0;
        for _ in 0..MAX_DISCARDED {
            match self.look() {
                Found::Nothing if idle_looks == IDLE_LOOKS => break,
                Found::Nothing => idle_looks += 1,
                Found::Frame(..) => idle_looks = 0,
                Found::Completion => drop(self.take_completion()),
            }
        }
    }

    fn end(&mut self, slot: Slot, result: Result<()>) -> Completion<Note> {
        let note = match std::mem::replace(&mut self.uses[slot.0], Use::Free) {
            Use::Post(note) => note,
            other => {
                self.uses[slot.0] = other;
                return Completion::Other;
            }
        };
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
        if status == TRY_AGAIN || status == -(libc::EINTR as isize) {
            return Completion::Other;
        }
        if let Err(error) = self.endpoint.library.check("read its completions", status) {
            return Completion::Broken(error);
        }
        match self.slots.find(entry.op_context) {
            // A stranger's frame was too long, or a peer's broke off, which its link will show.
            Some(slot) if matches!(self.uses[slot.0], Use::Receive) => {
                self.end_receive(slot);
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
