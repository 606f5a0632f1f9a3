//! Turns one rank's parts in its jobs into the lines of its plan.

use super::super::job::{Job, Share};
use super::super::plan::{Chore, Direction, Pace, Plan, Transfer};
use super::super::walk::Walk;
use crate::Op;
use crate::plan::{Buffer, Place};

const SLOT_ALIGNMENT: usize = 64;

pub(super) struct Lines {
    rank: usize,
    plan: Plan,
    /// The slots that hold an operation's identity, and their lengths.
    identities: Vec<(Op, Place, usize)>,
}

/// Where a job's cell starts in this rank's input, or in its output.
fn cell_in(job: &Job<'_>, side: usize) -> Place {
    let offset = job.cell.within[side].start * job.planner.element;
    Place { buffer: [Buffer::Input, Buffer::Output][side], offset }
}

fn walk(job: &Job<'_>, places: [Buffer; 2]) -> Walk {
    let outer = places.map(|buffer| match buffer {
        Buffer::Input => &job.cell.within[0].extents[..],
        Buffer::Output => &job.cell.within[1].extents[..],
        Buffer::Scratch => &job.cell.extents[..],
    });
    Walk::new(&job.cell.extents, outer, job.planner.element)
}

/// The cell's place, if it is in one stretch there, so that messages and kernels can use it.
fn unbroken(job: &Job<'_>, side: usize) -> Option<Place> {
    let place = cell_in(job, side);
    walk(job, [place.buffer, Buffer::Scratch]).is_one_row().then_some(place)
}

fn whole_cell(job: &Job<'_>) -> Pace {
    let (element, piece) = (job.planner.element, job.planner.grain.local_piece);
    let len = job.cell.elements() * element;
    Pace { bytes: 0..len, piece: (piece.min(len) / element).max(1) * element, delay: 0 }
}

impl Lines {
    pub(super) fn new(rank: usize) -> Self {
        Self { rank, plan: Plan::default(), identities: Vec::new() }
    }

    pub(super) fn add(&mut self, job: &Job<'_>) {
        let (rank, has_result) = (self.rank, job.has_result(self.rank));
        let (own_replica, is_receiver) = (job.replica_of(rank), job.is_receiver(rank));
        if is_receiver && has_result {
            self.copy(job, whole_cell(job), [cell_in(job, 0), cell_in(job, 1)]);
        }
        for Share { owner, replica, bytes, piece } in job.shares() {
            let gathering = Pace { bytes, piece, delay: 0 };
            let is_gathered = !job.has_result(owner);
            let spreading = if is_gathered { gathering.later() } else { gathering.clone() };
            if owner == rank {
                let result = is_gathered.then(|| self.gather(job, &gathering, replica));
                self.spread(job, &spreading, result);
                continue;
            }
            if is_gathered && own_replica == Some(replica) {
                let place = self.pack(job, &gathering);
                self.transfer(&gathering, Direction::Send, owner, place);
            }
            if is_receiver && !has_result {
                let place = unbroken(job, 1).unwrap_or_else(|| self.slot(&spreading));
                self.transfer(&spreading, Direction::Receive, owner, place);
                self.unpack(job, spreading.later(), place);
            }
        }
    }

    /// Gives a term of the destination, which no term of the source goes to, an identity.
    pub(super) fn fill(&mut self, job: &Job<'_>, op: Op) {
        let pace = whole_cell(job);
        let known = self.identities.iter().find(|it| it.0 == op && it.2 >= pace.piece);
        let slot = known.map(|it| it.1).unwrap_or_else(|| {
            let len = pace.piece.next_power_of_two();
            let once = Pace { bytes: 0..len, piece: len, delay: 0 };
            let into = self.slot(&once);
            self.plan.chores.push((once, Chore::Identity { op, into }));
            self.identities.push((op, into, len));
            into
        });
        self.unpack(job, pace, slot);
    }

