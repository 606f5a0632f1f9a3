//! Ranks that make different collective calls get an error, and neither a hang nor wrong data.

use weftlink::{Communicator, DataType, Error, Op, Result};
use weftlink_collectives::{Call, Collective};

use crate::harness::{Fabric, Guarded, Job, Memory, is_long_run};

const SUM: Collective = Collective::Allreduce(DataType::U32, Op::Sum);
/// Enough for the algorithms that are meant for large messages.
const LARGE: usize = 600_000;

fn call(collective: Collective, count: usize) -> Call {
    Call { collective, count }
}

fn run(world: &Communicator, call: Call) -> Result<()> {
    let (input_len, output_len) = call.bytes(world.size())?;
    let input = Guarded::new(input_len, Memory::Heap);
    let mut output = Guarded::new(output_len, Memory::Heap);
    // SAFETY: the buffers have the call's lengths.
    let result = unsafe { world.run(call, input.as_ptr(), output.as_mut_ptr()) };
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
            // A rank that needs nothing from the odd one can finish a broadcast, and hears later.
            if matches!(own.collective, Collective::Broadcast { .. }) {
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
    check(call(Collective::Allgather, 8), call(Collective::Allgather, 7));
    let broadcast = Collective::Broadcast { root: 0 };
    check(call(broadcast, 8), call(broadcast, 4));
}

#[test]
fn counts_differ_so_much_that_the_algorithms_do() {
    let scatter = Collective::ReduceScatter(DataType::U8, Op::Sum);
    let broadcast = Collective::Broadcast { root: 0 };
    for collective in [SUM, scatter, Collective::Allgather, Collective::Alltoall, broadcast] {
        check(call(collective, 2), call(collective, LARGE));
        check(call(collective, LARGE), call(collective, 2));
    }
}

#[test]
fn ops_differ() {
    check(call(SUM, 4), call(Collective::Allreduce(DataType::U32, Op::Max), 4));
}

#[test]
fn types_differ() {
    check(call(SUM, 4), call(Collective::Allreduce(DataType::F32, Op::Sum), 4));
    check(call(SUM, 4), call(Collective::Allreduce(DataType::U64, Op::Sum), 2));
}

#[test]
fn collectives_differ() {
    check(call(SUM, 4), call(Collective::Barrier, 0));
    check(call(Collective::Allgather, 8), call(Collective::Alltoall, 8));
}

/// With two roots nobody need wait, and with none nobody need send.
fn check_roots(root_of: fn(rank: usize, size: usize) -> usize) {
    for (size, fabric) in [(2, Fabric::Shm), (3, Fabric::Tcp), (5, Fabric::ChaosShm(0))] {
        for len in [8, LARGE] {
            Job::new(size, fabric).run(|world| {
                let root = root_of(world.rank(), size);
                let result = run(&world, call(Collective::Broadcast { root }, len));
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
