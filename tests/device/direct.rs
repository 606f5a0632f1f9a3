//! Device memory on a NIC that reaches it.

use std::ffi::c_void;
use std::sync::Arc;

use weftlink::{Gpu, Vendor};
use weftlink_engine::RawBuffer;
use weftlink_transport::Backend;

use crate::buffer::noise;
use crate::cables::{Cable, Cabled, Condition};
use crate::nic::Nic;
use crate::pair::{Memory, Pair, RECEIVER, SENDER};
use crate::runtimes::{Count, Turn, count, function};

pub(crate) const LONG: usize = (3 << 20) + 5;

pub(crate) fn pair_on(nic: &Nic, settings: &[(&str, &str)]) -> Pair {
    Pair::new([Arc::new(nic.clone()), Arc::new(nic.clone())], settings)
}

/// How many bytes `action` stages, and how often it flushes.
pub(crate) fn measure(gpu: Gpu, action: impl FnOnce()) -> [usize; 2] {
    let counts = || [Count::BytesStaged, Count::Flushes].map(|what| count(gpu.info().vendor, what));
    let before = counts();
    action();
    [0, 1].map(|index| counts()[index] - before[index])
}

#[test]
fn a_dma_buf_comes_first_then_the_module_then_staging() {
    let _turn = Turn::take();
    // The last two are the way that is expected, and how many flushes.
    for (vendor, ordinal, (takes_dma_bufs, has_module), setting, way, flushes) in [
        (Vendor::Cuda, 0, (true, true), "auto", Some(1), 1),
        (Vendor::Cuda, 2, (true, false), "on", Some(1), 0),
        (Vendor::Cuda, 1, (true, true), "auto", Some(2), 1),
        (Vendor::Cuda, 0, (false, true), "auto", Some(2), 1),
        (Vendor::Cuda, 1, (true, false), "auto", None, 0),
        (Vendor::Cuda, 0, (true, true), "off", None, 0),
        (Vendor::Rocm, 1, (true, true), "auto", Some(1), 1),
        (Vendor::Rocm, 0, (false, true), "auto", Some(2), 1),
        (Vendor::Rocm, 0, (false, false), "auto", None, 0),
    ] {
        let (gpu, nic) =
            (Gpu::open(vendor, ordinal).unwrap(), Nic::new(takes_dma_bufs, has_module));
        println!("{gpu:?}, {takes_dma_bufs}, {has_module}, {setting}");
        let mut pair = pair_on(&nic, &[("WEFTLINK_GPU_DIRECT", setting)]);
        let [staged, flushed] = measure(gpu, || pair.pass([Some(gpu); 2], LONG));
        let registered = nic.state().registered;
        assert_eq!([1, 2].map(|way| registered[way] > 0), [1, 2].map(|it| Some(it) == way));
        assert_eq!((staged > 1, flushed), (way.is_none(), flushes));
        for len in [100, 16 << 10, 300_000, LONG] {
            pair.pass([Some(gpu), None], len);
            pair.pass([None, Some(gpu)], len);
        }
    }
}

#[test]
fn either_end_may_be_the_only_one_that_is_direct() {
    let turn = Turn::take();
    for (gpu, end) in turn.gpus().into_iter().zip([SENDER, RECEIVER]) {
        let nics = [0, 1].map(|side| Arc::new(Nic::new(side == end, false)) as Arc<dyn Backend>);
        Pair::new(nics, &[]).pass([Some(gpu); 2], LONG);
    }
}

#[test]
fn an_allocation_is_registered_once_and_never_used_after_it_is_freed() {
    let turn = Turn::take();
    for (gpu, is_dma_buf) in turn.gpus().into_iter().flat_map(|gpu| [(gpu, true), (gpu, false)]) {
        let nics = [(); 2].map(|()| Nic::new(is_dma_buf, true));
        let mut pair = Pair::new(nics.clone().map(|nic| Arc::new(nic) as Arc<dyn Backend>), &[]);
        let mut addresses = Vec::new();
        for round in 1..=3 {
            let bytes = noise(round as u64, LONG);
            let (mut data, mut buffer) =
                (Memory::new(Some(gpu), &bytes), Memory::new(Some(gpu), &vec![0; LONG]));
            addresses.push(data.bytes());
            (0..2).for_each(|_| _ = pair.transfer(data.detected(), buffer.detected()));
            assert!(buffer.read() == bytes);
            assert_eq!(nics[SENDER].state().registered.iter().sum::<usize>(), round);
        }
        assert_eq!(addresses, [addresses[0]; 3]);
        pair.drive_until(|_| nics.iter().all(|nic| nic.state().regions == 0).then_some(()));
    }
}

