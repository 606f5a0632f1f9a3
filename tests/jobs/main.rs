//! Whole jobs, with a real process for each rank. `harness` says how a test becomes its ranks.
//!
//! The default run is a sample, and `common` lists the variables that change that. A named backend
//! takes the place of TCP, and the jobs on other fabrics are left out. Two more thin the jobs out:
//!
//! | Variable | Effect |
//! | --- | --- |
//! | `WEFTLINK_TEST_MAX_RANKS=N` | Runs only jobs of 2 to N ranks |
//! | `WEFTLINK_TEST_EVERY=N` | Runs the first of a test's jobs, and then every Nth |

#[path = "../common/mod.rs"]
mod common;
#[macro_use]
mod harness;

mod allocations;
mod bad_input;
mod collectives;
mod conformance;
mod counters;
mod experts;
mod faults;
mod flow_control;
mod kv;
mod lost_peers;
mod mapped;
mod messages;
mod mismatches;
mod offload;
mod registration;
mod requests;
mod reshard;
mod sandboxes;
mod scopes;
#[cfg(feature = "verbs")]
mod soft_roce;
mod start_up;
mod strangers;
mod timeouts;
#[cfg(feature = "urma")]
mod urma;
mod windows;
