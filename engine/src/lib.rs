//! Weftlink's protocols, written once for every backend.
//!
//! An [`Endpoint`] is the state machine: it knows peers and not ranks, takes raw pointers, never
//! blocks and takes no lock. A [`SharedEndpoint`] adds the lock and the waiting. A [`Channel`]
//! numbers some of its peers, and offers the calls that are sound from safe Rust. Without a job,
//! a [`Listener`] and a [`Connector`] make a [`Connection`].

mod address;
mod channel;
mod domain;
mod endpoint;
mod environment;
mod error;
pub mod flight;
#[cfg(all(test, not(loom)))]
mod formats;
#[cfg(all(any(test, fuzzing), not(loom)))]
#[doc(hidden)]
pub mod fuzz;
mod listener;
mod request;
mod scope;
mod selector;
mod shared;
mod tuning_file;
mod window;
mod wire;

pub use address::Address;
pub use channel::{Channel, Status};
pub use domain::{Domain, Offer};
pub use endpoint::{
    Borrowed, Claim, Combine, Config, Connection, Counters, Decision, Endpoint, Envelope,
    GpuDirect, History, Lent, Outcome, PastCall, PeerId, RailCounters, RawBuffer, Registration,
    Selector, Sink, Ticket,
};
pub use environment::Environment;
pub use error::{Error, PeerName, Result, StartUpError};
pub use listener::{Connector, Listener, ListenerTicket};
pub use request::{Completion, OwnedBuffer, Request};
pub use scope::{InDevice, InHost, Scope, ScopedReceive, ScopedRequest};
pub use selector::{Any, Source, Tag};
pub use shared::{Guard, Progress, SharedEndpoint, Task, interruptible};
pub use tuning_file::TuningFile;
pub use weftlink_memory::device::Vendor;
pub use window::{Window, WindowBuilder};
pub use wire::Vote;
