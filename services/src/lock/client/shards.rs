//! A client's servers, and its requests to them.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use rustix::time::ClockId;

use crate::lock::wire::{self, Head, Item, Operation, flag, status};
use crate::lock::{Error, Options, Result};
use crate::rpc::clock::{self, MILLISECOND, Time};
use crate::rpc::{self, with_buffers};

/// How much longer than a request's patience its answer may take.
pub(super) const ANSWER_WITHIN: Time = 5000 * MILLISECOND;

/// The time by which leases are judged. Unlike the usual one, it goes on while the host is suspended.
#[inline(always)]
pub(super) fn lease_clock() -> Time {
    clock::read(ClockId::Boottime)
}

/// When a lease has to be given up that the server ends `length` after some time later than `sent`.
#[inline(always)]
pub(super) fn end_of_lease(sent: Time, length: Time) -> Time {
    // The server's clock may be faster than ours by a thousandth.
    sent.saturating_add(length - length / 1000)
}

pub(super) struct Shard {
    pub(super) client: rpc::Client,
    /// Then its silence is taken for a restart, and not for a wrong address.
    pub(super) has_answered: AtomicBool,
}

pub(super) struct Shards {
    pub(super) shards: Vec<Shard>,
    pub(super) id: u64,
    pub(super) serial: AtomicU64,
    pub(super) timeout: Duration,
}

impl Shards {
    /// The shard that has this name.
    #[inline(always)]
    pub(super) fn find(&self, name: &str) -> Result<usize> {
        if !(1..=wire::LONGEST_NAME).contains(&name.len()) {
            let (len, most) = (name.len(), wire::LONGEST_NAME);
            return Err(Error::Refused(format!("a name has {len} bytes; give from 1 to {most}")));
        }
        Ok(wire::shard_of(name, self.shards.len()))
    }

    #[inline(always)]
    pub(super) fn head(&self, shard: usize) -> Head {
        Head { shard: [shard as u16, self.shards.len() as u16], client: self.id, ..Head::default() }
    }

    #[inline(always)]
    pub(super) fn head_to_acquire(&self, shard: usize, options: &Options, patience: Time) -> Head {
        let flag = |flag, is_set| if is_set { flag } else { 0 };
        Head {
            flags: flag(flag::SHARED, options.is_shared)
                | flag(flag::FAIR, options.is_fair)
                | flag(flag::REENTRANT, options.owner.is_some()),
            serial: self.serial.fetch_add(1, Relaxed),
            owner: options.owner.unwrap_or(0),
            lease: clock::nanoseconds(options.lease),
            patience,
            ..self.head(shard)
        }
    }

    /// Makes a request, and has `read` take the numbers of a good answer.
    #[inline(always)]
    pub(super) fn ask<T>(
        &self,
        (operation, timeout): (Operation, Time),
        head: &Head,
        items: &[Item<'_>],
        read: impl FnOnce(&[u8]) -> Option<T>,
    ) -> Result<T> {
        with_buffers(|[request, answer]| {
            wire::write_request(head, items, request);
            let shard = &self.shards[usize::from(head.shard[0])];
            shard.client.exchange((operation.name(), timeout), request, Some(answer))?;
            if !shard.has_answered.load(Relaxed) {
                shard.has_answered.store(true, Relaxed);
            }
            judge(answer, head, items, read)
        })
    }

    /// Sends a request whose failure would only leave a lease to run out.
    #[inline(always)]
    pub(super) fn tell(&self, operation: Operation, head: &Head, items: &[Item<'_>]) {
        with_buffers(|[request, _]| {
            wire::write_request(head, items, request);
            let client = &self.shards[usize::from(head.shard[0])].client;
            let _ = client.exchange((operation.name(), ANSWER_WITHIN), request, None);
        });
    }
}

#[inline(always)]
pub(super) fn judge<T>(
    answer: &[u8],
    head: &Head,
    items: &[Item<'_>],
    read: impl FnOnce(&[u8]) -> Option<T>,
) -> Result<T> {
    let value = if answer.first() == Some(&status::DONE) { read(answer) } else { None };
    value.ok_or_else(|| {
        error_in(answer, head, items).unwrap_or_else(|| {
            let cause = "the lock server sent a malformed answer";
            rpc::Error::after_running(rpc::ErrorKind::Invalid, cause).into()
        })
    })
}

#[cold]
fn error_in(answer: &[u8], head: &Head, items: &[Item<'_>]) -> Option<Error> {
    let (name, number) = (items[0].0.to_owned(), wire::number(answer, 0));
    Some(match *answer.first()? {
        status::TAKEN => Error::Timeout { name, after: Duration::from_nanos(head.patience) },
        status::RECOVERING => Error::Recovering { left: Duration::from_nanos(number?) },
        status::NOT_HELD => {
            let &(name, token) = items.get(number? as usize)?;
            Error::NotHeld { name: name.to_owned(), token }
        }
        status::NO_OBJECT => Error::NoObject { name },
        status::REFUSED => Error::Refused(String::from_utf8_lossy(&answer[1..]).into()),
        _ => return None,
    })
}
