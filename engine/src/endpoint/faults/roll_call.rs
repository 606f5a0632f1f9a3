//! Asking other ranks how far they have got.
//!
//! A wait that is near its timeout asks every member, so that its error can say who never arrived.
//! A collective that has waited for a second asks its sources, to find one that has called
//! something else.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::cause;
use crate::endpoint::op::{Op, Stage};
use crate::endpoint::peer::State;
use crate::endpoint::{Core, Endpoint, Fault, PeerId};
use crate::wire::{self, Header, Standing, kind};
use crate::{Error, PeerName};

/// In a larger communicator, a rank asks those that it waits for, then those that they wait for,
/// and so on, up to this many.
const MOST_ASKED: usize = 64;
const MOST_DESCRIBED: usize = 4;
const MAX_LINE_BYTES: usize = 400;
const MAX_UNANSWERED: usize = 1 << 20;
/// A rank that answered before is not silent for having just been asked again.
const SILENT_AFTER: Duration = Duration::from_millis(200);

/// A collective's context and number. Any other context stands for no collective.
type Topic = (u32, u64);

#[derive(Default)]
pub(super) struct RollCall {
    /// By context and peer.
    questions: BTreeMap<(u32, PeerId), Question>,
    unanswered: Vec<(PeerId, Topic)>,
    /// Those whose answers have yet to be acted on.
    answered: BTreeSet<(u32, PeerId)>,
    /// Receives up to this place in the order of posting were there a second ago.
    old_order: u64,
}

#[derive(Default)]
struct Question {
    number: u64,
    open_since: Option<Instant>,
    answer: Option<Answer>,
    /// The ranks that this one waits for are to be asked too.
    leads_on: bool,
}

struct Answer {
    standing: Standing,
    stamp: u64,
    /// The collective that was asked about, in words, or nothing.
    call: String,
    /// What follows the rank's name in a sentence.
    doing: String,
}

impl RollCall {
    pub(super) fn has_errands(&self) -> bool {
        !self.unanswered.is_empty() || !self.answered.is_empty()
    }

    pub(super) fn forget(&mut self, context: u32) {
        self.questions.retain(|key, _| key.0 != context);
    }
}

impl Core {
    pub(super) fn on_ask(&mut self, from: PeerId, header: &Header) -> Result<(), Fault> {
        let unanswered = &mut self.faults.roll_call.unanswered;
        if unanswered.len() >= MAX_UNANSWERED {
            return Err(Fault::Protocol("it asked too many questions at once"));
        }
        unanswered.push((from, (header.context, header.tag)));
        Ok(())
    }

    pub(super) fn on_answer(
        &mut self,
        from: PeerId,
        header: &Header,
        payload: &[u8],
    ) -> Result<(), Fault> {
        let (standing, lines) = (wire::split::<Standing>(payload))
            .filter(|(_, lines)| lines.len() <= 2 * MAX_LINE_BYTES + 1)
            .ok_or(Fault::Protocol("it sent a malformed answer"))?;
        let RollCall { questions, answered, .. } = &mut self.faults.roll_call;
        let question = questions.get_mut(&(header.context, from));
        if let Some(question) = question.filter(|question| question.number == header.tag) {
            let mut lines = lines.split(|&byte| byte == b'\n').map(cause::text);
            let (call, doing) = (lines.next().unwrap_or_default(), lines.collect());
            question.answer = Some(Answer { standing, stamp: header.stamp, call, doing });
            question.open_since = None;
            answered.insert((header.context, from));
        }
        Ok(())
    }

    /// The unfinished operations that one other rank holds up.
    pub(super) fn held_up(&self) -> impl Iterator<Item = &Op> {
        let is_other_rank =
            |id| id != self.own && self.peers.get(id).is_some_and(|it| it.rank().is_some());
        let ops = self.ops.table.iter().map(|(_, op)| op);
        ops.filter(move |op| !op.is_complete() && is_other_rank(op.peer))
    }

    fn topic_of(&self, op: &Op) -> Topic {
        let is_collective = self.faults.histories.contains_key(&op.envelope.context);
        if is_collective { (op.envelope.context, op.envelope.tag) } else { (0, 0) }
    }
}

impl Endpoint {
    fn ask(&mut self, peer: PeerId, (context, number): Topic, leads_on: bool) {
        if peer == self.core.own || self.core.is_gone(peer) {
            return;
        }
        let now = self.now();
        let question = self.core.faults.roll_call.questions.entry((context, peer)).or_default();
        if question.number != number {
            *question = Question { number, ..Question::default() };
        }
        question.leads_on |= leads_on;
        if question.open_since.is_none() {
            question.open_since = Some(now);
            self.core.tell_once_linked(
                peer,
                Header { context, ..Header::new(kind::ASK, number, 0) },
                &[],
            );
            self.connect(peer);
        }
    }

