//! This backend's formats, beside their kept samples.

use weftlink_transport::fuzz::kept::Kept;

use crate::fuzz::DECODERS;
use crate::wire::{Kind, VERSION};

#[test]
fn they_are_as_kept() {
    let kept = Kept::new(env!("CARGO_MANIFEST_DIR"), VERSION);
    kept.seeds(DECODERS, &["an ofi record", "ofi prefixes", "an ofi address", "an ofi key"]);
    kept.value("kinds", [Kind::Message, Kind::Notice, Kind::Receipt].map(|it| it as u8));
}
