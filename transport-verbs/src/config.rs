//! The backend's settings.

use std::ops::RangeInclusive;
use std::time::Duration;

use weftlink_transport::settings::{SettingError, Settings, parse_duration, parse_switch};
use weftlink_transport::{Error, ErrorKind, Result};

use crate::ibv::sys;

#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub(crate) library: String,
    pub(crate) gid_index: Option<u8>,
    pub(crate) service_level: u8,
    pub(crate) traffic_class: u8,
    relaxed_ordering: bool,
    /// `None` leaves it to the device.
    pub(crate) memory_windows: Option<bool>,
    /// A packet is sent again after 4.096 µs times two to this power.
    pub(crate) ack_timeout: u8,
    pub(crate) connect_timeout: Duration,
}

impl Config {
    pub(crate) fn read(settings: &Settings) -> Result<Self> {
        Self::parse(settings).map_err(|cause| Error::new(ErrorKind::Invalid, cause))
    }

    /// What to add to the access flags of memory that carries data.
    pub(crate) fn ordering_flag(&self) -> sys::ibv_access_flags {
        if self.relaxed_ordering { sys::IBV_ACCESS_RELAXED_ORDERING } else { 0 }
    }

    fn parse(settings: &Settings) -> Result<Self, SettingError> {
        let number = |name, range: RangeInclusive<u8>| {
            let expected = format!("a number from {} to {}", range.start(), range.end());
            settings.parse(name, &expected, |text| text.parse().ok().filter(|n| range.contains(n)))
        };
        let switch = |name| settings.parse(name, "on or off", parse_switch);
        let library = settings.text("WEFTLINK_VERBS_LIBRARY")?.unwrap_or("libibverbs.so.1");
        let time = "a time above zero, such as 30s";
        Ok(Self {
            library: library.to_owned(),
            gid_index: number("WEFTLINK_VERBS_GID_INDEX", 0..=255)?,
            service_level: number("WEFTLINK_VERBS_SERVICE_LEVEL", 0..=15)?.unwrap_or(0),
            traffic_class: number("WEFTLINK_VERBS_TRAFFIC_CLASS", 0..=255)?.unwrap_or(0),
            relaxed_ordering: switch("WEFTLINK_VERBS_RELAXED_ORDERING")?.unwrap_or(true),
            memory_windows: switch("WEFTLINK_VERBS_MEMORY_WINDOWS")?,
            // Zero would mean never, and a dead peer would go unnoticed.
            ack_timeout: number("WEFTLINK_VERBS_ACK_TIMEOUT", 1..=31)?.unwrap_or(17),
            connect_timeout: settings
                .parse("WEFTLINK_VERBS_CONNECT_TIMEOUT", time, parse_duration)?
                .unwrap_or(Duration::from_secs(10)),
        })
    }
}
