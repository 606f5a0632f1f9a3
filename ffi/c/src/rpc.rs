//! Remote calls: clients.

mod server;

use std::ffi::{c_char, c_int, c_void};
use std::pin::Pin;
use std::ptr::{null, null_mut};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use weftlink::Builder;
use weftlink::rpc::{Client, Error, ErrorKind, Foreign, LendingCall};

pub use self::server::*;
use crate::arguments::{array, bad, buffer, free, give, required, sized, text};
use crate::job::builder_with;
use crate::result::*;
use crate::weftlink_options;

/// Calls one server, and connects again after that has restarted. Any thread may use it.
pub struct weftlink_rpc_client(Client);

/// A remote call that is under way.
pub struct weftlink_rpc_pending {
    call: LendingCall<Vec<u8>, Foreign, Foreign>,
    /// Once a test has found it.
    result: Option<Result<Vec<u8>, Error>>,
}

/// A remote call. Zeros are the defaults. It runs at most once.
#[repr(C)]
pub struct weftlink_rpc_invocation {
    /// Set this to `sizeof(weftlink_rpc_invocation)`.
    pub size: usize,
    /// The method's name.
    pub method: *const c_char,
    /// Host memory that rides in the message. It is free again once the call has started.
    pub argument: *const c_void,
    /// Its length.
    pub argument_bytes: usize,
    /// Memory that the handler may pull from, until the call has ended.
    pub input: *const c_void,
    /// Its length.
    pub input_bytes: usize,
    /// Memory that the handler may push to, until the call has ended.
    pub output: *mut c_void,
    /// Its length.
    pub output_bytes: usize,
    /// How long the call may take, in place of WEFTLINK_TIMEOUT.
    pub timeout_ms: u64,
}

/// Where a call's reply goes.
#[repr(C)]
pub struct weftlink_rpc_outcome {
    /// Set this to `sizeof(weftlink_rpc_outcome)`.
    pub size: usize,
    /// Set this to host memory for the reply.
    pub reply: *mut c_void,
    /// Set this to its length. A longer reply is dropped, as WEFTLINK_ERROR_MESSAGE_TOO_LARGE.
    pub capacity: usize,
    /// The reply's length.
    pub reply_bytes: usize,
    /// After a failure, 0 if the handler certainly did not run, and otherwise 1.
    pub may_have_run: c_int,
}

impl From<Error> for Failed {
    #[cold]
    fn from(error: Error) -> Self {
        let code = match error.kind() {
            ErrorKind::UnknownMethod | ErrorKind::Invalid => WEFTLINK_ERROR_ARGUMENT,
            ErrorKind::TooLarge => WEFTLINK_ERROR_MESSAGE_TOO_LARGE,
            ErrorKind::Busy => WEFTLINK_ERROR_BUSY,
            ErrorKind::Timeout => WEFTLINK_ERROR_TIMEOUT,
            ErrorKind::Cancelled => WEFTLINK_ERROR_CANCELLED,
            ErrorKind::NoConnection => WEFTLINK_ERROR_NO_CONNECTION,
            ErrorKind::Failed | ErrorKind::Panicked => WEFTLINK_ERROR_HANDLER,
            ErrorKind::Forked => WEFTLINK_ERROR_FORKED,
            _ => WEFTLINK_ERROR_PEER_LOST,
        };
        Self::new(code, error)
    }
}

/// # Safety
/// The options are null, or as their comments say.
pub(crate) unsafe fn builder_of(options: *const weftlink_options) -> Result<Builder, Failed> {
    // SAFETY: the caller's promise.
    unsafe {
        builder_with(if options.is_null() {
            null()
        } else {
            sized("options", options)?.as_ref().settings
        })
    }
}

/// # Safety
/// The memory stays valid for as long as the span is used.
unsafe fn span(name: &str, start: *const c_void, bytes: usize) -> Result<Foreign, Failed> {
    // SAFETY: the caller's promise.
    Ok(unsafe { Foreign::detect(buffer(name, start, bytes)?) }?)
}

/// An invocation that has been checked.
struct Checked<'a> {
    client: std::borrow::Cow<'a, Client>,
    method: &'a str,
    argument: &'a [u8],
    lent: Option<[Foreign; 2]>,
}

/// # Safety
/// Both are null, or as their comments say.
unsafe fn check<'a>(
    client: *const weftlink_rpc_client,
    invocation: *const weftlink_rpc_invocation,
) -> Result<Checked<'a>, Failed> {
    // SAFETY: the caller's promise.
    unsafe {
        let (client, it) = (
            &required("the client", client.cast_mut())?.as_ref().0,
            sized("invocation", invocation)?.as_ref(),
        );
        let client = match it.timeout_ms {
            0 => std::borrow::Cow::Borrowed(client),
            time => std::borrow::Cow::Owned(client.with_timeout(Duration::from_millis(time))),
        };
        let lent =
            [span("input", it.input, it.input_bytes)?, span("output", it.output, it.output_bytes)?];
        let argument = array("argument", it.argument.cast(), it.argument_bytes)?;
        let lent = (it.input_bytes | it.output_bytes != 0).then_some(lent);
        Ok(Checked { client, method: text("method", it.method)?, argument, lent })
    }
}

