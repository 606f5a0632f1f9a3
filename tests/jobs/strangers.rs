//! A job goes on while another process pesters its listeners.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{SockAddr, SockRef, Socket, Type};
use weftlink::{Builder, Communicator, Op};

use crate::harness::{Fabric, Job, make_progress, named_backend, side_channel};

const CROWD: usize = 1100;
/// The last process of these tests' jobs is no rank.
const STRANGER: usize = 3;

fn limit_descriptors(most: u64) {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: Some(most), ..limit }).unwrap();
}

fn join(builder: Builder) -> Communicator {
    limit_descriptors(1024);
    builder.size(STRANGER).init().unwrap()
}

fn assert_works(world: &Communicator) {
    let mut sums = vec![world.rank() as u64 + 1; 100_000];
    world.allreduce_in_place(&mut sums, Op::Sum).unwrap();
    assert!(sums.iter().all(|&sum| sum == 6));
}

/// Opens more connections than a rank may have descriptors. Every tenth says something.
fn crowd(address: &SockAddr, words: &[u8]) -> Vec<Socket> {
    limit_descriptors(CROWD as u64 + 100);
    let kind = if address.is_unix() { Type::SEQPACKET } else { Type::STREAM };
    let dial = |index| {
        loop {
            let mut socket = Socket::new(address.domain(), kind, None).unwrap();
            if socket.connect(address).is_ok() {
                if index % 10 == 9 {
                    // It may have been dropped already.
                    let _ = socket.write(if index % 20 == 9 { words } else { &[0xff; 999] });
                }
                return socket;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    };
    (0..CROWD).map(dial).collect()
}

fn wait_to_be_dropped(socket: &mut Socket) {
    while matches!(socket.read(&mut [0; 100]), Ok(1..)) {}
}

/// Where this process listens.
fn listeners() -> Vec<SockAddr> {
    let address = |entry: std::io::Result<std::fs::DirEntry>| {
        let descriptor = entry.unwrap().file_name().to_str()?.parse().ok()?;
        // SAFETY: no other thread closes a descriptor meanwhile.
        let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
        let socket = SockRef::from(&descriptor);
        socket.is_listener().ok()?.then(|| socket.local_addr().unwrap())
    };
    std::fs::read_dir("/proc/self/fd").unwrap().filter_map(address).collect()
}

#[test]
fn a_crowd_at_the_root_does_not_stop_the_job() {
    Job::new(4, Fabric::Shm).run_unstarted(|rank, builder| {
        if rank == STRANGER {
            let root: SocketAddr = std::env::var("WEFTLINK_ROOT").unwrap().parse().unwrap();
            let mut crowd = crowd(&root.into(), &[&b"WEFTBOOT\x01"[..], &[0; 35]].concat());
            side_channel::announce("crowded");
            wait_to_be_dropped(&mut crowd[0]);
            return side_channel::wait_for("done");
        }
        if rank > 0 {
            side_channel::wait_for("crowded");
        }
        assert_works(&join(builder));
        side_channel::announce("done");
    });
}

#[test]
fn a_crowd_at_a_ranks_own_listener_does_not_stop_the_job() {
    // Verbs listens on no socket.
    let tcp = Some(Fabric::Tcp).filter(|_| named_backend() != Some("verbs"));
    for fabric in tcp.into_iter().chain([Fabric::Shm]) {
        Job::new(4, fabric).run_unstarted(|rank, builder| {
            if rank == STRANGER {
                let address = side_channel::read("listener");
                let address = address.parse::<SocketAddr>().map(SockAddr::from);
                let abstract_name = |_| SockAddr::unix(side_channel::read("listener")).unwrap();
                let mut crowd = crowd(&address.unwrap_or_else(abstract_name), b"weftlink\x01");
                wait_to_be_dropped(&mut crowd[0]);
                side_channel::announce("crowded");
                return side_channel::wait_for("done");
            }
            let world = join(builder);
            if rank == 0 {
                // Any later one is that of a provider of libfabric.
                let address = listeners().remove(0);
                side_channel::write(
                    "listener",
                    &match address.as_socket() {
                        Some(socket) => socket.to_string(),
                        None => {
                            format!("\0{}", address.as_abstract_namespace().unwrap().escape_ascii())
                        }
                    },
                );
                while !side_channel::has_happened("crowded") {
                    make_progress(&world);
                    std::thread::sleep(Duration::from_micros(200));
                }
                let open = std::fs::read_dir("/proc/self/fd").unwrap().count();
                assert!(open < 400, "strangers hold {open} descriptors");
            }
            side_channel::wait_for("crowded");
            assert_works(&world);
            side_channel::announce("done");
        });
    }
}
