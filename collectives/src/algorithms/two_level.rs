//! A broadcast, reduce, allreduce or barrier in two levels, for small messages.
//!
//! Each host has a *leader*: the root on its own host, and elsewhere the first rank. The ranks of a
//! host reduce to their leader over shared memory, the leaders alone use the network, and each
//! broadcasts on its host. That leaves the fewest messages on the slow path, wherever the ranks are.

use crate::plan::{Algorithm, Shape, Steps, Team};

pub(super) struct TwoLevel {
    /// The reduce to each leader.
    pub(super) collect: Option<&'static dyn Algorithm>,
    pub(super) between: &'static dyn Algorithm,
    /// The broadcast from each leader.
    pub(super) spread: Option<&'static dyn Algorithm>,
}

fn leader_place(shape: &Shape<'_>, host: usize) -> usize {
    if shape.hosts.host_of(shape.root) == host { shape.hosts.place_of(shape.root) } else { 0 }
}

/// The shape among the ranks of this one's host, with the leader as the root.
pub(super) fn within<'a>(shape: &Shape<'a>) -> Shape<'a> {
    let (hosts, host) = (shape.hosts, shape.hosts.host_of(shape.rank));
    let root = leader_place(shape, host);
    Shape { rank: hosts.place_of(shape.rank), ranks: hosts.size_of(host), root, ..*shape }
}

/// The shape among the hosts.
pub(super) fn between<'a>(shape: &Shape<'a>) -> Shape<'a> {
    let hosts = shape.hosts;
    let (rank, root) = (hosts.host_of(shape.rank), hosts.host_of(shape.root));
    Shape { rank, ranks: hosts.count(), root, ..*shape }
}

impl TwoLevel {
    /// The rounds of each phase. Smaller hosts wait for the largest.
    fn phases(&self, shape: &Shape<'_>) -> [usize; 3] {
        let largest = Shape { ranks: shape.hosts.largest(), ..within(shape) };
        let local = |phase: Option<&dyn Algorithm>| phase.map_or(0, |it| it.rounds(&largest));
        [local(self.collect), self.between.rounds(&between(shape)), local(self.spread)]
    }
}

impl Algorithm for TwoLevel {
    fn rounds(&self, shape: &Shape<'_>) -> usize {
        self.phases(shape).iter().sum()
    }

    fn round(&self, shape: &Shape<'_>, round: usize, steps: &mut dyn Steps) {
        let [collects, crossings, _] = self.phases(shape);
        // In a reduce, only the root has an output.
        let has_output = self.spread.is_some() || shape.rank == shape.root;
        let held = if has_output { shape.output() } else { shape.slots(0, 1) }.start();
        let rest = Shape { scratch: shape.scratch + shape.len, ..*shape };
        let (local, hosts) = (Shape { output: held, ..within(&rest) }, shape.hosts);

        let (phase, round) = match round.checked_sub(collects) {
            None => (self.collect, round),
            Some(round) if round >= crossings => (self.spread, round - crossings),
            Some(_) if local.rank != local.root => return,
            Some(round) => {
                let rank_of = |host| hosts.rank_at(host, leader_place(shape, host));
                let leaders = Shape { input: held, in_place: true, ..between(&rest) };
                return self.between.round(&leaders, round, &mut Team { steps, rank_of });
            }
        };
        if let Some(phase) = phase.filter(|phase| round < phase.rounds(&local)) {
            let rank_of = |place| hosts.rank_at(hosts.host_of(shape.rank), place);
            phase.round(&local, round, &mut Team { steps, rank_of });
        }
    }

    fn scratch_bytes(&self, shape: &Shape<'_>) -> usize {
        let largest = Shape { ranks: shape.hosts.largest(), ..within(shape) };
        let most = |collect: &dyn Algorithm| {
            collect.scratch_bytes(&largest).max(self.between.scratch_bytes(&between(shape)))
        };
        self.collect.map_or(0, |collect| shape.len + most(collect))
    }
}
