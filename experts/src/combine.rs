//! The halves of a combine. Each rank adds up its own experts' results for a token, so that one row
//! goes back, and the token's rank adds those rows in the order of the ranks.

use smallvec::SmallVec;
use weftlink_engine::{Error, Result};

use crate::buffers::resize;
use crate::dispatch::ReceiveScratch;
use crate::exchange::{Blocks, Expected};
use crate::kernels::Term;
use crate::route::{Arrivals, Stop};
use crate::shape::Shape;
use crate::state::{State, out_of_turn};
use crate::view::{Source, Target};
use crate::{Input, Output, Route};

/// So many are added up between two chances for other threads to take the endpoint's lock.
const TOKENS_AT_ONCE: usize = 64;

type Terms<'a> = SmallVec<[Term<'a>; 16]>;

/// This rank's share of the result of the token at a place in some rank's parcel.
fn terms<'a>(
    arrivals: &Arrivals,
    (results, width): (Source<'a>, usize),
    Stop { rank, index }: Stop,
) -> Terms<'a> {
    let term = |&row| Term { row: results.row(row, width), weight: arrivals.origins[row].weight };
    arrivals.rows[rank].get(index).iter().map(term).collect()
}

impl State {
    /// Gives the results on the host. If the caller `keeps` those until the receive half, the
    /// shares of this rank's own tokens are made only then, and stay in the cache.
    pub(crate) fn send_results<'a, T>(
        &mut self,
        (route, results): (&Route, Input<'a, T>),
        scratch: &'a mut Vec<u8>,
        keeps: bool,
    ) -> Result<Source<'a>> {
        let Self { id, shape, kernels, exchange, combining, .. } = self;
        if combining.is_some() {
            return Err(out_of_turn("combine", true));
        } else if route.0.dispatcher != *id {
            let message = "the route is another dispatcher's; combine with the one that made it";
            return Err(Error::Argument(message.to_owned()));
        }
        let (elements, width) = ((shape.hidden, shape.element.size()), shape.row_bytes());
        Shape::check_room(("the buffer of results", results.bytes()), route.rows(), elements)?;
        let results = results.on_host(route.rows() * width, scratch)?;

        let (parcels, arrivals) = (&route.0.departures.parcels, &route.0.arrivals);
        let mut flight = exchange.begin(Some(route.0.call));
        exchange.expect(&mut flight, |rank| Expected {
            tokens: parcels[rank].tokens.len(),
            entries: 0,
        })?;
        for rank in exchange.turns() {
            let tokens = arrivals.rows[rank].len();
            let add = |mut block: Target<'_>| {
                for index in 0..tokens {
                    let terms = terms(arrivals, (results, width), Stop { rank, index });
                    kernels.sum(&terms, block.row(index, width));
                }
            };
            let add = (!keeps || rank != shape.rank).then_some(add);
            exchange.send(&mut flight, (rank, tokens, &[]), add)?;
        }
        *combining = Some((flight, route.clone()));
        // Sends may be waiting for a poll, and the caller is about to compute.
        exchange.check().map(|()| results)
    }

    /// `kept` is what the send half gave, if it is kept.
    pub(crate) fn receive_results<T>(
        &mut self,
        output: Output<'_, T>,
        scratch: &mut ReceiveScratch,
        kept: Option<Source<'_>>,
    ) -> Result<()> {
        let Self { shape, kernels, exchange, combining, .. } = self;
        let (mut flight, route) = combining.take().ok_or_else(|| out_of_turn("combine", false))?;
        let (elements, width) = ((shape.hidden, shape.element.size()), shape.row_bytes());
        Shape::check_room(("the output", output.bytes()), route.tokens(), elements)?;
        exchange.wait_for_rows(&mut flight)?;
        let (departures, arrivals) = (&route.0.departures, &route.0.arrivals);
        let is_off =
            |rank: &usize| flight.notices[*rank].tokens() != departures.parcels[*rank].tokens.len();
        if let Some(rank) = (0..shape.ranks()).find(is_off) {
            return Err(exchange.malformed(rank));
        }

        let ReceiveScratch { output: copy, row: own_share, .. } = scratch;
        resize(own_share, width)?;
        let is_kept = |stop: &Stop| kept.is_some() && stop.rank == shape.rank;
        let mut add_up = |token, blocks: Blocks<'_>, sum: Target<'_>| {
            let stops = departures.stops.get(token);
            if let Some((results, &stop)) = kept.zip(stops.iter().find(|stop| is_kept(stop))) {
                kernels.sum(&terms(arrivals, (results, width), stop), Target::of(own_share));
            }
            let share = |stop: &Stop| match is_kept(stop) {
                true => Source::of(own_share),
                false => blocks.of(stop.rank).row(stop.index, width),
            };
            let term = |stop| Term { row: share(stop), weight: 1.0 };
            kernels.sum(&Terms::from_iter(stops.iter().map(term)), sum);
        };
        output.fill(route.tokens() * width, copy, |mut output| {
            (0..route.tokens()).step_by(TOKENS_AT_ONCE).try_for_each(|first| {
                exchange.read(&flight, |blocks| {
                    for token in first..route.tokens().min(first + TOKENS_AT_ONCE) {
                        add_up(token, blocks, output.row(token, width));
                    }
                })
            })
        })?;
        exchange.finish(flight);
        Ok(())
    }
}
