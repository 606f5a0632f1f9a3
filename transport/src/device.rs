//! Devices, and which of them a process uses.

use std::path::Path;

use rustix::thread::{CpuSet, sched_getaffinity};

use crate::settings::Settings;
use crate::{Error, ErrorKind, Result};

const DEVICES: &str = "WEFTLINK_DEVICES";

/// The most devices of one backend that an endpoint uses.
#[doc(hidden)]
pub const MAX_DEVICES: usize = 16;

/// A device, or one port of it. A transport runs on one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Device {
    /// What `WEFTLINK_DEVICES` calls it, such as `eth0`, or `mlx5_0:1` with a port. No two of a
    /// backend have the same one.
    pub name: String,
    /// One line of whatever a user needs to know about it.
    pub description: String,
    /// The NUMA node that it is attached to.
    pub numa_node: Option<u32>,
    /// When it is used.
    pub usage: Usage,
}

/// When a [`Device`] is used. None is if `WEFTLINK_DEVICES` excludes it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Usage {
    /// Unless `WEFTLINK_DEVICES` lists devices, and not this one.
    ByDefault,
    /// Unless `WEFTLINK_DEVICES` lists another device of its backend, and not this one. So a list
    /// of RDMA devices leaves shared memory and TCP as they are.
    AsFallback,
    /// Only if `WEFTLINK_DEVICES` lists it.
    IfListed,
    /// Never. The words name the device, the cause and the remedy.
    Never(String),
}

impl Device {
    /// A device that is used by default, and has no NUMA node. Set the other fields afterwards.
    pub fn new(name: impl Into<String>, description: impl Into<String>) -> Self {
        let (name, description) = (name.into(), description.into());
        Self { name, description, numa_node: None, usage: Usage::ByDefault }
    }
}

/// Those of one backend's devices that this process should use: at least one, and at most
/// [`MAX_DEVICES`]. They are in the order of `WEFTLINK_DEVICES`, and otherwise those nearest to the
/// cores that it may run on come first.
///
/// # Errors
/// [`Invalid`](ErrorKind::Invalid) if that setting is malformed, and
/// [`Unavailable`](ErrorKind::Unavailable) if it leaves no device that can be used.
#[doc(hidden)]
pub fn choose_devices(devices: Vec<Device>, settings: &Settings) -> Result<Vec<Device>> {
    let list = DeviceList::read(settings)?;
    let nodes = Path::new("/sys/devices/system/node");
    list.choose(devices, |node| {
        sched_getaffinity(None).is_ok_and(|cores| has_any(nodes, node, &cores))
    })
}

/// Fails if `WEFTLINK_DEVICES` is malformed, or lists devices and none of these is among them.
///
/// # Errors
/// As for [`choose_devices`].
#[doc(hidden)]
pub fn check_listed_devices(devices: &[Device], settings: &Settings) -> Result<()> {
    let list = DeviceList::read(settings)?;
    if list.includes() && devices.iter().all(|device| list.position(device).is_none()) {
        return Err(list.allows_none_of(devices));
    }
    Ok(())
}

/// Whether a NUMA node has any of these cores.
fn has_any(nodes: &Path, node: u32, cores: &CpuSet) -> bool {
    let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| cores.is_set(core));
    cores.any(|core| nodes.join(format!("node{node}/cpu{core}")).exists())
}

/// The value of `WEFTLINK_DEVICES`, whose syntax is that of `NCCL_IB_HCA`.
#[derive(Default)]
struct DeviceList {
    text: String,
    excludes: bool,
    /// Whether a name is whole. Otherwise it is a prefix.
    exact: bool,
    entries: Vec<(String, Option<u8>)>,
}

/// Splits `mlx5_0:1` into its name, in lower case, and its port.
fn split_port(text: &str) -> Option<(String, Option<u8>)> {
    let (name, port) = match text.split_once(':') {
        Some((name, port)) => (name, Some(port.trim().parse().ok()?)),
        None => (text, None),
    };
    Some((name.trim().to_lowercase(), port))
}

impl DeviceList {
    fn read(settings: &Settings) -> Result<Self> {
        let list =
            settings.parse(DEVICES, "a list such as mlx5_0,mlx5_1:2 or ^mlx5_2", Self::parse);
        Ok(list.map_err(|cause| Error::new(ErrorKind::Invalid, cause))?.unwrap_or_default())
    }

    fn parse(text: &str) -> Option<Self> {
        let (excludes, list) = text.strip_prefix('^').map_or((false, text), |list| (true, list));
        let (exact, list) = list.strip_prefix('=').map_or((false, list), |list| (true, list));
        let entry = |entry| {
            split_port(entry)
                .filter(|(name, _)| !name.is_empty() && !name.contains(['^', '=', ' ']))
        };
        let entries = list.split(',').map(entry).collect::<Option<_>>()?;
        Some(Self { text: text.to_owned(), excludes, exact, entries })
    }

    fn includes(&self) -> bool {
        !self.excludes && !self.entries.is_empty()
    }

    /// Where a device is listed, and whether only by a prefix of its name.
    fn position(&self, device: &Device) -> Option<(usize, bool)> {
        let (device, port) =
            split_port(&device.name).unwrap_or_else(|| (device.name.to_lowercase(), None));
        let position = self.entries.iter().position(|(name, number)| {
            let is_named = if self.exact { device == *name } else { device.starts_with(name) };
            is_named && (number.is_none() || *number == port)
        })?;
        Some((position, self.entries[position].0 != device))
    }

