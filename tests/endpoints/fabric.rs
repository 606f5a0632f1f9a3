//! The backends and settings that each test runs on.

use std::sync::{Arc, LazyLock};

use weftlink_transport::chaos::Chaos;
use weftlink_transport::settings::Settings;
use weftlink_transport::{Backend, Options};

/// `sample` in the default run, and `full` in the long one.
pub(crate) fn how_many(sample: u64, full: u64) -> u64 {
    let long = std::env::var_os("WEFTLINK_TEST_LONG");
    if long.is_some_and(|value| !value.is_empty() && value != "0") { full } else { sample }
}

/// The backend that `WEFTLINK_TEST_BACKEND` names, which is then the only one that is tested.
pub(crate) fn named_backend() -> Option<&'static str> {
    static NAME: LazyLock<Option<String>> =
        LazyLock::new(|| std::env::var("WEFTLINK_TEST_BACKEND").ok());
    NAME.as_deref()
}

/// The options of every endpoint. A named backend also gets the user's settings.
pub(crate) fn options() -> Options {
    let mut options = Options::default();
    if named_backend().is_some() {
        options.settings = Settings::from_env();
    }
    options
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Fabric {
    pub(crate) name: &'static str,
    pub(crate) chaos_seed: Option<u64>,
    pub(crate) pulls: bool,
}

impl Fabric {
    /// Each real backend, as it is.
    pub(crate) fn plain() -> Vec<Self> {
        let names = named_backend().map_or(vec!["shm", "tcp"], |name| vec![name]);
        names.into_iter().map(|name| Self { name, chaos_seed: None, pulls: false }).collect()
    }

    pub(crate) fn backend(self) -> Arc<dyn Backend> {
        let real = weftlink::find_backends(self.name).unwrap().remove(0);
        match self.chaos_seed {
            Some(seed) => Arc::new(Chaos::new(real, seed)),
            None => real,
        }
    }

    /// Runs `test` on each fabric, with a seed of its own. The last line printed names a failure.
    pub(crate) fn for_each(mut test: impl FnMut(Self, &mut fastrand::Rng)) {
        let mut seed = 0;
        let chaos_seeds = if named_backend().is_some() { 0 } else { how_many(8, 16) };
        for chaos_seed in [None].into_iter().chain((0..chaos_seeds).map(Some)) {
            for Self { name, .. } in Self::plain() {
                for pulls in [false, true] {
                    let fabric = Self { name, chaos_seed, pulls };
                    seed += 1;
                    println!("{fabric:?}");
                    test(fabric, &mut fastrand::Rng::with_seed(seed));
                }
            }
        }
    }
}
