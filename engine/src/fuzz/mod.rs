//! The engine's decoders, for fuzzing. Messages are read by an endpoint on a fabric in memory.

mod fabric;
mod peers;
mod script;
mod seeds;
mod victim;

use weftlink_transport::fuzz::{Decoder, Input};

use self::fabric::Settings;
use self::victim::Victim;
use crate::listener::fuzz as listener;
use crate::{Address, WindowBuilder, wire};

/// Several times what the peers' credit allows, with the buffers that a script may post.
const SCRIPT_HEAP: usize = 48 << 20;

pub const DECODERS: &[Decoder] = &[
    Decoder::new(("headers", "messages"), seeds::messages, script::messages).within(SCRIPT_HEAP),
    Decoder::new(("handshake", "greetings"), seeds::greetings, script::greetings)
        .within(SCRIPT_HEAP),
    Decoder::new(("handshake", "a listener's frames"), listener::seeds, listener::frames),
    Decoder::new(("addresses", "an endpoint's address"), address_seeds, address).within(1 << 20),
    Decoder::new(("addresses", "a ticket"), listener::ticket_seeds, listener::ticket),
    Decoder::new(("keys", "a grant"), seeds::grants, grant).within(4 << 20),
    Decoder::new(("keys", "a window's descriptor"), descriptor_seeds, descriptor).within(4 << 20),
];

weftlink_transport::sample_in_tests!(DECODERS);

fn address_seeds() -> Vec<Vec<u8>> {
    Vec::from_iter((1..=2).map(|rails| fabric::address([7; _], rails).to_bytes()))
}

/// It is accepted if its devices can be paired with ours.
fn address(bytes: &[u8]) -> bool {
    let Ok(address) = Address::from_bytes(bytes) else { return false };
    assert_eq!(address.to_bytes(), bytes);
    assert_eq!(Address::new(address.id(), address.lanes()).unwrap(), address);
    let (mut endpoint, _) = fabric::open(Settings { rails: 2, ..Settings::default() });
    let peer = endpoint.add_peer(address, None);
    endpoint.route(peer).is_ok()
}

/// It comes with an offer and with an acceptance, and is accepted if a transfer has used it.
fn grant(bytes: &[u8]) -> bool {
    let mut input = Input(bytes);
    let mut victim = Victim::new(Settings::read(&mut input), false);
    script::join(&mut victim, 0, false);
    script::run(&mut victim, &seeds::transfers_with(&input.0[..input.0.len().min(255)]));
    let has_transferred = victim.fabric.state().transfers > 0;
    victim.finish();
    has_transferred
}

/// A descriptor, an offset to put at, and the key that the part's owner gives for it.
fn descriptor_seeds() -> Vec<Vec<u8>> {
    let words = [wire::VERSION.into(), 7, 3968u64, 3952];
    vec![[bytemuck::bytes_of(&words), &fabric::MAPPED_KEY].concat()]
}

/// It is accepted if the part is mapped, and has been written.
fn descriptor(bytes: &[u8]) -> bool {
    let mut input = Input(bytes);
    let (theirs, offset) = (input.array(), input.u64() as usize);
    let mut victim = Victim::new(Settings::default(), false);
    script::join(&mut victim, 0, false);
    victim.fabric.state().window_key = Some(input.bytes(weftlink_transport::MAX_KEY_BYTES).into());
    let builder = WindowBuilder::new(&victim.channel, 0).unwrap();
    let descriptors = [builder.descriptor(), theirs];
    let is_written = builder.finish(&descriptors).is_ok_and(|window| {
        let len = window.bytes(1).unwrap();
        assert_eq!(len.to_le_bytes(), theirs[16..]);
        let fits = offset.checked_add(16).is_some_and(|end| end <= len);
        assert!(window.put(&[1u8; 16], 1, offset).is_err() || fits);
        victim.fabric.state().has_written_a_mapping()
    });
    victim.finish();
    is_written
}