    /// Each peer that holds up an operation, with the oldest collective that it does in each context.
    fn hindrances(&self, wanted: impl Fn(&Op) -> bool) -> BTreeMap<(u32, PeerId), u64> {
        let mut oldest = BTreeMap::new();
        for op in self.core.held_up().filter(|op| wanted(op)) {
            let (context, number) = self.core.topic_of(op);
            let known = oldest.entry((context, op.peer)).or_insert(number);
            *known = number.min(*known);
        }
        oldest
    }

    /// For a wait that is about to time out.
    pub(crate) fn call_roll(&mut self) {
        let hindrances = self.hindrances(|_| true);
        let mut oldest = BTreeMap::<u32, u64>::new();
        for (&(context, _), &number) in &hindrances {
            oldest.entry(context).and_modify(|it| *it = number.min(*it)).or_insert(number);
        }
        // An offloaded collective has no operation with any rank.
        for (&context, (history, _)) in &self.core.faults.histories {
            if let Some(number) = history.oldest_unfinished(self) {
                oldest.entry(context).or_insert(number);
            }
        }
        for (context, peer) in hindrances.into_keys() {
            self.ask(peer, (context, oldest[&context]), true);
        }
        for topic in oldest {
            let members = self.core.faults.histories.get(&topic.0).map(|it| it.1.clone());
            for &peer in
                members.iter().filter(|it| it.peers.len() <= MOST_ASKED).flat_map(|it| &it.peers)
            {
                self.ask(peer, topic, false);
            }
        }
    }

    pub(super) fn ask_after_old_receives(&mut self) {
        let order = self.core.matcher.last_order;
        let old = std::mem::replace(&mut self.core.faults.roll_call.old_order, order);
        let histories = &self.core.faults.histories;
        let is_old = |op: &Op| {
            op.is_receive()
                && op.stage == Stage::Waiting
                && op.partner <= old
                && histories.contains_key(&op.envelope.context)
        };
        for ((context, peer), number) in self.hindrances(is_old) {
            self.ask(peer, (context, number), false);
        }
    }

    /// Returns whether every linked member has done its part in a collective, and asks those that
    /// have not answered, or all of them `again`. A rank looks for a mismatch before it answers.
    pub(crate) fn have_all_passed(&mut self, (context, number): Topic, again: bool) -> bool {
        let Some((_, members)) = self.core.faults.histories.get(&context) else { return true };
        let mut behind = self.core.linked_ranks();
        behind.retain(|&peer| {
            let has_passed = |it: &Answer| it.standing.state == Standing::ENDED;
            members.ranks.contains_key(peer)
                && !self.answer(peer, (context, number)).is_some_and(has_passed)
        });
        for &peer in &behind {
            if again || self.answer(peer, (context, number)).is_none() {
                self.ask(peer, (context, number), false);
            }
        }
        // An answer that shows another call has yet to be acted on.
        behind.is_empty() && !self.core.faults.roll_call.has_errands()
    }

    fn question(&self, peer: PeerId, (context, number): Topic) -> Option<&Question> {
        self.core.faults.roll_call.questions.get(&(context, peer)).filter(|it| it.number == number)
    }

    fn answer(&self, peer: PeerId, topic: Topic) -> Option<&Answer> {
        self.question(peer, topic)?.answer.as_ref()
    }

    pub(super) fn serve_roll_call(&mut self) {
        for (peer, topic) in std::mem::take(&mut self.core.faults.roll_call.unanswered) {
            self.inspect_history(topic.0);
            self.send_answer(peer, topic);
        }
        for (context, peer) in std::mem::take(&mut self.core.faults.roll_call.answered) {
            let question = self.core.faults.roll_call.questions.get(&(context, peer));
            let Some(&Question { number, leads_on, .. }) = question else { continue };
            if let Some(error) = self.compare(peer, (context, number)) {
                self.abort_context(context, number, error);
            } else if leads_on {
                self.follow(peer, (context, number));
            }
        }
    }

    fn send_answer(&mut self, to: PeerId, (context, number): Topic) {
        let call = self.past_call(context, number);
        let history = self.core.faults.histories.get(&context).map(|(history, _)| history);
        let state = match &call {
            Some(call) if call.has_ended => Standing::ENDED,
            Some(_) => Standing::UNDER_WAY,
            None if history.is_some() => Standing::NOT_ARRIVED,
            None => Standing::UNKNOWN,
        };
        let mut standing = Standing { state, awaited: [u32::MAX; _] };
        let awaited = self.core.held_up().filter_map(|op| self.core.peers[op.peer].rank());
        for (place, rank) in standing.awaited.iter_mut().zip(BTreeSet::from_iter(awaited)) {
            *place = rank as u32;
        }
        let last =
            history.and_then(|it| self.describe_call(context, it.count(self).checked_sub(1)?));
        let waits = self.core.ops.table.iter().find(|(_, op)| !op.is_complete());
        let doing = match (last, waits.map(|(_, op)| self.describe_op(op))) {
            (Some(last), Some(waits)) => format!("was last in {last}, and now waits for {waits}"),
            (Some(last), None) => format!("was last in {last}"),
            (None, Some(waits)) => format!("waits for {waits}"),
            (None, None) => "has no request under way".to_owned(),
        };
        let (stamp, call) = call.and_then(|it| it.call).unwrap_or_default();
        let lines = [&call, &doing].map(|line| cause::cut(line, MAX_LINE_BYTES)).join("\n");
        let header = Header { context, ..Header::new(kind::ANSWER, number, stamp) };
        self.core.tell(to, header, &wire::join(&standing, lines.as_bytes()), None);
    }

