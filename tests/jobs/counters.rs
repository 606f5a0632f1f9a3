//! The counters that are always on.

use weftlink::{Counters, Error, SharedBuffer};

use crate::harness::{Fabric, Job};

const LENGTHS: [usize; 5] = [0, 8, 8, 100_000, 3 << 20];

#[test]
fn both_ends_count_every_message_and_byte() {
    for fabric in [Fabric::Shm, Fabric::Tcp, Fabric::ChaosShm(1), Fabric::ChaosTcp(2)] {
        Job::new(2, fabric).run(|world| {
            let (other, total) = (1 - world.rank(), LENGTHS.iter().sum::<usize>() as u64);
            let mut buffer = vec![0u8; 3 << 20];
            for len in LENGTHS {
                match world.rank() {
                    0 => world.send(&buffer[..len], 1, 0).unwrap(),
                    _ => assert_eq!(world.recv(&mut buffer, 0, 0).unwrap().bytes, len),
                }
            }
            let counters = world.counters(other).unwrap();
            let sent = (counters.messages_sent, counters.bytes_sent);
            let received = (counters.messages_received, counters.bytes_received);
            let (forth, back) = if other == 1 { (sent, received) } else { (received, sent) };
            assert_eq!((forth, back), ((5, total), (0, 0)));

            let backend = world.backend(other).unwrap() + "/";
            assert!(
                counters.rails.iter().any(|it| it.device.starts_with(&backend)),
                "{counters:?}"
            );
            if other == 0 {
                // Offers have a short payload of their own.
                let carried: u64 = counters.rails.iter().map(|rail| rail.bytes_received).sum();
                assert!((total..total + 1000).contains(&carried), "{counters:?}");
            }
            assert!(matches!(world.counters(2), Err(Error::RankOutOfRange { .. })));
        });
    }
}

#[test]
fn queues_show_their_depths() {
    const FLOOD: u64 = 60_000;
    let depths = |it: Counters| [it.queued_sends, it.posted_receives, it.unmatched_messages];
    Job::new(1, Fabric::Shm).run(|world| {
        let now = || depths(world.counters(0).unwrap());
        let receives = [1, 2].map(|tag| world.start_recv(vec![0u8], 0, tag));
        let sends = Vec::from_iter((0..FLOOD).map(|_| world.start_send(vec![0u8; 64], 0, 0)));
        // The sender runs out of credit before the receiver has them all.
        while now()[0] + now()[2] < FLOOD {
            world.try_probe(0, 3).unwrap();
        }
        assert!(now()[0] > 0 && now()[1] == 2 && now()[2] > 0, "{:?}", now());
        (0..FLOOD).for_each(|_| assert_eq!(world.recv(&mut [0u8; 64], 0, 0).unwrap().bytes, 64));
        [1, 2].into_iter().for_each(|tag| world.send(&[0u8], 0, tag).unwrap());
        receives.into_iter().for_each(|receive| assert!(receive.wait().0.is_ok()));
        sends.into_iter().for_each(|send| send.wait().0.unwrap());
        assert_eq!(now(), [0; 3]);
    });
}

#[test]
fn a_registration_and_a_read_are_counted() {
    Job::new(2, Fabric::Shm).run(|world| {
        let buffer = SharedBuffer::<u8>::zeroed(1 << 20).unwrap();
        world.barrier().unwrap();
        if world.rank() == 1 {
            world.recv(&mut vec![0u8; 1 << 20], 0, 0).unwrap();
            // It reads the message, and the sender does not see that on the rail.
            assert!(world.counters(0).unwrap().rails[0].bytes_received > 1 << 20);
            return;
        }
        world.send(&buffer, 1, 0).unwrap();
        // A backend may pin it first.
        let rail = world.counters(1).unwrap().rails.remove(0);
        assert!((1..=2).contains(&rail.registrations) && rail.bytes_sent < 1000, "{rail:?}");
    });
}

#[test]
fn a_post_that_finds_no_room_is_counted() {
    Job::new(2, Fabric::ChaosShm(1)).run(|world| {
        (0..200)
            .for_each(|_| world.allreduce_in_place(&mut [0u8; 1000], weftlink::Op::Sum).unwrap());
        world.allreduce_in_place(&mut vec![0u8; 4 << 20], weftlink::Op::Sum).unwrap();
        assert!(world.counters(1 - world.rank()).unwrap().retries > 0);
    });
}
