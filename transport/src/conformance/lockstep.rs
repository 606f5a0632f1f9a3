//! Keeps the ranks of one case in step, even when one of them stops early.
//!
//! Every exchange says whether its rank is still running. One that has stopped goes on answering
//! until all have, so the job's exchanges always pair up.

use std::time::{Duration, Instant};

use super::{Job, Outcome};
use crate::{Error, ErrorKind};

/// Why a rank left a case early.
pub(super) enum Stop {
    Failed(String),
    NotOffered(String),
    /// Another rank stopped, or closed a link as it does on stopping. It knows the reason.
    Abandoned(String),
    JobLost(Error),
}

pub(super) type Checked<T = ()> = Result<T, Stop>;

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::Closed => Self::Abandoned(error.to_string()),
            _ => Self::Failed(error.to_string()),
        }
    }
}

// The first byte of an exchange. Of the endings, the greatest is the outcome.
const RUNNING: u8 = 0;
const PASSED: u8 = 1;
const ABANDONED: u8 = 2;
const NOT_OFFERED: u8 = 3;
const FAILED: u8 = 4;

pub(super) struct Lockstep<'a> {
    job: &'a mut dyn Job,
    started: Instant,
    timeout: Duration,
}

/// What a case sees of the job.
pub(super) trait Ranks {
    fn rank(&self) -> usize;
    /// Returns each rank's bytes.
    fn exchange(&mut self, mine: &[u8]) -> Checked<Vec<Vec<u8>>>;
    fn is_overdue(&self) -> bool;
}

impl<'a> Lockstep<'a> {
    pub(super) fn new(job: &'a mut dyn Job, timeout: Duration) -> Self {
        Self { job, started: Instant::now(), timeout }
    }

    pub(super) fn agree(mut self, ending: Checked) -> Result<Outcome, Error> {
        let (state, reason) = match ending {
            Ok(()) => (PASSED, String::new()),
            Err(Stop::Abandoned(why)) => (ABANDONED, why),
            Err(Stop::NotOffered(what)) => (NOT_OFFERED, what),
            Err(Stop::Failed(why)) => (FAILED, why),
            Err(Stop::JobLost(cause)) => return Err(cause),
        };
        let endings = loop {
            let states = self.gather(state, reason.as_bytes())?;
            if states.iter().all(|(state, _)| *state != RUNNING) {
                break states;
            }
        };
        let worst = endings.iter().map(|(state, _)| *state).max().unwrap_or(PASSED);
        let reasons = endings.iter().enumerate();
        let mut reasons = reasons.filter(|(_, (state, why))| *state == worst && !why.is_empty());
        let first = reasons.next().map(|(rank, (_, why))| (rank, String::from_utf8_lossy(why)));
        Ok(match (worst, first) {
            (PASSED, _) => Outcome::Passed,
            (NOT_OFFERED, Some((_, what))) => Outcome::NotOffered(what.into()),
            (_, Some((rank, why))) => Outcome::Failed(format!("rank {rank}: {why}")),
            (_, None) => Outcome::Failed("the ranks took different paths; do they agree?".into()),
        })
    }

    fn gather(&mut self, state: u8, bytes: &[u8]) -> Result<Vec<(u8, Vec<u8>)>, Error> {
        let lost = |cause: &dyn std::fmt::Display| {
            Error::new(ErrorKind::System, format_args!("the ranks cannot keep in step: {cause}"))
        };
        let all = self.job.allgather(&[&[state], bytes].concat()).map_err(|cause| lost(&cause))?;
        if all.len() != self.job.size() || all.iter().any(Vec::is_empty) {
            return Err(lost(&"the job's allgather lost a rank's bytes"));
        }
        Ok(all.into_iter().map(|mut bytes| (bytes.remove(0), bytes)).collect())
    }
}

impl Ranks for Lockstep<'_> {
    fn rank(&self) -> usize {
        self.job.rank()
    }

    fn exchange(&mut self, mine: &[u8]) -> Checked<Vec<Vec<u8>>> {
        let all = self.gather(RUNNING, mine).map_err(Stop::JobLost)?;
        if all.iter().any(|(state, _)| *state != RUNNING) {
            return Err(Stop::Abandoned(String::new()));
        }
        Ok(all.into_iter().map(|(_, bytes)| bytes).collect())
    }

    fn is_overdue(&self) -> bool {
        self.started.elapsed() > self.timeout
    }
}
