//! ROCm, through ROCR. The declarations are those of `hsa.h` and `hsa_ext_amd.h` in ROCm 6.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::fmt::Display;
use std::os::fd::BorrowedFd;
use std::ptr::{null, null_mut};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use libloading::os::unix::Library;
use weftlink_transport::{Error, ErrorKind, Result};

use super::loading::calls;
use super::{Copier, DeviceAllocation, Direction, DmaBuf, Driver, GpuInfo, Runtime, Vendor};

type Status = c_uint;
type Visitor = unsafe extern "C" fn(Handle, *mut c_void) -> Status;

/// An agent, a pool or a signal.
#[derive(Clone, Copy, Default, PartialEq)]
#[repr(C)]
struct Handle(u64);

#[derive(Default)]
#[repr(C)]
struct PointerInfo {
    size: u32,
    kind: c_uint,
    agent_base: usize,
    host_base: usize,
    len: usize,
    user_data: usize,
    owner: Handle,
    global_flags: u32,
}

const SUCCESS: Status = 0;
const INVALID_ARGUMENT: Status = 0x1001;
const OUT_OF_RESOURCES: Status = 0x1008;
const NOT_INITIALIZED: Status = 0x100b;

const SYSTEM_DMA_BUF_SUPPORTED: c_uint = 0x204;
const AGENT_DEVICE_TYPE: c_uint = 17;
const AGENT_BDF: c_uint = 0xa006;
const AGENT_DOMAIN: c_uint = 0xa00f;
const DEVICE_TYPE_CPU: u32 = 0;
const DEVICE_TYPE_GPU: u32 = 1;
const POOL_SEGMENT: c_uint = 0;
const POOL_GLOBAL_FLAGS: c_uint = 1;
const POOL_ALLOCATION_ALLOWED: c_uint = 5;
const SEGMENT_GLOBAL: u32 = 0;
const COARSE_GRAINED: u32 = 4;
const POINTER_UNKNOWN: c_uint = 0;
const POINTER_ALLOCATED: c_uint = 1;
const POINTER_LOCKED: c_uint = 2;
const CONDITION_LESS: c_uint = 2;
const WAIT_ACTIVE: c_uint = 1;

calls! {
    hsa_init() -> Status;
    hsa_status_string(Status, *mut *const c_char) -> Status;
    hsa_system_get_info(c_uint, *mut c_void) -> Status;
    hsa_iterate_agents(Visitor, *mut c_void) -> Status;
    hsa_agent_get_info(Handle, c_uint, *mut u32) -> Status;
    hsa_memory_copy(*mut u8, *const u8, usize) -> Status;
    hsa_signal_create(i64, u32, *const Handle, *mut Handle) -> Status;
    hsa_signal_destroy(Handle) -> Status;
    hsa_signal_store_screlease(Handle, i64);
    hsa_signal_load_scacquire(Handle) -> i64;
    hsa_signal_wait_scacquire(Handle, c_uint, i64, u64, c_uint) -> i64;
    hsa_amd_pointer_info(usize, *mut PointerInfo, *const c_void, *mut u32, *mut c_void) -> Status;
    hsa_amd_agent_iterate_memory_pools(Handle, Visitor, *mut c_void) -> Status;
    hsa_amd_memory_pool_get_info(Handle, c_uint, *mut u32) -> Status;
    hsa_amd_memory_pool_allocate(Handle, usize, u32, *mut *mut u8) -> Status;
    hsa_amd_memory_pool_free(*mut u8) -> Status;
    hsa_amd_memory_fill(*mut u8, u32, usize) -> Status;
    hsa_amd_memory_lock(*mut u8, usize, *mut Handle, c_int, *mut *mut u8) -> Status;
    hsa_amd_memory_unlock(*mut u8) -> Status;
    hsa_amd_memory_async_copy(
        *mut u8, Handle, *const u8, Handle, usize, u32, *const Handle, Handle
    ) -> Status;
    hsa_amd_register_deallocation_callback(
        usize, extern "C" fn(usize, *mut c_void), *mut c_void
    ) -> Status;
    @optional
    hsa_amd_portable_export_dmabuf(usize, usize, *mut c_int, *mut u64) -> Status;
    hsa_amd_portable_close_dmabuf(c_int) -> Status;
}

pub(super) struct Rocm {
    calls: Calls,
    agents: OnceLock<Result<Agents>>,
}

struct Agents {
    cpu: Handle,
    gpus: Vec<Handle>,
}

