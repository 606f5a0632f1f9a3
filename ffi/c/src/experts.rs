//! Dispatch of tokens to experts.

mod calls;
mod routes;

use std::ffi::{CStr, c_char, c_int};
use std::ptr::null_mut;
use std::sync::Mutex;
use std::time::Duration;

use weftlink::Communicator;
use weftlink::experts::{Config, Dispatcher, Mode, Quantisation};
use weftlink_collectives::DataType;

pub use self::calls::*;
pub use self::routes::*;
use crate::arguments::{self, bad, communicator, free, give, required};
use crate::result::{Failed, boundary};
use crate::{
    WEFTLINK_ERROR_INTERNAL, reductions, weftlink_comm, weftlink_data_type, weftlink_last_error,
    weftlink_result,
};

/// How the ranks find room for each other's tokens. The results are the same.
pub type weftlink_experts_mode = c_int;

/// A dispatch exchanges counts first, and the buffers grow to what is sent.
pub const WEFTLINK_EXPERTS_THROUGHPUT: weftlink_experts_mode = 0;
/// Tokens are written at once, into room that each rank has set aside for `max_tokens` from every
/// other.
pub const WEFTLINK_EXPERTS_LOW_LATENCY: weftlink_experts_mode = 1;

/// The form in which dispatched tokens travel.
pub type weftlink_experts_quantisation = c_int;

/// As they are.
pub const WEFTLINK_EXPERTS_UNQUANTISED: weftlink_experts_quantisation = 0;
/// As `int8_t`, with a `float` scale for each group.
pub const WEFTLINK_EXPERTS_INT8: weftlink_experts_quantisation = 1;
/// As the OCP's E4M3, with a `float` scale for each group.
pub const WEFTLINK_EXPERTS_FP8: weftlink_experts_quantisation = 2;

/// In place of an expert: a choice that goes nowhere, and adds nothing to its token's result.
pub const WEFTLINK_EXPERTS_MASKED: i32 = -1;

/// A layer of experts. Every rank gives the same, except for its timeout. The fields after
/// `data_type` may be left as zeros.
#[repr(C)]
pub struct weftlink_experts_config {
    /// Set this to `sizeof(weftlink_experts_config)`.
    pub size: usize,
    /// How many there are, on all ranks together.
    pub experts: usize,
    /// The elements of a token.
    pub hidden: usize,
    /// The choices of a token.
    pub top_k: usize,
    /// WEFTLINK_F32, WEFTLINK_BF16 or WEFTLINK_F16.
    pub data_type: weftlink_data_type,
    /// WEFTLINK_EXPERTS_LOW_LATENCY needs `max_tokens`.
    pub mode: weftlink_experts_mode,
    /// The most tokens that one rank dispatches at a time.
    pub max_tokens: usize,
    /// What is combined is never quantised.
    pub quantisation: weftlink_experts_quantisation,
    /// How many consecutive elements share a scale. Zero means 128.
    pub scale_group: usize,
    /// How many consecutive experts each rank has. With NULL they are spread evenly, and the first
    /// ranks get one more where they do not divide.
    pub experts_per_rank: *const usize,
    /// Bounds each wait, in place of the job's timeout.
    pub timeout_ms: u64,
}

/// Takes tokens to the ranks of their experts, and brings the results back.
///
/// Every rank starts the same dispatches and combines in the same order. Each is one call, or a send
/// half and a receive half. One dispatch and one combine may be under way at once. The buffers of a
/// call must not overlap, and are free when it returns. Any error fails the dispatcher for good, on
/// every rank. Threads that call it at once take turns.
pub struct weftlink_experts_dispatcher(Mutex<Opened>);

struct Opened {
    dispatcher: Dispatcher<u8>,
    row_bytes: usize,
    hidden: usize,
    top_k: usize,
}

