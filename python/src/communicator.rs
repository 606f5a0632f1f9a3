//! Python's handle to a communicator.
//!
//! A call that is given an *owner* does not block, and keeps that object until it has ended. The
//! package sees to it that the owner, or else the blocked caller, keeps the buffers alive.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use weftlink::{Any, Error, Result, Source, Tag};
use weftlink_collectives::Planned;
use weftlink_collectives::reshard::Conversion;
use weftlink_engine::{RawBuffer, Ticket};

use crate::arguments::{self, Span};
use crate::collectives::{Combination, Described, Side, plan};
use crate::errors::{Raises, closed};
use crate::progress::Job;
use crate::request::{Completions, Request};
use crate::waiting::{blocking, lock};

#[pyclass(frozen, module = "weftlink._native")]
pub(crate) struct Communicator {
    #[pyo3(get)]
    rank: usize,
    #[pyo3(get)]
    size: usize,
    /// Locked only with the GIL, so never across a fork.
    open: Mutex<Option<Open>>,
    is_closed: AtomicBool,
}

/// A call has its own copy, so that another thread can close the communicator meanwhile.
#[derive(Clone)]
pub(crate) struct Open {
    pub(crate) communicator: Arc<weftlink::Communicator>,
    pub(crate) job: Arc<Job>,
}

/// Lets a plan's pointers into the closure that runs without the GIL, on the same thread.
struct Ready(Planned);

// SAFETY: its pointers are buffers that were lent to the call, and not to a thread.
unsafe impl Send for Ready {}

impl Ready {
    fn into_inner(self) -> Planned {
        self.0
    }
}

impl Communicator {
    pub(crate) fn of_job(world: weftlink::Communicator) -> Self {
        let job = Arc::new(Job::new(world.channel().endpoint()));
        Self::new(world, job)
    }

    fn new(communicator: weftlink::Communicator, job: Arc<Job>) -> Self {
        let (rank, size) = (communicator.rank(), communicator.size());
        let open = Mutex::new(Some(Open { communicator: Arc::new(communicator), job }));
        Self { rank, size, open, is_closed: false.into() }
    }

    pub(crate) fn open(&self) -> Result<Open> {
        let open = lock(&self.open).clone().ok_or_else(|| closed("group"))?;
        open.job.progress.check_process()?;
        Ok(open)
    }

    /// The same for all its handles, whatever their timeouts, for as long as it lives.
    fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    pub(crate) fn call<T: Send>(
        &self,
        python: Python<'_>,
        Open { communicator, job }: &Open,
        body: impl FnOnce(&weftlink::Communicator) -> Result<T> + Send,
    ) -> Raises<T> {
        let _visit = job.progress.visit();
        blocking(python, || self.is_closed.load(Relaxed), |_| body(communicator))
    }

    fn start(
        &self,
        python: Python<'_>,
        open: &Open,
        (owner, is_receive): (Py<PyAny>, bool),
        post: impl FnOnce(&weftlink::Communicator) -> Result<Ticket> + Send,
    ) -> Raises<Request> {
        let Open { communicator, job } = open;
        job.start_thread()?;
        let _visit = job.progress.visit();
        let ticket = python.detach(|| post(communicator))?;
        let place = (communicator.channel(), self.id());
        let operation = job.progress.adopt(place, (ticket, is_receive), owner);
        Ok(Request { progress: job.progress.clone(), operation })
    }
}

#[pymethods]
impl Communicator {
    #[pyo3(signature = (kind, input, output, combination, root, owner, timeout = None))]
    #[expect(clippy::too_many_arguments)]
    fn collective(
        &self,
        python: Python<'_>,
        kind: &str,
        input: Side,
        output: Side,
        combination: Option<Combination>,
        root: i64,
        owner: Option<Py<PyAny>>,
        timeout: Option<f64>,
    ) -> Raises<Option<Request>> {
        let mut open = self.open()?;
        if let Some(seconds) = timeout {
            open.communicator =
                open.communicator.with_timeout(arguments::duration(seconds)?).into();
        }
        let planned = {
            let _visit = open.job.progress.visit();
            Ready(plan(&open.communicator, kind, [input, output], combination, root)?)
        };
        let Some(owner) = owner else {
            // SAFETY: the blocked caller keeps the buffers.
            return self
                .call(python, &open, |_| unsafe { planned.into_inner().run() })
                .map(|()| None);
        };
        // SAFETY: the owner keeps the buffers, and is kept until the ticket has ended.
        let post = |_: &_| Ok(unsafe { planned.into_inner().start() });
        self.start(python, &open, (owner, false), post).map(Some)
    }

