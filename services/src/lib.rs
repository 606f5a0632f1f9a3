//! Weftlink's services between processes that share no job.

#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
pub mod kv;
pub mod lock;
pub mod rpc;
pub mod stream;
