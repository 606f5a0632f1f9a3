//! The flight recorder: what a rank was doing when something went wrong, as a file.

mod recorder;

use std::ops::Range;

use serde::{Deserialize, Serialize};

pub use self::recorder::Folder;
pub(crate) use self::recorder::Recorder;
use crate::{Error, PeerName};

/// The version of a record's format.
pub const VERSION: u32 = 1;

/// One rank's record, which is stored as JSON. Ranks are numbered as in the whole job.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Record {
    /// [`VERSION`].
    pub version: u32,
    /// What all records of one job have in common.
    pub job: String,
    /// Whose it is.
    pub rank: usize,
    /// How many ranks the job has.
    pub size: usize,
    /// The rank's host.
    pub host: String,
    /// Its process id there.
    pub process: u32,
    /// Its first error since it last recovered.
    pub error: Option<ErrorRecord>,
    /// Its communicators.
    pub communicators: Vec<CommunicatorRecord>,
    /// The first of its unfinished sends, receives and accesses.
    pub requests: Vec<RequestRecord>,
    /// The ranks that have told it that they have finished.
    pub finished: Vec<usize>,
}

/// An error that a call has returned.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ErrorRecord {
    /// Its kind.
    pub kind: ErrorKind,
    /// Its message.
    pub text: String,
    /// The ranks that it blames.
    pub ranks: Vec<usize>,
}

/// The [`Error`]s that are recorded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
#[expect(missing_docs)]
pub enum ErrorKind {
    PeerLost,
    Mismatch,
    Timeout,
    Abandoned,
}

/// A communicator's last collectives.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct CommunicatorRecord {
    /// The same at each member.
    pub id: u32,
    /// Its members, in runs.
    pub ranks: Vec<Range<usize>>,
    /// The oldest first.
    pub calls: Vec<CallRecord>,
}

/// A collective.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct CallRecord {
    /// Its place among those of its communicator, from 0.
    pub number: u64,
    /// Its kind, count, type, operation and root, in words.
    pub call: String,
    /// How far it has got.
    pub state: CallState,
}

/// How far a collective has got at one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
#[expect(missing_docs)]
pub enum CallState {
    UnderWay,
    Ended,
    Failed,
}

/// An unfinished operation.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct RequestRecord {
    /// In words.
    pub waits_for: String,
    /// The rank that it needs, unless any will do.
    pub rank: Option<usize>,
}

impl ErrorRecord {
    /// `None` for an error that concerns only its own rank.
    pub(crate) fn of(error: &Error) -> Option<Self> {
        let (kind, peers) = match error {
            Error::PeerLost { peer, .. } => (ErrorKind::PeerLost, std::slice::from_ref(peer)),
            Error::Abandoned { peer, .. } => (ErrorKind::Abandoned, std::slice::from_ref(peer)),
            Error::Timeout { absent, .. } => (ErrorKind::Timeout, &absent[..]),
            Error::Mismatch(_) => (ErrorKind::Mismatch, &[][..]),
            _ => return None,
        };
        let rank =
            |peer: &PeerName| if let PeerName::Rank(rank) = peer { Some(*rank) } else { None };
        Some(Self { kind, text: error.to_string(), ranks: peers.iter().filter_map(rank).collect() })
    }
}
