//! The backends to test on, and the other processes of a test.
//!
//! Such a process is this binary, running only the test [`role`].

use std::io::{BufRead, BufReader, Read};
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use rustix::process::{
    Pid, Resource, Rlimit, Signal, getrlimit, kill_process, set_parent_process_death_signal,
    setrlimit,
};
use socket2::{Domain, Socket, Type};
use weftlink::Builder;

use crate::common::{devices_of, named_backend};

/// A wait that only a broken test reaches.
pub(crate) const PATIENCE: Duration = Duration::from_secs(120);
pub(crate) const ANY_PORT: &str = "127.0.0.1:0";

const ROLE: &str = "WEFTLINK_TEST_ROLE";
/// What a role's lines for its test start with.
const SAID: &str = "said: ";

pub(crate) fn milliseconds(count: u64) -> Duration {
    Duration::from_millis(count)
}

#[derive(Clone, Copy)]
pub(crate) struct Fabric(pub(crate) &'static str);

impl Fabric {
    /// The last line printed names the one that has failed.
    pub(crate) fn for_each(test: impl Fn(Self)) {
        for name in named_backend().map_or(vec!["shm", "tcp"], |name| vec![name]) {
            println!("on {name}");
            test(Self(name));
        }
    }

    fn builder(self, end: usize) -> Builder {
        let builder = Builder::new().secret("the secret of these tests").timeout(PATIENCE);
        builder.backend(self.0).setting("WEFTLINK_DEVICES", devices_of(end).unwrap_or_default())
    }

    pub(crate) fn server(self) -> Builder {
        self.builder(0)
    }

    pub(crate) fn client(self) -> Builder {
        self.builder(1)
    }
}

/// Dropping it kills it. If the test itself is killed, the kernel does.
pub(crate) struct Process {
    child: Child,
    lines: Receiver<String>,
}

impl Process {
    pub(crate) fn start(fabric: Fabric, role: &[&str]) -> Self {
        let mut command = Command::new("/proc/self/exe");
        command.args(["--exact", "harness::role", "--nocapture", "--ignored"]);
        command.env(ROLE, [&[fabric.0], role].concat().join("\n")).env("RUST_BACKTRACE", "0");
        // SAFETY: the closure makes one system call, and allocates nothing.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (printed, (sender, lines)) = (child.stdout.take().unwrap(), mpsc::channel());
        std::thread::spawn(move || {
            let printed = BufReader::new(printed).lines().map_while(Result::ok);
            let mut said = printed.filter_map(|line| Some(line.split_once(SAID)?.1.to_owned()));
            said.try_for_each(|line| sender.send(line))
        });
        Self { child, lines }
    }

    /// The next thing that it has had to [`say`].
    pub(crate) fn hear(&self) -> String {
        self.lines.recv_timeout(PATIENCE).expect("the process should have said something")
    }

    pub(crate) fn stop(&self) {
        kill_process(Pid::from_child(&self.child), Signal::STOP).unwrap();
        let tasks = format!("/proc/{}/task", self.child.id());
        wait_until(|| {
            std::fs::read_dir(&tasks).unwrap().all(|task| {
                let stat = std::fs::read_to_string(task.unwrap().path().join("stat"));
                stat.map_or(true, |stat| stat.contains(") T "))
            })
        });
    }

    pub(crate) fn resume(&self) {
        kill_process(Pid::from_child(&self.child), Signal::CONT).unwrap();
    }

    /// Lets it end, which it has to do well.
    pub(crate) fn finish(mut self) {
        self.child.stdin = None;
        wait_until(|| self.child.try_wait().unwrap().is_some());
        assert!(self.child.wait().unwrap().success());
    }

    /// A line of its status, such as `VmRSS`.
    pub(crate) fn memory(&self, name: &str) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
        line.trim_matches(|letter: char| !letter.is_ascii_digit()).parse::<usize>().unwrap() << 10
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub(crate) fn say(what: impl std::fmt::Display) {
    println!("{SAID}{what}");
}

/// For a role: blocks until its test [lets it end](Process::finish).
pub(crate) fn wait_for_the_end() {
    std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
}

#[track_caller]
pub(crate) fn wait_until(mut has_happened: impl FnMut() -> bool) {
    let start = Instant::now();
    while !has_happened() {
        assert!(start.elapsed() < PATIENCE, "it has not happened");
        std::thread::sleep(milliseconds(2));
    }
}

/// The socket keeps the port from others. It does not listen, so one server after another can.
pub(crate) fn reserve_address() -> (Socket, String) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&ANY_PORT.parse::<SocketAddr>().unwrap().into()).unwrap();
    socket.set_reuse_address(true).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap().to_string();
    (socket, address)
}

pub(crate) fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(future)
}

#[test]
#[ignore = "the other tests start it"]
fn role() {
    let Ok(words) = std::env::var(ROLE) else { return };
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
    let words = Vec::from_iter(words.leak().split('\n'));
    match words[1] {
        "rpc" => crate::rpc::roles::play(Fabric(words[0]), &words[2..]),
        "stream" => crate::streams::play(Fabric(words[0]), &words[2..]),
        _ => crate::locks::roles::play(Fabric(words[0]), &words[2..]),
    }
}
