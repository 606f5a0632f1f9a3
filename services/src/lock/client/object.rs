//! A shared 64-bit object.

use std::sync::Arc;

use super::shards::Shards;
use crate::lock::Result;
use crate::lock::wire::{self, Head, Operation};
use crate::rpc::clock;

/// A number that a server keeps under a name, until it is removed or that server ends. Each call is
/// one round trip, is atomic, and is done at most once.
///
/// # Errors
/// Every call can fail with [`NoObject`](crate::lock::Error::NoObject) or
/// [`Call`](crate::lock::Error::Call).
#[derive(Clone)]
pub struct Object {
    pub(super) shards: Arc<Shards>,
    pub(super) name: Box<str>,
}

impl Object {
    pub(super) fn apply(&self, operation: Operation, operand: u64, expected: u64) -> Result<u64> {
        let head = Head { owner: expected, ..self.shards.head(self.shards.find(&self.name)?) };
        let (timeout, item) = (clock::nanoseconds(self.shards.timeout), (&*self.name, operand));
        self.shards.ask((operation, timeout), &head, &[item], |answer| wire::number(answer, 0))
    }

    /// Its value.
    pub fn load(&self) -> Result<u64> {
        self.fetch_add(0)
    }

    /// Sets it, and gives the old value.
    pub fn swap(&self, value: u64) -> Result<u64> {
        self.apply(Operation::Store, value, 0)
    }

    /// Adds to it, wrapping round, and gives the old value.
    pub fn fetch_add(&self, value: u64) -> Result<u64> {
        self.apply(Operation::FetchAdd, value, 0)
    }

    /// Sets it if it is `expected`. Gives the old value either way.
    pub fn compare_swap(&self, expected: u64, value: u64) -> Result<u64> {
        self.apply(Operation::CompareSwap, value, expected)
    }

    /// Removes it for every client, and gives its last value.
    pub fn remove(&self) -> Result<u64> {
        self.apply(Operation::Remove, 0, 0)
    }
}

impl std::fmt::Debug for Object {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_tuple("Object").field(&self.name).finish()
    }
}
