//! What the conformance suite's small and unaligned regions leave out: whole pages, which the
//! device serves alone, and keys that their importer has changed.

use std::ops::Range;
use std::os::unix::process::ExitStatusExt;

use weftlink_transport::{
    Access, Atomic, ErrorKind, Key, LinkId, Local, Memory, MemoryKind, Post, RegionId, RemoteId,
    Result, Token, Transport,
};

use crate::host::{self, BONDING, NEWEST, RC, RM};
use crate::node::{Node, assert_says, own_name, until};

const PAGE: usize = 64 << 10;
const LEN: usize = 4 * PAGE;

// Where a key has these.
const TOKEN: usize = 4;
const REGION_LEN: usize = 32;
const PAGES_END: usize = 48;
const SEGMENT_ADDRESS: usize = 72;

#[repr(align(65536))]
struct Pages([u8; LEN]);

/// It is never freed, so that it outlives every transport.
#[derive(Clone, Copy)]
struct Buffer(*mut u8);

impl Buffer {
    fn noise(seed: u64) -> Self {
        let pages = Box::leak(Box::new(Pages([0; LEN])));
        fastrand::Rng::with_seed(seed).fill(&mut pages.0);
        Self(pages.0.as_mut_ptr())
    }

    fn bytes(self) -> Vec<u8> {
        // SAFETY: it has that length, and no transfer is under way.
        unsafe { std::slice::from_raw_parts(self.0, LEN) }.to_vec()
    }

    fn register(self, node: &mut Node, range: Range<usize>, access: Access) -> RegionId {
        let (address, len) = (self.0.wrapping_add(range.start), range.len());
        // SAFETY: the range lies in the buffer.
        unsafe { node.transport.register(&Memory { address, len, kind: MemoryKind::Host }, access) }
            .unwrap()
    }
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Read,
    Write(Option<u32>),
    Atomic(Atomic),
}

struct Pair {
    origin: Node,
    target: Node,
    ends: (LinkId, LinkId),
    local: (Buffer, RegionId),
    memory: Buffer,
    region: RegionId,
}

impl Pair {
    fn new(region: Range<usize>) -> Self {
        let (mut origin, mut target) = (Node::open(), Node::open());
        let (ends, local, memory) =
            (origin.link_to(&mut target), Buffer::noise(1), Buffer::noise(2));
        let local = (local, local.register(&mut origin, 0..LEN, Access::empty()));
        let region = memory.register(&mut target, region, Access::all());
        Self { origin, target, ends, local, memory, region }
    }

    fn import(&mut self, change: impl FnOnce(&mut Key)) -> RemoteId {
        let mut key = self.target.transport.export(self.region, self.ends.1).unwrap();
        change(&mut key);
        self.origin.transport.import(self.ends.0, &key).unwrap().id
    }

    fn post(&mut self, step: Step, remote: RemoteId, range: Range<usize>) -> Result<Post> {
        let local = Local { address: self.local.0.0, len: range.len(), region: Some(self.local.1) };
        let (origin, offset): (&mut dyn Transport, _) = (&mut *self.origin.transport, range.start);
        // SAFETY: the buffer is left alone until the post has ended.
        unsafe {
            match step {
                Step::Read => origin.read(local, remote, offset, Token(0)),
                Step::Write(notify) => origin.write(local, remote, offset, notify, Token(0)),
                Step::Atomic(atomic) => origin.atomic(local, remote, offset, atomic, Token(0)),
            }
        }
    }

    fn finish(&mut self, target_polls: bool) -> Result<()> {
        until("a transfer to end", || {
            self.origin.poll();
            if target_polls {
                self.target.poll();
            }
            !self.origin.completed.is_empty()
        });
        self.origin.completed.remove(&Token(0)).unwrap()
    }

    fn perform(&mut self, step: Step, remote: RemoteId, range: Range<usize>) -> Result<()> {
        assert_eq!(self.post(step, remote, range)?, Post::Pending);
        self.finish(true)
    }
}

fn add_to(key: &mut Key, offset: usize, addend: isize) {
    let field = key[offset..].first_chunk_mut().unwrap();
    *field = usize::from_le_bytes(*field).wrapping_add_signed(addend).to_le_bytes();
}

