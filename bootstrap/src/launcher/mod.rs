//! Finding the job that a launcher has started.
//!
//! Where the launcher has a channel, PMI or PMIx, rank 0 sends an id through it. Where it has none
//! that can be trusted, it still names the job and rank 0's host, and the ranks meet by those.

mod by_name;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod mpi;
mod note;
mod pmi;
mod pmix;
mod pmix_library;
mod processes;
mod slurm;
#[cfg(test)]
mod tests;
mod torchrun;
mod variables;

use std::os::fd::RawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use weftlink_transport::settings::{SettingError, Settings};

use self::by_name::RootHost;
use self::variables::Variables;
use crate::job::{self, RANK, ROOT, SIZE};
use crate::start::{Venue, share_id};
use crate::{Audience, Error, Job, JobId, Reach, Secret, Start};

const LAUNCHER: &str = "WEFTLINK_LAUNCHER";

type Finder = fn(&Variables, Duration) -> Result<Option<Place>, Error>;

/// A process inherits the variables of every launcher above it. So these are in the order in which
/// launchers are nested in practice, from the inside.
const FINDERS: [(&str, Finder); 6] = [
    ("torchrun", torchrun::find),
    ("pmi", pmi::find_hydra),
    ("pmix", pmix::find),
    ("pmi", pmi::find),
    ("slurm", slurm::find),
    ("torchrun", torchrun::find_imitation),
];

/// How many jobs this process has begun to start. Every rank counts alike, which keeps them apart.
static STARTS: AtomicU64 = AtomicU64::new(0);

/// This process's place in the job that it was started in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    /// This process's number, below `size`.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// What the launcher calls the job. It is no secret.
    name: String,
    way: Way,
}

/// How the ranks find rank 0.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Way {
    /// By `WEFTLINK_ROOT`, with no launcher but the `WEFTLINK_` variables.
    Settings,
    ByName(RootHost),
    Pmi {
        socket: RawFd,
        reach: Reach,
    },
    /// Slurm serves PMI once to each task. After that, its ranks meet by name.
    SlurmPmi {
        socket: RawFd,
        root: RootHost,
    },
    Pmix(Reach),
}

impl Way {
    fn reach(&self) -> Reach {
        match self {
            Self::Settings => Reach::AnyHost,
            Self::ByName(root) | Self::SlurmPmi { root, .. } => root.reach(),
            Self::Pmi { reach, .. } | Self::Pmix(reach) => *reach,
        }
    }
}

impl Place {
    /// Reads `WEFTLINK_RANK` and `WEFTLINK_SIZE`, or else asks the launcher, for `timeout` at most.
    /// It waits for no other rank. `None` means that nothing started this process as a rank.
    ///
    /// # Errors
    /// If variables are malformed or missing, or the launcher cannot be asked.
    pub fn find(settings: &Settings, timeout: Duration) -> Result<Option<Self>, Error> {
        Self::find_in(settings, &Variables::of_process(settings), timeout)
    }

    fn find_in(
        settings: &Settings,
        variables: &Variables,
        timeout: Duration,
    ) -> Result<Option<Self>, Error> {
        let expected = "auto, none, slurm, pmi, pmix or torchrun";
        let wanted = settings.parse(LAUNCHER, expected, parse_launcher)?.unwrap_or("auto");
        let is_numbered = [RANK, SIZE].iter().any(|name| settings.text(name) != Ok(None));
        if !is_numbered {
            for (_, find) in FINDERS.iter().filter(|(name, _)| ["auto", name].contains(&wanted)) {
                if let Some(place) = find(variables, timeout)? {
                    return Ok(Some(place));
                }
            }
            if !matches!(wanted, "auto" | "none") {
                let expected = "the launcher that started this process";
                return Err(SettingError::new(LAUNCHER, wanted, expected).into());
            }
        }
        let by_hand = |(rank, size)| Self { rank, size, name: String::new(), way: Way::Settings };
        Ok(job::read_place(settings)?.map(by_hand))
    }

    /// Learns the job's secret and where to meet. Through a launcher's channel that waits for every
    /// rank, for `timeout` at most.
    ///
    /// # Errors
    /// If a secret is refused, rank 0 cannot listen, a rank does not come, or the launcher fails.
    pub fn start(&self, settings: &Settings, timeout: Duration) -> Result<Start, Error> {
        let &Self { rank, size, .. } = self;
        let named = |job| Ok(Start { job, venue: Venue::Named });
        // A job that is started by hand may have only some of the launcher's processes.
        let start = STARTS.fetch_add(u64::from(self.way != Way::Settings), Relaxed);
        let round = Round { rank, size, key: format!("weftlink-{start}"), timeout };

        let with = |id: JobId| Start::from_id(&id, (rank, size), Audience::Job, settings);
        match &self.way {
            Way::Settings => named(Job::from_settings(settings)?),
            _ if size == 1 => Start::alone(settings),
            _ if settings.text(ROOT)?.is_some() => {
                let secret = Secret::of_user(settings)?.for_job(round.name(&self.name).as_bytes());
                named(Job::new((rank, size), secret, settings)?)
            }
            Way::ByName(root) => by_name::start(&self.name, root, &round, settings),
            &Way::Pmi { socket, reach } => {
                with(share_id(rank, reach, settings, |id| pmi::broadcast(socket, &round, id))?)
            }
            Way::SlurmPmi { socket, root } => match pmi::Client::greet(*socket, timeout)? {
                Some(mut client) => {
                    let id =
                        share_id(rank, root.reach(), settings, |id| client.broadcast(&round, id));
                    client.leave();
                    with(id?)
                }
                None => by_name::start(&self.name, root, &round, settings),
            },
            &Way::Pmix(reach) => {
                with(share_id(rank, reach, settings, |id| pmix::broadcast(&round, id))?)
            }
        }
    }
}

/// One start of a job, as one rank sees it.
#[derive(Clone)]
struct Round {
    rank: usize,
    size: usize,
    /// Tells this start from the process's others, in the launcher's store.
    key: String,
    timeout: Duration,
}

impl Round {
    /// Tells it from every other job's too.
    fn name(&self, job: &str) -> String {
        format!("{job} {}", self.key)
    }
}

fn parse_launcher(text: &str) -> Option<&'static str> {
    Some(match text.to_ascii_lowercase().as_str() {
        "auto" => "auto",
        "none" | "off" => "none",
        "slurm" | "srun" => "slurm",
        "pmi" | "pmi2" => "pmi",
        "pmix" => "pmix",
        "torchrun" => "torchrun",
        _ => return None,
    })
}

fn reach_of(is_one_host: bool) -> Reach {
    if is_one_host { Reach::ThisHost } else { Reach::AnyHost }
}
