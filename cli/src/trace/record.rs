//! Runs a command inside a recording session.

use std::ffi::OsString;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitCode};

use nix::sys::signal::Signal::{self, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, kill, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;
use weftlink_tracing::SESSION_VARIABLE;
use weftlink_tracing::events::EVENTS;
use weftlink_transport::settings::parse_bytes;

use super::session::{Daemon, Plan, Session};
use super::{Error, Result, cannot, report};
use crate::output::{count_of, report as say};

#[derive(clap::Args)]
pub(super) struct Record {
    /// The folder for the trace, which must be new or empty
    #[arg(short, long, value_name = "DIR", required = true)]
    output: Option<PathBuf>,

    /// Record only the events that start with one of these, such as `collective,error`
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = parse_prefix)]
    events: Vec<String>,

    /// The memory for each CPU's events that have not yet been written
    #[arg(long, value_name = "SIZE", default_value = "8M", value_parser = parse_buffer)]
    buffer: usize,

    /// When that is full, make the program wait instead of losing events
    #[arg(long)]
    lossless: bool,

    /// The program and its arguments
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn parse_prefix(text: &str) -> Result<String, String> {
    let text = text.trim().to_ascii_lowercase().replace('-', "_");
    let prefix = text.trim_start_matches("weftlink:").trim_end_matches('*');
    if EVENTS.iter().any(|event| event.name.starts_with(prefix)) {
        return Ok(prefix.to_owned());
    }
    let names: Vec<_> = EVENTS.iter().map(|event| event.name).collect();
    Err(format!("no event starts with that; the events are {}", names.join(", ")))
}

fn parse_buffer(text: &str) -> Result<usize, &'static str> {
    let bytes = parse_bytes(text).filter(|bytes| (32 << 10..=1 << 30).contains(bytes));
    bytes.map(usize::next_power_of_two).ok_or("it must be a size from 32k to 1G")
}

impl Record {
    pub(super) fn execute(self) -> Result<ExitCode> {
        let signals = Signals::block()
            .map_err(|cause| Error::System { action: "watch for signals", cause: cause.into() })?;
        let folder = Folder::claim(self.output.as_deref().expect("clap requires it"))?;
        let daemon = Daemon::find_or_start()?;
        let Self { events, buffer, lossless, command: words, .. } = &self;
        let plan = Plan { folder: &folder.path, events, buffer: *buffer, lossless: *lossless };
        let session = Session::start(&daemon, &plan)?;

        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).env(SESSION_VARIABLE, session.number().to_string());
        if *lossless {
            command.env("LTTNG_UST_ALLOW_BLOCKING", "1");
        }
        let status = match signals.spawn(&mut command) {
            Ok(child) => signals.wait_for(child),
            Err(cause) => {
                say(format_args!("cannot start {:?}: {cause}", words[0]));
                return Ok(if cause.kind() == ErrorKind::NotFound { 127 } else { 126 }.into());
            }
        };

        let path = folder.keep();
        let lost = session.finish()?;
        if !report::holds_events(&path) {
            say(format_args!(
                "{path:?} holds no events: the program has to be built with Weftlink's feature \
                 `lttng`, find liblttng-ust, and inherit {SESSION_VARIABLE}"
            ));
        } else if lost == 0 {
            say(format_args!("the trace is in {path:?}, and no events were lost"));
        } else {
            say(format_args!(
                "the trace is in {path:?}, but lost {}; use --lossless, a larger --buffer or \
                 fewer --events",
                count_of(lost, "event")
            ));
        }
        let status = status.map_err(|cause| Error::System { action: "wait for it", cause })?;
        Ok(status.into())
    }
}

/// The trace's folder. Unless it is kept, it goes back to what it was.
struct Folder {
    path: PathBuf,
    /// What to remove.
    made: Option<PathBuf>,
}

impl Folder {
    fn claim(path: &Path) -> Result<Self> {
        let path = std::path::absolute(path).map_err(cannot("use the folder", path))?;
        let existed = path.exists();
        if existed && fs::read_dir(&path).map_or(true, |mut entries| entries.next().is_some()) {
            return Err(Error::Occupied(path));
        }
        fs::create_dir_all(&path).map_err(cannot("make the folder", &path))?;
        // LTTng writes there. Of two commands that start at once, only one can make it.
        let inner = path.join("ust");
        match fs::create_dir(&inner) {
            Ok(()) => Ok(Self { made: Some(if existed { inner } else { path.clone() }), path }),
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => Err(Error::Occupied(path)),
            Err(cause) => Err(cannot("write in", &path)(cause)),
        }
    }

    fn keep(mut self) -> PathBuf {
        self.made = None;
        self.path.clone()
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        if let Some(made) = &self.made {
            let _ = fs::remove_dir_all(made);
        }
    }
}

/// The signals that would end this process before it had torn its session down.
struct Signals {
    queue: SignalFd,
    original_mask: SigSet,
}

impl Signals {
    fn block() -> nix::Result<Self> {
        // If it was left ignored, no child's status could be had.
        // SAFETY: installs no handler.
        unsafe { signal(SIGCHLD, SigHandler::SigDfl) }?;
        let all = SigSet::from_iter([SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2]);
        let original_mask = all.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        Ok(Self { queue: SignalFd::with_flags(&all, SfdFlags::SFD_CLOEXEC)?, original_mask })
    }

    fn spawn(&self, command: &mut Command) -> io::Result<Child> {
        let mask = self.original_mask;
        // SAFETY: only a system call runs between fork and exec.
        unsafe { command.pre_exec(move || Ok(mask.thread_set_mask()?)) }.spawn()
    }

    /// Passes signals on until the child ends, and gives its status as a shell would.
    fn wait_for(&self, mut child: Child) -> io::Result<u8> {
        // What came while the session was being set up has not reached the child.
        let mut early = pending();
        loop {
            if let Some(status) = child.try_wait()? {
                return Ok(status.signal().map_or(status.code().unwrap_or(1), |n| 128 + n) as u8);
            }
            let Ok(Some(received)) = self.queue.read_signal() else { continue };
            let signal = Signal::try_from(received.ssi_signo.cast_signed())?;
            // A terminal's keys signal the whole process group.
            let has_it = received.ssi_code == libc::SI_KERNEL && signal != SIGHUP;
            if signal != SIGCHLD && (!has_it || early.contains(signal)) {
                kill(Pid::from_raw(child.id().cast_signed()), signal)?;
            }
            early.remove(signal);
        }
    }
}

fn pending() -> SigSet {
    let mut set = *SigSet::empty().as_ref();
    // SAFETY: the call fills in a set that is already valid.
    unsafe {
        libc::sigpending(&mut set);
        SigSet::from_sigset_t_unchecked(set)
    }
}
