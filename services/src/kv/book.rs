//! All that an agent knows, under its endpoint's lock.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use weftlink_engine::Endpoint;

use super::session::Session;
use super::store::Store;

/// How often it looks for what no message announces: timeouts, and the loss of an idle peer.
const INSPECT_EVERY: Duration = Duration::from_millis(5);

pub(super) type Pools = HashMap<String, Offered>;

/// A pool, as peers find it.
pub(super) struct Offered {
    pub(super) store: Arc<Store>,
    pub(super) revoked: HashSet<u64>,
}

#[derive(Default)]
pub(super) struct Book {
    pub(super) pools: Pools,
    /// By the ids of their peers.
    pub(super) sessions: BTreeMap<u64, Session>,
    pub(super) last_id: u64,
    /// To be woken once the lock is released.
    pub(super) woken: Vec<Waker>,
    pub(super) is_stopping: bool,
    inspected: Option<Instant>,
}

impl Book {
    /// Does a bounded amount of work. Returns whether it did any.
    pub(super) fn advance(&mut self, endpoint: &mut Endpoint, now: Instant) -> bool {
        let inspects = self.inspected.is_none_or(|last| now >= last + INSPECT_EVERY);
        if inspects {
            self.inspected = Some(now);
        }
        let mut happened = false;
        self.sessions.retain(|_, session| {
            if inspects {
                session.inspect(endpoint, now);
            } else if session.is_idle() && !endpoint.has_waiting() {
                return true;
            }
            happened |= session.advance(endpoint, &self.pools, now);
            self.woken.append(&mut session.woken);
            !session.try_to_hang_up(endpoint, now)
        });
        happened
    }
}
