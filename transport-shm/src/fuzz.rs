//! This backend's decoders, for fuzzing.

use std::cell::RefCell;
use std::io::IoSlice;
use std::os::fd::AsFd;

use rustix::net::{
    AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use weftlink_transport::fuzz::{Decoder, Input};
use weftlink_transport::{
    Access, Backend, ErrorKind, Event, Key, LinkId, Memory, MemoryKind, Options, Transport,
};

use crate::address::Address;
use crate::socket::{self, Heard, Packet};
use crate::{FORMAT_VERSION, Shm, ring};

pub const DECODERS: &[Decoder] = &[
    Decoder::new(("headers", "a shm packet"), packet_seeds, packet),
    Decoder::new(("headers", "a ring's slots"), ring::fuzz::seeds, ring::fuzz::slots)
        .within(2 * size_of::<ring::Ring>()),
    Decoder::new(("addresses", "a shm address"), address_seeds, address),
    Decoder::new(("keys", "a shm key"), key_seeds, key),
];

weftlink_transport::sample_in_tests!(DECODERS);

/// The first byte is the number of descriptors that go with it.
fn packet_seeds() -> Vec<Vec<u8>> {
    let packets = [(1, Packet::Segment), (1, Packet::File), (0, Packet::Wake)];
    packets.map(|(files, packet)| vec![files, FORMAT_VERSION, packet as u8]).into()
}

fn packet(bytes: &[u8]) -> bool {
    let mut input = Input(bytes);
    let (unix, flags) = (AddressFamily::UNIX, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
    let (ours, theirs) = rustix::net::socketpair(unix, SocketType::SEQPACKET, flags, None).unwrap();
    let file = std::fs::File::open("/dev/null").unwrap();
    let files = &[file.as_fd(); 3][..input.choice([0, 1, 2, 3])];
    let mut space = [std::mem::MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(files));
    rustix::net::sendmsg(&theirs, &[IoSlice::new(input.0)], &mut control, SendFlags::empty())
        .unwrap();
    let says = |packet: Packet| input.0.starts_with(&[FORMAT_VERSION, packet as u8]);
    match socket::hear(&ours) {
        Heard::Segment(_) => assert!(says(Packet::Segment)),
        Heard::File(_) => assert!(says(Packet::File)),
        Heard::Wake => assert!(files.is_empty() && (says(Packet::Wake) || says(Packet::File))),
        Heard::Nothing => panic!("a packet was not heard"),
        Heard::Ended(_) => return false,
    }
    true
}

fn address_seeds() -> Vec<Vec<u8>> {
    vec![vec![FORMAT_VERSION; size_of::<Address>()]]
}

fn address(bytes: &[u8]) -> bool {
    let Ok(address) = Address::parse(bytes) else { return false };
    assert_eq!(bytemuck::bytes_of(&address), bytes);
    let socket = address.socket_address();
    assert!(socket.abstract_name().is_some_and(|name| name.starts_with(b"weftlink-")));
    true
}

/// A transport with a link to itself, and the one key that it has been given.
struct Importer {
    transport: Box<dyn Transport>,
    link: LinkId,
    key: Key,
}

impl Importer {
    fn new() -> Self {
        static REGION: [u8; 8] = [0; _];
        let mut transport = Shm.open_preferred(&Options::default()).unwrap();
        let address = transport.address().to_vec();
        let dialled = transport.connect(&address).unwrap();
        let accepted = |_| {
            transport.maintain();
            if let Some(Event::Accepted { link }) = transport.poll() { Some(link) } else { None }
        };
        let link = (0..100).find_map(accepted).expect("a Unix socket connects at once");
        let memory = Memory { address: REGION.as_ptr().cast_mut(), len: 8, kind: MemoryKind::Host };
        // SAFETY: the memory is static, and is only read.
        let region = unsafe { transport.register(&memory, Access::READ) }.unwrap();
        Self { key: transport.export(region, dialled).unwrap(), transport, link }
    }
}

/// A key is random, so an input says which of its bits to flip.
fn key_seeds() -> Vec<Vec<u8>> {
    vec![vec![0; Importer::new().key.len()]]
}

fn key(flips: &[u8]) -> bool {
    thread_local!(static IMPORTER: RefCell<Importer> = RefCell::new(Importer::new()));
    IMPORTER.with_borrow_mut(|Importer { transport, link, key }| {
        let mut flipped = flips.to_vec();
        flipped.iter_mut().zip(key.iter()).for_each(|(flip, byte)| *flip ^= byte);
        let imported = transport.import(*link, &flipped).map(|it| transport.release(it.id));
        // Where the system lets no process read another, a right key gets as far as that.
        let is_taken = imported.err().is_none_or(|it| it.kind() == ErrorKind::Unsupported);
        assert_eq!(is_taken, flipped == key[..]);
        is_taken
    })
}
