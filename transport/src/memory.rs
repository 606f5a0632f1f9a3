use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

bitflags::bitflags! {
    /// What peers may do to a region. A fabric that cannot grant so little may grant more: URMA,
    /// for one, has no write without read.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Access: u8 {
        /// [`read`](crate::Transport::read)
        const READ = 1;
        /// [`write`](crate::Transport::write), with notification and flush
        const WRITE = 1 << 1;
        /// [`atomic`](crate::Transport::atomic)
        const ATOMIC = 1 << 2;
    }
}

/// Where a range of memory lives.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum MemoryKind<'a> {
    /// Any memory of this process.
    Host,
    /// Host memory that is a shared mapping of a memfd sealed against shrinking.
    ///
    /// A peer's mapping cannot be taken back. Whoever lets peers write such memory must never use
    /// that part of the file for anything else.
    Shared {
        /// The memfd.
        file: BorrowedFd<'a>,
        /// Where the range starts in the file.
        offset: u64,
        /// The page-aligned part of the file that holds the range, which peers map as a whole.
        allocation: Range<u64>,
    },
    /// Memory of the CUDA device with this ordinal.
    Cuda(u32),
    /// Memory of the ROCm device with this ordinal.
    Rocm(u32),
    /// Device memory exported as a dma-buf. The descriptor may be closed after registration.
    DmaBuf {
        /// The dma-buf.
        file: BorrowedFd<'a>,
        /// Where the range starts in it.
        offset: u64,
    },
}

/// A range of memory to register.
#[derive(Clone, Debug)]
pub struct Memory<'a> {
    /// Its first byte.
    pub address: *mut u8,
    /// Its length in bytes, above zero.
    pub len: usize,
    /// Where it lives.
    pub kind: MemoryKind<'a>,
}

/// A registered region of local memory. The transport chooses the number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RegionId(pub u64);

/// An imported region of a peer's memory. The transport chooses the number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteId(pub u64);

/// The longest [`Key`].
pub const MAX_KEY_BYTES: usize = 192;

/// Opaque bytes, starting with a format version, that let one peer import a region.
///
/// Collecting or extending one beyond [`MAX_KEY_BYTES`] panics.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Key(arrayvec::ArrayVec<u8, MAX_KEY_BYTES>);

impl std::ops::Deref for Key {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl std::ops::DerefMut for Key {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl FromIterator<u8> for Key {
    fn from_iter<I: IntoIterator<Item = u8>>(bytes: I) -> Self {
        Self(bytes.into_iter().collect())
    }
}

impl Extend<u8> for Key {
    fn extend<I: IntoIterator<Item = u8>>(&mut self, bytes: I) {
        self.0.extend(bytes);
    }
}

impl TryFrom<&[u8]> for Key {
    type Error = crate::Error;

    #[inline]
    fn try_from(bytes: &[u8]) -> crate::Result<Self> {
        bytes.try_into().map(Self).map_err(|_| {
            let cause = format_args!("a key has {} bytes, of at most {MAX_KEY_BYTES}", bytes.len());
            crate::Error::new(crate::ErrorKind::Invalid, cause)
        })
    }
}

/// A peer's region, ready for one-sided operations.
#[derive(Clone, Copy, Debug)]
pub struct Remote {
    /// Names it in operations.
    pub id: RemoteId,
    /// Its length in bytes.
    pub len: usize,
    /// The operations that this transport can do on it.
    pub access: Access,
    /// The region itself, with [`MAP`](crate::Capabilities::MAP). The pointer stays valid until
    /// the import is released, whatever becomes of the peer or the link. It may be written only
    /// if `access` allows.
    pub mapped: Option<NonNull<u8>>,
}

/// The local side of a one-sided operation.
#[derive(Clone, Copy, Debug)]
pub struct Local {
    /// Its first byte.
    pub address: *mut u8,
    /// Its length in bytes.
    pub len: usize,
    /// The region that holds it, where the transport
    /// [needs one](crate::Attributes::needs_local_region).
    pub region: Option<RegionId>,
}

/// An operation on an aligned 64-bit word. Each gives the word's earlier value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomic {
    /// Adds, wrapping on overflow.
    FetchAdd(u64),
    /// Stores `new` if the word holds `expected`.
    CompareSwap {
        /// The value that the word must hold.
        expected: u64,
        /// The value to store.
        new: u64,
    },
}

impl Atomic {
    /// Does the operation with the CPU, and returns the earlier value.
    #[inline]
    pub fn apply(self, word: &std::sync::atomic::AtomicU64) -> u64 {
        use std::sync::atomic::Ordering::SeqCst;
        match self {
            Self::FetchAdd(addend) => word.fetch_add(addend, SeqCst),
            Self::CompareSwap { expected, new } => {
                word.compare_exchange(expected, new, SeqCst, SeqCst).unwrap_or_else(|held| held)
            }
        }
    }
}
