//! The safe API on a backend that Miri can run. `scripts/test-miri` runs it there.
//!
//! Buffers are freed as soon as the API gives them back, so that Miri sees any later access.

mod fabric;
mod job;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use weftlink::reshard::{Layout, Mesh, Placement};
use weftlink::{Any, Blocks, Collective, Communicator, Error, Op, UserOp, f16};

use self::job::Way;

const WAYS: [Way; 3] = [Way::Streamed, Way::Read, Way::Written];
/// Beyond what is sent without asking.
const LONG: usize = 300 << 10;

fn message(len: usize) -> Vec<u8> {
    let mut bytes = b"weftlink!".repeat(len / 9 + 1);
    bytes.truncate(len);
    bytes
}

#[test]
fn messages_arrive_in_every_kind_of_call() {
    let lens = [0, 5, 24, 40 << 10, LONG];
    for way in WAYS {
        job::run(2, way, |world| {
            let other = 1 - world.rank();
            for len in lens {
                let (sent, mut got) = (message(len), vec![0; len]);
                if world.rank() == 0 {
                    world.send(&sent, other, 1).unwrap();
                    world.recv(&mut got, other, 1).unwrap();
                } else {
                    world.recv(&mut got, Any, Any).unwrap();
                    world.send(&sent, other, 1).unwrap();
                }
                assert!(got == sent);

                let receive = world.start_recv(vec![0u8; len], other, 2);
                drop(world.start_send(sent.clone(), other, 2));
                let (status, got) = receive.wait();
                assert!(status.unwrap().bytes == len && got == sent);

                let mut got = vec![0; len];
                let exchange = world.scope(|scope| {
                    scope.send(&sent, other, 3)?;
                    Ok(scope.recv(&mut got, other, 3)?.wait()?.1 == sent)
                });
                assert!(exchange.unwrap());
            }
        });
    }
}

/// Makes progress, on a tag that nobody sends.
fn poll(world: &Communicator) {
    assert_eq!(world.try_probe(world.rank(), u64::MAX).unwrap(), None);
}

/// Two ranks that one thread drives, and whose link has been made.
fn pair(way: Way) -> [Communicator; 2] {
    let ranks: [_; 2] = job::open(2, way).try_into().unwrap();
    let mut receive = ranks[1].start_recv(vec![0u8], 0, 0);
    drop(ranks[0].start_send(vec![0u8], 1, 0));
    while !receive.is_done() {
        poll(&ranks[0]);
    }
    ranks
}

/// Gives up a long message once it has begun to move. `step` lets its peer get that far.
type GivingUp = fn(world: &Communicator, step: &dyn Fn());

const GIVING_UP: [GivingUp; 4] = [
    |world, step| {
        let mut buffer = message(LONG);
        let unwound = catch_unwind(AssertUnwindSafe(|| {
            world.scope::<()>(|scope| {
                match world.rank() {
                    0 => _ = scope.send(&buffer, 1, 1)?,
                    _ => _ = scope.recv(&mut buffer, 0, 1)?,
                }
                step();
                resume_unwind(Box::new(()))
            })
        }));
        assert!(unwound.is_err());
    },
    |world, step| {
        let result = if world.rank() == 0 {
            let send = world.start_send(message(LONG), 1, 1);
            step();
            send.cancel().0
        } else {
            let receive = world.start_recv(message(LONG), 0, 1);
            step();
            receive.cancel().0.map(drop)
        };
        assert!(matches!(result, Err(Error::Cancelled(_))), "{result:?}");
    },
    |world, _| {
        let (hasty, mut buffer) = (world.with_timeout(Duration::from_millis(20)), message(LONG));
        let result = match world.rank() {
            0 => hasty.send(&buffer, 1, 1),
            _ => hasty.recv(&mut buffer, 0, 1).map(drop),
        };
        assert!(matches!(result, Ok(()) | Err(Error::Timeout { .. })), "{result:?}");
    },
    |world, step| {
        match world.rank() {
            0 => drop(world.start_send(message(LONG), 1, 1)),
            _ => drop(world.start_recv(message(LONG), 0, 1)),
        }
        step();
    },
];

