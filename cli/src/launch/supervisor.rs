//! The ranks' parent: watches them, passes on signals, and decides when the job is over.

use std::fs::File;
use std::io::{PipeReader, Read};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::unistd::{Pid, setpgid};

use super::blame::{Blame, Ending};
use super::ranks::Ranks;
use super::signals::{Relay, Signals};
use super::{Error, Launch, failed_to, processes};
use crate::output::report;

/// After a rank fails, how long the others have to report their own errors, and then again to
/// obey SIGTERM.
const FAILURE_GRACE: Duration = Duration::from_secs(1);

/// How long ranks have to end after the user's signal.
const SIGNAL_GRACE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
enum Stage {
    Running,
    TerminateAt(Instant),
    KillAt(Instant),
}

struct Supervisor {
    ranks: Ranks,
    stage: Stage,
    blame: Option<Blame>,
    has_reported: bool,
    keep_going: bool,
    /// Of a job that keeps going: how its first failed rank ended, and whether any has succeeded since
    /// the last did.
    first_failure: Option<Ending>,
    has_survivor: bool,
}

/// Starts the ranks and gives the job's exit status. The caller then kills whatever is left.
pub(super) fn supervise(
    job: &Launch,
    signals: &Signals,
    mut launcher: PipeReader,
) -> Result<u8, Error> {
    processes::adopt_orphans()?;
    // On a terminal, ranks stay in the launcher's process group, so that they can read it and
    // Ctrl-Z stops them. Elsewhere they leave, or a signal to that group would reach them twice.
    if File::open("/dev/tty").is_err() {
        setpgid(Pid::from_raw(0), Pid::from_raw(0)).map_err(failed_to("make a process group"))?;
    }
    let ranks = Ranks::start(job, signals.original_mask)?;
    let mut supervisor = Supervisor {
        ranks,
        stage: Stage::Running,
        blame: None,
        has_reported: false,
        keep_going: job.keep_going,
        first_failure: None,
        has_survivor: false,
    };

    while !supervisor.ranks.is_empty() {
        let [has_relay, has_signal] = supervisor.wait(&launcher, signals)?;
        if has_relay {
            let mut message = [0; 2];
            match launcher.read_exact(&mut message).ok().and_then(|()| Relay::decode(message)) {
                Some(relay) => supervisor.forward(relay),
                // The launcher was killed.
                None => return Ok(1),
            }
        }
        if has_signal {
            // Any other signal went to the launcher too, which relays it.
            let received = signals.next()?;
            if received.ssi_signo == libc::SIGCHLD as u32 {
                supervisor.reap(Pid::from_raw(received.ssi_pid.cast_signed()));
            }
        }
        match supervisor.stage {
            Stage::TerminateAt(time) if time <= Instant::now() => {
                supervisor.ranks.terminate();
                supervisor.stage = Stage::KillAt(Instant::now() + FAILURE_GRACE);
            }
            Stage::KillAt(time) if time <= Instant::now() && !supervisor.ranks.is_empty() => {
                supervisor.report_blame();
                report("killing the ranks that did not end when asked");
                return Ok(supervisor.exit_code().unwrap_or(128 + libc::SIGKILL as u8));
            }
            _ => {}
        }
    }
    Ok(supervisor.exit_code().unwrap_or(0))
}

impl Supervisor {
    /// Sleeps until there is something to read or the stage ends. Says which can be read.
    fn wait(&self, launcher: &PipeReader, signals: &Signals) -> Result<[bool; 2], Error> {
        let timeout = match self.stage {
            Stage::Running => None,
            Stage::TerminateAt(time) | Stage::KillAt(time) => {
                Some(time.saturating_duration_since(Instant::now()).into())
            }
        };
        let mut sources = [launcher.as_fd(), signals.as_fd()]
            .map(|source| PollFd::new(source, PollFlags::POLLIN));
        match ppoll(&mut sources, timeout, None) {
            Ok(_) | Err(Errno::EINTR) => Ok(sources.map(|source| source.any() == Some(true))),
            Err(cause) => Err(failed_to("wait for the ranks")(cause)),
        }
    }

    fn forward(&mut self, relay: Relay) {
        self.ranks.signal(relay);
        if relay.ends_job() && !matches!(self.stage, Stage::KillAt(_)) {
            self.stage = Stage::KillAt(Instant::now() + SIGNAL_GRACE);
        }
    }

    /// One SIGCHLD can stand for many children. It names the `first` of them to end, whereas
    /// `waitpid` gives them in the order that they started.
    fn reap(&mut self, first: Pid) {
        let rest = std::iter::from_fn(|| processes::reap(None));
        for (process, status) in processes::reap(Some(first)).into_iter().chain(rest) {
            let Some(rank) = self.ranks.remove(process) else { continue };
            match &mut self.blame {
                Some(blame) => blame.consider(rank, Ending(status)),
                None if status.success() => self.has_survivor = true,
                None if self.keep_going && matches!(self.stage, Stage::Running) => {
                    report(format_args!("rank {rank} {}", Ending(status)));
                    self.first_failure.get_or_insert(Ending(status));
                    self.has_survivor = false;
                }
                None => {
                    self.blame = Some(Blame::new(rank, Ending(status), self.ranks.exiting()));
                    if matches!(self.stage, Stage::Running) {
                        self.stage = Stage::TerminateAt(Instant::now() + FAILURE_GRACE);
                    }
                }
            }
        }
        if self.blame.as_ref().is_some_and(Blame::is_settled) {
            self.report_blame();
        }
    }

    fn report_blame(&mut self) {
        if let Some(blame) = &self.blame
            && !std::mem::replace(&mut self.has_reported, true)
        {
            report(blame);
        }
    }

    fn exit_code(&self) -> Option<u8> {
        let unsurvived = self.first_failure.filter(|_| !self.has_survivor).map(Ending::exit_code);
        self.blame.as_ref().map(Blame::exit_code).or(unsurvived)
    }
}
