//! Each mistake gives a typed error that names the value, changes nothing, and leaves the job usable.

use weftlink::{Any, Communicator, Error, Op, PeerName, SharedBuffer};
use weftlink_collectives::{Call, Kind};

use crate::harness::{Fabric, Guarded, Job, Memory, assert_same, noise, set_receiver_pulls};

const FABRICS: [Fabric; 3] = [Fabric::Shm, Fabric::Tcp, Fabric::ChaosShm(1)];

fn assert_usable(world: &Communicator) {
    let mut count = [1u64];
    world.allreduce_in_place(&mut count, Op::Sum).unwrap();
    assert_eq!(count, [world.size() as u64]);
    assert_eq!(world.try_probe(Any, Any).unwrap(), None, "a refused call sent something");
    world.barrier().unwrap();
}

/// Only rank 0 makes the mistakes, so a refused collective that counted would put it out of step.
fn rank_0_errs(mistakes: impl Fn(&Communicator, &weftlink::Window)) {
    for fabric in FABRICS {
        Job::new(3, fabric).run(|world| {
            let window = world.window(100).unwrap();
            if world.rank() == 0 {
                mistakes(&world, &window);
                (0..3).for_each(|rank| window.flush(rank).unwrap());
            }
            assert_usable(&world);
            let mut part = [9u8; 100];
            window.get(&mut part, world.rank(), 0).unwrap();
            assert_eq!(part, [0; 100]);
        });
    }
}

#[test]
fn a_rank_out_of_range() {
    rank_0_errs(|world, window| {
        for rank in [3, 4096, 1 << 32, usize::MAX] {
            let mut buffer = Guarded::new(8, Memory::Heap);
            let results = [
                world.send(&buffer, rank, 0),
                world.recv(&mut buffer, rank, 0).map(drop),
                world.probe(rank, 0).map(drop),
                world.try_probe(rank, 0).map(drop),
                world.start_send(vec![1u8], rank, 0).wait().0,
                world.start_recv(vec![1u8], rank, 0).wait().0.map(drop),
                world.scope(|scope| scope.send(&[1u8], rank, 0).map(drop)),
                world.scope(|scope| scope.recv(&mut buffer, rank, 0).map(drop)),
                world.broadcast(&mut buffer, rank),
                world.backend(rank).map(drop),
                window.bytes(rank).map(drop),
                window.put(&buffer, rank, 0),
                window.get(&mut buffer, rank, 0),
                window.fetch_add(1, rank, 0).map(drop),
                window.compare_swap(0, 1, rank, 0).map(drop),
                window.flush(rank),
            ];
            for result in results {
                assert_fails!(
                    result,
                    Error::RankOutOfRange { size: 3, .. },
                    format!("rank {rank}")
                );
            }
            assert!(buffer.is_untouched_from(0));
        }
    });
}

#[test]
fn lengths_that_do_not_agree() {
    rank_0_errs(|world, _| {
        let (input, mut output) = ([1u8; 17], Guarded::new(29, Memory::Heap));
        for result in [
            world.allreduce(&input, &mut output, Op::Sum),
            world.reduce_scatter(&input, &mut output, Op::Sum),
            world.allgather(&input, &mut output),
            world.alltoall(&input, &mut output),
        ] {
            assert_fails!(result, Error::Length(_), "17", "29");
        }
        for result in [
            world.reduce_scatter_in_place(&mut output, Op::Sum),
            world.allgather_in_place(&mut output),
            world.alltoall_in_place(&mut output),
            world.alltoall(&[1; 29], &mut output),
        ] {
            assert_fails!(result, Error::Length(_), "29", "3 ranks");
        }
        assert_fails!(world.allreduce(&[], &mut output, Op::Sum), Error::Length(_), "29");
        assert!(output.is_untouched_from(0));
    });
}

#[test]
fn raw_buffers_that_overlap_or_cannot_exist() {
    rank_0_errs(|world, _| {
        let mut buffer = Guarded::new(64, Memory::Heap);
        let start = buffer.as_mut_ptr();
        let call = Call::new(Kind::Alltoall, 8);
        // SAFETY: both ranges lie within the buffer.
        let result = unsafe { world.run_raw(call, start, start.add(1)) };
        assert_fails!(result, Error::Length(_), "overlap");
        let call = Call { count: usize::MAX / 2, ..call };
        // SAFETY: a call for which `Call::bytes` gives no lengths asks nothing of its buffers.
        let result = unsafe { world.run_raw(call, start, start) };
        assert_fails!(result, Error::Length(_), call.count.to_string());
        assert!(buffer.is_untouched_from(0));
    });
}

#[test]
fn a_bitwise_op_on_floats() {
    rank_0_errs(|world, _| {
        let mut data = [1.5f32; 3];
        let result = world.allreduce_in_place(&mut data, Op::BitXor);
        assert_fails!(result, Error::UnsupportedOp(_), "bitxor", "f32");
        let result = world.reduce_scatter_in_place(&mut data, Op::BitAnd);
        assert_fails!(result, Error::UnsupportedOp(_), "bitand", "f32");
        assert_eq!(data, [1.5; 3]);
    });
}