/// Checks the outcome, which may be null, and then fills it in from what `finish` gives.
///
/// # Safety
/// It is null, or as its comments say.
unsafe fn conclude(
    outcome: *mut weftlink_rpc_outcome,
    finish: impl FnOnce() -> Result<Result<Vec<u8>, Error>, Failed>,
) -> Result<(), Failed> {
    if outcome.is_null() {
        return Ok(finish()?.map(drop)?);
    }
    // SAFETY: the caller's promise.
    let outcome = unsafe { sized("outcome", outcome)?.as_mut() };
    (outcome.reply_bytes, outcome.may_have_run) = (0, 0);
    let place = buffer("reply", outcome.reply, outcome.capacity)?;
    let result = finish()?;
    outcome.may_have_run = result.as_ref().err().is_none_or(Error::may_have_run).into();
    let reply = result?;
    outcome.reply_bytes = reply.len();
    if reply.len() > place.len() {
        let cause =
            format!("a reply of {} bytes does not fit a buffer of {}", reply.len(), place.len());
        return Err(Failed::new(WEFTLINK_ERROR_MESSAGE_TOO_LARGE, cause));
    }
    // SAFETY: the caller's promise, and it fits.
    unsafe { place.cast::<u8>().copy_from_nonoverlapping(reply.as_ptr(), reply.len()) };
    Ok(())
}

/// Connects to the server at "host:port". It needs that server's secret: WEFTLINK_SECRET, or else the
/// user's key file. Of the options, which may be NULL, only `settings` counts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_rpc_client_create(
    options: *const weftlink_options,
    server: *const c_char,
    client: *mut *mut weftlink_rpc_client,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe {
        give(("client", client), null_mut(), || {
            let client = builder_of(options)?.rpc_client(text("server", server)?)?;
            Ok(Box::into_raw(Box::new(weftlink_rpc_client(client))))
        })
    })
}

/// Frees a client that no other thread is using. Its pending calls go on. NULL is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_rpc_client_free(
    client: *mut weftlink_rpc_client,
) -> weftlink_result {
    // SAFETY: it came from `weftlink_rpc_client_create`, and is not used again.
    boundary(|| unsafe { free(client) })
}

/// Makes a call, and blocks until it has ended. With no outcome, the reply is dropped.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_rpc_call(
    client: *const weftlink_rpc_client,
    invocation: *const weftlink_rpc_invocation,
    outcome: *mut weftlink_rpc_outcome,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe {
        conclude(outcome, || {
            let (Checked { client, method, argument, lent }, mut reply) =
                (check(client, invocation)?, Vec::new());
            let result = match lent {
                None => client.call_raw(method, argument, &mut reply),
                Some([input, mut output]) => {
                    client.call_raw_lending(method, argument, &mut reply, &input, &mut output)
                }
            };
            Ok(result.map(|()| reply))
        })
    })
}

/// Makes a one-way call, which has no input and no output, and returns once it has been sent.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_rpc_send(
    client: *const weftlink_rpc_client,
    invocation: *const weftlink_rpc_invocation,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| match unsafe { check(client, invocation) }? {
        Checked { lent: Some(_), .. } => Err(bad("a one-way call can have no input or output")),
        Checked { client, method, argument, .. } => Ok(client.send_raw(method, argument)?),
    })
}

/// Starts a call, to be waited for or cancelled. It advances while any of its client's calls is
/// waited for or tested.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_rpc_start(
    client: *const weftlink_rpc_client,
    invocation: *const weftlink_rpc_invocation,
    pending: *mut *mut weftlink_rpc_pending,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call, and what it lends until that ends.
    boundary(|| unsafe {
        give(("pending", pending), null_mut(), || {
            let (Checked { client, method, argument, lent }, none) =
                (check(client, invocation)?, span("", null(), 0)?);
            let [input, output] = lent.unwrap_or([none; 2]);
            let call =
                client.start_raw_lending(method.to_owned(), argument.to_vec(), input, output);
            Ok(Box::into_raw(Box::new(weftlink_rpc_pending { call, result: None })))
        })
    })
}

/// Makes progress without waiting, and says whether weftlink_rpc_wait() would return at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_rpc_test(
    pending: *mut weftlink_rpc_pending,
    is_done: *mut c_int,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe {
        give(("is_done", is_done), 0, || {
            let weftlink_rpc_pending { call, result } = required("pending", pending)?.as_mut();
            if result.is_none()
                && let Poll::Ready((ended, ..)) =
                    Pin::new(call).poll(&mut Context::from_waker(Waker::noop()))
            {
                *result = Some(ended);
            }
            Ok(result.is_some().into())
        })
    })
}

/// # Safety
/// As for the two calls below.
unsafe fn end(
    pending: *mut weftlink_rpc_pending,
    outcome: *mut weftlink_rpc_outcome,
    waits: bool,
) -> weftlink_result {
    // SAFETY: the caller's promise.
    boundary(|| unsafe {
        let weftlink_rpc_pending { call, result } =
            *Box::from_raw(required("pending", pending)?.as_ptr());
        conclude(outcome, || {
            Ok(result.unwrap_or_else(|| if waits { call.wait().0 } else { call.cancel().0 }))
        })
    })
}

/// Blocks until a call has ended, and frees `pending`. The outcome may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_rpc_wait(
    pending: *mut weftlink_rpc_pending,
    outcome: *mut weftlink_rpc_outcome,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    unsafe { end(pending, outcome, true) }
}

/// The same without waiting: unless the call had ended, it fails as WEFTLINK_ERROR_CANCELLED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_rpc_cancel(
    pending: *mut weftlink_rpc_pending,
    outcome: *mut weftlink_rpc_outcome,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    unsafe { end(pending, outcome, false) }
}
