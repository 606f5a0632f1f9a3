//! The wait handle. A transport that sleeps gets no call until its handle is readable.

use std::os::fd::AsRawFd;

use crate::Access;
use crate::conformance::buffer::Kind;
use crate::conformance::endpoint::{Endpoint, Style};
use crate::conformance::lockstep::Checked;
use crate::conformance::ring::{Links, Polling, Ring, send_some};
use crate::conformance::window::Operation;

/// Arms the transport, and says whether a sleep would now block. If not, it has been polled.
fn doze(endpoint: &mut Endpoint) -> Checked<bool> {
    let armed = endpoint.transport.arm();
    if !endpoint.is_woken()? && armed {
        return Ok(true);
    }
    endpoint.transport.maintain();
    endpoint.poll().map(|()| false)
}

fn put_target_to_sleep(ring: &mut Ring<'_>) -> Checked {
    ring.until(Polling::Origin, "an idle transport to sleep", |ring| doze(&mut ring.target))
}

/// Repeats `cause` until it says that it is finished, and waits for the target to wake.
fn wake_target(
    ring: &mut Ring<'_>,
    mut cause: impl FnMut(&mut Endpoint) -> Checked<bool>,
) -> Checked {
    let mut caused = false;
    ring.until(Polling::Origin, "a wake-up", |ring| {
        caused = caused || cause(&mut ring.origin)?;
        Ok(caused && ring.target.is_woken()?)
    })?;
    ring.target.transport.maintain();
    Ok(())
}

fn one_message(links: Links) -> impl FnMut(&mut Endpoint) -> Checked<bool> {
    move |origin| origin.send(links.out, 8, Style::PLAIN)
}

pub(super) fn woken_by_message(ring: &mut Ring<'_>) -> Checked {
    let handle = |ring: &Ring<'_>| ring.target.transport.wait_handle().map(|fd| fd.as_raw_fd());
    let first_handle = handle(ring);
    let links = ring.link()?;
    for idle_calls in [0, 0, 20] {
        put_target_to_sleep(ring)?;
        // Calls that find nothing leave it armed.
        let mut armed = true;
        for _ in 0..idle_calls {
            armed &= !ring.target.transport.maintain();
            ring.target.poll()?;
        }
        if ring.share(armed.into())?.contains(&0) {
            put_target_to_sleep(ring)?;
        }
        wake_target(ring, one_message(links))?;
        ring.deliver(Polling::Both, links)?;
    }
    ensure!(handle(ring) == first_handle, "the wait handle changed");
    Ok(())
}

/// Polling gives one message while another waits, perhaps inside the transport.
pub(super) fn with_message_waiting(ring: &mut Ring<'_>) -> Checked {
    ring.target.is_woken()?;
    let links = ring.link()?;
    let mut messages = &[(8, Style::MORE), (8, Style::PLAIN)][..];
    let awaited = ring.target.history(links.into).received() + 1;
    ring.until(Polling::Origin, "room to send", |ring| {
        send_some(&mut ring.origin, links.out, &mut messages)
    })?;
    ring.until(Polling::Origin, "a message", |ring| {
        ring.target.poll()?;
        Ok(ring.target.history(links.into).received() == awaited)
    })?;
    let armed = ring.target.transport.arm();
    ring.until(Polling::Origin, "a wake-up", |ring| Ok(!armed || ring.target.is_woken()?))?;
    ring.deliver(Polling::Both, links)
}

pub(super) fn woken_by_link(ring: &mut Ring<'_>) -> Checked {
    put_target_to_sleep(ring)?;
    let address = ring.addresses[ring.neighbours(1).0].clone();
    wake_target(ring, |origin| Ok(origin.connect(&address)?.map(|_| true)?))?;
    ring.until(Polling::Both, "a link", |ring| Ok(ring.target.accepted.len() == 1))
}

pub(super) fn woken_by_close(ring: &mut Ring<'_>) -> Checked {
    let links = ring.link()?;
    put_target_to_sleep(ring)?;
    wake_target(ring, |origin| {
        origin.disconnect(links.out);
        Ok(true)
    })?;
    let closed = |ring: &mut Ring<'_>| Ok(ring.target.history(links.into).closed.is_some());
    ring.until(Polling::Both, "a close", closed)?;
    // A link that has ended must not keep its transport awake.
    put_target_to_sleep(ring)
}

pub(super) fn woken_by_room(ring: &mut Ring<'_>) -> Checked {
    ring.origin.is_woken()?;
    let links = ring.link()?;
    ring.until(Polling::Neither, "a busy sender to sleep", |ring| {
        ring.fill(links, Style::PLAIN)?;
        doze(&mut ring.origin)
    })?;
    ring.until(Polling::Target, "a wake-up", |ring| ring.origin.is_woken())?;
    ring.origin.transport.maintain();
    ring.send(links, &[(8, Style::PLAIN)])?;
    ring.deliver(Polling::Both, links)?;
    // Nor must room that nobody wants any more.
    ring.until(Polling::Target, "an idle transport to sleep", |ring| doze(&mut ring.origin))
}

pub(super) fn woken_by_notification(ring: &mut Ring<'_>, kind: Kind) -> Checked {
    let window = ring.window(kind, Access::WRITE, 8)?;
    put_target_to_sleep(ring)?;
    wake_target(ring, |origin| {
        Ok(window.post(origin, &Operation::Write(0..8, 0, Some(1)))?.is_some())
    })?;
    ring.until(Polling::Both, "a notification", |ring| {
        Ok(ring.target.history(window.links.into).notifications == [1])
    })
}
