//! Remote calls.

mod bad_input;
mod calls;
mod faults;
mod lending;
pub(crate) mod roles;
mod scheduling;
mod store;

use weftlink::rpc::Client;

use self::roles::{COUNTED, Event};
use crate::harness::{ANY_PORT, Fabric, Process, wait_until};

/// A server of [`roles::service`] with two threads, and a client of it.
fn pair(fabric: Fabric) -> (Process, Client) {
    let server = Process::start(fabric, &["rpc", "server", ANY_PORT, "2"]);
    let client = fabric.client().rpc_client(&server.hear()).unwrap();
    assert_eq!(client.backend().unwrap(), fabric.0);
    (server, client)
}

fn counted(client: &Client, event: Event) -> u64 {
    client.call(COUNTED, &event).unwrap()
}

#[track_caller]
fn await_count(client: &Client, event: Event, count: u64) {
    wait_until(|| counted(client, event) >= count);
    assert_eq!(counted(client, event), count);
}

fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}
