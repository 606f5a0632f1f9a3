//! The deadline of one call, what its error says, and cancelling.

use std::time::Duration;

use weftlink::{Collective, Error, Op, PeerName};

use super::short_timeout;
use crate::harness::{Fabric, Job, meet_making_progress, side_channel};

#[test]
fn the_error_says_who_never_arrived_and_what_each_was_last_in() {
    Job::new(5, Fabric::any()).run(|world| {
        world.allreduce_in_place(&mut [0f32; 3], Op::Max).unwrap();
        world.broadcast(&mut [0u8; 7], 0).unwrap();
        meet_making_progress(&world, "ready");
        match world.rank() {
            0 => {
                side_channel::stop(4);
                let error = world.with_timeout(short_timeout()).barrier().unwrap_err();
                let Error::Timeout { absent, after, .. } = &error else { panic!("{error}") };
                assert_eq!((&absent[..], *after), (&[3, 4].map(PeerName::Rank)[..], short_timeout()), "{error}");
                assert_fails!(
                    Err::<(), _>(error),
                    Error::Timeout { .. },
                    "rank 3 and rank 4 in barrier (collective 2)",
                    "rank 3 never arrived: it was last in broadcast of 7 bytes from root 0 (collective 1), \
                     and now waits for a message with tag 9 from rank 0",
                    "rank 4 is stopped or busy elsewhere, and does not answer: \
                     it was last seen in allreduce (max) of 3 f32 (collective 0)",
                );
                side_channel::announce("timed out");
                side_channel::resume(4);
                world.send(&[0u8], 3, 9).unwrap();
            }
            3 => drop(world.recv(&mut [0u8], 0, 9).unwrap()),
            4 => side_channel::wait_for("timed out"),
            _ => assert_fails!(world.barrier(), Error::Abandoned { .. }, "rank 3 never arrived", "rank 4"),
        }
        meet_making_progress(&world, "done");
    });
}

#[test]
fn in_a_large_job_the_chain_of_waits_leads_to_the_culprit() {
    const SIZE: usize = 66;
    let job = Job::new(SIZE, Fabric::Shm)
        .variables(|it| drop(it.insert("WEFTLINK_ALGORITHMS", "scan:chain".into())));
    job.run(|world| {
        let scan =
            |world: &weftlink::Communicator| world.run(&Collective::scan(Op::Sum), &mut [0u8]);
        side_channel::announce(&format!("calling {}", world.rank()));
        match world.rank() {
            60 => side_channel::wait_for("timed out"),
            65 => {
                (0..SIZE).for_each(|rank| side_channel::wait_for(&format!("calling {rank}")));
                let result = scan(&world.with_timeout(2 * short_timeout()));
                assert_fails!(result, Error::Timeout { .. }, "waiting for rank 60 in scan");
                side_channel::announce("timed out");
            }
            rank => assert_eq!(scan(&world).is_ok(), rank < 60),
        }
    });
}

#[test]
fn a_deadline_is_for_its_handle_alone() {
    Job::new(2, Fabric::any()).run(|world| {
        let hasty = world.with_timeout(Duration::from_millis(10));
        if world.rank() == 0 {
            assert_fails!(
                hasty.start_recv(vec![0u8], 1, 0).wait().0,
                Error::Timeout { .. },
                "10ms"
            );
            side_channel::announce("timed out");
            drop(hasty);
            return assert_eq!(world.recv(&mut [0u8], weftlink::Any, 0).unwrap().source, 1);
        }
        side_channel::wait_for("timed out");
        std::thread::sleep(Duration::from_millis(100));
        world.send(&[1u8], 0, 0).unwrap();
    });
}

#[test]
fn a_cancelled_request_gives_its_buffer_back() {
    Job::new(2, Fabric::any()).run(|world| {
        let (other, spare) = (1 - world.rank(), world.duplicate().unwrap());
        let (result, buffer) = world.start_recv(vec![7u8; 8], other, 0).cancel();
        assert_fails!(result, Error::Cancelled(_));
        assert_eq!(buffer, [7; 8]);

        let offered = world.start_send(vec![1u8; 1 << 20], other, 1);
        world.probe(other, 1).unwrap();
        world.barrier().unwrap();
        let (result, buffer) = offered.cancel();
        assert_fails!(result, Error::Cancelled(_));
        assert_eq!(buffer.len(), 1 << 20);
        world.barrier().unwrap();
        assert_eq!(world.try_probe(other, 1).unwrap(), None);

        // One that has ended keeps its message, which the first did not take.
        let received = world.start_recv(vec![0u8], other, 0);
        world.send(&[5u8], other, 0).unwrap();
        world.barrier().unwrap();
        let (result, buffer) = received.cancel();
        assert_eq!((result.unwrap().bytes, buffer), (1, vec![5]));

        if world.rank() == 0 {
            let (result, buffer) = spare.start(&Collective::broadcast(1), vec![3u8]).cancel();
            assert_fails!(result, Error::Cancelled(_));
            assert_eq!(buffer, [3]);
        }
        world.barrier().unwrap();
        assert_fails!(spare.barrier(), Error::Abandoned { .. } | Error::Cancelled(_), "cancelled");
    });
}
