//! Who holds each lock, and who waits for it. It is given the time, and does no input or output.
//!
//! A request for several locks waits in the queue of each, and gets all at once. All queues are in
//! the order of arrival, so such requests cannot deadlock.

use std::collections::{BTreeSet, VecDeque};
use std::rc::Rc;

use foldhash::HashMap;
use slab::Slab;
use smallvec::SmallVec;
use weftlink_tracing::{Origin, events};

use crate::lock::wire::{Head, Item, flag};
use crate::rpc::clock::{MILLISECOND, NEVER, Time};

/// The most locks that one client may hold or wait for, and that all may.
pub(super) const MOST_OF_CLIENT: usize = 1 << 16;
pub(super) const MOST_IN_ALL: usize = 1 << 20;
/// A free lock stays in the table until this many more have been added, so that taking it again
/// allocates nothing.
const FEWEST_SWEPT: usize = 4096;
const SWEEP_AT_MOST_EVERY: Time = 100 * MILLISECOND;

pub(super) type Places = SmallVec<[usize; 2]>;
/// How long the request waited, and then a token for each lock.
pub(super) type Grant = SmallVec<[u64; 4]>;

/// One grant. Those of a re-entrant owner have the same token and the same end.
struct Hold {
    token: u64,
    end: Time,
    is_shared: bool,
    client: u64,
    serial: u64,
    owner: Option<u64>,
}

struct Lock {
    name: Rc<str>,
    holds: SmallVec<[Hold; 1]>,
    waiters: VecDeque<usize>,
    /// Its entry among the timers, while it has waiters.
    alarm: Time,
    /// The last request that has named it.
    named_in: u64,
}

struct Waiter<T> {
    head: Head,
    locks: Places,
    since: Time,
    caller: T,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    LeaseEnds(usize),
    PatienceEnds(usize),
}

#[derive(Debug, PartialEq)]
pub(super) enum Outcome {
    Granted(Grant),
    Taken,
    Refused(String),
}

pub(super) struct Table<T> {
    locks: Slab<Lock>,
    places: HashMap<Rc<str>, usize>,
    waiters: Slab<Waiter<T>>,
    timers: BTreeSet<(Time, Timer)>,
    counts: Counts,
    last_request: u64,
    pub(super) last_token: u64,
    /// Nothing is granted before this.
    pub(super) opens_at: Time,
    sweep_above: usize,
    last_sweep: Time,
    /// The waiters that have to be answered.
    pub(super) answers: Vec<(T, Outcome)>,
    pub(super) origin: Origin,
}

/// How many holds, and places in queues, there are.
#[derive(Default)]
struct Counts {
    in_all: usize,
    by_client: HashMap<u64, usize>,
}

impl Counts {
    #[inline(always)]
    fn try_add(&mut self, client: u64, more: usize) -> bool {
        let count = self.by_client.entry(client).or_default();
        let fits = *count + more <= MOST_OF_CLIENT && self.in_all + more <= MOST_IN_ALL;
        if fits {
            *count += more;
            self.in_all += more;
        }
        fits
    }

    #[inline(always)]
    fn remove(&mut self, client: u64, fewer: usize) {
        self.in_all -= fewer;
        self.by_client.get_mut(&client).into_iter().for_each(|count| *count -= fewer);
    }
}

impl Head {
    fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }

    fn reentrant_owner(&self) -> Option<u64> {
        self.has(flag::REENTRANT).then_some(self.owner)
    }
}

impl Lock {
    /// Notes that a request names it, and returns whether it has done so before.
    #[inline(always)]
    fn is_repeated_in(&mut self, request: u64) -> bool {
        std::mem::replace(&mut self.named_in, request) == request
    }

    /// The hold that a request would enter again.
    #[inline(always)]
    fn own_hold(&self, head: &Head) -> Option<&Hold> {
        let owner = Some(head.reentrant_owner()?);
        self.holds.iter().find(|hold| (hold.client, hold.owner) == (head.client, owner))
    }

    fn is_exclusive(&self) -> bool {
        self.holds.first().is_some_and(|hold| !hold.is_shared)
    }
}

