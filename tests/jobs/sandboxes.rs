//! Shared memory where a container restricts it, and what it leaves behind.

use std::collections::BTreeSet;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;

use libc::{c_long, sock_filter};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};
use weftlink::{Communicator, Error, SharedBuffer};

use crate::harness::{Fabric, Job, make_progress, side_channel};
use crate::messages::transfer_every_length;

/// Makes a system call fail with EPERM, on this thread and on those that it starts.
fn deny(system_call: c_long) {
    let step = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, system_call as u32, 1),
        step(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
        step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: the program is valid, and the kernel copies it.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) }, 0);
    // SAFETY: with these arguments, neither of the calls that are tested touches memory.
    assert_eq!(unsafe { libc::syscall(system_call, 0, 0, 0, 0, 0, 0) }, -1);
    assert_eq!(std::io::Error::last_os_error().raw_os_error(), Some(libc::EPERM));
}

/// Traffic, then sleep, then a second thread: each would use `membarrier` if it could.
fn exercise(world: &Communicator) {
    transfer_every_length(world);
    for late in [0, 1] {
        (0..500).for_each(|_| world.barrier().unwrap());
        if world.rank() == late {
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        world.barrier().unwrap();
    }
    std::thread::scope(|threads| drop(threads.spawn(|| world.barrier().unwrap())));
}

fn check_without(system_call: c_long) {
    for denied_ranks in [0..2, 0..1, 1..2] {
        Job::new(2, Fabric::Shm).run_unstarted(|rank, builder| {
            if denied_ranks.contains(&rank) {
                deny(system_call);
            }
            exercise(&builder.init().unwrap());
        });
    }
    // A program may lock itself down only once it is running.
    Job::new(2, Fabric::Shm).run(|world| {
        transfer_every_length(&world);
        deny(system_call);
        exercise(&world);
    });
}

#[test]
fn shm_works_without_process_vm_readv() {
    check_without(libc::SYS_process_vm_readv);
}

#[test]
fn shm_works_without_membarrier() {
    check_without(libc::SYS_membarrier);
}

#[test]
fn ranks_that_are_denied_a_shared_memory_link_use_tcp() {
    let job = Job::new(2, Fabric::Shm).variables(|variables| {
        variables.insert("WEFTLINK_BACKEND", "shm,tcp".to_owned());
    });
    job.run(|world| {
        deny(libc::SYS_memfd_create);
        let mut sums = vec![world.rank() as u64 + 1; 100_000];
        world.allreduce_in_place(&mut sums, weftlink::Op::Sum).unwrap();
        assert!(sums.iter().all(|&sum| sum == 3));
        let rails = world.counters(1 - world.rank()).unwrap().rails;
        assert_eq!(rails[0].device, "tcp/lo");
    });
}

/// Fills this user's allowance of descriptors that are on their way, until the sockets are dropped.
fn hoard_descriptors_in_flight() -> (UnixDatagram, UnixDatagram) {
    // Root is exempt. Other processes have a higher limit, and so notice nothing.
    let effective = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective, ..capabilities(None).unwrap() }).unwrap();
    setrlimit(Resource::Nofile, Rlimit { current: Some(64), maximum: Some(64) }).unwrap();
    let (sockets, file) =
        (UnixDatagram::pair().unwrap(), std::fs::File::open("/dev/null").unwrap());
    let pass = || {
        let (mut space, files) = ([MaybeUninit::uninit(); 1024], [file.as_fd(); 100]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(control.push(SendAncillaryMessage::ScmRights(&files)));
        sendmsg(&sockets.0, &[IoSlice::new(&[0])], &mut control, SendFlags::DONTWAIT)
    };
    let refusal = std::iter::repeat_with(pass).find_map(Result::err);
    assert_eq!(refusal, Some(rustix::io::Errno::TOOMANYREFS));
    sockets
}

#[test]
fn a_link_waits_while_too_many_descriptors_are_on_their_way() {
    Job::new(2, Fabric::Shm).run(|world| {
        if world.rank() == 0 {
            let hoard = hoard_descriptors_in_flight();
            let request = world.start_send(vec![7u8], 1, 0);
            (0..100).for_each(|_| make_progress(&world));
            drop(hoard);
            request.wait().0.unwrap();
        } else {
            // A receive would make a link from this end.
            side_channel::wait_until(|| {
                make_progress(&world);
                world.counters(0).unwrap().unmatched_messages > 0
            });
            let mut received = [0u8];
            world.recv(&mut received, 0, 0).unwrap();
            assert_eq!(received, [7]);
        }
    });
}

fn entries(folder: &str) -> BTreeSet<PathBuf> {
    // A folder that is absent holds nothing.
    std::fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path()).collect()
}

/// The files that this process has open, or has mapped as shared.
fn files_in_use() -> BTreeSet<String> {
    let open = entries("/proc/self/fd").into_iter().filter_map(|link| link.read_link().ok());
    let open = open.map(|file| file.display().to_string()).filter(|file| file.starts_with('/'));
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let shared = maps.lines().filter(|line| line.split(' ').nth(1).unwrap().ends_with('s'));
    open.chain(shared.filter_map(|line| Some(line[line.find('/')?..].to_owned()))).collect()
}

/// The harness checks the temporary folder after every job.
#[test]
fn all_shared_memory_is_nameless_so_sigkill_leaves_nothing() {
    Job::new(2, Fabric::Shm).killing(Some(1)).run_unstarted(|rank, builder| {
        let (files_before, dev_shm_before) = (files_in_use(), entries("/dev/shm"));
        let world = builder.init().unwrap();
        let _window = world.window(1 << 20).unwrap();
        let mut buffer = SharedBuffer::<u8>::zeroed(1 << 20).unwrap();
        world.broadcast(&mut buffer, 1).unwrap();

        let files = &files_in_use() - &files_before;
        assert!(files.iter().all(|file| file.starts_with("/memfd:")), "{files:?}");
        assert!(files.iter().any(|file| file.starts_with("/memfd:weftlink-link")), "{files:?}");
        side_channel::meet("checked", rank, 2);
        if rank == 1 {
            side_channel::kill_this_rank();
        }
        assert_fails!(world.barrier(), Error::PeerLost { .. }, "rank 1");
        // Other programs use the folder too.
        let mut new = &entries("/dev/shm") - &dev_shm_before;
        new.retain(|path| path.to_string_lossy().contains("weftlink"));
        assert!(new.is_empty(), "{new:?}");
    });
}