/// The allocations whose end the runtime will announce, each with the id that we gave it.
struct Watched {
    ids: BTreeMap<usize, u64>,
    last_id: u64,
}

/// It is never held during a call of the runtime, which may hold its own lock in `on_free`.
fn watched() -> MutexGuard<'static, Watched> {
    static WATCHED: Mutex<Watched> = Mutex::new(Watched { ids: BTreeMap::new(), last_id: 0 });
    WATCHED.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn on_free(address: usize, _: *mut c_void) {
    watched().ids.remove(&address);
}

/// Gives what one of the runtime's iterations visits.
fn collect(iterate: impl FnOnce(Visitor, *mut c_void) -> Status) -> (Status, Vec<Handle>) {
    unsafe extern "C" fn push(handle: Handle, all: *mut c_void) -> Status {
        // SAFETY: it is the vector below.
        unsafe { (*all.cast::<Vec<Handle>>()).push(handle) };
        SUCCESS
    }
    let mut all = Vec::new();
    (iterate(push, (&raw mut all).cast()), all)
}

/// An attribute of an agent or a pool that is at most 32 bits wide.
fn attribute(
    get: unsafe extern "C" fn(Handle, c_uint, *mut u32) -> Status,
    of: Handle,
    name: c_uint,
) -> Option<u32> {
    let mut value = 0;
    // SAFETY: the handle is the runtime's, and the value fits.
    (unsafe { get(of, name, &mut value) } == SUCCESS).then_some(value)
}

impl Rocm {
    pub(super) fn new(library: Library) -> Result<Self, libloading::Error> {
        Ok(Self { calls: Calls::find(library)?, agents: OnceLock::new() })
    }

    fn check(&self, status: Status, action: impl Display) -> Result<()> {
        let kind = match status {
            SUCCESS => return Ok(()),
            OUT_OF_RESOURCES => ErrorKind::Exhausted,
            _ => ErrorKind::System,
        };
        let mut text = null();
        // SAFETY: it gives a static string, or nothing.
        unsafe {
            (self.calls.hsa_status_string)(status, &mut text);
            Err(super::failure(Vendor::Rocm, action, (status, text), kind))
        }
    }

    /// Starts the runtime, which counts its users, so that it stays up for us.
    fn agents(&self) -> Result<&Agents> {
        let start = || {
            // SAFETY: it takes no argument.
            self.check(unsafe { (self.calls.hsa_init)() }, "start ROCm")?;
            // SAFETY: the visitor suits its argument.
            let (status, all) =
                collect(|visit, all| unsafe { (self.calls.hsa_iterate_agents)(visit, all) });
            self.check(status, "list the ROCm devices")?;
            let of_type = |wanted| {
                all.iter().copied().filter(move |&agent| {
                    attribute(self.calls.hsa_agent_get_info, agent, AGENT_DEVICE_TYPE)
                        == Some(wanted)
                })
            };
            let cpu = of_type(DEVICE_TYPE_CPU).next().unwrap_or_default();
            Ok(Agents { cpu, gpus: of_type(DEVICE_TYPE_GPU).collect() })
        };
        self.agents.get_or_init(start).as_ref().map_err(Error::clone)
    }

    /// It is `None` for memory that the runtime does not know, or has only pinned.
    fn pointer_info(&self, address: usize) -> Result<Option<PointerInfo>> {
        let mut info = PointerInfo { size: size_of::<PointerInfo>() as u32, ..Default::default() };
        // SAFETY: it writes at most `size` bytes, and the rest is optional.
        let status = unsafe {
            (self.calls.hsa_amd_pointer_info)(address, &mut info, null(), null_mut(), null_mut())
        };
        if !matches!(status, NOT_INITIALIZED | INVALID_ARGUMENT) {
            self.check(status, "tell what memory a pointer is in")?;
        }
        Ok(Some(info).filter(|info| !matches!(info.kind, POINTER_UNKNOWN | POINTER_LOCKED)))
    }
}

impl Runtime for Rocm {
    fn find(&self, address: usize) -> Result<Option<u32>> {
        let Some(info) = self.pointer_info(address)? else { return Ok(None) };
        Ok(self.agents()?.gpus.iter().position(|&gpu| gpu == info.owner).map(|place| place as u32))
    }

