//! Collectives that another process runs.
//!
//! A rank calls at its [`Server`]'s door, and gets a *proxy* there: an endpoint and a thread that
//! stand in for it. The ranks swap their proxies' addresses, so servers need no list of each other,
//! and jobs share nothing but a process. For each collective, the rank lends its buffers to its
//! proxy and sends it an order. The proxies run the plan among themselves, and each reports its end.

mod attach;
mod errand;
#[cfg(test)]
mod formats;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
mod line;
mod proxy;
mod server;
mod socket;
mod wire;

use std::time::Duration;

pub use attach::attach;
pub use server::{DEFAULT_MAX_QUEUE, LONGEST_QUEUE, Server};
pub use socket::resolve;

const SERVICE: &str = "offload";
/// For each step of the set-up that waits for no other rank.
const PATIENCE: Duration = Duration::from_secs(30);
