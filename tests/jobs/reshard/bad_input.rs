//! Arguments that make no sense, and ranks that disagree.

use weftlink::reshard::{Layout, Mesh, Placement};
use weftlink::{Communicator, Error, Located, Op, Result};

use super::{SUM, line};
use crate::harness::{Fabric, Job};

const RANKS: usize = 3;

#[derive(Clone)]
struct Call {
    shape: Vec<usize>,
    from: Layout,
    to: Layout,
    /// Added to the output's length.
    excess: usize,
}

impl Call {
    fn new(from: Placement, to: Placement) -> Self {
        Self { shape: vec![6, 6], from: line(0..RANKS, from), to: line(0..RANKS, to), excess: 0 }
    }

    fn changed(&self, change: fn(&mut Self)) -> Self {
        let mut call = self.clone();
        change(&mut call);
        call
    }

    fn make(&self, world: &Communicator) -> Result<()> {
        let len = |layout: &Layout| layout.shard_len(&self.shape, world.rank()).unwrap_or(0);
        let (input, mut output) =
            (vec![1i32; len(&self.from)], vec![-1; len(&self.to) + self.excess]);
        world.reshard(&self.shape, &self.from, &self.to, (&input, &mut output))
    }
}

type Change = fn(&mut Call);

/// What the rank at fault is told, and what the others are.
const FLAWS: [(Change, &str, &str); 9] = [
    (|it| it.from = line([0, 2, 2], SUM), "rank 2 is listed twice in the source", "listed twice"),
    (|it| it.to = line([0, 3], SUM), "rank 3 is out of range", "a rank out of range"),
    (|it| it.to = line([], SUM), "the destination mesh is empty", "do not fill"),
    (|it| it.to = Layout::new(&Mesh::new([2, 2], 0..3), [SUM; 2]), "needs 4 ranks", "do not fill"),
    (|it| it.to = Layout::new(it.to.mesh(), [SUM; 2]), "1 axes, but has 2", "a layout that"),
    (|it| it.to = line([0], Placement::Split(2)), "splits dimension 2", "a layout that"),
    (|it| it.to = line([0], Placement::Partial(Op::Product)), "use sum, min", "a layout that"),
    (|it| it.shape = vec![1 << 40; 2], "larger than any memory", "a shape that is too large"),
    (|it| it.excess = 1, "output has 37 elements, but this rank's shard has 36", "buffers"),
];

const DIFFERENCES: [(Change, &str); 5] = [
    (|it| it.shape = vec![4, 9], "shape"),
    (|it| it.from = line([1, 0, 2], it.from.placements()[0]), "source mesh"),
    (|it| it.from = line(0..RANKS, Placement::Split(1)), "source layout"),
    (|it| it.to = line([0], it.to.placements()[0]), "destination mesh"),
    (|it| it.to = it.to.clone().chunked(), "destination layout"),
];

#[test]
fn a_mistake_that_every_rank_makes_is_named_and_does_no_harm() {
    Job::new(RANKS, Fabric::Tcp).run(|world| {
        let good = Call::new(SUM, Placement::Broadcast);
        for (change, words, _) in FLAWS {
            let error = good.changed(change).make(&world).unwrap_err();
            assert!(error.to_string().contains(words), "{error}");
            good.make(&world).unwrap();
        }
        let (shape, layout) = ([1], &good.from);
        let in_place = world.reshard(&shape, layout, layout, &mut [0u8]);
        assert_fails!(in_place, Error::Length(_), "an input and an output");
        let located = [Located { value: 1i32, location: 0 }];
        let partial = world.reshard(&shape, layout, layout, (&located, &mut located.clone()));
        assert_fails!(partial, Error::Argument(_), "is partial");
        world.barrier().unwrap();
    });
}

#[test]
fn one_ranks_mistake_is_named_on_every_rank() {
    for fabric in [Fabric::Shm, Fabric::Tcp] {
        Job::new(RANKS, fabric).run(|job| {
            let good = Call::new(SUM, Placement::Broadcast);
            for (index, (change, own_words, words)) in FLAWS.into_iter().enumerate() {
                let world = job.duplicate().unwrap();
                if index % 2 == 0 {
                    good.make(&world).unwrap();
                }
                job.barrier().unwrap();
                if world.rank() == index % RANKS {
                    let error = good.changed(change).make(&world).unwrap_err();
                    assert!(error.to_string().contains(own_words), "{error}");
                } else {
                    let culprit = format!("rank {} called reshard with", index % RANKS);
                    assert_fails!(good.make(&world), Error::Mismatch(_), culprit, words);
                }
            }
            job.barrier().unwrap();
        });
    }
}

#[test]
fn ranks_that_disagree_are_told_on_what_even_if_no_data_would_move() {
    for fabric in [Fabric::Shm, Fabric::Tcp] {
        Job::new(RANKS, fabric).run(|job| {
            let local = Call::new(Placement::Broadcast, Placement::Split(0));
            for (change, field) in DIFFERENCES {
                let call = if job.rank() == 1 { local.changed(change) } else { local.clone() };
                let words = format!("called reshard with another {field}");
                let result = call.make(&job.duplicate().unwrap());
                assert_fails!(result, Error::Mismatch(_), "rank 1 called", "i32 from", words);
            }
            let world = job.duplicate().unwrap();
            let result = if job.rank() == 1 { world.barrier() } else { local.make(&world) };
            assert_fails!(result, Error::Mismatch(_), "rank 1 called barrier", "called reshard");
            job.barrier().unwrap();
        });
    }
}

#[test]
fn ranks_that_swap_two_known_conversions_are_shown_both() {
    Job::new(RANKS, Fabric::Shm).run(|world| {
        let calls = [SUM, Placement::Split(0)].map(|from| Call::new(from, Placement::Broadcast));
        calls.iter().for_each(|call| call.make(&world).unwrap());
        crate::harness::meet_making_progress(&world, "known");
        let result = calls[usize::from(world.rank() == 2)].make(&world);
        assert_fails!(result, Error::Mismatch(_), "from P(sum) on ranks 0-2 to B", "from S0 on");
    });
}
