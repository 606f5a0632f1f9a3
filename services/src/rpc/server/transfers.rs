//! The pulls and pushes that are under way.

use std::task::Waker;

use slab::Slab;
use weftlink_engine::{Endpoint, Ticket};

use super::CallKey;
use crate::rpc::clock::Time;
use crate::rpc::hub::Woken;
use crate::rpc::{Error, ErrorKind, Result};

pub(super) struct Record {
    pub(super) call: CallKey,
    /// Until its outcome has been taken.
    pub(super) ticket: Option<Ticket>,
    /// For a pull, how many bytes have to come.
    pub(super) expected: Option<usize>,
    pub(super) deadline: Time,
    pub(super) result: Option<Result<()>>,
    pub(super) waker: Option<Waker>,
}

#[derive(Default)]
pub(super) struct Transfers {
    pub(super) records: Slab<Record>,
    /// Tells the answers to pulls apart.
    pub(super) pulls: u32,
}

impl Transfers {
    #[inline(always)]
    pub(super) fn reap(&mut self, endpoint: &mut Endpoint, woken: &mut Woken) {
        if !self.records.is_empty() {
            self.records.iter_mut().for_each(|(_, record)| record.reap(endpoint, woken));
        }
    }

    pub(super) fn expire(&mut self, endpoint: &mut Endpoint, now: Time, woken: &mut Woken) {
        if !self.records.is_empty() {
            let cause =
                "the client has not moved the bytes in time; it may not be waiting for the call";
            let error = Error::after_running(ErrorKind::Timeout, cause);
            self.fail(endpoint, |record| record.deadline <= now, &error, woken);
        }
    }

    pub(super) fn fail(
        &mut self,
        endpoint: &mut Endpoint,
        is_meant: impl Fn(&Record) -> bool,
        error: &Error,
        woken: &mut Woken,
    ) {
        for (_, record) in &mut self.records {
            if record.result.is_none() && is_meant(record) {
                record.ticket.into_iter().for_each(|ticket| endpoint.withdraw(ticket));
                record.result = Some(Err(error.clone()));
                woken.add(&mut record.waker);
            }
        }
    }

    /// Forgets a transfer. Gives its ticket if the fabric may still be using its buffer.
    pub(super) fn remove(
        &mut self,
        endpoint: &mut Endpoint,
        index: usize,
        woken: &mut Woken,
    ) -> Option<Ticket> {
        let mut record = self.records.remove(index);
        woken.add(&mut record.waker);
        if self.records.is_empty() {
            // So that a burst does not lengthen every later search.
            self.records.clear();
        }
        record.ticket.filter(|&ticket| {
            endpoint.withdraw(ticket);
            endpoint.take(ticket).is_none()
        })
    }
}

impl Record {
    #[inline(never)]
    pub(super) fn reap(&mut self, endpoint: &mut Endpoint, woken: &mut Woken) {
        let Some(outcome) = self.ticket.and_then(|ticket| endpoint.take(ticket)) else { return };
        self.ticket = None;
        self.result.get_or_insert_with(|| match outcome {
            Ok(got) if self.expected.is_some_and(|len| len != got.len) => {
                Err(Error::after_running(ErrorKind::Invalid, "the client sent too few bytes"))
            }
            Ok(_) => Ok(()),
            Err(cause) => Err(failed(cause)),
        });
        woken.add(&mut self.waker);
    }
}

pub(super) fn failed(cause: weftlink_engine::Error) -> Error {
    let kind = match cause {
        weftlink_engine::Error::PeerLost { .. } => ErrorKind::ConnectionLost,
        weftlink_engine::Error::Abandoned { .. } => ErrorKind::Cancelled,
        _ => ErrorKind::Invalid,
    };
    Error::after_running(kind, format_args!("a transfer has failed: {cause}"))
}
