//! The work that a message costs, as `docs/verbs.md` gives it.

use weftlink_transport::{Event, Post, SendOptions};

use super::driver::{COUNTS, Counts, open_watched};
use super::{HEADER, eventually, link};

const MESSAGES: usize = 320;

/// Counts both ends' work, for bursts of messages that each arrive before the next is sent. Links
/// are probed only in `maintain`, which this never calls.
fn cost(payload_len: usize, burst: usize) -> Counts {
    let (mut sender, mut receiver) = link(open_watched(), open_watched());
    let payload = vec![1; payload_len];
    COUNTS.set(Counts::ZERO);
    for _ in 0..MESSAGES / burst {
        for left in (0..burst).rev() {
            let options = SendOptions::new(None, left > 0);
            eventually(|| match sender.transport.send(sender.link, &HEADER, &payload, options) {
                Ok(Post::Done) => Some(()),
                _ => sender.transport.poll().map(|event| panic!("{event:?}")),
            });
        }
        for _ in 0..burst {
            eventually(|| {
                receiver
                    .transport
                    .poll()
                    .map(|event| assert!(matches!(event, Event::Message { .. })))
            });
        }
        sender.transport.poll();
    }
    sender.drain();
    COUNTS.get()
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_small_send_is_one_inline_post_and_allocates_nothing() {
    let expected = Counts {
        doorbells: MESSAGES,
        requests: MESSAGES,
        inline: MESSAGES,
        send_completions: MESSAGES / 16,
        binds: 0,
        allocations: 0,
    };
    assert_eq!([cost(8, 1), cost(192, 1)], [expected; 2]);
    assert_eq!(cost(8, 16), Counts { doorbells: MESSAGES / 16, ..expected });
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_larger_send_is_one_post_and_one_completion() {
    let expected = Counts {
        doorbells: MESSAGES,
        requests: MESSAGES,
        send_completions: MESSAGES,
        ..Counts::ZERO
    };
    assert_eq!([cost(193, 1), cost(8128, 1)], [expected; 2]);
}