#[test]
fn with_the_cache_off_nothing_stays_registered() {
    let (turn, nic) = (Turn::take(), Nic::new(true, true));
    let mut memory = [(); 2].map(|()| Memory::new(Some(turn.gpus()[0]), &noise(0, LONG)));
    let mut pair = pair_on(&nic, &[("WEFTLINK_REGISTRATION_CACHE", "off")]);
    pair.transfer(memory[0].detected(), memory[1].detected());
    let state = nic.state();
    assert!(state.registered[1] > 0 && state.regions == 0);
}

#[test]
fn managed_memory_is_staged() {
    let (turn, nic) = (Turn::take(), Nic::new(true, true));
    let (gpu, mut context, mut start) =
        (turn.gpus()[0], std::ptr::null_mut(), std::ptr::null_mut());
    type Call<A> = extern "C" fn(A) -> u32;
    // SAFETY: the types are those of cuda.h.
    let (set_current, free, retain, allocate) = unsafe {
        (
            function::<Call<*mut c_void>>(Vendor::Cuda, c"cuCtxSetCurrent"),
            function::<Call<*mut u8>>(Vendor::Cuda, c"cuMemFree_v2"),
            function::<extern "C" fn(&mut *mut c_void, i32) -> u32>(
                Vendor::Cuda,
                c"cuDevicePrimaryCtxRetain",
            ),
            function::<extern "C" fn(&mut *mut u8, usize, u32) -> u32>(
                Vendor::Cuda,
                c"cuMemAllocManaged",
            ),
        )
    };
    // The program's own context is another GPU's.
    assert_eq!(
        [retain(&mut context, 2), set_current(context), allocate(&mut start, LONG, 1)],
        [0; 3]
    );
    let managed = RawBuffer::detect(std::ptr::slice_from_raw_parts(start, LONG)).unwrap();
    let (mut data, mut buffer) =
        (Memory::new(None, &noise(0, LONG)), Memory::new(Some(gpu), &vec![0; LONG]));
    let mut pair = pair_on(&nic, &[]);
    pair.transfer(data.detected(), managed);
    assert_eq!(nic.state().registered[1..], [0, 0]);
    pair.transfer(managed, buffer.detected());
    assert!(buffer.read() == data.read());
    assert_eq!([free(start), set_current(std::ptr::null_mut())], [0; 2]);
}

#[test]
fn a_transfer_is_striped_over_rails_and_outlives_one() {
    let turn = Turn::take();
    for (gpu, is_direct) in turn.gpus().into_iter().flat_map(|gpu| [(gpu, true), (gpu, false)]) {
        let (nic, cables) =
            (Nic::new(is_direct, false), [(); 2].map(|()| vec![Cable::new(1.0), Cable::new(1.0)]));
        let cabled =
            cables.clone().map(|cables| Arc::new(Cabled(Arc::new(nic.clone()), cables)) as _);
        let bytes = noise(0, 8 * LONG);
        let (mut data, mut buffer) =
            (Memory::new(Some(gpu), &bytes), Memory::new(Some(gpu), &vec![0; bytes.len()]));
        let mut pair = Pair::new(cabled, &[]);
        let has_carried = |bytes| cables[SENDER].iter().all(|cable| cable.state().sent > bytes);
        pair.drive_until(|pair| {
            pair.pass([Some(gpu); 2], LONG);
            has_carried(LONG / 8).then_some(())
        });
        cables[SENDER].iter().for_each(|cable| cable.state().sent = 0);
        let [staged, _] = measure(gpu, || {
            let (receive, send) =
                (pair.receive(buffer.detected()).unwrap(), pair.send(data.detected()).unwrap());
            pair.drive_until(|_| has_carried(LONG / 8).then_some(()));
            cables.iter().for_each(|cables| cables[1].set(Condition::Down));
            pair.finish(RECEIVER, receive).unwrap();
            pair.finish(SENDER, send).unwrap();
        });
        assert!(buffer.read() == bytes);
        assert_eq!(staged < 2 * bytes.len(), is_direct, "{staged} bytes were staged");
    }
}