    /// Brings the terms of a share to its owner. Returns where their result is a round later.
    fn gather(&mut self, job: &Job<'_>, pace: &Pace, replica: usize) -> Place {
        let output = unbroken(job, 1).filter(|_| job.is_receiver(self.rank));
        if let (Some(output), [_]) = (output, job.terms) {
            self.transfer(pace, Direction::Receive, job.contributor(0, replica), output);
            return output;
        }
        let mut operands = Vec::with_capacity(job.terms.len());
        for contributor in (0..job.terms.len()).map(|index| job.contributor(index, replica)) {
            operands.push(if contributor == self.rank {
                self.pack(job, &pace.later())
            } else {
                let slot = self.slot(pace);
                self.transfer(pace, Direction::Receive, contributor, slot);
                slot
            });
        }
        // The operands' slots take the next pieces while this one's is sent.
        let result = output.unwrap_or_else(|| self.slot(pace));
        match operands[..] {
            [only] => self.copy(job, pace.later(), [only, result]),
            _ => self.reduce(job, &pace.later(), operands, result),
        }
        if job.is_receiver(self.rank) {
            self.unpack(job, pace.later(), result);
        }
        result
    }

    /// Along the last partial axis first, and along each in the mesh's order. So the bits of a
    /// result depend on neither the owner nor the size.
    fn reduce(&mut self, job: &Job<'_>, pace: &Pace, mut operands: Vec<Place>, result: Place) {
        let source = &job.planner.sides[0];
        let is_all = operands.len() == source.terms.len();
        let some = [(operands.len(), source.partials[0].1)];
        for &(size, op) in if is_all { &source.partials[..] } else { &some }.iter().rev() {
            let is_last_axis = operands.len() == size;
            let fold = |group: &[Place]| {
                // Only one operand is not a slot. The sum grows in one, so the result is written once.
                let sum = group[usize::from(group[0].buffer != Buffer::Scratch)];
                (1..size).fold(group[0], |left, index| {
                    let into = if is_last_axis && index + 1 == size { result } else { sum };
                    let chore = Chore::Reduce { op, into, left, right: group[index] };
                    self.plan.chores.push((pace.clone(), chore));
                    into
                })
            };
            operands = operands.chunks(size).map(fold).collect();
        }
    }

    /// Sends a share to the receivers that lack it. With no `result`, it is in the input.
    fn spread(&mut self, job: &Job<'_>, pace: &Pace, mut result: Option<Place>) {
        let rank = self.rank;
        for receiver in job.receivers().filter(|&it| it != rank && !job.has_result(it)) {
            let place = *result.get_or_insert_with(|| self.pack(job, pace));
            self.transfer(pace, Direction::Send, receiver, place);
        }
    }

    /// Where pieces of the input are in one stretch.
    fn pack(&mut self, job: &Job<'_>, pace: &Pace) -> Place {
        unbroken(job, 0).unwrap_or_else(|| {
            let slot = self.slot(pace);
            self.copy(job, pace.clone(), [cell_in(job, 0), slot]);
            slot
        })
    }

    /// Puts pieces in the output, unless that is where they are.
    fn unpack(&mut self, job: &Job<'_>, pace: Pace, from: Place) {
        if from.buffer == Buffer::Scratch {
            self.copy(job, pace, [from, cell_in(job, 1)]);
        }
    }

    fn copy(&mut self, job: &Job<'_>, pace: Pace, [from, into]: [Place; 2]) {
        let walk = walk(job, [from.buffer, into.buffer]);
        self.plan.chores.push((pace, Chore::Copy { from, into, walk }));
    }

    fn transfer(&mut self, pace: &Pace, direction: Direction, peer: usize, place: Place) {
        self.plan.transfers.push((pace.clone(), Transfer { direction, peer, place }));
    }

    fn slot(&mut self, pace: &Pace) -> Place {
        let offset = self.plan.scratch_bytes;
        self.plan.scratch_bytes +=
            pace.piece.min(pace.bytes.len()).next_multiple_of(SLOT_ALIGNMENT);
        Place { buffer: Buffer::Scratch, offset }
    }

    pub(super) fn finish(self) -> Plan {
        let Self { rank, mut plan, .. } = self;
        // Receives go first, so that no message has to wait. And each rank begins with its next
        // neighbour, so that they do not all send to one.
        plan.transfers.sort_by_key(|(_, it)| (it.direction, it.peer.wrapping_sub(rank)));
        let paces = plan.chores.iter().map(|it| &it.0).chain(plan.transfers.iter().map(|it| &it.0));
        plan.rounds = paces.map(Pace::rounds).max().unwrap_or(0);
        plan
    }
}
