//! The cache on the real kernel, over a transport that only keeps count.

mod limits;
mod unmapping;

use std::collections::HashMap;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::mm::{self, Advice, MapFlags, MprotectFlags, MremapFlags, ProtFlags};
use rustix::process::{Pid, WaitOptions, waitpid};
use weftlink_transport::settings::Settings;
use weftlink_transport::{Attributes, Error, Event, Header, LinkId, Post, SendOptions};

use super::limits::SETTING;
use super::*;
use crate::Allocation;
use crate::watch::Journal;

/// A multiple of every page size.
pub(crate) const PAGE: usize = 64 << 10;
const WRITABLE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// The budget and the address space are the process's, so the tests take turns.
pub(crate) fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A private mapping, which is never unmapped whole.
pub(crate) struct Pages(usize);

impl Pages {
    pub(crate) fn new(count: usize) -> Self {
        // SAFETY: a new mapping, where the kernel chooses.
        let start =
            unsafe { mm::mmap_anonymous(null_mut(), count * PAGE, WRITABLE, MapFlags::PRIVATE) };
        Self(start.unwrap().expose_provenance())
    }

    pub(crate) fn at(&self, index: usize) -> *mut std::ffi::c_void {
        std::ptr::with_exposed_provenance_mut(self.0 + index * PAGE)
    }

    pub(crate) fn protect(&self, index: usize, rights: MprotectFlags) {
        // SAFETY: nothing refers to the page.
        unsafe { mm::mprotect(self.at(index), PAGE, rights) }.unwrap();
    }

    fn map_over(&self, index: usize) {
        let flags = MapFlags::PRIVATE | MapFlags::FIXED;
        // SAFETY: as above.
        unsafe { mm::mmap_anonymous(self.at(index), PAGE, WRITABLE, flags) }.unwrap();
    }

    fn discard(&self, index: usize, advice: Advice) {
        // SAFETY: as above.
        unsafe { mm::madvise(self.at(index), PAGE, advice) }.unwrap();
    }
}

#[derive(Default)]
struct Counting {
    regions: HashMap<RegionId, Range<usize>>,
    registrations: u64,
    /// What is left of `ulimit -l`, which transports may share.
    room: Option<Arc<AtomicUsize>>,
}

// SAFETY: it touches no memory.
unsafe impl Transport for Counting {
    unsafe fn register(&mut self, memory: &Memory<'_>, access: Access) -> Result<RegionId> {
        assert!(access.is_empty());
        let take = |room: usize| room.checked_sub(memory.len);
        if self.room.as_ref().is_some_and(|room| room.fetch_update(Relaxed, Relaxed, take).is_err())
        {
            return Err(Error::new(ErrorKind::Exhausted, "no room"));
        }
        self.registrations += 1;
        let (region, start) = (RegionId(self.registrations), memory.address.addr());
        self.regions.insert(region, start..start + memory.len);
        Ok(region)
    }

    fn deregister(&mut self, region: RegionId) {
        let len = self.regions.remove(&region).expect("it was deregistered twice").len();
        self.room.iter().for_each(|room| _ = room.fetch_add(len, Relaxed));
    }

    fn attributes(&self) -> &Attributes {
        unreachable!()
    }

    fn address(&self) -> &[u8] {
        unreachable!()
    }

    fn reaches(&self, _: &[u8]) -> bool {
        unreachable!()
    }

    fn connect(&mut self, _: &[u8]) -> Result<LinkId> {
        unreachable!()
    }

    fn is_drained(&mut self, _: LinkId) -> bool {
        unreachable!()
    }

    fn disconnect(&mut self, _: LinkId) {
        unreachable!()
    }

    fn send(&mut self, _: LinkId, _: &Header, _: &[u8], _: SendOptions) -> Result<Post> {
        unreachable!()
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        unreachable!()
    }

    fn maintain(&mut self) -> bool {
        unreachable!()
    }
}

struct Rail {
    cache: RegistrationCache,
    transport: Counting,
}

impl Rail {
    fn new() -> Self {
        Self::under(None, "")
    }

    fn under(memlock: Option<usize>, setting: &str) -> Self {
        let mut settings = Settings::default();
        settings.set(SETTING, setting);
        let cache = RegistrationCache::new(PinningLimits::under(memlock, &settings).unwrap());
        Self { cache, transport: Counting::default() }
    }

    fn pin<T>(&mut self, address: *mut T, len: usize) -> Result<RegionId> {
        let region = self.cache.pin(&mut self.transport, address.cast(), len)?;
        let range = &self.transport.regions[&region];
        assert!(range.start <= address.addr() && address.addr() + len <= range.end);
        Ok(region)
    }

    fn unpin(&mut self, region: RegionId) {
        self.cache.unpin(&mut self.transport, region);
    }

    /// The region that one whole transfer used.
    fn transfer<T>(&mut self, address: *mut T, len: usize) -> RegionId {
        // The test runner's threads unmap their stacks, and a pin that meets that is not cached.
        while !Process::current().settle() {}
        self.pin(address, len).inspect(|&region| self.unpin(region)).unwrap()
    }

    fn is_kept<T>(&mut self, address: *mut T, len: usize) -> bool {
        self.transfer(address, len) == self.transfer(address, len)
    }

    fn regions_after_maintaining(&mut self) -> usize {
        self.cache.maintain(&mut self.transport);
        self.transport.regions.len()
    }
}
