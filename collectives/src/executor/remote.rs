//! Runs a collective on another process's memory.
//!
//! The call is cut into *chunks*, which hold the same part of every block. A chunk is read into a
//! slot of scratch memory, the plan is run on that, and the result is written back. Three chunks are
//! under way at once, one at each step, so the memory is bounded at any size.

use std::collections::VecDeque;
use std::ops::Range;
use std::ptr::slice_from_raw_parts_mut;
use std::sync::Arc;

use weftlink_engine::{
    Borrowed, Endpoint, Error, PeerName, Progress, Result, SharedEndpoint, Task, Ticket,
};

use super::background::execute;
use super::devices::Devices;
use super::widening::Widening;
use super::{Bound, Execution, Plan, Scratch};
use crate::blocks::Varying;
use crate::group::Group;
use crate::reduce::finish::finish;
use crate::{Blocks, Kind, Reduction};

const SLOTS: usize = 3;
/// The input or the output of a chunk. Shorter would be more rounds, and longer would leave the cache.
const CHUNK_BYTES: usize = 512 << 10;
/// Every element divides it.
const SHORTEST_PIECE: usize = 1 << 10;

/// How a call is cut up. It follows from what all ranks know, so they cut alike.
struct Chunks {
    /// How much of each block a chunk has.
    piece: usize,
    count: usize,
    /// The bytes of each block of the input and of the output, in the other process.
    blocks: [Vec<Range<usize>>; 2],
}

impl Chunks {
    fn new(group: &Group, (plan, bound): (&Plan, &Bound), varying: Option<&Varying>) -> Self {
        let (kind, ranks, whole) = (bound.call.kind, group.peers.len(), bound.whole);
        let share = CHUNK_BYTES / kind.blocks_in_size(ranks) / SHORTEST_PIECE;
        let mut piece = share.max(1) * SHORTEST_PIECE;
        let mut count = whole.div_ceil(piece).max(1);
        if kind.has_private_counts() {
            // A chunk is then one slice, and a block ends with a piece that is not full.
            piece = piece.min(plan.cut.slice);
            count = whole / piece + 1;
        }
        let is_root = group.rank == bound.call.root;
        let (counts, shapes): ([_; 2], [_; 2]) =
            (kind.blocks(is_root, ranks).into(), kind.blocks(is_root, 2).into());
        let lens = [bound.input.len(), bound.output.len()];
        let block = |side: usize, rank: usize| match varying {
            Some(varying) if shapes[side] == 2 => varying.bytes(side, rank),
            Some(_) => 0..lens[side],
            None => rank * whole..(rank + 1) * whole,
        };
        let blocks = [0, 1].map(|side| (0..counts[side]).map(|rank| block(side, rank)).collect());
        Self { piece, count, blocks }
    }

    /// Each block's piece of a chunk: where it lies in the other process, and in the slot.
    fn pieces(&self, side: usize, chunk: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let (skipped, mut packed) = (chunk * self.piece, 0);
        self.blocks[side].iter().map(move |block| {
            let len = block.len().saturating_sub(skipped).min(self.piece);
            packed += len;
            (block.start + skipped, packed - len..packed)
        })
    }

    fn bytes(&self, side: usize, chunk: usize) -> usize {
        self.pieces(side, chunk).last().map_or(0, |(_, place)| place.end)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Reading,
    Exchanging,
    Writing,
}

struct InFlight {
    chunk: usize,
    step: Step,
    transfers: Vec<Ticket>,
}

pub(crate) struct Remote {
    /// It borrows from the group and the blocks, which are dropped after it and never move.
    execution: Execution<'static>,
    group: Arc<Group>,
    /// Those of the chunk that is being exchanged.
    chunk_blocks: Option<Arc<Varying>>,
    widening: Option<Widening>,
    plan: Plan,
    bound: Bound,
    /// The source and the target.
    borrowed: [Borrowed; 2],
    chunks: Chunks,
    /// The oldest comes first.
    in_flight: VecDeque<InFlight>,
    begun: usize,
    flush: Option<Ticket>,
    /// The plan's own part, and then the slots. It is taken when the task first runs.
    scratch: Scratch,
    memory: Option<*mut u8>,
    /// The bytes of the plan's part, and of a slot's input and output.
    sizes: [usize; 3],
}

// SAFETY: its raw pointers are its own memory.
unsafe impl Send for Remote {}

impl Remote {
    /// # Errors
    /// If a later collective has been started.
    ///
    /// # Safety
    /// The endpoint is the group's. The buffers are what [`Bound::lent`] gives, and are not given
    /// back before the ticket has ended.
    pub(crate) unsafe fn start(
        endpoint: &SharedEndpoint,
        group: &Arc<Group>,
        number: u64,
        (plan, bound): (Plan, Bound),
        varying: Option<Varying>,
        borrowed: [Borrowed; 2],
    ) -> Result<Ticket> {
        let enter = |endpoint: &mut Endpoint| {
            let calls = &mut group.ledger_mut(endpoint).calls;
            if !(calls.made..1 << 62).contains(&number) {
                return Err(Error::Malformed(format!("collective {number} is out of its order")));
            }
            calls.skip_to(number);
            calls.enter(plan.stamp);
            // SAFETY: the task keeps the group, and replaces this before it advances it.
            let execution =
                unsafe { execute(group, (&plan, &bound), &None, number, &mut Scratch::default()) };
            if weftlink_tracing::is_on() {
                execution.trace_begin(endpoint, &bound);
            }
            Ok(execution)
        };
        // SAFETY: the endpoint stays in its place.
        let execution = unsafe { endpoint.with_endpoint(enter) }?;
        let chunks = Chunks::new(group, (&plan, &bound), varying.as_ref());
        let sizes = [plan.scratch_bytes, chunks.bytes(0, 0), chunks.bytes(1, 0)];
        let task = Self {
            execution,
            group: group.clone(),
            chunk_blocks: None,
            widening: None,
            plan,
            bound,
            borrowed,
            chunks,
            in_flight: VecDeque::new(),
            begun: 0,
            flush: None,
            scratch: Scratch::default(),
            memory: None,
            sizes: sizes.map(|size| size.next_multiple_of(64)),
        };
        // SAFETY: the caller's promise.
        Ok(unsafe { endpoint.start_task(group.context, Box::new(task)) })
    }