    fn list(&self) -> Result<Vec<GpuInfo>> {
        let (agents, mut is_supported) = (self.agents()?, 0u8);
        // SAFETY: it writes one `bool`, unless it is too old to know the attribute.
        unsafe {
            (self.calls.hsa_system_get_info)(
                SYSTEM_DMA_BUF_SUPPORTED,
                (&raw mut is_supported).cast(),
            )
        };
        let has_dma_buf = is_supported != 0 && self.dma_buf_calls().is_some();
        let describe = |(&agent, ordinal)| {
            let [domain, bdf] = [AGENT_DOMAIN, AGENT_BDF]
                .map(|name| attribute(self.calls.hsa_agent_get_info, agent, name).unwrap_or(0));
            let (bus, device, function) = (bdf >> 8 & 0xff, bdf >> 3 & 0x1f, bdf & 7);
            let pci_address = format!("{domain:04x}:{bus:02x}:{device:02x}.{function}");
            GpuInfo { vendor: Vendor::Rocm, ordinal, pci_address, has_dma_buf }
        };
        Ok(agents.gpus.iter().zip(0..).map(describe).collect())
    }

    fn open(&'static self, ordinal: u32) -> Result<Box<dyn Driver>> {
        let Agents { cpu, gpus } = self.agents()?;
        Ok(Box::new(Device { rocm: self, ordinal, agent: gpus[ordinal as usize], cpu: *cpu }))
    }
}

type Export = unsafe extern "C" fn(usize, usize, *mut c_int, *mut u64) -> Status;

impl Rocm {
    fn dma_buf_calls(&self) -> Option<(Export, unsafe extern "C" fn(c_int) -> Status)> {
        self.calls.hsa_amd_portable_export_dmabuf.zip(self.calls.hsa_amd_portable_close_dmabuf)
    }
}

struct Device {
    rocm: &'static Rocm,
    ordinal: u32,
    agent: Handle,
    cpu: Handle,
}

impl Device {
    fn check(&self, status: Status, action: impl Display) -> Result<()> {
        self.rocm.check(status, format_args!("{action} on ROCm device {}", self.ordinal))
    }

    fn watch(&self, address: usize) -> Option<u64> {
        if let Some(&id) = watched().ids.get(&address) {
            return Some(id);
        }
        let register = self.rocm.calls.hsa_amd_register_deallocation_callback;
        // SAFETY: the callback takes no data.
        (unsafe { register(address, on_free, null_mut()) } == SUCCESS).then(|| {
            let Watched { ids, last_id } = &mut *watched();
            *last_id += 1;
            *ids.entry(address).or_insert(*last_id)
        })
    }

    /// The pool that `hipMalloc` uses.
    fn pool(&self) -> Result<Handle> {
        let calls = &self.rocm.calls;
        // SAFETY: the visitor suits its argument.
        let (status, pools) = collect(|visit, all| unsafe {
            (calls.hsa_amd_agent_iterate_memory_pools)(self.agent, visit, all)
        });
        self.check(status, "list the memory pools")?;
        let is_it = |&pool: &Handle| {
            let get = |name| attribute(calls.hsa_amd_memory_pool_get_info, pool, name);
            get(POOL_SEGMENT) == Some(SEGMENT_GLOBAL)
                && get(POOL_GLOBAL_FLAGS).is_some_and(|flags| flags & COARSE_GRAINED != 0)
                && get(POOL_ALLOCATION_ALLOWED) == Some(1)
        };
        pools.into_iter().find(is_it).ok_or_else(|| {
            let message = format!("ROCm device {} has no memory of its own", self.ordinal);
            Error::new(ErrorKind::Unsupported, message)
        })
    }
}

impl Driver for Device {
    fn allocation_at(&self, address: usize) -> Option<DeviceAllocation> {
        let info = self.rocm.pointer_info(address).ok()?.filter(|info| info.owner == self.agent)?;
        // Only a pool announces the end of its allocations.
        let id = (info.kind == POINTER_ALLOCATED).then(|| self.watch(info.agent_base)).flatten();
        Some(DeviceAllocation { address: info.agent_base, len: info.len, id, migrates: false })
    }

    fn allocate_zeroed(&self, len: usize) -> Result<*mut u8> {
        let (calls, words, mut start) = (&self.rocm.calls, len.div_ceil(4), null_mut());
        // SAFETY: the memory that is zeroed, or freed, has just been allocated.
        unsafe {
            let bytes = words.saturating_mul(4);
            let status = (calls.hsa_amd_memory_pool_allocate)(self.pool()?, bytes, 0, &mut start);
            self.check(status, format_args!("allocate {len} bytes"))?;
            self.check((calls.hsa_amd_memory_fill)(start, 0, words), "zero memory")
                .inspect_err(|_| self.free(start))
                .map(|()| start)
        }
    }

