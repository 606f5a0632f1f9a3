//! Choosing the address at which a rank listens for its peers.
//!
//! An interface proves nothing by being up: it may lead nowhere, or have the same address on every
//! host. So only networks count on which some other host has really reached the root.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use weftlink_transport::interfaces;

use crate::connection::Connection;
use crate::deadline::Deadline;
use crate::{Error, socket};

/// The most networks that ranks choose among.
pub(crate) const MAX_NETWORKS: usize = 16;

/// Long enough for a lost SYN to be sent again.
const PROBE_TIME: Duration = Duration::from_millis(1500);

/// The two ends of a rank's connection to the root.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Route {
    pub(crate) from: IpAddr,
    pub(crate) to: SocketAddr,
}

/// The addresses of this host.
pub(crate) struct Host(Vec<IpAddr>);

impl Host {
    /// Where a sandbox hides the interfaces, only loopback counts as this host.
    pub(crate) fn current() -> Self {
        Self(interfaces::own_ips().unwrap_or_default())
    }

    pub(crate) fn has(&self, ip: IpAddr) -> bool {
        ip.is_loopback() || self.0.contains(&ip)
    }

    /// For each of the root's addresses, this host's own on the way to it, if there is a way.
    pub(crate) fn ways_to(&self, networks: &[IpAddr], route: Route) -> Vec<Option<IpAddr>> {
        // Then its own route to the root may be loopback.
        if self.has(route.to.ip()) {
            return networks.iter().map(|&root| Some(root).filter(|&it| self.has(it))).collect();
        }
        let dial = |&root: &IpAddr| {
            let is_unknown = root != route.to.ip() && !self.has(root);
            is_unknown.then(|| socket::dial(SocketAddr::new(root, route.to.port())).ok()).flatten()
        };
        let (probes, deadline) =
            (Vec::from_iter(networks.iter().map(dial)), Deadline::after(PROBE_TIME));
        let way = |(&root, probe): (&IpAddr, Option<Connection>)| match probe {
            Some(probe) => is_answered(&probe, deadline).then(|| probe.local_ip()),
            None => (root == route.to.ip()).then_some(route.from),
        };
        networks.iter().zip(probes).map(way).collect()
    }
}

/// The root has stopped listening, but only a host that is reached can refuse.
fn is_answered(probe: &Connection, deadline: Deadline) -> bool {
    loop {
        match deadline.wait([probe.writable()]).as_deref() {
            Ok([]) if !deadline.has_passed() => {}
            Ok([]) | Err(_) => return false,
            Ok(_) => {
                return probe
                    .check_dial()
                    .err()
                    .is_none_or(|it| it.kind() == ErrorKind::ConnectionRefused);
            }
        }
    }
}

/// Chooses among this rank's `ways` to the root's addresses that other hosts called. If there are
/// several, the ranks take the first that all reach, which they find by an `allgather`.
pub(crate) fn choose(
    ways: &[Option<IpAddr>],
    from: IpAddr,
    allgather: impl FnOnce(&[u8]) -> Result<Vec<Vec<u8>>, Error>,
) -> Result<IpAddr, Error> {
    let mut common = None;
    if ways.len() > 1 {
        let reached = allgather(&Vec::from_iter(ways.iter().map(|way| way.is_some().into())))?;
        let has_all = |&network: &usize| reached.iter().all(|rank| rank.get(network) == Some(&1));
        common = (0..ways.len()).find(has_all).and_then(|network| ways[network]);
    }
    Ok(match common.or(ways.iter().copied().flatten().next()) {
        Some(ip) => ip,
        // The whole job is on this host.
        None if ways.is_empty() && !from.is_loopback() => Ipv4Addr::LOCALHOST.into(),
        None => from,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ip(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    fn alone(networks: &[&str], from: &str, to: &str) -> String {
        let host = Host(["172.17.0.1", "10.0.1.1"].map(ip).into());
        let route = Route { from: ip(from), to: SocketAddr::new(ip(to), 1) };
        let ways = host.ways_to(&Vec::from_iter(networks.iter().copied().map(ip)), route);
        choose(&ways, route.from, |_| panic!("there is nothing to agree on")).unwrap().to_string()
    }

    #[test]
    fn a_job_on_one_host_stays_on_loopback() {
        assert_eq!(alone(&[], "10.0.1.1", "10.0.1.1"), "127.0.0.1");
        assert_eq!(alone(&[], "::1", "::1"), "::1");
    }

    #[test]
    fn the_roots_host_uses_the_address_that_others_reached_and_they_use_their_routes() {
        assert_eq!(alone(&["10.0.1.1"], "127.0.0.1", "127.0.1.1"), "10.0.1.1");
        assert_eq!(alone(&["10.0.1.1"], "172.17.0.1", "172.17.0.1"), "10.0.1.1");
        assert_eq!(alone(&["10.9.9.9"], "10.0.1.1", "10.9.9.9"), "10.0.1.1");
    }

    #[test]
    fn ranks_that_came_by_different_networks_meet_on_one_that_all_reach() {
        let ways = [Some(ip("10.0.1.2")), Some(ip("10.0.2.2"))];
        let with = |others: &[[u8; 2]]| {
            let all = |own: &[u8]| Ok(others.iter().map(Vec::from).chain([own.into()]).collect());
            choose(&ways, ip("10.0.1.2"), all).unwrap().to_string()
        };
        assert_eq!(with(&[[1, 1]]), "10.0.1.2");
        assert_eq!(with(&[[1, 1], [0, 1]]), "10.0.2.2");
        assert_eq!(with(&[[1, 0], [0, 1]]), "10.0.1.2");
    }
}
