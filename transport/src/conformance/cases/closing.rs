//! How links end. The endpoint checks that nothing follows a close or a disconnect.

use crate::LinkId;
use crate::conformance::endpoint::{Endpoint, Style};
use crate::conformance::lockstep::Checked;
use crate::conformance::ring::{Links, Polling, Ring};

fn check_ended(endpoint: &mut Endpoint, link: LinkId) -> Checked {
    for _ in 0..3 {
        ensure!(
            endpoint.offer(link, 1, Style::TOKEN)?.is_err(),
            "a send after a close did not fail"
        );
    }
    ensure!(endpoint.transport.is_drained(link), "a link that has ended is not drained");
    endpoint.disconnect(link);
    Ok(())
}

fn await_close_at_target(ring: &mut Ring<'_>, links: Links) -> Checked {
    ring.until(Polling::Both, "a close", |ring| {
        Ok(ring.target.history(links.into).closed.is_some())
    })
}

/// Disconnects the origin the moment that it is drained, and checks that nothing is lost. The
/// target sends all the while, since input that the origin never reads must not matter.
fn close_once_drained(ring: &mut Ring<'_>, links: Links, idle_target_polls: usize) -> Checked {
    let sent = ring.share(ring.origin.history(links.out).sent)?[links.previous];
    let mut open = true;
    let mut step = |ring: &mut Ring<'_>| -> Checked<bool> {
        let _: crate::Result<bool> = ring.target.offer(links.into, 1, Style::PLAIN)?;
        if open && ring.origin.transport.is_drained(links.out) {
            ring.origin.disconnect(links.out);
            open = false;
        }
        Ok(!open)
    };
    for _ in 0..idle_target_polls {
        step(ring)?;
        ring.origin.poll()?;
    }
    ring.barrier()?;
    ring.until(Polling::Both, "the link to drain", step)?;
    await_close_at_target(ring, links)?;
    let received = ring.target.history(links.into).received();
    ensure!(received == sent, "a drained link closed after only {received} of {sent} messages");
    check_ended(&mut ring.target, links.into)
}

pub(super) fn after_the_last_message(ring: &mut Ring<'_>) -> Checked {
    let links = ring.link()?;
    for style in [Style::PLAIN, Style::TOKEN, Style::PLAIN, Style::MORE] {
        ring.origin.send(links.out, 100, style)?;
    }
    // Where the fabric allows, the target finds the messages and the close all waiting.
    close_once_drained(ring, links, 50)
}

pub(super) fn once_drained(ring: &mut Ring<'_>) -> Checked {
    let links = ring.link()?;
    ring.fill(links, Style::PLAIN)?;
    close_once_drained(ring, links, 0)
}

pub(super) fn by_the_accepting_end(ring: &mut Ring<'_>) -> Checked {
    let links = ring.link()?;
    // No event may name the link afterwards, though one of these has been polled and more wait.
    for _ in 0..4 {
        ring.origin.send(links.out, 1, Style::PLAIN)?;
    }
    ring.barrier()?;
    ring.target.poll()?;
    ring.target.disconnect(links.into);
    ring.until(Polling::Both, "a close", |ring| {
        Ok(ring.origin.history(links.out).closed.is_some())
    })?;
    check_ended(&mut ring.origin, links.out)
}

pub(super) fn by_a_drop(ring: &mut Ring<'_>) -> Checked {
    let links = ring.link()?;
    ring.origin = ring.spare()?;
    await_close_at_target(ring, links)?;
    check_ended(&mut ring.target, links.into)
}

pub(super) fn with_pending_posts(ring: &mut Ring<'_>) -> Checked {
    for ended_by_origin in [true, false] {
        let links = ring.link()?;
        ring.fill(links, Style::TOKEN)?;
        ring.barrier()?;
        if ended_by_origin {
            ring.origin.disconnect(links.out);
        } else {
            ring.target.disconnect(links.into);
        }
        ring.until(Polling::Both, "the posts of a link that has ended to complete", |ring| {
            Ok(ring.origin.pending == 0)
        })?;
    }
    Ok(())
}
