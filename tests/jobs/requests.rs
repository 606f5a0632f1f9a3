//! Requests that own their buffer.

use std::pin::pin;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::ThreadId;

use weftlink::{Error, SharedBuffer};

use crate::harness::{Fabric, Job, TIMEOUT, assert_same, noise, side_channel};

const LENS: [usize; 4] = [0, 8, 50_000, 2 << 20];

/// Tells the executor which thread woke it.
struct Bell(Sender<ThreadId>);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(std::thread::current().id());
    }
}

fn bell() -> (Waker, Receiver<ThreadId>) {
    let (ring, rung) = channel();
    (Arc::new(Bell(ring)).into(), rung)
}

/// Polls only after a wake-up, so a lost one fails the test.
pub(crate) fn block_on<F: Future>(future: F) -> F::Output {
    let ((waker, rung), mut future) = (bell(), pin!(future));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => drop(rung.recv_timeout(TIMEOUT).expect("nothing woke the future")),
        }
    }
}

/// Polls until the future stops waking itself. Returns where its next wake-up will arrive.
fn poll_until_asleep(future: &mut (impl Future + Unpin)) -> Receiver<ThreadId> {
    let (waker, rung) = bell();
    loop {
        assert!(pin!(&mut *future).poll(&mut Context::from_waker(&waker)).is_pending());
        if rung.try_recv().is_err() {
            return rung;
        }
    }
}

#[test]
fn waiting_polling_and_awaiting_give_the_same_buffers_back() {
    for fabric in Fabric::sample() {
        Job::new(2, fabric).run(|world| {
            let (rank, other) = (world.rank(), 1 - world.rank());
            for (len, way) in LENS.into_iter().flat_map(|len| [0, 1, 2].map(|way| (len, way))) {
                let message = noise(rank as u64 + way, len);
                let address = message.as_ptr();
                let mut send = world.start_send(message, other, way);
                let mut receive = world.start_recv(SharedBuffer::zeroed(len).unwrap(), other, way);
                if way == 1 {
                    while !(send.is_done() & receive.is_done()) {
                        std::thread::yield_now();
                    }
                    assert!(send.is_done() && receive.is_done());
                }
                let ((sent, message), (status, buffer)) = match way {
                    2 => block_on(async { (send.await, receive.await) }),
                    _ => (send.wait(), receive.wait()),
                };
                sent.unwrap();
                assert_eq!((message.as_ptr(), status.unwrap().bytes), (address, len));
                assert_same(&buffer, &noise(other as u64 + way, len), len);
            }
        });
    }
}

#[test]
fn a_long_wait_is_woken_by_another_thread_with_the_latest_waker() {
    for fabric in Fabric::sample() {
        Job::new(2, fabric).run(|world| {
            for (round, len) in LENS.into_iter().enumerate() {
                let (message, asleep) = (noise(4, len), format!("asleep {round}"));
                if world.rank() == 0 {
                    side_channel::wait_for(&asleep);
                    world.send(&message, 1, 0).unwrap();
                    continue;
                }
                let mut request = world.start_recv(vec![0u8; len], 0, 0);
                let replaced = poll_until_asleep(&mut request);
                let rung = poll_until_asleep(&mut request);
                side_channel::announce(&asleep);
                assert_ne!(rung.recv_timeout(TIMEOUT).unwrap(), std::thread::current().id());
                assert!(replaced.try_recv().is_err());
                let (status, buffer) = block_on(request);
                status.unwrap();
                assert_same(&buffer, &message, len);
            }
        });
    }
}

#[test]
fn a_sleeping_future_hears_of_its_peers_death() {
    for fabric in Fabric::sample() {
        Job::new(2, fabric).killing(Some(1)).run(|world| {
            if world.rank() == 1 {
                side_channel::wait_for("asleep");
                side_channel::kill_this_rank();
            }
            let mut request = world.start_recv(vec![7u8; 8], 1, 0);
            let rung = poll_until_asleep(&mut request);
            side_channel::announce("asleep");
            rung.recv_timeout(TIMEOUT).unwrap();
            let (result, buffer) = block_on(request);
            assert_fails!(result, Error::PeerLost { .. }, "rank 1");
            assert_eq!(buffer, [7; 8]);
        });
    }
}

#[test]
fn dropped_and_forgotten_requests_run_on() {
    fn abandon<T>(request: T, forget: bool) {
        if forget { std::mem::forget(request) } else { drop(request) }
    }
    for fabric in Fabric::sample() {
        Job::new(2, fabric).run(|world| {
            for (len, forget) in LENS.into_iter().flat_map(|len| [(len, false), (len, true)]) {
                if world.rank() == 0 {
                    abandon(world.start_send(noise(1, len), 1, 0), forget);
                    abandon(world.start_send(noise(2, len), 1, 0), forget);
                } else {
                    abandon(world.start_recv(vec![0u8; len], 0, 0), forget);
                }
                // It would get the memory of a buffer that was freed too soon.
                let bystander = vec![9u8; len];
                if world.rank() == 1 {
                    let mut second = vec![0u8; len];
                    world.recv(&mut second, 0, 0).unwrap();
                    assert_same(&second, &noise(2, len), len);
                }
                world.barrier().unwrap();
                assert!(bystander.iter().all(|&byte| byte == 9));
            }
        });
    }
}

#[test]
fn a_dropped_send_is_delivered_before_its_rank_finishes() {
    for fabric in Fabric::sample() {
        Job::new(2, fabric).run(|world| {
            if world.rank() == 0 {
                LENS.into_iter().for_each(|len| drop(world.start_send(noise(5, len), 1, 0)));
                return side_channel::announce("finishing");
            }
            side_channel::wait_for("finishing");
            for len in LENS {
                let mut buffer = vec![0u8; len];
                world.recv(&mut buffer, 0, 0).unwrap();
                assert_same(&buffer, &noise(5, len), len);
            }
        });
    }
}

#[test]
fn ranks_that_finish_with_unmatched_requests_do_not_wait_for_each_other() {
    for fabric in Fabric::sample() {
        Job::new(2, fabric).run(|world| {
            let other = 1 - world.rank();
            let mut awaited = world.start_recv(vec![0u8; 8], other, 1);
            poll_until_asleep(&mut awaited);
            drop((awaited, world.start_send(noise(0, 2 << 20), other, 2)));
            side_channel::meet("posted", world.rank(), 2);
            let started = std::time::Instant::now();
            drop(world);
            assert!(started.elapsed() < TIMEOUT);
        });
    }
}

#[test]
fn a_request_outlives_its_communicator() {
    Job::new(2, Fabric::any()).run(|world| {
        let other = 1 - world.rank();
        let send = world.start_send(noise(6, 1 << 20), other, 0);
        let receive = world.start_recv(vec![0u8; 1 << 20], other, 0);
        drop(world);
        let (status, buffer) = std::thread::spawn(|| receive.wait()).join().unwrap();
        status.unwrap();
        send.wait().0.unwrap();
        assert_same(&buffer, &noise(6, 1 << 20), "the message");
    });
}