    /// The error, if a peer's answer shows that it has called something else.
    fn compare(&self, peer: PeerId, topic: Topic) -> Option<Error> {
        let (answer, own) = (self.answer(peer, topic)?, self.past_call(topic.0, topic.1)?);
        let differs =
            !answer.call.is_empty() && own.call.as_ref().is_some_and(|it| it.0 != answer.stamp);
        // Its messages came before its answer.
        let is_in_vain = |op: &Op| {
            op.is_receive()
                && op.stage == Stage::Waiting
                && op.peer == peer
                && self.core.topic_of(op) == topic
        };
        (differs || answer.standing.state == Standing::ENDED && self.core.held_up().any(is_in_vain))
            .then(|| {
                let theirs = if differs { &answer.call } else { "something else" };
                let (us, them) = (self.name(self.core.own), self.name(peer));
                Error::Mismatch(format!("{us} called {}, but {them} called {theirs}", own.words()))
            })
    }

    /// Asks the members that a peer is waiting for.
    fn follow(&mut self, peer: PeerId, topic: Topic) {
        let Some((_, members)) = self.core.faults.histories.get(&topic.0) else { return };
        let Some(awaited) = self.answer(peer, topic).map(|it| it.standing.awaited) else { return };
        let is_asked = |&peer: &PeerId| self.question(peer, topic).is_some();
        let room =
            MOST_ASKED.saturating_sub(members.peers.iter().filter(|it| is_asked(it)).count());
        let is_awaited = |&peer: &PeerId| matches!(self.name(peer), PeerName::Rank(rank) if awaited.contains(&(rank as u32)));
        let next = members.peers.iter().filter(|it| is_awaited(it) && !is_asked(it)).take(room);
        Vec::from_iter(next.copied()).into_iter().for_each(|next| self.ask(next, topic, true));
    }

    /// What is to be said of a peer that was asked, unless it has arrived.
    fn absence(&self, id: PeerId, topic: Topic) -> Option<String> {
        let (peer, question) = (self.core.peers.get(id)?, self.question(id, topic)?);
        let is_silent = question.open_since.is_some_and(|since| self.now() - since > SILENT_AFTER);
        let is_collective = self.core.faults.histories.contains_key(&topic.0);
        let name = peer.name;
        match &question.answer {
            Some(answer) if !is_silent && !is_collective => {
                Some(format!("{name} {}", answer.doing))
            }
            Some(answer) if !is_silent => (answer.standing.state < Standing::UNDER_WAY)
                .then(|| format!("{name} never arrived: it {}", answer.doing)),
            _ if peer.state == State::Gone && peer.has_left => None,
            answer => {
                let last = match (answer, self.last_seen(topic.0, id)) {
                    (Some(answer), _) => format!(": when it last did, it {}", answer.doing),
                    (_, Some(call)) => format!(": it was last seen in {call}"),
                    _ if is_collective => ": it has not been seen in any collective".to_owned(),
                    _ => String::new(),
                };
                Some(format!("{name} is stopped or busy elsewhere, and does not answer{last}"))
            }
        }
    }

    /// What the one peer that an operation needs has said of itself.
    pub(crate) fn whereabouts(&self, peer: PeerId) -> Option<String> {
        self.absence(peer, (0, 0))
    }

    /// The members that hold up a collective, and where they are, in words. If every member that was
    /// asked has arrived, they are the `awaited`.
    pub fn absentees(&self, topic: (u32, u64), awaited: &[PeerId]) -> (Vec<PeerName>, String) {
        let members = self.core.faults.histories.get(&topic.0).map(|it| &it.1.peers[..]);
        let found = |&peer: &PeerId| Some((self.name(peer), self.absence(peer, topic)?));
        let (names, mut lines): (Vec<_>, Vec<_>) =
            members.unwrap_or_default().iter().filter_map(found).unzip();
        lines.truncate(MOST_DESCRIBED);
        match names.is_empty() {
            true => (awaited.iter().map(|&peer| self.name(peer)).collect(), String::new()),
            false => (names, lines.join("; ")),
        }
    }
}