impl weftlink_experts_config {
    /// # Safety
    /// `experts_per_rank` is null, or has a count for each rank.
    unsafe fn read(&self, comm: &Communicator) -> Result<(Config, DataType), Failed> {
        let mode = match self.mode {
            WEFTLINK_EXPERTS_THROUGHPUT => Mode::Throughput,
            WEFTLINK_EXPERTS_LOW_LATENCY => Mode::LowLatency,
            other => return Err(bad(format_args!("{other} is no weftlink_experts_mode"))),
        };
        let quantisation = match self.quantisation {
            WEFTLINK_EXPERTS_UNQUANTISED => None,
            WEFTLINK_EXPERTS_INT8 => Some(Quantisation::Int8),
            WEFTLINK_EXPERTS_FP8 => Some(Quantisation::Fp8),
            other => return Err(bad(format_args!("{other} is no weftlink_experts_quantisation"))),
        };
        let mut config = Config::new(self.experts, self.hidden, self.top_k);
        config = config.mode(mode).quantisation(quantisation);
        if self.max_tokens > 0 {
            config = config.max_tokens(self.max_tokens);
        }
        if self.scale_group > 0 {
            config = config.scale_group(self.scale_group);
        }
        if !self.experts_per_rank.is_null() {
            // SAFETY: the caller's promise.
            config = config.experts_per_rank(unsafe {
                arguments::array("experts_per_rank", self.experts_per_rank, comm.size())
            }?);
        }
        if self.timeout_ms > 0 {
            config = config.timeout(Duration::from_millis(self.timeout_ms));
        }
        Ok((config, reductions::data_type(self.data_type)?))
    }
}

/// The body of a call on a dispatcher. The other ranks also hear of an argument that is refused here.
///
/// # Safety
/// `dispatcher` is null, or has been made and not freed.
unsafe fn with_dispatcher(
    dispatcher: *const weftlink_experts_dispatcher,
    body: impl FnOnce(&mut Opened) -> Result<(), Failed>,
) -> weftlink_result {
    boundary(|| {
        // SAFETY: the caller's promise.
        let handle = unsafe { required("the dispatcher", dispatcher.cast_mut())?.as_ref() };
        let mut opened = handle.0.lock().map_err(|_| {
            Failed::new(WEFTLINK_ERROR_INTERNAL, "an earlier call panicked; please report this")
        })?;
        body(&mut opened).inspect_err(|_| {
            // SAFETY: the message lasts until this thread's next failure.
            let message = unsafe { CStr::from_ptr(weftlink_last_error()) };
            opened.dispatcher.abort(message.to_string_lossy());
        })
    })
}

/// Makes this rank's dispatcher. It is a collective. If one rank's configuration is refused, or
/// differs from another's, they all fail.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_experts_dispatcher_create(
    comm: *const weftlink_comm,
    config: *const weftlink_experts_config,
    dispatcher: *mut *mut weftlink_experts_dispatcher,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe {
        let (comm, mut has_taken_part) = (communicator(comm)?, false);
        let made = give(("dispatcher", dispatcher), null_mut(), || {
            let given = arguments::sized("config", config)?.as_ref();
            let (config, element) = given.read(comm)?;
            has_taken_part = true;
            let dispatcher = config.build_untyped(comm, element)?;
            let (hidden, top_k) = (given.hidden, given.top_k);
            let opened = Opened { dispatcher, row_bytes: hidden * element.size(), hidden, top_k };
            Ok(Box::into_raw(Box::new(weftlink_experts_dispatcher(Mutex::new(opened)))))
        });
        if !has_taken_part {
            // It is refused, which tells the other ranks not to wait.
            let _ = Config::new(0, 0, 0).build_untyped(comm, DataType::F32);
        }
        made
    })
}

/// Frees a dispatcher. It is not a collective, but between the halves of a call it fails the other
/// ranks'. NULL is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_experts_dispatcher_free(
    dispatcher: *mut weftlink_experts_dispatcher,
) -> weftlink_result {
    // SAFETY: it came from `weftlink_experts_dispatcher_create`, and is not used again.
    boundary(|| unsafe { free(dispatcher) })
}

/// Gives the first of this rank's experts, and how many it has.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_experts_local(
    dispatcher: *const weftlink_experts_dispatcher,
    first: *mut usize,
    count: *mut usize,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    unsafe {
        with_dispatcher(dispatcher, |opened| {
            let experts = opened.dispatcher.local_experts();
            give(("first", first), 0, || Ok(experts.start))?;
            give(("count", count), 0, || Ok(experts.len()))
        })
    }
}

/// Makes progress without waiting, and gives 1 if no receive half would now have to wait. Between
/// hosts, rows move only while their ranks are in this or some other Weftlink call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_experts_is_ready(
    dispatcher: *mut weftlink_experts_dispatcher,
    ready: *mut c_int,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    unsafe {
        with_dispatcher(dispatcher, |opened| {
            give(("ready", ready), 0, || Ok(opened.dispatcher.is_ready()?.into()))
        })
    }
}

/// Fails the dispatcher on every rank, for one that cannot make its next call. The others' errors
/// show the `reason`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_experts_abort(
    dispatcher: *mut weftlink_experts_dispatcher,
    reason: *const c_char,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    unsafe {
        with_dispatcher(dispatcher, |opened| {
            arguments::text("reason", reason).map(|reason| opened.dispatcher.abort(reason))
        })
    }
}
