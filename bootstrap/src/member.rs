//! Start-up on every rank but the root.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use crate::connection::Connection;
use crate::deadline::Deadline;
use crate::handshake::{self, GREETING_BYTES, Greetings, MAGIC, VERDICT_BYTES, VERSION};
use crate::wire::{self, Frame};
use crate::{Error, Job, socket};

const SHORTEST_PAUSE: Duration = Duration::from_micros(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// Long enough for a lost SYN to be sent again; an address that leads nowhere then gives way to
/// the root's next.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// How long past its timeout a rank waits for the root to say who is missing.
const GRACE: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub(crate) struct Member {
    connection: Connection,
    size: usize,
    pub(crate) deadline: Deadline,
    /// Set once the deadline has passed and the root has been told.
    grace: Option<Deadline>,
}

/// Why one call to the root failed.
enum Setback {
    /// The root may not be up yet, or may have dropped us to make room.
    Passing(io::Error),
    Final(Error),
}

impl From<io::Error> for Setback {
    fn from(cause: io::Error) -> Self {
        Self::Passing(cause)
    }
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl Member {
    /// Returns once every rank has joined.
    pub(crate) fn join(job: &Job, root: &str, deadline: Deadline) -> Result<Self, Error> {
        let connection = call_until_answered(job, root, deadline)?;
        let mut member = Self { connection, size: job.size, deadline, grace: None };
        match member.receive()? {
            Frame::Welcome => Ok(member),
            _ => Err(Error::Protocol { rank: 0 }),
        }
    }

    pub(crate) fn local_ip(&self) -> IpAddr {
        self.connection.local_ip()
    }

    pub(crate) fn allgather(&mut self, mine: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        self.send(&wire::encode_share(mine))?;
        (0..self.size)
            .map(|_| match self.receive()? {
                Frame::Share(share) => Ok(share),
                _ => Err(Error::Protocol { rank: 0 }),
            })
            .collect()
    }

    fn send(&self, mut bytes: &[u8]) -> Result<(), Error> {
        // If the root has gone, the next receive finds out why.
        while let Ok(sent) = self.connection.send_some(bytes) {
            bytes = &bytes[sent..];
            if bytes.is_empty() {
                break;
            }
            if self.deadline.has_passed() {
                return Err(self.root_is_silent());
            }
            self.deadline.wait([self.connection.writable()])?;
        }
        Ok(())
    }

    fn receive(&mut self) -> Result<Frame, Error> {
        loop {
            match self.connection.take_frame(0)? {
                Some(Frame::Failure(error)) => return Err(error),
                Some(frame) => return Ok(frame),
                None => {}
            }
            match self.grace {
                Some(grace) if grace.has_passed() => return Err(self.root_is_silent()),
                None if self.deadline.has_passed() => {
                    self.send(&Frame::OutOfTime(self.deadline.timeout()).encode())?;
                    self.grace = Some(Deadline::after(GRACE));
                }
                _ => {}
            }
            self.grace.unwrap_or(self.deadline).wait([self.connection.readable()])?;
        }
    }

    fn root_is_silent(&self) -> Error {
        Error::timeout(self.deadline.timeout(), [0].into_iter(), false)
    }
}

fn call_until_answered(job: &Job, root: &str, deadline: Deadline) -> Result<Connection, Error> {
    let mut addresses = Vec::new();
    let mut last_cause = io::Error::from(ErrorKind::TimedOut);
    loop {
        // The root's name may itself appear late, as a Kubernetes pod's does.
        if addresses.is_empty() {
            match socket::resolve(root) {
                Ok(resolved) => addresses = resolved,
                Err(cause) => last_cause = cause,
            }
        }
        for &address in &addresses {
            match call(job, root, address, deadline) {
                Ok(connection) => return Ok(connection),
                Err(Setback::Final(error)) => return Err(error),
                Err(Setback::Passing(cause)) => last_cause = cause,
            }
        }
        // In proportion to the wait so far, so pausing never adds much to a job's start.
        let pause = (deadline.elapsed() / 8).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        std::thread::sleep(pause.min(deadline.remaining()));
        if deadline.has_passed() {
            let (root, after) = (root.to_owned(), deadline.timeout());
            return Err(Error::Unreachable { root, after, cause: last_cause.to_string() });
        }
    }
}

fn call(
    job: &Job,
    root: &str,
    address: SocketAddr,
    deadline: Deadline,
) -> Result<Connection, Setback> {
    let patience = deadline.remaining().clamp(Duration::from_millis(1), CONNECT_TIMEOUT);
    let mut connection = socket::connect(address, patience)?;
    let greeting = handshake::greeting(VERSION)?;
    connection.send_short(&greeting)?;

    if read(&mut connection, MAGIC.len(), deadline)? != MAGIC {
        return Err(Error::ForeignRoot { root: root.to_owned() }.into());
    }
    let rest = read(&mut connection, GREETING_BYTES - MAGIC.len(), deadline)?;
    let greetings = Greetings { rank: greeting, root: [MAGIC, &rest].concat() };
    let claim = greetings.claim(&job.secret, job.rank, job.size);
    connection.send_short(&claim)?;

    let verdict = read(&mut connection, VERDICT_BYTES, deadline)?;
    if !greetings.is_accepted(&job.secret, &claim, &verdict) {
        return Err(Error::WrongSecret { root: root.to_owned() }.into());
    }
    match handshake::version(&greetings.root) {
        VERSION => Ok(connection),
        root_version => {
            Err(Error::VersionMismatch { rank: job.rank, version: VERSION, root_version }.into())
        }
    }
}

fn read(
    connection: &mut Connection,
    length: usize,
    deadline: Deadline,
) -> Result<Vec<u8>, Setback> {
    loop {
        if let Some(bytes) = connection.take(length)? {
            return Ok(bytes);
        }
        if deadline.has_passed() {
            return Err(io::Error::other("it took the connection but did not answer").into());
        }
        deadline.wait([connection.readable()])?;
    }
}
