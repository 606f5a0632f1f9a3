//! The process's endpoint, and the streams on it.

use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::event::{Timespec, epoll};
use slotmap::{Key as _, KeyData};
use smallvec::SmallVec;
use weftlink_bootstrap::Secret;
use weftlink_engine::{Domain, Endpoint};
use weftlink_services::stream::Mux;
use weftlink_transport::Options;

use crate::Config;
use crate::kernel::borrow;
use crate::own::{self, Own};
use crate::report::Reason;
use crate::table::{self, Entry, SocketKey};

/// The descriptor of [`Fabric::watch`], for a thread to poll before it takes the lock.
static WATCH: AtomicI32 = AtomicI32::new(-1);

pub(crate) fn watch_descriptor() -> RawFd {
    WATCH.load(Relaxed)
}

pub(crate) fn forget_in_child() {
    WATCH.store(-1, Relaxed);
}

pub(crate) type Handles = SmallVec<[RawFd; 4]>;

pub(crate) struct Fabric {
    pub(crate) endpoint: Endpoint,
    pub(crate) mux: Mux,
    /// An epoll set of the kernel's sockets under the streams.
    watch: Own,
    handles: Handles,
}

impl Fabric {
    /// `local_ip` is that of the first connection to need it.
    pub(crate) fn open(config: &Config, secret: Secret, local_ip: IpAddr) -> Result<Self, Reason> {
        let open = || {
            let (mut backends, mut options) = (weftlink::backends(), Options::default());
            let names = config.variables.text("WEFTLINK_BACKEND")?;
            // The kernel's TCP is faster than TCP on top of it.
            backends.retain(|backend| names.is_some() || backend.name() != "tcp");
            options.settings = config.variables.clone();
            options.is_on_one_host = config.sockets.discovery.is_none();
            if !options.is_on_one_host {
                options.local_ip = local_ip;
            }
            Domain::new(&backends, names, secret)?.open(&options)
        };
        let watch = own::epoll_set().map_err(Reason::failed)?;
        let (mut endpoint, mut mux) = (open().map_err(Reason::failed)?, Mux::default());
        let mut handles = Handles::new();
        while endpoint.prepare_to_sleep(&mut handles).is_none() {
            mux.maintain(&mut endpoint);
            handles.clear();
        }
        handles.iter().for_each(|&handle| table::put(handle, Some(Entry::Own)));
        WATCH.store(watch.as_raw_fd(), Relaxed);
        Ok(Self { endpoint, mux, watch, handles })
    }

    /// What to sleep on, after [`prepare_to_sleep`](Self::prepare_to_sleep).
    pub(crate) fn handles(&self) -> impl Iterator<Item = RawFd> {
        self.handles.iter().copied()
    }

    /// Returns `None` if there is work to do first, and otherwise the longest sleep.
    pub(crate) fn prepare_to_sleep(&mut self) -> Option<Option<Duration>> {
        if self.endpoint.has_waiting() || self.mux.has_changes() {
            return None;
        }
        let is_covered = self.endpoint.prepare_to_sleep(&mut Handles::new())?;
        Some(self.mux.longest_sleep(is_covered))
    }

    pub(crate) fn watch(&self, fd: RawFd, key: SocketKey) -> rustix::io::Result<()> {
        use epoll::EventFlags as Flags;
        let all = Flags::IN | Flags::PRI | Flags::OUT | Flags::RDHUP | Flags::ET;
        epoll::add(&self.watch, borrow(fd), epoll::EventData::new_u64(key.data().as_ffi()), all)
    }

    pub(crate) fn unwatch(&self, fd: RawFd) {
        let _ = epoll::delete(&self.watch, borrow(fd));
    }

    /// The sockets to which something has happened in the kernel.
    pub(crate) fn stirred(&self) -> SmallVec<[SocketKey; 16]> {
        let (mut space, mut keys) = ([MaybeUninit::uninit(); 64], SmallVec::new());
        while let Ok((events, room)) =
            epoll::wait(&self.watch, &mut space, Some(&Timespec::default()))
        {
            keys.extend(events.iter().map(|event| KeyData::from_ffi(event.data.u64()).into()));
            if !room.is_empty() {
                break;
            }
        }
        keys
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        WATCH.store(-1, Relaxed);
        self.handles.iter().for_each(|&handle| table::put(handle, None));
        self.mux.detach(&mut self.endpoint);
    }
}
