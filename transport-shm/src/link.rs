//! One end of a link, and the memory that the two ends share.

use std::collections::{HashMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Release;

use rustix::fs::{MemfdFlags, SealFlags};
use weftlink_transport::{Error, ErrorKind, Header, Post, Result};

use crate::grant::{GRANTS, Grant, Terms};
use crate::mapping::Mapping;
use crate::ring::{Arrival, Consumer, Producer, RecordKind, Ring};
use crate::roster::Activity;
use crate::socket::{self, Heard, Packet};
use crate::sync::{Padded, asymmetric};
use crate::wake::{self, WakeState};

/// The memfds that one end may pass. The allocator needs one.
pub(crate) const MAX_FILES: usize = 64;
/// The peer's allocations that stay mapped while nothing uses them.
const KEPT_MAPPINGS: usize = 64;

/// What one end publishes. All zeros is its starting state.
#[repr(C, align(4096))]
pub(crate) struct Half {
    pub(crate) wake: Padded<WakeState>,
    /// Where `grants` lies in the owner's address space.
    pub(crate) grants_address: Padded<AtomicU64>,
    pub(crate) ring: Ring,
    pub(crate) grants: [Grant; GRANTS],
}

/// The half of the end that connected, and then that of the end that accepted.
pub(crate) struct Segment(Mapping);

impl Segment {
    const BYTES: u64 = 2 * size_of::<Half>() as u64;

    pub(crate) fn create() -> Result<(Self, OwnedFd)> {
        let limit = rustix::process::getrlimit(rustix::process::Resource::Fsize).current;
        if limit.is_some_and(|limit| limit < Self::BYTES) {
            let message = "shared memory counts as a file; raise `ulimit -f`";
            return Err(Error::new(ErrorKind::Exhausted, message));
        }
        let create = || {
            let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
            let file = rustix::fs::memfd_create("weftlink-link", flags)?;
            rustix::fs::ftruncate(&file, Self::BYTES)?;
            rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK).map(|()| file)
        };
        let file = create().map_err(|cause| Error::system("create shared memory", cause))?;
        Ok((Self::map(file.as_fd())?, file))
    }

    pub(crate) fn map(file: BorrowedFd<'_>) -> Result<Self> {
        Mapping::new(file, 0..Self::BYTES).map(Self)
    }
}

/// One half of a segment, which it keeps mapped.
#[derive(Clone)]
pub(crate) struct HalfRef {
    half: NonNull<Half>,
    _segment: Arc<Segment>,
}

// SAFETY: a half is made to be used from two processes at once.
unsafe impl Send for HalfRef {}

impl HalfRef {
    fn new(segment: &Arc<Segment>, second: bool) -> Self {
        // SAFETY: the segment is two halves long.
        let half = unsafe { segment.0.address().cast::<Half>().add(usize::from(second)) };
        Self { half, _segment: segment.clone() }
    }
}

impl std::ops::Deref for HalfRef {
    type Target = Half;

    #[inline(always)]
    fn deref(&self) -> &Half {
        // SAFETY: it is mapped and aligned, and made only of atomics and cells that suit any bytes.
        unsafe { self.half.as_ref() }
    }
}

pub(crate) struct Link {
    pub(crate) ours: HalfRef,
    pub(crate) theirs: HalfRef,
    pub(crate) consumer: Consumer,
    producer: Producer,
    pub(crate) activity: Activity,
    light_fence: bool,
    /// The last push found no room.
    blocked: bool,
    /// Records taken since this end last slept.
    pub(crate) taken_awake: u32,
    /// Why the link has ended. Its ring may still hold messages.
    pub(crate) ended: Option<Error>,

    pub(crate) socket: socket::Socket,
    /// The segment's memfd, until the kernel has taken it for the peer.
    pub(crate) unsent_segment: Option<OwnedFd>,
    pub(crate) process: libc::pid_t,
    /// Whether `process_vm_readv` works on the peer, once that has been tried.
    pub(crate) readable: Option<bool>,
    pub(crate) free_grants: Vec<u16>,
    /// The inodes of the memfds that the peer has from us.
    pub(crate) files_sent: Vec<u64>,
    files_received: HashMap<u64, OwnedFd>,
    /// By file and part, the most recently used first.
    mappings: VecDeque<([u64; 3], Arc<Mapping>)>,
}

impl Link {
    pub(crate) fn new(
        socket: socket::Socket,
        (segment, window): (Segment, u32),
        accepted: bool,
    ) -> Result<Self> {
        let segment = Arc::new(segment);
        let ours = HalfRef::new(&segment, accepted);
        ours.grants_address.0.store(ours.grants.as_ptr().expose_provenance() as u64, Release);
        Ok(Self {
            ours,
            theirs: HalfRef::new(&segment, !accepted),
            consumer: Consumer::default(),
            producer: Producer::new(window),
            activity: Activity::default(),
            light_fence: asymmetric::available(),
            blocked: false,
            taken_awake: 0,
            ended: None,
            process: socket::peer_process(&socket)?,
            socket,
            unsent_segment: None,
            readable: None,
            free_grants: (0..GRANTS as u16).rev().collect(),
            files_sent: Vec::new(),
            files_received: HashMap::new(),
            mappings: VecDeque::new(),
        })
    }

