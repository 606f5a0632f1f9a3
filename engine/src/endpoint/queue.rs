//! A queue of receives or of messages, in which a search takes a constant time however long it is.
//!
//! What is wanted is usually among the first few, and nothing beats looking at those. A search that
//! has to go further moves the entries to an index, where each is on a few *chains*, oldest first.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use foldhash::HashMap;
use slab::Slab;

/// The most entries that a search looks at.
const LOOKED_AT: usize = 16;

/// The entries that have something in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Chain {
    /// Every entry is on this one, and names it first.
    All,
    Context(u32),
    Tag(u32, u64),
}

/// Where an entry is, until the queue changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    Recent(usize),
    Indexed(usize),
}

/// Each entry is on `CHAINS` chains.
pub(super) struct Queue<T, const CHAINS: usize> {
    /// They are newer than those in the index.
    recent: VecDeque<T>,
    indexed: usize,
    index: Option<Box<Index<T, CHAINS>>>,
}

struct Index<T, const CHAINS: usize> {
    nodes: Slab<Node<T, CHAINS>>,
    oldest: HashMap<Chain, usize>,
    added: u64,
}

struct Node<T, const CHAINS: usize> {
    entry: T,
    age: u64,
    links: [Links; CHAINS],
}

/// A chain is a circle.
#[derive(Clone, Copy)]
struct Links {
    chain: Chain,
    older: u32,
    newer: u32,
}

impl<T, const CHAINS: usize> Index<T, CHAINS> {
    fn add(&mut self, entry: T, chains: [Chain; CHAINS]) {
        let (key, mut kind) = (self.nodes.vacant_key() as u32, 0);
        let links = chains.map(|chain| {
            let mut links = Links { chain, older: key, newer: key };
            let oldest = *self.oldest.entry(chain).or_insert(key as usize);
            if let Some(node) = self.nodes.get_mut(oldest) {
                links.newer = oldest as u32;
                links.older = std::mem::replace(&mut node.links[kind].older, key);
                self.nodes[links.older as usize].links[kind].newer = key;
            }
            kind += 1;
            links
        });
        self.added += 1;
        self.nodes.insert(Node { entry, age: self.added, links });
    }

    fn remove(&mut self, key: usize) -> T {
        let Node { entry, links, .. } = self.nodes.remove(key);
        for (kind, Links { chain, older, newer }) in links.into_iter().enumerate() {
            let Entry::Occupied(mut oldest) = self.oldest.entry(chain) else { continue };
            if newer as usize == key {
                oldest.remove();
                continue;
            } else if *oldest.get() == key {
                oldest.insert(newer as usize);
            }
            self.nodes[older as usize].links[kind].newer = newer;
            self.nodes[newer as usize].links[kind].older = older;
        }
        entry
    }

    /// `kind` is the chain's place among those of its entries.
    fn follow(&self, kind: usize, chain: Chain) -> impl Iterator<Item = (Place, &T)> {
        let oldest = self.oldest.get(&chain).copied();
        let newer = move |&key: &usize| {
            Some(self.nodes[key].links[kind].newer as usize).filter(|&next| Some(next) != oldest)
        };
        std::iter::successors(oldest, newer)
            .map(|key| (Place::Indexed(key), &self.nodes[key].entry))
    }
}

impl<T, const CHAINS: usize> Default for Queue<T, CHAINS> {
    fn default() -> Self {
        Self { recent: VecDeque::new(), indexed: 0, index: None }
    }
}

