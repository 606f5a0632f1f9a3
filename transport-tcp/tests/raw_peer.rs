//! A peer that writes the wire format by hand, well and badly. This also pins that format.

mod common;

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpStream};

use common::{accept, await_event, eventually, open};
use weftlink_transport::{Access, Error, ErrorKind, Event, LinkId, Memory, MemoryKind, Transport};

const MESSAGE: u8 = 1;
const NOTIFYING_WRITE: u8 = 3;
const FLUSH: u8 = 4;
const FLUSHED: u8 = 5;
const REGION: std::ops::Range<usize> = 64..128;

fn frame(kind: u8, number: u32, body: &[u8]) -> Vec<u8> {
    let mut bytes = [&(number << 8 | u32::from(kind)).to_le_bytes(), body].concat();
    bytes.resize(32, 0);
    bytes
}

/// A write of ones, which notifies 7.
fn write(key: &[u8], offset: u64, len: u64) -> Vec<u8> {
    let slot = u32::from_le_bytes(key[2..6].try_into().unwrap());
    let body = [&key[6..14], &offset.to_le_bytes(), &len.to_le_bytes(), &[7]].concat();
    [frame(NOTIFYING_WRITE, slot, &body), vec![1; len as usize]].concat()
}

struct Scene {
    transport: Box<dyn Transport>,
    link: LinkId,
    peer: TcpStream,
    memory: Vec<u8>,
}

impl Scene {
    fn before_preamble() -> Self {
        let mut transport = open();
        let peer = dial(&*transport);
        Self { link: accept(&mut *transport), transport, peer, memory: vec![0; 192] }
    }

    fn new() -> Self {
        let mut scene = Self::before_preamble();
        scene.send(&scene.preamble());
        scene
    }

    fn preamble(&self) -> Vec<u8> {
        [b"weftlink\x01\0\0\0\0\0\0\0", &self.transport.address()[1..9]].concat()
    }

    fn send(&mut self, bytes: &[u8]) {
        self.peer.write_all(bytes).unwrap();
    }

    fn export(&mut self, access: Access, link: LinkId) -> Vec<u8> {
        let address = self.memory.as_mut_ptr().wrapping_add(REGION.start);
        let memory = Memory { address, len: REGION.len(), kind: MemoryKind::Host };
        // SAFETY: the memory is dropped after the transport.
        let region = unsafe { self.transport.register(&memory, access) }.unwrap();
        self.transport.export(region, link).unwrap().to_vec()
    }

    /// Ends the peer's stream. Returns why the link closed, and the notifications before that.
    fn play_out(&mut self) -> (Error, usize) {
        self.peer.shutdown(Shutdown::Write).unwrap();
        let mut notifications = 0;
        let cause = await_event(&mut *self.transport, |event| {
            notifications += usize::from(matches!(event, Event::Notified { value: 7, .. }));
            if let Event::Closed { cause, .. } = event { Some(cause) } else { None }
        });
        (cause, notifications)
    }
}

fn dial(transport: &dyn Transport) -> TcpStream {
    let port = u16::from_le_bytes(transport.address()[33..35].try_into().unwrap());
    let peer = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
    peer.set_nodelay(true).unwrap();
    peer
}

#[test]
fn a_wrong_preamble_closes_the_link() {
    for (byte, kind, words) in [
        (0, ErrorKind::Protocol, "does not speak"),
        (8, ErrorKind::Protocol, "version 3"),
        (9, ErrorKind::Unreachable, "no longer belongs"),
        (23, ErrorKind::Unreachable, "no longer belongs"),
    ] {
        let mut scene = Scene::before_preamble();
        let mut preamble = scene.preamble();
        preamble[byte] ^= 2;
        scene.send(&preamble);
        let (cause, _) = scene.play_out();
        assert!(cause.kind() == kind && cause.to_string().contains(words), "{cause:?}");
    }
}

#[test]
fn a_wrong_frame_closes_the_link() {
    for (bytes, words) in [
        (frame(0, 0, &[]), "unknown kind 0"),
        (frame(MESSAGE, (256 << 10) + 1, &[]), "262145 bytes"),
        (frame(FLUSHED, 0, &[]), "never sent"),
    ] {
        let mut scene = Scene::new();
        scene.send(&bytes);
        let (cause, _) = scene.play_out();
        assert!(
            cause.kind() == ErrorKind::Protocol && cause.to_string().contains(words),
            "{cause}"
        );
    }
}

