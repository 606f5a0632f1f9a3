//! Waiting for streams and for the kernel's descriptors at once.
//!
//! One waiting thread is the leader. It spins on the links for a while, and then sleeps on them. Each
//! other sleeps on its own bell, which is rung by whoever finds something for it.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use libc::{pollfd, sigset_t};
use rustix::io::{Errno, Result};
use slab::Slab;
use smallvec::SmallVec;

use crate::fabric;
use crate::inside::{self, Inside};
use crate::own::{self, Own};
use crate::real::{poll as c_poll, ppoll};
use crate::table::Entry;
use crate::world::{self, World};

/// A peer that shares this core can only answer if the core is given up.
const YIELD_AFTER: Duration = Duration::from_micros(10);
/// A yield that takes this long has let another thread run.
const HANDED_OVER: Duration = Duration::from_micros(2);
const SPIN_FOR: Duration = Duration::from_micros(100);
/// After a wait this long, the next does not spin, so a slow conversation costs little CPU.
const SLOW: Duration = Duration::from_millis(2);
/// How often a spin polls the links for each poll of the kernel.
const POLLS_PER_TURN: usize = 128;
const SPARE_BELLS: usize = 16;
/// How long a thread sleeps for which there is no descriptor left.
const WITHOUT_A_BELL: Duration = Duration::from_millis(1);

/// Whether the last yield has let another thread run.
static IS_CROWDED: AtomicBool = AtomicBool::new(false);

pub(crate) type Polled = SmallVec<[pollfd; 8]>;

pub(crate) fn readable(fd: RawFd) -> pollfd {
    pollfd { fd, events: libc::POLLIN, revents: 0 }
}

/// `None` is for ever.
pub(crate) fn shorter(a: Option<Duration>, b: Option<Duration>) -> Option<Duration> {
    a.into_iter().chain(b).min()
}

/// The C library's `ppoll`, at which the thread may be cancelled.
pub(crate) fn poll(
    polled: &mut [pollfd],
    timeout: Option<Duration>,
    mask: Option<&sigset_t>,
) -> Result<()> {
    let (fds, count) = (polled.as_mut_ptr(), polled.len() as libc::nfds_t);
    let time = timeout.map(|it| libc::timespec {
        tv_sec: it.as_secs().min(i32::MAX as u64) as _,
        tv_nsec: it.subsec_nanos().into(),
    });
    let time = time.as_ref().map_or(std::ptr::null(), |time| time);
    // SAFETY: each pointer is null, or from a reference.
    let status = unsafe {
        match mask {
            None if timeout == Some(Duration::ZERO) => c_poll::real(fds, count, 0),
            mask => ppoll::real(fds, count, time, mask.map_or(std::ptr::null(), |mask| mask)),
        }
    };
    if status < 0 { Err(Errno::from_raw_os_error(inside::errno())) } else { Ok(()) }
}

#[derive(Default)]
struct Sleeper {
    bell: Option<Own>,
    is_asleep: bool,
    has_rung: bool,
}

/// The threads that wait.
#[derive(Default)]
pub(crate) struct Sleepers {
    seats: Slab<Sleeper>,
    leader: Option<usize>,
    spare_bells: Vec<Own>,
    was_slow: bool,
}

impl Sleepers {
    pub(crate) fn has_leader(&self) -> bool {
        self.leader.is_some()
    }

    #[inline]
    pub(crate) fn wake(&mut self, index: usize) {
        if let Some(sleeper) = self.seats.get_mut(index)
            && std::mem::take(&mut sleeper.is_asleep)
            && let Some(bell) = &sleeper.bell
        {
            sleeper.has_rung = true;
            own::ring(bell.as_raw_fd());
        }
    }

    pub(crate) fn wake_all(&mut self) {
        (0..self.seats.capacity()).for_each(|index| self.wake(index));
    }
}

