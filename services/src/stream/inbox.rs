//! The bytes that have arrived and have not been read.

use std::collections::VecDeque;

const MOST_SPARE: usize = 32;
/// Messages below this size share a buffer, so that an inbox holds little more than its bytes.
const SHORT: usize = 4 << 10;
/// An empty inbox keeps room for this many buffers.
const IDLE_PLACES: usize = 16;

/// Buffers for messages, so that a warm stream allocates nothing.
#[derive(Default)]
pub(super) struct Spare(Vec<Vec<u8>>);

impl Spare {
    #[inline]
    pub(super) fn take(&mut self) -> Vec<u8> {
        self.0.pop().unwrap_or_default()
    }

    #[inline]
    pub(super) fn keep(&mut self, mut bytes: Vec<u8>) {
        if bytes.capacity() > 0 && self.0.len() < MOST_SPARE {
            bytes.clear();
            self.0.push(bytes);
        }
    }
}

/// It keeps the buffers in which the bytes came, and none while it is empty.
#[derive(Default)]
pub(super) struct Inbox {
    buffers: VecDeque<Vec<u8>>,
    /// How much of the first has been read.
    taken: usize,
    len: usize,
}

impl Inbox {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(super) fn push(&mut self, bytes: Vec<u8>, spare: &mut Spare) {
        self.len += bytes.len();
        match self.buffers.back_mut() {
            _ if bytes.is_empty() => {}
            Some(last) if last.len() < SHORT && bytes.len() < SHORT => last.extend(&bytes),
            _ if bytes.capacity() > (4 * bytes.len()).max(SHORT) => {
                self.buffers.push_back(bytes.clone());
            }
            _ => return self.buffers.push_back(bytes),
        }
        spare.keep(bytes);
    }

    #[inline]
    pub(super) fn slices(&self) -> impl Iterator<Item = &[u8]> {
        let mut taken = self.taken;
        self.buffers.iter().map(move |buffer| &buffer[std::mem::take(&mut taken)..])
    }

    /// Drops the first `count` bytes, which it must have.
    #[inline]
    pub(super) fn consume(&mut self, count: usize, spare: &mut Spare) {
        self.len -= count;
        self.taken += count;
        while let Some(first) = self.buffers.pop_front_if(|first| first.len() <= self.taken) {
            self.taken -= first.len();
            spare.keep(first);
        }
        if self.len == 0 {
            self.buffers.shrink_to(IDLE_PLACES);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_gives_what_was_put_in_and_holds_little_more() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut inbox, mut spare, mut model) =
            (Inbox::default(), Spare::default(), Vec::<u8>::new());
        for _ in 0..2000 {
            if random.u8(..3) > 0 {
                let longest = [2, 100, 9000][random.usize(..3)];
                let mut bytes = Vec::with_capacity(32 << 10);
                bytes.resize(random.usize(..longest), random.u8(..));
                model.extend(&bytes);
                inbox.push(bytes, &mut spare);
            } else {
                let count = random.usize(..=model.len());
                inbox.consume(count, &mut spare);
                model.drain(..count);
            }
            assert_eq!(inbox.len(), model.len());
            assert_eq!(Vec::from_iter(inbox.slices()).concat(), model);
            let held: usize = inbox.buffers.iter().map(Vec::capacity).sum();
            assert!(held <= 4 * model.len() + (64 << 10), "{held} for {}", model.len());
        }
    }
}
