//! Which rank failed first, and how.

use std::collections::BTreeSet;
use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::sys::signal::Signal;

/// How a process ended.
#[derive(Clone, Copy)]
pub(super) struct Ending(pub(super) ExitStatus);

impl Ending {
    /// As a shell gives it.
    pub(super) fn exit_code(self) -> u8 {
        self.0.signal().map(|signal| 128 + signal).or(self.0.code()).unwrap_or(1) as u8
    }

    /// Whether a rank that has merely lost a peer would end like this: by returning an error,
    /// panicking, aborting or writing to a closed socket.
    fn is_ordinary(self) -> bool {
        matches!(self.0.code(), Some(1 | 101))
            || matches!(self.0.signal(), Some(libc::SIGABRT | libc::SIGPIPE))
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.signal().map(|number| (number, Signal::try_from(number))) {
            None => write!(formatter, "exited with status {}", self.exit_code()),
            Some((_, Ok(signal))) => write!(formatter, "was killed by {signal}"),
            Some((number, Err(_))) => write!(formatter, "was killed by signal {number}"),
        }
    }
}

/// The rank that the job's failure is put down to.
///
/// A dying process closes its connections before its parent is told, so a peer that notices can
/// be reported first. An ordinary failure therefore gives way to an unusual one of a rank that
/// was exiting at the same moment.
pub(super) struct Blame {
    rank: usize,
    ending: Ending,
    suspects: BTreeSet<usize>,
}

impl Blame {
    /// Starts from the first failure that was reported, and the ranks then `exiting`.
    pub(super) fn new(rank: usize, ending: Ending, exiting: impl Iterator<Item = usize>) -> Self {
        let suspects = if ending.is_ordinary() { exiting.collect() } else { BTreeSet::new() };
        Self { rank, ending, suspects }
    }

    pub(super) fn consider(&mut self, rank: usize, ending: Ending) {
        if self.suspects.remove(&rank) && !ending.0.success() && !ending.is_ordinary() {
            *self = Self { rank, ending, suspects: BTreeSet::new() };
        }
    }

    pub(super) fn is_settled(&self) -> bool {
        self.suspects.is_empty()
    }

    pub(super) fn exit_code(&self) -> u8 {
        self.ending.exit_code()
    }
}

impl fmt::Display for Blame {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "rank {} {}", self.rank, self.ending)
    }
}
