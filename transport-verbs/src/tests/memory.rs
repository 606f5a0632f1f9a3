//! What the device itself allows and refuses.

use weftlink_transport::{
    Access, ErrorKind, Event, Key, Local, Memory, MemoryKind, Post, Result, Token,
};

use super::{Side, eventually, link, open, step};
use crate::wire::RegionKey;

/// The memory must outlive the transport.
pub(super) fn register(side: &mut Side, bytes: *const [u8], access: Access) -> (Local, Key) {
    let (address, len) = (bytes.cast::<u8>().cast_mut(), bytes.len());
    // SAFETY: every test declares its buffers before its transports.
    let region = unsafe {
        side.transport.register(&Memory { address, len, kind: MemoryKind::Host }, access)
    }
    .unwrap();
    (
        Local { address, len, region: Some(region) },
        side.transport.export(region, side.link).unwrap(),
    )
}

/// Writes to the start of a peer's region, and flushes.
pub(super) fn write(origin: &mut Side, source: Local, key: &[u8]) -> Result<()> {
    let remote = origin.transport.import(origin.link, key)?.id;
    // SAFETY: the source is left alone until the write has completed.
    let post = unsafe { origin.transport.write(source, remote, 0, None, Token(0)) }?;
    assert_eq!(post, Post::Pending);
    completion(origin)?;
    assert_eq!(origin.transport.flush(origin.link, Token(0))?, Post::Pending);
    completion(origin)
}

fn completion(origin: &mut Side) -> Result<()> {
    eventually(|| match step(&mut *origin.transport)? {
        Event::Completed { result, .. } => Some(result),
        other => panic!("{other:?}"),
    })
}

#[test]
#[ignore = "needs an RDMA device"]
fn read_only_memory_can_be_a_source() {
    static SOURCE: [u8; 64] = [9; 64];
    let mut memory = [0; 64];
    let (mut origin, mut target) = link(open(), open());
    let (source, _) = register(&mut origin, &SOURCE, Access::empty());
    let (_, key) = register(&mut target, &raw mut memory, Access::WRITE);
    write(&mut origin, source, &key).unwrap();
    assert_eq!(memory, SOURCE);
}

#[test]
#[ignore = "needs an RDMA device"]
fn the_device_refuses_what_a_wrong_key_claims() {
    type Spoil = fn(&mut RegionKey);
    let flaws: [(Access, Spoil); 4] = [
        (Access::WRITE, |key| key.remote_key ^= 1),
        (Access::WRITE, |key| key.base += 8),
        (Access::WRITE, |key| key.base -= 8),
        (Access::READ, |key| key.access = Access::all().bits()),
    ];
    for (access, spoil) in flaws {
        let (source, mut memory) = ([9; 64], [0; 192]);
        let (mut origin, mut target) = link(open(), open());
        let (source, _) = register(&mut origin, &source, Access::empty());
        let (_, key) = register(&mut target, &raw mut memory[64..128], access);
        let mut key = bytemuck::pod_read_unaligned(&key);
        spoil(&mut key);
        let error = write(&mut origin, source, bytemuck::bytes_of(&key)).unwrap_err();
        assert_eq!((error.kind(), memory), (ErrorKind::Access, [0; 192]), "{error}");
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_revoked_key_stays_useless_when_the_device_reuses_its_number() {
    let (source, mut memory) = ([9; 64], [0; 64]);
    let (mut origin, mut target) = link(open(), open());
    let (source, _) = register(&mut origin, &source, Access::empty());
    let (first, revoked) = register(&mut target, &raw mut memory, Access::WRITE);
    target.transport.deregister(first.region.unwrap());
    let (_, successor) = register(&mut target, &raw mut memory, Access::WRITE);
    let RegionKey { remote_key, .. } = bytemuck::pod_read_unaligned(&successor);
    let revoked = RegionKey { remote_key, ..bytemuck::pod_read_unaligned(&revoked) };
    let error = write(&mut origin, source, bytemuck::bytes_of(&revoked)).unwrap_err();
    assert_eq!((error.kind(), memory), (ErrorKind::Access, [0; 64]), "{error}");
}
