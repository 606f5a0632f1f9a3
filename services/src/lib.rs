//! Weftlink's services between processes that share no job.

mod address;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
pub mod kv;
pub mod lock;
pub mod rpc;
pub mod stream;
mod turns;
mod waking;

#[doc(hidden)]
pub use self::address::resolve;
