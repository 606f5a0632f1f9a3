//! Deadlines, and carrying on after a fault.

use std::fmt::Display;
use std::path::PathBuf;
use std::time::Duration;

use weftlink_engine::{Decision, Endpoint, Error, PeerName, Result, Vote};

use super::Communicator;

/// Bits that say which call a vote is for.
const AGREE: u64 = 1;
const SHRINK: u64 = 2;

/// What the ranks have [agreed](Communicator::agree) on.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Agreement {
    /// The bits that every rank which is not lost has set.
    pub flags: u64,
    /// The ranks that have died, finished or become unreachable, in order.
    pub lost: Vec<usize>,
}

impl Communicator {
    /// The same communicator, through a handle whose blocking calls, requests and scopes end after
    /// `timeout`. Communicators and windows that are made through it have the job's timeout.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        let channel = self.channel.through(self.channel.endpoint().with_timeout(timeout));
        Self { channel, ..self.share() }
    }

    /// Fails every message and collective of this communicator, now and later, on every rank. One
    /// rank calls it, or several, so that those which wait for each other stop and recover.
    ///
    /// They get [`Error::PeerLost`] if a call here has just failed with that, and otherwise
    /// [`Error::Abandoned`]. Both show the `reason`. Other communicators still work, and so do
    /// windows, [`agree`](Self::agree), [`shrink`](Self::shrink) and [`subset`](Self::subset).
    ///
    /// # Errors
    /// [`Error::Forked`].
    pub fn abort(&self, reason: impl Display) -> Result<()> {
        self.channel.abort(&reason.to_string())
    }

    /// Finds which ranks are lost, and which `flags` all the others have set. Every rank that lives
    /// calls it, and all get the same answer, even if more die meanwhile. It works whatever has
    /// failed before, and is in no order with the collectives.
    ///
    /// # Errors
    /// [`Error::Timeout`] if a rank lives and does not call it; the next call then waits for the same
    /// agreement. [`Error::PeerLost`], naming this rank, if the others have lost it.
    /// [`Error::Mismatch`] if some rank has called [`shrink`](Self::shrink) instead.
    pub fn agree(&self, flags: u64) -> Result<Agreement> {
        let Decision { vote, lost } = self.decide(Vote { all: flags, any: AGREE, greatest: 0 })?;
        Ok(Agreement { flags: vote.all, lost })
    }

    /// A new communicator of the ranks that are not lost, in the same order. Every rank that lives
    /// calls it, as it would [`agree`](Self::agree).
    ///
    /// A rank that dies while the others wait here is left out. One that dies just as they decide is
    /// still a member, so the first call that needs it fails, and the survivors shrink again.
    ///
    /// # Errors
    /// As for [`agree`](Self::agree) and [`duplicate`](Self::duplicate).
    pub fn shrink(&self) -> Result<Self> {
        let vote = Vote { all: 0, any: SHRINK, greatest: self.ids.propose() };
        let Decision { vote, lost } = self.decide(vote)?;
        let ranks = Vec::from_iter((0..self.size()).filter(|it| lost.binary_search(it).is_err()));
        self.derive(vote.greatest, &ranks, &self.group.chooser.tuning)
    }

    fn decide(&self, vote: Vote) -> Result<Decision> {
        let decision = self.channel.agree(self.rank(), vote)?;
        if decision.vote.any != vote.any {
            return Err(Error::Mismatch("some called agree, and some called shrink".to_owned()));
        }
        Ok(decision)
    }

    /// The rank that a member has in the whole job. Errors and flight records name it by that.
    ///
    /// # Errors
    /// [`Error::RankOutOfRange`].
    pub fn job_rank(&self, rank: usize) -> Result<usize> {
        let peer = self.channel.peer(rank)?;
        // SAFETY: the endpoint stays in its place.
        match unsafe { self.channel.endpoint().with_endpoint(|endpoint| endpoint.name(peer)) } {
            PeerName::Rank(rank) => Ok(rank),
            _ => Err(Error::Forked),
        }
    }

    /// Writes this rank's last collectives and unfinished requests to a file, as an error does, and
    /// gives its path. `weftlink flight` reads those of a job together.
    ///
    /// # Errors
    /// [`Error::Argument`] if `WEFTLINK_FLIGHT_DIR` is off, or [`Error::System`].
    pub fn write_flight_record(&self) -> Result<PathBuf> {
        self.channel.endpoint().write_flight_record()
    }

    /// Drops this handle, and reports a mismatch that no call has.
    ///
    /// A rank that only sends in a collective, such as a broadcast's root, returns before it can know
    /// what the others called. If that was its last collective, and this is the job's last handle,
    /// it waits up to five seconds to hear from them.
    ///
    /// # Errors
    /// [`Error::Mismatch`] or [`Error::Forked`].
    pub fn finish(self) -> Result<()> {
        let look = |endpoint: &mut Endpoint| -> Result<_> {
            endpoint.check_process()?;
            Ok((self.group.ledger(endpoint).calls.first_failed, self.group.unconfirmed(endpoint)))
        };
        // SAFETY: the endpoint stays in its place.
        match unsafe { self.channel.endpoint().with_endpoint(look) }? {
            (Some(_), _) => Ok(()),
            (None, unconfirmed) => self.channel.confirm(unconfirmed),
        }
    }
}
