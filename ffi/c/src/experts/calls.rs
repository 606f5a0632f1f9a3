//! Dispatches and combines, whole and in halves.

use std::ffi::c_void;
use std::ptr::null_mut;

use weftlink::experts::{Batch, Input, Output, Route};

use super::routes::opened_route;
use super::{Opened, weftlink_experts_dispatcher, weftlink_experts_route, with_dispatcher};
use crate::arguments::{bad, buffer, give};
use crate::result::Failed;
use crate::weftlink_result;

/// A buffer of some rows, and its name.
#[derive(Clone, Copy)]
struct Rows(&'static str, *mut [u8]);

impl Rows {
    fn new<T>(
        name: &'static str,
        start: *const T,
        rows: usize,
        width: usize,
    ) -> Result<Self, Failed> {
        Ok(Self(name, buffer(name, start.cast(), rows.saturating_mul(width))?))
    }

    /// # Safety
    /// It is valid during the call.
    unsafe fn input<'a, T>(self) -> Result<Input<'a, T>, Failed> {
        // SAFETY: the caller's promise.
        Ok(unsafe { Input::from_raw(self.1) }?)
    }

    /// # Safety
    /// It is valid during the call, which uses only the `others` beside it.
    unsafe fn output<'a, T>(self, others: &[Self]) -> Result<Output<'a, T>, Failed> {
        let end = |rows: &Self| rows.1.addr() + rows.1.len();
        let overlaps =
            |other: &&Self| self.1.addr().max(other.1.addr()) < end(&self).min(end(other));
        if let Some(other) = others.iter().find(overlaps) {
            return Err(bad(format_args!("{} and {} overlap", self.0, other.0)));
        }
        // SAFETY: the caller's promise, and it lies apart from the others.
        Ok(unsafe { Output::from_raw(self.1) }?)
    }
}

impl Opened {
    /// # Safety
    /// Each buffer is null, or holds `count` tokens' worth during the call.
    unsafe fn batch<'a>(
        &self,
        (tokens, choices, weights): (*const c_void, *const i32, *const f32),
        count: usize,
    ) -> Result<(Batch<'a, u8>, Rows), Failed> {
        let tokens = Rows::new("tokens", tokens, count, self.row_bytes)?;
        let choices = Rows::new("choices", choices, count, self.top_k * size_of::<i32>())?;
        let weights = Rows::new("weights", weights, count, self.top_k * size_of::<f32>())?;
        // SAFETY: the caller's promise. Choices and weights are read before any row is written.
        Ok((unsafe { Batch::new(tokens.input()?, choices.input()?, weights.input()?) }, tokens))
    }
}

/// # Safety
/// As for [`give`].
unsafe fn give_route(
    place: *mut *mut weftlink_experts_route,
    make: impl FnOnce() -> Result<Route, Failed>,
) -> Result<(), Failed> {
    let boxed = || Ok(Box::into_raw(Box::new(weftlink_experts_route(make()?))));
    // SAFETY: the caller's promise.
    unsafe { give(("route", place), null_mut(), boxed) }
}

/// Sends `count` tokens to their experts, and fills the start of `rows`, which has room for `capacity`,
/// with a row for each choice of one of this rank's. Quantised tokens are restored.
///
/// Each token has `top_k` choices and weights. A choice is an expert, or WEFTLINK_EXPERTS_MASKED.
/// `top_k` rows for each token in the job are always enough.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_experts_dispatch(
    dispatcher: *mut weftlink_experts_dispatcher,
    tokens: *const c_void,
    choices: *const i32,
    weights: *const f32,
    count: usize,
    rows: *mut c_void,
    capacity: usize,
    route: *mut *mut weftlink_experts_route,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    unsafe {
        with_dispatcher(dispatcher, |opened| {
            give_route(route, || {
                let (batch, tokens) = opened.batch((tokens, choices, weights), count)?;
                let rows = Rows::new("rows", rows, capacity, opened.row_bytes)?;
                Ok(opened.dispatcher.dispatch(batch, rows.output(&[tokens])?)?)
            })
        })
    }
}

