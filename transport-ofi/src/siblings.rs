//! Keeps a dropped transport's endpoint open while others in this process may still touch it.
//!
//! Within one process the `shm` provider does not map a peer's queue again, but uses the peer's
//! own mapping, even after the peer has closed and unmapped it. An endpoint that is only kept is
//! never polled, so it does nothing.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use weftlink_transport::{Error, ErrorKind, Result};

use crate::address::Address;

/// Empty until its transport is dropped.
type Keep = Mutex<Option<Box<dyn Send>>>;

/// By the instance in the transport's address.
static KEEPS: Mutex<BTreeMap<u64, Weak<Keep>>> = Mutex::new(BTreeMap::new());

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) struct Siblings {
    own: Arc<Keep>,
    others: BTreeMap<u64, Arc<Keep>>,
}

impl Siblings {
    pub(crate) fn join(address: &Address) -> Self {
        let (own, mut keeps) = (Arc::default(), lock(&KEEPS));
        keeps.retain(|_, keep| keep.strong_count() > 0);
        keeps.insert(address.instance, Arc::downgrade(&own));
        Self { own, others: BTreeMap::new() }
    }

    /// Must come before the provider learns of the peer.
    pub(crate) fn hold(&mut self, peer: &Address) -> Result<()> {
        if peer.process == std::process::id() {
            let keep = lock(&KEEPS).get(&peer.instance).and_then(Weak::upgrade);
            let gone = || Error::new(ErrorKind::Unreachable, "the peer has closed its transport");
            self.others.insert(peer.instance, keep.ok_or_else(gone)?);
        }
        Ok(())
    }

    /// Drops `endpoint` once no sibling holds it.
    pub(crate) fn leave(self, endpoint: Box<dyn Send>) {
        *lock(&self.own) = Some(endpoint);
    }
}
