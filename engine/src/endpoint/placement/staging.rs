//! Device memory on its way through pinned host memory, in a fixed number of slots.
//!
//! A sender's slots are only a cache: it copies ahead of what it sends, and a slot that a stalled
//! link has left unused is taken away. A receiver cannot refuse bytes, so it gathers them in a
//! slot, and waits for the GPU if it has none. A copy holds its op.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use weftlink_memory::device::{Direction, Gpu, Stager};
use weftlink_transport::Result;

use crate::endpoint::Core;
use crate::endpoint::op::{OpId, Ops, Stage};
use crate::endpoint::op_table::OpTable;
use crate::endpoint::pump::Busy;

pub(in crate::endpoint) const SLOT_LEN: usize = 256 << 10;
const OUTBOUND: Range<usize> = 0..16;
const INBOUND: Range<usize> = 16..32;
/// How many slots one sender may have.
const READ_AHEAD: usize = 4;
/// Reading ahead leaves this many free.
const RESERVE: usize = 6;
const EVICT_AFTER: Duration = Duration::from_millis(10);

/// An endpoint's staging, on each GPU that it has met.
#[derive(Default)]
pub(in crate::endpoint) struct Stagings {
    all: Vec<Staging>,
    /// Whether any copy holds its op.
    is_busy: bool,
}

struct Staging {
    gpu: Gpu,
    stager: Stager,
    slots: [Option<Slot>; INBOUND.end],
    /// The senders that need a slot, in their order, with what to copy.
    queue: VecDeque<(OpId, Range<usize>)>,
    /// The copies that have ended, and still hold their ops.
    ended: Vec<(OpId, Result<()>)>,
}

struct Slot {
    op: OpId,
    /// The bytes of the op's buffer that it has, or is to have.
    range: Range<usize>,
    is_copying: bool,
    since: Instant,
}

impl Stagings {
    pub(super) fn prepare(&mut self, gpu: Gpu) -> Result<()> {
        if self.all.iter().all(|staging| staging.gpu != gpu) {
            let (stager, slots) = (Stager::new(gpu, INBOUND.end, SLOT_LEN)?, [const { None }; _]);
            self.all.push(Staging {
                gpu,
                stager,
                slots,
                queue: VecDeque::new(),
                ended: Vec::new(),
            });
        }
        Ok(())
    }

    /// Whether there are copies to poll for. No descriptor announces their end.
    #[inline(always)]
    pub(in crate::endpoint) fn is_busy(&self) -> bool {
        self.is_busy
    }

    pub(in crate::endpoint) fn has_queue(&self) -> bool {
        self.all.iter().any(|staging| !staging.queue.is_empty())
    }
}

fn is_live(table: &OpTable, id: OpId) -> bool {
    table.get(id).is_some_and(|op| op.stage != Stage::Ended)
}

impl Staging {
    fn find(&self, side: Range<usize>, wanted: impl Fn(&Slot) -> bool) -> Option<usize> {
        side.into_iter().find(|&index| self.slots[index].as_ref().is_some_and(&wanted))
    }

    fn free(&self, side: Range<usize>, table: &OpTable) -> impl Iterator<Item = usize> {
        let is_free = |slot: &Slot| !slot.is_copying && !is_live(table, slot.op);
        side.filter(move |&index| self.slots[index].as_ref().is_none_or(is_free))
    }

    fn start(&mut self, index: usize, direction: Direction, mut slot: Slot, table: &mut OpTable) {
        let op = &mut table[slot.op];
        let start = op.buffer.wrapping_add(slot.range.start);
        let device = std::ptr::slice_from_raw_parts_mut(start, slot.range.len());
        op.holds += 1;
        // SAFETY: the range lies in the op's buffer, which the hold keeps from its owner.
        self.slots[index] = match unsafe { self.stager.start(index, direction, device) } {
            Ok(()) => {
                (slot.is_copying, slot.since) = (true, Instant::now());
                Some(slot)
            }
            Err(cause) => {
                self.ended.push((slot.op, Err(cause)));
                None
            }
        };
    }

    fn read(&mut self, index: usize, op: OpId, range: Range<usize>, table: &mut OpTable) {
        let slot = Slot { op, range, is_copying: false, since: Instant::now() };
        self.start(index, Direction::ToHost, slot, table);
    }

    fn end(&mut self, index: usize, result: Result<()>) {
        let Some(slot) = self.slots[index].take() else { return };
        let op = slot.op;
        if OUTBOUND.contains(&index) && result.is_ok() {
            self.slots[index] = Some(Slot { is_copying: false, since: Instant::now(), ..slot });
        }
        self.ended.push((op, result));
    }

