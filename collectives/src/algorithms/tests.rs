//! Runs the plans of all ranks in one process, with no buffering: a send ends only together with
//! its receive. Each byte is a number that is hard to reach by any wrong route.

use std::ops::Range;

use super::Choice::{self, *};
use crate::plan::{Buffer, Shape, Span, Steps};

type Cells = Range<usize>;

enum Transfer {
    Send(Cells),
    Receive { into: Cells, with: Option<Cells> },
}

struct Rank {
    shape: Shape,
    /// `None` has never been written.
    memory: Vec<Option<u64>>,
    /// Where the input, the output and the scratch buffer lie in it.
    buffers: [Cells; 3],
    next_round: usize,
    unfinished: Vec<(usize, Transfer)>,
    /// What each step of this round reads and writes.
    touched: Vec<(Cells, Cells)>,
}

impl Rank {
    fn cells(&self, span: Span) -> Cells {
        let buffer = &self.buffers[span.buffer as usize];
        assert!(span.offset + span.len <= buffer.len(), "{span:?} is out of bounds");
        buffer.start + span.offset..buffer.start + span.offset + span.len
    }

    fn touch(&mut self, read: Option<Span>, written: Option<Span>) -> (Cells, Cells) {
        assert!(written.is_none_or(|span| span.buffer != Buffer::Input), "the input is written");
        let [read, written] =
            [read, written].map(|span| span.map_or(0..0, |span| self.cells(span)));
        let overlap = |a: &Cells, b: &Cells| a.start.max(b.start) < a.end.min(b.end);
        assert!(read == written || !overlap(&read, &written), "a step overlaps itself");
        for (other_read, other_written) in &self.touched {
            let races = overlap(&written, other_read)
                || overlap(&written, other_written)
                || overlap(&read, other_written);
            assert!(!races, "two steps of round {} race", self.next_round);
        }
        self.touched.push((read.clone(), written.clone()));
        (read, written)
    }

    fn read(&self, cells: Cells) -> Vec<u64> {
        self.memory[cells].iter().map(|cell| cell.expect("read before it is written")).collect()
    }

    fn write(&mut self, cells: Cells, values: Vec<u64>) {
        assert_eq!(cells.len(), values.len(), "lengths differ");
        self.memory.splice(cells, values.into_iter().map(Some));
    }
}

impl Steps for Rank {
    fn send(&mut self, to: usize, data: Span) {
        let (data, _) = self.touch(Some(data), None);
        self.unfinished.push((to, Transfer::Send(data)));
    }

    fn receive(&mut self, from: usize, into: Span) {
        let (_, into) = self.touch(None, Some(into));
        self.unfinished.push((from, Transfer::Receive { into, with: None }));
    }

    fn receive_reduce(&mut self, from: usize, into: Span, with: Span) {
        assert!(
            (into.offset | into.len | with.offset).is_multiple_of(self.shape.element),
            "an element is cut"
        );
        let (with, into) = self.touch(Some(with), Some(into));
        self.unfinished.push((from, Transfer::Receive { into, with: Some(with) }));
    }

    fn copy(&mut self, from: Span, into: Span) {
        if self.cells(from) != self.cells(into) {
            let (from, into) = self.touch(Some(from), Some(into));
            self.write(into, self.read(from));
        }
    }
}

fn value(rank: usize, index: usize) -> u64 {
    fastrand::Rng::with_seed((rank << 32 | index) as u64).u64(..)
}

/// The blocks of the input, and the output that is due.
fn reference(choice: Choice, shape: &Shape) -> (usize, Vec<u64>) {
    let Shape { rank, ranks, root, len, .. } = *shape;
    let sum = |index| (0..ranks).fold(0u64, |sum, rank| sum.wrapping_add(value(rank, index)));
    let from_each =
        |first| (0..ranks * len).map(|index| value(index / len, first + index % len)).collect();
    match choice {
        BarrierDissemination => (0, Vec::new()),
        BroadcastBinomial | BroadcastScatter => {
            (0, (0..len).map(|index| value(root, index)).collect())
        }
        AllreduceDoubling | AllreduceRing => (1, (0..len).map(sum).collect()),
        ReduceScatterHalving | ReduceScatterPairwise => {
            (ranks, (rank * len..(rank + 1) * len).map(sum).collect())
        }
        AllgatherDissemination | AllgatherRing => (1, from_each(0)),
        AlltoallBruck | AlltoallPairwise => (ranks, from_each(rank * len)),
    }
}

