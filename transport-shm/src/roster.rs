//! Which rings a poll looks at. Each poll has all the busy ones, and of the idle ones just one, so
//! that peers which have nothing to say do not slow those that do.

use slab::Slab;

use crate::link::Link;
use crate::ring::Arrival;

/// So few links cost nothing to poll.
const ALWAYS_BUSY: usize = 4;
/// A link is idle after this many rounds of maintenance with no traffic.
const QUIET_ROUNDS: u8 = 8;

/// What the roster knows of one link.
#[derive(Default)]
pub(crate) struct Activity {
    pub(crate) is_idle: bool,
    quiet_rounds: u8,
    last_count: u32,
}

/// Links that take turns.
#[derive(Default)]
struct Turns {
    links: Vec<usize>,
    next: usize,
}

impl Turns {
    /// There must be one.
    #[inline(always)]
    fn next(&mut self) -> usize {
        let place = if self.next < self.links.len() { self.next } else { 0 };
        self.next = place + 1;
        self.links[place]
    }

    fn remove(&mut self, index: usize) {
        self.links.retain(|&other| other != index);
    }
}

#[derive(Default)]
pub(crate) struct Roster {
    busy: Turns,
    idle: Turns,
}

impl Roster {
    pub(crate) fn add(&mut self, index: usize) {
        // So that moving a link from one to the other never allocates.
        self.busy.links.reserve(self.idle.links.len() + 1);
        self.busy.links.push(index);
        self.idle.links.reserve(self.busy.links.len());
    }

    pub(crate) fn remove(&mut self, index: usize) {
        self.busy.remove(index);
        self.idle.remove(index);
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = usize> {
        self.busy.links.iter().chain(&self.idle.links).copied()
    }

    /// For an idle link that is in use again.
    #[cold]
    pub(crate) fn wake(&mut self, index: usize, link: &mut Link) {
        link.activity = Activity::default();
        self.idle.remove(index);
        self.busy.links.push(index);
    }

    /// A link that has a record, and that record.
    #[inline(always)]
    pub(crate) fn find(&mut self, links: &mut Slab<Link>) -> Option<(usize, Arrival)> {
        for _ in 0..self.busy.links.len() {
            let index = self.busy.next();
            if let Some(arrival) = links[index].peek() {
                return Some((index, arrival));
            }
        }
        if self.idle.links.is_empty() { None } else { self.find_among_idle(links) }
    }

    #[inline(never)]
    fn find_among_idle(&mut self, links: &mut Slab<Link>) -> Option<(usize, Arrival)> {
        let tries = if self.busy.links.is_empty() { self.idle.links.len() } else { 1 };
        (0..tries).find_map(|_| {
            let index = self.idle.next();
            let arrival = links[index].peek()?;
            self.wake(index, &mut links[index]);
            Some((index, arrival))
        })
    }

    /// Has the next poll look at every link that has a record. Returns whether any was idle.
    pub(crate) fn wake_the_called(&mut self, links: &mut Slab<Link>) -> bool {
        let were_idle = self.idle.links.len();
        self.idle.links.retain(|&index| {
            let link = &mut links[index];
            if link.peek().is_some() {
                link.activity = Activity::default();
                self.busy.links.push(index);
            }
            link.activity.is_idle
        });
        self.idle.links.len() < were_idle
    }

    /// For each round of maintenance.
    pub(crate) fn rest_the_quiet(&mut self, links: &mut Slab<Link>) {
        if self.busy.links.len() + self.idle.links.len() <= ALWAYS_BUSY {
            return;
        }
        self.busy.links.retain(|&index| {
            let (count, activity) = (links[index].count(), &mut links[index].activity);
            let is_quiet = std::mem::replace(&mut activity.last_count, count) == count;
            activity.quiet_rounds = if is_quiet { activity.quiet_rounds + 1 } else { 0 };
            activity.is_idle = activity.quiet_rounds == QUIET_ROUNDS;
            self.idle.links.extend(activity.is_idle.then_some(index));
            !activity.is_idle
        });
    }
}
