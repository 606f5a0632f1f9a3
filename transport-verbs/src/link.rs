//! One end of a link: its queue pair, and the requests that are under way on it.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use weftlink_transport::{Error, Token};

use crate::ibv::{QueuePair, sys};
use crate::port::Route;
use crate::wire::{Address, End, Terms};

/// The most requests that a link has under way.
pub(crate) const DEPTH: usize = 64;
/// At least one request in this many asks for a completion, which also ends those before it.
const SIGNAL_EVERY: usize = 16;
const MAX_READS: i32 = 16;
/// Soft-RoCE takes 7 to mean for ever, and would never report a dead peer.
const RETRIES: u8 = 6;
/// A peer that is out of buffers has only not polled yet.
const RETRY_FOR_EVER: u8 = 7;
/// The code for 0.12 ms, about the time in which a receiver works through its buffers.
const NOT_READY_PAUSE: u8 = 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// It has sent a call, and waits for the answer.
    Calling,
    /// It has answered. Until the caller is ready, packets to it would be lost.
    Answered,
    Open,
    /// It has no queue pair, or is about to lose it.
    Ended,
}

/// What to do when a request has ended.
#[derive(Clone, Copy)]
pub(crate) enum Request {
    Nothing,
    FreeSlot(u32),
    Complete(Token),
}

/// A link whose port has been down must show that it still works.
#[derive(Clone, Copy)]
pub(crate) struct Trial {
    /// When the port went down, or was seen to be back.
    pub(crate) since: Instant,
    /// Once it is back, the requests before this id have to end.
    pub(crate) next_id: Option<u64>,
}

pub(crate) struct Link {
    pub(crate) state: State,
    pub(crate) queue_pair: Option<QueuePair>,
    pub(crate) end: End,
    pub(crate) peer: Address,
    /// The address and key of the word that a flush reads.
    pub(crate) flush_word: (u64, u32),
    /// Why it ended.
    pub(crate) cause: Option<Error>,
    /// Whether the peer has shown any sign of life since the last tick.
    pub(crate) was_heard: bool,
    /// Set once a message is lost, so that none after it is delivered.
    pub(crate) is_garbled: bool,
    pub(crate) trial: Option<Trial>,
    pub(crate) slots_held: usize,
    requests: VecDeque<Request>,
    /// The id of the first of the `requests`. The others count on from it.
    first_id: u64,
    /// How many of the last requests asked for no completion.
    unsignalled: usize,
}

impl Link {
    pub(crate) fn new(state: State, queue_pair: QueuePair, end: End, peer: Address) -> Self {
        Self {
            state,
            queue_pair: Some(queue_pair),
            end,
            peer,
            flush_word: (0, 0),
            cause: None,
            was_heard: true,
            is_garbled: false,
            trial: None,
            slots_held: 0,
            requests: VecDeque::with_capacity(DEPTH),
            first_id: 0,
            unsignalled: 0,
        }
    }

    /// Random, so that a late packet for an earlier owner of the queue pair's number is refused.
    pub(crate) fn first_packet(end: End) -> u32 {
        (end.0 >> 40) as u32
    }

    pub(crate) fn max_reads(device_limit: i32) -> u8 {
        device_limit.clamp(0, MAX_READS) as u8
    }

    /// How long a device goes on repeating a packet.
    pub(crate) fn retry_time(ack_timeout: u8) -> Duration {
        Duration::from_nanos(4096 << ack_timeout) * u32::from(RETRIES + 1)
    }

    /// Points the queue pair at the peer's. The kernel checks the peer's numbers.
    pub(crate) fn connect(
        &mut self,
        route: &Route,
        terms: &Terms,
        ack_timeout: u8,
    ) -> io::Result<()> {
        let Some(queue_pair) = &self.queue_pair else { return Ok(()) };
        let limits = &route.context.limits;
        let mut rights = sys::IBV_ACCESS_REMOTE_READ | sys::IBV_ACCESS_REMOTE_WRITE;
        if limits.atomic_cap != sys::IBV_ATOMIC_NONE {
            rights |= sys::IBV_ACCESS_REMOTE_ATOMIC;
        }
        let attributes = sys::ibv_qp_attr {
            port_num: route.port,
            qp_access_flags: rights,
            ah_attr: route.path_to(&self.peer),
            path_mtu: route.mtu.min(terms.mtu.into()).max(sys::IBV_MTU_256),
            dest_qp_num: terms.queue_pair,
            rq_psn: terms.first_packet,
            sq_psn: Self::first_packet(self.end),
            max_dest_rd_atomic: Self::max_reads(limits.max_qp_rd_atom),
            max_rd_atomic: Self::max_reads(limits.max_qp_init_rd_atom.min(terms.max_reads.into())),
            min_rnr_timer: NOT_READY_PAUSE,
            timeout: ack_timeout,
            retry_cnt: RETRIES,
            rnr_retry: RETRY_FOR_EVER,
            ..Default::default()
        };
        let initial = sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT | sys::IBV_QP_ACCESS_FLAGS;
        let receiving = sys::IBV_QP_AV
            | sys::IBV_QP_PATH_MTU
            | sys::IBV_QP_DEST_QPN
            | sys::IBV_QP_RQ_PSN
            | sys::IBV_QP_MAX_DEST_RD_ATOMIC
            | sys::IBV_QP_MIN_RNR_TIMER;
        let sending = sys::IBV_QP_SQ_PSN
            | sys::IBV_QP_MAX_QP_RD_ATOMIC
            | sys::IBV_QP_TIMEOUT
            | sys::IBV_QP_RETRY_CNT
            | sys::IBV_QP_RNR_RETRY;
        self.flush_word = (terms.flush_address, terms.flush_key);
        queue_pair.enter(sys::IBV_QPS_INIT, &attributes, initial)?;
        queue_pair.enter(sys::IBV_QPS_RTR, &attributes, receiving)?;
        queue_pair.enter(sys::IBV_QPS_RTS, &attributes, sending)
    }

    #[inline]
    pub(crate) fn under_way(&self) -> usize {
        self.requests.len()
    }

    #[inline]
    pub(crate) fn next_id(&self) -> u64 {
        self.first_id + self.requests.len() as u64
    }

    pub(crate) fn has_ended_all_before(&self, id: u64) -> bool {
        self.first_id >= id
    }

    /// Whether completions will come for all that is under way.
    pub(crate) fn is_all_signalled(&self) -> bool {
        self.unsignalled == 0
    }

    /// Records a request. Returns its id, and whether it is to ask for a completion.
    #[inline]
    pub(crate) fn begin(&mut self, request: Request, must_signal: bool) -> (u64, bool) {
        let id = self.next_id();
        self.requests.push_back(request);
        let signals = must_signal || self.unsignalled + 1 == SIGNAL_EVERY;
        self.unsignalled = if signals { 0 } else { self.unsignalled + 1 };
        (id, signals)
    }

    /// Takes the oldest request, unless its id is above `last_id`.
    #[inline]
    pub(crate) fn retire(&mut self, last_id: u64) -> Option<Request> {
        let request = self.requests.pop_front_if(|_| self.first_id <= last_id)?;
        self.first_id += 1;
        Some(request)
    }
}
