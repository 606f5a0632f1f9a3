//! Cancelling a transfer without losing its link.
//!
//! An adapter ends the link of a read or a write that meets a revoked key. So a withdrawn op keeps
//! its keys until the peer says that it has stopped using them, or until it is forced to end.

use crate::Error;
use crate::endpoint::op::{Extra, OpId};
use crate::endpoint::{Core, Fault, PeerId};
use crate::wire::{Header, kind};

/// A peer that has this many answers coming is asking without listening.
const MAX_QUEUED: usize = 1 << 16;

impl Core {
    /// Withdraws an op, and holds it if an adapter may be using a key to its buffer.
    pub(in crate::endpoint) fn withdraw_and_halt(&mut self, id: OpId, error: Error) {
        let op = &mut self.ops.table[id];
        let has_keys = |extra: &Extra| extra.offered.is_some() || !extra.asking.parts.is_empty();
        if op.extra.as_deref().is_some_and(has_keys)
            && self.keys_end_links[self.peers[op.peer].lane]
        {
            op.extra().awaits_halt = true;
            self.ops.hold(id);
        }
        self.withdraw(id, error);
        self.ask_to_halt(id);
    }

    /// The peer must have been told of the withdrawal.
    fn ask_to_halt(&mut self, id: OpId) {
        let op = &self.ops.table[id];
        if op.awaits_halt() {
            self.tell(op.peer, Header::new(kind::HALT, id.bits(), 0), &[], None);
        }
    }

    pub(in crate::endpoint) fn stop_awaiting_halt(&mut self, id: OpId) {
        if let Some(op) = self.ops.table.get_mut(id).filter(|op| op.awaits_halt()) {
            op.extra().awaits_halt = false;
            self.ops.let_go(id);
        }
    }

    pub(in crate::endpoint) fn on_halt(
        &mut self,
        from: PeerId,
        header: &Header,
    ) -> Result<(), Fault> {
        if self.peers[from].urgent.len() > MAX_QUEUED {
            return Err(Fault::Protocol("it cancelled too many transfers at once"));
        }
        let is_busy = (self.ops.table.iter())
            .any(|(_, op)| op.peer == from && op.partner == header.tag && op.is_transferring());
        self.tell(from, Header::new(kind::HALTED, header.tag, is_busy.into()), &[], None);
        Ok(())
    }

    pub(in crate::endpoint) fn on_halted(
        &mut self,
        from: PeerId,
        header: &Header,
    ) -> Result<(), Fault> {
        let id = OpId::from_bits(header.tag);
        match self.ops.table.get(id).filter(|op| op.peer == from) {
            Some(_) if header.stamp == 0 => self.stop_awaiting_halt(id),
            Some(_) if self.peers[from].urgent.len() <= MAX_QUEUED => self.ask_to_halt(id),
            _ => {}
        }
        Ok(())
    }
}