    /// A chunk's input or output.
    fn slot(&self, side: usize, chunk: usize) -> *mut [u8] {
        let [own, input, output] = self.sizes;
        let offset = own + chunk % SLOTS * (input + output) + side * input;
        let start = self.memory.expect("the task has its memory").wrapping_add(offset);
        slice_from_raw_parts_mut(start, self.chunks.bytes(side, chunk))
    }

    /// Starts to read a chunk from the source, which is 0, or to write it to the target.
    fn transfer(&mut self, endpoint: &mut Endpoint, which: usize, index: usize) -> Result<()> {
        if self.borrowed[which].bytes() == 0 {
            return Ok(());
        }
        let side = if self.bound.call.kind == Kind::Broadcast { 1 } else { which };
        let chunk = self.in_flight[index].chunk;
        let (slot, mut runs) =
            (self.slot(side, chunk).cast::<u8>(), Vec::<(usize, Range<usize>)>::new());
        for (offset, place) in self.chunks.pieces(side, chunk).filter(|it| !it.1.is_empty()) {
            match runs.last_mut() {
                Some((start, run)) if *start + run.len() == offset => run.end = place.end,
                _ => runs.push((offset, place)),
            }
        }
        runs.into_iter().try_for_each(|(offset, place)| {
            let local = slice_from_raw_parts_mut(slot.wrapping_add(place.start), place.len());
            let tickets = &mut self.in_flight[index].transfers;
            // SAFETY: the task outlives its tickets, and the slot is this chunk's until they have ended.
            unsafe { endpoint.post_transfer((&self.borrowed[which], offset), local, tickets) }
        })
    }

    /// Starts the plan on some of the task's own memory.
    fn execute(&mut self, bound: &Bound, blocks: Option<Varying>) {
        let (number, blocks) = (self.execution.traffic.envelope.tag, blocks.map(Arc::new));
        // SAFETY: the task keeps the group and the blocks.
        self.execution = unsafe {
            execute(&self.group, (&self.plan, bound), &blocks, number, &mut Scratch::default())
        };
        self.chunk_blocks = blocks;
        let own = self.memory.expect("the task has its memory");
        self.execution.traffic.memory.0[2] = slice_from_raw_parts_mut(own, self.sizes[0]);
        self.execution.rounds = 0..self.plan.algorithm.rounds(&self.execution.shape);
    }

    fn begin_exchange(&mut self, chunk: usize) -> Result<()> {
        let (call, piece) = (self.bound.call, self.chunks.piece);
        let (skipped, is_private) = (chunk * piece, call.kind.has_private_counts());
        let whole = (self.bound.whole - skipped).min(piece);
        let (input, output) = (self.slot(0, chunk).cast_const(), self.slot(1, chunk));
        let bound = Bound { input, output, whole, in_place: false, ..self.bound };
        // The plan tells by a block's whole length whether that has ended in an earlier slice.
        let blocks_of = |side: usize| {
            let places = self.chunks.pieces(side, chunk).zip(&self.chunks.blocks[side]);
            Blocks::unchecked(places.map(|((_, place), block)| {
                if is_private { place.start..place.start + block.len() } else { place }
            }))
        };
        let blocks =
            call.kind.is_varying().then(|| Varying { sides: [0, 1].map(blocks_of), unit: 1 });
        if let Reduction::Widened(data_type, op) = call.reduction {
            let place = (self.group.rank, self.group.peers.len());
            self.widening = Some(Widening::new(bound, blocks.as_ref(), place, (data_type, op)));
            return self.widen().map(drop);
        }
        self.execute(&bound, blocks);
        if is_private {
            (self.execution.shape.start, self.execution.slice) = (skipped, usize::MAX);
        }
        Ok(())
    }

