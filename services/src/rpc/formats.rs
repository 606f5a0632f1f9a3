//! The messages of remote calls, beside their kept samples.

use weftlink_transport::fuzz::kept::Kept;

use super::ErrorKind::*;
use super::wire::{Header, SERVICE, Summons, Terms, push_pair};
use super::{id_of, method};

#[test]
fn they_are_as_kept() {
    let kept = Kept::new(env!("CARGO_MANIFEST_DIR"), SERVICE.strip_prefix("rpc ").unwrap());
    let call = |is_one_way, lends| {
        Header::Call(Summons { id: 1, method: id_of("get"), timeout: 2, is_one_way, lends })
    };
    let failures = [
        Failed,
        UnknownMethod,
        Invalid,
        TooLarge,
        Busy,
        ShuttingDown,
        Timeout,
        Cancelled,
        Panicked,
        ConnectionLost,
    ];
    let others = [
        call(true, false),
        call(false, true),
        Header::Cancel { id: 1 },
        Header::Reply { id: 1, failure: None },
        Header::Pull { id: 1, transfer: 2 },
        Header::Pulled { transfer: 2 },
        Header::Push { id: 1, offset: 2 },
        Header::Welcome(Terms { window: 1, max_message: 2 }),
        Header::Redirect { port: 2 },
        Header::Drained,
    ];
    let failures = failures.map(|kind| Header::Reply { id: 1, failure: Some((kind, true)) });
    for (name, headers) in [("failed calls", failures), ("headers of calls", others)] {
        let mut bytes = Vec::new();
        for header in headers {
            let (tag, stamp) = header.encode();
            assert_eq!(Header::decode(tag, stamp), Some(header));
            push_pair(&mut bytes, [tag, stamp]);
        }
        kept.bytes(name, bytes);
    }

    let (argument, mut bytes) = ((300u64, "key".to_owned(), Some(-1i32)), Vec::new());
    method::encode(&argument, &mut bytes).unwrap();
    assert_eq!(method::decode(&kept.bytes("a call's argument", bytes)), Ok(argument));
}
