//! Collectives that are under way while the rank does something else.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use fastrand::Rng;
use weftlink::{Collective, Communicator, Error, Op, Request, UserOp};

use crate::harness::{Fabric, Job, exit_rank, scaled, side_channel};

/// Long enough to need its receivers, on any fabric.
const LONG: usize = 200_000;

fn start_sum(world: &Communicator, value: u64, count: usize) -> Request<Vec<u64>> {
    world.start(&Collective::allreduce(Op::Sum), vec![value; count])
}

#[track_caller]
fn assert_sum(world: &Communicator, request: Request<Vec<u64>>, value: u64) {
    let (result, sums) = request.wait();
    result.unwrap();
    assert!(sums.iter().all(|&sum| sum == value * world.size() as u64));
}

#[test]
fn any_number_on_several_communicators_are_waited_for_in_any_order() {
    for (size, fabric) in [(2, Fabric::Tcp), (3, Fabric::ChaosShm(3)), (5, Fabric::Mixed)] {
        Job::new(size, fabric).run(|world| {
            let half = world.split(Some(world.rank() as u64 % 2), 0).unwrap().unwrap();
            let communicators = [world.duplicate().unwrap(), half, world];
            // Ranks start on the communicators in different orders, and wait in different orders.
            let mut own = Rng::with_seed(communicators[2].rank() as u64);
            let mut order = [0, 1, 2].repeat(scaled(700, 30));
            own.shuffle(&mut order);
            let mut started = [0; 3];
            let start = |&which: &usize| {
                started[which] += 1;
                let count = if started[which] % 100 == 20 { LONG } else { started[which] % 7 };
                let value = (3 * started[which] + which) as u64;
                (which, start_sum(&communicators[which], value, count), value)
            };
            let mut requests: Vec<_> = order.iter().map(start).collect();
            communicators[2].barrier().unwrap();
            own.shuffle(&mut requests);
            for (which, request, value) in requests {
                assert_sum(&communicators[which], request, value);
            }
        });
    }
}

#[test]
fn they_advance_in_every_kind_of_wait() {
    let waits: [fn(&Communicator, &weftlink::Window); 5] = [
        |world, _| drop(world.recv(&mut [0u8], 1, 0)),
        |world, _| drop((world.probe(1, 0).unwrap(), world.recv(&mut [0u8], 1, 0))),
        |world, _| {
            while world.try_probe(1, 0).unwrap().is_none() {}
            world.recv(&mut [0u8], 1, 0).unwrap();
        },
        |world, _| drop(block_on(world.start_recv(vec![0u8], 1, 0))),
        |world, window| {
            while window.fetch_add(0, 0, 0).unwrap() < 5 {}
            world.recv(&mut [0u8], 1, 0).unwrap();
        },
    ];
    for fabric in [Fabric::Shm, Fabric::Tcp] {
        Job::new(2, fabric).run(|world| {
            let (other, window) = (world.duplicate().unwrap(), world.window(8).unwrap());
            let add = UserOp::commutative(|left: &[u64], right| {
                left.iter().zip(right).for_each(|(left, right)| *right += left);
            });
            for wait in waits {
                let request = start_sum(&other, 3, LONG);
                let own = other.start(&Collective::allreduce(&add), vec![4; LONG]);
                // Rank 0 waits for a message that is sent only when both collectives have ended.
                if world.rank() == 0 {
                    wait(&world, &window);
                }
                assert_sum(&other, own, 4);
                assert_sum(&other, request, 3);
                if world.rank() == 1 {
                    window.fetch_add(1, 0, 0).unwrap();
                    world.send(&[0u8], 0, 0).unwrap();
                }
            }
            world.barrier().unwrap();
        });
    }
}

fn block_on<F: Future>(future: F) -> F::Output {
    struct Unpark(std::thread::Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (waker, mut future) = (Waker::from(Arc::new(Unpark(std::thread::current()))), pin!(future));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => std::thread::park(),
        }
    }
}

