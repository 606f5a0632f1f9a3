//! A rank that ends, in any way and at any time, gives the others an error that names it.
//!
//! The error is never a timeout, so these tests also show that nothing waited for one.

use std::panic::{AssertUnwindSafe, catch_unwind};

use weftlink::{Any, Communicator, Error, Op, PeerName, Result};

use crate::harness::{
    Fabric, Guarded, Job, Memory, exit_rank, is_long_run, make_progress, make_progress_until,
    meet_making_progress, noise, scaled, set_receiver_pulls, side_channel,
};

const VICTIM: usize = 1;
/// More than any fabric buffers.
const LONG: usize = 24 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ending {
    /// It drops its communicator, which says goodbye.
    Finishes,
    Exits,
    Panics,
    IsKilled,
}

const CRASHES: [Ending; 3] = [Ending::Exits, Ending::Panics, Ending::IsKilled];
const ENDINGS: [Ending; 4] = [Ending::Finishes, Ending::Exits, Ending::Panics, Ending::IsKilled];

impl Ending {
    fn befall<T>(self, belongings: T) -> ! {
        match self {
            Self::Finishes => drop(belongings),
            Self::Exits => {}
            Self::Panics => drop(catch_unwind(AssertUnwindSafe(move || {
                let _dropped_while_unwinding = belongings;
                panic!("this panic is part of the test");
            }))),
            Self::IsKilled => side_channel::kill_this_rank(),
        }
        exit_rank()
    }
}

fn for_each(endings: &[Ending], size: usize, body: impl Fn(Communicator, Ending)) {
    let mut fabrics = vec![Fabric::Shm, Fabric::Tcp, Fabric::ChaosShm(0), Fabric::ChaosTcp(3)];
    if is_long_run() {
        fabrics = Fabric::sample();
    }
    fabrics.extend((size > 2).then_some(Fabric::Mixed));
    for fabric in fabrics {
        for &ending in endings {
            let killed = (ending == Ending::IsKilled).then_some(VICTIM);
            Job::new(size, fabric).killing(killed).run(|world| {
                println!("rank {VICTIM} {ending:?}");
                body(world, ending);
            });
        }
    }
}

#[track_caller]
fn assert_victim_lost<T>(result: Result<T>) {
    assert_fails!(result, Error::PeerLost { peer: PeerName::Rank(VICTIM), .. }, "rank 1");
}

fn until_error<T>(mut call: impl FnMut() -> Result<T>) -> Result<()> {
    loop {
        call()?;
    }
}

#[test]
fn before_it_has_connected() {
    for_each(&ENDINGS, 7, |world, ending| {
        if world.rank() == VICTIM {
            ending.befall(world);
        }
        side_channel::wait_for_exit(VICTIM);
        // Each rank's first contact is another call. Its neighbours have been linked from the start.
        assert_victim_lost(match world.rank() {
            3 => world.send(&[0u8], VICTIM, 0),
            4 => world.recv(&mut [0u8], VICTIM, 0).map(drop),
            5 => world.probe(VICTIM, Any).map(drop),
            _ => until_error(|| world.try_probe(VICTIM, Any)),
        });
        assert_victim_lost(world.start_send(vec![0u8], VICTIM, 0).wait().0);
        assert_victim_lost(world.start_recv(vec![0u8], VICTIM, 0).wait().0);
    });
}

#[test]
fn while_a_connection_to_it_is_under_way() {
    for_each(&ENDINGS, 2, |world, ending| {
        if world.rank() == VICTIM {
            side_channel::wait_for("connecting");
            ending.befall(world);
        }
        let request = world.start_recv(vec![0u8], VICTIM, 0);
        side_channel::announce("connecting");
        assert_victim_lost(request.wait().0);
    });
}

#[test]
fn while_it_is_the_only_possible_source() {
    for is_connected in [false, true] {
        for_each(&[Ending::Finishes, Ending::IsKilled], 2, |world, ending| {
            if is_connected {
                world.barrier().unwrap();
                meet_making_progress(&world, "connected");
            }
            if world.rank() == VICTIM {
                ending.befall(world);
            }
            assert_victim_lost(world.recv(&mut [0u8], Any, 0));
            assert_victim_lost(world.probe(Any, 0));
        });
    }
}

#[test]
fn a_crash_fails_a_receive_from_any_source_but_finishing_does_not() {
    for_each(&[Ending::Finishes, Ending::IsKilled], 3, |world, ending| {
        match world.rank() {
            0 => {
                world.send::<u8>(&[], VICTIM, 0).unwrap();
                side_channel::announce("sent");
                let request = world.start_recv(vec![0u8], Any, 1);
                assert_victim_lost(world.recv(&mut [0u8], VICTIM, 2));
                world.send::<u8>(&[], 2, 0).unwrap();
                match (ending, request.wait().0) {
                    (Ending::Finishes, result) => assert_eq!(result.unwrap().source, 2),
                    (_, result) => assert_victim_lost(result),
                }
                world.recv::<u8>(&mut [], 2, 3).unwrap();
            }
            VICTIM => {
                world.recv::<u8>(&mut [], 0, 0).unwrap();
                make_progress_until(&world, "sent");
                ending.befall(world);
            }
            _ => {
                world.recv::<u8>(&mut [], 0, 0).unwrap();
                world.send(&[1u8], 0, 1).unwrap();
                world.send::<u8>(&[], 0, 3).unwrap();
            }
        };
    });
}

