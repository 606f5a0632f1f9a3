//! One-sided operations that succeed. A rank's bytes are noise seeded with its number.

use std::collections::HashSet;
use std::ops::Range;

use crate::conformance::buffer::{Kind, copy_out, noise};
use crate::conformance::lockstep::{Checked, Stop};
use crate::conformance::ring::{Polling, Ring};
use crate::conformance::window::Operation;
use crate::{Access, Atomic, Capabilities};

const LEN: usize = (1 << 20) + 5;

/// Ranges of every size class and alignment that reach both ends of the region. A gap follows
/// each but the last, to show a transfer that is too long.
fn pieces(max_transfer: usize) -> Vec<Range<usize>> {
    let mut pieces = Vec::new();
    let mut start = 0;
    for len in [1, 0, 2, 7, 8, 9, 63, 64, 1000, 4096, 4097, 65_535, 100_000, 1 << 19] {
        pieces.push(start..start + max_transfer.min(len));
        start += len + 3;
    }
    pieces.push(start.max(LEN.saturating_sub(max_transfer))..LEN);
    pieces
}

/// The same length at the mirrored place, so that local and remote offsets differ.
fn mirrored(piece: &Range<usize>) -> Range<usize> {
    LEN - piece.end..LEN - piece.start
}

pub(super) fn read(ring: &mut Ring<'_>, kind: Kind) -> Checked {
    let window = ring.window(kind, Access::READ, LEN)?;
    let (ours, theirs) = (noise(ring.ranks.rank(), LEN), noise(window.links.next, LEN));
    window.memory.store(0, &ours);
    ring.barrier()?;
    let mut expected = vec![0; LEN];
    let mut reads = Vec::new();
    for piece in pieces(ring.attributes().max_transfer) {
        reads.push(Operation::Read(mirrored(&piece), piece.start));
        expected[mirrored(&piece)].copy_from_slice(&theirs[piece]);
    }
    ring.perform(&window, &reads)?;
    window.local.check(0, &expected, "after a read")?;
    window.memory.check(0, &ours, "in a region that was only read")
}

pub(super) fn write(ring: &mut Ring<'_>, kind: Kind) -> Checked {
    let window = ring.window(kind, Access::WRITE, LEN)?;
    window.local.store(0, &noise(ring.ranks.rank(), LEN));
    let theirs = noise(window.links.previous, LEN);
    let mut expected = vec![0; LEN];
    let mut writes = Vec::new();
    for piece in pieces(ring.attributes().max_transfer) {
        writes.push(Operation::Write(mirrored(&piece), piece.start, None));
        expected[piece.clone()].copy_from_slice(&theirs[mirrored(&piece)]);
    }
    ring.perform(&window, &writes)?;
    window.local.fill(0);
    ring.perform(&window, &[Operation::Flush])?;
    let notified = !ring.target.history(window.links.into).notifications.is_empty();
    ensure!(!notified, "a write notified without being asked to");
    window.memory.check(0, &expected, "after a write and a flush")
}

/// The target is idle at first. If a flush ends even so, the bytes must be there.
pub(super) fn flush(ring: &mut Ring<'_>, kind: Kind) -> Checked {
    let window = ring.window(kind, Access::WRITE, 8)?;
    ring.perform(&window, &[Operation::Flush])?;
    for byte in 1..=4 {
        window.local.fill(byte);
        let mut operations = &[Operation::Write(0..8, 0, None), Operation::Flush][..];
        for _ in 0..100 {
            window.post_some(&mut ring.origin, &mut operations)?;
            ring.origin.poll()?;
        }
        let flushed = operations.is_empty() && ring.origin.pending == 0;
        if ring.share(flushed.into())?[window.links.previous] == 1 {
            window.memory.check(0, &[byte; 8], "after a flush")?;
        }
        ring.perform(&window, operations)?;
        window.memory.check(0, &[byte; 8], "after a flush")?;
        ring.barrier()?;
    }
    Ok(())
}

pub(super) fn notification(ring: &mut Ring<'_>, kind: Kind) -> Checked {
    let window = ring.window(kind, Access::WRITE, LEN)?;
    window.local.store(0, &noise(ring.ranks.rank(), LEN));
    let theirs = noise(window.links.previous, LEN);
    // The values include zero and the largest.
    let mut awaited: Vec<_> =
        (0..).map(u32::wrapping_neg).zip(pieces(ring.attributes().max_transfer)).collect();
    let write = |(value, piece): &(u32, Range<usize>)| {
        Operation::Write(piece.clone(), piece.start, Some(*value))
    };
    let writes: Vec<_> = awaited.iter().map(write).collect();
    let (mut unposted, mut seen) = (&writes[..], 0);
    ring.until(Polling::Origin, "notifications", |ring| {
        ring.target.poll()?;
        if let Some(&value) = ring.target.history(window.links.into).notifications.get(seen) {
            seen += 1;
            let position = awaited.iter().position(|(awaited, _)| *awaited == value);
            let wrong =
                || Stop::Failed(format!("the notification {value:#x} is wrong or repeated"));
            let (_, piece) = awaited.swap_remove(position.ok_or_else(wrong)?);
            window.memory.check(piece.start, &theirs[piece], "at its notification")?;
        }
        Ok(window.post_some(&mut ring.origin, &mut unposted)? && awaited.is_empty())
    })?;
    ring.perform(&window, &[Operation::Flush])?;
    let count = ring.target.history(window.links.into).notifications.len();
    ensure!(count == writes.len(), "{} writes gave {count} notifications", writes.len());
    Ok(())
}

