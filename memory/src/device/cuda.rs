//! CUDA, through its driver API. The declarations are those of `cuda.h` in CUDA 12.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::fmt::Display;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::{null, null_mut, with_exposed_provenance_mut};

use libloading::os::unix::Library;
use weftlink_transport::{Error, ErrorKind, Result};

use super::loading::calls;
use super::{Copier, DeviceAllocation, Direction, DmaBuf, Driver, GpuInfo, Runtime, Vendor};

type Status = c_uint;
/// A context, a stream or an event.
type Handle = *mut c_void;

const SUCCESS: Status = 0;
const INVALID_VALUE: Status = 1;
const OUT_OF_MEMORY: Status = 2;
const NOT_INITIALIZED: Status = 3;
const DEINITIALIZED: Status = 4;
const STUB_LIBRARY: Status = 34;
const NO_DEVICE: Status = 100;
const INVALID_CONTEXT: Status = 201;
const NOT_READY: Status = 600;

const POINTER_CONTEXT: c_uint = 1;
const POINTER_MEMORY_TYPE: c_uint = 2;
const POINTER_SYNC_MEMOPS: c_uint = 6;
const POINTER_BUFFER_ID: c_uint = 7;
const POINTER_IS_MANAGED: c_uint = 8;
const POINTER_DEVICE_ORDINAL: c_uint = 9;
const MEMORY_TYPE_DEVICE: u64 = 2;

const DEVICE_FLUSH_WRITES_OPTIONS: c_uint = 117;
const DEVICE_WRITES_ORDERING: c_uint = 118;
const DEVICE_DMA_BUF_SUPPORTED: c_uint = 124;
const FLUSH_OPTION_HOST: c_int = 1;
const FLUSH_TARGET_CURRENT_CONTEXT: c_uint = 0;
/// Both an ordering and a scope to flush to.
const OWNER: c_int = 100;

const STREAM_NON_BLOCKING: c_uint = 1;
const EVENT_DISABLE_TIMING: c_uint = 2;
const CAPTURE_MODE_RELAXED: c_uint = 2;
const HOST_REGISTER_PORTABLE: c_uint = 1;
const HANDLE_TYPE_DMA_BUF: c_uint = 1;

calls! {
    cuInit(c_uint) -> Status;
    cuGetErrorString(Status, *mut *const c_char) -> Status;
    cuDeviceGetCount(*mut c_int) -> Status;
    cuDeviceGet(*mut c_int, c_int) -> Status;
    cuDeviceGetAttribute(*mut c_int, c_uint, c_int) -> Status;
    cuDeviceGetPCIBusId(*mut c_char, c_int, c_int) -> Status;
    cuDevicePrimaryCtxRetain(*mut Handle, c_int) -> Status;
    cuCtxPushCurrent_v2(Handle) -> Status;
    cuCtxPopCurrent_v2(*mut Handle) -> Status;
    cuThreadExchangeStreamCaptureMode(*mut c_uint) -> Status;
    cuPointerGetAttributes(c_uint, *mut c_uint, *mut *mut c_void, usize) -> Status;
    cuPointerSetAttribute(*const c_void, c_uint, usize) -> Status;
    cuMemGetAddressRange_v2(*mut usize, *mut usize, usize) -> Status;
    cuMemAlloc_v2(*mut usize, usize) -> Status;
    cuMemFree_v2(usize) -> Status;
    cuMemHostRegister_v2(*mut c_void, usize, c_uint) -> Status;
    cuMemHostUnregister(*mut c_void) -> Status;
    cuMemsetD8Async(usize, u8, usize, Handle) -> Status;
    cuMemcpyAsync(*mut u8, *const u8, usize, Handle) -> Status;
    cuStreamCreate(*mut Handle, c_uint) -> Status;
    cuStreamSynchronize(Handle) -> Status;
    cuStreamDestroy_v2(Handle) -> Status;
    cuEventCreate(*mut Handle, c_uint) -> Status;
    cuEventRecord(Handle, Handle) -> Status;
    cuEventQuery(Handle) -> Status;
    cuEventSynchronize(Handle) -> Status;
    cuEventDestroy_v2(Handle) -> Status;
    @optional
    cuMemGetHandleForAddressRange(*mut c_int, usize, usize, c_uint, u64) -> Status;
    cuFlushGPUDirectRDMAWrites(c_uint, c_int) -> Status;
}

pub(super) struct Cuda(Calls);

impl Cuda {
    pub(super) fn new(library: Library) -> Result<Self, libloading::Error> {
        Calls::find(library).map(Self)
    }

