//! Callers that do not have the secret, and peers that are taken for such.

use std::net::{Ipv4Addr, TcpStream};

use weftlink_engine::{Endpoint, Envelope, Selector};
use weftlink_transport::max_strangers;

use super::peer::{Rogue, kind};
use crate::common::is_long_run;
use crate::fabric::Fabric;
use crate::node::{Node, SECRET, eventually, finish, job};

#[test]
fn a_hello_with_the_wrong_secret_gets_nothing_signed_and_no_second_try() {
    for fabric in Fabric::plain() {
        let victim = Node::new(fabric, SECRET);
        let mut rogue = Rogue::connect(fabric, &victim);
        rogue.say(&victim, &rogue.hello_by("not the victim's secret"));
        assert_eq!(rogue.hear(&victim, kind::CHALLENGE).payload, [0; 16]);
        rogue.say(&victim, &rogue.hello_by(SECRET));
        rogue.wait_to_be_cut_off(&victim);
    }
}

#[test]
fn a_replayed_handshake_is_dropped_and_the_original_is_not() {
    for fabric in Fabric::plain() {
        let victim = Node::new(fabric, SECRET);
        let mut original = Rogue::connect(fabric, &victim);
        let proof = original.greet(&victim);
        let hello = original.hello_by(SECRET);
        let replay = || {
            let mut replay = Rogue::connect(fabric, &victim);
            replay.say(&victim, &hello);
            replay.say(&victim, &proof);
            replay.wait_to_be_cut_off(&victim);
            replay.heard.len()
        };
        assert_eq!(replay(), 0);
        original.say(&victim, &proof);
        original.hear(&victim, kind::SELECT);
        replay();
        original.drive(&victim);
        assert!(!original.is_cut_off);
        assert_eq!([(); 2].map(|()| victim.with(Endpoint::accept).is_some()), [true, false]);
    }
}

/// The address of its only transport ends with a port, a 4, and an IPv4 address.
fn tcp_socket(node: &Node) -> (Ipv4Addr, u16) {
    let address = node.address().to_bytes();
    (Ipv4Addr::LOCALHOST, bytemuck::pod_read_unaligned(&address[address.len() - 7..][..2]))
}

fn wait_to_be_dropped(node: &Node, stream: &TcpStream) {
    stream.set_nonblocking(true).unwrap();
    eventually(|| {
        node.with(Endpoint::catch_up);
        matches!(std::io::Read::read(&mut &*stream, &mut [0; 100]), Ok(0)).then_some(())
    });
}

const TCP: Fabric = Fabric { name: "tcp", chaos_seed: None, pulls: false };

/// On loopback a peer's `HELLO` goes at once, so a relay holds it back, as a real network would.
#[test]
fn a_peer_that_a_crowd_pushes_out_dials_again() {
    let mut nodes = [0, 1].map(|_| Node::new(TCP, SECRET));
    let relay = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let mut address = nodes[0].address().to_bytes();
    let port_at = address.len() - 7;
    address[port_at..][..2].copy_from_slice(&relay.local_addr().unwrap().port().to_le_bytes());
    let peer = nodes[1]
        .with(|it| it.add_peer(weftlink_engine::Address::from_bytes(&address).unwrap(), None));
    let send = nodes[1].send(peer, Envelope::default(), 100);

    let (held_back, socket) = (relay.accept().unwrap().0, tcp_socket(&nodes[0]));
    let silent = TcpStream::connect(socket).unwrap();
    let _crowd = Vec::from_iter((0..max_strangers()).map(|_| TcpStream::connect(socket).unwrap()));
    wait_to_be_dropped(&nodes[0], &silent);
    drop(held_back);

    relay.set_nonblocking(true).unwrap();
    let (caller, _) = eventually(|| {
        nodes[1].with(Endpoint::catch_up);
        relay.accept().ok()
    });
    let callee = TcpStream::connect(socket).unwrap();
    for ends in [[&caller, &callee], [&callee, &caller]] {
        let [mut from, mut to] = ends.map(|end| end.try_clone().unwrap());
        std::thread::spawn(move || std::io::copy(&mut from, &mut to));
    }
    let receive = nodes[0].receive(Selector { peer: None, context: 0, tag: None }, 100);
    finish(&mut nodes, 0, receive).unwrap();
    finish(&mut nodes, 1, send).unwrap();
}

/// Only the long run waits the ten seconds that the silent one is given.
#[test]
fn a_lone_silent_caller_is_dropped_but_a_slow_peer_is_not() {
    let mut nodes = job::<2>(TCP);
    let peer = nodes[1].peers[0];
    let send = nodes[1].send(peer, Envelope::default(), 100);
    (0..10).for_each(|_| nodes[1].with(Endpoint::catch_up));
    let silent = TcpStream::connect(tcp_socket(&nodes[0])).unwrap();
    if is_long_run() {
        wait_to_be_dropped(&nodes[0], &silent);
    }
    let receive = nodes[0].receive(Selector { peer: None, context: 0, tag: None }, 100);
    finish(&mut nodes, 0, receive).unwrap();
    finish(&mut nodes, 1, send).unwrap();
}
