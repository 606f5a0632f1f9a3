//! Device memory on backends that cannot reach it.

use weftlink::{Error, Vendor};
use weftlink_engine::{Envelope, RawBuffer, Selector, Ticket};

use crate::buffer::noise;
use crate::fabric::{Fabric, how_many, options};
use crate::pair::{Memory, Pair, RECEIVER, SENDER, eventually, open};
use crate::runtimes::{Count, Turn, count, fail_copy, hold_copies};

const SHM: Fabric = Fabric { name: "shm", chaos_seed: None, pulls: false };
const LONG: usize = 6 << 20;

fn pair(fabric: Fabric) -> Pair {
    Pair::new([fabric.backend(), fabric.backend()], &[])
}

#[test]
fn any_mixture_of_places_and_lengths_arrives() {
    let turn = Turn::take();
    let [cuda, rocm] = turn.gpus().map(Some);
    let lengths =
        [0, 1, 64, 4097, 32 << 10, (128 << 10) + 1, 256 << 10, (256 << 10) + 1, 1_300_001];
    let seeds = (0..how_many(3, 16)).map(Some).filter(|_| crate::common::named_backend().is_none());
    for (chaos_seed, seed) in [None].into_iter().chain(seeds).zip(0..) {
        for plain in Fabric::plain() {
            let (fabric, mut rng) =
                (Fabric { chaos_seed, ..plain }, fastrand::Rng::with_seed(seed));
            println!("{fabric:?}");
            let mut messages = Vec::from_iter((0..30).map(|index| {
                let bytes = noise(index, lengths[index as usize % lengths.len()]);
                let [from, to] = [(); 2].map(|()| rng.choice([None, cuda, rocm]).unwrap());
                let room = vec![0; bytes.len() + rng.usize(..2) * 100];
                (Memory::new(from, &bytes), Memory::new(to, &room), bytes)
            }));
            // All are under way at once, and some come before their receives.
            let (mut pair, mut sends, mut receives) = (pair(fabric), Vec::new(), Vec::new());
            while sends.len().min(receives.len()) < messages.len() {
                match (rng.bool(), sends.len(), receives.len()) {
                    (true, next @ ..30, _) => {
                        sends.push(pair.send(messages[next].0.detected()).unwrap())
                    }
                    (_, _, next @ ..30) => {
                        receives.push(pair.receive(messages[next].1.detected()).unwrap())
                    }
                    _ => {}
                }
                (0..rng.usize(..20)).for_each(|_| pair.drive_until(|_| Some(())));
            }
            for ((_, buffer, bytes), receive) in messages.iter().zip(receives) {
                assert_eq!(pair.finish(RECEIVER, receive).unwrap().len, bytes.len());
                let (found, len) = (buffer.read(), bytes.len());
                assert!(found[..len] == *bytes && found[len..].iter().all(|&byte| byte == 0));
            }
            sends.into_iter().for_each(|send| _ = pair.finish(SENDER, send).unwrap());
        }
    }
}

#[test]
fn copies_overlap_within_a_fixed_amount_of_pinned_memory() {
    let turn = Turn::take();
    for gpu in turn.gpus() {
        let (vendor, bytes) = (gpu.info().vendor, noise(0, 4 * LONG));
        let (mut data, mut buffer) =
            (Memory::new(Some(gpu), &bytes), Memory::new(Some(gpu), &vec![0; bytes.len()]));
        let (mut pair, before, mut most) = (pair(SHM), count(vendor, Count::BytesStaged), 0);
        let (receive, send) =
            (pair.receive(buffer.detected()).unwrap(), pair.send(data.detected()).unwrap());
        pair.drive_until(|pair| {
            most = most.max(count(vendor, Count::CopiesUnderWay));
            pair.ends[RECEIVER].take(receive)
        })
        .unwrap();
        pair.finish(SENDER, send).unwrap();
        assert!(buffer.read() == bytes && most >= 4, "{most} copies at once");
        assert!(count(vendor, Count::BytesStaged) - before >= 2 * bytes.len());
        assert_eq!(count(vendor, Count::BytesPinned), 2 * (8 << 20));
    }
}

#[test]
fn a_receiver_whose_gpu_is_behind_waits_for_it_and_ends_only_with_the_last_copy() {
    let turn = Turn::take();
    for gpu in turn.gpus() {
        let (vendor, bytes) = (gpu.info().vendor, noise(0, LONG));
        let (mut data, mut buffer) =
            (Memory::new(None, &bytes), Memory::new(Some(gpu), &vec![0; LONG]));
        let mut pair = pair(SHM);
        hold_copies(vendor, true);
        let (receive, send) =
            (pair.receive(buffer.detected()).unwrap(), pair.send(data.detected()).unwrap());
        pair.finish(SENDER, send).unwrap();
        pair.pass([None; 2], 1);
        // Not even the sender's end keeps it from finishing.
        pair.ends[SENDER].remove_peer(pair.peers[SENDER]);
        (0..5000).for_each(|_| pair.drive_until(|_| Some(())));
        assert!(pair.ends[RECEIVER].take(receive).is_none());
        hold_copies(vendor, false);
        pair.finish(RECEIVER, receive).unwrap();
        assert!(buffer.read() == bytes);
    }
}

