//! Transfers of KV-cache pages. The harness only starts the processes, which join no job.

mod bad_input;
mod endings;
mod layers;
mod layouts;
mod lost_peers;

use weftlink::kv::{Agent, Event, Layout, Notification, Peer, Pool, Ticket};
use weftlink::{Builder, Error, Reach};

use crate::harness::{Fabric, Job, TIMEOUT, assert_same, noise, side_channel};

const BACKENDS: [Fabric; 2] = [Fabric::Shm, Fabric::Tcp];
const PAGE_BYTES: usize = 32 << 10;

/// Starts a process's agent, with a pool that is named "pool".
fn start(rank: usize, builder: Builder, layout: &Layout) -> (Agent, Pool) {
    let agent = builder.kv_agent(Reach::ThisHost).unwrap();
    let pool = agent.allocate("pool", layout).unwrap();
    let ticket = agent.ticket().to_bytes().map(|byte| byte.to_string());
    side_channel::write(&format!("ticket {rank}"), &ticket.join(" "));
    (agent, pool)
}

fn ticket_of(rank: usize) -> Ticket {
    let text = side_channel::read(&format!("ticket {rank}"));
    Ticket::from_bytes(&Vec::from_iter(text.split(' ').map(|byte| byte.parse().unwrap()))).unwrap()
}

/// Runs `body` in two processes whose agents are connected.
fn in_a_pair(fabric: Fabric, layout: &Layout, body: impl FnOnce(usize, &Agent, &Pool, Peer)) {
    Job::new(2, fabric).run_unstarted(|rank, builder| {
        let (agent, pool) = start(rank, builder, layout);
        let peer = if rank == 0 { agent.connect(&ticket_of(1)).unwrap() } else { accepted(&agent) };
        body(rank, &agent, &pool, peer);
        side_channel::meet("the end", rank, 2);
    });
}

#[track_caller]
fn next_event(agent: &Agent) -> Event {
    agent.next_event(TIMEOUT).unwrap().expect("an event should have come")
}

#[track_caller]
fn accepted(agent: &Agent) -> Peer {
    match next_event(agent) {
        Event::Connected(peer) => peer,
        other => panic!("{other:?} is no connection"),
    }
}

#[track_caller]
fn notified(agent: &Agent) -> Notification {
    match next_event(agent) {
        Event::Notified(notification) => notification,
        other => panic!("{other:?} is no notification"),
    }
}

#[track_caller]
fn disconnected(agent: &Agent) -> (Peer, Error) {
    match next_event(agent) {
        Event::Disconnected { peer, cause, .. } => (peer, cause),
        other => panic!("{other:?} is no disconnection"),
    }
}

/// What [`fill`] puts in a page.
fn contents(seed: u64, layer: usize, place: usize) -> Vec<u8> {
    noise(seed << 32 | (layer << 16 | place) as u64, PAGE_BYTES)
}

fn fill(pool: &Pool, layers: std::ops::Range<usize>, pages: &[u32], seed: u64) {
    for layer in layers {
        for (place, &page) in pages.iter().enumerate() {
            pool.write(layer, page, &contents(seed, layer, place)).unwrap();
        }
    }
}

#[track_caller]
fn assert_filled(pool: &Pool, layers: std::ops::Range<usize>, pages: &[u32], seed: u64) {
    let mut bytes = vec![0; PAGE_BYTES];
    for layer in layers {
        for (place, &page) in pages.iter().enumerate() {
            pool.read(layer, page, &mut bytes).unwrap();
            assert_same(&bytes, &contents(seed, layer, place), format_args!("{layer}, {page}"));
        }
    }
}

/// Pages of which no two are adjacent.
fn scattered(count: u32) -> Vec<u32> {
    (0..count).map(|page| 2 * page).collect()
}
