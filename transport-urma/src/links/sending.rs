//! Posting requests, and what follows when they end.

use slotmap::{Key, KeyData};
use weftlink_transport::{ErrorKind, Header, LinkId, Post, Result};

use super::Links;
use super::jetties::Role;
use crate::urma::{Work, abi};
use crate::wire::{Mode, Prefix, frame};

/// How many shared jetties may fail under one frame.
const MAX_ATTEMPTS: u8 = 32;

/// A frame in a send slot, where it stays until it is known to have arrived.
#[derive(Clone, Copy)]
pub(super) struct Frame {
    slot: u32,
    len: u32,
    attempts: u8,
}

#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Frame(Frame),
    /// The whole pages of the transfer with this number. With an immediate value, it is a frame too.
    Transfer {
        number: u32,
        is_frame: bool,
    },
}

pub(super) struct Request {
    link: LinkId,
    jetty: usize,
    purpose: Purpose,
}

/// Bytes that others may be changing, and so are never a slice.
pub(super) type Bytes = (*const u8, usize);
pub(super) const NO_BYTES: Bytes = (std::ptr::dangling(), 0);

impl Links {
    /// # Safety
    /// The payload is no longer than the scheme's largest.
    #[inline]
    pub(crate) unsafe fn send(
        &mut self,
        id: LinkId,
        header: &Header,
        payload: &[u8],
    ) -> Result<Post> {
        self.usable(id)?;
        // SAFETY: the caller's promise.
        if unsafe { self.send_frame(id, frame::MESSAGE, header, (payload.as_ptr(), payload.len())) }
        {
            return Ok(Post::Done);
        }
        self.busy_unless_ended(id)
    }

    /// Returns false if there is no room, or the link is not open.
    ///
    /// # Safety
    /// The body is readable, and no longer than a payload. The head is one that `wire` defines.
    #[inline]
    pub(super) unsafe fn send_frame(
        &mut self,
        id: LinkId,
        kind: u32,
        head: &[u8],
        (body, body_len): Bytes,
    ) -> bool {
        let link = &self.table[id.0 as usize];
        let Some(&slot) = self.device.free_send_slots.last() else { return false };
        if !link.is_open() || kind != frame::CREDIT && !link.flow.can_send() {
            return false;
        }
        let (sequence, credit) = (link.flow.sent, link.flow.credit());
        let body_start = size_of::<Prefix>() + head.len();
        // SAFETY: the caller's promise, so all three fit the slot, which is free and aligned.
        unsafe {
            let start = self.device.send_slots.address(slot);
            start.cast::<Prefix>().write(Prefix { tag: link.terms.tag, sequence, credit, kind });
            start.add(size_of::<Prefix>()).copy_from_nonoverlapping(head.as_ptr(), head.len());
            weftlink_transport::copy::bytes(body, start.add(body_start), body_len);
        }
        if !self.post_frame(id, Frame { slot, len: (body_start + body_len) as u32, attempts: 1 }) {
            return false;
        }
        self.device.free_send_slots.pop();
        let link = self.link(id);
        link.under_way += 1;
        link.flow.sent = sequence.wrapping_add((kind != frame::CREDIT).into());
        link.flow.note_reported();
        true
    }

    #[inline]
    fn post_frame(&mut self, id: LinkId, frame: Frame) -> bool {
        let is_rm = self.address.scheme.mode() == Mode::Rm;
        let jetty = if is_rm { self.jetties.shared } else { self.link(id).jetty };
        let buffer = self.device.send_slots.part(frame.slot, frame.len as usize);
        // SAFETY: the slot is freed when the request ends, and outlives every jetty.
        jetty.is_some_and(|jetty| unsafe {
            self.post(id, jetty, buffer, Work::Send, Purpose::Frame(frame))
        })
    }

    /// Returns false if there is no room, or if the link has been doomed for a failure.
    ///
    /// # Safety
    /// The link is open. The buffers and their segments stay valid until the request has ended.
    #[inline]
    pub(super) unsafe fn post(
        &mut self,
        link: LinkId,
        jetty: usize,
        local: abi::Sge,
        work: Work,
        purpose: Purpose,
    ) -> bool {
        let entry = &mut self.jetties.table[jetty];
        let Some(target) = &self.table[link.0 as usize].target else { return false };
        if !entry.has_room() || self.requests.len() >= self.device.context().profile.max_requests()
        {
            return false;
        }
        let name = self.requests.insert(Request { link, jetty, purpose });
        // SAFETY: the caller's promise. The link keeps its target while it has requests.
        let posted = unsafe { entry.jetty.post(target, local, work, name.data().as_ffi()) };
        if let Ok(true) = posted {
            entry.under_way += 1;
            return true;
        }
        self.requests.remove(name);
        // With nothing under way, no completion would announce that there is room.
        self.must_poll_again |= entry.under_way == 0;
        if let Err(cause) = posted {
            self.read_device_events();
            let what = format_args!("is cut off, for the device takes no request: {cause}");
            let cause = self.link(link).error(ErrorKind::Closed, what);
            self.doom(link, cause);
            self.on_jetty_failed(jetty);
        }
        false
    }

