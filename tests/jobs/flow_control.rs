//! A sender that is far ahead of its receiver.

use weftlink::Any;

use crate::harness::{Fabric, Job, assert_same, memory_bytes, noise, scaled};

#[test]
fn a_flood_of_unexpected_bytes_waits_at_its_sender() {
    const LAST: u64 = u64::MAX;
    let flood_bytes = scaled(128 << 20, 32 << 20);
    for fabric in [Fabric::Shm, Fabric::Tcp, Fabric::ChaosShm(0), Fabric::ChaosTcp(7)] {
        for len in [60_000, 1 << 20] {
            Job::new(2, fabric).run(|world| {
                let count = flood_bytes / len;
                let source = noise(0, len + count);
                let message = |index: usize| &source[index..][..len];
                world.barrier().unwrap();
                if world.rank() == 0 {
                    let sent = world.scope(|scope| {
                        for index in 0..count {
                            scope.send(message(index), 1, index as u64)?;
                        }
                        scope.send::<u8>(&[], 1, LAST).map(drop)
                    });
                    return sent.unwrap();
                }
                let before = memory_bytes("VmHWM");
                world.recv::<u8>(&mut [], 0, LAST).unwrap();
                let growth = memory_bytes("VmHWM").saturating_sub(before);
                // A backend's own buffers are first touched now, which is over 4 MiB on libfabric.
                let most = (flood_bytes / 5).max(12 << 20);
                assert!(growth < most, "the receiver grew by {growth} bytes");
                let mut buffer = vec![0u8; len];
                for index in 0..count {
                    assert_eq!(world.recv(&mut buffer, 0, Any).unwrap().tag, index as u64);
                    assert_same(&buffer, message(index), index);
                }
            });
        }
    }
}

/// The count is above the credit, so the sender has to stop and be started again.
#[test]
fn more_messages_than_can_be_announced_arrive_in_order_both_ways() {
    let count = scaled(150_000, 45_000);
    for fabric in [Fabric::Shm, Fabric::Tcp, Fabric::ChaosShm(1)] {
        Job::new(2, fabric).run(|world| {
            let (other, numbers) = (1 - world.rank(), Vec::from_iter(0..count));
            let result = world.scope(|scope| {
                numbers.chunks(1).try_for_each(|number| scope.send(number, other, 0).map(drop))?;
                // In batches, since a message beyond the eager credit takes a round trip.
                for expected in numbers.chunks(5000) {
                    let mut batch = vec![usize::MAX; expected.len()];
                    world.scope(|inner| {
                        let receive = |buffer| inner.recv(buffer, other, 0).map(drop);
                        batch.chunks_mut(1).try_for_each(receive)
                    })?;
                    assert!(batch == expected);
                }
                Ok(())
            });
            result.unwrap();
        });
    }
}

#[test]
fn collectives_finish_while_unreceived_messages_hold_the_eager_credit() {
    const COUNT: usize = 12_000;
    for fabric in [Fabric::Shm, Fabric::Tcp, Fabric::ChaosShm(1)] {
        Job::new(3, fabric).run(|world| {
            let result = world.scope(|scope| {
                for to in (0..3).cycle().take(3 * COUNT) {
                    scope.send(&[1u8], to, 0)?;
                }
                for count in [1, 100_000] {
                    let mut data = vec![1u32; 3 * count];
                    world.allreduce_in_place(&mut data, weftlink::Op::Sum)?;
                    world.alltoall_in_place(&mut data)?;
                    world.allgather_in_place(&mut data)?;
                    assert!(data.iter().all(|&sum| sum == 3));
                }
                (0..3 * COUNT).try_for_each(|_| world.recv(&mut [0u8], Any, 0).map(drop))
            });
            result.unwrap();
        });
    }
}