    fn check(&self, status: Status, action: impl Display) -> Result<()> {
        if status == SUCCESS {
            return Ok(());
        }
        let kind = if status == OUT_OF_MEMORY { ErrorKind::Exhausted } else { ErrorKind::System };
        let mut text = null();
        // SAFETY: it gives a static string, or null.
        unsafe {
            (self.0.cuGetErrorString)(status, &mut text);
            Err(super::failure(Vendor::Cuda, action, (status, text), kind))
        }
    }

    /// All are 0 for an address that the runtime does not know. None is wider than 64 bits.
    fn pointer_attributes<const N: usize>(
        &self,
        address: usize,
        mut names: [c_uint; N],
    ) -> Result<[u64; N]> {
        let mut values = [0u64; N];
        let mut places = values.each_mut().map(|value| std::ptr::from_mut(value).cast());
        let (names, places) = (names.as_mut_ptr(), places.as_mut_ptr());
        // SAFETY: each of the names has a place. The call needs no context.
        match unsafe { (self.0.cuPointerGetAttributes)(N as c_uint, names, places, address) } {
            INVALID_VALUE | NOT_INITIALIZED | DEINITIALIZED | STUB_LIBRARY | NO_DEVICE
            | INVALID_CONTEXT => Ok([0; N]),
            status => self.check(status, "tell what memory a pointer is in").map(|()| values),
        }
    }

    fn device(&self, ordinal: u32) -> Result<c_int> {
        let mut device = 0;
        // SAFETY: it writes one integer.
        let status = unsafe { (self.0.cuDeviceGet)(&mut device, ordinal as c_int) };
        self.check(status, format_args!("find CUDA device {ordinal}")).map(|()| device)
    }

    /// It is 0 if the driver is too old to know it.
    fn device_attribute(&self, device: c_int, name: c_uint) -> c_int {
        let mut value = 0;
        // SAFETY: it writes one integer.
        let status = unsafe { (self.0.cuDeviceGetAttribute)(&mut value, name, device) };
        if status == SUCCESS { value } else { 0 }
    }

    /// Runs `body` in a context, and lets it make calls that would otherwise spoil a graph which
    /// the program is capturing.
    fn within(&self, context: Handle, body: impl FnOnce(&Calls) -> Status) -> Status {
        let (calls, mut mode) = (&self.0, CAPTURE_MODE_RELAXED);
        // SAFETY: the context lives, and the thread gets its own state back.
        unsafe {
            let status = (calls.cuCtxPushCurrent_v2)(context);
            if status != SUCCESS {
                return status;
            }
            (calls.cuThreadExchangeStreamCaptureMode)(&mut mode);
            let status = body(calls);
            (calls.cuThreadExchangeStreamCaptureMode)(&mut mode);
            (calls.cuCtxPopCurrent_v2)(&mut null_mut());
            status
        }
    }
}

impl Runtime for Cuda {
    fn find(&self, address: usize) -> Result<Option<u32>> {
        let names = [POINTER_MEMORY_TYPE, POINTER_DEVICE_ORDINAL];
        let [memory_type, ordinal] = self.pointer_attributes(address, names)?;
        // Managed memory may have no device yet, and any can copy it.
        Ok((memory_type == MEMORY_TYPE_DEVICE).then(|| (ordinal as i32).max(0) as u32))
    }

    fn list(&self) -> Result<Vec<GpuInfo>> {
        let mut count = 0;
        // SAFETY: the first takes no pointer, and the second writes one integer.
        unsafe {
            self.check((self.0.cuInit)(0), "start CUDA")?;
            self.check((self.0.cuDeviceGetCount)(&mut count), "count the CUDA devices")?;
        }
        let describe = |ordinal| {
            let (device, mut text) = (self.device(ordinal)?, [0u8; 32]);
            // SAFETY: it writes at most this much.
            let status =
                unsafe { (self.0.cuDeviceGetPCIBusId)(text.as_mut_ptr().cast(), 31, device) };
            self.check(status, "read a CUDA device's PCI address")?;
            let address = CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy();
            let has_dma_buf = self.0.cuMemGetHandleForAddressRange.is_some()
                && self.device_attribute(device, DEVICE_DMA_BUF_SUPPORTED) != 0;
            let pci_address = address.to_ascii_lowercase();
            Ok(GpuInfo { vendor: Vendor::Cuda, ordinal, pci_address, has_dma_buf })
        };
        (0..count as u32).map(describe).collect()
    }

