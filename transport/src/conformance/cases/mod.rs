//! The list of cases.

mod closing;
mod ending_access;
mod messages;
mod one_sided;
mod protection;
mod setup;
mod sleeping;

use super::buffer::Kind;
use super::lockstep::Checked;
use super::ring::Ring;

type Plain = fn(&mut Ring<'_>) -> Checked;
type OnMemory = fn(&mut Ring<'_>, Kind) -> Checked;
type Body = Box<dyn Fn(&mut Ring<'_>) -> Checked>;

const PLAIN: &[(&str, Plain)] = &[
    ("setup: attributes", setup::attributes),
    ("setup: addresses", setup::addresses),
    ("setup: malformed addresses", setup::malformed_addresses),
    ("setup: a link to itself", setup::link_to_itself),
    ("setup: a link to a dropped transport", setup::link_to_dropped_transport),
    ("messages: every size", messages::every_size),
    ("messages: above the limit", messages::above_the_limit),
    ("messages: a mixed stream", messages::mixed_stream),
    ("messages: back-pressure", messages::back_pressure),
    ("messages: held for more", messages::held_for_more),
    ("messages: no call after the completion", messages::no_call_after_completion),
    ("messages: many links", messages::many_links),
    ("messages: fairness", messages::fairness),
    ("closing: after the last message", closing::after_the_last_message),
    ("closing: once drained", closing::once_drained),
    ("closing: by the accepting end", closing::by_the_accepting_end),
    ("closing: by a drop", closing::by_a_drop),
    ("closing: with pending posts", closing::with_pending_posts),
    ("sleeping: woken by a message", sleeping::woken_by_message),
    ("sleeping: with a message waiting", sleeping::with_message_waiting),
    ("sleeping: woken by a link", sleeping::woken_by_link),
    ("sleeping: woken by a close", sleeping::woken_by_close),
    ("sleeping: woken by room", sleeping::woken_by_room),
];

const ON_MEMORY: &[(&str, OnMemory)] = &[
    ("read", one_sided::read),
    ("write", one_sided::write),
    ("flush", one_sided::flush),
    ("notification", one_sided::notification),
    ("woken by a notification", sleeping::woken_by_notification),
    ("atomics", one_sided::atomics),
    ("contended atomics", one_sided::contended_atomics),
    ("mapping", one_sided::mapping),
    ("registration", protection::registration),
    ("malformed keys", protection::malformed_keys),
    ("bounds", protection::bounds),
    ("rights", protection::rights),
    ("a revoked key", protection::revoked_key),
    ("revoked mid-transfer", ending_access::revoked),
    ("aborted by the target", ending_access::aborted_by_target),
    ("aborted by the origin", ending_access::aborted_by_origin),
    ("dropped mid-transfer", ending_access::target_dropped),
];

/// These run on host memory that is a part of a pinned region.
const ON_PARTS: &[(&str, OnMemory)] = &[
    ("one after another", protection::successive_parts),
    ("rights", protection::rights),
    ("revoked mid-transfer", ending_access::revoked),
];

pub(super) fn all() -> Vec<(String, Body)> {
    let mut cases: Vec<(String, Body)> = Vec::new();
    for &(name, body) in PLAIN {
        cases.push((name.into(), Box::new(body)));
    }
    for (group, kind) in [("host memory", Kind::Host), ("shared memory", Kind::Shared)] {
        for &(name, body) in ON_MEMORY {
            cases.push((format!("{group}: {name}"), Box::new(move |ring| body(ring, kind))));
        }
    }
    for &(name, body) in ON_PARTS {
        let nested = move |ring: &mut Ring<'_>| {
            ring.nests = true;
            body(ring, Kind::Host)
        };
        cases.push((format!("pinned memory: {name}"), Box::new(nested)));
    }
    cases
}

/// Spoilt copies of an address or a key, none of which could name anything else.
fn malformed(bytes: &[u8]) -> [(&'static str, Vec<u8>); 4] {
    let mut other_version = bytes.to_vec();
    other_version[0] ^= 0xff;
    [
        ("that is empty", Vec::new()),
        ("of one byte", bytes[..1].to_vec()),
        ("of another version", other_version),
        ("that is too long", [bytes, &[0; 256]].concat()),
    ]
}
