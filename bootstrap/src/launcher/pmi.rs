//! PMI-1, which MPICH's `mpiexec` (Hydra) and `srun --mpi=pmi2` serve on an inherited socket.
//!
//! A request and its reply are each a line of `name=value` words. An MPI library may use the same
//! socket before or after us, so its flags are left alone and nothing is left unread.

#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;

use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, recv, send, sockopt};

use super::variables::Variables;
use super::{Place, Round, Way, mpi, reach_of, slurm};
use crate::deadline::Deadline;
use crate::{Error, JobId};

/// PMI's own limit on a line.
const MAX_LINE_BYTES: usize = 1024;
const MAX_STORE_NAME_BYTES: usize = 256;
/// The longest that a rank waits in the barrier before it signs the roll.
const ROLL_DELAY: Duration = Duration::from_secs(10);
/// For calling the roll after a timeout, and for leaving.
const GRACE: Duration = Duration::from_secs(2);

/// Hydra kills the job if a client exits without a word, and hangs up on MPI too once it has had
/// that word. So the client stays until the exit of the process whose id is beside it.
static KEPT: Mutex<Option<(Client, u32)>> = Mutex::new(None);

/// Hydra, which may itself have been started by `srun` with PMIx.
pub(super) fn find_hydra(variables: &Variables, _: Duration) -> Result<Option<Place>, Error> {
    if !variables.has("MPI_LOCALNRANKS") {
        return Ok(None);
    }
    if variables.has("PMI_PORT") {
        return Err(failed("it offers a port that anyone can use; leave out `-pmi-port`"));
    }
    variables.has("PMI_FD").then(|| read(variables)).transpose()
}

pub(super) fn find(variables: &Variables, timeout: Duration) -> Result<Option<Place>, Error> {
    if !variables.has("PMI_FD") {
        return Ok(None);
    }
    let is_slurm = variables.has("PMI_JOBID") && variables.has("SLURM_STEP_NUM_TASKS");
    if !is_slurm || variables.has("MPI_LOCALNRANKS") {
        return read(variables).map(Some);
    }
    match slurm::find(variables, timeout)? {
        // Slurm answers only a task's first greeting, and MPI cannot do without that.
        Some(Place { way: Way::ByName(root), rank, size, name }) if !mpi::may_be_used() => {
            Ok(Some(Place {
                rank,
                size,
                name,
                way: Way::SlurmPmi { socket: socket(variables)?, root },
            }))
        }
        _ => Ok(None),
    }
}

fn read(variables: &Variables) -> Result<Place, Error> {
    let (rank, size) = variables.rank_and_size("PMI_RANK", "PMI_SIZE")?;
    let reach = reach_of(variables.counts_all("MPI_LOCALNRANKS", size)?);
    let way = Way::Pmi { socket: socket(variables)?, reach };
    Ok(Place { rank, size, name: "pmi".to_owned(), way })
}

fn socket(variables: &Variables) -> Result<RawFd, Error> {
    let parse = |text: &str| text.parse().ok().filter(|&socket| socket >= 0);
    variables.required("PMI_FD", "the number of a file descriptor", parse)
}

/// Gives every rank the id that rank 0 passes.
pub(super) fn broadcast(
    socket: RawFd,
    round: &Round,
    id: [u8; JobId::BYTES],
) -> Result<Vec<u8>, Error> {
    let mut kept = KEPT.lock().unwrap_or_else(PoisonError::into_inner);
    let mut client = match kept.take() {
        Some((client, process)) if process == std::process::id() => client,
        // The descriptor's number may by now be another's.
        _ if mpi::was_finalized() => return Err(failed("MPI_Finalize has closed its socket")),
        _ => Client::greet(socket, round.timeout)?.ok_or_else(|| {
            failed(format_args!(
                "PMI_FD is {socket}, which is not an open socket: an earlier program has used it, \
                 or a wrapper has closed it"
            ))
        })?,
    };
    let id = client.broadcast(round, id)?;
    *kept = Some((client, std::process::id()));
    // SAFETY: the handler may run at any time, and more than once.
    unsafe { libc::atexit(leave_at_exit) };
    Ok(id)
}

