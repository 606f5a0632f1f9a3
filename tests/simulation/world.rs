//! The clock, and the ranks as coroutines that take turns by it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use corosensei::{Coroutine, CoroutineResult, Yielder};
use fastrand::Rng;
use weftlink_engine::Environment;

use crate::network::{Action, Network};
use crate::schedule::Schedule;

/// Far beyond the job's timeout.
const END_OF_TIME_NS: u64 = 600_000_000_000;
const LONGEST_TURN_NS: u64 = 400;

thread_local!(static WORLD: RefCell<Option<World>> = const { RefCell::new(None) });

pub(crate) struct World {
    pub(crate) random: Rng,
    pub(crate) now_ns: u64,
    pub(crate) network: Network,
    epoch: Instant,
    /// By time, and then in the order in which they were planned.
    agenda: BTreeMap<(u64, u64), Action>,
    planned: u64,
    ranks: Vec<Turn>,
    running: Option<(usize, *const Yielder<(), ()>)>,
    digest: u64,
}

#[derive(Clone, Copy, Default)]
struct Turn {
    at_ns: u64,
    /// An event brings its turn forward.
    is_asleep: bool,
    paused_until_ns: u64,
}

pub(crate) fn with<T>(action: impl FnOnce(&mut World) -> T) -> T {
    WORLD.with_borrow_mut(|world| action(world.as_mut().unwrap()))
}

impl World {
    pub(crate) fn plan(&mut self, at_ns: u64, action: Action) {
        self.planned += 1;
        self.agenda.insert((at_ns, self.planned), action);
    }

    pub(crate) fn wake(&mut self, rank: usize) {
        let turn = &mut self.ranks[rank];
        if std::mem::take(&mut turn.is_asleep) {
            turn.at_ns = turn.at_ns.min(self.now_ns + self.random.u64(..20_000));
        }
    }

    pub(crate) fn pause(&mut self, rank: usize, nanoseconds: u64) {
        self.ranks[rank].paused_until_ns = self.now_ns + nanoseconds;
    }

    /// Lets the network act until some rank's turn has come.
    fn next_turn(&mut self) -> Option<usize> {
        loop {
            let times = self.ranks.iter().map(|turn| turn.at_ns.max(turn.paused_until_ns));
            let (at_ns, rank) = times.zip(0..).min().filter(|&(at_ns, _)| at_ns < u64::MAX)?;
            let due = self.agenda.first_entry().filter(|entry| entry.key().0 <= at_ns);
            let due = due.map(|entry| entry.remove_entry());
            self.now_ns = self.now_ns.max(due.as_ref().map_or(at_ns, |(key, _)| key.0));
            assert!(self.now_ns < END_OF_TIME_NS, "rank {rank} never ends");
            self.digest = (self.digest ^ self.now_ns ^ rank as u64).wrapping_mul(0x100_0000_01b3);
            match due {
                Some((_, action)) => self.act(action),
                None => return Some(rank),
            }
        }
    }
}

/// Lets the others run. A rank that sleeps is woken by an event, and any other is back at once.
pub(crate) fn yield_turn(sleep: Option<Duration>) {
    let running = with(|world| {
        let (rank, _) = world.running?;
        let sleep = sleep.filter(|_| !world.network.has_events_for(rank));
        let pause =
            sleep.map_or(0, |it| it.as_nanos() as u64) + world.random.u64(1..LONGEST_TURN_NS);
        (world.ranks[rank].at_ns, world.ranks[rank].is_asleep) =
            (world.now_ns + pause, sleep.is_some());
        world.running
    });
    if let Some((_, yielder)) = running {
        // SAFETY: it is that of the coroutine which is running.
        unsafe { &*yielder }.suspend(());
        with(|world| world.running = running);
    }
}

pub(crate) struct Simulated;

impl Environment for Simulated {
    fn now(&self) -> Instant {
        with(|world| world.epoch + Duration::from_nanos(world.now_ns))
    }

    fn sleep(&self, longest: Duration) {
        yield_turn(Some(longest));
    }

    fn endpoint_id(&self) -> [u8; 16] {
        with(|world| world.random.u128(..).to_le_bytes())
    }
}

pub(crate) fn create(schedule: &Schedule) {
    WORLD.set(Some(World {
        random: Rng::with_seed(!schedule.seed),
        now_ns: 0,
        network: Network::new(schedule),
        epoch: Instant::now(),
        agenda: BTreeMap::new(),
        planned: 0,
        ranks: vec![Turn::default(); schedule.ranks],
        running: None,
        digest: 0,
    }));
}

/// Runs every rank's program to its end, and gives a digest of all that has happened.
pub(crate) fn run<P: FnOnce() + 'static>(programs: Vec<P>) -> u64 {
    let start = |(rank, program): (usize, P)| {
        let program = Box::new(program);
        Coroutine::new(move |yielder: &Yielder<(), ()>, ()| {
            with(|world| world.running = Some((rank, yielder)));
            program();
        })
    };
    // After a panic, the others cannot be unwound: their destructors wait.
    let mut ranks =
        std::mem::ManuallyDrop::new(Vec::from_iter(programs.into_iter().enumerate().map(start)));
    while let Some(rank) = with(World::next_turn) {
        if ranks[rank].resume(()) == CoroutineResult::Return(()) {
            with(|world| world.ranks[rank] = Turn { at_ns: u64::MAX, ..Turn::default() });
        }
    }
    drop(std::mem::ManuallyDrop::into_inner(ranks));
    WORLD.take().unwrap().digest
}
