//! What goes wrong with a client or a server is a named error, and stays within its job.

use std::time::Duration;

use weftlink::{Collective, Error, Op, PeerName, SharedBuffer};

use super::Cast;
use crate::harness::{Fabric, side_channel};

const FABRICS: [Fabric; 2] = [Fabric::Shm, Fabric::Tcp];

#[test]
fn a_rank_that_cannot_use_its_server_fails_the_set_up_on_all() {
    Cast::new(2, 1, Fabric::any()).run(|client| {
        let (world, is_odd_one) = (&client.world, client.world.rank() == 1);
        let (_reservation, vacant) = crate::harness::reserve_port([127, 0, 0, 1].into());
        let (vacant, server) = (vacant.to_string(), &*client.server);
        for (server, secret, depth, words) in [
            (&*vacant, None, 1, "start `weftlink offload serve` there"),
            ("127.0.0.1:port", None, 1, "give HOST or HOST:PORT"),
            (server, Some("not the server's secret"), 1, "WEFTLINK_SECRET is not ours"),
            (server, None, super::MAX_QUEUE + 1, "raise its --max-queue"),
        ] {
            if is_odd_one {
                let builder =
                    secret.iter().fold(client.builder.clone(), |it, text| it.secret(text));
                let result = builder.offload_at_depth(world, Ok(server), depth);
                assert_fails!(result, Error::NoConnection { .. } | Error::Argument(_), words);
            } else {
                assert_fails!(client.offload(world), Error::Abandoned { .. }, "rank 1", words);
            }
        }
        client.offload(world).unwrap().barrier().unwrap();
    });
}

#[test]
fn calls_that_differ_are_shown_and_spare_other_communicators() {
    for fabric in FABRICS {
        Cast::new(2, 1, fabric).run(|client| {
            let rank = client.world.rank();
            // The first chunks of both are alike.
            let mut data = vec![1u32; (1 + rank) << 17];
            let result =
                client.offload(&client.world).unwrap().allreduce_in_place(&mut data, Op::Sum);
            assert_fails!(result, Error::Mismatch(_), "131072", "262144");

            let offloaded = client.offload(&client.world).unwrap();
            let result = offloaded.broadcast(&mut [0u8; 9], 1 - rank);
            assert_fails!(result, Error::Mismatch(_), "root 0", "root 1");
            assert_fails!(offloaded.barrier(), Error::Mismatch(_));
            client.world.barrier().unwrap();
        });
    }
}

#[test]
fn a_dead_client_fails_its_own_job_alone() {
    for fabric in FABRICS {
        Cast::new(3, 1, fabric).killing(1).run(|client| {
            let rank = client.world.rank();
            let job = client.world.split(Some(rank as u64 / 2), 0).unwrap().unwrap();
            let (offloaded, sum) = (client.offload(&job).unwrap(), Collective::allreduce(Op::Sum));
            if rank == 1 {
                let _pending = offloaded.start(&sum, SharedBuffer::<u8>::zeroed(1 << 20).unwrap());
                side_channel::wait_for("rank 2 is attached");
                side_channel::wait_for("rank 0 is attached");
                side_channel::kill_this_rank();
            }
            side_channel::announce(&format!("rank {rank} is attached"));
            side_channel::wait_for_exit(1);
            let mut data = vec![7u8; 1 << 20];
            // The first may be served from what the dead rank had mapped.
            let result = offloaded.run(&sum, &mut data[..]).and_then(|()| offloaded.barrier());
            match rank {
                0 => assert_fails!(result, Error::PeerLost { peer: PeerName::Rank(1), .. }),
                _ => assert!(result.is_ok() && data == [7; 1 << 20], "{result:?}"),
            }
        });
    }
}

#[test]
fn a_server_that_dies_or_is_ended_fails_what_is_pending() {
    for (fabric, fate) in [(Fabric::Shm, "kill"), (Fabric::Tcp, "kill"), (Fabric::Shm, "end")] {
        let cast = Cast { killed: (fate == "kill").then_some(2), ..Cast::new(2, 2, fabric) };
        cast.run(|client| {
            let offloaded = client.offload(&client.world).unwrap();
            offloaded.barrier().unwrap();
            side_channel::meet("linked", offloaded.rank(), 2);
            if offloaded.rank() == 0 {
                let request = offloaded.start(&Collective::allreduce(Op::Sum), vec![1u8; 1 << 20]);
                side_channel::announce(&format!("{fate} 2"));
                assert_fails!(
                    request.wait().0,
                    Error::PeerLost { .. } | Error::Abandoned { .. },
                    "offload server"
                );
                side_channel::announce("it has failed");
            } else {
                side_channel::wait_for("it has failed");
                let result = offloaded.allreduce_in_place(&mut vec![1u8; 1 << 20], Op::Sum);
                assert_fails!(
                    result,
                    Error::PeerLost { .. } | Error::Abandoned { .. },
                    "rank 0",
                    "offload server"
                );
            }
            client.world.barrier().unwrap();
        });
    }
}

#[test]
fn a_timeout_names_the_rank_that_has_not_come() {
    Cast::new(2, 1, Fabric::any()).run(|client| {
        let offloaded = client.offload(&client.world).unwrap();
        if offloaded.rank() == 0 {
            let result = offloaded.with_timeout(Duration::from_secs(1)).barrier();
            assert_fails!(result, Error::Timeout { .. }, "rank 1 in barrier");
        }
        client.world.barrier().unwrap();
        assert_fails!(
            offloaded.barrier(),
            Error::Timeout { .. } | Error::Abandoned { .. },
            "rank 1 in barrier"
        );
    });
}

#[test]
fn a_server_that_wakes_after_the_timeout_changes_no_buffer() {
    for fabric in FABRICS {
        Cast::new(1, 1, fabric).run(|client| {
            let [mut input, mut output] =
                [(); 2].map(|()| SharedBuffer::<u8>::zeroed(32 << 20).unwrap());
            input.fill(1);
            let offloaded =
                client.offload(&client.world).unwrap().with_timeout(Duration::from_millis(200));
            let address = output.as_mut_ptr();
            let request = offloaded.start(&Collective::alltoall(), (input, output));
            // Then it is most likely stopped in the midst of a write.
            // SAFETY: the request keeps the buffer, and this only watches a byte change.
            while unsafe { address.add(1 << 20).read_volatile() } == 0 {
                std::thread::yield_now();
            }
            side_channel::stop(1);
            let (result, (_, mut output)) = request.wait();
            if result.is_err() {
                assert_fails!(result, Error::Timeout { .. }, "the offload server in alltoall");
            }
            output.fill(2);
            side_channel::resume(1);
            client.offload(&client.world).unwrap().barrier().unwrap();
            assert!(output.iter().all(|&byte| byte == 2));
        });
    }
}
