//! The host's network interfaces, as the devices of the backends that use IP.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use crate::settings::{Settings, parse_duration};
use crate::{Device, Error, ErrorKind, Result, Usage, choose_devices};

pub const TCP_TIMEOUT: &str = "WEFTLINK_TCP_TIMEOUT";

/// How long a peer's host may leave TCP unanswered.
pub fn tcp_timeout(settings: &Settings) -> Result<Duration> {
    let within = Duration::from_secs(2)..=Duration::from_secs(24 * 3600);
    let parse = |text: &str| parse_duration(text).filter(|limit| within.contains(limit));
    let limit = settings.parse(TCP_TIMEOUT, "a time from 2s to 24h", parse);
    let limit = limit.map_err(|cause| Error::new(ErrorKind::Invalid, cause))?;
    Ok(limit.unwrap_or(Duration::from_secs(30)))
}

fn addresses() -> Result<Vec<if_addrs::Interface>> {
    if_addrs::get_if_addrs().map_err(|cause| Error::system("list the network interfaces", cause))
}

pub fn own_ips() -> Result<Vec<IpAddr>> {
    Ok(addresses()?.iter().map(if_addrs::Interface::ip).collect())
}

/// The addresses that other hosts should try, the likeliest and fastest first. They are those of
/// the interfaces that `WEFTLINK_DEVICES` allows, and loopback only for lack of any other.
pub fn offered_ips(settings: &Settings) -> Result<Vec<IpAddr>> {
    /// What container engines call the bridges that end within the host.
    const BRIDGES: [&str; 7] = ["docker", "br-", "virbr", "cni", "podman", "lxcbr", "kube-"];
    let mut interfaces = Interface::all(Ipv4Addr::LOCALHOST.into())?;
    interfaces.retain(|interface| interface.is_up || interface.is_usual);
    let is_bridge = |name: &str| BRIDGES.iter().any(|start| name.starts_with(start));
    interfaces.sort_by_cached_key(|it| (it.is_usual, is_bridge(&it.name), Reverse(it.megabits())));
    let device = |it: &Interface| Device { usage: Usage::AsFallback, ..Device::new(&it.name, "") };
    let mut offers = Vec::new();
    for device in choose_devices(interfaces.iter().map(device).collect(), settings)? {
        let ips = interfaces.iter().filter(|it| it.name == device.name).flat_map(|it| &it.ips);
        // A link-local address means nothing without its interface's number on the caller's host.
        let ips = ips.filter(|ip| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()));
        offers.extend(ips.map(|&ip| (is_bridge(&device.name), ip)));
    }
    offers.sort_by_key(|&(is_bridge, ip)| (is_bridge, ip.is_ipv6()));
    let mut ips = Vec::from_iter(offers.into_iter().map(|(_, ip)| ip));
    ips.retain(|ip| !ip.is_loopback());
    Ok(if ips.is_empty() { vec![Ipv4Addr::LOCALHOST.into()] } else { ips })
}

pub struct Interface {
    name: String,
    ips: Vec<IpAddr>,
    is_up: bool,
    /// Whether the job was started through it.
    is_usual: bool,
}

impl Interface {
    /// Those that have an address, starting with the one that has `local_ip`.
    pub fn all(local_ip: IpAddr) -> Result<Vec<Self>> {
        let mut interfaces = BTreeMap::new();
        for address in addresses()? {
            let interface = interfaces.entry(address.name.clone()).or_insert_with(|| Self {
                name: address.name.clone(),
                ips: Vec::new(),
                is_up: address.is_oper_up(),
                is_usual: false,
            });
            interface.ips.push(address.ip());
            // All of 127.0.0.0/8 is on loopback, which lists one address of it.
            interface.is_usual |=
                address.ip() == local_ip || address.is_loopback() && local_ip.is_loopback();
        }
        let mut interfaces = Vec::from_iter(interfaces.into_values());
        interfaces.sort_by_key(|interface| !interface.is_usual);
        if !interfaces.first().is_some_and(|first| first.is_usual) {
            let cause = format_args!(
                "no network interface has the address {local_ip}; see `ip address`, \
                 and try `ip link set lo up`"
            );
            return Err(Error::new(ErrorKind::Unavailable, cause));
        }
        Ok(interfaces)
    }

    pub fn find(name: &str, local_ip: IpAddr) -> Result<Self> {
        Self::all(local_ip)?.into_iter().find(|interface| interface.name == name).ok_or_else(|| {
            let cause = format_args!("{name} has no address; see `ip address`");
            Error::new(ErrorKind::Unavailable, cause)
        })
    }

    /// Where to listen: preferably at an address of the same family as `local_ip`.
    pub fn ip(&self, local_ip: IpAddr) -> IpAddr {
        let is_like = |ip: &&IpAddr| ip.is_ipv4() == local_ip.is_ipv4();
        if self.is_usual {
            local_ip
        } else {
            *self.ips.iter().find(is_like).unwrap_or(&self.ips[0])
        }
    }

    /// Its speed in Mb/s, if it has one.
    pub fn megabits(&self) -> Option<u32> {
        self.number("speed").filter(|&speed| speed > 0)
    }

    fn number(&self, file: &str) -> Option<u32> {
        let path = format!("/sys/class/net/{}/{file}", self.name);
        std::fs::read_to_string(path).ok()?.trim().parse().ok()
    }

    pub fn to_device(&self) -> Device {
        let numa_node = self.number("device/numa_node");
        let mut facts = Vec::from_iter(self.ips.iter().map(IpAddr::to_string));
        facts.extend(self.megabits().map(|speed| format!("{} Gb/s", f64::from(speed) / 1000.0)));
        facts.extend(numa_node.map(|node| format!("NUMA node {node}")));
        let usage = match self {
            Self { is_usual: true, .. } => Usage::AsFallback,
            Self { is_up: true, .. } => Usage::IfListed,
            Self { name, .. } => {
                facts.push("down".to_owned());
                Usage::Never(format!("{name} is down; check its cable, and `ip link`"))
            }
        };
        let mut device = Device::new(&self.name, facts.join(", "));
        (device.numa_node, device.usage) = (numa_node, usage);
        device
    }
}
