//! Pushes and pulls.

use std::ffi::{c_char, c_int};
use std::ptr::null_mut;

use weftlink::kv::{Pages, Peer, Transfer};

use super::pools::registered;
use super::{weftlink_kv_agent, weftlink_kv_peer, weftlink_kv_pool};
use crate::arguments::{array, bad, free, give, required, sized, text};
use crate::result::{Failed, boundary};
use crate::weftlink_result;

/// A push or a pull. Its pages here are safe to reuse once it is done, whether it has succeeded, failed
/// or been cancelled.
pub struct weftlink_kv_transfer(Transfer);

/// Pages of a pool here, each paired with a page of a peer's pool. Zeros are the defaults.
#[repr(C)]
pub struct weftlink_kv_pages {
    /// Set this to `sizeof(weftlink_kv_pages)`.
    pub size: usize,
    /// The pool here.
    pub pool: *const weftlink_kv_pool,
    /// The name of the peer's.
    pub remote_pool: *const c_char,
    /// The pages here.
    pub local: *const u32,
    /// The peer's, in the same order.
    pub remote: *const u32,
    /// The length of both lists.
    pub count: usize,
    /// How many layers to move. With 0 it is all, and both pools must have as many.
    pub layers: usize,
    /// With `layers`: the first one here.
    pub first_layer: usize,
    /// With `layers`: the first one at the peer.
    pub first_remote_layer: usize,
    /// With `notify`: what the peer's event says.
    pub tag: u64,
    /// If it is not 0, the peer gets one event when the transfer has ended there, well or badly.
    pub notify: c_int,
    /// If it is not 0, each layer is held back until weftlink_kv_release_layers().
    pub layer_by_layer: c_int,
}

impl weftlink_kv_pages {
    /// # Safety
    /// Its pointers are as their comments say.
    unsafe fn read(&self) -> Result<Pages<'_>, Failed> {
        // SAFETY: the caller's promise.
        let mut pages = unsafe {
            Pages::new(
                registered(self.pool)?,
                array("pages.local", self.local, self.count)?,
                text("pages.remote_pool", self.remote_pool)?,
                array("pages.remote", self.remote, self.count)?,
            )
        };
        if self.layers > 0 {
            let local = self.first_layer..self.first_layer.saturating_add(self.layers);
            pages = pages.layers(local, self.first_remote_layer);
        } else if self.first_layer > 0 || self.first_remote_layer > 0 {
            return Err(bad("pages has a first layer, and so needs pages.layers"));
        }
        if self.notify != 0 {
            pages = pages.notify(self.tag);
        } else if self.tag != 0 {
            return Err(bad("pages has a tag, and so needs pages.notify"));
        }
        Ok(if self.layer_by_layer == 0 { pages } else { pages.layer_by_layer() })
    }
}

/// # Safety
/// The pointers are null, or valid during the call.
unsafe fn start(
    (agent, peer): (*const weftlink_kv_agent, weftlink_kv_peer),
    pages: *const weftlink_kv_pages,
    transfer: *mut *mut weftlink_kv_transfer,
    begin: fn(&Peer, &Pages<'_>) -> weftlink::Result<Transfer>,
) -> weftlink_result {
    // SAFETY: the caller's promise.
    boundary(|| unsafe {
        give(("transfer", transfer), null_mut(), || {
            let peer = weftlink_kv_agent::at(agent)?.peer(peer)?;
            let started = begin(&peer, &sized("pages", pages)?.as_ref().read()?)?;
            Ok(Box::into_raw(Box::new(weftlink_kv_transfer(started))))
        })
    })
}

/// # Safety
/// `transfer` is null, or has been started and not freed.
unsafe fn started<'a>(transfer: *const weftlink_kv_transfer) -> Result<&'a Transfer, Failed> {
    // SAFETY: the caller's promise.
    Ok(&unsafe { required("the transfer", transfer.cast_mut())?.as_ref() }.0)
}

/// Starts to copy pages to a peer. If this call fails, the peer hears nothing. What is wrong at the
/// peer's end fails the transfer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_kv_push(
    agent: *const weftlink_kv_agent,
    peer: weftlink_kv_peer,
    pages: *const weftlink_kv_pages,
    transfer: *mut *mut weftlink_kv_transfer,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    unsafe { start((agent, peer), pages, transfer, Peer::push) }
}

/// The same, from the peer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_kv_pull(
    agent: *const weftlink_kv_agent,
    peer: weftlink_kv_peer,
    pages: *const weftlink_kv_pages,
    transfer: *mut *mut weftlink_kv_transfer,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    unsafe { start((agent, peer), pages, transfer, Peer::pull) }
}

/// Lets the first `count` layers of a transfer go. The kernels that use their pages must have finished.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_kv_release_layers(
    transfer: *const weftlink_kv_transfer,
    count: usize,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| Ok(unsafe { started(transfer) }?.release_layers(count)?))
}

/// Waits until this end is done with the first `count` layers: a pull's have arrived, and a push's may
/// be overwritten. It gives the transfer's error if that ends before.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_kv_wait_for_layers(
    transfer: *const weftlink_kv_transfer,
    count: usize,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| Ok(unsafe { started(transfer) }?.wait_for_layers(count)?))
}

/// Says whether a transfer has ended, so that weftlink_kv_wait() returns at once. `layers`, which may be
/// NULL, gets the number of layers that this end is done with.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_kv_test(
    transfer: *const weftlink_kv_transfer,
    done: *mut c_int,
    layers: *mut usize,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe {
        give(("done", done), 0, || Ok(started(transfer)?.is_done().into()))?;
        if layers.is_null() {
            return Ok(());
        }
        give(("layers", layers), 0, || Ok(started(transfer)?.layers_done()))
    })
}

/// Waits until a transfer has ended, and gives its result. Success means that every page is at its
/// destination. A transfer times out when nothing has moved for WEFTLINK_TIMEOUT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_kv_wait(
    transfer: *const weftlink_kv_transfer,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| Ok(unsafe { started(transfer) }?.wait()?))
}

/// Starts to give a transfer up, unless it has ended. It is done within about two seconds, also if the
/// peer has stalled.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_kv_cancel(
    transfer: *const weftlink_kv_transfer,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe { started(transfer) }.map(Transfer::cancel))
}

/// Frees the handle. An unfinished transfer runs on, unless it still has layers to release, and is
/// then cancelled. NULL is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_kv_transfer_free(
    transfer: *mut weftlink_kv_transfer,
) -> weftlink_result {
    // SAFETY: it came from `start`, and is not used again.
    boundary(|| unsafe { free(transfer) })
}
