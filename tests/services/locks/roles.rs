//! The processes of the tests of locks.

use std::time::Duration;

use weftlink::lock::{Config, Options};

use super::{LONG, history};
use crate::harness::{Fabric, milliseconds, say, wait_for_the_end};

pub(super) const TURNS: u64 = 40;
pub(super) const RIVALS: u64 = 4;

pub(crate) fn play(fabric: Fabric, role: &[&str]) {
    let connect = || fabric.client().lock_client(role[1]).unwrap();
    match role[0] {
        "server" => {
            let (number, count) = role[3].split_once('/').unwrap();
            let config = Config::new(role[2]).max_lease(Duration::from_secs(600));
            let config = config.shard(number.parse().unwrap(), count.parse().unwrap());
            let server = fabric.server().lock_server(role[1], &config).unwrap();
            say(server.recovery().as_millis());
            wait_for_the_end();
        }
        "holder" => {
            let options = Options::new().lease(milliseconds(role[2].parse().unwrap()));
            let mut lease = connect().lock("lock", &options).unwrap();
            say(lease.token());
            wait_for_the_end();
            assert!(!lease.is_valid() && lease.renew().is_err());
        }
        "waiter" => {
            let client = connect();
            let _waiting = (client.object("ready", 0), client.start_lock("lock", &LONG.fair()));
            say(client.object("ready", 0).unwrap().load().unwrap());
            wait_for_the_end();
        }
        // It takes its turns at the fair lock, and adds to a count in two steps.
        "rival" => {
            let client = connect();
            let (count, arrived) =
                (client.object("count", 0).unwrap(), client.object("arrived", 0).unwrap());
            arrived.fetch_add(1).unwrap();
            crate::harness::wait_until(|| arrived.load().unwrap() == RIVALS);
            for _ in 0..TURNS {
                let waiting = client.start_lock("lock", &LONG.fair());
                // This is read after the request has arrived.
                let before = count.load().unwrap();
                let lease = waiting.wait().unwrap();
                let now = count.load().unwrap();
                assert!(now - before < RIVALS, "{} others went first", now - before);
                count.swap(now + 1).unwrap();
                lease.release().unwrap();
            }
        }
        "recorder" => history::record(&connect(), role[2]),
        other => panic!("there is no role {other}"),
    }
}
