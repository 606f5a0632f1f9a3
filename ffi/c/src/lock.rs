//! Locks and shared objects.

use std::ffi::{c_char, c_int};
use std::ptr::null_mut;
use std::time::Duration;

use weftlink::lock::{Client, Config, Error, Lease, Object, Options, Server};

use crate::arguments::{array, bad, free, give, give_text, required, sized, text};
use crate::result::*;
use crate::rpc::builder_of;
use crate::weftlink_options;

/// Serves locks and objects, on a thread of its own.
pub struct weftlink_lock_server(Server);

/// Takes locks from one server, or from several that share the names. Any thread may use it.
pub struct weftlink_lock_client(Client);

/// A lock that has been granted. One thread at a time may use it.
pub struct weftlink_lock_lease(Lease);

/// A 64-bit number that a lock server keeps in memory, under a name.
pub struct weftlink_lock_object(Object);

/// A lock server's state file, its limit, and its share of the names. Zeros are the defaults.
#[repr(C)]
pub struct weftlink_lock_config {
    /// Set this to `sizeof(weftlink_lock_config)`.
    pub size: usize,
    /// It is made if need be, and has to outlive the server. This has no default.
    pub state_file: *const c_char,
    /// The longest lease to grant: a minute.
    pub max_lease_ms: u64,
    /// The server's place in its clients' list, from 1.
    pub shard: usize,
    /// The length of that list: 1.
    pub shards: usize,
}

/// How a lock is to be taken. Zeros are the defaults: exclusive, and waited for.
#[repr(C)]
pub struct weftlink_lock_options {
    /// Set this to `sizeof(weftlink_lock_options)`.
    pub size: usize,
    /// If it is not 0, any number of readers can hold it.
    pub shared: c_int,
    /// If it is not 0, this request passes none that waits, and none passes it.
    pub fair: c_int,
    /// If it is not 0, a lock that cannot be had now is WEFTLINK_ERROR_BUSY.
    pub try_only: c_int,
    /// If it is not 0, the same client can take it again with the same number.
    pub reentrant_owner: u64,
    /// How long it is held unless it is renewed: 10 s.
    pub lease_ms: u64,
    /// How long to wait for it, in place of WEFTLINK_TIMEOUT.
    pub timeout_ms: u64,
}

impl From<Error> for Failed {
    #[cold]
    fn from(error: Error) -> Self {
        let code = match error {
            Error::Call(error) => return error.into(),
            Error::Timeout { after: Duration::ZERO, .. } | Error::Recovering { .. } => {
                WEFTLINK_ERROR_BUSY
            }
            Error::Timeout { .. } => WEFTLINK_ERROR_TIMEOUT,
            Error::NotHeld { .. } | Error::NoObject { .. } => WEFTLINK_ERROR_GONE,
            _ => WEFTLINK_ERROR_ARGUMENT,
        };
        Self::new(code, error)
    }
}

/// # Safety
/// The handle is null, or has been made and not freed.
unsafe fn at<'a, T>(name: &str, handle: *const T) -> Result<&'a T, Failed> {
    // SAFETY: the caller's promise.
    Ok(unsafe { required(name, handle.cast_mut())?.as_ref() })
}

fn boxed<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

fn unless_zero(milliseconds: u64) -> Option<Duration> {
    (milliseconds != 0).then(|| Duration::from_millis(milliseconds))
}

/// Starts a lock server at "host:port". Port 0 is any. Of the options, which may be NULL, only
/// `settings` counts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_lock_server_create(
    options: *const weftlink_options,
    address: *const c_char,
    config: *const weftlink_lock_config,
    server: *mut *mut weftlink_lock_server,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe {
        give(("server", server), null_mut(), || {
            let it = sized("config", config)?.as_ref();
            let config = Config::new(text("state_file", it.state_file)?);
            let config = unless_zero(it.max_lease_ms).into_iter().fold(config, Config::max_lease);
            let config =
                if it.shard | it.shards == 0 { config } else { config.shard(it.shard, it.shards) };
            Ok(boxed(weftlink_lock_server(
                builder_of(options)?.lock_server(text("address", address)?, &config)?,
            )))
        })
    })
}

/// Writes the server's "host:port" into `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_lock_server_address(
    server: *const weftlink_lock_server,
    address: *mut c_char,
    size: usize,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe {
        give_text(&at("the server", server)?.0.address().to_string(), address, size)
    })
}

/// Shuts a lock server down, and frees it. NULL is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_lock_server_free(
    server: *mut weftlink_lock_server,
) -> weftlink_result {
    // SAFETY: it came from `weftlink_lock_server_create`, and is not used again.
    boundary(|| unsafe { free(server) })
}

/// Makes a client of the server at "host:port", or of all the shards, in order and separated by
/// commas. It connects on first use. Of the options, which may be NULL, only `settings` counts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_lock_client_create(
    options: *const weftlink_options,
    servers: *const c_char,
    client: *mut *mut weftlink_lock_client,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe {
        give(("client", client), null_mut(), || {
            Ok(boxed(weftlink_lock_client(
                builder_of(options)?.lock_client(text("servers", servers)?)?,
            )))
        })
    })
}

