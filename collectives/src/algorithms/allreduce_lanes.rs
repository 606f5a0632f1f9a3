//! Allreduce in two levels with every rank on the network, for large vectors.
//!
//! The ranks of a host reduce round a ring, which leaves each with one part of the host's sum. The
//! ranks that have the same part on different hosts are a *lane*, and each lane does an allreduce of
//! its own, all at once. Then the finished parts go round each host's ring. A host sends under twice
//! the vector, and its ranks share that work. It needs hosts of one size.

use super::allreduce_ring::AllreduceRing;
use super::two_level::{between, within};
use crate::hosts::Hosts;
use crate::plan::{Algorithm, Shape, Steps, Team};

/// With the allreduce of a lane, whose rounds must not depend on the length.
pub(super) struct AllreduceLanes(pub(super) &'static dyn Algorithm);

impl Algorithm for AllreduceLanes {
    fn slice(&self, shape: &Shape<'_>) -> usize {
        self.0.slice(&between(shape)) * shape.hosts.largest()
    }

    fn rounds(&self, shape: &Shape<'_>) -> usize {
        2 * (shape.hosts.largest() - 1) + self.0.rounds(&between(shape))
    }

    fn round(&self, shape: &Shape<'_>, round: usize, steps: &mut dyn Steps) {
        let (ring, lane, hosts) = (within(shape), between(shape), shape.hosts);
        let (hops, crossings) = (ring.ranks - 1, self.0.rounds(&lane));
        if round < hops || round >= hops + crossings {
            let team = &mut Team { steps, rank_of: |place| hosts.rank_at(lane.rank, place) };
            return AllreduceRing.round(
                &ring,
                if round < hops { round } else { round - crossings },
                team,
            );
        }
        let part = shape.output().part(ring.ahead(1), ring.ranks, shape.element);
        let own = Shape {
            input: part.start(),
            output: part.start(),
            len: part.len,
            in_place: true,
            ..lane
        };
        let team = &mut Team { steps, rank_of: |host| hosts.rank_at(host, ring.rank) };
        self.0.round(if hops == 0 { &lane } else { &own }, round - hops, team);
    }

    fn scratch_bytes(&self, shape: &Shape<'_>) -> usize {
        self.0.scratch_bytes(&between(shape))
    }

    fn suits(&self, hosts: &Hosts) -> bool {
        hosts.are_even()
    }
}
