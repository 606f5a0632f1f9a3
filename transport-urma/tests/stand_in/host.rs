//! The stand-in reads its variables once, and its faults reach a whole process. So each case runs
//! in a process of its own: this binary, with only the calling test selected.

use std::cell::Cell;
use std::ffi::{CString, c_char};
use std::process::{Command, ExitStatus};

use weftlink_transport::Options;
use weftlink_transport::settings::Settings;

use crate::build::{RELEASES, stand_in};

/// Tells a process which of its test's cases it is.
const CASE: &str = "WEFTLINK_TEST_CASE";
/// Not 0, which a test binary also gives when it has found nothing to run.
const PASSED: i32 = 42;

pub(crate) const NEWEST: &str = RELEASES[2];
pub(crate) const RM: (&str, &str) = ("WEFTLINK_URMA_MODE", "rm");
pub(crate) const RC: (&str, &str) = ("WEFTLINK_URMA_MODE", "rc");
pub(crate) const BONDING: (&str, &str) = ("URMA_STAND_IN_DEVICES", "bonding_dev_0");

/// This binary, set to run the calling test, whose thread has its name.
pub(crate) fn this_test() -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]);
    command
}

/// Returns how the case's process ended, and what it said, unless this is the process of a case.
pub(crate) fn attempt(
    release: &str,
    variables: &[(&str, &str)],
    case: impl FnOnce(),
) -> Option<(ExitStatus, String)> {
    thread_local!(static CASES_SO_FAR: Cell<usize> = const { Cell::new(0) });
    let index = CASES_SO_FAR.replace(CASES_SO_FAR.get() + 1).to_string();
    if let Ok(chosen) = std::env::var(CASE) {
        if chosen == index {
            case();
            std::process::exit(PASSED);
        }
        return None;
    }
    let mut command = this_test();
    command.env("WEFTLINK_URMA_LIBRARY", stand_in(release)).env(CASE, index);
    let output = command.envs(variables.iter().copied()).output().unwrap();
    Some((output.status, String::from_utf8_lossy(&output.stderr).into_owned()))
}

pub(crate) fn run(release: &str, variables: &[(&str, &str)], case: impl FnOnce()) {
    if let Some((status, said)) = attempt(release, variables, case) {
        assert_eq!(status.code(), Some(PASSED), "{release}, {variables:?}: {status}\n{said}");
    }
}

/// Runs a case in RM and in RC, on every release.
pub(crate) fn run_everywhere(case: impl Fn()) {
    for release in RELEASES {
        [RM, RC].into_iter().for_each(|mode| run(release, &[mode], &case));
    }
}

pub(crate) fn options() -> Options {
    let mut options = Options::default();
    options.settings = Settings::from_env();
    options
}

/// # Safety
/// The stand-in has a function of this name and type.
unsafe fn function<T: Copy>(name: &str) -> T {
    // SAFETY: the caller's promise. The backend never unloads the library.
    unsafe {
        let library = libloading::Library::new(std::env::var_os("WEFTLINK_URMA_LIBRARY").unwrap());
        *std::mem::ManuallyDrop::new(library.unwrap()).get(name.as_bytes()).unwrap()
    }
}

pub(crate) fn inject(fault: &str) {
    let fault = CString::new(fault).unwrap();
    // SAFETY: its README gives the type.
    unsafe { function::<extern "C" fn(*const c_char)>("weftlink_stand_in_inject")(fault.as_ptr()) }
}

/// How often this thread has posted to a jetty.
pub(crate) fn posts() -> u64 {
    // SAFETY: its README gives the type.
    unsafe { function::<extern "C" fn() -> u64>("weftlink_stand_in_posts")() }
}
