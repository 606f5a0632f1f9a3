use fastrand::Rng;

use super::machine::Step;
use super::{Case, verify};
use crate::algorithms::{self, Named};
use crate::plan::{Algorithm, Buffer, Cut, Shape, Span, Steps};
use crate::{Hosts, Kind};

const ELEMENT: usize = 3;

pub(super) fn is_long_run() -> bool {
    std::env::var_os("WEFTLINK_TEST_LONG").is_some_and(|value| !value.is_empty() && value != "0")
}

/// Consecutive ranks on hosts of one size, or ranks dealt out in turn, or placed anyhow.
fn hosts(algorithm: &dyn Algorithm, ranks: usize, random: &mut Rng) -> Hosts {
    let divisors = Vec::from_iter((2..ranks).filter(|&size| ranks.is_multiple_of(size)));
    loop {
        let size = random.choice(divisors.iter().copied()).unwrap_or([1, ranks][random.usize(..2)]);
        let count = random.usize(1..=ranks);
        let hosts = match random.u8(..3) {
            0 => Hosts::new((0..ranks).map(|rank| rank / size)),
            1 => Hosts::new((0..ranks).map(|rank| rank % size)),
            _ => Hosts::new((0..ranks).map(|_| random.usize(..count))),
        };
        if algorithm.suits(&hosts) {
            return hosts;
        }
    }
}

#[derive(Clone, Copy)]
enum Length {
    Empty,
    One,
    /// More than one slice, and a part for every rank.
    Long,
    WholeSlices,
}

fn case(kind: Kind, named: &Named, ranks: usize, length: Length, random: &mut Rng) -> Case {
    let hosts = hosts(named.algorithm, ranks, random);
    let has_blocks = kind.blocks_in_size(2) == 2;
    // Every rank keeps a cell for each element, so on many ranks a segment is short.
    let segment =
        ELEMENT * if ranks > 64 { 1 } else { random.usize(1..if has_blocks { 4 } else { 20 }) };
    let slice = Cut::new(named.algorithm, &hosts, ELEMENT, segment).slice / ELEMENT;
    let slice = if slice > 1 << 30 { 2 * segment / ELEMENT } else { slice };
    let count = match length {
        _ if kind == Kind::Barrier => 0,
        Length::Empty => 0,
        Length::One => 1,
        Length::Long => slice + random.usize(1..=slice.min(ranks + 2)),
        Length::WholeSlices => 2 * slice,
    };
    let share = [0.0, 1.0, 0.5][random.usize(..3)];
    Case {
        kind,
        hosts,
        root: if kind.has_root() { random.usize(..ranks) } else { 0 },
        count,
        element: ELEMENT,
        segment,
        in_place: (0..ranks).map(|_| random.f32() < share).collect(),
        seed: random.u64(..),
    }
}

fn verify_all(ranks: usize, lengths: &[Length]) {
    let mut random = Rng::with_seed(ranks as u64);
    for &kind in Kind::ALL {
        for named in algorithms::of(kind) {
            for &length in lengths {
                let case = case(kind, named, ranks, length, &mut random);
                if let Err(fault) = verify(named.algorithm, &case) {
                    panic!("{kind} by {} on {ranks} ranks: {fault}\n{case:?}", named.name);
                }
            }
        }
    }
}

#[test]
fn every_algorithm_on_1_to_64_ranks() {
    let all = [Length::Empty, Length::One, Length::Long, Length::WholeSlices];
    for ranks in 1..=64 {
        match (ranks, is_long_run()) {
            (..=12, _) => verify_all(ranks, &all.repeat(4)),
            (_, true) => verify_all(ranks, &all.repeat(2)),
            (_, false) => verify_all(ranks, &[Length::Long]),
        }
    }
}

#[test]
fn every_algorithm_on_sampled_sizes_up_to_1025() {
    let sizes: &[usize] = if is_long_run() {
        &[65, 96, 127, 128, 251, 257, 509, 1000, 1021, 1024, 1025]
    } else {
        &[67]
    };
    sizes.iter().for_each(|&ranks| verify_all(ranks, &[Length::Long]));
}

