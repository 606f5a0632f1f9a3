//! Long messages that their sender writes into the allocator's memory.

use weftlink::Communicator;

use crate::harness::{
    Fabric, Guarded, Job, Memory, assert_same, make_progress, noise, side_channel,
};

/// `weftlink run` gives each rank a core, and these tests may have to share.
fn as_if_on_its_own_core(world: &Communicator) {
    // SAFETY: the endpoint stays in its place.
    unsafe { world.channel().endpoint().with_endpoint(|it| it.config_mut().crowded = false) };
}

#[test]
fn every_mix_of_memory_arrives_whole() {
    let chaos = Fabric::seeds(4).into_iter().map(Fabric::ChaosShm);
    for fabric in chaos.chain([Fabric::Shm]) {
        Job::new(2, fabric).run(|world| {
            as_if_on_its_own_core(&world);
            for len in [128 << 10, (256 << 10) + 1, (1 << 20) + 8191, (1 << 20) + 8192, 3_000_001] {
                let message = noise(len as u64, len);
                for from in [Memory::Odd, Memory::SharedOdd] {
                    if world.rank() == 0 {
                        let mut data = Guarded::holding(&message, from);
                        world.send(&data, 1, 0).unwrap();
                        data.fill(0);
                        continue;
                    }
                    let mut buffer = Guarded::new(len + 5000, Memory::SharedOdd);
                    assert_eq!(world.recv(&mut buffer, 0, 0).unwrap().bytes, len);
                    assert_same(&buffer[..len], &message, "the message");
                    assert!(buffer.is_untouched_from(len));
                }
            }
        });
    }
}

#[test]
fn a_sender_that_stops_halfway_cannot_change_the_buffer_of_a_cancelled_receive() {
    const LONG: usize = 96 << 20;
    Job::new(2, Fabric::Shm).run(|world| {
        world.barrier().unwrap();
        if world.rank() == 1 {
            // It fails if it hears of the cancellation first.
            let _ = world.send(&vec![1u8; LONG], 0, 0);
            return side_channel::announce("written");
        }
        let mut buffer = Guarded::holding(&vec![0; LONG], Memory::Shared);
        let early = buffer[1 << 20..].as_ptr();
        world.probe(1, 0).unwrap();
        let cancelled = world.scope(|scope| {
            let _receive = scope.recv(&mut buffer, 1, 0)?;
            side_channel::wait_until(|| {
                make_progress(&world);
                // SAFETY: it is mapped, and any value will do.
                unsafe { early.read_volatile() == 1 }
            });
            side_channel::stop(1);
            world.probe(9, 0).map(drop)
        });
        assert!(cancelled.is_err());
        buffer.fill(2);
        side_channel::resume(1);
        side_channel::wait_until(|| {
            make_progress(&world);
            side_channel::has_happened("written")
        });
        assert_same(&buffer, &vec![2; LONG], "the buffer");
    });
}