#[test]
fn cancelling_waits_for_the_copies_under_way() {
    let turn = Turn::take();
    for (gpu, end) in turn.gpus().into_iter().flat_map(|gpu| [(gpu, SENDER), (gpu, RECEIVER)]) {
        let vendor = gpu.info().vendor;
        let mut memory =
            [0, 1].map(|side| Memory::new((side == end).then_some(gpu), &noise(0, LONG)));
        let mut pair = pair(SHM);
        hold_copies(vendor, true);
        let tickets =
            [pair.send(memory[0].detected()).unwrap(), pair.receive(memory[1].detected()).unwrap()];
        pair.drive_until(|_| (count(vendor, Count::CopiesUnderWay) > 0).then_some(()));
        pair.ends[end].withdraw(tickets[end]);
        assert!(pair.ends[end].take(tickets[end]).is_none());
        pair.ends[end].force_end(tickets[end]);
        assert_eq!(count(vendor, Count::CopiesUnderWay), 0);
        memory[end] = Memory::new(None, &[]);
        let other = pair.finish(1 - end, tickets[1 - end]);
        assert!(matches!(other, Err(Error::Abandoned { .. })), "{other:?}");
        hold_copies(vendor, false);
        pair.pass([Some(gpu); 2], 1 << 20);
    }
}

#[test]
fn a_copy_that_fails_ends_both_sides_with_its_cause() {
    let turn = Turn::take();
    for (gpu, end) in turn.gpus().into_iter().flat_map(|gpu| [(gpu, SENDER), (gpu, RECEIVER)]) {
        let mut memory =
            [0, 1].map(|side| Memory::new((side == end).then_some(gpu), &noise(0, LONG)));
        let mut pair = pair(SHM);
        fail_copy(gpu.info().vendor, 2);
        let tickets =
            [pair.send(memory[0].detected()).unwrap(), pair.receive(memory[1].detected()).unwrap()];
        let error = pair.finish(end, tickets[end]).unwrap_err().to_string();
        assert!(error.contains("copy") && error.contains(&gpu.info().to_string()), "{error}");
        assert!(matches!(pair.finish(1 - end, tickets[1 - end]), Err(Error::Abandoned { .. })));
        pair.pass([Some(gpu); 2], 1 << 20);
    }
}

#[test]
fn stalled_peers_cannot_keep_the_slots_from_another() {
    let turn = Turn::take();
    let bytes = noise(0, LONG);
    let (mut data, mut unread) = (Memory::new(Some(turn.gpus()[0]), &bytes), vec![0u8; LONG]);
    let mut buffer = Memory::new(None, &vec![0; LONG]);
    let (mut pair, mut stalled) = (pair(SHM), Vec::new());
    for _ in 0..18 {
        let (mut other, sender) = (open(SHM.backend(), &options()), &mut pair.ends[SENDER]);
        let to = sender.add_peer(other.address().clone(), None);
        let any = Selector { peer: None, context: 0, tag: None };
        // SAFETY: the memory outlives the endpoints, and this one thread writes it.
        let _: [Ticket; 2] = unsafe {
            [
                sender.post_send_from(to, Envelope::default(), data.detected(), false).unwrap(),
                other.post_receive_into(any, RawBuffer::host(&raw mut unread[..])).unwrap(),
            ]
        };
        // It stops polling once the part that it has asked for is coming.
        let mark = 200 << 10;
        unread[mark..][..8].fill(0);
        eventually(|| {
            _ = (sender.progress(), other.progress());
            (unread[mark..][..8] == bytes[mark..][..8]).then_some(())
        });
        stalled.push(other);
    }
    pair.transfer(data.detected(), buffer.detected());
    assert!(buffer.read() == bytes);
    assert_eq!(count(Vendor::Cuda, Count::BytesPinned), 8 << 20);
}

#[test]
fn a_buffer_that_overruns_its_allocation_or_is_too_small_is_refused() {
    let turn = Turn::take();
    for gpu in turn.gpus() {
        let (mut data, mut buffer) =
            (Memory::new(None, &[1; 101]), Memory::new(Some(gpu), &[0; 100]));
        let mut pair = pair(SHM);
        let too_long = std::ptr::slice_from_raw_parts(buffer.bytes().cast(), 1000);
        let too_long = RawBuffer::detect(too_long).unwrap();
        for error in [pair.send(too_long), pair.receive(too_long)].map(Result::unwrap_err) {
            assert!(error.to_string().contains("runs past the memory"), "{error}");
        }
        let (receive, _) = (pair.receive(buffer.detected()).unwrap(), pair.send(data.detected()));
        assert!(matches!(pair.finish(RECEIVER, receive), Err(Error::MessageTooLarge { .. })));
        assert_eq!(buffer.read(), [0; 100]);
    }
}
