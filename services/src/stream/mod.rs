//! Byte streams on the engine.
//!
//! A [`Mux`] is the protocol: it carries any number of streams on the link to each peer, and never
//! blocks. [`Stream`] and [`Listener`] add a lock and waiting for Rust programs, and the preload
//! library adds its own for programs that were written for TCP.

mod flow;
#[cfg(test)]
mod formats;
pub(crate) mod greeting;
mod handle;
mod hub;
mod inbox;
mod line;
mod listener;
mod mux;
mod settings;
pub(crate) mod wire;

#[doc(hidden)]
pub use self::flow::Flow;
#[doc(hidden)]
pub use self::greeting::{ConnectionName, Greeting};
pub use self::handle::Stream;
pub use self::listener::Listener;
#[doc(hidden)]
pub use self::mux::{Change, Mux};
#[doc(hidden)]
pub use self::settings::{PortList, SocketSettings, buffer_setting};
use self::wire::VERSION;
#[doc(hidden)]
pub use self::wire::{Signals, StreamId};