    fn wait(&mut self, index: usize) {
        let result = self.stager.wait(index);
        self.end(index, result);
    }

    fn serve_queue(&mut self, table: &mut OpTable) {
        while let Some((op, range)) = self.queue.front().cloned() {
            if is_live(table, op) {
                let is_idle = |slot: &Slot| !slot.is_copying && slot.since.elapsed() >= EVICT_AFTER;
                let free = self.free(OUTBOUND, table).next();
                let Some(index) = free.or_else(|| self.find(OUTBOUND, is_idle)) else { return };
                table[op].extra().placement.awaits_slot = false;
                self.read(index, op, range, table);
            }
            self.queue.pop_front();
        }
    }

    /// A slot that nobody else needs.
    fn spare(&self, table: &OpTable) -> Option<usize> {
        self.free(OUTBOUND, table).nth(RESERVE).filter(|_| self.queue.is_empty())
    }

    /// Has the next bytes of a send copied, as far as there are slots.
    fn read_ahead(&mut self, op: OpId, wanted: Range<usize>, table: &mut OpTable) {
        let mut next = wanted.start;
        for _ in 0..READ_AHEAD {
            let range = next..wanted.end.min(next + SLOT_LEN);
            let has_next = |slot: &&Slot| slot.op == op && slot.range.contains(&next);
            if let Some(slot) = self.slots[OUTBOUND].iter().flatten().find(has_next) {
                next = slot.range.end;
                continue;
            } else if range.is_empty() {
                return;
            } else if let Some(index) = self.spare(table) {
                next = range.end;
                self.read(index, op, range, table);
                continue;
            } else if next == wanted.start
                && !std::mem::replace(&mut table[op].extra().placement.awaits_slot, true)
            {
                self.queue.push_back((op, range));
            }
            return;
        }
    }

    /// Frees the slots of a send that have nothing from `next` on.
    fn release(&mut self, op: OpId, next: usize) {
        for slot in &mut self.slots[OUTBOUND] {
            slot.take_if(|slot| slot.op == op && !slot.is_copying && slot.range.end <= next);
        }
    }

    /// Starts to copy what a receive has gathered.
    fn submit(&mut self, op: OpId, table: &mut OpTable) {
        if let Some(index) = self.find(INBOUND, |slot| slot.op == op && !slot.is_copying)
            && let Some(slot) = self.slots[index].take()
        {
            self.start(index, Direction::ToDevice, slot, table);
        }
    }

    /// A free inbound slot, for which it waits if need be.
    fn make_room(&mut self, table: &mut OpTable) -> usize {
        loop {
            if let Some(index) = self.free(INBOUND, table).next() {
                return index;
            }
            let slots = INBOUND.filter_map(|index| Some((index, self.slots[index].as_ref()?)));
            match slots.min_by_key(|(_, slot)| (!slot.is_copying, slot.since)) {
                Some((index, Slot { is_copying: true, .. })) => self.wait(index),
                Some((_, &Slot { op, .. })) => self.submit(op, table),
                None => unreachable!("an empty slot is free"),
            }
        }
    }

    fn gather(&mut self, op: OpId, mut offset: usize, mut bytes: &[u8], table: &mut OpTable) {
        while !bytes.is_empty() {
            let goes_on =
                |slot: &Slot| slot.op == op && !slot.is_copying && slot.range.end == offset;
            let index = self.find(INBOUND, goes_on).unwrap_or_else(|| {
                self.submit(op, table);
                let (index, range) = (self.make_room(table), offset..offset);
                self.slots[index] =
                    Some(Slot { op, range, is_copying: false, since: Instant::now() });
                index
            });
            let Some(Slot { range, .. }) = &mut self.slots[index] else { return };
            let (head, rest) = bytes.split_at(bytes.len().min(SLOT_LEN - range.len()));
            self.stager.bytes(index)[range.len()..][..head.len()].copy_from_slice(head);
            range.end += head.len();
            (offset, bytes) = (range.end, rest);
            if range.len() == SLOT_LEN {
                self.submit(op, table);
            }
        }
    }
}

impl Ops {
    /// The staging of an op in device memory. The caller may start copies.
    fn staging(&mut self, id: OpId) -> Option<(&mut Staging, &mut OpTable)> {
        let gpu = self.table.get(id)?.gpu()?;
        self.stagings.is_busy = true;
        Some((self.stagings.all.iter_mut().find(|staging| staging.gpu == gpu)?, &mut self.table))
    }