    fn open(&'static self, ordinal: u32) -> Result<Box<dyn Driver>> {
        let (device, mut context) = (self.device(ordinal)?, null_mut());
        // SAFETY: it writes one handle.
        let status = unsafe { (self.0.cuDevicePrimaryCtxRetain)(&mut context, device) };
        self.check(status, format_args!("open CUDA device {ordinal}"))?;
        let options = self.device_attribute(device, DEVICE_FLUSH_WRITES_OPTIONS);
        let mut gpu = Device {
            cuda: self,
            ordinal,
            context,
            stream: null_mut(),
            orders_writes: self.device_attribute(device, DEVICE_WRITES_ORDERING) >= OWNER,
            can_flush: options & FLUSH_OPTION_HOST != 0,
        };
        gpu.stream = gpu.new_stream()?;
        Ok(Box::new(gpu))
    }
}

struct Device {
    cuda: &'static Cuda,
    ordinal: u32,
    /// Its primary context.
    context: Handle,
    /// For the copies that are waited for at once.
    stream: Handle,
    orders_writes: bool,
    can_flush: bool,
}

// SAFETY: any thread may use CUDA's handles.
unsafe impl Send for Device {}
// SAFETY: also at the same time.
unsafe impl Sync for Device {}

impl Device {
    fn call(&self, action: impl Display, body: impl FnOnce(&Calls) -> Status) -> Result<()> {
        let status = self.cuda.within(self.context, body);
        self.cuda.check(status, format_args!("{action} on CUDA device {}", self.ordinal))
    }

    fn new_stream(&self) -> Result<Handle> {
        let mut stream = null_mut();
        // SAFETY: it writes one handle.
        self.call("create a stream", |calls| unsafe {
            (calls.cuStreamCreate)(&mut stream, STREAM_NON_BLOCKING)
        })?;
        Ok(stream)
    }

    /// Waits for what `start` puts on the stream.
    fn run(&self, action: impl Display, start: impl FnOnce(&Calls) -> Status) -> Result<()> {
        self.call(action, |calls| match start(calls) {
            // SAFETY: the stream lives.
            SUCCESS => unsafe { (calls.cuStreamSynchronize)(self.stream) },
            status => status,
        })
    }

    /// Memory from a pool or a mapping has no context of its own.
    fn context_or_primary(&self, context: u64) -> Handle {
        if context == 0 { self.context } else { with_exposed_provenance_mut(context as usize) }
    }
}

impl Driver for Device {
    fn allocation_at(&self, address: usize) -> Option<DeviceAllocation> {
        let names = [
            POINTER_MEMORY_TYPE,
            POINTER_DEVICE_ORDINAL,
            POINTER_CONTEXT,
            POINTER_BUFFER_ID,
            POINTER_IS_MANAGED,
            POINTER_SYNC_MEMOPS,
        ];
        let [memory_type, ordinal, context, id, is_managed, syncs] =
            self.cuda.pointer_attributes(address, names).ok()?;
        if memory_type != MEMORY_TYPE_DEVICE || is_managed == 0 && ordinal != self.ordinal.into() {
            return None;
        }
        let (mut start, mut len) = (0, 0);
        // SAFETY: the first reads one integer, and the second writes two words.
        let status = self.cuda.within(self.context_or_primary(context), |calls| unsafe {
            // Otherwise `cudaMemcpy` may return before its bytes are there. Mappings refuse it.
            if syncs == 0 {
                (calls.cuPointerSetAttribute)(
                    std::ptr::from_ref(&1u32).cast(),
                    POINTER_SYNC_MEMOPS,
                    address,
                );
            }
            (calls.cuMemGetAddressRange_v2)(&mut start, &mut len, address)
        });
        let (id, migrates) = (Some(id), is_managed != 0);
        (status == SUCCESS).then_some(DeviceAllocation { address: start, len, id, migrates })
    }

    fn allocate_zeroed(&self, len: usize) -> Result<*mut u8> {
        let mut address = 0;
        // SAFETY: the memory that is zeroed, or freed, has just been allocated.
        unsafe {
            self.call(format_args!("allocate {len} bytes"), |calls| {
                (calls.cuMemAlloc_v2)(&mut address, len)
            })?;
            let start = with_exposed_provenance_mut(address);
            self.run("zero memory", |calls| (calls.cuMemsetD8Async)(address, 0, len, self.stream))
                .inspect_err(|_| self.free(start))
                .map(|()| start)
        }
    }

    unsafe fn free(&self, address: *mut u8) {
        // SAFETY: the caller's promise. A failure would only leak it.
        self.cuda.within(self.context, |calls| unsafe { (calls.cuMemFree_v2)(address.addr()) });
    }

    unsafe fn copy(&self, source: *const u8, target: *mut u8, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.run(format_args!("copy {len} bytes"), |calls| unsafe {
            (calls.cuMemcpyAsync)(target, source, len, self.stream)
        })
    }

