//! The warm paths for small messages allocate nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use weftlink::{Any, Communicator, Op};

use crate::harness::{Fabric, Job, named_backend, scaled};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: the system's allocator does the work. The default `realloc` goes through `alloc`.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(address, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn allocations_in(action: impl FnOnce()) -> usize {
    let before = ALLOCATIONS.get();
    action();
    ALLOCATIONS.get() - before
}

fn assert_none_once_warm(round: impl Fn(&Communicator)) {
    for fabric in [Fabric::Shm, Fabric::Tcp] {
        for size in [2, 5] {
            Job::new(size, fabric).run(|world| {
                // Or the last barrier's links would be made while a slower rank still counts.
                world.barrier().unwrap();
                // Each rank is late, so that the others have slept and it has met messages that
                // came before their receives. The second time, spare links are seen to have closed.
                for late in (0..size).chain(0..size) {
                    if world.rank() == late {
                        std::thread::sleep(std::time::Duration::from_millis(20));
                    }
                    (0..scaled(100, 20)).for_each(|_| round(&world));
                }
                let count =
                    || allocations_in(|| (0..scaled(2000, 100)).for_each(|_| round(&world)));
                // Where a send waits for its peer, it is chance when a queue first gets its longest.
                let tries = if named_backend() == Some("ofi") { 3 } else { 1 };
                assert_eq!((0..tries).map(|_| count()).min(), Some(0));
                world.barrier().unwrap();
            });
        }
    }
}

#[test]
fn the_counter_counts() {
    let mut list = Vec::<u8>::new();
    assert_eq!(allocations_in(|| list.reserve(1)), 1);
    assert_eq!(allocations_in(|| list.reserve(1000)), 1);
    assert_eq!(allocations_in(|| drop(std::hint::black_box(list))), 0);
}

#[test]
fn a_warm_small_send_and_receive() {
    assert_none_once_warm(|world| {
        let (rank, size) = (world.rank(), world.size());
        let mut buffer = [0u64; 8];
        for tag in [1, 8] {
            let data = &mut buffer[..tag as usize];
            if rank == 0 {
                world.send(data, 1, tag).unwrap();
            }
            world.recv(data, (rank + size - 1) % size, Any).unwrap();
            if rank != 0 {
                world.send(data, (rank + 1) % size, tag).unwrap();
            }
        }
    });
}

#[test]
fn a_warm_small_allreduce() {
    assert_none_once_warm(|world| {
        let mut sums = [0f32; 16];
        world.allreduce(&[1.0; 16], &mut sums, Op::Sum).unwrap();
        world.allreduce_in_place(&mut sums[..1], Op::Sum).unwrap();
        assert_eq!(sums[0], (world.size() * world.size()) as f32);
    });
}
