//! Starting and finishing.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::{NonNull, null_mut};

use weftlink::{Builder, Communicator, JobId, Reach};

use crate::arguments::{self, bad, communicator, give};
use crate::result::{Failed, boundary};
use crate::weftlink_result;

/// The ranks of a job, or some of them, as one of them sees it.
pub struct weftlink_comm(pub(crate) Communicator);

impl weftlink_comm {
    pub(crate) fn new(communicator: Communicator) -> *mut Self {
        Box::into_raw(Box::new(Self(communicator)))
    }
}

/// The length of a weftlink_job_id.
pub const WEFTLINK_JOB_ID_BYTES: usize = 128;

/// What the ranks of one job need to meet. Any host can read a copy of its bytes. Whoever has them
/// can join that job, so pass them as you would a password.
#[repr(C)]
pub struct weftlink_job_id {
    /// Opaque, and with a version.
    pub bytes: [u8; WEFTLINK_JOB_ID_BYTES],
}

/// Puts the `bytes` at every rank's `mine` into `all`, in order of rank, and returns 0. Any other
/// result fails the start.
pub type weftlink_allgather_callback = Option<
    unsafe extern "C" fn(
        mine: *const c_void,
        all: *mut c_void,
        bytes: usize,
        context: *mut c_void,
    ) -> c_int,
>;

/// How to start. Zeros are the defaults.
#[repr(C)]
pub struct weftlink_options {
    /// Set this to `sizeof(weftlink_options)`.
    pub size: usize,
    /// NULL, or texts such as "WEFTLINK_BACKEND=tcp" and then a NULL. For this job, they take the
    /// place of those variables.
    pub settings: *const *const c_char,
    /// If it is not 0, the program promises that no two threads ever use the job's handles at once,
    /// as with MPI_THREAD_SERIALIZED. Its calls then take no lock.
    pub single_threaded: c_int,
    /// NULL, or an id from weftlink_make_id(). The job is then the id's, and not the launcher's.
    pub id: *const weftlink_job_id,
    /// NULL, or the program's own allgather, in place of an id. weftlink_init_with() calls it twice
    /// on every rank, on the caller's thread. No timeout applies to it.
    pub allgather: weftlink_allgather_callback,
    /// What `allgather` is given.
    pub context: *mut c_void,
    /// With an id or an allgather: this process's rank, from 0.
    pub rank: c_int,
    /// With an id or an allgather: the number of ranks.
    pub ranks: c_int,
    /// If it is not 0, strangers may read the id or the allgather's bytes on their way. Every rank
    /// then needs WEFTLINK_SECRET or the user's key file too.
    pub public_channel: c_int,
    /// For weftlink_make_id(). If it is not 0, every rank will be on this host, and rank 0 listens on
    /// nothing that another host can reach.
    pub this_host_only: c_int,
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
pub(crate) unsafe fn builder_with(mut settings: *const *const c_char) -> Result<Builder, Failed> {
    let mut builder = Builder::new();
    // SAFETY: the caller's promise.
    unsafe {
        while let Some(&setting) = settings.as_ref().filter(|setting| !setting.is_null()) {
            // Its text is not shown, for it may be the secret.
            let (name, value) = (arguments::text("a setting", setting)?.split_once('='))
                .ok_or_else(|| bad("a setting is not of the form NAME=VALUE"))?;
            builder = builder.setting(name, value);
            settings = settings.add(1);
        }
    }
    Ok(builder)
}

/// # Safety
/// The options are as their comments say.
unsafe fn start(options: &weftlink_options) -> Result<Communicator, Failed> {
    // SAFETY: the caller's promise.
    let (mut builder, id) = unsafe { (builder_with(options.settings)?, options.id.as_ref()) };
    if options.public_channel != 0 {
        builder = builder.public_channel();
    }
    let rank = arguments::rank(options.rank)?;
    let ranks = usize::try_from(options.ranks).map_err(|_| bad("options.ranks is negative"))?;
    Ok(match (id, options.allgather) {
        (Some(_), Some(_)) => return Err(bad("options has both an id and an allgather")),
        (None, None) if rank != 0 || ranks != 0 => {
            return Err(bad("options.rank and options.ranks need an id or an allgather"));
        }
        (None, None) => builder.init()?,
        (Some(id), None) => builder.init_from_id(&JobId::from_bytes(&id.bytes)?, rank, ranks)?,
        (None, Some(allgather)) => builder.init_from_allgather(rank, ranks, |mine, all| {
            let (from, to) = (mine.as_ptr().cast(), all.as_mut_ptr().cast());
            // SAFETY: the caller's promise, and `all` has that many bytes for each rank.
            match unsafe { allgather(from, to, mine.len(), options.context) } {
                0 => Ok(()),
                result => Err(format!("it returned {result}")),
            }
        })?,
    })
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
            let world = start(options)?;
            if options.single_threaded != 0 {
                world.channel().endpoint().assume_one_thread();
            }
            Ok(weftlink_comm::new(world))
        })
    })
}

/// Makes the id of a new job, in the process that will be its rank 0. That process listens from now
/// until it starts with the id, which starts one job. Of the options, which may be NULL, only
/// `settings` and `this_host_only` count.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_make_id(
    options: *const weftlink_options,
    id: *mut weftlink_job_id,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe {
        give(("id", id), weftlink_job_id { bytes: [0; WEFTLINK_JOB_ID_BYTES] }, || {
            let (mut builder, mut reach) = (Builder::new(), Reach::AnyHost);
            if !options.is_null() {
                let options = arguments::sized("options", options)?.as_ref();
                builder = builder_with(options.settings)?;
                reach = if options.this_host_only != 0 { Reach::ThisHost } else { reach };
            }
            Ok(weftlink_job_id { bytes: builder.make_id(reach)?.to_bytes() })
        })
    })
}

/// Frees a communicator, which no other thread may be using. Freeing the last of a job's
/// communicators, windows and persistent collectives delivers what this rank has sent, and cancels
/// its receives. It is not a collective. NULL is ignored.
///
/// It frees the communicator even when it reports a mismatch that no call has. To find one, a rank whose
/// last collective needed nothing of some others waits up to five seconds for them, at its last handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_finish(comm: *mut weftlink_comm) -> weftlink_result {
    // SAFETY: it came from `weftlink_comm::new`, and is not used again.
    let comm = NonNull::new(comm).map(|comm| unsafe { Box::from_raw(comm.as_ptr()) });
    boundary(|| Ok(comm.map_or(Ok(()), |comm| comm.0.finish())?))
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
