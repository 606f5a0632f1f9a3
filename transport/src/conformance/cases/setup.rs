//! Attributes, addresses and connecting.

use super::malformed;
use crate::conformance::endpoint::Style;
use crate::conformance::lockstep::Checked;
use crate::conformance::ring::{Polling, Ring};
use crate::{ErrorKind, MAX_ADDRESS_BYTES};

pub(super) fn attributes(ring: &mut Ring<'_>) -> Checked {
    let name = ring.backend.name();
    ensure!(
        (1..=32).contains(&name.len()) && name == name.to_lowercase(),
        "the name {name:?} is not 1 to 32 bytes in lower case"
    );
    ensure!(!ring.backend.devices(ring.options)?.is_empty(), "it opens, but lists no device");

    let before = ring.attributes().clone();
    let max_payload = before.max_payload;
    ensure!(max_payload >= 1024, "max_payload is only {max_payload}");
    ensure!(before.max_transfer >= 8, "max_transfer is only {}", before.max_transfer);
    for cost in [before.message_cost, before.one_sided_cost] {
        let is_sane =
            cost.fixed_ns >= 0.0 && cost.bytes_per_ns > 0.0 && cost.time_ns(1).is_finite();
        ensure!(is_sane, "{cost:?} is no possible cost");
    }
    let links = ring.link()?;
    let theirs = ring.share(ring.target.transport.attributes().max_payload)?[links.next];
    ensure!(theirs == max_payload, "max_payload is {max_payload} here and {theirs} at the peer");
    ensure!(format!("{before:?}") == format!("{:?}", ring.attributes()), "the attributes changed");
    Ok(())
}

pub(super) fn addresses(ring: &mut Ring<'_>) -> Checked {
    let rank = ring.ranks.rank();
    let own = ring.target.transport.address();
    ensure!((1..=MAX_ADDRESS_BYTES).contains(&own.len()), "an address has {} bytes", own.len());
    let holders = ring.addresses.iter().filter(|address| *address == own).count();
    ensure!(holders == 1 && own != ring.origin.transport.address(), "transports share an address");

    let reaches = ring.addresses.iter().map(|address| ring.target.transport.reaches(address));
    let reaches: Vec<u8> = reaches.map(u8::from).collect();
    for (peer, theirs) in ring.ranks.exchange(&reaches)?.iter().enumerate() {
        ensure!(theirs[rank] == reaches[peer], "rank {peer} disagrees on whether they can link");
    }
    Ok(())
}

pub(super) fn malformed_addresses(ring: &mut Ring<'_>) -> Checked {
    for (flaw, address) in malformed(ring.target.transport.address()) {
        ensure!(!ring.origin.transport.reaches(&address), "it reaches an address {flaw}");
        let answer = ring.origin.connect(&address)?.map_err(|error| error.kind());
        ensure!(answer == Err(ErrorKind::Invalid), "an address {flaw} gave {answer:?}");
    }
    ring.link().map(drop)
}

pub(super) fn link_to_itself(ring: &mut Ring<'_>) -> Checked {
    let own = ring.origin.transport.address().to_vec();
    ensure!(ring.origin.transport.reaches(&own), "a transport does not reach itself");
    let calling_end = ring.origin.connect(&own)??;
    ring.until(Polling::Origin, "a link", |ring| Ok(!ring.origin.accepted.is_empty()))?;
    let ends = [calling_end, ring.origin.accepted[0]];
    ring.until(Polling::Origin, "messages to arrive", |ring| {
        for end in ends {
            if ring.origin.history(end).sent < 3 {
                ring.origin.send(end, 1000, Style::PLAIN)?;
            }
        }
        Ok(ends.iter().all(|&end| ring.origin.history(end).received() == 3))
    })
}

pub(super) fn link_to_dropped_transport(ring: &mut Ring<'_>) -> Checked {
    // One rank at a time, lest another's transport be given the address that has just come free.
    let mut answer = None;
    for rank in 0..ring.addresses.len() {
        if rank == ring.ranks.rank() {
            let address = ring.spare()?.transport.address().to_vec();
            answer = Some(ring.origin.connect(&address)?);
        }
        ring.barrier()?;
    }
    let link = answer.and_then(Result::ok);
    ring.until(Polling::Origin, "the link to fail", |ring| {
        Ok(link.is_none_or(|link| ring.origin.history(link).closed.is_some()))
    })?;
    if let Some(link) = link {
        let answer = ring.origin.offer(link, 1, Style::PLAIN)?;
        ensure!(answer.is_err(), "a send on a link that was never made did not fail");
        ring.origin.disconnect(link);
    }
    Ok(())
}
