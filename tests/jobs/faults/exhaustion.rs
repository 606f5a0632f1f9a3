//! A receiver that is flooded, and a rank that runs out of something.

use std::fs::File;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use weftlink::{Any, Error, UserOp};

use super::fabrics;
use crate::common::{is_long_run, named_backend};
use crate::harness::{
    Fabric, Job, make_progress_until, meet_making_progress, memory_bytes, scaled, side_channel,
};

#[test]
fn a_flooded_receiver_stays_small_and_then_gets_every_message_in_order() {
    const LARGE: usize = 300_000;
    let is_full = is_long_run() && named_backend().is_none();
    let (small, large) =
        if is_full { (1_000_000, 1_000_000) } else { (scaled(120_000, 60_000), scaled(2000, 50)) };
    for fabric in fabrics() {
        // TCP would take minutes.
        let large = if fabric == Fabric::Tcp { large.min(60_000) } else { large };
        for (size, len, count) in
            [(2, 8, small), (2, LARGE, large), (4, 64, small / 3), (2, 1000, small)]
        {
            Job::new(size, fabric).run(|world| {
                // Each message starts with its number, in words that overlap.
                if world.rank() > 0 {
                    let words = Vec::from_iter(0..(count + len) as u64);
                    let sent = world.scope(|scope| {
                        (0..count).try_for_each(|it| {
                            scope.send(&words[it..][..len / 8], 0, it as u64).map(drop)
                        })?;
                        side_channel::announce(&format!("posted {}", world.rank()));
                        Ok(())
                    });
                    return sent.unwrap();
                }
                let before = if named_backend().is_some() { memory_bytes("VmHWM") } else { 0 };
                for sender in 1..size {
                    make_progress_until(&world, &format!("posted {sender}"));
                    while world.counters(sender).unwrap().unmatched_messages
                        < count.min(32_768) as u64
                    {
                        crate::harness::make_progress(&world);
                    }
                }
                let (mut next, mut buffer) = (vec![0; size], vec![0u64; len / 8]);
                for _ in 0..count * (size - 1) {
                    let status = world.recv(&mut buffer, Any, Any).unwrap();
                    let number = next[status.source];
                    assert_eq!(
                        (status.tag, buffer[0], buffer[len / 8 - 1]),
                        (number, number, number + len as u64 / 8 - 1)
                    );
                    next[status.source] += 1;
                }
                let peak = memory_bytes("VmHWM") - before;
                side_channel::note(format_args!(
                    "{} x {count} x {len} bytes on {fabric:?}: {} MiB",
                    size - 1,
                    peak >> 20
                ));
                assert!(peak < 64 << 20, "the receiver grew to {peak} bytes");
            });
        }
    }
}

fn lower(resource: Resource, limit: usize) {
    setrlimit(resource, Rlimit { current: Some(limit as u64), ..getrlimit(resource) }).unwrap();
}

fn take_every_descriptor() -> Vec<File> {
    lower(Resource::Nofile, 256);
    std::iter::from_fn(|| File::open("/dev/null").ok()).collect()
}

#[test]
fn out_of_descriptors() {
    for fabric in [Fabric::Shm, Fabric::Tcp].into_iter().filter(|_| named_backend().is_none()) {
        Job::new(2, fabric).run(|world| {
            if world.rank() == 0 {
                let taken = take_every_descriptor();
                assert_fails!(
                    world.send(&[0u8], 1, 0),
                    Error::PeerLost { .. },
                    "raise `ulimit -n`"
                );
                drop(taken);
            }
            side_channel::meet("done", world.rank(), 2);
        });
        // A caller waits until there is room to accept it.
        Job::new(2, fabric).run(|world| {
            if world.rank() == 1 {
                side_channel::wait_for("taken");
                let request = world.start_send(vec![1u8], 0, 0);
                side_channel::announce("dialled");
                return request.wait().0.unwrap();
            }
            let mut taken = take_every_descriptor();
            taken.pop();
            side_channel::announce("taken");
            taken.extend(File::open("/dev/null"));
            make_progress_until(&world, "dialled");
            let hasty = world.with_timeout(std::time::Duration::from_millis(100));
            assert_fails!(
                hasty.recv(&mut [0u8], Any, 0),
                Error::Timeout { .. } | Error::PeerLost { .. }
            );
            drop(taken);
            world.recv(&mut [0u8], Any, 0).unwrap();
        });
    }
}

/// Leaves this process that many bytes more for its heap.
fn limit_memory(bytes: usize) {
    lower(Resource::Data, memory_bytes("VmData") + bytes);
}

/// Leaves only small pieces of memory, for as long as the result lives.
fn take_the_memory() -> Vec<Vec<u8>> {
    let mut crumbs = Vec::from_iter((0..512).map(|_| vec![0u8; 4000]));
    crumbs.reserve(1 << 16);
    limit_memory(0);
    let mut loaf = Vec::new();
    while loaf.try_reserve(16 << 10).is_ok() {
        crumbs.push(std::mem::take(&mut loaf));
    }
    crumbs[..512].iter_mut().step_by(2).for_each(|crumb| *crumb = Vec::new());
    crumbs
}

#[test]
fn out_of_memory() {
    let job = || Job::new(2, Fabric::Shm);
    // For a collective's scratch, on its caller's stack and as a task.
    for op in [None, Some(UserOp::commutative(|_: &[u8], _: &mut [u8]| {}))] {
        job().run(|world| {
            let mut data = vec![0u8; 8 << 20];
            world.barrier().unwrap();
            meet_making_progress(&world, "ready");
            let _taken = (world.rank() == 0).then(take_the_memory);
            if world.rank() == 1 {
                side_channel::wait_for("failed");
            }
            let result = match &op {
                None => world.alltoall_in_place(&mut data),
                Some(op) => world.allreduce_in_place(&mut data, op),
            };
            side_channel::announce("failed");
            assert_fails!(
                result,
                Error::System(_) | Error::Abandoned { .. },
                "raise the memory limit"
            );
        });
    }
    // For requests.
    Job::new(1, Fabric::Shm).run(|world| {
        limit_memory(8 << 20);
        let channel = world.channel();
        // SAFETY: the buffer is empty.
        let post =
            |_| unsafe { channel.post_recv(&mut [0u8; 0][..], 0.into(), 0.into()) }.map(drop);
        assert_fails!(
            (0..).try_for_each(post),
            Error::System(_),
            "requests",
            "raise the memory limit"
        );
        crate::harness::exit_rank();
    });
    // For a flood.
    job().run(|world| {
        world.barrier().unwrap();
        if world.rank() == 0 {
            let _taken = take_the_memory();
            assert_fails!(
                world.recv(&mut [0u8], 1, 1),
                Error::PeerLost { .. },
                "ran out of memory"
            );
        } else {
            assert_fails!(
                (0..).try_for_each(|_| world.send(&[0u8; 100_000], 0, 0)),
                Error::PeerLost { .. }
            );
        }
    });
}
