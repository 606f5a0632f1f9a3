//! Making communicators from others.

use weftlink::{Any, Communicator, Error, Op, Tuning};

use crate::harness::{Fabric, Job, scaled, side_channel};

/// The job's ranks that a communicator has, in its order.
fn members(world: &Communicator, part: &Communicator) -> Vec<usize> {
    let mut ranks = vec![0; part.size()];
    part.allgather(&[world.rank()], &mut ranks).unwrap();
    assert_eq!(ranks[part.rank()], world.rank());
    ranks
}

#[test]
fn a_duplicate_keeps_its_messages_apart_and_outlives_its_parent() {
    Job::new(2, Fabric::any()).run(|world| {
        let (twin, other) = (world.duplicate().unwrap(), 1 - world.rank());
        world.send(&[1u8], other, 0).unwrap();
        twin.send(&[2u8], other, 0).unwrap();
        let mut got = [[0u8]; 2];
        twin.recv(&mut got[0], Any, Any).unwrap();
        world.recv(&mut got[1], Any, Any).unwrap();
        assert_eq!(got, [[2], [1]]);
        drop(world);
        for _ in 0..scaled(2000, 20) {
            twin.duplicate().unwrap().barrier().unwrap();
        }
    });
}

#[test]
fn a_split_goes_by_colour_then_key_then_rank() {
    Job::new(7, Fabric::Mixed).run(|world| {
        let rank = world.rank();
        let colour = [Some(u64::MAX), Some(0), None][rank % 3];
        let part = world.split(colour, if rank == 6 { i64::MIN } else { 5 }).unwrap();
        let expected: [Option<&[usize]>; 3] = [Some(&[6, 0, 3]), Some(&[1, 4]), None];
        assert_eq!(part.as_ref().map(|part| members(&world, part)).as_deref(), expected[rank % 3]);

        let Some(part) = part else { return };
        let (next, before) =
            ((part.rank() + 1) % part.size(), (part.rank() + part.size() - 1) % part.size());
        let sent = part.start_send(vec![rank], next, 0);
        assert_eq!(part.recv(&mut [0usize], Any, 0).unwrap().source, before);
        sent.wait().0.unwrap();
        let reversed = part.split(Some(1), -(part.rank() as i64)).unwrap().unwrap();
        assert_eq!(reversed.rank(), part.size() - 1 - part.rank());
        let window = reversed.window(8).unwrap();
        window.fetch_add(1, 0, 0).unwrap();
        reversed.barrier().unwrap();
        assert_eq!(window.fetch_add(0, 0, 0).unwrap(), part.size() as u64);
        reversed.barrier().unwrap();
    });
}

#[test]
fn a_split_by_host() {
    Job::new(5, Fabric::Mixed).run(|world| {
        let first = world.rank() / 2 * 2;
        let host = world.split_by_host().unwrap();
        assert_eq!(members(&world, &host), Vec::from_iter(first..(first + 2).min(5)));
        let odd = world.split(Some(world.rank() as u64 % 2), 0).unwrap().unwrap();
        assert_eq!(odd.split_by_host().unwrap().size(), 1);
    });
    Job::new(3, Fabric::Tcp).run(|world| assert_eq!(world.split_by_host().unwrap().size(), 3));
}

#[test]
fn a_subset_is_made_without_the_others() {
    // Enough ranks for the tree on which they agree to have two levels.
    Job::new(11, Fabric::Shm).run(|world| {
        if world.rank() == 4 {
            return side_channel::wait_for("made");
        }
        let lists: [&[usize]; 3] = [&[10, 9, 8, 7, 6, 5, 3, 2, 1, 0], &[3, 1], &[2]];
        for list in lists.into_iter().filter(|list| list.contains(&world.rank())) {
            assert_eq!(members(&world, &world.subset(list).unwrap()), list);
        }
        if world.rank() == 0 {
            side_channel::announce("made");
        }
    });
}

#[test]
fn lists_and_tunings_that_are_wrong_or_differ() {
    Job::new(3, Fabric::any()).run(|world| {
        let rank = world.rank();
        assert_fails!(world.subset(&[rank, 3]), Error::RankOutOfRange { rank: 3, .. });
        assert_fails!(world.subset(&[1, 0, 2, 1]), Error::Argument(_), "rank 1 is listed twice");
        assert_fails!(world.subset(&[(rank + 1) % 3]), Error::Argument(_), "not in the list");
        assert_fails!(world.subset(&[]), Error::Argument(_), "not in the list");
        let list = if rank == 2 { [0, 2, 1] } else { [0, 1, 2] };
        assert_fails!(world.subset(&list), Error::Mismatch(_), "list");
        assert_fails!(
            world.tuned(&Tuning::default().reproducible(rank == 1)),
            Error::Mismatch(_),
            "tunings"
        );
        world.subset(&[2, 1, 0]).unwrap().barrier().unwrap();
    });
}

#[test]
fn a_failure_in_one_part_leaves_the_other_and_the_parent_working() {
    Job::new(4, Fabric::any()).run(|world| {
        world.alltoall_in_place(&mut [0u8; 4]).unwrap();
        let part = world.split(Some(world.rank() as u64 / 2), 0).unwrap().unwrap();
        if world.rank() < 2 {
            let result = part.allreduce_in_place(&mut vec![0u8; 1 + world.rank()], Op::Sum);
            assert_fails!(result, Error::Mismatch(_));
        }
        // The news of the failure has reached every rank before this.
        world.alltoall_in_place(&mut [0u8; 4]).unwrap();
        assert_eq!(part.barrier().is_ok(), world.rank() >= 2);
        part.subset(&[1, 0]).unwrap().barrier().unwrap();
    });
}
