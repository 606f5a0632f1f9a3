//! A server's threads and limits.

use weftlink_engine::{Error, Result};

use crate::rpc::wire::{LARGEST_WINDOW, Terms};

/// A server's threads and limits.
#[derive(Clone, Debug)]
#[must_use]
pub struct Config {
    pub(super) threads: usize,
    pub(super) workers: Option<usize>,
    window: usize,
    pub(super) capacity: usize,
    max_message: usize,
}

impl Default for Config {
    fn default() -> Self {
        Self { threads: 1, workers: None, window: 128, capacity: 1 << 16, max_message: 1 << 20 }
    }
}

impl Config {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many threads poll, up to 256. Clients are dealt out to them in turn. The default is 1.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// How many threads run the handlers that are [for workers](super::RunOn::Workers), up to 4,096.
    /// The default is one for each CPU. None is started unless there is such a handler.
    pub fn workers(self, workers: usize) -> Self {
        Self { workers: Some(workers), ..self }
    }

    /// How many unanswered calls a client may have, up to 4,096. Its later ones wait at its end. The
    /// default is 128.
    pub fn max_calls_per_client(self, calls: usize) -> Self {
        Self { window: calls, ..self }
    }

    /// How many unanswered calls a polling thread may have. Beyond it, a client that has any is told
    /// that the server is [`Busy`](crate::rpc::ErrorKind::Busy). The default is 65,536.
    pub fn max_calls_per_thread(self, calls: usize) -> Self {
        Self { capacity: calls, ..self }
    }

    /// The longest argument or reply that rides in a message, up to 1 GiB. What is lent has no
    /// limit. The default is 1 MiB.
    pub fn max_message_bytes(self, bytes: usize) -> Self {
        Self { max_message: bytes, ..self }
    }

    pub(super) fn check(&self) -> Result<Terms> {
        for (name, value, most) in [
            ("threads", self.threads, 256),
            ("workers", self.workers.unwrap_or(1), 4096),
            ("max_calls_per_client", self.window, LARGEST_WINDOW),
            ("max_calls_per_thread", self.capacity, 1 << 30),
            ("max_message_bytes", self.max_message, 1 << 30),
        ] {
            if !(1..=most).contains(&value) {
                let cause = format!("a server's {name} is {value}; give from 1 to {most}");
                return Err(Error::Argument(cause));
            }
        }
        Ok(Terms { window: self.window as u32, max_message: self.max_message as u32 })
    }
}
