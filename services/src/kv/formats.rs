//! The frames of KV-cache transfer, beside their kept samples.

use weftlink_transport::fuzz::kept::Kept;

#[test]
fn they_are_as_kept() {
    Kept::new(env!("CARGO_MANIFEST_DIR"), 1).seeds(crate::fuzz::DECODERS, &["a KV-cache frame"]);
}
