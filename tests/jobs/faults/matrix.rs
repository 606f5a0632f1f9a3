//! Each rank is killed or stopped, at some moment of each kind of traffic.

use std::sync::Arc;
use std::time::Duration;

use weftlink::transport::{self, Backend, Device, Options, Transport};
use weftlink::{Builder, Communicator, Error, Op, Result, Window};

use super::{assert_consists_of, assert_lost, short_timeout};
use crate::common::{is_long_run, named_backend, scale};
use crate::harness::{
    Fabric, Job, make_progress_until, meet_making_progress, scaled, side_channel,
};

const SIZE: usize = 3;
const POISON: u32 = 0xdead;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Kill,
    Stop,
}

impl Fault {
    fn strike(self) {
        side_channel::publish_shared_files();
        match self {
            Self::Kill => side_channel::kill_this_rank(),
            Self::Stop => side_channel::stop_this_rank(),
        }
    }
}

/// Runs `body` for each fault, victim and fabric. The sample has each fault once.
fn for_each_case(offset: usize, body: impl Fn(Job, Fault, usize)) {
    let fabrics =
        if named_backend().is_some() { &[Fabric::Tcp][..] } else { &[Fabric::Shm, Fabric::Tcp] };
    for (index, fault) in [Fault::Kill, Fault::Stop].into_iter().enumerate() {
        let cases =
            fabrics.iter().flat_map(|&fabric| (0..SIZE).map(move |victim| (fabric, victim)));
        let sampled = (offset + 4 * index) % (fabrics.len() * SIZE);
        for (_, (fabric, victim)) in cases.enumerate().filter(|it| is_long_run() || it.0 == sampled)
        {
            body(
                Job::new(SIZE, fabric).killing((fault == Fault::Kill).then_some(victim)),
                fault,
                victim,
            );
        }
    }
}

/// A backend that is struck as it is opened, when the ranks have met and have yet to swap addresses.
struct Struck(Arc<dyn Backend>, Fault);

impl Backend for Struck {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn devices(&self, options: &Options) -> transport::Result<Vec<Device>> {
        self.0.devices(options)
    }

    fn open(&self, device: &Device, options: &Options) -> transport::Result<Box<dyn Transport>> {
        self.1.strike();
        self.0.open(device, options)
    }
}

/// Waits until the survivors have all got here, and then lets a stopped victim go on.
fn release(rank: usize, fault: Fault, victim: usize) {
    side_channel::meet("failed", rank - usize::from(rank > victim), SIZE - 1);
    if fault == Fault::Stop && rank == (victim + 1) % SIZE {
        side_channel::resume(victim);
    }
}

#[test]
fn during_start_up() {
    for_each_case(0, |job, fault, victim| {
        job.run_unstarted(|rank, mut builder: Builder| {
            side_channel::meet("started", rank, SIZE);
            if rank == victim {
                let name = std::env::var("WEFTLINK_BACKEND").unwrap();
                let backend = weftlink::find_backends(&name).unwrap().remove(0);
                return drop(
                    builder.register(Arc::new(Struck(backend, fault))).init().unwrap_err(),
                );
            } else if fault == Fault::Stop {
                builder = builder.timeout(2 * short_timeout());
            }
            assert_fails!(builder.init(), Error::StartUp(_), format!("rank {victim}"));
            release(rank, fault, victim);
        });
    });
}

/// One round of traffic, which needs every rank and checks its results. The buffer has a block for each.
type Round = fn(&Communicator, &Window, u32, &mut [u32]) -> Result<()>;

