//! Which ranks share a host.

use std::collections::HashMap;
use std::hash::Hash;

/// The hosts of a communicator's ranks, numbered in the order of their first ranks.
#[derive(Debug)]
pub struct Hosts {
    /// Each rank's host, and its place among that host's ranks.
    seats: Vec<(u32, u32)>,
    members: Vec<Vec<u32>>,
    largest: usize,
}

impl Hosts {
    /// Takes, for each rank, any value that only the ranks of its host have too.
    pub fn new<Name: Hash + Eq>(names: impl IntoIterator<Item = Name>) -> Self {
        let (mut numbers, mut members) = (HashMap::new(), Vec::<Vec<u32>>::new());
        let seat = |(rank, name)| {
            let host = *numbers.entry(name).or_insert(members.len());
            members.resize_with(members.len().max(host + 1), Vec::new);
            members[host].push(rank as u32);
            (host as u32, members[host].len() as u32 - 1)
        };
        let seats = names.into_iter().enumerate().map(seat).collect();
        let largest = members.iter().map(Vec::len).max().unwrap_or(0);
        Self { seats, members, largest }
    }

    #[inline(always)]
    pub(crate) fn ranks(&self) -> usize {
        self.seats.len()
    }

    pub(crate) fn count(&self) -> usize {
        self.members.len()
    }

    /// The most ranks that one host has.
    pub(crate) fn largest(&self) -> usize {
        self.largest
    }

    pub(crate) fn host_of(&self, rank: usize) -> usize {
        self.seats[rank].0 as usize
    }

    pub(crate) fn place_of(&self, rank: usize) -> usize {
        self.seats[rank].1 as usize
    }

    pub(crate) fn size_of(&self, host: usize) -> usize {
        self.members[host].len()
    }

    pub(crate) fn rank_at(&self, host: usize, place: usize) -> usize {
        self.members[host][place] as usize
    }

    /// Whether there are several hosts, and some have several ranks.
    pub(crate) fn have_two_levels(&self) -> bool {
        self.count() > 1 && self.largest > 1
    }

    /// Whether every host has the same number of ranks.
    pub(crate) fn are_even(&self) -> bool {
        self.largest * self.count() == self.ranks()
    }

    /// Whether each host's ranks follow each other.
    pub(crate) fn are_consecutive(&self) -> bool {
        self.seats.is_sorted()
    }
}
