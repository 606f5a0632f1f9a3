//! Sending and polling. The endpoint checks each message's bytes, and that it comes once and in
//! order.

use crate::ErrorKind;
use crate::conformance::endpoint::Style;
use crate::conformance::lockstep::Checked;
use crate::conformance::ring::{Links, Polling, Ring, send_some};

pub(super) fn every_size(ring: &mut Ring<'_>) -> Checked {
    let links = ring.link()?;
    let max = ring.attributes().max_payload;
    // A backend's own header shifts its boundaries to somewhat below the powers of two.
    let near_powers = (7..=max.ilog2()).flat_map(|power| {
        [-33, -32, -1, 0, 1].map(|step| (1usize << power).wrapping_add_signed(step))
    });
    let sizes = (0..=130).chain(near_powers).chain([max - 1, max, 0]).filter(|&len| len <= max);
    let messages: Vec<_> = sizes.map(|len| (len, Style::PLAIN)).collect();
    ring.send_both_ways(&[links], &messages)?;
    ring.deliver(Polling::Both, links)
}

pub(super) fn above_the_limit(ring: &mut Ring<'_>) -> Checked {
    let links = ring.link()?;
    let len = ring.attributes().max_payload + 1;
    ring.until(Polling::Both, "a send to be refused", |ring| {
        let answer = ring.origin.offer(links.out, len, Style::TOKEN)?.map_err(|error| error.kind());
        ensure!(
            matches!(answer, Ok(false) | Err(ErrorKind::Invalid)),
            "a payload above the limit was not refused as invalid"
        );
        Ok(answer.is_err())
    })?;
    ring.send(links, &[(1, Style::PLAIN)])?;
    ring.deliver(Polling::Both, links)
}

/// Mostly small messages, with any options.
fn mixture(count: usize, max_payload: usize, seed: usize) -> Vec<(usize, Style)> {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    let message = |_| {
        let most = if random.u8(..32) == 0 { max_payload } else { 1 << random.u32(..=10) };
        (random.usize(..=most), Style { token: random.bool(), more: random.bool() })
    };
    (0..count).map(message).collect()
}

pub(super) fn mixed_stream(ring: &mut Ring<'_>) -> Checked {
    let links = ring.link()?;
    ring.send_both_ways(&[links], &mixture(1000, ring.attributes().max_payload, links.next))?;
    ring.deliver(Polling::Both, links)?;
    ring.until(Polling::Both, "sends to complete", |ring| {
        Ok(ring.origin.pending + ring.target.pending == 0)
    })?;
    ring.origin.check_posts().and(ring.target.check_posts())
}

pub(super) fn back_pressure(ring: &mut Ring<'_>) -> Checked {
    let links = ring.link()?;
    for style in [Style::PLAIN, Style::MORE] {
        for _ in 0..8 {
            ring.fill(links, style)?;
            ring.origin.poll()?;
        }
        ring.barrier()?;
        ring.send(links, &[(1, Style::PLAIN)])?;
        ring.deliver(Polling::Both, links)?;
    }
    Ok(())
}

/// Sends these from the origin, and makes no call on it once they have been accepted and their
/// tokens have completed. They must arrive all the same.
fn send_and_leave(ring: &mut Ring<'_>, links: Links, mut messages: &[(usize, Style)]) -> Checked {
    ring.until(Polling::Target, "sends to complete", |ring| {
        if send_some(&mut ring.origin, links.out, &mut messages)? && ring.origin.pending == 0 {
            return Ok(true);
        }
        ring.origin.transport.maintain();
        ring.origin.poll().map(|()| false)
    })?;
    ring.origin.check_posts()?;
    ring.deliver(Polling::Target, links)
}

pub(super) fn held_for_more(ring: &mut Ring<'_>) -> Checked {
    let links = ring.link()?;
    let held = (8, Style { token: true, more: true });
    send_and_leave(ring, links, &[held, held, held, (8, Style::TOKEN)])?;
    send_and_leave(ring, links, &[held, held])?;
    ring.send(links, &[(8, Style::MORE); 3])?;
    ring.deliver(Polling::Both, links)
}

pub(super) fn no_call_after_completion(ring: &mut Ring<'_>) -> Checked {
    let links = ring.link()?;
    send_and_leave(ring, links, &[(8, Style::TOKEN)])?;
    ring.fill(links, Style::TOKEN)?;
    send_and_leave(ring, links, &[])
}

/// Each rank links to many others, or many times to one. Some links then make way for new ones.
pub(super) fn many_links(ring: &mut Ring<'_>) -> Checked {
    let messages = mixture(20, ring.attributes().max_payload, 0);
    let mut all = Vec::new();
    for distances in [0..10, 10..12] {
        for distance in distances {
            all.push(ring.link_at(distance)?);
        }
        ring.send_both_ways(&all, &messages)?;
        all.iter().try_for_each(|&links| ring.deliver(Polling::Both, links))?;
        for links in all.drain(1..6) {
            ring.origin.disconnect(links.out);
            ring.target.disconnect(links.into);
        }
    }
    Ok(())
}

pub(super) fn fairness(ring: &mut Ring<'_>) -> Checked {
    const MAX_OVERTAKING: usize = 50_000;
    let (first, second) = (ring.link()?, ring.link()?);
    for (loud, quiet) in [(first, second), (second, first)] {
        let flood = |ring: &mut Ring<'_>, count: usize| {
            send_some(&mut ring.origin, loud.out, &mut &vec![(8, Style::PLAIN); count][..])
        };
        flood(ring, 200)?;
        ring.barrier()?;
        let awaited = ring.target.history(quiet.into).received() + 1;
        let limit = ring.target.history(loud.into).received() + MAX_OVERTAKING;
        let mut sent = false;
        ring.until(Polling::Both, "a message on a quiet link", |ring| {
            sent = sent || ring.origin.send(quiet.out, 8, Style::PLAIN)?;
            if sent {
                // Twice what a poll takes, so that the loud link is never empty.
                flood(ring, 2)?;
            }
            let arrived = ring.target.history(quiet.into).received() == awaited;
            let overtaking = ring.target.history(loud.into).received();
            ensure!(arrived || overtaking < limit, "a busy link starves another");
            Ok(sent && arrived)
        })?;
        ring.deliver(Polling::Both, loud)?;
    }
    Ok(())
}
