//! Checks that change the whole process, and so run one after the other in a program of their own.

mod common;

use std::collections::HashSet;
use std::fs::File;

use common::{accept, await_event, eventually, open};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use weftlink_transport::{ErrorKind, Event, Post, SendOptions};

#[test]
fn the_backend_is_a_good_guest() {
    no_descriptor_is_inherited();
    sending_to_a_closed_peer_raises_no_signal();
    a_caller_waits_while_descriptors_are_short();
}

fn no_descriptor_is_inherited() {
    let inheritable = || -> HashSet<i32> {
        // SAFETY: this only reads the flags, and gives -1 if the descriptor is not open.
        (0..256).filter(|&fd| unsafe { libc::fcntl(fd, libc::F_GETFD) } == 0).collect()
    };
    let before = inheritable();
    let (mut caller, mut listener) = (open(), open());
    caller.connect(listener.address()).unwrap();
    accept(&mut *listener);
    assert_eq!(inheritable(), before);
}

fn sending_to_a_closed_peer_raises_no_signal() {
    // SAFETY: this restores the default, which Rust's start-up changed and C programs keep.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    for len in [8, 8192] {
        let (mut caller, mut listener) = (open(), open());
        let link = caller.connect(listener.address()).unwrap();
        let accepted = accept(&mut *listener);
        let options = SendOptions::default();
        eventually(|| {
            caller.poll();
            (caller.send(link, &[0; 28], &[], options) == Ok(Post::Done)).then_some(())
        });
        // With nothing unread it closes gently, and only then is the error EPIPE.
        await_event(&mut *listener, |_| Some(()));
        assert_eq!(listener.send(accepted, &[0; 28], b"last", options), Ok(Post::Done));
        drop(listener);
        let error = eventually(|| caller.send(link, &[0; 28], &vec![0; len], options).err());
        assert_eq!(error.kind(), ErrorKind::Closed);
        let is_last = |event: Event<'_>| Some(matches!(event, Event::Message { .. }));
        assert!(await_event(&mut *caller, is_last), "a failed send lost what had arrived");
    }
}

fn a_caller_waits_while_descriptors_are_short() {
    let (mut caller, mut listener) = (open(), open());
    let address = listener.address().to_vec();
    caller.connect(&address).unwrap();
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: Some(64), ..limit }).unwrap();
    let hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();

    let error = caller.connect(&address).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Exhausted && error.to_string().contains("ulimit"),
        "{error}"
    );
    eventually(|| listener.maintain().then_some(()));
    assert!(!listener.maintain() && listener.poll().is_none(), "a failed accept keeps it awake");
    assert!(listener.arm());

    drop(hoard);
    setrlimit(Resource::Nofile, limit).unwrap();
    let handle = listener.wait_handle().unwrap();
    let patience = Timespec { tv_sec: 30, tv_nsec: 0 };
    let woken = rustix::event::poll(&mut [PollFd::new(&handle, PollFlags::IN)], Some(&patience));
    assert_eq!(woken, Ok(1));
    accept(&mut *listener);
}
