//! Naming the rank that died, and not a neighbour that gave up.
//!
//! A crash shows only on a link, so a rank is linked to its two neighbours from the start, and news
//! of a crash is passed along every link. The news is only a rumour, for it may have been the link
//! that failed: a rank that hears it dials the other, and believes what it finds.
//!
//! A rank whose call fails says why to all that it is linked with. If it then ends without having
//! sent them anything more, that cause is what they report.

use std::collections::{BTreeMap, BTreeSet};

use super::{WATCHES_PER_SECOND, cause};
use crate::endpoint::peer::State;
use crate::endpoint::{Core, Endpoint, Fault, PeerId};
use crate::wire::{Header, kind};
use crate::{Error, PeerName};

/// A rank that is still making calls this long after one has failed has carried on.
const CARRIED_ON_AFTER: u32 = 10 * WATCHES_PER_SECOND;
/// The reason why a rank cannot be dialled may be waiting on another link.
const POLLS_BEFORE_BLAMING: u32 = 64;
const AFTER_THAT: &str = "; after that, ";

#[derive(Default)]
pub(super) struct Blame {
    rumours: BTreeMap<PeerId, Error>,
    /// The rumours since the last recovery, oldest first.
    recent: Vec<PeerId>,
    unchecked: Vec<PeerId>,
    /// What a peer's call failed with, and how many messages it had sent here.
    excuses: BTreeMap<PeerId, (Error, u64)>,
    unreachable: Vec<Unreachable>,
    /// They cannot have finished, for they too are waiting for the link.
    neighbours: BTreeSet<PeerId>,
    failure: Option<Failure>,
}

struct Unreachable {
    peer: PeerId,
    error: Error,
    /// The poll count when all lanes were first looked at afterwards.
    since: Option<u32>,
}

/// The first call that has failed here since the last recovery.
struct Failure {
    error: Error,
    watches: u32,
    /// The count of messages that each peer has been told.
    told: BTreeMap<PeerId, u64>,
}

impl Blame {
    pub(super) fn has_errands(&self) -> bool {
        !self.unchecked.is_empty() || !self.unreachable.is_empty()
    }
}

/// The error for those that depend on a peer which has given something up, after a `first` error.
fn gave_up(peer: PeerName, reason: &str, first: Option<&Error>) -> Error {
    match first {
        Some(Error::PeerLost { peer: lost, cause }) => {
            let cause = format!("{}{AFTER_THAT}{peer} gave up: {reason}", first_part(cause));
            Error::PeerLost { peer: *lost, cause }
        }
        Some(first) if !reason.contains(&first.to_string()) => {
            Error::Abandoned { peer, cause: format!("{reason}, after this error: {first}") }
        }
        _ => Error::Abandoned { peer, cause: reason.to_owned() },
    }
}

fn first_part(cause: &str) -> &str {
    cause.split(AFTER_THAT).next().unwrap_or_default()
}

impl Core {
    /// The error for a transfer that its peer has ended.
    pub(in crate::endpoint) fn abandoned_by(&self, peer: PeerId, reason: &str) -> Error {
        gave_up(self.peers[peer].name, reason, self.excuse(peer))
    }

    fn excuse(&self, peer: PeerId) -> Option<&Error> {
        let (error, sent) = self.faults.blame.excuses.get(&peer)?;
        (self.peers[peer].tally.receives() <= *sent).then_some(error)
    }

