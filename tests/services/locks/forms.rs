//! The kinds of lock, the ways to take one, and objects.

use std::time::Duration;

use weftlink::lock::{Client, Config, Error, Lease, Options};

use super::roles::{RIVALS, TURNS};
use super::{LONG, Site};
use crate::harness::{ANY_PORT, Fabric, Process, block_on, milliseconds, wait_until};

fn is_free(client: &Client, name: &str) -> bool {
    client.try_lock(name, &LONG).unwrap().map(|lease| lease.release().unwrap()).is_some()
}

/// Returns once the server has read all that the client has sent.
fn flush(client: &Client) {
    client.object("flush", 0).unwrap();
}

#[track_caller]
fn assert_refused<T>(result: Result<T, Error>, words: &str) {
    let error = result.map(drop).unwrap_err();
    assert!(matches!(&error, Error::Refused(cause) if cause.contains(words)), "{error}");
}

#[test]
fn an_exclusive_lock_is_tried_waited_for_and_handed_on() {
    Fabric::for_each(|fabric| {
        let site = Site::start(fabric);
        let (one, other) = (site.client(), site.client());
        let first = one.lock("lock", &LONG).unwrap();
        assert_eq!(one.backend("lock").unwrap(), fabric.0);
        assert!(
            first.is_valid()
                && !is_free(&other, "lock")
                && !is_free(&one, "lock")
                && is_free(&other, "Lock")
        );
        let error = other.lock("lock", &LONG.timeout(milliseconds(20))).unwrap_err();
        assert_eq!(error.to_string(), "the lock \"lock\" was not free within 20ms");

        let (waiting, token) = (other.start_lock("lock", &LONG), first.token());
        flush(&other);
        drop(first);
        let second = block_on(waiting).unwrap();
        assert!(second.token() > token && second.time_left() <= Duration::from_secs(600));
        second.release().unwrap();
        assert!(is_free(&one, "lock"));
    });
}

#[test]
fn readers_share_and_pass_a_waiting_writer_unless_either_is_fair() {
    Fabric::for_each(|fabric| {
        let site = Site::start(fabric);
        let client = site.client();
        for (write, read, may_pass) in
            [(LONG, LONG, true), (LONG.fair(), LONG, false), (LONG, LONG.fair(), false)]
        {
            let readers = [(); 2].map(|()| client.lock("lock", &LONG.shared()).unwrap());
            assert!(readers[0].token() < readers[1].token());
            let writer = client.start_lock("lock", &write);
            assert_eq!(client.try_lock("lock", &read.shared()).unwrap().is_some(), may_pass);
            Lease::release_all(readers.into()).unwrap();
            let _writer = writer.wait().unwrap();
            assert!(client.try_lock("lock", &LONG.shared()).unwrap().is_none());
        }
    });
}

#[test]
fn the_fair_lock_serves_in_order_and_starves_nobody() {
    Fabric::for_each(|fabric| {
        let site = Site::start(fabric);
        let (client, fair) = (site.client(), LONG.fair());
        let first = client.lock("lock", &fair).unwrap();
        let queue =
            [fair.shared(), fair, fair.shared(), fair].map(|it| client.start_lock("lock", &it));
        drop(first);
        assert!(queue.map(|waiting| waiting.wait().unwrap().token()).is_sorted());

        Vec::from_iter((0..RIVALS).map(|_| site.process("rival", "")))
            .into_iter()
            .for_each(Process::finish);
        assert_eq!(client.object("count", 0).unwrap().load().unwrap(), RIVALS * TURNS);
    });
}

#[test]
fn only_its_owner_enters_a_reentrant_lock_again() {
    Fabric::for_each(|fabric| {
        let site = Site::start(fabric);
        let (client, other, own) = (site.client(), site.client(), LONG.reentrant(1));
        let outer = client.lock("lock", &own).unwrap();
        let waiter = client.start_lock("lock", &LONG.fair());
        let inner = [own, own.shared()].map(|options| client.lock("lock", &options).unwrap());
        assert!(inner.iter().all(|lease| lease.token() == outer.token()));
        assert!(client.try_lock("lock", &LONG.reentrant(2)).unwrap().is_none());
        assert!(other.try_lock("lock", &own).unwrap().is_none());
        drop(waiter);
        Lease::release_all(inner.into()).unwrap();
        assert!(!is_free(&other, "lock"));
        outer.release().unwrap();
        assert!(is_free(&other, "lock"));

        let _reading = client.lock("lock", &own.shared()).unwrap();
        assert_refused(client.lock("lock", &own), "would wait for itself");
    });
}

#[test]
fn a_request_that_is_dropped_holds_nothing() {
    Fabric::for_each(|fabric| {
        let site = Site::start(fabric);
        let (client, other) = (site.client(), site.client());
        flush(&client);
        let unread = client.start_lock("lock", &LONG);
        wait_until(|| !is_free(&other, "lock"));
        drop(unread);
        flush(&client);
        assert!(is_free(&other, "lock"));
    });
}

