//! What a dispatcher keeps, and what all its calls share: their trace events, and failing.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use weftlink_engine::{Error, Result};
use weftlink_tracing::events;

use crate::Route;
use crate::exchange::{Exchange, Flight};
use crate::kernels::Kernels;
use crate::route::Departures;
use crate::shape::Shape;

pub(crate) struct State {
    /// Unique in this process.
    pub(crate) id: u64,
    pub(crate) shape: Shape,
    pub(crate) kernels: Kernels,
    pub(crate) exchange: Exchange,
    pub(crate) dispatching: Option<(Flight, Departures)>,
    pub(crate) combining: Option<(Flight, Route)>,
    failure: Option<Error>,
}

impl State {
    pub(crate) fn new(exchange: Exchange, shape: Shape) -> Self {
        static MADE: AtomicU64 = AtomicU64::new(0);
        Self {
            id: MADE.fetch_add(1, Relaxed),
            kernels: Kernels::best(&shape),
            exchange,
            shape,
            dispatching: None,
            combining: None,
            failure: None,
        }
    }

    /// Runs part of a call, whose failure is that of the dispatcher on every rank.
    pub(crate) fn guard<T>(&mut self, body: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        self.exchange.check().and_then(|()| body(self)).map_err(|error| self.fail(error))
    }

    /// The same, for a half that reads or writes a buffer of this size.
    pub(crate) fn half<T>(
        &mut self,
        (operation, bytes): (&str, usize),
        body: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        if !weftlink_tracing::is_on() {
            return self.guard(body);
        }
        let (peer, request) = (-1, (&raw const *self).addr() as u64);
        let (size, caller) = (bytes as u64, weftlink_tracing::trace_label());
        self.trace(|origin| {
            events::TensorBegin { origin, peer, operation, size, request, caller }.record();
        });
        let result = self.guard(body);
        let failed = result.is_err().into();
        self.trace(|origin| {
            events::TensorEnd { origin, peer, operation, request, failed }.record()
        });
        result
    }

    #[cold]
    fn trace(&self, record: impl FnOnce(&weftlink_tracing::Origin)) {
        let shared = self.exchange.communicator().channel().endpoint();
        // SAFETY: the endpoint stays in its place.
        unsafe { shared.with_endpoint(|endpoint| record(endpoint.trace_origin())) }
    }

    /// Tells every rank, and gives the error that this and all later calls report.
    #[cold]
    pub(crate) fn fail(&mut self, error: Error) -> Error {
        if let Some(failure) = &self.failure {
            return failure.clone();
        }
        // A rank that has given up soon drops its window or ends, but neither is the cause.
        let error = match error {
            Error::Mismatch(_) | Error::PeerLost { .. } => {
                self.exchange.check().err().unwrap_or(error)
            }
            _ => error,
        };
        // Only a forked child is refused, and it has nobody to tell.
        let _ = self.exchange.communicator().abort(&error);
        (self.dispatching, self.combining) = (None, None);
        self.failure.insert(error).clone()
    }
}

impl Drop for State {
    fn drop(&mut self) {
        if self.dispatching.is_some() || self.combining.is_some() {
            let reason = "it dropped its dispatcher between the halves of a call".to_owned();
            self.fail(Error::Argument(reason));
        }
    }
}

/// The error of a half that is called when its call is, or is not, `under_way`.
pub(crate) fn out_of_turn(call: &str, under_way: bool) -> Error {
    Error::Argument(match under_way {
        true => format!(
            "a {call} is under way; call its receive half first, or use a second dispatcher"
        ),
        false => format!("no {call} is under way; call its send half first"),
    })
}
