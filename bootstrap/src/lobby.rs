//! A rank's listeners during start-up, and the callers that have yet to prove themselves.
//!
//! Nothing that a caller does before then can fail or hold up the job.

#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use weftlink_transport::{ACCEPTS_AT_ONCE, max_strangers};

use crate::connection::Connection;
use crate::handshake::{
    self, CLAIM_BYTES, GREETING_BYTES, Greetings, MAGIC, REFUSAL, Tag, VERSION,
};
use crate::wire::Frame;
use crate::{Error, Secret};

/// How long a caller may take while the lobby is full, and otherwise. A rank that is dropped calls
/// again.
const CROWDED_PATIENCE: Duration = Duration::from_millis(250);
const PATIENCE: Duration = Duration::from_secs(10);

/// A process that knows the secret.
pub(crate) struct Arrival {
    pub(crate) connection: Connection,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    pub(crate) version: u32,
    /// As in [`Frame::Join`]. A rank of another version has not said.
    pub(crate) address: Option<SocketAddr>,
}

pub(crate) struct Lobby {
    listeners: Vec<TcpListener>,
    /// Oldest first.
    callers: VecDeque<Caller>,
    capacity: usize,
    /// The places that its owner has taken for connections of its own.
    pub(crate) places_taken: usize,
    secret: Secret,
    tag: Tag,
    saw_wrong_secret: bool,
}

struct Caller {
    connection: Connection,
    awaited: Awaited,
    since: Instant,
}

enum Awaited {
    Greeting,
    Claim(Greetings),
    /// A rank may be trying several addresses, and joins by only one.
    Join {
        rank: usize,
        size: usize,
    },
}

enum Progress {
    Waiting(Caller),
    Proved(Arrival),
    Stranger,
}

impl Lobby {
    pub(crate) fn new(listeners: Vec<TcpListener>, secret: &Secret, tag: Tag) -> Self {
        Self {
            listeners,
            callers: VecDeque::new(),
            capacity: max_strangers(),
            places_taken: 0,
            secret: secret.clone(),
            tag,
            saw_wrong_secret: false,
        }
    }

    pub(crate) fn saw_wrong_secret(&self) -> bool {
        self.saw_wrong_secret
    }

    fn is_full(&self) -> bool {
        self.callers.len() + self.places_taken >= self.capacity
    }

    /// What to wait for: the callers, and then the listeners, unless new callers have to queue.
    pub(crate) fn sockets(&self) -> impl Iterator<Item = PollFd<'_>> {
        let callers = self.callers.iter().map(|caller| caller.connection.readable());
        let listeners = if self.is_full() { &[][..] } else { &self.listeners };
        callers.chain(listeners.iter().map(|listener| PollFd::new(listener, PollFlags::IN)))
    }

    /// How long it can go unserved if no socket is ready.
    pub(crate) fn longest_wait(&self) -> Duration {
        let patience = if self.is_full() { CROWDED_PATIENCE } else { PATIENCE };
        let oldest = self.callers.front();
        oldest.map_or(Duration::MAX, |oldest| patience.saturating_sub(oldest.since.elapsed()))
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
            match self.hear(caller) {
                Ok(Progress::Waiting(caller)) => self.callers.push_back(caller),
                Ok(Progress::Proved(arrival)) => arrivals.push(arrival),
                Ok(Progress::Stranger) | Err(_) => {}
            }
        }
        // These may be the last ranks, and then a lack of descriptors no longer matters.
        if arrivals.is_empty() {
            for listener in ready.iter().filter_map(|at| at.checked_sub(first_listener)) {
                self.accept(listener)?;
            }
        }
        while self.longest_wait().is_zero() {
            self.callers.pop_front();
        }
        Ok(arrivals)
    }

    fn accept(&mut self, listener: usize) -> Result<(), Error> {
        for accepted in 0..ACCEPTS_AT_ONCE {
            if self.is_full() {
                break;
            }
            let socket = self.listeners[listener].accept();
            match socket.and_then(|(socket, _)| Connection::new(socket.into())) {
                Ok(connection) => {
                    let (awaited, since) = (Awaited::Greeting, Instant::now());
                    self.callers.push_back(Caller { connection, awaited, since });
                }
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => break,
                // `accept` says this even when nobody waits, so only the first one counts.
                Err(cause) if is_exhaustion(&cause) => {
                    let held = self.callers.len() + self.places_taken;
                    if accepted == 0 && held == 0 {
                        return Err(Error::system("accept a rank's connection", cause));
                    }
                    self.capacity = held;
                    break;
                }
                // The caller hung up, or a signal came.
                Err(_) => {}
            }
        }
        Ok(())
    }

    fn hear(&mut self, mut caller: Caller) -> io::Result<Progress> {
        let connection = &mut caller.connection;
        let arrive = |connection, (rank, size), version, address| {
            Ok(Progress::Proved(Arrival { connection, rank, size, version, address }))
        };
        match caller.awaited {
            Awaited::Greeting => match connection.take(GREETING_BYTES)? {
                Some(rank) if rank.starts_with(MAGIC) => {
                    let root = handshake::greeting(VERSION, self.tag).map_err(io::Error::other)?;
                    connection.send(&root[..]);
                    caller.awaited = Awaited::Claim(Greetings { rank, root });
                }
                Some(_) => return Ok(Progress::Stranger),
                None => {}
            },
            Awaited::Claim(ref greetings) => {
                let Some(claim) = connection.take(CLAIM_BYTES)? else {
                    return Ok(Progress::Waiting(caller));
                };
                let verdict = greetings.verdict(&self.secret, &claim);
                connection.send(verdict.unwrap_or(REFUSAL));
                if verdict.is_none() {
                    self.saw_wrong_secret = true;
                    return Ok(Progress::Stranger);
                }
                let (rank, size) = handshake::place(&claim);
                match handshake::version(&greetings.rank) {
                    VERSION => caller.awaited = Awaited::Join { rank, size },
                    version => return arrive(caller.connection, (rank, size), version, None),
                }
            }
            Awaited::Join { rank, size } => match connection.take_frame(rank) {
                Ok(Some(Frame::Join(address))) => {
                    return arrive(caller.connection, (rank, size), VERSION, Some(address));
                }
                Ok(None) => {}
                _ => return Ok(Progress::Stranger),
            },
        }
        Ok(Progress::Waiting(caller))
    }
}

fn is_exhaustion(cause: &io::Error) -> bool {
    let errno = Errno::from_io_error(cause);
    matches!(errno, Some(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM))
}
