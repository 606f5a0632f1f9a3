//! Runs the command, and watches its processes.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use nix::fcntl::OFlag;
use nix::pty::{grantpt, posix_openpt, ptsname_r, unlockpt};
use nix::sys::signal::{SigHandler, Signal, kill};
use nix::unistd::{Pid, setsid};

/// A wait that only a broken test reaches.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) const WEFTLINK: &str = env!("CARGO_BIN_EXE_weftlink");

/// The command, with these arguments separated by spaces. It is in a session of its own, whatever
/// terminal, signals and settings the tests inherited.
pub(crate) fn weftlink(arguments: &str) -> Command {
    let mut command = Command::new(WEFTLINK);
    command.args(arguments.split_whitespace());
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"WEFTLINK_") {
            command.env_remove(name);
        }
    }
    command.env("WEFTLINK_TIMEOUT", PATIENCE.as_secs().to_string());
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    for signal in [Signal::SIGINT, Signal::SIGQUIT, Signal::SIGHUP] {
        set_disposition(&mut command, signal, SigHandler::SigDfl);
    }
    // SAFETY: only a system call runs between fork and exec.
    unsafe { command.pre_exec(|| Ok(setsid().map(drop)?)) };
    command
}

pub(crate) fn run(arguments: &[&str]) -> Command {
    let mut command = weftlink("run");
    command.args(arguments);
    command
}

/// A job whose ranks run `script`, with `$R` as their rank and `$W` as the command.
pub(crate) fn shell(ranks: usize, script: &str) -> Command {
    let script = format!("ulimit -c 0; R=$WEFTLINK_RANK; {script}");
    let mut command = run(&["-n", &ranks.to_string(), "--", "sh", "-c", &script]);
    command.env("W", WEFTLINK);
    command
}

pub(crate) fn ignore(command: &mut Command, signal: Signal) {
    set_disposition(command, signal, SigHandler::SigIgn);
}

fn set_disposition(command: &mut Command, signal: Signal, disposition: SigHandler) {
    // SAFETY: only a system call runs between fork and exec, and it installs no handler.
    unsafe {
        command.pre_exec(move || Ok(nix::sys::signal::signal(signal, disposition).map(drop)?))
    };
}

/// A new terminal: the user's end, and the program's.
pub(crate) fn open_terminal() -> (File, File) {
    // Not `openpty`, whose descriptors would leak into other tests' jobs and prevent a hang-up.
    let keyboard = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC).unwrap();
    grantpt(&keyboard).and_then(|()| unlockpt(&keyboard)).unwrap();
    let mut options = File::options();
    options.read(true).write(true).custom_flags(libc::O_NOCTTY);
    let terminal = options.open(ptsname_r(&keyboard).unwrap()).unwrap();
    (std::os::fd::OwnedFd::from(keyboard).into(), terminal)
}

/// Gives the command a controlling terminal as its stdin, and returns the keyboard's end.
pub(crate) fn attach_terminal(command: &mut Command) -> File {
    let (keyboard, terminal) = open_terminal();
    command.stdin(terminal);
    // SAFETY: only a system call runs between fork and exec, and it takes no pointer.
    unsafe {
        command.pre_exec(|| Ok(nix::Error::result(libc::ioctl(0, libc::TIOCSCTTY, 0)).map(drop)?));
    }
    keyboard
}

/// A launcher that is running. Dropping it kills it.
pub(crate) struct Launcher {
    pub(crate) child: Child,
    lines: Receiver<String>,
}

#[derive(Debug)]
pub(crate) struct Outcome {
    pub(crate) code: Option<i32>,
    /// The lines of stdout that had not been read, sorted.
    pub(crate) lines: Vec<String>,
    pub(crate) stderr: String,
}

impl Launcher {
    pub(crate) fn start(command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        let stdout = BufReader::new(child.stdout.take().unwrap());
        let (sender, lines) = mpsc::channel();
        std::thread::spawn(move || stdout.lines().try_for_each(|line| sender.send(line.unwrap())));
        Self { child, lines }
    }

    pub(crate) fn id(&self) -> Pid {
        Pid::from_raw(self.child.id().cast_signed())
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill(self.id(), signal).unwrap();
    }

    /// The next `count` lines of stdout, sorted.
    pub(crate) fn lines(&self, count: usize) -> Vec<String> {
        let mut lines: Vec<_> =
            (0..count).map(|_| self.lines.recv_timeout(PATIENCE).unwrap()).collect();
        lines.sort();
        lines
    }

    /// The process ids that end the next `count` lines.
    pub(crate) fn ids(&self, count: usize) -> Vec<Pid> {
        let id = |line: &String| Pid::from_raw(line.rsplit(' ').next().unwrap().parse().unwrap());
        self.lines(count).iter().map(id).collect()
    }

    /// Waits until stdout closes, which shows that every process that inherited it has ended.
    pub(crate) fn finish(mut self) -> Outcome {
        let mut lines = Vec::new();
        loop {
            match self.lines.recv_timeout(PATIENCE) {
                Ok(line) => lines.push(line),
                Err(RecvTimeoutError::Disconnected) => break,
                Err(RecvTimeoutError::Timeout) => panic!("a process of the job is still running"),
            }
        }
        lines.sort();
        let mut stderr = String::new();
        self.child.stderr.take().unwrap().read_to_string(&mut stderr).unwrap();
        Outcome { code: self.child.wait().unwrap().code(), lines, stderr }
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub(crate) fn finish(command: &mut Command) -> Outcome {
    Launcher::start(command).finish()
}

/// Waits until `process` is in `state`: `T` for stopped, or `Z` for ended but not reaped.
pub(crate) fn await_state(process: Pid, state: char) {
    let start = Instant::now();
    let stat = || std::fs::read_to_string(format!("/proc/{process}/stat")).unwrap();
    while !stat().contains(&format!(") {state} ")) {
        assert!(start.elapsed() < PATIENCE, "{} never reached state {state}", stat());
        std::thread::sleep(Duration::from_millis(1));
    }
}
