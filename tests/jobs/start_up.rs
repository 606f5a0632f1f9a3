//! From variables or a builder to a communicator.

use std::time::Duration;

use weftlink::{Builder, Communicator, Error, Op};

use crate::harness::{Fabric, Job, make_progress, side_channel};

fn assert_works(world: &Communicator, rank: usize, size: usize) {
    assert_eq!((world.rank(), world.size()), (rank, size));
    let mut sum = [rank + 1].map(|number| number as u64);
    world.allreduce_in_place(&mut sum, Op::Sum).unwrap();
    assert_eq!(sum, [(size * (size + 1) / 2) as u64]);
}

#[test]
fn with_nothing_set_a_program_is_a_job_of_one() {
    let job = Job::new(1, Fabric::Shm).variables(|variables| variables.clear());
    job.run_unstarted(|_, _| assert_works(&weftlink::init().unwrap(), 0, 1));
}

#[test]
fn a_builder_needs_no_variables() {
    let job = Job::new(3, Fabric::Shm).variables(|variables| {
        *variables = [("MEETING_PLACE", variables["WEFTLINK_ROOT"].clone())].into();
    });
    job.run_unstarted(|rank, _| {
        let root = std::env::var("MEETING_PLACE").unwrap();
        let builder =
            Builder::new().rank(rank).size(3).root(root).secret("sixteen or more letters");
        let world = builder.backend("tcp").timeout(Duration::MAX).init().unwrap();
        assert_eq!(world.backend((rank + 1) % 3).unwrap(), "tcp");
        assert_works(&world, rank, 3);
    });
}

#[test]
fn a_builder_overrides_the_variables_and_a_process_may_join_several_jobs() {
    Job::new(3, Fabric::any()).run_unstarted(|rank, builder| {
        let first = builder.clone().init().unwrap();
        let second = builder.clone().rank(2 - rank).backend("tcp").init().unwrap();
        let alone = builder.rank(0).size(1).init().unwrap();
        assert_works(&second, 2 - rank, 3);
        assert_works(&alone, 0, 1);
        assert_works(&first, rank, 3);
    });
}

#[test]
fn shm_is_chosen_where_it_reaches() {
    let job = Job::new(2, Fabric::Shm).variables(|variables| {
        variables.remove("WEFTLINK_BACKEND");
    });
    job.run(|world| assert_works(&world, world.rank(), 2));
}

#[test]
fn ranks_start_in_any_order() {
    for order in [[0, 1, 2], [2, 1, 0], [1, 0, 2]] {
        Job::new(3, Fabric::any()).run_unstarted(|rank, builder| {
            let place = order.iter().position(|&other| other == rank).unwrap();
            if place > 0 {
                side_channel::wait_for(&format!("starting {}", place - 1));
                // Nothing tells when the earlier rank has tried. Too short a pause only tests less.
                std::thread::sleep(Duration::from_millis(50));
            }
            side_channel::announce(&format!("starting {place}"));
            assert_works(&builder.init().unwrap(), rank, 3);
        });
    }
}

#[test]
fn settings_are_read_as_people_type_them() {
    let job = Job::new(4, Fabric::Mixed).variables(|variables| {
        let is_even = variables["WEFTLINK_RANK"].parse::<usize>().unwrap() % 2 == 0;
        variables.insert("WEFTLINK_BACKEND", if is_even { "SHM , Tcp" } else { "tcp,shm" }.into());
        variables.insert("WEFTLINK_TIMEOUT", if is_even { "1 Min" } else { "60.5" }.into());
        if is_even {
            variables.get_mut("WEFTLINK_HOST_ID").unwrap().make_ascii_uppercase();
            variables.values_mut().for_each(|value| *value = format!(" {value} \r\n"));
        }
    });
    job.run(|world| assert_works(&world, world.rank(), 4));
}

#[test]
fn a_rank_with_the_wrong_secret_is_turned_away_and_the_job_goes_on() {
    Job::new(2, Fabric::any()).run_unstarted(|rank, builder| {
        if rank == 1 {
            let result = builder.clone().secret("not the secret of this job").init();
            assert_fails!(result, Error::StartUp(_), "wrong secret");
        }
        assert_works(&builder.init().unwrap(), rank, 2);
    });
}

#[test]
fn a_missing_variable_is_named() {
    let job = Job::new(2, Fabric::Shm).variables(|variables| {
        variables.remove("WEFTLINK_ROOT");
    });
    job.run_unstarted(|_, builder| {
        let result = builder.init();
        assert_fails!(result, Error::StartUp(_), "WEFTLINK_ROOT must be set too");
    });
}

#[test]
fn a_rank_that_never_comes_is_named() {
    Job::new(2, Fabric::Shm).run_unstarted(|rank, builder| {
        if rank == 0 {
            let result = builder.timeout(Duration::from_millis(100)).init();
            assert!(matches!(&result, Err(Error::StartUp(cause)) if cause.is_timeout()));
            assert_fails!(result, Error::StartUp(_), "rank 1");
        }
    });
}

#[test]
fn ranks_with_no_backend_in_common_are_told() {
    Job::new(2, Fabric::Shm).run_unstarted(|rank, builder| {
        let result = builder.backend(["shm", "tcp"][rank]).init();
        let other = format!("rank {}", 1 - rank);
        assert_fails!(result, Error::PeerLost { .. }, other, "WEFTLINK_BACKEND");
    });
}

#[test]
fn a_long_wait_for_any_rank_does_not_connect_to_every_rank() {
    const SIZE: usize = 70;
    Job::new(SIZE, Fabric::Shm).run(|world| {
        let is_linked = |&peer: &usize| !world.counters(peer).unwrap().rails.is_empty();
        if world.rank() == 0 {
            let request = world.start_recv(vec![0u8], weftlink::Any, 1);
            while (1..SIZE).filter(is_linked).count() < 65 {
                make_progress(&world);
                std::thread::sleep(Duration::from_millis(1));
            }
            assert!((1..SIZE).filter(is_linked).eq((1..=64).chain([SIZE - 1])));
            side_channel::announce("counted");
            request.wait().0.unwrap();
        }
        while !side_channel::has_happened("counted") {
            make_progress(&world);
            std::thread::sleep(Duration::from_millis(20));
        }
        if world.rank() == SIZE - 1 {
            world.send(&[1u8], 0, 1).unwrap();
        }
    });
}