    /// The first of the `wanted` bytes of a live send or put, and at most `most` of them. All of a
    /// buffer up to [`SLOT_LEN`] comes at once.
    ///
    /// # Safety
    /// The slice is gone before any other use of the ops.
    #[inline(always)]
    pub(in crate::endpoint) unsafe fn outgoing<'a>(
        &mut self,
        id: OpId,
        wanted: Range<usize>,
        most: usize,
    ) -> Result<&'a [u8], Busy> {
        let op = &self.table[id];
        // SAFETY: the caller's promise.
        unsafe {
            match op.gpu() {
                None => Ok(op.fragment(wanted.start, wanted.end, most)),
                Some(_) => self.staged(id, wanted, most).map(|bytes| &*bytes).ok_or(Busy),
            }
        }
    }

    #[inline(never)]
    fn staged(&mut self, id: OpId, wanted: Range<usize>, most: usize) -> Option<*const [u8]> {
        let (staging, table) = self.staging(id)?;
        staging.release(id, wanted.start);
        staging.read_ahead(id, wanted.clone(), table);
        staging.serve_queue(table);
        let has_it = |slot: &Slot| slot.op == id && slot.range.contains(&wanted.start);
        let index = staging.find(OUTBOUND, |slot| has_it(slot) && !slot.is_copying)?;
        let range = &staging.slots[index].as_ref()?.range;
        let len = (range.end.min(wanted.end) - wanted.start).min(most);
        Some(&staging.stager.bytes(index)[wanted.start - range.start..][..len])
    }

    /// Starts to copy a short send that waits behind others.
    pub(super) fn stage_early(&mut self, id: OpId) {
        if let Some(len) = self.live(id).filter(|op| op.holds == 0).map(|op| op.len)
            && let Some((staging, table)) = self.staging(id)
            && let Some(index) = staging.spare(table)
        {
            staging.read(index, id, 0..len, table);
        }
    }

    /// A send has no more to stream for now.
    pub(in crate::endpoint) fn release_staged(&mut self, id: OpId) {
        if let Some((staging, _)) = self.staging(id) {
            staging.release(id, usize::MAX);
        }
    }

    /// Takes bytes for a live op in device memory. The range has been checked.
    pub(in crate::endpoint) fn stage_incoming(&mut self, id: OpId, offset: usize, bytes: &[u8]) {
        if let Some((staging, table)) = self.staging(id) {
            staging.gather(id, offset, bytes, table);
        }
    }

    /// Has the last bytes of a receive copied, or flushed, before it is complete. Returns whether
    /// it lies in device memory.
    pub(in crate::endpoint) fn finish_on_device(&mut self, id: OpId) -> bool {
        let Some((staging, table)) = self.staging(id) else { return false };
        staging.submit(id, table);
        let (len, placement) = (table[id].len, &table[id].extra().placement);
        match if placement.needs_flush { staging.gpu.flush_remote_writes() } else { Ok(true) } {
            Ok(true) => {}
            Ok(false) => {
                let index = staging.make_room(table);
                staging.read(index, id, len - 1..len, table);
            }
            Err(cause) => {
                table[id].holds += 1;
                staging.ended.push((id, Err(cause)));
            }
        }
        true
    }
}

impl Core {
    /// Lets go of the ops whose copies have ended. Returns whether there were any.
    #[cold]
    pub(in crate::endpoint) fn reap_copies(&mut self) -> bool {
        let (mut ended, mut is_busy) = (Vec::new(), false);
        for staging in &mut self.ops.stagings.all {
            for index in 0..INBOUND.end {
                if staging.slots[index].as_ref().is_some_and(|slot| slot.is_copying) {
                    match staging.stager.test(index) {
                        Some(result) => staging.end(index, result),
                        None => is_busy = true,
                    }
                }
            }
            ended.append(&mut staging.ended);
        }
        self.ops.stagings.is_busy = is_busy;
        let happened = !ended.is_empty();
        for (id, result) in ended {
            if let Err(cause) = result {
                self.withdraw(id, cause.clone().into());
                self.ops.fail(id, cause.into());
            }
            self.ops.let_go(id);
        }
        happened
    }

    /// Waits for an op's copies, which cannot be stopped.
    pub(in crate::endpoint) fn wait_for_copies(&mut self, id: OpId) {
        let Some((staging, _)) = self.ops.staging(id) else { return };
        while let Some(index) =
            staging.find(0..INBOUND.end, |slot| slot.op == id && slot.is_copying)
        {
            staging.wait(index);
        }
        self.reap_copies();
    }
}