    /// The error for a peer that is being lost, and whether it has crashed.
    pub(in crate::endpoint) fn explain_loss(
        &self,
        id: PeerId,
        error: Error,
        crashed: bool,
    ) -> (Error, bool) {
        let (peer, blame) = (&self.peers[id], &self.faults.blame);
        let is_suspect = blame.rumours.contains_key(&id) || blame.neighbours.contains(&id);
        let crashed = crashed || is_suspect && !peer.has_left;
        let is_unexplained = peer.state != State::Ready && !crashed;
        let is_unlinked = |id: &&PeerId| self.peers[**id].state != State::Ready;
        let rumour = match is_unexplained {
            true => blame.recent.iter().find(is_unlinked).and_then(|it| blame.rumours.get(it)),
            false => blame.rumours.get(&id),
        };
        let error = match (self.excuse(id).or(rumour).cloned(), error) {
            (Some(Error::PeerLost { peer: first, cause }), _) if first != peer.name => {
                let cause =
                    format!("{}{AFTER_THAT}{} has ended too", first_part(&cause), peer.name);
                Error::PeerLost { peer: first, cause }
            }
            (Some(Error::PeerLost { .. }) | None, error) => error,
            (Some(first), Error::PeerLost { peer, cause }) => {
                Error::PeerLost { peer, cause: format!("{cause}, after this error: {first}") }
            }
            (_, error) => error,
        };
        (error, crashed)
    }

    /// Passes on what is new.
    pub(in crate::endpoint) fn spread_rumour(&mut self, id: PeerId, error: &Error) {
        let blame = &mut self.faults.blame;
        if self.peers[id].rank().is_none() || id == self.own || blame.rumours.contains_key(&id) {
            return;
        }
        blame.rumours.insert(id, error.clone());
        blame.recent.push(id);
        blame.unchecked.push(id);
        self.unsuspected_ranks().into_iter().for_each(|to| self.tell_rumour(to, id));
    }

    /// The linked ranks that seem to live. A message to a dead one resets its TCP socket, and loses
    /// what that had yet to send.
    fn unsuspected_ranks(&self) -> Vec<PeerId> {
        let mut ranks = self.linked_ranks();
        ranks.retain(|rank| !self.is_rumoured(*rank));
        ranks
    }

    pub(super) fn is_rumoured(&self, peer: PeerId) -> bool {
        self.faults.blame.rumours.contains_key(&peer)
    }

    fn tell_rumour(&mut self, to: PeerId, about: PeerId) {
        let [low, high] = bytemuck::cast(self.peers[about].id);
        let payload = cause::write(&self.faults.blame.rumours[&about]);
        self.tell(to, Header::new(kind::CRASHED, low, high), &payload, None);
    }

    /// Tells a peer that has just connected.
    pub(in crate::endpoint) fn announce_crashes_to(&mut self, to: PeerId) {
        if self.peers[to].rank().is_some() && to != self.own {
            self.faults.blame.recent.clone().into_iter().for_each(|it| self.tell_rumour(to, it));
            self.tell_failure(to);
        }
    }

    pub(in crate::endpoint) fn forget_blame(&mut self, id: PeerId) {
        let blame = &mut self.faults.blame;
        blame.rumours.remove(&id);
        blame.excuses.remove(&id);
        blame.recent.retain(|&it| it != id);
    }

    pub(super) fn on_crashed(
        &mut self,
        from: PeerId,
        header: &Header,
        payload: &[u8],
    ) -> Result<(), Fault> {
        let error = cause::read(self.peers[from].name, payload);
        let error = error.ok_or(Fault::Protocol("it sent malformed news of a crash"))?;
        let about = self.peer_ids.get(bytemuck::bytes_of(&[header.tag, header.stamp]));
        if let Some(&about) = about {
            self.spread_rumour(about, &error);
        }
        Ok(())
    }

    pub(super) fn on_failed(
        &mut self,
        from: PeerId,
        header: &Header,
        payload: &[u8],
    ) -> Result<(), Fault> {
        self.faults.blame.excuses.remove(&from);
        if !payload.is_empty() {
            let error = cause::read(self.peers[from].name, payload);
            let error = error.ok_or(Fault::Protocol("it sent malformed news of a failure"))?;
            self.faults.blame.excuses.insert(from, (error, header.tag));
        }
        Ok(())
    }

