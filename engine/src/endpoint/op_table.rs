//! Where ops live. Unlike a general slot map, it builds an op in its place and can tell the next id
//! in advance, which a small send needs as its token before it knows whether it needs an op.

use std::ops::{Index, IndexMut};

use weftlink_transport::Token;

use super::op::Op;
use crate::Error;

/// A slot's index in the low half, and in the high half its generation, which is odd while the op
/// lives. So a late message for an earlier op finds nothing, and no id is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct OpId(u64);

const GENERATION: u64 = 1 << 32;

impl OpId {
    #[inline(always)]
    pub(super) fn bits(self) -> u64 {
        self.0
    }

    /// Any number may come from a peer. None names a free slot.
    #[inline(always)]
    pub(super) fn from_bits(bits: u64) -> Self {
        Self(bits | GENERATION)
    }

    #[inline(always)]
    pub(super) fn token(self) -> Token {
        Token(self.0)
    }

    /// How many of an op's posts [`token_of`](Self::token_of) can tell apart.
    pub(super) const SLOTS: usize = GENERATION as usize / OpTable::LIMIT - 1;

    /// A token that also holds a number, in the bits that no index needs.
    pub(super) fn token_of(self, slot: usize) -> Token {
        Token(self.0 + ((slot + 1) * OpTable::LIMIT) as u64)
    }

    /// The reverse of [`token`](Self::token) and [`token_of`](Self::token_of).
    pub(super) fn from_token(token: Token) -> (Self, Option<usize>) {
        let number = token.0 as u32 as usize / OpTable::LIMIT;
        (Self(token.0 - (number * OpTable::LIMIT) as u64), number.checked_sub(1))
    }

    #[inline(always)]
    pub(super) fn index(self) -> usize {
        self.0 as u32 as usize
    }
}

struct Slot {
    id: u64,
    op: Op,
}

#[derive(Default)]
pub(super) struct OpTable {
    slots: Vec<Slot>,
    /// The id that each free slot will have next.
    free: Vec<OpId>,
}

impl OpTable {
    pub(super) const LIMIT: usize = 4 << 20;

    /// The id of the next op, or `None` if there is no room.
    #[inline(always)]
    pub(super) fn next_id(&mut self) -> Option<OpId> {
        if self.free.is_empty() {
            self.grow();
        }
        self.free.last().copied()
    }

    #[cold]
    fn grow(&mut self) {
        let added = self.slots.len()..(self.slots.len() + 64).min(Self::LIMIT);
        if self.slots.try_reserve(added.len()).is_err() || self.free.try_reserve(added.end).is_err()
        {
            return;
        }
        self.slots.extend(added.clone().map(|index| Slot { id: index as u64, op: Op::vacant() }));
        self.free.extend(added.rev().map(|index| OpId(index as u64 + GENERATION)));
    }

    /// Why there is no room.
    #[cold]
    pub(super) fn refusal(&self) -> Error {
        match self.slots.len() {
            Self::LIMIT => Error::TooManyRequests { limit: Self::LIMIT },
            count => Error::out_of_memory(format_args!("keep more than {count} requests")),
        }
    }

    /// Takes the next id. The caller then overwrites the op.
    #[inline(always)]
    pub(super) fn claim(&mut self) -> Option<(OpId, &mut Op)> {
        let id = self.next_id()?;
        self.free.pop();
        let slot = &mut self.slots[id.index()];
        slot.id = id.0;
        Some((id, &mut slot.op))
    }

    /// The op must exist, and have given up its `extra`.
    #[inline(always)]
    pub(super) fn remove(&mut self, id: OpId) {
        self.slots[id.index()].id = id.0.wrapping_add(GENERATION);
        self.free.push(OpId(id.0.wrapping_add(2 * GENERATION)));
    }

    #[inline(always)]
    pub(super) fn get(&self, id: OpId) -> Option<&Op> {
        self.slots.get(id.index()).filter(|slot| slot.id == id.0).map(|slot| &slot.op)
    }

    #[inline(always)]
    pub(super) fn get_mut(&mut self, id: OpId) -> Option<&mut Op> {
        self.slots.get_mut(id.index()).filter(|slot| slot.id == id.0).map(|slot| &mut slot.op)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (OpId, &Op)> {
        let live = self.slots.iter().filter(|slot| slot.id & GENERATION != 0);
        live.map(|slot| (OpId(slot.id), &slot.op))
    }
}

impl Index<OpId> for OpTable {
    type Output = Op;

    #[inline(always)]
    fn index(&self, id: OpId) -> &Op {
        self.get(id).expect("the op exists")
    }
}

impl IndexMut<OpId> for OpTable {
    #[inline(always)]
    fn index_mut(&mut self, id: OpId) -> &mut Op {
        self.get_mut(id).expect("the op exists")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_number_names_an_op_that_has_been_removed() {
        let mut table = OpTable::default();
        let foretold = table.next_id();
        let (first, _) = table.claim().unwrap();
        assert_eq!(Some(first), foretold);
        table.remove(first);
        let generations = || (0..4).map(|generation| OpId::from_bits(generation * GENERATION));
        assert!(generations().all(|id| table.get(id).is_none()));

        let (second, _) = table.claim().unwrap();
        assert_eq!(second.index(), first.index());
        assert!(table.get(first).is_none() && table.get(second).is_some());
        assert_eq!(table.iter().map(|(id, _)| id).collect::<Vec<_>>(), [second]);
    }
}
