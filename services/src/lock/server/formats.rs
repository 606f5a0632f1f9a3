//! A lock server's requests and its state file, beside their kept samples.

use weftlink_transport::fuzz::kept::Kept;

use super::ledger::Ledger;
use crate::lock::wire::Operation::*;
use crate::lock::wire::status::*;
use crate::lock::wire::{self, Head, SERVICE, flag};

#[test]
fn requests_are_as_kept() {
    let kept = Kept::new(env!("CARGO_MANIFEST_DIR"), SERVICE.strip_prefix("locks ").unwrap());
    let operations = [Acquire, Forget, Renew, Release, Open, Store, FetchAdd, CompareSwap, Remove];
    kept.value("operations on locks", operations.map(|it| it.name()));
    kept.value("flags of locks", [flag::SHARED, flag::FAIR, flag::REENTRANT]);
    kept.value("statuses of locks", [DONE, TAKEN, RECOVERING, NOT_HELD, NO_OBJECT, REFUSED]);
    kept.value("shards", ["a", "row/1", "größe"].map(|name| wire::shard_of(name, 1000)));

    let head =
        Head { shard: [1, 2], flags: 3, client: 4, serial: 5, owner: 6, lease: 7, patience: 8 };
    let (items, mut bytes) = ([("größe", 9), ("b", 10)], Vec::new());
    wire::write_request(&head, &items, &mut bytes);
    let (head, read) = wire::read_request(kept.bytes("a lock request", &bytes)).unwrap();
    assert_eq!((head.lease, &read[..]), (7, &items[..]));
    drop(read);
    wire::write_answer(TAKEN, &[2, 3], &mut bytes);
    assert_eq!(wire::number(kept.bytes("a lock's answer", &bytes), 1), Some(3));
}

#[test]
fn a_state_file_of_version_1_is_carried_on() {
    // Its tokens are beyond any date, which a server would otherwise start from.
    let stored = "weftlink locks 1 tokens 09223372036854775808 lease 00000000030000000000 \
                  sum 00fd3c710d4647ce\n";
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, stored).unwrap();
    let ledger = Ledger::open(file.path()).unwrap();
    assert_eq!((ledger.last_token(), ledger.longest_lease()), (1 << 63, 30_000_000_000));
    let written = std::fs::read_to_string(&file).unwrap();
    Kept::new(env!("CARGO_MANIFEST_DIR"), 1).value("a lock server's state file", written);
}
