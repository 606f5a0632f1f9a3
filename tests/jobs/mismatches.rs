//! Ranks that make different collective calls get an error, and neither a hang nor wrong data.

use weftlink::{Blocks, Collective, Communicator, Error, Op, Result, UserOp, f16};
use weftlink_collectives::{Call, DataType, Kind};

use crate::harness::{Fabric, Guarded, Job, Memory, is_long_run};

const SUM: Call = Call::new(Kind::Allreduce, 0).reducing(DataType::U32, Op::Sum);
const BROADCAST: Call = Call::new(Kind::Broadcast, 0);
const ALLGATHER: Call = Call::new(Kind::Allgather, 0);
const ALLTOALL: Call = Call::new(Kind::Alltoall, 0);
/// Enough for the algorithms that are meant for large messages.
const LARGE: usize = 600_000;

fn call(call: Call, count: usize) -> Call {
    Call { count, ..call }
}

fn run(world: &Communicator, call: Call) -> Result<()> {
    let (input_len, output_len) = call.bytes(world.rank(), world.size())?;
    let input = Guarded::new(input_len, Memory::Heap);
    let mut output = Guarded::new(output_len, Memory::Heap);
    // SAFETY: the buffers have the call's lengths.
    let result = unsafe { world.run_raw(call, input.as_ptr(), output.as_mut_ptr()) };
    assert!(input.is_untouched_from(0));
    result
}

/// The last rank makes the `odd` call.
fn check(usual: Call, odd: Call) {
    let mut jobs = vec![(2, Fabric::Shm), (3, Fabric::Tcp), (5, Fabric::ChaosShm(0))];
    if is_long_run() {
        jobs.extend([(4, Fabric::Shm), (8, Fabric::Mixed), (2, Fabric::ChaosTcp(3))]);
    }
    for (size, fabric) in jobs {
        Job::new(size, fabric).run(|world| {
            let own = if world.rank() == size - 1 { odd } else { usual };
            println!("{own}");
            let mut result = run(&world, own);
            // A rank that needs nothing from the odd one can finish, and hears later.
            if own.kind.has_root() || own.kind == Kind::Scan {
                result = result.and_then(|()| world.barrier());
            }
            let last = format!("rank {}", size - 1);
            assert_fails!(result, Error::Mismatch(_), usual.to_string(), odd.to_string(), last);
            assert_fails!(world.barrier(), Error::Mismatch(_));
            assert_messages_still_work(&world);
        });
    }
}

/// It also keeps every rank alive until all have their error.
fn assert_messages_still_work(world: &Communicator) {
    let everyone = 0..world.size();
    let sends: Vec<_> = everyone.clone().map(|to| world.start_send(vec![to], to, 0)).collect();
    for from in everyone {
        let mut buffer = [usize::MAX];
        world.recv(&mut buffer, from, 0).unwrap();
        assert_eq!(buffer, [world.rank()]);
    }
    sends.into_iter().for_each(|send| send.wait().0.unwrap());
}

#[test]
fn counts_differ() {
    check(call(SUM, 10), call(SUM, 11));
    check(call(SUM, 1), call(SUM, 0));
    check(call(SUM, LARGE), call(SUM, LARGE - 1));
    check(call(ALLGATHER, 8), call(ALLGATHER, 7));
    check(call(BROADCAST, 8), call(BROADCAST, 4));
}

#[test]
fn counts_differ_so_much_that_the_algorithms_do() {
    let scatter = Call::new(Kind::ReduceScatter, 0).reducing(DataType::U8, Op::Sum);
    for collective in [SUM, scatter, ALLGATHER, ALLTOALL, BROADCAST] {
        check(call(collective, 2), call(collective, LARGE));
        check(call(collective, LARGE), call(collective, 2));
    }
}

#[test]
fn ops_differ() {
    check(call(SUM, 4), call(SUM.reducing(DataType::U32, Op::Max), 4));
}

#[test]
fn types_differ() {
    check(call(SUM, 4), call(SUM.reducing(DataType::F32, Op::Sum), 4));
    check(call(SUM, 4), call(SUM.reducing(DataType::U64, Op::Sum), 2));
}

#[test]
fn collectives_differ() {
    check(call(SUM, 4), Call::new(Kind::Barrier, 0));
    check(call(ALLGATHER, 8), call(ALLTOALL, 8));
    check(Call::new(Kind::Gather, 8), Call::new(Kind::Scatter, 8));
    check(Call { kind: Kind::Scan, ..call(SUM, 4) }, Call { kind: Kind::Reduce, ..call(SUM, 4) });
}

/// With two roots nobody need wait, and with none nobody need send.
fn check_roots(root_of: fn(rank: usize, size: usize) -> usize) {
    for (size, fabric) in [(2, Fabric::Shm), (3, Fabric::Tcp), (5, Fabric::ChaosShm(0))] {
        for len in [8, LARGE] {
            Job::new(size, fabric).run(|world| {
                let root = root_of(world.rank(), size);
                let result = run(&world, call(BROADCAST, len).rooted_at(root));
                assert_fails!(result.and_then(|()| world.barrier()), Error::Mismatch(_), "root");
                assert_messages_still_work(&world);
            });
        }
    }
}

