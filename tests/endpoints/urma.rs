//! This suite, on the stand-in for liburma.

#[path = "../common/urma_suite.rs"]
mod suite;

use self::suite::for_each_release_and_mode;
use crate::common::is_long_run;

fn passes(release: usize, mode: usize) {
    // Most tests of rails run on TCP whatever backend is named.
    let left_out: &[&str] = if is_long_run() { &[] } else { &["--skip", "rails::"] };
    suite::rerun(release, mode, left_out, &[]);
}

for_each_release_and_mode!(passes);