fn start(choice: Choice, shape: Shape) -> Rank {
    let (input_blocks, expected) = reference(choice, &shape);
    let (input, output) = (input_blocks * shape.len, expected.len());
    let own_block = |shorter: bool| if shorter && input > 0 { shape.rank * shape.len } else { 0 };
    let starts = if shape.in_place {
        [own_block(input < output), own_block(output < input)]
    } else {
        [0, input]
    };
    let end = input + output + choice.scratch_bytes(&shape);
    let buffers =
        [starts[0]..starts[0] + input, starts[1]..starts[1] + output, input + output..end];
    let (unfinished, touched) = (Vec::new(), Vec::new());
    let mut rank =
        Rank { shape, memory: vec![None; end], buffers, next_round: 0, unfinished, touched };
    rank.write(rank.buffers[0].clone(), (0..input).map(|index| value(shape.rank, index)).collect());
    if input_blocks == 0 && shape.rank == shape.root {
        rank.write(rank.buffers[1].clone(), expected);
    }
    rank
}

/// Finishes one of a rank's receives whose send has been posted.
fn deliver(ranks: &mut [Rank], to: usize) -> bool {
    let is_send = |transfer: &Transfer| matches!(transfer, Transfer::Send(_));
    let matched =
        ranks[to].unfinished.iter().enumerate().find_map(|(receive, (from, transfer))| {
            let send = ranks[*from]
                .unfinished
                .iter()
                .position(|(peer, other)| *peer == to && is_send(other));
            send.filter(|_| !is_send(transfer)).map(|send| (receive, *from, send))
        });
    let Some((receive, from, send)) = matched else { return false };
    assert_ne!(from, to, "a rank sends to itself");
    let (_, Transfer::Send(data)) = ranks[from].unfinished.remove(send) else { unreachable!() };
    let (_, Transfer::Receive { into, with }) = ranks[to].unfinished.remove(receive) else {
        unreachable!()
    };
    let mut values = ranks[from].read(data);
    if let Some(with) = with {
        assert_eq!(with.len(), values.len(), "lengths differ");
        values
            .iter_mut()
            .zip(ranks[to].read(with))
            .for_each(|(sum, own)| *sum = sum.wrapping_add(own));
    }
    ranks[to].write(into, values);
    true
}

/// Runs every rank but `absent` as far as it can, and returns which of them finished.
fn run(choice: Choice, ranks: &mut [Rank], absent: Option<usize>) -> Vec<bool> {
    let mut moved = true;
    while std::mem::take(&mut moved) {
        for index in (0..ranks.len()).filter(|&index| Some(index) != absent) {
            let rank = &mut ranks[index];
            while rank.unfinished.is_empty() && rank.next_round < choice.rounds(&rank.shape) {
                rank.touched.clear();
                choice.round(&rank.shape.clone(), rank.next_round, rank);
                rank.next_round += 1;
                moved = true;
            }
            moved |= deliver(ranks, index);
        }
    }
    ranks
        .iter()
        .map(|rank| rank.unfinished.is_empty() && rank.next_round == choice.rounds(&rank.shape))
        .collect()
}

#[test]
fn every_algorithm_is_right_with_no_buffering() {
    let mut random = fastrand::Rng::with_seed(2);
    for &choice in Choice::ALL {
        for ranks in (1..=19).chain([31, 32, 33]) {
            let beyond_one_slice = if choice == AllreduceRing { 16 * ranks + 9 } else { 37 };
            for elements in [0, 1, ranks + 1, beyond_one_slice] {
                // Out of place, in place, and a mixture.
                for in_place in [0, u64::MAX, random.u64(..)] {
                    let root = random.usize(..ranks);
                    let shape = |rank| {
                        let in_place = in_place >> rank & 1 == 1;
                        Shape {
                            rank,
                            ranks,
                            root,
                            len: 4 * elements,
                            element: 4,
                            segment: 64,
                            in_place,
                        }
                    };
                    let mut job: Vec<_> =
                        (0..ranks).map(|rank| start(choice, shape(rank))).collect();
                    assert!(
                        !run(choice, &mut job, None).contains(&false),
                        "{choice:?} deadlocks: {:?}",
                        shape(0)
                    );
                    for rank in &job {
                        let is_right =
                            rank.read(rank.buffers[1].clone()) == reference(choice, &rank.shape).1;
                        assert!(is_right, "{choice:?} is wrong: {:?}", rank.shape);
                    }
                }
            }
        }
    }
}

#[test]
fn nobody_leaves_a_barrier_while_a_rank_is_missing() {
    for ranks in 2..=19 {
        for absent in 0..ranks {
            let shape = |rank| Shape {
                rank,
                ranks,
                root: 0,
                len: 0,
                element: 1,
                segment: 64,
                in_place: false,
            };
            let mut job: Vec<_> =
                (0..ranks).map(|rank| start(BarrierDissemination, shape(rank))).collect();
            assert!(!run(BarrierDissemination, &mut job, Some(absent)).contains(&true));
        }
    }
}
