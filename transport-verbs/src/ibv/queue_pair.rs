//! Queue pairs, and what they need in order to send and receive.

use std::io;
use std::ptr::null_mut;
use std::sync::Arc;

use weftlink_transport::Result;

use super::{CompletionQueue, Domain, Handle, check, pinning_error, sys};

pub(crate) struct QueuePair {
    pub(super) handle: Handle<sys::ibv_qp>,
    domain: Arc<Domain>,
    _completions: [Arc<CompletionQueue>; 2],
    _receives: Option<Arc<SharedReceiveQueue>>,
    pub(crate) number: u32,
    pub(crate) max_inline: usize,
}

impl QueuePair {
    /// `completions` are those of sends and of receives.
    pub(crate) fn new(
        domain: &Arc<Domain>,
        kind: sys::ibv_qp_type,
        capacity: sys::ibv_qp_cap,
        completions: [&Arc<CompletionQueue>; 2],
        receives: Option<&Arc<SharedReceiveQueue>>,
    ) -> Result<Self> {
        let mut wanted = sys::ibv_qp_init_attr {
            send_cq: completions[0].handle.as_ptr(),
            recv_cq: completions[1].handle.as_ptr(),
            srq: receives.map_or(null_mut(), |queue| queue.handle.as_ptr()),
            cap: capacity,
            qp_type: kind,
            // With this set, ConnectX leaves short reads for its driver to copy, and that takes a
            // region's base for a pointer.
            sq_sig_all: 0,
            ..Default::default()
        };
        let calls = domain.calls();
        // SAFETY: everything that it names is kept.
        let handle = unsafe {
            Handle::new(
                calls.ibv_create_qp(domain.handle.as_ptr(), &mut wanted),
                calls.ibv_destroy_qp,
            )
        }
        .map_err(|cause| pinning_error("create a queue pair", cause))?;
        Ok(Self {
            // SAFETY: it has just been made.
            number: unsafe { (*handle.as_ptr()).qp_num },
            handle,
            domain: domain.clone(),
            _completions: completions.map(Arc::clone),
            _receives: receives.cloned(),
            max_inline: capacity.max_inline_data as usize,
        })
    }

    /// Moves it to `state`, and sets those of the `attributes` that `mask` names.
    pub(crate) fn enter(
        &self,
        state: sys::ibv_qp_state,
        attributes: &sys::ibv_qp_attr,
        mask: sys::ibv_qp_attr_mask,
    ) -> io::Result<()> {
        let mut attributes = sys::ibv_qp_attr { qp_state: state, ..*attributes };
        let mask = (mask | sys::IBV_QP_STATE) as i32;
        // SAFETY: the queue pair is alive, and the kernel checks the attributes.
        check(unsafe {
            self.domain.calls().ibv_modify_qp(self.handle.as_ptr(), &mut attributes, mask)
        })
    }

    /// Posts a chain of requests, and rings the doorbell once.
    ///
    /// # Safety
    /// The chain is valid, and the device may use the memory that it names until it completes.
    #[inline]
    pub(crate) unsafe fn post_send(&self, first: *mut sys::ibv_send_wr) -> io::Result<()> {
        let post = self.domain.context.driver().post_send.expect("every driver has it");
        // SAFETY: the caller's promise.
        check(unsafe { post(self.handle.as_ptr(), first, &mut null_mut()) })
    }

    /// # Safety
    /// The device may write the segment until the receive completes.
    pub(crate) unsafe fn post_receive(&self, id: u64, mut segment: sys::ibv_sge) -> io::Result<()> {
        let post = self.domain.context.driver().post_recv.expect("every driver has it");
        let mut request =
            sys::ibv_recv_wr { wr_id: id, next: null_mut(), sg_list: &mut segment, num_sge: 1 };
        // SAFETY: the caller's promise.
        check(unsafe { post(self.handle.as_ptr(), &mut request, &mut null_mut()) })
    }
}

pub(crate) struct SharedReceiveQueue {
    handle: Handle<sys::ibv_srq>,
    domain: Arc<Domain>,
}

impl SharedReceiveQueue {
    pub(crate) fn new(domain: &Arc<Domain>, entries: usize) -> Result<Arc<Self>> {
        let attr = sys::ibv_srq_attr { max_wr: entries as u32, max_sge: 1, srq_limit: 0 };
        let (calls, mut wanted) =
            (domain.calls(), sys::ibv_srq_init_attr { srq_context: null_mut(), attr });
        // SAFETY: the domain is kept.
        let handle = unsafe {
            Handle::new(
                calls.ibv_create_srq(domain.handle.as_ptr(), &mut wanted),
                calls.ibv_destroy_srq,
            )
        }
        .map_err(|cause| pinning_error("create a shared receive queue", cause))?;
        Ok(Arc::new(Self { handle, domain: domain.clone() }))
    }

    /// # Safety
    /// As for [`QueuePair::post_send`].
    #[inline]
    pub(crate) unsafe fn post(&self, first: *mut sys::ibv_recv_wr) -> io::Result<()> {
        let post = self.domain.context.driver().post_srq_recv.expect("it made the queue");
        // SAFETY: the caller's promise.
        check(unsafe { post(self.handle.as_ptr(), first, &mut null_mut()) })
    }
}

/// Where a datagram goes.
pub(crate) struct AddressHandle {
    handle: Handle<sys::ibv_ah>,
    _domain: Arc<Domain>,
}

impl AddressHandle {
    /// On RoCE this may wait for the neighbour's Ethernet address.
    pub(crate) fn new(domain: &Arc<Domain>, mut path: sys::ibv_ah_attr) -> io::Result<Self> {
        let calls = domain.calls();
        // SAFETY: the domain is kept.
        let handle = unsafe {
            Handle::new(
                calls.ibv_create_ah(domain.handle.as_ptr(), &mut path),
                calls.ibv_destroy_ah,
            )
        }?;
        Ok(Self { handle, _domain: domain.clone() })
    }

    pub(crate) fn as_ptr(&self) -> *mut sys::ibv_ah {
        self.handle.as_ptr()
    }
}