/// The send half of a dispatch. In the throughput mode it waits for every rank's counts, and in the
/// low-latency mode for nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_experts_dispatch_send(
    dispatcher: *mut weftlink_experts_dispatcher,
    tokens: *const c_void,
    choices: *const i32,
    weights: *const f32,
    count: usize,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    unsafe {
        with_dispatcher(dispatcher, |opened| {
            let (batch, _) = opened.batch((tokens, choices, weights), count)?;
            Ok(opened.dispatcher.dispatch_send(batch)?)
        })
    }
}

/// Waits to learn how many rows the dispatch that is under way has for this rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_experts_incoming_rows(
    dispatcher: *mut weftlink_experts_dispatcher,
    rows: *mut usize,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    unsafe {
        with_dispatcher(dispatcher, |opened| {
            give(("rows", rows), 0, || Ok(opened.dispatcher.incoming_rows()?))
        })
    }
}

/// The receive half of a dispatch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_experts_dispatch_receive(
    dispatcher: *mut weftlink_experts_dispatcher,
    rows: *mut c_void,
    capacity: usize,
    route: *mut *mut weftlink_experts_route,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    unsafe {
        with_dispatcher(dispatcher, |opened| {
            give_route(route, || {
                let rows = Rows::new("rows", rows, capacity, opened.row_bytes)?;
                Ok(opened.dispatcher.dispatch_receive(rows.output(&[])?)?)
            })
        })
    }
}

/// The same, for experts that compute in 8 bits. Each row has `hidden` values, and a scale for each
/// `scale_group` of them, or part of one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_experts_dispatch_receive_quantised(
    dispatcher: *mut weftlink_experts_dispatcher,
    values: *mut c_void,
    scales: *mut f32,
    capacity: usize,
    route: *mut *mut weftlink_experts_route,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    unsafe {
        with_dispatcher(dispatcher, |Opened { dispatcher, hidden, .. }| {
            give_route(route, || {
                let scale_bytes = dispatcher.scales_per_row() * size_of::<f32>();
                let values = Rows::new("values", values, capacity, *hidden)?;
                let scales = Rows::new("scales", scales, capacity, scale_bytes)?;
                let (values, scales) = (values.output(&[scales])?, scales.output(&[values])?);
                Ok(dispatcher.dispatch_receive_quantised(values, scales)?)
            })
        })
    }
}

/// Takes the experts' `results`, a row for each of the route's, and fills the start of `output`, which
/// has room for `capacity`, with each of this rank's tokens' weighted sum. That of a masked token is
/// zeros. The bits are the same on every run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_experts_combine(
    dispatcher: *mut weftlink_experts_dispatcher,
    route: *const weftlink_experts_route,
    results: *const c_void,
    output: *mut c_void,
    capacity: usize,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    unsafe {
        with_dispatcher(dispatcher, |Opened { dispatcher, row_bytes, .. }| {
            let route = opened_route(route)?;
            let results = Rows::new("results", results, route.rows(), *row_bytes)?;
            let output = Rows::new("output", output, capacity, *row_bytes)?;
            Ok(dispatcher.combine(route, results.input()?, output.output(&[results])?)?)
        })
    }
}

/// The send half of a combine. It waits for nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_experts_combine_send(
    dispatcher: *mut weftlink_experts_dispatcher,
    route: *const weftlink_experts_route,
    results: *const c_void,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    unsafe {
        with_dispatcher(dispatcher, |Opened { dispatcher, row_bytes, .. }| {
            let route = opened_route(route)?;
            let results = Rows::new("results", results, route.rows(), *row_bytes)?;
            Ok(dispatcher.combine_send(route, results.input()?)?)
        })
    }
}

/// The receive half of a combine.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_experts_combine_receive(
    dispatcher: *mut weftlink_experts_dispatcher,
    output: *mut c_void,
    capacity: usize,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    unsafe {
        with_dispatcher(dispatcher, |Opened { dispatcher, row_bytes, .. }| {
            let output = Rows::new("output", output, capacity, *row_bytes)?;
            Ok(dispatcher.combine_receive(output.output(&[])?)?)
        })
    }
}
