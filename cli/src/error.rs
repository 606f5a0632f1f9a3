//! Why a subcommand failed.

use std::io;

use weftlink::transport::settings::SettingError;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Library(#[from] weftlink::Error),
    #[error(transparent)]
    StartUp(#[from] weftlink_bootstrap::Error),
    #[error(transparent)]
    Transport(#[from] weftlink::transport::Error),
    #[error(transparent)]
    Setting(#[from] SettingError),
    #[error(transparent)]
    Trace(#[from] crate::trace::Error),
    #[error(transparent)]
    Launch(#[from] crate::launch::Error),
    #[error(transparent)]
    Call(#[from] weftlink::rpc::Error),
    #[error(transparent)]
    Lock(#[from] weftlink::lock::Error),
    #[error(
        "cannot store the preload library: {0}; set XDG_CACHE_HOME to a folder of yours that may \
         hold programs, and has no space or colon in its path"
    )]
    NoPlaceForLibrary(String),
    #[error("this build has no preload library, which needs glibc on x86-64 or AArch64")]
    NoPreloadLibrary,
    #[error("cannot write the report to {}: {cause}", path.display())]
    Report { path: std::path::PathBuf, cause: io::Error },
    #[error(
        "a lock server with no fixed port, or no home, has no usual state file; give --state-file"
    )]
    NoStateFile,
    #[error("backend {name} is unavailable: {}", crate::backends::why_left_out(name))]
    LeftOut { name: &'static str },
    #[error("-n is {asked}, but the launcher started {started} ranks; leave -n out")]
    RanksDisagree { asked: usize, started: usize },
    #[error("--min-bytes is {min}, which is above --max-bytes, {max}; swap them")]
    EmptyRange { min: usize, max: usize },
    #[error("cannot allocate {bytes} bytes; lower --max-bytes")]
    OutOfMemory { bytes: usize },
    #[error("cannot allocate a shard of {bytes} bytes; give a smaller --shape")]
    ShardTooLarge { bytes: usize },
    #[error("cannot find this program to start copies of it: {0}; mount /proc")]
    OwnPath(io::Error),
    #[error("the choice for {0} depends on its size; give --bytes")]
    NoSize(weftlink_collectives::Kind),
    #[error("{}: {cause}", path.display())]
    Cluster { path: std::path::PathBuf, cause: String },
    #[error(
        "there is no flight record in {}; give the folder that the job's WEFTLINK_FLIGHT_DIR names, \
         or use --request while it hangs",
        .0.display()
    )]
    NoRecords(std::path::PathBuf),
    #[error("flight records have no folder; name one, or set WEFTLINK_FLIGHT_DIR")]
    NoFlightFolder,
    #[error("{}: {cause}", path.display())]
    Record { path: std::path::PathBuf, cause: String },
    #[error("cannot allocate {bytes} bytes; lower --tokens, --hidden or --top-k")]
    TooManyTokens { bytes: usize },
    #[error("cannot write {}: {cause}; give another --output", path.display())]
    Unwritable { path: std::path::PathBuf, cause: io::Error },
    #[error("cannot write to standard output: {0}")]
    Output(io::Error),
    /// Every rank has reached this conclusion, so only rank 0 prints it.
    #[error("{0}")]
    Verdict(String),
}

impl Error {
    pub(crate) fn other_arguments(rank: usize) -> Self {
        Self::Verdict(format!(
            "rank {rank} was asked to do something else than rank 0; \
             give every rank the same arguments, settings and build"
        ))
    }
}
