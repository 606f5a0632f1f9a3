//! Parts of a pinned region, which memory windows expose.

use std::collections::HashSet;

use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};
use weftlink_transport::conformance::{Alone, Outcome, run_matching};
use weftlink_transport::{Access, Capabilities, ErrorKind, Key, Memory, MemoryKind, RegionId};

use super::driver::{BINDS_TO_REFUSE, COUNTS, Counts, open_watched_with};
use super::links::fill;
use super::memory::{register, write};
use super::{Side, link, open, options};
use crate::Verbs;
use crate::wire::RegionKey;

const WITH_WINDOWS: &[(&str, &str)] = &[("WEFTLINK_VERBS_MEMORY_WINDOWS", "1")];

fn origin_and_target() -> (Side, Side) {
    let target = open_watched_with(WITH_WINDOWS);
    assert!(target.attributes().capabilities.contains(Capabilities::NEST));
    link(open(), target)
}

fn pin(side: &mut Side, memory: *mut [u8]) -> RegionId {
    register(side, memory, Access::empty()).0.region.unwrap()
}

fn expose(side: &mut Side, pinned: RegionId, part: *mut [u8], access: Access) -> (RegionId, Key) {
    let memory = Memory { address: part.cast(), len: part.len(), kind: MemoryKind::Host };
    // SAFETY: every test declares its buffers before its transports.
    let region = unsafe { side.transport.register_within(pinned, &memory, access) }.unwrap();
    (region, side.transport.export(region, side.link).unwrap())
}

#[test]
#[ignore = "needs an RDMA device"]
fn parts_conform() {
    // Soft-RoCE ends a window safely only if no other CPU is using it.
    let mut only = CpuSet::new();
    only.set(sched_getcpu());
    sched_setaffinity(None, &only).unwrap();
    let options = options(&[WITH_WINDOWS[0], ("WEFTLINK_TIMEOUT", "60s")]);
    let report = run_matching("pinned memory", &Verbs, &options, &mut Alone, &mut |_| {}).unwrap();
    assert!(report.cases.iter().all(|case| case.outcome == Outcome::Passed), "{report}");
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_part_takes_two_binds_and_a_new_key_each_time() {
    let (source, mut memory) = ([9; 64], [0; 192]);
    let (mut origin, mut target) = origin_and_target();
    let (source, _) = register(&mut origin, &source, Access::empty());
    let (pinned, mut keys) = (pin(&mut target, &raw mut memory), HashSet::new());
    COUNTS.set(Counts::ZERO);
    for _ in 0..300 {
        let (part, key) = expose(&mut target, pinned, &raw mut memory[64..128], Access::WRITE);
        assert!(keys.insert(bytemuck::pod_read_unaligned::<RegionKey>(&key).remote_key));
        write(&mut origin, source, &key).unwrap();
        target.transport.deregister(part);
    }
    assert_eq!(COUNTS.get().binds, 600);
    assert_eq!(memory[..], [[0; 64], [9; 64], [0; 64]].concat());
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_part_is_revoked_behind_a_stalled_link_and_when_the_device_refuses_to_unbind() {
    for refusals in [0, 1] {
        let (source, mut memory) = ([9; 64], [0; 64]);
        let (mut origin, mut target) = origin_and_target();
        let (source, _) = register(&mut origin, &source, Access::empty());
        let pinned = pin(&mut target, &raw mut memory);
        let (part, key) = expose(&mut target, pinned, &raw mut memory, Access::WRITE);
        let (mut target, _stalled) = link(target.transport, open());
        fill(&mut target);
        BINDS_TO_REFUSE.set(refusals);
        target.transport.deregister(part);
        assert_eq!(BINDS_TO_REFUSE.get(), 0);
        let error = write(&mut origin, source, &key).unwrap_err();
        assert_eq!((error.kind(), memory), (ErrorKind::Access, [0; 64]), "{error}");
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_part_that_cannot_be_bound_is_registered() {
    static READ_ONLY: [u8; 64] = [9; 64];
    let mut memory = [0; 64];
    let (mut origin, mut target) = origin_and_target();
    let (source, _) = register(&mut origin, &READ_ONLY, Access::empty());
    COUNTS.set(Counts::ZERO);
    let constant = (&raw const READ_ONLY).cast_mut();
    let pinned = pin(&mut target, constant);
    expose(&mut target, pinned, constant, Access::READ);
    assert_eq!(COUNTS.get().binds, 0);

    let pinned = pin(&mut target, &raw mut memory);
    BINDS_TO_REFUSE.set(1);
    for _ in 0..2 {
        let (_, key) = expose(&mut target, pinned, &raw mut memory, Access::WRITE);
        write(&mut origin, source, &key).unwrap();
    }
    assert_eq!((COUNTS.get().binds, memory), (1, READ_ONLY));
}

#[test]
#[ignore = "needs an RDMA device"]
fn soft_roce_has_no_windows_unless_they_are_asked_for() {
    let (ports, _) = crate::ports(&Default::default()).unwrap();
    let nests = open().attributes().capabilities.contains(Capabilities::NEST);
    assert!(!(nests && ports[0].device.starts_with("rxe")));
}
