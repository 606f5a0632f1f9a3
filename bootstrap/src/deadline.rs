//! Waiting for sockets, within a time limit.

use std::time::{Duration, Instant};

use rustix::event::{PollFd, Timespec, poll};
use rustix::io::Errno;

use crate::Error;

/// Fits every system's `poll`, however far off the deadline is.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

/// A start and a length, because their sum can overflow an `Instant`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Deadline {
    start: Instant,
    timeout: Duration,
}

impl Deadline {
    pub(crate) fn after(timeout: Duration) -> Self {
        Self { start: Instant::now(), timeout }
    }

    pub(crate) fn timeout(self) -> Duration {
        self.timeout
    }

    pub(crate) fn elapsed(self) -> Duration {
        self.start.elapsed()
    }

    pub(crate) fn remaining(self) -> Duration {
        self.timeout.saturating_sub(self.elapsed())
    }

    /// This deadline, or one `longest` from now if that is sooner.
    pub(crate) fn at_most(self, longest: Duration) -> Self {
        Self::after(self.remaining().min(longest))
    }

    pub(crate) fn has_passed(self) -> bool {
        self.remaining().is_zero()
    }

    /// Waits until a socket is ready or the deadline passes, and gives the indexes of the ready
    /// ones. It may also return early with none, so callers loop.
    pub(crate) fn wait<'a>(
        self,
        sockets: impl IntoIterator<Item = PollFd<'a>>,
    ) -> Result<Vec<usize>, Error> {
        let mut sockets: Vec<_> = sockets.into_iter().collect();
        let limit = Timespec::try_from(self.remaining().min(LONGEST_WAIT)).expect("an hour fits");
        match poll(&mut sockets, Some(&limit)) {
            Ok(_) | Err(Errno::INTR) => {
                Ok((0..sockets.len()).filter(|&at| !sockets[at].revents().is_empty()).collect())
            }
            Err(cause) => Err(Error::system("wait for the other ranks", cause)),
        }
    }
}
