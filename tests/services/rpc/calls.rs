//! The forms of a call.

use std::collections::BTreeSet;
use std::time::Duration;

use super::roles::*;
use super::{await_count, counted, noise, pair};
use crate::common::scaled;
use crate::harness::{Fabric, PATIENCE, Process, block_on, milliseconds};

#[test]
fn typed_and_raw_calls_of_every_length_come_back() {
    Fabric::for_each(|fabric| {
        let ((_server, client), mut reply) = (pair(fabric), Vec::new());
        assert_eq!(client.call(ADD, &(40, 2)).unwrap(), 42);
        assert_fails!(client.call(ADD, &(i64::MAX, 1)), Failed, true, "it overflows", "\"add\"");
        for len in [0, 1, 64, 65, 4096, 0, 40_000, 300_001, 1 << 20, 3] {
            client.call_raw("echo", &noise(len), &mut reply).unwrap();
            assert!(reply == noise(len), "{len} bytes");
            assert!(client.start_raw("echo", noise(len)).wait().unwrap() == reply, "{len} bytes");
        }
    });
}

#[test]
fn more_calls_than_the_window_are_in_flight_and_run_once_in_order() {
    Fabric::for_each(|fabric| {
        let ((_server, client), count) = (pair(fabric), scaled(1000, 200) as u64);
        let calls = Vec::from_iter((0..count).map(|_| client.start(NOTE, &())));
        let numbers = Vec::from_iter(calls.into_iter().rev().map(|call| call.wait().unwrap()));
        assert!(numbers.into_iter().eq((0..count).rev()));
    });
}

#[test]
fn threads_and_tasks_share_a_client() {
    Fabric::for_each(|fabric| {
        let ((_server, client), count) = (pair(fabric), scaled(200, 20) as i64);
        std::thread::scope(|scope| {
            for thread in 0..2 {
                let client = &client;
                scope.spawn(move || {
                    (0..count).for_each(|n| {
                        assert_eq!(client.call(ADD, &(n, thread)).unwrap(), n + thread)
                    });
                });
            }
            block_on(async {
                // These wait for long enough to need the client's thread.
                let parked = [5, 6].map(|value| tokio::spawn(client.start(PARK, &value)));
                let sums =
                    Vec::from_iter((0..count).map(|n| tokio::spawn(client.start(ADD, &(n, 1)))));
                for (n, sum) in (1..).zip(sums) {
                    assert_eq!(sum.await.unwrap().unwrap(), n);
                }
                scope.spawn(|| {
                    std::thread::sleep(milliseconds(30));
                    client.call(UNPARK, &()).unwrap();
                });
                for (value, call) in (5..).zip(parked) {
                    assert_eq!(call.await.unwrap().unwrap(), value);
                }
            });
        });
    });
}

#[test]
fn one_way_calls_run_even_if_their_client_ends_first() {
    Fabric::for_each(|fabric| {
        let (_server, client) = pair(fabric);
        Process::start(fabric, &["rpc", "notes", client.server()]).finish();
        await_count(&client, Event::Noted, 500);
    });
}

#[test]
fn a_deadline_reaches_the_handler_and_ends_the_call_at_both_ends() {
    Fabric::for_each(|fabric| {
        let (_server, client) = pair(fabric);
        let long = 10 * PATIENCE;
        let left = client.with_timeout(long).call(TIME_LEFT, &()).unwrap();
        assert!(long - PATIENCE < left && left < long + milliseconds(20), "{left:?}");
        assert_eq!(client.with_timeout(Duration::MAX).call(TIME_LEFT, &()).unwrap(), Duration::MAX);

        let hasty = client.with_timeout(milliseconds(40));
        assert_fails!(hasty.call(PARK, &0), Timeout, true, "timed out after 40ms");
        assert_fails!(block_on(hasty.start(PARK, &0)), Timeout, true, "timed out after 40ms");
        assert_fails!(client.with_timeout(Duration::ZERO).call(NOTE, &()), Timeout, false);
        assert_eq!(counted(&client, Event::Noted), 0);
        // The late replies go to nobody.
        client.call(UNPARK, &()).unwrap();
        assert_eq!(client.call(ADD, &(1, 1)).unwrap(), 2);
    });
}

#[test]
fn a_handler_learns_that_its_call_was_cancelled_or_dropped() {
    Fabric::for_each(|fabric| {
        let (_server, client) = pair(fabric);
        for (number, watch) in (1..).zip(WATCHES) {
            let calls = [(); 2].map(|()| client.start(watch, &()));
            await_count(&client, Event::Watching, 2 * number);
            assert_eq!(counted(&client, Event::Cancelled), 2 * number - 2);
            let [cancelled, _] = { calls };
            assert_fails!(cancelled.cancel(), Cancelled, true);
            await_count(&client, Event::Cancelled, 2 * number);
        }
    });
}

#[test]
fn handlers_make_calls_of_their_own() {
    Fabric::for_each(|fabric| {
        let ((_first, client), (_second, other)) = (pair(fabric), pair(fabric));
        for relay in RELAYS {
            assert_eq!(client.call(relay, &other.server().to_owned()).unwrap(), 42);
        }
    });
}

#[test]
fn clients_are_dealt_out_to_the_threads() {
    Fabric::for_each(|fabric| {
        let (_server, first) = pair(fabric);
        let others = [(); 3].map(|()| fabric.client().rpc_client(first.server()).unwrap());
        let threads = others.each_ref().map(|client| client.call(THREAD, &()).unwrap());
        assert_eq!(BTreeSet::from_iter(&threads).len(), 2);
        assert_eq!([&threads[1], &threads[2]], [&first.call(THREAD, &()).unwrap(), &threads[0]]);
        crate::harness::wait_until(|| first.call(CLIENTS, &()).unwrap() == 4);
    });
}
