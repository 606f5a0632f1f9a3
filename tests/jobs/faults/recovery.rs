//! Aborting, agreeing and shrinking.

use std::time::Duration;

use weftlink::{Any, Error, PeerName};

use super::{assert_consists_of, assert_lost, kill_at_the_start};
use crate::harness::{Fabric, Job, exit_rank, make_progress_until, side_channel};

#[test]
fn an_abort_ends_every_wait_of_its_communicator_and_of_no_other() {
    for size in [3, 6] {
        Job::new(size, Fabric::any()).run(|world| {
            let other = world.duplicate().unwrap();
            let result = match world.rank() {
                0 => {
                    (1..size)
                        .for_each(|rank| make_progress_until(&other, &format!("waiting {rank}")));
                    world.abort("its input is damaged").and_then(|()| world.barrier())
                }
                rank => {
                    let request = world.start_send(vec![0u8; 1 << 20], size - rank, 7);
                    side_channel::announce(&format!("waiting {rank}"));
                    let result = match rank % 3 {
                        0 => world.barrier(),
                        1 => world.recv(&mut [0u8], Any, 0).map(drop),
                        _ => world.probe(1, 0).map(drop),
                    };
                    assert_fails!(request.wait().0, Error::Abandoned { .. }, "damaged");
                    result
                }
            };
            assert_fails!(
                result,
                Error::Abandoned { peer: PeerName::Rank(0), .. },
                "its input is damaged"
            );
            assert_fails!(world.send(&[0u8], 0, 0), Error::Abandoned { .. });
            let everyone = Vec::from_iter(0..size);
            assert_consists_of(&other, &everyone);
            assert_consists_of(&world.shrink().unwrap(), &everyone);
        });
    }
}

#[test]
fn all_agree_on_the_flags_and_on_who_is_lost() {
    Job::new(3, Fabric::any()).killing(Some(0)).run(|world| {
        for round in 0..5 {
            let agreement = world.agree(!(round << (4 * world.rank()))).unwrap();
            assert_eq!((agreement.flags, agreement.lost), (!(round * 0x111), vec![]));
        }
        let result =
            if world.rank() == 1 { world.shrink().map(drop) } else { world.agree(0).map(drop) };
        assert_fails!(result, Error::Mismatch(_), "agree", "shrink");
        crate::harness::meet_making_progress(&world, "agreed");
        kill_at_the_start(&world, 0);
        let agreement = world.agree(0b100 | world.rank() as u64).unwrap();
        assert_eq!((agreement.flags, agreement.lost), (0b100, vec![0]));
    });
}

#[test]
fn a_rank_that_dies_while_the_others_shrink_is_left_out_too() {
    // The first of them leads the agreement.
    for second in [0, 2] {
        Job::new(5, Fabric::any()).killing(Some(4)).run(|world| {
            kill_at_the_start(&world, 4);
            assert_lost(world.barrier(), 4);
            let survivors = Vec::from_iter((0..4).filter(|&rank| rank != second));
            if world.rank() == second {
                assert_fails!(
                    world.with_timeout(Duration::from_millis(30)).shrink(),
                    Error::Timeout { .. }
                );
                exit_rank();
            } else if world.rank() == 3 {
                side_channel::wait_for_exit(second);
            }
            let mut shrunk = world.shrink().unwrap();
            // It has voted, and the leader may have decided before the fabric told of its end.
            if shrunk.size() > survivors.len() {
                assert_fails!(shrunk.barrier(), Error::PeerLost { .. }, format!("rank {second}"));
                shrunk = shrunk.shrink().unwrap();
            }
            assert_consists_of(&shrunk, &survivors);
        });
    }
}

#[test]
fn an_agreement_that_has_timed_out_names_the_rank_and_can_be_waited_for_again() {
    Job::new(3, Fabric::any()).run(|world| {
        if world.rank() == 2 {
            make_progress_until(&world, "timed out");
        } else if world.rank() == 0 {
            let result = world.with_timeout(Duration::from_millis(50)).agree(0b01);
            assert_fails!(result, Error::Timeout { .. }, "rank 2 to agree");
            side_channel::announce("timed out");
        }
        assert_eq!(world.agree(0b11).unwrap().flags, 0b01);
        assert_eq!(world.agree(0b11).unwrap().flags, 0b11);
    });
}

/// They would hold the credit for ever.
#[test]
fn the_messages_that_an_abort_strands_are_dropped() {
    Job::new(2, Fabric::any()).run(|world| {
        let doomed = world.duplicate().unwrap();
        if world.rank() == 0 {
            (0..20).for_each(|_| doomed.send(&[0u8; 50_000], 1, 0).unwrap());
        }
        world.barrier().unwrap();
        assert_eq!(world.counters(0).unwrap().unmatched_messages >= 20, world.rank() == 1);
        world.barrier().unwrap();
        doomed.abort("enough").unwrap();
        assert!(world.counters(0).unwrap().unmatched_messages < 2);
    });
}
