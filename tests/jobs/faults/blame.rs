//! The error names the rank that died, however the news arrives.

use std::time::Duration;

use weftlink::{Any, Error};

use super::{assert_lost, kill_at_the_start};
use crate::common::named_backend;
use crate::harness::{Fabric, Job, exit_rank, make_progress_until, scaled, side_channel};

#[test]
fn down_a_chain_of_ranks_that_give_up() {
    for is_orderly in [true, false] {
        Job::new(3, Fabric::any()).killing(Some(0)).run(|world| {
            kill_at_the_start(&world, 0);
            assert_lost(world.recv(&mut [0u8], world.rank() - 1, 0), 0);
            if world.rank() == 1 && !is_orderly {
                // What a fabric has not sent yet is lost with the process.
                std::thread::sleep(Duration::from_millis(50));
                exit_rank();
            }
        });
    }
}

#[test]
fn when_the_rank_that_gave_up_was_never_linked() {
    Job::new(6, Fabric::any()).killing(Some(0)).run(|world| {
        kill_at_the_start(&world, 0);
        match world.rank() {
            1 => assert_lost(world.recv(&mut [0u8], 0, 0), 0),
            3 => {
                side_channel::wait_for_exit(1);
                assert_lost(world.recv(&mut [0u8], Any, 0), 0);
                assert_lost(world.recv(&mut [0u8], 1, 0), 0);
                side_channel::announce("asked");
            }
            _ => make_progress_until(&world, "asked"),
        }
    });
}

#[test]
fn but_a_rank_that_carried_on_answers_for_itself() {
    Job::new(3, Fabric::any()).killing(Some(0)).run(|world| {
        kill_at_the_start(&world, 0);
        if world.rank() == 1 {
            assert_lost(world.recv(&mut [0u8], 0, 0), 0);
            return world.send(&[0u8], 2, 0).unwrap();
        }
        world.recv(&mut [0u8], 1, 0).unwrap();
        assert_lost(world.recv(&mut [0u8], 1, 0), 1);
    });
}

/// It has talked to nobody, and in the larger job it is beyond those that rank 0 watches.
#[test]
fn to_a_receive_from_any_source() {
    for size in [3, 70].into_iter().take(if named_backend().is_some() { 1 } else { 2 }) {
        let victim = size - 2;
        Job::new(size, Fabric::any()).killing(Some(victim)).run(|world| {
            kill_at_the_start(&world, victim);
            assert_lost(world.recv(&mut [0u8], Any, 0), victim);
        });
    }
}

#[test]
fn a_timeout_is_passed_on_too() {
    Job::new(3, Fabric::Shm).run(|world| match world.rank() {
        0 => side_channel::wait_for("told"),
        1 => {
            let result = world.with_timeout(Duration::from_millis(20)).recv(&mut [0u8], 0, 0);
            assert_fails!(result, Error::Timeout { .. }, "rank 0");
        }
        _ => {
            assert_fails!(
                world.recv(&mut [0u8], 1, 0),
                Error::PeerLost { .. },
                "timed out",
                "rank 0"
            );
            side_channel::announce("told");
        }
    });
}

#[test]
fn a_rank_that_computes_is_not_taken_for_dead() {
    let job = Job::new(2, Fabric::Tcp).variables(|variables| {
        variables.insert("WEFTLINK_TCP_TIMEOUT", "2s".to_owned());
        variables.insert("WEFTLINK_RAIL_TIMEOUT", "2s".to_owned());
    });
    job.run(|world| {
        world.barrier().unwrap();
        if world.rank() == 1 {
            std::thread::sleep(Duration::from_secs(3));
        }
        // More than the sockets hold.
        world.alltoall_in_place(&mut vec![0u8; scaled(16 << 20, 1 << 20)]).unwrap();
    });
}
