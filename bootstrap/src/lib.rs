//! Finds and authenticates the ranks of a Weftlink job.
//!
//! A [`Job`] says who this process is. Its [`Secret`] keeps strangers out.

mod error;
mod job;
mod secret;

pub use error::Error;
pub use job::{Job, MAX_RANKS, under_launcher};
pub use secret::{Secret, random_bytes};
