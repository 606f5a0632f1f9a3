//! Picks an algorithm, from nothing but what every rank knows.

use weftlink_transport::CostLine;

use crate::Collective;
use crate::algorithms::Choice;

/// The most that an algorithm for small messages may gather in scratch memory.
const MAX_SMALL_BYTES: usize = 1 << 20;
/// How long it takes to reduce a byte, beyond receiving it, in nanoseconds.
const REDUCE_NS_PER_BYTE: f64 = 0.02;
/// What each further message of a round costs, as a share of the latency.
const MESSAGE_GAP: f64 = 0.5;

/// The slowest path between any two ranks. All ranks must be given the same one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fabric {
    /// The cost of a message.
    pub cost: CostLine,
    /// Some ranks share a core, so that a message may wait for its receiver's turn.
    pub crowded: bool,
}

/// The sizes from which each collective uses its algorithm for large messages.
#[derive(Debug)]
pub(crate) struct Chooser {
    broadcast: usize,
    allreduce: usize,
    reduce_scatter: usize,
    allgather: usize,
    alltoall: usize,
    /// How much a pipelined algorithm sends at a time.
    pub(crate) segment: usize,
}

impl Chooser {
    pub(crate) fn new(fabric: Fabric, ranks: usize) -> Self {
        const SWITCH_NS: f64 = 3_000.0;
        let latency = fabric.cost.fixed_ns + if fabric.crowded { SWITCH_NS } else { 0.0 };
        let byte = 1.0 / fabric.cost.bytes_per_ns;
        let reduced = byte + REDUCE_NS_PER_BYTE;
        let (n, doublings) = (ranks as f64, f64::from(ranks.next_power_of_two().ilog2()));
        let share = (n - 1.0) / n;

        // Each algorithm costs so many latencies, and so many nanoseconds per byte of the call.
        let crossing = |small: (f64, f64), large: (f64, f64)| {
            if small.1 <= large.1 {
                usize::MAX
            } else {
                ((large.0 - small.0) * latency / (small.1 - large.1)) as usize
            }
        };
        let swaps = f64::from(ranks.ilog2()) + if ranks.is_power_of_two() { 0.0 } else { 2.0 };
        let allreduce =
            crossing((swaps, swaps * reduced), (2.0 * (n - 1.0), share * (byte + reduced)));
        let broadcast =
            crossing((doublings, doublings * byte), (doublings + n - 1.0, 2.0 * share * byte));
        // The small forms copy each block in and out of scratch memory, at about a quarter the cost.
        let copy = byte / 4.0;
        let reduce_scatter = crossing(
            (doublings, (n - 1.0) * reduced + (n + 1.0) * copy),
            (n - 1.0, (n - 1.0) * reduced),
        );
        let alltoall = crossing(
            (doublings, doublings * n * (byte / 2.0 + copy) + 2.0 * n * copy),
            (1.0 + (n - 2.0) * MESSAGE_GAP, (n - 1.0) * byte),
        );
        // Long enough that the wait between two rounds is a small part of each.
        let segment = ((32.0 * fabric.cost.fixed_ns / byte) as usize)
            .clamp(128 << 10, 1 << 20)
            .next_power_of_two();
        Self {
            broadcast,
            allreduce: allreduce.min(MAX_SMALL_BYTES),
            reduce_scatter: reduce_scatter.min(MAX_SMALL_BYTES / ranks),
            // Both send the same bytes. The ring takes more rounds, but sends from the cache.
            allgather: segment.min(MAX_SMALL_BYTES / ranks),
            alltoall: alltoall.min(MAX_SMALL_BYTES / ranks),
            segment,
        }
    }

    /// `len` is the bytes of the vector, or of one block.
    #[inline(always)]
    pub(crate) fn choose(&self, collective: Collective, len: usize) -> Choice {
        use Choice::*;
        let (large_from, small, large) = match collective {
            Collective::Barrier => return BarrierDissemination,
            Collective::Broadcast { .. } => (self.broadcast, BroadcastBinomial, BroadcastScatter),
            Collective::Allreduce(..) => (self.allreduce, AllreduceDoubling, AllreduceRing),
            Collective::ReduceScatter(..) => {
                (self.reduce_scatter, ReduceScatterHalving, ReduceScatterPairwise)
            }
            Collective::Allgather => (self.allgather, AllgatherDissemination, AllgatherRing),
            Collective::Alltoall => (self.alltoall, AlltoallBruck, AlltoallPairwise),
        };
        if len < large_from { small } else { large }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DataType, Op};

    /// The tests on real processes rely on this to reach every algorithm.
    #[test]
    fn eight_ranks_use_one_algorithm_at_8_bytes_and_another_at_2_mib() {
        let collectives = [
            Collective::Broadcast { root: 0 },
            Collective::Allreduce(DataType::F32, Op::Sum),
            Collective::ReduceScatter(DataType::F32, Op::Sum),
            Collective::Allgather,
            Collective::Alltoall,
        ];
        for (fixed_ns, bytes_per_ns, crowded) in
            [(200.0, 20.0, false), (200.0, 20.0, true), (4400.0, 6.5, true)]
        {
            let chooser =
                Chooser::new(Fabric { cost: CostLine { fixed_ns, bytes_per_ns }, crowded }, 8);
            for collective in collectives {
                assert_ne!(
                    chooser.choose(collective, 8),
                    chooser.choose(collective, 2 << 20),
                    "{chooser:?}"
                );
            }
        }
    }
}
