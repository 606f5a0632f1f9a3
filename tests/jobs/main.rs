//! Whole jobs, with a real process for each rank. `harness` says how a test becomes its ranks.
//!
//! The default run is a sample. `WEFTLINK_TEST_LONG=1` adds every chaos seed and more sizes.
//!
//! With `WEFTLINK_TEST_BACKEND=NAME`, that backend takes the place of TCP, the ranks get the
//! caller's `WEFTLINK_` variables, and the jobs on other fabrics are left out.

#[macro_use]
mod harness;

mod allocations;
mod bad_input;
mod collectives;
mod conformance;
mod flow_control;
mod lost_peers;
mod messages;
mod mismatches;
mod requests;
mod sandboxes;
mod scopes;
mod start_up;
mod timeouts;
mod windows;
