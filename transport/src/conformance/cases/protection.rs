//! One-sided operations that must be refused.

use super::malformed;
use crate::conformance::buffer::Kind;
use crate::conformance::lockstep::{Checked, Stop};
use crate::conformance::ring::{Polling, Ring};
use crate::conformance::window::{Operation, Window};
use crate::{Access, Capabilities, ErrorKind};

const LEN: usize = 64;

/// The link may have closed afterwards.
fn expect_refusal(
    ring: &mut Ring<'_>,
    window: &Window,
    operation: &Operation,
    why: &str,
) -> Checked {
    window.local.fill(0xff);
    let answer = ring.attempt(window, operation)?.map_err(|error| error.kind());
    ensure!(answer == Err(ErrorKind::Access), "{operation:?} {why} gave {answer:?}");
    ring.linger(Polling::Both)?;
    let notified = !ring.target.history(window.links.into).notifications.is_empty();
    ensure!(!notified, "a write {why} notified its target");
    window.memory.check(0, &[0; LEN], &format!("after {operation:?} {why}"))
}

pub(super) fn registration(ring: &mut Ring<'_>, kind: Kind) -> Checked {
    let memory = ring.allocate(kind, LEN)?;
    let offered = ring.target.transport.remote_access(&memory.memory().kind);
    for access in !offered {
        let answer = ring.register(&memory, offered | access).map_err(|error| error.kind());
        ensure!(answer == Err(ErrorKind::Unsupported), "registering {access:?} gave {answer:?}");
    }
    ring.offered(kind, Access::all())?;
    let links = ring.link()?;
    // More keys than a small table holds, one after the other.
    for _ in 0..5000 {
        let region = ring.register(&memory, offered)?;
        ring.target.transport.export(region, links.into)?;
        ring.target.transport.deregister(region);
    }
    let (stale, overlapping) = (ring.register(&memory, offered)?, ring.register(&memory, offered)?);
    ring.target.transport.deregister(stale);
    ensure!(ring.target.transport.export(stale, links.into).is_err(), "a stale id was exported");
    let window = ring.window_onto(links, memory, overlapping, offered)?;
    for access in offered {
        ring.attempt(&window, &Operation::needing(access, 0, LEN))??;
    }
    ring.origin.transport.release(window.remote.id);
    Ok(())
}

pub(super) fn malformed_keys(ring: &mut Ring<'_>, kind: Kind) -> Checked {
    let offered = ring.offered(kind, Access::all())?;
    let window = ring.window(kind, offered, LEN)?;
    let key = ring.target.transport.export(window.region, window.links.into)?;
    ensure!(!key.is_empty(), "a key is empty");
    for (flaw, key) in malformed(&ring.ranks.exchange(&key)?[window.links.next]) {
        let answer = ring.origin.transport.import(window.links.out, &key);
        ensure!(answer.is_err(), "a key {flaw} was imported");
    }
    Ok(())
}

pub(super) fn bounds(ring: &mut Ring<'_>, kind: Kind) -> Checked {
    for access in ring.offered(kind, Access::all())? {
        let straddling = if access == Access::ATOMIC { LEN + 8 } else { LEN - 15 };
        // The last wraps around to just before the region, and ends inside it.
        for offset in [LEN, straddling, usize::MAX - 7] {
            let window = ring.window(kind, access, LEN)?;
            expect_refusal(
                ring,
                &window,
                &Operation::needing(access, offset, 16),
                "out of bounds",
            )?;
        }
    }
    Ok(())
}

pub(super) fn rights(ring: &mut Ring<'_>, kind: Kind) -> Checked {
    let offered = ring.offered(kind, Access::all())?;
    let mut tested = false;
    for withheld in offered.iter().filter(|&access| access != offered) {
        let window = ring.window(kind, offered - withheld, LEN)?;
        // A fabric may grant more than it was asked to.
        if ring.share(window.remote.access.contains(withheld).into())?.contains(&1) {
            continue;
        }
        expect_refusal(ring, &window, &Operation::needing(withheld, 0, 8), "without the right")?;
        tested = true;
    }
    if tested { Ok(()) } else { Err(Stop::NotOffered("one right without another".into())) }
}

pub(super) fn revoked_key(ring: &mut Ring<'_>, kind: Kind) -> Checked {
    ring.require(Capabilities::REVOKE, "revoking")?;
    for access in ring.offered(kind, Access::all())? {
        let window = ring.window(kind, access, LEN)?;
        ring.target.transport.deregister(window.region);
        // This is likely to get the old key's place in any table.
        let successor = ring.register(&window.memory, access)?;
        ring.target.transport.export(successor, window.links.into)?;
        ring.barrier()?;
        expect_refusal(ring, &window, &Operation::needing(access, 0, 8), "with a revoked key")?;
    }
    Ok(())
}

/// Each part works while it lasts, and its key does not work on a later one.
pub(super) fn successive_parts(ring: &mut Ring<'_>, kind: Kind) -> Checked {
    let offered = ring.offered(kind, Access::all())?;
    let memory = ring.allocate(kind, LEN)?;
    let pinned = ring.pin(&memory)?;
    for access in offered {
        let (links, region) = (ring.link()?, ring.register_within(pinned, &memory, access)?);
        let window = ring.window_onto(links, memory.clone(), region, access)?;
        memory.fill(1);
        window.local.fill(2);
        ring.barrier()?;
        let operation = match access {
            Access::WRITE => Operation::Write(0..LEN, 0, None),
            _ => Operation::needing(access, 0, LEN),
        };
        ring.attempt(&window, &operation)??;
        match access {
            Access::READ => window.local.check(0, &[1; LEN], "after a read of a part")?,
            Access::WRITE => memory.check(0, &[2; LEN], "after a write to a part")?,
            _ => window.local.check(0, &[1; 8], "after an atomic operation on a part")?,
        }
        ring.target.transport.deregister(region);
        if !ring.attributes().capabilities.contains(Capabilities::REVOKE) {
            continue;
        }
        // A device may have only 256 keys for one place in its table.
        for _ in 0..255 {
            let between = ring.register_within(pinned, &memory, access)?;
            ring.target.transport.deregister(between);
        }
        let successor = ring.register_within(pinned, &memory, access)?;
        ring.target.transport.export(successor, links.into)?;
        memory.fill(0);
        ring.barrier()?;
        expect_refusal(ring, &window, &operation, "with the key of an earlier part")?;
        ring.target.transport.deregister(successor);
    }
    ring.target.transport.deregister(pinned);
    Ok(())
}
