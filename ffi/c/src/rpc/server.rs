//! Remote calls: servers, and what their handlers do.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;
use std::time::Duration;

use weftlink::rpc::{Config, Request, RunOn, Server, Service};

use super::{builder_of, span};
use crate::arguments::{array, bad, give, give_text, required, sized, text};
use crate::result::{Failed, boundary};
use crate::{WEFTLINK_ERROR_TIMEOUT, weftlink_options, weftlink_result};

/// Serves remote calls, on threads of its own.
pub struct weftlink_rpc_server(Server);

/// A call that a handler has been given. It lasts until weftlink_rpc_reply() or weftlink_rpc_fail(),
/// one of which has to be called, at any time and from any thread.
pub struct weftlink_rpc_request(Request);

/// It may be called on several threads at once, and must not throw.
pub type weftlink_rpc_handler =
    Option<unsafe extern "C" fn(request: *mut weftlink_rpc_request, context: *mut c_void)>;

/// One of a server's methods.
#[repr(C)]
pub struct weftlink_rpc_method {
    /// Set this to `sizeof(weftlink_rpc_method)`.
    pub size: usize,
    /// Its name.
    pub name: *const c_char,
    /// Its handler.
    pub handler: weftlink_rpc_handler,
    /// What the handler is given.
    pub context: *mut c_void,
    /// If it is not 0, the handler runs on a worker and may block. Otherwise it runs on a polling
    /// thread, whose other calls wait meanwhile.
    pub on_workers: c_int,
}

/// A server's methods and limits. Zeros are the defaults.
#[repr(C)]
pub struct weftlink_rpc_service {
    /// Set this to `sizeof(weftlink_rpc_service)`.
    pub size: usize,
    /// An array.
    pub methods: *const weftlink_rpc_method,
    /// Its length.
    pub method_count: usize,
    /// How many threads poll: 1.
    pub threads: usize,
    /// How many workers there are: one for each CPU.
    pub workers: usize,
    /// How many unanswered calls a client may have: 128.
    pub max_calls_per_client: usize,
    /// How many a polling thread may have before it says WEFTLINK_ERROR_BUSY: 65,536.
    pub max_calls_per_thread: usize,
    /// The longest argument or reply: 1 MiB.
    pub max_message_bytes: usize,
}

/// What a handler can know of its call.
#[repr(C)]
pub struct weftlink_rpc_details {
    /// Set this to `sizeof(weftlink_rpc_details)`.
    pub size: usize,
    /// It lasts as long as the request, and may have any alignment.
    pub argument: *const c_void,
    /// Its length.
    pub argument_bytes: usize,
    /// How many bytes the client has lent to pull from.
    pub input_bytes: usize,
    /// How many it has lent to push to.
    pub output_bytes: usize,
    /// A number for the connection, which no other in this process has.
    pub client: u64,
    /// How long the caller will still wait.
    pub time_left_ms: u64,
    /// Not 0 if nobody wants the reply any more.
    pub is_cancelled: c_int,
}

/// # Safety
/// It is as its comments say.
unsafe fn service_of(described: &weftlink_rpc_service) -> Result<Service, Failed> {
    let (mut service, mut next) = (Service::new(), described.methods);
    for _ in 0..described.method_count {
        // SAFETY: the caller's promise. Its elements are as long as they say.
        let (method, name) = unsafe {
            let method = sized("a method", next)?.as_ref();
            next = next.byte_add(method.size);
            (method, text("a method's name", method.name)?)
        };
        let handler =
            method.handler.ok_or_else(|| bad(format_args!("the handler of {name:?} is NULL")))?;
        let run_on = if method.on_workers == 0 { RunOn::Poller } else { RunOn::Workers };
        let context = method.context.expose_provenance();
        service = service.raw(name, run_on, move |request| {
            let request = Box::into_raw(Box::new(weftlink_rpc_request(request.defer())));
            // SAFETY: the program has given the two together, for any thread.
            unsafe { handler(request, std::ptr::with_exposed_provenance_mut(context)) };
        });
    }
    Ok(service)
}

