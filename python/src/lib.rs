//! `weftlink._native`: what the Python package in `weftlink/` is built on.
//!
//! It knows nothing of tensors or arrays. A buffer is an address and a length, for which the package
//! vouches, as a C caller would. `weftlink/_native.pyi` describes every call.

mod arguments;
mod collectives;
mod communicator;
mod errors;
mod experts;
mod kv;
mod memory;
mod progress;
mod request;
mod start;
mod waiting;

use pyo3::prelude::*;

#[pyfunction]
fn set_trace_label(label: u64) {
    weftlink::set_trace_label(label);
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        communicator::Communicator,
        experts::{Dispatcher, Route},
        kv::{Agent, Peer, Pool, Transfer},
        memory::Memory,
        request::{Completions, Request},
        set_trace_label,
        start::join,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
