//! A server's methods, and where each runs.

use std::future::poll_fn;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::tasks::{Task, Tasks};
use super::workers::Workers;
use super::{Handlers, Request, Responder};
use crate::rpc::{Error, ErrorKind, Method, id_of, method};

/// What a typed handler fails with. Its text reaches the client, as [`ErrorKind::Failed`].
pub type HandlerError = Box<dyn std::error::Error + Send + Sync>;

pub(super) type Handler = dyn Fn(&mut Request) + Send + Sync;

/// Where a handler runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RunOn {
    /// The thread that polls its client, between two polls. This is the fastest, and keeps a client's
    /// calls in order. That thread's other calls wait meanwhile.
    Poller,
    /// Any of the workers. It may block.
    Workers,
}

#[derive(Clone)]
enum Body {
    Plain(RunOn, Arc<Handler>),
    Async(Arc<dyn Fn(Request) -> Task + Send + Sync>),
}

#[derive(Clone)]
struct Row {
    id: u64,
    name: String,
    body: Body,
}

/// The methods of a server. No two may have one name.
#[derive(Clone, Default)]
#[must_use]
pub struct Service {
    /// In the order of their ids.
    rows: Vec<Row>,
}

impl Service {
    /// One with no methods.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a method whose handler returns its reply.
    pub fn method<A: DeserializeOwned, R: Serialize>(
        self,
        method: Method<A, R>,
        run_on: RunOn,
        handler: impl Fn(&Request, A) -> Result<R, HandlerError> + Send + Sync + 'static,
    ) -> Self {
        self.raw(method.name, run_on, move |request| {
            if let Some(argument) = decode(request) {
                request.reply_with(handler(request, argument));
            }
        })
    }

    /// Adds one whose handler may answer later, from any thread. It is called on the polling thread.
    pub fn deferred<A: DeserializeOwned, R: Serialize>(
        self,
        method: Method<A, R>,
        handler: impl Fn(Responder<R>, A) + Send + Sync + 'static,
    ) -> Self {
        self.raw(method.name, RunOn::Poller, move |request| {
            if let Some(argument) = decode(request) {
                handler(Responder { request: request.defer(), reply: PhantomData }, argument);
            }
        })
    }

    /// Adds one whose handler is async. The polling thread runs it, and serves other calls while it
    /// awaits a transfer, a call of its own, or anything else that needs no particular runtime.
    /// Tokio's timers and sockets panic here: use [`deferred`](Self::deferred), and spawn.
    pub fn asynchronous<A: DeserializeOwned + 'static, R: Serialize + 'static>(
        self,
        method: Method<A, R>,
        handler: impl AsyncFn(&Request, A) -> Result<R, HandlerError> + Send + Sync + 'static,
    ) -> Self {
        let handler = Arc::new(handler);
        let start = move |request: Request| -> Task {
            let handler = handler.clone();
            Box::pin(async move {
                // As a local, it is dropped while a panic unwinds.
                let mut request = request;
                if let Some(argument) = decode(&mut request) {
                    match catching(async { handler(&request, argument).await }).await {
                        Ok(result) => request.reply_with(result),
                        Err(panic) => request.reject_for_panic(&*panic),
                    }
                }
            })
        };
        self.add(method.name, Body::Async(Arc::new(start)))
    }

    /// Adds one that takes and gives bytes. Its handler calls [`Request::reply`], [`Request::fail`]
    /// or [`Request::defer`].
    pub fn raw(
        self,
        name: &str,
        run_on: RunOn,
        handler: impl Fn(&mut Request) + Send + Sync + 'static,
    ) -> Self {
        self.add(name, Body::Plain(run_on, Arc::new(handler)))
    }

    fn add(mut self, name: &str, body: Body) -> Self {
        let id = id_of(name);
        let place = self.rows.partition_point(|row| row.id < id);
        self.rows.insert(place, Row { id, name: name.to_owned(), body });
        self
    }

    pub(super) fn check(&self) -> weftlink_engine::Result<()> {
        let Some(pair) = self.rows.windows(2).find(|pair| pair[0].id == pair[1].id) else {
            return Ok(());
        };
        Err(weftlink_engine::Error::Argument(format!(
            "the methods {:?} and {:?} cannot be told apart; rename one",
            pair[0].name, pair[1].name
        )))
    }

    pub(super) fn needs_workers(&self) -> bool {
        self.rows.iter().any(|row| matches!(row.body, Body::Plain(RunOn::Workers, _)))
    }

    #[inline(always)]
    fn row(&self, id: u64) -> Option<&Row> {
        Some(&self.rows[self.rows.binary_search_by_key(&id, |row| row.id).ok()?])
    }
}

impl std::fmt::Debug for Service {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_set().entries(self.rows.iter().map(|row| &row.name)).finish()
    }
}

#[inline(always)]
fn decode<A: DeserializeOwned>(request: &mut Request) -> Option<A> {
    let refuse = |cause| Error::before_running(ErrorKind::Invalid, format!("its argument {cause}"));
    method::decode(request.argument()).map_err(|cause| request.reject(&refuse(cause))).ok()
}

/// A service, on one polling thread.
pub(super) struct Dispatcher {
    pub(super) service: Service,
    pub(super) workers: Arc<Workers>,
    pub(super) tasks: Tasks,
}

impl Handlers for Dispatcher {
    #[inline(always)]
    fn handle(&mut self, request: &mut Request) {
        match self.service.row(request.method()).map(|row| &row.body) {
            Some(Body::Plain(RunOn::Poller, handler)) => handler(request),
            Some(Body::Plain(RunOn::Workers, it)) => {
                self.workers.add((request.defer(), it.clone()))
            }
            Some(Body::Async(start)) => {
                let task = start(request.defer());
                self.tasks.start(&request.home, task);
            }
            None => {
                let mut names = Vec::from_iter(self.service.rows.iter().map(|row| &*row.name));
                names.sort_unstable();
                let cause = format!("the server has no such method; it has: {}", names.join(", "));
                request.reject(&Error::before_running(ErrorKind::UnknownMethod, cause));
            }
        }
    }

    fn name_of(&self, method: u64) -> Option<&str> {
        self.service.row(method).map(|row| &*row.name)
    }

    fn on_task_woken(&mut self, task: usize) {
        self.tasks.resume(task);
    }
}

async fn catching<T>(future: impl Future<Output = T>) -> std::thread::Result<T> {
    let mut future = pin!(future);
    poll_fn(|context| match catch_unwind(AssertUnwindSafe(|| future.as_mut().poll(context))) {
        Ok(polled) => polled.map(Ok),
        Err(panic) => Poll::Ready(Err(panic)),
    })
    .await
}
