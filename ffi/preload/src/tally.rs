//! What the calls that go straight to the kernel keep of a socket or an epoll set, without a lock.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use crate::table::{SetKey, SocketKey};

pub(crate) const MOST_SOCKETS: usize = 1 << 18;
pub(crate) const MOST_SETS: usize = 1 << 14;
/// Moving this many bytes counts as one more call.
const BYTES_PER_CALL: u64 = 4096;

static SOCKETS: [Tally; MOST_SOCKETS] = [const { Tally::new() }; _];
static SETS: [Tally; MOST_SETS] = [const { Tally::new() }; _];

/// Who serves the calls.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Mode {
    Kernel,
    Library,
    /// Another process has it too, and this one has not used it since the fork.
    Unclaimed,
}

const MODE_MASK: u64 = 3;

/// What a call in the kernel may be waiting for. Each is the unit of a counter of 20 bits.
pub(crate) mod purpose {
    pub(crate) const READING: u64 = 1 << 4;
    pub(crate) const WRITING: u64 = 1 << 24;
    pub(crate) const REGISTERING: u64 = 1 << 44;
}

/// It is static, so a call that outlives its socket touches nothing that is gone.
pub(crate) struct Tally {
    /// The mode, and the calls that are in the kernel. No direction switches under such a call.
    state: AtomicU64,
    calls: AtomicU64,
    /// After how many calls it next looks for its peer.
    next_knock: AtomicU64,
    /// The bytes that the program has read from TCP, and written to it.
    pub(crate) read: AtomicU64,
    pub(crate) written: AtomicU64,
}

pub(crate) fn index_of(key: impl slotmap::Key) -> usize {
    key.data().as_ffi() as u32 as usize
}

impl SocketKey {
    #[inline]
    pub(crate) fn tally(self) -> &'static Tally {
        &SOCKETS[index_of(self) % MOST_SOCKETS]
    }
}

impl SetKey {
    #[inline]
    pub(crate) fn tally(self) -> &'static Tally {
        &SETS[index_of(self) % MOST_SETS]
    }
}

fn mode_in(state: u64) -> Mode {
    match state & MODE_MASK {
        0 => Mode::Kernel,
        1 => Mode::Library,
        _ => Mode::Unclaimed,
    }
}

impl Tally {
    const fn new() -> Self {
        let [state, calls, next_knock, read, written] = [const { AtomicU64::new(0) }; _];
        Self { state, calls, next_knock, read, written }
    }

    pub(crate) fn reset(&self) {
        self.set_mode(Mode::Kernel);
        [&self.calls, &self.read, &self.written].iter().for_each(|count| count.store(0, Relaxed));
    }

    #[inline]
    pub(crate) fn mode(&self) -> Mode {
        mode_in(self.state.load(Acquire))
    }

    pub(crate) fn set_mode(&self, mode: Mode) {
        let _ = self.state.fetch_update(AcqRel, Acquire, |it| Some(it & !MODE_MASK | mode as u64));
    }

    /// For a forked child, which has none of the threads that were in calls.
    pub(crate) fn forget_calls(&self) {
        self.state.fetch_and(MODE_MASK, AcqRel);
    }

    /// Lets a call go to the kernel, if that is the mode.
    #[inline]
    pub(crate) fn admit(&'static self, purposes: u64) -> Result<Pass, Mode> {
        let mut mode = self.mode();
        if mode == Mode::Kernel {
            mode = mode_in(self.state.fetch_add(purposes, AcqRel));
            let pass = Pass { tally: self, purposes };
            if mode == Mode::Kernel {
                return Ok(pass);
            }
        }
        Err(mode)
    }

    #[inline]
    pub(crate) fn is_in_kernel(&self, purpose: u64) -> bool {
        self.state.load(Acquire) & (purpose * ((1 << 20) - 1)) != 0
    }

    pub(crate) fn is_in_use(&self) -> bool {
        self.state.load(Acquire) & !MODE_MASK != 0
    }

    /// Threads that race may lose a call, which only delays a knock.
    #[inline]
    pub(crate) fn count(&self, total: &AtomicU64, bytes: u64) {
        total.fetch_add(bytes, Relaxed);
        self.calls.store(self.calls.load(Relaxed) + 1 + bytes / BYTES_PER_CALL, Relaxed);
    }

    pub(crate) fn calls(&self) -> u64 {
        self.calls.load(Relaxed)
    }

    #[inline]
    pub(crate) fn is_due_to_knock(&self) -> bool {
        self.calls.load(Relaxed) >= self.next_knock.load(Relaxed)
    }

    pub(crate) fn knock_after(&self, calls: u64) {
        self.next_knock.store(calls, Relaxed);
    }

    /// Ever more rarely, so that a plain peer costs next to nothing.
    pub(crate) fn knock_later(&self) {
        self.knock_after(2 * self.calls.load(Relaxed) + 4);
    }
}

/// A call that is in the kernel.
pub(crate) struct Pass {
    tally: &'static Tally,
    purposes: u64,
}

impl Drop for Pass {
    #[inline]
    fn drop(&mut self) {
        self.tally.state.fetch_sub(self.purposes, AcqRel);
    }
}
