//! The memory of CUDA and ROCm devices. Both runtimes are loaded at run time.

mod buffer;
mod cuda;
mod diagnosis;
mod gpu;
mod loading;
mod rocm;
mod staging;

use std::ffi::CStr;
use std::fmt;
use std::os::fd::OwnedFd;

use weftlink_transport::{Error, Result};

pub use self::buffer::{DeviceBuffer, DeviceSlice, DeviceSliceMut};
pub use self::diagnosis::{Diagnosis, NicAbilities, Obstacle, Sysfs, Way};
pub use self::gpu::Gpu;
pub use self::staging::{Direction, Stager};

/// A family of GPUs, and its runtime.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Vendor {
    /// NVIDIA's, through `libcuda.so.1`.
    Cuda,
    /// AMD's, through `libhsa-runtime64.so.1`.
    Rocm,
}

impl Vendor {
    /// Every one.
    #[doc(hidden)]
    pub const ALL: [Self; 2] = [Self::Cuda, Self::Rocm];

    /// The one whose runtime this process has loaded, if any.
    #[doc(hidden)]
    pub fn loaded() -> Option<Self> {
        loading::runtimes().next().map(|(vendor, _)| vendor)
    }

    /// Loads and starts its runtime, and lists the GPUs that this process may use.
    ///
    /// # Errors
    /// If the runtime is not installed, or cannot start.
    pub fn gpus(self) -> Result<Vec<GpuInfo>> {
        loading::load(self)?.list()
    }
}

impl fmt::Display for Vendor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Cuda => "CUDA",
            Self::Rocm => "ROCm",
        })
    }
}

/// What a runtime says of one of its GPUs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GpuInfo {
    /// Its runtime.
    pub vendor: Vendor,
    /// Its number there.
    pub ordinal: u32,
    /// Its name in sysfs, such as `0000:3b:00.0`.
    pub pci_address: String,
    /// Whether its memory can be exported as a dma-buf.
    pub has_dma_buf: bool,
}

impl fmt::Display for GpuInfo {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} device {}", self.vendor, self.ordinal)
    }
}

/// One allocation of a runtime.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceAllocation {
    /// Its first byte.
    pub address: usize,
    /// Its length in bytes.
    pub len: usize,
    /// No later allocation at this address has the same. `None` if its end would go unnoticed.
    pub id: Option<u64>,
    /// It is managed memory, which moves, so that no NIC can be given it.
    pub migrates: bool,
}

/// Device memory as a file.
#[derive(Debug)]
pub struct DmaBuf {
    /// It keeps the memory from being used for anything else, even once that has been freed.
    pub file: OwnedFd,
    /// Where the range that was exported starts in it.
    pub offset: u64,
}

/// A vendor's library.
trait Runtime: Send + Sync {
    /// The ordinal of the device that holds this address. It never starts the runtime.
    fn find(&self, address: usize) -> Result<Option<u32>>;

    fn list(&self) -> Result<Vec<GpuInfo>>;

    /// The ordinal is one that `list` gave.
    fn open(&'static self, ordinal: u32) -> Result<Box<dyn Driver>>;
}

/// One GPU. Any thread may call it, and finds its own state in the runtime unchanged afterwards.
/// The methods are those of [`Gpu`].
trait Driver: Send + Sync {
    fn allocation_at(&self, address: usize) -> Option<DeviceAllocation>;

    fn allocate_zeroed(&self, len: usize) -> Result<*mut u8>;

    unsafe fn free(&self, address: *mut u8);

    unsafe fn copy(&self, source: *const u8, target: *mut u8, len: usize) -> Result<()>;

    fn export(&self, address: usize, len: usize) -> Result<DmaBuf>;

    fn flush_remote_writes(&self) -> Result<bool>;

    /// Pins `host`, which stays mapped until the copier has been dropped.
    unsafe fn copier(&'static self, host: *mut [u8], slots: usize) -> Result<Box<dyn Copier>>;
}

/// Asynchronous copies, one at a time in each slot. None is under way when it is dropped, nor in a
/// slot for which a call has failed.
trait Copier: Send {
    /// `offset` is in the pinned memory.
    unsafe fn start(
        &mut self,
        slot: usize,
        direction: Direction,
        offset: usize,
        device: *mut [u8],
    ) -> Result<()>;

    fn is_done(&mut self, slot: usize) -> Result<bool>;

    fn wait(&mut self, slot: usize) -> Result<()>;
}

/// A runtime's call has failed.
///
/// # Safety
/// `text` is null, or a C string.
#[cold]
unsafe fn failure(
    vendor: Vendor,
    action: impl fmt::Display,
    (code, text): (u32, *const std::ffi::c_char),
    kind: weftlink_transport::ErrorKind,
) -> Error {
    // SAFETY: the caller's promise.
    let text = if text.is_null() { c"unknown error" } else { unsafe { CStr::from_ptr(text) } };
    let text = text.to_string_lossy();
    Error::new(kind, format_args!("cannot {action}: {text} ({vendor} error {code})"))
}
