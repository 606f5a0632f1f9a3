//! PMIx, which Open MPI's `mpirun` and `srun --mpi=pmix` serve.

use std::ffi::CString;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use super::by_name::RootHost;
use super::pmix_library::{Calls, Session, WILDCARD};
use super::variables::Variables;
use super::{Place, Round, Way, mpi, reach_of, slurm};
use crate::deadline::Deadline;
use crate::job::ROOT;
use crate::{Error, JobId, MAX_RANKS, Reach};

/// For calling the roll after a timeout.
const GRACE: Duration = Duration::from_secs(2);

/// A session that keeps PMIx from closing, and the id of the process that has opened it.
static HELD: Mutex<Option<(Session, u32)>> = Mutex::new(None);

pub(super) fn find(variables: &Variables, timeout: Duration) -> Result<Option<Place>, Error> {
    if !variables.has("PMIX_RANK") {
        return Ok(None);
    }
    let namespace = variables.name("PMIX_NAMESPACE")?;
    // Open MPI 5 cannot start while a session is open, and PMIx's servers lose data or count ranks
    // wrongly once one has closed. So where MPI may come later, PMIx is left to it.
    let mpi_may_follow = mpi::may_be_used() && !mpi::is_running();
    let described = if namespace.starts_with("slurm.pmix.") {
        match slurm::find(variables, timeout)? {
            Some(place) if !mpi_may_follow => Some(place),
            _ => return Ok(None),
        }
    } else {
        of_open_mpi(variables, &namespace)?
    };
    if mpi_may_follow && variables.has("PRTE_LAUNCHED") {
        match described {
            Some(Place { way: Way::ByName(_), .. }) => return Ok(described),
            // A note needs a shared home, which is too much to ask of every Python program.
            Some(place) if mpi::is_loaded() => {
                return Ok(Some(Place { way: Way::ByName(RootHost::Noted), ..place }));
            }
            _ => {}
        }
    }
    if described.as_ref().is_some_and(|place| place.size == 1 || variables.has(ROOT)) {
        return Ok(described);
    }
    let calls = match (Calls::load(&variables.name("OMPI_LIBDIR_LOC")?), &described) {
        (Ok(calls), _) => calls,
        // Slurm may keep its copy out of sight, and Open MPI 4 may have one built into a plugin.
        (Err(_), Some(Place { way: Way::ByName(_), .. })) => return Ok(described),
        (Err(cause), _) => {
            return Err(failed(format!(
                "{cause}; put its folder in LD_LIBRARY_PATH or, under Open MPI, name rank 0's host \
                 and a free port in WEFTLINK_ROOT"
            )));
        }
    };
    if !mpi::is_running() {
        hold_until_exit(calls, timeout)?;
    }
    match described {
        Some(place) => Ok(Some(Place { way: Way::Pmix(place.way.reach()), ..place })),
        None => ask(calls, namespace, timeout).map(Some),
    }
}

fn hold_until_exit(calls: Calls, timeout: Duration) -> Result<(), Error> {
    let mut held = HELD.lock().unwrap_or_else(PoisonError::into_inner);
    if held.is_none() {
        *held = Some((within(timeout, move || calls.connect())?, std::process::id()));
        // SAFETY: the handler may run at any time.
        unsafe { libc::atexit(leave_at_exit) };
    }
    Ok(())
}

/// `mpirun` fails a job whose rank exits with a session open. PMIx bounds the wait itself.
extern "C" fn leave_at_exit() {
    if let Ok(mut held) = HELD.try_lock() {
        held.take_if(|(_, process)| *process == std::process::id());
    }
}

/// As far as Open MPI's variables tell. They do not name rank 0's host.
fn of_open_mpi(variables: &Variables, namespace: &str) -> Result<Option<Place>, Error> {
    if !variables.has("OMPI_COMM_WORLD_SIZE") {
        return Ok(None);
    }
    let (rank, size) = variables.rank_and_size("PMIX_RANK", "OMPI_COMM_WORLD_SIZE")?;
    // Open MPI 4 has few namespaces, but gives each job this random number.
    let number = variables.name("OMPI_MCA_orte_precondition_transports")?;
    let is_one_host = variables.counts_all("OMPI_COMM_WORLD_LOCAL_SIZE", size)?;
    let way = if is_one_host { Way::ByName(RootHost::This) } else { Way::Pmix(Reach::AnyHost) };
    Ok(Some(Place { rank, size, name: format!("pmix {namespace} {number}"), way }))
}