fn during(offset: usize, block: usize, round: Round) {
    for_each_case(offset, |job, fault, victim| {
        job.run(|world| {
            println!("{fault:?} rank {victim}");
            let mut window = world.window(SIZE * block * size_of::<u32>()).unwrap();
            let mut buffer = vec![0; SIZE * block];
            round(&world, &window, 0, &mut buffer).unwrap();
            meet_making_progress(&world, "warm");
            if world.rank() == victim {
                let delay = Duration::from_micros(fastrand::u64(..5000 * scale() as u64));
                // Struck inside that provider, a rank may hold a lock that the others spin on.
                let is_fragile = std::env::var("FI_PROVIDER").is_ok_and(|it| it == "shm");
                let endpoint = is_fragile.then(|| world.channel().endpoint().clone());
                std::thread::spawn(move || {
                    std::thread::sleep(delay);
                    // SAFETY: the endpoint stays in its place.
                    let _outside = endpoint.as_ref().map(|it| unsafe { it.lock_endpoint() });
                    fault.strike();
                });
            }
            let is_impatient = fault == Fault::Stop && world.rank() != victim;
            let handle = world.with_timeout(if is_impatient {
                short_timeout()
            } else {
                crate::harness::TIMEOUT
            });
            if is_impatient {
                window.set_timeout(short_timeout());
            }
            let error = (1..)
                .try_for_each(|number| round(&handle, &window, number, &mut buffer))
                .unwrap_err();
            buffer.fill(POISON);
            if world.rank() == victim {
                return side_channel::announce("awake");
            }
            assert!(error.to_string().contains(&format!("rank {victim}")), "{error}");
            world.abort(&error).unwrap();
            if fault == Fault::Kill {
                assert_lost(Err::<(), _>(error), victim);
            } else {
                make_progress_until_all_have_failed(&world, victim);
                release(world.rank(), fault, victim);
                make_progress_until(&world, "awake");
            }
            let survivors = Vec::from_iter((0..SIZE).filter(|&rank| rank != victim));
            assert_consists_of(&world.shrink().unwrap(), &survivors);
            assert!(buffer.iter().all(|&word| word == POISON), "the buffer changed after its call");
        });
    });
}

fn make_progress_until_all_have_failed(world: &Communicator, victim: usize) {
    side_channel::announce(&format!("error {}", world.rank()));
    (0..SIZE)
        .filter(|&rank| rank != victim)
        .for_each(|rank| make_progress_until(world, &format!("error {rank}")));
}

fn assert_blocks(buffer: &[u32], number: u32) {
    for (rank, block) in (0..).zip(buffer.chunks(buffer.len() / SIZE)) {
        assert!(block.iter().all(|&word| word == number + rank), "block {rank} is wrong");
    }
}

fn exchange(world: &Communicator, _: &Window, number: u32, buffer: &mut [u32]) -> Result<()> {
    let own = vec![number + world.rank() as u32; buffer.len() / SIZE];
    world.scope(|scope| {
        buffer.chunks_mut(own.len()).enumerate().try_for_each(|(rank, block)| {
            scope.recv(block, rank, 0)?;
            scope.send(&own, rank, 0).map(drop)
        })
    })?;
    assert_blocks(buffer, number);
    Ok(())
}

#[test]
fn during_eager_messages() {
    during(1, 20, exchange);
}

#[test]
fn during_rendezvous() {
    during(2, scaled(1 << 20, 200_000), exchange);
}

#[test]
fn during_one_sided_accesses() {
    during(3, scaled(100_000, 20_000), |world, window, number, buffer| {
        let own = vec![number + world.rank() as u32; buffer.len() / SIZE];
        for rank in 0..SIZE {
            window.put(&own, rank, world.rank() * size_of_val(&own[..]))?;
            window.flush(rank)?;
        }
        world.barrier()?;
        window.get(buffer, (world.rank() + 1) % SIZE, 0)?;
        world.barrier()?;
        assert_blocks(buffer, number);
        Ok(())
    });
}

#[test]
fn during_collectives() {
    during(4, scaled(500_000, 200_000), |world, _, number, buffer| {
        let own = vec![number + world.rank() as u32; buffer.len() / SIZE];
        world.allgather(&own, buffer)?;
        assert_blocks(buffer, number);
        for len in [1, buffer.len()] {
            buffer[..len].fill(number);
            world.allreduce_in_place(&mut buffer[..len], Op::Sum)?;
            assert!(buffer[..len].iter().all(|&sum| sum == number * SIZE as u32));
        }
        Ok(())
    });
}
