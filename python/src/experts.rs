//! Dispatch of tokens to experts. The blocked caller keeps each buffer, and they lie apart.

use std::sync::{Arc, Mutex, TryLockError};

use pyo3::prelude::*;
use weftlink::experts::{self, Batch, Config, Input, Mode, Output, Quantisation};
use weftlink::{Error, Result};
use weftlink_collectives::DataType;

use crate::arguments::{self, Span};
use crate::communicator::Communicator;
use crate::errors::{Raises, closed};
use crate::progress::Job;
use crate::waiting::blocking;

const MODES: &[(&str, Mode)] =
    &[("throughput", Mode::Throughput), ("low_latency", Mode::LowLatency)];
const QUANTISATIONS: &[(&str, Quantisation)] =
    &[("int8", Quantisation::Int8), ("fp8", Quantisation::Fp8)];

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Settings {
    experts: usize,
    hidden: usize,
    top_k: usize,
    data_type: String,
    mode: String,
    max_tokens: Option<usize>,
    quantisation: Option<String>,
    scale_group: Option<usize>,
    experts_per_rank: Option<Vec<usize>>,
}

impl Settings {
    fn config(&self) -> Result<(Config, DataType)> {
        let mut config = Config::new(self.experts, self.hidden, self.top_k)
            .mode(arguments::named("the mode", &self.mode, MODES)?);
        if let Some(name) = &self.quantisation {
            config =
                config.quantisation(arguments::named("the quantisation", name, QUANTISATIONS)?);
        }
        if let Some(tokens) = self.max_tokens {
            config = config.max_tokens(tokens);
        }
        if let Some(elements) = self.scale_group {
            config = config.scale_group(elements);
        }
        if let Some(counts) = &self.experts_per_rank {
            config = config.experts_per_rank(counts);
        }
        Ok((config, arguments::data_type(&self.data_type)?))
    }
}

#[pyclass(frozen, module = "weftlink._native")]
pub(crate) struct Dispatcher {
    #[pyo3(get)]
    local_experts: (usize, usize),
    #[pyo3(get)]
    scales_per_row: usize,
    open: Mutex<Option<(experts::Dispatcher<u8>, Arc<Job>)>>,
}

fn input<'a, T>(span: Span) -> Result<Input<'a, T>> {
    // SAFETY: it is used only during the call, whose caller keeps it.
    unsafe { Input::from_raw(arguments::bytes(span)?) }
}

fn output<'a, T>(span: Span) -> Result<Output<'a, T>> {
    // SAFETY: as in `input`, and the package has just allocated it.
    unsafe { Output::from_raw(arguments::bytes(span)?) }
}

impl Dispatcher {
    fn call<T: Send>(
        &self,
        python: Python<'_>,
        body: impl FnOnce(&mut experts::Dispatcher<u8>) -> Result<T> + Send,
    ) -> Raises<T> {
        let call = |_: &dyn Fn() -> bool| {
            let mut open = match self.open.try_lock() {
                Ok(open) => open,
                Err(TryLockError::Poisoned(_)) => return Err(closed("dispatcher")),
                Err(TryLockError::WouldBlock) => {
                    let cause = "the dispatcher is in another call; give each thread its own";
                    return Err(Error::Argument(cause.to_owned()));
                }
            };
            let (dispatcher, job) = open.as_mut().ok_or_else(|| closed("dispatcher"))?;
            job.progress.check_process()?;
            let _visit = job.progress.visit();
            body(dispatcher)
        };
        blocking(python, || false, call)
    }
}

#[pymethods]
impl Dispatcher {
    #[new]
    fn new(python: Python<'_>, communicator: &Communicator, settings: Settings) -> Raises<Self> {
        let open = communicator.open()?;
        let dispatcher = communicator.call(python, &open, |communicator| {
            // One that is refused tells the other ranks not to wait.
            let refuse = |_: &Error| {
                drop(Config::new(0, 0, 0).build_untyped(communicator, DataType::F32));
            };
            let (config, data_type) = settings.config().inspect_err(refuse)?;
            config
                .timeout(communicator.channel().endpoint().timeout())
                .build_untyped(communicator, data_type)
        })?;
        let (experts, scales_per_row) = (dispatcher.local_experts(), dispatcher.scales_per_row());
        let open = Mutex::new(Some((dispatcher, open.job)));
        Ok(Self { local_experts: (experts.start, experts.end), scales_per_row, open })
    }

    fn dispatch_send(
        &self,
        python: Python<'_>,
        tokens: Span,
        choices: Span,
        weights: Span,
    ) -> Raises<()> {
        self.call(python, |it| {
            it.dispatch_send(Batch::new(input(tokens)?, input(choices)?, input(weights)?))
        })
    }

    fn incoming_rows(&self, python: Python<'_>) -> Raises<usize> {
        self.call(python, experts::Dispatcher::incoming_rows)
    }

    fn dispatch_receive(
        &self,
        python: Python<'_>,
        rows: Span,
        scales: Option<Span>,
    ) -> Raises<Route> {
        let route = self.call(python, |it| match scales {
            Some(scales) => it.dispatch_receive_quantised(output(rows)?, output(scales)?),
            None => it.dispatch_receive(output(rows)?),
        });
        route.map(Route)
    }

    fn combine(&self, python: Python<'_>, route: &Route, results: Span, sums: Span) -> Raises<()> {
        self.call(python, |it| it.combine(&route.0, input(results)?, output(sums)?))
    }

    fn combine_send(&self, python: Python<'_>, route: &Route, results: Span) -> Raises<()> {
        self.call(python, |it| it.combine_send(&route.0, input(results)?))
    }

    fn combine_receive(&self, python: Python<'_>, sums: Span) -> Raises<()> {
        self.call(python, |it| it.combine_receive(output(sums)?))
    }

    fn is_ready(&self, python: Python<'_>) -> Raises<bool> {
        self.call(python, experts::Dispatcher::is_ready)
    }

    fn abort(&self, python: Python<'_>, reason: &str) -> Raises<()> {
        self.call(python, |it| {
            it.abort(reason);
            Ok(())
        })
    }

    /// One that another thread is using is left to that thread.
    fn close(&self, python: Python<'_>) {
        python.detach(|| drop(self.open.try_lock().ok().and_then(|mut open| open.take())));
    }
}

#[pyclass(frozen, module = "weftlink._native")]
pub(crate) struct Route(experts::Route);

#[pymethods]
impl Route {
    #[getter]
    fn tokens(&self) -> usize {
        self.0.tokens()
    }

    #[getter]
    fn counts(&self) -> Vec<usize> {
        self.0.counts().to_vec()
    }

    fn origins(&self) -> Vec<(usize, usize, f32)> {
        self.0.origins().iter().map(|it| (it.rank, it.token, it.weight)).collect()
    }
}