/// Starts a server at "host:port". Port 0 is any. Of the options, which may be NULL, only `settings`
/// counts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_rpc_server_create(
    options: *const weftlink_options,
    address: *const c_char,
    service: *const weftlink_rpc_service,
    server: *mut *mut weftlink_rpc_server,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe {
        give(("server", server), null_mut(), || {
            let (it, mut config) = (sized("service", service)?.as_ref(), Config::new());
            for (value, set) in [
                (it.threads, Config::threads as fn(_, _) -> _),
                (it.workers, Config::workers),
                (it.max_calls_per_client, Config::max_calls_per_client),
                (it.max_calls_per_thread, Config::max_calls_per_thread),
                (it.max_message_bytes, Config::max_message_bytes),
            ] {
                config = if value == 0 { config } else { set(config, value) };
            }
            let server = builder_of(options)?.rpc_server(
                text("address", address)?,
                service_of(it)?,
                &config,
            )?;
            Ok(Box::into_raw(Box::new(weftlink_rpc_server(server))))
        })
    })
}

/// Writes the server's "host:port" into `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_rpc_server_address(
    server: *const weftlink_rpc_server,
    address: *mut c_char,
    size: usize,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe {
        give_text(
            &required("the server", server.cast_mut())?.as_ref().0.address().to_string(),
            address,
            size,
        )
    })
}

/// Refuses new calls, waits up to `grace_ms` for the replies to those that have come, and frees the
/// server. After WEFTLINK_ERROR_TIMEOUT some have been cancelled, and their handlers may still be
/// running. NULL is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_rpc_server_shutdown(
    server: *mut weftlink_rpc_server,
    grace_ms: u64,
) -> weftlink_result {
    boundary(|| {
        // SAFETY: it came from `weftlink_rpc_server_create`, and is not used again.
        let server = (!server.is_null()).then(|| unsafe { Box::from_raw(server) });
        if server.is_none_or(|server| server.0.shutdown(Duration::from_millis(grace_ms))) {
            return Ok(());
        }
        Err(Failed::new(WEFTLINK_ERROR_TIMEOUT, "the server has shut down with calls unanswered"))
    })
}

/// # Safety
/// It is null, or has been given to a handler and not answered.
unsafe fn open<'a>(request: *const weftlink_rpc_request) -> Result<&'a Request, Failed> {
    // SAFETY: the caller's promise.
    Ok(&unsafe { required("the request", request.cast_mut())?.as_ref() }.0)
}

/// Describes a call, as it is now.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_rpc_describe(
    request: *const weftlink_rpc_request,
    details: *mut weftlink_rpc_details,
) -> weftlink_result {
    boundary(|| {
        // SAFETY: the caller's pointers are valid during the call.
        let (request, details) = unsafe { (open(request)?, sized("details", details)?.as_mut()) };
        *details = weftlink_rpc_details {
            size: details.size,
            argument: request.argument().as_ptr().cast(),
            argument_bytes: request.argument().len(),
            input_bytes: request.input_bytes(),
            output_bytes: request.output_bytes(),
            client: request.client(),
            time_left_ms: request.time_left().as_millis().try_into().unwrap_or(u64::MAX),
            is_cancelled: request.is_cancelled().into(),
        };
        Ok(())
    })
}

/// Fills a buffer from the client's input, from `offset` on, and blocks meanwhile.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_rpc_pull(
    request: *const weftlink_rpc_request,
    offset: usize,
    buffer: *mut c_void,
    bytes: usize,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe { Ok(open(request)?.pull(offset, &mut span("buffer", buffer, bytes)?)?) })
}

/// Writes to the client's output, from `offset` on, and blocks meanwhile.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_rpc_push(
    request: *const weftlink_rpc_request,
    offset: usize,
    data: *const c_void,
    bytes: usize,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe { Ok(open(request)?.push(offset, &span("data", data, bytes)?)?) })
}

/// Answers a call with a copy of some host memory, and frees the request. It never blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_rpc_reply(
    request: *mut weftlink_rpc_request,
    reply: *const c_void,
    bytes: usize,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call, and the request is not used again.
    boundary(|| unsafe {
        let mut request = Box::from_raw(required("the request", request)?.as_ptr());
        // It may be part of the argument, which must not be borrowed with the request.
        let _argument = request.0.take_argument();
        request.0.reply(array::<u8>("reply", reply.cast(), bytes)?);
        Ok(())
    })
}

/// Fails a call as WEFTLINK_ERROR_HANDLER, with this text, and frees the request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_rpc_fail(
    request: *mut weftlink_rpc_request,
    cause: *const c_char,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call, and the request is not used again.
    boundary(|| unsafe {
        let mut request = Box::from_raw(required("the request", request)?.as_ptr());
        request.0.fail(text("cause", cause)?);
        Ok(())
    })
}
