//! Puts several hosts' traces on one clock.
//!
//! No packet arrives before it was sent, and no rank leaves a barrier or an allreduce before another
//! has entered it. So the quickest crossing in each direction bounds how far two clocks are apart.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use super::event::Event;

/// At most this many sightings are kept. Both ends of a crossing make the same choice, by its hash.
const MAX_SIGHTINGS: usize = 200_000;
/// NTP slews a clock by no more than this.
const MAX_DRIFT: f64 = 500e-6;

/// How far a trace's clock is ahead of the first trace's.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Correction {
    /// At the time `at`, on the trace's own clock.
    pub(super) ahead_ns: i64,
    at: i64,
    /// Nanoseconds more for each that passes.
    pub(super) drift: f64,
    /// How wrong this may be. It is unknown unless packets went both ways.
    pub(super) within_ns: Option<i64>,
}

impl Correction {
    pub(super) fn apply(&self, time: i64) -> i64 {
        time - self.ahead_ns - (self.drift * (time - self.at) as f64) as i64
    }

    /// Given a clock's correction to the one that `self` corrects, its correction to the first.
    fn chain(&self, next: Self) -> Self {
        Self {
            ahead_ns: next.at - self.apply(next.apply(next.at)),
            at: next.at,
            drift: self.drift + next.drift,
            within_ns: self.within_ns.zip(next.within_ns).map(|(first, second)| first + second),
        }
    }
}

#[derive(Clone, Copy)]
struct Sighting {
    trace: usize,
    time: i64,
    is_cause: bool,
}

/// A sample of the events that are known to follow one another.
#[derive(Default)]
pub(super) struct Sample {
    sightings: Vec<(u64, Sighting)>,
    /// A hash is kept if it has this many leading zeros.
    rarity: u32,
}

/// Causes and their effects on another clock, by the times of the two.
type Crossings = Vec<(i64, i64)>;

impl Sample {
    pub(super) fn observe(&mut self, trace: usize, event: &Event) {
        let job = event.origin.job;
        let is_packet = matches!(event.raw("way"), "" | "message");
        let (hash, is_cause) = match event.name() {
            "eager_send_start" | "control_send_start" | "segment_send_start" if is_packet => {
                (hash_of((job, event.outgoing())), true)
            }
            "eager_recv" | "control_recv" | "segment_recv" if is_packet => {
                (hash_of((job, event.incoming())), false)
            }
            name @ ("collective_begin" | "collective_end") if waits_for_all(event) => {
                let call = ["comm", "leader", "number"].map(|name| event.number(name));
                (hash_of((job, call)), name == "collective_begin")
            }
            _ => return,
        };
        if hash.leading_zeros() >= self.rarity {
            self.sightings.push((hash, Sighting { trace, time: event.time, is_cause }));
        }
        while self.sightings.len() > MAX_SIGHTINGS {
            self.rarity += 1;
            self.sightings.retain(|(hash, _)| hash.leading_zeros() >= self.rarity);
        }
    }

    /// A correction for each trace. Each is tied to an earlier one by the tightest bounds there are.
    pub(super) fn corrections(self, traces: usize) -> Vec<Correction> {
        let crossings = self.crossings();
        let between = |from, to| crossings.get(&(from, to)).map_or(&[][..], Vec::as_slice);
        let mut settled = Vec::new();
        let mut best: BTreeMap<_, _> = (0..traces).map(|trace| (trace, None)).collect();
        let doubt = |found: &Option<Correction>| match found {
            Some(correction) => correction.within_ns.unwrap_or(i64::MAX - 1),
            None => i64::MAX,
        };
        while let Some((&trace, &found)) = best.iter().min_by_key(|(_, found)| doubt(found)) {
            let within_ns = settled.is_empty().then_some(0);
            let correction = found.unwrap_or(Correction { within_ns, ..Correction::default() });
            settled.push((trace, correction));
            best.remove(&trace);
            for (&other, so_far) in &mut best {
                let fitted = fit(between(trace, other), between(other, trace));
                let found = fitted.map(|next| correction.chain(next));
                if doubt(&found) < doubt(so_far) {
                    *so_far = found;
                }
            }
        }
        settled.sort_by_key(|(trace, _)| *trace);
        settled.into_iter().map(|(_, correction)| correction).collect()
    }

