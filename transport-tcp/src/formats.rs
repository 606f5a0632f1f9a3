//! This backend's formats, beside their kept samples.

use weftlink_transport::fuzz::kept::Kept;

use crate::fuzz::DECODERS;
use crate::wire::{Frame, Role, VERSION};

#[test]
fn they_are_as_kept() {
    let kept = Kept::new(env!("CARGO_MANIFEST_DIR"), VERSION);
    kept.seeds(DECODERS, &["a TCP stream", "a TCP address", "a TCP key"]);
    kept.bytes("a listener's preamble", Role::Listener.preamble(2));
    let refusal = Frame::Flushed { refused: true };
    assert_eq!(Frame::decode(&kept.bytes("a refusal", refusal.encode())), Ok(refusal));
}
