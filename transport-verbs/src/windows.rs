//! Giving peers a part of a registration for a while, without entering the kernel.
//!
//! Binding and unbinding are requests on a queue pair, and a link's may be stuck behind a stalled
//! peer. So they have a queue pair of their own, which is connected to itself and sends nothing.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use weftlink_transport::{Error, Result, unwind};

use crate::ibv::{CompletionQueue, Domain, QueuePair, Registration, Window, sys};
use crate::link::{Link, State};
use crate::port::Route;
use crate::wire::{Address, End, Terms};

/// ConnectX binds no more.
const MAX_LEN: usize = 1 << 31;
/// A window has 256 keys, and binding and unbinding take one each.
const USES_PER_ROUND: usize = 128;
/// A window that has used all its keys waits for this many others to do so. Its addresses cannot
/// be random as a region's are, so only that keeps a revoked key from working again soon.
const RESTING: usize = 1024;
/// A device takes microseconds.
const PATIENCE: Duration = Duration::from_secs(2);

/// Dropping it ends the access too, but through the kernel.
pub(crate) struct Binding {
    /// Declared first, for a registration cannot be freed while a window is bound to it.
    pub(crate) window: Window,
    registration: Arc<Registration>,
    uses: usize,
}

pub(crate) struct Windows {
    /// `None` once a request has failed. Parts are then registered on their own.
    queue_pair: Option<QueuePair>,
    completions: Arc<CompletionQueue>,
    /// Each with the number of its uses.
    ready: Vec<(Window, usize)>,
    resting: VecDeque<Window>,
    domain: Arc<Domain>,
}

impl Windows {
    pub(crate) fn open(domain: &Arc<Domain>, route: &Route, own: Address) -> Result<Self> {
        let window =
            Window::new(domain).map_err(|cause| Error::system("make a memory window", cause))?;
        let completions = CompletionQueue::new(&domain.context, 2)?;
        let capacity = sys::ibv_qp_cap {
            max_send_wr: 2,
            max_recv_wr: 1,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        let pair = QueuePair::new(domain, sys::IBV_QPT_RC, capacity, [&completions; 2], None)?;
        let terms = Terms { queue_pair: pair.number, mtu: route.mtu as u16, ..Terms::zeroed() };
        let mut link = Link::new(State::Open, pair, End(0), own);
        link.connect(route, &terms, 1)
            .map_err(|cause| Error::system("connect a queue pair to itself", cause))?;
        Ok(Self {
            queue_pair: link.queue_pair,
            completions,
            ready: vec![(window, 0)],
            resting: VecDeque::new(),
            domain: domain.clone(),
        })
    }

    /// # Safety
    /// The memory stays valid for `flags` until the binding has been ended or dropped.
    pub(crate) unsafe fn bind(
        &mut self,
        registration: &Arc<Registration>,
        (base, len): (u64, usize),
        flags: sys::ibv_access_flags,
    ) -> Option<Binding> {
        if self.queue_pair.is_none() || len > MAX_LEN {
            return None;
        }
        let (window, uses) = match self.ready.pop() {
            Some(ready) => ready,
            None if self.resting.len() > RESTING => (self.resting.pop_front()?, 0),
            None => (Window::new(&self.domain).ok()?, 0),
        };
        let mut binding = Binding { window, registration: registration.clone(), uses: uses + 1 };
        // SAFETY: the caller's promise.
        unsafe { self.change(&mut binding, (base, len), flags) }.then_some(binding)
    }

    /// Afterwards the device refuses the binding's key.
    pub(crate) fn unbind(&mut self, mut binding: Binding) {
        let nothing = (binding.registration.base, 0);
        // SAFETY: it names no memory.
        if !unsafe { self.change(&mut binding, nothing, 0) } {
            return;
        }
        match binding.uses {
            USES_PER_ROUND => self.resting.push_back(binding.window),
            uses => self.ready.push((binding.window, uses)),
        }
    }

    /// Returns whether the change has been made. If not, the binding must be dropped.
    ///
    /// # Safety
    /// As for [`bind`](Self::bind).
    unsafe fn change(
        &mut self,
        Binding { window, registration, .. }: &mut Binding,
        range: (u64, usize),
        flags: sys::ibv_access_flags,
    ) -> bool {
        let Some(queue_pair) = &self.queue_pair else { return false };
        // SAFETY: the caller's promise, and the binding keeps the registration.
        let posted = unsafe { window.post_bind(queue_pair, registration, range, flags) };
        if posted.is_err() || !self.await_completion() {
            unwind::contain(|| {
                log::warn!("the RDMA device did not bind a memory window, so registering is slower")
            });
            self.queue_pair = None;
        }
        self.queue_pair.is_some()
    }

    fn await_completion(&self) -> bool {
        let started = Instant::now();
        loop {
            let is_late = started.elapsed() > PATIENCE;
            match self.completions.poll_one() {
                Some(completion) => return completion.status == sys::IBV_WC_SUCCESS,
                None if is_late => return false,
                None => std::hint::spin_loop(),
            }
        }
    }
}
