//! What the ranks of a job agree on at start-up, so that all choose the same algorithms.

use bytemuck::{Pod, Zeroable};
use weftlink_bootstrap::Rendezvous;
use weftlink_collectives::{Chooser, Cluster, Hosts, Link, Tuning};
use weftlink_engine::{Endpoint, Error, PeerId, Result};
use weftlink_transport::CostLine;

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

/// Gathers one value of a fixed size from every rank.
fn gather<T: Pod>(rendezvous: &mut Rendezvous, own: &T) -> Result<Vec<T>> {
    let read = |(rank, bytes): (usize, &Vec<u8>)| {
        let malformed =
            |_| Error::Malformed(format!("rank {rank} runs another release of Weftlink"));
        bytemuck::try_pod_read_unaligned(bytes).map_err(malformed)
    };
    rendezvous.allgather(bytemuck::bytes_of(own))?.iter().enumerate().map(read).collect()
}

/// Finds the job's hosts and its slowest paths, and checks that the ranks have the same tuning.
pub(crate) fn agree(
    rendezvous: &mut Rendezvous,
    endpoint: &mut Endpoint,
    peers: &[PeerId],
    placement: Placement,
    tuning: Tuning,
) -> Result<Chooser> {
    let placements = gather(rendezvous, &placement)?;
    let ranks_per_core = placement.ranks_per_core(&placements);
    endpoint.config_mut().crowded = ranks_per_core > 1.0;

    let (fixed_ns, bytes_per_ns) = ([0.0; 2], [f64::MAX; 2]);
    let mut view = View { fixed_ns, bytes_per_ns, ranks_per_core, tuning: tuning.digest() };
    for (&peer, theirs) in peers.iter().zip(&placements) {
        view.include(usize::from(theirs.host() != placement.host()), endpoint.route(peer)?.1);
    }
    let views = gather(rendezvous, &view)?;
    if let Some(rank) = views.iter().position(|view| view.tuning != views[0].tuning) {
        return Err(Error::Mismatch(format!(
            "rank 0 and rank {rank} differ in WEFTLINK_ALGORITHMS or WEFTLINK_REPRODUCIBLE; \
             give every rank the same"
        )));
    }
    for theirs in views {
        [0, 1].into_iter().for_each(|level| view.include(level, theirs.cost(level)));
        view.ranks_per_core = view.ranks_per_core.max(theirs.ranks_per_core);
    }

    let mut cluster = Cluster::default();
    [cluster.host, cluster.network] = [0, 1].map(|level| Link::of_backend(view.cost(level)));
    cluster.ranks_per_core = view.ranks_per_core;
    Ok(Chooser::new(cluster, Hosts::new(placements.iter().map(Placement::host)), tuning))
}
