//! The `weftlink` command, with real processes.

mod bench;
mod check;
mod conjugate_gradient;
mod experts;
mod flight;
mod info;
mod job;
mod kv;
mod launcher;
mod offload;
mod plan;
mod printed;
mod reshard;
mod run;
mod services;
mod survivors;
mod tune;
#[cfg(feature = "urma")]
mod urma;
