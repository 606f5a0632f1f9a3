//! Tests that need a device are ignored here. `scripts/test-verbs` runs them on Soft-RoCE.

mod counts;
mod driver;
mod links;
mod memory;
mod processes;
mod unavailable;
mod windows;

use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use weftlink_transport::{
    Backend, Error, Event, Header, LinkId, Options, Post, SendOptions, Transport,
};

use crate::Verbs;

const HEADER: Header = [7; _];
const PATIENCE: Duration = Duration::from_secs(30);

fn options(settings: &[(&str, &str)]) -> Options {
    let mut options = Options::default();
    settings.iter().for_each(|(name, value)| options.settings.set(name, value));
    options
}

fn open() -> Box<dyn Transport> {
    Verbs.open_preferred(&Options::default()).unwrap()
}

fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(started.elapsed() < PATIENCE, "timed out");
    }
}

fn step(transport: &mut dyn Transport) -> Option<Event<'_>> {
    transport.maintain();
    transport.poll()
}

/// Sleeps on the wait handle until there is an event, which must be a close.
fn sleep_until_closed(transport: &mut dyn Transport) -> Error {
    eventually(|| {
        if transport.arm() {
            let mut handle = [PollFd::from_borrowed_fd(transport.wait_handle()?, PollFlags::IN)];
            rustix::event::poll(&mut handle, Some(&Timespec::try_from(PATIENCE).unwrap())).unwrap();
        }
        match step(transport)? {
            Event::Closed { cause, .. } => Some(cause),
            other => panic!("{other:?}"),
        }
    })
}

/// One end of a link.
struct Side {
    transport: Box<dyn Transport>,
    link: LinkId,
}

impl Side {
    fn send(&mut self, payload: &[u8]) -> Post {
        self.transport.send(self.link, &HEADER, payload, SendOptions::default()).unwrap()
    }

    fn receive(&mut self) -> Vec<u8> {
        eventually(|| match step(&mut *self.transport)? {
            Event::Message { header: &HEADER, payload, .. } => Some(payload.to_vec()),
            other => panic!("{other:?}"),
        })
    }

    fn drain(&mut self) {
        eventually(|| {
            self.transport.poll();
            self.transport.is_drained(self.link).then_some(())
        });
    }
}

/// Links the two, and returns once both can send.
fn link(mut caller: Box<dyn Transport>, mut called: Box<dyn Transport>) -> (Side, Side) {
    let link = caller.connect(called.address()).unwrap();
    let accepted = eventually(|| match step(&mut *called)? {
        Event::Accepted { link } => Some(link),
        other => panic!("{other:?}"),
    });
    let (mut caller, mut called) =
        (Side { transport: caller, link }, Side { transport: called, link: accepted });
    eventually(|| {
        assert!(step(&mut *caller.transport).is_none());
        (caller.send(b"hello") == Post::Done).then_some(())
    });
    assert_eq!(called.receive(), b"hello");
    caller.drain();
    (caller, called)
}