    /// Passes the segment to the peer, unless that has to be tried again later.
    pub(crate) fn send_segment(&mut self) -> Result<()> {
        let Some(file) = self.unsent_segment.take() else { return Ok(()) };
        match socket::say(&self.socket, Packet::Segment, Some(file.as_fd())) {
            Err(cause) if cause.kind() == ErrorKind::Exhausted => self.unsent_segment = Some(file),
            sent => return sent,
        }
        Ok(())
    }

    /// # Safety
    /// The payload is at most [`MAX_PAYLOAD`](crate::ring::MAX_PAYLOAD).
    #[inline(always)]
    pub(crate) unsafe fn push(
        &mut self,
        kind: RecordKind,
        message: (&Header, &[u8]),
        is_paced: bool,
    ) -> Post {
        // SAFETY: this end alone produces into its half, and the caller vouches for the length.
        self.blocked = !unsafe { self.producer.push(&self.ours.ring, kind, message, is_paced) };
        if self.blocked {
            return Post::Busy;
        }
        self.consumer.note_answer();
        self.wake_peer(wake::MESSAGE);
        Post::Done
    }

    #[inline(always)]
    pub(crate) fn peek(&mut self) -> Option<Arrival> {
        self.consumer.peek(&self.theirs.ring)
    }

    /// The records that have passed either way. It wraps.
    pub(crate) fn count(&self) -> u32 {
        self.producer.count().wrapping_add(self.consumer.count())
    }

    pub(crate) fn has_free_slot(&mut self) -> bool {
        self.blocked = !self.producer.has_free_slot(&self.ours.ring);
        !self.blocked
    }

    #[inline(always)]
    pub(crate) fn release(&mut self) {
        self.consumer.release(&self.theirs.ring);
        self.taken_awake = self.taken_awake.saturating_add(1);
        self.wake_peer(wake::ROOM);
    }

    #[inline(always)]
    fn wake_peer(&self, reason: u32) {
        #[cold]
        fn ring_bell(socket: &OwnedFd) {
            // A socket that is full wakes its reader anyway, and one that is closed has none.
            let _ = socket::say(socket, Packet::Wake, None);
        }
        if self.theirs.wake.0.needs_waking(reason, self.light_fence) {
            ring_bell(&self.socket);
        }
    }

    /// Returns whether the peer was excused from fences.
    pub(crate) fn announce_sleep(&mut self) -> bool {
        self.taken_awake = 0;
        self.ours.wake.0.announce_sleep(wake::MESSAGE | if self.blocked { wake::ROOM } else { 0 })
    }

    /// Whether there is a message to poll, or new room for a post that was refused.
    pub(crate) fn has_work(&mut self) -> bool {
        let unblocked = self.blocked && self.producer.gained_room(&self.ours.ring);
        self.blocked &= !unblocked;
        unblocked || self.peek().is_some()
    }

    /// Reads what waits on the socket, and returns why the link has ended, if it has.
    pub(crate) fn listen(&mut self) -> Option<Error> {
        for _ in 0..2 * MAX_FILES {
            match socket::hear(&self.socket) {
                Heard::Nothing => break,
                Heard::Wake | Heard::Segment(_) => {}
                Heard::File(file) => {
                    if self.files_received.len() < MAX_FILES
                        && let Ok(status) = rustix::fs::fstat(&file)
                    {
                        self.files_received.insert(status.st_ino, file);
                    }
                }
                Heard::Ended(cause) => return Some(cause),
            }
        }
        None
    }

    /// Maps the allocation that a grant names. Mapping costs a fault for each page, so it is kept.
    pub(crate) fn map(&mut self, terms: &Terms) -> Result<Arc<Mapping>> {
        let name = [terms.file, terms.allocation_start, terms.allocation_end];
        let known = self.mappings.iter().position(|(known, _)| *known == name);
        let mapping = match known.and_then(|index| self.mappings.remove(index)) {
            Some((_, mapping)) => mapping,
            None => {
                if !self.files_received.contains_key(&terms.file) {
                    // The file was sent before the key. If the link has ended, `maintain` sees so.
                    self.listen();
                }
                let file = self.files_received.get(&terms.file).ok_or_else(|| {
                    let message = "the peer's shared memory did not arrive; raise `ulimit -n`";
                    Error::new(ErrorKind::Exhausted, message)
                })?;
                Arc::new(Mapping::new(file.as_fd(), terms.allocation_start..terms.allocation_end)?)
            }
        };
        self.mappings.truncate(KEPT_MAPPINGS - 1);
        self.mappings.push_front((name, mapping.clone()));
        Ok(mapping)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::mem::offset_of;

    use super::*;

    /// Processes built at different times share this layout. A change needs a new format version.
    #[test]
    fn the_shared_layout_is_that_of_version_1() {
        assert_eq!(crate::FORMAT_VERSION, 1);
        let offsets =
            [offset_of!(Half, wake), offset_of!(Half, grants_address), offset_of!(Half, ring)];
        assert_eq!(offsets, [0, 128, 256]);
        assert_eq!(offset_of!(Half, grants), 557_440);
        assert_eq!((size_of::<Grant>(), size_of::<Half>()), (64, 577_536));
    }
}
