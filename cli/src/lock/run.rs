//! `weftlink lock run`.
//!
//! One thread renews the lease. The other watches the command, and sees to it that this has ended
//! before the lease has, however long a renewal takes.

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getpid, getppid};
use weftlink::lock::{self, Lease, Options};
use weftlink::transport::settings::Settings;
use weftlink::transport::thread::spawn_without_signals;

use super::{DEFAULT_ADDRESS, builder, parse_time};
use crate::backends::parse_backend;
use crate::error::Result;
use crate::launch::processes::{adopt_orphans, kill_descendants, reap};
use crate::launch::signals::{Relay, Signals};
use crate::output::report;

/// `EX_TEMPFAIL`, which few commands give themselves.
const NOT_HELD: u8 = 75;
const LOOK_EVERY_MS: u8 = 10;
const SHORTEST_LEASE: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub(crate) struct Run {
    /// The server, or all the shards in order, separated by commas
    /// [default: WEFTLINK_LOCK_SERVER, or 127.0.0.1:7420]
    #[arg(long, value_name = "HOST:PORT")]
    server: Option<String>,

    /// Share the lock with other readers
    #[arg(short, long)]
    shared: bool,

    /// First come, first served
    #[arg(long)]
    fair: bool,

    /// Do not wait for the lock
    #[arg(short, long, conflicts_with = "timeout")]
    nonblock: bool,

    /// How long to wait for the lock [default: for as long as it takes]
    #[arg(short = 'w', long, value_name = "TIME", value_parser = parse_time)]
    timeout: Option<Duration>,

    /// The lease, which is renewed while the command runs
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = parse_lease)]
    lease: Duration,

    /// Use only this backend, or these, separated by commas [default: WEFTLINK_BACKEND, or all]
    #[arg(long, value_name = "NAME", value_parser = parse_backend)]
    backend: Option<String>,

    /// The lock
    name: String,

    /// The command and its arguments. It finds the fencing token in WEFTLINK_LOCK_TOKEN
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

fn parse_lease(text: &str) -> Result<Duration, &'static str> {
    let lease = parse_time(text)?;
    if lease >= SHORTEST_LEASE {
        Ok(lease)
    } else {
        Err("it must be 200ms or more, to be renewed in time")
    }
}

/// The lease's new end, or why it has not got one.
type Renewal = Result<Instant, lock::Error>;

fn end_of(lease: &Lease) -> Instant {
    Instant::now() + lease.time_left()
}

impl Run {
    pub(super) fn execute(self) -> Result<ExitCode> {
        let settings = Settings::from_env();
        let server = self.server.as_deref().or(settings.text("WEFTLINK_LOCK_SERVER")?);
        let client =
            builder(self.backend.as_deref()).lock_client(server.unwrap_or(DEFAULT_ADDRESS))?;
        let patience = if self.nonblock { Some(Duration::ZERO) } else { self.timeout };
        let mut options =
            Options::new().lease(self.lease).timeout(patience.unwrap_or(Duration::MAX));
        options = if self.shared { options.shared() } else { options };
        options = if self.fair { options.fair() } else { options };
        let taken = client.lock(&self.name, &options).and_then(|mut lease| {
            // Making the connection, or a long wait, may have used much of it up.
            if lease.time_left() < self.lease / 2 {
                lease.renew().map(|()| lease)
            } else {
                Ok(lease)
            }
        });
        let lease = match taken {
            Err(error @ (lock::Error::Call(_) | lock::Error::Refused(_))) => {
                return Err(error.into());
            }
            Err(error) => {
                report(error);
                return Ok(NOT_HELD.into());
            }
            Ok(lease) => lease,
        };

        let signals = Signals::block()?;
        adopt_orphans()?;
        let (end, token, every) = (end_of(&lease), lease.token(), self.lease / 4);
        let ((renewed, renewals), (running, ended)) = (mpsc::channel(), mpsc::channel());
        let renewer =
            spawn_without_signals("renewer", move || renew(lease, every, &renewed, &ended))
                .map_err(|cause| weftlink::transport::Error::system("start a thread", cause))?;
        let code = match self.start(token, &signals) {
            Ok(child) => self.watch(child, &signals, end, &renewals),
            Err(cause) => {
                report(format_args!("cannot start {:?}: {cause}", self.command[0]));
                if cause.kind() == std::io::ErrorKind::NotFound { 127 } else { 126 }
            }
        };
        drop(running);
        let _ = renewer.join();
        Ok(code.into())
    }

    fn start(&self, token: u64, signals: &Signals) -> std::io::Result<Pid> {
        let (mut command, parent, mask) =
            (Command::new(&self.command[0]), getpid(), signals.original_mask);
        command.args(&self.command[1..]).env("WEFTLINK_LOCK_TOKEN", token.to_string());
        let prepare = move || {
            set_pdeathsig(Signal::SIGKILL)?;
            mask.thread_set_mask()?;
            if getppid() == parent { Ok(()) } else { Err(nix::Error::ESRCH.into()) }
        };
        // SAFETY: `prepare` makes only system calls, which is sound between fork and exec.
        unsafe { command.pre_exec(prepare) }
            .spawn()
            .map(|child| Pid::from_raw(child.id().cast_signed()))
    }

    /// Gives the exit status.
    fn watch(
        &self,
        child: Pid,
        signals: &Signals,
        mut end: Instant,
        renewals: &Receiver<Renewal>,
    ) -> u8 {
        let (mut failure, mut is_lost) = (None, false);
        loop {
            for renewal in renewals.try_iter().filter(|_| !is_lost) {
                failure = renewal.map(|later| end = later).err();
            }
            let left = end.saturating_duration_since(Instant::now());
            if !is_lost
                && (left < self.lease / 3 || matches!(failure, Some(lock::Error::NotHeld { .. })))
            {
                let cause =
                    failure.take().map_or("the server is silent".into(), |it| it.to_string());
                report(format_args!(
                    "the lock {:?} is being lost, so the command is ended: {cause}",
                    self.name
                ));
                is_lost = true;
                let _ = kill(child, Signal::SIGTERM);
            }
            let ended = std::iter::from_fn(|| reap(None)).find(|(process, _)| *process == child);
            if is_lost && (ended.is_some() || left < self.lease / 10) {
                kill_descendants();
                return NOT_HELD;
            } else if let Some((_, status)) = ended {
                return status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1)
                    as u8;
            }
            if poll(&mut [PollFd::new(signals.as_fd(), PollFlags::POLLIN)], LOOK_EVERY_MS) == Ok(1)
                && let Some(relay) = signals.next().ok().as_ref().and_then(Relay::of)
                && !relay.reached_group
            {
                let _ = kill(child, relay.signal);
            }
        }
    }
}

/// Renews the lease until the command has ended, and then releases it.
fn renew(mut lease: Lease, every: Duration, renewed: &Sender<Renewal>, ended: &Receiver<()>) {
    let mut pause = every.min(lease.time_left() / 4);
    while ended.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
        let renewal = lease.renew().map(|()| end_of(&lease));
        pause = if renewal.is_ok() { every } else { every / 8 };
        let _ = renewed.send(renewal);
    }
    if lease.is_valid() {
        // Otherwise it runs out.
        let _ = lease.release();
    }
}
