//! Offloaded collectives advance without their callers.

use std::os::unix::fs::FileExt;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use weftlink::{Collective, Op, SharedBuffer};

use super::{Cast, MAX_QUEUE};
use crate::harness::{Fabric, assert_same, named_backend, noise, scaled, side_channel};

/// What a rank gets in an all-to-all of each rank's noise.
fn exchanged(rank: usize, ranks: usize, block: usize) -> Vec<u8> {
    let from = |other: usize| noise(other as u64, ranks * block)[rank * block..][..block].to_vec();
    (0..ranks).flat_map(from).collect()
}

/// Watches a buffer that is in use, as a debugger would.
fn wait_until_it_holds(process: &str, address: u64, expected: &[u8]) {
    let memory = std::fs::File::open(format!("/proc/{process}/mem")).unwrap();
    let mut seen = vec![0; expected.len()];
    side_channel::wait_until(|| {
        memory.read_exact_at(&mut seen, address).map(|()| seen == expected).unwrap()
    });
}

#[test]
fn an_all_to_all_ends_while_every_client_is_stopped() {
    const SERVER: usize = 3;
    // The other fabrics need the client's thread.
    let fabric = if named_backend() == Some("verbs") { Fabric::Tcp } else { Fabric::Shm };
    Cast::new(3, 1, fabric).run(|client| {
        let (rank, block) = (client.world.rank(), scaled(1 << 20, 300_000) + 1);
        let Some(pair) = client.world.split((rank < 2).then_some(0), 0).unwrap() else {
            let places = [0, 1].map(|rank| side_channel::read(&format!("buffer {rank}")));
            side_channel::stop(SERVER);
            side_channel::announce("the server is stopped");
            for rank in 0..2 {
                side_channel::wait_for(&format!("posted {rank}"));
                side_channel::stop(rank);
            }
            side_channel::resume(SERVER);
            for (rank, place) in places.iter().enumerate() {
                let (process, address) = place.split_once(' ').unwrap();
                wait_until_it_holds(process, address.parse().unwrap(), &exchanged(rank, 2, block));
            }
            side_channel::announce("it has ended");
            return (0..2).for_each(side_channel::resume);
        };
        // Where Yama is absent this fails, and nothing needs it.
        let _ = rustix::process::set_ptracer(rustix::process::PTracer::Any);
        let offloaded = client.offload(&pair).unwrap();
        let [mut input, output] = [(); 2].map(|()| SharedBuffer::<u8>::zeroed(2 * block).unwrap());
        input.copy_from_slice(&noise(rank as u64, 2 * block));
        side_channel::write(
            &format!("buffer {rank}"),
            &format!("{} {}", std::process::id(), output.as_ptr().addr()),
        );
        side_channel::wait_for("the server is stopped");
        let request = offloaded.start(&Collective::alltoall(), (input, output));
        side_channel::announce(&format!("posted {rank}"));
        side_channel::wait_for("it has ended");
        let (result, (_, output)) = request.wait();
        result.unwrap();
        assert_same(&output, &exchanged(rank, 2, block), "the output");
    });
}

#[test]
fn it_advances_on_the_heap_while_the_caller_makes_no_call() {
    for fabric in [Fabric::Shm, Fabric::Tcp] {
        Cast::new(2, 1, fabric).run(|client| {
            let (offloaded, block) = (client.offload(&client.world).unwrap(), 1 << 19);
            let (rank, mut memory) = (offloaded.rank(), vec![0u8; 5 * block]);
            // Not whole pages, for those alone would need no thread on URMA.
            let skipped = memory.as_ptr().align_offset(64 << 10) + 24;
            let (input, output) = memory[skipped..][..4 * block].split_at_mut(2 * block);
            input.copy_from_slice(&noise(rank as u64, 2 * block));
            let address = output.as_ptr().addr() as u64;
            let result = offloaded.scope(|scope| {
                offloaded.start_in(scope, &Collective::alltoall(), (&*input, output))?;
                wait_until_it_holds("self", address, &exchanged(rank, 2, block));
                Ok(())
            });
            result.unwrap();
        });
    }
}

#[test]
fn more_than_the_servers_queue_are_tested_awaited_or_waited_for_in_any_order() {
    for fabric in [Fabric::Shm, Fabric::Tcp] {
        Cast::new(2, 1, fabric).run(|client| {
            let (offloaded, sum) =
                (client.offload(&client.world).unwrap(), Collective::allreduce(Op::Sum));
            let start =
                |index: usize| (index, offloaded.start(&sum, vec![index as u64; 1 + 100 * index]));
            let mut requests = Vec::from_iter((0..3 * MAX_QUEUE).map(start));
            fastrand::Rng::with_seed(offloaded.rank() as u64).shuffle(&mut requests);
            // They outlive their communicator.
            drop(offloaded);
            for (index, mut request) in requests {
                let (result, sums) = match index % 3 {
                    0 => request.wait(),
                    1 => {
                        side_channel::wait_until(|| request.is_done());
                        request.wait()
                    }
                    _ => {
                        let mut request = pin!(request);
                        loop {
                            match request.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                                Poll::Ready(ended) => break ended,
                                Poll::Pending => std::thread::yield_now(),
                            }
                        }
                    }
                };
                result.unwrap();
                assert_eq!(sums, vec![2 * index as u64; 1 + 100 * index]);
            }
        });
    }
}
