//! A provider's domains, as devices.

use std::net::IpAddr;
use std::path::Path;

use weftlink_transport::interfaces::Interface;
use weftlink_transport::{Device, Result, Usage};

use super::offer::Offer;
use super::profile::Family;

/// What a provider says of the hardware behind a domain.
#[derive(Default)]
pub(super) struct Card {
    /// The kernel's name for it, or nothing.
    pub(super) name: String,
    pub(super) pci_address: Option<String>,
    pub(super) megabits: Option<u32>,
    pub(super) is_down: bool,
}

/// At least one device, from at least one offer of a single provider.
pub(super) fn list(offers: &[Offer], local_ip: IpAddr) -> Result<Vec<Device>> {
    let (provider, version) = (offers[0].provider(), offers[0].library.version());
    let domains = offers.iter().map(Offer::domain_name);
    let mut devices = match Family::of(&offers[0]) {
        Family::Hardware => cards(domains.zip(offers.iter().map(Offer::card)), Path::new("/sys")),
        Family::Tcp | Family::Reference => {
            let all = Interface::all(local_ip)?;
            interfaces(all.iter().map(Interface::to_device).collect(), &Vec::from_iter(domains))
        }
        Family::SharedMemory => {
            let mut device = Device::new(offers[0].domain_name(), "within this host");
            device.usage = Usage::AsFallback;
            vec![device]
        }
    };
    for device in &mut devices {
        device.description += &format!("; provider {provider} of libfabric {version}");
    }
    Ok(devices)
}

/// The host's interfaces, of which a variable such as `FI_TCP_IFACE` may leave only some.
fn interfaces(mut devices: Vec<Device>, domains: &[String]) -> Vec<Device> {
    for device in &mut devices {
        if !domains.contains(&device.name) && !matches!(device.usage, Usage::Never(_)) {
            device.description += ", not offered";
            device.usage = Usage::Never(format!(
                "libfabric does not offer {}; see `ip link`, and any FI_*_IFACE variable",
                device.name
            ));
        }
    }
    let is_usual_offered = devices.iter().any(|device| device.usage == Usage::AsFallback);
    // libfabric lists loopback last.
    let first = domains.iter().find_map(|name| devices.iter().position(|it| it.name == *name));
    if let Some(first) = first.filter(|_| !is_usual_offered) {
        devices[first].usage = Usage::AsFallback;
        devices[..=first].rotate_right(1);
    }
    devices
}

/// Each is a rail. A domain comes once for each of its addresses, and a card may have further
/// domains that differ only in their protocol, as `mlx5_0-xrc` does.
fn cards(domains: impl Iterator<Item = (String, Card)>, sysfs: &Path) -> Vec<Device> {
    let mut devices = Vec::<Device>::new();
    for (name, card) in domains {
        let is_variant_of = |known: &Device| {
            let suffix = name.strip_prefix(&known.name);
            suffix.is_some_and(|suffix| suffix.is_empty() || suffix.starts_with('-'))
        };
        if !devices.iter().any(is_variant_of) {
            devices.push(card.to_device(&name, sysfs));
        }
    }
    devices
}

impl Card {
    fn numa_node(&self, sysfs: &Path) -> Option<u32> {
        let folder = match &self.pci_address {
            Some(address) => format!("bus/pci/devices/{address}"),
            None => format!("class/infiniband/{}/device", self.name),
        };
        std::fs::read_to_string(sysfs.join(folder).join("numa_node")).ok()?.trim().parse().ok()
    }

    fn to_device(&self, name: &str, sysfs: &Path) -> Device {
        let numa_node = self.numa_node(sysfs);
        let mut facts = vec![if self.is_down { "down" } else { "up" }.to_owned()];
        facts.extend(self.megabits.map(|speed| format!("{} Gb/s", f64::from(speed) / 1000.0)));
        facts.extend(numa_node.map(|node| format!("NUMA node {node}")));
        let mut device = Device::new(name, facts.join(", "));
        device.numa_node = numa_node;
        if self.is_down {
            device.usage = Usage::Never(format!("{name} is down; check its cable and its switch"));
        }
        device
    }
}

#[cfg(test)]
mod tests {
    use weftlink_transport::choose_devices;
    use weftlink_transport::settings::Settings;

    use super::*;

    fn chosen(devices: &[Device], list: &str) -> String {
        let mut settings = Settings::default();
        settings.set("WEFTLINK_DEVICES", list);
        match choose_devices(devices.to_vec(), &settings) {
            Ok(devices) => Vec::from_iter(devices.into_iter().map(|device| device.name)).join(" "),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn every_card_that_is_up_is_a_rail_once() {
        let sysfs = tempfile::tempdir().unwrap();
        let folder = sysfs.path().join("bus/pci/devices/0000:10:1b.0");
        std::fs::create_dir_all(&folder).unwrap();
        std::fs::write(folder.join("numa_node"), "999\n").unwrap();
        let pci_address = Some("0000:10:1b.0".to_owned());
        let domains = [
            ("cxi0", Card { pci_address, megabits: Some(200_000), ..Card::default() }),
            ("cxi1", Card::default()),
            ("cxi1", Card::default()),
            ("cxi1-xrc", Card::default()),
            ("cxi10", Card::default()),
            ("cxi2", Card { is_down: true, ..Card::default() }),
        ];
        let domains = domains.into_iter().map(|(name, card)| (name.to_owned(), card));
        let devices = cards(domains, sysfs.path());
        assert_eq!(devices[0].description, "up, 200 Gb/s, NUMA node 999");
        assert_eq!(chosen(&devices, ""), "cxi1 cxi10 cxi0");
        assert_eq!(chosen(&devices, "^=cxi1"), "cxi10 cxi0");
        assert!(chosen(&devices, "cxi2").starts_with("cxi2 is down"));
    }

    #[test]
    fn the_usual_interface_gives_way_only_if_it_is_not_offered() {
        let offering = |domains: &[&str]| {
            let mut host = ["eth0", "ib0", "lo"].map(|name| Device::new(name, ""));
            host.iter_mut().for_each(|device| device.usage = Usage::IfListed);
            host[0].usage = Usage::AsFallback;
            interfaces(host.into(), &Vec::from_iter(domains.iter().map(|&name| name.to_owned())))
        };
        assert_eq!(chosen(&offering(&["ib0", "eth0", "lo"]), ""), "eth0");
        assert_eq!(chosen(&offering(&["ib0", "eth0", "lo"]), "ib0,eth0"), "ib0 eth0");
        assert_eq!(chosen(&offering(&["ib0", "lo"]), ""), "ib0");
        assert!(chosen(&offering(&["ib0", "lo"]), "eth0").contains("does not offer eth0"));
    }
}
