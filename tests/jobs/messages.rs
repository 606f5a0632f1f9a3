//! Blocking sends and receives: every size, and how they are matched.

use weftlink::{Any, Communicator, SharedBuffer};

use crate::harness::{
    Fabric, Guarded, Job, Memory, assert_same, named_backend, noise, scaled, set_receiver_pulls,
    side_channel,
};

/// Each side of: a ring slot, a fragment (chaos, shm and TCP), the eager limit, and the length from
/// which TCP writes.
const EDGES: [usize; 9] = [0, 32, 96, 1024, 4096, 16 << 10, 128 << 10, 256 << 10, 768 << 10];

fn every_length() -> impl Iterator<Item = usize> {
    EDGES.into_iter().flat_map(|edge| [edge, edge + 1]).chain([
        5000,
        50_000,
        600_000,
        scaled(3_000_001, 1_100_001),
    ])
}

/// Rank 0 sends one message to rank 1, whose receive comes before it or after it.
fn transfer(world: &Communicator, len: usize, memory: Memory, is_expected: bool) {
    println!("{len} bytes in {memory:?}, expected: {is_expected}");
    let (tag, message) = (len as u64, noise(len as u64 + u64::from(is_expected), len));
    if world.rank() == 0 {
        if is_expected {
            world.recv::<u8>(&mut [], 1, tag).unwrap();
        }
        let mut data = Guarded::holding(&message, memory);
        world.send(&data, 1, tag).unwrap();
        assert_same(&data, &message, "the sender's buffer");
        // A send that has returned no longer needs its buffer.
        data.fill(0);
        return;
    }
    let mut buffer = Guarded::new(len + 5, memory);
    let status = if is_expected {
        world.scope(|scope| {
            let receive = scope.recv(&mut buffer, 0, tag)?;
            world.send::<u8>(&[], 0, tag)?;
            Ok(receive.wait()?.0)
        })
    } else {
        assert_eq!(world.probe(0, tag).unwrap().bytes, len);
        world.recv(&mut buffer, 0, tag)
    };
    let status = status.unwrap();
    assert_eq!((status.source, status.tag, status.bytes), (0, tag, len));
    assert_same(&buffer[..len], &message, "the message");
    assert!(buffer.is_untouched_from(len));
}

/// Two ranks try every path that a message can take on their fabric.
pub(crate) fn transfer_every_length(world: &Communicator) {
    for (pulls, memory) in [(false, Memory::Odd), (true, Memory::Odd), (false, Memory::SharedOdd)] {
        set_receiver_pulls(world, pulls);
        for len in every_length() {
            transfer(world, len, memory, true);
            transfer(world, len, memory, false);
        }
    }
}

#[test]
fn every_length_arrives_expected_or_not() {
    let chaos = Fabric::seeds(2).into_iter();
    let chaos = chaos.flat_map(|seed| [Fabric::ChaosShm(seed), Fabric::ChaosTcp(seed)]);
    for fabric in [Fabric::Shm, Fabric::Tcp, Fabric::TcpV6].into_iter().chain(chaos) {
        Job::new(2, fabric).run(|world| transfer_every_length(&world));
    }
}

#[test]
fn a_message_in_shared_memory_needs_nothing_more_of_its_sender() {
    Job::new(2, Fabric::Shm).run(|world| {
        let message = noise(1, 8 << 20);
        world.barrier().unwrap();
        if world.rank() == 0 {
            let mut buffer = SharedBuffer::zeroed(message.len()).unwrap();
            buffer.copy_from_slice(&message);
            let request = world.start_send(buffer, 1, 0);
            side_channel::wait_for("received");
            request.wait().0.unwrap();
        } else {
            let mut buffer = Guarded::new(message.len(), Memory::Shared);
            world.recv(&mut buffer, 0, 0).unwrap();
            side_channel::announce("received");
            assert_same(&buffer, &message, "the message");
        }
    });
}

#[test]
fn a_rank_sends_to_itself() {
    for size in [1, 2] {
        Job::new(size, Fabric::any()).run(|world| {
            for len in every_length() {
                let message = noise(len as u64, len);
                let mut buffer = Guarded::new(len, Memory::Odd);
                let request = world.start_send(message.clone(), world.rank(), 1);
                assert_eq!(world.recv(&mut buffer, Any, 1).unwrap().source, world.rank());
                request.wait().0.unwrap();
                assert_same(&buffer, &message, "sent first");

                let request = world.start_recv(vec![0u8; len], world.rank(), 2);
                world.send(&message, world.rank(), 2).unwrap();
                let (status, buffer) = request.wait();
                assert_eq!(status.unwrap().bytes, len);
                assert_same(&buffer, &message, "received first");
            }
        });
    }
}

