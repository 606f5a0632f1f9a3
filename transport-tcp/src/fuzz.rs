//! This backend's decoders, for fuzzing.

use std::io::Write as _;
use std::os::unix::net::UnixStream;

use weftlink_transport::fuzz::{Decoder, Guarded, Input};
use weftlink_transport::{Access, HEADER_BYTES, LinkId};

use crate::address::Address;
use crate::link::{Arrival, Events, Link};
use crate::regions::{Import, Regions};
use crate::socket::Span;
use crate::wire::{FRAME_BYTES, Frame, MAX_PAYLOAD, Role, VERSION, Write};

pub const DECODERS: &[Decoder] = &[
    Decoder::new(("headers", "a TCP stream"), stream_seeds, stream).within(2 * MAX_PAYLOAD),
    Decoder::new(("addresses", "a TCP address"), address_seeds, address),
    Decoder::new(("keys", "a TCP key"), key_seeds, key),
];

weftlink_transport::sample_in_tests!(DECODERS);

const REGION_BYTES: usize = 100;
/// In a stream, it stands for the secret of the region's key, which is random.
const SECRET: [u8; 8] = *b"<secret>";

/// The first byte says how the stream is cut.
fn stream_seeds() -> Vec<Vec<u8>> {
    let secret = u64::from_le_bytes(SECRET);
    let write = Write { slot: 0, secret, offset: 60, len: 40, notify: Some(7) };
    let stream = [
        &Role::Caller.preamble(1)[..],
        &Frame::Message { header: &[2; HEADER_BYTES], len: 3 }.encode(),
        b"abc",
        &Frame::Write(write).encode(),
        &[4; 40],
        &Frame::Flush.encode(),
        &Frame::Hurry.encode(),
        &Frame::Write(Write { len: 0, notify: None, ..write }).encode(),
    ];
    [0, 50].map(|piece| [&[piece], &stream.concat()[..]].concat()).into()
}

fn stream(bytes: &[u8]) -> bool {
    let mut input = Input(bytes);
    let piece = 8 + usize::from(input.byte());
    if let Some(frame @ Ok(decoded)) = input.0.last_chunk::<FRAME_BYTES>().map(Frame::decode) {
        assert_eq!(Frame::decode(&decoded.encode()), frame);
    }
    let mut region = Guarded::new(REGION_BYTES);
    let mut regions = Regions::new();
    let memory = Span { address: region.raw().cast(), len: REGION_BYTES };
    let id = regions.register(memory, Access::WRITE).unwrap();
    let import = Import::decode(&regions.export(id, 0).unwrap(), LinkId(0), 0).unwrap();
    let mut stream = input.0.to_vec();
    while let Some(at) = stream.array_windows().position(|&word| word == SECRET) {
        stream[at..at + 8].copy_from_slice(&import.write(0, 0, None).unwrap().secret.to_le_bytes());
    }

    let whole = (arrivals(&stream, usize::MAX, &regions), region.contents().to_vec());
    assert!(stream != input.0 || whole.1 == [0; REGION_BYTES], "a write needed no key");
    // SAFETY: nothing else is using the region.
    unsafe { &mut *region.raw() }.fill(0);
    let in_pieces = (arrivals(&stream, piece, &regions), region.contents().to_vec());
    assert_eq!(in_pieces, whole, "the cuts have changed what a stream says");
    whole.0.is_ok()
}

/// What a link gives if it reads `piece` bytes at a time, and whether it lives.
fn arrivals(stream: &[u8], piece: usize, regions: &Regions) -> Result<Vec<u8>, Vec<u8>> {
    let (socket, mut peer) = UnixStream::pair().unwrap();
    socket.set_nonblocking(true).unwrap();
    let mut link = Link::new(socket.into(), ([127, 0, 0, 1], 1).into(), Role::Listener, 1, 0);
    let (mut arrived, mut events) = (Vec::new(), Events::new());
    for piece in stream.chunks(piece) {
        peer.write_all(piece).unwrap();
        loop {
            match link.next_arrival(regions, &mut events) {
                Ok(Some(Arrival::Message(place))) => {
                    let (header, payload) = link.message(place);
                    arrived.extend(header.iter().chain(payload));
                }
                Ok(Some(Arrival::Notification(value))) => arrived.extend(value.to_le_bytes()),
                Ok(None) if link.receive(regions).unwrap() => {}
                Ok(None) => break,
                Err(_) => return Err(arrived),
            }
        }
    }
    Ok(arrived)
}

fn address_seeds() -> Vec<Vec<u8>> {
    vec![
        [&[VERSION][..], &[3; 34], &[4, 127, 0, 0, 1]].concat(),
        [&[VERSION][..], &[3; 34], &[6; 17]].concat(),
    ]
}

fn address(bytes: &[u8]) -> bool {
    let Ok(address) = Address::decode(bytes) else { return false };
    assert_eq!(address.encode(), bytes);
    let other = Address::decode(&address_seeds()[1]).unwrap();
    assert_eq!(address.reaches(&other), other.reaches(&address));
    true
}

/// An offset and a length to write at, and then the key.
fn key_seeds() -> Vec<Vec<u8>> {
    let mut regions = Regions::new();
    let id = regions.register(Span::of(&[0; REGION_BYTES]), Access::WRITE).unwrap();
    let mut key = regions.export(id, 0).unwrap();
    key[6..14].copy_from_slice(&SECRET);
    vec![[&60u64.to_le_bytes()[..], &40u64.to_le_bytes(), &key].concat()]
}

fn key(bytes: &[u8]) -> bool {
    let mut input = Input(bytes);
    let (offset, len) = (input.u64(), input.u64());
    let Ok(import) = Import::decode(input.0, LinkId(0), 0) else { return false };
    let Ok(write) = import.write(offset as usize, len as usize, None) else { return false };
    assert!(u128::from(offset) + u128::from(len) <= import.len as u128);
    assert_eq!(Frame::decode(&Frame::Write(write).encode()), Ok(Frame::Write(write)));
    true
}
