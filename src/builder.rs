//! Starting a job.

use std::sync::Arc;
use std::time::Duration;

use weftlink_bootstrap::{Job, Rendezvous};
use weftlink_collectives::{Communicator, Tuning};
#[cfg(doc)]
use weftlink_engine::Error;
use weftlink_engine::{Domain, Result, SharedEndpoint};
use weftlink_transport::Backend;
use weftlink_transport::settings::{Settings, parse_duration};

use crate::agreement;
use crate::placement::Placement;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// Joins the job that the `WEFTLINK_` variables describe, or starts a job of one if they describe
/// none. It returns when every rank has come.
///
/// # Errors
/// As for [`Builder::init`].
pub fn init() -> Result<Communicator> {
    Builder::new().init()
}

/// Starts a job from code. Whatever it is not told, it takes from the `WEFTLINK_` variables.
///
/// ```no_run
/// let world = weftlink::Builder::new()
///     .rank(1)
///     .size(2)
///     .root("node0:7400")
///     .secret("sixteen characters or more")
///     .init()?;
/// # Ok::<(), weftlink::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Builder {
    settings: Settings,
    backends: Vec<Arc<dyn Backend>>,
}

impl Default for Builder {
    fn default() -> Self {
        Self::new()
    }
}

impl Builder {
    /// A builder with this process's variables and this build's backends.
    pub fn new() -> Self {
        Self { settings: Settings::from_env(), backends: crate::backends() }
    }

    /// Sets any `WEFTLINK_` variable for this job alone.
    pub fn setting(mut self, name: &str, value: impl ToString) -> Self {
        self.settings.set(name, value.to_string());
        self
    }

    /// This process's rank, from 0: `WEFTLINK_RANK`.
    pub fn rank(self, rank: usize) -> Self {
        self.setting("WEFTLINK_RANK", rank)
    }

    /// The number of ranks: `WEFTLINK_SIZE`.
    pub fn size(self, size: usize) -> Self {
        self.setting("WEFTLINK_SIZE", size)
    }

    /// Where rank 0 listens, as `host:port`: `WEFTLINK_ROOT`.
    pub fn root(self, root: impl ToString) -> Self {
        self.setting("WEFTLINK_ROOT", root)
    }

    /// What every rank must know, of 16 characters or more: `WEFTLINK_SECRET`.
    pub fn secret(self, secret: &str) -> Self {
        self.setting("WEFTLINK_SECRET", secret)
    }

    /// The backends to use, by name and separated by commas: `WEFTLINK_BACKEND`.
    pub fn backend(self, names: &str) -> Self {
        self.setting("WEFTLINK_BACKEND", names)
    }

    /// The longest that start-up, or any blocking call, may take: `WEFTLINK_TIMEOUT`.
    pub fn timeout(self, timeout: Duration) -> Self {
        // A century is as good as for ever, and can be added to any time.
        let timeout = timeout.min(Duration::from_secs(100 * 365 * 24 * 3600));
        self.setting("WEFTLINK_TIMEOUT", timeout.as_secs_f64())
    }

    /// Adds a backend of your own, in place of any that has its name.
    pub fn register(mut self, backend: Arc<dyn Backend>) -> Self {
        self.backends.retain(|known| known.name() != backend.name());
        self.backends.push(backend);
        self
    }

    /// Joins the job, and returns when every rank has come. They may start in any order.
    ///
    /// # Errors
    /// [`Error::Setting`], [`Error::UnknownBackend`], [`Error::BackendUnavailable`],
    /// [`Error::StartUp`], [`Error::PeerLost`] for a rank that no backend reaches, or
    /// [`Error::Mismatch`] if the ranks would choose different algorithms.
    pub fn init(self) -> Result<Communicator> {
        let Self { settings, backends } = self;
        crate::log_to_stderr(&settings, None)?;
        let expected = "a time above zero, such as 30s or 10min";
        let timeout = settings
            .parse("WEFTLINK_TIMEOUT", expected, parse_duration)?
            .unwrap_or(DEFAULT_TIMEOUT);
        let job = Job::from_settings(&settings)?;
        let tuning = Tuning::from_settings(&settings)?;
        let placement = Placement::of_this_process(settings.text("WEFTLINK_HOST_ID")?);
        let domain =
            Domain::new(&backends, settings.text("WEFTLINK_BACKEND")?, job.secret.clone())?;

        let rendezvous = Rendezvous::join(&job, timeout)?;
        let mut endpoint = agreement::open(&rendezvous, &domain, settings)?;
        let (peers, chooser) = agreement::agree(rendezvous, &mut endpoint, placement, tuning)?;
        log::info!("joined a job of {}", peers.len());
        Ok(Communicator::new(SharedEndpoint::new(endpoint, timeout), peers, job.rank, chooser))
    }
}

impl std::fmt::Debug for Builder {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let backends: Vec<_> = self.backends.iter().map(|backend| backend.name()).collect();
        formatter
            .debug_struct("Builder")
            .field("settings", &self.settings)
            .field("backends", &backends)
            .finish()
    }
}