    fn send(
        &self,
        python: Python<'_>,
        data: Span,
        to: i64,
        tag: u64,
        owner: Py<PyAny>,
    ) -> Raises<Request> {
        self.start(python, &self.open()?, (owner, false), |communicator| {
            let (data, to) = (RawBuffer::detect(arguments::bytes(data)?)?, arguments::rank(to)?);
            // SAFETY: the owner keeps the buffer, and is kept until the ticket has ended.
            unsafe { communicator.channel().post_send_from(data, to, tag, false) }
        })
    }

    fn recv(
        &self,
        python: Python<'_>,
        buffer: Span,
        source: Option<i64>,
        tag: Option<u64>,
        owner: Py<PyAny>,
    ) -> Raises<Request> {
        let source = source.map(arguments::rank).transpose()?.map_or(Any.into(), Source::from);
        let tag = tag.map_or(Any.into(), Tag::from);
        self.start(python, &self.open()?, (owner, true), |communicator| {
            let buffer = RawBuffer::detect(arguments::bytes(buffer)?)?;
            // SAFETY: the owner keeps the buffer, and is kept until the ticket has ended.
            unsafe { communicator.channel().post_recv_into(buffer, source, tag) }
        })
    }

    fn reshard(
        &self,
        python: Python<'_>,
        tensor: (Vec<usize>, String),
        layouts: (Described, Described),
        shards: (Span, Span),
        owner: Py<PyAny>,
    ) -> Raises<Request> {
        let ((shape, data_type), (from, to), (input, output)) = (tensor, layouts, shards);
        let (from, to, data_type) =
            (from.layout()?, to.layout()?, arguments::data_type(&data_type)?);
        self.start(python, &self.open()?, (owner, false), |communicator| {
            let start = |layout: &weftlink::reshard::Layout, span: Span| {
                let needed = layout.shard_len(&shape, self.rank)?.saturating_mul(data_type.size());
                if span.1 != needed {
                    let cause = format!("a shard has {} bytes, but needs {needed}", span.1);
                    return Err(Error::Length(cause));
                }
                Ok(arguments::bytes(span)?.cast())
            };
            let starts = [start(&from, input)?, start(&to, output)?];
            let conversion = Conversion { shape: &shape, data_type, layouts: [&from, &to] };
            // SAFETY: the owner keeps the shards, whose lengths have been checked.
            unsafe { communicator.start_raw_reshard(Ok((conversion, starts))) }
        })
    }

    /// The start and the end of this rank's shard, in each dimension.
    fn shard(&self, shape: Vec<usize>, layout: Described) -> Raises<Option<Vec<(usize, usize)>>> {
        let shard = layout.layout()?.shard(&shape, self.rank)?;
        Ok(shard.map(|parts| parts.into_iter().map(|part| (part.start, part.end)).collect()))
    }

    fn subset(&self, python: Python<'_>, ranks: Vec<usize>, timeout: Option<f64>) -> Raises<Self> {
        let (open, timeout) = (self.open()?, timeout.map(arguments::duration).transpose()?);
        let subset = self.call(python, &open, |parent| {
            let timeout = timeout.unwrap_or(parent.channel().endpoint().timeout());
            Ok(parent.with_timeout(timeout).subset(&ranks)?.with_timeout(timeout))
        })?;
        Ok(Self::new(subset, open.job))
    }

    fn set_timeout(&self, seconds: f64) -> Raises<()> {
        let Open { communicator, job } = self.open()?;
        let communicator = communicator.with_timeout(arguments::duration(seconds)?).into();
        *lock(&self.open) = Some(Open { communicator, job });
        Ok(())
    }

    fn backend(&self, python: Python<'_>, rank: i64) -> Raises<String> {
        self.call(python, &self.open()?, |it| it.backend(arguments::rank(rank)?))
    }

    fn bytes_sent(&self, python: Python<'_>, rank: i64) -> Raises<u64> {
        self.call(python, &self.open()?, |it| Ok(it.counters(arguments::rank(rank)?)?.bytes_sent))
    }

    fn completions(&self) -> Raises<Completions> {
        Ok(Completions(self.open()?.job.progress.clone()))
    }

    fn abort(&self, python: Python<'_>, reason: &str) -> Raises<()> {
        self.call(python, &self.open()?, |it| it.abort(reason))
    }

    fn close(&self, python: Python<'_>) -> Raises<()> {
        let Some(open) = lock(&self.open).take() else { return Ok(()) };
        if open.job.progress.check_process().is_err() {
            return Ok(());
        }
        let close = |should_end: &dyn Fn() -> bool| {
            let Open { communicator, job } = open;
            job.progress.end_group(self.id(), should_end);
            self.is_closed.store(true, Relaxed);
            let finished = Arc::into_inner(communicator).map(weftlink::Communicator::finish);
            drop(job);
            finished.unwrap_or(Ok(()))
        };
        blocking(python, || false, close)
    }
}
