//! The chaos backend misbehaves as far as the trait allows, and lets its caller get away with
//! nothing.

use std::sync::Arc;

use weftlink_transport::chaos::Chaos;
use weftlink_transport::conformance::{run, threads};
use weftlink_transport::{
    Access, Backend, Capabilities, Event, LinkId, Local, Memory, MemoryKind, Options, Post,
    RegionId, RemoteId, SendOptions, Token, Transport,
};
use weftlink_transport_shm::Shm;
use weftlink_transport_tcp::Tcp;

/// A transport with a link to itself, and a region that it has imported over that link.
struct Loop {
    transport: Box<dyn Transport>,
    link: LinkId,
    remote: RemoteId,
    local: Local,
    _memory: Vec<u8>,
}

impl Loop {
    const LEN: usize = 4096;

    fn new(backend: Chaos) -> Self {
        let mut transport = backend.open_preferred(&Options::default()).unwrap();
        let address = transport.address().to_vec();
        let link = transport.connect(&address).unwrap();
        let accepted = loop {
            transport.maintain();
            if let Some(Event::Accepted { link }) = transport.poll() {
                break link;
            }
        };
        let mut _memory = vec![0; 2 * Self::LEN];
        let halves = [0, Self::LEN].map(|offset| _memory.as_mut_ptr().wrapping_add(offset));
        let [source, target] = halves.map(|address| {
            let memory = Memory { address, len: Self::LEN, kind: MemoryKind::Host };
            // SAFETY: the memory is dropped after the transport.
            unsafe { transport.register(&memory, Access::WRITE) }.unwrap()
        });
        let key = transport.export(target, accepted).unwrap();
        let remote = transport.import(link, &key).unwrap().id;
        let local = Local { address: halves[0], len: Self::LEN, region: Some(source) };
        Self { transport, link, remote, local, _memory }
    }

    fn write(&mut self) -> Post {
        // SAFETY: the memory is dropped after the transport.
        unsafe { self.transport.write(self.local, self.remote, 0, None, Token(0)) }.unwrap()
    }

    fn leave_a_write_pending(&mut self) {
        while self.write() != Post::Pending {
            self.transport.poll();
        }
    }

    /// Pins the local buffer, and registers its first `len` bytes within that.
    fn pin_and_part(&mut self, len: usize) -> (RegionId, RegionId) {
        let whole = Memory { address: self.local.address, len: Self::LEN, kind: MemoryKind::Host };
        // SAFETY: the memory is dropped after the transport.
        unsafe {
            let pinned = self.transport.register(&whole, Access::empty()).unwrap();
            let part = Memory { len, ..whole };
            (pinned, self.transport.register_within(pinned, &part, Access::WRITE).unwrap())
        }
    }

    fn region(&self) -> RegionId {
        self.local.region.unwrap()
    }
}

fn over_tcp() -> Chaos {
    Chaos::new(Arc::new(Tcp), 0)
}

#[test]
fn it_conforms_over_shared_memory() {
    for seed in 0..12 {
        let backend = Chaos::new(Arc::new(Shm), seed);
        let size = 1 + seed as usize % 3;
        for report in threads(size, |job| run(&backend, &Options::default(), job, &mut |_| {})) {
            let report = report.unwrap();
            assert!(report.passed(), "seed {seed}:\n{report}");
        }
    }
}

#[test]
fn it_reorders_and_is_busy_and_pending() {
    let Loop { mut transport, link, .. } = Loop::new(over_tcp());
    let (mut answers, mut arrived, mut sent) = (Vec::new(), Vec::new(), 0);
    while arrived.len() < 200 {
        if sent < 200 {
            let options = SendOptions::new(Some(Token(7)), false);
            answers.push(transport.send(link, &[sent; 28], &[], options).unwrap());
            sent += u8::from(answers.last() != Some(&Post::Busy));
        }
        if let Some(Event::Message { header, .. }) = transport.poll() {
            arrived.push(header[0]);
        }
    }
    assert!(!arrived.is_sorted());
    assert!([Post::Done, Post::Pending, Post::Busy].iter().all(|post| answers.contains(post)));
}

