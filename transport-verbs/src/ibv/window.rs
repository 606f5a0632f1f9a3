//! Memory windows of type 1, which any queue pair of their domain can use.

use std::io;
use std::sync::Arc;

use super::{Domain, Handle, QueuePair, Registration, check, sys};

pub(crate) struct Window {
    handle: Handle<sys::ibv_mw>,
    domain: Arc<Domain>,
}

impl Window {
    pub(crate) fn new(domain: &Arc<Domain>) -> io::Result<Self> {
        let driver = domain.context.driver();
        let (Some(create), Some(destroy), Some(_)) =
            (driver.alloc_mw, driver.dealloc_mw, driver.bind_mw)
        else {
            return Err(io::ErrorKind::Unsupported.into());
        };
        // SAFETY: the domain is kept.
        let handle =
            unsafe { Handle::new(create(domain.handle.as_ptr(), sys::IBV_MW_TYPE_1), destroy) }?;
        Ok(Self { handle, domain: domain.clone() })
    }

    /// The key of the binding that was posted last. Each has the next of 256.
    pub(crate) fn remote_key(&self) -> u32 {
        // SAFETY: the window is alive.
        unsafe { (*self.handle.as_ptr()).rkey }
    }

    /// Posts a request, with a completion, to replace its binding. With no bytes it has none.
    ///
    /// # Safety
    /// The memory stays valid for `flags`, and registered, until the binding has ended.
    pub(crate) unsafe fn post_bind(
        &mut self,
        queue_pair: &QueuePair,
        registration: &Registration,
        (base, len): (u64, usize),
        flags: sys::ibv_access_flags,
    ) -> io::Result<()> {
        let bind = self.domain.context.driver().bind_mw.expect("`new` found it");
        let mut request = sys::ibv_mw_bind {
            wr_id: 0,
            send_flags: sys::IBV_SEND_SIGNALED,
            bind_info: sys::ibv_mw_bind_info {
                // Soft-RoCE's driver reads it even when there are no bytes.
                mr: registration.handle.as_ptr(),
                addr: base,
                length: len as u64,
                mw_access_flags: flags,
            },
        };
        // SAFETY: the caller's promise.
        check(unsafe { bind(queue_pair.handle.as_ptr(), self.handle.as_ptr(), &mut request) })
    }
}
