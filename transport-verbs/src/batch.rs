//! Work requests that go to one queue pair with one doorbell.

use std::io;

use arrayvec::ArrayVec;
use weftlink_transport::{Header, LinkId, Token};

use crate::ibv::{QueuePair, sys};

const MAX_REQUESTS: usize = 16;
/// With its own headers, a request with this much data fills four 64-byte blocks on ConnectX.
pub(crate) const MAX_INLINE: usize = 220;

pub(crate) struct Batch {
    /// Whose requests these are, if there are any.
    pub(crate) link: LinkId,
    requests: ArrayVec<(sys::ibv_send_wr, sys::ibv_sge), MAX_REQUESTS>,
    /// The bytes of each inline request.
    inline: Box<[[u8; MAX_INLINE]; MAX_REQUESTS]>,
    /// The sends that were held back, and end when the batch is posted.
    pub(crate) held: ArrayVec<Token, MAX_REQUESTS>,
}

// SAFETY: its pointers are set only while it is being posted.
unsafe impl Send for Batch {}

impl Batch {
    pub(crate) fn new() -> Self {
        let inline = Box::new([[0; _]; _]);
        Self { link: LinkId(0), requests: ArrayVec::new(), inline, held: ArrayVec::new() }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    #[inline]
    pub(crate) fn is_full(&self) -> bool {
        self.requests.is_full()
    }

    /// Keeps a message for the inline request that is pushed next.
    #[inline]
    pub(crate) fn stage(&mut self, header: &Header, payload: &[u8]) -> sys::ibv_sge {
        let bytes = &mut self.inline[self.requests.len()][..header.len() + payload.len()];
        bytes[..header.len()].copy_from_slice(header);
        bytes[header.len()..].copy_from_slice(payload);
        sys::ibv_sge { addr: bytes.as_ptr() as u64, length: bytes.len() as u32, lkey: 0 }
    }

    /// # Safety
    /// The device may use the segment, as the request says, until the request has ended.
    #[inline]
    pub(crate) unsafe fn push(&mut self, request: sys::ibv_send_wr, segment: sys::ibv_sge) {
        self.requests.push((request, segment));
    }

    /// Posts the requests, of which there must be some.
    #[inline]
    pub(crate) fn post(&mut self, queue_pair: &QueuePair) -> io::Result<()> {
        let mut next = std::ptr::null_mut();
        for (request, segment) in self.requests.iter_mut().rev() {
            // To some devices, a segment of no bytes means one of 2 GiB.
            request.num_sge = (segment.length > 0).into();
            (request.sg_list, request.next) = (segment, next);
            next = request;
        }
        // SAFETY: the chain is whole, and `push` was promised the rest.
        let posted = unsafe { queue_pair.post_send(next) };
        self.requests.clear();
        posted
    }
}
