//! Transfers of KV-cache pages.
//!
//! The handles ([`Agent`], [`Pool`], [`Peer`], [`Transfer`]) only write in the agent's book. Its
//! thread does the rest: it has a session for each peer, which has an exchange for each transfer.
//! Pages travel as the engine's messages, which both ends cut by the same plan.

mod agent;
mod book;
mod driver;
mod event;
#[cfg(test)]
mod formats;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod layout;
mod pages;
mod peer;
mod plan;
mod pool;
mod session;
mod status;
mod store;
mod ticket;
mod transfer;
mod wire;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use self::agent::Agent;
pub use self::event::{Direction, Event, Notification};
pub use self::layout::{Layout, Order};
pub use self::pages::Pages;
pub use self::peer::Peer;
pub use self::pool::Pool;
pub use self::ticket::Ticket;
pub use self::transfer::Transfer;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