    unsafe fn free(&self, address: *mut u8) {
        // SAFETY: the caller's promise. A failure would only leak it.
        unsafe { (self.rocm.calls.hsa_amd_memory_pool_free)(address) };
    }

    unsafe fn copy(&self, source: *const u8, target: *mut u8, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        let status = unsafe { (self.rocm.calls.hsa_memory_copy)(target, source, len) };
        self.check(status, format_args!("copy {len} bytes"))
    }

    fn export(&self, address: usize, len: usize) -> Result<DmaBuf> {
        let (export, close) = self.rocm.dma_buf_calls().expect("`has_dma_buf` is checked");
        let (mut theirs, mut offset) = (-1, 0);
        // SAFETY: it writes a descriptor, which is open until the runtime is told to close it.
        let file = unsafe {
            self.check(export(address, len, &mut theirs, &mut offset), "export a dma-buf")?;
            let ours = BorrowedFd::borrow_raw(theirs).try_clone_to_owned();
            close(theirs);
            ours
        };
        Ok(DmaBuf { file: file.map_err(|cause| Error::system("keep a dma-buf", cause))?, offset })
    }

    fn flush_remote_writes(&self) -> Result<bool> {
        Ok(false)
    }

    unsafe fn copier(&'static self, host: *mut [u8], slots: usize) -> Result<Box<dyn Copier>> {
        let (calls, mut agent, mut mapped) = (&self.rocm.calls, self.agent, null_mut());
        // SAFETY: the caller's promise.
        let status = unsafe {
            (calls.hsa_amd_memory_lock)(host.cast(), host.len(), &mut agent, 1, &mut mapped)
        };
        self.check(status, "pin staging buffers")?;
        let mut copier = Signals { device: self, host: host.cast(), mapped, signals: Vec::new() };
        for _ in 0..slots {
            let mut signal = Handle::default();
            // SAFETY: it writes one handle.
            let status = unsafe { (calls.hsa_signal_create)(0, 0, null(), &mut signal) };
            self.check(status, "create a signal")?;
            copier.signals.push(signal);
        }
        Ok(Box::new(copier))
    }
}

/// A signal for each slot: 1 while its copy is under way, then 0, or less if that has failed.
struct Signals {
    device: &'static Device,
    host: *mut u8,
    /// The GPU's address for `host`.
    mapped: *mut u8,
    signals: Vec<Handle>,
}

// SAFETY: any thread may use the runtime's handles.
unsafe impl Send for Signals {}

impl Signals {
    fn has_ended(&self, value: i64) -> Result<bool> {
        if value < 0 {
            let message = format!("a copy has failed on ROCm device {}", self.device.ordinal);
            return Err(Error::new(ErrorKind::System, message));
        }
        Ok(value == 0)
    }
}

impl Copier for Signals {
    unsafe fn start(
        &mut self,
        slot: usize,
        direction: Direction,
        offset: usize,
        device: *mut [u8],
    ) -> Result<()> {
        let (Device { rocm, agent, cpu, .. }, signal) = (self.device, self.signals[slot]);
        let (host, gpu) = ((self.mapped.wrapping_add(offset), *cpu), (device.cast(), *agent));
        let (from, to) = if direction == Direction::ToHost { (gpu, host) } else { (host, gpu) };
        // SAFETY: the caller's promise, and the signal lives.
        let status = unsafe {
            (rocm.calls.hsa_signal_store_screlease)(signal, 1);
            let copy = rocm.calls.hsa_amd_memory_async_copy;
            copy(to.0, to.1, from.0, from.1, device.len(), 0, null(), signal)
        };
        self.device.check(status, "start a copy")
    }

    fn is_done(&mut self, slot: usize) -> Result<bool> {
        let load = self.device.rocm.calls.hsa_signal_load_scacquire;
        // SAFETY: the signal lives.
        self.has_ended(unsafe { load(self.signals[slot]) })
    }

    fn wait(&mut self, slot: usize) -> Result<()> {
        let (wait, signal) = (self.device.rocm.calls.hsa_signal_wait_scacquire, self.signals[slot]);
        // SAFETY: the signal lives. A wait may end early.
        while !self.has_ended(unsafe { wait(signal, CONDITION_LESS, 1, u64::MAX, WAIT_ACTIVE) })? {}
        Ok(())
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        let calls = &self.device.rocm.calls;
        // SAFETY: the handles are ours, and no copy is under way. A failure would only leak them.
        unsafe {
            for &signal in &self.signals {
                (calls.hsa_signal_destroy)(signal);
            }
            (calls.hsa_amd_memory_unlock)(self.host);
        }
    }
}
