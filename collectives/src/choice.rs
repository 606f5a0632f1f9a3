//! Picks an algorithm, from nothing but what every rank knows.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use crate::algorithms::{self, Named};
use crate::plan::{Cut, Shape};
use crate::simulator::Simulator;
use crate::{Cluster, Hosts, Kind, Tuning};

/// The segment of a direct form, which is well above what a sender copies without asking.
const DIRECT_SEGMENT: usize = 1 << 20;

/// What the choice of an algorithm depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Question {
    /// The collective.
    pub kind: Kind,
    /// The bytes of the vector, or of the average block.
    pub len: usize,
    /// Whether the ranks have to be combined in one order, whatever the size.
    pub is_ordered: bool,
    /// Whether each rank can map the others' buffers.
    pub is_mapped: bool,
}

/// An algorithm, as the simulator sees it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Candidate {
    /// What a setting calls it.
    pub name: &'static str,
    /// How long it would take.
    pub nanoseconds: f64,
    /// The most scratch memory that a rank needs.
    pub scratch_bytes: usize,
    /// Why it is not chosen however fast it is, if that is so.
    pub left_out: Option<&'static str>,
}

/// Chooses for one communicator.
#[derive(Debug)]
pub struct Chooser {
    pub(crate) cluster: Cluster,
    pub(crate) hosts: Hosts,
    pub(crate) tuning: Tuning,
    /// The fastest algorithm's place among its kind's, for each class of sizes that has been used.
    fastest: Mutex<HashMap<Question, usize>>,
}

/// Rounds down to three binary digits, so that a program of many sizes is priced only a few times.
fn class_of(len: usize) -> usize {
    let dropped = len.checked_ilog2().unwrap_or(0).saturating_sub(2);
    len >> dropped << dropped
}

impl Chooser {
    /// All ranks must be given the same.
    pub fn new(cluster: Cluster, hosts: Hosts, tuning: Tuning) -> Self {
        Self { cluster, hosts, tuning, fastest: Mutex::default() }
    }

    /// Long enough that the wait between two rounds is a small part of each.
    pub(crate) fn segment(&self) -> usize {
        let link = if self.hosts.count() > 1 { self.cluster.network } else { self.cluster.host };
        let in_flight = 32.0 * link.latency * link.bandwidth;
        (in_flight as usize).clamp(128 << 10, 1 << 20).next_power_of_two()
    }

    pub(crate) fn cut(&self, named: &Named, element: usize) -> Cut {
        let segment = if named.is_direct() { DIRECT_SEGMENT } else { self.segment() };
        Cut::new(named.algorithm, &self.hosts, element, segment)
    }

    /// Why an algorithm would give a wrong result. On two ranks there is only one order.
    fn unable(&self, named: &Named, question: Question) -> Option<&'static str> {
        if !named.algorithm.suits(&self.hosts) {
            return Some("it needs the same number of consecutive ranks on each host");
        }
        let is_ordered = named.algorithm.is_ordered() || self.hosts.ranks() <= 2;
        (question.is_ordered && !is_ordered).then_some("its order is not the reproducible one")
    }

    fn left_out(&self, named: &Named, question: Question) -> Option<&'static str> {
        let is_pointless = named.is_two_level() && !self.hosts.have_two_levels();
        (self.unable(named, question))
            .or(is_pointless.then_some("it needs several hosts of several ranks"))
            .or((named.is_direct() && !question.is_mapped).then_some("it needs mapped buffers"))
    }

    fn price(&self, named: &Named, question: Question) -> f64 {
        let mapped = question.is_mapped && named.is_direct();
        let is_rooted_or_scan =
            question.kind.has_root() || matches!(question.kind, Kind::Scan | Kind::ExclusiveScan);
        let is_one_way = is_rooted_or_scan && !named.algorithm.swaps();
        let simulator =
            Simulator { cluster: &self.cluster, hosts: &self.hosts, mapped, is_one_way };
        simulator.price(named.algorithm, question.len, self.cut(named, 1))
    }

    /// Every algorithm that works on these hosts.
    pub fn candidates(&self, question: Question) -> Vec<Candidate> {
        let all = algorithms::of(question.kind).iter();
        let describe = |named: &Named| {
            let shape = Shape::first(&self.hosts, 0, question.len, self.cut(named, 1));
            Candidate {
                name: named.name,
                nanoseconds: self.price(named, question),
                scratch_bytes: named.algorithm.scratch_bytes(&shape),
                left_out: self.left_out(named, question),
            }
        };
        all.filter(|named| named.algorithm.suits(&self.hosts)).map(describe).collect()
    }

    /// The name of the algorithm to use, and the setting that asked for it, if one did.
    pub fn choice(&self, question: Question) -> (&'static str, Option<&'static str>) {
        (self.choose(question).name, self.asked_for(question).map(|(_, setting)| setting))
    }

    fn asked_for(&self, question: Question) -> Option<(&'static Named, &'static str)> {
        let (Question { kind, len, .. }, ranks) = (question, self.hosts.ranks());
        let size = len.saturating_mul(kind.blocks_in_size(ranks));
        let asked = self.tuning.asked_for(kind, size).map(|place| (place, "WEFTLINK_ALGORITHMS"));
        let measured = self.tuning.measured_for(kind, size, ranks).filter(|_| !question.is_mapped);
        (asked.chain(measured.map(|place| (place, "WEFTLINK_TUNING_FILE"))))
            .map(|(place, setting)| (&algorithms::of(kind)[place], setting))
            .find(|(named, _)| self.unable(named, question).is_none())
    }

    pub(crate) fn choose(&self, question: Question) -> &'static Named {
        if let Some((named, _)) = self.asked_for(question) {
            return named;
        }
        let all = algorithms::of(question.kind);
        let is_unknown = question.kind.has_private_counts();
        let len = if is_unknown { DIRECT_SEGMENT } else { class_of(question.len) };
        let question = Question { len, ..question };
        let mut fastest = self.fastest.lock().unwrap_or_else(PoisonError::into_inner);
        &all[*fastest.entry(question).or_insert_with(|| {
            let mut best = (0, f64::INFINITY);
            for (place, named) in all.iter().enumerate() {
                if self.left_out(named, question).is_none() {
                    let time = self.price(named, question);
                    // Equal plans differ by rounding, and the earlier is the simpler.
                    best = if time < best.1 * (1.0 - 1e-9) { (place, time) } else { best };
                }
            }
            best.0
        })]
    }
}
