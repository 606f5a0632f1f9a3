//! Agreeing on a value, and on which members are lost, while members die.
//!
//! The leader is the lowest member that a rank has not lost. It collects a report from every other,
//! proposes, collects their acceptances, and announces the decision. A later leader proposes what
//! the latest before it did, if any member has accepted that, so no two decide differently unless
//! the network has split them into groups with no link between.
//!
//! A rank returns at the decision, and keeps it to answer those whose leader died before telling them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use crate::PeerName;
use crate::endpoint::{Core, Endpoint, Fault, Members, PeerId};
use crate::wire::{self, Header, Motion, Vote, kind, step};

/// The smallest payload of any transport.
const PIECE_BYTES: usize = 1024;
const MAX_PROPOSAL_BYTES: usize = size_of::<Motion>() + 4 * weftlink_bootstrap::MAX_RANKS;
/// How many decisions of communicators that have been dropped are kept.
const MOST_RETIRED: usize = 256;
/// How many contexts may have a report for an agreement that this rank has not begun.
const MOST_EARLY: usize = 1 << 12;
/// How many lost ranks one peer's steps may name, in all agreements that have not ended here,
/// beyond two lists of every peer.
const MOST_NAMED: usize = 1 << 16;

/// What the members have agreed on.
#[derive(Clone, Debug)]
pub struct Decision {
    /// The votes of those that are not lost.
    pub vote: Vote,
    /// The ranks of the others, in order.
    pub lost: Vec<usize>,
}

#[derive(Clone)]
struct Proposal {
    motion: Motion,
    lost: BTreeSet<u32>,
}

#[derive(Default)]
pub(super) struct Agreements {
    by_context: BTreeMap<u32, Series>,
    retired: VecDeque<u32>,
    /// The pieces of each peer's message so far.
    pieces: BTreeMap<PeerId, Vec<u8>>,
    pub(super) is_due: bool,
}

/// The agreements of one context.
#[derive(Default)]
struct Series {
    /// How many have been decided, which is the number of the next.
    count: u64,
    decision: Option<Proposal>,
    is_taken: bool,
    running: Option<Round>,
    /// The last step of each peer in the next agreement, and in the one after that.
    heard: [BTreeMap<PeerId, (u64, Proposal)>; 2],
}

struct Round {
    members: Arc<Members>,
    /// This rank's vote, and then the proposal that it has accepted.
    own: Proposal,
    leader: Option<usize>,
    has_accepted: bool,
}

impl Proposal {
    fn to_bytes(&self) -> Vec<u8> {
        let lost = self.lost.iter().flat_map(|rank| rank.to_le_bytes());
        bytemuck::bytes_of(&self.motion).iter().copied().chain(lost).collect()
    }

    fn read(bytes: &[u8]) -> Option<Self> {
        let (motion, lost) = wire::split(bytes)?;
        let (lost, []) = lost.as_chunks() else { return None };
        Some(Self { motion, lost: lost.iter().map(|&rank| u32::from_le_bytes(rank)).collect() })
    }
}

impl Core {
    fn send_step(&mut self, to: PeerId, (context, number): (u32, u64), step: u64, of: &Proposal) {
        let bytes = of.to_bytes();
        let pieces = bytes.chunks(PIECE_BYTES);
        for (left, piece) in (0..pieces.len()).rev().zip(pieces) {
            let header =
                Header::new(kind::AGREE, number, if left == 0 { step } else { step::PIECE });
            self.tell_once_linked(to, Header { context, ..header }, piece);
        }
    }

    pub(super) fn on_agree(
        &mut self,
        from: PeerId,
        header: &Header,
        payload: &[u8],
    ) -> Result<(), Fault> {
        const MALFORMED: Fault = Fault::Protocol("it sent a malformed step of an agreement");
        let Agreements { by_context, pieces, is_due, retired } = &mut self.faults.agreements;
        let mut bytes = pieces.remove(&from).unwrap_or_default();
        let most = MAX_PROPOSAL_BYTES.min(size_of::<Motion>() + 4 * self.peers.len());
        let room = MOST_EARLY + retired.len() + self.faults.histories.len();
        if bytes.len() + payload.len() > most || by_context.len() > room {
            return Err(MALFORMED);
        }
        bytes.extend_from_slice(payload);
        if header.stamp == step::PIECE {
            pieces.insert(from, bytes);
            return Ok(());
        }
        let proposal = Proposal::read(&bytes).ok_or(MALFORMED)?;
        if !proposal.lost.is_empty() {
            let kept = by_context.values().flat_map(|it| &it.heard).filter_map(|it| it.get(&from));
            if kept.map(|(_, said)| said.lost.len()).sum::<usize>()
                > MOST_NAMED + 2 * self.peers.len()
            {
                return Err(MALFORMED);
            }
        }
        let series = by_context.entry(header.context).or_default();
        if let Some(ahead @ (0 | 1)) = header.tag.checked_sub(series.count) {
            series.heard[ahead as usize].insert(from, (header.stamp, proposal));
            *is_due = true;
        } else if header.tag.checked_add(1) == Some(series.count)
            && header.stamp != step::DECIDE
            && let Some(decision) = series.decision.clone()
        {
            self.send_step(from, (header.context, header.tag), step::DECIDE, &decision);
        }
        Ok(())
    }