impl<T, const CHAINS: usize> Queue<T, CHAINS> {
    /// Returns false if there is no memory for that.
    #[inline(always)]
    pub(super) fn reserve(&mut self, more: usize) -> bool {
        self.recent.len() + more <= self.recent.capacity() || self.recent.try_reserve(more).is_ok()
    }

    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.recent.len() + self.indexed
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline(always)]
    pub(super) fn push(&mut self, entry: T) {
        self.recent.push_back(entry);
    }

    /// The oldest entry, unless that takes the index. Its place is `Recent(0)`.
    #[inline(always)]
    pub(super) fn first_at_hand(&self) -> Option<&T> {
        self.recent.front().filter(|_| self.indexed == 0)
    }

    /// The one that was pushed last, if it is still there. Otherwise it may be any.
    pub(super) fn last_mut(&mut self) -> Option<&mut T> {
        self.recent.back_mut()
    }

    /// The oldest first.
    pub(super) fn iter(&self) -> impl Iterator<Item = (Place, &T)> {
        self.among(0, Chain::All)
    }

    /// In order: all that are on a chain, which is at `kind` among theirs, and perhaps some others.
    pub(super) fn among(&self, kind: usize, chain: Chain) -> impl Iterator<Item = (Place, &T)> {
        let indexed = self.index.iter().flat_map(move |index| index.follow(kind, chain));
        indexed.chain(self.recent.iter().enumerate().map(|(at, it)| (Place::Recent(at), it)))
    }

    /// The oldest entry on any of these chains. They are those that `is_wanted`.
    #[inline]
    pub(super) fn find(&self, chains: &[Chain], is_wanted: impl Fn(&T) -> bool) -> Option<Place> {
        if self.indexed > 0
            && let Some(Index { nodes, oldest, .. }) = self.index.as_deref()
            && let Some(&key) =
                chains.iter().filter_map(|it| oldest.get(it)).min_by_key(|&&key| nodes[key].age)
        {
            return Some(Place::Indexed(key));
        }
        self.recent.iter().position(is_wanted).map(Place::Recent)
    }

    /// Makes sure that a search for what `is_wanted` is short.
    #[inline(always)]
    pub(super) fn prepare(
        &mut self,
        is_wanted: impl Fn(&T) -> bool,
        chains_of: impl Fn(&T) -> [Chain; CHAINS],
    ) {
        if self.recent.len() > LOOKED_AT && !self.recent.iter().take(LOOKED_AT).any(is_wanted) {
            self.index_all_but_last(&chains_of);
        }
    }

    #[cold]
    fn index_all_but_last(&mut self, chains_of: &dyn Fn(&T) -> [Chain; CHAINS]) {
        let index = self.index.get_or_insert_with(|| {
            Box::new(Index { nodes: Slab::new(), oldest: HashMap::default(), added: 0 })
        });
        for entry in self.recent.drain(..self.recent.len() - 1) {
            let chains = chains_of(&entry);
            index.add(entry, chains);
        }
        self.indexed = index.nodes.len();
    }

    #[inline(always)]
    pub(super) fn get(&self, place: Place) -> &T {
        match (place, &self.index) {
            (Place::Recent(at), _) => &self.recent[at],
            (Place::Indexed(key), Some(index)) => &index.nodes[key].entry,
            (Place::Indexed(_), None) => unreachable!("an index is never dropped"),
        }
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, place: Place) -> Option<T> {
        match place {
            Place::Recent(0) => self.recent.pop_front(),
            _ => self.remove_from_within(place),
        }
    }

    #[inline(never)]
    fn remove_from_within(&mut self, place: Place) -> Option<T> {
        match place {
            Place::Recent(at) => self.recent.remove(at),
            Place::Indexed(key) => {
                self.indexed -= 1;
                Some(self.index.as_mut()?.remove(key))
            }
        }
    }

    pub(super) fn retain(&mut self, mut is_kept: impl FnMut(&T) -> bool) {
        self.recent.retain(&mut is_kept);
        let Some(index) = &mut self.index else { return };
        let unwanted = index.nodes.iter().filter(|(_, node)| !is_kept(&node.entry));
        for key in Vec::from_iter(unwanted.map(|(key, _)| key)) {
            index.remove(key);
        }
        self.indexed = index.nodes.len();
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// A context, a tag and a serial number.
    type Message = (u32, u64, usize);

    fn search(queue: &mut Queue<Message, 3>, chain: Chain, looks: &Cell<usize>) -> Option<Place> {
        let chains_of = |&(context, tag, _): &Message| {
            [Chain::All, Chain::Context(context), Chain::Tag(context, tag)]
        };
        let is_wanted = |message: &Message| {
            looks.set(looks.get() + 1);
            chains_of(message).contains(&chain)
        };
        queue.prepare(is_wanted, chains_of);
        queue.find(&[chain], is_wanted)
    }

    #[test]
    fn it_agrees_with_a_list_and_looks_at_only_a_few() {
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut queue, mut list) = (Queue::<Message, 3>::default(), Vec::new());
            for serial in 0..3000 {
                let (context, tag) = (random.u32(..3), random.u64(..=seed * seed));
                // It grows and shrinks in turns.
                if random.u8(..10) < [7, 2][serial / 500 % 2] {
                    queue.push((context, tag, serial));
                    list.push((context, tag, serial));
                    continue;
                }
                let tag = Some(tag).filter(|_| random.bool());
                let chain = tag.map_or(Chain::Context(context), |tag| Chain::Tag(context, tag));
                let looks = Cell::new(0);
                let found = search(&mut queue, chain, &looks).and_then(|it| queue.remove(it));
                let due =
                    list.iter().position(|it| it.0 == context && tag.is_none_or(|tag| it.1 == tag));
                assert_eq!(found, due.map(|place| list.remove(place)), "seed {seed}");
                assert!(looks.get() <= 2 * LOOKED_AT);
                if serial % 97 == 0 {
                    queue.retain(|message| message.2 % 7 != 0);
                    list.retain(|message| message.2 % 7 != 0);
                    assert!(queue.iter().map(|it| it.1).eq(&list) && queue.len() == list.len());
                }
            }
            assert!(queue.index.is_some());
        }
    }
}
