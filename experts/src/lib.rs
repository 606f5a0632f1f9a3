//! Weftlink's dispatch of tokens to experts, and their combination.
//!
//! `route` works out what goes where, `exchange` moves it, and `kernels` does the arithmetic.
//! `dispatch` and `combine` put the three together, on bytes, and `dispatcher` is their typed face.

mod buffers;
mod build;
mod combine;
mod config;
mod dispatch;
mod dispatcher;
mod exchange;
mod kernels;
mod route;
mod shape;
mod state;
mod view;

pub use buffers::{Batch, Input, Output};
pub use config::{Config, Float, Mode, Quantisation};
pub use dispatcher::Dispatcher;
pub use route::{MASKED, Origin, Route};
