//! This suite, on the stand-in for liburma.

#[allow(unused_imports, unused_macros)]
#[path = "../common/urma_suite.rs"]
mod suite;

use crate::common::is_long_run;

#[test]
fn passes() {
    let all = (0..suite::RELEASES.len()).flat_map(|release| [(release, 0), (release, 1)]);
    for (release, mode) in all.filter(|&it| is_long_run() || it == (2, 0)) {
        suite::rerun(release, mode, &[], &[]);
    }
}
