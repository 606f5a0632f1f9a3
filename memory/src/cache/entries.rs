//! A cache's regions, by address and by age.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use weftlink_transport::RegionId;

struct Entry {
    pages: Range<usize>,
    users: usize,
    /// Its key in `idle`, while it has no users.
    last_use: u64,
}

#[derive(Default)]
pub(super) struct Entries {
    all: HashMap<RegionId, Entry>,
    /// Those that can be found. None lies within another, so their ends are in order too.
    by_start: BTreeMap<usize, RegionId>,
    idle: BTreeMap<u64, RegionId>,
    uses: u64,
    /// Regions that are to be deregistered, with their lengths.
    pub(super) spent: Vec<(RegionId, usize)>,
}

impl Entries {
    pub(super) fn len(&self) -> usize {
        self.all.len()
    }

    pub(super) fn bytes(&self) -> usize {
        self.all.values().map(|entry| entry.pages.len()).sum()
    }

    /// Adds a user to a region that has all these pages.
    pub(super) fn acquire(&mut self, pages: &Range<usize>) -> Option<RegionId> {
        let (_, &region) = self.by_start.range(..=pages.start).next_back()?;
        let entry = self.all.get_mut(&region).filter(|entry| entry.pages.end >= pages.end)?;
        self.idle.remove(&entry.last_use);
        entry.users += 1;
        Some(region)
    }

    /// Returns false if the region is not one of these.
    pub(super) fn release(&mut self, region: RegionId) -> bool {
        let Some(entry) = self.all.get_mut(&region) else { return false };
        entry.users -= 1;
        if entry.users == 0 && self.by_start.get(&entry.pages.start) == Some(&region) {
            self.uses += 1;
            entry.last_use = self.uses;
            self.idle.insert(self.uses, region);
        } else if entry.users == 0 {
            self.spend(region);
        }
        true
    }

    /// Adds a region with one user. No other has all its pages, or lies within them.
    pub(super) fn insert(&mut self, region: RegionId, pages: Range<usize>) {
        self.by_start.insert(pages.start, region);
        self.all.insert(region, Entry { pages, users: 1, last_use: 0 });
    }

    pub(super) fn retire_within(&mut self, pages: &Range<usize>) {
        while let Some((_, &region)) = self.by_start.range(pages.clone()).next()
            && self.all[&region].pages.end <= pages.end
        {
            self.retire(region);
        }
    }

    pub(super) fn retire_overlapping(&mut self, pages: &Range<usize>) {
        while let Some((_, &region)) = self.by_start.range(..pages.end).next_back()
            && self.all[&region].pages.end > pages.start
        {
            self.retire(region);
        }
    }

    /// Returns false if all are in use.
    pub(super) fn retire_oldest(&mut self) -> bool {
        let oldest = self.idle.values().next().copied();
        oldest.inspect(|&region| self.retire(region)).is_some()
    }

    /// It is not found again, and is spent once it has no users.
    fn retire(&mut self, region: RegionId) {
        let entry = &self.all[&region];
        self.by_start.remove(&entry.pages.start);
        if entry.users == 0 {
            self.idle.remove(&entry.last_use);
            self.spend(region);
        }
    }

    fn spend(&mut self, region: RegionId) {
        self.spent.extend(self.all.remove(&region).map(|entry| (region, entry.pages.len())));
    }
}
