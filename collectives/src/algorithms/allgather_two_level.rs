//! Allgather in two levels, for small blocks on hosts of many ranks.
//!
//! Each host's first rank gathers its host's blocks, the first ranks exchange those by
//! dissemination, and each broadcasts the whole on its host. A block enters each host once, in
//! place of once for every rank there. It needs hosts of one size, with consecutive ranks.

use super::allgather_dissemination::AllgatherDissemination;
use super::gather_flat::GatherFlat;
use super::{BROADCAST_BINOMIAL, two_level};
use crate::hosts::Hosts;
use crate::plan::{Algorithm, Shape, Steps, Team};

pub(super) struct AllgatherTwoLevel;

impl Algorithm for AllgatherTwoLevel {
    fn slice(&self, _: &Shape<'_>) -> usize {
        usize::MAX
    }

    fn rounds(&self, shape: &Shape<'_>) -> usize {
        let (within, between) = (two_level::within(shape), two_level::between(shape));
        GatherFlat.rounds(&within)
            + AllgatherDissemination.rounds(&between)
            + BROADCAST_BINOMIAL.rounds(&within)
    }

    fn round(&self, shape: &Shape<'_>, round: usize, steps: &mut dyn Steps) {
        let (within, between) = (two_level::within(shape), two_level::between(shape));
        let (gathers, exchanges) =
            (GatherFlat.rounds(&within), AllgatherDissemination.rounds(&between));
        let (first, len) = (shape.rank - within.rank, within.ranks * shape.len);
        let of_host = shape.output.span(first * shape.len, len).start();
        if round < gathers {
            let team = &mut Team { steps, rank_of: |place| first + place };
            GatherFlat.round(&Shape { output: of_host, ..within }, round, team);
        } else if round >= gathers + exchanges {
            let team = &mut Team { steps, rank_of: |place| first + place };
            let all = Shape { len: shape.ranks * shape.len, ..within };
            BROADCAST_BINOMIAL.round(&all, round - gathers - exchanges, team);
        } else if within.rank == 0 {
            let team = &mut Team { steps, rank_of: |host| host * within.ranks };
            let hosts = Shape { input: of_host, len, whole: len, ..between };
            AllgatherDissemination.round(&hosts, round - gathers, team);
        }
    }

    fn suits(&self, hosts: &Hosts) -> bool {
        hosts.are_even() && hosts.are_consecutive()
    }
}