#[test]
fn whole_pages_take_one_post_and_nothing_of_their_owner() {
    host::run_everywhere(|| {
        let mut pair = Pair::new(0..LEN);
        let remote = pair.import(|_| {});
        let mut perform = |step, range| {
            let posts = host::posts();
            assert_eq!(pair.post(step, remote, range), Ok(Post::Pending));
            assert_eq!((pair.finish(false), host::posts() - posts), (Ok(()), 1));
            (pair.local.0.bytes(), pair.memory.bytes())
        };
        let word = |bytes: &[u8]| u64::from_ne_bytes(*bytes.first_chunk().unwrap());
        let (local, memory) = perform(Step::Read, 5..PAGE + 5);
        assert_eq!(local[..PAGE], memory[5..PAGE + 5]);
        let (local, memory) = perform(Step::Write(None), PAGE..3 * PAGE);
        assert_eq!(local[..2 * PAGE], memory[PAGE..3 * PAGE]);
        let (local, memory) = perform(Step::Write(Some(u32::MAX)), 0..LEN);
        assert_eq!(local, memory);
        let held = word(&memory[16..]);
        for (atomic, before, after) in [
            (Atomic::CompareSwap { expected: !held, new: 1 }, held, held),
            (Atomic::CompareSwap { expected: held, new: 1 << 40 }, held, 1 << 40),
            (Atomic::FetchAdd(7), 1 << 40, (1 << 40) + 7),
        ] {
            let (local, memory) = perform(Step::Atomic(atomic), 16..24);
            assert_eq!((word(&local), word(&memory[16..])), (before, after), "{atomic:?}");
        }
        pair.target.poll();
        assert_eq!(pair.target.notified, [u32::MAX]);
    });
}

#[test]
fn random_transfers_across_pages_and_edges_match_a_model() {
    let case = || {
        let mut random = fastrand::Rng::with_seed(3);
        for region in [0..LEN, 100..LEN - 100, PAGE - 1..3 * PAGE + 1, 1..PAGE - 1] {
            let mut pair = Pair::new(region.clone());
            let remote = pair.import(|_| {});
            let (mut local, mut memory) = (pair.local.0.bytes(), pair.memory.bytes());
            // More than a window of notifications, so that their sequence numbers wrap.
            for value in 0..80 {
                let mut end = || [0, region.len(), random.usize(..region.len())][random.usize(..3)];
                let (one, other) = (end(), end());
                let range = one.min(other)..one.max(other);
                let there = &mut memory[region.start..][range.clone()];
                if value % 8 == 0 {
                    pair.perform(Step::Read, remote, range.clone()).unwrap();
                    local[..range.len()].copy_from_slice(there);
                    assert!(pair.local.0.bytes() == local, "{range:?} of {region:?}");
                } else {
                    pair.post(Step::Write(Some(value)), remote, range.clone()).map(drop).unwrap();
                    there.copy_from_slice(&local[..range.len()]);
                    until("a notification", || {
                        pair.origin.poll();
                        pair.target.poll();
                        !pair.target.notified.is_empty()
                    });
                    assert!(pair.memory.bytes() == memory, "{range:?} of {region:?}");
                    assert_eq!(pair.finish(true), Ok(()));
                    assert_eq!(std::mem::take(&mut pair.target.notified), [value]);
                }
            }
        }
    };
    for variables in [&[RM][..], &[RC], &[BONDING, RC]] {
        host::run(NEWEST, variables, case);
    }
}

#[test]
fn a_wrong_token_or_offset_is_an_error_that_names_the_peer() {
    host::run_everywhere(|| {
        for step in
            [Step::Read, Step::Write(None), Step::Write(Some(1)), Step::Atomic(Atomic::FetchAdd(1))]
        {
            let mut pair = Pair::new(0..LEN);
            let (before, remote) = (pair.memory.bytes(), pair.import(|key| key[TOKEN] ^= 1));
            for (range, cause) in [(LEN..LEN + 8, "out of the bounds"), (0..8, "token is wrong")] {
                let error = pair.perform(step, remote, range).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Access);
                assert_says(&error, &[&own_name(), cause]);
            }
            if let Step::Write(Some(_)) = step {
                let cause = pair.origin.await_close(pair.ends.0);
                assert_says(&cause, &[&own_name(), "refused an access"]);
                pair.target.await_close(pair.ends.1);
                pair.ends = pair.origin.link_to(&mut pair.target);
            }
            pair.origin.stream(pair.ends.0, &mut pair.target, 10);
            assert!(pair.memory.bytes() == before && pair.target.notified.is_empty());
        }
    });
}

