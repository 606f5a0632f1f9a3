//! What a seed hides and shrinks.

use crate::{Access, Attributes, Capabilities};

pub(super) const SMALLEST_LIMIT: usize = 1024;
const UNLIMITED: usize = usize::MAX;

#[derive(Clone, Copy)]
pub(super) struct Choices {
    pub(super) hidden_capabilities: Capabilities,
    pub(super) hidden_access: Access,
    pub(super) hidden_wait_handle: bool,
    pub(super) max_payload: usize,
    pub(super) max_transfer: usize,
    pub(super) needs_local_region: bool,
}

impl Choices {
    pub(super) fn from_seed(seed: u64) -> Self {
        use {Access as A, Capabilities as C};
        let (hidden_capabilities, hidden_access, max_payload, max_transfer) = match seed {
            0 => (C::ORDERED, A::empty(), UNLIMITED, UNLIMITED),
            1 => (C::all(), A::all(), SMALLEST_LIMIT, UNLIMITED),
            2 => (C::MAP, A::empty(), 4096, 65_536),
            3 => (C::ORDERED | C::MAP, A::READ | A::ATOMIC, 1500, 10_000),
            4 => (C::ORDERED | C::REVOKE, A::WRITE, UNLIMITED, UNLIMITED),
            5 => (C::all(), A::empty(), 5003, 4096),
            6 => (C::ORDERED | C::ABORT, A::READ, SMALLEST_LIMIT, UNLIMITED),
            7 => (C::ORDERED | C::MAP, A::WRITE | A::ATOMIC, 20_000, 100_003),
            _ => return Self::at_random(&mut fastrand::Rng::with_seed(seed)),
        };
        let nest = if matches!(seed, 2 | 3) { C::empty() } else { C::NEST };
        Self {
            hidden_capabilities: hidden_capabilities | nest,
            hidden_access,
            hidden_wait_handle: matches!(seed, 1 | 4),
            max_payload,
            max_transfer,
            needs_local_region: matches!(seed, 2 | 4 | 5),
        }
    }

    fn at_random(random: &mut fastrand::Rng) -> Self {
        let mut limit = || match random.u8(..3) {
            0 => UNLIMITED,
            1 => SMALLEST_LIMIT << random.u32(..7),
            _ => SMALLEST_LIMIT + usize::from(random.u16(..)),
        };
        Self {
            max_payload: limit(),
            max_transfer: limit(),
            hidden_capabilities: Capabilities::from_bits_truncate(random.u32(..)),
            hidden_access: Access::from_bits_truncate(random.u8(..)),
            hidden_wait_handle: random.bool(),
            needs_local_region: random.bool(),
        }
    }

    pub(super) fn restrict(&self, inner: &Attributes) -> Attributes {
        Attributes {
            capabilities: (inner.capabilities | Capabilities::NEST) - self.hidden_capabilities,
            max_payload: inner.max_payload.min(self.max_payload),
            max_transfer: inner.max_transfer.min(self.max_transfer),
            needs_local_region: inner.needs_local_region || self.needs_local_region,
            ..inner.clone()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_eight_seeds_make_every_choice_both_ways() {
        let both_ways = |choice: &dyn Fn(Choices) -> bool| {
            (1..8).contains(&(0..8).filter(|&seed| choice(Choices::from_seed(seed))).count())
        };
        for capability in Capabilities::all() {
            assert!(both_ways(&|choices| choices.hidden_capabilities.contains(capability)));
        }
        for access in Access::all() {
            assert!(both_ways(&|choices| choices.hidden_access.contains(access)));
        }
        assert!(both_ways(&|choices| choices.hidden_wait_handle));
        assert!(both_ways(&|choices| choices.needs_local_region));
        assert!(both_ways(&|choices| choices.max_payload == UNLIMITED));
        assert!(both_ways(&|choices| choices.max_payload == SMALLEST_LIMIT));
        assert!(both_ways(&|choices| choices.max_transfer == UNLIMITED));
    }
}
