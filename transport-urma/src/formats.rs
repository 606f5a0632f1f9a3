//! This backend's formats, beside their kept samples.

use weftlink_transport::fuzz::kept::Kept;
use weftlink_transport::{LinkId, layout};

use crate::fuzz::DECODERS;
use crate::wire::frame::*;
use crate::wire::{Ask, Immediate, Prefix, Record, RegionKey, Tag, Terms, VERSION, record};

#[test]
fn they_are_as_kept() {
    let kept = Kept::new(env!("CARGO_MANIFEST_DIR"), VERSION);
    kept.seeds(DECODERS, &["a URMA record", "a URMA address", "a URMA key and an ask"]);
    kept.value("kinds of record", [record::CALL, record::ANSWER, record::READY, record::GOODBYE]);
    kept.value(
        "kinds of frame",
        [MESSAGE, CREDIT, NOTIFY, READ, WRITE, FETCH_ADD, COMPARE_SWAP, DONE, REFUSED],
    );
    kept.value("an immediate", Immediate::new(Tag::new(LinkId(1), 2), 3, 4).0);
    kept.value("a record", layout!(Record: version, kind, arrived, to_instance, from, terms));
    kept.value("terms", layout!(Terms: eid, uasid, jetty, token, window, tag));
    kept.value("a prefix", layout!(Prefix: tag, sequence, credit, kind));
    kept.value("an ask", layout!(Ask: export, offset, operands, len, number));
    kept.value(
        "a key",
        layout!(RegionKey: version, access, token, tag, export, address, len, pages),
    );
    kept.value(
        "a key's segment",
        layout!(RegionKey: eid, segment_address, uasid, attributes, token_id),
    );
}