#[test]
fn a_changed_key_reaches_no_byte_that_shares_a_page_with_the_region() {
    type Change<'a> = &'a dyn Fn(&mut Key);
    const REGION: Range<usize> = PAGE - 96..3 * PAGE + 96;
    let (len, page) = (REGION.len(), PAGE as isize);
    let longer = |key: &mut Key| add_to(key, REGION_LEN, page);
    let more_pages = |key: &mut Key| [REGION_LEN, PAGES_END].map(|at| add_to(key, at, page))[0];
    let earlier = |key: &mut Key| add_to(key, SEGMENT_ADDRESS, -104);
    let changes: [(Change<'_>, usize); 3] = [(&longer, len), (&more_pages, len), (&earlier, 96)];
    let case = || {
        for (change, offset) in changes {
            for step in [Step::Read, Step::Write(None), Step::Atomic(Atomic::FetchAdd(1))] {
                let mut pair = Pair::new(REGION);
                let (before, remote) =
                    ((pair.local.0.bytes(), pair.memory.bytes()), pair.import(change));
                let result = pair.perform(step, remote, offset..offset + 8);
                assert_eq!(result.map_err(|error| error.kind()), Err(ErrorKind::Access));
                assert!((pair.local.0.bytes(), pair.memory.bytes()) == before);
            }
        }
    };
    [RM, RC].into_iter().for_each(|mode| host::run(NEWEST, &[mode], case));
}

#[test]
fn a_disconnect_ends_the_access_of_that_link_alone() {
    let case = || {
        let mut pair = Pair::new(0..LEN);
        let (first, first_remote) = (pair.ends, pair.import(|_| {}));
        pair.ends = pair.origin.link_to(&mut pair.target);
        let (second_remote, before) = (pair.import(|_| {}), pair.memory.bytes());
        // The origin has not heard of this when it posts.
        pair.target.transport.disconnect(first.1);
        assert!(pair.perform(Step::Write(None), first_remote, 0..LEN).is_err());
        assert!(pair.memory.bytes() == before);
        pair.perform(Step::Write(None), second_remote, 0..LEN).unwrap();
        assert!(pair.memory.bytes() == pair.local.0.bytes());
    };
    [RM, RC].into_iter().for_each(|mode| host::run(NEWEST, &[mode], case));
}

#[test]
fn regions_outlast_a_reset_of_the_device() {
    host::run_everywhere(|| {
        let mut pair = Pair::new(100..LEN);
        let remote = pair.import(|_| {});
        assert_eq!(pair.post(Step::Read, remote, 0..LEN - 100), Ok(Post::Pending));
        host::inject("reset udma0");
        assert_says(&pair.finish(false).unwrap_err(), &["udma0", "reset"]);
        pair.origin.await_close(pair.ends.0);
        pair.target.await_close(pair.ends.1);
        pair.ends = pair.origin.link_to(&mut pair.target);
        assert!(pair.post(Step::Read, remote, 0..8).is_err());
        pair.origin.transport.release(remote);
        let remote = pair.import(|_| {});
        pair.perform(Step::Read, remote, 0..LEN - 100).unwrap();
        assert!(pair.local.0.bytes()[..LEN - 100] == pair.memory.bytes()[100..]);
    });
}

#[test]
fn access_that_cannot_be_ended_ends_the_process_unless_the_device_has_gone() {
    let revoke_after = |faults: &str| {
        // SAFETY: zeros are a limit. They keep the abort from leaving a core file.
        unsafe { libc::setrlimit(libc::RLIMIT_CORE, &std::mem::zeroed()) };
        let mut pair = Pair::new(0..LEN);
        pair.import(|_| {});
        host::inject(faults);
        pair.target.transport.deregister(pair.region);
        assert_says(&pair.target.await_close(pair.ends.1), &["udma0 has failed"]);
        // The stand-in would object to the segment that is left.
        std::mem::forget(pair);
    };
    host::run(NEWEST, &[], || revoke_after("unregister-error udma0, fatal udma0"));
    let ending = host::attempt(NEWEST, &[], || revoke_after("unregister-error udma0"));
    ending.into_iter().for_each(|(status, said)| {
        assert_eq!(status.signal(), Some(libc::SIGABRT));
        assert!(said.contains("liburma refuses to end udma0's access"), "{said}");
    });
}