    fn export(&self, address: usize, len: usize) -> Result<DmaBuf> {
        let export = self.cuda.0.cuMemGetHandleForAddressRange.expect("`has_dma_buf` is checked");
        let [context] = self.cuda.pointer_attributes(address, [POINTER_CONTEXT])?;
        let (page, mut file) = (rustix::param::page_size(), -1);
        let offset = address % page;
        let (start, len) = (address - offset, (offset + len).next_multiple_of(page));
        // Without the flag for a PCIe mapping: where that is a second path beside a chip-to-chip
        // link, a completion can overtake the data, and no call of CUDA's orders them.
        // SAFETY: it writes one descriptor.
        let status = self.cuda.within(self.context_or_primary(context), |_| unsafe {
            export(&mut file, start, len, HANDLE_TYPE_DMA_BUF, 0)
        });
        self.cuda.check(status, "export a dma-buf")?;
        // SAFETY: the descriptor is new, and ours.
        let file = unsafe { OwnedFd::from_raw_fd(file) };
        rustix::io::fcntl_setfd(&file, rustix::io::FdFlags::CLOEXEC)
            .map_err(|cause| Error::system("keep a dma-buf", cause))?;
        Ok(DmaBuf { file, offset: offset as u64 })
    }

    fn flush_remote_writes(&self) -> Result<bool> {
        match self.cuda.0.cuFlushGPUDirectRDMAWrites {
            Some(flush) if self.can_flush && !self.orders_writes => {
                // SAFETY: it takes no pointer.
                let flush = |_: &Calls| unsafe { flush(FLUSH_TARGET_CURRENT_CONTEXT, OWNER) };
                self.call("flush a NIC's writes", flush).map(|()| true)
            }
            _ => Ok(self.orders_writes),
        }
    }

    unsafe fn copier(&'static self, host: *mut [u8], slots: usize) -> Result<Box<dyn Copier>> {
        // SAFETY: the caller's promise.
        self.call("pin staging buffers", |calls| unsafe {
            (calls.cuMemHostRegister_v2)(host.cast(), host.len(), HOST_REGISTER_PORTABLE)
        })?;
        let mut copier =
            Streams { device: self, host: host.cast(), streams: Vec::new(), events: Vec::new() };
        for _ in [Direction::ToHost, Direction::ToDevice] {
            copier.streams.push(self.new_stream()?);
        }
        for _ in 0..slots {
            let mut event = null_mut();
            // SAFETY: it writes one handle.
            self.call("create an event", |calls| unsafe {
                (calls.cuEventCreate)(&mut event, EVENT_DISABLE_TIMING)
            })?;
            copier.events.push(event);
        }
        Ok(Box::new(copier))
    }
}

/// A stream for each direction, and an event for each slot.
struct Streams {
    device: &'static Device,
    host: *mut u8,
    streams: Vec<Handle>,
    events: Vec<Handle>,
}

// SAFETY: any thread may use CUDA's handles.
unsafe impl Send for Streams {}

impl Copier for Streams {
    unsafe fn start(
        &mut self,
        slot: usize,
        direction: Direction,
        offset: usize,
        device: *mut [u8],
    ) -> Result<()> {
        let (host, stream) = (self.host.wrapping_add(offset), self.streams[direction as usize]);
        let (source, target) = match direction {
            Direction::ToHost => (device.cast(), host),
            Direction::ToDevice => (host, device.cast()),
        };
        // SAFETY: the caller's promise, and the handles live.
        self.device.call("start a copy", |calls| unsafe {
            let mut status = (calls.cuMemcpyAsync)(target, source, device.len(), stream);
            if status == SUCCESS {
                status = (calls.cuEventRecord)(self.events[slot], stream);
            }
            if status != SUCCESS {
                (calls.cuStreamSynchronize)(stream);
            }
            status
        })
    }

    fn is_done(&mut self, slot: usize) -> Result<bool> {
        let mut is_done = true;
        self.device.call("copy", |calls| {
            // SAFETY: the event lives.
            let status = unsafe { (calls.cuEventQuery)(self.events[slot]) };
            is_done = status != NOT_READY;
            if is_done { status } else { SUCCESS }
        })?;
        Ok(is_done)
    }

    fn wait(&mut self, slot: usize) -> Result<()> {
        // SAFETY: the event lives.
        self.device.call("copy", |calls| unsafe { (calls.cuEventSynchronize)(self.events[slot]) })
    }
}

impl Drop for Streams {
    fn drop(&mut self) {
        // SAFETY: the handles are ours, and no copy is under way. A failure would only leak them.
        self.device.cuda.within(self.device.context, |calls| unsafe {
            for &event in &self.events {
                (calls.cuEventDestroy_v2)(event);
            }
            for &stream in &self.streams {
                (calls.cuStreamDestroy_v2)(stream);
            }
            (calls.cuMemHostUnregister)(self.host.cast())
        });
    }
}
