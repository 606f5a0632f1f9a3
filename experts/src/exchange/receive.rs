//! The second half of a call: waiting for the other ranks' blocks, and reading them.

use weftlink_engine::{Error, Request, Result, Status};

use super::wire::kind;
use super::{Exchange, Flight, Notice};
use crate::view::Source;

const SAME_ORDER: &str = "make the same calls in the same order on every rank";

/// The blocks that have reached this rank.
#[derive(Clone, Copy)]
pub(crate) struct Blocks<'a> {
    exchange: &'a Exchange,
    flight: &'a Flight,
    window: Source<'a>,
}

impl<'a> Blocks<'a> {
    pub(crate) fn of(self, rank: usize) -> Source<'a> {
        let Self { exchange, flight, window } = self;
        let (peer, way) = (&exchange.peers[rank], flight.direction as usize);
        let Some(slot) = peer.its_slot else { return Source::of(&peer.inbox[way]) };
        let header = flight.notices[rank].header();
        let offset = flight.slots.offset(slot, flight.direction, header.detail as usize);
        window.part(offset, header.tokens as usize * exchange.widths[way])
    }
}

impl Exchange {
    /// Waits for a rank's message, which has to be of this kind and about this route.
    pub(super) fn take_notice(
        &mut self,
        rank: usize,
        request: Request<Vec<u32>, Status>,
        (kind, route): (u32, u64),
    ) -> Result<Notice> {
        let other_call = || {
            let (theirs, ours) = match kind {
                kind::COMBINE => ("dispatch", "combine"),
                _ => ("combine", "dispatch"),
            };
            self.mismatch(
                rank,
                format_args!("is in a {theirs}, and this in a {ours}; {SAME_ORDER}"),
            )
        };
        let notice = match request.wait() {
            (Ok(status), words) => Notice::parse(words, status.bytes),
            (Err(Error::MessageTooLarge { .. }), _) if kind == kind::COMBINE => {
                return Err(other_call());
            }
            (Err(Error::MessageTooLarge { .. }), _) => None,
            (Err(error), _) => return Err(error),
        };
        let notice = notice.ok_or_else(|| self.malformed(rank))?;
        let header = notice.header();
        if header.kind != kind {
            return Err(other_call());
        } else if header.route != route {
            let what = format!(
                "combines along the route of call {}, and this along that of call {route}; \
                 {SAME_ORDER}",
                header.route
            );
            return Err(self.mismatch(rank, what));
        }
        let known = &mut self.peers[rank].drained;
        *known = [0, 1].map(|way| known[way].max(header.drained[way]));
        Ok(notice)
    }

    /// Waits for every rank's notice, unless that has been done.
    pub(crate) fn wait_for_notices(&mut self, flight: &mut Flight) -> Result<()> {
        for (rank, request) in std::mem::take(&mut flight.notices_in).into_iter().enumerate() {
            let notice = self.take_notice(rank, request, (flight.kind(), flight.route))?;
            let is_inside = notice.header().detail < 2 && notice.tokens() <= flight.slots.capacity;
            if !is_inside {
                return Err(self.malformed(rank));
            }
            flight.notices.push(notice);
        }
        Ok(())
    }

    /// Waits until every block has arrived, and this rank's have left.
    pub(crate) fn wait_for_rows(&mut self, flight: &mut Flight) -> Result<()> {
        self.wait_for_notices(flight)?;
        let way = flight.direction as usize;
        for (rank, request) in flight.rows_in.drain(..) {
            let (status, mut inbox) = request.wait();
            inbox.truncate(status?.bytes);
            self.peers[rank].inbox[way] = inbox;
        }
        for (rank, (peer, notice)) in self.peers.iter().zip(&flight.notices).enumerate() {
            let bytes = notice.tokens() * self.widths[way];
            if peer.its_slot.is_none() && peer.inbox[way].len() != bytes {
                return Err(self.malformed(rank));
            }
        }
        for (rank, request) in flight.rows_out.drain(..) {
            let (result, outbox) = request.wait();
            result?;
            self.peers[rank].outbox[way] = outbox;
        }
        flight.notices_out.drain(..).try_for_each(|request| request.wait().0)
    }

    /// Lends the blocks that have been waited for. `read` runs under the endpoint's lock, so it
    /// only computes.
    pub(crate) fn read(&self, flight: &Flight, read: impl FnOnce(Blocks<'_>)) -> Result<()> {
        // SAFETY: `read` only computes. The window lends the bytes for that long, and this process
        // writes them only under the lock that is then held.
        unsafe {
            let lend = |all| read(Blocks { exchange: self, flight, window: Source::from_raw(all) });
            flight.slots.window.get_in_place(lend)
        }
    }

    /// Ends a call, whose blocks may now be written over.
    pub(crate) fn finish(&mut self, flight: Flight) {
        self.drained[flight.direction as usize] += 1;
    }
}
