//! Bad arguments and settings, which are refused before any byte moves.

use weftlink::{Blocks, Collective, Error, Located, Op};

use crate::harness::{Fabric, Job};

#[test]
fn counts_and_displacements_that_overflow_or_overlap() {
    const HUGE: usize = usize::MAX / 2;
    assert_fails!(Blocks::packed(&[1, HUGE, 1]), Error::Length(_), "rank 1", "overflows");
    assert_fails!(Blocks::packed(&[usize::MAX, 2]), Error::Length(_), "rank 0", "overflows");
    assert_fails!(Blocks::at(&[1, 2], &[0, usize::MAX]), Error::Length(_), "rank 1", "overflows");
    assert_fails!(Blocks::at(&[4, 1, 2], &[6, 0, 5]), Error::Length(_), "ranks 2 and 0 overlap");
    assert_fails!(Blocks::at(&[1, 1], &[3, 3]), Error::Length(_), "overlap");
    assert_fails!(Blocks::at(&[1, 1], &[0]), Error::Length(_), "2 counts", "1 displacements");
    assert_eq!(Blocks::at(&[2, 0, 0, 1], &[1, 2, usize::MAX, 0]).unwrap().extent(), 3);
}

/// Only rank 0 makes the mistakes, so a refused call that counted would put it out of step.
#[test]
fn arguments_that_do_not_suit_the_call() {
    Job::new(3, Fabric::any()).run(|world| {
        let (input, mut output) = ([1u32; 6], [7u32; 6]);
        let blocks = |counts: &[usize]| Blocks::packed(counts).unwrap();
        let (even, uneven) = (blocks(&[2, 2, 2]), blocks(&[1, 2, 3]));
        let huge = blocks(&[6, usize::MAX / 4, 0]);
        let lengths = [
            (Collective::gather_varying(&blocks(&[6, 0]), 0), "2 blocks, but there are 3 ranks"),
            (
                Collective::gather_varying(&blocks(&[6, 1, 0]), 0),
                "6 elements, but its blocks need 7",
            ),
            (Collective::allgather_varying(&huge), "its blocks need"),
            (Collective::allgather_varying(&uneven), "whose count is 1"),
            (Collective::scatter_varying(&even, 0), "whose count is 2"),
            (Collective::reduce_scatter_varying(Op::Sum, &uneven), "whose count is 1"),
            (Collective::alltoall_varying(&even, &uneven), "own block"),
            (Collective::gather(0), "needs 18"),
            (Collective::scatter(0), "needs 18"),
            (Collective::broadcast(0), "one buffer"),
        ];
        if world.rank() == 0 {
            for (collective, cause) in &lengths {
                assert_fails!(
                    world.run(collective, (&input, &mut output)),
                    Error::Length(_),
                    *cause
                );
                let (result, _) = world.start(collective, (input.to_vec(), output.to_vec())).wait();
                assert_fails!(result, Error::Length(_), *cause);
                let persistent = world.persistent(collective, (input.to_vec(), output.to_vec()));
                assert_fails!(persistent, Error::Length(_), *cause);
            }
            let lopsided = Collective::alltoall_varying(&blocks(&[2, 1, 3]), &even);
            assert_fails!(world.run(&lopsided, &mut output), Error::Length(_), "same blocks");
            assert_fails!(
                world.scan(&input[1..], &mut output, Op::Sum),
                Error::Length(_),
                "5",
                "6"
            );

            for root in [3, 1 << 13, usize::MAX] {
                for collective in [
                    Collective::broadcast(root),
                    Collective::reduce(Op::Sum, root),
                    Collective::gather(root),
                    Collective::scatter(root),
                    Collective::gather_varying(&even, root),
                    Collective::scatter_varying(&even, root),
                ] {
                    let result = world.run(&collective, &mut output);
                    assert_fails!(result, Error::RankOutOfRange { size: 3, .. }, root.to_string());
                }
            }

            let unsuited = [
                (world.allreduce_in_place(&mut output, Op::MinLocation), "use Located"),
                (world.allreduce_in_place(&mut [1.0f32], Op::LogicalOr), "use an integer"),
                (
                    world.allreduce_in_place(&mut [Located::<f32>::default()], Op::Average),
                    "Located<f32>",
                ),
                (world.run(&Collective::scan(Op::Sum).accumulate_in_f32(), &mut output), "not u32"),
            ];
            unsuited
                .into_iter()
                .for_each(|(result, cause)| assert_fails!(result, Error::UnsupportedOp(_), cause));
        }
        assert_eq!(output, [7; 6]);
        world.allreduce(&input, &mut output, Op::Sum).unwrap();
        assert_eq!(output, [3; 6]);
    });
}

#[test]
fn the_setting_overrides_the_choice_and_must_be_the_same_everywhere() {
    const NAME: &str = "WEFTLINK_ALGORITHMS";
    Job::new(3, Fabric::any()).run_unstarted(|_, builder| {
        let unknown = builder.clone().setting(NAME, "allreduce:rign").init();
        assert_fails!(unknown, Error::Setting(_), NAME, "rign", "doubling, ring");
        let world = builder.setting(NAME, " Allreduce : Double_Tree : 1k-2KiB ").init().unwrap();
        let sum = Collective::allreduce(Op::Sum);
        let is_used = |len| world.algorithm(&sum, &mut vec![0u8; len]).unwrap() == "double-tree";
        assert_eq!([1023, 1024, 2048, 2049].map(is_used), [false, true, true, false]);
    });
    Job::new(3, Fabric::any()).run_unstarted(|rank, builder| {
        let result = builder.setting("WEFTLINK_REPRODUCIBLE", u8::from(rank == 2)).init();
        assert_fails!(result, Error::Mismatch(_), "rank 2", "WEFTLINK_REPRODUCIBLE");
    });
}
