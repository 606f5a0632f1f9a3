//! A peer that lives but does not answer. Rank 0 has a short timeout, and stops rank 1.

use std::time::{Duration, Instant};

use weftlink::{Any, Communicator, Error, Op, Result};

use crate::common::scale;
use crate::harness::{
    Fabric, Guarded, Job, Memory, assert_same, is_long_run, make_progress, make_progress_until,
    noise, set_receiver_pulls, side_channel,
};

/// More than any fabric buffers.
const LONG: usize = 24 << 20;

type Call<'a> = Box<dyn Fn() -> Result<()> + Sync + 'a>;

/// It bounds start-up too, so it has to be generous on a busy machine, and more so on a slow one.
fn short_timeout() -> Duration {
    Duration::from_secs(if scale() > 1 { 5 } else { 2 })
}

fn with_impatient_rank_0(body: impl Fn(Communicator, Fabric)) {
    let fabrics = if is_long_run() { Fabric::sample() } else { vec![Fabric::Shm, Fabric::Tcp] };
    for fabric in fabrics {
        Job::new(2, fabric).run_unstarted(|rank, builder| {
            side_channel::meet("started", rank, 2);
            let builder = if rank == 0 { builder.timeout(short_timeout()) } else { builder };
            body(builder.init().unwrap(), fabric);
        });
    }
}

#[test]
fn every_blocking_call_ends_at_the_timeout_and_names_the_rank() {
    with_impatient_rank_0(|world, fabric| {
        let window = world.window(8).unwrap();
        if world.rank() == 1 {
            make_progress_until(&world, "timed out");
            world.recv::<u8>(&mut [], 0, 9).unwrap();
            assert_eq!(world.try_probe(0, 1).unwrap(), None, "the send was not withdrawn");
            assert_fails!(world.barrier(), Error::Abandoned { .. }, "rank 0", "timed out");
            return world.send(&[5u8], 0, 2).unwrap();
        }
        side_channel::stop(1);
        let long = noise(0, 1 << 20);
        let mut calls: Vec<(&str, Call<'_>)> = vec![
            ("rank 1", Box::new(|| world.send(&long, 1, 1))),
            ("rank 1", Box::new(|| world.recv(&mut [0u8], 1, 2).map(drop))),
            ("any rank", Box::new(|| world.recv(&mut [0u8], Any, 2).map(drop))),
            ("rank 1", Box::new(|| world.probe(1, 3).map(drop))),
            ("rank 1", Box::new(|| world.start_recv(vec![0u8], 1, 4).wait().0.map(drop))),
            ("rank 1", Box::new(|| world.allreduce_in_place(&mut [0u8], Op::Sum))),
        ];
        if fabric == Fabric::Tcp {
            calls.push(("rank 1", Box::new(|| window.fetch_add(1, 1, 0).map(drop))));
            calls.push(("rank 1", Box::new(|| window.get(&mut [0u8; 8], 1, 0))));
        }
        // All at once, so that the test takes one timeout.
        std::thread::scope(|threads| {
            for (named, call) in &calls {
                threads.spawn(move || {
                    let started = Instant::now();
                    let result = call();
                    if let Err(Error::Timeout { after, .. }) = result {
                        assert_eq!(after, short_timeout());
                    }
                    assert_fails!(result, Error::Timeout { .. }, *named);
                    assert!(started.elapsed() >= short_timeout());
                });
            }
        });
        side_channel::announce("timed out");
        side_channel::resume(1);
        world.send::<u8>(&[], 1, 9).unwrap();
        let mut buffer = [0u8];
        world.recv(&mut buffer, 1, 2).unwrap();
        assert_eq!(buffer, [5]);
    });
}

#[test]
fn a_receive_that_timed_out_halfway_no_longer_changes_its_buffer() {
    with_impatient_rank_0(|world, _| {
        set_receiver_pulls(&world, false);
        world.barrier().unwrap();
        // The ranks take turns, or the whole message could pass before one is stopped.
        if world.rank() == 1 {
            let request = world.start_send(vec![1u8; LONG], 0, 0);
            make_progress_until(&world, "offered");
            side_channel::meet("both have paused", 1, 2);
            side_channel::wait_for("accepted");
            (0..100).for_each(|_| make_progress(&world));
            side_channel::announce("under way");
            side_channel::wait_for("timed out");
            // It succeeds if it hands the rest to the fabric before it hears.
            if let Err(error) = request.wait().0 {
                assert!(error.to_string().contains("rank 0"), "{error}");
            }
            return;
        }
        let mut buffer = Guarded::new(LONG, Memory::Heap);
        side_channel::wait_until(|| world.try_probe(1, 0).unwrap().is_some());
        side_channel::announce("offered");
        side_channel::meet("both have paused", 0, 2);
        let result = world.scope(|scope| {
            scope.recv(&mut buffer, 1, 0)?;
            (0..100).for_each(|_| make_progress(&world));
            side_channel::announce("accepted");
            side_channel::wait_for("under way");
            side_channel::stop(1);
            Ok(())
        });
        assert_fails!(result, Error::Timeout { .. }, "rank 1");
        assert_eq!(buffer[0], 1, "the transfer had not begun");
        buffer.fill(2);
        side_channel::announce("timed out");
        side_channel::resume(1);
        while world.try_probe(1, 9).is_ok() {}
        assert_same(&buffer, &vec![2; LONG], "the buffer");
    });
}

#[test]
fn what_is_written_to_a_buffer_after_its_send_timed_out_is_never_received() {
    with_impatient_rank_0(|world, _| {
        set_receiver_pulls(&world, true);
        world.barrier().unwrap();
        let memories = [Memory::Heap, Memory::Shared];
        if world.rank() == 1 {
            world.probe(0, 1).unwrap();
            side_channel::announce("offered");
            side_channel::wait_for("overwritten");
            // Both start before this rank has polled, and so before it hears of the withdrawals.
            let requests = [0, 1].map(|tag| world.start_recv(vec![0u8; 1 << 20], 0, tag));
            for request in requests {
                let result = request.wait().0;
                assert_fails!(result, Error::Abandoned { .. } | Error::PeerLost { .. }, "rank 0");
            }
            return side_channel::announce("refused");
        }
        let mut buffers = memories.map(|memory| Guarded::new(1 << 20, memory));
        let result = world.scope(|scope| {
            scope.send(&buffers[0], 1, 0)?;
            scope.send(&buffers[1], 1, 1)?;
            make_progress_until(&world, "offered");
            Ok(())
        });
        assert_fails!(result, Error::Timeout { .. }, "rank 1");
        buffers.iter_mut().for_each(|buffer| buffer.fill(2));
        side_channel::announce("overwritten");
        make_progress_until(&world, "refused");
    });
}
