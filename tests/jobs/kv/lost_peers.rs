//! Peers that die or stop in the middle of a transfer, while others are still being served.

use std::time::Duration;

use weftlink::Error;
use weftlink::kv::{Agent, Layout, Pages, Peer, Pool, Transfer};

use super::{
    BACKENDS, PAGE_BYTES, accepted, assert_filled, disconnected, fill, in_a_pair, notified,
    scattered, start, ticket_of,
};
use crate::harness::{Fabric, Job, side_channel};

const LAYERS: usize = 16;
const SURVIVOR: usize = 0;
const VICTIM: usize = 1;
const BYSTANDER: usize = 2;
/// The bystander's pages, which lie beyond the victim's.
const ITS_PAGES: [u32; 2] = [61, 63];

fn layout() -> Layout {
    Layout::new(LAYERS, 64, PAGE_BYTES)
}

/// Returns when the first layer has moved, and the last never will.
fn begin(peer: &Peer, pool: &Pool, list: &[u32], pushes: bool) -> Transfer {
    let pages = Pages::new(pool, list, "pool", list).notify(1).layer_by_layer();
    let transfer = if pushes { peer.push(&pages) } else { peer.pull(&pages) }.unwrap();
    transfer.release_layers(LAYERS - 1).unwrap();
    transfer.wait_for_layers(1).unwrap();
    transfer
}

/// Has one transfer open throughout, and then connects anew.
fn stand_by(agent: &Agent, pool: &Pool) {
    fill(pool, 0..LAYERS, &ITS_PAGES, 5);
    let open = begin(&agent.connect(&ticket_of(SURVIVOR)).unwrap(), pool, &ITS_PAGES, true);
    side_channel::announce("standing by");
    side_channel::wait_for("mourned");
    open.release_layers(LAYERS).unwrap();
    open.wait().unwrap();
    let newcomer = agent.connect(&ticket_of(SURVIVOR)).unwrap();
    newcomer.pull(&Pages::new(pool, &[0, 1], "pool", &ITS_PAGES)).unwrap().wait().unwrap();
    assert_filled(pool, 0..LAYERS, &[0, 1], 5);
    side_channel::announce("served");
}

#[test]
fn a_death_at_either_end_leaves_the_other_serving_its_remaining_peers() {
    let cases = BACKENDS.into_iter().flat_map(|fabric| (0..4).map(move |case| (fabric, case)));
    for (index, (fabric, case)) in cases.enumerate() {
        let (victim_starts, pushes) = (case & 1 == 1, case & 2 == 2);
        let list = if index % 3 == 0 { Vec::from_iter(0..30) } else { scattered(30) };
        Job::new(3, fabric).killing(Some(VICTIM)).run_unstarted(|rank, builder| {
            let (agent, pool) = start(rank, builder, &layout());
            if rank == BYSTANDER {
                return stand_by(&agent, &pool);
            }
            side_channel::wait_for("standing by");
            if rank == VICTIM {
                let peer = agent.connect(&ticket_of(SURVIVOR)).unwrap();
                let _transfer = victim_starts.then(|| begin(&peer, &pool, &list, pushes));
                if !victim_starts {
                    side_channel::wait_for("under way");
                }
                side_channel::kill_this_rank();
            }
            let (_bystander, victim) = (accepted(&agent), accepted(&agent));
            let result = if victim_starts {
                notified(&agent).result
            } else {
                let transfer = begin(&victim, &pool, &list, pushes);
                side_channel::announce("under way");
                transfer.wait()
            };
            assert_fails!(result, Error::PeerLost { .. }, victim.name().to_string());
            assert_eq!(disconnected(&agent).0, victim);
            assert_fails!(
                victim.push(&Pages::new(&pool, &[], "pool", &[])),
                Error::PeerLost { .. }
            );
            side_channel::announce("mourned");
            notified(&agent).result.unwrap();
            assert_filled(&pool, 0..LAYERS, &ITS_PAGES, 5);
            side_channel::wait_for("served");
        });
    }
}

#[test]
fn a_stopped_peer_times_out_and_changes_nothing_when_it_wakes() {
    for fabric in BACKENDS {
        Job::new(2, fabric).run_unstarted(|rank, builder| {
            let timeout = Duration::from_secs(if rank == SURVIVOR { 1 } else { 60 });
            let (agent, pool) = start(rank, builder.timeout(timeout), &layout());
            if rank == VICTIM {
                // The survivor's short timeout would bound the making of the connection too.
                while agent.connect(&ticket_of(SURVIVOR)).is_err() {}
                return side_channel::wait_for("checked");
            }
            let (peer, list) = (accepted(&agent), Vec::from_iter(0..30));
            let pull =
                peer.pull(&Pages::new(&pool, &list, "pool", &list).layer_by_layer()).unwrap();
            pull.release_layers(LAYERS - 1).unwrap();
            let _ = pull.wait_for_layers(1);
            side_channel::stop(VICTIM);
            pull.release_layers(LAYERS).unwrap();
            assert_fails!(pull.wait(), Error::Timeout { .. }, "pool \"pool\"");
            fill(&pool, 0..LAYERS, &list, 3);
            side_channel::resume(VICTIM);
            // Ending the transfer may have cost the link. If not, what was on its way comes first.
            let _ = peer.pull(&Pages::new(&pool, &[63], "pool", &[63])).and_then(|it| it.wait());
            assert_filled(&pool, 0..LAYERS, &list, 3);
            side_channel::announce("checked");
        });
    }
}

#[test]
fn a_forked_child_is_refused_and_does_its_parent_no_harm() {
    in_a_pair(Fabric::any(), &layout(), |rank, agent, pool, peer| {
        if rank == 1 {
            return notified(agent).result.unwrap();
        }
        let (transfer, spare) =
            (begin(&peer, pool, &[0], true), agent.allocate("spare", &layout()));
        // SAFETY: the child only makes calls that look for a fork first, and ends without unwinding.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let results =
                [transfer.wait(), pool.revoke(0), agent.next_event(Duration::MAX).map(drop)];
            drop((transfer, spare));
            // SAFETY: it has no precondition.
            unsafe {
                libc::_exit(results.iter().any(|it| !matches!(it, Err(Error::Forked))).into())
            };
        }
        let mut status = -1;
        // SAFETY: the status can be written.
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
        transfer.release_layers(LAYERS).unwrap();
        transfer.wait().unwrap();
    });
}
