//! Finds and authenticates the ranks of a Weftlink job.
//!
//! A [`Job`] says who this process is. At a [`Rendezvous`] every rank calls rank 0, the root,
//! proves that it knows the job's [`Secret`], and is given a place in a tree, over which the ranks
//! swap their addresses.
//! Connections are authenticated when they open. What follows is neither signed nor encrypted.

mod call;
mod connection;
mod contact;
mod deadline;
mod error;
mod handshake;
mod job;
mod lobby;
mod member;
mod network;
mod rendezvous;
mod root;
mod secret;
mod socket;
#[cfg(test)]
mod tests;
mod tree;
mod wire;

pub use contact::{Contact, Reach, RootListener};
pub use error::Error;
pub use job::{Job, MAX_RANKS, under_launcher};
pub use rendezvous::Rendezvous;
pub use secret::{Secret, random_bytes};
pub use wire::MAX_SHARE_BYTES;
