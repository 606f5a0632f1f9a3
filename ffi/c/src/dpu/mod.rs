//! What `include/dpulib.h` calls. All that depends on an MPI is in that header, so that one library
//! serves every MPI. As in DPU-MPI, a failure prints its cause.

mod queue;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io::Write;
use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError};

use weftlink::{Builder, Error};

use self::queue::Queue;
use crate::arguments::{bad, buffer, free, required};
use crate::result::{Failed, boundary};
use crate::{WEFTLINK_OK, weftlink_allgather_callback, weftlink_last_error};

/// `DPUContext`.
struct weftlink_dpu(Mutex<Queue>);

const PENDING: c_int = -1;
const FAILED: c_int = -2;

/// Gives what `body` does, or else prints its error as that of `call`.
fn or_print<T>(call: &str, mut value: T, body: impl FnOnce() -> Result<T, Failed>) -> T {
    if boundary(|| body().map(|made| value = made)) != WEFTLINK_OK {
        // SAFETY: it lasts until this thread's next failure.
        let cause = unsafe { CStr::from_ptr(weftlink_last_error()) }.to_string_lossy();
        let _ = std::io::stderr().write_all(format!("{call}: {cause}\n").as_bytes());
    }
    value
}

/// # Safety
/// `context` is null, or has been made and not ended.
unsafe fn with_queue<T>(
    context: *mut weftlink_dpu,
    action: impl FnOnce(&mut Queue) -> Result<T, Failed>,
) -> Result<T, Failed> {
    // SAFETY: the caller's promise.
    let queue = &unsafe { required("the context", context)?.as_ref() }.0;
    action(&mut queue.lock().unwrap_or_else(PoisonError::into_inner))
}

/// # Safety
/// Each is null, or a C string.
unsafe fn server_at(address: *const c_char, port: *const c_char) -> Result<String, Error> {
    if address.is_null() || port.is_null() {
        let cause = "the server's address or port is NULL; check the interface's name";
        return Err(Error::Argument(cause.to_owned()));
    }
    // SAFETY: the caller's promise.
    let [address, port] = [address, port].map(|it| unsafe { CStr::from_ptr(it) }.to_string_lossy());
    let address = address.trim().trim_matches(['[', ']']);
    Ok(if address.contains(':') {
        format!("[{address}]:{port}")
    } else {
        format!("{address}:{port}")
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn weftlink_dpu_init(
    address: *const c_char,
    port: *const c_char,
    depth: c_int,
    rank: c_int,
    ranks: c_int,
    allgather: weftlink_allgather_callback,
) -> *mut weftlink_dpu {
    or_print("DPU_Init", null_mut(), || {
        let allgather = allgather.ok_or_else(|| bad("the allgather is NULL"))?;
        let exchange = |mine: &[u8], all: &mut [u8]| {
            // SAFETY: `all` has that many bytes for each rank.
            match unsafe {
                allgather(mine.as_ptr().cast(), all.as_mut_ptr().cast(), mine.len(), null_mut())
            } {
                0 => Ok(()),
                code => Err(format!("MPI_Allgather returned {code}")),
            }
        };
        let world = Builder::new().init_from_allgather(rank as usize, ranks as usize, exchange)?;
        let server = match depth {
            // SAFETY: the caller's pointers are valid during the call.
            1.. => unsafe { server_at(address, port) },
            _ => Err(Error::Argument(format!("the queue's depth is {depth}; give 1 or more"))),
        };
        let (server, depth) = (server.as_deref().map_err(Error::clone), depth as usize);
        let offloaded = Builder::new().offload_at_depth(&world, server, depth)?;
        Ok(Box::into_raw(Box::new(weftlink_dpu(Queue::new(offloaded, depth).into()))))
    })
}

/// The lengths are those of one rank's block.
#[unsafe(no_mangle)]
unsafe extern "C" fn weftlink_dpu_ialltoall(
    context: *mut weftlink_dpu,
    send: *const c_void,
    send_bytes: usize,
    receive: *mut c_void,
    receive_bytes: usize,
    ranks: c_int,
) -> c_int {
    let start = |queue: &mut Queue| {
        if usize::try_from(ranks) != Ok(queue.ranks()) {
            return Err(bad(format_args!(
                "the world's size is given as {ranks}, but is {}",
                queue.ranks()
            )));
        } else if send_bytes != receive_bytes {
            return Err(bad(format_args!(
                "it sends {send_bytes} bytes to each rank, but receives {receive_bytes} from each"
            )));
        }
        let bytes = send_bytes.saturating_mul(queue.ranks());
        let input = buffer("the send buffer", send, bytes)?;
        let output = buffer("the receive buffer", receive, bytes)?;
        // SAFETY: the caller leaves the buffers alone until the job has ended.
        unsafe { queue.start(input.cast(), output.cast(), send_bytes) }
    };
    // SAFETY: the caller passes a live context, or null.
    or_print("DPU_MPI_Ialltoall", -1, || Ok(unsafe { with_queue(context, start) }? as c_int))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn weftlink_dpu_cookie(context: *mut weftlink_dpu, index: c_int) -> c_int {
    // SAFETY: the caller passes a live context, or null.
    or_print("get_cookie", -1, || unsafe { with_queue(context, |queue| queue.cookie(index)) })
}

fn index_or_pending(index: Option<usize>) -> c_int {
    index.map_or(PENDING, |index| index as c_int)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn weftlink_dpu_test(
    context: *mut weftlink_dpu,
    cookie: c_int,
    waits: c_int,
) -> c_int {
    or_print(if waits != 0 { "DPU_MPI_Wait" } else { "DPU_MPI_Test" }, FAILED, || {
        // SAFETY: the caller passes a live context, or null.
        unsafe { with_queue(context, |queue| queue.take(cookie, waits != 0)) }.map(index_or_pending)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn weftlink_dpu_poll(context: *mut weftlink_dpu, waits: c_int) -> c_int {
    or_print(if waits != 0 { "DPU_MPI_Longpoll" } else { "DPU_MPI_Poll" }, FAILED, || {
        // SAFETY: the caller passes a live context, or null.
        unsafe { with_queue(context, |queue| queue.poll(waits != 0)) }.map(index_or_pending)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn weftlink_dpu_exit(context: *mut weftlink_dpu) -> c_int {
    or_print("DPU_Exit", 1, || {
        // SAFETY: the caller passes a live context, or null, and does not use it again.
        unsafe { free(required("the context", context)?.as_ptr()) }.map(|()| 0)
    })
}
