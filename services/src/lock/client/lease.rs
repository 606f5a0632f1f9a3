//! A lock that is held.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::shards::{ANSWER_WITHIN, Shards, end_of_lease, lease_clock};
use crate::lock::wire::{self, Head, Items, Operation};
use crate::lock::{Error, Result};
use crate::rpc::clock::Time;

/// A short name needs no allocation.
#[derive(Clone)]
pub(super) struct Name(SmallVec<[u8; 32]>);

impl Name {
    #[inline(always)]
    pub(super) fn new(name: &str) -> Self {
        Self(SmallVec::from_slice(name.as_bytes()))
    }

    #[inline(always)]
    pub(super) fn as_str(&self) -> &str {
        // SAFETY: they are the bytes of a `str`.
        unsafe { str::from_utf8_unchecked(&self.0) }
    }
}

/// A lock that has been granted, until it is released or its lease runs out.
///
/// Dropping it sends a release, and does not wait for the answer. If the connection has ended, that
/// blocks while it tries to make another, for up to 5 s.
#[must_use = "a lease that is dropped releases its lock"]
pub struct Lease {
    shards: Arc<Shards>,
    shard: usize,
    name: Name,
    token: u64,
    length: Time,
    /// On the lease clock, and no later than the server's. It is 0 once the lock is not held.
    end: Time,
}

impl Lease {
    /// The lease at this place of the answer to a request that was `sent` then.
    #[inline(always)]
    pub(super) fn granted(
        shards: &Arc<Shards>,
        (head, sent): (&Head, Time),
        (answer, place): (&[u8], usize),
        name: Name,
    ) -> Option<Self> {
        let (waited, token) = (wire::number(answer, 0)?, wire::number(answer, 1 + place)?);
        let (shard, end) =
            (head.shard[0].into(), end_of_lease(sent, waited.checked_add(head.lease)?));
        Some(Self { shards: shards.clone(), shard, name, token, length: head.lease, end })
    }

    /// The lock's name.
    pub fn name(&self) -> &str {
        self.name.as_str()
    }

    /// The fencing token, which is above that of every earlier grant of this lock. Send it with each
    /// write, and have the storage refuse one that is below the highest that it has seen.
    pub fn token(&self) -> u64 {
        self.token
    }

    /// For how long nobody else can be granted the lock, whatever happens to the server or the
    /// network. It only reads the clock.
    pub fn time_left(&self) -> Duration {
        Duration::from_nanos(self.end.saturating_sub(lease_clock()))
    }

    /// Whether any time is left. A process can be paused right after this, so only the
    /// [`token`](Self::token) makes a write safe.
    pub fn is_valid(&self) -> bool {
        self.end > lease_clock()
    }

    /// Makes it last for its whole length again, from now. It waits for the server no longer than the
    /// time that is left.
    ///
    /// # Errors
    /// [`Error::NotHeld`] if it has been lost, and it is then not valid. After [`Error::Call`] it
    /// lasts as long as it would have.
    pub fn renew(&mut self) -> Result<()> {
        Self::renew_all(std::slice::from_mut(self))
    }

    /// Releases the lock, and waits for the server to say so.
    ///
    /// # Errors
    /// [`Error::NotHeld`] if it had been lost, or [`Error::Call`].
    pub fn release(mut self) -> Result<()> {
        self.end = 0;
        let (head, item) = (self.shards.head(self.shard), (self.name(), self.token));
        self.shards.ask((Operation::Release, ANSWER_WITHIN), &head, &[item], |_| Some(()))
    }

    /// [`renew`](Self::renew) for each, in one round trip for each server.
    ///
    /// # Errors
    /// The first. The others have been renewed even so.
    pub fn renew_all(leases: &mut [Self]) -> Result<()> {
        Self::in_batches(leases, Operation::Renew)
    }

    /// [`release`](Self::release) for each, in one round trip for each server.
    ///
    /// # Errors
    /// The first. The others have been released even so.
    pub fn release_all(mut leases: Vec<Self>) -> Result<()> {
        Self::in_batches(&mut leases, Operation::Release)
    }

    fn in_batches(leases: &mut [Self], operation: Operation) -> Result<()> {
        let group = |lease: &Self| (Arc::as_ptr(&lease.shards), lease.shard, lease.length);
        let mut sorted = SmallVec::<[&mut Self; 2]>::from_iter(leases);
        sorted.sort_by_key(|lease| group(lease));
        let groups = sorted.chunk_by_mut(|a, b| group(a) == group(b));
        let batches = groups.flat_map(|group| group.chunks_mut(wire::LARGEST_BATCH));
        let results =
            SmallVec::<[_; 1]>::from_iter(batches.map(|it| Self::in_batch(it, operation)));
        results.into_iter().collect()
    }

    fn in_batch(batch: &mut [&mut Self], operation: Operation) -> Result<()> {
        let (first, sent) = (&*batch[0], lease_clock());
        let head = Head { lease: first.length, ..first.shards.head(first.shard) };
        let left = batch.iter().map(|lease| lease.end.saturating_sub(sent)).min().unwrap_or(0);
        let is_renewal = operation == Operation::Renew;
        let result = if is_renewal && left == 0 {
            Err(Error::NotHeld { name: first.name().to_owned(), token: first.token })
        } else {
            let items = Items::from_iter(batch.iter().map(|lease| (lease.name(), lease.token)));
            let timeout = if is_renewal { left.min(ANSWER_WITHIN) } else { ANSWER_WITHIN };
            first.shards.ask((operation, timeout), &head, &items, |_| Some(()))
        };
        let is_lost = matches!(result, Err(Error::NotHeld { .. }));
        if is_lost && batch.len() > 1 {
            let each =
                Vec::from_iter(batch.chunks_mut(1).map(|one| Self::in_batch(one, operation)));
            return each.into_iter().collect();
        }
        for lease in batch {
            if is_lost || !is_renewal {
                lease.end = 0;
            } else if result.is_ok() {
                lease.end = lease.end.max(end_of_lease(sent, head.lease));
            }
        }
        result
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.end != 0 && self.is_valid() {
            let item = (self.name(), self.token);
            self.shards.tell(Operation::Release, &self.shards.head(self.shard), &[item]);
        }
    }
}

impl std::fmt::Debug for Lease {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{:?} with token {}, for {:?}", self.name(), self.token, self.time_left())
    }
}
