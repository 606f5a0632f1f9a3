//! The calls, on typed buffers.

use std::fmt::Display;
use std::marker::PhantomData;
use std::ops::Range;

use weftlink_engine::{Error, Result};

use crate::dispatch::{ReceiveScratch, SendScratch};
use crate::state::State;
use crate::{Batch, Input, Output, Route};

/// Takes tokens to the ranks of their experts, and brings the results back. A
/// [`Config`](crate::Config) makes one.
///
/// Every rank starts the same dispatches and combines in the same order. Each is one call, or a
/// send half and a receive half with any work between them. One dispatch and one combine may be
/// under way at once. No call uses a buffer after it has returned, and one that it writes may be
/// longer than it needs.
///
/// # Errors
/// Any error fails the dispatcher for good, on every rank, so that none is left waiting. The
/// communicator that it was made from still works.
///
/// | Error | Cause |
/// | --- | --- |
/// | [`Error::Argument`], [`Error::Length`] | This rank's input, or a half that is out of turn |
/// | [`Error::Abandoned`] | Another rank's error, which it shows |
/// | [`Error::Mismatch`] | The ranks made different calls |
/// | [`Error::PeerLost`], [`Error::Timeout`], [`Error::System`] | As in a collective |
pub struct Dispatcher<T> {
    state: State,
    sending: SendScratch,
    receiving: ReceiveScratch,
    results: Vec<u8>,
    element: PhantomData<T>,
}

impl<T> Dispatcher<T> {
    pub(crate) fn new(state: State) -> Self {
        let (sending, receiving, results) = Default::default();
        Self { state, sending, receiving, results, element: PhantomData }
    }

    /// The experts that this rank has.
    pub fn local_experts(&self) -> Range<usize> {
        self.state.shape.experts_of(self.state.shape.rank)
    }

    /// How many scales a quantised row has, or 0 without quantisation.
    pub fn scales_per_row(&self) -> usize {
        self.state.shape.scales_per_row()
    }

    /// Sends a batch to its experts, and fills the start of `rows` with a row for each choice of
    /// one of this rank's. Quantised tokens are restored.
    ///
    /// `top_k` rows for each token in the job are always enough. To allocate no more than is
    /// needed, use the halves and [`incoming_rows`](Self::incoming_rows).
    pub fn dispatch<'a>(
        &mut self,
        batch: Batch<'_, T>,
        rows: impl Into<Output<'a, T>>,
    ) -> Result<Route>
    where
        T: 'a,
    {
        let (Self { state, sending, receiving, .. }, rows) = (self, rows.into());
        let kept = state.half(("dispatch send", batch.tokens.bytes()), |state| {
            state.send_tokens(batch, sending, true)
        })?;
        state.half(("dispatch receive", rows.bytes()), |state| {
            state.receive_tokens(rows, receiving, Some(kept))
        })
    }

    /// The send half of a [`dispatch`](Self::dispatch). In the throughput mode it waits for every
    /// rank's counts, and in the low-latency mode for nothing.
    pub fn dispatch_send(&mut self, batch: Batch<'_, T>) -> Result<()> {
        self.state.half(("dispatch send", batch.tokens.bytes()), |state| {
            state.send_tokens(batch, &mut self.sending, false).map(drop)
        })
    }

    /// Waits to learn how many rows the dispatch that is under way has for this rank.
    pub fn incoming_rows(&mut self) -> Result<usize> {
        self.state.guard(State::count_rows)
    }

    /// The receive half of a [`dispatch`](Self::dispatch).
    pub fn dispatch_receive<'a>(&mut self, rows: impl Into<Output<'a, T>>) -> Result<Route>
    where
        T: 'a,
    {
        let rows = rows.into();
        self.state.half(("dispatch receive", rows.bytes()), |state| {
            state.receive_tokens(rows, &mut self.receiving, None)
        })
    }

    /// The same, for experts that compute in 8 bits. Each row has `hidden` values, and
    /// [`scales_per_row`](Self::scales_per_row) scales.
    pub fn dispatch_receive_quantised<'a>(
        &mut self,
        values: impl Into<Output<'a, u8>>,
        scales: impl Into<Output<'a, f32>>,
    ) -> Result<Route> {
        let (values, scales) = (values.into(), scales.into());
        self.state.half(("dispatch receive", values.bytes()), |state| {
            state.receive_quantised((values, scales), &mut self.receiving)
        })
    }

    /// Takes the experts' `results`, a row for each that a dispatch gave, and fills the start of
    /// `output` with each of this rank's tokens' weighted sum. That of a masked token is zeros.
    ///
    /// Each rank adds its share of a token's sum in `f32`, in the order of the choices, and rounds
    /// it to `T`. The shares are added in `f32` in the order of the ranks, and rounded again. So the
    /// bits are the same on every run, in each mode and on any backend.
    pub fn combine<'a>(
        &mut self,
        route: &Route,
        results: impl Into<Input<'a, T>>,
        output: impl Into<Output<'a, T>>,
    ) -> Result<()>
    where
        T: 'a,
    {
        let Self { state, results: scratch, receiving, .. } = self;
        let (results, output) = (results.into(), output.into());
        let kept = state.half(("combine send", results.bytes()), |state| {
            state.send_results((route, results), scratch, true)
        })?;
        state.half(("combine receive", output.bytes()), |state| {
            state.receive_results(output, receiving, Some(kept))
        })
    }

    /// The send half of a [`combine`](Self::combine). It waits for nothing.
    pub fn combine_send<'a>(
        &mut self,
        route: &Route,
        results: impl Into<Input<'a, T>>,
    ) -> Result<()>
    where
        T: 'a,
    {
        let results = results.into();
        self.state.half(("combine send", results.bytes()), |state| {
            state.send_results((route, results), &mut self.results, false).map(drop)
        })
    }

    /// The receive half of a [`combine`](Self::combine).
    pub fn combine_receive<'a>(&mut self, output: impl Into<Output<'a, T>>) -> Result<()>
    where
        T: 'a,
    {
        let output = output.into();
        self.state.half(("combine receive", output.bytes()), |state| {
            state.receive_results(output, &mut self.receiving, None)
        })
    }

    /// Makes progress without waiting, and says whether no receive half would now have to wait.
    /// Between hosts, rows move only while their ranks are in this or some other Weftlink call.
    pub fn is_ready(&mut self) -> Result<bool> {
        self.state.guard(|State { dispatching, combining, .. }| {
            Ok(dispatching.as_mut().is_none_or(|(flight, _)| flight.has_landed())
                && combining.as_mut().is_none_or(|(flight, _)| flight.has_landed()))
        })
    }

    /// Fails the dispatcher on every rank, for one that cannot make its next call. The others get
    /// [`Error::Abandoned`], which shows the `reason`.
    pub fn abort(&mut self, reason: impl Display) {
        self.state.fail(Error::Argument(format!("the dispatcher was aborted: {reason}")));
    }
}

impl<T> std::fmt::Debug for Dispatcher<T> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = formatter.debug_struct("Dispatcher");
        fields.field("local_experts", &self.local_experts()).field("mode", &self.state.shape.mode);
        fields.finish_non_exhaustive()
    }
}
