//! An open device, and its asynchronous events.

use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::event::{PollFd, PollFlags, Timespec};
use weftlink_transport::{Error, ErrorKind, Result};

use super::library::Release;
use super::{Library, abi, check, created};
use crate::profile::Profile;

pub(crate) enum DeviceEvent {
    /// The jetty at this address has failed. It may have been deleted since.
    JettyFailed(usize),
    PortDown(usize),
    /// Nothing made from the context works any more.
    Broken(&'static str),
    Other,
}

pub(crate) struct Context {
    pointer: NonNull<abi::Context>,
    pub(crate) library: &'static Library,
    pub(crate) profile: Profile,
    creator: u32,
    /// The device has been reset or removed, which ends all of its access to memory.
    is_gone: AtomicBool,
}

// SAFETY: the library's calls on a context are thread-safe.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub(crate) fn open(library: &'static Library, profile: Profile) -> Result<Arc<Self>> {
        let mut listing = library.listing()?;
        let device = listing.find(&profile.device)?;
        // SAFETY: the listing is locked, and then counts the context.
        let pointer =
            created(|| unsafe { (library.calls.urma_create_context)(device, profile.eid_index) });
        listing.contexts += usize::from(pointer.is_ok());
        drop(listing);
        let pointer = pointer.map_err(|cause| {
            let name = &profile.device;
            let cause = format_args!(
                "cannot open {name}: {cause}; see `dmesg`, and check that this user may read and \
                 write /dev/uburma/{name} and /dev/ummu/tid"
            );
            Error::new(ErrorKind::Unavailable, cause)
        })?;
        let (creator, is_gone) = (std::process::id(), AtomicBool::new(false));
        let context = Self { pointer, library, profile, creator, is_gone };
        if context.profile.scheme.is_multi_path() && library.release != Release::V25 {
            // The provider lists devices itself.
            let _listing = library.lock_devices();
            context
                .bond_whole_dies()
                .map_err(|cause| Error::system("set the bonding mode", cause))?;
        }
        Ok(Arc::new(context))
    }

    /// These releases ignore a jetty's multi-path flag, and otherwise receive on only one port.
    fn bond_whole_dies(&self) -> io::Result<()> {
        let mode = abi::BONDING_STANDALONE_BY_DIE;
        let mut request = abi::UserCtl {
            addr: mode.as_ptr() as u64,
            len: size_of_val(&mode) as u32,
            opcode: abi::SET_BONDING_MODE,
        };
        let control = self.library.calls.urma_user_ctl;
        // SAFETY: the request points to what this opcode takes, and it gives nothing back.
        check(unsafe { control(self.as_ptr(), &mut request, &mut Default::default()) })
    }

    pub(super) fn as_ptr(&self) -> *mut abi::Context {
        self.pointer.as_ptr()
    }

    /// A forked child shares its parent's objects in the kernel, and must leave them alone.
    pub(crate) fn is_ours(&self) -> bool {
        self.creator == std::process::id()
    }

    pub(crate) fn event_handle(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the descriptor lives as long as the context.
        unsafe {
            let descriptor = (*self.as_ptr()).async_fd;
            (descriptor >= 0).then(|| BorrowedFd::borrow_raw(descriptor))
        }
    }

    /// Takes an event and acknowledges it, for otherwise its object could never be deleted.
    pub(crate) fn next_event(&self) -> Option<DeviceEvent> {
        // The library would block.
        let mut handle = [PollFd::from_borrowed_fd(self.event_handle()?, PollFlags::IN)];
        let now = Timespec::default();
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut handle, Some(&now))).ok()?;
        if handle[0].revents().is_empty() || self.is_gone.load(Relaxed) {
            return None;
        }
        let gone = |what| {
            self.is_gone.store(true, Relaxed);
            DeviceEvent::Broken(what)
        };
        if handle[0].revents() != PollFlags::IN {
            return Some(gone("it has been removed"));
        }
        let (calls, mut event) = (&self.library.calls, abi::AsyncEvent::default());
        // SAFETY: the context is alive, and the event is acknowledged once.
        unsafe {
            if (calls.urma_get_async_event)(self.as_ptr(), &mut event) != 0 {
                // liburma fails on a reset's events. The bonding provider also fails on others.
                return (!self.profile.scheme.is_bonding()).then(|| gone("it has been reset"));
            }
            (calls.urma_ack_async_event)(&mut { event });
        }
        Some(match event.event_type {
            abi::EVENT_JETTY_ERR => DeviceEvent::JettyFailed(event.element as usize),
            abi::EVENT_PORT_DOWN => DeviceEvent::PortDown(event.element as u32 as usize),
            abi::EVENT_JFC_ERR => DeviceEvent::Broken("its completion queue has failed"),
            abi::EVENT_JFR_ERR => DeviceEvent::Broken("its receive queue has failed"),
            abi::EVENT_EID_CHANGE if event.element as u32 == self.profile.eid_index => {
                DeviceEvent::Broken("its EID has changed")
            }
            abi::EVENT_DEV_FATAL => gone("it reported a fatal error"),
            abi::EVENT_ELR_ERR => gone("it has been reset"),
            _ => DeviceEvent::Other,
        })
    }

    /// The library would not delete an object. If a live device can still reach memory through it,
    /// whose owner is about to use that memory again, no way of going on is sound.
    #[cold]
    pub(super) fn note_refusal(&self, reaches_memory: bool) {
        if !reaches_memory {
            return;
        }
        while self.next_event().is_some() {}
        if !self.is_gone.load(Relaxed) {
            eprintln!(
                "weftlink: liburma refuses to end {}'s access to memory that is about to be \
                 reused, so this process cannot go on; see the system log and `dmesg`",
                self.profile.device
            );
            std::process::abort();
        }
    }

    pub(crate) fn is_gone(&self) -> bool {
        self.is_gone.load(Relaxed)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.is_ours() {
            // SAFETY: all that was made from it has gone. If not, the library refuses.
            unsafe { (self.library.calls.urma_delete_context)(self.as_ptr()) };
            self.library.lock_devices().contexts -= 1;
        }
    }
}