#[test]
fn a_buffer_is_free_once_its_call_has_been_given_up() {
    for way in WAYS {
        let ranks = pair(way);
        for (give_up, quitter) in GIVING_UP.iter().flat_map(|it| [(it, 0), (it, 1)]) {
            let (world, other) = (&ranks[quitter], &ranks[1 - quitter]);
            let mut is_over: Box<dyn FnMut() -> bool> = if quitter == 0 {
                let mut receive = other.start_recv(vec![0u8; LONG], 0, 1);
                Box::new(move || receive.is_done())
            } else {
                let mut send = other.start_send(message(LONG), 1, 1);
                Box::new(move || send.is_done())
            };
            give_up(world, &|| poll(other));
            for _ in 0..20 {
                is_over();
                poll(world);
            }
        }
        std::thread::scope(|scope| ranks.map(|world| scope.spawn(|| drop(world))).len());
    }
}

#[test]
fn collectives_keep_to_their_buffers() {
    job::run(3, Way::Written, |world| {
        let rank = world.rank();
        let (own, mut sums) = ([rank as u32; 7], [0; 7]);
        world.allreduce(&own, &mut sums, Op::Sum).unwrap();
        world.allreduce_in_place(&mut sums, Op::Average).unwrap();
        assert_eq!(sums, [3; 7]);

        let (blocks, mut all) = (Blocks::at(&[1, 2, 0], &[3, 0, 2]).unwrap(), [9; 4]);
        let own_block = &own[..blocks.ranges()[rank].len()];
        world.run(&Collective::allgather_varying(&blocks), (own_block, &mut all)).unwrap();
        assert_eq!(all, [1, 1, 9, 0]);

        let mut swapped = [rank as u8; 3];
        world.run(&Collective::alltoall(), &mut swapped).unwrap();
        assert_eq!(swapped, [0, 1, 2]);

        let digits = UserOp::ordered(|left: &[[u8; 3]], right: &mut [[u8; 3]]| {
            for (left, right) in left.iter().zip(right) {
                *right = std::array::from_fn(|place| left[place] | right[place]);
            }
        });
        let marks = vec![std::array::from_fn(|place| u8::from(place == rank)); 2];
        let started = world.start(&Collective::allreduce(&digits), marks);
        let widened = Collective::reduce_scatter(Op::Sum).accumulate_in_f32();
        let (halves, mut half) = ([f16::ONE; 6], [f16::ZERO; 2]);
        let scoped = world.scope(|scope| {
            Ok(world.start_in(scope, &widened, (&halves, &mut half))?.wait()?.to_vec())
        });
        assert_eq!(scoped.unwrap(), [f16::from(3u8); 2]);
        assert_eq!(started.wait().1, [[1; 3]; 2]);

        let mut scan = world.persistent(&Collective::scan(Op::Sum), vec![0u64]).unwrap();
        for term in 1..3 {
            scan.input_mut().unwrap()[0] = term;
            scan.start().and_then(|()| scan.wait()).unwrap();
            assert_eq!(scan.output().unwrap(), [term * (rank as u64 + 1)]);
        }

        let everyone = Mesh::line(0..3);
        let terms = Layout::new(&everyone, [Placement::Partial(Op::Sum)]);
        let (columns, mut column) = (Layout::new(&everyone, [Placement::Split(1)]), [0; 2]);
        world.reshard(&[2, 3], &terms, &columns, (&[0, 1, 2, 3, 4, 5], &mut column)).unwrap();
        assert_eq!(column, [3 * rank as i32, 3 * rank as i32 + 9]);
    });
}

#[test]
fn long_collectives_move_straight_between_buffers() {
    for way in [Way::Read, Way::Written] {
        job::run(2, way, |world| {
            let mut all = vec![0; 2 * LONG];
            all[world.rank() * LONG..][..LONG].copy_from_slice(&message(LONG));
            world.run(&Collective::allgather(), &mut all).unwrap();
            assert!(all == message(LONG).repeat(2));
        });
    }
}

#[test]
fn an_operation_that_panics_fails_its_collective() {
    job::run(2, Way::Streamed, |world| {
        let faulty = UserOp::commutative(|_: &[u8], _: &mut [u8]| resume_unwind(Box::new(())));
        let result = world.run(&Collective::allreduce(&faulty), &mut vec![0; 8]);
        let is_failed = matches!(result, Err(Error::OperationPanicked | Error::Abandoned { .. }));
        assert!(is_failed, "{result:?}");
    });
}

#[test]
fn threads_take_turns_at_one_endpoint() {
    job::run(1, Way::Streamed, |world| {
        std::thread::scope(|scope| {
            for tag in 0..3 {
                scope.spawn(move || {
                    // Enough to earn the lock's bias, and to lose it.
                    for round in 0..12u64 {
                        let mut got = [0];
                        world.send(&[round], 0, tag).unwrap();
                        world.recv(&mut got, 0, tag).unwrap();
                        assert_eq!(got, [round]);
                    }
                });
            }
        });
    });
}
