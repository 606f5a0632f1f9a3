//! Requests and their answers.
//!
//! A request is a [`Head`] and then its items. An answer is a status and then its numbers, or its
//! text. Times are in nanoseconds, and all numbers are little-endian.

use bytemuck::{Pod, Zeroable};

use crate::rpc::id_of;

/// What a listener is called. A client of another version is turned away there.
pub(super) const SERVICE: &str = "locks 1";

pub(super) const LONGEST_NAME: usize = 255;
pub(super) const LARGEST_BATCH: usize = 256;

const _: () = assert!(cfg!(target_endian = "little"));

/// Each is a method.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Operation {
    /// All the locks or none. The answer has how long it waited, and then each token.
    Acquire,
    /// Undoes an acquisition whose answer nobody will read.
    Forget,
    /// These two have a token in each item, and are done for all or for none.
    Renew,
    Release,
    /// The rest have one object, with its operand in its item, and answer with its old value.
    Open,
    Store,
    FetchAdd,
    /// What it expects is the head's `owner`.
    CompareSwap,
    Remove,
}

const OPERATIONS: [(Operation, &str); 9] = [
    (Operation::Acquire, "acquire"),
    (Operation::Forget, "forget"),
    (Operation::Renew, "renew"),
    (Operation::Release, "release"),
    (Operation::Open, "open"),
    (Operation::Store, "store"),
    (Operation::FetchAdd, "fetch_add"),
    (Operation::CompareSwap, "compare_swap"),
    (Operation::Remove, "remove"),
];

impl Operation {
    #[inline(always)]
    pub(super) fn name(self) -> &'static str {
        OPERATIONS[self as usize].1
    }

    #[inline(always)]
    pub(super) fn of(method: u64) -> Option<Self> {
        const IDS: [u64; OPERATIONS.len()] = {
            let (mut ids, mut index) = ([0; _], 0);
            while index < ids.len() {
                (ids[index], index) = (id_of(OPERATIONS[index].1), index + 1);
            }
            ids
        };
        IDS.iter().position(|&id| id == method).map(|index| OPERATIONS[index].0)
    }
}

pub(super) mod flag {
    pub(in crate::lock) const SHARED: u32 = 1;
    pub(in crate::lock) const FAIR: u32 = 2;
    pub(in crate::lock) const REENTRANT: u32 = 4;
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Head {
    /// Which server the client takes this for, from 0, and of how many.
    pub(super) shard: [u16; 2],
    pub(super) flags: u32,
    /// Random, and the same across the client's connections.
    pub(super) client: u64,
    /// Tells the client's acquisitions apart.
    pub(super) serial: u64,
    pub(super) owner: u64,
    pub(super) lease: u64,
    pub(super) patience: u64,
}

/// A name, and a token or an operand.
pub(super) type Item<'a> = (&'a str, u64);
pub(super) type Items<'a> = smallvec::SmallVec<[Item<'a>; 2]>;

/// The names must have been checked.
#[inline(always)]
pub(super) fn write_request(head: &Head, items: &[Item<'_>], bytes: &mut Vec<u8>) {
    bytes.clear();
    bytes.extend_from_slice(bytemuck::bytes_of(head));
    for (name, number) in items {
        bytes.extend_from_slice(&number.to_le_bytes());
        bytes.push(name.len() as u8);
        bytes.extend_from_slice(name.as_bytes());
    }
}

#[inline(always)]
pub(super) fn read_request(bytes: &[u8]) -> Option<(Head, Items<'_>)> {
    let (head, mut rest) = bytes.split_at_checked(size_of::<Head>())?;
    let mut items = Items::new();
    while !rest.is_empty() && items.len() < LARGEST_BATCH {
        let ([number @ .., len], after) = rest.split_first_chunk::<9>()?;
        let name;
        (name, rest) = after.split_at_checked(usize::from(*len)).filter(|_| *len > 0)?;
        // SAFETY: ASCII is UTF-8, and much quicker to recognise.
        let ascii = name.is_ascii().then(|| unsafe { str::from_utf8_unchecked(name) });
        items.push((ascii.or_else(|| str::from_utf8(name).ok())?, u64::from_le_bytes(*number)));
    }
    (rest.is_empty() && !items.is_empty()).then(|| (bytemuck::pod_read_unaligned(head), items))
}

pub(super) mod status {
    pub(in crate::lock) const DONE: u8 = 0;
    /// Others hold it.
    pub(in crate::lock) const TAKEN: u8 = 1;
    /// With the time that is left.
    pub(in crate::lock) const RECOVERING: u8 = 2;
    /// With the place of the item.
    pub(in crate::lock) const NOT_HELD: u8 = 3;
    pub(in crate::lock) const NO_OBJECT: u8 = 4;
    /// With a text.
    pub(in crate::lock) const REFUSED: u8 = 5;
}

#[inline(always)]
pub(super) fn write_answer(status: u8, numbers: &[u64], bytes: &mut Vec<u8>) {
    bytes.clear();
    bytes.push(status);
    bytes.extend_from_slice(bytemuck::cast_slice(numbers));
}

/// The number at this place of an answer.
#[inline(always)]
pub(super) fn number(answer: &[u8], place: usize) -> Option<u64> {
    answer.get(1 + 8 * place..)?.first_chunk().copied().map(u64::from_le_bytes)
}

/// Which of `shards` servers has a name.
#[inline(always)]
pub(super) fn shard_of(name: &str, shards: usize) -> usize {
    if shards == 1 {
        return 0;
    }
    // The hash alone would keep names that differ only at their ends together.
    let mixed = id_of(name).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((u128::from(mixed) * shards as u128) >> 64) as usize
}

#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz {
    use super::*;

    pub(crate) fn seeds() -> Vec<Vec<u8>> {
        let seed = |items: &[Item<'_>]| {
            let mut bytes = Vec::new();
            write_request(&Head::default(), items, &mut bytes);
            bytes
        };
        vec![seed(&[("a", 0)]), seed(&[("größe", 7), ("b", 9), ("c", 1)])]
    }

    pub(crate) fn request(bytes: &[u8]) -> bool {
        let (Some((head, items)), mut written) = (read_request(bytes), Vec::new()) else {
            return false;
        };
        write_request(&head, &items, &mut written);
        assert_eq!(written, bytes);
        true
    }
}

#[test]
fn names_are_spread_evenly() {
    let mut counts = [0; 5];
    (0..5000).for_each(|number| counts[shard_of(&format!("row/{number}"), 5)] += 1);
    assert!(counts.iter().all(|count| (900..1100).contains(count)), "{counts:?}");
}
