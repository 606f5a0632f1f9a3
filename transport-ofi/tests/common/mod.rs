//! Steps that several test programs share.
#![allow(dead_code, reason = "each program uses some of them")]

use std::time::{Duration, Instant};

use weftlink_transport::settings::Settings;
use weftlink_transport::{Backend, Event, Header, LinkId, Options, Post, SendOptions, Transport};
use weftlink_transport_ofi::Ofi;

pub(crate) const HEADER: Header = [1; 28];

/// Loopback, this provider, and the library that `WEFTLINK_OFI_LIBRARY` names, if any.
pub(crate) fn options(provider: &str) -> Options {
    let mut options = Options::default();
    options.settings = Settings::from_env();
    options.settings.set("WEFTLINK_OFI_PROVIDER", provider);
    options
}

pub(crate) fn open(provider: &str) -> Box<dyn Transport> {
    Ofi.open_preferred(&options(provider)).unwrap()
}

/// Repeats `attempt` until it gives something. The deadline only turns a hang into a failure.
pub(crate) fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        if let Some(found) = attempt() {
            return found;
        }
        assert!(Instant::now() < deadline, "what the test waits for never came");
        std::thread::yield_now();
    }
}

/// Polls until `pick` takes an event.
pub(crate) fn await_event<T>(
    transport: &mut dyn Transport,
    mut pick: impl FnMut(Event<'_>) -> Option<T>,
) -> T {
    eventually(|| {
        transport.maintain();
        transport.poll().and_then(&mut pick)
    })
}

/// Two transports and their latest link.
pub(crate) struct Pair {
    pub(crate) caller: Box<dyn Transport>,
    pub(crate) callee: Box<dyn Transport>,
    pub(crate) out: LinkId,
    pub(crate) into: LinkId,
}

impl Pair {
    pub(crate) fn new(provider: &str) -> Self {
        let (caller, callee) = (open(provider), open(provider));
        let mut pair = Self { caller, callee, out: LinkId(0), into: LinkId(0) };
        pair.link();
        pair
    }

    pub(crate) fn link(&mut self) {
        (self.out, self.into) = link(&mut *self.caller, &mut *self.callee);
    }

    pub(crate) fn deliver(&mut self, sent: &[u8], options: SendOptions) {
        deliver(&mut *self.caller, &mut *self.callee, (self.out, self.into), sent, options);
    }
}

/// Makes a link that has carried a message, and returns what each end calls it.
pub(crate) fn link(caller: &mut dyn Transport, callee: &mut dyn Transport) -> (LinkId, LinkId) {
    let out = caller.connect(callee.address()).unwrap();
    let into = eventually(|| {
        caller.maintain();
        callee.maintain();
        match callee.poll()? {
            Event::Accepted { link } => Some(link),
            other => panic!("{other:?} came before the link"),
        }
    });
    deliver(caller, callee, (out, into), b"first", SendOptions::default());
    (out, into)
}

/// Sends a message from the caller, which must be the callee's next event.
fn deliver(
    caller: &mut dyn Transport,
    callee: &mut dyn Transport,
    (out, into): (LinkId, LinkId),
    sent: &[u8],
    options: SendOptions,
) {
    let mut post = Post::Busy;
    eventually(|| {
        if post == Post::Busy {
            caller.maintain();
            post = caller.send(out, &HEADER, sent, options).unwrap();
        }
        caller.poll();
        match callee.poll()? {
            Event::Message { link, payload, .. } if (link, payload) == (into, sent) => Some(()),
            other => panic!("{other:?} came in place of the message"),
        }
    });
}
