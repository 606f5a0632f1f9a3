//! Transfers that go layer by layer, and many at once.

use std::sync::Arc;
use std::task::{Context, Poll, Wake};
use std::thread::Thread;
use std::time::Duration;

use weftlink::kv::{Layout, Pages};

use super::{BACKENDS, PAGE_BYTES, assert_filled, fill, in_a_pair, notified};
use crate::harness::{Fabric, side_channel};

#[test]
fn a_layer_moves_only_once_it_is_released_and_the_last_notifies() {
    for fabric in BACKENDS {
        in_a_pair(fabric, &Layout::new(3, 8, PAGE_BYTES), |rank, agent, pool, peer| {
            let (here, there) = ([5, 1, 2], [0, 6, 7]);
            if rank == 1 {
                side_channel::wait_for("two layers have gone");
                assert!(agent.next_event(Duration::ZERO).unwrap().is_none());
                side_channel::announce("nothing is notified");
                notified(agent).result.unwrap();
                assert_filled(pool, 0..3, &there, 1);
                return notified(agent).result.unwrap();
            }
            let pages = Pages::new(pool, &here, "pool", &there).notify(0).layer_by_layer();
            let push = peer.push(&pages).unwrap();
            for layer in 0..3 {
                if layer == 2 {
                    side_channel::announce("two layers have gone");
                    side_channel::wait_for("nothing is notified");
                }
                fill(pool, layer..layer + 1, &here, 1);
                push.release_layers(layer + 1).unwrap();
                push.wait_for_layers(layer + 1).unwrap();
                assert_eq!(push.layers_done(), layer + 1);
                fill(pool, layer..layer + 1, &here, 2);
            }
            push.wait().unwrap();

            let pull = peer.pull(&pages).unwrap();
            for layers in 0..=3 {
                pull.release_layers(layers).unwrap();
                pull.wait_for_layers(layers).unwrap();
                assert_filled(pool, 0..layers, &here, 1);
                assert_filled(pool, layers..3, &here, 2);
                assert!(layers == 3 || !pull.is_done());
            }
            pull.wait().unwrap();
        });
    }
}

fn block_on<F: Future>(future: F) -> F::Output {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (waker, mut future) = (Arc::new(Unpark(std::thread::current())).into(), Box::pin(future));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => std::thread::park(),
        }
    }
}

#[test]
fn both_ends_push_and_pull_at_once_from_several_threads() {
    const EACH: u32 = 24;
    for fabric in [Fabric::Shm, Fabric::Tcp, Fabric::ChaosTcp(1)] {
        in_a_pair(
            fabric,
            &Layout::new(2, 3 * EACH as usize, PAGE_BYTES),
            |rank, agent, pool, peer| {
                let third = |index| Vec::from_iter(index * EACH..(index + 1) * EACH);
                let (own, pushed, pulled) = (third(0), third(1), third(2));
                fill(pool, 0..2, &own, rank as u64);
                side_channel::meet("filled", rank, 2);
                std::thread::scope(|scope| {
                    scope.spawn(|| {
                        let push = |(from, to)| {
                            peer.push(
                                &Pages::new(pool, from, "pool", to).notify(1).layer_by_layer(),
                            )
                        };
                        let all = Vec::from_iter(
                            own.chunks(2).zip(pushed.chunks(2)).map(push).map(Result::unwrap),
                        );
                        for layers in 1..=2 {
                            all.iter().rev().for_each(|it| it.release_layers(layers).unwrap());
                        }
                        all.into_iter().for_each(|transfer| block_on(transfer).unwrap());
                    });
                    for (to, from) in pulled.chunks(6).zip(own.chunks(6)) {
                        peer.pull(&Pages::new(pool, to, "pool", from)).unwrap().wait().unwrap();
                    }
                });
                (0..EACH / 2).for_each(|_| notified(agent).result.unwrap());
                assert_filled(pool, 0..2, &pushed, 1 - rank as u64);
                assert_filled(pool, 0..2, &pulled, 1 - rank as u64);
            },
        );
    }
}

#[test]
fn a_list_that_is_longer_than_any_eager_message_arrives() {
    const COUNT: u32 = 40_000;
    for fabric in BACKENDS {
        in_a_pair(fabric, &Layout::new(1, COUNT as usize, 4), |rank, agent, pool, peer| {
            if rank == 0 {
                (0..COUNT).for_each(|page| pool.write(0, page, &page.to_le_bytes()).unwrap());
                let (up, down) = (Vec::from_iter(0..COUNT), Vec::from_iter((0..COUNT).rev()));
                // Nobody waits for it.
                return drop(peer.push(&Pages::new(pool, &up, "pool", &down).notify(0)).unwrap());
            }
            notified(agent).result.unwrap();
            for page in 0..COUNT {
                let mut bytes = [0; 4];
                pool.read(0, page, &mut bytes).unwrap();
                assert_eq!(u32::from_le_bytes(bytes), COUNT - 1 - page);
            }
        });
    }
}
