//! Finds and authenticates the ranks of a Weftlink job.
//!
//! A [`Job`] says who this process is. At a [`Rendezvous`] every rank connects to rank 0, the
//! root, proves that it knows the job's [`Secret`], and swaps addresses with the others.
//! Connections are authenticated when they open. What follows is neither signed nor encrypted.

mod connection;
mod deadline;
mod error;
mod handshake;
mod job;
mod lobby;
mod member;
mod rendezvous;
mod root;
mod secret;
mod socket;
#[cfg(test)]
mod tests;
mod wire;

pub use error::Error;
pub use job::{Job, MAX_RANKS, under_launcher};
pub use rendezvous::Rendezvous;
pub use secret::{Secret, random_bytes};
pub use wire::MAX_SHARE_BYTES;