extern "C" fn leave_at_exit() {
    if let Ok(mut kept) = KEPT.try_lock()
        && let Some((client, process)) = kept.take()
        && process == std::process::id()
        && !mpi::was_initialized()
    {
        client.leave();
    }
}

pub(super) struct Client {
    socket: OwnedFd,
    deadline: Deadline,
}

/// Why there is no reply.
enum Trouble {
    Closed,
    Late,
    Other(Error),
}

struct Reply(String);

impl Reply {
    fn get(&self, name: &str) -> Option<&str> {
        self.0.split(' ').find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
    }

    fn is(&self, command: &str) -> bool {
        self.get("cmd") == Some(command)
    }
}

impl Client {
    /// `None` if the socket is closed.
    pub(super) fn greet(socket: RawFd, timeout: Duration) -> Result<Option<Self>, Error> {
        // SAFETY: copying a number that is no descriptor merely fails, and the copy is ours alone.
        let socket = match unsafe { libc::fcntl(socket, libc::F_DUPFD_CLOEXEC, 3) } {
            ..0 => return Ok(None),
            // SAFETY: as above.
            copy => unsafe { OwnedFd::from_raw_fd(copy) },
        };
        if sockopt::socket_domain(&socket) != Ok(AddressFamily::UNIX) {
            return Ok(None);
        }
        let client = Self { socket, deadline: Deadline::after(timeout) };
        match client.exchange("init pmi_version=1 pmi_subversion=1", "response_to_init") {
            Ok(_) => Ok(Some(client)),
            Err(Trouble::Closed) => Ok(None),
            Err(trouble) => Err(client.explain(trouble)),
        }
    }

    pub(super) fn broadcast(
        &mut self,
        round: &Round,
        id: [u8; JobId::BYTES],
    ) -> Result<Vec<u8>, Error> {
        self.deadline = Deadline::after(round.timeout);
        self.try_broadcast(round, id).map_err(|trouble| self.explain(trouble))
    }

    /// Its failure changes nothing: the launcher has gone.
    pub(super) fn leave(mut self) {
        self.deadline = Deadline::after(GRACE);
        let _ = self.exchange("finalize", "finalize_ack");
    }

    fn try_broadcast(&mut self, round: &Round, id: [u8; JobId::BYTES]) -> Result<Vec<u8>, Trouble> {
        let reply = self.exchange("get_my_kvsname", "my_kvsname")?;
        let store = (reply.get("kvsname").filter(|name| name.len() <= MAX_STORE_NAME_BYTES))
            .ok_or_else(|| broken("it gave no name for its store"))?;
        let entry = format!("kvsname={store} key={}", round.key);
        if round.rank == 0 {
            self.exchange(&format!("put {entry} value={}", hex::encode(id)), "put_result")?;
        }
        self.barrier(round, &round.name(store).replace(' ', "-"))?;
        let reply = self.exchange(&format!("get {entry}"), "get_result")?;
        (reply.get("value").and_then(|value| hex::decode(value).ok()))
            .ok_or_else(|| broken("it gave back something else than rank 0 had put"))
    }

    /// The barrier does not tell who is missing. So a rank that has waited long signs a roll, kept
    /// by the launcher's name service, and calls it when its time is up.
    fn barrier(&mut self, round: &Round, roll: &str) -> Result<(), Trouble> {
        self.send("barrier_in")?;
        match self.receive(Deadline::after((round.timeout / 4).min(ROLL_DELAY))) {
            Err(Trouble::Late) => {}
            reply => return check(reply?, "barrier_in", "barrier_out").map(drop),
        }
        self.send(&format!("publish_name service={roll}-{} port=here", round.rank))?;
        let mut awaited = vec!["barrier_out", "publish_result"];
        while !awaited.is_empty() {
            let reply = match self.receive(self.deadline) {
                Err(Trouble::Late) => return Err(self.call_roll(round, roll)),
                reply => reply?,
            };
            let index = awaited.iter().position(|command| reply.is(command));
            awaited.remove(index.ok_or_else(|| broken("it answered `barrier_in` wrongly"))?);
        }
        Ok(())
    }

