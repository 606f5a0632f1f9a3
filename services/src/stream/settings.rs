//! The settings of streams and of accelerated sockets.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;

use weftlink_transport::settings::{SettingError, Settings, parse_bytes, parse_switch};

const BUFFERS: RangeInclusive<usize> = 4 << 10..=1 << 30;
/// About what the kernel buffers, on which a program that writes before it reads may count.
const DEFAULT_BUFFER: usize = 4 << 20;
const DEFAULT_AFTER: u64 = 16;
/// A process knocks at each of them.
const MOST_DISCOVERY_PORTS: usize = 256;

/// Reads the size of a stream's buffer.
fn parse_buffer(text: &str) -> Option<usize> {
    parse_bytes(text).filter(|bytes| BUFFERS.contains(bytes))
}

/// `WEFTLINK_STREAM_BUFFER`: the most unread bytes that one end of a stream keeps.
///
/// # Errors
/// If it is malformed.
pub fn buffer_setting(settings: &Settings) -> Result<usize, SettingError> {
    let set = settings.parse(SocketSettings::BUFFER, "a size from 4k to 1G", parse_buffer)?;
    Ok(set.unwrap_or(DEFAULT_BUFFER))
}

/// Ports and ranges of them, such as `80,6379,8000-8099`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortList(Vec<RangeInclusive<u16>>);

impl PortList {
    /// Whether it lists this port.
    pub fn contains(&self, port: u16) -> bool {
        self.0.iter().any(|range| range.contains(&port))
    }

    /// Each of its ports.
    pub fn ports(&self) -> impl Iterator<Item = u16> {
        self.0.iter().cloned().flatten()
    }

    /// Reads the ports for discovery between hosts, of which there must be few.
    fn for_discovery(text: &str) -> Option<Self> {
        text.parse().ok().filter(|list: &Self| list.ports().count() <= MOST_DISCOVERY_PORTS)
    }
}

impl FromStr for PortList {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let port = |text: &str| text.trim().parse().ok().filter(|&port: &u16| port > 0);
        let range = |text: &str| {
            let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
            Some(port(first)?..=port(last)?).filter(|range| !range.is_empty())
        };
        let ranges = text.split(',').map(range).collect::<Option<_>>();
        ranges.map(Self).ok_or("ports from 1 to 65535, such as 80,6379,8000-8099")
    }
}

/// The `WEFTLINK_SOCKETS_` variables.
#[derive(Clone, Debug)]
pub struct SocketSettings {
    /// Only a connection with one of these at either end is accelerated.
    pub ports: Option<PortList>,
    /// The UDP ports at which hosts find each other.
    pub discovery: Option<PortList>,
    /// How many calls a connection makes before it looks for its peer.
    pub after: u64,
    /// The most unread bytes that a connection keeps.
    pub buffer: usize,
    /// The file that gets a line for each connection.
    pub report: Option<PathBuf>,
}

impl SocketSettings {
    /// What stands for the program's standard error, as a report's file.
    pub const STDERR: &str = "stderr";

    /// The variable for [`ports`](Self::ports).
    pub const PORTS: &str = "WEFTLINK_SOCKETS_PORTS";
    /// The variable for [`discovery`](Self::discovery).
    pub const DISCOVERY: &str = "WEFTLINK_SOCKETS_DISCOVERY";
    /// The variable for [`after`](Self::after).
    pub const AFTER: &str = "WEFTLINK_SOCKETS_AFTER";
    /// The variable for [`report`](Self::report).
    pub const REPORT: &str = "WEFTLINK_SOCKETS_REPORT";
    /// The variable for [`buffer`](Self::buffer).
    pub const BUFFER: &str = "WEFTLINK_STREAM_BUFFER";

    /// Reads them.
    ///
    /// # Errors
    /// If one is malformed.
    pub fn read(settings: &Settings) -> Result<Self, SettingError> {
        let is_off = |text: &str| parse_switch(text) == Some(false);
        let ports = settings.parse(
            Self::PORTS,
            "ports from 1 to 65535, such as 80,6379,8000-8099",
            |text| text.parse().ok(),
        )?;
        let discovery = settings.parse(
            Self::DISCOVERY,
            "off, or at most 256 UDP ports, such as 7470-7485",
            |text| if is_off(text) { Some(None) } else { PortList::for_discovery(text).map(Some) },
        )?;
        let after = settings.parse(Self::AFTER, "a number of calls", |text| {
            text.parse::<u32>().ok().map(u64::from)
        })?;
        let report = settings.text(Self::REPORT)?.filter(|text| !is_off(text));
        let file = |text: &str| {
            let is_stderr = parse_switch(text).is_some() || text.eq_ignore_ascii_case(Self::STDERR);
            if is_stderr {
                Self::STDERR.into()
            } else {
                std::path::absolute(text).unwrap_or(text.into())
            }
        };
        Ok(Self {
            ports,
            discovery: discovery.flatten(),
            after: after.unwrap_or(DEFAULT_AFTER),
            buffer: buffer_setting(settings)?,
            report: report.map(file),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(name: &str, value: &str) -> Result<SocketSettings, SettingError> {
        let mut settings = Settings::default();
        settings.set(name, value);
        SocketSettings::read(&settings)
    }

    #[test]
    fn settings_are_read_as_people_type_them() {
        let ports = read("WEFTLINK_SOCKETS_PORTS", " 80, 8000 - 8002\r").unwrap().ports.unwrap();
        assert_eq!(Vec::from_iter(ports.ports()), [80, 8000, 8001, 8002]);
        assert_eq!(read("WEFTLINK_STREAM_BUFFER", "64 KiB").unwrap().buffer, 65536);
        assert_eq!(read("WEFTLINK_SOCKETS_DISCOVERY", "OFF").unwrap().discovery, None);
        let report = |value| read("WEFTLINK_SOCKETS_REPORT", value).unwrap().report;
        assert_eq!([report("On"), report("off")], [Some("stderr".into()), None]);
        assert!(report("report.txt").unwrap().is_absolute());
    }

    #[test]
    fn a_bad_setting_is_named() {
        for (name, values) in [
            ("WEFTLINK_SOCKETS_PORTS", &["0", "65536", "9-8", "80,", "http"][..]),
            ("WEFTLINK_SOCKETS_DISCOVERY", &["on", "1000-2000"]),
            ("WEFTLINK_SOCKETS_AFTER", &["-1", "soon"]),
            ("WEFTLINK_STREAM_BUFFER", &["1", "2G", "big"]),
        ] {
            for value in values {
                assert_eq!(read(name, value).unwrap_err().name, name, "{value}");
            }
        }
    }
}
