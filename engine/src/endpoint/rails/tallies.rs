//! What the counters and the trace want to know of the rails.

use super::{Rails, Route};
use crate::endpoint::counters::RailTally;
use crate::endpoint::peer::Path;

impl Rails {
    pub(in crate::endpoint) fn tally(&mut self, rail: usize) -> &mut RailTally {
        &mut self.rails[rail].tally
    }

    /// Each rail's counts, whether it is in use, and how many of its packets are unacknowledged.
    pub(in crate::endpoint) fn tallies(&self) -> impl Iterator<Item = (&RailTally, bool, usize)> {
        self.rails.iter().enumerate().map(|(index, rail)| {
            let is_up = rail.link.as_ref().is_some_and(|link| link.is_confirmed);
            (&rail.tally, is_up, self.sent.count_on(index))
        })
    }

    pub(in crate::endpoint) fn number_of(&self, path: Path) -> Option<usize> {
        self.links().find(|(_, link)| link.path.name == path.name).map(|(rail, _)| rail)
    }

    /// The lane and the rail that a message would be offered to first.
    pub(in crate::endpoint) fn first_choice(&self, route: Route) -> Option<(usize, usize)> {
        let lead = |rail: &usize| self.rails[*rail].lead_ns;
        let rails = self.confirmed().map(|(rail, _)| rail);
        self.place_of(match route {
            Route::Main => self.main?,
            Route::Any => rails.min_by(|a, b| lead(a).total_cmp(&lead(b)))?,
        })
    }

    /// The lane and the rail of the message that was just sent.
    pub(in crate::endpoint) fn last_used(&self) -> Option<(usize, usize)> {
        self.place_of(self.sent.rail_of_last()?)
    }

    fn place_of(&self, rail: usize) -> Option<(usize, usize)> {
        Some((self.rails[rail].tally.lane?, rail))
    }
}
