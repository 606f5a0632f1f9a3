//! What the crates share in order to fuzz their decoders.
//!
//! Each lists its [`Decoder`]s in a module `fuzz`, which exists only in its tests and under
//! `scripts/fuzz`. The tests [`sample()`] them, and that script gives them to libFuzzer.

mod guarded;
pub mod heap;
mod input;
pub mod kept;
mod sample;

pub use self::guarded::Guarded;
pub use self::input::{Input, socket_with};
pub use self::sample::sample;

/// The longest input.
pub const MAX_INPUT_BYTES: usize = 4096;

/// Something that reads bytes from outside this process.
pub struct Decoder {
    /// The fuzz target that it belongs to.
    pub target: &'static str,
    /// What it reads.
    pub name: &'static str,
    /// The most heap that any input may take at once.
    pub max_heap: usize,
    /// Gives inputs that it accepts.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Returns whether it accepts an input, and panics at a fault.
    pub decode: fn(&[u8]) -> bool,
}

impl Decoder {
    /// One that needs little more memory than its input.
    pub const fn new(
        (target, name): (&'static str, &'static str),
        seeds: fn() -> Vec<Vec<u8>>,
        decode: fn(&[u8]) -> bool,
    ) -> Self {
        Self { target, name, max_heap: 16 * MAX_INPUT_BYTES, seeds, decode }
    }

    /// The same, with another bound.
    pub const fn within(self, max_heap: usize) -> Self {
        Self { max_heap, ..self }
    }

    /// Returns whether it accepts an input.
    ///
    /// # Panics
    /// At a fault, or if it takes too much of the heap.
    pub fn run(&self, bytes: &[u8]) -> bool {
        let mut is_accepted = false;
        let growth = heap::peak_growth(|| is_accepted = (self.decode)(bytes));
        assert!(growth <= self.max_heap, "{} took {growth} bytes of the heap", self.name);
        is_accepted
    }
}
