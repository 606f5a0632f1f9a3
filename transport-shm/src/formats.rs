//! This backend's formats, beside their kept samples.

use weftlink_transport::fuzz::kept::Kept;
use weftlink_transport::layout;

use crate::FORMAT_VERSION;
use crate::address::Address;
use crate::fuzz::DECODERS;
use crate::grant::{Grant, Terms};
use crate::link::Half;
use crate::ring::SLOT_ORDER;

#[test]
fn they_are_as_kept() {
    let kept = Kept::new(env!("CARGO_MANIFEST_DIR"), FORMAT_VERSION);
    // A key is random, so its seed shows only its length.
    kept.seeds(DECODERS, &["a shm packet", "a ring's slots", "a shm key"]);
    let address =
        Address::parse(&Vec::from_iter([FORMAT_VERSION].into_iter().chain(0..32))).unwrap();
    kept.bytes("an address's host", address.host);
    kept.bytes("an address's socket", address.socket_address().abstract_name().unwrap());
    kept.value("half of a segment", layout!(Half: wake, grants_address, ring, grants));
    kept.bytes("the order of a ring's slots", SLOT_ORDER);
    kept.value("a grant", layout!(Grant: serial));
    kept.value(
        "a grant's terms",
        layout!(Terms: address, len, access, file, file_offset, allocation_start, allocation_end),
    );
}
