//! The `weftlink` command, with real processes.

mod bench;
mod check;
mod conjugate_gradient;
mod flight;
mod info;
mod job;
mod launcher;
mod plan;
mod printed;
mod run;
mod survivors;
#[cfg(feature = "urma")]
mod urma;