impl World {
    /// A peer wakes an endpoint once for each time that it has prepared to sleep.
    #[inline]
    pub(crate) fn keep_leader_armed(&mut self) {
        if let Some(leader) = self.sleepers.leader
            && self.sleepers.seats[leader].is_asleep
            && let Some(fabric) = &mut self.fabric
            && fabric.prepare_to_sleep() != Some(None)
        {
            self.sleepers.wake(leader);
        }
    }

    fn sleepers_for(&mut self, entry: Entry) -> Option<&mut SmallVec<[usize; 2]>> {
        match entry {
            Entry::Socket(key) => Some(&mut self.sockets.get_mut(key)?.sleepers),
            Entry::Set(key) => Some(&mut self.sets.get_mut(key)?.sleepers),
            Entry::Own => None,
        }
    }
}

/// One call's wait.
pub(crate) struct Wait<'a> {
    inside: &'a Inside,
    /// What it waits for, beside the kernel's descriptors.
    interests: &'a [Entry],
    /// Its place among the sleepers.
    seat: Option<usize>,
    /// It has a bell, and its interests know of it.
    is_enlisted: bool,
}

impl<'a> Wait<'a> {
    pub(crate) fn new(inside: &'a Inside, interests: &'a [Entry]) -> Self {
        Self { inside, interests, seat: None, is_enlisted: false }
    }

    /// Polls `polled` and the links until `check` gives something. It may change what is polled.
    ///
    /// # Errors
    /// `TIMEDOUT`, `INTR`, or what `ppoll` gives.
    #[inline]
    pub(crate) fn until<T>(
        mut self,
        (timeout, mask): (Option<Duration>, Option<&sigset_t>),
        polled: &mut Polled,
        mut check: impl FnMut(&mut World, &mut [pollfd]) -> Option<T>,
    ) -> Result<T> {
        let given = polled.len();
        let (mut began, mut sleep) = (None::<Instant>, Some(Duration::ZERO));
        polled.push(readable(fabric::watch_descriptor()));
        loop {
            let status = poll(polled, sleep, mask);
            let mut world = world::lock(self.inside);
            self.take_news(&mut world, &polled[given..], began.is_some());
            polled.truncate(given);
            let found = status.is_ok().then(|| check(&mut world, polled)).flatten();
            let waited = match began {
                None if found.is_some() || timeout == Some(Duration::ZERO) => Duration::ZERO,
                None => (began = Some(Instant::now()), Duration::ZERO).1,
                Some(began) => began.elapsed(),
            };
            let left = timeout.map(|timeout| timeout.saturating_sub(waited));
            let outcome = match (status, found) {
                (Err(errno), _) => Some(Err(errno)),
                (_, Some(found)) => Some(Ok(found)),
                _ if left == Some(Duration::ZERO) => Some(Err(Errno::TIMEDOUT)),
                _ => self.inside.is_interrupted().then_some(Err(Errno::INTR)),
            };
            if let Some(outcome) = outcome {
                if began.is_some() {
                    world.sleepers.was_slow = waited > SLOW;
                }
                self.leave(&mut world);
                return outcome;
            }
            sleep = shorter(left, self.prepare(&mut world, polled, waited));
            drop(world);
            if sleep == Some(Duration::ZERO) && (waited > YIELD_AFTER || IS_CROWDED.load(Relaxed)) {
                let before = Instant::now();
                std::thread::yield_now();
                IS_CROWDED.store(before.elapsed() > HANDED_OVER, Relaxed);
            }
        }
    }

    /// `polled` is the watch, and after a sleep the bell and the links.
    #[inline]
    fn take_news(&mut self, world: &mut World, polled: &[pollfd], is_waiting: bool) {
        let has_slept = polled.len() > 1;
        if let Some(index) = self.seat.filter(|_| has_slept) {
            let sleeper = &mut world.sleepers.seats[index];
            sleeper.is_asleep = false;
            if std::mem::take(&mut sleeper.has_rung) || polled[1].revents != 0 {
                sleeper.bell.iter().for_each(own::silence);
            }
            if polled.len() > 2 {
                world.maintain();
            }
        }
        if polled[0].revents != 0 {
            world.look_at_kernel();
        }
        let spins = is_waiting && !has_slept && !IS_CROWDED.load(Relaxed);
        let polls = if spins { POLLS_PER_TURN } else { 1 };
        (0..polls).any(|_| world.skim());
    }