    fn call_roll(&self, round: &Round, roll: &str) -> Trouble {
        let grace = Deadline::after(GRACE);
        let has_signed = |rank: usize| {
            self.send(&format!("lookup_name service={roll}-{rank}")).ok()?;
            let reply = self.receive(grace).ok().filter(|reply| reply.is("lookup_result"))?;
            Some(reply.get("port") == Some("here"))
        };
        // Some launchers have no name service.
        if has_signed(round.rank) != Some(true) {
            return Trouble::Late;
        }
        let answers = (0..round.size).map_while(|rank| Some((rank, has_signed(rank)?)));
        let mut absent = answers.filter_map(|(rank, has)| (!has).then_some(rank)).peekable();
        match absent.peek() {
            Some(_) => Trouble::Other(Error::timeout(round.timeout, absent, false)),
            None => Trouble::Late,
        }
    }

    fn exchange(&self, request: &str, expected: &str) -> Result<Reply, Trouble> {
        self.send(request)?;
        // Only the first word, for the rest may hold the key.
        let command = request.split(' ').next().unwrap_or_default();
        check(self.receive(self.deadline)?, command, expected)
    }

    /// Slurm takes what one read gives it for one request, so a request is sent whole.
    fn send(&self, request: &str) -> Result<(), Trouble> {
        let line = format!("cmd={request}\n");
        match send(&self.socket, line.as_bytes(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
            Ok(sent) if sent == line.len() => Ok(()),
            Ok(_) | Err(Errno::AGAIN) => Err(broken("it does not read its socket")),
            Err(_) => Err(Trouble::Closed),
        }
    }

    fn receive(&self, deadline: Deadline) -> Result<Reply, Trouble> {
        let mut line = Vec::new();
        while line.len() < MAX_LINE_BYTES {
            let mut byte = [0];
            match recv(&self.socket, &mut byte, RecvFlags::DONTWAIT) {
                Ok((1, _)) if byte == *b"\n" => {
                    return Ok(Reply(String::from_utf8_lossy(&line).into_owned()));
                }
                Ok((1, _)) => line.extend(byte),
                Err(Errno::AGAIN | Errno::INTR) => {
                    // Half a line must not be lost to an early deadline.
                    let deadline = if line.is_empty() { deadline } else { self.deadline };
                    if deadline.has_passed() {
                        return Err(Trouble::Late);
                    }
                    let readable = PollFd::new(&self.socket, PollFlags::IN);
                    deadline.wait([readable]).map_err(Trouble::Other)?;
                }
                _ => return Err(Trouble::Closed),
            }
        }
        Err(broken(format_args!("it sent a line of more than {MAX_LINE_BYTES} bytes")))
    }

    fn explain(&self, trouble: Trouble) -> Error {
        match trouble {
            Trouble::Closed => failed("it closed its socket; its own output may say why"),
            Trouble::Late => {
                Error::LauncherTimeout { launcher: "PMI", after: self.deadline.timeout() }
            }
            Trouble::Other(error) => error,
        }
    }
}

fn check(reply: Reply, command: &str, expected: &str) -> Result<Reply, Trouble> {
    match reply.get("rc").map(str::parse::<i32>) {
        None | Some(Ok(0)) if reply.is(expected) => Ok(reply),
        Some(Ok(code)) if code != 0 => {
            Err(broken(format_args!("it refused `{command}` with code {code}")))
        }
        _ => Err(broken(format_args!("it answered `{command}` wrongly"))),
    }
}

fn broken(cause: impl ToString) -> Trouble {
    Trouble::Other(failed(cause))
}

fn failed(cause: impl ToString) -> Error {
    Error::Launcher { launcher: "PMI", cause: cause.to_string() }
}
