//! Makes one fuzz target of several decoders. An input's first byte says which reads the rest.

use std::path::Path;

use weftlink_transport::fuzz::{Decoder, heap};

#[global_allocator]
static ALLOCATOR: heap::Measuring = heap::Measuring;

/// The decoders that are fuzzed together.
pub struct Target(Vec<&'static Decoder>);

impl Target {
    /// Takes those that belong to the target `name`.
    ///
    /// # Panics
    /// If there are none.
    pub fn new(name: &str, crates: &[&'static [Decoder]]) -> Self {
        heap::assert_is_measured();
        let all = crates.iter().copied().flatten();
        let decoders = Vec::from_iter(all.filter(|decoder| decoder.target == name));
        assert!(!decoders.is_empty(), "there is no target {name:?}");
        Self(decoders)
    }

    /// Writes the valid inputs that the fuzzer starts from.
    pub fn write_seeds(&self, corpus: &Path) -> std::io::Result<()> {
        for (selector, decoder) in (0..).zip(&self.0) {
            for (index, seed) in (decoder.seeds)().iter().enumerate() {
                let file = corpus.join(format!("seed-{selector}-{index}"));
                std::fs::write(file, [&[selector], &seed[..]].concat())?;
            }
        }
        Ok(())
    }

    /// # Panics
    /// At a fault.
    pub fn run(&self, input: &[u8]) {
        if let Some((&selector, bytes)) = input.split_first() {
            self.0[usize::from(selector) % self.0.len()].run(bytes);
        }
    }
}
