//! Blocking messages with one peer, for the set-up.

use weftlink_engine::{
    Connection, Envelope, Error, PeerId, Result, Selector, SharedEndpoint, Sink,
};

use crate::wire::TALK;

pub(crate) struct Line {
    pub(crate) endpoint: SharedEndpoint,
    pub(crate) peer: PeerId,
    /// For what is sent, and for what is received.
    pub(crate) contexts: [u32; 2],
}

impl Line {
    pub(crate) fn over(endpoint: &SharedEndpoint, connection: Connection) -> Self {
        let contexts = [connection.envelope(TALK).context, connection.selector(None).context];
        Self { endpoint: endpoint.clone(), peer: connection.peer(), contexts }
    }

    pub(crate) fn selector(&self) -> Selector {
        Selector { peer: Some(self.peer), context: self.contexts[1], tag: Some(TALK) }
    }

    pub(crate) fn send(&self, bytes: &[u8]) -> Result<()> {
        let envelope = Envelope { context: self.contexts[0], tag: TALK, stamp: 0 };
        // SAFETY: the endpoint stays in its place, and `wait` ends all use of the bytes.
        let ticket = unsafe {
            self.endpoint.with_endpoint(|it| it.post_send(self.peer, envelope, bytes, false))
        };
        self.endpoint.wait(ticket?).map(drop)
    }

    /// Waits until the timeout, or until it `is_interrupted`, for a message of at most `most` bytes.
    pub(crate) fn receive(
        &self,
        most: usize,
        is_interrupted: impl Fn() -> bool,
    ) -> Result<Vec<u8>> {
        let Self { endpoint, peer, .. } = self;
        // SAFETY: the endpoint stays in its place.
        let guard = unsafe { endpoint.lock_endpoint() };
        let name = guard.name(*peer);
        let arrived = endpoint.wait_locked(guard, |it, _| match is_interrupted() {
            true => Some(Err(Error::Cancelled("the set-up".to_owned()))),
            false => it.probe(self.selector()).transpose(),
        });
        let silence = || endpoint.timed_out((format!("{name} to answer"), vec![name]));
        let mut bytes = vec![0; arrived.ok_or_else(silence)??.len.min(most)];
        let sink = Sink { buffer: &raw mut bytes[..], combine: None };
        // SAFETY: as for `send`.
        let ticket = unsafe { endpoint.with_endpoint(|it| it.post_receive(self.selector(), sink)) };
        let taking = endpoint.with_timeout(endpoint.timeout().min(crate::PATIENCE));
        taking.wait(ticket?).map(|_| bytes)
    }
}
