//! The handle to a server.
//!
//! Each polling thread has an endpoint and a listener of its own, and shares nothing with the others.
//! The first listens at the server's address, and sends most callers on to the others' ports.

mod config;
mod poller;
mod request;
mod service;
mod sessions;
mod tasks;
mod transfer;
mod transfers;
mod workers;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::Duration;

use weftlink_engine::{Endpoint, Listener, Result};
use weftlink_transport::Ports;
use weftlink_transport::thread::spawn_without_signals;

pub use self::config::Config;
pub(crate) use self::poller::Handlers;
use self::poller::{Home, Poller};
pub use self::request::{Request, Responder};
use self::service::Dispatcher;
pub use self::service::{HandlerError, RunOn, Service};
pub(crate) use self::sessions::CallKey;
use self::sessions::Sessions;
pub use self::transfer::Transfer;
use self::workers::Workers;
use super::hub::Hub;
use super::{clock, wire};

/// How long a server that is dropped waits for its open calls.
const DRAIN_ON_DROP: Duration = Duration::from_secs(5);

/// Where a server is to run. It comes from the crate that links the backends.
#[doc(hidden)]
pub struct Site<'a> {
    pub socket: SocketAddr,
    /// For its further threads.
    pub ports: Ports,
    pub timeout: Duration,
    pub open_endpoint: &'a dyn Fn() -> Result<Endpoint>,
}

/// Serves calls on threads of its own. Dropping it is a [`shutdown`](Self::shutdown) with 5 s.
pub struct Server {
    address: SocketAddr,
    threads: Vec<(Arc<Home>, JoinHandle<()>)>,
    /// How many of them have ended with no call unanswered.
    drained: Arc<AtomicUsize>,
}

fn no_thread(cause: std::io::Error) -> weftlink_engine::Error {
    weftlink_transport::Error::system("start a thread", cause).into()
}

impl Server {
    /// For the crate that links the backends.
    #[doc(hidden)]
    pub fn start(site: &Site<'_>, service: Service, config: &Config) -> Result<Self> {
        service.check()?;
        config.check()?;
        let cpus = || std::thread::available_parallelism().map_or(1, usize::from);
        let count = if service.needs_workers() { config.workers.unwrap_or_else(cpus) } else { 0 };
        let workers = Arc::new(Workers::start(count).map_err(no_thread)?);
        let makers =
            std::iter::repeat_n((service, workers), config.threads).map(|(service, workers)| {
                || Dispatcher { service, workers, tasks: Default::default() }
            });
        Self::launch(site, wire::SERVICE, config, makers)
    }

    /// Starts a thread for each of `makers`, which gives that thread its handlers.
    pub(crate) fn launch<H: Handlers>(
        site: &Site<'_>,
        name: &str,
        config: &Config,
        makers: impl ExactSizeIterator<Item = impl FnOnce() -> H + Send + 'static>,
    ) -> Result<Self> {
        let (terms, mut opened) = (config.check()?, Vec::new());
        for index in 0..makers.len() {
            let hub = Hub::new((site.open_endpoint)()?, Sessions::new(terms, config.capacity));
            let listen = |port| {
                let socket = SocketAddr::new(site.socket.ip(), port);
                Listener::of_service(&hub.endpoint, name, socket, site.timeout)
            };
            let (first, last) = match index {
                0 => (site.socket.port(), site.socket.port()),
                _ => site.ports.range().map_or((0, 0), |ports| ports.into_inner()),
            };
            let listener = (first..last).find_map(|port| listen(port).ok());
            let listener = listener.map_or_else(|| listen(last), Ok)?;
            let max_message = terms.max_message as usize;
            opened.push((listener, Arc::new(Home { hub, max_message, timeout: site.timeout })));
        }
        let mut others = Vec::from_iter(opened[1..].iter().map(|it| it.0.socket().port()));
        let address = opened[0].0.socket();
        let mut server = Self { address, threads: Vec::new(), drained: Arc::default() };
        for ((listener, home), make) in opened.into_iter().zip(makers) {
            let poller = Poller::new(home.clone(), listener, std::mem::take(&mut others));
            let drained = server.drained.clone();
            let run = move || _ = drained.fetch_add(poller.run(make()).into(), Relaxed);
            let thread = spawn_without_signals("weftlink-serve", run).map_err(no_thread)?;
            server.threads.push((home, thread));
        }
        Ok(server)
    }

    /// Where it listens. If it was given port 0, this has the port that it got.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// How many clients it has. One that has gone is counted for about 100 ms more.
    pub fn clients(&self) -> usize {
        let count = |home: &Home| home.hub.with(home.entry(), |_, it| it.len()).unwrap_or(0);
        self.threads.iter().map(|(home, _)| count(home)).sum()
    }

    /// Stops listening, refuses new calls, and waits up to `grace` for the replies to those that have
    /// come. Returns whether all had one. The rest are cancelled, and their clients disconnected.
    ///
    /// It does not wait for a worker after that, but it has to for a handler on a polling thread.
    pub fn shutdown(mut self, grace: Duration) -> bool {
        self.stop(grace)
    }

    fn stop(&mut self, grace: Duration) -> bool {
        let (threads, close_by) = (std::mem::take(&mut self.threads), clock::after(grace));
        if threads.iter().any(|(home, _)| home.hub.is_forked()) {
            // A forked child does not have the threads.
            std::mem::forget(threads);
            return false;
        }
        for (home, _) in &threads {
            let _ = home.hub.with(home.entry(), |endpoint, sessions| {
                endpoint.catch_up();
                sessions.advance(endpoint);
                sessions.close_by = Some(close_by.min(clock::NEVER - 1));
                endpoint.stir();
            });
        }
        let count = threads.len();
        for (_, thread) in threads {
            // Otherwise a handler has owned the server.
            if thread.thread().id() != std::thread::current().id() {
                let _ = thread.join();
            }
        }
        self.drained.load(Relaxed) == count
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop(DRAIN_ON_DROP);
    }
}

impl std::fmt::Debug for Server {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Server").field("address", &self.address).finish_non_exhaustive()
    }
}
