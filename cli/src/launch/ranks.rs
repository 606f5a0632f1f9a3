//! The job's processes, and what they are started with.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use nix::errno::Errno;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::{Pid, getpgid, getpgrp, getpid, getppid};
use socket2::{Domain, Socket, Type};
use weftlink_bootstrap::Secret;
use weftlink_transport::settings::Settings;
use weftlink_transport::{Ports, listen_at};

use super::signals::Relay;
use super::{Error, Launch, binding, processes};

/// The ranks that have not been reaped.
pub(super) struct Ranks {
    running: BTreeMap<Pid, usize>,
    _root_port: Socket,
}

impl Ranks {
    pub(super) fn start(job: &Launch, signal_mask: SigSet) -> Result<Self, Error> {
        let secret = secret_text()?;
        let (root_port, root) = reserve_port()?;
        let cpu_sets = job.bind.then(|| binding::cpu_sets(job.ranks)).flatten();
        let mut running = BTreeMap::new();
        for rank in 0..job.ranks {
            let mut command = Command::new(&job.program);
            command
                .args(&job.arguments)
                .env("WEFTLINK_RANK", rank.to_string())
                .env("WEFTLINK_SIZE", job.ranks.to_string())
                .env("WEFTLINK_ROOT", root.to_string())
                .env("WEFTLINK_SECRET", &secret)
                .envs(job.backend.iter().map(|backend| ("WEFTLINK_BACKEND", backend)))
                .stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
            let (parent, cpus) = (getpid(), cpu_sets.as_ref().map(|sets| sets[rank]));
            // SAFETY: `prepare` makes only system calls, which is sound between fork and exec.
            unsafe { command.pre_exec(move || prepare(parent, cpus, signal_mask)) };
            let process = command.spawn().map(|child| Pid::from_raw(child.id().cast_signed()));
            let failed = |cause| Error::Spawn { program: job.program.clone(), rank, cause };
            running.insert(process.map_err(failed)?, rank);
        }
        Ok(Self { running, _root_port: root_port })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.running.is_empty()
    }

    /// Forgets a process that was reaped, and gives its rank if it had one.
    pub(super) fn remove(&mut self, process: Pid) -> Option<usize> {
        self.running.remove(&process)
    }

    pub(super) fn exiting(&self) -> impl Iterator<Item = usize> {
        let running = self.running.iter();
        running.filter(|(process, _)| processes::is_exiting(**process)).map(|(_, &rank)| rank)
    }

    /// Sends the signal to each rank that does not have it already.
    pub(super) fn signal(&self, Relay { signal, reached_group }: Relay) {
        for &process in self.running.keys() {
            if !(reached_group && getpgid(Some(process)) == Ok(getpgrp())) {
                let _ = kill(process, signal);
            }
        }
    }

    pub(super) fn terminate(&self) {
        self.signal(Relay { signal: Signal::SIGTERM, reached_group: false });
    }
}

fn prepare(parent: Pid, cpus: Option<CpuSet>, signal_mask: SigSet) -> io::Result<()> {
    // For when the launcher and the supervisor are killed together.
    set_pdeathsig(Signal::SIGKILL)?;
    if getppid() != parent {
        return Err(Errno::ESRCH.into());
    }
    if let Some(cpus) = cpus {
        // Binding only adds speed, so a sandbox that forbids it does not stop the job.
        let _ = sched_setaffinity(Pid::from_raw(0), &cpus);
    }
    Ok(signal_mask.thread_set_mask()?)
}

/// The user's secret, checked once here rather than by every rank, or else a new one.
fn secret_text() -> Result<String, weftlink_bootstrap::Error> {
    match Settings::from_env().text("WEFTLINK_SECRET")? {
        Some(text) => Secret::new(text).map(|_| text.to_owned()),
        None => Secret::random_text(),
    }
}

/// While the socket is open the kernel gives its port to nobody who asks for a free one. It does
/// not listen, so rank 0, which also allows reuse, can.
pub(crate) fn reserve_port() -> Result<(Socket, SocketAddr), weftlink_bootstrap::Error> {
    let ports = Ports::read(&Settings::from_env())?;
    let reserve = |address: SocketAddr| {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        socket.bind(&address.into())?;
        // Only now, or two launchers could be given the same port.
        socket.set_reuse_address(true)?;
        let address = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::Unsupported)?;
        Ok((socket, address))
    };
    // In a narrow range the last job's closed connections may hold every port, and allow only reuse.
    let borrow = |address| {
        drop(listen_at(address)?);
        Ok((Socket::new(Domain::IPV4, Type::STREAM, None)?, address))
    };
    let ip = Ipv4Addr::LOCALHOST.into();
    Ok(ports
        .find(ip, reserve)
        .or_else(|cause| ports.range().map_or(Err(cause), |_| ports.find(ip, borrow)))?)
}
