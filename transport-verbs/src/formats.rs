//! This backend's formats, beside their kept samples.

use std::net::Ipv6Addr;

use weftlink_transport::fuzz::kept::Kept;
use weftlink_transport::layout;

use crate::fuzz::DECODERS;
use crate::wire::kind::*;
use crate::wire::{Address, Letter, Network, RegionKey, Terms, VERSION};

#[test]
fn they_are_as_kept() {
    let kept = Kept::new(env!("CARGO_MANIFEST_DIR"), VERSION);
    kept.seeds(DECODERS, &["a verbs letter", "a verbs address", "a verbs key"]);
    kept.value("kinds", [RECEIPT, PROBE, CALL, ANSWER, READY, REFUSAL, GOODBYE]);
    let over = |ip: &str| Network::roce_v2(ip.parse::<Ipv6Addr>().unwrap().octets());
    let networks = [
        Network::INFINIBAND,
        over("::ffff:10.0.0.1"),
        over("fd00::1"),
        over("fe80::1"),
        Network::ROCE_V1,
    ];
    kept.bytes("networks", bytemuck::bytes_of(&networks));
    kept.value("an address", layout!(Address: version, network, lid, queue_pair, gid, instance));
    kept.value(
        "terms",
        layout!(Terms: flush_address, flush_key, queue_pair, first_packet, mtu, max_reads),
    );
    kept.value("a letter", layout!(Letter: version, kind, id, from, to_instance, end, terms));
    kept.value("a key", layout!(RegionKey: version, access, remote_key, base, len, end));
}
