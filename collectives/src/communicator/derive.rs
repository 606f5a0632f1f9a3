//! Making communicators from another.
//!
//! Each needs an id that no other of the job ever has, because a failure is announced by id to every
//! connected peer. So each rank has a series of its own, and a new communicator takes the greatest
//! of its members' next ones.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use weftlink_engine::{Error, Result};

use super::{CONTEXTS, Communicator};
use crate::call::hash;
use crate::{Chooser, Hosts, Op, Tuning};

/// The width of the tree on which the ranks of a list agree.
const CHILDREN: usize = 8;

/// The ids that one rank of a job may give out.
pub(super) struct Ids {
    next: AtomicU64,
    step: u64,
}

impl Ids {
    /// The job's own communicator has id 0.
    pub(super) fn new(rank: usize, ranks: usize) -> Self {
        Self { next: AtomicU64::new(rank as u64 + 1), step: ranks as u64 }
    }

    pub(super) fn propose(&self) -> u64 {
        self.next.fetch_add(self.step, Relaxed)
    }
}

impl Communicator {
    /// A communicator of the same ranks, whose messages and collectives are apart from this one's.
    /// It is a collective.
    ///
    /// # Errors
    /// As for [`run`](Self::run), or [`Error::Argument`] once a rank has made about 1.4 billion
    /// communicators divided by the size of the job.
    pub fn duplicate(&self) -> Result<Self> {
        self.tuned(&self.group.chooser.tuning)
    }

    /// A [`duplicate`](Self::duplicate) that chooses its algorithms as `tuning` says.
    ///
    /// # Errors
    /// As for that call. [`Error::Mismatch`] if the ranks give different ones.
    pub fn tuned(&self, tuning: &Tuning) -> Result<Self> {
        let mut greatest = [self.ids.propose(), tuning.digest(), !tuning.digest()];
        self.allreduce_in_place(&mut greatest, Op::Max)?;
        if greatest[1] != !greatest[2] {
            return Err(Error::Mismatch("they gave different tunings".to_owned()));
        }
        self.derive(greatest[0], &Vec::from_iter(0..self.size()), tuning)
    }

    /// Puts the ranks that give the same colour in one communicator, in the order of their keys and
    /// then of their ranks here. A rank with no colour gets none. It is a collective.
    ///
    /// # Errors
    /// As for [`duplicate`](Self::duplicate).
    pub fn split(&self, colour: Option<u64>, key: i64) -> Result<Option<Self>> {
        let own = [colour.is_some().into(), colour.unwrap_or(0), key as u64, self.ids.propose()];
        let mut all = vec![[0; 4]; self.size()];
        self.allgather(&[own], &mut all)?;
        let mut ranks: Vec<_> =
            (0..self.size()).filter(|&rank| all[rank][..2] == own[..2]).collect();
        ranks.sort_by_key(|&rank| all[rank][2] as i64);
        let id = ranks.iter().map(|&rank| all[rank][3]).fold(0, u64::max);
        colour.map(|_| self.derive(id, &ranks, &self.group.chooser.tuning)).transpose()
    }

    /// The communicator of the ranks on this one's host, in the same order. Ranks share a host if
    /// they have the same kernel, network namespace, user and `WEFTLINK_HOST_ID`. It is a collective.
    ///
    /// # Errors
    /// As for [`duplicate`](Self::duplicate).
    pub fn split_by_host(&self) -> Result<Self> {
        let host = self.group.chooser.hosts.host_of(self.rank());
        Ok(self.split(Some(host as u64), 0)?.expect("this rank has a colour"))
    }

    /// The communicator of these ranks, in this order. Only they call it, with the same list, so it
    /// works even after a collective has failed here. A rank makes one such call at a time on a
    /// communicator, and two ranks make those that they share in the same order.
    ///
    /// # Errors
    /// [`Error::RankOutOfRange`], or [`Error::Argument`] if a rank is listed twice or this one is
    /// not. Then [`Error::Mismatch`], [`Error::PeerLost`] or [`Error::Timeout`].
    pub fn subset(&self, ranks: &[usize]) -> Result<Self> {
        let mut sorted = ranks.to_vec();
        sorted.sort_unstable();
        sorted.last().map(|&last| self.channel.peer(last)).transpose()?;
        if let Some(pair) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(Error::Argument(format!("rank {} is listed twice", pair[0])));
        }
        let place = sorted.binary_search(&self.rank()).map_err(|_| {
            Error::Argument(format!("rank {} is not in the list, so it has no part", self.rank()))
        })?;

        // The greatest id, list and complement of a list go up a tree, and come down again.
        let channel = self.channel.with_context(self.group.context + 1);
        let list = hash(ranks.iter().copied());
        let mut greatest = [self.ids.propose(), list, !list];
        let merge = |greatest: &mut [u64; 3], from: usize| -> Result<()> {
            let mut theirs = [0u64; 3];
            channel.recv(bytemuck::cast_slice_mut(&mut theirs), from.into(), 0.into())?;
            *greatest = std::array::from_fn(|at| greatest[at].max(theirs[at]));
            Ok(())
        };
        let children = || sorted.iter().skip(place * CHILDREN + 1).take(CHILDREN);
        children().try_for_each(|&child| merge(&mut greatest, child))?;
        if let Some(parent) = place.checked_sub(1).map(|before| sorted[before / CHILDREN]) {
            channel.send(bytemuck::cast_slice(&greatest), parent, 0)?;
            merge(&mut greatest, parent)?;
        }
        children()
            .try_for_each(|&child| channel.send(bytemuck::cast_slice(&greatest), child, 0))?;
        if greatest[1] != !greatest[2] {
            let message = format!("not all gave the list {ranks:?} for a communicator");
            return Err(Error::Mismatch(message));
        }
        self.derive(greatest[0], ranks, &self.group.chooser.tuning)
    }

    /// `ranks` includes this one.
    pub(super) fn derive(&self, id: u64, ranks: &[usize], tuning: &Tuning) -> Result<Self> {
        let id = u32::try_from(id).ok().filter(|&id| id < u32::MAX / CONTEXTS).ok_or_else(|| {
            let limit = u64::from(u32::MAX / CONTEXTS) / self.ids.step;
            Error::Argument(format!(
                "a rank of this job can take part in making {limit} communicators; keep and reuse them"
            ))
        })?;
        let parent = &self.group.chooser;
        let chooser = if parent.tuning == *tuning && ranks.iter().copied().eq(0..self.size()) {
            parent.clone()
        } else {
            let hosts = Hosts::new(ranks.iter().map(|&rank| parent.hosts.host_of(rank)));
            Arc::new(Chooser::new(parent.cluster, hosts, tuning.clone()))
        };
        let peers = ranks.iter().map(|&rank| self.group.peers[rank]).collect();
        let rank = ranks.iter().position(|&rank| rank == self.rank()).expect("it is listed");
        let endpoint = self.channel.endpoint().clone();
        Ok(Self::assemble(endpoint, (id, self.ids.clone()), peers, rank, chooser))
    }
}
