//! What carries a job's messages.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use weftlink::transport::Backend;
use weftlink::transport::chaos::Chaos;
use weftlink::{Builder, Communicator};

use super::{Variables, is_long_run, named_backend};

const RANKS_PER_MIXED_HOST: usize = 2;

/// A named backend takes the place of TCP.
fn network() -> &'static str {
    named_backend().unwrap_or("tcp")
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fabric {
    Shm,
    Tcp,
    TcpV6,
    /// Ranks 0 and 1 are on one host, 2 and 3 on the next, and so on.
    Mixed,
    /// The chaos backend with this seed.
    ChaosShm(u64),
    ChaosTcp(u64),
}

impl Fabric {
    /// For a test that needs only one job, on whichever backend is being tested.
    pub(crate) fn any() -> Self {
        if named_backend().is_some() { Self::Tcp } else { Self::Shm }
    }

    /// Both real backends, and chaos seeds that between them read, write and only stream.
    pub(crate) fn sample() -> Vec<Self> {
        let seeds: &[u64] = if is_long_run() { &[0, 1, 2, 3, 4, 5, 6, 7] } else { &[0, 1] };
        let chaos = seeds.iter().flat_map(|&seed| [Self::ChaosShm(seed), Self::ChaosTcp(seed ^ 2)]);
        [Self::Shm, Self::Tcp].into_iter().chain(chaos).collect()
    }

    /// The chaos seeds for a job of this size. The sample's five sizes cover seeds 0 to 7.
    pub(crate) fn seeds(size: usize) -> Vec<u64> {
        match size {
            _ if is_long_run() => (0..16).collect(),
            1 => vec![1],
            2 => vec![0, 1, 2, 3],
            3 => vec![4, 5],
            5 => vec![6],
            _ => vec![7],
        }
    }

    /// The one backend of a fabric that is not mixed.
    pub(crate) fn backend(self) -> Arc<dyn Backend> {
        let named = |name| weftlink::find_backends(name).unwrap().remove(0);
        match self {
            Self::Shm => named("shm"),
            Self::Tcp | Self::TcpV6 => named(network()),
            Self::Mixed => panic!("a mixed job has two backends"),
            Self::ChaosShm(seed) => Arc::new(Chaos::new(named("shm"), seed)),
            Self::ChaosTcp(seed) => Arc::new(Chaos::new(named("tcp"), seed)),
        }
    }

    pub(crate) fn loopback(self) -> IpAddr {
        if self == Self::TcpV6 { Ipv6Addr::LOCALHOST.into() } else { Ipv4Addr::LOCALHOST.into() }
    }

    pub(super) fn add_variables(self, rank: usize, variables: &mut Variables) {
        match self {
            Self::Shm => variables.insert("WEFTLINK_BACKEND", "shm".to_owned()),
            Self::Tcp | Self::TcpV6 => variables.insert("WEFTLINK_BACKEND", network().to_owned()),
            Self::Mixed => {
                variables.insert("WEFTLINK_HOST_ID", format!("host{}", rank / RANKS_PER_MIXED_HOST))
            }
            Self::ChaosShm(_) | Self::ChaosTcp(_) => None,
        };
    }

    pub(super) fn builder(self) -> Builder {
        match self {
            Self::ChaosShm(_) | Self::ChaosTcp(_) => {
                Builder::new().register(self.backend()).backend("chaos")
            }
            _ => Builder::new(),
        }
    }

    pub(super) fn assert_routes(self, world: &Communicator) {
        let host = |rank| rank / RANKS_PER_MIXED_HOST;
        for rank in 0..world.size() {
            let expected = match self {
                _ if rank == world.rank() => "self",
                Self::Shm => "shm",
                Self::Mixed if host(rank) == host(world.rank()) => "shm",
                Self::Tcp | Self::TcpV6 | Self::Mixed => network(),
                Self::ChaosShm(_) | Self::ChaosTcp(_) => "chaos",
            };
            assert_eq!(world.backend(rank).unwrap(), expected, "the route to rank {rank}");
        }
    }
}