    /// Starts the plan on the next part of a widened chunk, and returns whether there was one.
    fn widen(&mut self) -> Result<bool> {
        let Some(widening) = &mut self.widening else { return Ok(false) };
        // SAFETY: its buffers are a slot, and none of its messages is under way.
        let Some((bound, blocks)) =
            (unsafe { widening.next(&self.plan, &mut Devices::default()) })?
        else {
            return Ok(false);
        };
        self.execute(&bound, self.bound.call.kind.is_varying().then_some(blocks));
        Ok(true)
    }

    /// Returns whether the chunk's result is in its slot.
    fn exchange(&mut self, endpoint: &mut Endpoint, chunk: usize) -> Result<bool> {
        // SAFETY: the memory is the task's, which outlives its operations.
        while unsafe { self.execution.advance(endpoint) }? {
            if self.widen()? {
                continue;
            } else if let Reduction::BuiltIn(data_type, op) = self.bound.call.reduction
                && self.plan.needs_finishing
            {
                // SAFETY: the plan has ended, so nothing else is using the slot.
                finish(
                    unsafe { &mut *self.slot(1, chunk) },
                    data_type,
                    op,
                    self.plan.contributions,
                );
            }
            return Ok(true);
        }
        Ok(false)
    }

    /// Takes one step with each chunk that can, and returns whether any did.
    fn advance_chunks(&mut self, endpoint: &mut Endpoint) -> Result<bool> {
        let mut has_moved = false;
        for index in 0..self.in_flight.len() {
            let is_next = index == 0 || self.in_flight[index - 1].step == Step::Writing;
            let InFlight { chunk, step, ref mut transfers } = self.in_flight[index];
            let is_idle = reap(endpoint, transfers)?;
            if step == Step::Reading && is_idle && is_next {
                self.begin_exchange(chunk)?;
                self.in_flight[index].step = Step::Exchanging;
            }
            if self.in_flight[index].step == Step::Exchanging && self.exchange(endpoint, chunk)? {
                (self.in_flight[index].step, has_moved) = (Step::Writing, true);
                self.transfer(endpoint, 1, index)?;
            }
        }
        while self
            .in_flight
            .pop_front_if(|it| it.step == Step::Writing && it.transfers.is_empty())
            .is_some()
        {}
        if self.in_flight.len() < SLOTS && self.begun < self.chunks.count {
            self.in_flight.push_back(InFlight {
                chunk: self.begun,
                step: Step::Reading,
                transfers: Vec::new(),
            });
            (self.begun, has_moved) = (self.begun + 1, true);
            self.transfer(endpoint, 0, self.in_flight.len() - 1)?;
        }
        Ok(has_moved)
    }
}

/// Takes the outcomes of the transfers that have ended, and returns whether all have.
fn reap(endpoint: &mut Endpoint, transfers: &mut Vec<Ticket>) -> Result<bool> {
    while let Some(outcome) = transfers.last().and_then(|&ticket| endpoint.take(ticket)) {
        transfers.pop();
        outcome?;
    }
    Ok(transfers.is_empty())
}

impl Task for Remote {
    fn advance(&mut self, endpoint: &mut Endpoint, stalled: bool) -> Result<Progress> {
        let number = self.execution.traffic.envelope.tag;
        if self.memory.is_none() {
            endpoint.check_context(self.group.context, number)?;
            let ([own, input, output], slots) = (self.sizes, self.chunks.count.min(SLOTS));
            self.scratch = self.group.ledger_mut(endpoint).take_scratch();
            self.memory = Some(self.scratch.at_least(own + slots * (input + output))?.as_mut_ptr());
        }
        while self.advance_chunks(endpoint)? {}
        if !self.in_flight.is_empty() {
            if stalled {
                self.execution.check_stall(endpoint)?;
            }
            return Ok(Progress::Waiting);
        }
        let flush = match self.flush {
            Some(flush) => flush,
            None => *self.flush.insert(endpoint.post_flush(&self.borrowed[1])?),
        };
        let Some(outcome) = endpoint.take(flush) else { return Ok(Progress::Waiting) };
        self.flush = None;
        outcome?;
        if weftlink_tracing::is_on() {
            self.execution.trace_end(endpoint, None);
        }
        let ledger = self.group.ledger_mut(endpoint);
        ledger.calls.leave(number);
        ledger.return_scratch(std::mem::take(&mut self.scratch));
        Ok(Progress::Finished)
    }

    fn work_unlocked(&mut self) {}

    fn give_up(&mut self, endpoint: &mut Endpoint, error: Option<Error>) -> (Error, Vec<Ticket>) {
        let error = error.map(|error| match error {
            // The only peer that is no rank is the lender, for whose rank this process stands.
            Error::PeerLost { peer: PeerName::Unranked(_), cause, .. } => {
                Error::peer_lost(endpoint.name(self.group.peers[self.group.rank]), cause)
            }
            error => error,
        });
        let (error, mut unfinished) = self.execution.give_up(endpoint, error);
        unfinished.extend(self.in_flight.drain(..).flat_map(|it| it.transfers).chain(self.flush));
        (error, unfinished)
    }

    fn describe(&self, endpoint: &Endpoint) -> (String, Vec<PeerName>) {
        self.execution.describe_wait(endpoint)
    }
}
