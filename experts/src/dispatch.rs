//! The halves of a dispatch. A token crosses once to each rank, which copies it for each expert.

use std::sync::Arc;

use weftlink_engine::{Error, Result};

use crate::buffers::resize;
use crate::exchange::Expected;
use crate::route::{Arrivals, Departures, Journey};
use crate::shape::Shape;
use crate::state::{State, out_of_turn};
use crate::view::{Source, Target};
use crate::{Batch, Mode, Output, Route};

/// Buffers that a send half keeps for the next.
#[derive(Default)]
pub(crate) struct SendScratch {
    tokens: Vec<u8>,
    choices: Vec<u8>,
    weights: Vec<u8>,
    quantised: Vec<u8>,
}

/// Buffers that a receive half keeps for the next.
#[derive(Default)]
pub(crate) struct ReceiveScratch {
    pub(crate) output: Vec<u8>,
    pub(crate) row: Vec<u8>,
    scales: Vec<u8>,
}

/// How many tokens a batch has.
fn count_tokens<T>(shape: &Shape, batch: &Batch<'_, T>) -> Result<usize> {
    let Shape { hidden, top_k, max_tokens, .. } = *shape;
    let [choices, weights] = [batch.choices.bytes(), batch.weights.bytes()].map(|bytes| bytes / 4);
    let (tokens, elements) = (choices / top_k, batch.tokens.bytes() / shape.element.size());
    if choices != tokens * top_k
        || weights != choices
        || Some(elements) != tokens.checked_mul(hidden)
    {
        return Err(Error::Length(format!(
            "the batch has {elements} elements, {choices} choices and {weights} weights, but each \
             token needs {hidden} elements, {top_k} choices and {top_k} weights"
        )));
    } else if tokens > max_tokens {
        return Err(Error::Argument(format!(
            "the batch has {tokens} tokens, but max_tokens is {max_tokens}; raise that, or split \
             the batch"
        )));
    }
    Ok(tokens)
}

