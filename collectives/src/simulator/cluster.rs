//! What the simulator knows of a cluster, and the file that describes one.

use std::str::FromStr;

use weftlink_transport::CostLine;
use weftlink_transport::settings::parse_bytes;

use crate::Hosts;
use crate::call::letters;

const FORMAT_VERSION: usize = 1;

/// The path between two ranks. Times are in nanoseconds, and rates in bytes per nanosecond.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Link {
    /// From the start of an empty message to its end.
    pub latency: f64,
    /// What each further message of a round costs its rank.
    pub gap: f64,
    /// In each direction at once: of a rank within a host, and of a rail between hosts.
    pub bandwidth: f64,
    /// How fast a core sends or receives. It cannot do both at once.
    pub core_bandwidth: f64,
}

impl Link {
    /// A backend's path, on which the cores at both ends copy every byte.
    pub fn of_backend(cost: CostLine) -> Self {
        Self {
            latency: cost.fixed_ns,
            gap: cost.fixed_ns / 2.0,
            bandwidth: cost.bytes_per_ns,
            core_bandwidth: cost.bytes_per_ns,
        }
    }
}

/// The machines that a job runs on, in the units of a [`Link`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Cluster {
    /// Between the ranks of one host.
    pub host: Link,
    /// Between hosts.
    pub network: Link,
    /// Consecutive ranks fill each host in turn.
    pub ranks_per_host: usize,
    /// Above 1, ranks have to take turns.
    pub ranks_per_core: f64,
    /// How long a rank waits for each other one on its core.
    pub turn: f64,
    /// The network ports of a host, which its ranks share.
    pub rails: usize,
    /// Consecutive hosts fill each switch in turn.
    pub hosts_per_switch: usize,
    /// The bandwidth of a switch's hosts over that of its links to other switches.
    pub oversubscription: f64,
    /// How fast a core copies.
    pub copy_bandwidth: f64,
    /// How fast a core reduces, beyond receiving.
    pub reduce_bandwidth: f64,
}

/// Hosts of eight ranks on shared memory, and a network of 100 Gbit/s.
impl Default for Cluster {
    fn default() -> Self {
        Self {
            host: Link::of_backend(CostLine { fixed_ns: 200.0, bytes_per_ns: 20.0 }),
            network: Link { latency: 2000.0, gap: 300.0, bandwidth: 12.5, core_bandwidth: 20.0 },
            ranks_per_host: 8,
            ranks_per_core: 1.0,
            turn: 2500.0,
            rails: 1,
            hosts_per_switch: 32,
            oversubscription: 1.0,
            copy_bandwidth: 40.0,
            reduce_bandwidth: 50.0,
        }
    }
}

/// A mistake in the description of a cluster.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {cause}")]
#[non_exhaustive]
pub struct ClusterError {
    /// From 1.
    pub line: usize,
    /// What is wrong, and what would be right.
    pub cause: String,
}

