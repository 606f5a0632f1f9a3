//! The IP address that peers can reach, chosen as NCCL chooses its own.

use std::net::IpAddr;

use weftlink::transport::settings::Settings;

use crate::abi::ncclSystemError;
use crate::failure::{Failure, Result};

const NAMES: &str = "NCCL_SOCKET_IFNAME";
const FAMILY: &str = "NCCL_SOCKET_FAMILY";

pub(crate) fn local_ip() -> Result<IpAddr> {
    let unlisted = |cause| {
        Failure::new(ncclSystemError, format_args!("cannot list the network interfaces: {cause}"))
    };
    let mut interfaces = if_addrs::get_if_addrs().map_err(unlisted)?;
    interfaces.retain(|it| (it.is_oper_up() || it.is_loopback()) && !is_scoped(it.ip()));
    let mut settings = Settings::default();
    for name in [NAMES, FAMILY] {
        settings.set(name, std::env::var_os(name).unwrap_or_default());
    }
    choose(Vec::from_iter(interfaces.iter().map(|it| (it.name.as_str(), it.ip()))), &settings)
}

/// Such an address means nothing without its interface's number, which differs between hosts.
fn is_scoped(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

fn choose(mut interfaces: Vec<(&str, IpAddr)>, settings: &Settings) -> Result<IpAddr> {
    let is_ipv6 = |text: &str| {
        ["AF_INET", "AF_INET6"]
            .iter()
            .position(|it| it.eq_ignore_ascii_case(text))
            .map(|it| it == 1)
    };
    let wants_ipv6 = settings.parse(FAMILY, "AF_INET or AF_INET6", is_ipv6);
    let wants_ipv6 = wants_ipv6.map_err(Failure::usage)?;
    interfaces.retain(|(_, ip)| wants_ipv6.is_none_or(|wanted| wanted == ip.is_ipv6()));
    interfaces.sort_by_key(|(_, ip)| ip.is_ipv6());

    let named = settings.text(NAMES).map_err(Failure::usage)?;
    let lists =
        named.map_or(vec!["ib", "^docker,lo,virbr", "docker", "lo", "virbr"], |it| vec![it]);
    let first_in = |list: &&str| interfaces.iter().find(|(name, _)| allows(list, name));
    lists.iter().find_map(first_in).map(|&(_, ip)| ip).ok_or_else(|| {
        let mut names = Vec::from_iter(interfaces.iter().map(|&(name, _)| name));
        names.sort_unstable();
        names.dedup();
        Failure::usage(format_args!(
            "no network interface that is up suits {NAMES}={:?} and {FAMILY}; there are [{}]",
            named.unwrap_or_default(),
            names.join(", ")
        ))
    })
}

fn allows(list: &str, name: &str) -> bool {
    let (excludes, list) = list.strip_prefix('^').map_or((false, list), |list| (true, list));
    let (exact, list) = list.strip_prefix('=').map_or((false, list), |list| (true, list));
    // NCCL takes what follows a colon for a port.
    let entries = list.split(',').filter_map(|entry| entry.split(':').next()).map(str::trim);
    let name = name.to_lowercase();
    let is_listed = entries
        .filter(|entry| !entry.is_empty())
        .map(str::to_lowercase)
        .any(|entry| if exact { name == entry } else { name.starts_with(&entry) });
    is_listed != excludes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_variables_and_the_default_choose_as_in_nccl() {
        let all = [
            ("lo", "127.0.0.1"),
            ("docker0", "172.17.0.1"),
            ("eth10", "fd00::10"),
            ("eth10", "10.0.0.10"),
            ("eth1", "10.0.0.1"),
            ("ib0", "10.1.0.1"),
        ];
        for (count, names, family, expected) in [
            (6, "", "", "10.1.0.1"),
            (5, "", "", "10.0.0.10"),
            (2, "", "", "172.17.0.1"),
            (1, "", "", "127.0.0.1"),
            (6, " ETH1 , none\r\n", "", "10.0.0.10"),
            (6, "=eth1", "", "10.0.0.1"),
            (6, "^lo,docker,eth", "", "10.1.0.1"),
            (6, "", "af_inet6", "fd00::10"),
            (6, "wlan", "", "there are [docker0, eth1, eth10, ib0, lo]"),
            (6, "", "AF_UNIX", "must be AF_INET or AF_INET6"),
        ] {
            let mut settings = Settings::default();
            settings.set(NAMES, names);
            settings.set(FAMILY, family);
            let interfaces = all[..count].iter().map(|&(name, ip)| (name, ip.parse().unwrap()));
            let chosen = choose(interfaces.collect(), &settings);
            let chosen = chosen.map_or_else(|failure| failure.to_string(), |ip| ip.to_string());
            assert!(chosen.ends_with(expected), "{names:?}: {chosen}");
        }
    }
}