pub(super) fn atomics(ring: &mut Ring<'_>, kind: Kind) -> Checked {
    const LARGE: u64 = 0x8123_4567_89ab_cdef;
    let window = ring.window(kind, Access::ATOMIC, 24)?;
    let mut word = 0;
    for (operation, after) in [
        (Atomic::FetchAdd(5), 5),
        (Atomic::CompareSwap { expected: 5 | 1 << 40, new: 9 }, 5),
        (Atomic::CompareSwap { expected: 5, new: LARGE }, LARGE),
        (Atomic::FetchAdd(0), LARGE),
        (Atomic::FetchAdd(LARGE), LARGE.wrapping_mul(2)),
    ] {
        ring.perform(&window, &[Operation::Atomic(8..16, 16, operation)])?;
        let when = format!("after {operation:?}");
        window.local.check(0, [0, word, 0].map(u64::to_ne_bytes).as_flattened(), &when)?;
        window.memory.check(0, [0, 0, after].map(u64::to_ne_bytes).as_flattened(), &when)?;
        word = after;
        ring.barrier()?;
    }
    Ok(())
}

/// Several links, from as many ranks as there are, add to one word.
pub(super) fn contended_atomics(ring: &mut Ring<'_>, kind: Kind) -> Checked {
    const LINKS: usize = 4;
    const ADDS: usize = 500;
    let mut windows = vec![ring.window(kind, Access::ATOMIC, 8 * ADDS)?];
    let (memory, region) = (windows[0].memory.clone(), windows[0].region);
    for distance in 2..=LINKS {
        let links = ring.link_at(distance)?;
        windows.push(ring.window_onto(links, memory.clone(), region, Access::ATOMIC)?);
    }
    let add = |index| Operation::Atomic(8 * index..8 * index + 8, 0, Atomic::FetchAdd(1));
    let mut posted = [0; LINKS];
    ring.until(Polling::Both, "atomic operations to end", |ring| {
        for (window, posted) in
            windows.iter().zip(&mut posted).filter(|(_, posted)| **posted < ADDS)
        {
            *posted += usize::from(window.post(&mut ring.origin, &add(*posted))?.is_some());
        }
        Ok(posted == [ADDS; LINKS] && ring.origin.pending == 0)
    })?;
    ring.origin.check_posts()?;
    for window in &windows {
        let earlier = window.local.load(0..8 * ADDS);
        let distinct = earlier.chunks(8).collect::<HashSet<_>>().len();
        ensure!(distinct == ADDS, "two additions saw the same earlier value");
    }
    memory.check(0, &((LINKS * ADDS) as u64).to_ne_bytes(), "in the sum of all additions")
}

pub(super) fn mapping(ring: &mut Ring<'_>, kind: Kind) -> Checked {
    const LEN: usize = 70_000;
    let access = ring.offered(kind, Access::all())?;
    let window = ring.window(kind, access, LEN)?;
    let claimed = ring.attributes().capabilities.contains(Capabilities::MAP);
    ensure!(claimed || window.remote.mapped.is_none(), "an import was mapped without MAP");
    ring.require(Capabilities::MAP, "mapping")?;
    let mapped = match (window.remote.mapped, kind) {
        (Some(mapped), _) => mapped.as_ptr(),
        (None, Kind::Host) => return Err(Stop::NotOffered("mapping".into())),
        (None, Kind::Shared) => return Err(Stop::Failed("an import was not mapped".into())),
    };
    let rank = ring.ranks.rank();
    if access.contains(Access::WRITE) {
        // SAFETY: the import is `LEN` bytes long and may be written.
        unsafe { mapped.copy_from_nonoverlapping(noise(!rank, LEN).as_ptr(), LEN) };
        ring.barrier()?;
        window.memory.check(0, &noise(!window.links.previous, LEN), "after a mapped write")?;
    }
    window.memory.store(0, &noise(rank, LEN));
    ring.target = ring.spare()?;
    ring.origin.disconnect(window.links.out);
    ring.linger(Polling::Both)?;
    // SAFETY: the import has not been released.
    let seen = unsafe { copy_out(mapped, LEN) };
    ensure!(seen == noise(window.links.next, LEN), "a mapping does not show the peer's bytes");
    ring.origin.transport.release(window.remote.id);
    Ok(())
}
