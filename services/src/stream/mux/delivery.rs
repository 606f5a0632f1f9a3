//! Handing messages, and the loss of a peer, to the streams that they are for.

use smallvec::SmallVec;
use weftlink_engine::{Endpoint, Error, PeerId};

use super::{Change, Mux};
use crate::stream::line::Message;
use crate::stream::wire::{Header, Signals, StreamId};

impl Mux {
    /// Hands the messages that have come to their streams. Returns whether there were any.
    #[inline]
    pub(super) fn dispatch(&mut self, endpoint: &mut Endpoint) -> bool {
        let mut has_delivered = !self.busy.is_empty() && self.flush(endpoint);
        if endpoint.has_waiting() {
            for peer in SmallVec::<[_; 8]>::from_slice(endpoint.waiting_peers()) {
                self.add_line(peer);
                has_delivered |= self.receive_from(endpoint, peer);
            }
        }
        has_delivered
    }

    pub(super) fn flush(&mut self, endpoint: &mut Endpoint) -> bool {
        let mut has_delivered = false;
        let busy = SmallVec::<[_; 8]>::from_iter(self.busy.drain(..));
        for peer in busy {
            let Some(line) = self.lines.get_mut(peer) else { continue };
            line.flush(endpoint, &mut self.spare);
            for id in if line.has_room() { std::mem::take(&mut line.stalled) } else { Vec::new() } {
                if let Some(flow) = self.flows.get_mut(id.index()).filter(|flow| flow.id == id) {
                    flow.waits_for_line = false;
                    self.changes.push_back((id, Change::ROOM));
                }
            }
            let (failure, is_receiving) = (line.failure.clone(), line.is_receiving());
            if is_receiving || failure.is_some() {
                has_delivered |= self.receive_from(endpoint, peer);
            }
            match failure {
                Some(error) => self.lose_line(endpoint, peer, &error),
                None => self.note_busy(peer),
            }
        }
        has_delivered
    }

    #[inline]
    fn receive_from(&mut self, endpoint: &mut Endpoint, peer: PeerId) -> bool {
        let mut has_delivered = false;
        while let Some(line) = self.lines.get_mut(peer) {
            match line.receive(endpoint, &mut self.spare) {
                Ok(Some(message)) => self.deliver(endpoint, peer, message),
                Ok(None) => break,
                Err(error) => self.lose_line(endpoint, peer, &error),
            }
            has_delivered = true;
        }
        self.note_busy(peer);
        has_delivered
    }

    #[inline]
    fn deliver(&mut self, endpoint: &mut Endpoint, peer: PeerId, (header, id, bytes): Message) {
        let flow = self.flows.get_mut(id.index()).filter(|it| it.id == id && !it.is_severed());
        match (flow.as_ref().map(|flow| flow.peer()), header) {
            (Some(Some(known)), _) if known == peer => {}
            (Some(None), Header::Open(theirs)) => self.join(endpoint, id, (peer, theirs)),
            (_, Header::Open(theirs)) => {
                return self.send_to(endpoint, peer, (Header::Signal(Signals::GONE), theirs), &[]);
            }
            _ => return self.spare.keep(bytes),
        }
        let flow = &mut self.flows[id.index()];
        if let (Header::Open(_), Some(line)) = (header, self.lines.get_mut(peer)) {
            line.survey(endpoint);
            flow.is_on_shared_memory = line.is_shared_memory;
        }
        let change = match header {
            Header::Data(_) => {
                self.bulk_messages +=
                    usize::from(flow.is_on_shared_memory && flow.arriving.is_bulk());
                Change::BYTES
            }
            Header::Credit(_) if std::mem::take(&mut flow.is_stalled) => Change::ROOM,
            Header::Credit(_) | Header::Return | Header::Padding => Change::empty(),
            Header::Open(_) | Header::Signal(_) => Change::STATE,
        };
        match flow.hear(header, bytes, &mut self.spare) {
            Ok(()) if change.is_empty() || self.changes.back() == Some(&(id, change)) => {}
            Ok(()) => self.changes.push_back((id, change)),
            Err(cause) => self.break_off(endpoint, id, cause),
        }
    }

    /// A peer that breaks the protocol on one stream cannot be trusted with the others.
    #[cold]
    pub(super) fn break_off(&mut self, endpoint: &mut Endpoint, id: StreamId, cause: &str) {
        if let Some(peer) = self[id].peer() {
            self.lose_line(endpoint, peer, &Error::peer_lost(endpoint.name(peer), cause));
        }
    }

    pub(super) fn look_for_losses(&mut self, endpoint: &mut Endpoint) {
        while let Some(newcomer) = endpoint.accept() {
            self.add_line(newcomer);
        }
        let loss_of = |peer| Some((peer, endpoint.check_peer(peer).err()?));
        for (peer, error) in Vec::from_iter(self.lines.keys().filter_map(loss_of)) {
            self.receive_from(endpoint, peer);
            self.lose_line(endpoint, peer, &error);
        }
    }

    #[cold]
    fn lose_line(&mut self, endpoint: &mut Endpoint, peer: PeerId, error: &Error) {
        let Some(line) = self.lines.remove(peer) else { return };
        endpoint.remove_peer(peer);
        line.detach(endpoint);
        for (_, flow) in &mut self.flows {
            if flow.peer() == Some(peer) && !flow.is_severed() {
                flow.loss = Some(error.clone());
                self.changes.push_back((flow.id, Change::STATE));
            }
        }
    }
}
