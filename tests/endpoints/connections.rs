//! Making links, and ending them.

use fastrand::Rng;
use weftlink_engine::{Endpoint, Envelope, Error, PeerId, PeerName, Selector};

use crate::fabric::{Fabric, how_many};
use crate::node::{Node, SECRET, assert_can_send, assert_ranks_can_send, eventually, finish, job};

const LONG: usize = 400_000;

fn from(peer: PeerId) -> Selector {
    Selector { peer: Some(peer), context: 0, tag: None }
}

fn stamped(stamp: u64) -> Envelope {
    Envelope { stamp, ..Envelope::default() }
}

/// `catch_up` is what accepts links, so it has to come at random times too.
fn jostle(nodes: &[Node], random: &mut Rng) {
    for _ in 0..random.usize(..6) {
        let node = &nodes[random.usize(..nodes.len())];
        match random.u8(..3) {
            0 => node.with(Endpoint::catch_up),
            1 => node.progress(),
            _ => (0..random.usize(..2000)).for_each(|_| node.progress()),
        }
    }
}

fn accept(nodes: &[Node], server: usize) -> PeerId {
    eventually(|| {
        nodes.iter().for_each(Node::progress);
        nodes[server].with(Endpoint::accept)
    })
}

#[test]
fn endpoints_that_connect_to_each_other_at_once_keep_their_messages_in_order() {
    Fabric::for_each(|fabric, random| {
        for _ in 0..how_many(4, 30) {
            let mut nodes = job::<3>(fabric);
            let mut pairs = [(0, 1), (1, 0), (0, 2), (2, 0), (1, 2), (2, 1)];
            for stamp in 0..3 {
                random.shuffle(&mut pairs);
                for (sender, receiver) in pairs {
                    let peer = nodes[sender].peers[receiver];
                    nodes[sender].send(peer, stamped(stamp), 100);
                    if random.u8(..3) == 0 {
                        jostle(&nodes, random);
                    }
                }
            }
            for ((sender, receiver), stamp) in
                pairs.into_iter().flat_map(|pair| [0, 1, 2].map(|stamp| (pair, stamp)))
            {
                let selector = from(nodes[receiver].peers[sender]);
                let receive = nodes[receiver].receive(selector, 100);
                assert_eq!(finish(&mut nodes, receiver, receive).unwrap().stamp, stamp);
            }
            // By now the spare links have been closed, which must not have cost a peer.
            for (sender, receiver) in pairs {
                assert_ranks_can_send(&mut nodes, sender, receiver, 8);
                assert_eq!(nodes[receiver].with(Endpoint::accept), None);
            }
        }
    });
}

#[test]
fn a_server_accepts_clients_that_it_has_never_heard_of() {
    Fabric::for_each(|fabric, _| {
        let mut nodes: [Node; 3] = std::array::from_fn(|_| Node::new(fabric, SECRET));
        for client in [1, 2] {
            let server = nodes[client].add(&nodes[0], None);
            nodes[client].send(server, stamped(client as u64), LONG);
        }
        for peer in [accept(&nodes, 0), accept(&nodes, 0)] {
            assert!(matches!(nodes[0].with(|endpoint| endpoint.name(peer)), PeerName::Unranked(_)));
            let receive = nodes[0].receive(from(peer), LONG);
            let client = finish(&mut nodes, 0, receive).unwrap().stamp as usize;
            assert_can_send(&mut nodes, 0, (client, peer), LONG);
        }
        assert_eq!(nodes[0].with(Endpoint::accept), None);
    });
}

#[test]
fn a_removed_peer_fails_its_operations_and_can_come_again_under_a_new_id() {
    Fabric::for_each(|fabric, random| {
        let mut nodes: [Node; 2] = std::array::from_fn(|_| Node::new(fabric, SECRET));
        let mut former_ids = Vec::new();
        for _ in 0..how_many(3, 20) {
            let server = nodes[1].add(&nodes[0], None);
            assert_can_send(&mut nodes, 1, (0, server), LONG);
            let client = accept(&nodes, 0);
            assert!(!former_ids.contains(&client));
            former_ids.push(client);

            // One transfer each way that may be anywhere, and others that cannot end by themselves.
            let (mut racing, mut stuck) = (Vec::new(), Vec::new());
            for (owner, peer) in [(0, client), (1, server)] {
                let node = &mut nodes[owner];
                racing.push((owner, node.send(peer, stamped(1), 3 * LONG)));
                racing.push((owner, node.receive(from(peer), 3 * LONG)));
                stuck.push((owner, node.send(peer, Envelope { context: 1, ..stamped(2) }, LONG)));
                stuck.push((owner, node.receive(Selector { context: 2, ..from(peer) }, 8)));
            }
            (0..random.usize(..60)).for_each(|_| nodes[random.usize(..2)].progress());
            nodes[0].with(|endpoint| endpoint.remove_peer(client));

            stuck.push((0, nodes[0].send(client, stamped(3), 8)));
            stuck.push((0, nodes[0].receive(from(client), 8)));
            for (owner, op) in stuck {
                let result = finish(&mut nodes, owner, op);
                assert!(matches!(result, Err(Error::PeerLost { .. })), "{result:?}");
            }
            for (owner, op) in racing {
                let result = finish(&mut nodes, owner, op);
                assert!(matches!(result, Ok(_) | Err(Error::PeerLost { .. })), "{result:?}");
            }
            assert_eq!(nodes[0].with(|endpoint| endpoint.waiting(1).count()), 0);
            nodes[1].with(|endpoint| endpoint.remove_peer(server));
        }
    });
}

#[test]
fn a_peer_with_the_wrong_secret_delivers_nothing() {
    Fabric::for_each(|fabric, _| {
        let mut nodes =
            [SECRET, "some other secret entirely", SECRET].map(|s| Node::new(fabric, s));
        let anything = nodes[0].receive(Selector { peer: None, context: 0, tag: None }, 8);
        let server = nodes[1].add(&nodes[0], Some(PeerName::Rank(0)));
        let send = nodes[1].send(server, stamped(1), 8);
        let error = finish(&mut nodes, 1, send).unwrap_err();
        assert!(matches!(error, Error::PeerLost { peer: PeerName::Rank(0), .. }), "{error}");
        assert!(error.to_string().contains("WEFTLINK_SECRET"), "{error}");
        assert_eq!(nodes[0].with(Endpoint::accept), None);

        let server = nodes[2].add(&nodes[0], None);
        nodes[2].send(server, stamped(2), 8);
        assert_eq!(finish(&mut nodes, 0, anything).unwrap().stamp, 2);
    });
}

#[test]
fn an_endpoint_that_is_gone_or_shares_no_backend_is_an_error() {
    Fabric::for_each(|fabric, _| {
        let [mut node, gone] = job(fabric);
        drop(gone);
        let foreign = Node::new(
            Fabric { name: if fabric.name == "shm" { "tcp" } else { "shm" }, ..fabric },
            SECRET,
        );
        let peers = [node.peers[1], node.add(&foreign, Some(PeerName::Rank(2)))];
        for (peer, name) in peers.into_iter().zip(["rank 1", "rank 2"]) {
            let send = node.send(peer, stamped(0), 8);
            let error = finish(std::slice::from_mut(&mut node), 0, send).unwrap_err();
            assert!(matches!(error, Error::PeerLost { .. }), "{error}");
            assert!(error.to_string().contains(name), "{error}");
        }
    });
}
