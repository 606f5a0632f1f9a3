//! An unreliable datagram queue pair that carries letters.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use weftlink_transport::{Error, Result};

use crate::ibv::{AddressHandle, CompletionQueue, Domain, QueuePair, Slots, sys};
use crate::port::Route;
use crate::wire::{self, Address, Letter};

const RECEIVES: u32 = 256;
/// The slot after those that receive.
const SEND_SLOT: u32 = RECEIVES;
const SLOT_BYTES: usize = 256;
/// The room that a device leaves before each datagram, for its routing header.
const ROUTING_HEADER_BYTES: usize = 40;
/// Both ends must agree on it. Its top bit is clear, for such keys need no privilege.
const QUEUE_KEY: u32 = 0x7765_6674;
const LONGEST_SEND: Duration = Duration::from_secs(1);

pub(super) struct Socket {
    queue_pair: QueuePair,
    slots: Slots,
    sent: Arc<CompletionQueue>,
    received: Arc<CompletionQueue>,
    domain: Arc<Domain>,
    route: Route,
}

impl Socket {
    pub(super) fn open(domain: &Arc<Domain>, route: &Route) -> Result<Self> {
        let sent = CompletionQueue::new(&domain.context, 2)?;
        let received = CompletionQueue::new(&domain.context, RECEIVES as usize)?;
        let capacity = sys::ibv_qp_cap {
            max_send_wr: 2,
            max_recv_wr: RECEIVES,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        let socket = Self {
            queue_pair: QueuePair::new(
                domain,
                sys::IBV_QPT_UD,
                capacity,
                [&sent, &received],
                None,
            )?,
            slots: Slots::new(domain, RECEIVES as usize + 1, SLOT_BYTES, 0)?,
            sent,
            received,
            domain: domain.clone(),
            route: route.clone(),
        };
        socket.start().map_err(|cause| Error::system("start a datagram queue pair", cause))?;
        Ok(socket)
    }

    fn start(&self) -> io::Result<()> {
        let attributes =
            sys::ibv_qp_attr { port_num: self.route.port, qkey: QUEUE_KEY, ..Default::default() };
        let initial = sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT | sys::IBV_QP_QKEY;
        self.queue_pair.enter(sys::IBV_QPS_INIT, &attributes, initial)?;
        (0..RECEIVES).try_for_each(|slot| self.post_receive(slot))?;
        self.queue_pair.enter(sys::IBV_QPS_RTR, &attributes, 0)?;
        self.queue_pair.enter(sys::IBV_QPS_RTS, &attributes, sys::IBV_QP_SQ_PSN)
    }

    /// A queue pair stops at its first error, such as a port that is down. This keeps its number.
    fn restart(&self) {
        if self.queue_pair.enter(sys::IBV_QPS_RESET, &Default::default(), 0).is_ok() {
            while self.sent.poll_one().or_else(|| self.received.poll_one()).is_some() {}
            // If this fails, so does the next send, which tries again.
            let _ = self.start();
        }
    }

    fn post_receive(&self, slot: u32) -> io::Result<()> {
        // SAFETY: the slot is not read until its receive completes, and outlives the queue pair.
        unsafe {
            self.queue_pair.post_receive(slot.into(), self.slots.segment(slot, 0, SLOT_BYTES))
        }
    }

    pub(super) fn number(&self) -> u32 {
        self.queue_pair.number
    }

    /// Returns once the letter has left. A failure counts as its loss on the way.
    pub(super) fn send(&mut self, to: &Address, letter: &Letter) {
        let Ok(destination) = AddressHandle::new(&self.domain, self.route.path_to(to)) else {
            return;
        };
        let mut segment = self.slots.segment(SEND_SLOT, 0, size_of::<Letter>());
        let mut request = sys::ibv_send_wr {
            sg_list: &mut segment,
            num_sge: 1,
            opcode: sys::IBV_WR_SEND,
            send_flags: sys::IBV_SEND_SIGNALED,
            ..Default::default()
        };
        request.wr.ud.ah = destination.as_ptr();
        request.wr.ud.remote_qpn = to.queue_pair;
        request.wr.ud.remote_qkey = QUEUE_KEY;
        // SAFETY: the slot and the destination are left alone until the send has completed or the
        // queue pair has been reset.
        let posted = unsafe {
            self.slots
                .at(SEND_SLOT, 0, size_of::<Letter>())
                .cast::<Letter>()
                .write_unaligned(*letter);
            self.queue_pair.post_send(&mut request)
        };
        if posted.is_err() || !self.await_send() {
            self.restart();
        }
    }

    fn await_send(&self) -> bool {
        let started = Instant::now();
        loop {
            let is_late = started.elapsed() > LONGEST_SEND;
            match self.sent.poll_one() {
                Some(completion) => return completion.status == sys::IBV_WC_SUCCESS,
                None if is_late => return false,
                // Yielding would hand a whole time slice to a rank that spins on this core.
                None => std::thread::sleep(Duration::from_micros(20)),
            }
        }
    }

    /// The next well-formed letter.
    pub(super) fn receive(&mut self) -> Option<Letter> {
        loop {
            let completion = self.received.poll_one()?;
            if completion.status != sys::IBV_WC_SUCCESS {
                self.restart();
                return None;
            }
            let (slot, len) =
                (completion.wr_id as u32, SLOT_BYTES.min(completion.byte_len as usize));
            // SAFETY: the device has finished with the slot.
            let datagram = unsafe { std::slice::from_raw_parts(self.slots.at(slot, 0, len), len) };
            let letter =
                wire::decode("letter", datagram.get(ROUTING_HEADER_BYTES..).unwrap_or_default());
            if self.post_receive(slot).is_err() {
                self.restart();
            }
            if let Ok(letter) = letter {
                return Some(letter);
            }
        }
    }

    /// Makes the next datagram wake the handle.
    pub(super) fn arm(&self) {
        self.received.clear_wake_ups();
        // It fails only if the device has gone, and then no datagram comes.
        let _ = self.received.request_wake_up();
    }

    pub(super) fn wake_handle(&self) -> BorrowedFd<'_> {
        self.received.wake_handle()
    }
}
