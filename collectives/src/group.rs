//! What the collectives of one communicator share.

use std::cell::UnsafeCell;
use std::collections::VecDeque;
use std::sync::Arc;

use weftlink_engine::{Endpoint, PeerId, Result};

use crate::Chooser;
use crate::executor::{Bound, Plan, Scratch};
use crate::reshard::Cache;

/// How many of the last calls' fingerprints are kept, for errors and flight records.
const REMEMBERED: usize = 32;
const CACHED_PLANS: usize = 16;
const POOLED_SCRATCH: usize = 4;

pub(crate) struct Group {
    pub(crate) rank: usize,
    pub(crate) peers: Box<[PeerId]>,
    /// Keeps the collectives' messages apart from all others.
    pub(crate) context: u32,
    pub(crate) chooser: Arc<Chooser>,
    ledger: UnsafeCell<Ledger>,
}

// SAFETY: the cell is touched only under the endpoint's lock.
unsafe impl Sync for Group {}

impl Group {
    pub(crate) fn new(rank: usize, peers: &[PeerId], context: u32, chooser: Arc<Chooser>) -> Self {
        Self { rank, peers: peers.into(), context, chooser, ledger: UnsafeCell::default() }
    }

    /// The borrow of the group's own endpoint stands for its lock.
    #[inline(always)]
    pub(crate) fn ledger<'a>(&'a self, _: &'a Endpoint) -> &'a Ledger {
        // SAFETY: this crate passes no other endpoint.
        unsafe { &*self.ledger.get() }
    }

    #[inline(always)]
    pub(crate) fn ledger_mut<'a>(&'a self, _: &'a mut Endpoint) -> &'a mut Ledger {
        // SAFETY: as in `ledger`, and the borrow is exclusive.
        unsafe { &mut *self.ledger.get() }
    }
}

/// What a communicator keeps from one collective to the next.
#[derive(Default)]
pub(crate) struct Ledger {
    pub(crate) calls: Calls,
    pub(crate) plans: Plans,
    pub(crate) conversions: Cache,
    /// That of [`Calls::blocking`]. It is as large as any has needed, so a warm one allocates nothing.
    pub(crate) blocking_scratch: Scratch,
    pool: Vec<Scratch>,
}

impl Ledger {
    pub(crate) fn take_scratch(&mut self) -> Scratch {
        self.pool.pop().unwrap_or_default()
    }

    pub(crate) fn return_scratch(&mut self, scratch: Scratch) {
        if self.pool.len() < POOLED_SCRATCH {
            self.pool.push(scratch);
        }
    }
}

/// Recent plans, with their counts and roots, of which a fingerprint has only the low bits.
#[derive(Default)]
pub(crate) struct Plans([Option<(usize, usize, Plan)>; CACHED_PLANS]);

impl Plans {
    /// The plan of a call whose blocks do not vary, and which has no operation of the user's.
    #[inline(always)]
    pub(crate) fn get(&mut self, group: &Group, bound: &Bound, stamp: u64) -> Result<&Plan> {
        let (count, root) = (bound.call.count, bound.call.root);
        let place = stamp.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - CACHED_PLANS.ilog2());
        let cached = &mut self.0[place as usize];
        if cached.as_ref().is_none_or(|it| (it.2.stamp, it.0, it.1) != (stamp, count, root)) {
            *cached = Some((count, root, Plan::new(group, bound)?));
        }
        Ok(&cached.as_ref().expect("it has just been filled").2)
    }
}

/// The calls that have been made, by number.
#[derive(Default)]
pub(crate) struct Calls {
    pub(crate) made: u64,
    stamps: [u64; REMEMBERED],
    /// The blocking one that is under way.
    pub(crate) blocking: Option<u64>,
    /// The others that have not ended, in order.
    unfinished: VecDeque<u64>,
    pub(crate) first_failed: Option<u64>,
}

impl Calls {
    /// Gives a call its number.
    #[inline(always)]
    pub(crate) fn count(&mut self, stamp: u64) -> u64 {
        self.stamps[self.made as usize % REMEMBERED] = stamp;
        self.made += 1;
        self.made - 1
    }

    /// Passes over calls that were made elsewhere, so that the next has this number.
    pub(crate) fn skip_to(&mut self, number: u64) {
        for skipped in (self.made..number).rev().take(REMEMBERED) {
            self.stamps[skipped as usize % REMEMBERED] = u64::MAX;
        }
        self.made = number;
    }

    /// Gives its number to a call that does not block.
    pub(crate) fn enter(&mut self, stamp: u64) -> u64 {
        let number = self.count(stamp);
        self.unfinished.push_back(number);
        number
    }

    /// It and all later ones never count as ended.
    pub(crate) fn fail(&mut self, number: u64) {
        self.leave(number);
        self.first_failed = Some(self.first_failed.map_or(number, |first| first.min(number)));
    }

    pub(crate) fn leave(&mut self, number: u64) {
        if let Ok(index) = self.unfinished.binary_search(&number) {
            self.unfinished.remove(index);
        }
    }

    /// Of those that do not block.
    pub(crate) fn oldest_unfinished(&self) -> Option<u64> {
        self.unfinished.front().copied()
    }

    /// For a call that has been made.
    pub(crate) fn has_ended(&self, number: u64) -> bool {
        self.first_failed.is_none_or(|first| number < first)
            && self.blocking != Some(number)
            && self.unfinished.binary_search(&number).is_err()
    }

    pub(crate) fn stamp_of(&self, number: u64) -> Option<u64> {
        let age = self.made.checked_sub(number)?;
        (1..=REMEMBERED as u64).contains(&age).then(|| self.stamps[number as usize % REMEMBERED])
    }
}