    fn crossings(mut self) -> HashMap<(usize, usize), Crossings> {
        let mut crossings = HashMap::<_, Crossings>::new();
        // For each trace, its first effect and its first cause.
        self.sightings.sort_by_key(|(hash, seen)| (*hash, seen.trace, seen.is_cause, seen.time));
        self.sightings.dedup_by_key(|(hash, seen)| (*hash, seen.trace, seen.is_cause));
        for group in self.sightings.chunk_by(|a, b| a.0 == b.0) {
            // Pairing each trace with the first alone keeps a collective's share small.
            let first = group.iter().take_while(|(_, seen)| seen.trace == group[0].1.trace).count();
            for (_, a) in &group[..first] {
                for (_, b) in group[first..].iter().filter(|(_, b)| b.is_cause != a.is_cause) {
                    let (cause, effect) = if a.is_cause { (a, b) } else { (b, a) };
                    let list = crossings.entry((cause.trace, effect.trace)).or_default();
                    list.push((cause.time, effect.time));
                }
            }
        }
        crossings
    }
}

pub(super) fn hash_of(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

fn waits_for_all(event: &Event) -> bool {
    let is_empty = event.find("size") == Some(0);
    let operation = event.raw("operation");
    event.number("failed") == 0 && (operation == "barrier" || operation == "allreduce" && !is_empty)
}

/// The correction of one clock to another, from what went `to` its host and what came `back`.
fn fit(to: &[(i64, i64)], back: &[(i64, i64)]) -> Option<Correction> {
    let at = to.first().map(|&(_, arrived)| arrived).or(back.first().map(|&(sent, _)| sent))?;
    let bounds = |drift: f64| {
        let ahead = |its: i64, other: i64| its - other - (drift * (its - at) as f64) as i64;
        let least = back.iter().map(|&(sent, arrived)| ahead(sent, arrived)).max();
        (least, to.iter().map(|&(sent, arrived)| ahead(arrived, sent)).min())
    };
    let room = |drift| match bounds(drift) {
        (Some(least), Some(most)) => most - least,
        _ => i64::MAX,
    };
    let mut drift = 0.0;
    if room(drift) < 0 {
        // The room is concave in the drift.
        let (mut low, mut high) = (-MAX_DRIFT, MAX_DRIFT);
        for _ in 0..50 {
            let (left, right) = (low + (high - low) / 3.0, high - (high - low) / 3.0);
            if room(left) < room(right) { low = left } else { high = right }
        }
        drift = low.midpoint(high);
    }
    let (ahead_ns, within_ns) = match bounds(drift) {
        // Clocks that agree as far as the packets can tell are probably better than this method.
        (Some(least), Some(most)) if drift == 0.0 && (least..=most).contains(&0) => {
            (0, Some(most.max(-least)))
        }
        (Some(least), Some(most)) => (least.midpoint(most), Some((most - least).abs() / 2)),
        (least, most) => (least.unwrap_or(0).max(0) + most.unwrap_or(0).min(0), None),
    };
    Some(Correction { ahead_ns, at, drift, within_ns })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Packets go both ways along a line of hosts for 100 s, and take from 5 to 1,004 µs.
    fn corrections(clocks: &[fn(u64) -> u64], both_ways: bool) -> Vec<Correction> {
        let mut sample = Sample::default();
        for (sequence, near) in (0..2000).flat_map(|n| (1..clocks.len()).map(move |at| (n, at))) {
            let (sent, delay) = (10_000_000 + sequence * 50_000, 5 + sequence % 7 / 2 * 333);
            let back = both_ways && sequence % 2 == 1;
            let (from, to) = if back { (near, near - 1) } else { (near - 1, near) };
            for (name, host, peer, time) in
                [("eager_send_start", from, to, sent), ("eager_recv", to, from, sent + delay)]
            {
                let fields = format!("peer = {peer}, sequence = {sequence}");
                sample.observe(host, &Event::made(clocks[host](time), name, host as i64, &fields));
            }
        }
        sample.corrections(clocks.len())
    }

    #[test]
    fn offsets_and_drift_are_found_through_a_host_in_between() {
        let clocks: [fn(u64) -> u64; 3] = [|t| t, |t| t + 3_000_000 + t / 20_000, |t| t - 70_000];
        for (clock, correction) in clocks.iter().zip(corrections(&clocks, true)) {
            assert!(correction.within_ns.unwrap() <= 12_000, "{correction:?}");
            for time in [10_000_000, 60_000_000, 110_000_000] {
                let error = correction.apply(clock(time) as i64 * 1000) - time as i64 * 1000;
                assert!(error.abs() <= 5_000, "{error} ns at {time} with {correction:?}");
            }
        }
    }

    #[test]
    fn a_clock_moves_no_further_than_the_packets_prove() {
        assert_eq!(corrections(&[|t| t, |t| t + 2], true)[1].ahead_ns, 0);
        let [ahead, behind] =
            [|t| t + 900, |t| t - 900].map(|c| corrections(&[|t| t, c], false)[1]);
        assert_eq!((ahead.ahead_ns, behind.ahead_ns, behind.within_ns), (0, -895_000, None));
    }
}
