//! One rank's place in the tree of connections that start-up runs on.
//!
//! Shares go up to the root and the table of them comes down, so no rank has more than a few
//! connections, or sends the table more than a few times. A failure spreads in both directions.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::PollFd;

use crate::Error;
use crate::connection::Connection;
use crate::deadline::Deadline;
use crate::wire::{self, Frame};

/// The most children that a rank is given.
pub(crate) const FAN_OUT: usize = 16;

/// How long past its timeout a rank waits for the root to say who is missing, for each level
/// between them. So of a silent rank's descendants, its children are the first to blame it.
const GRACE: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub(crate) struct Neighbour {
    pub(crate) rank: usize,
    pub(crate) connection: Connection,
}

impl Neighbour {
    /// Its next frame, unless that tells of a failure.
    pub(crate) fn hear(&mut self) -> Result<Option<Frame>, Error> {
        self.connection.flush();
        match self.connection.take_frame(self.rank)? {
            Some(Frame::Failure(error)) => Err(error),
            frame => Ok(frame),
        }
    }
}

#[derive(Debug)]
pub(crate) struct Tree {
    rank: usize,
    pub(crate) size: usize,
    pub(crate) depth: u32,
    pub(crate) parent: Option<Neighbour>,
    pub(crate) children: Vec<Neighbour>,
    /// Each rank's parent, which only the root knows.
    pub(crate) parents: Vec<usize>,
    pub(crate) deadline: Deadline,
    /// The first timeout that has run out, here or below, and the grace that began then.
    expired: Option<(Duration, Deadline)>,
    /// Whether the last wait found a neighbour ready.
    was_stirred: Cell<bool>,
}

impl Tree {
    pub(crate) fn new(rank: usize, size: usize, deadline: Deadline) -> Self {
        let (children, parents) = (Vec::new(), Vec::new());
        Self {
            rank,
            size,
            depth: 0,
            parent: None,
            children,
            parents,
            deadline,
            expired: None,
            was_stirred: Cell::new(false),
        }
    }

    pub(crate) fn adopt(&mut self, mut child: Neighbour) {
        child.connection.send(Frame::Adopted { depth: self.depth + 1 }.encode());
        self.children.push(child);
    }

    pub(crate) fn allgather(&mut self, mine: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        let shares = if self.parent.is_some() { self.relay(mine) } else { self.collect(mine) };
        let shares = shares.and_then(|shares| self.finish_sending().map(|()| shares));
        shares.inspect_err(|error| self.report(error))
    }

    /// The root's part of an allgather.
    fn collect(&mut self, mine: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        let (mut shares, mut count) = (vec![None; self.size], 1);
        shares[0] = Some(mine.to_vec());
        loop {
            for (rank, share) in self.hear_children()? {
                if shares[rank].replace(share).is_some() {
                    return Err(Error::Protocol { rank });
                }
                count += 1;
            }
            if count == self.size {
                let shares = Vec::from_iter(shares.into_iter().flatten());
                self.send_down(wire::encode_shares(shares.iter().enumerate()));
                return Ok(shares);
            }
            if let Some(after) = self.check_time()? {
                // A rank that is absent holds back its descendants' shares too.
                let has_come = |rank: usize| shares[rank].is_some();
                let absent =
                    (1..self.size).filter(|&it| !has_come(it) && has_come(self.parents[it]));
                return Err(Error::timeout(after, absent, false));
            }
            self.wait([], Duration::MAX)?;
        }
    }

    /// Any other rank's part.
    fn relay(&mut self, mine: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        self.send_up(wire::encode_shares([(self.rank, mine)]));
        let mut shares = Vec::with_capacity(self.size);
        loop {
            let below = self.hear_children()?;
            self.send_up(wire::encode_shares(below));
            let known = shares.len();
            while shares.len() < self.size
                && let Some(parent) = &mut self.parent
                && let Some(frame) = parent.hear()?
            {
                match frame {
                    Frame::Share(rank, share) if rank == shares.len() => shares.push(share),
                    _ => return Err(Error::Protocol { rank: parent.rank }),
                }
            }
            if !self.children.is_empty() {
                self.send_down(wire::encode_shares(shares.iter().enumerate().skip(known)));
            }
            // A child that has the whole table may leave, or start the next round.
            if shares.len() == self.size {
                return Ok(shares);
            }
            self.check_time()?;
            self.wait([], Duration::MAX)?;
        }
    }

