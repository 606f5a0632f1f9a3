//! Pools of KV-cache pages in device memory, with two agents in this process.

use std::sync::Arc;
use std::time::Duration;

use weftlink::kv::{Agent, Event, Layout, Order, Pages, Peer, Pool};
use weftlink::{Builder, DeviceBuffer, Error, Gpu, Reach, Vendor};

use crate::nic::Nic;
use crate::runtimes::{Count, Turn, count, fail_copy, hold_copies, usable};

const LAYERS: usize = 2;
const TOKENS: usize = 4;
const CELL: usize = 4096;
const PATIENCE: Duration = Duration::from_secs(60);

fn connect(nic: &Nic, backend: &str) -> ([Agent; 2], Peer) {
    let builder = Builder::new().secret("the secret of these tests").timeout(PATIENCE);
    let builder = builder.register(Arc::new(nic.clone())).backend(backend);
    let agents = [(); 2].map(|()| builder.clone().kv_agent(Reach::ThisHost).unwrap());
    let peer = agents[0].connect(&agents[1].ticket()).unwrap();
    (agents, peer)
}

fn layout(heads: std::ops::Range<usize>, order: Order) -> Layout {
    Layout::new(LAYERS, 8, heads.len() * TOKENS * CELL).heads(heads, 2).tokens(TOKENS, order)
}

fn allocate(agent: &Agent, gpu: Option<Gpu>, layout: &Layout) -> Pool {
    gpu.map_or_else(
        || agent.allocate("pool", layout),
        |it| agent.allocate_on_gpu(it, "pool", layout),
    )
    .unwrap()
}

fn page(layer: usize, place: usize, heads: std::ops::Range<usize>, order: Order) -> Vec<u8> {
    let mut cells =
        Vec::from_iter(heads.flat_map(|head| (0..TOKENS).map(move |token| (token, head))));
    if order == Order::TokensFirst {
        cells.sort_unstable();
    }
    let value = |(token, head)| (1 + ((layer * 4 + place) * TOKENS + token) * 2 + head) as u8;
    cells.into_iter().flat_map(|cell| [value(cell); CELL]).collect()
}

fn places(pages: &[u32]) -> impl Iterator<Item = (usize, usize, u32)> {
    (0..LAYERS).flat_map(move |layer| (0..).zip(pages).map(move |(place, &it)| (layer, place, it)))
}

#[test]
fn pages_move_between_any_mixture_of_host_and_devices() {
    let turn = Turn::take();
    let [cuda, rocm] = turn.gpus().map(Some);
    for backend in ["shm", "tcp", "nic"].map(usable) {
        let nic = Nic::new(true, true);
        let (agents, peer) = connect(&nic, backend);
        for (gpus, heads, orders) in [
            ([cuda, rocm], 0..2, [Order::HeadsFirst; 2]),
            ([rocm, None], 1..2, [Order::HeadsFirst; 2]),
            ([None, cuda], 1..2, [Order::TokensFirst; 2]),
            ([cuda, rocm], 0..2, [Order::TokensFirst, Order::HeadsFirst]),
        ] {
            let ours = allocate(&agents[0], gpus[0], &layout(0..2, orders[0]));
            let theirs = allocate(&agents[1], gpus[1], &layout(heads.clone(), orders[1]));
            let (from, via, to) = ([0, 1, 5], [6, 7, 2], [3, 2, 7]);
            for (layer, place, it) in places(&from) {
                ours.write(layer, it, &page(layer, place, 0..2, orders[0])).unwrap();
            }
            peer.push(&Pages::new(&ours, &from, "pool", &via)).unwrap().wait().unwrap();
            peer.pull(&Pages::new(&ours, &to, "pool", &via)).unwrap().wait().unwrap();
            // What has come back is checked by going out once more.
            peer.push(&Pages::new(&ours, &to, "pool", &from)).unwrap().wait().unwrap();
            for (layer, place, it) in places(&via).chain(places(&from)) {
                let mut found = vec![0; heads.len() * TOKENS * CELL];
                theirs.read(layer, it, &mut found).unwrap();
                assert!(
                    found == page(layer, place, heads.clone(), orders[1]),
                    "{backend}: {gpus:?}"
                );
            }
        }
        assert_eq!(nic.state().writes.is_empty(), backend != "nic");
    }
}

#[test]
fn a_nic_is_given_a_pool_once_and_no_page_is_staged() {
    let turn = Turn::take();
    let (nic, [gpu, _]) = (Nic::new(true, true), turn.gpus());
    let ((agents, peer), layout) = (connect(&nic, "nic"), layout(0..2, Order::HeadsFirst));
    let pools = agents.each_ref().map(|agent| allocate(agent, Some(gpu), &layout));
    let push =
        |list| peer.push(&Pages::new(&pools[0], list, "pool", list)).unwrap().wait().unwrap();
    push(&[0]);
    let (registered, staged) = (nic.state().registered, count(Vendor::Cuda, Count::BytesStaged));
    push(&[7, 1, 3, 5]);
    assert_eq!(nic.state().registered, registered);
    assert_eq!(count(Vendor::Cuda, Count::BytesStaged), staged);
    drop(pools);
    assert_eq!(nic.state().regions, 0);
}

#[test]
fn the_programs_own_layers_are_checked_and_outlive_a_cancelled_copy() {
    let turn = Turn::take();
    let ([gpu, _], layout) = (turn.gpus(), layout(0..2, Order::HeadsFirst));
    let (agents, peer) = connect(&Nic::new(true, true), "tcp");
    let mut layers =
        [(); LAYERS].map(|()| DeviceBuffer::<u8>::zeroed(gpu, layout.layer_bytes()).unwrap());
    let starts = layers.each_mut().map(DeviceBuffer::as_mut_ptr);
    // SAFETY: the layers outlive the pool, and the first call makes none.
    let (overrun, ours) = unsafe {
        let overrun = agents[0].register("pool", &layout, &[starts[0], starts[1].wrapping_add(1)]);
        (overrun, agents[0].register("pool", &layout, &starts).unwrap())
    };
    assert!(overrun.unwrap_err().to_string().contains("runs past"));
    let theirs = allocate(&agents[1], None, &layout);
    theirs.write(1, 4, &[9; 2 * TOKENS * CELL]).unwrap();
    let pages = Pages::new(&ours, &[7], "pool", &[4]);
    peer.pull(&pages).unwrap().wait().unwrap();
    assert_eq!(layers[1].to_vec().unwrap().last(), Some(&9));

    hold_copies(Vendor::Cuda, true);
    let held = peer.pull(&pages).unwrap();
    while count(Vendor::Cuda, Count::CopiesUnderWay) == 0 {
        std::thread::yield_now();
    }
    held.cancel();
    assert!(!held.is_done() || count(Vendor::Cuda, Count::CopiesUnderWay) == 0);
    hold_copies(Vendor::Cuda, false);
    assert!(matches!(held.wait(), Err(Error::Cancelled(_))));
    assert_eq!(count(Vendor::Cuda, Count::CopiesUnderWay), 0);

    fail_copy(Vendor::Cuda, 1);
    let error = peer.push(&pages.clone().notify(3)).unwrap().wait().unwrap_err().to_string();
    assert!(error.contains("CUDA error"), "{error}");
    let notified =
        std::iter::from_fn(|| agents[1].next_event(PATIENCE).unwrap()).find_map(|event| {
            if let Event::Notified(notification) = event { Some(notification.result) } else { None }
        });
    assert!(notified.unwrap().unwrap_err().to_string().contains(&error));
    peer.push(&pages).unwrap().wait().unwrap();
}
