//! Calling a rank that may be at any of several addresses, until one proves the secret.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use crate::connection::Connection;
use crate::deadline::Deadline;
use crate::handshake::{
    self, GREETING_BYTES, Greetings, MAGIC, NO_TAG, PARENT_TAG, Tag, VERDICT_BYTES, VERSION,
};
use crate::{Contact, Error, Job, socket};

const SHORTEST_PAUSE: Duration = Duration::from_micros(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// How long an address has to itself before the next is tried too.
const HEAD_START: Duration = Duration::from_millis(100);
/// Long enough for a lost SYN to be sent again. The kernel's later pauses grow to a minute.
const REDIAL_AFTER: Duration = Duration::from_secs(4);
/// How long a search goes on after it has met another secret, which may be another job's.
const WRONG_SECRET_PATIENCE: Duration = Duration::from_secs(10);

/// Where to call.
#[derive(Clone)]
pub(crate) enum Callee<'a> {
    /// `host:port`, where nobody else should be.
    Named(&'a str),
    Contact(&'a Contact),
    /// A host, and ports that other jobs and programs may have.
    Among(&'a str, RangeInclusive<u16>),
    /// A rank that is known to listen, and so is called only once.
    Parent(SocketAddr),
}

impl Callee<'_> {
    fn name(&self) -> String {
        match self {
            Self::Named(root) => (*root).to_owned(),
            Self::Contact(contact) => contact.to_string(),
            Self::Among(host, ports) => format!("{host}:{}-{}", ports.start(), ports.end()),
            Self::Parent(address) => address.to_string(),
        }
    }

    fn may_greet_with(&self, tag: Tag) -> bool {
        match self {
            Self::Named(_) | Self::Among(..) => tag != PARENT_TAG,
            Self::Contact(contact) => tag == contact.tag,
            Self::Parent(_) => tag == PARENT_TAG,
        }
    }

    fn addresses(&self) -> io::Result<Vec<SocketAddr>> {
        Ok(match self {
            Self::Named(root) => socket::resolve(root)?,
            Self::Contact(contact) => contact.addresses().collect(),
            Self::Among(host, ports) => {
                let ips = socket::resolve((host.trim_matches(['[', ']']), 0))?;
                let at = |port| ips.iter().map(move |it| SocketAddr::new(it.ip(), port));
                ports.clone().flat_map(at).collect()
            }
            Self::Parent(address) => vec![*address],
        })
    }
}

/// The calls to one address.
struct Line {
    address: SocketAddr,
    call: Option<(Connection, Step)>,
    /// When to dial next, as a time since the first call.
    due: Duration,
    cause: Option<io::Error>,
}

/// What a call waits for.
enum Step {
    Dial,
    Magic(Vec<u8>),
    Greeting(Vec<u8>),
    Verdict(Greetings, Vec<u8>),
}

/// Why one call failed.
enum Setback {
    /// The root may not be up yet, or may have dropped us to make room.
    Passing(io::Error),
    Foreign,
    WrongSecret,
    Final(Error),
}

impl From<io::Error> for Setback {
    fn from(cause: io::Error) -> Self {
        Self::Passing(cause)
    }
}

struct Caller<'a> {
    job: &'a Job,
    callee: &'a Callee<'a>,
    lines: Vec<Line>,
    clock: Deadline,
    /// When a search first met another secret.
    refused_at: Option<Duration>,
}

/// Gives a connection whose ends have both proved the secret, and the address that it goes to.
pub(crate) fn call(
    job: &Job,
    callee: &Callee<'_>,
    deadline: Deadline,
) -> Result<(Connection, SocketAddr), Error> {
    let clock = Deadline::after(deadline.remaining());
    let unreachable =
        |cause| Error::Unreachable { root: callee.name(), after: deadline.timeout(), cause };
    // The root's name may itself appear late, as a Kubernetes pod's does.
    let addresses = loop {
        match callee.addresses() {
            Ok(addresses) => break addresses,
            Err(cause) if clock.has_passed() => return Err(unreachable(cause.to_string())),
            Err(_) => std::thread::sleep(LONGEST_PAUSE.min(clock.remaining())),
        }
    };
    let line =
        |(&address, place)| Line { address, call: None, due: HEAD_START * place, cause: None };
    let lines = addresses.iter().zip(0..).map(line).collect();
    let mut caller = Caller { job, callee, lines, clock, refused_at: None };
    loop {
        if let Some(answer) = caller.take_turn()? {
            return Ok(answer);
        }
        if caller
            .refused_at
            .is_some_and(|at| clock.has_passed() || clock.elapsed() > at + WRONG_SECRET_PATIENCE)
        {
            return Err(Error::WrongSecret { root: callee.name() });
        }
        let has_failed = caller.lines.iter().any(|line| line.cause.is_some());
        if clock.has_passed() || has_failed && matches!(callee, Callee::Parent(_)) {
            return Err(unreachable(caller.explain(&addresses)));
        }
    }
}

impl Caller<'_> {
    fn take_turn(&mut self) -> Result<Option<(Connection, SocketAddr)>, Error> {
        for index in 0..self.lines.len() {
            let line = &mut self.lines[index];
            if line.due <= self.clock.elapsed() {
                if line.call.take().is_some() {
                    line.cause = Some(ErrorKind::TimedOut.into());
                }
                line.due = self.clock.elapsed() + REDIAL_AFTER;
                match socket::dial(line.address) {
                    Ok(connection) => line.call = Some((connection, Step::Dial)),
                    Err(cause) => self.note(index, cause.into())?,
                }
            }
        }
        let busy =
            Vec::from_iter((0..self.lines.len()).filter(|&at| self.lines[at].call.is_some()));
        let sockets = self.lines.iter().flat_map(|line| &line.call).map(|call| match call {
            (connection, Step::Dial) => connection.writable(),
            (connection, _) => connection.readable(),
        });
        let next_due = self.lines.iter().map(|line| line.due).min().unwrap_or(Duration::MAX);
        let wait = self.clock.at_most(next_due.saturating_sub(self.clock.elapsed()));
        for index in wait.wait(sockets)?.into_iter().map(|at| busy[at]) {
            let Some((mut connection, mut step)) = self.lines[index].call.take() else { continue };
            // A root that has yet to accept may take any time.
            self.lines[index].due = Duration::MAX;
            match self.advance(&mut connection, &mut step) {
                Ok(true) => return Ok(Some((connection, self.lines[index].address))),
                Ok(false) => self.lines[index].call = Some((connection, step)),
                Err(setback) => self.note(index, setback)?,
            }
        }
        Ok(None)
    }

    /// Returns whether the handshake is over.
    fn advance(&self, connection: &mut Connection, step: &mut Step) -> Result<bool, Setback> {
        let job = self.job;
        loop {
            *step = match step {
                Step::Dial => {
                    connection.check_dial()?;
                    let greeting = handshake::greeting(VERSION, NO_TAG).map_err(Setback::Final)?;
                    connection.send(&greeting[..]);
                    Step::Magic(greeting)
                }
                Step::Magic(ours) => match connection.take(MAGIC.len())? {
                    None => return Ok(false),
                    Some(magic) if magic == MAGIC => Step::Greeting(std::mem::take(ours)),
                    Some(_) => return Err(Setback::Foreign),
                },
                Step::Greeting(ours) => {
                    let Some(rest) = connection.take(GREETING_BYTES - MAGIC.len())? else {
                        return Ok(false);
                    };
                    let root = [MAGIC, &rest].concat();
                    if !self.callee.may_greet_with(handshake::tag(&root)) {
                        return Err(io::Error::other("another job or rank listens there").into());
                    }
                    let greetings = Greetings { rank: std::mem::take(ours), root };
                    let claim = greetings.claim(&job.secret, job.rank, job.size);
                    connection.send(&claim[..]);
                    Step::Verdict(greetings, claim)
                }
                Step::Verdict(greetings, claim) => {
                    let Some(verdict) = connection.take(VERDICT_BYTES)? else { return Ok(false) };
                    if !greetings.is_accepted(&job.secret, claim, &verdict) {
                        return Err(Setback::WrongSecret);
                    }
                    return match handshake::version(&greetings.root) {
                        VERSION => Ok(true),
                        root_version => Err(Setback::Final(Error::VersionMismatch {
                            rank: job.rank,
                            version: VERSION,
                            root_version,
                        })),
                    };
                }
            };
        }
    }

    /// Plans the next call to an address, unless its setback ends the search.
    fn note(&mut self, index: usize, setback: Setback) -> Result<(), Error> {
        let (now, root) = (self.clock.elapsed(), self.callee.name());
        // In proportion to the wait so far, so pausing never adds much to a job's start.
        let pause = (now / 8).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        let (cause, pause) = match (setback, self.callee) {
            (Setback::Final(error), _) => return Err(error),
            (Setback::Passing(cause), _) => (cause, pause),
            (Setback::Foreign, Callee::Named(_)) => return Err(Error::ForeignRoot { root }),
            (Setback::Foreign, _) => {
                (io::Error::other("another program listens there"), REDIAL_AFTER)
            }
            (Setback::WrongSecret, Callee::Among(..)) => {
                self.refused_at.get_or_insert(now);
                (io::Error::other("another job listens there"), REDIAL_AFTER / 4)
            }
            (Setback::WrongSecret, _) => return Err(Error::WrongSecret { root }),
        };
        let is_first_failure = self.lines[index].cause.replace(cause).is_none();
        self.lines[index].due = now + pause;
        let mut untried =
            self.lines.iter_mut().filter(|it| it.call.is_none() && it.cause.is_none());
        if is_first_failure && let Some(next) = untried.next() {
            next.due = now;
        }
        Ok(())
    }

    /// What became of each address.
    fn explain(&self, addresses: &[SocketAddr]) -> String {
        let mut causes = Vec::new();
        for line in &self.lines {
            let cause = match (&line.call, &line.cause) {
                (None | Some((_, Step::Dial)), Some(cause)) => cause.to_string(),
                (None | Some((_, Step::Dial)), None) => "nothing answers".to_owned(),
                _ => "it took the connection but did not answer".to_owned(),
            };
            if !causes.contains(&cause) {
                causes.push(cause);
            }
        }
        if matches!(self.callee, Callee::Named(it) if socket::is_hidden_by_loopback(it, addresses))
        {
            causes.push("that name is loopback on this host".to_owned());
        }
        causes.join(", or ")
    }
}
