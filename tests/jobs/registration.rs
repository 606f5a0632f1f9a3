//! Buffers that stay registered between transfers.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::process::{Pid, Resource, Signal, WaitOptions, getrlimit, kill_process, waitpid};
use weftlink::transport::chaos::Chaos;
use weftlink::transport::settings::Settings;
use weftlink::transport::{Backend, Capabilities, Options};
use weftlink::{Builder, Collective, Communicator, SharedBuffer, Tuning};

use crate::harness::{Fabric, Job, TIMEOUT, assert_same, noise, set_receiver_pulls};

/// Long enough to be read or written on every fabric, and short enough for `ulimit -l 8192`.
const LEN: usize = 1 << 20;
const WRITABLE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// A private mapping, which lasts as long as the rank.
struct Mapped(*mut std::ffi::c_void);

impl Mapped {
    fn new() -> Self {
        // SAFETY: a new mapping, where the kernel chooses.
        let start =
            unsafe { mm::mmap_anonymous(std::ptr::null_mut(), LEN, WRITABLE, MapFlags::PRIVATE) };
        Self(start.unwrap())
    }

    /// Gives the same addresses other pages, in one of three ways.
    fn replace(&mut self, way: u64) {
        let map = |flag| {
            // SAFETY: the range is ours, and is not borrowed.
            unsafe { mm::mmap_anonymous(self.0, LEN, WRITABLE, MapFlags::PRIVATE | flag) }.map(drop)
        };
        // SAFETY: as above.
        let replaced = unsafe {
            match way % 3 {
                0 => mm::munmap(self.0, LEN).and_then(|()| map(MapFlags::FIXED_NOREPLACE)),
                1 => map(MapFlags::FIXED),
                _ => mm::madvise(self.0, LEN, Advice::LinuxDontNeed),
            }
        };
        replaced.unwrap();
    }
}

impl Deref for Mapped {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: it is mapped.
        unsafe { std::slice::from_raw_parts(self.0.cast(), LEN) }
    }
}

impl DerefMut for Mapped {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.0.cast(), LEN) }
    }
}

/// A rank whose registrations are counted, on a backend that has to pin every buffer.
struct Counted {
    world: Communicator,
    backend: Arc<Chaos>,
    round: u64,
}

impl Counted {
    fn start(builder: Builder) -> Self {
        let backend = Chaos::new(Fabric::Tcp.backend(), 0)
            .hidden_capabilities(Capabilities::MAP)
            .needs_local_region(true);
        let backend = Arc::new(backend);
        let world = builder.register(backend.clone()).backend("chaos").init().unwrap();
        Self { world, backend, round: 0 }
    }

    /// Moves new contents from rank 0 to rank 1, by a write and then by a read, and back again.
    /// Returns how many regions this rank registered.
    fn exchange(&mut self, buffer: &mut [u8]) -> u64 {
        let (world, before) = (&self.world, self.backend.registrations());
        for (from, pulls) in [(0, false), (0, true), (1, false), (1, true)] {
            self.round += 1;
            let message = noise(self.round, LEN);
            set_receiver_pulls(world, pulls);
            if world.rank() == from {
                buffer.copy_from_slice(&message);
                world.send(buffer, 1 - from, 0).unwrap();
            } else {
                world.recv(buffer, from, 0).unwrap();
                assert_same(buffer, &message, self.round);
            }
        }
        let count = self.backend.registrations() - before;
        // Under a lower limit, a buffer is registered in pieces.
        let is_whole = getrlimit(Resource::Memlock).current.is_none_or(|limit| limit >= 8 << 20);
        if is_whole { count } else { count.min(1) }
    }
}