#[test]
fn they_are_futures() {
    Job::new(3, Fabric::any()).run(|world| {
        let mut persistent =
            world.persistent(&Collective::scan(Op::Sum), vec![0u64; LONG]).unwrap();
        for late in 0..3 {
            if world.rank() == late {
                std::thread::sleep(Duration::from_millis(20));
            }
            let request = start_sum(&world, 2, LONG);
            persistent.input_mut().unwrap().fill(1);
            persistent.start().unwrap();
            assert_fails!(persistent.start(), Error::Argument(_), "running");
            assert_fails!(persistent.output(), Error::Argument(_), "running");
            let (scanned, (summed, sums)) =
                block_on(async { ((&mut persistent).await, request.await) });
            scanned.and(summed).unwrap();
            assert_eq!(
                (sums[LONG - 1], persistent.output().unwrap()[0]),
                (6, world.rank() as u64 + 1)
            );
        }
    });
}

#[test]
fn threads_run_them_at_once_on_their_own_communicators() {
    Job::new(2, Fabric::any()).run(|world| {
        let communicators = [(); 3].map(|()| world.duplicate().unwrap());
        std::thread::scope(|threads| {
            for own in &communicators {
                threads.spawn(move || {
                    let add = UserOp::commutative(|left: &[u64], right| right[0] += left[0]);
                    for value in 0..scaled(200, 20) as u64 {
                        let (request, mut sum) = (start_sum(own, value, 100), [value]);
                        own.allreduce_in_place(&mut sum, &add).unwrap();
                        own.barrier().unwrap();
                        assert_eq!(sum, [2 * value]);
                        assert_sum(own, request, value);
                    }
                });
            }
        });
    });
}

#[test]
fn one_that_is_dropped_runs_to_its_end_even_as_its_rank_finishes() {
    Job::new(3, Fabric::any()).run(|world| {
        let request = start_sum(&world, 5, LONG);
        if world.rank() != 0 {
            return assert_sum(&world, request, 5);
        }
        drop((request, world));
    });
}

#[test]
fn a_scope_that_ends_early_cancels_them_and_the_others_hear_of_it() {
    Job::new(3, Fabric::any()).run(|world| {
        let own = world.duplicate().unwrap();
        let mut data = vec![1u64; LONG];
        if world.rank() == 0 {
            let result: weftlink::Result<()> = world.scope(|scope| {
                own.start_in(scope, &Collective::allreduce(Op::Sum), &mut data)?;
                // Far more than run at once, so that some are cancelled in their queue.
                (0..20)
                    .try_for_each(|_| own.start_in(scope, &Collective::barrier(), ()).map(drop))?;
                Err(Error::StaleRequest)
            });
            assert_fails!(result, Error::StaleRequest);
            assert_fails!(own.barrier(), Error::Cancelled(_), "allreduce");
            data.fill(7);
            side_channel::announce("cancelled");
        } else {
            side_channel::wait_for("cancelled");
            let result = own.allreduce_in_place(&mut data, Op::Sum);
            assert_fails!(result, Error::Abandoned { .. }, "rank 0", "cancelled");
        }
        world.barrier().unwrap();
        assert!(world.rank() != 0 || data.iter().all(|&value| value == 7));
    });
}

#[test]
fn a_rank_that_dies_fails_all_that_are_in_flight() {
    Job::new(3, Fabric::any()).run(|world| {
        world.alltoall_in_place(&mut [0u8; 3]).unwrap();
        if world.rank() == 2 {
            side_channel::wait_for("started 0");
            side_channel::wait_for("started 1");
            exit_rank();
        }
        let requests: Vec<_> = (0..20).map(|_| start_sum(&world, 1, 1000)).collect();
        side_channel::announce(&format!("started {}", world.rank()));
        for request in requests.into_iter().rev() {
            let (result, buffer) = request.wait();
            assert_fails!(result, Error::PeerLost { .. }, "rank 2");
            assert_eq!(buffer.len(), 1000);
        }
    });
}

#[test]
fn one_that_times_out_names_the_rank_that_it_waits_for() {
    let job =
        Job::new(2, Fabric::Shm).variables(|it| drop(it.insert("WEFTLINK_TIMEOUT", "3s".into())));
    job.run(|world| {
        world.barrier().unwrap();
        if world.rank() == 0 {
            let (result, _) = start_sum(&world, 1, 4).wait();
            assert_fails!(result, Error::Timeout { .. }, "rank 1 in allreduce (sum) of 4 u64");
            side_channel::announce("timed out");
        } else {
            side_channel::wait_for("timed out");
            assert_fails!(world.barrier(), Error::Mismatch(_) | Error::Abandoned { .. }, "rank 0");
        }
    });
}
