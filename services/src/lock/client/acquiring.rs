//! A request for a lock that is under way.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use super::lease::{Lease, Name};
use super::shards::{ANSWER_WITHIN, Shards, judge, lease_clock};
use crate::lock::wire::{self, Head, Operation};
use crate::lock::{Options, Result};
use crate::rpc::clock::{self, Time};
use crate::rpc::{self, Call};

/// A request for a lock. [`wait`](Self::wait) for it, or `.await` it under any executor. It is made
/// once, and fails if its server goes away.
///
/// # Cancel safety
/// Dropping it takes it out of the queue, and releases the lock if that has just been granted.
#[must_use = "a request that is dropped is cancelled"]
pub struct Acquiring {
    /// `None` once the result has been given.
    call: Option<Result<Call<Vec<u8>>>>,
    shards: Arc<Shards>,
    head: Head,
    sent: Time,
    name: Name,
}

const OVER: &str = "a request for a lock was used after it had given its result";

impl Acquiring {
    pub(super) fn start(shards: &Arc<Shards>, name: &str, options: &Options) -> Self {
        let patience = clock::nanoseconds(options.timeout.unwrap_or(shards.timeout));
        let (shard, sent) = (shards.find(name), lease_clock());
        let head = shards.head_to_acquire(*shard.as_ref().unwrap_or(&0), options, patience);
        let call = shard.map(|shard| {
            let mut request = Vec::with_capacity(size_of::<Head>() + 9 + name.len());
            wire::write_request(&head, &[(name, 0)], &mut request);
            let timeout = patience.saturating_add(ANSWER_WITHIN);
            shards.shards[shard].client.start_within((Operation::Acquire.name(), timeout), request)
        });
        Self { call: Some(call), shards: shards.clone(), head, sent, name: Name::new(name) }
    }

    /// Blocks until the lock has been granted, or the timeout.
    ///
    /// # Errors
    /// As for [`Client::lock`](crate::lock::Client::lock).
    pub fn wait(mut self) -> Result<Lease> {
        let answer = self.call.take().expect(OVER)?.wait();
        self.conclude(answer)
    }

    fn conclude(&self, answer: rpc::Result<Vec<u8>>) -> Result<Lease> {
        judge(&answer?, &self.head, &[(self.name.as_str(), 0)], |answer| {
            Lease::granted(&self.shards, (&self.head, self.sent), (answer, 0), self.name.clone())
        })
    }
}

impl Future for Acquiring {
    type Output = Result<Lease>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<Lease>> {
        let answer = match self.call.as_mut().expect(OVER) {
            Ok(call) => Ok(ready!(Pin::new(call).poll(context))),
            Err(error) => Err(error.clone()),
        };
        self.call = None;
        Poll::Ready(self.conclude(answer?))
    }
}

impl Drop for Acquiring {
    fn drop(&mut self) {
        let Some(Ok(call)) = self.call.take() else { return };
        if call.cancel().err().is_none_or(|error| error.may_have_run()) {
            self.shards.tell(Operation::Forget, &self.head, &[(self.name.as_str(), 0)]);
        }
    }
}

impl std::fmt::Debug for Acquiring {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_tuple("Acquiring").field(&self.name.as_str()).finish()
    }
}
