//! Finding, reaping and ending this process's descendants.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::errno::Errno;
use nix::sys::prctl::set_child_subreaper;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getpid};

use super::{Error, failed_to};

/// Makes any descendant whose parent ends a child of this process, instead of init's.
pub(crate) fn adopt_orphans() -> Result<(), Error> {
    set_child_subreaper(true).map_err(failed_to("adopt the ranks' children"))
}

/// Collects `child`, or else any child, if it has ended.
pub(crate) fn reap(child: Option<Pid>) -> Option<(Pid, ExitStatus)> {
    wait(child, libc::WNOHANG).ok().flatten()
}

/// Kills a generation at a time: each is adopted as the one before it dies, and a child's id
/// cannot pass to another process until we reap it.
pub(crate) fn kill_descendants() {
    // Usually there are none, and `/proc` need not be read.
    while wait(None, libc::WNOHANG) != Err(Errno::ECHILD) {
        let killed: Vec<_> =
            children().filter(|&child| kill(child, Signal::SIGKILL).is_ok()).collect();
        if killed.is_empty() {
            return;
        }
        for child in killed {
            let _ = wait(Some(child), 0);
        }
    }
}

/// Whether the kernel has begun to take `process` down, or has finished.
pub(super) fn is_exiting(process: Pid) -> bool {
    const FLAGS_FIELD: usize = 9;
    stat_field(process, FLAGS_FIELD).is_some_and(|flags| flags & i64::from(libc::PF_EXITING) != 0)
}

fn children() -> impl Iterator<Item = Pid> {
    const PARENT_FIELD: usize = 4;
    let own_id = i64::from(getpid().as_raw());
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Pid::from_raw))
        .filter(move |&process| stat_field(process, PARENT_FIELD) == Some(own_id))
}

/// A field as proc_pid_stat(5) numbers them. The second is a name, which may hold any bytes.
fn stat_field(process: Pid, field: usize) -> Option<i64> {
    let stat = fs::read(format!("/proc/{process}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    stat.rsplit_once(')')?.1.split_whitespace().nth(field - 3)?.parse().ok()
}

/// Not `nix`'s `waitpid`, which loses the status of a child that a real-time signal killed.
fn wait(child: Option<Pid>, flags: i32) -> nix::Result<Option<(Pid, ExitStatus)>> {
    let mut status = 0;
    // SAFETY: `status` is valid to write.
    let ended =
        Errno::result(unsafe { libc::waitpid(child.map_or(-1, Pid::as_raw), &mut status, flags) })?;
    Ok((ended != 0).then(|| (Pid::from_raw(ended), ExitStatus::from_raw(status))))
}
