//! The server's door, which gives each client a thread and a proxy.

use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use weftlink_engine::{Connection, Endpoint, Error, Listener, Result, SharedEndpoint};

use crate::line::Line;
use crate::proxy::Proxy;
use crate::wire::{self, MAX_ANSWER_BYTES};
use crate::{PATIENCE, SERVICE};

/// How many collectives a client may have unfinished, unless the server is told otherwise.
pub const DEFAULT_MAX_QUEUE: usize = 32;
/// The most that it can be told.
pub const LONGEST_QUEUE: usize = 4096;
const MAX_CLIENTS: usize = 1024;
/// No event announces the steps of a connection that is being made.
const NAP: Duration = Duration::from_micros(200);
/// How long an endpoint that closes waits for its peers to take what it has sent.
const LINGER: Duration = Duration::from_secs(2);

type Open = Box<dyn Fn() -> Result<Endpoint> + Send + Sync>;

/// Runs the collectives of any number of ranks and jobs.
pub struct Server {
    listener: Listener,
    door: Door,
}

struct Door {
    endpoint: SharedEndpoint,
    open: Open,
    max_queue: usize,
    clients: AtomicUsize,
}

fn share(mut endpoint: Endpoint) -> SharedEndpoint {
    // Proxies wait for each other, and may outnumber the cores.
    endpoint.config_mut().crowded = true;
    SharedEndpoint::new(endpoint, LINGER).with_timeout(PATIENCE)
}

impl Server {
    /// Listens at `socket`. `open` makes an endpoint that has the clients' secret.
    ///
    /// # Errors
    /// Those of `open`, or [`Error::System`].
    pub fn new(socket: SocketAddr, max_queue: usize, open: Open) -> Result<Self> {
        let endpoint = share(open()?);
        let listener = Listener::of_service(&endpoint, SERVICE, socket, PATIENCE)?;
        let max_queue = max_queue.clamp(1, LONGEST_QUEUE);
        Ok(Self { listener, door: Door { endpoint, open, max_queue, clients: 0.into() } })
    }

    /// Where it listens.
    pub fn socket(&self) -> SocketAddr {
        self.listener.socket()
    }

    /// Serves until it `is_stopping`. Collectives that are unfinished by then fail.
    pub fn run(self, is_stopping: &AtomicBool) {
        let Self { mut listener, door } = self;
        let (door, patient) = (&door, door.endpoint.with_timeout(Duration::MAX));
        std::thread::scope(move |scope| {
            while !is_stopping.load(Relaxed) {
                match listener.accept() {
                    Ok(Some((connection, _))) => {
                        let thread = std::thread::Builder::new().name("weftlink-proxy".to_owned());
                        let spawned =
                            thread.spawn_scoped(scope, move || door.serve(connection, is_stopping));
                        if let Err(cause) = spawned {
                            log::warn!(
                                "a client is turned away, for no thread can be started: {cause}"
                            );
                            door.hang_up(connection);
                        }
                    }
                    Ok(None) if listener.has_callers() => std::thread::sleep(NAP),
                    Ok(None) => drop(
                        patient
                            .wait_any(&[], || is_stopping.load(Relaxed) || listener.has_callers()),
                    ),
                    Err(error) => {
                        log::warn!("a client could not be accepted: {error}");
                        // The cause may last, as a lack of descriptors does.
                        std::thread::sleep(100 * NAP);
                    }
                }
            }
        });
    }
}

impl Door {
    /// A client's thread.
    fn serve(&self, connection: Connection, is_stopping: &AtomicBool) {
        let others = self.clients.fetch_add(1, Relaxed);
        let served = catch_unwind(AssertUnwindSafe(|| {
            let opened = self.open_proxy(connection, others, is_stopping);
            self.hang_up(connection);
            let (endpoint, id) = opened?;
            Proxy::meet_client(endpoint, id, self.max_queue, is_stopping)?.serve(is_stopping);
            Ok::<(), Error>(())
        }));
        self.clients.fetch_sub(1, Relaxed);
        if let Ok(Err(error)) = served {
            log::info!("a client was not taken on: {error}");
        }
    }

    /// Gives a proxy's endpoint, and the id of its client's communicator.
    fn open_proxy(
        &self,
        connection: Connection,
        others: usize,
        is_stopping: &AtomicBool,
    ) -> Result<(SharedEndpoint, u32)> {
        let line = Line::over(&self.endpoint, connection);
        let hello = line.receive(MAX_ANSWER_BYTES, || is_stopping.load(Relaxed))?;
        let opened = wire::read_hello(&hello).and_then(|id| {
            if others >= MAX_CLIENTS {
                let cause =
                    format!("it has {MAX_CLIENTS} clients, which is the limit; use more servers");
                return Err(Error::Argument(cause));
            }
            Ok(((self.open)()?, id))
        });
        let address = opened.as_ref().map(|(endpoint, _)| endpoint.address().to_bytes());
        line.send(&wire::write_answer(address.as_deref().map_err(|error| *error)))?;
        opened.map(|(endpoint, id)| (share(endpoint), id))
    }

    fn hang_up(&self, connection: Connection) {
        // SAFETY: the endpoint stays in its place.
        unsafe { self.endpoint.with_endpoint(|endpoint| endpoint.hang_up(connection)) }
    }
}
