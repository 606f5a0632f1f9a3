//! Prices a plan on a cluster, from the same steps that the executor runs.
//!
//! A plan's time is the sum of its rounds'. A round takes one latency, and then as long as its
//! busiest resource: a rank's core, a rank's link, the host's rails or cores, or the switch's
//! uplinks. Only the host of the round's pacemaker and three others are looked at, and of a long plan
//! only a sample of the rounds, so the work hardly grows with the ranks or the bytes.

mod cluster;
#[cfg(test)]
mod tests;

use smallvec::SmallVec;

pub use self::cluster::{Cluster, ClusterError, Link};
use crate::Hosts;
use crate::plan::{Algorithm, Cut, Shape, Span, Steps};

/// Of a long slice, this many rounds are priced at each end, and as many in between.
const SAMPLED_ROUNDS: usize = 32;
/// After this many steps of a round, the host's other ranks are taken to do as the first did.
const STEPS_PER_ROUND: usize = 4096;
/// A longer message from memory that its receiver can map is read from there.
const LONGEST_COPIED: usize = 128 << 10;
/// What it costs to offer such a message, map it, and say that it has been read.
const MAPPING_NS: f64 = 1500.0;

/// Over a segment in one round and direction, for one peer of the host or for several, pushes a
/// rank's buffers out of the cache. The bytes then cost this much more.
const UNCACHED: f64 = 1.2;
/// The part of a round's latency that shows when ranks run ahead of each other.
const EXPOSED_LATENCY: f64 = 0.01;

/// Sent and received.
type Both = [f64; 2];

/// The steps of one rank in one round.
struct Tally<'a> {
    simulator: &'a Simulator<'a>,
    host: usize,
    /// By link: within the host, and then between hosts.
    messages: [Both; 2],
    bytes: [Both; 2],
    /// The part of those that crosses to another switch.
    far_bytes: Both,
    /// The core's time on the bytes of messages, and on copies and reductions.
    moving: f64,
    computing: f64,
    steps: usize,
}

impl Tally<'_> {
    fn message(&mut self, peer: usize, direction: usize, len: usize) {
        let Simulator { cluster, hosts, mapped, .. } = *self.simulator;
        let (other, bytes) = (hosts.host_of(peer), len as f64);
        let link = usize::from(other != self.host);
        self.messages[link][direction] += 1.0;
        if other / cluster.hosts_per_switch != self.host / cluster.hosts_per_switch {
            self.far_bytes[direction] += bytes;
        }
        let is_read = mapped && link == 0 && len > LONGEST_COPIED;
        if is_read && direction == 0 {
            self.moving += MAPPING_NS;
        } else {
            self.bytes[link][direction] += bytes;
            self.moving += bytes / [cluster.host, cluster.network][link].core_bandwidth;
        }
        self.steps += 1;
    }

    fn compute(&mut self, len: usize, bandwidth: f64) {
        self.computing += len as f64 / bandwidth;
        self.steps += 1;
    }
}

impl Steps for Tally<'_> {
    fn send(&mut self, to: usize, data: Span) {
        self.message(to, 0, data.len);
    }

    fn receive(&mut self, from: usize, into: Span) {
        self.message(from, 1, into.len);
    }

    fn receive_reduce(&mut self, from: usize, into: Span, _: Span) {
        self.receive(from, into);
        self.compute(into.len, self.simulator.cluster.reduce_bandwidth);
    }

    fn copy(&mut self, from: Span, into: Span) {
        self.compute(
            if from == into { 0 } else { into.len },
            self.simulator.cluster.copy_bandwidth,
        );
    }

    fn reduce(&mut self, into: Span, _: Span, _: Span) {
        self.compute(into.len, self.simulator.cluster.copy_bandwidth);
        self.compute(into.len, self.simulator.cluster.reduce_bandwidth);
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Simulator<'a> {
    pub(crate) cluster: &'a Cluster,
    pub(crate) hosts: &'a Hosts,
    /// Whether the ranks of a host can map what the plan sends.
    pub(crate) mapped: bool,
    /// Whether no rank needs an answer. Ranks that share a core then do not wait for each other's
    /// turns: each runs ahead during its own, and only the sum of their work counts.
    pub(crate) is_one_way: bool,
}

fn greater([sent, received]: Both) -> f64 {
    sent.max(received)
}

