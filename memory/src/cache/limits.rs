//! How much a process may keep registered.

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use weftlink_transport::settings::{SettingError, Settings, parse_bytes, parse_switch};

pub(super) const SETTING: &str = "WEFTLINK_REGISTRATION_CACHE";
/// Shorter pieces would cost more to register than to copy.
const SMALLEST_PIECE: usize = 64 << 10;

/// What follows from `ulimit -l` and `WEFTLINK_REGISTRATION_CACHE`.
#[derive(Clone, Copy, Debug)]
pub struct PinningLimits {
    /// A cache adds nothing that would take the caches of this process past so many bytes.
    pub(super) cached: usize,
    /// The most that one transfer should pin at a time.
    pub largest_piece: usize,
}

impl PinningLimits {
    /// Nothing stays registered.
    pub const NO_CACHE: Self = Self { cached: 0, largest_piece: SMALLEST_PIECE };

    /// The limits of this process.
    ///
    /// # Errors
    /// If the setting is malformed.
    pub fn read(settings: &Settings) -> Result<Self, SettingError> {
        Self::under(memlock_limit(), settings)
    }

    /// Whether anything may stay registered between transfers.
    pub fn keeps_any(self) -> bool {
        self.cached > 0
    }

    pub(super) fn under(memlock: Option<usize>, settings: &Settings) -> Result<Self, SettingError> {
        // The rest is for the transports' own buffers, and for transfers that are not cached.
        let default = memlock.map_or(usize::MAX, |limit| limit / 4);
        let parse = |text: &str| match parse_switch(text) {
            Some(is_on) => Some(if is_on { default } else { 0 }),
            None => parse_bytes(text),
        };
        let cached = settings.parse(SETTING, "on, off, or a size such as 512M", parse)?;
        let piece = |limit: usize| 1 << (limit / 8).max(SMALLEST_PIECE).ilog2();
        Ok(Self {
            cached: cached.unwrap_or(default),
            largest_piece: memlock.map_or(usize::MAX, piece),
        })
    }
}

/// How many bytes this process may pin, unless there is no limit.
fn memlock_limit() -> Option<usize> {
    // The capability lifts the limit, but not inside a user namespace.
    let is_exempt = || {
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK))
            && std::fs::read_to_string("/proc/self/uid_map")
                .is_ok_and(|map| map.split_whitespace().eq(["0", "0", "4294967295"]))
    };
    getrlimit(Resource::Memlock).current.filter(|_| !is_exempt())?.try_into().ok()
}
