//! What the engine asks about a communicator's collectives, for errors and flight records.

use weftlink_engine::{Endpoint, Error, History, PastCall};

use super::mismatch::NOTICE;
use crate::group::Group;
use crate::reshard::Stamp;
use crate::{Call, Kind};

impl Call {
    /// Whether it cannot end at `rank` before `other` has called it.
    fn needs(&self, rank: usize, other: usize) -> bool {
        match self.kind {
            Kind::Barrier => true,
            kind if self.count == 0 || kind.is_varying() => false,
            Kind::Broadcast | Kind::Scatter => other == self.root,
            Kind::Reduce | Kind::Gather => rank == self.root,
            Kind::Scan | Kind::ExclusiveScan => other < rank,
            _ => true,
        }
    }
}

impl Group {
    /// The call that has this fingerprint, in words. Of a conversion that this rank has not made,
    /// it can only tell how it differs from an `other`.
    pub(super) fn describe(
        &self,
        endpoint: &Endpoint,
        stamp: Option<u64>,
        other: Option<u64>,
    ) -> String {
        let words = stamp.and_then(|stamp| {
            let known = self.ledger(endpoint).conversions.get(Stamp(stamp));
            (Call::from_fingerprint(stamp).map(|call| call.to_string()))
                .or_else(|| known.map(|known| known.conversion().to_string()))
                .or_else(|| Stamp(stamp).describe(other.map(Stamp)))
        });
        words.unwrap_or_else(|| "something else".to_owned())
    }

    fn has_ended_with(&self, endpoint: &Endpoint, number: u64, other: usize) -> bool {
        let calls = &self.ledger(endpoint).calls;
        let call = calls.stamp_of(number).and_then(Call::from_fingerprint);
        calls.has_ended(number) && call.is_some_and(|call| call.needs(self.rank, other))
    }

    /// The last collective, if it has ended here without a word from some member.
    pub(crate) fn unconfirmed(&self, endpoint: &Endpoint) -> Option<u64> {
        let last = self.count(endpoint).checked_sub(1)?;
        let mut others = (0..self.peers.len()).filter(|&other| other != self.rank);
        others.any(|other| !self.has_ended_with(endpoint, last, other)).then_some(last)
    }
}

impl History for Group {
    fn count(&self, endpoint: &Endpoint) -> u64 {
        self.ledger(endpoint).calls.made
    }

    fn call(&self, endpoint: &Endpoint, number: u64) -> PastCall {
        let calls = &self.ledger(endpoint).calls;
        let call = calls.stamp_of(number).map(|it| (it, self.describe(endpoint, Some(it), None)));
        PastCall { call, has_ended: calls.has_ended(number) }
    }

    fn last_with(&self, endpoint: &Endpoint, rank: usize) -> Option<u64> {
        let calls = &self.ledger(endpoint).calls;
        let mut remembered = (0..calls.made).rev().take_while(|&it| calls.stamp_of(it).is_some());
        remembered.find(|&number| self.has_ended_with(endpoint, number, rank))
    }

    fn oldest_unfinished(&self, endpoint: &Endpoint) -> Option<u64> {
        self.ledger(endpoint).calls.oldest_unfinished()
    }

    fn find_mismatch(&self, endpoint: &Endpoint) -> Option<(u64, Error)> {
        let calls = &self.ledger(endpoint).calls;
        endpoint.waiting(self.context).find_map(|stray| {
            let (number, is_notice) = (stray.tag & !NOTICE, stray.tag & NOTICE != 0);
            let own = calls.stamp_of(number);
            let is_left_over = !is_notice && number < calls.made && calls.has_ended(number);
            (is_left_over || own.is_some_and(|own| own != stray.stamp))
                .then(|| (number, self.mismatch(endpoint, (own, stray), false)))
        })
    }
}
