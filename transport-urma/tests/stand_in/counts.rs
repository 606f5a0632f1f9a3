//! The work of a warm small send.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use weftlink_transport::{Event, HEADER_BYTES, LinkId, Post, SendOptions, Token};

use crate::host;
use crate::node::{Node, until};

thread_local!(static ALLOCATED: Cell<u64> = const { Cell::new(0) });

struct Counted;

// SAFETY: it only counts, and passes each call on.
unsafe impl GlobalAlloc for Counted {
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }

    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.with(|count| count.update(|count| count + 1));
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }
}

#[global_allocator]
static HEAP: Counted = Counted;

fn deliver((from, link): (&mut Node, LinkId), to: &mut Node, len: usize) {
    let options = SendOptions::new(Some(Token(1)), false);
    let post = from.transport.send(link, &[1; HEADER_BYTES], &[2; 1024][..len], options);
    assert_eq!(post, Ok(Post::Done));
    let mut has_arrived = false;
    until("a message", || {
        assert!(from.transport.poll().is_none());
        has_arrived |= matches!(to.transport.poll(), Some(Event::Message { .. }));
        has_arrived && from.transport.is_drained(link)
    });
}

#[test]
fn a_warm_small_send_is_one_post_with_no_allocation() {
    host::run_everywhere(|| {
        let (mut one, mut other) = (Node::open(), Node::open());
        let (forth, back) = one.link_to(&mut other);
        let mut round_trips = |count| {
            for len in [0, 8, 64, 1024].into_iter().cycle().take(count) {
                deliver((&mut one, forth), &mut other, len);
                deliver((&mut other, back), &mut one, len);
            }
        };
        round_trips(4);
        let (posts, allocated) = (host::posts(), ALLOCATED.get());
        assert!(allocated > 0, "the allocator does not count");
        round_trips(1000);
        assert_eq!(ALLOCATED.get() - allocated, 0);
        assert_eq!(host::posts() - posts, 2000);
    });
}
