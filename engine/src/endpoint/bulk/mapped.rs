//! The receiver reduces a message straight out of the sender's buffer, through a mapping.
//!
//! A read of one byte follows, which fails if the sender had withdrawn meanwhile. The sum cannot be
//! taken back, so the receive then waits for the withdrawal in place of asking for a stream.

use weftlink_transport::{Access, Capabilities};

use super::exposure::Loan;
use super::{Grant, Reading};
use crate::endpoint::op::OpId;
use crate::endpoint::pump::Pump;
use crate::endpoint::receive::Combine;

impl Pump<'_> {
    /// Returns the read that confirms it, or `None` if the message has no mapping.
    pub(super) fn reduce_from_mapping(&mut self, id: OpId, grant: &Grant) -> Option<Reading> {
        let (op, path) = (&mut self.ops.table[id], self.peer.path_named(grant.link)?);
        let (Combine { kernel, with, element, arrival_is_left }, lane) =
            (op.combine?, &self.lanes[path.lane]);
        if !lane.has(Capabilities::MAP) || lane.attributes.needs_local_region || op.eager > 0
            // What has just been made is in the sender's cache, and leaves it faster as a stream.
            || op.len <= lane.eager_limit
        {
            return None;
        }
        let whole = 0..op.len;
        // SAFETY: the op is live.
        let mut loan = unsafe { Loan::new((self.lanes, path), (op, &whole), grant, Access::READ) }?;
        let Some(theirs) =
            loan.mapped.map(|start| start.as_ptr().wrapping_add(loan.offset).cast_const())
        else {
            loan.give_back(self.lanes);
            return None;
        };
        let (left, right) = if arrival_is_left { (theirs, with) } else { (with, theirs) };
        // SAFETY: the op is live, the loan has as many bytes, and a kernel takes any bits.
        unsafe { kernel(op.buffer, left, right, op.len & !(usize::from(element) - 1)) };

        if weftlink_tracing::is_on() {
            self.trace_mapped_read((path, whole.len()), id.token());
        }

        let mut probe = vec![0];
        (loan.local.address, loan.local.len) = (probe.as_mut_ptr(), probe.len());
        Some(Reading { loan, posted: 0, failed: false, probe: Some(probe) })
    }
}
