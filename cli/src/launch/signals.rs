//! Receives signals as data, and decides what each means for the ranks.

use std::os::fd::{AsFd, BorrowedFd};

use nix::errno::Errno;
use nix::sys::signal::Signal::{self, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd, siginfo};
use nix::unistd::{getpid, getsid};

use super::{Error, failed_to};

const FORWARDED: [Signal; 6] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2];

/// SIGCHLD and the forwarded signals. After a fork, each process reads its own.
pub(crate) struct Signals {
    queue: SignalFd,
    /// The mask that the launcher was started with, for the ranks to inherit.
    pub(crate) original_mask: SigSet,
}

impl Signals {
    pub(crate) fn block() -> Result<Self, Error> {
        let block = || -> nix::Result<Self> {
            // If it was left ignored, the kernel would discard the ranks' exit statuses.
            // SAFETY: installs no handler.
            unsafe { signal(SIGCHLD, SigHandler::SigDfl) }?;
            let watched: SigSet = FORWARDED.into_iter().chain([SIGCHLD]).collect();
            let original_mask = watched.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
            Ok(Self {
                queue: SignalFd::with_flags(&watched, SfdFlags::SFD_CLOEXEC)?,
                original_mask,
            })
        };
        block().map_err(failed_to("watch for signals"))
    }

    /// Waits for a signal.
    pub(crate) fn next(&self) -> Result<siginfo, Error> {
        loop {
            match self.queue.read_signal() {
                Ok(Some(received)) => return Ok(received),
                Ok(None) | Err(Errno::EINTR) => {}
                Err(cause) => return Err(failed_to("wait for a signal")(cause)),
            }
        }
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue.as_fd()
    }
}

/// A signal that the launcher received, on its way to the supervisor.
#[derive(Clone, Copy)]
pub(crate) struct Relay {
    pub(crate) signal: Signal,
    /// A terminal sent it to the whole process group, so ranks in the group have it already.
    pub(crate) reached_group: bool,
}

impl Relay {
    /// `None` unless the signal is one to forward.
    pub(crate) fn of(received: &siginfo) -> Option<Self> {
        let signal = FORWARDED.into_iter().find(|&signal| signal as u32 == received.ssi_signo)?;
        // A terminal that hangs up tells only its session's leader.
        let is_for_leader = signal == SIGHUP && getsid(None) == Ok(getpid());
        Some(Self { signal, reached_group: received.ssi_code == libc::SI_KERNEL && !is_for_leader })
    }

    pub(super) fn encode(self) -> [u8; 2] {
        [self.signal as u8, self.reached_group.into()]
    }

    pub(super) fn decode([signal, reached_group]: [u8; 2]) -> Option<Self> {
        Some(Self { signal: i32::from(signal).try_into().ok()?, reached_group: reached_group != 0 })
    }

    /// Whether the job should now end. A signal that we were started ignoring, as under `nohup`,
    /// does not end it.
    pub(super) fn ends_job(self) -> bool {
        !matches!(self.signal, SIGUSR1 | SIGUSR2) && !is_ignored(self.signal)
    }
}

fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}