    /// The shares that have come from below. Fails if a child has left.
    fn hear_children(&mut self) -> Result<Vec<(usize, Vec<u8>)>, Error> {
        let mut shares = Vec::new();
        for index in 0..self.children.len() {
            while let Some(frame) = self.children[index].hear()? {
                match frame {
                    Frame::Share(rank, share) if rank.max(shares.len()) < self.size => {
                        shares.push((rank, share));
                    }
                    Frame::OutOfTime(after) => self.expire(after),
                    _ => return Err(Error::Protocol { rank: self.children[index].rank }),
                }
            }
        }
        Ok(shares)
    }

    /// Looks after the children while the job is still gathering, when none has anything to share.
    pub(crate) fn watch_children(&mut self) -> Result<(), Error> {
        if !self.was_stirred.take() {
            return Ok(());
        }
        self.hear_children()?.first().map_or(Ok(()), |&(rank, _)| Err(Error::Protocol { rank }))
    }

    fn expire(&mut self, after: Duration) {
        if self.expired.is_none() {
            self.expired = Some((after, Deadline::after(GRACE * self.depth)));
            self.send_up(Frame::OutOfTime(after).encode());
        }
    }

    /// Gives the timeout that has run out, if one has: the root then says who is missing. Fails
    /// if the parent has not passed that on in time.
    pub(crate) fn check_time(&mut self) -> Result<Option<Duration>, Error> {
        if self.deadline.has_passed() {
            self.expire(self.deadline.timeout());
        }
        match (self.expired, &self.parent) {
            (Some((after, grace)), Some(parent)) if grace.has_passed() => {
                Err(Error::timeout(after, [parent.rank].into_iter(), false))
            }
            (expired, _) => Ok(expired.map(|(after, _)| after)),
        }
    }

    /// Waits for a neighbour or one of the `others`, and gives the indexes of those that are ready.
    pub(crate) fn wait<'a>(
        &'a self,
        others: impl IntoIterator<Item = PollFd<'a>>,
        longest: Duration,
    ) -> Result<Vec<usize>, Error> {
        let neighbours = self.children.iter().chain(&self.parent);
        let first_other = neighbours.clone().count();
        let deadline = self.expired.map_or(self.deadline, |(_, grace)| grace).at_most(longest);
        let ready = deadline.wait(neighbours.map(|it| it.connection.active()).chain(others))?;
        self.was_stirred.set(ready.first().is_some_and(|&at| at < first_other));
        Ok(ready.into_iter().filter_map(|at| at.checked_sub(first_other)).collect())
    }

    fn send_up(&mut self, bytes: Vec<u8>) {
        if let Some(parent) = self.parent.as_mut().filter(|_| !bytes.is_empty()) {
            parent.connection.send(bytes);
        }
    }

    pub(crate) fn send_down(&mut self, bytes: Vec<u8>) {
        let bytes = Arc::<[u8]>::from(bytes);
        for child in self.children.iter_mut().filter(|_| !bytes.is_empty()) {
            child.connection.send(bytes.clone());
        }
    }

    pub(crate) fn finish_sending(&mut self) -> Result<(), Error> {
        self.flush(self.deadline)
    }

    fn flush(&mut self, deadline: Deadline) -> Result<(), Error> {
        loop {
            self.children.iter_mut().chain(&mut self.parent).for_each(|it| it.connection.flush());
            let neighbours = self.children.iter().chain(&self.parent);
            let behind = neighbours.filter(|it| !it.connection.is_flushed());
            if behind.clone().next().is_none() {
                return Ok(());
            }
            if deadline.has_passed() {
                return Err(Error::timeout(deadline.timeout(), behind.map(|it| it.rank), false));
            }
            deadline.wait(behind.map(|it| it.connection.writable()))?;
        }
    }

    /// Tells the neighbours why start-up has failed, as far as they still listen.
    pub(crate) fn report(&mut self, error: &Error) {
        for neighbour in self.children.iter_mut().chain(&mut self.parent) {
            neighbour.connection.report(error, self.rank);
        }
        let _ = self.flush(Deadline::after(GRACE));
    }
}