/// Frees a client that no other thread is using. Its leases and objects go on. NULL is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_lock_client_free(
    client: *mut weftlink_lock_client,
) -> weftlink_result {
    // SAFETY: it came from `weftlink_lock_client_create`, and is not used again.
    boundary(|| unsafe { free(client) })
}

/// # Safety
/// They are null, or as their comments say.
unsafe fn options_of(given: *const weftlink_lock_options) -> Result<Options, Failed> {
    let mut options = Options::new();
    if !given.is_null() {
        // SAFETY: the caller's promise.
        let it = unsafe { sized("options", given)?.as_ref() };
        options = if it.shared != 0 { options.shared() } else { options };
        options = if it.fair != 0 { options.fair() } else { options };
        options =
            if it.reentrant_owner != 0 { options.reentrant(it.reentrant_owner) } else { options };
        options = unless_zero(it.lease_ms).into_iter().fold(options, Options::lease);
        let timeout =
            if it.try_only != 0 { Some(Duration::ZERO) } else { unless_zero(it.timeout_ms) };
        options = timeout.into_iter().fold(options, Options::timeout);
    }
    Ok(options)
}

/// Takes up to 256 locks, all or none, and gives a lease for each. The options may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_lock_acquire(
    client: *const weftlink_lock_client,
    names: *const *const c_char,
    count: usize,
    options: *const weftlink_lock_options,
    leases: *mut *mut weftlink_lock_lease,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call, and both arrays have `count` places.
    boundary(|| unsafe {
        let (names, places) = (array("names", names, count)?, required("leases", leases)?);
        (0..count).for_each(|index| places.add(index).write(null_mut()));
        let names =
            names.iter().map(|&name| text("a name", name)).collect::<Result<Vec<_>, _>>()?;
        let granted = at("the client", client)?.0.lock_all(&names, &options_of(options)?)?;
        for (index, lease) in granted.into_iter().enumerate() {
            places.add(index).write(boxed(weftlink_lock_lease(lease)));
        }
        Ok(())
    })
}

/// The fencing token, which is above that of every earlier grant of the lock. It is 0 for NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_lock_token(lease: *const weftlink_lock_lease) -> u64 {
    // SAFETY: the caller's pointer is valid during the call.
    unsafe { lease.as_ref() }.map_or(0, |lease| lease.0.token())
}

/// For how many milliseconds nobody else can be granted the lock. It is 0 once the lease is lost.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_lock_time_left_ms(lease: *const weftlink_lock_lease) -> u64 {
    // SAFETY: the caller's pointer is valid during the call.
    unsafe { lease.as_ref() }.map_or(0, |lease| lease.0.time_left().as_millis() as u64)
}

/// Makes a lease last for its whole length again. One that is lost is WEFTLINK_ERROR_GONE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_lock_renew(lease: *mut weftlink_lock_lease) -> weftlink_result {
    // SAFETY: the caller's pointer is valid during the call.
    boundary(|| Ok(unsafe { required("the lease", lease)?.as_mut() }.0.renew()?))
}

/// Releases these locks, frees their leases whatever the result, and sets each to NULL. One that had
/// been lost is WEFTLINK_ERROR_GONE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_lock_release(
    leases: *mut *mut weftlink_lock_lease,
    count: usize,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call, and no lease is there twice.
    boundary(|| unsafe {
        array("leases", leases, count)?;
        let taken = (0..count).map(|index| leases.add(index).replace(null_mut()));
        let taken = Vec::from_iter(taken.filter(|it| !it.is_null()).map(|it| Box::from_raw(it).0));
        let is_whole = taken.len() == count;
        Lease::release_all(taken)?;
        if is_whole {
            Ok(())
        } else {
            Err(bad("a lease is NULL; it may have been released already"))
        }
    })
}

/// Opens the object of this name. If there is none, it is made with the value `initial`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_lock_object_open(
    client: *const weftlink_lock_client,
    name: *const c_char,
    initial: u64,
    object: *mut *mut weftlink_lock_object,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe {
        give(("object", object), null_mut(), || {
            Ok(boxed(weftlink_lock_object(
                at("the client", client)?.0.object(text("name", name)?, initial)?,
            )))
        })
    })
}

/// Adds to an object, and gives its old value. After its server's restart it is WEFTLINK_ERROR_GONE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_lock_object_fetch_add(
    object: *const weftlink_lock_object,
    value: u64,
    old: *mut u64,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe {
        give(("old", old), 0, || Ok(at("the object", object)?.0.fetch_add(value)?))
    })
}

/// Sets an object to `value` if it is `expected`, and gives its old value either way.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_lock_object_compare_swap(
    object: *const weftlink_lock_object,
    expected: u64,
    value: u64,
    old: *mut u64,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe {
        give(("old", old), 0, || Ok(at("the object", object)?.0.compare_swap(expected, value)?))
    })
}

/// Removes an object from its server, for every client. The handle still has to be freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_lock_object_remove(
    object: *const weftlink_lock_object,
) -> weftlink_result {
    // SAFETY: the caller's pointer is valid during the call.
    boundary(|| Ok(unsafe { at("the object", object) }?.0.remove().map(drop)?))
}

/// Frees the handle, and leaves the object at its server. NULL is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_lock_object_free(
    object: *mut weftlink_lock_object,
) -> weftlink_result {
    // SAFETY: it came from `weftlink_lock_object_open`, and is not used again.
    boundary(|| unsafe { free(object) })
}
