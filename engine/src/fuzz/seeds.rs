//! Scripts in which the peers behave well.

use super::fabric::{KEY, MAPPED_KEY};
use super::peers::{EDGE, LAST_OP, LINK_NAME, WINDOW};
use super::script::{joining, step};
use crate::wire::{self, Query, Standing, kind};

/// The bits of a fabric's settings.
const RAILS: u8 = 1;
const UNORDERED: u8 = 2;
const ONE_SIDED: u8 = 4;
const PINS: u8 = 8;
const COMPLETES_LATER: u8 = 16;

/// A bit of the byte after them.
const HAS_SECOND: u8 = 4;

/// Places in `EDGES`. Only the last is above the eager limit.
const SHORT: u8 = 1;
const FULL: u8 = 3;
const LONG: u8 = 6;

const fn edge(place: u8) -> u8 {
    EDGE + 4 * place
}

/// A message on the first link: its tag, stamp and context; its words, bytes and padding.
fn say(kind: u8, fields: [u8; 3], (words, bytes, padding): (&[u8], &[u8], u8)) -> Vec<u8> {
    let counts = [words.len() as u8, bytes.len() as u8];
    let start = [&[step::SAY, 0, kind][..], &fields, &[0, 0, 0, counts[0]]].concat();
    [&start, words, &counts[1..], bytes, &[padding]].concat()
}

fn words(kind: u8, fields: [u8; 3], words: &[u8]) -> Vec<u8> {
    say(kind, fields, (words, &[], 0))
}

fn data(kind: u8, fields: [u8; 3], len: u8) -> Vec<u8> {
    say(kind, fields, (&[], &[], edge(len)))
}

fn receive(len: u8) -> Vec<u8> {
    vec![step::RECEIVE, 0, len, 0, 0, 0]
}

fn send(len: u8) -> Vec<u8> {
    vec![step::SEND, 0, len, 0, 0, 0]
}

fn eager() -> Vec<u8> {
    [receive(SHORT), data(kind::EAGER, [0; 3], SHORT)].concat()
}

/// The peer offers a short message that may be read, and asks for a part that may be written.
pub(super) fn transfers_with(grant: &[u8]) -> Vec<u8> {
    let offer = say(kind::OFFER, [0; 3], (&[1, edge(SHORT), 0], grant, 0));
    let accept = say(kind::ACCEPT, [LAST_OP, 1, 1], (&[edge(5), edge(SHORT)], grant, 0));
    let reducing = vec![step::RECEIVE, 0, SHORT, 0, 0, 4];
    [receive(SHORT), offer.clone(), reducing, offer, send(LONG), accept].concat()
}

/// A fabric's settings, and a grant.
pub(super) fn grants() -> Vec<Vec<u8>> {
    let grant = |(settings, name, key): (u8, u8, [u8; 2])| {
        [&[settings][..], &[name; 8], &8u64.to_le_bytes(), &key].concat()
    };
    [(0, 0, MAPPED_KEY), (PINS | COMPLETES_LATER, 0, KEY), (RAILS, 2, KEY)].map(grant).into()
}

pub(super) fn greetings() -> Vec<Vec<u8>> {
    let seed = |bits: u8| {
        let (rails, selects, dials) = (bits & 1, bits >> 1 & 1, bits & 4 != 0);
        [vec![rails, selects], joining(0, dials, (0, 1 + rails)), eager()].concat()
    };
    (0..8).map(seed).collect()
}

