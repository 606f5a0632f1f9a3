//! Forking, and dying.

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use weftlink_transport::{Access, ErrorKind, Event, Post};

use super::memory::{register, write};
use super::{Side, eventually, link, open, sleep_until_closed, step};

/// Runs `child` in a forked copy of this process, which exits with 0 unless that panics.
fn fork(child: impl FnOnce()) -> Pid {
    // SAFETY: the other threads are idle, and glibc keeps its allocator usable in the child.
    Pid::from_raw(unsafe { libc::fork() }).unwrap_or_else(|| {
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(child));
        // SAFETY: it has no precondition.
        unsafe { libc::_exit(outcome.is_err().into()) }
    })
}

fn exit_status(child: Pid) -> Option<i32> {
    waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1.exit_status()
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_fork_leaves_links_and_regions_working() {
    let (mut source, mut memory) = (vec![1; 20_000], vec![0; 20_000]);
    let mut sides = Some(link(open(), open()));
    let (origin, target) = sides.as_mut().unwrap();
    let (local, _) = register(origin, &raw mut source[..], Access::empty());
    let (_, key) = register(target, &raw mut memory[..], Access::WRITE);

    // This child keeps the pages shared while the parent writes to them.
    let sleeper = fork(|| std::thread::sleep(super::PATIENCE));
    assert_eq!(exit_status(fork(|| drop(sides.take()))), Some(0));
    source.fill(2);
    memory.fill(3);

    let (mut origin, mut target) = sides.unwrap();
    write(&mut origin, local, &key).unwrap();
    assert!(memory == source);
    assert_eq!(origin.send(&[4; 5000]), Post::Done);
    assert_eq!(target.receive(), [4; 5000]);
    link(origin.transport, target.transport);
    kill_process(sleeper, Signal::KILL).unwrap();
    exit_status(sleeper);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_killed_peer_closes_an_idle_link_and_wakes_its_sleeper() {
    let mut transport = open();
    let child = fork(|| {
        let mut own = open();
        let link = own.connect(transport.address()).unwrap();
        let mut side = Side { transport: own, link };
        eventually(|| {
            step(&mut *side.transport);
            (side.send(b"hello") == Post::Done).then_some(())
        });
        std::thread::sleep(super::PATIENCE);
    });
    eventually(|| matches!(step(&mut *transport)?, Event::Message { .. }).then_some(()));
    kill_process(child, Signal::KILL).unwrap();
    assert_eq!(exit_status(child), None);
    let cause = sleep_until_closed(&mut *transport);
    assert_eq!(cause.kind(), ErrorKind::Closed);
    assert!(cause.to_string().contains("its process has ended"), "{cause}");
}
