//! How much of the heap this thread has in use.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local! {
    static IN_USE: Cell<isize> = const { Cell::new(0) };
    static PEAK: Cell<isize> = const { Cell::new(0) };
}

/// The global allocator that [`peak_growth`] needs.
pub struct Measuring;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Measuring {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        IN_USE.set(IN_USE.get() + layout.size() as isize);
        PEAK.set(PEAK.get().max(IN_USE.get()));
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        IN_USE.set(IN_USE.get() - layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(address, layout) }
    }
}

/// The most bytes that were in use during `action`, beyond those before it.
pub fn peak_growth(action: impl FnOnce()) -> usize {
    let before = IN_USE.get();
    PEAK.set(before);
    action();
    (PEAK.get() - before) as usize
}

/// # Panics
/// Unless [`Measuring`] is the global allocator.
pub fn assert_is_measured() {
    assert_eq!(peak_growth(|| drop(std::hint::black_box(vec![1u8; 5000]))), 5000);
}
