//! This backend's decoders, for fuzzing. What it then does with a letter or a key needs a device.

use bytemuck::Pod;
use weftlink_transport::fuzz::Decoder;

use crate::wire::{self, Address, Letter, RegionKey, VERSION};

pub const DECODERS: &[Decoder] = &[
    Decoder::new(("headers", "a verbs letter"), seeds::<Letter>, letter),
    Decoder::new(("addresses", "a verbs address"), seeds::<Address>, address),
    Decoder::new(("keys", "a verbs key"), seeds::<RegionKey>, |it| read::<RegionKey>(it).is_some()),
];

/// The tests' own allocator measures the heap too.
#[test]
fn mutants_of_valid_inputs_do_no_harm() {
    weftlink_transport::fuzz::sample(DECODERS);
}

fn seeds<T>() -> Vec<Vec<u8>> {
    vec![vec![VERSION; size_of::<T>()]]
}

fn read<T: Pod>(bytes: &[u8]) -> Option<T> {
    let decoded = wire::decode("value", bytes).ok()?;
    assert_eq!((bytemuck::bytes_of(&decoded), bytes[0]), (bytes, VERSION));
    Some(decoded)
}

fn letter(bytes: &[u8]) -> bool {
    read::<Letter>(bytes).inspect(|letter| examine(letter.from)).is_some()
}

fn address(bytes: &[u8]) -> bool {
    read(bytes).map(examine).is_some()
}

fn examine(theirs: Address) {
    let ours: Address = read(&seeds::<Address>()[0]).unwrap();
    assert_eq!(ours.reaches(&theirs), theirs.reaches(&ours));
    assert!(!format!("{theirs} {}", theirs.network).contains(char::is_control));
}
