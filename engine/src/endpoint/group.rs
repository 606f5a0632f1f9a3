//! The peers that an any-source receive depends on.
//!
//! Such a receive fails when a member of its context crashes, or when all the others have left. A
//! death is seen only over a link, so one that has waited for a while connects to the members: to
//! all in a small group, and to those that follow it in a large one.

use std::collections::HashMap;
use std::sync::Arc;

use slotmap::SecondaryMap;

use super::peer::State;
use super::{Core, Endpoint, PeerId};
use crate::{Error, Result};

/// Keeps a rank's links from growing with the size of its job.
const MAX_WATCHED: usize = 64;

/// Numbered peers, one of which may be the endpoint itself.
pub(crate) struct Members {
    pub(crate) peers: Vec<PeerId>,
    pub(crate) ranks: SecondaryMap<PeerId, usize>,
}

#[derive(Default)]
pub(super) struct Groups {
    by_context: HashMap<u32, Arc<Members>>,
    crashed: Vec<PeerId>,
    /// Receives up to this place in the order of posting were there at the last watch.
    watched_order: u64,
}

impl Groups {
    pub(super) fn members(&self, context: u32) -> Option<&Arc<Members>> {
        self.by_context.get(&context)
    }
}

impl Core {
    /// Fails if a member has crashed.
    #[inline]
    pub(super) fn check_group(&self, context: u32) -> Result<()> {
        for &crashed in &self.groups.crashed {
            if self
                .groups
                .members(context)
                .is_some_and(|members| members.ranks.contains_key(crashed))
                && let Some(peer) = self.peers.get(crashed)
            {
                peer.check()?;
            }
        }
        Ok(())
    }

    pub(super) fn note_crash(&mut self, peer: PeerId) {
        let is_member = self.groups.by_context.values().any(|it| it.ranks.contains_key(peer));
        // A rank's first channel may be yet to come.
        if (is_member || self.peers[peer].rank().is_some()) && !self.groups.crashed.contains(&peer)
        {
            self.groups.crashed.push(peer);
        }
        for id in Vec::from_iter(self.matcher.posted_any.iter().map(|(_, &id)| id)) {
            if let Err(error) = self.check_group(self.ops.table[id].envelope.context) {
                self.withdraw(id, error);
            }
        }
    }
}

impl Endpoint {
    pub(crate) fn set_members(&mut self, context: u32, members: Arc<Members>) {
        self.core.groups.by_context.insert(context, members);
    }

    pub(crate) fn forget_members(&mut self, context: u32) {
        self.core.groups.by_context.remove(&context);
        self.retire_agreements(context);
    }

    /// Connects to the members that it watches, and fails if none is left that could send.
    pub(crate) fn watch_group(&mut self, context: u32) -> Result<()> {
        let Some(members) = self.core.groups.members(context).cloned() else { return Ok(()) };
        let own = members.ranks.get(self.core.own);
        let (before, after) = members.peers.split_at(own.copied().unwrap_or(0));
        let mut watched = 0;
        for &peer in after.iter().chain(before) {
            self.connect(peer);
            watched += usize::from(self.check_peer(peer).is_ok());
            if watched > MAX_WATCHED {
                break;
            }
        }
        let peers = members.peers.iter().filter_map(|&peer| self.core.peers.get(peer));
        let mut others = peers.filter(|peer| peer.id != self.address.id());
        if others.clone().any(|peer| peer.state != State::Gone) {
            return Ok(());
        }
        let suspect = others.clone().find(|peer| !peer.has_left).or_else(|| others.next());
        suspect.map_or(Ok(()), |peer| peer.check()).map_err(|error| match error {
            Error::PeerLost { peer, cause } if members.peers.len() > 2 => Error::PeerLost {
                peer,
                cause: format!("{cause}, and no other rank is left to send"),
            },
            error => error,
        })
    }

    pub(super) fn watch_groups(&mut self) {
        let seen =
            std::mem::replace(&mut self.core.groups.watched_order, self.core.matcher.last_order);
        let ops =
            self.core.matcher.posted_any.iter().map(|(_, &id)| (id, &self.core.ops.table[id]));
        let old = ops.filter(|(_, op)| op.partner <= seen);
        let mut stalled: Vec<_> = old.map(|(id, op)| (op.envelope.context, id)).collect();
        stalled.sort_unstable();
        for receives in stalled.chunk_by(|a, b| a.0 == b.0) {
            if let Err(error) = self.watch_group(receives[0].0) {
                receives.iter().for_each(|&(_, id)| self.core.withdraw(id, error.clone()));
            }
        }
    }
}
