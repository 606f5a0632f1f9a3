//! The handle to a connection with another agent.

use std::sync::{Arc, OnceLock, Weak};

use weftlink_engine::{Counters, Endpoint, Error, PeerName, Result};
use weftlink_transport::fork;

use super::driver::Shared;
use super::session::Session;
use super::{Direction, Pages, Transfer};

/// Another agent, over one connection. Either end can push and pull. Dropping the handle leaves the
/// connection open.
#[derive(Clone)]
pub struct Peer(pub(super) Arc<Facts>);

pub(super) struct Facts {
    /// Weak, for the agent keeps peers in its sessions and its events.
    pub(super) agent: Weak<Shared>,
    pub(super) id: u64,
    pub(super) name: PeerName,
    pub(super) backend: String,
    pub(super) generation: u32,
    /// Why the connection is ending, or has ended.
    pub(super) loss: OnceLock<Error>,
}

impl Peer {
    /// A number above 0 that no other connection of this agent ever has.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// What errors call it.
    pub fn name(&self) -> PeerName {
        self.0.name
    }

    /// The name of the backend that carries its pages.
    pub fn backend(&self) -> &str {
        &self.0.backend
    }

    /// What has been sent to its agent, and received from it.
    ///
    /// # Errors
    /// Why the connection has ended.
    pub fn counters(&self) -> Result<Counters> {
        self.with(|endpoint, session| endpoint.counters(session.connection.peer()))
    }

    /// Starts to copy pages to the peer. Kernels that wrote them must have finished.
    ///
    /// # Errors
    /// [`Error::Argument`] for what is wrong at this end, or why the connection has ended. The peer
    /// then hears nothing. What is wrong at its end fails the transfer.
    pub fn push(&self, pages: &Pages<'_>) -> Result<Transfer> {
        self.start(Direction::Push, pages)
    }

    /// Starts to copy pages from the peer.
    ///
    /// # Errors
    /// As for [`push`](Self::push).
    pub fn pull(&self, pages: &Pages<'_>) -> Result<Transfer> {
        self.start(Direction::Pull, pages)
    }

    fn start(&self, direction: Direction, pages: &Pages<'_>) -> Result<Transfer> {
        if Arc::as_ptr(&pages.pool.shared) != self.0.agent.as_ptr() {
            let name = pages.pool.name();
            let cause = format!("pool {name:?} is another agent's; use a peer of that agent");
            return Err(Error::Argument(cause));
        }
        let (first_layer, open) = pages.open(direction).map_err(Error::Argument)?;
        let layers = open.layers;
        let released = if pages.is_layer_by_layer { 0 } else { layers };
        let (key, status) = self.with(|endpoint, session| {
            let (key, status) = session.start(endpoint, (&pages.pool.store, first_layer), open)?;
            session.release(endpoint, key, released);
            Ok((key, status))
        })?;
        Ok(Transfer { peer: self.clone(), key, status, layers, released: released.into() })
    }

    /// Ends the connection, and fails the transfers that either end has started. It returns when
    /// none of them touches any page here.
    pub fn disconnect(&self) {
        let Some(agent) = self.0.agent.upgrade() else { return };
        // It fails only in a forked child, which has no connection.
        let _ = agent.drive_until(|endpoint, book| {
            let Some(session) = book.sessions.get_mut(&self.id()) else { return true };
            session.close(endpoint, Error::peer_lost(self.name(), "it has been disconnected"));
            false
        });
    }

    pub(super) fn check_process(&self) -> Result<()> {
        if self.0.generation == fork::generation() { Ok(()) } else { Err(Error::Forked) }
    }

    fn with<T>(&self, action: impl FnOnce(&mut Endpoint, &mut Session) -> Result<T>) -> Result<T> {
        let loss = || self.0.loss.get().cloned().unwrap_or(Error::StaleRequest);
        self.0.agent.upgrade().ok_or_else(loss)?.with(|endpoint, book| {
            let session = book.sessions.get_mut(&self.id()).filter(|it| !it.is_closing());
            action(endpoint, session.ok_or_else(loss)?)
        })
    }

    /// The end of a connection fails its transfers, so there is then nothing to do or to report.
    pub(super) fn if_connected(&self, action: impl FnOnce(&mut Endpoint, &mut Session)) {
        let _ = self.with(|endpoint, session| {
            action(endpoint, session);
            Ok(())
        });
    }
}

impl PartialEq for Peer {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Peer {}

impl std::fmt::Debug for Peer {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{} (connection {}, by {})", self.name(), self.id(), self.backend())
    }
}
