//! Staging, on the stand-in for liburma.

#[allow(unused_imports, unused_macros)]
#[path = "../common/urma_suite.rs"]
mod suite;

#[test]
fn device_memory_moves() {
    suite::rerun(0, 0, &["staged::any_mixture"], &[]);
}