    pub(in crate::endpoint) fn stir_agreements(&mut self) {
        let agreements = &mut self.faults.agreements;
        agreements.is_due |= agreements.by_context.values().any(|it| it.running.is_some());
    }
}

impl Endpoint {
    /// Begins the next agreement of a context, unless one is under way, has not been taken, or has
    /// left this rank out.
    pub(crate) fn start_agreement(&mut self, context: u32, members: Arc<Members>, vote: Vote) {
        let agreements = &mut self.core.faults.agreements;
        let series = agreements.by_context.entry(context).or_default();
        let rank = members.ranks.get(self.core.own).map_or(u32::MAX, |&rank| rank as u32);
        let is_over = |decision: &Proposal| series.is_taken && !decision.lost.contains(&rank);
        if series.running.is_none() && series.decision.as_ref().is_none_or(is_over) {
            let own = Proposal { motion: Motion { ballot: 0, vote }, lost: BTreeSet::new() };
            series.running = Some(Round { members, own, leader: None, has_accepted: false });
            agreements.is_due = true;
        }
    }

    pub(crate) fn take_decision(&mut self, context: u32) -> Option<Decision> {
        self.advance_agreements();
        let series = self.core.faults.agreements.by_context.get_mut(&context)?;
        let Proposal { motion, lost } =
            series.decision.as_ref().filter(|_| series.running.is_none())?;
        let decision =
            Decision { vote: motion.vote, lost: lost.iter().map(|&it| it as usize).collect() };
        series.is_taken = true;
        self.core.carry_on();
        self.pump();
        Some(decision)
    }

    /// The members that an agreement is waiting for, as far as this rank knows.
    pub(crate) fn awaited_in_agreement(&self, context: u32) -> Vec<PeerName> {
        let Some(series) = self.core.faults.agreements.by_context.get(&context) else {
            return Vec::new();
        };
        let awaited = series.running.iter().flat_map(|round| self.awaited(round, &series.heard[0]));
        awaited.map(|peer| self.name(peer)).collect()
    }

    pub(crate) fn retire_agreements(&mut self, context: u32) {
        let Agreements { by_context, retired, .. } = &mut self.core.faults.agreements;
        if by_context.contains_key(&context) {
            retired.push_back(context);
            if retired.len() > MOST_RETIRED {
                retired.pop_front().map(|oldest| by_context.remove(&oldest));
            }
        }
    }

    pub(super) fn advance_agreements(&mut self) {
        while std::mem::take(&mut self.core.faults.agreements.is_due) {
            let all = self.core.faults.agreements.by_context.iter();
            let running = all.filter(|(_, series)| series.running.is_some());
            for context in Vec::from_iter(running.map(|(&context, _)| context)) {
                let by_context = &mut self.core.faults.agreements.by_context;
                let mut series = by_context.insert(context, Series::default()).unwrap_or_default();
                self.advance_series(context, &mut series);
                self.core.faults.agreements.by_context.insert(context, series);
            }
        }
    }

    fn advance_series(&mut self, context: u32, series: &mut Series) {
        let Series { count, running: Some(round), heard: [heard, _], .. } = series else { return };
        let topic = (context, *count);
        let is_member = |&rank: &u32| (rank as usize) < round.members.peers.len();
        heard.retain(|&peer, (_, said)| {
            round.members.ranks.contains_key(peer) && said.lost.last().is_none_or(is_member)
        });
        let announced = heard.values().find(|(step, _)| *step == step::DECIDE);
        let decision = announced.map(|(_, decision)| decision.clone());
        let Some(decision) = decision.or_else(|| self.advance_round(topic, round, heard)) else {
            return;
        };
        let waiting =
            std::mem::take(heard).into_iter().filter(|(_, (step, _))| *step != step::DECIDE);
        // One that lives and has lost the leader must be told, or it could outlast the others, and
        // take itself for the only survivor.
        let is_cut_off = |&(rank, &peer): &(u32, &PeerId)| {
            decision.lost.contains(&rank) || self.core.is_rumoured(peer)
        };
        let cut_off = (0..).zip(&round.members.peers).filter(is_cut_off).map(|(_, &peer)| peer);
        for peer in BTreeSet::from_iter(waiting.map(|(peer, _)| peer).chain(cut_off)) {
            self.core.send_step(peer, topic, step::DECIDE, &decision);
        }
        series.heard.rotate_left(1);
        (series.running, series.decision, series.is_taken) = (None, Some(decision), false);
        series.count += 1;
        self.stir();
    }