    /// Adds what to poll next, and returns for how long.
    #[inline]
    fn prepare(
        &mut self,
        world: &mut World,
        polled: &mut Polled,
        waited: Duration,
    ) -> Option<Duration> {
        let sleepers = &mut world.sleepers;
        let index = *self.seat.get_or_insert_with(|| sleepers.seats.insert(Sleeper::default()));
        let would_spin = waited < SPIN_FOR && !sleepers.was_slow;
        sleepers.leader.take_if(|leader| would_spin && sleepers.seats[*leader].is_asleep);
        let leads = *sleepers.leader.get_or_insert(index) == index;
        polled.push(readable(if leads { fabric::watch_descriptor() } else { -1 }));
        if leads && would_spin {
            world.service.iter_mut().for_each(|service| service.note_call());
            return Some(Duration::ZERO);
        }
        self.prepare_to_sleep(world, polled, (index, leads))
    }

    fn prepare_to_sleep(
        &mut self,
        world: &mut World,
        polled: &mut Polled,
        (index, leads): (usize, bool),
    ) -> Option<Duration> {
        if !std::mem::replace(&mut self.is_enlisted, true) {
            let bell = world.sleepers.spare_bells.pop().or_else(|| own::bell().ok());
            self.inside.listen_for_signals(bell.as_ref().map(|bell| bell.as_raw_fd()));
            world.sleepers.seats[index].bell = bell;
            for &entry in self.interests {
                world.sleepers_for(entry).into_iter().for_each(|list| list.push(index));
            }
        }
        let bell = world.sleepers.seats[index].bell.as_ref().map(|bell| bell.as_raw_fd());
        polled.push(readable(bell.unwrap_or(-1)));
        let mut longest = bell.is_none().then_some(WITHOUT_A_BELL);
        // The check may have taken more from the links, which could end this very wait.
        let has_news = world.fabric.as_ref().is_some_and(|fabric| fabric.mux.has_changes());
        if !leads {
            world.keep_leader_armed();
        } else if let Some(fabric) = &mut world.fabric {
            longest = shorter(longest, fabric.prepare_to_sleep().unwrap_or(Some(Duration::ZERO)));
            polled.extend(fabric.handles().map(readable));
        }
        world.sleepers.seats[index].is_asleep = true;
        if has_news || self.inside.is_interrupted() { Some(Duration::ZERO) } else { longest }
    }

    #[inline]
    fn leave(&mut self, world: &mut World) {
        if let Some(index) = self.seat.take() {
            if self.is_enlisted {
                self.inside.listen_for_signals(None);
                for &entry in self.interests {
                    world
                        .sleepers_for(entry)
                        .into_iter()
                        .for_each(|it| it.retain(|it| *it != index));
                }
            }
            let sleepers = &mut world.sleepers;
            let bell = sleepers.seats.remove(index).bell;
            let has_room = sleepers.spare_bells.len() < SPARE_BELLS;
            sleepers.spare_bells.extend(bell.filter(|_| has_room));
            // One that has not had to sleep is likely to be back at once.
            if sleepers.leader.take_if(|leader| *leader == index).is_some()
                && self.is_enlisted
                && let Some((heir, _)) = sleepers.seats.iter().next()
            {
                sleepers.wake(heir);
            }
        }
        world.attend();
    }
}

impl Drop for Wait<'_> {
    /// For a thread that is cancelled.
    fn drop(&mut self) {
        if self.seat.is_some() {
            self.leave(&mut world::lock(self.inside));
        }
    }
}
