//! The plugin's own decoder, for fuzzing. What it gives NCCL to pass on is the engine's ticket.

use weftlink_transport::fuzz::Decoder;

use crate::slots::fuzz::{notices, seeds};

pub const DECODERS: &[Decoder] = &[Decoder::new(("addresses", "NCCL notices"), seeds, notices)];

weftlink_transport::sample_in_tests!(DECODERS);
