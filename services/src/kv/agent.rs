//! The handle to an agent.

use std::net::IpAddr;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use weftlink_engine::{Connector, Endpoint, Listener, Result};
use weftlink_transport::thread::spawn_without_signals;

use super::driver::Shared;
use super::{Event, Peer, Ticket};

const CONNECT_POLL: Duration = Duration::from_micros(500);

/// One process's end of any number of KV-cache transfers: it has pools, and peers that come and go.
///
/// A thread of its own accepts peers and moves pages, so the program need not call it meanwhile.
/// Dropping it disconnects every peer.
pub struct Agent {
    pub(super) shared: Arc<Shared>,
    ticket: Ticket,
    thread: Option<JoinHandle<()>>,
}

impl Agent {
    /// For the crate that links the backends.
    #[doc(hidden)]
    pub fn start(endpoint: Endpoint, ip: IpAddr, timeout: Duration) -> Result<Self> {
        let shared = Arc::new(Shared::new(endpoint, timeout));
        let listener = Listener::new(&shared.endpoint, ip, timeout)?;
        let (ticket, driven) = (Ticket(listener.ticket()), shared.clone());
        let thread = spawn_without_signals("weftlink-kv", move || driven.run(listener))
            .map_err(|cause| weftlink_transport::Error::system("start a thread", cause))?;
        Ok(Self { shared, ticket, thread: Some(thread) })
    }

    /// What other agents connect with, as often as they like. They need the same secret too.
    pub fn ticket(&self) -> Ticket {
        self.ticket
    }

    /// Connects to the agent that has this ticket.
    ///
    /// # Errors
    /// [`NoConnection`](weftlink_engine::Error::NoConnection) or
    /// [`Timeout`](weftlink_engine::Error::Timeout).
    pub fn connect(&self, ticket: &Ticket) -> Result<Peer> {
        let Shared { endpoint, timeout, .. } = &*self.shared;
        self.shared.check_process()?;
        let mut connector =
            self.shared.turns.take(|| Connector::new(endpoint, &ticket.0, *timeout))?;
        loop {
            if let Some((connection, _)) = self.shared.turns.take(|| connector.poll())? {
                return self.shared.add_peer(connection, false);
            }
            std::thread::sleep(CONNECT_POLL);
        }
    }

    /// The oldest unread event, or `None` if there is none within `timeout`.
    ///
    /// # Errors
    /// [`Forked`](weftlink_engine::Error::Forked).
    pub fn next_event(&self, timeout: Duration) -> Result<Option<Event>> {
        self.shared.check_process()?;
        Ok(self.shared.events.next(timeout))
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        if self.shared.stop().is_err() {
            // A forked child does not have the thread.
            std::mem::forget(thread);
        } else if thread.thread().id() != std::thread::current().id() {
            // Otherwise a waker that the thread woke has owned the agent.
            let _ = thread.join();
        }
    }
}

impl std::fmt::Debug for Agent {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Agent").field("ticket", &self.ticket).finish_non_exhaustive()
    }
}
