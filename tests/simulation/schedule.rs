//! What a seed decides before its job starts.

use fastrand::Rng;

/// Above the eager limit, in words of eight bytes.
const LONG: usize = 17_000;

#[derive(Debug)]
pub(crate) struct Schedule {
    pub(crate) seed: u64,
    pub(crate) ranks: usize,
    pub(crate) fabric: Fabric,
    pub(crate) steps: Vec<Step>,
    pub(crate) trouble: Trouble,
    pub(crate) outages: Vec<Outage>,
    /// A rank, after how many of its packets it stops, and for how many nanoseconds.
    pub(crate) pause: Option<(usize, u32, u64)>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Fabric {
    pub(crate) rails: usize,
    pub(crate) is_ordered: bool,
    pub(crate) has_transfers: bool,
    /// How many messages a link holds.
    pub(crate) depth: usize,
    pub(crate) longest_delay_ns: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Step {
    pub(crate) kind: Kind,
    pub(crate) count: usize,
    pub(crate) root: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Allreduce,
    Broadcast,
    Reduce,
    Scan,
    Alltoall,
    TwoInFlight,
    Ring,
    FromAny,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Trouble {
    None,
    /// Each rank dies after that many packets, counted from the death before.
    Deaths(Vec<(usize, u32)>),
    /// The link between two living ranks fails, after that many packets of the first.
    Cut([usize; 2], u32),
    /// This rank makes another call at this step.
    Mismatch {
        rank: usize,
        step: usize,
    },
}

/// One rank's rail is down for a while.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Outage {
    pub(crate) rank: usize,
    pub(crate) after_packets: u32,
    pub(crate) rail: usize,
    pub(crate) is_silent: bool,
    pub(crate) lasts_ns: u64,
}

impl Schedule {
    pub(crate) fn new(seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed);
        let ranks = [2, 3, 3, 4, 4, 5, 6, 9][random.usize(..8)];
        let fabric = Fabric {
            rails: [1, 1, 2][random.usize(..3)],
            is_ordered: random.bool(),
            has_transfers: random.bool(),
            depth: 1 << random.u32(..7),
            longest_delay_ns: 1 << random.u32(8..18),
        };
        let steps = Vec::from_iter((0..random.usize(1..6)).map(|_| Step::new(random, ranks)));
        let mut victims = Vec::from_iter(0..ranks);
        random.shuffle(&mut victims);
        let packets = |random: &mut Rng| {
            let most = 1 << random.u32(2..7);
            random.u32(..most)
        };
        let collective = steps.iter().position(|it| !matches!(it.kind, Kind::Ring | Kind::FromAny));
        let trouble = match (random.u32(..8), collective) {
            (0, _) => Trouble::None,
            (1, Some(step)) => Trouble::Mismatch { rank: victims[0], step },
            (2, _) if ranks > 2 && fabric.rails == 1 => {
                Trouble::Cut([victims[0], victims[1]], packets(random))
            }
            _ => {
                victims.truncate(random.usize(1..ranks.min(4)));
                Trouble::Deaths(victims.iter().map(|&rank| (rank, packets(random))).collect())
            }
        };
        // All are of one rail, so that every pair keeps the other.
        let (rail, count) = (random.usize(..2), random.usize(..3) * (fabric.rails - 1));
        let outage = |_| Outage {
            rank: random.usize(..ranks),
            after_packets: packets(random),
            rail,
            is_silent: random.bool(),
            lasts_ns: 1 << random.u32(16..32),
        };
        let outages = (0..count).map(outage).collect();
        let pause = (random.usize(..ranks), packets(random), 1 << random.u32(14..31));
        Self { seed, ranks, fabric, steps, trouble, outages, pause: random.bool().then_some(pause) }
    }
}

impl Step {
    fn new(random: &mut Rng, ranks: usize) -> Self {
        use Kind::*;
        let kind = random.choice([
            Allreduce,
            Broadcast,
            Reduce,
            Scan,
            Alltoall,
            TwoInFlight,
            Ring,
            FromAny,
        ]);
        let count = match random.u32(..10) {
            0 if ranks < 6 => LONG + random.usize(..LONG),
            1 | 2 => random.usize(1..3000),
            _ => random.usize(1..20),
        };
        Self { kind: kind.unwrap(), count, root: random.usize(..ranks) }
    }
}