#[test]
fn no_algorithm_needs_over_4_mib_of_scratch_memory() {
    for ranks in [1, 2, 3, 8, 9, 64, 1025, 65536] {
        let hosts = Hosts::new((0..ranks).map(|rank| rank / 4));
        for (kind, named) in
            Kind::ALL.iter().flat_map(|&kind| algorithms::of(kind).iter().map(move |it| (kind, it)))
        {
            let cut = Cut::new(named.algorithm, &hosts, 8, 1 << 20);
            let bytes = named.algorithm.scratch_bytes(&Shape::first(&hosts, 0, 1 << 40, cut));
            assert!(bytes <= 4 << 20, "{kind} by {} on {ranks} ranks needs {bytes}", named.name);
        }
    }
}

/// Changes the steps that a rank has in a round.
type Sabotage<'a> = &'a (dyn Fn(usize, usize, &mut Vec<Step>) + Sync);

struct Broken<'a> {
    sound: &'static dyn Algorithm,
    sabotage: Sabotage<'a>,
    claims_order: bool,
}

impl Algorithm for Broken<'_> {
    fn slice(&self, shape: &Shape<'_>) -> usize {
        self.sound.slice(shape)
    }

    fn rounds(&self, shape: &Shape<'_>) -> usize {
        self.sound.rounds(shape)
    }

    fn round(&self, shape: &Shape<'_>, round: usize, steps: &mut dyn Steps) {
        let mut named = Vec::new();
        self.sound.round(shape, round, &mut named);
        (self.sabotage)(shape.rank, round, &mut named);
        named.into_iter().for_each(|step| step.replay(steps));
    }

    fn scratch_bytes(&self, shape: &Shape<'_>) -> usize {
        self.sound.scratch_bytes(shape)
    }

    fn is_ordered(&self) -> bool {
        self.claims_order
    }
}

fn plain_case(kind: Kind, ranks: usize) -> Case {
    let (hosts, in_place) = (Hosts::new((0..ranks).map(|rank| rank / 2)), vec![false; ranks]);
    let count = if kind == Kind::Barrier { 0 } else { 16 };
    Case { kind, hosts, root: 0, count, element: ELEMENT, segment: 16 * ELEMENT, in_place, seed: 0 }
}

#[track_caller]
fn assert_caught(kind: Kind, name: &str, fault: &str, sabotage: Sabotage<'_>) {
    let sound = algorithms::of(kind).iter().find(|named| named.name == name).unwrap().algorithm;
    let broken = Broken { sound, sabotage, claims_order: fault.contains("out of order") };
    assert_eq!(verify(sound, &plain_case(kind, 4)), Ok(()));
    let found = verify(&broken, &plain_case(kind, 4)).unwrap_err();
    assert!(found.contains(fault), "{found}");
}

/// Changes each step of rank 1 in one round.
fn edit(
    when: usize,
    change: impl Fn(&mut Step) + Sync,
) -> impl Fn(usize, usize, &mut Vec<Step>) + Sync {
    move |rank, round, steps| {
        steps.iter_mut().filter(|_| (rank, round) == (1, when)).for_each(&change)
    }
}

fn edit_sent(when: usize, change: fn(&mut Span)) -> impl Fn(usize, usize, &mut Vec<Step>) + Sync {
    edit(when, move |step| {
        if let Step::Send { data, .. } = step {
            change(data);
        }
    })
}

