//! What every rank runs: checked steps, and after any error a recovery and the steps again.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use weftlink::{Any, Collective, Communicator, Error, Op, PeerName, Result, Tuning};
use weftlink_bootstrap::Secret;
use weftlink_collectives::{Chooser, Cluster, Hosts};
use weftlink_engine::{Domain, Endpoint, SharedEndpoint};
use weftlink_transport::{Backend, Options};

use crate::schedule::{Kind, Schedule, Step, Trouble};
use crate::transport::Adapter;
use crate::world::{self, Simulated};

/// Nothing in a schedule takes this long, so a timeout is a hang.
const TIMEOUT: Duration = Duration::from_secs(30);
const MISMATCHES_WITHIN_NS: u64 = 5_000_000_000;
const POISON: u64 = 0xdead;

/// What each agreement and each shrinking gave, in order. The first rank to get there writes it.
type Minutes = Rc<RefCell<Vec<String>>>;

struct Rank {
    rank: usize,
    steps: Vec<Step>,
    trouble: Trouble,
    minutes: Minutes,
    decisions: usize,
    /// The buffers of failed calls, which nothing may touch again.
    returned: Vec<Vec<u64>>,
}

pub(crate) fn run_job(schedule: &Schedule) -> u64 {
    world::create(schedule);
    let mut options = Options::default();
    options.settings.set("WEFTLINK_RAIL_TIMEOUT", "200ms");
    options.settings.set("WEFTLINK_REGISTRATION_CACHE", "off");
    options.settings.set("WEFTLINK_LTTNG", "off");
    let open = |rank| {
        let backend: Arc<dyn Backend> = Arc::new(Adapter(rank));
        let domain = Domain::new(&[backend], None, Secret::from_key(&[1; _])).unwrap();
        domain.simulated(Arc::new(Simulated)).open(&options).unwrap()
    };
    let endpoints = Vec::from_iter((0..schedule.ranks).map(open));
    let addresses = Vec::from_iter(endpoints.iter().map(|endpoint| endpoint.address().clone()));

    // The algorithms follow from these.
    let mut cluster = Cluster::default();
    cluster.host.latency = world::with(|world| f64::from(1 << world.random.u32(..16)));
    let ranks_per_host = world::with(|world| world.random.usize(1..=schedule.ranks));
    let minutes = Minutes::default();
    let program = |(rank, mut endpoint): (usize, Endpoint)| {
        let named = addresses.iter().zip((0..).map(PeerName::Rank));
        let peers =
            Vec::from_iter(named.map(|(it, name)| endpoint.add_peer(it.clone(), Some(name))));
        let hosts = Hosts::new((0..schedule.ranks).map(|rank| rank / ranks_per_host));
        let chooser = Chooser::new(cluster, hosts, Tuning::default());
        endpoint.config_mut().receiver_pulls = world::with(|world| Some(world.random.bool()));
        let (steps, trouble, minutes) =
            (schedule.steps.clone(), schedule.trouble.clone(), minutes.clone());
        move || {
            let endpoint = SharedEndpoint::new(endpoint, TIMEOUT);
            endpoint.join_job(None, &peers, rank);
            let world = Communicator::new(endpoint, peers, rank, chooser);
            Rank { rank, steps, trouble, minutes, decisions: 0, returned: Vec::new() }.run(world);
        }
    };
    world::run(endpoints.into_iter().enumerate().map(program).collect())
}

/// Prints, in a replay.
pub(crate) fn say(words: std::fmt::Arguments<'_>) {
    if std::env::var_os("WEFTLINK_TEST_SEED").is_some() {
        println!("{words}");
    }
}

fn is_dead(rank: usize) -> bool {
    world::with(|world| world.network.dead.contains(&rank))
}

fn now_ns() -> u64 {
    world::with(|world| world.now_ns)
}

fn value(rank: usize, index: usize) -> u64 {
    (index as u64 + 1) << (4 * rank)
}

impl Rank {
    fn run(mut self, mut world: Communicator) {
        for attempt in 0.. {
            assert!(attempt < 10, "it never gets through its steps");
            let began = now_ns();
            let steps = self.steps.clone();
            let mut steps = steps.into_iter().enumerate();
            let result =
                steps.try_for_each(|(index, step)| self.take_step(&world, (attempt, index), step));
            // A rank that has only sent may get through the first before any other has seen a mismatch.
            let result = result.and_then(|()| world.barrier()).and_then(|()| world.barrier());
            self.say(format_args!("attempt {attempt} of {}: {result:?}", world.size()));
            if let Err(error) = &result {
                self.check_error(error, now_ns() - began);
                if !matches!(error, Error::Mismatch(_)) || self.has_messages() {
                    world.abort(error).unwrap();
                }
            }
            let is_mismatched = attempt == 0 && matches!(self.trouble, Trouble::Mismatch { .. });
            assert!(result.is_err() || !is_mismatched, "the mismatch went unnoticed");

            let Some(agreement) = self.decided(world.agree(result.is_ok().into())) else { break };
            assert!(agreement.flags == 0 || result.is_ok());
            agreement.lost.iter().for_each(|&lost| self.check_lost(world.job_rank(lost).unwrap()));
            self.record(format!("{agreement:?}"));
            if agreement.flags == 1 {
                break;
            }
            let Some(smaller) = self.decided(world.shrink()) else { break };
            let members =
                Vec::from_iter((0..smaller.size()).map(|it| smaller.job_rank(it).unwrap()));
            assert_eq!(members[smaller.rank()], self.rank);
            self.record(format!("{members:?}"));
            world = smaller;
        }
        drop(world);
        assert!(self.returned.iter().flatten().all(|&word| word == POISON), "a buffer has changed");
    }

