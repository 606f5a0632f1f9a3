//! The library's own heap.
//!
//! A signal handler may call `write`, `close` or `_exit` while its thread is in the program's `malloc`,
//! so those must not call it again.

use std::alloc::{GlobalAlloc, Layout};

use dlmalloc::GlobalDlmalloc;

use crate::inside::Inside;

/// Handlers wait while a thread is in it.
struct Heap;

#[global_allocator]
static HEAP: Heap = Heap;

// SAFETY: each call is passed on as it is.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let _inside = Inside::enter();
        // SAFETY: the caller's promise.
        unsafe { GlobalDlmalloc.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let _inside = Inside::enter();
        // SAFETY: the caller's promise.
        unsafe { GlobalDlmalloc.dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        let _inside = Inside::enter();
        // SAFETY: the caller's promise.
        unsafe { GlobalDlmalloc.realloc(block, layout, size) }
    }
}

/// Has both heaps register their fork handlers now. Those that come before a fork run last to first,
/// so a thread that holds a lock of the library's can still allocate until that lock has been taken.
pub(crate) fn watch_forks() {
    // SAFETY: nothing has forked yet, and the block is freed at once.
    unsafe {
        libc::free(std::hint::black_box(libc::malloc(1)));
        dlmalloc::enable_alloc_after_fork();
    }
}
