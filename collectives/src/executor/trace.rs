//! A collective's trace events. Everything here is called only if tracing is on.

use weftlink_engine::{Endpoint, Envelope, Error};
use weftlink_tracing::events;

use super::{Bound, Execution};
use crate::{Call, reshard};

impl Execution<'_> {
    fn operation(&self) -> &'static str {
        let call = Call::from_fingerprint(self.traffic.envelope.stamp);
        call.map_or(reshard::NAME, |call| call.kind.name())
    }

    #[cold]
    pub(crate) fn trace_begin(&self, endpoint: &Endpoint, bound: &Bound) {
        let peers = &self.traffic.group.peers;
        events::CollectiveBegin {
            origin: endpoint.trace_origin(),
            comm: self.traffic.envelope.context,
            leader: endpoint.trace_rank(peers[0]),
            ranks: peers.len() as u32,
            number: self.traffic.envelope.tag,
            operation: self.operation(),
            algorithm: self.name,
            size: bound.input.len().max(bound.output.len()) as u64,
            caller: weftlink_tracing::trace_label(),
        }
        .record();
    }

    #[cold]
    pub(super) fn trace_round(&self, endpoint: &Endpoint, round: usize) {
        let Envelope { context: comm, tag: number, .. } = self.traffic.envelope;
        let (origin, round) = (endpoint.trace_origin(), round as u64);
        events::CollectiveRound { origin, comm, number, round }.record();
    }

    #[cold]
    pub(crate) fn trace_end(&self, endpoint: &Endpoint, error: Option<&Error>) {
        let Envelope { context: comm, tag: number, .. } = self.traffic.envelope;
        let origin = endpoint.trace_origin();
        if let Some(error) = error {
            events::Error { origin, peer: -1, comm, request: 0, cause: &error.to_string() }
                .record();
        }
        events::CollectiveEnd {
            origin,
            comm,
            leader: endpoint.trace_rank(self.traffic.group.peers[0]),
            number,
            operation: self.operation(),
            algorithm: self.name,
            failed: error.is_some().into(),
        }
        .record();
    }
}