    fn choose(&self, devices: Vec<Device>, is_near: impl Fn(u32) -> bool) -> Result<Vec<Device>> {
        let lists_any = devices.iter().any(|device| self.position(device).is_some());
        let is_allowed = |device: &&Device| match (self.position(device), &device.usage) {
            (Some(_), _) => !self.excludes,
            (None, Usage::IfListed) => false,
            (None, Usage::AsFallback) => !(self.includes() && lists_any),
            (None, Usage::ByDefault | Usage::Never(_)) => !self.includes(),
        };
        let (mut chosen, mut flaws) = (Vec::new(), Vec::new());
        for device in devices.iter().filter(is_allowed) {
            match &device.usage {
                Usage::Never(flaw) => flaws.push(flaw.as_str()),
                _ => chosen.push(device.clone()),
            }
        }
        if chosen.is_empty() && flaws.is_empty() {
            return Err(self.allows_none_of(&devices));
        }
        if chosen.is_empty() {
            return Err(Error::new(ErrorKind::Unavailable, flaws.join("; ")));
        }
        if self.includes() {
            flaws
                .iter()
                .for_each(|flaw| log::warn!("{DEVICES} lists a device that is left out: {flaw}"));
        }
        chosen.sort_by_cached_key(|device| {
            (self.position(device), device.numa_node.is_some_and(|node| !is_near(node)))
        });
        chosen.truncate(MAX_DEVICES);
        Ok(chosen)
    }

    fn allows_none_of(&self, devices: &[Device]) -> Error {
        let names = Vec::from_iter(devices.iter().map(|device| device.name.as_str())).join(", ");
        let cause = match self.text.as_str() {
            "" => format!("no device is used by default; set {DEVICES} to one of {names}"),
            text => format!("{DEVICES} is {text:?}, which allows no device; name one of {names}"),
        };
        Error::new(ErrorKind::Unavailable, cause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn device(name: &str, numa_node: Option<u32>, usage: Usage) -> Device {
        Device { numa_node, usage, ..Device::new(name, "") }
    }

    fn ports() -> Vec<Device> {
        let names = ["mlx5_10:1", "mlx5_1:1", "mlx5_1:2", "rxe0:1"];
        names.map(|name| Device::new(name, "")).into()
    }

    /// The names that are chosen by a process on node 1, or the error.
    fn chosen(text: &str, devices: Vec<Device>) -> String {
        let mut settings = Settings::default();
        settings.set(DEVICES, text);
        match DeviceList::read(&settings).and_then(|list| list.choose(devices, |node| node == 1)) {
            Ok(devices) => Vec::from_iter(devices.into_iter().map(|device| device.name)).join(" "),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn lists_include_and_exclude() {
        for (text, expected) in [
            ("", "mlx5_10:1 mlx5_1:1 mlx5_1:2 rxe0:1"),
            (" RXE0 , mlx5_1: 2\r\n", "rxe0:1 mlx5_1:2"),
            ("mlx5_1", "mlx5_1:1 mlx5_1:2 mlx5_10:1"),
            ("=mlx5_1", "mlx5_1:1 mlx5_1:2"),
            ("^mlx5", "rxe0:1"),
            ("^=mlx5_1:1,rxe0", "mlx5_10:1 mlx5_1:2"),
        ] {
            assert_eq!(chosen(text, ports()), expected, "{text}");
        }
        assert!(chosen("eth0", ports()).contains("name one of mlx5_10:1, mlx5_1:1"));
    }

    #[test]
    fn malformed_lists_are_refused() {
        for text in ["^", "a,,b", "a:", "a:x", "a:256", ":1", "a,^b", "a b"] {
            assert!(chosen(text, ports()).contains("but must be a list"), "{text}");
        }
    }

    #[test]
    fn a_list_of_other_devices_leaves_the_fallback_alone() {
        let interfaces =
            || vec![device("eth0", None, Usage::AsFallback), device("ib0", None, Usage::IfListed)];
        for (text, expected) in [
            ("", "eth0"),
            ("mlx5_0", "eth0"),
            ("^ib", "eth0"),
            ("ib0", "ib0"),
            ("ib,eth", "ib0 eth0"),
        ] {
            assert_eq!(chosen(text, interfaces()), expected, "{text}");
        }
        assert!(chosen("^eth0", interfaces()).contains("allows no device"));
    }

    #[test]
    fn the_nearest_devices_come_first_unless_they_are_listed() {
        let cards = || {
            let card = |(name, node)| device(name, Some(node), Usage::ByDefault);
            [("a0", 0), ("a1", 0), ("a2", 1), ("a3", 1)].map(card).into()
        };
        assert_eq!(chosen("", cards()), "a2 a3 a0 a1");
        assert_eq!(chosen("a", cards()), "a2 a3 a0 a1");
        assert_eq!(chosen("a1,a3", cards()), "a1 a3");
    }

    #[test]
    fn a_device_that_cannot_be_used_is_the_cause_only_if_no_other_is_left() {
        let cards =
            || vec![device("a0", None, Usage::Never("a0 is down".into())), Device::new("a1", "")];
        assert_eq!(chosen("", cards()), "a1");
        assert_eq!(chosen("a0", cards()), "a0 is down");
    }

    #[test]
    fn a_node_is_near_if_it_has_one_of_the_cores() {
        let nodes = tempfile::tempdir().unwrap();
        for path in ["node0/cpu0", "node0/cpu1", "node1/cpu2", "node1/cpu3"] {
            std::fs::create_dir_all(nodes.path().join(path)).unwrap();
        }
        let mut cores = CpuSet::new();
        cores.set(3);
        assert_eq!([0, 1, 2].map(|node| has_any(nodes.path(), node, &cores)), [false, true, false]);
    }
}
