//! Transfers that are given up. Once an end has heard of that, nothing changes its pages.

use fastrand::Rng;
use weftlink::Error;
use weftlink::kv::{Layout, Pages};

use super::{
    BACKENDS, PAGE_BYTES, assert_filled, disconnected, fill, in_a_pair, notified, scattered,
};
use crate::harness::{Fabric, is_long_run, scaled, side_channel};

const LAYERS: usize = 8;

fn layout() -> Layout {
    Layout::new(LAYERS, 32, PAGE_BYTES)
}

#[test]
fn pages_are_safe_at_both_ends_once_a_cancel_is_reported() {
    let rounds = scaled(if is_long_run() { 200 } else { 6 }, 4) as u64;
    for fabric in Fabric::sample() {
        in_a_pair(fabric, &layout(), |rank, agent, pool, peer| {
            for round in 0..rounds {
                let mut random = Rng::with_seed(round);
                // Adjacent pages make a long message, which the fabric moves by itself.
                let list = if round % 2 == 0 { scattered(12) } else { Vec::from_iter(0..12) };
                let pages = Pages::new(pool, &list, "pool", &list).notify(round);
                if rank == 0 {
                    let pages = pages.layer_by_layer();
                    let transfer =
                        if random.bool() { peer.push(&pages) } else { peer.pull(&pages) }.unwrap();
                    transfer.release_layers(LAYERS - 1).unwrap();
                    transfer.wait_for_layers(random.usize(..3)).unwrap();
                    transfer.cancel();
                    assert_fails!(transfer.wait(), Error::Cancelled(_));
                } else {
                    let it = notified(agent);
                    assert_eq!(it.tag, round);
                    assert_fails!(it.result, Error::Abandoned { .. }, "was cancelled");
                }
                let seed = 2 * round + rank as u64;
                fill(pool, 0..LAYERS, &list, seed);
                // Whatever was on its way has arrived after this.
                peer.pull(&Pages::new(pool, &[31], "pool", &[29])).unwrap().wait().unwrap();
                assert_filled(pool, 0..LAYERS, &list, seed);
                side_channel::meet(&format!("round {round}"), rank, 2);
            }
            side_channel::wait_until(|| peer.counters().unwrap().unmatched_messages == 0);
        });
    }
}

#[test]
fn a_revoked_tag_ends_its_transfers_and_refuses_later_ones() {
    for fabric in BACKENDS {
        in_a_pair(fabric, &layout(), |rank, agent, pool, peer| {
            let (list, other) = (scattered(8), [31]);
            if rank == 1 {
                side_channel::wait_for("under way");
                pool.revoke(7).unwrap();
                fill(pool, 0..LAYERS, &list, 2);
                for _ in 0..2 {
                    assert_fails!(notified(agent).result, Error::Cancelled(_), "revoked tag 7");
                }
                notified(agent).result.unwrap();
                return assert_filled(pool, 0..LAYERS, &list, 2);
            }
            let pages = Pages::new(pool, &list, "pool", &list).notify(7);
            let running = peer.push(&pages.clone().layer_by_layer()).unwrap();
            let spared = Pages::new(pool, &other, "pool", &other).notify(8).layer_by_layer();
            let spared = peer.push(&spared).unwrap();
            running.release_layers(LAYERS - 1).unwrap();
            running.wait_for_layers(1).unwrap();
            side_channel::announce("under way");
            assert_fails!(running.wait(), Error::Abandoned { .. }, "revoked tag 7");
            assert_fails!(
                peer.push(&pages).unwrap().wait(),
                Error::Abandoned { .. },
                "revoked tag 7"
            );
            spared.release_layers(LAYERS).unwrap();
            spared.wait().unwrap();
        });
    }
}

#[test]
fn dropping_a_transfer_a_pool_or_a_connection_is_named_at_the_other_end() {
    for fabric in BACKENDS {
        in_a_pair(fabric, &layout(), |rank, agent, pool, peer| {
            let (list, spare) = (scattered(8), agent.allocate("spare", &layout()).unwrap());
            side_channel::meet("registered", rank, 2);
            if rank == 1 {
                assert_fails!(notified(agent).result, Error::Abandoned { .. }, "was cancelled");
                side_channel::wait_for("spare");
                drop(spare);
                assert_fails!(notified(agent).result, Error::Cancelled(_), "dropped pool");
                side_channel::wait_for("pool");
                peer.disconnect();
                assert_fails!(notified(agent).result, Error::PeerLost { .. }, "disconnected");
                return assert_eq!(disconnected(agent).0, peer);
            }
            let begin = |name| {
                let transfer =
                    peer.pull(&Pages::new(pool, &list, name, &list).notify(0).layer_by_layer())?;
                transfer.release_layers(LAYERS - 1)?;
                transfer.wait_for_layers(1).map(|()| transfer)
            };
            drop(begin("pool").unwrap());
            for (name, words) in
                [("spare", "dropped pool \"spare\""), ("pool", "closed the connection")]
            {
                let transfer = begin(name).unwrap();
                side_channel::announce(name);
                assert_fails!(transfer.wait(), Error::Abandoned { .. }, words);
            }
            assert_eq!(disconnected(agent).0, peer);
            assert_fails!(begin("pool"), Error::Abandoned { .. }, "closed the connection");
            let again = agent.connect(&super::ticket_of(1)).unwrap();
            again.pull(&Pages::new(pool, &list, "pool", &list)).unwrap().wait().unwrap();
            assert_ne!(again.id(), peer.id());
        });
    }
}
