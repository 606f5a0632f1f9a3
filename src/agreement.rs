//! What the ranks of a job tell each other at start-up: their addresses, and what they must agree
//! on so that all choose the same algorithms.

#[cfg(test)]
mod formats;

use bytemuck::{Pod, Zeroable};
use weftlink_bootstrap::Rendezvous;
use weftlink_collectives::{Chooser, Cluster, Hosts, Link, Tuning};
use weftlink_engine::{Address, Domain, Endpoint, Error, PeerId, PeerName, Result};
use weftlink_transport::settings::Settings;
use weftlink_transport::{CostLine, Options};

use crate::placement::Placement;

/// What one rank knows, or the worst of what all do.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct View {
    /// Of the slowest path within a host, and of the slowest between two.
    fixed_ns: [f64; 2],
    bytes_per_ns: [f64; 2],
    ranks_per_core: f64,
    tuning: u64,
}

impl View {
    fn include(&mut self, level: usize, cost: CostLine) {
        self.fixed_ns[level] = self.fixed_ns[level].max(cost.fixed_ns);
        self.bytes_per_ns[level] = self.bytes_per_ns[level].min(cost.bytes_per_ns);
    }

    fn cost(&self, level: usize) -> CostLine {
        CostLine { fixed_ns: self.fixed_ns[level], bytes_per_ns: self.bytes_per_ns[level] }
    }
}

/// Reads a value from the start of a rank's share, and gives the rest too.
fn split<T: Pod>(rank: usize, share: &[u8]) -> Result<(T, &[u8])> {
    let malformed = || Error::Malformed(format!("rank {rank} runs another release of Weftlink"));
    let (value, rest) = share.split_at_checked(size_of::<T>()).ok_or_else(malformed)?;
    Ok((bytemuck::pod_read_unaligned(value), rest))
}

/// Opens an endpoint that the other ranks can reach, and that other hosts cannot if there are none.
pub(crate) fn open(
    rendezvous: &Rendezvous,
    domain: &Domain,
    settings: Settings,
) -> Result<Endpoint> {
    let mut options = Options::default();
    options.is_on_one_host =
        rendezvous.is_on_one_host() && settings.text("WEFTLINK_HOST_ID")?.is_none();
    (options.local_ip, options.settings) = (rendezvous.local_ip(), settings);
    domain.open(&options)
}

/// Makes every rank a peer of the endpoint. None is connected until it is used.
fn introduce(
    rendezvous: &mut Rendezvous,
    endpoint: &mut Endpoint,
    placement: Placement,
) -> Result<(Vec<PeerId>, Vec<Placement>)> {
    let own = [bytemuck::bytes_of(&placement), &endpoint.address().to_bytes()].concat();
    let add = |(rank, share): (usize, Vec<u8>)| {
        let (placement, address) = split::<Placement>(rank, &share)?;
        Ok((
            endpoint.add_peer(Address::from_bytes(address)?, Some(PeerName::Rank(rank))),
            placement,
        ))
    };
    rendezvous.allgather(&own)?.into_iter().enumerate().map(add).collect()
}

/// Finds the job's ranks, its hosts and its slowest paths, and checks that all have the same tuning.
pub(crate) fn agree(
    mut rendezvous: Rendezvous,
    endpoint: &mut Endpoint,
    placement: Placement,
    tuning: Tuning,
) -> Result<(Vec<PeerId>, Chooser)> {
    let (peers, placements) = introduce(&mut rendezvous, endpoint, placement)?;
    let ranks_per_core = placement.ranks_per_core(&placements);
    endpoint.config_mut().crowded = ranks_per_core > 1.0;

    let (fixed_ns, bytes_per_ns) = ([0.0; 2], [f64::MAX; 2]);
    let mut view = View { fixed_ns, bytes_per_ns, ranks_per_core, tuning: tuning.digest() };
    for (&peer, theirs) in peers.iter().zip(&placements) {
        view.include(usize::from(theirs.host() != placement.host()), endpoint.route(peer)?.1);
    }
    let views = rendezvous.allgather(bytemuck::bytes_of(&view))?;
    let read = |(rank, share): (usize, Vec<u8>)| Ok(split(rank, &share)?.0);
    let views: Vec<View> = views.into_iter().enumerate().map(read).collect::<Result<_>>()?;
    if let Some(rank) = views.iter().position(|view| view.tuning != views[0].tuning) {
        return Err(Error::Mismatch(format!(
            "rank 0 and rank {rank} differ in WEFTLINK_ALGORITHMS, WEFTLINK_REPRODUCIBLE or \
             WEFTLINK_TUNING_FILE; give every rank the same"
        )));
    }
    for theirs in views {
        [0, 1].into_iter().for_each(|level| view.include(level, theirs.cost(level)));
        view.ranks_per_core = view.ranks_per_core.max(theirs.ranks_per_core);
    }

    let mut cluster = Cluster::default();
    [cluster.host, cluster.network] = [0, 1].map(|level| Link::of_backend(view.cost(level)));
    cluster.ranks_per_core = view.ranks_per_core;
    Ok((peers, Chooser::new(cluster, Hosts::new(placements.iter().map(Placement::host)), tuning)))
}
