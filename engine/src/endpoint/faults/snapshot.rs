//! Filling a flight record from what the endpoint keeps anyway.

use std::ops::Range;

use crate::endpoint::op::{Op, Role};
use crate::endpoint::peer::State;
use crate::endpoint::{Endpoint, Members};
use crate::flight::{CallRecord, CallState, CommunicatorRecord, Record, RequestRecord};
use crate::{PeerId, PeerName};

const MOST_CALLS: u64 = 32;
const MOST_REQUESTS: usize = 256;

impl Endpoint {
    pub(crate) fn fill_record(&self, record: &mut Record) {
        for (&context, (history, members)) in &self.core.faults.histories {
            let count = history.count(self);
            let call = |number| {
                let call = history.call(self, number);
                let state = match (call.has_ended, self.check_context(context, number)) {
                    (true, _) => CallState::Ended,
                    (false, Ok(())) => CallState::UnderWay,
                    (false, Err(_)) => CallState::Failed,
                };
                CallRecord { number, call: call.words().to_owned(), state }
            };
            let calls = (count.saturating_sub(MOST_CALLS)..count).map(call).collect();
            record.communicators.push(CommunicatorRecord {
                id: context,
                ranks: self.runs(members),
                calls,
            });
        }
        let unfinished =
            self.core.ops.table.iter().map(|(_, op)| op).filter(|op| !op.is_complete());
        let request =
            |op| RequestRecord { waits_for: self.describe_op(op), rank: self.rank_of(op.peer) };
        record.requests = unfinished.take(MOST_REQUESTS).map(request).collect();
        let finished = self.core.peers.values().filter(|it| it.state == State::Gone && it.has_left);
        record.finished = finished.filter_map(|peer| peer.rank()).collect();
    }

    /// A part of a peer's random id.
    pub(crate) fn short_id(&self, peer: PeerId) -> u64 {
        bytemuck::pod_read_unaligned(&self.core.peers[peer].id[..8])
    }

    fn rank_of(&self, peer: PeerId) -> Option<usize> {
        if let PeerName::Rank(rank) = self.name(peer) { Some(rank) } else { None }
    }

    fn runs(&self, members: &Members) -> Vec<Range<usize>> {
        let ranks = Vec::from_iter(members.peers.iter().filter_map(|&peer| self.rank_of(peer)));
        ranks.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[0] + run.len()).collect()
    }

    /// What an unfinished op is waiting for, in words.
    pub(in crate::endpoint) fn describe_op(&self, op: &Op) -> String {
        let peer = self.describe_source(Some(op.peer).filter(|&peer| peer != PeerId::default()));
        let (context, tag) = (op.envelope.context, op.envelope.tag);
        match (op.role, self.describe_call(context, tag)) {
            (Role::Put | Role::Query(_), _) => format!("{peer} to serve an access to its window"),
            (_, Some(call)) => format!("{peer} in {call}"),
            (Role::Send, _) => format!("{peer} to receive a message with tag {tag}"),
            (Role::Receive { any_tag: true }, _) => format!("a message from {peer}"),
            (Role::Receive { .. }, _) => format!("a message with tag {tag} from {peer}"),
        }
    }
}
