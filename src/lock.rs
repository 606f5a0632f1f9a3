//! Named locks with leases and fencing tokens, and shared 64-bit objects, for processes that share no
//! job. `weftlink lock serve` runs a [`Server`], or a program can.
//!
//! ```
//! use std::time::Duration;
//! use weftlink::Builder;
//! use weftlink::lock::{Config, Options};
//!
//! # let folder = tempfile::tempdir()?;
//! # let state_file = folder.path().join("state");
//! let builder = Builder::new().secret("sixteen characters or more");
//! let server = builder.clone().lock_server("127.0.0.1:0", &Config::new(state_file))?;
//!
//! let locks = builder.lock_client(&server.address().to_string())?;
//! let options = Options::new().fair().lease(Duration::from_secs(30));
//! let mut lease = locks.lock("table/7", &options)?;
//! assert!(locks.try_lock("table/7", &options)?.is_none());
//! lease.renew()?;
//! let token = lease.token();
//! lease.release()?;
//! assert!(locks.lock("table/7", &options)?.token() > token);
//!
//! assert_eq!(locks.object("next id", 100)?.fetch_add(1)?, 100);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub use weftlink_services::lock::{
    Acquiring, Client, Config, Error, Lease, Object, Options, Result, Server,
};

use crate::Builder;

impl Builder {
    /// Starts a [lock server](crate::lock) at `host:port`.
    ///
    /// # Errors
    /// A state file that is damaged, in use or cannot be written, or as for
    /// [`rpc_server`](Self::rpc_server).
    pub fn lock_server(self, address: &str, config: &Config) -> crate::Result<Server> {
        self.at_site(address, |site| Server::start(site, config))
    }

    /// Makes a client of the [lock server](crate::lock) at `host:port`, or of several that share the
    /// names, separated by commas and in the order of their shards. It connects on first use.
    ///
    /// # Errors
    /// A malformed address or setting, a key file that cannot be used, or a backend that is unknown
    /// or unavailable.
    pub fn lock_client(self, servers: &str) -> crate::Result<Client> {
        Client::new(servers, self.start_up_timeout()?, |server| self.endpoint_towards(server))
    }
}
