//! What the TCP backend promises beyond the conformance suite.

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use common::{accept, await_event, eventually, open};
use rustix::event::{PollFd, PollFlags, Timespec};
use weftlink_transport::{
    Backend, ErrorKind, Event, LinkId, Options, Post, SendOptions, Transport,
};
use weftlink_transport_tcp::Tcp;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn send(transport: &mut dyn Transport, link: LinkId, payload: &[u8]) -> Post {
    transport.send(link, &[0; 28], payload, SendOptions::default()).unwrap()
}

fn deliver(sender: &mut dyn Transport, link: LinkId, receiver: &mut dyn Transport) -> LinkId {
    eventually(|| {
        sender.poll();
        (send(sender, link, b"ping") == Post::Done).then_some(())
    });
    await_event(receiver, |event| match event {
        Event::Message { link, payload: b"ping", .. } => Some(link),
        _ => None,
    })
}

fn is_readable(transport: &dyn Transport) -> bool {
    let handle = transport.wait_handle().unwrap();
    let mut entry = [PollFd::new(&handle, PollFlags::IN)];
    rustix::event::poll(&mut entry, Some(&Timespec::default())).unwrap() == 1
}

#[test]
fn loopback_is_a_device() {
    let devices = Tcp.devices(&Options::default()).unwrap();
    assert!(devices.iter().any(|device| device.description.contains("127.0.0.1")), "{devices:?}");
}

#[test]
fn a_call_to_the_former_owner_of_a_port_fails() {
    let (mut caller, mut listener) = (open(), open());
    let mut former = listener.address().to_vec();
    former[1] ^= 1;
    caller.connect(&former).unwrap();
    accept(&mut *listener);
    let kind = await_event(&mut *caller, |event| match event {
        Event::Closed { cause, .. } => Some(cause.kind()),
        _ => None,
    });
    assert_eq!(kind, ErrorKind::Unreachable);
}

/// The number of links decides how the sockets are polled.
#[test]
fn any_number_of_links_wakes_and_delivers_without_allocating() {
    let (mut sender, mut receiver) = (open(), open());
    let mut links = Vec::new();
    for count in [1, 2, 3, 8, 9, 70, 9, 8, 1] {
        while links.len() < count {
            links.push((sender.connect(receiver.address()).unwrap(), accept(&mut *receiver)));
        }
        for (out, into) in links.drain(count..) {
            sender.disconnect(out);
            receiver.disconnect(into);
        }
        let mut allocations = 0;
        for _ in 0..3 {
            let before = ALLOCATIONS.get();
            for &(out, into) in &links {
                assert_eq!(deliver(&mut *sender, out, &mut *receiver), into);
            }
            allocations = ALLOCATIONS.get() - before;
        }
        assert_eq!(allocations, 0, "with {count} links");

        eventually(|| (receiver.poll().is_none() && receiver.arm()).then_some(()));
        assert!(!is_readable(&*receiver), "with {count} links");
        assert_eq!(send(&mut *sender, links[0].0, &[]), Post::Done);
        eventually(|| is_readable(&*receiver).then_some(()));
        await_event(&mut *receiver, |_| Some(()));
        // Long enough awake for a few links to leave the epoll set.
        assert!((0..20).all(|_| receiver.poll().is_none() && !receiver.maintain()));
    }
}

/// Another thread's poll may use up what the socket showed.
#[test]
fn room_that_a_poll_found_still_wakes_a_sleeper() {
    let (mut sender, mut receiver) = (open(), open());
    let link = sender.connect(receiver.address()).unwrap();
    deliver(&mut *sender, link, &mut *receiver);
    let (payload, mut unreceived) = (vec![0; 200_000], 0);
    eventually(|| {
        while send(&mut *sender, link, &payload) == Post::Done {
            unreceived += 1;
        }
        sender.arm().then_some(())
    });
    eventually(|| {
        assert!(sender.poll().is_none());
        unreceived -= usize::from(receiver.poll().is_some());
        (unreceived == 0).then_some(())
    });
    eventually(|| is_readable(&*sender).then_some(()));
    assert!(sender.maintain() && !is_readable(&*sender));
}
