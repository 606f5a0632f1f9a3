//! Flow control. The fabric is always drained; credit bounds what a receiver has to keep.
//!
//! Announcing a message costs one unit, which covers 64 bytes, and each further 128 cost one more.
//! The receiver returns them when the message is matched. Those further bytes may use only part of
//! the credit, so a sender that runs short goes on announcing, and the data waits on its side.
//! Replies and requested data are free: each answers something that the other end asked for.

use super::Fault;

const UNIT_BYTES: usize = 128;
/// A message this short takes little more room than its announcement, and costs the same.
const FREE_BYTES: usize = 64;
/// 2 MiB.
const EAGER_UNITS: u32 = 16 << 10;
/// Credit rides on other messages. A message of its own is worth it only for this much.
const RETURN_UNITS: u32 = EAGER_UNITS / 4;
/// The unmatched messages that one peer can always announce.
const ANNOUNCEMENTS: u32 = 32 << 10;
const RESERVED_UNITS: u32 = ANNOUNCEMENTS + RETURN_UNITS;
const TOTAL_UNITS: u32 = EAGER_UNITS + RESERVED_UNITS;
const _: () = assert!(TOTAL_UNITS <= u16::MAX as u32);

/// The cost of a message with `eager` bytes.
#[inline(always)]
pub(super) fn cost(eager: usize) -> u32 {
    if eager <= FREE_BYTES {
        return 1;
    }
    1 + (eager - FREE_BYTES).div_ceil(UNIT_BYTES).min(TOTAL_UNITS as usize) as u32
}

#[derive(Clone)]
pub(super) struct Credit {
    /// What we may still spend.
    available: u32,
    /// What the peer has spent on things that we still keep.
    kept: u32,
    /// What we have freed and not yet returned.
    owed: u32,
}

impl Default for Credit {
    fn default() -> Self {
        Self { available: TOTAL_UNITS, kept: 0, owed: 0 }
    }
}

impl Credit {
    #[inline(always)]
    pub(super) fn affords(&self, eager: usize) -> bool {
        self.available >= cost(eager) + if eager <= FREE_BYTES { 0 } else { RESERVED_UNITS }
    }

    #[inline(always)]
    pub(super) fn spend(&mut self, eager: usize) {
        self.available -= cost(eager);
    }

    #[inline(always)]
    pub(super) fn regain(&mut self, units: u16) {
        self.available = (self.available + u32::from(units)).min(TOTAL_UNITS);
    }

    /// Accounts for something of the peer's that has to be kept.
    #[inline]
    pub(super) fn keep(&mut self, eager: usize) -> Result<(), Fault> {
        self.kept += cost(eager);
        if self.kept > TOTAL_UNITS {
            Err(Fault::Protocol("it sent beyond its credit"))
        } else {
            Ok(())
        }
    }

    /// The reverse of [`keep`](Self::keep).
    #[inline]
    pub(super) fn release(&mut self, eager: usize) {
        self.kept -= cost(eager);
        self.consume(eager);
    }

    /// Accounts for something that never had to be kept.
    #[inline(always)]
    pub(super) fn consume(&mut self, eager: usize) {
        self.owed = (self.owed + cost(eager)).min(TOTAL_UNITS);
    }

    #[inline(always)]
    pub(super) fn owed(&self) -> u16 {
        self.owed as u16
    }

    #[inline(always)]
    pub(super) fn mark_returned(&mut self) {
        self.owed = 0;
    }

    #[inline(always)]
    pub(super) fn needs_own_message(&self) -> bool {
        self.owed >= RETURN_UNITS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_run_out_first_and_the_receiver_agrees_on_the_limit() {
        let (mut sender, mut receiver) = (Credit::default(), Credit::default());
        let mut send_all = |eager| {
            let mut count = 0;
            while sender.affords(eager) {
                sender.spend(eager);
                receiver.keep(eager).unwrap();
                count += 1;
            }
            count
        };
        assert_eq!(send_all(64 << 10), 31);
        assert!(send_all(0) >= ANNOUNCEMENTS + RETURN_UNITS);
        assert!(receiver.keep(0).is_err());
    }
}
