//! This backend's decoders, for fuzzing. What it then does with a record or a frame needs a device.

use std::collections::HashSet;

use bytemuck::{Pod, Zeroable};
use weftlink_transport::Access;
use weftlink_transport::fuzz::{Decoder, Input};

use crate::flow::{Arrival, Flow, MAX_WINDOW};
use crate::urma::Eid;
use crate::wire::{self, Address, Ask, Mode, Path, Prefix, Record, RegionKey, Scheme, VERSION};

pub const DECODERS: &[Decoder] = &[
    Decoder::new(("headers", "a URMA record"), record_seeds, record),
    Decoder::new(("headers", "URMA prefixes"), prefix_seeds, prefixes),
    Decoder::new(("addresses", "a URMA address"), address_seeds, address),
    Decoder::new(("keys", "a URMA key and an ask"), key_seeds, key),
];

weftlink_transport::sample_in_tests!(DECODERS);

fn read<T: Pod>(bytes: &[u8]) -> Option<T> {
    let decoded = wire::decode("value", bytes).ok()?;
    assert_eq!((bytemuck::bytes_of(&decoded), bytes[0]), (bytes, VERSION));
    Some(decoded)
}

fn record_seeds() -> Vec<Vec<u8>> {
    let mut record = Record::goodbye(3, "its device failed");
    record.from = our_address();
    vec![bytemuck::bytes_of(&record).into()]
}

fn record(bytes: &[u8]) -> bool {
    let Some(record) = read::<Record>(bytes) else { return false };
    assert!(!record.cause().contains(char::is_control));
    examine(record.from);
    true
}

fn prefix_seeds() -> Vec<Vec<u8>> {
    let prefixes = [1, 0, 0, 2, 20].map(|it| Prefix { sequence: it, ..Prefix::zeroed() });
    vec![bytemuck::cast_slice(&prefixes).into()]
}

fn prefixes(mut bytes: &[u8]) -> bool {
    let (mut flow, mut seen) = (Flow::new(MAX_WINDOW), HashSet::new());
    flow.peer_window = MAX_WINDOW;
    while let Some((Prefix { sequence, credit, .. }, rest)) = wire::split(bytes) {
        bytes = rest;
        flow.regain(credit);
        flow.sent += u32::from(flow.can_send());
        match flow.admit(sequence) {
            Arrival::New => assert!(seen.insert(sequence), "frame {sequence} came twice"),
            Arrival::Repeated => continue,
            Arrival::WithoutCredit => return false,
        }
        assert!(seen.len() as u32 - flow.awaited < MAX_WINDOW, "no buffer awaited a frame");
        flow.free();
        if flow.owes_credit() {
            flow.note_reported();
        }
    }
    bytes.is_empty()
}

fn our_address() -> Address {
    let scheme = Scheme::new(Mode::Rm, Path::Ctp, true, 4096);
    Address::new(([127, 0, 0, 1], 7).into(), Eid([1; _]), scheme, 9)
}

fn address_seeds() -> Vec<Vec<u8>> {
    vec![bytemuck::bytes_of(&our_address()).into()]
}

fn address(bytes: &[u8]) -> bool {
    read(bytes).map(examine).is_some()
}

fn examine(theirs: Address) {
    let ours = our_address();
    assert_eq!(ours.obstacle(&theirs).is_some(), theirs.obstacle(&ours).is_some());
}

fn key_seeds() -> Vec<Vec<u8>> {
    let ask = Ask { offset: 8, len: 8, ..Ask::zeroed() };
    let (access, pages) = (Access::all().bits(), [96, 4192]);
    let key = RegionKey { version: VERSION, access, len: 5000, pages, ..Zeroable::zeroed() };
    [0, 1, 2].map(|it| [&[it], bytemuck::bytes_of(&ask), bytemuck::bytes_of(&key)].concat()).into()
}

fn key(bytes: &[u8]) -> bool {
    let mut input = Input(bytes);
    let needed = input.choice([Access::READ, Access::WRITE, Access::ATOMIC]);
    let Some((Ask { offset, len, .. }, key)) = wire::split(input.0) else { return false };
    let Some(key) = read(key).filter(RegionKey::is_consistent) else { return false };
    assert!(key.pages[1] - key.pages[0] <= key.len);
    if key.refusal(needed, offset, len.into()).is_some() {
        return false;
    }
    assert!(u128::from(offset) + u128::from(len) <= key.len.into());
    assert!(key.access & needed.bits() != 0);
    assert!(needed != Access::ATOMIC || (len, (key.address % 8 + offset % 8) % 8) == (8, 0));
    true
}
