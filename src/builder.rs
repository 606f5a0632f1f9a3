//! Starting a job.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use weftlink_bootstrap::{Audience, Place, Reach, Secret, Start};
use weftlink_collectives::{Communicator, Tuning};
#[cfg(doc)]
use weftlink_engine::Error;
use weftlink_engine::flight::Folder;
use weftlink_engine::{Domain, Endpoint, Result, SharedEndpoint};
use weftlink_transport::settings::{Settings, parse_duration};
use weftlink_transport::{Backend, Options, Ports, interfaces};

use crate::placement::Placement;
use crate::{JobId, agreement};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// Joins the job that `weftlink run`, `srun`, `mpirun`, `mpiexec` or `torchrun` has started, or that
/// the `WEFTLINK_` variables describe, or else starts a job of one. It returns when every rank has
/// come.
///
/// # Errors
/// As for [`Builder::init`].
pub fn init() -> Result<Communicator> {
    Builder::new().init()
}

/// Starts a job, or a service that belongs to none. Whatever it is not told, it takes from the
/// `WEFTLINK_` variables.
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
    audience: Audience,
}

impl Default for Builder {
    fn default() -> Self {
        Self::new()
    }
}

impl Builder {
    /// A builder with this process's variables and this build's backends.
    pub fn new() -> Self {
        Self {
            settings: Settings::from_env(),
            backends: crate::backends(),
            audience: Audience::Job,
        }
    }