#[test]
fn short_messages_do_not_overtake_long_ones() {
    for fabric in Fabric::sample() {
        Job::new(2, fabric).run(|world| {
            let lens = [900_000, 1, 70_000, 0, 3000, 300_000, 8].repeat(scaled(4, 2));
            let messages = lens.iter().zip(0..).map(|(&len, seed)| noise(seed, len));
            if world.rank() == 0 {
                let requests: Vec<_> = messages.map(|data| world.start_send(data, 1, 5)).collect();
                requests.into_iter().for_each(|request| request.wait().0.unwrap());
            } else {
                let mut buffer = vec![0u8; 900_000];
                for (index, message) in messages.enumerate() {
                    let status = world.recv(&mut buffer, 0, Any).unwrap();
                    assert_same(&buffer[..status.bytes], &message, index);
                }
            }
        });
    }
}

#[test]
fn tags_choose_among_waiting_messages() {
    const TAGS: [u64; 5] = [0, 1, 1 << 32, 1 << 63, u64::MAX];
    for fabric in Fabric::sample() {
        Job::new(2, fabric).run(|world| {
            let message = |index: usize| noise(index as u64, [8, 400_000][index % 2]);
            if world.rank() == 0 {
                let requests = [0, 1, 2, 3, 4].map(|at| world.start_send(message(at), 1, TAGS[at]));
                requests.into_iter().for_each(|request| request.wait().0.unwrap());
            } else {
                let mut buffer = vec![0u8; 400_000];
                for index in [4, 1, 3, 0, 2] {
                    let status = world.recv(&mut buffer, 0, TAGS[index]).unwrap();
                    assert_eq!(status.tag, TAGS[index]);
                    assert_same(&buffer[..status.bytes], &message(index), index);
                }
            }
        });
    }
}

#[test]
fn a_message_goes_to_the_oldest_receive_that_takes_it() {
    for fabric in Fabric::sample() {
        Job::new(2, fabric).run(|world| {
            if world.rank() == 0 {
                world.barrier().unwrap();
                for (value, tag) in [(1u8, 7), (2, 7), (3, 7), (4, 7), (0, 8)] {
                    world.send(&[value], 1, tag).unwrap();
                }
                return;
            }
            let requests = [
                world.start_recv(vec![9u8], 0, 8),
                world.start_recv(vec![9u8], Any, 7),
                world.start_recv(vec![9u8], 0, 7),
                world.start_recv(vec![9u8], Any, Any),
                world.start_recv(vec![9u8], 0, Any),
            ];
            world.barrier().unwrap();
            assert_eq!(requests.map(|request| request.wait().1[0]), [0, 1, 2, 3, 4]);
        });
    }
}

#[test]
fn any_source_hears_every_rank_in_its_own_order() {
    let each = scaled(60, 20) as u64;
    for fabric in Fabric::sample().into_iter().chain([Fabric::Mixed]) {
        Job::new(5, fabric).run(|world| {
            let message = |rank: usize, index: u64| {
                noise(rank as u64 * each + index, if index % 20 == 7 { 300_000 } else { 40 })
            };
            if world.rank() != 0 {
                let send = |index| world.send(&message(world.rank(), index), 0, index).unwrap();
                return (0..each).for_each(send);
            }
            let (mut next, mut buffer) = ([0; 5], vec![0u8; 300_000]);
            for _ in 0..4 * each {
                let status = world.recv(&mut buffer, Any, Any).unwrap();
                assert_eq!(status.tag, next[status.source]);
                assert_same(&buffer[..status.bytes], &message(status.source, status.tag), "data");
                next[status.source] += 1;
            }
            assert_eq!(next, [0, each, each, each, each]);
        });
    }
}

