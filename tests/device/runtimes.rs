//! The stand-ins for the runtimes, and what they tell of their state.

#[path = "../common/gpu_stand_ins.rs"]
mod build;

use std::ffi::{CStr, CString, c_int, c_void};
use std::os::unix::ffi::OsStringExt;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use weftlink::{DeviceBuffer, DeviceSlice, Gpu, Vendor};

#[derive(Clone, Copy)]
pub(crate) enum Count {
    CopiesUnderWay,
    BytesStaged,
    Flushes,
    BytesPinned,
    ThreadState,
}

/// Whether `scripts/test-gpu` has asked for the real CUDA driver. Its first GPU is then every GPU.
fn is_real() -> bool {
    std::env::var_os("WEFTLINK_TEST_REAL_GPU").is_some()
}

pub(crate) fn open(vendor: Vendor, ordinal: u32) -> Gpu {
    if is_real() { Gpu::open(Vendor::Cuda, 0) } else { Gpu::open(vendor, ordinal) }.unwrap()
}

/// The stand-in for a NIC reaches only the stand-ins' memory.
pub(crate) fn usable(backend: &str) -> &str {
    if is_real() && backend == "nic" { "tcp" } else { backend }
}

/// They are loaded only after Weftlink has looked for them, as a program may do.
static HANDLES: LazyLock<[usize; 2]> = LazyLock::new(|| {
    assert_eq!((Gpu::holding(&0).unwrap(), Vendor::loaded()), (None, None));
    let folder = build::folder();
    let handles = build::LIBRARIES.map(|(_, name)| {
        let path = CString::new(folder.join(name).into_os_string().into_vec()).unwrap();
        // SAFETY: it has no constructor.
        unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) }.expose_provenance()
    });
    assert!(!handles.contains(&0));
    // Neither has been started.
    assert_eq!((Gpu::holding(&0).unwrap(), Vendor::loaded()), (None, Some(Vendor::Cuda)));
    handles
});

/// # Safety
/// `F` is the function's type.
pub(crate) unsafe fn function<F>(vendor: Vendor, name: &CStr) -> F {
    let handle = std::ptr::with_exposed_provenance_mut(HANDLES[vendor as usize]);
    // SAFETY: the caller's promise.
    unsafe {
        let found = libc::dlsym(handle, name.as_ptr());
        assert!(!found.is_null(), "{name:?}");
        std::mem::transmute_copy(&found)
    }
}

pub(crate) fn count(vendor: Vendor, what: Count) -> usize {
    // SAFETY: here and below, the type is the one in the stand-ins' README.
    unsafe {
        function::<extern "C" fn(c_int) -> usize>(vendor, c"weftlink_stand_in_count")(what as _)
    }
}

pub(crate) fn hold_copies(vendor: Vendor, holds: bool) {
    // SAFETY: as above.
    unsafe { function::<extern "C" fn(c_int)>(vendor, c"weftlink_stand_in_hold")(holds.into()) }
}

pub(crate) fn fail_copy(vendor: Vendor, nth: c_int) {
    // SAFETY: as above.
    unsafe { function::<extern "C" fn(c_int)>(vendor, c"weftlink_stand_in_fail")(nth) }
}

pub(crate) fn peer_memory(vendor: Vendor, address: *mut u8, len: usize) -> *mut u8 {
    type Find = extern "C" fn(*mut u8, usize) -> *mut u8;
    // SAFETY: as above.
    unsafe { function::<Find>(vendor, c"weftlink_stand_in_peer_memory")(address, len) }
}

/// A test has the stand-ins to itself, and must leave nothing behind in them.
pub(crate) struct Turn(#[expect(dead_code)] MutexGuard<'static, ()>);

impl Turn {
    pub(crate) fn take() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        if !is_real() {
            Vendor::ALL.into_iter().for_each(|vendor| hold_copies(vendor, false));
        }
        Self(turn)
    }

    /// The first GPU of each vendor.
    pub(crate) fn gpus(&self) -> [Gpu; 2] {
        Vendor::ALL.map(|vendor| open(vendor, 0))
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        for vendor in Vendor::ALL.into_iter().filter(|_| !std::thread::panicking() && !is_real()) {
            let left = [Count::CopiesUnderWay, Count::BytesPinned, Count::ThreadState];
            assert_eq!(left.map(|what| count(vendor, what)), [0; 3], "{vendor}");
        }
    }
}

#[test]
fn a_pointer_tells_its_gpu() {
    let _turn = Turn::take();
    for vendor in Vendor::ALL {
        let gpu = open(vendor, 1);
        let mut buffer = DeviceBuffer::<u16>::zeroed(gpu, 5).unwrap();
        buffer.slice_mut(1..=2).copy_from(&[7, 8]).unwrap();
        assert_eq!(buffer.to_vec().unwrap(), [0, 7, 8, 0, 0]);
        let last = buffer.slice(4..).as_ptr().cast();
        assert_eq!(Gpu::holding(last).unwrap(), Some(gpu));
        drop(buffer);
        assert_eq!(Gpu::holding(last).unwrap(), None);
    }
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let turn = Turn::take();
    let refuses = |error: Option<weftlink::transport::Error>, words: &str| {
        let error = error.expect(words).to_string();
        assert!(error.contains(words), "{error}");
    };
    refuses(Gpu::open(Vendor::Rocm, 2).err(), "no ROCm device 2: this process sees 2");
    for gpu in turn.gpus() {
        let mut buffer = DeviceBuffer::<u32>::zeroed(gpu, 10).unwrap();
        refuses(buffer.copy_from(&[0; 11]).err(), "has 11 elements, but the device has 10");
        refuses(DeviceBuffer::<u32>::zeroed(gpu, usize::MAX).err(), "cannot allocate");
        // SAFETY: the results are not used.
        unsafe {
            assert_eq!(DeviceSlice::from_raw_parts(buffer.as_ptr(), 10).unwrap().gpu(), gpu);
            refuses(DeviceSlice::from_raw_parts(buffer.as_ptr(), 11).err(), "ends after 40 bytes");
            refuses(DeviceSlice::from_raw_parts(buffer.as_ptr(), usize::MAX).err(), "runs past");
            refuses(DeviceSlice::from_raw_parts(&0u32, 1).err(), "it is host memory");
        }
    }
}

#[test]
fn the_stand_ins_memory_faults_under_the_cpu() {
    let turn = Turn::take();
    let (_reader, writer) = std::io::pipe().unwrap();
    for gpu in turn.gpus() {
        let buffer = DeviceBuffer::<u8>::zeroed(gpu, 1).unwrap();
        let (file, start) = (std::os::fd::AsRawFd::as_raw_fd(&writer), buffer.as_ptr());
        // SAFETY: the kernel checks the address.
        assert_eq!(unsafe { libc::write(file, start.cast::<c_void>(), 1) }, -1);
        assert_eq!(std::io::Error::last_os_error().raw_os_error(), Some(libc::EFAULT));
    }
}
