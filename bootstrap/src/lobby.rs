//! The root's listeners, and the callers that have yet to prove themselves.
//!
//! Nothing that a caller does before then can fail or hold up the job.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use socket2::Socket;

use crate::connection::Connection;
use crate::handshake::{self, CLAIM_BYTES, GREETING_BYTES, Greetings, MAGIC, REFUSAL, VERSION};
use crate::{Error, Job, Secret, socket};

/// Room for callers beyond the job's own. Past it the oldest is dropped; a rank calls again.
const SPARE_PLACES: usize = 64;

/// Below `SPARE_PLACES`, so that a flood cannot push a rank out before it is heard.
const ACCEPTS_PER_TURN: usize = 16;

/// A process that knows the secret.
pub(crate) struct Arrival {
    pub(crate) connection: Connection,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    pub(crate) version: u32,
}

pub(crate) struct Lobby {
    listeners: Vec<Socket>,
    /// Oldest first.
    callers: VecDeque<Caller>,
    capacity: usize,
    secret: Secret,
    saw_wrong_secret: bool,
}

struct Caller {
    connection: Connection,
    greetings: Option<Greetings>,
}

enum Progress {
    Waiting(Caller),
    Proved(Arrival),
    Stranger,
}

impl Lobby {
    pub(crate) fn open(job: &Job, root: &str) -> Result<Self, Error> {
        let addresses = socket::resolve(root)
            .map_err(|cause| Error::Listen { root: root.to_owned(), cause: cause.to_string() })?;
        Ok(Self {
            listeners: socket::listen(root, &addresses)?,
            callers: VecDeque::new(),
            capacity: job.size + SPARE_PLACES,
            secret: job.secret.clone(),
            saw_wrong_secret: false,
        })
    }

    pub(crate) fn saw_wrong_secret(&self) -> bool {
        self.saw_wrong_secret
    }

    /// What to wait for: the callers, then the listeners.
    pub(crate) fn sockets(&self) -> impl Iterator<Item = PollFd<'_>> {
        let callers = self.callers.iter().map(|caller| caller.connection.readable());
        callers.chain(self.listeners.iter().map(|listener| PollFd::new(listener, PollFlags::IN)))
    }

    /// Serves the sockets whose indexes in [`Self::sockets`] are in `ready`, which ascends.
    pub(crate) fn serve(&mut self, ready: &[usize]) -> Result<Vec<Arrival>, Error> {
        let first_listener = self.callers.len();
        let mut arrivals = Vec::new();
        for (at, caller) in std::mem::take(&mut self.callers).into_iter().enumerate() {
            if ready.binary_search(&at).is_err() {
                self.callers.push_back(caller);
                continue;
            }
            let progress = match caller.greetings {
                None => self.greet(caller.connection, handshake::greeting(VERSION)?),
                Some(greetings) => self.judge(caller.connection, greetings),
            };
            match progress {
                Ok(Progress::Waiting(caller)) => self.callers.push_back(caller),
                Ok(Progress::Proved(arrival)) => arrivals.push(arrival),
                Ok(Progress::Stranger) | Err(_) => {}
            }
        }
        for listener in ready.iter().filter_map(|at| at.checked_sub(first_listener)) {
            // These may be the last ranks, and then a lack of descriptors no longer matters.
            if arrivals.is_empty() {
                self.accept(listener)?;
            }
        }
        Ok(arrivals)
    }

    fn accept(&mut self, listener: usize) -> Result<(), Error> {
        for accepted in 0..ACCEPTS_PER_TURN {
            match self.listeners[listener].accept().and_then(|(socket, _)| Connection::new(socket))
            {
                Ok(connection) => {
                    if self.callers.len() == self.capacity {
                        self.callers.pop_front();
                    }
                    self.callers.push_back(Caller { connection, greetings: None });
                }
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => break,
                // `accept` says this even when nobody waits, so only the first one counts.
                Err(cause) if is_exhaustion(&cause) => {
                    if accepted == 0 && self.callers.pop_front().is_none() {
                        return Err(Error::system("accept a rank's connection", cause));
                    }
                    break;
                }
                // The caller hung up, or a signal came.
                Err(_) => {}
            }
        }
        Ok(())
    }

    fn greet(&self, mut connection: Connection, root: Vec<u8>) -> io::Result<Progress> {
        let greetings = match connection.take(GREETING_BYTES)? {
            None => None,
            Some(rank) if rank.starts_with(MAGIC) => {
                connection.send_short(&root)?;
                Some(Greetings { rank, root })
            }
            Some(_) => return Ok(Progress::Stranger),
        };
        Ok(Progress::Waiting(Caller { connection, greetings }))
    }

    fn judge(&mut self, mut connection: Connection, greetings: Greetings) -> io::Result<Progress> {
        let Some(claim) = connection.take(CLAIM_BYTES)? else {
            return Ok(Progress::Waiting(Caller { connection, greetings: Some(greetings) }));
        };
        let Some(verdict) = greetings.verdict(&self.secret, &claim) else {
            self.saw_wrong_secret = true;
            connection.send_short(&REFUSAL)?;
            return Ok(Progress::Stranger);
        };
        connection.send_short(&verdict)?;
        let (rank, size) = handshake::place(&claim);
        let version = handshake::version(&greetings.rank);
        Ok(Progress::Proved(Arrival { connection, rank, size, version }))
    }
}

fn is_exhaustion(cause: &io::Error) -> bool {
    let errno = Errno::from_io_error(cause);
    matches!(errno, Some(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM))
}
