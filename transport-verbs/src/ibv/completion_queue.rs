//! A completion queue, with the channel through which it wakes a sleeper.

use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::Arc;

use weftlink_transport::Result;

use super::{Context, Handle, check, make_nonblocking, pinning_error, sys};

pub(crate) struct CompletionQueue {
    pub(super) handle: Handle<sys::ibv_cq>,
    channel: Handle<sys::ibv_comp_channel>,
    context: Arc<Context>,
}

impl CompletionQueue {
    pub(crate) fn new(context: &Arc<Context>, entries: usize) -> Result<Arc<Self>> {
        let (calls, device) = (&context.library.calls, context.as_ptr());
        let create = || {
            // SAFETY: the context is open. It and the channel outlive the queue.
            let queue = unsafe {
                let channel = calls.ibv_create_comp_channel(device);
                let channel = Handle::new(channel, calls.ibv_destroy_comp_channel)?;
                let queue =
                    calls.ibv_create_cq(device, entries as i32, null_mut(), channel.as_ptr(), 0);
                Self {
                    handle: Handle::new(queue, calls.ibv_destroy_cq)?,
                    channel,
                    context: context.clone(),
                }
            };
            make_nonblocking(queue.wake_handle())?;
            Ok(Arc::new(queue))
        };
        create().map_err(|cause| pinning_error("create a completion queue", cause))
    }

    /// Fills the start of `found`, and returns how much. A queue that has failed gives nothing,
    /// and the device reports that as an event.
    #[inline]
    pub(crate) fn poll(&self, found: &mut [sys::ibv_wc]) -> usize {
        let poll = self.context.driver().poll_cq.expect("every driver has it");
        // SAFETY: the queue is alive, and there is room for that many.
        let count = unsafe { poll(self.handle.as_ptr(), found.len() as i32, found.as_mut_ptr()) };
        count.max(0) as usize
    }

    pub(crate) fn poll_one(&self) -> Option<sys::ibv_wc> {
        let mut found = [sys::ibv_wc::default()];
        (self.poll(&mut found) == 1).then_some(found[0])
    }

    /// Makes the next completion wake the handle. Those that are there already do not.
    pub(crate) fn request_wake_up(&self) -> io::Result<()> {
        let request = self.context.driver().req_notify_cq.expect("every driver has it");
        // SAFETY: the queue is alive.
        check(unsafe { request(self.handle.as_ptr(), 0) })
    }

    pub(crate) fn wake_handle(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel owns the descriptor.
        unsafe { BorrowedFd::borrow_raw((*self.channel.as_ptr()).fd) }
    }

    pub(crate) fn clear_wake_ups(&self) {
        let (calls, mut queue, mut unused) = (&self.context.library.calls, null_mut(), null_mut());
        // SAFETY: the channel is alive, and names only this queue.
        unsafe {
            while calls.ibv_get_cq_event(self.channel.as_ptr(), &mut queue, &mut unused) == 0 {
                calls.ibv_ack_cq_events(queue, 1);
            }
        }
    }
}
