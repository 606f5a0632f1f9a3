//! Non-blocking calls on borrowed slices, and every way out of their scope.

use std::panic::{AssertUnwindSafe, catch_unwind};

use weftlink::{Communicator, Error, Result};

use crate::harness::{
    Fabric, Guarded, Job, Memory, assert_same, noise, scaled, set_receiver_pulls,
};

#[test]
fn a_scope_ends_after_all_its_operations() {
    for fabric in Fabric::sample().into_iter().chain([Fabric::Mixed]) {
        Job::new(3, fabric).run(|world| {
            for len in [0, 8, 50_000, scaled(1 << 20, 300_000)] {
                let own = noise(world.rank() as u64, len);
                // More than a scope keeps on its stack.
                let mut inbox = vec![vec![0u8; len]; 21];
                let value = world.scope(|scope| {
                    for (index, buffer) in inbox.iter_mut().enumerate() {
                        scope.recv(buffer, index % 3, 0)?;
                        scope.send(&own, index % 3, 0)?;
                    }
                    Ok("the body's value")
                });
                assert_eq!(value.unwrap(), "the body's value");
                for (index, buffer) in inbox.iter().enumerate() {
                    assert_same(buffer, &noise(index as u64 % 3, len), index);
                }
            }
        });
    }
}

#[test]
fn a_receive_gives_its_buffer_back_within_the_scope() {
    Job::new(2, Fabric::any()).run(|world| {
        let (other, own, mut relayed, mut echo) = (1 - world.rank(), [world.rank()], [9], [9]);
        let result = world.scope(|scope| {
            let echoed = scope.recv(&mut echo, other, 2)?;
            let first = scope.recv(&mut relayed, other, 1)?;
            scope.send(&own, other, 1)?.wait()?;
            let (status, relayed) = first.wait()?;
            assert_eq!((status.source, relayed[0]), (other, other));
            relayed[0] += 10;
            scope.send(relayed, other, 2)?;
            echoed.wait().map(drop)
        });
        result.unwrap();
        assert_eq!(echo, [world.rank() + 10]);
    });
}

/// Rank 0 leaves a scope by `leave` while a receive and a long send are unmatched. Both are then
/// gone, so later calls with the same tags meet each other.
fn check_cancels(leave: fn(&Communicator) -> Result<()>) {
    const LEN: usize = 1 << 20;
    for fabric in Fabric::sample() {
        Job::new(2, fabric).run(|world| {
            for pulls in [false, true] {
                set_receiver_pulls(&world, pulls);
                world.barrier().unwrap();
                let (mut cancelled, mut buffer) = (Guarded::new(LEN, Memory::Heap), vec![0u8; LEN]);
                if world.rank() == 0 {
                    let mut withdrawn = noise(1, LEN);
                    let left = catch_unwind(AssertUnwindSafe(|| {
                        world.scope(|scope| {
                            scope.recv(&mut cancelled, 1, 0)?;
                            scope.send(&withdrawn, 1, 0)?;
                            leave(&world)
                        })
                    }));
                    assert!(matches!(left, Err(_) | Ok(Err(Error::RankOutOfRange { .. }))));
                    withdrawn.fill(0);
                }
                world.barrier().unwrap();
                let other = 1 - world.rank();
                let send = world.start_send(noise(2, LEN), other, 0);
                world.recv(&mut buffer, other, 0).unwrap();
                send.wait().0.unwrap();
                assert_same(&buffer, &noise(2, LEN), "the later message");
                assert!(cancelled.is_untouched_from(0));
            }
        });
    }
}

#[test]
fn an_error_cancels_what_is_in_flight() {
    check_cancels(|world| world.send(&[0u8], 2, 0));
}

#[test]
fn a_panic_cancels_what_is_in_flight() {
    check_cancels(|_| panic!("this panic is part of the test"));
}

#[test]
fn a_failure_that_nobody_waited_for_fails_the_scope_and_cancels_the_rest() {
    Job::new(1, Fabric::Shm).run(|world| {
        let (mut too_small, mut cancelled, mut buffer) = ([0u8; 1], [0u8; 2], [0u8; 2]);
        let result = world.scope(|scope| {
            scope.recv(&mut too_small, 0, 1)?;
            scope.recv(&mut cancelled, 0, 2)?;
            scope.send(&[1u8, 2], 0, 1).map(drop)
        });
        assert_fails!(result, Error::MessageTooLarge { bytes: 2, capacity: 1, .. });
        world.send(&[3u8, 4], 0, 2).unwrap();
        world.recv(&mut buffer, 0, 2).unwrap();
        assert_eq!((too_small, cancelled, buffer), ([0], [0, 0], [3, 4]));
    });
}