pub(super) fn messages() -> Vec<Vec<u8>> {
    let offer = |len, eager| words(kind::OFFER, [0; 3], &[1, edge(len), eager]);
    let query = |action: u64| words(kind::QUERY, [WINDOW, 8, 0], &[1, action as u8, 16, 0]);
    let access = |query| vec![step::ACCESS, 0, SHORT, query];
    let on_any_fabric = [
        vec![data(kind::EAGER, [0; 3], SHORT), receive(SHORT), eager()],
        vec![offer(FULL, edge(FULL)), data(kind::MORE, [1, 0, 0], FULL), receive(FULL)],
        vec![receive(FULL), offer(FULL, 0), data(kind::DATA, [LAST_OP, 0, 0], FULL)],
        vec![send(LONG), words(kind::ACCEPT, [LAST_OP, 1, 0], &[])],
        vec![send(LONG), words(kind::DONE, [LAST_OP, 0, 0], &[])],
        vec![offer(LONG, 0), words(kind::WITHDRAW, [1, 0, 0], &[]), eager()],
        vec![eager(), say(kind::ABORT, [0, 0, 1], (&[1, 2], b"cause", 0)), vec![step::ABORT, 2, 0]],
        vec![eager(), words(kind::HALT, [1, 0, 0], &[]), words(kind::CREDIT, [0; 3], &[])],
        vec![eager(), vec![step::CONNECT_OR_HANG_UP], words(kind::HANG_UP, [1, 0, edge(11)], &[])],
        vec![eager(), data(kind::PUT, [WINDOW, 8, 0], SHORT)],
        [eager()].into_iter().chain((Query::GET..=Query::ATTACH).map(query)).collect(),
        vec![access(0), access(1), data(kind::DATA, [LAST_OP, 0, 0], SHORT)],
        vec![access(4), say(kind::REPLY, [LAST_OP, 0, 0], (&[], &KEY, 0))],
    ];
    let grant = |link| say(kind::OFFER, [0; 3], (&[1, edge(LONG), 0, link, 0], &KEY, 0));
    let complete = || [step::COMPLETE, 0, 0].repeat(8);
    let written = [
        send(LONG),
        say(kind::ACCEPT, [LAST_OP, 1, 1], (&[edge(5), edge(SHORT), LINK_NAME, 0], &KEY, 0)),
        complete(),
        words(kind::DONE, [LAST_OP, 0, 0], &[]),
        complete(),
    ];
    let notified = (0..4).map(|part| vec![step::NOTIFY, 0, part]);
    let in_parts = Vec::from_iter([receive(LONG), offer(LONG, 0)].into_iter().chain(notified));
    let rail_down = say(kind::RAIL_DOWN, [LINK_NAME + 1, 0, 0], (&[], b"cause", 0));
    let beat = vec![step::SAY, 1, kind::BEAT, 0, 2, 0, 0, 0, 1, 0, 0, 0];
    let on_some = [
        (PINS | COMPLETES_LATER, vec![receive(LONG), grant(0), complete()]),
        (RAILS, vec![receive(LONG), grant(LINK_NAME)]),
        (RAILS | PINS | COMPLETES_LATER, written.into()),
        (ONE_SIDED, in_parts.clone()),
        (RAILS | ONE_SIDED | PINS, in_parts),
        (RAILS, vec![beat, send(SHORT), rail_down, vec![step::WAIT, 3], eager()]),
    ];
    let cause = |kind, fields| say(kind, fields, (&[1, 2], b"cause", 0));
    let standing = [Standing::UNDER_WAY as u8, 2, 0, 0];
    let answer = say(kind::ANSWER, [1, 0, 1], (&standing, b"barrier\nwaits", 0));
    let motion = |step: u64| words(kind::AGREE, [0, step as u8, 0], &[0, 1, 2, 3]);
    // The message goes on the second link, which is the second peer's.
    let both = |message: Vec<u8>| [&message[..], &[step::SAY, 1], &message[2..]].concat();
    let (start, take) = (vec![step::AGREE, 1], vec![step::AGREE, 0]);
    let (report, accept) = (motion(wire::step::REPORT), motion(wire::step::ACCEPT));
    let about_faults = [
        vec![eager(), cause(kind::FAILED, [1, 0, 0]), vec![step::FAIL, 0], vec![step::WAIT, 11]],
        vec![eager(), cause(kind::CRASHED, [edge(0) + 3, edge(0) + 3, 0]), vec![step::CUT, 1]],
        vec![eager(), words(kind::ASK, [1, 0, 1], &[]), vec![step::CALL_ROLL, 1, 0], answer],
        vec![start.clone(), both(report.clone()), both(accept), take.clone(), report],
        vec![start, motion(wire::step::DECIDE), take],
    ];
    let with_both_peers = about_faults.map(|steps| [vec![0, HAS_SECOND], steps.concat()].concat());
    let everywhere = [0, UNORDERED, RAILS].map(|it| on_any_fabric.clone().map(|steps| (it, steps)));
    let seed = |(index, (settings, steps)): (u8, (u8, Vec<Vec<u8>>))| {
        [vec![settings, index % 8], steps.concat()].concat()
    };
    (0..)
        .zip(everywhere.into_iter().flatten().chain(on_some))
        .map(seed)
        .chain(with_both_peers)
        .collect()
}
