use std::fmt;
use std::sync::{PoisonError, RwLock};

use weftlink_transport::{Error, ErrorKind, MemoryKind, Result};

use super::{DeviceAllocation, DmaBuf, Driver, GpuInfo, Vendor, loading};

/// A GPU. Once it has been opened, it stays open until the process ends.
#[derive(Clone, Copy)]
pub struct Gpu(&'static Opened);

struct Opened {
    info: GpuInfo,
    driver: Box<dyn Driver>,
}

impl Gpu {
    /// Opens a GPU by its number in its runtime, which is loaded and started if need be.
    ///
    /// # Errors
    /// If the runtime is not installed or cannot start, or has no such GPU.
    pub fn open(vendor: Vendor, ordinal: u32) -> Result<Self> {
        static OPENED: RwLock<Vec<Gpu>> = RwLock::new(Vec::new());
        let find = |opened: &[Self]| {
            let is_it = |gpu: &Self| (gpu.info().vendor, gpu.info().ordinal) == (vendor, ordinal);
            opened.iter().copied().find(is_it)
        };
        if let Some(gpu) = find(&OPENED.read().unwrap_or_else(PoisonError::into_inner)) {
            return Ok(gpu);
        }
        let runtime = loading::load(vendor)?;
        let mut opened = OPENED.write().unwrap_or_else(PoisonError::into_inner);
        if let Some(gpu) = find(&opened) {
            return Ok(gpu);
        }
        let all = runtime.list()?;
        let Some(info) = all.get(ordinal as usize).cloned() else {
            let count = all.len();
            let message =
                format!("there is no {vendor} device {ordinal}: this process sees {count}");
            return Err(Error::new(ErrorKind::Invalid, message));
        };
        let gpu = Self(Box::leak(Box::new(Opened { info, driver: runtime.open(ordinal)? })));
        opened.push(gpu);
        Ok(gpu)
    }

    /// The GPU whose memory lies at this address, or `None` for host memory. In a process that has
    /// loaded no runtime it takes two loads, and a look at the loader's count if any library has
    /// been loaded since the first call.
    ///
    /// # Errors
    /// If a runtime fails.
    #[inline(always)]
    pub fn holding(address: *const u8) -> Result<Option<Self>> {
        if loading::may_have_runtime() { Self::ask_runtimes(address) } else { Ok(None) }
    }

    #[inline(never)]
    fn ask_runtimes(address: *const u8) -> Result<Option<Self>> {
        for (vendor, runtime) in loading::runtimes() {
            if let Some(ordinal) = runtime.find(address.addr())? {
                return Self::open(vendor, ordinal).map(Some);
            }
        }
        Ok(None)
    }

    /// The GPU that holds all of these bytes, which are said to be device memory.
    ///
    /// # Errors
    /// If no runtime is loaded, or the bytes are not all memory of one GPU.
    #[doc(hidden)]
    pub fn holding_all(bytes: *const [u8]) -> Result<Self> {
        let address = bytes.cast::<u8>();
        let gpu = Self::holding(address)?.ok_or_else(|| {
            let (kind, cause) = match Vendor::loaded() {
                None => (ErrorKind::Unavailable, "this process has no CUDA or ROCm runtime loaded"),
                Some(_) => (ErrorKind::Invalid, "it is host memory, or has been freed"),
            };
            Error::new(kind, format_args!("{address:p} was given as device memory, but {cause}"))
        })?;
        gpu.allocation_of(bytes).map(|_| gpu)
    }

    /// What its runtime says of it.
    pub fn info(self) -> &'static GpuInfo {
        &self.0.info
    }

    pub(super) fn driver(self) -> &'static dyn Driver {
        &*self.0.driver
    }

    /// Copies, and waits for the end. Each side is host memory or memory of this GPU.
    ///
    /// # Errors
    /// If the runtime fails.
    ///
    /// # Safety
    /// As for [`std::ptr::copy_nonoverlapping`].
    #[doc(hidden)]
    pub unsafe fn copy(self, source: *const u8, target: *mut u8, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        if len == 0 { Ok(()) } else { unsafe { self.driver().copy(source, target, len) } }
    }
}

/// What the engine needs.
#[doc(hidden)]
impl Gpu {
    /// If this is false, [`holding`](Self::holding) finds none at any address.
    #[inline(always)]
    pub fn may_be_in_use() -> bool {
        loading::may_have_runtime()
    }

    /// Its memory, as a peer-memory module takes it.
    pub fn memory_kind(self) -> MemoryKind<'static> {
        match self.info().vendor {
            Vendor::Cuda => MemoryKind::Cuda(self.info().ordinal),
            Vendor::Rocm => MemoryKind::Rocm(self.info().ordinal),
        }
    }

    /// The allocation of this GPU that holds an address now.
    pub fn allocation_at(self, address: usize) -> Option<DeviceAllocation> {
        self.driver().allocation_at(address)
    }

    /// The allocation that holds these bytes, or `None` if they span several adjacent ones.
    ///
    /// # Errors
    /// If some of the bytes are not memory of this GPU.
    pub fn allocation_of(self, bytes: *const [u8]) -> Result<Option<DeviceAllocation>> {
        let (start, len) = (bytes.addr(), bytes.len());
        let mut next = start;
        while let Some(found) = self.allocation_at(next).filter(|at| at.address + at.len > next) {
            if found.address + found.len - start >= len {
                return Ok((next == start).then_some(found));
            }
            next = found.address + found.len;
        }
        let (gpu, found) = (self.info(), next - start);
        let message = format!(
            "a buffer of {len} bytes at {start:#x} runs past the memory that is allocated on \
             {gpu}, which ends after {found} bytes"
        );
        Err(Error::new(ErrorKind::Invalid, message))
    }

    /// Exports some of its memory.
    ///
    /// # Errors
    /// If the driver cannot.
    pub fn export(self, address: usize, len: usize) -> Result<DmaBuf> {
        if !self.info().has_dma_buf {
            let message = format!("the driver of {} cannot export a dma-buf", self.info());
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        self.driver().export(address, len)
    }

    /// Lets the GPU see what a NIC has written to its memory. Returns false if its runtime has no
    /// call for that, and the last byte has to be read back instead.
    ///
    /// # Errors
    /// If the runtime fails.
    pub fn flush_remote_writes(self) -> Result<bool> {
        self.driver().flush_remote_writes()
    }
}

impl PartialEq for Gpu {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl Eq for Gpu {}

impl fmt::Debug for Gpu {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self.info(), formatter)
    }
}
