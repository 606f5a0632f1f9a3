//! What a dispatch gives besides its rows.

use std::ffi::c_int;

use weftlink::experts::Route;

use crate::arguments::{self, bad, free, give, required};
use crate::result::{Failed, boundary};
use crate::weftlink_result;

/// What one dispatch did: how the rows that it gave this rank are grouped, and the way back. The rows
/// are ordered by expert, then by the rank that they came from, and then by token. It holds no tokens,
/// and stays valid through later dispatches.
pub struct weftlink_experts_route(pub(super) Route);

/// The sizes of a route.
#[repr(C)]
pub struct weftlink_experts_route_info {
    /// Set this to `sizeof(weftlink_experts_route_info)`.
    pub size: usize,
    /// How many tokens this rank dispatched, masked ones included.
    pub tokens: usize,
    /// How many rows it received.
    pub rows: usize,
    /// How many experts it has.
    pub experts: usize,
    /// How many rows each of them received. It lasts as long as the route.
    pub counts: *const usize,
}

/// # Safety
/// `route` is null, or has been made and not freed.
pub(super) unsafe fn opened_route<'a>(
    route: *const weftlink_experts_route,
) -> Result<&'a Route, Failed> {
    // SAFETY: the caller's promise.
    Ok(&unsafe { required("the route", route.cast_mut())?.as_ref() }.0)
}

/// Gives a route's sizes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_experts_route_describe(
    route: *const weftlink_experts_route,
    info: *mut weftlink_experts_route_info,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call, and it has set the size truly.
    boundary(|| unsafe {
        let (route, info) = (opened_route(route)?, arguments::sized("info", info)?);
        info.write(weftlink_experts_route_info {
            size: info.cast::<usize>().read(),
            tokens: route.tokens(),
            rows: route.rows(),
            experts: route.counts().len(),
            counts: route.counts().as_ptr(),
        });
        Ok(())
    })
}

/// Gives the rank that dispatched a row, its place in that rank's batch, and what a combine
/// multiplies its result by.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_experts_route_origin(
    route: *const weftlink_experts_route,
    row: usize,
    rank: *mut c_int,
    token: *mut usize,
    weight: *mut f32,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe {
        let origins = opened_route(route)?.origins();
        let origin = origins.get(row).ok_or_else(|| {
            bad(format_args!("row {row} is out of range: the route has {}", origins.len()))
        })?;
        give(("rank", rank), 0, || Ok(origin.rank as c_int))?;
        give(("token", token), 0, || Ok(origin.token))?;
        give(("weight", weight), 0.0, || Ok(origin.weight))
    })
}

/// Frees a route, which a combine that is under way no longer needs. NULL is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_experts_route_free(
    route: *mut weftlink_experts_route,
) -> weftlink_result {
    // SAFETY: it came from a dispatch, and is not used again.
    boundary(|| unsafe { free(route) })
}
