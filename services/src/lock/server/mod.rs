//! The handle to a lock server.

mod desk;
#[cfg(test)]
mod formats;
mod ledger;
mod objects;
mod table;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use weftlink_engine::{Error, Result};

use self::desk::Desk;
use self::ledger::Ledger;
use super::wire;
use crate::rpc::{self, Site, clock};

const LONGEST_MAX_LEASE: Duration = Duration::from_secs(24 * 3600);

/// A lock server's state file, its limit, and its share of the names.
#[derive(Clone, Debug)]
#[must_use]
pub struct Config {
    state_file: PathBuf,
    max_lease: Duration,
    shard: (usize, usize),
}

impl Config {
    /// The file is made if need be. It has to outlive the server, and go with it to any other host:
    /// it is how the next one knows what this one may have granted.
    pub fn new(state_file: impl Into<PathBuf>) -> Self {
        Self { state_file: state_file.into(), max_lease: Duration::from_secs(60), shard: (1, 1) }
    }

    /// The longest lease that it grants, up to a day. The default is a minute. After a crash, the
    /// next server may have to wait this long.
    pub fn max_lease(self, max_lease: Duration) -> Self {
        Self { max_lease, ..self }
    }

    /// It is server `number`, from 1, in its clients' list of `count`. The default is 1 of 1.
    pub fn shard(self, number: usize, count: usize) -> Self {
        Self { shard: (number, count), ..self }
    }
}

/// Serves locks and objects on a thread of its own. Dropping it shuts it down.
#[derive(Debug)]
pub struct Server {
    server: rpc::Server,
    recovery: Duration,
}

impl Server {
    /// For the crate that links the backends.
    #[doc(hidden)]
    pub fn start(site: &Site<'_>, config: &Config) -> Result<Self> {
        let Config { ref state_file, max_lease, shard: (number, count) } = *config;
        let shard = u16::try_from(count).ok().filter(|_| (1..=count).contains(&number));
        let shard = shard.map(|count| [number as u16 - 1, count]).ok_or_else(|| {
            Error::Argument(format!("there is no shard {number}/{count}; they count from 1"))
        })?;
        if !(Duration::from_millis(1)..=LONGEST_MAX_LEASE).contains(&max_lease) {
            let cause = format!("the longest lease is {max_lease:?}; give from 1ms to 24h");
            return Err(Error::Argument(cause));
        }
        let ledger = Ledger::open(state_file)?;
        let recovery = Duration::from_nanos(ledger.longest_lease());
        let make = move || Desk::new(ledger, shard, clock::nanoseconds(max_lease));
        // Each request that waits has a place in its client's window.
        let limits = rpc::Config::new()
            .max_calls_per_client(rpc::wire::LARGEST_WINDOW)
            .max_calls_per_thread(table::MOST_IN_ALL);
        let server = rpc::Server::launch(site, wire::SERVICE, &limits, [make].into_iter())?;
        Ok(Self { server, recovery })
    }

    /// Where it listens. If it was given port 0, this has the port that it got.
    pub fn address(&self) -> SocketAddr {
        self.server.address()
    }

    /// For how long after its start it grants nothing, because earlier leases may still run.
    pub fn recovery(&self) -> Duration {
        self.recovery
    }
}