enum Field<'a> {
    Count(&'a mut usize),
    Ratio(&'a mut f64),
    Time(&'a mut f64),
    Rate(&'a mut f64),
}

impl Cluster {
    /// The hosts of a job of this many ranks.
    pub fn hosts(&self, ranks: usize) -> Hosts {
        Hosts::new((0..ranks).map(|rank| rank / self.ranks_per_host))
    }

    fn fields<'a>(&'a mut self, version: &'a mut usize) -> [(&'static str, Field<'a>); 17] {
        use Field::*;
        [
            ("version", Count(version)),
            ("ranks_per_host", Count(&mut self.ranks_per_host)),
            ("ranks_per_core", Ratio(&mut self.ranks_per_core)),
            ("turn", Time(&mut self.turn)),
            ("latency", Time(&mut self.network.latency)),
            ("bandwidth", Rate(&mut self.network.bandwidth)),
            ("gap", Time(&mut self.network.gap)),
            ("core_bandwidth", Rate(&mut self.network.core_bandwidth)),
            ("rails", Count(&mut self.rails)),
            ("hosts_per_switch", Count(&mut self.hosts_per_switch)),
            ("oversubscription", Ratio(&mut self.oversubscription)),
            ("host_latency", Time(&mut self.host.latency)),
            ("host_bandwidth", Rate(&mut self.host.bandwidth)),
            ("host_gap", Time(&mut self.host.gap)),
            ("host_core_bandwidth", Rate(&mut self.host.core_bandwidth)),
            ("copy_bandwidth", Rate(&mut self.copy_bandwidth)),
            ("reduce_bandwidth", Rate(&mut self.reduce_bandwidth)),
        ]
    }

    /// Reads `NAME = VALUE`, and returns the name as it is documented.
    fn set(&mut self, line: &str) -> Result<&'static str, String> {
        let (name, value) =
            line.split_once(['=', ':']).ok_or(format!("{line:?} is not NAME = VALUE"))?;
        let (value, mut version) = (value.trim().trim_matches(['"', '\'']).trim(), FORMAT_VERSION);
        let fields = self.fields(&mut version);
        let known = fields.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
        let (name, field) = (fields.into_iter().find(|field| letters(field.0) == letters(name)))
            .ok_or_else(|| format!("there is no {:?}; the names are {known}", name.trim()))?;
        let (read, expected) = match field {
            Field::Count(count) => {
                (parse_count(value).map(|it| *count = it), "a whole number from 1 to 1048576")
            }
            Field::Ratio(ratio) => {
                (parse_ratio(value).map(|it| *ratio = it), "a ratio of 1 or more, such as 2 or 3:1")
            }
            Field::Time(time) => (
                parse_time(value).map(|it| *time = it),
                "a time with a unit, such as 800ns or 1.5us",
            ),
            Field::Rate(rate) => (
                parse_rate(value).map(|it| *rate = it),
                "a rate above zero, such as 25GB/s or 200Gbit/s, or unlimited",
            ),
        };
        read.ok_or_else(|| format!("{name} is {value:?}, but must be {expected}"))?;
        if version != FORMAT_VERSION {
            return Err(format!("this release reads version {FORMAT_VERSION}, and not {version}"));
        }
        Ok(name)
    }
}

/// Reads lines of `NAME = VALUE`, with comments after `#`. What is left out keeps its default.
impl FromStr for Cluster {
    type Err = ClusterError;

    fn from_str(text: &str) -> Result<Self, ClusterError> {
        let (mut cluster, mut seen) = (Self::default(), Vec::new());
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        for (line, text) in (1..).zip(text.split(['\n', '\r'])) {
            let text = text.split('#').next().unwrap_or_default().trim();
            if text.is_empty() {
                continue;
            }
            let name = cluster.set(text).map_err(|cause| ClusterError { line, cause })?;
            if let Some((_, first)) = seen.iter().find(|(known, _)| *known == name) {
                let cause = format!("{name} is already set on line {first}; remove one");
                return Err(ClusterError { line, cause });
            }
            seen.push((name, line));
        }
        Ok(cluster)
    }
}

/// A number that is far from overflowing any product of the simulator's.
fn parse_number(text: &str) -> Option<f64> {
    text.trim().parse().ok().filter(|number| (0.0..1e15).contains(number))
}

fn parse_count(text: &str) -> Option<usize> {
    text.parse().ok().filter(|count| (1..=1 << 20).contains(count))
}

fn parse_ratio(text: &str) -> Option<f64> {
    let (above, below) = text.split_once(':').unwrap_or((text, "1"));
    Some(parse_number(above)? / parse_number(below)?).filter(|ratio| (1.0..1e6).contains(ratio))
}

fn split_unit(text: &str) -> Option<(f64, &str)> {
    let number = text.trim_end_matches(|letter: char| letter.is_alphabetic() || letter == '/');
    Some((parse_number(number)?, &text[number.len()..]))
}

fn parse_time(text: &str) -> Option<f64> {
    let (number, unit) = split_unit(text)?;
    match unit.to_lowercase().as_str() {
        "ns" => Some(number),
        "us" | "µs" | "μs" => Some(number * 1e3),
        "ms" => Some(number * 1e6),
        "s" => Some(number * 1e9),
        _ => (number == 0.0 && unit.is_empty()).then_some(0.0),
    }
}

/// `B` is bytes and `b` is bits, so a unit that is all in one case, such as `gb/s`, says nothing.
fn parse_rate(text: &str) -> Option<f64> {
    if text.eq_ignore_ascii_case("unlimited") {
        return Some(f64::INFINITY);
    }
    let (number, unit) = split_unit(text)?;
    let lower = unit.to_lowercase();
    let (prefix, is_bits) = match lower.strip_suffix("bit/s").or(lower.strip_suffix("bps")) {
        Some(prefix) => (prefix, !unit.ends_with("Bps")),
        None if unit == lower => return None,
        None => (lower.strip_suffix("b/s")?, unit.contains('b')),
    };
    let scale = match prefix {
        "ki" | "mi" | "gi" | "ti" => parse_bytes(&format!("1{prefix}"))? as f64,
        _ => [1e0, 1e3, 1e6, 1e9, 1e12]
            [["", "k", "m", "g", "t"].iter().position(|it| *it == prefix)?],
    };
    Some(number * scale / if is_bits { 8e9 } else { 1e9 }).filter(|&rate| rate >= 1e-9)
}
