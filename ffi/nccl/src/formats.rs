//! The plugin's notices, beside their kept sample.

use weftlink_transport::fuzz::kept::Kept;

#[test]
fn they_are_as_kept() {
    Kept::new(env!("CARGO_MANIFEST_DIR"), 1).seeds(crate::fuzz::DECODERS, &["NCCL notices"]);
}
