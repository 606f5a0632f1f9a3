//! Things put off for a random number of polls.

use fastrand::Rng;

pub(super) struct Backlog<T> {
    /// Oldest first, each with the polls that it has yet to wait.
    items: Vec<(u32, T)>,
}

impl<T> Backlog<T> {
    const CAPACITY: usize = 32;

    pub(super) fn new() -> Self {
        Self { items: Vec::new() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub(super) fn is_full(&self) -> bool {
        self.items.len() >= Self::CAPACITY
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        self.items.iter().map(|(_, item)| item)
    }

    pub(super) fn push(&mut self, item: T, random: &mut Rng) {
        // Most waits are short, to keep tests quick. A few let whole exchanges overtake.
        let wait = if random.u8(..16) == 0 { random.u32(..200) } else { random.u32(..6) };
        self.items.push((wait, item));
    }

    /// Counts one poll, and picks an item that has waited enough, or with `hurry` any item. If an
    /// older one `must_precede` it, that is picked instead.
    pub(super) fn pick(
        &mut self,
        hurry: bool,
        random: &mut Rng,
        must_precede: impl Fn(&T, &T) -> bool,
    ) -> Option<usize> {
        for (wait, _) in &mut self.items {
            *wait = wait.saturating_sub(1);
        }
        let due = || (0..self.items.len()).filter(|&position| hurry || self.items[position].0 == 0);
        let mut picked = due().nth(random.usize(..due().count().max(1)))?;
        for older in (0..picked).rev() {
            if must_precede(self.get(older), self.get(picked)) {
                picked = older;
            }
        }
        Some(picked)
    }

    pub(super) fn get(&self, position: usize) -> &T {
        &self.items[position].1
    }

    pub(super) fn remove(&mut self, position: usize) -> T {
        self.items.remove(position).1
    }

    pub(super) fn remove_where(&mut self, unwanted: impl Fn(&T) -> bool) -> Vec<T> {
        self.items.extract_if(.., |(_, item)| unwanted(item)).map(|(_, item)| item).collect()
    }
}
