//! Resharding.

mod bad_input;
mod reference;

use weftlink::reshard::{Layout, Mesh, Placement};
use weftlink::{Communicator, Element, Error, Op, bf16};

use self::reference::{Spread, convert};
use crate::harness::{Fabric, Job, is_long_run, meet_making_progress};

const SUM: Placement = Placement::Partial(Op::Sum);
const PLACEMENTS: [Placement; 6] = [
    Placement::Split(0),
    Placement::Split(1),
    Placement::Broadcast,
    SUM,
    Placement::Partial(Op::Min),
    Placement::Partial(Op::Max),
];

fn line(ranks: impl IntoIterator<Item = usize>, placement: Placement) -> Layout {
    Layout::new(&Mesh::line(ranks), [placement])
}

/// On meshes of one axis and of two.
fn all_layouts() -> Vec<Vec<Placement>> {
    let pairs = PLACEMENTS.into_iter().flat_map(|outer| PLACEMENTS.map(|inner| vec![outer, inner]));
    PLACEMENTS.map(|only| vec![only]).into_iter().chain(pairs).collect()
}

/// Every `stride`th case of all pairs of layouts, with the same, overlapping and disjoint ranks.
/// Each mesh has four, so the job needs eight for the last kind.
fn convert_pairs(
    world: &Communicator,
    stride: usize,
    shapes: fn(&mut fastrand::Rng) -> Vec<usize>,
) {
    let (layouts, spare) = (all_layouts(), world.size() - 4);
    let pairs = layouts.iter().flat_map(|from| layouts.iter().map(move |to| [from, to]));
    let cases = pairs.flat_map(|pair| [0, spare / 2, spare].map(|shift| (pair, shift)));
    for (seed, (pair, shift)) in (0..).zip(cases).step_by(stride) {
        let random = &mut fastrand::Rng::with_seed(seed);
        let [from, to] = [(pair[0], 0), (pair[1], shift)].map(|(placements, first)| {
            let size = if placements.len() == 1 { random.usize(3..=4) } else { 2 };
            let mut ranks = Vec::from_iter(first..first + size.pow(placements.len() as u32));
            if random.bool() {
                random.shuffle(&mut ranks);
            }
            let axes = placements.iter().map(|&placement| (size, placement)).collect();
            Spread { axes, ranks, is_chunked: random.bool() }
        });
        convert(world, &shapes(random), [&from, &to], seed);
    }
}

fn small_shape(random: &mut fastrand::Rng) -> Vec<usize> {
    (0..random.usize(2..=3)).map(|_| random.usize(1..=7) * usize::from(random.u8(..) > 4)).collect()
}

#[test]
fn every_pair_of_layouts_keeps_the_tensor() {
    // The strides share no factor with the numbers of layouts and overlaps.
    let strides = if is_long_run() { [1; 3] } else { [11, 53, 101] };
    for (fabric, stride) in [Fabric::Shm, Fabric::Tcp, Fabric::ChaosShm(3)].into_iter().zip(strides)
    {
        Job::new(8, fabric).run(|world| convert_pairs(&world, stride, small_shape));
    }
}

#[test]
fn a_tensor_of_many_pieces_does_too() {
    use Placement::{Broadcast, Split};
    let shape = |random: &mut fastrand::Rng| vec![random.usize(300..400), random.usize(300..400)];
    for fabric in [Fabric::Tcp, Fabric::Shm] {
        Job::new(3, fabric).run(|world| {
            let spread = |placement| Spread {
                axes: vec![(3, placement)],
                ranks: vec![0, 1, 2],
                is_chunked: false,
            };
            for (seed, pair) in
                (0..).zip([[SUM, Split(1)], [SUM, Broadcast], [Split(1), Broadcast]])
            {
                let shape = shape(&mut fastrand::Rng::with_seed(seed));
                convert(&world, &shape, pair.map(spread).each_ref(), seed);
            }
        });
        if is_long_run() {
            Job::new(5, fabric).run(|world| convert_pairs(&world, 53, shape));
        }
    }
}

