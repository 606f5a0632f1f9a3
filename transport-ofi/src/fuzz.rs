//! This backend's decoders, for fuzzing. What it then does with them needs a provider.

use std::collections::HashSet;

use weftlink_transport::fuzz::{Decoder, Input};
use weftlink_transport::{Access, Token};

use crate::address::Address;
use crate::ledger::{Incoming, Outgoing};
use crate::regions::Import;
use crate::wire::{Kind, PREFIX_BYTES, Prefix, Record, Tag, VERSION};

pub const DECODERS: &[Decoder] = &[
    Decoder::new(("headers", "an ofi record"), record_seeds, record),
    Decoder::new(("headers", "ofi prefixes"), prefix_seeds, prefixes),
    Decoder::new(("addresses", "an ofi address"), address_seeds, address),
    Decoder::new(("keys", "an ofi key"), key_seeds, key),
];

weftlink_transport::sample_in_tests!(DECODERS);

const TAG: Tag = Tag { index: 1, nonce: 2 };

fn record_seeds() -> Vec<Vec<u8>> {
    let hello = Record::Hello { callee: 3, tag: TAG, address: address_seeds().remove(0) };
    let records = [hello, Record::Welcome { tag: TAG }, Record::Goodbye { sent: 4, received: 5 }];
    records.iter().map(Record::encode).collect()
}

fn record(bytes: &[u8]) -> bool {
    let Some(record) = Record::decode(bytes) else { return false };
    assert_eq!(Record::decode(&record.encode()).as_ref(), Some(&record));
    if let Record::Hello { address: theirs, .. } = record { address(&theirs) } else { true }
}

fn prefix_seeds() -> Vec<Vec<u8>> {
    let prefix = |(sequence, received)| {
        Prefix { kind: Kind::Message, wants_receipt: true, to: TAG, sequence, received }.encode()
    };
    vec![[(1, 0), (0, 2), (100, 1), (2, 4)].map(prefix).concat()]
}

/// One frame goes out before each that comes.
fn prefixes(bytes: &[u8]) -> bool {
    let (mut incoming, mut outgoing) = (Incoming::default(), Outgoing::new());
    let (mut seen, mut completed) = (HashSet::new(), 0);
    for frame in bytes.chunks(PREFIX_BYTES) {
        let Some((prefix, _)) = Prefix::decode(TAG.nonce, frame) else { return false };
        assert_eq!(prefix.encode(), frame);
        if !outgoing.is_full() {
            outgoing.record(100, Some(Token(outgoing.next().into())));
        }
        outgoing.confirm(prefix.received, |token| {
            assert_eq!(token, Token(completed));
            completed += 1;
        });
        if incoming.record(prefix.sequence) {
            assert!(seen.insert(prefix.sequence), "frame {} came twice", prefix.sequence);
        }
        if prefix.wants_receipt {
            incoming.request_receipt(prefix.sequence);
        }
    }
    assert_eq!((0..).find(|sequence| !seen.contains(sequence)), Some(incoming.received()));
    true
}

fn address_seeds() -> Vec<Vec<u8>> {
    let seed = |ip: &[u8]| [&[VERSION], &[3; 38][..], ip, b"\x03tcp\x04name"].concat();
    vec![seed(&[4, 127, 0, 0, 1]), seed(&[6; 17])]
}

fn address(bytes: &[u8]) -> bool {
    let Ok(theirs) = Address::decode(bytes) else { return false };
    assert_eq!(theirs.encode(), bytes);
    let ours = Address::decode(&address_seeds()[1]).unwrap();
    let (there, back) = (ours.check_reach(&theirs, false), theirs.check_reach(&ours, false));
    assert_eq!(there.is_ok(), back.is_ok());
    assert!(there.err().is_none_or(|error| !error.to_string().contains(char::is_control)));
    true
}

/// Whether it has a lease, an access with its offset and length, and then the key.
fn key_seeds() -> Vec<Vec<u8>> {
    let words = |words: &[u64]| Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes()));
    let key =
        [&[VERSION, Access::all().bits(), 0][..], &words(&[TAG.nonce, 5, 4096, 100])].concat();
    let access = words(&[88, 8]);
    vec![[&[0, 2], &access[..], &key].concat(), [&[1, 0], &access[..], &key, &[6; 24]].concat()]
}

fn key(bytes: &[u8]) -> bool {
    let mut input = Input(bytes);
    let [has_lease] = input.flags();
    let access = input.choice([Access::READ, Access::WRITE, Access::ATOMIC]);
    let (offset, len) = (input.u64() as usize, input.u64() as usize);
    let Ok(import) = Import::decode(input.0, TAG, TAG, has_lease) else { return false };
    assert!(Import::decode(input.0, Tag { nonce: 3, ..TAG }, TAG, has_lease).is_err());
    assert_eq!(import.lease.is_some(), has_lease);
    let is_allowed = import.locate(access, offset, len).is_ok();
    assert!(!is_allowed || offset as u128 + len as u128 <= import.len as u128);
    assert!(!is_allowed || import.access.contains(access));
    is_allowed
}