#[test]
fn every_rank_takes_itself_for_the_root() {
    check_roots(|rank, _| rank);
}

#[test]
fn no_rank_takes_itself_for_the_root() {
    check_roots(|rank, size| (rank + 1) % size);
}

/// What a rank does, given whether it is the odd one.
type Calls = fn(&Communicator, bool) -> Result<()>;

/// Each case has a communicator of its own, which a failure leaves the others out of.
fn check_each(cases: &[(&str, Calls)]) {
    for (size, fabric) in [(2, Fabric::Shm), (3, Fabric::Tcp)] {
        Job::new(size, fabric).run(|world| {
            for (words, case) in cases {
                let own = world.duplicate().unwrap();
                let result = case(&own, world.rank() == size - 1).and_then(|()| own.barrier());
                assert_fails!(result, Error::Mismatch(_), *words);
            }
            world.barrier().unwrap();
        });
    }
}

fn gather_varying(world: &Communicator, expected: usize, sent: usize) -> Result<()> {
    let blocks = Blocks::packed(&vec![expected; world.size()])?;
    let mut output = vec![0u8; blocks.extent()];
    world.run(&Collective::gather_varying(&blocks, 0), (&vec![0; sent], &mut output))
}

#[test]
fn varying_counts_differ() {
    // A whole number of segments on any fabric, so that the one side seems to have ended.
    const SEGMENTS: usize = 1 << 20;
    check_each(&[
        ("different counts", |world, is_odd| gather_varying(world, 5, if is_odd { 4 } else { 5 })),
        ("different counts", |world, is_odd| gather_varying(world, 0, is_odd.into())),
        ("different counts", |world, is_odd| {
            gather_varying(world, SEGMENTS, SEGMENTS << usize::from(is_odd))
        }),
        ("different counts", |world, is_odd| {
            gather_varying(world, 2 * SEGMENTS, SEGMENTS << usize::from(!is_odd))
        }),
        ("counts hash to", |world, is_odd| {
            let mut counts = vec![2; world.size()];
            counts[0] += usize::from(is_odd);
            let blocks = Blocks::packed(&counts)?;
            world.run(&Collective::allgather_varying(&blocks), &mut vec![0u8; blocks.extent()])
        }),
    ]);
}

#[test]
fn calls_that_do_not_block_differ() {
    check_each(&[
        ("of 4 u32", |world, is_odd| {
            let first = world.start(&Collective::barrier(), ());
            let second =
                world.start(&Collective::allreduce(Op::Sum), vec![0u32; 4 + usize::from(is_odd)]);
            second.wait().0.and(first.wait().0)
        }),
        // Nobody sends, and nobody blocks.
        ("root", |world, _| {
            let root = (world.rank() + 1) % world.size();
            let mut request = world.start(&Collective::broadcast(root), vec![0u8]);
            while !request.is_done() {
                std::thread::yield_now();
            }
            request.wait().0
        }),
        ("sum in f32", |world, is_odd| {
            let sum = Collective::allreduce(Op::Sum);
            world.run(&if is_odd { sum.accumulate_in_f32() } else { sum }, &mut [f16::ONE])
        }),
        ("an ordered operation", |world, is_odd| {
            let op =
                if is_odd { UserOp::ordered(|_, _| {}) } else { UserOp::commutative(|_, _| {}) };
            world.allreduce_in_place(&mut [0u8], &op)
        }),
    ]);
}

#[test]
fn two_roots_that_call_nothing_more_learn_of_it_at_the_finish() {
    for (size, fabric) in [(2, Fabric::Shm), (3, Fabric::Tcp)] {
        Job::new(size, fabric).run(|world| {
            let (rank, root) = (world.rank(), if world.rank() == size - 1 { size - 1 } else { 0 });
            let result = world.broadcast(&mut [0u8], root).and_then(|()| world.finish());
            // A rank that has received from its root may be gone before the other root has spoken.
            if rank == root {
                assert_fails!(
                    result,
                    Error::Mismatch(_),
                    "from root 0",
                    format!("from root {}", size - 1)
                );
            }
        });
    }
}

#[test]
fn ranks_that_agree_finish_without_an_error() {
    Job::new(3, Fabric::any()).run(|world| {
        world.broadcast(&mut [0u8], 1).unwrap();
        world.finish().unwrap();
    });
}

/// Rank 1 only sends, any number of times, and then waits for a message.
#[test]
fn a_rank_that_has_gone_on_to_something_else_is_found_out() {
    for calls in [1, 100] {
        Job::new(2, Fabric::any()).run(|world| {
            if world.rank() == 0 {
                crate::harness::make_progress_until(&world, "gone on");
                assert_fails!(
                    world.broadcast(&mut [0u8], 1),
                    Error::Mismatch(_),
                    "broadcast of 1 bytes",
                    "rank 1"
                );
                return world.send(&[0u8], 1, 0).unwrap();
            }
            (0..calls).for_each(|_| world.broadcast(&mut [0u8; 0], 1).unwrap());
            crate::harness::side_channel::announce("gone on");
            world.recv(&mut [0u8], 0, 0).unwrap();
            assert_fails!(world.barrier(), Error::Mismatch(_));
        });
    }
}
