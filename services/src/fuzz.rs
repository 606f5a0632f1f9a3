//! What the services read from their peers, for fuzzing.

use weftlink_transport::fuzz::Decoder;

use crate::{kv, lock, rpc, stream};

pub const DECODERS: &[Decoder] = &[
    Decoder::new(("services", "a KV-cache frame"), kv::fuzz::seeds, kv::fuzz::frame),
    Decoder::new(("services", "a call's header"), rpc::wire::fuzz::seeds, rpc::wire::fuzz::header),
    Decoder::new(
        ("services", "a lock request"),
        lock::wire::fuzz::seeds,
        lock::wire::fuzz::request,
    ),
    Decoder::new(
        ("services", "a stream's header"),
        stream::wire::fuzz::seeds,
        stream::wire::fuzz::header,
    ),
    Decoder::new(
        ("services", "a socket's greeting"),
        stream::greeting::fuzz::seeds,
        stream::greeting::fuzz::datagram,
    ),
];

weftlink_transport::sample_in_tests!(DECODERS);
