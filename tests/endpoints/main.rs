//! Endpoints that one thread drives by hand, so that a seed decides what happens in which order.
//!
//! The default run is a sample. `WEFTLINK_TEST_LONG=1` adds more seeds. With
//! `WEFTLINK_TEST_BACKEND=NAME`, the tests run on that backend alone.

mod buffer;
mod connections;
mod fabric;
mod node;
mod rogue;
mod traffic;
mod withdrawals;