    fn has_messages(&self) -> bool {
        self.steps.iter().any(|step| matches!(step.kind, Kind::Ring | Kind::FromAny))
    }

    fn say(&self, words: std::fmt::Arguments<'_>) {
        let life = if is_dead(self.rank) { " (dead)" } else { "" };
        say(format_args!("{:>12} ns, rank {}{life}: {words}", now_ns(), self.rank));
    }

    /// `None` if this rank is out of the job.
    fn decided<T: std::fmt::Debug>(&self, result: Result<T>) -> Option<T> {
        self.say(format_args!("{result:?}"));
        match result {
            _ if is_dead(self.rank) => None,
            Err(Error::PeerLost { peer, .. }) if peer == PeerName::Rank(self.rank) => {
                self.check_lost(self.rank);
                None
            }
            result => Some(result.unwrap()),
        }
    }

    fn record(&mut self, decision: String) {
        let mut minutes = self.minutes.borrow_mut();
        match minutes.get(self.decisions) {
            Some(first) => assert_eq!(*first, decision, "rank {} has decided otherwise", self.rank),
            None => minutes.push(decision),
        }
        self.decisions += 1;
    }

    fn check_lost(&self, rank: usize) {
        let is_cut = matches!(self.trouble, Trouble::Cut(pair, _) if pair.contains(&rank));
        assert!(is_dead(rank) || is_cut, "rank {} takes rank {rank} for lost", self.rank);
    }

    fn check_error(&self, error: &Error, took_ns: u64) {
        match (error, &self.trouble) {
            _ if is_dead(self.rank) => {}
            (Error::PeerLost { peer: PeerName::Rank(rank), .. }, _) => self.check_lost(*rank),
            (Error::Mismatch(_) | Error::Abandoned { .. }, Trouble::Mismatch { .. }) => {
                assert!(error.to_string().contains("calls do not agree"), "{error}");
                assert!(took_ns < MISMATCHES_WITHIN_NS, "it took {took_ns} ns to find: {error}");
            }
            _ => panic!("rank {}: {error}", self.rank),
        }
    }

    fn take_step(
        &mut self,
        world: &Communicator,
        (attempt, index): (usize, usize),
        mut step: Step,
    ) -> Result<()> {
        if attempt == 0 && self.trouble == (Trouble::Mismatch { rank: self.rank, step: index }) {
            match (world::with(|world| world.random.u32(..3)), step.kind) {
                (0, Kind::Broadcast | Kind::Reduce) => step.root += 1,
                (1, kind) => {
                    step.kind = if kind == Kind::Scan { Kind::Broadcast } else { Kind::Scan }
                }
                _ => step.count = if step.count < 100 { step.count * 300 } else { 1 },
            }
        }
        let (rank, size, count) = (world.rank(), world.size(), step.count);
        let len = if step.kind == Kind::Alltoall { count * size } else { count };
        let input = Vec::from_iter((0..len).map(|index| value(rank, index)));
        let mut output = input.clone();
        let root = step.root % size;
        let result = exchange(world, (step.kind, root, index as u64), &input, &mut output);
        let sum = |ranks: usize, index| (0..ranks).map(|rank| value(rank, index)).sum();
        let expected = |index: usize| match step.kind {
            Kind::Reduce | Kind::FromAny if rank != root => value(rank, index),
            Kind::Allreduce | Kind::TwoInFlight | Kind::Reduce | Kind::FromAny => sum(size, index),
            Kind::Broadcast => value(root, index),
            Kind::Scan => sum(rank + 1, index),
            Kind::Alltoall => value(index / count, rank * count + index % count),
            Kind::Ring => value((rank + size - 1) % size, index),
        };
        if result.is_ok() {
            assert!(
                output.iter().copied().eq((0..len).map(expected)),
                "{step:?} is wrong at rank {rank}"
            );
        } else {
            self.returned.extend([input, output].map(|mut buffer| {
                buffer.fill(POISON);
                buffer
            }));
        }
        result
    }
}

fn exchange(
    world: &Communicator,
    (kind, root, tag): (Kind, usize, u64),
    input: &[u64],
    output: &mut [u64],
) -> Result<()> {
    let (rank, size) = (world.rank(), world.size());
    match kind {
        Kind::Allreduce => world.allreduce(input, output, Op::Sum),
        Kind::Broadcast => world.broadcast(output, root),
        Kind::Reduce if rank == root => {
            world.run(&Collective::reduce(Op::Sum, root), (input, output))
        }
        Kind::Reduce => world.run(&Collective::reduce(Op::Sum, root), (input, &mut [][..])),
        Kind::Scan => world.run(&Collective::scan(Op::Sum), (input, output)),
        Kind::Alltoall => world.alltoall(input, output),
        Kind::TwoInFlight => world.scope(|scope| {
            world.start_in(scope, &Collective::allreduce(Op::Sum), (input, output))?;
            world.start(&Collective::barrier(), ()).wait().0
        }),
        Kind::Ring => world.scope(|scope| {
            scope.recv(output, (rank + size - 1) % size, tag)?;
            scope.send(input, (rank + 1) % size, tag).map(drop)
        }),
        Kind::FromAny if rank != root => world.send(input, root, tag),
        Kind::FromAny => (1..size).try_for_each(|_| {
            let mut part = vec![0; output.len()];
            world.recv(&mut part, Any, tag)?;
            output.iter_mut().zip(part).for_each(|(sum, word)| *sum += word);
            Ok(())
        }),
    }
}
