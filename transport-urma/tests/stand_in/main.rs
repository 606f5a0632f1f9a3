//! The backend on the stand-in for liburma. The engine's and the jobs' suites run on it too, from
//! the `urma` modules of the workspace's `tests/`.

#[path = "../../../tests/common/urma_stand_in.rs"]
mod build;
mod conformance;
mod counts;
mod failures;
mod host;
mod node;
mod one_sided;
mod unavailable;
