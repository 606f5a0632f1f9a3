//! Making and ending links, in ways that the conformance suite cannot arrange.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use weftlink_transport::{Backend, ErrorKind, Event, Post};

use super::driver::{CUT_TO, LETTERS_TO_LOSE, open_watched};
use super::{Side, eventually, link, open, options, sleep_until_closed, step};
use crate::Verbs;
use crate::wire::MAX_PAYLOAD;

#[test]
#[ignore = "needs an RDMA device"]
fn a_call_waits_for_a_peer_that_does_not_poll_until_that_is_dropped() {
    let impatient = options(&[("WEFTLINK_VERBS_CONNECT_TIMEOUT", "1s")]);
    let (mut caller, called) = (Verbs.open_preferred(&impatient).unwrap(), open());
    caller.connect(called.address()).unwrap();
    let started = Instant::now();
    while started.elapsed() < Duration::from_secs(4) {
        assert!(step(&mut *caller).is_none());
        std::thread::sleep(Duration::from_millis(10));
    }
    drop(called);
    let cause = sleep_until_closed(&mut *caller);
    assert_eq!(cause.kind(), ErrorKind::Unreachable, "{cause}");
}

#[test]
#[ignore = "needs an RDMA device"]
fn lost_letters_are_repeated_and_make_one_link() {
    // The caller loses its calls. The other end loses its receipts, and so gets repeats.
    for (caller, called) in [(open_watched(), open()), (open(), open_watched())] {
        LETTERS_TO_LOSE.store(4, Relaxed);
        let (mut caller, mut called) = link(caller, called);
        assert_eq!(LETTERS_TO_LOSE.load(Relaxed), 0);
        std::thread::sleep(Duration::from_millis(500));
        assert_eq!(called.send(b"back"), Post::Done);
        assert_eq!(caller.receive(), b"back");
        assert!(step(&mut *called.transport).is_none());
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_message_without_a_header_ends_its_link() {
    let (mut sender, mut receiver) = link(open_watched(), open());
    CUT_TO.set(Some(27));
    assert_eq!([sender.send(b"cut"), sender.send(b"whole")], [Post::Done; 2]);
    sender.drain();
    assert_eq!(sleep_until_closed(&mut *receiver.transport).kind(), ErrorKind::Protocol);
    assert_eq!(sleep_until_closed(&mut *sender.transport).kind(), ErrorKind::Closed);
}

/// Sends until the link has been busy for a while, and returns how many messages it took.
pub(super) fn fill(sender: &mut Side) -> usize {
    let (mut sent, mut last) = (0, Instant::now());
    while last.elapsed() < Duration::from_secs(1) {
        sender.transport.poll();
        if sender.send(&[0; 256]) == Post::Done {
            (sent, last) = (sent + 1, Instant::now());
        }
    }
    sent
}

fn disconnect(sender: &mut Side, receiver: &mut Side) {
    receiver.transport.disconnect(receiver.link);
    sender.transport.disconnect(sender.link);
    assert!(step(&mut *receiver.transport).is_none());
}

#[test]
#[ignore = "needs an RDMA device"]
fn links_that_end_in_a_flood_lose_no_buffers() {
    let (mut sender, mut receiver) = link(open(), open());
    assert!(receiver.transport.poll().is_none());
    let capacity = fill(&mut sender);
    for _ in 0..10 {
        disconnect(&mut sender, &mut receiver);
        (sender, receiver) = link(sender.transport, receiver.transport);
        while sender.send(&[0; MAX_PAYLOAD]) == Post::Done {}
        receiver.receive();
    }
    disconnect(&mut sender, &mut receiver);
    (sender, receiver) = link(sender.transport, receiver.transport);
    assert!(receiver.transport.poll().is_none());
    assert_eq!(fill(&mut sender), capacity);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_stalled_peer_keeps_its_link_and_holds_up_no_other() {
    let hasty = options(&[("WEFTLINK_VERBS_ACK_TIMEOUT", "14")]);
    let (mut sender, mut stalled) = link(Verbs.open_preferred(&hasty).unwrap(), open());
    let (sent, stalled_link) = (fill(&mut sender), sender.link);
    let (mut sender, mut lively) = link(sender.transport, open());
    assert_eq!(sender.send(&[1; 4000]), Post::Done);
    assert_eq!(lively.receive(), [1; 4000]);
    (0..sent).for_each(|_| assert_eq!(stalled.receive().len(), 256));
    eventually(|| {
        assert!(!matches!(step(&mut *sender.transport), Some(Event::Closed { .. })));
        sender.transport.is_drained(stalled_link).then_some(())
    });
}
