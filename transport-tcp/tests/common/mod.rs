//! Steps that several test programs share.

use std::time::{Duration, Instant};

use weftlink_transport::{Backend, Event, LinkId, Options, Transport};
use weftlink_transport_tcp::Tcp;

pub(crate) fn open() -> Box<dyn Transport> {
    Tcp.open_preferred(&Options::default()).unwrap()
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

pub(crate) fn accept(transport: &mut dyn Transport) -> LinkId {
    await_event(transport, |event| match event {
        Event::Accepted { link } => Some(link),
        _ => None,
    })
}