#[test]
fn an_access_outside_a_window() {
    rank_0_errs(|world, window| {
        for rank in 0..3 {
            for (offset, len) in [(0, 101), (93, 8), (100, 1), (101, 0), (usize::MAX - 3, 8)] {
                let mut buffer = Guarded::new(len, Memory::Heap);
                for result in [
                    window.put(&buffer, rank, offset),
                    window.get(&mut buffer, rank, offset),
                    window.start_put(vec![1u8; len], rank, offset).wait().0,
                    window.start_get(vec![1u8; len], rank, offset).wait().0,
                    world.scope(|scope| scope.put(window, &buffer, rank, offset).map(drop)),
                    world.scope(|scope| scope.get(window, &mut buffer, rank, offset).map(drop)),
                ] {
                    assert_fails!(
                        result,
                        Error::OutsideWindow { window_bytes: 100, .. },
                        format!("{len} bytes at offset {offset}"),
                        format!("rank {rank}"),
                    );
                }
                assert!(buffer.is_untouched_from(0));
            }
            for offset in [96, 128, usize::MAX - 7] {
                let named = offset.to_string();
                assert_fails!(
                    window.fetch_add(1, rank, offset),
                    Error::OutsideWindow { .. },
                    named
                );
            }
            assert_fails!(window.fetch_add(1, rank, 4), Error::Misaligned { offset: 4, .. }, "4");
            let result = window.compare_swap(0, 1, rank, 17);
            assert_fails!(result, Error::Misaligned { offset: 17, .. }, "17");
        }
    });
}

#[test]
fn more_memory_than_there_is() {
    for fabric in FABRICS {
        Job::new(3, fabric).run(|world| {
            let named = (1u64 << 60).to_string();
            let error = SharedBuffer::<u8>::zeroed(1 << 60).unwrap_err();
            assert!(error.to_string().contains(&named), "{error}");
            for len in [1 << 60, usize::MAX] {
                if world.rank() == 1 {
                    assert_fails!(world.window(len), Error::System(_), "cannot allocate");
                } else {
                    assert_fails!(world.window(8), Error::Malformed(_), "rank 1");
                }
            }
            assert_usable(&world);
        });
    }
}

#[test]
fn a_message_larger_than_its_receive_waits_for_a_larger_one() {
    for fabric in Fabric::sample() {
        Job::new(2, fabric).run(|world| {
            let lens = [1, 100, 50_000, 1 << 20].into_iter();
            for (len, pulls) in lens.flat_map(|len| [(len, false), (len, true)]) {
                set_receiver_pulls(&world, pulls);
                let message = noise(8, len);
                if world.rank() == 0 {
                    world.recv::<u8>(&mut [], 1, 0).unwrap();
                    world.send(&message, 1, 0).unwrap();
                    continue;
                }
                let mut short = Guarded::new(len - 1, Memory::Odd);
                let posted_first = world.scope(|scope| {
                    scope.recv(&mut short, 0, 0)?;
                    world.send::<u8>(&[], 0, 0)
                });
                for result in [posted_first, world.recv(&mut short, Any, Any).map(drop)] {
                    assert_fails!(
                        result,
                        Error::MessageTooLarge { peer: PeerName::Rank(0), .. },
                        format!("{len} bytes from rank 0"),
                        format!("buffer of {} bytes", len - 1),
                    );
                }
                let mut exact = Guarded::new(len, Memory::Odd);
                world.recv(&mut exact, 0, 0).unwrap();
                assert_same(&exact, &message, len);
                assert!(short.is_untouched_from(0));
            }
            assert_usable(&world);
        });
    }
}

#[test]
fn an_unknown_backend() {
    Job::new(1, Fabric::Shm).run_unstarted(|_, builder| {
        for names in ["pigeon", "shm, pigeon"] {
            let result = builder.clone().backend(names).init();
            assert_fails!(result, Error::UnknownBackend { .. }, "\"pigeon\"", "shm", "tcp");
        }
    });
}

#[test]
fn a_malformed_setting() {
    Job::new(1, Fabric::Shm).run_unstarted(|_, builder| {
        for (name, value) in [
            ("WEFTLINK_RANK", "first"),
            ("WEFTLINK_RANK", "-1"),
            ("WEFTLINK_RANK", "1"),
            ("WEFTLINK_SIZE", "0"),
            ("WEFTLINK_SIZE", "99999999999999999999"),
            ("WEFTLINK_ROOT", "localhost"),
            ("WEFTLINK_ROOT", "localhost:70000"),
            ("WEFTLINK_TIMEOUT", "soon"),
            ("WEFTLINK_TIMEOUT", "0"),
            ("WEFTLINK_TIMEOUT", "-5s"),
        ] {
            let result = builder.clone().setting(name, value).init();
            assert_fails!(result, Error::Setting(_), name, format!("{value:?}"));
        }
        assert_fails!(builder.secret("short").init(), Error::StartUp(_), "WEFTLINK_SECRET");
    });
}