#[test]
fn during_a_stream_of_short_messages() {
    for_each(&ENDINGS, 3, |world, ending| match world.rank() {
        0 => assert_victim_lost(until_error(|| world.send(&[0u8; 100], VICTIM, 0))),
        VICTIM => {
            for number in 0..50u8 {
                world.recv(&mut [0u8; 100], 0, 0).unwrap();
                world.send(&[number], 2, 0).unwrap();
            }
            ending.befall(world);
        }
        _ => {
            for number in 0..50 {
                let mut buffer = [u8::MAX];
                world.recv(&mut buffer, VICTIM, 0).unwrap();
                assert_eq!(buffer, [number]);
            }
            assert_victim_lost(world.recv(&mut [0u8], VICTIM, 0));
        }
    });
}

#[test]
fn after_it_was_offered_a_long_message() {
    for_each(&ENDINGS, 3, |world, ending| {
        if world.rank() == VICTIM {
            world.probe(0, 0).and(world.probe(2, 0)).unwrap();
            ending.befall(world);
        }
        set_receiver_pulls(&world, world.rank() == 0);
        assert_victim_lost(world.send(&noise(0, 1 << 20), VICTIM, 0));
    });
}

#[test]
fn after_it_has_accepted_a_long_message() {
    for_each(&ENDINGS, 2, |world, ending| {
        set_receiver_pulls(&world, false);
        world.barrier().unwrap();
        if world.rank() == VICTIM {
            world.probe(0, 0).unwrap();
            let request = world.start_recv(vec![0u8; LONG], 0, 0);
            ending.befall((request, world));
        }
        // One that finishes first says that it does not want the rest.
        let result = world.send(&vec![1u8; LONG], VICTIM, 0);
        assert_fails!(result, Error::PeerLost { .. } | Error::Abandoned { .. }, "rank 1");
    });
}

#[test]
fn after_it_has_offered_a_long_message() {
    for pulls in [false, true] {
        for_each(&CRASHES, 2, |world, ending| {
            set_receiver_pulls(&world, pulls);
            if world.rank() == VICTIM {
                let mut request = world.start_send(noise(0, 1 << 20), 0, 0);
                side_channel::wait_until(|| {
                    request.is_done() || side_channel::has_happened("seen")
                });
                ending.befall((request, world));
            }
            world.probe(VICTIM, 0).unwrap();
            side_channel::announce("seen");
            side_channel::wait_for_exit(VICTIM);
            assert_victim_lost(world.recv(&mut Guarded::new(1 << 20, Memory::Heap), VICTIM, 0));
        });
    }
}

#[test]
fn halfway_through_sending_a_long_message() {
    for_each(&CRASHES, 2, |world, ending| {
        set_receiver_pulls(&world, false);
        if world.rank() == VICTIM {
            let request = world.start_send(vec![1u8; LONG], 0, 0);
            while !side_channel::has_happened("offered") {
                make_progress(&world);
            }
            side_channel::meet("both have paused", VICTIM, 2);
            side_channel::wait_for("accepted");
            (0..100).for_each(|_| make_progress(&world));
            ending.befall((request, world));
        }
        world.probe(VICTIM, 0).unwrap();
        side_channel::announce("offered");
        side_channel::meet("both have paused", 0, 2);
        let mut buffer = Guarded::new(LONG, Memory::Heap);
        assert_victim_lost(world.scope(|scope| {
            scope.recv(&mut buffer, VICTIM, 0)?;
            (0..100).for_each(|_| make_progress(&world));
            side_channel::announce("accepted");
            side_channel::wait_for_exit(VICTIM);
            Ok(())
        }));
    });
}

#[test]
fn during_collectives_every_survivor_names_it_and_can_still_talk() {
    for (count, calls_made) in [(1, 0), (1, 3), (scaled(300_000, 100_000), 1)] {
        for_each(&ENDINGS, 5, |world, ending| {
            let mut data = vec![0u32; count];
            if world.rank() == VICTIM {
                (0..calls_made).for_each(|_| world.allreduce_in_place(&mut data, Op::Sum).unwrap());
                ending.befall(world);
            }
            assert_victim_lost(until_error(|| world.allreduce_in_place(&mut data, Op::Sum)));
            assert_victim_lost(world.barrier());

            let survivors = [0, 2, 3, 4];
            let sends = survivors.map(|to| world.start_send(vec![0u8], to, 0));
            for from in survivors {
                world.recv(&mut [0u8], from, 0).unwrap();
            }
            sends.into_iter().for_each(|send| send.wait().0.unwrap());
        });
    }
}

#[test]
fn during_window_accesses() {
    for_each(&ENDINGS, 4, |world, ending| {
        let window = world.window(1 << 20).unwrap();
        if world.rank() == VICTIM {
            while window.fetch_add(0, VICTIM, 0).unwrap() < 3 {
                std::thread::yield_now();
            }
            ending.befall((window, world));
        }
        let mut data = vec![0u8; 500_000];
        let result = window.fetch_add(1, VICTIM, 0).and_then(|_| match world.rank() {
            0 => until_error(|| window.compare_swap(0, 0, VICTIM, 8)),
            2 => until_error(|| window.get(&mut data, VICTIM, 16)),
            _ => until_error(|| window.put(&data, VICTIM, 16).and_then(|()| window.flush(VICTIM))),
        });
        // A rank that runs its destructors drops its window first.
        assert_fails!(result, Error::PeerLost { .. } | Error::WindowClosed { .. }, "rank 1");
    });
}
