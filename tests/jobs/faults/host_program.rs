//! The program's signals and children are its own business.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use weftlink::{Any, Collective, Communicator, Error, Op};

use super::{assert_consists_of, assert_lost};
use crate::common::scale;
use crate::harness::{Fabric, Job, TIMEOUT, meet_making_progress, scaled, side_channel};

fn for_each_backend(size: usize, body: impl Fn(Job)) {
    [Fabric::Shm, Fabric::Tcp].into_iter().for_each(|fabric| body(Job::new(size, fabric)));
}

/// Each signal's handler and flags, and whether this thread blocks it.
fn dispositions() -> Vec<(usize, i32, i32)> {
    // SAFETY: zeros are valid for both, and the calls only write them.
    let of = |signal| unsafe {
        let (mut action, mut blocked): (libc::sigaction, _) = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        libc::pthread_sigmask(libc::SIG_BLOCK, std::ptr::null(), &mut blocked);
        // The C library adds a flag of its own to any handler that is put back.
        let flags = action.sa_flags & (libc::SA_RESTART | libc::SA_SIGINFO | libc::SA_ONSTACK);
        (action.sa_sigaction, flags, libc::sigismember(&blocked, signal))
    };
    (1..32).map(of).collect()
}

#[test]
fn a_storm_of_signals_is_harmless_and_no_handler_is_changed() {
    static CAUGHT: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn count(_: i32) {
        CAUGHT.fetch_add(1, Relaxed);
    }
    for_each_backend(3, |job| {
        job.run_unstarted(|rank, builder| {
            // SAFETY: the handler only counts. Without SA_RESTART, each signal interrupts a call.
            let target = unsafe {
                let action = libc::sigaction {
                    sa_sigaction: count as *const () as usize,
                    ..std::mem::zeroed()
                };
                libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut());
                libc::pthread_self()
            };
            std::thread::spawn(move || {
                loop {
                    // SAFETY: that thread runs until the process ends.
                    unsafe { libc::pthread_kill(target, libc::SIGUSR1) };
                    std::thread::sleep(Duration::from_micros(200 * scale() as u64));
                }
            });
            let before = dispositions();
            std::thread::sleep(Duration::from_millis(20) * rank as u32);
            let world = builder.init().unwrap();
            for late in 0..scaled(6, 3) {
                std::thread::sleep(Duration::from_millis(if rank == late % 3 { 20 } else { 0 }));
                assert_consists_of(&world, &[0, 1, 2]);
                assert_eq!(world.agree(1).unwrap().flags, 1);
            }
            assert_eq!(dispositions(), before);
            drop(world);
            assert_eq!(dispositions(), before);
            assert!(CAUGHT.load(Relaxed) > 0);
        });
    });
}

#[test]
fn writing_to_a_dead_rank_raises_no_sigpipe() {
    for_each_backend(2, |job| {
        job.killing(Some(1)).run(|world| {
            // SAFETY: it has no precondition. Rust's runtime has had the signal ignored.
            unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
            world.barrier().unwrap();
            meet_making_progress(&world, "linked");
            if world.rank() == 1 {
                side_channel::publish_shared_files();
                side_channel::kill_this_rank();
            }
            side_channel::wait_for_exit(1);
            assert_lost((0..).try_for_each(|_| world.send(&[0u8; 5000], 1, 0)), 1);
        });
    });
}

/// Gives the child's id to the parent, and nothing to the child.
fn fork() -> Option<Pid> {
    // SAFETY: no other thread of a rank holds a lock that the child takes.
    Pid::from_raw(unsafe { libc::fork() })
}

fn assert_succeeds(child: Pid) {
    let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0), "{status:?}");
}

fn assert_refuses(world: &Communicator) {
    assert_fails!(world.send(&[0u8], world.rank(), 0), Error::Forked);
    assert_fails!(world.recv(&mut [0u8], Any, 0), Error::Forked);
    assert_fails!(world.try_probe(0, Any), Error::Forked);
    assert_fails!(world.barrier(), Error::Forked);
    assert_fails!(world.start(&Collective::allreduce(Op::Sum), vec![0u8]).wait().0, Error::Forked);
    assert_fails!(world.window(8), Error::Forked);
    assert_fails!(world.subset(&[0, 1]), Error::Forked);
    assert_fails!(world.abort("by a child"), Error::Forked);
    assert_fails!(world.shrink(), Error::Forked);
    assert_fails!(world.counters(0), Error::Forked);
}

#[test]
fn a_child_that_uses_and_drops_its_parents_handles_gets_errors_and_does_no_harm() {
    for_each_backend(2, |job| {
        job.run(|world| {
            let (other, window) = (1 - world.rank(), world.window(8).unwrap());
            let requests = [0, 1].map(|tag| world.start_recv(vec![0u8], other, tag));
            let Some(child) = fork() else {
                // A panic would end only this thread, and the child with status 0.
                std::panic::set_hook(Box::new(|panic| {
                    eprintln!("{panic}");
                    std::process::abort()
                }));
                assert_refuses(&world);
                assert_fails!(window.fetch_add(1, 0, 0), Error::Forked);
                let [waited, dropped] = requests;
                assert_fails!(waited.wait().0, Error::Forked);
                drop((dropped, window));
                assert_fails!(world.finish(), Error::Forked);
                // With the C library's exit handlers, and those of the fabric's.
                std::process::exit(0);
            };
            assert_succeeds(child);
            assert!(std::process::Command::new("true").status().unwrap().success());
            [0, 1].into_iter().for_each(|tag| world.send(&[5u8], other, tag).unwrap());
            requests.into_iter().for_each(|request| assert_eq!(request.wait().1, [5]));
            assert_eq!(window.fetch_add(0, 0, 0).unwrap(), 0);
            assert_consists_of(&world, &[0, 1]);
        });
    });
}

#[test]
fn a_child_that_has_exited_leaves_its_parent_open_to_new_links() {
    for_each_backend(2, |job| {
        job.run(|world| {
            assert_succeeds(fork().unwrap_or_else(|| std::process::exit(0)));
            side_channel::meet("forked", world.rank(), 2);
            assert_consists_of(&world, &[0, 1]);
        });
    });
}

#[test]
fn a_child_that_lives_on_does_not_hide_its_parents_death() {
    for is_linked in [true, false] {
        for_each_backend(2, |job| {
            job.killing(Some(1)).run(|world| {
                if is_linked {
                    world.barrier().unwrap();
                    meet_making_progress(&world, "linked");
                }
                if world.rank() == 1 {
                    side_channel::publish_shared_files();
                    if fork().is_none() {
                        side_channel::write("child", &std::process::id().to_string());
                        std::thread::sleep(2 * TIMEOUT);
                    }
                    side_channel::kill_this_rank();
                }
                let child = Pid::from_raw(side_channel::read("child").parse().unwrap()).unwrap();
                let result = world.recv(&mut [0u8], 1, 0);
                kill_process(child, Signal::KILL).unwrap();
                assert_lost(result, 1);
            });
        });
    }
}