#[test]
fn a_peer_that_never_reads_cannot_pile_up_answers() {
    let mut scene = Scene::new();
    let (link, payload) = (scene.link, vec![0; 100_000]);
    let flushes = frame(FLUSH, 0, &[]).repeat(65);
    let cause = eventually(|| {
        let _ = scene.transport.send(link, &[0; 28], &payload, Default::default());
        scene.send(&flushes);
        match scene.transport.poll()? {
            Event::Closed { cause, .. } => Some(cause),
            _ => None,
        }
    });
    assert!(cause.to_string().contains("over 64 flushes"), "{cause}");
}

#[test]
fn frames_may_come_a_byte_at_a_time() {
    let mut scene = Scene::before_preamble();
    let key = scene.export(Access::WRITE, scene.link);
    let message = [frame(MESSAGE, 3, &[9; 28]), b"abc".to_vec()].concat();
    let mut events = Vec::new();
    let mut note = |event: Event<'_>| events.push(format!("{event:?}"));
    for byte in [scene.preamble(), write(&key, 1, 5), message].concat() {
        scene.send(&[byte]);
        scene.transport.poll().map(&mut note);
    }
    scene.peer.shutdown(Shutdown::Write).unwrap();
    await_event(&mut *scene.transport, |event| match event {
        Event::Closed { .. } => Some(()),
        event => {
            note(event);
            None
        }
    });
    let link = scene.link;
    let message = Event::Message { link, header: &[9; 28], payload: b"abc" };
    assert_eq!(events, [Event::Notified { link, value: 7 }, message].map(|it| format!("{it:?}")));
    assert_eq!(scene.memory[REGION][..7], [0, 1, 1, 1, 1, 1, 0]);
}

#[test]
fn the_target_checks_every_write_itself() {
    let mut scene = Scene::new();
    let _stranger = dial(&*scene.transport);
    let other_link = accept(&mut *scene.transport);
    let key = scene.export(Access::WRITE, scene.link);
    let [mut wrong_slot, mut wrong_secret] = [key.clone(), key.clone()];
    wrong_slot[3] ^= 1;
    wrong_secret[13] ^= 1;
    let refused = [
        write(&wrong_slot, 0, 8),
        write(&wrong_secret, 0, 8),
        write(&scene.export(Access::WRITE, other_link), 0, 8),
        write(&scene.export(Access::empty(), scene.link), 0, 8),
        write(&key, 57, 8),
        write(&key, 65, 0),
        write(&key, u64::MAX - 3, 8),
        write(&key, 0, 20_000),
    ];
    for bytes in refused.iter().chain([&write(&key, 63, 1)]) {
        scene.send(&[bytes.clone(), frame(FLUSH, 0, &[])].concat());
    }
    assert_eq!(scene.play_out().1, 1);
    let mut answers = Vec::new();
    scene.peer.read_to_end(&mut answers).unwrap();
    let expected = [frame(FLUSHED, 1, &[]).repeat(refused.len()), frame(FLUSHED, 0, &[])].concat();
    assert_eq!(answers[24..], expected);
    let changed: Vec<_> = (0..scene.memory.len()).filter(|&at| scene.memory[at] != 0).collect();
    assert_eq!(changed, [REGION.end - 1]);
}

#[test]
fn mangled_streams_stay_inside_the_region() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut scene = Scene::new();
        let key = scene.export(Access::WRITE, scene.link);
        let mut stream = Vec::new();
        for _ in 0..20 {
            let len = random.u32(..100);
            stream.extend(match random.u8(..3) {
                0 => [frame(MESSAGE, len, &[]), vec![1; len as usize]].concat(),
                1 => write(&key, random.u64(..70), len.into()),
                _ => frame(FLUSH, 0, &[]),
            });
        }
        for _ in 0..random.u8(..12) {
            let at = random.usize(..stream.len());
            stream[at] = random.u8(..);
        }
        scene.send(&stream[..random.usize(..=stream.len())]);
        let kind = scene.play_out().0.kind();
        assert!(matches!(kind, ErrorKind::Closed | ErrorKind::Protocol), "seed {seed}: {kind:?}");
        let mut outside = scene.memory[..REGION.start].iter().chain(&scene.memory[REGION.end..]);
        assert!(outside.all(|&byte| byte == 0), "seed {seed}");
    }
}
