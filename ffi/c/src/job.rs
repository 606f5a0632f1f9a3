//! Starting and finishing.

use std::ffi::{c_char, c_int};
use std::ptr::null_mut;

use weftlink::{Builder, Communicator};

use crate::arguments::{self, bad, communicator, free, give};
use crate::result::{Failed, boundary};
use crate::weftlink_result;

/// The ranks of a job, or some of them, as one of them sees it.
pub struct weftlink_comm(pub(crate) Communicator);

impl weftlink_comm {
    pub(crate) fn new(communicator: Communicator) -> *mut Self {
        Box::into_raw(Box::new(Self(communicator)))
    }
}

/// How to start. Zeros are the defaults.
#[repr(C)]
pub struct weftlink_options {
    /// Set this to `sizeof(weftlink_options)`, so that later releases can add fields.
    pub size: usize,
    /// NULL, or texts such as "WEFTLINK_BACKEND=tcp" and then a NULL. For this job, they take the
    /// place of those variables.
    pub settings: *const *const c_char,
    /// If it is not 0, the program promises that no two threads ever use the job's handles at once,
    /// as with MPI_THREAD_SERIALIZED. Its calls then take no lock.
    pub single_threaded: c_int,
}

/// The library's release, such as "1.2.3".
#[unsafe(no_mangle)]
pub extern "C" fn weftlink_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Joins the job that the launcher or the WEFTLINK_ variables describe, or starts a job of one if
/// they describe none. On failure `*comm` is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_init(comm: *mut *mut weftlink_comm) -> weftlink_result {
    let start = || Ok(weftlink_comm::new(weftlink::init()?));
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe { give(("comm", comm), null_mut(), start) })
}

/// # Safety
/// `settings` is as its field's comment says.
unsafe fn builder_with(mut settings: *const *const c_char) -> Result<Builder, Failed> {
    let mut builder = Builder::new();
    // SAFETY: the caller's promise.
    unsafe {
        while let Some(&setting) = settings.as_ref().filter(|setting| !setting.is_null()) {
            // Its text is not shown, for it may be the secret.
            let (name, value) = (arguments::text("a setting", setting)?.split_once('='))
                .ok_or_else(|| bad("a setting is not of the form NAME=VALUE"))?;
            builder = builder.setting(&name.trim().to_uppercase(), value);
            settings = settings.add(1);
        }
    }
    Ok(builder)
}

/// The same, with options.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_init_with(
    options: *const weftlink_options,
    comm: *mut *mut weftlink_comm,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call, and it keeps its promise on threads.
    boundary(|| unsafe {
        give(("comm", comm), null_mut(), || {
            let options = arguments::sized("options", options)?.as_ref();
            let world = builder_with(options.settings)?.init()?;
            if options.single_threaded != 0 {
                world.channel().endpoint().assume_one_thread();
            }
            Ok(weftlink_comm::new(world))
        })
    })
}

/// Frees a communicator, which no other thread may be using. Freeing the last of a job's
/// communicators, windows and persistent collectives delivers what this rank has sent, and cancels
/// its receives. It is not a collective. NULL is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_finish(comm: *mut weftlink_comm) -> weftlink_result {
    // SAFETY: it came from `weftlink_comm::new`, and is not used again.
    boundary(|| unsafe { free(comm) })
}

/// This process's rank, from 0; or -1 for NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_rank(comm: *const weftlink_comm) -> c_int {
    // SAFETY: the caller passes a live communicator, or null.
    unsafe { communicator(comm) }.map_or(-1, |comm| comm.rank() as c_int)
}

/// The number of ranks; or -1 for NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_size(comm: *const weftlink_comm) -> c_int {
    // SAFETY: the caller passes a live communicator, or null.
    unsafe { communicator(comm) }.map_or(-1, |comm| comm.size() as c_int)
}

/// Writes the name of the backend that carries messages to `rank`, or "self", into `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_backend(
    comm: *const weftlink_comm,
    rank: c_int,
    name: *mut c_char,
    size: usize,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe {
        arguments::give_text(&communicator(comm)?.backend(arguments::rank(rank)?)?, name, size)
    })
}
