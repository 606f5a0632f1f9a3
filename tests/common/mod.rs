//! The variables that say where the suites run, and how much of them.
//!
//! | Variable | Effect |
//! | --- | --- |
//! | `WEFTLINK_TEST_LONG=1` | Adds every seed and size |
//! | `WEFTLINK_TEST_BACKEND=NAME` | Tests only that backend, with the caller's `WEFTLINK_` settings |
//! | `WEFTLINK_TEST_DEVICES="a0,a1 b0,b1"` | Ranks take these values of `WEFTLINK_DEVICES` in turn |
//! | `WEFTLINK_TEST_SCALE=N` | For a slow machine: divides large sizes and counts by N |

use std::sync::LazyLock;

/// Whether to run the full counts.
pub(crate) fn is_long_run() -> bool {
    std::env::var_os("WEFTLINK_TEST_LONG").is_some_and(|value| !value.is_empty() && value != "0")
}

pub(crate) fn named_backend() -> Option<&'static str> {
    static NAME: LazyLock<Option<String>> =
        LazyLock::new(|| std::env::var("WEFTLINK_TEST_BACKEND").ok());
    NAME.as_deref()
}

pub(crate) fn devices_of(rank: usize) -> Option<String> {
    let lists = std::env::var("WEFTLINK_TEST_DEVICES").ok()?;
    lists.split_whitespace().cycle().nth(rank).map(str::to_owned)
}

/// The number in a variable, if that is set.
pub(crate) fn number(name: &str) -> Option<usize> {
    let text = std::env::var(name).ok()?;
    let number = text.trim().parse().ok().filter(|&number| number > 0);
    Some(number.unwrap_or_else(|| panic!("{name} is {text:?}, but must be a number above zero")))
}

pub(crate) fn scale() -> usize {
    static SCALE: LazyLock<usize> = LazyLock::new(|| number("WEFTLINK_TEST_SCALE").unwrap_or(1));
    *SCALE
}

/// A size or a count. On a slow machine it is less, but at `least` what the test needs.
pub(crate) fn scaled(full: usize, least: usize) -> usize {
    (full / scale()).max(least).min(full)
}
