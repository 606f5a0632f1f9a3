//! This suite on the stand-in for liburma, and jobs whose URMA devices fail.

#[path = "../common/urma_suite.rs"]
mod suite;

use std::ffi::{CString, c_char};
use std::os::unix::ffi::OsStringExt;
use std::sync::Mutex;
use std::time::Instant;

use weftlink::{Communicator, Error, Op, Result};

use self::suite::{RELEASES, for_each_release_and_mode, stand_in};
use crate::common::is_long_run;
use crate::harness::{Fabric, Job, TIMEOUT, side_channel};

fn passes(release: usize, mode: usize) {
    if is_long_run() {
        return suite::rerun(release, mode, &[], &[]);
    }
    // The layouts differ only in how a link is made, so one of them has the larger sample.
    let (ranks, every, tests): (_, _, &[_]) = match (release, mode) {
        (2, 0) => ("3", "3", &[]),
        _ => {
            ("2", "4", &["conformance::", "messages::", "windows::", "lost_peers::", "timeouts::"])
        }
    };
    let sample = [
        ("WEFTLINK_TEST_MAX_RANKS", ranks),
        ("WEFTLINK_TEST_EVERY", every),
        ("WEFTLINK_TEST_SCALE", "8"),
    ];
    suite::rerun(release, mode, tests, &sample);
}

for_each_release_and_mode!(passes);

struct Warnings(Mutex<String>);

static WARNINGS: Warnings = Warnings(Mutex::new(String::new()));

impl log::Log for Warnings {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        *self.0.lock().unwrap() += &format!("{}\n", record.args());
    }

    fn flush(&self) {}
}

/// Runs `body` on two ranks with two devices each, in RM and in RC.
fn on_two_devices(body: impl Fn(&Communicator)) {
    for mode in ["rm", "rc"] {
        let job = Job::new(2, Fabric::Shm).variables(|variables| {
            variables.insert("URMA_STAND_IN_DEVICES", "udma0,udma1".to_owned());
        });
        job.run_unstarted(|_, builder| {
            log::set_logger(&WARNINGS).unwrap();
            log::set_max_level(log::LevelFilter::Warn);
            let builder = builder.backend("urma").setting("WEFTLINK_URMA_MODE", mode);
            let library = stand_in(RELEASES[2]);
            let world = builder.setting("WEFTLINK_URMA_LIBRARY", library.display()).init().unwrap();
            (0..6).for_each(|round| assert!(allreduce(&world, round, true).unwrap()));
            body(&world);
        });
    }
}

/// The fault is rank 1's.
fn inject(world: &Communicator, fault: &str) {
    let path = CString::new(stand_in(RELEASES[2]).into_os_string().into_vec()).unwrap();
    let fault = CString::new(fault).unwrap();
    // SAFETY: the stand-in's README gives the function's type.
    let inject: extern "C" fn(*const c_char) = unsafe {
        let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
        std::mem::transmute(libc::dlsym(library, c"weftlink_stand_in_inject".as_ptr()))
    };
    if world.rank() == 1 {
        inject(fault.as_ptr());
    }
}

/// A checked allreduce, and a message that is long enough to be written. Returns whether both
/// ranks said yes.
fn allreduce(world: &Communicator, round: u32, says_yes: bool) -> Result<bool> {
    let (rank, count) = (world.rank() as u32, [2, 20_000, 800_000][round as usize % 3]);
    let mut sums = Vec::from_iter((0..count).map(|index| (index + round) * (rank + 1)));
    sums[0] = says_yes.into();
    world.allreduce_in_place(&mut sums, Op::Sum)?;
    assert!((1..count).all(|index| sums[index as usize] == (index + round) * 3));
    let mut copy = vec![0; sums.len()];
    world.scope(|scope| {
        scope.recv(&mut copy, 1 - world.rank(), 0)?;
        scope.send(&sums, 1 - world.rank(), 0).map(drop)
    })?;
    assert!(copy == sums);
    Ok(sums[0] == 2)
}

/// Works until both ranks have logged a line with all these words.
fn work_until_logged(world: &Communicator, words: &[&str]) {
    let started = Instant::now();
    for round in 0.. {
        let log = WARNINGS.0.lock().unwrap().clone();
        let is_logged = log.lines().any(|line| words.iter().all(|word| line.contains(word)));
        assert!(started.elapsed() < TIMEOUT, "no {words:?} in:\n{log}");
        if allreduce(world, round, is_logged).unwrap() {
            break;
        }
    }
}

#[test]
fn a_job_on_two_devices_survives_the_events_of_either() {
    on_two_devices(|world| {
        inject(world, "port-down udma0 after 50");
        work_until_logged(world, &["through udma0 has failed"]);
        inject(world, "port-up udma0");
        work_until_logged(world, &["through udma0 is in use again"]);
        inject(world, "fatal udma1");
        work_until_logged(world, &["through udma1 has failed"]);
        (0..6).for_each(|round| assert!(allreduce(world, round, true).unwrap()));
    });
}

#[test]
fn with_every_device_failed_both_ranks_name_the_other_and_close() {
    on_two_devices(|world| {
        side_channel::meet("working", world.rank(), 2);
        inject(world, "fatal udma0, fatal udma1");
        side_channel::meet("failed", world.rank(), 2);
        let peer = format!("rank {}", 1 - world.rank());
        assert_fails!(allreduce(world, 2, true), Error::PeerLost { .. }, peer, "fatal error");
    });
}