#[test]
fn a_probe_describes_a_message_and_leaves_it() {
    for fabric in Fabric::sample() {
        Job::new(2, fabric).run(|world| {
            assert_eq!(world.try_probe(Any, Any).unwrap(), None);
            side_channel::meet("nothing sent", world.rank(), 2);
            if world.rank() == 0 {
                world.send(&[1u16, 2, 3], 1, 10).unwrap();
                return world.send(&noise(0, 1 << 20), 1, 11).unwrap();
            }
            side_channel::wait_until(|| world.try_probe(Any, 11).unwrap().is_some());
            let (first, second) = (world.probe(Any, Any).unwrap(), world.probe(0, 11).unwrap());
            assert_eq!((first.source, first.tag, first.bytes), (0, 10, 6));
            assert_eq!((second.source, second.tag, second.bytes), (0, 11, 1 << 20));
            assert_eq!(world.try_probe(0, 12).unwrap(), None);
            assert_eq!(world.try_probe(1, Any).unwrap(), None);
            assert_eq!(world.recv(&mut [0u16; 3], Any, Any).unwrap(), first);
            assert_eq!(world.try_probe(0, Any).unwrap(), Some(second));
            assert_eq!(world.recv(&mut vec![0u8; 1 << 20], Any, Any).unwrap(), second);
        });
    }
}

#[test]
fn what_a_rank_sent_can_be_received_after_it_has_exited() {
    for fabric in Fabric::sample() {
        Job::new(2, fabric).run(|world| {
            let messages = [0, 8, 3000, 60_000].map(|len| noise(3, len));
            if world.rank() == 0 {
                return messages.iter().for_each(|message| world.send(message, 1, 0).unwrap());
            }
            // The link has to be accepted, but no receive is posted until the sender is gone.
            side_channel::wait_until(|| world.try_probe(0, 99).is_err());
            side_channel::wait_for_exit(0);
            for message in messages {
                let mut buffer = vec![0u8; message.len()];
                world.recv(&mut buffer, 0, 0).unwrap();
                assert_same(&buffer, &message, "the message");
            }
            assert_fails!(world.recv(&mut [0u8], 0, 0), weftlink::Error::PeerLost { .. }, "rank 0");
        });
    }
}

#[test]
fn a_sender_on_a_warm_link_finishes_while_its_receiver_computes() {
    for fabric in [Fabric::Shm, Fabric::Tcp] {
        Job::new(2, fabric).run(|world| {
            world.barrier().unwrap();
            if world.rank() == 0 {
                return (0..20u64).for_each(|index| world.send(&[index; 50], 1, 0).unwrap());
            }
            // libfabric does not say when its sockets have delivered, so there the receiver has to.
            if named_backend() == Some("ofi")
                && std::env::var("FI_PROVIDER").as_deref() != Ok("shm")
            {
                while world.try_probe(0, 1).is_ok() {}
            }
            side_channel::wait_for_exit(0);
            // A reply that can go nowhere must not cost the messages that are already here.
            let _ = world.send(&[0u8], 0, 0);
            for index in 0..20u64 {
                let mut buffer = [0; 50];
                world.recv(&mut buffer, 0, 0).unwrap();
                assert_eq!(buffer, [index; 50]);
            }
        });
    }
}

#[test]
fn threads_share_a_communicator() {
    for fabric in Fabric::sample() {
        Job::new(2, fabric).run(|world| {
            let (world, other) = (&world, 1 - world.rank());
            let ping_pong = move |tag: u64| {
                for round in 0..scaled(60, 6) as u64 {
                    let message = noise(tag << 32 | round, [8, 2000, 300_000][round as usize % 3]);
                    let mut buffer = vec![0u8; message.len()];
                    if world.rank() as u64 == tag % 2 {
                        world.send(&message, other, tag).unwrap();
                        world.recv(&mut buffer, other, tag).unwrap();
                    } else {
                        world.recv(&mut buffer, other, tag).unwrap();
                        world.send(&buffer, other, tag).unwrap();
                    }
                    assert_same(&buffer, &message, tag);
                }
            };
            std::thread::scope(|threads| {
                // It blocks throughout, and is then woken by a thread of its own process.
                let sleeper = threads.spawn(|| world.recv(&mut [0u8], world.rank(), 99).unwrap());
                let players = [0, 1, 2].map(|tag| threads.spawn(move || ping_pong(tag)));
                for round in 0..scaled(60, 6) as u32 {
                    let mut sum = [round];
                    world.allreduce_in_place(&mut sum, weftlink::Op::Sum).unwrap();
                    assert_eq!(sum, [2 * round]);
                }
                players.into_iter().for_each(|player| player.join().unwrap());
                world.send(&[1u8], world.rank(), 99).unwrap();
                assert_eq!(sleeper.join().unwrap().bytes, 1);
            });
        });
    }
}