#[test]
fn the_builder_overrides_the_seed() {
    let backend = Chaos::new(Arc::new(Tcp), 1)
        .hidden_capabilities(Capabilities::REVOKE | Capabilities::NEST)
        .hidden_access(Access::empty())
        .hidden_wait_handle(false)
        .max_payload(3000)
        .max_transfer(1)
        .needs_local_region(true);
    let transport = backend.open_preferred(&Options::default()).unwrap();
    let attributes = transport.attributes();
    assert_eq!(attributes.capabilities, Capabilities::ORDERED | Capabilities::ABORT);
    assert_eq!((attributes.max_payload, attributes.max_transfer), (3000, 1024));
    assert!(attributes.needs_local_region && transport.wait_handle().is_some());
    assert_eq!(transport.remote_access(&MemoryKind::Host), Access::WRITE);
}

#[test]
#[should_panic(expected = "READ) is not offered")]
fn a_hidden_operation_panics() {
    let mut own = Loop::new(over_tcp().hidden_access(Access::READ));
    // SAFETY: the memory is dropped after the transport.
    let _ = unsafe { own.transport.read(own.local, own.remote, 0, Token(0)) };
}

#[test]
#[should_panic(expected = "exceeds the limit of 4000")]
fn a_transfer_above_the_limit_panics() {
    let _ = Loop::new(over_tcp().max_transfer(4000)).write();
}

#[test]
#[should_panic(expected = "has no region")]
fn a_missing_local_region_panics() {
    let mut own = Loop::new(over_tcp().needs_local_region(true));
    own.local.region = None;
    let _ = own.write();
}

#[test]
#[should_panic(expected = "is stale")]
fn a_stale_link_panics() {
    let mut own = Loop::new(over_tcp());
    own.transport.disconnect(own.link);
    let _ = own.transport.send(own.link, &[0; 28], &[], SendOptions::default());
}

#[test]
#[should_panic(expected = "deregistered while a post uses it")]
fn deregistering_a_region_in_use_panics() {
    let mut own = Loop::new(over_tcp());
    own.leave_a_write_pending();
    own.transport.deregister(own.region());
}

#[test]
#[should_panic(expected = "released while a post uses it")]
fn without_abort_a_disconnect_does_not_free_an_import() {
    let mut own = Loop::new(over_tcp().hidden_capabilities(Capabilities::ABORT));
    own.leave_a_write_pending();
    own.transport.disconnect(own.link);
    own.transport.release(own.remote);
}

#[test]
#[should_panic(expected = "a part lies outside")]
fn a_part_outside_its_pinned_region_panics() {
    Loop::new(over_tcp()).pin_and_part(Loop::LEN + 1);
}

#[test]
#[should_panic(expected = "is not pinned")]
fn a_part_of_a_region_that_gives_access_panics() {
    let mut own = Loop::new(over_tcp());
    let part = Memory { address: own.local.address, len: 1, kind: MemoryKind::Host };
    // SAFETY: the memory is dropped after the transport.
    let _ = unsafe { own.transport.register_within(own.region(), &part, Access::WRITE) };
}

#[test]
#[should_panic(expected = "deregistered before a part of it")]
fn deregistering_a_pinned_region_before_its_part_panics() {
    let mut own = Loop::new(over_tcp());
    let (pinned, _) = own.pin_and_part(1);
    own.transport.deregister(pinned);
}

#[test]
#[should_panic(expected = "serves only to be exported")]
fn a_part_as_a_local_region_panics() {
    let mut own = Loop::new(over_tcp());
    own.local.region = Some(own.pin_and_part(Loop::LEN).1);
    let _ = own.write();
}

#[test]
fn an_abort_frees_what_its_posts_use() {
    let mut own = Loop::new(over_tcp());
    own.leave_a_write_pending();
    own.transport.disconnect(own.link);
    own.transport.release(own.remote);
    own.transport.deregister(own.region());
    while !matches!(own.transport.poll(), Some(Event::Completed { token: Token(0), .. })) {}
}