#[test]
fn a_lease_is_renewed_or_runs_out_and_an_old_token_changes_nothing() {
    Fabric::for_each(|fabric| {
        let site = Site::start(fabric);
        let (client, brief) = (site.client(), Options::new().lease(milliseconds(30)));
        let mut kept = client.lock("kept", &LONG).unwrap();
        let mut lost = client.lock("lost", &brief).unwrap();
        let successor = client.lock("lost", &LONG).unwrap();
        assert!(!lost.is_valid() && matches!(lost.renew(), Err(Error::NotHeld { .. })));
        for (name, token) in [("lost", lost.token()), ("lost", kept.token()), ("never", 1)] {
            let error = client.release(name, token).unwrap_err().to_string();
            assert!(error.contains(&format!("{name:?} is not held with token {token}")), "{error}");
        }
        assert!(matches!(lost.release(), Err(Error::NotHeld { .. })) && !is_free(&client, "lost"));

        let (before, sent) = (kept.time_left(), std::time::Instant::now());
        kept.renew().unwrap();
        assert!(kept.time_left() + sent.elapsed() > before + milliseconds(10));

        client.release("lost", successor.token()).unwrap();
        let mut both = [successor, kept];
        assert!(
            matches!(Lease::renew_all(&mut both), Err(Error::NotHeld { name, .. }) if name == "lost")
        );
        assert_eq!(both.each_ref().map(Lease::is_valid), [false, true]);
        assert!(Lease::release_all(both.into()).is_err() && is_free(&client, "kept"));
    });
}

#[test]
fn batches_are_whole_over_several_servers_and_do_not_deadlock() {
    Fabric::for_each(|fabric| {
        let mut sites = ["1/2", "2/2"].map(|shard| Site::of_shard(fabric, shard));
        let connect = |order: [usize; 2]| {
            fabric.client().lock_client(&order.map(|it| &*sites[it].address).join(" , ")).unwrap()
        };
        let (client, names) = (connect([0, 1]), ["a", "b", "c", "d", "e", "f", "g", "h"]);
        for taken in ["a", "b", "c", "h"] {
            let _taken = client.lock(taken, &LONG).unwrap();
            assert!(client.try_lock_all(&names, &LONG).unwrap().is_none());
            assert!(names.iter().all(|name| is_free(&client, name) == (*name != taken)));
        }
        std::thread::scope(|scope| {
            for turn in 0..3 {
                let (client, mut names) = (connect([0, 1]), names);
                names.rotate_left(3 * turn);
                scope.spawn(move || {
                    for _ in 0..20 {
                        let leases = client.lock_all(&names[..6], &LONG.fair()).unwrap();
                        assert!(leases.iter().map(Lease::name).eq(names[..6].iter().copied()));
                        Lease::release_all(leases).unwrap();
                    }
                });
            }
        });
        assert_refused(connect([1, 0]).lock("a", &LONG), "same list of servers");
        assert_refused(sites[0].client().lock("a", &LONG), "this server is shard 1/2");

        sites[1].server.take().unwrap().finish();
        let served = names.iter().filter(|name| client.try_lock(name, &LONG).is_ok()).count();
        assert!((1..names.len()).contains(&served), "{served}");
    });
}

#[test]
fn objects_are_added_to_and_swapped_atomically() {
    Fabric::for_each(|fabric| {
        let site = Site::start(fabric);
        let object = site.client().object("number", u64::MAX).unwrap();
        std::thread::scope(|scope| {
            for _ in 0..2 {
                let own = site.client().object("number", 5).unwrap();
                scope.spawn(move || {
                    for _ in 0..50 {
                        let mut seen = own.fetch_add(1).unwrap();
                        while let old = own.compare_swap(seen, seen.wrapping_add(10)).unwrap()
                            && old != seen
                        {
                            seen = old;
                        }
                    }
                });
            }
        });
        assert_eq!((object.swap(7).unwrap(), object.remove().unwrap()), (1099, 7));
        assert!(matches!(object.load(), Err(Error::NoObject { .. })));
    });
}

#[test]
fn bad_requests_and_bad_servers_are_refused() {
    Fabric::for_each(|fabric| {
        let site = Site::start(fabric);
        let client = site.client();
        assert_refused(client.lock("", &LONG), "from 1 to 255");
        assert_refused(client.start_lock(&"x".repeat(256), &LONG).wait(), "256 bytes");
        assert_refused(client.lock("a", &LONG.lease(Duration::MAX)), "to 600s");
        assert_refused(client.lock("a", &LONG.lease(Duration::ZERO)), "from 1ms");
        assert_refused(client.lock_all(&["a", "b", "a"], &LONG), "\"a\" is named twice");
        assert_refused(client.lock_all(&["a"; 257], &LONG), "up to 256");
        assert!(is_free(&client, "a") && is_free(&client, &"é".repeat(127)));
        let stranger =
            fabric.client().secret("another secret altogether").lock_client(&site.address);
        let error = stranger.unwrap().lock("a", &LONG).unwrap_err();
        assert!(error.to_string().contains("WEFTLINK_SECRET"), "{error}");

        let damaged =
            std::fs::read_to_string(site.file("state")).unwrap().replace("lease 0", "lease 1");
        std::fs::write(site.file("damaged"), damaged).unwrap();
        for (config, words) in [
            (Config::new(site.file("state")), "another lock server is using"),
            (Config::new(site.file("damaged")), "is damaged"),
            (Config::new(site.file("state/below")), "state/below"),
            (Config::new(site.file("new")).shard(0, 2), "no shard 0/2"),
            (Config::new(site.file("new")).max_lease(Duration::MAX), "to 24h"),
        ] {
            let error = fabric.server().lock_server(ANY_PORT, &config).unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
    });
}
