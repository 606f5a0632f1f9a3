//! One-sided access.

use weftlink::{Communicator, Error, Op, SharedBuffer};

use crate::harness::{Fabric, Guarded, Job, Memory, assert_same, noise, scaled};
use crate::requests::block_on;

fn on_each_fabric(size: usize, body: impl Fn(Communicator)) {
    for fabric in Fabric::sample().into_iter().chain([Fabric::Mixed]) {
        Job::new(size, fabric).run(&body);
    }
}

#[test]
fn what_is_put_and_flushed_is_seen_by_every_rank() {
    on_each_fabric(3, |world| {
        for len in [0, 1, 100, 5000, 70_001, scaled(1_500_000, 300_000)] {
            // Each rank has a place in every part, at an odd offset and with gaps around it.
            let place = |rank: usize| 3 + rank * (len + 3);
            let data = |from: usize, to: usize| noise((from * 3 + to) as u64, len);
            let window = world.window(place(3)).unwrap();
            for to in 0..3 {
                let mut source = Guarded::holding(&data(world.rank(), to), Memory::Odd);
                window.put(&source, to, place(world.rank())).unwrap();
                source.fill(0);
                window.flush(to).unwrap();
            }
            world.barrier().unwrap();
            for owner in 0..3 {
                let mut expected = vec![0; place(3)];
                for from in 0..3 {
                    expected[place(from)..][..len].copy_from_slice(&data(from, owner));
                }
                let mut part = Guarded::new(place(3), Memory::Odd);
                window.get(&mut part, owner, 0).unwrap();
                assert_same(&part, &expected, format_args!("the part of rank {owner}"));
            }
            world.barrier().unwrap();
        }
    });
}

#[test]
fn parts_may_differ_in_length_or_be_empty() {
    const LENS: [usize; 4] = [0, 4096, 1, 100_003];
    on_each_fabric(4, |world| {
        let window = world.window(LENS[world.rank()]).unwrap();
        window.put(&noise(7, LENS[world.rank()]), world.rank(), 0).unwrap();
        world.barrier().unwrap();
        for (owner, len) in LENS.into_iter().enumerate() {
            assert_eq!(window.bytes(owner).unwrap(), len);
            let mut part = vec![0u8; len];
            window.get(&mut part, owner, 0).unwrap();
            assert_same(&part, &noise(7, len), owner);
            window.put::<u8>(&[], owner, len).unwrap();
            window.get::<u8>(&mut [], owner, len).unwrap();
            window.flush(owner).unwrap();
            assert_fails!(window.get(&mut [0u8], owner, len), Error::OutsideWindow { .. });
        }
        world.barrier().unwrap();
    });
}

#[test]
fn owned_and_scoped_accesses_move_the_same_bytes() {
    on_each_fabric(3, |world| {
        const LEN: usize = 300_001;
        let (window, next) = (world.window(2 * LEN).unwrap(), (world.rank() + 1) % 3);
        let (first, second) = (noise(next as u64, LEN), noise(10 + next as u64, LEN));
        let owned = window.start_put(first.clone(), next, 0);
        world.scope(|scope| scope.put(&window, &second, next, LEN).map(drop)).unwrap();
        // A flush also covers a put that has not been waited for.
        window.flush(next).unwrap();
        world.barrier().unwrap();
        let mut own = vec![0u8; LEN];
        window.get(&mut own, world.rank(), 0).unwrap();
        assert_same(&own, &noise(world.rank() as u64, LEN), "this rank's part");
        owned.wait().0.unwrap();

        drop(window.start_get(vec![0u8; LEN], next, 0));
        let owned = window.start_get(SharedBuffer::zeroed(LEN).unwrap(), next, LEN);
        let scoped = world.scope(|scope| {
            let (status, buffer) = scope.get(&window, &mut own, next, 0)?.wait()?;
            assert_same(buffer, &first, "the scoped get");
            Ok((status.source, status.bytes))
        });
        assert_eq!(scoped.unwrap(), (next, LEN));
        let (result, buffer) = block_on(owned);
        result.unwrap();
        assert_same(&buffer, &second, "the owned get");
        world.barrier().unwrap();
    });
}

#[test]
fn contended_atomics_lose_no_update() {
    let each = scaled(200, 20);
    on_each_fabric(4, |world| {
        let window = world.window(24).unwrap();
        let mut times_drawn = vec![0u8; 4 * each];
        for _ in 0..each {
            times_drawn[window.fetch_add(1, 0, 8).unwrap() as usize] += 1;
            // Both kinds work on one word.
            window.fetch_add(1 << 32, 0, 16).unwrap();
            let mut guess = 0;
            while let found = window.compare_swap(guess, guess + 1, 0, 16).unwrap()
                && found != guess
            {
                guess = found;
            }
        }
        world.allreduce_in_place(&mut times_drawn, Op::Sum).unwrap();
        assert!(times_drawn.iter().all(|&times| times == 1));
        let (mut words, total) = ([9u64; 3], 4 * each as u64);
        window.get(&mut words, 0, 0).unwrap();
        assert_eq!(words, [0, total, total << 32 | total]);
        world.barrier().unwrap();
    });
}

#[test]
fn an_addition_wraps_and_a_failed_swap_changes_nothing() {
    on_each_fabric(3, |world| {
        let (window, next) = (world.window(8).unwrap(), (world.rank() + 1) % 3);
        assert_eq!(window.fetch_add(u64::MAX, next, 0).unwrap(), 0);
        assert_eq!(window.fetch_add(3, next, 0).unwrap(), u64::MAX);
        assert_eq!(window.compare_swap(1, 50, next, 0).unwrap(), 2);
        assert_eq!(window.compare_swap(2, 60, next, 0).unwrap(), 2);
        assert_eq!(window.fetch_add(0, next, 0).unwrap(), 60);
        world.barrier().unwrap();
    });
}

#[test]
fn a_rank_that_spins_on_its_own_part_serves_the_others() {
    on_each_fabric(3, |world| {
        let window = world.window(8).unwrap();
        window.fetch_add(1, 0, 0).unwrap();
        while world.rank() == 0 && window.fetch_add(0, 0, 0).unwrap() < 3 {
            std::thread::yield_now();
        }
        world.barrier().unwrap();
    });
}

#[test]
fn a_dropped_part_is_an_error_and_other_windows_carry_on() {
    on_each_fabric(3, |world| {
        let (dropped, kept) = (world.window(64).unwrap(), world.window(64).unwrap());
        let dropped = (world.rank() != 1).then_some(dropped);
        world.barrier().unwrap();
        if let Some(window) = &dropped {
            let put = window.put(&[1u8; 64], 1, 0).and_then(|()| window.flush(1));
            assert_fails!(put, Error::WindowClosed { .. }, "rank 1");
            assert_fails!(window.get(&mut [0u8; 8], 1, 0), Error::WindowClosed { .. }, "rank 1");
            assert_fails!(window.fetch_add(1, 1, 0), Error::WindowClosed { .. }, "rank 1");
            window.fetch_add(1, 2 - world.rank(), 0).unwrap();
        }
        let mut part = [9u8; 64];
        kept.get(&mut part, 1, 0).unwrap();
        assert_eq!(part, [0; 64]);
        world.barrier().unwrap();
    });
}