    pub(super) fn requests_on(&self, jetty: usize) -> Vec<(u64, LinkId)> {
        let on_it = self.requests.iter().filter(|(_, request)| request.jetty == jetty);
        on_it.map(|(name, request)| (name.data().as_ffi(), request.link)).collect()
    }

    #[inline]
    pub(super) fn on_request_ended(&mut self, name: u64, status: u32) {
        let request = self.requests.remove(KeyData::from_ffi(name).into());
        let Some(Request { link: id, jetty, purpose }) = request else { return };
        self.jetties.table[jetty].under_way -= 1;
        self.note_room();
        if status != abi::CR_SUCCESS && self.on_request_failed(id, jetty, purpose, status) {
            return;
        }
        match purpose {
            Purpose::Frame(frame) => self.device.free_send_slots.push(frame.slot),
            Purpose::Transfer { number, .. } => self.on_pages_done(id, number, status),
        }
        let link = self.link(id);
        link.under_way -= 1;
        if link.cause().is_some() {
            self.tidy(id);
        } else if link.under_way == 0 {
            link.arrived = link.flow.sent;
        }
    }

    /// Returns whether the request is to be made again.
    #[cold]
    fn on_request_failed(
        &mut self,
        id: LinkId,
        jetty: usize,
        purpose: Purpose,
        status: u32,
    ) -> bool {
        if let (abi::CR_REM_ACCESS_ABORT_ERR, Purpose::Transfer { is_frame: false, .. }) =
            (status, purpose)
        {
            // A revoked key is no fault of the link, and leaves no gap in its frames.
            return false;
        }
        if self.jetties.table[jetty].role == Role::Shared {
            // Whether or not the device goes on, what follows a dead peer's frames would have to
            // wait for each of them to time out.
            self.stop_jetty(jetty);
            if let (abi::CR_WR_FLUSH_ERR | abi::CR_WR_UNHANDLED, Purpose::Frame(frame)) =
                (status, purpose)
                && frame.attempts < MAX_ATTEMPTS
                && self.link(id).is_open()
            {
                self.unsent.push_back((id, Frame { attempts: frame.attempts + 1, ..frame }));
                return true;
            }
        }
        // The device's events, or the peer's last words, say more than a status does.
        self.read_device_events();
        self.read_lifeline(id);
        let (link, name) = (self.link(id), abi::status_name(status));
        let what = match status {
            abi::CR_REM_ACCESS_ABORT_ERR => format!("refused an access ({name})"),
            abi::CR_ACK_TIMEOUT_ERR => format!(
                "no longer answers ({name}): it has ended, or the path to it has failed; if that \
                 is only congested, raise WEFTLINK_URMA_ACK_TIMEOUT"
            ),
            _ => format!("is cut off, for a request ended with {name}; see `dmesg`"),
        };
        let cause = link.error(ErrorKind::Closed, what);
        self.doom(id, cause);
        false
    }

    #[cold]
    pub(super) fn resend(&mut self) {
        while let Some(&(id, frame)) = self.unsent.front() {
            if !self.link(id).is_open() {
                self.device.free_send_slots.push(frame.slot);
                self.link(id).under_way -= 1;
                self.tidy(id);
            } else if !self.post_frame(id, frame) {
                return;
            }
            self.unsent.pop_front();
        }
    }

    #[inline]
    pub(super) fn add_to_backlog(&mut self, id: LinkId) {
        if !std::mem::replace(&mut self.link(id).is_in_backlog, true) {
            self.backlog.push_back(id);
        }
    }

    /// Sends what links owe their peers. Those that find no room are tried again in the next poll.
    pub(super) fn work_off_backlog(&mut self) {
        for _ in 0..self.backlog.len() {
            let Some(id) = self.backlog.pop_front() else { break };
            self.link(id).is_in_backlog = false;
            let mut is_done = self.send_replies(id) & self.advance_transfers(id);
            if self.link(id).flow.owes_credit() {
                // SAFETY: it has no body.
                is_done &= unsafe { self.send_frame(id, frame::CREDIT, &[], NO_BYTES) };
            }
            if !is_done && self.link(id).cause().is_none() {
                self.add_to_backlog(id);
            }
        }
    }

    pub(crate) fn is_drained(&mut self, id: LinkId) -> bool {
        self.usable(id).map_or(true, |link| {
            link.under_way == 0 && link.transfers.is_empty() && link.replies.is_empty()
        })
    }
}
