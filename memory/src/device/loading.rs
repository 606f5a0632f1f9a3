//! Finding the runtimes that the program has loaded, at any time, without loading any.

use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64};

use libloading::os::unix::{Library, RTLD_LAZY, RTLD_NOW};
use weftlink_transport::{Error, ErrorKind, Result};

use super::{Runtime, Vendor, cuda, rocm};

static RUNTIMES: [OnceLock<Box<dyn Runtime>>; 2] = [const { OnceLock::new() }; 2];

/// A word that is null only while no runtime can have been loaded.
static SIGNAL: AtomicPtr<AtomicPtr<c_void>> = AtomicPtr::new((&raw const ALWAYS).cast_mut());
static ALWAYS: AtomicPtr<c_void> = AtomicPtr::new(without_provenance_mut(1));

/// Declares a runtime's functions, and how to find them. Older releases lack the `optional` ones.
macro_rules! calls {
    (
        $($name:ident($($argument:ty),*) $(-> $result:ty)?;)*
        @optional
        $($later:ident($($later_argument:ty),*) -> $later_result:ty;)*
    ) => {
        #[allow(non_snake_case)]
        struct Calls {
            $($name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            $($later: Option<unsafe extern "C" fn($($later_argument),*) -> $later_result>,)*
        }

        impl Calls {
            /// The library is never unloaded.
            fn find(library: libloading::os::unix::Library) -> Result<Self, libloading::Error> {
                let library = std::mem::ManuallyDrop::new(library);
                // SAFETY: each type is that of the vendor's header.
                unsafe {
                    Ok(Self {
                        $($name: *library.get(stringify!($name).as_bytes())?,)*
                        $($later: library.get(stringify!($later).as_bytes()).ok().map(|f| *f),)*
                    })
                }
            }
        }
    };
}
pub(super) use calls;

/// False if the process has no GPU runtime. It takes two loads.
#[inline(always)]
pub(super) fn may_have_runtime() -> bool {
    // SAFETY: the word is a static, or part of a library's record that is never freed.
    !unsafe { &*SIGNAL.load(Acquire) }.load(Relaxed).is_null()
}

/// The runtimes that the process has loaded.
pub(super) fn runtimes() -> impl Iterator<Item = (Vendor, &'static dyn Runtime)> {
    look_for_new();
    Vendor::ALL.into_iter().filter_map(|vendor| Some((vendor, &**RUNTIMES[vendor as usize].get()?)))
}

/// Loads a runtime, unless the program has.
pub(super) fn load(vendor: Vendor) -> Result<&'static dyn Runtime> {
    open(vendor, libc::RTLD_NOLOAD).or_else(|_| open(vendor, 0)).map_err(|cause| {
        let package = if vendor == Vendor::Cuda { "NVIDIA's driver" } else { "ROCm" };
        let remedy = format_args!("install {package}, or add its folder to LD_LIBRARY_PATH");
        let message = format_args!("cannot load the {vendor} runtime: {cause}; {remedy}");
        Error::new(ErrorKind::Unavailable, message)
    })
}

fn open(vendor: Vendor, flags: c_int) -> Result<&'static dyn Runtime, libloading::Error> {
    let slot = &RUNTIMES[vendor as usize];
    if let Some(runtime) = slot.get() {
        return Ok(&**runtime);
    }
    // SAFETY: a GPU runtime may be loaded at any time.
    let library = |name: &str| unsafe { Library::open(Some(name), RTLD_NOW | flags) };
    let runtime: Box<dyn Runtime> = match vendor {
        Vendor::Cuda => Box::new(cuda::Cuda::new(library("libcuda.so.1")?)?),
        // Python's wheels bundle it without the number.
        Vendor::Rocm => Box::new(rocm::Rocm::new(
            library("libhsa-runtime64.so.1")
                .or_else(|error| library("libhsa-runtime64.so").or(Err(error)))?,
        )?),
    };
    Ok(&**slot.get_or_init(|| runtime))
}

fn look_for_new() {
    static LOADS_SEEN: AtomicU64 = AtomicU64::new(0);
    static FIRST_LOOK: std::sync::Once = std::sync::Once::new();
    let look = || {
        let loads = count_loads();
        if loads != LOADS_SEEN.load(Acquire) {
            Vendor::ALL.into_iter().for_each(|vendor| drop(open(vendor, libc::RTLD_NOLOAD)));
            LOADS_SEEN.store(loads, Release);
        }
    };
    FIRST_LOOK.call_once(|| {
        // In this order, a runtime is either found now or loaded after the last library.
        let next = link_after_last_library();
        look();
        if let Some(next) = next.filter(|_| RUNTIMES.iter().all(|slot| slot.get().is_none())) {
            SIGNAL.store(next, Release);
        }
    });
    look();
}

/// Shows the loaded libraries to `visit`, in order, until it returns false.
fn visit_libraries(mut visit: &mut dyn FnMut(&libc::dl_phdr_info) -> bool) {
    unsafe extern "C" fn call(info: *mut libc::dl_phdr_info, _: usize, to: *mut c_void) -> c_int {
        // SAFETY: the loader lends the record, and `to` is `visit`.
        unsafe { (!(*to.cast::<&mut dyn FnMut(&libc::dl_phdr_info) -> bool>())(&*info)).into() }
    }
    // SAFETY: see `call`.
    unsafe { libc::dl_iterate_phdr(Some(call), (&raw mut visit).cast()) };
}

fn count_loads() -> u64 {
    let mut loads = 0;
    visit_libraries(&mut |library| {
        loads = library.dlpi_adds;
        false
    });
    loads
}

/// The loader appends each library to a list. This is `l_next` of the one that is last now, which
/// stays loaded for good so that the word can be read without the loader's lock.
fn link_after_last_library() -> Option<*mut AtomicPtr<c_void>> {
    /// The start of `struct link_map` in `link.h`.
    #[repr(C)]
    struct LinkMap {
        address_name_and_dynamic_section: [usize; 3],
        next: AtomicPtr<c_void>,
    }
    let mut name = CString::default();
    visit_libraries(&mut |library| {
        // SAFETY: the loader lends a C string.
        name = unsafe { CStr::from_ptr(library.dlpi_name) }.to_owned();
        true
    });
    let mut record: *mut LinkMap = null_mut();
    // SAFETY: nothing is loaded, the handle is never closed, and the request gives a pointer.
    unsafe {
        let handle = libc::dlopen(name.as_ptr(), RTLD_LAZY | libc::RTLD_NOLOAD);
        let is_found = !handle.is_null()
            && libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut record).cast()) == 0;
        is_found.then(|| &raw mut (*record).next)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::Gpu;

    #[test]
    fn without_a_runtime_only_the_first_question_reaches_the_loader() {
        assert_eq!(Gpu::holding(&0u8).unwrap(), None);
        assert!(!may_have_runtime());
    }

    #[test]
    fn memory_that_is_said_to_be_a_devices_needs_a_runtime() {
        let error = Gpu::holding_all(&[0u8; 8][..]).unwrap_err();
        assert!(error.to_string().ends_with("has no CUDA or ROCm runtime loaded"), "{error}");
    }
}
