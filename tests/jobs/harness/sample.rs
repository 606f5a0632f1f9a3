//! Which jobs run on a named backend, and proof that some did.

use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::{Fabric, JOB, Job, named_backend};
use crate::common::number;

static RUN: AtomicUsize = AtomicUsize::new(0);
static LEFT_OUT: AtomicUsize = AtomicUsize::new(0);

/// Whether to run the calling test's next job.
pub(super) fn takes(job: &Job) -> bool {
    thread_local!(static CANDIDATES: Cell<usize> = const { Cell::new(0) });
    if named_backend().is_some() && job.fabric != Fabric::Tcp {
        return false;
    }
    let fits = number("WEFTLINK_TEST_MAX_RANKS").is_none_or(|most| (2..=most).contains(&job.size));
    let stride = number("WEFTLINK_TEST_EVERY").unwrap_or(1);
    let takes = fits && CANDIDATES.replace(CANDIDATES.get() + 1).is_multiple_of(stride);
    if takes { &RUN } else { &LEFT_OUT }.fetch_add(1, Relaxed);
    takes
}

/// A test whose jobs are all left out passes, and so does a filter that matches no test. The test
/// runner has no hook for the end of a run, but the C library has.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn() = {
    extern "C" fn at_start() {
        // SAFETY: the function stays loaded.
        unsafe { libc::atexit(report) };
    }
    at_start
};

extern "C" fn report() {
    let is_run = std::env::var_os(JOB).is_none() && std::env::args().all(|word| word != "--list");
    let Some(backend) = named_backend().filter(|_| is_run) else { return };
    let (run, left_out) = (RUN.load(Relaxed), LEFT_OUT.load(Relaxed));
    eprintln!("{run} jobs ran on {backend}, and {left_out} more were not in the sample");
    if run == 0 {
        // SAFETY: it has no precondition.
        unsafe { libc::_exit(1) };
    }
}
