//! The benchmark's own offload server, on a core that the ranks leave to it.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use weftlink::Communicator;

use crate::error::{Error, Result};
use crate::offload::LISTENING;

const THIS_THREAD: Pid = Pid::from_raw(0);

/// Keeps this rank off the last of its CPUs, unless that is its only one, and gives that CPU.
pub(super) fn leave_a_core() -> Option<CpuSet> {
    let (mut allowed, mut spare) = (sched_getaffinity(THIS_THREAD).ok()?, CpuSet::new());
    let last = (0..CpuSet::count()).rfind(|&cpu| allowed.is_set(cpu) == Ok(true))?;
    allowed.unset(last).and_then(|()| sched_setaffinity(THIS_THREAD, &allowed)).ok()?;
    spare.set(last).ok().map(|()| spare)
}

/// Rank 0 has the process.
pub(super) struct OwnServer {
    process: Option<Child>,
    pub(super) socket: String,
}

impl OwnServer {
    /// It is a collective.
    pub(super) fn start(
        world: &Communicator,
        backends: &str,
        core: Option<CpuSet>,
    ) -> Result<Self> {
        if world.split_by_host()?.size() < world.size() {
            let remedy = "start `weftlink offload serve` for each host, and give --server";
            return Err(Error::Verdict(format!("the ranks are on several hosts; {remedy}")));
        }
        let mut server = Self { process: None, socket: String::new() };
        if world.rank() == 0 {
            let failed =
                |cause| weftlink::transport::Error::system("start an offload server", cause);
            let process = server.process.insert(command(backends, core)?.spawn().map_err(failed)?);
            let output = process.stdout.take().expect("it is piped");
            BufReader::new(output).read_line(&mut server.socket).map_err(failed)?;
        }
        let port = server.socket.strip_prefix(LISTENING).and_then(|it| it.trim().rsplit_once(':'));
        let mut port = [port.and_then(|(_, port)| port.parse::<u16>().ok()).unwrap_or(0)];
        world.broadcast(&mut port, 0)?;
        server.socket = format!("127.0.0.1:{}", port[0]);
        (port != [0])
            .then_some(server)
            .ok_or(Error::Verdict("the offload server did not start".into()))
    }
}

fn command(backends: &str, core: Option<CpuSet>) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe().map_err(Error::OwnPath)?);
    command.args(["offload", "serve", "--listen", "127.0.0.1:0"]);
    command.env("WEFTLINK_BACKEND", backends).stdin(Stdio::null()).stdout(Stdio::piped());
    let prepare = move || {
        core.map(|core| sched_setaffinity(THIS_THREAD, &core)).transpose()?;
        Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?)
    };
    // SAFETY: the closure makes two system calls, and allocates nothing.
    unsafe { command.pre_exec(prepare) };
    Ok(command)
}

impl Drop for OwnServer {
    fn drop(&mut self) {
        if let Some(process) = &mut self.process {
            let _ = nix::sys::signal::kill(Pid::from_raw(process.id() as i32), Signal::SIGTERM);
            let _ = process.wait();
        }
    }
}