impl<T> Table<T> {
    pub(super) fn new(last_token: u64, opens_at: Time) -> Self {
        Self {
            locks: Slab::new(),
            places: HashMap::default(),
            waiters: Slab::new(),
            timers: BTreeSet::new(),
            counts: Counts::default(),
            last_request: 0,
            last_token,
            opens_at,
            sweep_above: FEWEST_SWEPT,
            last_sweep: 0,
            answers: Vec::new(),
            origin: Origin::default(),
        }
    }

    /// Grants the locks or refuses them, or else gives their places, to [`wait`](Self::wait) with.
    #[inline]
    pub(super) fn acquire(
        &mut self,
        now: Time,
        head: &Head,
        items: &[Item<'_>],
    ) -> Result<Outcome, Places> {
        if self.locks.len() + self.counts.by_client.len() > self.sweep_above {
            self.sweep(now);
        }
        if !self.counts.try_add(head.client, items.len()) {
            // Some of those that are counted may have run out.
            if now > self.last_sweep + SWEEP_AT_MOST_EVERY {
                self.sweep(now);
            }
            if !self.counts.try_add(head.client, items.len()) {
                return Ok(Outcome::Refused(format!(
                    "a client may hold or wait for {MOST_OF_CLIENT} locks, and all clients for \
                     {MOST_IN_ALL}; release some, or use more servers"
                )));
            }
        }
        let places = Places::from_iter(items.iter().map(|(name, _)| self.place_of(name)));
        places.iter().for_each(|&place| self.expire(now, place));
        let outcome = if let Some(cause) = self.objection(head, &places) {
            Outcome::Refused(cause)
        } else if self.can_grant(now, head, &places, None) {
            return Ok(Outcome::Granted(self.grant(now, head, &places, 0)));
        } else if head.patience > 0 {
            return Err(places);
        } else {
            Outcome::Taken
        };
        self.counts.remove(head.client, places.len());
        Ok(outcome)
    }

    #[inline(always)]
    fn objection(&mut self, head: &Head, places: &[usize]) -> Option<String> {
        self.last_request += 1;
        places.iter().find_map(|place| {
            let lock = &mut self.locks[*place];
            let cause = if lock.is_repeated_in(self.last_request) {
                "is named twice in one batch"
            } else if !head.has(flag::SHARED) && lock.own_hold(head)?.is_shared {
                "is held by this owner for reading, so it would wait for itself; release it first"
            } else {
                return None;
            };
            Some(format!("the lock {:?} {cause}", lock.name))
        })
    }

    #[inline(always)]
    fn place_of(&mut self, name: &str) -> usize {
        self.places.get(name).copied().unwrap_or_else(|| {
            let (name, holds, waiters) = (Rc::<str>::from(name), SmallVec::new(), VecDeque::new());
            let place = self.locks.insert(Lock {
                name: name.clone(),
                holds,
                waiters,
                alarm: NEVER,
                named_in: 0,
            });
            self.places.insert(name, place);
            place
        })
    }

    /// `waiter` is the request's own, if it is in the queues.
    #[inline(always)]
    fn can_grant(&self, now: Time, head: &Head, places: &[usize], waiter: Option<usize>) -> bool {
        let is_free_for_it = |lock: &Lock| {
            if let Some(own) = lock.own_hold(head) {
                return head.has(flag::SHARED) || !own.is_shared;
            }
            let mut earlier = lock.waiters.iter().take_while(|&&other| Some(other) != waiter);
            (lock.holds.is_empty() || head.has(flag::SHARED) && !lock.is_exclusive())
                && !earlier.any(|&it| head.has(flag::FAIR) || self.waiters[it].head.has(flag::FAIR))
        };
        now >= self.opens_at && places.iter().all(|&place| is_free_for_it(&self.locks[place]))
    }

    #[inline(always)]
    fn grant(&mut self, now: Time, head: &Head, places: &[usize], waited: Time) -> Grant {
        let (mut grant, end) = (Grant::with_capacity(1 + places.len()), now + head.lease);
        grant.push(waited);
        for &place in places {
            let lock = &mut self.locks[place];
            let own = lock.own_hold(head).map(|own| (own.token, own.is_shared, own.end));
            let (token, is_shared, old_end) = own.unwrap_or_else(|| {
                self.last_token += 1;
                (self.last_token, head.has(flag::SHARED), 0)
            });
            let (client, serial, owner) = (head.client, head.serial, head.reentrant_owner());
            lock.holds.push(Hold {
                token,
                end: end.max(old_end),
                is_shared,
                client,
                serial,
                owner,
            });
            if own.is_some() {
                prolong(lock, token, end);
            }
            if weftlink_tracing::is_on() {
                let (origin, name, duration) = (&self.origin, &*lock.name, head.lease);
                events::LockGrant { origin, name, token, duration }.record();
            }
            grant.push(token);
            self.set_alarm(place);
        }
        grant
    }

    /// Queues a request that `acquire` has just left undecided, and gives its number.
    pub(super) fn wait(&mut self, now: Time, head: &Head, locks: Places, caller: T) -> usize {
        let waiter = self.waiters.vacant_key();
        self.timers.insert((now.saturating_add(head.patience), Timer::PatienceEnds(waiter)));
        for &place in &locks {
            self.locks[place].waiters.push_back(waiter);
            self.set_alarm(place);
        }
        self.waiters.insert(Waiter { head: *head, locks, since: now, caller })
    }

    fn dequeue(&mut self, number: usize) -> Waiter<T> {
        let waiter = self.waiters.remove(number);
        let patience_ends = waiter.since.saturating_add(waiter.head.patience);
        self.timers.remove(&(patience_ends, Timer::PatienceEnds(number)));
        for &place in &waiter.locks {
            let queue = &mut self.locks[place].waiters;
            queue.iter().position(|&it| it == number).and_then(|index| queue.remove(index));
        }
        waiter
    }

    /// Takes a waiter out, and gives its caller back.
    pub(super) fn stop_waiting(&mut self, now: Time, number: usize) -> T {
        let Waiter { head, locks, caller, .. } = self.dequeue(number);
        self.counts.remove(head.client, locks.len());
        self.wake(now, locks);
        caller
    }

    pub(super) fn take_waiters(&mut self) -> Vec<T> {
        let numbers = Vec::from_iter(self.waiters.iter().map(|(number, _)| number));
        numbers.into_iter().map(|number| self.dequeue(number).caller).collect()
    }

    /// Grants what has become possible for the waiters of these locks.
    fn wake(&mut self, now: Time, mut places: Places) {
        while let Some(place) = places.pop() {
            let mut index = 0;
            while let Some(&number) = self.locks[place].waiters.get(index) {
                let (lock, Waiter { head, locks, .. }) =
                    (&self.locks[place], &self.waiters[number]);
                if self.can_grant(now, head, locks, Some(number)) {
                    let Waiter { head, locks, since, caller } = self.dequeue(number);
                    let grant = self.grant(now, &head, &locks, now - since);
                    self.answers.push((caller, Outcome::Granted(grant)));
                    // It may have been all that others of its queues were waiting behind.
                    places.extend(locks.into_iter().filter(|&other| other != place));
                } else if lock.holds.iter().all(|hold| hold.owner.is_none())
                    && (lock.is_exclusive() || head.has(flag::FAIR))
                {
                    break;
                } else {
                    index += 1;
                }
            }
            self.set_alarm(place);
        }
    }

    /// Nothing need happen at the end of a lease unless someone waits.
    #[inline(always)]
    fn set_alarm(&mut self, place: usize) {
        let lock = &mut self.locks[place];
        if lock.waiters.is_empty() && lock.alarm == NEVER {
            return;
        }
        self.timers.remove(&(lock.alarm, Timer::LeaseEnds(place)));
        let first_end = lock.holds.iter().map(|hold| hold.end).min();
        lock.alarm = first_end.filter(|_| !lock.waiters.is_empty()).unwrap_or(NEVER);
        self.timers.extend((lock.alarm != NEVER).then_some((lock.alarm, Timer::LeaseEnds(place))));
    }

    #[inline(always)]
    fn expire(&mut self, now: Time, place: usize) {
        if self.locks[place].holds.iter().any(|hold| hold.end <= now) {
            self.end_holds(now, place, |hold| hold.end <= now);
        }
    }

    #[inline]
    fn end_holds(&mut self, now: Time, place: usize, mut is_meant: impl FnMut(&Hold) -> bool) {
        let Lock { name, holds, waiters, .. } = &mut self.locks[place];
        holds.retain(|hold| {
            if !is_meant(hold) {
                return true;
            }
            self.counts.remove(hold.client, 1);
            if weftlink_tracing::is_on() {
                let (origin, token, failed) = (&self.origin, hold.token, (hold.end <= now).into());
                events::LockRelease { origin, name, token, failed }.record();
            }
            false
        });
        if !waiters.is_empty() {
            self.wake(now, Places::from_slice(&[place]));
        }
    }

    /// The places of these locks if each is held with its token, or else the first item that is not.
    #[inline(always)]
    fn held(&mut self, now: Time, items: &[Item<'_>]) -> Result<Places, usize> {
        let mut places = Places::with_capacity(items.len());
        self.last_request += 1;
        for (index, item @ &(name, token)) in items.iter().enumerate() {
            let place = *self.places.get(name).ok_or(index)?;
            let lock = &mut self.locks[place];
            let before = if lock.is_repeated_in(self.last_request) { &items[..index] } else { &[] };
            let (holds, earlier) =
                (lock.holds.iter(), before.iter().filter(|&it| it == item).count());
            holds.filter(|hold| hold.token == token && hold.end > now).nth(earlier).ok_or(index)?;
            places.push(place);
        }
        Ok(places)
    }

    #[inline]
    pub(super) fn release(&mut self, now: Time, items: &[Item<'_>]) -> Result<(), usize> {
        for (place, &(_, token)) in self.held(now, items)?.into_iter().zip(items) {
            let mut left = self.locks[place].holds.iter().filter(|it| it.token == token).count();
            // The latest of an owner's goes first.
            self.end_holds(now, place, |hold| {
                left -= usize::from(hold.token == token);
                hold.token == token && left == 0
            });
        }
        Ok(())
    }

    /// A lease is never shortened, for its holder may not hear of that.
    pub(super) fn renew(
        &mut self,
        now: Time,
        lease: Time,
        items: &[Item<'_>],
    ) -> Result<(), usize> {
        for (place, &(_, token)) in self.held(now, items)?.into_iter().zip(items) {
            prolong(&mut self.locks[place], token, now + lease);
            self.set_alarm(place);
        }
        Ok(())
    }

    /// Undoes the acquisition that had this client and serial, if that was granted.
    pub(super) fn forget(&mut self, now: Time, head: &Head, items: &[Item<'_>]) {
        for (name, _) in items {
            if let Some(&place) = self.places.get(*name) {
                self.end_holds(now, place, |it| {
                    (it.client, it.serial) == (head.client, head.serial)
                });
            }
        }
    }

    /// When `on_alarm` is due.
    #[inline(always)]
    pub(super) fn alarm(&self) -> Time {
        let opening = if self.opens_at == 0 { NEVER } else { self.opens_at };
        self.timers.first().map_or(NEVER, |timer| timer.0).min(opening)
    }

    pub(super) fn on_alarm(&mut self, now: Time) {
        if (1..=now).contains(&self.opens_at) {
            self.opens_at = 0;
            self.wake(now, self.locks.iter().map(|(place, _)| place).collect());
        }
        while let Some(&(_, timer)) = self.timers.first().filter(|timer| timer.0 <= now) {
            match timer {
                Timer::LeaseEnds(place) => self.end_holds(now, place, |hold| hold.end <= now),
                Timer::PatienceEnds(number) => {
                    let caller = self.stop_waiting(now, number);
                    self.answers.push((caller, Outcome::Taken));
                }
            }
        }
    }

    /// When the last lease that anybody may have runs out.
    pub(super) fn last_end(&self) -> Time {
        let holds = self.locks.iter().flat_map(|(_, lock)| &lock.holds);
        holds.map(|hold| hold.end).fold(self.opens_at, Time::max)
    }

    #[cold]
    fn sweep(&mut self, now: Time) {
        for place in Vec::from_iter(self.locks.iter().map(|(place, _)| place)) {
            self.expire(now, place);
        }
        self.locks.retain(|_, lock| !lock.holds.is_empty() || !lock.waiters.is_empty());
        self.places.retain(|_, place| self.locks.contains(*place));
        self.counts.by_client.retain(|_, count| *count > 0);
        self.sweep_above = 2 * (self.locks.len() + self.counts.by_client.len()) + FEWEST_SWEPT;
        self.last_sweep = now;
    }
}

fn prolong(lock: &mut Lock, token: u64, end: Time) {
    let holds = lock.holds.iter_mut().filter(|hold| hold.token == token);
    holds.for_each(|hold| hold.end = hold.end.max(end));
}

#[cfg(test)]
mod tests;
