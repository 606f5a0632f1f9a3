//! Transfers of KV-cache pages between processes that share no job.
//!
//! Each process has an [`Agent`] with named [`Pool`]s. One connects with the other's [`Ticket`], and
//! either can then push or pull [`Pages`]. The other's program takes no part, and gets one
//! [`Notification`] at the end.
//!
//! ```
//! use std::time::Duration;
//! use weftlink::kv::{Event, Layout, Pages};
//! use weftlink::{Builder, Reach};
//!
//! let builder = Builder::new().secret("sixteen characters or more");
//! let layout = Layout::new(2, 64, 4096);
//! let decode = builder.clone().kv_agent(Reach::ThisHost)?;
//! let destination = decode.allocate("cache", &layout)?;
//!
//! let prefill = builder.kv_agent(Reach::ThisHost)?;
//! let source = prefill.allocate("cache", &layout)?;
//! source.write(1, 5, &[7; 4096])?;
//! let peer = prefill.connect(&decode.ticket())?;
//! peer.push(&Pages::new(&source, &[5, 6], "cache", &[40, 9]).notify(1))?.wait()?;
//!
//! while let Some(event) = decode.next_event(Duration::from_secs(60))? {
//!     if let Event::Notified(notification) = event {
//!         notification.result?;
//!         break;
//!     }
//! }
//! let mut page = [0; 4096];
//! destination.read(1, 40, &mut page)?;
//! assert_eq!(page, [7; 4096]);
//! # Ok::<(), weftlink::Error>(())
//! ```

pub use weftlink_services::kv::{
    Agent, Direction, Event, Layout, Notification, Order, Pages, Peer, Pool, Ticket, Transfer,
};

use crate::{Builder, Reach, Result};

impl Builder {
    /// Starts an agent for [KV-cache transfers](crate::kv), which belongs to no job. Its peers need
    /// its secret: `WEFTLINK_SECRET`, or else the user's key file.
    ///
    /// With [`Reach::AnyHost`] it listens on the first interface that `WEFTLINK_DEVICES` allows.
    ///
    /// # Errors
    /// A setting that is malformed, a key file that cannot be used, or a backend that is unknown or
    /// unavailable.
    pub fn kv_agent(self, reach: Reach) -> Result<Agent> {
        let (endpoint, ip, timeout) = self.open_endpoint(reach)?;
        Agent::start(endpoint, ip, timeout)
    }
}
