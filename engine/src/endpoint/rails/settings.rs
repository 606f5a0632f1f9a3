use std::time::Duration;

use weftlink_transport::settings::{SettingError, Settings, parse_duration, parse_switch};

/// What the user has said about rails.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RailSettings {
    /// Whether a failed rail's work moves to the others. Otherwise its peer is lost.
    pub(super) failover: bool,
    /// How long a rail may be silent while its peer answers on another.
    pub(super) timeout: Duration,
}

impl Default for RailSettings {
    fn default() -> Self {
        Self { failover: true, timeout: Duration::from_secs(3) }
    }
}

impl RailSettings {
    pub(crate) fn read(settings: &Settings) -> Result<Self, SettingError> {
        let usual = Self::default();
        let failover = settings.parse("WEFTLINK_FAILOVER", "on or off", parse_switch)?;
        let time = "a time above zero, such as 10s";
        let timeout = settings.parse("WEFTLINK_RAIL_TIMEOUT", time, parse_duration)?;
        Ok(Self {
            failover: failover.unwrap_or(usual.failover),
            timeout: timeout.unwrap_or(usual.timeout),
        })
    }
}
