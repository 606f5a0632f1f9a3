//! The end of calls that nobody wants any more, and of clients.

use weftlink_engine::{Endpoint, PeerId};
use weftlink_transport::unwind;

use super::{CallKey, Open, Sessions, Stage, cause_of};
use crate::rpc::wire::Header;
use crate::rpc::{Error, ErrorKind, clock};

impl Sessions {
    /// Notes that nobody wants a call's reply. It stays open until it has had one.
    #[cold]
    pub(super) fn give_up(&mut self, endpoint: &mut Endpoint, key: CallKey, kind: ErrorKind) {
        let open = self.sessions[key.peer].call(key.id);
        let Some(open) = open.filter(|open| open.ending.is_none()) else { return };
        open.ending = Some(kind);
        self.woken.add(&mut open.waker);
        if open.stage == Stage::Started {
            self.cancelled.push(key);
            let error = Error::after_running(kind, cause_of(kind));
            self.transfers.fail(endpoint, |it| it.call == key, &error, &mut self.woken);
        }
    }

    /// Finds the calls that are late, and the clients that are gone.
    #[cold]
    pub(super) fn sweep(&mut self, endpoint: &mut Endpoint) {
        let (now, mut ending, mut gone) = (clock::now(), Vec::new(), Vec::new());
        for (peer, session) in &self.sessions {
            if session.line.check(endpoint).is_err() {
                // Its one-way calls still run.
                let keys = session.keys(|open| !open.is_one_way);
                ending.extend(keys.into_iter().map(|key| (key, ErrorKind::ConnectionLost)));
                let has_more = !session.queued.is_empty()
                    || session.line.is_receiving()
                    || session.line.peek(endpoint).is_some();
                let is_running = |open: &Open| open.is_one_way && open.deadline > now;
                let has_more = has_more || !session.keys(is_running).is_empty();
                // A new peer may be about to get its place.
                let is_removed = endpoint.counters(peer).is_err();
                gone.extend((!has_more || is_removed).then_some(peer));
            } else if session.open_calls > 0 {
                let keys = session.keys(|open| open.deadline <= now);
                ending.extend(keys.into_iter().map(|key| (key, ErrorKind::Timeout)));
            }
        }
        ending.into_iter().for_each(|(key, kind)| self.give_up(endpoint, key, kind));
        gone.into_iter().for_each(|peer| self.close(endpoint, peer));
    }

    #[cold]
    pub(super) fn expel(&mut self, endpoint: &mut Endpoint, peer: PeerId, cause: &str) {
        unwind::contain(|| log::warn!("a server disconnects {}: {cause}", endpoint.name(peer)));
        self.close(endpoint, peer);
    }

    pub(super) fn close(&mut self, endpoint: &mut Endpoint, peer: PeerId) {
        let keys = self.sessions.get(peer).map(|it| it.keys(|_| true)).unwrap_or_default();
        keys.into_iter().for_each(|key| self.give_up(endpoint, key, ErrorKind::ConnectionLost));
        let Some(session) = self.sessions.remove(peer) else { return };
        self.open_calls -= session.queued.len();
        self.turns.retain(|&other| other != peer);
        self.busy.retain(|&other| other != peer);
        session.line.hang_up(endpoint);
    }

    /// Whether every call has had its reply, and that has left.
    pub(in crate::rpc::server) fn is_drained(&self) -> bool {
        self.open_calls == 0 && self.busy.is_empty()
    }

    pub(in crate::rpc::server) fn close_all(&mut self, endpoint: &mut Endpoint) {
        for peer in Vec::from_iter(self.sessions.keys()) {
            let session = &mut self.sessions[peer];
            let has_told_all = session.line.backlog() == 0 && !session.line.has_gap;
            if has_told_all && session.open_calls == session.queued.len() {
                session.line.send(endpoint, Header::Drained, &mut Vec::new());
            }
            self.close(endpoint, peer);
        }
    }
}