    /// Sets any `WEFTLINK_` variable, by its whole name, for what this builder starts. A value that is
    /// malformed fails that start.
    pub fn setting(mut self, name: &str, value: impl ToString) -> Self {
        self.settings.set(&name.trim().to_uppercase(), value.to_string());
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

    /// Says that strangers can read the channel that carries the job's id, or the allgather, as
    /// they can PyTorch's store. Every rank then needs `WEFTLINK_SECRET` or the user's key file too.
    pub fn public_channel(mut self) -> Self {
        self.audience = Audience::Anyone;
        self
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
        let place = Place::find(&self.settings, self.start_up_timeout()?)?;
        let rank = place.as_ref().map(|place| place.rank);
        self.join(rank, |settings, timeout| match place {
            Some(place) => place.start(settings, timeout),
            None => Start::alone(settings),
        })
    }

    /// Makes the id of a new job, in the process that will be its rank 0. That process listens from
    /// now until it calls [`init_from_id`](Self::init_from_id).
    ///
    /// # Errors
    /// [`Error::Setting`], or [`Error::StartUp`] if it cannot listen.
    pub fn make_id(&self, reach: Reach) -> Result<JobId> {
        Ok(JobId(weftlink_bootstrap::JobId::new(reach, &self.settings)?))
    }

    /// Joins the job of an id, which the program has carried from rank 0 by its own means.
    ///
    /// ```
    /// use weftlink::{Builder, JobId, Reach};
    ///
    /// let id = Builder::new().make_id(Reach::ThisHost)?;
    /// let bytes = id.to_bytes();
    /// let other = std::thread::spawn(move || {
    ///     Builder::new().init_from_id(&JobId::from_bytes(&bytes)?, 1, 2)?.barrier()
    /// });
    /// Builder::new().init_from_id(&id, 0, 2)?.barrier()?;
    /// other.join().unwrap()?;
    /// # Ok::<(), weftlink::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`init`](Self::init), or [`Error::Argument`] for a rank or a size that is out of range,
    /// or an id that rank 0 cannot use. An id starts one job, whether or not that succeeds.
    pub fn init_from_id(self, id: &JobId, rank: usize, size: usize) -> Result<Communicator> {
        let audience = self.audience;
        self.join(Some(rank), |settings, _| Start::from_id(&id.0, (rank, size), audience, settings))
    }

    /// Joins a job whose ranks can already do an allgather, through MPI or anything else.
    ///
    /// `allgather(mine, all)` fills `all` with every rank's `mine`, in order of rank. Each rank's is
    /// called twice, on this thread, with the same lengths on all. No timeout applies to it.
    ///
    /// # Errors
    /// As for [`init_from_id`](Self::init_from_id). [`Error::StartUp`] has the text of the allgather's
    /// own error.
    pub fn init_from_allgather<E: std::fmt::Display>(
        self,
        rank: usize,
        size: usize,
        mut allgather: impl FnMut(&[u8], &mut [u8]) -> Result<(), E>,
    ) -> Result<Communicator> {
        let audience = self.audience;
        let mut allgather =
            |mine: &[u8], all: &mut [u8]| allgather(mine, all).map_err(|error| error.to_string());
        self.join(Some(rank), |settings, _| {
            Start::from_allgather(&mut allgather, (rank, size), audience, settings)
        })
    }

    /// Opens an endpoint that belongs to no job. Gives its IP address and its timeout too.
    pub(crate) fn open_endpoint(self, reach: Reach) -> Result<(Endpoint, IpAddr, Duration)> {
        let ip = if reach == Reach::AnyHost { Ipv4Addr::UNSPECIFIED } else { Ipv4Addr::LOCALHOST };
        self.open_endpoint_at(ip.into())
    }

    /// The same at one of this host's addresses. The unspecified one is the first that is offered.
    pub(crate) fn open_endpoint_at(self, ip: IpAddr) -> Result<(Endpoint, IpAddr, Duration)> {
        let timeout = self.start_up_timeout()?;
        let Self { settings, backends, .. } = self;
        crate::log_to_stderr(&settings, None)?;
        crate::settings::warn_of_unknown(&settings, &backends);
        let secret = Secret::of_user(&settings)?;
        let domain = Domain::new(&backends, settings.text("WEFTLINK_BACKEND")?, secret)?;
        let mut options = Options::default();
        options.is_on_one_host = ip.is_loopback() && settings.text("WEFTLINK_HOST_ID")?.is_none();
        options.local_ip =
            if ip.is_unspecified() { interfaces::offered_ips(&settings)?[0] } else { ip };
        options.settings = settings;
        Ok((domain.open(&options)?, options.local_ip, timeout))
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.settings
    }

    pub(crate) fn ports(&self) -> Result<Ports> {
        Ok(Ports::read(&self.settings)?)
    }

    pub(crate) fn start_up_timeout(&self) -> Result<Duration> {
        let expected = "a time above zero, such as 30s or 10min";
        let timeout = self.settings.parse("WEFTLINK_TIMEOUT", expected, parse_duration)?;
        Ok(timeout.unwrap_or(DEFAULT_TIMEOUT))
    }

    fn join(
        self,
        rank: Option<usize>,
        start: impl FnOnce(&Settings, Duration) -> Result<Start, weftlink_bootstrap::Error>,
    ) -> Result<Communicator> {
        let timeout = self.start_up_timeout()?;
        let Self { mut settings, backends, .. } = self;
        if let Some(rank) = rank {
            // The log names the rank, whoever has given it.
            settings.set("WEFTLINK_RANK", rank.to_string());
        }
        crate::log_to_stderr(&settings, None)?;
        crate::settings::warn_of_unknown(&settings, &backends);
        let start = start(&settings, timeout)?;
        let job = start.job().clone();
        let tuning = Tuning::from_settings(&settings)?;
        let flight_folder = Folder::find(&settings)?;
        let placement = Placement::of_this_process(settings.text("WEFTLINK_HOST_ID")?);
        let domain =
            Domain::new(&backends, settings.text("WEFTLINK_BACKEND")?, job.secret.clone())?;

        let rendezvous = start.join(timeout)?;
        let mut endpoint = agreement::open(&rendezvous, &domain, settings)?;
        let (peers, chooser) = agreement::agree(rendezvous, &mut endpoint, placement, tuning)?;
        let endpoint = SharedEndpoint::new(endpoint, timeout);
        endpoint.join_job(flight_folder, &peers, job.rank);
        log::info!("joined a job of {}", peers.len());
        Ok(Communicator::new(endpoint, peers, job.rank, chooser))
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
