//! The test's side of a job: starting the ranks, and judging how they end.

use std::fmt::Write;
use std::fs::File;
use std::net::{IpAddr, SocketAddr};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr as UnixAddress, UnixDatagram};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Signal, set_parent_process_death_signal};
use socket2::{Domain, Socket, Type};

use super::{JOB, Job, PASSED, RANK, TIMEOUT, Variables, named_backend, side_channel};
use crate::common::{devices_of, is_long_run, scale};

/// Longer than the ranks' own timeout, whose error says more.
const DEADLINE: Duration = TIMEOUT.saturating_mul(2);
/// After a rank has failed, the others get this long to say what they saw.
const LAST_WORDS: Duration = Duration::from_secs(2);
const LINES_SHOWN: usize = 25;

/// Kills and reaps on every exit. If the test itself is killed, the kernel kills the ranks.
struct Ranks(Vec<Child>);

impl Drop for Ranks {
    fn drop(&mut self) {
        for child in &mut self.0 {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

pub(super) fn run(job: &Job, index: usize) {
    let _slot = take_slot();
    let folder = tempfile::tempdir().unwrap();
    let (folder, temp) = (folder.path(), folder.path().join("tmp"));
    std::fs::create_dir(&temp).unwrap();
    let (_reservation, root) = reserve_port(job.fabric.loopback());
    let secret = format!("{:032x}", fastrand::u128(..));

    let mut ranks = Ranks(Vec::new());
    for rank in 0..job.size {
        let mut command = rank_command(&folder.join(format!("output {rank}")));
        command.env("WEFTLINK_FLIGHT_DIR", folder.join("flight"));
        command.envs(variables(job, rank, root, &secret)).env("TMPDIR", &temp);
        command.env(JOB, index.to_string()).env(RANK, rank.to_string());
        ranks.0.push(command.env(side_channel::FOLDER, folder).spawn().unwrap());
    }

    let endings = wait(job, &mut ranks);
    let mut report = String::new();
    for (rank, ending) in endings.into_iter().enumerate() {
        match ending {
            Some(status) if ended_well(job, rank, status) => continue,
            Some(status) => writeln!(report, "--- rank {rank} ended with {status}").unwrap(),
            None => writeln!(report, "--- rank {rank} did not end in time").unwrap(),
        }
        let output = std::fs::read(folder.join(format!("output {rank}"))).unwrap();
        let output = String::from_utf8_lossy(&output);
        let hidden = output.lines().count().saturating_sub(LINES_SHOWN);
        output.lines().skip(hidden).for_each(|line| writeln!(report, "{line}").unwrap());
    }
    let name = format!("job {index}, of {} ranks on {:?},", job.size, job.fabric);
    assert!(report.is_empty(), "{name} failed:\n{report}");
    let litter: Vec<_> = std::fs::read_dir(temp).unwrap().collect();
    assert!(litter.is_empty(), "{name} left temporary files: {litter:?}");
    let read = |name| std::fs::read_to_string(folder.join(name)).unwrap_or_default();
    for file in read(side_channel::SHARED_FILES).lines() {
        assert!(!Path::new(file).exists(), "{name} left {file}");
    }
    print!("{}", read(side_channel::NOTES));
}

fn variables(job: &Job, rank: usize, root: SocketAddr, secret: &str) -> Variables {
    let mut variables = Variables::from([
        ("WEFTLINK_RANK", rank.to_string()),
        ("WEFTLINK_SIZE", job.size.to_string()),
        ("WEFTLINK_ROOT", root.to_string()),
        ("WEFTLINK_SECRET", secret.to_owned()),
        ("WEFTLINK_TIMEOUT", TIMEOUT.as_secs().to_string()),
    ]);
    variables.extend(devices_of(rank).map(|devices| ("WEFTLINK_DEVICES", devices)));
    job.fabric.add_variables(rank, &mut variables);
    (job.edit_variables)(&mut variables);
    variables
}

/// This binary, set to run the calling test, whose thread has its name.
fn rank_command(output: &Path) -> Command {
    // Unlike its path, this still names the binary after a rebuild.
    let mut command = Command::new("/proc/self/exe");
    // A backtrace would push the message out of the lines that are shown.
    command.env("RUST_BACKTRACE", "0");
    let thread = std::thread::current();
    command.args(["--exact", thread.name().unwrap(), "--nocapture", "--include-ignored"]);
    let output = File::create(output).unwrap();
    command.stdin(Stdio::null()).stdout(output.try_clone().unwrap()).stderr(output);
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        let is_setting = text.starts_with("WEFTLINK_") && !text.starts_with("WEFTLINK_TEST_");
        if is_setting && named_backend().is_none() {
            command.env_remove(name);
        }
    }
    // The tests look at a rank's files and system calls, whatever daemon this host runs.
    command.env("WEFTLINK_LTTNG", "off");
    // SAFETY: the closure makes one system call, and allocates nothing.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
    command
}

fn ended_well(job: &Job, rank: usize, status: ExitStatus) -> bool {
    if job.killed_rank == Some(rank) {
        status.signal() == Some(libc::SIGKILL)
    } else {
        status.code() == Some(PASSED)
    }
}

fn wait(job: &Job, ranks: &mut Ranks) -> Vec<Option<ExitStatus>> {
    let patience = if is_long_run() { 15 } else { scale().min(5) as u32 };
    let mut deadline = Instant::now() + DEADLINE * patience;
    loop {
        let endings: Vec<_> = ranks.0.iter_mut().map(|child| child.try_wait().unwrap()).collect();
        if endings.iter().all(Option::is_some) || Instant::now() > deadline {
            return endings;
        }
        let failed = |rank: usize| endings[rank].is_some_and(|end| !ended_well(job, rank, end));
        if (0..job.size).any(failed) {
            deadline = deadline.min(Instant::now() + LAST_WORDS);
        }
        std::thread::sleep(Duration::from_millis(3));
    }
}

/// Limits how many jobs run at once. A slot is the name of an abstract socket, so the limit also
/// holds when each test has a process of its own.
fn take_slot() -> UnixDatagram {
    let slots = (std::thread::available_parallelism().unwrap().get() / 4).max(2);
    let runner = if std::env::var_os("NEXTEST").is_some() {
        std::os::unix::process::parent_id()
    } else {
        std::process::id()
    };
    loop {
        for slot in 0..slots {
            let name = UnixAddress::from_abstract_name(format!("test-slot-{runner}-{slot}"));
            match UnixDatagram::bind_addr(&name.unwrap()) {
                Err(cause) if cause.kind() == std::io::ErrorKind::AddrInUse => {}
                taken => return taken.unwrap(),
            }
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// The socket keeps the port from others. It does not listen, so rank 0 can.
pub(crate) fn reserve_port(ip: IpAddr) -> (Socket, SocketAddr) {
    let any_port = SocketAddr::new(ip, 0);
    let bound = Socket::new(Domain::for_address(any_port), Type::STREAM, None)
        .and_then(|socket| socket.bind(&any_port.into()).map(|()| socket));
    let socket = bound.unwrap_or_else(|cause| panic!("this test needs the address {ip}: {cause}"));
    socket.set_reuse_address(true).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap();
    (socket, address)
}
