//! Python's handles to operations that are under way.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::prelude::*;

use crate::arguments;
use crate::errors::Raises;
use crate::progress::{Operation, Progress};
use crate::waiting::blocking;

/// Dropping it leaves the operation running.
#[pyclass(frozen, module = "weftlink._native")]
pub(crate) struct Request {
    pub(crate) progress: Arc<Progress>,
    pub(crate) operation: Arc<Operation>,
}

#[pymethods]
impl Request {
    fn wait(&self, python: Python<'_>, timeout: Option<f64>) -> Raises<(usize, u64, usize)> {
        let Self { progress, operation } = self;
        let status = match operation.result.get() {
            Some(result) => result.clone()?,
            None => {
                progress.check_process()?;
                let timeout = timeout.map(arguments::duration).transpose()?;
                let is_cancelled = || operation.is_cancelled.load(Relaxed);
                blocking(python, is_cancelled, |end| progress.wait(operation, timeout, end))?
            }
        };
        Ok((status.source, status.tag, status.bytes))
    }

    fn is_done(&self) -> bool {
        self.operation.result.get().is_some() || self.progress.check_process().is_err()
    }

    fn cancel(&self, python: Python<'_>) {
        if !self.is_done() {
            python.detach(|| self.progress.cancel(&self.operation));
        }
    }

    fn watch(&self, callback: Py<PyAny>) -> Raises<()> {
        self.progress.check_process()?;
        drop(self.progress.watch(&self.operation, callback));
        Ok(())
    }
}

/// The callbacks of a job's operations that have ended. It does not keep the job alive.
#[pyclass(frozen, module = "weftlink._native")]
pub(crate) struct Completions(pub(crate) Arc<Progress>);

#[pymethods]
impl Completions {
    fn next(&self, python: Python<'_>) -> Raises<Option<Py<PyAny>>> {
        self.0.check_process()?;
        Ok(python.detach(|| self.0.next_callback()))
    }
}
