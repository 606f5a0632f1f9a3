//! Transfers of KV-cache pages.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use pyo3::prelude::*;
use weftlink::kv::{self, Direction, Event, Layout, Order, Pages, Ticket};
use weftlink::{Error, Reach, Result};

use crate::arguments::{self, Span};
use crate::errors::{Exception, Raises, closed};
use crate::start::builder;
use crate::waiting::{SIGNALS_EVERY, apart, blocking, drop_soon, lock, poll};

const ORDERS: &[(&str, Order)] =
    &[("heads_first", Order::HeadsFirst), ("tokens_first", Order::TokensFirst)];

/// Something that Python can close while other threads use it. It is locked only with the GIL.
struct Closable<T>(&'static str, Mutex<Option<Arc<T>>>);

impl<T: Send + Sync> Closable<T> {
    fn new(name: &'static str, value: T) -> Self {
        Self(name, Mutex::new(Some(Arc::new(value))))
    }

    fn get(&self) -> Result<Arc<T>> {
        lock(&self.1).clone().ok_or_else(|| closed(self.0))
    }

    fn close(&self, python: Python<'_>) {
        let value = lock(&self.1).take();
        python.detach(|| drop_soon(value));
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Shape {
    pages: usize,
    page_bytes: usize,
    page_stride: Option<usize>,
    planes: usize,
    planes_apart: bool,
    heads: Option<(usize, usize, usize)>,
    tokens: Option<usize>,
    order: String,
}

impl Shape {
    fn layout(&self, layers: usize) -> Result<Layout> {
        let order = arguments::named("the order", &self.order, ORDERS)?;
        let mut layout = Layout::new(layers, self.pages, self.page_bytes);
        layout = match self.planes_apart {
            true => layout.planes_apart(self.planes),
            false => layout.planes(self.planes),
        };
        if let Some((first, end, model_heads)) = self.heads {
            layout = layout.heads(first..end, model_heads);
        }
        if let Some(tokens) = self.tokens {
            layout = layout.tokens(tokens, order);
        }
        if let Some(bytes) = self.page_stride {
            layout = layout.page_stride(bytes);
        }
        Ok(layout)
    }
}

/// An event's kind, its peer, a notification's tag, pool and direction, and its error.
type Described = (&'static str, Peer, Option<(u64, String, &'static str)>, Option<PyErr>);

fn describe(event: Event) -> Option<Described> {
    let exception = |error| PyErr::from(Exception::from(error));
    Some(match event {
        Event::Connected(peer) => ("connected", Peer(peer), None, None),
        Event::Disconnected { peer, cause, .. } => {
            ("disconnected", Peer(peer), None, Some(exception(cause)))
        }
        Event::Notified(it) => {
            let direction = if it.direction == Direction::Push { "push" } else { "pull" };
            let error = it.result.err().map(exception);
            ("notified", Peer(it.peer), Some((it.tag, it.pool, direction)), error)
        }
        _ => return None,
    })
}

#[pyclass(frozen, module = "weftlink._native")]
pub(crate) struct Agent(Closable<kv::Agent>);

#[pymethods]
impl Agent {
    #[new]
    fn new(
        python: Python<'_>,
        settings: HashMap<String, String>,
        timeout: Option<f64>,
        this_host_only: bool,
    ) -> Raises<Self> {
        let reach = if this_host_only { Reach::ThisHost } else { Reach::AnyHost };
        let agent = python.detach(|| builder(settings, timeout)?.kv_agent(reach))?;
        Ok(Self(Closable::new("agent", agent)))
    }

    fn ticket(&self) -> Raises<Vec<u8>> {
        Ok(self.0.get()?.ticket().to_bytes().to_vec())
    }

    fn connect(&self, python: Python<'_>, ticket: &[u8]) -> Raises<Peer> {
        let (agent, ticket) = (self.0.get()?, Ticket::from_bytes(ticket)?);
        blocking(python, || false, |end| apart(end, move || agent.connect(&ticket))).map(Peer)
    }

    fn register(
        &self,
        python: Python<'_>,
        name: &str,
        shape: Shape,
        layers: Vec<Span>,
        owner: Py<PyAny>,
    ) -> Raises<Pool> {
        let (agent, layout) = (self.0.get()?, shape.layout(layers.len())?);
        let pool = python.detach(|| {
            let start = |&span: &Span| match layout.layer_bytes() {
                needed if needed <= span.1 => Ok(arguments::bytes(span)?.cast()),
                needed => Err(Error::Length(format!("a layer has {} bytes of {needed}", span.1))),
            };
            let starts = layers.iter().map(start).collect::<Result<Vec<_>>>()?;
            // SAFETY: the layers are long enough, and their owner is dropped after the pool.
            unsafe { agent.register(name, &layout, &starts) }
        })?;
        Ok(Pool(Closable::new("pool", (pool, owner))))
    }

    fn next_event(&self, python: Python<'_>, timeout: f64) -> Raises<Option<Described>> {
        let deadline = Instant::now() + arguments::duration(timeout)?;
        loop {
            let (agent, left) = (self.0.get()?, deadline.saturating_duration_since(Instant::now()));
            let event = python.detach(move || agent.next_event(left.min(SIGNALS_EVERY)))?;
            match event.and_then(describe) {
                None if !left.is_zero() => python.check_signals()?,
                event => return Ok(event),
            }
        }
    }

    fn close(&self, python: Python<'_>) {
        self.0.close(python);
    }
}

#[pyclass(frozen, module = "weftlink._native")]
pub(crate) struct Pool(Closable<(kv::Pool, Py<PyAny>)>);

#[pymethods]
impl Pool {
    fn revoke(&self, python: Python<'_>, tag: u64) -> Raises<()> {
        let pool = self.0.get()?;
        Ok(python.detach(|| pool.0.revoke(tag))?)
    }

    fn close(&self, python: Python<'_>) {
        self.0.close(python);
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Wanted {
    pages: Vec<u32>,
    remote_pool: String,
    remote_pages: Vec<u32>,
    layers: Option<(usize, usize, usize)>,
    notify: Option<u64>,
    layer_by_layer: bool,
}

#[pyclass(frozen, module = "weftlink._native")]
pub(crate) struct Peer(kv::Peer);

#[pymethods]
impl Peer {
    #[getter]
    fn id(&self) -> u64 {
        self.0.id()
    }

    #[getter]
    fn backend(&self) -> &str {
        self.0.backend()
    }

    fn start(
        &self,
        python: Python<'_>,
        is_push: bool,
        pool: &Pool,
        what: Wanted,
    ) -> Raises<Transfer> {
        let pool = pool.0.get()?;
        let mut pages = Pages::new(&pool.0, &what.pages, &what.remote_pool, &what.remote_pages);
        if let Some((first, end, first_remote)) = what.layers {
            pages = pages.layers(first..end, first_remote);
        }
        if let Some(tag) = what.notify {
            pages = pages.notify(tag);
        }
        if what.layer_by_layer {
            pages = pages.layer_by_layer();
        }
        let start = if is_push { kv::Peer::push } else { kv::Peer::pull };
        Ok(Transfer(python.detach(|| start(&self.0, &pages))?))
    }

    fn disconnect(&self, python: Python<'_>) {
        python.detach(|| self.0.disconnect());
    }
}

#[pyclass(frozen, module = "weftlink._native")]
pub(crate) struct Transfer(kv::Transfer);

#[pymethods]
impl Transfer {
    fn release_layers(&self, python: Python<'_>, count: usize) -> Raises<()> {
        Ok(python.detach(|| self.0.release_layers(count))?)
    }

    fn layers_done(&self) -> usize {
        self.0.layers_done()
    }

    fn is_done(&self) -> bool {
        self.0.is_done()
    }

    /// For that many layers, or else for its end.
    fn wait(&self, python: Python<'_>, layers: Option<usize>) -> Raises<()> {
        let transfer = &self.0;
        let is_over =
            || transfer.is_done() || layers.is_some_and(|it| transfer.layers_done() >= it);
        blocking(
            python,
            || false,
            |should_end| {
                poll(should_end, || is_over().then_some(()))?;
                layers.map_or_else(|| transfer.wait(), |count| transfer.wait_for_layers(count))
            },
        )
    }

    fn cancel(&self, python: Python<'_>) {
        python.detach(|| self.0.cancel());
    }
}