impl Simulator<'_> {
    /// The nanoseconds of a call whose vector, or each of whose blocks, has `whole` bytes.
    pub(crate) fn price(&self, algorithm: &dyn Algorithm, whole: usize, cut: Cut) -> f64 {
        let shape = Shape::first(self.hosts, 0, whole, cut);
        let (full, rest) = (whole / cut.slice, whole % cut.slice);
        let slice = |len| self.slice(algorithm, &Shape { len, ..shape });
        let full_time = if full > 0 { full as f64 * slice(cut.slice) } else { 0.0 };
        full_time + if rest > 0 || full == 0 { slice(rest) } else { 0.0 }
    }

    fn slice(&self, algorithm: &dyn Algorithm, shape: &Shape<'_>) -> f64 {
        // A host's neighbours matter too, and those at the ends differ from those in the middle.
        let last = self.hosts.count() - 1;
        let others = [last / 3, last / 2, last].map(|host| self.hosts.rank_at(host, 0));
        let time = |round| {
            let pacemaker = algorithm.pacemaker(shape, round);
            let mut ranks = SmallVec::<[usize; 4]>::from_iter([pacemaker]);
            ranks.extend(
                others
                    .into_iter()
                    .filter(|&rank| self.hosts.host_of(rank) != self.hosts.host_of(pacemaker)),
            );
            ranks.dedup();
            ranks
                .into_iter()
                .map(|rank| self.round(algorithm, shape, round, rank))
                .fold(0.0, f64::max)
        };
        let rounds = algorithm.rounds(shape);
        if rounds <= 3 * SAMPLED_ROUNDS {
            return (0..rounds).map(time).sum();
        }
        let ends = (0..SAMPLED_ROUNDS).chain(rounds - SAMPLED_ROUNDS..rounds);
        let stride = (rounds - 2 * SAMPLED_ROUNDS) as f64 / SAMPLED_ROUNDS as f64;
        let middle =
            (0..SAMPLED_ROUNDS).map(|at| SAMPLED_ROUNDS + ((at as f64 + 0.5) * stride) as usize);
        ends.map(time).sum::<f64>() + stride * middle.map(time).sum::<f64>()
    }

    /// A round's time on the host of `rank`.
    fn round(
        &self,
        algorithm: &dyn Algorithm,
        shape: &Shape<'_>,
        round: usize,
        rank: usize,
    ) -> f64 {
        let (cluster, host) = (self.cluster, self.hosts.host_of(rank));
        let (links, members) = ([cluster.host, cluster.network], self.hosts.size_of(host));
        let (mut latency, mut busiest_rank, mut computing, mut all_cores) = (0f64, 0f64, 0f64, 0.0);
        let (mut network, mut far) = ([0.0; 2], [0.0; 2]);
        let (mut steps, mut looked_at) = (0, 0);
        while looked_at < members && steps < STEPS_PER_ROUND {
            let place = (self.hosts.place_of(rank) + looked_at) % members;
            let mut tally = Tally {
                simulator: self,
                host,
                messages: [[0.0; 2]; 2],
                bytes: [[0.0; 2]; 2],
                far_bytes: [0.0; 2],
                moving: 0.0,
                computing: 0.0,
                steps: 0,
            };
            let rank = self.hosts.rank_at(host, place);
            algorithm.round(&Shape { rank, ..*shape }, round, &mut tally);

            let is_uncached = |&bytes: &f64| bytes > shape.segment as f64 && !self.mapped;
            let uncached: f64 = tally.bytes[0].into_iter().filter(is_uncached).sum();
            tally.moving += (UNCACHED - 1.0) * uncached / cluster.host.core_bandwidth;
            let messages = tally.messages.map(greater);
            let gaps = messages[0] * links[0].gap + messages[1] * links[1].gap;
            // The gap of the first message is part of its latency.
            let slowest = messages.iter().rposition(|&count| count > 0.0).map(|link| links[link]);
            let (own_latency, first_gap) = slowest.map_or((0.0, 0.0), |it| (it.latency, it.gap));
            let on_link = greater(tally.bytes[0]) / cluster.host.bandwidth;
            latency = latency.max(own_latency);
            busiest_rank =
                busiest_rank.max(on_link.max(tally.moving + gaps - first_gap) + tally.computing);
            computing = computing.max(tally.computing);
            let handling = |link: usize| tally.messages[link].iter().sum::<f64>() * links[link].gap;
            all_cores += handling(0) + handling(1) + tally.moving + tally.computing;
            for direction in [0, 1] {
                network[direction] += tally.bytes[1][direction];
                far[direction] += tally.far_bytes[direction];
            }
            (steps, looked_at) = (steps + tally.steps, looked_at + 1);
        }

        let scale = members as f64 / looked_at as f64;
        // Where only one direction crosses, as at the end of a ring, few hosts of a switch do so.
        let on_uplinks = far[0].min(far[1]) * cluster.oversubscription;
        let rails = cluster.rails as f64 * cluster.network.bandwidth;
        let on_network = scale * greater(network).max(on_uplinks) / rails + computing;
        let time = latency + busiest_rank.max(on_network);
        if cluster.ranks_per_core <= 1.0 || steps == 0 {
            return time;
        }
        let shared = all_cores / looked_at as f64 * cluster.ranks_per_core;
        if self.is_one_way && self.hosts.count() == 1 {
            return shared + EXPOSED_LATENCY * latency;
        }
        let turns = if latency > 0.0 { cluster.turn * (cluster.ranks_per_core - 1.0) } else { 0.0 };
        turns + time.max(shared)
    }
}