fn with_cache(setting: &str, body: impl FnOnce(Counted)) {
    Job::new(2, Fabric::Tcp).run_unstarted(|_, builder| {
        let mut rank = Counted::start(builder.setting("WEFTLINK_REGISTRATION_CACHE", setting));
        let mut options = Options::default();
        options.settings = Settings::from_env();
        let capabilities = rank.backend.open_preferred(&options).unwrap().attributes().capabilities;
        if capabilities.contains(Capabilities::REVOKE | Capabilities::ABORT) {
            body(rank);
        } else {
            assert_eq!(rank.exchange(&mut Mapped::new()), 0, "it could not give a buffer back");
        }
    });
}

#[test]
fn a_repeated_buffer_registers_once() {
    with_cache("64M", |mut rank| {
        let (mut heap, mut shared) = (vec![0; LEN], SharedBuffer::zeroed(LEN).unwrap());
        for buffer in [&mut heap[..], &mut shared] {
            assert_eq!([(); 3].map(|()| rank.exchange(buffer)), [1, 0, 0]);
        }
    });
}

#[test]
fn a_persistent_collective_registers_its_buffers_once() {
    with_cache("64M", |Counted { world, backend, .. }| {
        let world =
            world.tuned(&Tuning::default().algorithms("broadcast:direct").unwrap()).unwrap();
        let mut step = world.persistent(&Collective::broadcast(0), vec![0u8; LEN]).unwrap();
        let counts = [1, 2, 3].map(|round| {
            let before = backend.registrations();
            step.input_mut().unwrap().fill(if world.rank() == 0 { round } else { 0 });
            step.start().and_then(|()| step.wait()).unwrap();
            assert_same(step.output().unwrap(), &vec![round; LEN], round);
            backend.registrations() - before
        });
        assert!(counts[0] > 0 && counts[1..] == [0, 0], "{counts:?}");
    });
}

#[test]
fn with_the_cache_off_it_registers_every_time() {
    with_cache("off", |mut rank| {
        let mut shared = SharedBuffer::zeroed(LEN).unwrap();
        (0..2).for_each(|_| assert_ne!(rank.exchange(&mut shared), 0));
    });
}

#[test]
fn a_buffer_that_is_mapped_again_at_its_address_moves_its_new_contents() {
    with_cache("64M", |mut rank| {
        let mut buffer = Mapped::new();
        for way in 0..4 {
            assert_eq!(rank.exchange(&mut buffer), 1, "way {way}");
            buffer.replace(way);
        }
        for _ in 0..2 {
            assert_eq!(rank.exchange(&mut SharedBuffer::zeroed(LEN).unwrap()), 1);
        }
    });
}

#[test]
fn more_buffers_than_the_cache_holds_take_turns() {
    with_cache("2.5M", |mut rank| {
        let mut buffers = [(); 3].map(|()| Mapped::new());
        let counts = [0, 1, 0, 2, 0, 1].map(|index| rank.exchange(&mut buffers[index]));
        assert_eq!(counts, [1, 1, 0, 1, 0, 1]);
    });
}

#[test]
fn a_rank_that_forks_keeps_working() {
    fn fork(child: impl FnOnce()) -> Pid {
        // SAFETY: the child takes no lock, and ends without running any destructor.
        unsafe {
            Pid::from_raw(libc::fork()).unwrap_or_else(|| {
                child();
                libc::_exit(0)
            })
        }
    }
    let wait = |child| waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1.exit_status();
    with_cache("64M", |mut rank| {
        let mut buffer = Mapped::new();
        rank.exchange(&mut buffer);
        // This child keeps the pages shared while its parent writes to them.
        let sleeper = fork(|| std::thread::sleep(TIMEOUT));
        assert_eq!(wait(fork(|| buffer.replace(0))), Some(0));
        assert!(std::process::Command::new("true").status().unwrap().success());
        assert_eq!(rank.exchange(&mut buffer), 0);
        buffer.replace(0);
        assert_eq!(rank.exchange(&mut buffer), 1);
        kill_process(sleeper, Signal::KILL).unwrap();
        wait(sleeper);
    });
}