#[test]
fn each_kind_of_fault_is_caught_and_named() {
    use Kind::*;
    let whole = |buffer: Buffer| buffer.span(0, 16 * ELEMENT);
    let append = |when, step| {
        move |rank, round, steps: &mut Vec<Step>| {
            steps.extend(((rank, round) == (1, when)).then_some(step))
        }
    };
    assert_caught(Allreduce, "ring", "another length", &edit_sent(1, |data| data.len -= ELEMENT));
    assert_caught(Allreduce, "ring", "cuts an element", &edit_sent(1, |data| data.offset += 1));
    assert_caught(Allreduce, "ring", "out of bounds", &edit_sent(1, |data| data.offset += 300));
    assert_caught(
        Allreduce,
        "ring",
        "not been written",
        &edit_sent(0, |data| data.buffer = Buffer::Output),
    );
    assert_caught(
        Allreduce,
        "ring",
        "combines elements",
        &edit_sent(0, |data| data.offset += ELEMENT),
    );
    assert_caught(Allreduce, "ring", "out of order", &|_, _, _| {});
    assert_caught(Alltoall, "pairwise", "holds another", &edit_sent(0, |data| data.offset = 0));
    assert_caught(
        Allreduce,
        "ring",
        "lacks the contribution",
        &edit_sent(1, |data| data.buffer = Buffer::Input),
    );

    let (input, output, scratch) =
        (whole(Buffer::Input), whole(Buffer::Output), whole(Buffer::Scratch));
    let twice = Step::Reduce { into: scratch, left: scratch, right: input };
    assert_caught(Allreduce, "doubling", "twice", &|rank, round, steps| {
        steps.splice(..0, ((rank, round) == (1, 1)).then_some(twice));
    });
    assert_caught(Allreduce, "doubling", "races", &append(1, twice));
    assert_caught(
        Allreduce,
        "doubling",
        "writes the input",
        &append(0, Step::Copy { from: output, into: input }),
    );
    assert_caught(Allgather, "ring", "never written", &|_, _, steps| {
        steps.retain(|step| !matches!(step, Step::Copy { .. }));
    });
    // Every rank sends a round before it receives, which works only as long as messages are buffered.
    assert_caught(Barrier, "dissemination", "deadlock", &|rank, round, steps| {
        let (nothing, other) = (Buffer::Output.span(0, 0), rank ^ 1);
        let send_then_receive = [
            Step::Send { to: other, data: nothing },
            Step::Receive { from: other, into: nothing, with: None },
        ];
        *steps = vec![send_then_receive[round]];
    });
    assert_caught(Barrier, "dissemination", "leaves the barrier", &|_, round, steps| {
        steps.retain(|_| round == 0)
    });
    // Each rank adds the others' vectors in turn, so all are right but no two round alike.
    assert_caught(Allreduce, "pairwise", "different orders", &|rank, round, steps| {
        let with = Some(if round == 0 { input } else { output });
        let (to, from) = ((rank + round + 1) % 4, (rank + 7 - round) % 4);
        *steps = vec![Step::Send { to, data: input }, Step::Receive { from, into: output, with }];
        steps.retain(|_| round < 3);
    });
}

#[test]
fn no_message_of_any_algorithm_can_be_left_out_or_misdirected() {
    for &kind in Kind::ALL {
        for named in algorithms::of(kind) {
            let (case, sound) = (plain_case(kind, 6), named.algorithm);
            let cut = Cut::new(sound, &case.hosts, ELEMENT, case.segment);
            let rounds = sound.rounds(&Shape::first(&case.hosts, 0, case.count * ELEMENT, cut));
            let mut caught = 0;
            for (rank, round, misdirects) in
                (0..6).flat_map(|rank| (0..rounds).map(move |it| (rank, it, it % 2 == 0)))
            {
                let was_changed = std::sync::atomic::AtomicBool::new(false);
                let sabotage = |at, now, steps: &mut Vec<Step>| {
                    let send = steps.iter().position(|step| matches!(step, Step::Send { .. }));
                    let Some(index) = send.filter(|_| (at, now) == (rank, round)) else { return };
                    match &mut steps[index] {
                        Step::Send { to, .. } if misdirects => *to = (*to + 1) % 6,
                        _ => drop(steps.remove(index)),
                    }
                    was_changed.store(true, std::sync::atomic::Ordering::Relaxed);
                };
                let found =
                    verify(&Broken { sound, sabotage: &sabotage, claims_order: false }, &case);
                assert_eq!(found.is_err(), was_changed.into_inner(), "{kind} by {}", named.name);
                caught += usize::from(found.is_err());
            }
            assert!(caught > 0, "{kind} by {}", named.name);
        }
    }
}
