//! Memory that its owner has registered.

use std::os::fd::AsFd;
use std::sync::Arc;

use weftlink::{Error, Gpu};
use weftlink_engine::{Claim, RawBuffer, Registration};

use crate::buffer::noise;
use crate::direct::{LONG, measure, pair_on};
use crate::nic::Nic;
use crate::pair::{Memory, Pair, RECEIVER, SENDER};
use crate::runtimes::{Count, Turn, count, hold_copies};

fn part(whole: *mut [u8], start: usize, len: usize) -> *mut [u8] {
    std::ptr::slice_from_raw_parts_mut(whole.cast::<u8>().wrapping_add(start), len)
}

fn register(pair: &mut Pair, end: usize, bytes: *mut [u8], as_dma_buf: bool) -> Registration {
    let gpu = Gpu::holding(bytes.cast()).unwrap();
    let exported =
        gpu.filter(|_| as_dma_buf).map(|gpu| gpu.export(bytes.addr(), bytes.len()).unwrap());
    let claim = match &exported {
        Some(exported) => Claim::DmaBuf { file: exported.file.as_fd(), offset: exported.offset },
        None if gpu.is_some() => Claim::Device,
        None => Claim::Host,
    };
    // SAFETY: the memory outlives the pair.
    unsafe { pair.ends[end].register(bytes, claim) }.unwrap()
}

#[test]
fn transfers_within_it_are_written_and_register_nothing() {
    let turn = Turn::take();
    let [cuda, rocm] = turn.gpus().map(Some);
    for (gpu, as_dma_buf) in
        [(None, false), (cuda, false), (cuda, true), (rocm, false), (rocm, true)]
    {
        let (nic, bytes) = (Nic::new(true, false), noise(0, 4 * LONG));
        let mut memory = [Memory::new(gpu, &bytes), Memory::new(gpu, &vec![0; bytes.len()])];
        let (whole, mut pair) = (memory.each_mut().map(Memory::bytes), pair_on(&nic, &[]));
        let ids = [SENDER, RECEIVER].map(|end| register(&mut pair, end, whole[end], as_dma_buf));
        let overlapping = register(&mut pair, RECEIVER, part(whole[RECEIVER], 5, LONG), as_dma_buf);
        let mut pass = |start, len| {
            let [data, buffer] =
                [0, 1].map(|end| RawBuffer::within(ids[end], part(whole[end], start, len)));
            let (receive, send) = (pair.receive(buffer).unwrap(), pair.send(data).unwrap());
            pair.ends[RECEIVER].deregister(overlapping);
            pair.finish(SENDER, send).unwrap();
            assert_eq!(pair.finish(RECEIVER, receive).unwrap().len, len);
        };
        let [staged, _] = measure(gpu.or(cuda).unwrap(), || pass(0, LONG));
        let registered = nic.state().registered;
        for (start, len) in [(LONG, 0), (LONG, 7), (LONG + 7, LONG - 7), (2 * LONG, 2 * LONG)] {
            pass(start, len);
        }
        assert!(memory[RECEIVER].read() == bytes && staged <= 1);
        assert_eq!(nic.state().registered, registered);
        assert_eq!(nic.state().writes.iter().map(|(_, len)| len).sum::<usize>(), bytes.len() - 7);
        [SENDER, RECEIVER].into_iter().for_each(|end| pair.ends[end].deregister(ids[end]));
        assert_eq!(nic.state().regions, 0);
    }
}

