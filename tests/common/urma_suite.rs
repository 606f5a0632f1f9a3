//! Runs the rest of a test binary on the stand-in for liburma, in RM and RC and on every release.

#[path = "urma_stand_in.rs"]
mod build;

use std::process::Command;

pub(crate) use self::build::{RELEASES, stand_in};

/// Defines a test for each release and mode, which calls the function with their numbers.
macro_rules! for_each_release_and_mode {
    ($function:ident) => {
        for_each_release_and_mode!($function: v25_in_rm 0 0, v25_in_rc 0 1, b081_in_rm 1 0,
            b081_in_rc 1 1, newest_in_rm 2 0, newest_in_rc 2 1);
    };
    ($function:ident: $($name:ident $release:literal $mode:literal),*) => {$(
        #[test]
        fn $name() {
            $function($release, $mode);
        }
    )*};
}
pub(crate) use for_each_release_and_mode;

/// Runs the tests that `arguments` select, with these further variables.
pub(crate) fn rerun(release: usize, mode: usize, arguments: &[&str], variables: &[(&str, &str)]) {
    if crate::common::named_backend().is_some() {
        // This is such a run, or one on another backend.
        return;
    }
    let mut command = Command::new("/proc/self/exe");
    command.args(arguments).args(["--skip", "urma::"]).envs(variables.iter().copied());
    command.env("WEFTLINK_TEST_BACKEND", "urma").env("WEFTLINK_URMA_MODE", ["rm", "rc"][mode]);
    let output =
        command.env("WEFTLINK_URMA_LIBRARY", stand_in(RELEASES[release])).output().unwrap();
    let printed = [output.stdout, output.stderr].concat();
    let printed = String::from_utf8_lossy(&printed);
    assert!(output.status.success() && !printed.contains(" 0 passed;"), "{command:?}:\n{printed}");
}
