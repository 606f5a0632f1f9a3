//! Holders and servers that die or stop.

use weftlink::lock::{Error, Options};

use super::history::History;
use super::{LONG, Site};
use crate::common::{is_long_run, named_backend};
use crate::harness::{Fabric, milliseconds, wait_until};

/// The server counts both times, so the host's load plays no part.
#[test]
fn a_dead_or_stopped_holders_lock_is_free_within_its_lease() {
    Fabric::for_each(|fabric| {
        let site = Site::start(fabric);
        let (client, within_lease) = (site.client(), LONG.timeout(milliseconds(301)));
        let dead = site.process("holder", "300").hear().parse().unwrap();
        assert!(client.lock("lock", &within_lease).unwrap().token() > dead);

        let holder = site.process("holder", "300");
        let stopped = holder.hear().parse().unwrap();
        holder.stop();
        assert!(client.lock("lock", &within_lease).unwrap().token() > stopped);
        holder.resume();
        holder.finish();
    });
}

#[test]
fn a_dead_waiter_leaves_the_queue() {
    Fabric::for_each(|fabric| {
        let site = Site::start(fabric);
        let (client, read) = (site.client(), LONG.shared());
        let (_reading, writer) = (client.lock("lock", &read).unwrap(), site.process("waiter", ""));
        writer.hear();
        assert!(client.try_lock("lock", &read).unwrap().is_none());
        drop(writer);
        assert!(client.lock("lock", &read).is_ok());
    });
}

#[test]
fn a_restarted_server_waits_for_the_leases_of_the_last() {
    Fabric::for_each(|fabric| {
        let mut site = Site::start(fabric);
        let (client, brief) = (site.client(), Options::new().lease(milliseconds(700)));
        let (object, old) =
            (client.object("number", 0).unwrap(), client.lock("lock", &brief).unwrap());
        // The second is killed while it is still waiting.
        assert_eq!([site.restart(), site.restart()], [700; 2]);
        let new = client.lock("lock", &brief).unwrap();
        assert!(!old.is_valid() && new.token() > old.token());
        assert!(matches!(object.load(), Err(Error::NoObject { .. })));

        // One that ends well passes on only what is still held.
        new.release().unwrap();
        site.server.take().unwrap().finish();
        assert!(matches!(client.try_lock("lock", &brief), Err(Error::Call(_))));
        assert_eq!(site.restart(), 0);
        let mut held = client.lock("lock", &LONG).unwrap();
        site.server.take().unwrap().finish();
        assert!(site.restart() > held.time_left().as_millis() as u64);
        assert!(matches!(site.client().try_lock("lock", &LONG), Err(Error::Recovering { .. })));
        wait_until(|| matches!(held.renew(), Err(Error::NotHeld { .. })));
        assert!(!held.is_valid());
    });
}

#[test]
fn tokens_grow_even_if_the_clock_has_gone_back() {
    Fabric::for_each(|fabric| {
        let mut site = Site::start(fabric);
        site.server = None;
        // A version 1 file whose tokens are from the year 2255.
        let line = "weftlink locks 1 tokens 09000000000000000000 lease 00000000000000000000 sum 77c549db683da0fd\n";
        std::fs::write(site.file("state"), line).unwrap();
        let brief = Options::new().lease(milliseconds(1));
        let tokens = [(); 2]
            .map(|()| (site.restart(), site.client().lock("lock", &brief).unwrap().token()).1);
        assert!(9_000_000_000_000_000_000 < tokens[0] && tokens[0] < tokens[1], "{tokens:?}");
    });
}

#[test]
fn no_history_has_two_valid_holders_or_a_token_that_went_back() {
    Fabric::for_each(|fabric| {
        let (mut site, mut random) = (Site::start(fabric), fastrand::Rng::with_seed(13));
        let path = site.file("history");
        let mut recorders = [(); 4].map(|()| site.process("recorder", &path));
        let await_grants = || {
            let enough = History::read(&path).len() + 12;
            wait_until(|| History::read(&path).len() >= enough);
        };
        let rounds = if is_long_run() {
            40
        } else if named_backend().is_some() {
            1
        } else {
            2
        };
        for fault in (0..rounds).flat_map(|_| 0..4) {
            await_grants();
            let victim = &mut recorders[random.usize(..4)];
            match fault {
                0 => *victim = site.process("recorder", &path),
                1 => {
                    victim.stop();
                    std::thread::sleep(super::history::lease());
                    await_grants();
                    victim.resume();
                }
                2 => _ = site.restart(),
                _ => {
                    site.server.take().unwrap().finish();
                    site.restart();
                }
            }
        }
        await_grants();
        drop(recorders);
        let history = History::read(&path);
        println!("{} grants", history.len());
        assert_eq!(history.fault(), None);
    });
}
