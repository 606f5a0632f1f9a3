//! Memory that the ranks of a host can map, and that of GPUs.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError};

use weftlink::{DeviceBuffer, Gpu, SharedBuffer, Vendor};

use crate::arguments::{self, bad, give};
use crate::result::{Failed, boundary};
use crate::weftlink_result;

/// Where memory lies.
pub type weftlink_vendor = c_int;

/// On the host.
pub const WEFTLINK_HOST: weftlink_vendor = 0;
/// On a GPU of NVIDIA's.
pub const WEFTLINK_CUDA: weftlink_vendor = 1;
/// On a GPU of AMD's.
pub const WEFTLINK_ROCM: weftlink_vendor = 2;

/// What has been allocated, by its address.
static ALLOCATIONS: Mutex<BTreeMap<usize, Box<dyn Send>>> = Mutex::new(BTreeMap::new());

fn keep(start: *mut u8, owner: impl Send + 'static) -> *mut c_void {
    let mut allocations = ALLOCATIONS.lock().unwrap_or_else(PoisonError::into_inner);
    allocations.insert(start.addr(), Box::new(owner));
    start.cast()
}

fn known_vendor(number: weftlink_vendor) -> Result<Vendor, Failed> {
    match number {
        WEFTLINK_CUDA => Ok(Vendor::Cuda),
        WEFTLINK_ROCM => Ok(Vendor::Rocm),
        _ => Err(bad(format_args!("{number} is neither WEFTLINK_CUDA nor WEFTLINK_ROCM"))),
    }
}

/// Allocates zeroed memory that the other ranks of this host can map. A large message to or from it
/// is copied only once. It takes whole pages and a few system calls, so keep it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_allocate(
    bytes: usize,
    memory: *mut *mut c_void,
) -> weftlink_result {
    let allocate = || {
        let mut buffer = SharedBuffer::<u8>::zeroed(bytes.max(1))?;
        Ok(keep(buffer.as_mut_ptr(), buffer))
    };
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe { give(("memory", memory), null_mut(), allocate) })
}

/// Allocates zeroed memory on a GPU, whose runtime is loaded and started if need be.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_allocate_on_gpu(
    vendor: weftlink_vendor,
    ordinal: u32,
    bytes: usize,
    memory: *mut *mut c_void,
) -> weftlink_result {
    let allocate = || {
        let gpu = Gpu::open(known_vendor(vendor)?, ordinal)?;
        let mut buffer = DeviceBuffer::<u8>::zeroed(gpu, bytes.max(1))?;
        Ok(keep(buffer.as_mut_ptr(), buffer))
    };
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe { give(("memory", memory), null_mut(), allocate) })
}

/// Frees what either of those gave. NULL is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_free(memory: *mut c_void) -> weftlink_result {
    boundary(|| {
        let owner =
            ALLOCATIONS.lock().unwrap_or_else(PoisonError::into_inner).remove(&memory.addr());
        if owner.is_none() && !memory.is_null() {
            return Err(bad(format_args!("{memory:p} is not from Weftlink, or has been freed")));
        }
        Ok(())
    })
}

/// Counts the GPUs that this process may use. It loads and starts their runtime.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_count_gpus(
    vendor: weftlink_vendor,
    count: *mut u32,
) -> weftlink_result {
    let list = || Ok(known_vendor(vendor)?.gpus()?.len() as u32);
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe { give(("count", count), 0, list) })
}

/// Says where an address lies. The ordinal of the host is 0. It loads no runtime.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_locate(
    address: *const c_void,
    vendor: *mut weftlink_vendor,
    ordinal: *mut u32,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe {
        let gpu = Gpu::holding(address.cast())?.map(Gpu::info);
        give(("ordinal", ordinal), 0, || Ok(gpu.map_or(0, |gpu| gpu.ordinal)))?;
        give(("vendor", vendor), WEFTLINK_HOST, || {
            Ok(match gpu.map(|gpu| gpu.vendor) {
                None => WEFTLINK_HOST,
                Some(Vendor::Cuda) => WEFTLINK_CUDA,
                Some(_) => WEFTLINK_ROCM,
            })
        })
    })
}

/// Copies between buffers that lie apart, on the host or on one GPU, and waits for the end.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_copy(
    target: *mut c_void,
    source: *const c_void,
    bytes: usize,
) -> weftlink_result {
    boundary(|| {
        let target = arguments::buffer("target", target, bytes)?;
        let source = arguments::buffer("source", source, bytes)?;
        if bytes == 0 {
            return Ok(());
        } else if target.addr().abs_diff(source.addr()) < bytes {
            return Err(bad("the target and the source overlap"));
        }
        let holding = |bytes: *mut [u8]| -> Result<_, Failed> {
            let gpu = Gpu::holding(bytes.cast())?;
            gpu.map(|gpu| gpu.allocation_of(bytes)).transpose()?;
            Ok(gpu)
        };
        // SAFETY: the caller's pointers are valid during the call, and they lie apart.
        unsafe {
            match (holding(target)?, holding(source)?) {
                (None, None) => target.cast::<u8>().copy_from_nonoverlapping(source.cast(), bytes),
                (Some(to), Some(from)) if to != from => {
                    return Err(bad("the buffers lie on two GPUs; copy through the host"));
                }
                (Some(gpu), _) | (_, Some(gpu)) => gpu.copy(source.cast(), target.cast(), bytes)?,
            }
        }
        Ok(())
    })
}
