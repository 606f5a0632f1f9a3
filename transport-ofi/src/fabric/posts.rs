//! Handing work to the provider. Each post returns whether there was room for it.

use std::ffi::c_void;

use weftlink_transport::{Atomic, HEADER_BYTES, Result, copy};

use super::sys::{self, TRY_AGAIN, call};
use super::{Departure, Destination, Fabric, Slot, Use};

pub(crate) const LABEL_BYTES: usize = size_of::<u64>();

/// What is sent: a number that its receiver gets apart, and these parts end to end.
#[derive(Clone, Copy)]
pub(crate) struct Frame<'a> {
    pub(crate) label: u64,
    pub(crate) parts: [&'a [u8]; 3],
}

impl Frame<'_> {
    /// Returns its length.
    #[inline(always)]
    fn copy_to(self, buffer: &mut [u8], has_label_apart: bool) -> usize {
        let mut len = 0;
        if !has_label_apart {
            len = put(buffer, 0, &self.label.to_le_bytes());
        }
        let [prefix, header, payload] = self.parts;
        len = put(buffer, len, prefix);
        len = put(buffer, len, header);
        put(buffer, len, payload)
    }
}

/// Copies `part` to `offset`, and returns where it ends.
#[inline(always)]
fn put(buffer: &mut [u8], offset: usize, part: &[u8]) -> usize {
    let place = &mut buffer[offset..][..part.len()];
    if let (Ok(header), Some(place)) = (part.try_into(), place.first_chunk_mut::<HEADER_BYTES>()) {
        copy::set_header_words(place, copy::header_words(header));
    } else {
        // SAFETY: both are this long.
        unsafe { copy::bytes(part.as_ptr(), place.as_mut_ptr(), part.len()) };
    }
    offset + part.len()
}

#[derive(Clone, Copy)]
pub(crate) enum Action {
    Read,
    /// It completes once the target can see it, and may give the target this completion data.
    Write(Option<u64>),
    Atomic(Atomic),
}

/// A one-sided operation.
pub(crate) struct Transfer {
    pub(crate) action: Action,
    pub(crate) local: *mut u8,
    pub(crate) descriptor: *mut c_void,
    /// The provider gets the post's own slot in place of `local`. An atomic is always staged.
    pub(crate) is_staged: bool,
    pub(crate) len: usize,
    pub(crate) remote: u64,
    pub(crate) key: u64,
}

impl<Note> Fabric<Note> {
    /// Sends a frame of at most `max_inject` bytes. Nothing more is heard of it.
    #[inline(always)]
    pub(crate) fn inject(&mut self, to: Destination, frame: Frame<'_>) -> Result<bool> {
        let len = frame.copy_to(&mut self.injected, self.profile.has_label_apart);
        let (raw, buffer) = (self.endpoint.raw, self.injected.as_ptr());
        // SAFETY: the buffer holds `len` bytes, and is free again on return.
        let status = unsafe {
            if self.profile.has_label_apart {
                call!((*raw).msg, injectdata(raw, buffer.cast(), len, frame.label, to.0))
            } else {
                call!((*raw).msg, inject(raw, buffer.cast(), len, to.0))
            }
        };
        self.was_taken("send", status)
    }

    /// Sends a frame, whose completion brings `note` back. It is for providers that do not depart
    /// [`OnInject`](Departure::OnInject).
    pub(crate) fn send(&mut self, to: Destination, frame: Frame<'_>, note: Note) -> Result<bool> {
        let Some((slot, len)) = self.stage(frame) else { return Ok(false) };
        let (raw, (buffer, mut descriptor)) = (self.endpoint.raw, self.slots.buffer(slot));
        let message = sys::fi_msg {
            msg_iov: &sys::iovec { iov_base: buffer.cast(), iov_len: len as _ },
            desc: &mut descriptor,
            iov_count: 1,
            addr: to.0,
            context: self.slots.context(slot),
            data: 0,
        };
        let level = match self.profile.departure {
            Departure::OnCompletion => sys::FI_TRANSMIT_COMPLETE,
            Departure::OnInject | Departure::ThroughSocket => sys::FI_INJECT_COMPLETE,
        };
        // SAFETY: the slot is left alone until its completion. Without `FI_ASYNC_IOV`, the
        // description is needed only during the call.
        let status =
            unsafe { call!((*raw).msg, sendmsg(raw, &message, sys::FI_COMPLETION | level)) };
        self.occupy(slot, note, "send", status)
    }

