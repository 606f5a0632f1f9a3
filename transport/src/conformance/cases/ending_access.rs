//! Access that ends while transfers are under way. The memory is then reused at once, as a caller
//! whose borrow has ended would reuse it.

use crate::conformance::buffer::Kind;
use crate::conformance::lockstep::{Checked, Stop};
use crate::conformance::ring::{Polling, Ring};
use crate::conformance::window::{Operation, Window};
use crate::{Access, Capabilities};

/// More than a fabric is likely to move at one go.
const LEN: usize = 1 << 20;
const TRANSFERRED: u8 = 0x11;
const REUSED: u8 = 0xee;

fn window(ring: &mut Ring<'_>, kind: Kind, access: Access) -> Checked<(Window, Operation)> {
    let len = if access == Access::ATOMIC { 8 } else { LEN.min(ring.attributes().max_transfer) };
    let window = ring.window(kind, access, len)?;
    if access == Access::READ { &window.memory } else { &window.local }.fill(TRANSFERRED);
    ring.barrier()?;
    Ok((window, Operation::needing(access, 0, len)))
}

/// The origin repeats one operation, and the target ends access in the midst of that.
fn interrupt(
    ring: &mut Ring<'_>,
    kind: Kind,
    end_access: fn(&mut Ring<'_>, &Window) -> Checked,
) -> Checked {
    let mut operations = ring.offered(kind, Access::all())?;
    if kind == Kind::Shared {
        // A write through a peer's mapping cannot be stopped once it has begun.
        operations &= Access::READ;
    }
    if operations.is_empty() {
        return Err(Stop::NotOffered("read".into()));
    }
    for access in operations {
        // The target may have been replaced, so both ends start afresh.
        (ring.origin, ring.target) = (ring.spare()?, ring.spare()?);
        ring.addresses = ring.ranks.exchange(ring.target.transport.address())?;
        let (window, operation) = window(ring, kind, access)?;
        let len = window.memory.len;
        let check_read = |result: &crate::Result<()>| match result {
            Ok(()) if access == Access::READ => {
                window.local.check(0, &vec![TRANSFERRED; len], "in a read that outlived its key")
            }
            _ => Ok(()),
        };
        let (mut posted, mut started, mut failed, mut ended) = (None, false, false, false);
        ring.until(Polling::Both, "a transfer to start", |ring| {
            if let Some(result) = posted.and_then(|token| ring.origin.result(token)) {
                check_read(&result)?;
                (posted, failed) = (None, result.is_err());
            }
            if posted.is_none() && !failed {
                let answer = window.post(&mut ring.origin, &operation);
                (failed, posted) = (answer.is_err(), answer.unwrap_or_default());
                started |= failed || posted.is_some();
            }
            // Only a change shows that the peer has started. A read leaves none.
            let under_way =
                if access == Access::READ { started } else { window.memory.load(0..8) != [0; 8] };
            if under_way && !ended {
                end_access(ring, &window)?;
                window.memory.fill(REUSED);
                ended = true;
            }
            Ok(started && ended)
        })?;
        ring.until(Polling::Both, "a transfer to end", |ring| Ok(ring.origin.pending == 0))?;
        posted.and_then(|token| ring.origin.result(token)).as_ref().map_or(Ok(()), check_read)?;
        let answer = ring.attempt(&window, &operation)?;
        ring.linger(Polling::Both)?;
        window.memory.check(0, &vec![REUSED; len], "after access had ended")?;
        ensure!(answer.is_err(), "{operation:?} succeeded after access had ended");
        ring.barrier()?;
    }
    Ok(())
}

pub(super) fn revoked(ring: &mut Ring<'_>, kind: Kind) -> Checked {
    ring.require(Capabilities::REVOKE, "revoking")?;
    interrupt(ring, kind, |ring, window| {
        ring.target.transport.deregister(window.region);
        Ok(())
    })
}

pub(super) fn aborted_by_target(ring: &mut Ring<'_>, kind: Kind) -> Checked {
    ring.require(Capabilities::ABORT, "aborting")?;
    interrupt(ring, kind, |ring, window| {
        ring.target.disconnect(window.links.into);
        Ok(())
    })
}

pub(super) fn target_dropped(ring: &mut Ring<'_>, kind: Kind) -> Checked {
    interrupt(ring, kind, |ring, _| ring.spare().map(|spare| ring.target = spare))
}

pub(super) fn aborted_by_origin(ring: &mut Ring<'_>, kind: Kind) -> Checked {
    ring.require(Capabilities::ABORT, "aborting")?;
    for access in ring.offered(kind, Access::all())? {
        let (window, operation) = window(ring, kind, access)?;
        // With the target idle, a post stays pending once the fabric's own buffers are full.
        for _ in 0..16 {
            if window.post(&mut ring.origin, &operation)?.is_none() {
                ring.origin.poll()?;
            } else if ring.origin.pending > 0 {
                break;
            }
        }
        ring.origin.disconnect(window.links.out);
        window.local.fill(REUSED);
        ring.barrier()?;
        ring.until(Polling::Both, "a close, and aborted posts to complete", |ring| {
            Ok(ring.origin.pending == 0 && ring.target.history(window.links.into).closed.is_some())
        })?;
        ring.origin.transport.release(window.remote.id);
        let len = window.local.len;
        window.local.check(0, &vec![REUSED; len], "in the buffer of an aborted post")?;
        let leaked = window.memory.load(0..len).contains(&REUSED);
        ensure!(!leaked, "the buffer of an aborted write was read afterwards");
    }
    Ok(())
}