#[test]
fn ending_it_ends_its_operations_and_all_use_of_its_memory() {
    let turn = Turn::take();
    let gpu = turn.gpus()[0];
    for (is_direct, end) in [(true, SENDER), (true, RECEIVER), (false, SENDER), (false, RECEIVER)] {
        let (nic, len) = (Nic::new(is_direct, false), 8 * LONG);
        let mut memory =
            [0, 1].map(|side| Memory::new((side == end).then_some(gpu), &noise(side as u64, len)));
        let (whole, mut pair) = (memory.each_mut().map(Memory::bytes), pair_on(&nic, &[]));
        let ids = [SENDER, RECEIVER].map(|end| register(&mut pair, end, whole[end], false));
        let buffers = [0, 1].map(|end| RawBuffer::within(ids[end], whole[end]));
        hold_copies(gpu.info().vendor, true);
        let tickets = [pair.send(buffers[0]).unwrap(), pair.receive(buffers[1]).unwrap()];
        let copies = || count(gpu.info().vendor, Count::CopiesUnderWay);
        pair.drive_until(|_| {
            (copies() > 0 || is_direct && !nic.state().writes.is_empty()).then_some(())
        });

        pair.ends[end].deregister(ids[end]);
        let before = memory[end].read();
        assert_eq!(copies(), 0);
        let error = pair.finish(end, tickets[end]).unwrap_err();
        assert!(error.to_string().contains("deregistered"), "{error}");
        // A sender may have got rid of all its bytes.
        assert!(pair.finish(1 - end, tickets[1 - end]).is_err() || end == RECEIVER);
        (0..3000).for_each(|_| pair.drive_until(|_| Some(())));
        assert!(memory[end].read() == before);
    }
}

#[test]
fn a_cancelled_receive_is_written_no_more_though_its_key_is_shared() {
    let turn = Turn::take();
    for receives in [1, 2] {
        let (nics, len) = ([(); 2].map(|()| Nic::new(true, false)), 4 * LONG);
        let mut memory = [noise(0, len), vec![0; 2 * len]]
            .map(|bytes| Memory::new(Some(turn.gpus()[1]), &bytes));
        let mut pair = Pair::new(nics.clone().map(|nic| Arc::new(nic) as _), &[]);
        let whole = memory[RECEIVER].bytes();
        let id = register(&mut pair, RECEIVER, whole, false);
        let tickets = Vec::from_iter((0..receives).map(|index| {
            let _ = pair.send(memory[SENDER].detected()).unwrap();
            pair.receive(RawBuffer::within(id, part(whole, index * len, len))).unwrap()
        }));
        // The receiver asks for parts, and none has been written yet.
        crate::pair::eventually(|| {
            pair.ends[RECEIVER].catch_up();
            (nics[RECEIVER].state().regions == 2).then_some(())
        });
        (0..10).for_each(|_| pair.ends[RECEIVER].catch_up());
        pair.ends[RECEIVER].force_end(tickets[0]);
        (0..5000).for_each(|_| pair.drive_until(|_| Some(())));
        assert!(memory[RECEIVER].read()[..len].iter().all(|&byte| byte == 0));
        match tickets.get(1) {
            Some(&other) => {
                assert!(matches!(pair.finish(RECEIVER, other), Err(Error::PeerLost { .. })))
            }
            None => pair.pass([None; 2], 1),
        }
    }
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let (_turn, nic) = (Turn::take(), Nic::new(true, true));
    let mut memory = Memory::new(None, &[0; 100]);
    let (whole, mut pair) = (memory.bytes(), pair_on(&nic, &[]));
    // SAFETY: the memory outlives the pair.
    let error = unsafe { pair.ends[SENDER].register(whole, Claim::Device) }.unwrap_err();
    assert!(error.to_string().contains("it is host memory"), "{error}");
    let id = register(&mut pair, SENDER, part(whole, 10, 50), false);
    assert_eq!(Registration::from_bits(id.to_bits()), id);
    for (start, len) in [(9, 1), (10, 51), (60, 1), (11, usize::MAX)] {
        let refused = pair.send(RawBuffer::within(id, part(whole, start, len)));
        assert!(matches!(refused, Err(Error::Length(_))), "{start}, {len}");
    }
    pair.ends[SENDER].deregister(id);
    let error = pair.send(RawBuffer::within(id, part(whole, 10, 1))).unwrap_err();
    assert!(error.to_string().contains("has been ended"), "{error}");
}