    fn tell_failure(&mut self, to: PeerId) {
        let sent = self.peers[to].tally.sends();
        if let Some(failure) = &mut self.faults.blame.failure
            && failure.told.insert(to, sent) != Some(sent)
        {
            let payload = cause::write(&failure.error);
            self.tell(to, Header::new(kind::FAILED, sent, 0), &payload, None);
        }
    }

    pub(super) fn age_failure(&mut self) {
        let Some(failure) = &mut self.faults.blame.failure else { return };
        failure.watches += 1;
        if failure.watches > CARRIED_ON_AFTER {
            self.carry_on();
        }
    }

    /// What has gone wrong so far explains nothing that happens from now on.
    pub(super) fn carry_on(&mut self) {
        self.faults.blame.recent.clear();
        for to in self.faults.blame.failure.take().into_iter().flat_map(|it| it.told.into_keys()) {
            self.tell(to, Header::new(kind::FAILED, 0, 0), &[], None);
        }
    }
}

impl Endpoint {
    /// Tells the other ranks that a call is about to return this error. Returns whether it is the
    /// first since the last recovery.
    pub(crate) fn announce_failure(&mut self, error: &Error) -> bool {
        let failure = &mut self.core.faults.blame.failure;
        let is_first = failure.is_none();
        failure.get_or_insert_with(|| Failure {
            error: error.clone(),
            watches: 0,
            told: BTreeMap::new(),
        });
        self.core.unsuspected_ranks().into_iter().for_each(|to| self.core.tell_failure(to));
        self.pump();
        is_first
    }

    /// The first error since the last recovery.
    pub fn failure(&self) -> Option<&Error> {
        self.core.faults.blame.failure.as_ref().map(|failure| &failure.error)
    }

    /// What the other ranks are told when this one gives something up.
    pub fn reason_to_give_up(&self, reason: &str) -> Error {
        gave_up(self.name(self.core.own), reason, self.failure())
    }

    /// Loses a peer to which no link can be made.
    pub(in crate::endpoint) fn give_up_dialling(&mut self, peer: PeerId, error: Error) {
        if matches!(self.name(peer), PeerName::Rank(_)) && self.core.peers.len() > 2 {
            self.core.faults.blame.unreachable.push(Unreachable { peer, error, since: None });
        } else {
            self.lose_peer(peer, error, false);
        }
    }

    pub(super) fn follow_up_losses(&mut self) {
        for id in std::mem::take(&mut self.core.faults.blame.unchecked) {
            match self.core.peers.get(id) {
                Some(peer) if peer.state == State::Gone && !peer.has_left => {
                    self.core.note_crash(id);
                }
                _ => self.connect(id),
            }
        }
        for mut unreachable in std::mem::take(&mut self.core.faults.blame.unreachable) {
            let since = *unreachable.since.get_or_insert(self.polls);
            let peer = self.core.peers.get(unreachable.peer);
            let Some(peer) = peer.filter(|peer| peer.state == State::Connecting) else { continue };
            if self.polls.wrapping_sub(since) < POLLS_BEFORE_BLAMING {
                self.core.faults.blame.unreachable.push(unreachable);
            } else if !self.may_yet_connect(peer.id) {
                self.lose_peer(unreachable.peer, unreachable.error, false);
            }
        }
    }

    /// Links this rank with the one before it and the one after it, and returns whether that is
    /// over. The one before is left to dial, unless it `is_late`.
    pub(crate) fn link_neighbours(&mut self, [before, after]: [PeerId; 2], is_late: bool) -> bool {
        self.core.faults.blame.neighbours.extend([before, after]);
        self.connect(after);
        if is_late {
            self.connect(before);
        }
        let is_settled = |id| self.core.is_gone(id) || self.core.peers[id].is_confirmed();
        is_settled(before) && is_settled(after) && self.has_told_all()
    }

    pub(crate) fn stop_linking_neighbours(&mut self) {
        self.core.faults.blame.neighbours.clear();
    }
}