#[test]
fn partial_to_broadcast_from_eight_ranks_to_eight_others_sends_fifteen_tensors() {
    Job::new(16, Fabric::Shm).run(|world| {
        let (from, to) = (line(0..8, SUM), line(8..16, Placement::Broadcast));
        let sent = || (0..16).map(|rank| world.counters(rank).unwrap().bytes_sent).sum::<u64>();
        for len in [1, 300_001] {
            let (input, mut output) = (vec![world.rank() as f32; len], vec![f32::NAN; len]);
            let before = sent();
            world.reshard(&[len], &from, &to, (&input, &mut output)).unwrap();
            let mut all_sent = [sent() - before];
            world.allreduce_in_place(&mut all_sent, Op::Sum).unwrap();
            assert_eq!(all_sent, [15 * 4 * len as u64]);
            assert!(output.iter().all(|&it| if world.rank() < 8 {
                it.is_nan()
            } else {
                it == 28.0
            }));
        }
    });
}

#[test]
fn empty_terms_hold_the_identity_of_every_type() {
    fn check<T: Element + PartialEq + std::fmt::Debug>(world: &Communicator, values: [T; 4]) {
        let [value, identities @ ..] = values;
        for (op, identity) in [Op::Sum, Op::Min, Op::Max].into_iter().zip(identities) {
            let (from, to) = (line([1], Placement::Broadcast), line(0..2, Placement::Partial(op)));
            let mut output = [value];
            world.reshard(&[], &from, &to, (&[value], &mut output)).unwrap();
            assert_eq!(output, [[identity, value][world.rank()]]);
        }
    }
    Job::new(2, Fabric::Tcp).run(|world| {
        check(&world, [5, 0, i8::MAX, i8::MIN]);
        check(&world, [5, 0, u32::MAX, 0]);
        check(&world, [5.0, 0.0, f64::INFINITY, f64::NEG_INFINITY]);
        check(&world, [bf16::ONE, bf16::ZERO, bf16::INFINITY, bf16::NEG_INFINITY]);
    });
}

#[test]
fn conversions_run_beside_each_other_and_beside_collectives() {
    for fabric in [Fabric::Shm, Fabric::Tcp] {
        Job::new(3, fabric).run(|world| {
            let (from, to) = (line(0..3, SUM), line(0..3, Placement::Split(1)));
            // More than a communicator remembers, so that the first are compared again.
            let rows = Vec::from_iter((1..=270).chain(1..=5).chain(265..=270));
            let start = |&rows: &usize| {
                let buffers = (vec![rows as u32; rows * 6], vec![0u32; rows * 2]);
                world.start_reshard(&[rows, 6], &from, &to, buffers)
            };
            let requests = Vec::from_iter(rows.iter().map(start));
            world.barrier().unwrap();
            for (request, rows) in requests.into_iter().zip(rows).rev() {
                let (result, (_, output)) = request.wait();
                assert!(result.is_ok() && output.iter().all(|&it| it == 3 * rows as u32));
            }
        });
    }
}

#[test]
fn a_rank_with_no_part_in_a_known_conversion_holds_nobody_up() {
    Job::new(3, Fabric::Shm).run(|world| {
        let (from, to) = (line([0], Placement::Broadcast), line([1], Placement::Broadcast));
        let convert = || world.reshard(&[1], &from, &to, (&[7u8], &mut [0u8])).unwrap();
        convert();
        match world.rank() {
            2 => drop(world.recv(&mut [0u8; 0], 1, 0).unwrap()),
            _ => convert(),
        }
        match world.rank() {
            1 => world.send(&[0u8; 0], 2, 0).unwrap(),
            2 => convert(),
            _ => {}
        }
        world.barrier().unwrap();
    });
}

#[test]
fn a_source_that_dies_is_named() {
    for fabric in [Fabric::Shm, Fabric::Tcp] {
        Job::new(3, fabric).killing(Some(1)).run(|world| {
            let (from, to) = (line(0..2, SUM), line([0, 2], Placement::Broadcast));
            let (input, mut output) = (vec![1u8; 1 << 20], vec![0u8; 1 << 20]);
            let mut convert = || world.reshard(&[1 << 20], &from, &to, (&input, &mut output));
            convert().unwrap();
            meet_making_progress(&world, "converted");
            if world.rank() == 1 {
                // SAFETY: it has no precondition.
                unsafe { libc::raise(libc::SIGKILL) };
            }
            assert_fails!(convert(), Error::PeerLost { .. }, "rank 1");
        });
    }
}