fn ask(calls: Calls, namespace: String, timeout: Duration) -> Result<Place, Error> {
    let (rank, size, here) = within(timeout, move || {
        let session = calls.connect()?;
        let count = |key| session.number(WILDCARD, key);
        Ok((session.rank(), count(c"pmix.job.size")?, count(c"pmix.local.size").ok()))
    })?;
    if rank >= size || size > MAX_RANKS {
        return Err(Error::NoSuchRank { rank, size });
    }
    let way = Way::Pmix(reach_of(here == Some(size)));
    Ok(Place { rank, size, name: format!("pmix {namespace}"), way })
}

/// Gives every rank the id that rank 0 passes.
pub(super) fn broadcast(round: &Round, id: [u8; JobId::BYTES]) -> Result<Vec<u8>, Error> {
    let calls = Calls::load("").map_err(|cause| failed(cause.to_string()))?;
    let key = CString::new(round.key.clone()).expect("a key has no NUL");
    // The others publish a byte, which shows that they have come.
    let (length, roll) = (if round.rank == 0 { id.len() } else { 1 }, key.clone());
    let (sender, waiting) = mpsc::channel();
    let outcome = within(round.timeout, move || {
        let session = Arc::new(calls.connect()?);
        session.publish(&key, &id[..length])?;
        let _ = sender.send(Arc::downgrade(&session));
        session.fence()?;
        session.bytes(0, &key, JobId::BYTES)
    });
    outcome.map_err(|error| {
        let session = waiting.try_recv().ok().and_then(|session| session.upgrade());
        match session.and_then(|session| first_absent(session, roll, round.size)) {
            Some(rank) => Error::timeout(round.timeout, [rank].into_iter(), false),
            None => error,
        }
    })
}

/// The fence does not tell who is missing, but asking for that rank's value blocks or fails.
fn first_absent(session: Arc<Session>, key: CString, size: usize) -> Option<usize> {
    let has_come = move |rank| session.bytes(rank, &key, JobId::BYTES).is_ok();
    let answers = in_background((0..size as u32).map(has_come)).ok()?;
    let grace = Deadline::after(GRACE);
    let mut ranks = (0..size).take_while(|_| !grace.has_passed());
    ranks.find(|_| answers.recv_timeout(GRACE / 2) != Ok(true))
}

/// PMIx's calls can block for ever, and not every launcher honours their timeout. So they are made
/// on a thread that can be left behind.
fn within<T: Send + 'static>(
    timeout: Duration,
    calls: impl FnOnce() -> Result<T, String> + Send + 'static,
) -> Result<T, Error> {
    let outcome = in_background(std::iter::once_with(calls))?.recv_timeout(timeout);
    outcome
        .map_err(|_| Error::LauncherTimeout { launcher: "PMIx", after: timeout })?
        .map_err(failed)
}

fn in_background<T: Send + 'static>(
    mut work: impl Iterator<Item = T> + Send + 'static,
) -> Result<Receiver<T>, Error> {
    let (sender, receiver) = mpsc::channel();
    let thread = std::thread::Builder::new().name("weftlink-pmix".to_owned());
    (thread.spawn(move || work.all(|item| sender.send(item).is_ok())))
        .map_err(|cause| Error::system("start a thread for PMIx", cause))?;
    Ok(receiver)
}

fn failed(cause: String) -> Error {
    Error::Launcher { launcher: "PMIx", cause }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_that_never_returns_is_left_behind() {
        let (_silent, launcher) = mpsc::channel::<()>();
        let after = Duration::from_millis(20);
        let outcome = within(after, move || launcher.recv().map_err(|error| error.to_string()));
        assert_eq!(outcome, Err(Error::LauncherTimeout { launcher: "PMIx", after }));
    }
}
