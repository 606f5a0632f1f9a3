//! Making streams. The engine makes a connection, on which the caller invites the listener.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use weftlink_engine::{Connection, Connector, Endpoint, Error, Result, SharedEndpoint};

use super::hub::{Core, Hub, State};
use super::{Stream, StreamId, VERSION};

/// The streams that may wait to be accepted. Further callers wait in the kernel's queue.
const BACKLOG: usize = 1024;
const WHILE_LINKING: Duration = Duration::from_micros(200);
/// How long a caller may go unnoticed.
const WHILE_IDLE: Duration = Duration::from_millis(10);

/// Another version has another name, and so is turned away.
fn service() -> String {
    format!("the byte streams of version {VERSION}")
}

/// Accepts [`Stream`]s from those who know its secret. Dropping it leaves those that it has given.
pub struct Listener {
    hub: Arc<Hub>,
    address: SocketAddr,
}

/// The part of a listener that its thread has.
pub(super) struct Door {
    listener: weftlink_engine::Listener,
    /// Those who have yet to send their invitation.
    callers: Vec<(Connection, IpAddr, Instant)>,
    window: usize,
    timeout: Duration,
}

impl Door {
    /// Returns how soon to call it again.
    pub(super) fn admit(&mut self, core: &Core) -> Duration {
        let has_callers =
            self.listener.has_callers() && core.with(|_, state| state.accepted.len() < BACKLOG);
        match has_callers.then(|| self.listener.accept()) {
            Some(Ok(Some((connection, ip)))) => self.callers.push((connection, ip, Instant::now())),
            Some(Err(error)) => log::warn!("a stream is not accepted: {error}"),
            Some(Ok(None)) | None => {}
        }
        self.callers.retain(|&(connection, ip, since)| {
            core.with(|endpoint, state| {
                let selector = connection.selector(None);
                let found = endpoint.probe(selector);
                if matches!(found, Ok(None)) && since.elapsed() < self.timeout {
                    return true;
                }
                if let Ok(Some(invitation)) = found
                    && endpoint.take_whole(connection, &mut Vec::new())
                    && state.is_listening
                    && let Ok(id) = state.add_stream(self.window)
                {
                    let theirs = StreamId::from_bits(invitation.stamp);
                    state.mux.join(endpoint, id, (connection.peer(), theirs));
                    state.accepted.push_back((id, connection, ip));
                    state.woken.append(&mut state.accepting);
                } else {
                    endpoint.hang_up(connection);
                }
                false
            })
        });
        if has_callers || !self.callers.is_empty() { WHILE_LINKING } else { WHILE_IDLE }
    }
}

impl Listener {
    #[doc(hidden)]
    pub fn start(
        endpoint: Endpoint,
        socket: SocketAddr,
        window: usize,
        timeout: Duration,
    ) -> Result<Self> {
        let endpoint = Hub::share(endpoint);
        let listener =
            weftlink_engine::Listener::of_service(&endpoint, &service(), socket, timeout)?;
        let address = listener.socket();
        let door = Door { listener, callers: Vec::new(), window, timeout };
        Ok(Self { hub: Hub::start(endpoint, Some(door))?, address })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Waits for the next stream, and gives the address of the host that it came from.
    ///
    /// # Errors
    /// In a forked child.
    pub fn accept(&self) -> io::Result<(Stream, IpAddr)> {
        self.hub.block(None, |_, state| self.next(state), |state| &mut state.accepting)
    }

    /// The same as a future, which needs no particular runtime.
    ///
    /// # Errors
    /// In a forked child.
    ///
    /// # Cancel safety
    /// Dropping the future loses no stream.
    pub async fn accept_async(&self) -> io::Result<(Stream, IpAddr)> {
        std::future::poll_fn(|context| {
            self.hub.poll(context, |_, state| self.next(state), |state| &mut state.accepting)
        })
        .await
    }

    fn next(&self, state: &mut State) -> Option<io::Result<(Stream, IpAddr)>> {
        let (id, connection, ip) = state.accepted.pop_front()?;
        Some(Ok((Stream::new(self.hub.clone(), id, connection), ip)))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = self.hub.call(|endpoint, state| {
            state.is_listening = false;
            while let Some((id, connection, _)) = state.accepted.pop_front() {
                state.remove_stream(endpoint, id);
                endpoint.hang_up(connection);
            }
        });
    }
}

impl std::fmt::Debug for Listener {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Listener").field("address", &self.address).finish_non_exhaustive()
    }
}

fn dial(endpoint: &SharedEndpoint, socket: SocketAddr, timeout: Duration) -> Result<Connection> {
    let mut connector = Connector::to_service(endpoint, &service(), socket, timeout)?;
    loop {
        match connector.poll()? {
            Some((connection, _)) => return Ok(connection),
            None => std::thread::sleep(WHILE_LINKING),
        }
    }
}

impl Stream {
    /// Tries each of the listener's addresses once.
    #[doc(hidden)]
    pub fn connect(
        endpoint: Endpoint,
        listener: &str,
        window: usize,
        timeout: Duration,
    ) -> Result<Self> {
        let (endpoint, sockets) = (Hub::share(endpoint), crate::resolve(listener)?);
        let mut dialled = dial(&endpoint, sockets[0], timeout);
        for &socket in &sockets[1..] {
            dialled = dialled.or_else(|first| dial(&endpoint, socket, timeout).or(Err(first)));
        }
        let (connection, hub) = (dialled?, Hub::start(endpoint, None)?);
        let id = hub.core.with(|endpoint, state| {
            let id = state.add_stream(window)?;
            let mut invitation = connection.envelope(0);
            invitation.stamp = id.bits();
            // SAFETY: the message has no bytes.
            let ticket = unsafe { endpoint.post_send(connection.peer(), invitation, &[], false) }?;
            endpoint.detach(ticket, None);
            Ok::<_, Error>(id)
        })?;
        let (stream, began) = (Self::new(hub.clone(), id, connection), Instant::now());
        loop {
            let is_linked = hub.call(|endpoint, state| {
                state.mux.maintain(endpoint);
                let is_linked = state.mux[id].is_linked;
                let is_there = endpoint.check_can_send(connection);
                is_there
                    .and(endpoint.check_peer(connection.peer()))
                    .map(|()| is_linked)
                    .or_else(|error| if is_linked { Ok(true) } else { Err(error) })
            });
            let is_linked = is_linked.map_err(|_| Error::Forked)?;
            if is_linked.map_err(|cause| Error::no_connection(sockets[0], cause))? {
                return Ok(stream);
            }
            if began.elapsed() > timeout {
                return Err(Error::timeout(timeout, format!("{listener} to accept a stream"), &[]));
            }
            std::thread::sleep(WHILE_LINKING);
        }
    }
}
