//! How much of a ring a stream goes round in.

use weftlink_transport::settings::{Settings, parse_bytes};
use weftlink_transport::{Error, ErrorKind, Result};

use crate::ring::{DATA_BYTES, MAX_PAYLOAD};

const SMALLEST: usize = 2 * MAX_PAYLOAD;
/// A core's cache also has to hold the ring of the other direction, and the buffers at both ends.
const SHARE_OF_CACHE: usize = 8;
/// Where the C library does not know.
const USUAL_CACHE: usize = 1 << 20;

pub(crate) fn window(settings: &Settings) -> Result<u32> {
    let sizes = SMALLEST..=DATA_BYTES as usize;
    let parse = |text: &str| parse_bytes(text).filter(|bytes| sizes.contains(bytes));
    let asked = settings.parse("WEFTLINK_SHM_WINDOW", "a size from 64KiB to 512KiB", parse);
    let asked = asked.map_err(|cause| Error::new(ErrorKind::Invalid, cause))?;
    let usual = || (core_cache().unwrap_or(USUAL_CACHE) / SHARE_OF_CACHE).max(2 * SMALLEST);
    Ok(asked.unwrap_or_else(usual).min(DATA_BYTES as usize) as u32)
}

#[cfg(target_env = "gnu")]
fn core_cache() -> Option<usize> {
    // SAFETY: it takes a number, and gives one.
    let bytes = unsafe { libc::sysconf(libc::_SC_LEVEL2_CACHE_SIZE) };
    usize::try_from(bytes).ok().filter(|&bytes| bytes > 0)
}

#[cfg(not(target_env = "gnu"))]
fn core_cache() -> Option<usize> {
    None
}