impl State {
    /// Gives all the batch's tokens as they travel. If the caller `keeps` those until the receive
    /// half, this rank's own need no copy.
    pub(crate) fn send_tokens<'a, T>(
        &mut self,
        batch: Batch<'a, T>,
        scratch: &'a mut SendScratch,
        keeps: bool,
    ) -> Result<Source<'a>> {
        let Self { shape, kernels, exchange, dispatching, .. } = self;
        if dispatching.is_some() {
            return Err(out_of_turn("dispatch", true));
        }
        let count = count_tokens(shape, &batch)?;
        let choices = batch.choices.on_host(batch.choices.bytes(), &mut scratch.choices)?;
        let weights = batch.weights.on_host(batch.weights.bytes(), &mut scratch.weights)?;
        let departures = Departures::new(shape, choices, weights)?;

        let (mut flight, width) = (exchange.begin(None), shape.encoded_bytes());
        if shape.mode == Mode::Throughput {
            let expected = exchange.swap_counts(&mut flight, &departures.parcels)?;
            let is_excessive = |it: &Expected| it.entries > it.tokens * shape.top_k;
            if let Some(rank) = expected.iter().position(is_excessive) {
                return Err(exchange.malformed(rank));
            }
            exchange.expect(&mut flight, |rank| expected[rank])?;
        } else {
            let (tokens, entries) = (shape.max_tokens, shape.max_tokens * shape.top_k);
            exchange.expect(&mut flight, |_| Expected { tokens, entries })?;
        }

        let mut tokens = batch.tokens.on_host(batch.tokens.bytes(), &mut scratch.tokens)?;
        if let Some(quantiser) = kernels.quantiser {
            resize(&mut scratch.quantised, count * width)?;
            let mut quantised = Target::of(&mut scratch.quantised);
            for token in (0..count).filter(|&token| !departures.stops.get(token).is_empty()) {
                quantiser
                    .quantise(tokens.row(token, shape.row_bytes()), quantised.row(token, width));
            }
            tokens = Source::of(&scratch.quantised);
        }
        for rank in exchange.turns() {
            let parcel = &departures.parcels[rank];
            let pack = |mut block: Target<'_>| {
                for (index, &token) in parcel.tokens.iter().enumerate() {
                    kernels.spread(tokens.row(token as usize, width), &mut block, &[index]);
                }
            };
            let pack = (!keeps || rank != shape.rank).then_some(pack);
            exchange.send(&mut flight, (rank, parcel.tokens.len(), &parcel.entries), pack)?;
        }
        *dispatching = Some((flight, departures));
        // Sends may be waiting for a poll, and the caller is about to compute.
        exchange.check().map(|()| tokens)
    }

    pub(crate) fn count_rows(&mut self) -> Result<usize> {
        let (flight, _) =
            self.dispatching.as_mut().ok_or_else(|| out_of_turn("dispatch", false))?;
        self.exchange.wait_for_notices(flight)?;
        Ok(flight.notices.iter().map(|notice| notice.entries().len()).sum())
    }

    /// Writes the tokens in the caller's own type. `kept` is what the send half gave, if it is kept.
    pub(crate) fn receive_tokens<T>(
        &mut self,
        rows: Output<'_, T>,
        scratch: &mut ReceiveScratch,
        kept: Option<Source<'_>>,
    ) -> Result<Route> {
        let (count, kernels, width) = (self.count_rows()?, self.kernels, self.shape.row_bytes());
        let elements = (self.shape.hidden, self.shape.element.size());
        Shape::check_room(("the buffer for rows", rows.bytes()), count, elements)?;
        let ReceiveScratch { output, row: restored, .. } = scratch;
        resize(restored, width)?;
        rows.fill(count * width, output, |mut rows| {
            self.deliver(kept, |token, places| match kernels.quantiser {
                None => kernels.spread(token, &mut rows, places),
                Some(quantiser) => {
                    quantiser.restore(token, Target::of(restored));
                    kernels.spread(Source::of(restored), &mut rows, places);
                }
            })
        })
    }

    /// Writes the tokens as they have travelled.
    pub(crate) fn receive_quantised(
        &mut self,
        (values, scales): (Output<'_, u8>, Output<'_, f32>),
        scratch: &mut ReceiveScratch,
    ) -> Result<Route> {
        let (kernels, hidden, groups) =
            (self.kernels, self.shape.hidden, self.shape.scales_per_row());
        if kernels.quantiser.is_none() {
            let message =
                "the tokens are not quantised; configure that, or receive them as they are";
            return Err(Error::Argument(message.to_owned()));
        }
        let (count, scale_bytes) = (self.count_rows()?, groups * size_of::<f32>());
        Shape::check_room(("the buffer for values", values.bytes()), count, (hidden, 1))?;
        Shape::check_room(("the buffer for scales", scales.bytes()), count, (groups, 4))?;
        values.fill(count * hidden, &mut scratch.output, |mut values| {
            scales.fill(count * scale_bytes, &mut scratch.scales, |mut scales| {
                self.deliver(None, |token, places| {
                    kernels.spread(token.part(0, hidden), &mut values, places);
                    kernels.spread(token.part(hidden, scale_bytes), &mut scales, places);
                })
            })
        })
    }

    /// Ends the dispatch, showing `place` each token that has arrived, and its rows.
    fn deliver(
        &mut self,
        kept: Option<Source<'_>>,
        mut place: impl FnMut(Source<'_>, &[usize]),
    ) -> Result<Route> {
        let Self { id, shape, exchange, dispatching, .. } = self;
        let (mut flight, departures) =
            dispatching.take().ok_or_else(|| out_of_turn("dispatch", false))?;
        exchange.wait_for_rows(&mut flight)?;
        let arrivals =
            Arrivals::new(shape, &flight.notices).map_err(|rank| exchange.malformed(rank))?;
        let width = shape.encoded_bytes();
        for (rank, rows) in arrivals.rows.iter().enumerate().filter(|(_, rows)| rows.len() > 0) {
            if let Some(tokens) = kept.filter(|_| rank == shape.rank) {
                for (index, &token) in departures.parcels[rank].tokens.iter().enumerate() {
                    place(tokens.row(token as usize, width), rows.get(index));
                }
                continue;
            }
            exchange.read(&flight, |blocks| {
                let block = blocks.of(rank);
                (0..rows.len()).for_each(|index| place(block.row(index, width), rows.get(index)));
            })?;
        }
        let call = flight.call;
        exchange.finish(flight);
        Ok(Route(Arc::new(Journey { dispatcher: *id, call, departures, arrivals })))
    }
}
