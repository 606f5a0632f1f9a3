//! What the services read from their peers, for fuzzing.

use weftlink_transport::fuzz::Decoder;

use crate::kv;

pub const DECODERS: &[Decoder] =
    &[Decoder::new(("services", "a KV-cache frame"), kv::fuzz::seeds, kv::fuzz::frame)];

weftlink_transport::sample_in_tests!(DECODERS);
