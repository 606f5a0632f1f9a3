//! Turning completions into events, and sleeping until there are some.

use weftlink_transport::{Error, ErrorKind, Event, HEADER_BYTES, LinkId, Result};

use super::{Links, PORT_IS_DOWN, Ready};
use crate::ibv::sys;
use crate::link::{Request, State};
use crate::receives::Receives;
use crate::wake::Source;
use crate::wire::MAX_PAYLOAD;

impl Links {
    #[inline]
    pub(crate) fn poll(&mut self) -> Option<Event<'_>> {
        self.advance();
        Some(match self.ready.pop_front()? {
            Ready::Message { link, slot, payload_len } => {
                self.lent = Some(slot);
                // SAFETY: the slot is recycled by a later call, which ends this borrow.
                let (header, payload) = unsafe { self.receives.message(slot, payload_len) };
                Event::Message { link, header, payload }
            }
            Ready::Notified { link, value } => Event::Notified { link, value },
            Ready::Completed { token, result } => Event::Completed { token, result },
            Ready::Accepted { link } => Event::Accepted { link },
            Ready::Closed { link, cause } => Event::Closed { link, cause },
        })
    }

    /// Afterwards there is an event ready, or the completion queue has been seen empty.
    #[inline]
    fn advance(&mut self) {
        if let Some(slot) = self.lent.take() {
            self.receives.recycle(slot);
        }
        self.post_batch();
        while self.ready.is_empty() && self.harvest() {}
        if (self.receives.has_a_batch() || self.ready.is_empty() && self.receives.spent() > 0)
            && let Err(cause) = self.receives.replenish()
        {
            self.break_down(format_args!("it takes no receive buffers: {cause}"));
        }
        self.reap();
    }

    pub(crate) fn maintain(&mut self) -> bool {
        let sources = self.wake.ready();
        for source in &sources {
            match source {
                Source::Completions => self.completions.clear_wake_ups(),
                Source::Mail => self.read_mail(),
                Source::Device => drop(self.read_device_events()),
                Source::Tick => self.on_tick(),
            }
        }
        self.reap();
        !sources.is_empty()
    }

    pub(crate) fn arm(&mut self) -> bool {
        if let Err(cause) = self.completions.request_wake_up() {
            self.break_down(format_args!("it cannot wake a sleeper: {cause}"));
        }
        self.advance();
        !std::mem::take(&mut self.has_made_room) && self.ready.is_empty()
    }

    /// Polls the completion queue once, and returns whether it held anything.
    #[inline]
    pub(super) fn harvest(&mut self) -> bool {
        let count = self.completions.poll(&mut self.polled);
        for index in 0..count {
            let completion = self.polled[index];
            match (self.by_queue_pair.get(&completion.qp_num), Receives::slot_of(&completion)) {
                (Some(&id), Some(slot)) => self.on_receive(id, slot, &completion),
                (Some(&id), None) => self.on_send(id, &completion),
                (None, Some(slot)) => self.receives.recycle(slot),
                (None, None) => {}
            }
        }
        count > 0
    }

    #[inline]
    fn on_receive(&mut self, id: LinkId, slot: u32, completion: &sys::ibv_wc) {
        let link = self.link(id);
        link.was_heard = true;
        let is_garbled = link.is_garbled;
        if link.state == State::Answered {
            // The caller's first message has overtaken its letter.
            self.open(id);
        }
        let payload_len = (completion.byte_len as usize).wrapping_sub(HEADER_BYTES);
        match (completion.status, completion.opcode) {
            _ if is_garbled => {}
            (sys::IBV_WC_SUCCESS, sys::IBV_WC_RECV) if payload_len <= MAX_PAYLOAD => {
                return self.ready.push_back(Ready::Message { link: id, slot, payload_len });
            }
            (sys::IBV_WC_SUCCESS, sys::IBV_WC_RECV_RDMA_WITH_IMM) => {
                // SAFETY: both members of the union are plain numbers.
                let value = u32::from_be(unsafe { completion.__bindgen_anon_1.imm_data });
                self.ready.push_back(Ready::Notified { link: id, value });
            }
            (status, _) => {
                self.link(id).is_garbled = true;
                let cause = self.explain(id, status);
                self.doom(id, cause);
            }
        }
        self.receives.recycle(slot);
    }

    #[inline]
    fn on_send(&mut self, id: LinkId, completion: &sys::ibv_wc) {
        self.link(id).was_heard = true;
        if completion.status == sys::IBV_WC_SUCCESS {
            return self.retire(id, completion.wr_id, || Ok(()));
        }
        let error = self.explain(id, completion.status);
        // Only the request that was refused has an access error. The others lose their link.
        self.doom(id, Error::new(ErrorKind::Closed, &error));
        self.retire(id, completion.wr_id, || Err(error.clone()));
    }

    /// Ends a link's requests up to `last_id`. Each one with a token has a completion of its own,
    /// so `result` is never given to one that succeeded earlier.
    #[inline]
    pub(super) fn retire(&mut self, id: LinkId, last_id: u64, result: impl Fn() -> Result<()>) {
        let link = &mut self.table[id.0 as usize];
        while let Some(request) = link.retire(last_id) {
            self.under_way -= 1;
            match request {
                Request::Nothing => {}
                Request::FreeSlot(slot) => {
                    link.slots_held -= 1;
                    self.free_send_slots.push(slot);
                }
                Request::Complete(token) => {
                    self.ready.push_back(Ready::Completed { token, result: result() })
                }
            }
        }
        self.note_room();
    }

    /// What a completion that ends a link means to a user.
    #[cold]
    fn explain(&self, id: LinkId, status: sys::ibv_wc_status) -> Error {
        let (link, context) = (&self.table[id.0 as usize], &self.domain.context);
        let (peer, what) = (link.peer, context.library.describe_status(status));
        let (kind, cause) = match (status, &link.cause) {
            (sys::IBV_WC_REM_ACCESS_ERR, _) => (
                ErrorKind::Access,
                format!("{peer} refused an access: its key is wrong or revoked"),
            ),
            (_, Some(cause)) => return cause.clone(),
            (sys::IBV_WC_SUCCESS | sys::IBV_WC_LOC_LEN_ERR, _) => (
                ErrorKind::Protocol,
                format!("{peer} sent a malformed message; run one release of Weftlink everywhere"),
            ),
            _ if !self.route.is_up() => (ErrorKind::Closed, PORT_IS_DOWN.into()),
            (sys::IBV_WC_RETRY_EXC_ERR, _) => (
                ErrorKind::Closed,
                format!(
                    "{peer} no longer answers: its process has ended, or the network has failed; \
                     if that is only congested, raise WEFTLINK_VERBS_ACK_TIMEOUT"
                ),
            ),
            _ => (ErrorKind::Closed, format!("the link to {peer} has failed: {what}")),
        };
        Error::new(kind, cause)
    }
}