    /// Starts a transfer, whose completion brings `note` back.
    ///
    /// # Safety
    /// The local memory is valid for the action. Unless it is staged, it stays so until then, and
    /// has its descriptor if it needs one.
    pub(crate) unsafe fn transfer(
        &mut self,
        to: Destination,
        transfer: Transfer,
        note: Note,
    ) -> Result<bool> {
        let Some(slot) = self.next_free_slot() else { return Ok(false) };
        let Transfer { action, mut local, mut descriptor, is_staged, len, remote, key } = transfer;
        if is_staged {
            assert!(len <= self.profile.max_frame);
            (local, descriptor) = self.slots.buffer(slot);
            if let Action::Write(_) = action {
                // SAFETY: the caller's promise, and the slot is free and long enough.
                unsafe { local.copy_from_nonoverlapping(transfer.local, len) };
            }
        }
        let raw = self.endpoint.raw;
        let mut message = sys::fi_msg_rma {
            msg_iov: &sys::iovec { iov_base: local.cast(), iov_len: len as _ },
            desc: &mut descriptor,
            iov_count: 1,
            addr: to.0,
            rma_iov: &sys::fi_rma_iov { addr: remote, len, key },
            rma_iov_count: 1,
            context: self.slots.context(slot),
            data: 0,
        };
        // SAFETY: the caller's promise, and the slot is left alone until its completion.
        let status = unsafe {
            match action {
                Action::Read => call!((*raw).rma, readmsg(raw, &message, sys::FI_COMPLETION)),
                Action::Write(data) => {
                    message.data = data.unwrap_or(0);
                    let notify = data.map_or(0, |_| sys::FI_REMOTE_CQ_DATA);
                    let flags = sys::FI_COMPLETION | sys::FI_DELIVERY_COMPLETE | notify;
                    call!((*raw).rma, writemsg(raw, &message, flags))
                }
                Action::Atomic(operation) => self.post_atomic(to, &transfer, operation, slot),
            }
        };
        self.has_transferred = true;
        self.occupy(slot, note, "start a one-sided operation", status)
    }

    /// The operands follow the result in the slot, for they too must outlive the call.
    ///
    /// # Safety
    /// As for [`transfer`](Self::transfer), and the slot is free.
    unsafe fn post_atomic(
        &self,
        to: Destination,
        transfer: &Transfer,
        operation: Atomic,
        slot: Slot,
    ) -> isize {
        let &Transfer { remote, key, .. } = transfer;
        let (raw, context) = (self.endpoint.raw, self.slots.context(slot));
        let (buffer, own) = self.slots.buffer(slot);
        let (words, word) = (buffer.cast::<[u64; 3]>(), sys::FI_UINT64);
        let [result, first, second] = [0, 8, 16].map(|offset| buffer.wrapping_add(offset).cast());
        // SAFETY: the caller's promise. A slot is aligned, and longer than three words.
        unsafe {
            match operation {
                Atomic::FetchAdd(addend) => {
                    words.write([0, addend, 0]);
                    call!(
                        (*raw).atomic,
                        readwrite(
                            raw,
                            first,
                            1,
                            own,
                            result,
                            own,
                            to.0,
                            remote,
                            key,
                            word,
                            sys::FI_SUM,
                            context
                        )
                    )
                }
                Atomic::CompareSwap { expected, new } => {
                    words.write([0, new, expected]);
                    call!(
                        (*raw).atomic,
                        compwrite(
                            raw,
                            first,
                            1,
                            own,
                            second,
                            own,
                            result,
                            own,
                            to.0,
                            remote,
                            key,
                            word,
                            sys::FI_CSWAP,
                            context
                        )
                    )
                }
            }
        }
    }

    /// Copies a frame into the next free slot, and returns that with the frame's length.
    fn stage(&mut self, frame: Frame<'_>) -> Option<(Slot, usize)> {
        let slot = self.next_free_slot()?;
        // SAFETY: a slot is this long, and the provider does not hold a free one.
        let buffer = unsafe {
            std::slice::from_raw_parts_mut(self.slots.buffer(slot).0, self.profile.max_frame)
        };
        Some((slot, frame.copy_to(buffer, self.profile.has_label_apart)))
    }

    fn occupy(&mut self, slot: Slot, note: Note, action: &str, status: isize) -> Result<bool> {
        let was_taken = self.was_taken(action, status)?;
        if was_taken {
            self.free.pop();
            self.uses[slot.0] = Use::Post(note);
            self.start_queued_post();
        }
        Ok(was_taken)
    }

    #[inline]
    pub(super) fn was_taken(&self, action: &str, status: isize) -> Result<bool> {
        match status {
            TRY_AGAIN => Ok(false),
            _ => self.endpoint.library.check(action, status).map(|()| true),
        }
    }
}
