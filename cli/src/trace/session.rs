//! LTTng's session daemon and a session in it, by way of the `lttng` command.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::{Read, Seek};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::{Pid, setsid};
use weftlink_tracing::PROVIDER;

use super::{Error, Result, missing};
use crate::output::report;

const PACKAGE: &str = "lttng-tools";
const CHANNEL: &str = "weftlink";
const SUB_BUFFERS: usize = 8;
/// Stopping a session waits for its buffers to reach the disk.
const PATIENCE: Duration = Duration::from_secs(300);
const POLL_EVERY: Duration = Duration::from_millis(2);

/// One of LTTng's programs, in a session of its own so that Ctrl-C does not cut it short.
struct Tool {
    child: Child,
    output: fs::File,
}

impl Tool {
    fn start(program: &'static str, arguments: &[&OsStr]) -> Result<Self> {
        let no_file = |cause| Error::System { action: "make a temporary file", cause };
        let output = tempfile::tempfile().map_err(no_file)?;
        let copy = || output.try_clone().map_err(no_file);
        let mut command = Command::new(program);
        command.args(arguments).stdin(Stdio::null()).stdout(copy()?).stderr(copy()?);
        // SAFETY: only system calls run between fork and exec.
        unsafe { command.pre_exec(|| Ok(setsid().and(SigSet::empty().thread_set_mask())?)) };
        Ok(Self { child: command.spawn().map_err(missing(program, PACKAGE))?, output })
    }

    /// Whether it succeeded. It is killed if it takes too long.
    fn wait(&mut self) -> bool {
        let began = Instant::now();
        while self.is_running() && began.elapsed() < PATIENCE {
            std::thread::sleep(POLL_EVERY);
        }
        let _ = self.child.kill();
        self.child.wait().is_ok_and(|status| status.success())
    }

    fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    fn said(&mut self) -> String {
        let mut bytes = Vec::new();
        let _ = self.output.rewind().and_then(|()| self.output.read_to_end(&mut bytes));
        String::from_utf8_lossy(&bytes).trim().to_owned()
    }

    fn failure(&mut self, what: String) -> Error {
        let said = Some(self.said()).filter(|said| !said.is_empty());
        Error::Tool { what, said: said.unwrap_or_else(|| "it did not answer".to_owned()) }
    }
}

/// Runs `lttng` with some words that hold no spaces, and then any others. Gives what it printed.
fn lttng(words: &str, others: &[&OsStr]) -> Result<String> {
    let fixed = ["--no-sessiond"].into_iter().chain(words.split(' ')).map(OsStr::new);
    let mut tool = Tool::start("lttng", &Vec::from_iter(fixed.chain(others.iter().copied())))?;
    if tool.wait() { Ok(tool.said()) } else { Err(tool.failure(format!("`lttng {words}`"))) }
}

/// The list of sessions, as XML.
fn sessions() -> Result<String> {
    lttng("--mi xml list", &[])
}

/// A session daemon. If it was started here, it is stopped here.
pub(super) struct Daemon(Option<Tool>);

impl Daemon {
    pub(super) fn find_or_start() -> Result<Self> {
        match sessions() {
            Err(Error::Tool { .. }) => {}
            found => return found.map(|_| Self(None)),
        }
        let mut daemon = Self(Some(Tool::start("lttng-sessiond", &[OsStr::new("--no-kernel")])?));
        let (tool, mut deadline) = (daemon.0.as_mut().expect("it is"), Instant::now() + PATIENCE);
        while sessions().is_err() {
            // One that another command started at the same moment may have won, and be slow.
            if !tool.is_running() {
                deadline = deadline.min(Instant::now() + Duration::from_secs(5));
            }
            if Instant::now() > deadline {
                return Err(tool.failure("starting lttng-sessiond".to_owned()));
            }
            std::thread::sleep(5 * POLL_EVERY);
        }
        Ok(daemon)
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let Some(tool) = &mut self.0 else { return };
        if !tool.is_running() {
            return;
        }
        let id = tool.child.id();
        if sessions().is_ok_and(|list| list.contains("<session>")) {
            return report(format_args!(
                "lttng-sessiond (process {id}) is left running, because another session uses it"
            ));
        }
        let _ = kill(Pid::from_raw(id.cast_signed()), Signal::SIGTERM);
        tool.wait();
    }
}

/// What to record, and how.
pub(super) struct Plan<'a> {
    pub(super) folder: &'a Path,
    /// How the events' names start. With none, it records all.
    pub(super) events: &'a [String],
    pub(super) buffer: usize,
    pub(super) lossless: bool,
}

/// A session that records only the processes that know its number.
pub(super) struct Session<'a> {
    number: u64,
    name: String,
    _daemon: &'a Daemon,
}

impl<'a> Session<'a> {
    pub(super) fn start(daemon: &'a Daemon, plan: &Plan<'_>) -> Result<Self> {
        // LTTng's filters compare signed numbers, and a process outside any session has 0.
        let number = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0) >> 2 | 1;
        let name = format!("weftlink-{number:x}");
        let mut output = OsString::from("--output=");
        output.push(plan.folder);
        keeping_current_session(|| lttng(&format!("create {name}"), &[&output]))?;
        let session = Self { number, name, _daemon: daemon };

        let target = format!("--userspace --session={}", session.name);
        let (size, wait) = (plan.buffer / SUB_BUFFERS, if plan.lossless { "inf" } else { "0" });
        let buffers = format!("--num-subbuf={SUB_BUFFERS} --subbuf-size={size}");
        let channel = format!("{target} {buffers} --blocking-timeout={wait} {CHANNEL}");
        lttng(&format!("enable-channel {channel}"), &[])?;
        let filter = OsString::from(format!("--filter=session == {number}"));
        let mut prefixes = Vec::from_iter(plan.events.iter().map(String::as_str));
        prefixes.sort_unstable();
        prefixes.dedup_by(|longer, shorter| longer.starts_with(*shorter));
        let patterns = format!("{PROVIDER}:{}*", prefixes.join(&format!("*,{PROVIDER}:")));
        lttng(&format!("enable-event {target} --channel={CHANNEL} {patterns}"), &[&filter])?;
        lttng(&format!("start {}", session.name), &[])?;
        Ok(session)
    }

    pub(super) fn number(&self) -> u64 {
        self.number
    }

    /// Writes out what is left, and says how many events were lost.
    pub(super) fn finish(self) -> Result<usize> {
        lttng(&format!("stop {}", self.name), &[])?;
        let listing = lttng(&format!("--mi xml list {}", self.name), &[])?;
        let counts = listing.split("<discarded_events>").skip(1);
        Ok(counts.filter_map(|rest| rest.split('<').next()?.parse::<usize>().ok()).sum())
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        if let Err(error) = lttng(&format!("destroy {}", self.name), &[]) {
            report(error);
        }
    }
}

/// `lttng create` makes its session the user's current one, which it notes in a file.
fn keeping_current_session<T>(create: impl FnOnce() -> T) -> T {
    let home = std::env::var_os("LTTNG_HOME").map(PathBuf::from).or_else(std::env::home_dir);
    let file = home.unwrap_or_default().join(".lttngrc");
    // Another command's session is current only for this moment.
    let before = fs::read(&file).ok().filter(|text| !text.starts_with(b"session=weftlink-"));
    let created = create();
    if let Some(text) = before {
        let _ = fs::write(&file, text);
    }
    created
}