    fn awaited(&self, round: &Round, heard: &BTreeMap<PeerId, (u64, Proposal)>) -> Vec<PeerId> {
        let Some(leader) = round.leader.map(|rank| round.members.peers[rank]) else {
            return vec![];
        };
        if leader != self.core.own {
            return vec![leader];
        }
        let wanted = if round.has_accepted { step::ACCEPT } else { step::REPORT };
        let has_spoken = |peer| heard.get(&peer).is_some_and(|(step, _)| *step == wanted);
        let others = round.members.peers.iter().copied().filter(|&peer| peer != leader);
        others.filter(|&peer| !self.core.is_gone(peer) && !has_spoken(peer)).collect()
    }

    /// Returns the decision, if this rank leads and has reached one.
    fn advance_round(
        &mut self,
        topic: (u32, u64),
        round: &mut Round,
        heard: &BTreeMap<PeerId, (u64, Proposal)>,
    ) -> Option<Proposal> {
        let members = round.members.clone();
        let rank = members.peers.iter().position(|&peer| !self.core.is_gone(peer))?;
        let leader = members.peers[rank];
        if round.leader.replace(rank) != Some(rank) {
            round.has_accepted = false;
            if round.own.motion.ballot == 0 {
                round.own.lost = self.lost_among(&members);
            }
            let step = if leader == self.core.own { step::REMIND } else { step::REPORT };
            for peer in self.awaited(round, heard) {
                self.core.send_step(peer, topic, step, &round.own);
                self.connect(peer);
            }
            // It may have been lost at once.
            self.core.faults.agreements.is_due = true;
            return None;
        }
        if leader != self.core.own {
            if let (Some((step::PROPOSE, proposal)), false) =
                (heard.get(&leader), round.has_accepted)
            {
                (round.own, round.has_accepted) = (proposal.clone(), true);
                self.core.send_step(leader, topic, step::ACCEPT, proposal);
            }
            return None;
        }
        if !round.has_accepted && self.awaited(round, heard).is_empty() {
            round.own = self.choose(round, heard);
            (round.own.motion.ballot, round.has_accepted) = (rank as u64 + 1, true);
            for peer in self.awaited(round, heard) {
                self.core.send_step(peer, topic, step::PROPOSE, &round.own);
            }
        }
        (round.has_accepted && self.awaited(round, heard).is_empty()).then(|| round.own.clone())
    }

    fn lost_among(&self, members: &Members) -> BTreeSet<u32> {
        (0..)
            .zip(&members.peers)
            .filter(|&(_, &peer)| self.core.is_gone(peer))
            .map(|it| it.0)
            .collect()
    }

    fn choose(&self, round: &Round, heard: &BTreeMap<PeerId, (u64, Proposal)>) -> Proposal {
        let reported = |(rank, peer): (u32, &PeerId)| {
            heard.get(peer).filter(|(step, _)| *step == step::REPORT).map(|(_, it)| (rank, it))
        };
        let reports = || (0..).zip(&round.members.peers).filter_map(reported);
        let all = reports().map(|(_, report)| report).chain([&round.own]);
        if let Some(latest) =
            all.filter(|it| it.motion.ballot > 0).max_by_key(|it| it.motion.ballot)
        {
            return latest.clone();
        }
        // Of two that live and have lost each other, one has to go.
        let mut lost = self.lost_among(&round.members);
        for (rank, report) in reports() {
            if !lost.contains(&rank) {
                lost.extend(&report.lost);
            }
        }
        let votes =
            reports().filter(|(rank, _)| !lost.contains(rank)).map(|(_, it)| it.motion.vote);
        let vote = votes.fold(round.own.motion.vote, |a, b| Vote {
            all: a.all & b.all,
            any: a.any | b.any,
            greatest: a.greatest.max(b.greatest),
        });
        Proposal { motion: Motion { ballot: 0, vote }, lost }
    }
}
