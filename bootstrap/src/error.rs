use std::fmt::Display;
use std::time::Duration;

use weftlink_transport::settings::SettingError;

use crate::MAX_SHARE_BYTES;
use crate::secret::MIN_SECRET_CHARACTERS;

/// Keeps a timeout's message readable, and its frame small, in a job of any size.
const MAX_NAMED_RANKS: usize = 32;

/// Why a job could not start.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A start-up variable is malformed or out of range.
    #[error(transparent)]
    Setting(#[from] SettingError),

    /// Some of the start-up variables are set, but not all.
    #[error(
        "{} must be set too; start the program with `weftlink run`, or give every rank \
         WEFTLINK_RANK, WEFTLINK_SIZE and WEFTLINK_ROOT",
        missing.join(" and ")
    )]
    Incomplete {
        /// The variables that are not set.
        missing: Vec<&'static str>,
    },

    /// The secret is short enough to guess.
    #[error(
        "WEFTLINK_SECRET must have {MIN_SECRET_CHARACTERS} characters or more; \
         `openssl rand -hex 32` makes a good one"
    )]
    ShortSecret,

    /// Some ranks did not come in time.
    #[error(
        "start-up timed out after {after:?} waiting for {}; {}",
        name_ranks(missing, *more),
        if *wrong_secret {
            "a process with the wrong secret was turned away, so check that every rank has the \
             same WEFTLINK_SECRET or key file"
        } else {
            "check that every rank was started, or raise WEFTLINK_TIMEOUT"
        }
    )]
    #[non_exhaustive]
    Timeout {
        /// The timeout of the rank whose time ran out first.
        after: Duration,
        /// The lowest ranks that did not come, 32 at most.
        missing: Vec<usize>,
        /// How many others did not come.
        more: usize,
        /// Whether the root turned away a process that had another secret.
        wrong_secret: bool,
    },

    /// The root did not answer before the timeout.
    #[error(
        "start-up timed out after {after:?}: cannot reach rank 0 at {root}: {cause}; check that it \
         is running, that WEFTLINK_ROOT, if it is set, names its host, and that no firewall is in \
         the way (see WEFTLINK_PORTS), or raise WEFTLINK_TIMEOUT"
    )]
    Unreachable {
        /// The root's address.
        root: String,
        /// This rank's timeout.
        after: Duration,
        /// Why the last attempt failed.
        cause: String,
    },

    /// What should tell where the root listens cannot be used.
    #[error("cannot use rank 0's contact: {cause}")]
    BadContact {
        /// Why, and the remedy.
        cause: String,
    },

    /// Something else listens at the root's address.
    #[error(
        "rank 0 cannot listen at {root}: the port is in use; choose another in WEFTLINK_ROOT, and \
         check that only one process is rank 0"
    )]
    PortInUse {
        /// The root's address.
        root: String,
    },

    /// The root's address is not one of rank 0's host.
    #[error("rank 0 cannot listen at {root}: {cause}; WEFTLINK_ROOT must name rank 0's own host")]
    Listen {
        /// The root's address.
        root: String,
        /// What the system said.
        cause: String,
    },

    /// What answers at the root's address is not a Weftlink rank.
    #[error(
        "the program that listens at {root} is not Weftlink; choose a free port in WEFTLINK_ROOT"
    )]
    ForeignRoot {
        /// The root's address.
        root: String,
    },

    /// This rank and the root have different secrets.
    #[error(
        "wrong secret: rank 0 at {root} has another; give every rank the same WEFTLINK_SECRET or \
         key file, and each job its own WEFTLINK_ROOT"
    )]
    WrongSecret {
        /// The root's address.
        root: String,
    },

    /// Two processes have the same rank.
    #[error("duplicate rank: two processes are rank {rank}; give each its own WEFTLINK_RANK")]
    DuplicateRank {
        /// The rank that both claim.
        rank: usize,
    },

    /// A rank and the root disagree on the number of ranks.
    #[error(
        "sizes disagree: WEFTLINK_SIZE is {size} on rank {rank} but {root_size} on rank 0; give \
         every rank the same"
    )]
    SizeMismatch {
        /// The rank that disagrees.
        rank: usize,
        /// Its size.
        size: usize,
        /// The root's size.
        root_size: usize,
    },

    /// A rank and the root speak different versions of the start-up protocol.
    #[error(
        "rank {rank} speaks wire version {version} but rank 0 speaks version {root_version}; use \
         the same release of Weftlink on every rank"
    )]
    VersionMismatch {
        /// The rank that differs.
        rank: usize,
        /// Its version.
        version: u32,
        /// The root's version.
        root_version: u32,
    },

    /// A rank exited, failed or lost its connection.
    #[error("rank {rank} exited or disconnected during start-up; its own output may say why")]
    RankLeft {
        /// The rank that left.
        rank: usize,
    },

    /// A rank that knows the secret sent something malformed.
    #[error(
        "rank {rank} broke the start-up protocol; use the same build of Weftlink on every rank"
    )]
    Protocol {
        /// The sender.
        rank: usize,
    },

    /// This rank's share of an allgather is above [`MAX_SHARE_BYTES`].
    #[error("cannot share {bytes} bytes during start-up; the limit is {MAX_SHARE_BYTES}")]
    TooLarge {
        /// The share's length.
        bytes: usize,
    },

    /// The system refused something that start-up needs.
    #[error(transparent)]
    System(#[from] weftlink_transport::Error),

    /// The user's key file cannot be used.
    #[error("the key file {path} {cause}. WEFTLINK_SECRET or WEFTLINK_KEY_FILE can take its place")]
    KeyFile {
        /// Where it is.
        path: String,
        /// What is wrong with it.
        cause: String,
    },

    /// The launcher cannot be asked, or its answer makes no sense.
    #[error("cannot start through the launcher's {launcher}: {cause}")]
    Launcher {
        /// The interface that failed.
        launcher: &'static str,
        /// How it failed.
        cause: String,
    },

    /// The launcher did not answer in time, and did not say whom it was waiting for.
    #[error(
        "start-up timed out after {after:?} waiting for the launcher's {launcher}; check that \
         every rank starts Weftlink, or raise WEFTLINK_TIMEOUT"
    )]
    LauncherTimeout {
        /// The interface that was silent.
        launcher: &'static str,
        /// This rank's timeout.
        after: Duration,
    },

    /// A job's id cannot be used.
    #[error("the job's id is not valid: {cause}; give every rank a new id that rank 0 has made")]
    BadId {
        /// What is wrong with it.
        cause: String,
    },

    /// The program's own allgather failed, or gave a wrong result.
    #[error("the program's allgather failed: {cause}")]
    Allgather {
        /// What it said, or what was wrong.
        cause: String,
    },

    /// The rank or size that start-up was given is out of range.
    #[error(
        "there is no rank {rank} of {size}: ranks count from 0, and a job has 1 to {} of them",
        crate::MAX_RANKS
    )]
    NoSuchRank {
        /// The rank.
        rank: usize,
        /// The size.
        size: usize,
    },
}

impl Error {
    pub(crate) fn timeout(
        after: Duration,
        mut absent: impl Iterator<Item = usize>,
        wrong_secret: bool,
    ) -> Self {
        let missing = absent.by_ref().take(MAX_NAMED_RANKS).collect();
        Self::Timeout { after, missing, more: absent.count(), wrong_secret }
    }

    pub(crate) fn system(action: impl Display, cause: impl Into<std::io::Error>) -> Self {
        weftlink_transport::Error::system(action, cause).into()
    }
}

fn name_ranks(ranks: &[usize], more: usize) -> String {
    let named = ranks.iter().map(|rank| format!("rank {rank}")).collect::<Vec<_>>().join(", ");
    if more == 0 { named } else { format!("{named} and {more} more") }
}
