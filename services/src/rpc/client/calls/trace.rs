//! The trace events of a call.

use weftlink_engine::Endpoint;
use weftlink_tracing::events;

use crate::rpc::line::Line;

pub(super) struct Trace {
    name: String,
    caller: u64,
    /// The peer and the id, once it has been sent.
    sent_as: Option<(i64, u64)>,
}

impl Trace {
    #[cold]
    pub(super) fn new(name: &str) -> Box<Self> {
        Box::new(Self {
            name: name.to_owned(),
            caller: weftlink_tracing::trace_label(),
            sent_as: None,
        })
    }

    #[cold]
    pub(super) fn begin(&mut self, endpoint: &Endpoint, line: &Line, id: u32, len: usize) {
        let (peer, request) = (endpoint.trace_rank(line.connection.peer()), id.into());
        self.end(endpoint, true);
        self.sent_as = Some((peer, request));
        let (origin, name, size) = (endpoint.trace_origin(), &*self.name, len as u64);
        events::CallBegin { origin, peer, name, size, request, caller: self.caller }.record();
    }

    #[cold]
    pub(super) fn end(&self, endpoint: &Endpoint, failed: bool) {
        if let Some((peer, request)) = self.sent_as {
            let (origin, failed) = (endpoint.trace_origin(), failed.into());
            events::CallEnd { origin, peer, request, failed }.record();
        }
    }
}
