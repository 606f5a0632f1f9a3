//! `WEFTLINK_LOG`: a logger for programs that have none of their own.

use std::io::Write;

use log::{Level, LevelFilter};
use weftlink_transport::settings::{SettingError, Settings};

/// Prints Weftlink's log on stderr, down to the level that `WEFTLINK_LOG` names, or else to
/// `default`. [`init`](crate::init) calls it with no default. A logger that the program has already
/// given to the `log` crate stays, and gets the records instead.
///
/// # Errors
/// If `WEFTLINK_LOG` names no level.
#[doc(hidden)]
pub fn log_to_stderr(settings: &Settings, default: Option<Level>) -> Result<(), SettingError> {
    let expected = "off, error, warn, info, debug or trace";
    let named = settings.parse("WEFTLINK_LOG", expected, parse_level)?;
    let Some(level) = named.map_or(default, |filter| filter.to_level()) else { return Ok(()) };
    let rank = settings.text("WEFTLINK_RANK")?.map(|rank| format!("rank {rank}: "));
    let rank = rank.unwrap_or_default();
    // It fails only if there is a logger already.
    let _ = env_logger::Builder::new()
        .filter_module("weftlink", level.to_level_filter())
        .format(move |line, record| {
            writeln!(line, "weftlink: {rank}{}: {}", name_of(record.level()), record.args())
        })
        .try_init();
    Ok(())
}

fn parse_level(text: &str) -> Option<LevelFilter> {
    match text.to_ascii_lowercase().as_str() {
        "0" | "none" => Some(LevelFilter::Off),
        "warning" => Some(LevelFilter::Warn),
        "1" | "on" => Some(LevelFilter::Info),
        name => name.parse().ok(),
    }
}

fn name_of(level: Level) -> &'static str {
    match level {
        Level::Error => "error",
        Level::Warn => "warning",
        Level::Info => "info",
        Level::Debug => "debug",
        Level::Trace => "trace",
    }
}
