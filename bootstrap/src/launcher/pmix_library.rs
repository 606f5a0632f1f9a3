//! libpmix, loaded at run time. Its types are declared from `pmix_common.h`, whose layouts the
//! PMIx standard's ABI fixes.

use std::ffi::{CStr, OsString, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::path::Path;
use std::ptr::{null, null_mut};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use super::processes::{ancestors, mapped_file};

const FILE: &str = "libpmix.so.2";

/// In place of a rank: the whole job.
pub(super) const WILDCARD: u32 = u32::MAX - 1;
const GLOBAL_SCOPE: u8 = 3;
const BOOL: u16 = 1;
const UINT32: u16 = 14;
const BYTE_OBJECT: u16 = 27;

#[derive(Clone, Copy)]
#[repr(C)]
struct Process {
    namespace: [u8; 256],
    rank: u32,
}

#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    flag: bool,
    uint32: u32,
    bytes: Bytes,
    /// As large as the largest member, `pmix_envar_t`.
    whole: [usize; 3],
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Bytes {
    start: *const u8,
    length: usize,
}

#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

#[cfg(target_pointer_width = "64")]
const _: () = assert!(size_of::<Process>() == 260 && size_of::<Info>() == 552);

#[derive(Clone, Copy)]
pub(super) struct Calls {
    init: unsafe extern "C" fn(*mut Process, *mut Info, usize) -> c_int,
    finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*const Process, usize, *const Info, usize) -> c_int,
    get: unsafe extern "C" fn(
        *const Process,
        *const c_char,
        *const Info,
        usize,
        *mut *mut Value,
    ) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Calls {
    /// Prefers the copy that MPI has loaded, then the launcher's own, and then the loader's choice.
    /// It is never unloaded.
    pub(super) fn load(launchers_folder: &str) -> Result<Self, libloading::Error> {
        // SAFETY: libpmix may be loaded at any time. Its plugins need its symbols to be global.
        let open = |file: OsString, flags| unsafe {
            Library::open(Some(file), flags | RTLD_NOW | RTLD_GLOBAL)
        };
        let in_folder =
            Some(Path::new(launchers_folder).join(FILE)).filter(|file| file.is_absolute());
        let mut launchers =
            ancestors("self").filter_map(|process| mapped_file(&process, &[FILE])).chain(in_folder);
        let library = open(FILE.into(), libc::RTLD_NOLOAD).ok();
        let library = library.or_else(|| launchers.find_map(|file| open(file.into(), 0).ok()));
        let library = ManuallyDrop::new(library.map_or_else(|| open(FILE.into(), 0), Ok)?);
        // SAFETY: each type is that of `pmix.h`.
        unsafe {
            Ok(Self {
                init: *library.get(b"PMIx_Init")?,
                finalize: *library.get(b"PMIx_Finalize")?,
                put: *library.get(b"PMIx_Put")?,
                commit: *library.get(b"PMIx_Commit")?,
                fence: *library.get(b"PMIx_Fence")?,
                get: *library.get(b"PMIx_Get")?,
                error_string: *library.get(b"PMIx_Error_string")?,
            })
        }
    }

    /// PMIx counts its users, so MPI may have done the same.
    pub(super) fn connect(self) -> Result<Session, String> {
        let mut own = Process { namespace: [0; 256], rank: 0 };
        // SAFETY: it writes `own`, and is given no options.
        self.check("PMIx_Init", unsafe { (self.init)(&raw mut own, null_mut(), 0) })?;
        Ok(Session { calls: self, own })
    }

    fn check(&self, call: &str, status: c_int) -> Result<(), String> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it gives a static string for any number.
        let name = unsafe { CStr::from_ptr((self.error_string)(status)) };
        Err(format!("{call} failed with {}", name.to_string_lossy()))
    }
}

/// A connection to the launcher. Any thread may use it, and any call may block, as may its drop.
pub(super) struct Session {
    calls: Calls,
    own: Process,
}

impl Session {
    pub(super) fn rank(&self) -> usize {
        self.own.rank as usize
    }

    pub(super) fn publish(&self, key: &CStr, bytes: &[u8]) -> Result<(), String> {
        let mut value = Value { kind: BYTE_OBJECT, data: Data { whole: [0; 3] } };
        value.data.bytes = Bytes { start: bytes.as_ptr(), length: bytes.len() };
        // SAFETY: it only reads the key and the value, and copies them before it returns.
        let status = unsafe { (self.calls.put)(GLOBAL_SCOPE, key.as_ptr(), &raw mut value) };
        self.calls.check("PMIx_Put", status)?;
        // SAFETY: it takes no arguments.
        self.calls.check("PMIx_Commit", unsafe { (self.calls.commit)() })
    }

    /// Waits for every rank, and brings what they have published to this host.
    pub(super) fn fence(&self) -> Result<(), String> {
        let value = Value { kind: BOOL, data: Data { whole: [0; 3] } };
        let mut collect = Info { key: [0; 512], flags: 0, value };
        collect.key[..12].copy_from_slice(b"pmix.collect");
        collect.value.data.flag = true;
        let all = Process { rank: WILDCARD, ..self.own };
        // SAFETY: each array has the one element that it is said to have.
        let status = unsafe { (self.calls.fence)(&raw const all, 1, &raw const collect, 1) };
        self.calls.check("PMIx_Fence", status)
    }

    pub(super) fn number(&self, rank: u32, key: &CStr) -> Result<usize, String> {
        // SAFETY: a value of that kind has that member.
        self.get(rank, key, UINT32, |data| Some(unsafe { data.uint32 } as usize))
    }

    pub(super) fn bytes(&self, rank: u32, key: &CStr, limit: usize) -> Result<Vec<u8>, String> {
        // SAFETY: a value of that kind has that member, whose bytes are ours to free.
        self.get(rank, key, BYTE_OBJECT, |data| unsafe {
            let Bytes { start, length } = data.bytes;
            let is_fit = !start.is_null() && length <= limit;
            let bytes = is_fit.then(|| std::slice::from_raw_parts(start, length).to_vec());
            libc::free(start.cast_mut().cast());
            bytes
        })
    }

    fn get<T>(
        &self,
        rank: u32,
        key: &CStr,
        kind: u16,
        read: impl FnOnce(&Data) -> Option<T>,
    ) -> Result<T, String> {
        let (owner, mut value) = (Process { rank, ..self.own }, null_mut());
        // SAFETY: on success it gives a value from `malloc`, which is then ours.
        unsafe {
            let status =
                (self.calls.get)(&raw const owner, key.as_ptr(), null(), 0, &raw mut value);
            self.calls.check("PMIx_Get", status)?;
            let of_kind = value.as_ref().filter(|value| value.kind == kind);
            let result = of_kind.and_then(|value| read(&value.data));
            libc::free(value.cast::<c_void>());
            result.ok_or_else(|| format!("its value for {key:?} is malformed"))
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // SAFETY: it is given no options, and undoes only this session's `PMIx_Init`.
        unsafe { (self.calls.finalize)(null(), 0) };
    }
}
