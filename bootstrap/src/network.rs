//! Choosing the address at which a rank listens for its peers.
//!
//! An interface proves nothing by being up: it may lead nowhere, or have the same address on every
//! host. So only networks count on which some other host has really reached the root.

use std::net::{IpAddr, Ipv4Addr};

use weftlink_transport::interfaces::{self, Subnet};

use crate::Error;

/// The most networks that ranks choose among.
pub(crate) const MAX_NETWORKS: usize = 16;

/// The two ends of a rank's connection to the root.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Route {
    pub(crate) from: IpAddr,
    pub(crate) to: IpAddr,
}

/// The addresses of this host.
pub(crate) struct Host(Vec<Subnet>);

impl Host {
    /// Where a sandbox hides the interfaces, only loopback counts as this host.
    pub(crate) fn current() -> Self {
        Self(interfaces::subnets().unwrap_or_default())
    }

    pub(crate) fn has(&self, ip: IpAddr) -> bool {
        ip.is_loopback() || self.0.iter().any(|subnet| subnet.ip == ip)
    }

    /// This host's address on the network where the root has `root`.
    fn beside(&self, root: IpAddr, route: Route) -> Option<IpAddr> {
        if self.has(route.to) {
            Some(root).filter(|&root| self.has(root))
        } else if route.to == root {
            Some(route.from)
        } else {
            let is_beside = |it: &&Subnet| it.is_up && it.contains(root) && it.ip != root;
            self.0.iter().find(is_beside).map(|subnet| subnet.ip)
        }
    }

    /// `networks` are the root's addresses that other hosts called. If there are several, the
    /// ranks take the first that all are on, which they find by an `allgather`.
    pub(crate) fn choose(
        &self,
        networks: &[IpAddr],
        route: Route,
        allgather: impl FnOnce(&[u8]) -> Result<Vec<Vec<u8>>, Error>,
    ) -> Result<IpAddr, Error> {
        let ours = Vec::from_iter(networks.iter().map(|&root| self.beside(root, route)));
        if networks.len() > 1 {
            let is_on = allgather(&Vec::from_iter(ours.iter().map(|ip| ip.is_some().into())))?;
            let has_all = |&network: &usize| is_on.iter().all(|rank| rank.get(network) == Some(&1));
            if let Some(ip) = (0..networks.len()).find(has_all).and_then(|network| ours[network]) {
                return Ok(ip);
            }
        }
        Ok(match ours.first() {
            // The whole job is on this host.
            None if !route.from.is_loopback() => Ipv4Addr::LOCALHOST.into(),
            // This is the root's host, and its own route to the root may be loopback.
            Some(&Some(ip)) if self.has(route.to) => ip,
            _ => route.from,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ip(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    /// Each rank has its addresses, and the two ends of its route.
    fn chosen(networks: &[&str], ranks: &[(&str, &str, &str)]) -> String {
        let networks = Vec::from_iter(networks.iter().copied().map(ip));
        let choose = |&(ips, from, to): &(&str, &str, &str), gather: &mut dyn FnMut(&[u8]) -> _| {
            let host = Host(
                ips.split(' ').map(|it| Subnet { ip: ip(it), prefix: 24, is_up: true }).collect(),
            );
            host.choose(&networks, Route { from: ip(from), to: ip(to) }, |it| Ok(gather(it)))
                .unwrap()
        };
        let mut shares = Vec::new();
        for rank in ranks {
            choose(rank, &mut |share| {
                shares.push(share.to_vec());
                Vec::new()
            });
        }
        let ips = ranks.iter().map(|rank| choose(rank, &mut |_| shares.clone()).to_string());
        Vec::from_iter(ips).join(" ")
    }

    const ROOT: &str = "172.17.0.1 10.0.1.1 10.0.2.1";

    #[test]
    fn a_job_on_one_host_stays_on_loopback() {
        let ranks = [(ROOT, "10.0.1.1", "10.0.1.1"), (ROOT, "::1", "::1")];
        assert_eq!(chosen(&[], &ranks), "127.0.0.1 ::1");
    }

    #[test]
    fn the_roots_host_uses_the_address_that_others_reached() {
        let ranks = [
            (ROOT, "127.0.0.1", "127.0.1.1"),
            (ROOT, "172.17.0.1", "172.17.0.1"),
            ("172.17.0.1 10.9.9.2", "10.9.9.2", "10.0.2.1"),
        ];
        assert_eq!(chosen(&["10.0.2.1"], &ranks), "10.0.2.1 10.0.2.1 10.9.9.2");
    }

    #[test]
    fn ranks_that_came_by_different_networks_meet_on_one_that_all_have() {
        let networks = ["10.0.1.1", "10.0.2.1"];
        let root = (ROOT, "127.0.0.1", "127.0.0.1");
        let on_first = ("10.0.1.2", "10.0.1.2", "10.0.1.1");
        let on_both = ("10.0.1.2 10.0.2.2", "10.0.1.2", "10.0.1.1");
        let on_second = ("10.0.2.3", "10.0.2.3", "10.0.2.1");
        assert_eq!(chosen(&networks, &[root, on_both, on_second]), "10.0.2.1 10.0.2.2 10.0.2.3");
        assert_eq!(chosen(&networks, &[root, on_first, on_second]), "10.0.1.1 10.0.1.2 10.0.2.3");
    }
}
