//! How ranks wait for each other without Weftlink, whose every call would make progress.
//!
//! An event is a file in the job's folder. The job's deadline ends a wait that never would.

use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::process::{Pid, Signal, getpid, kill_process};

pub(super) const FOLDER: &str = "WEFTLINK_TEST_FOLDER";
pub(super) const SHARED_FILES: &str = "shared files";
pub(super) const NOTES: &str = "notes";

fn path(event: &str) -> PathBuf {
    Path::new(&std::env::var_os(FOLDER).expect("only a rank has a side channel")).join(event)
}

pub(crate) fn wait_until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub(crate) fn announce(event: &str) {
    std::fs::write(path(event), "").unwrap();
}

/// Announces an event that has some text.
pub(crate) fn write(event: &str, text: &str) {
    std::fs::write(path(&format!("text of {event}")), text).unwrap();
    announce(event);
}

pub(crate) fn read(event: &str) -> String {
    wait_for(event);
    std::fs::read_to_string(path(&format!("text of {event}"))).unwrap()
}

pub(crate) fn has_happened(event: &str) -> bool {
    path(event).exists()
}

pub(crate) fn wait_for(event: &str) {
    wait_until(|| has_happened(event));
}

/// A barrier. Each use needs a name of its own.
pub(crate) fn meet(name: &str, rank: usize, size: usize) {
    announce(&format!("{name} {rank}"));
    (0..size).for_each(|rank| wait_for(&format!("{name} {rank}")));
}

pub(super) fn publish_process_id(rank: usize) {
    // A link appears together with its contents.
    let id = std::process::id().to_string();
    std::os::unix::fs::symlink(id, path(&format!("process {rank}"))).unwrap();
}

fn process_id(rank: usize) -> Pid {
    let link = path(&format!("process {rank}"));
    wait_until(|| link.is_symlink());
    Pid::from_raw(link.read_link().unwrap().to_str().unwrap().parse().unwrap()).unwrap()
}

fn process_folder(rank: usize) -> PathBuf {
    format!("/proc/{}", process_id(rank).as_raw_nonzero()).into()
}

/// Waits until a rank has ended and been reaped.
pub(crate) fn wait_for_exit(rank: usize) {
    let process = process_folder(rank);
    wait_until(|| !process.exists());
}

/// Stops a rank, and returns once none of its threads runs.
pub(crate) fn stop(rank: usize) {
    kill_process(process_id(rank), Signal::STOP).unwrap();
    wait_until(|| {
        std::fs::read_dir(process_folder(rank).join("task")).unwrap().all(|thread| {
            let status = std::fs::read_to_string(thread.unwrap().path().join("status"));
            status.is_ok_and(|status| status.contains("(stopped)"))
        })
    });
}

pub(crate) fn resume(rank: usize) {
    kill_process(process_id(rank), Signal::CONT).unwrap();
}

pub(crate) fn kill_this_rank() -> ! {
    kill_process(getpid(), Signal::KILL).unwrap();
    unreachable!("SIGKILL cannot be survived");
}

pub(crate) fn stop_this_rank() {
    // A signal to the process could go to another thread, and this one would run on meanwhile.
    // SAFETY: it has no precondition.
    assert_eq!(unsafe { libc::raise(libc::SIGSTOP) }, 0);
}

/// Names the files in /dev/shm that this rank has mapped. The job fails if one is left at its end.
pub(crate) fn publish_shared_files() {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let files = maps.lines().filter_map(|line| Some(&line[line.find("/dev/shm/")?..]));
    std::fs::write(path(SHARED_FILES), Vec::from_iter(files).join("\n")).unwrap();
}

/// Has the test print a figure, which `--nocapture` shows.
pub(crate) fn note(figure: std::fmt::Arguments<'_>) {
    let file = std::fs::File::options().create(true).append(true).open(path(NOTES));
    std::io::Write::write_all(&mut file.unwrap(), format!("{figure}\n").as_bytes()).unwrap();
}
