//! The backends and settings that each test runs on.

use std::sync::Arc;

use weftlink_transport::Backend;
use weftlink_transport::chaos::Chaos;
use weftlink_transport_shm::Shm;
use weftlink_transport_tcp::Tcp;

/// `sample` in the default run, and `full` in the long one.
pub(crate) fn how_many(sample: u64, full: u64) -> u64 {
    let long = std::env::var_os("WEFTLINK_TEST_LONG");
    if long.is_some_and(|value| !value.is_empty() && value != "0") { full } else { sample }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Fabric {
    pub(crate) tcp: bool,
    pub(crate) chaos_seed: Option<u64>,
    pub(crate) pulls: bool,
}

impl Fabric {
    pub(crate) fn backend(self) -> Arc<dyn Backend> {
        let real: Arc<dyn Backend> = if self.tcp { Arc::new(Tcp) } else { Arc::new(Shm) };
        match self.chaos_seed {
            Some(seed) => Arc::new(Chaos::new(real, seed)),
            None => real,
        }
    }

    /// Runs `test` on each fabric, with a seed of its own. The last line printed names a failure.
    pub(crate) fn for_each(mut test: impl FnMut(Self, &mut fastrand::Rng)) {
        let mut seed = 0;
        for chaos_seed in [None].into_iter().chain((0..how_many(8, 16)).map(Some)) {
            for (tcp, pulls) in [(false, false), (false, true), (true, false), (true, true)] {
                let fabric = Self { tcp, chaos_seed, pulls };
                seed += 1;
                println!("{fabric:?}");
                test(fabric, &mut fastrand::Rng::with_seed(seed));
            }
        }
    }
}
