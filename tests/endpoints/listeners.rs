//! Connections between endpoints that know each other only by a ticket.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::Duration;

use weftlink_engine::{
    Connection, Connector, Domain, Endpoint, Envelope, Error, Listener, ListenerTicket, Result,
    SharedEndpoint,
};
use weftlink_transport::Options;

use crate::fabric::{Fabric, how_many};
use crate::node::{NO_SECRET, Node, PATIENCE, SECRET, eventually, finish};

const LONG: usize = 400_000;

pub(crate) fn listen(endpoint: &SharedEndpoint) -> Listener {
    Listener::new(endpoint, Ipv4Addr::LOCALHOST.into(), PATIENCE).unwrap()
}

fn try_connect(from: &SharedEndpoint, listener: &mut Listener) -> Result<[Connection; 2]> {
    try_connect_while(from, listener, || ())
}

/// The connector's end, and the listener's.
pub(crate) fn try_connect_while(
    from: &SharedEndpoint,
    listener: &mut Listener,
    meanwhile: impl Fn(),
) -> Result<[Connection; 2]> {
    let ticket = ListenerTicket::from_bytes(&listener.ticket().to_bytes())?;
    let mut connector = Connector::new(from, &ticket, PATIENCE)?;
    let (mut connected, mut accepted) = (None, None);
    eventually(|| {
        meanwhile();
        // On some fabrics, what an end has sent leaves only as it polls.
        // SAFETY: the endpoint stays in its place.
        unsafe { from.with_endpoint(Endpoint::catch_up) };
        let mut step = || {
            connected = if connected.is_none() { connector.poll()? } else { connected };
            accepted = listener.accept()?.or(accepted);
            Ok(connected.zip(accepted).map(|(ours, theirs)| [ours.0, theirs.0]))
        };
        step().transpose()
    })
}

pub(crate) fn connect(nodes: &[Node], from: usize, to: usize) -> [Connection; 2] {
    try_connect(&nodes[from].endpoint, &mut listen(&nodes[to].endpoint)).unwrap()
}

fn stamped(connection: Connection, stamp: u64) -> Envelope {
    Envelope { stamp, ..connection.envelope(0) }
}

#[track_caller]
pub(crate) fn assert_carries(
    nodes: &mut [Node],
    from: (usize, Connection),
    to: (usize, Connection),
) {
    let send = nodes[from.0].send(from.1.peer(), stamped(from.1, 7), LONG);
    let receive = nodes[to.0].receive(to.1.selector(None), LONG);
    assert_eq!(finish(nodes, to.0, receive).unwrap().stamp, 7);
    finish(nodes, from.0, send).unwrap();
}

#[test]
fn connections_share_a_peer_and_keep_their_messages_apart() {
    Fabric::for_each(|fabric, random| {
        let secret = if random.bool() { SECRET } else { NO_SECRET };
        let mut nodes = [0, 1].map(|_| Node::new(fabric, secret));
        let pairs = [(0, 1), (0, 1), (1, 0), (1, 1)];
        let ends = pairs.map(|(from, to)| connect(&nodes, from, to));
        assert_eq!([ends[1][0].peer(), ends[2][1].peer()], [ends[0][0].peer(); 2]);
        for (stamp, ((from, _), [ours, _])) in pairs.into_iter().zip(ends).enumerate() {
            nodes[from].send(ours.peer(), stamped(ours, stamp as u64), 100);
        }
        for (stamp, ((from, to), [ours, theirs])) in pairs.into_iter().zip(ends).enumerate().rev() {
            let receive = nodes[to].receive(theirs.selector(None), 100);
            assert_eq!(finish(&mut nodes, to, receive).unwrap().stamp, stamp as u64);
            assert_carries(&mut nodes, (to, theirs), (from, ours));
        }
        assert!(nodes.iter().all(|node| node.with(Endpoint::accept).is_none()));
    });
}

#[test]
fn hanging_up_at_any_moment_ends_both_sides_and_leaves_nothing() {
    Fabric::for_each(|fabric, random| {
        let mut nodes = [0, 1].map(|_| Node::new(fabric, NO_SECRET));
        let lasting = connect(&nodes, 0, 1);
        for _ in 0..how_many(4, 40) {
            let ends = connect(&nodes, 0, 1);
            let mut ops = Vec::new();
            for stamp in 0..random.u64(..8) {
                let (node, len) = (random.usize(..2), [0, 100, 50_000, LONG][random.usize(..4)]);
                let op = match random.bool() {
                    true => nodes[node].send(ends[node].peer(), stamped(ends[node], stamp), len),
                    false => nodes[node].receive(ends[node].selector(None), LONG),
                };
                ops.push((node, op));
                (0..random.usize(..20)).for_each(|_| nodes[random.usize(..2)].progress());
            }
            let (first, crosses) = (random.usize(..2), random.bool());
            let hang_up =
                |nodes: &[Node], node: usize| nodes[node].with(|it| it.hang_up(ends[node]));
            hang_up(&nodes, first);
            if crosses {
                hang_up(&nodes, 1 - first);
            }
            ops.into_iter().for_each(|(node, op)| drop(finish(&mut nodes, node, op)));
            if !crosses {
                eventually(|| {
                    nodes.iter().for_each(Node::progress);
                    nodes[1 - first].with(|it| it.check_can_send(ends[1 - first])).err()
                });
                hang_up(&nodes, 1 - first);
            }
            assert_carries(&mut nodes, (0, lasting[0]), (1, lasting[1]));
            assert_carries(&mut nodes, (1, lasting[1]), (0, lasting[0]));
            assert!(nodes.iter().all(|node| !node.with(|it| it.has_waiting())));
        }
    });
}

#[test]
fn what_was_sent_before_hanging_up_can_still_be_received() {
    Fabric::for_each(|fabric, _| {
        let mut nodes = [0, 1].map(|_| Node::new(fabric, NO_SECRET));
        let [ours, theirs] = connect(&nodes, 0, 1);
        let in_vain = nodes[1].receive(theirs.selector(Some(9)), 100);
        let send = nodes[0].send(ours.peer(), stamped(ours, 5), 100);
        finish(&mut nodes, 0, send).unwrap();
        nodes[0].with(|endpoint| endpoint.hang_up(ours));
        let error = finish(&mut nodes, 1, in_vain).unwrap_err();
        assert!(error.to_string().contains("it has closed the connection"), "{error}");

        let can_receive = |node: &Node| node.with(|it| it.check_can_receive(theirs, Some(0)));
        can_receive(&nodes[1]).unwrap();
        let receive = nodes[1].receive(theirs.selector(Some(0)), 100);
        assert_eq!(finish(&mut nodes, 1, receive).unwrap().stamp, 5);
        assert!(matches!(can_receive(&nodes[1]), Err(Error::Abandoned { .. })));
    });
}

#[test]
fn a_peer_whose_links_were_lost_can_connect_again() {
    for fabric in Fabric::plain() {
        let mut nodes = [0, 1].map(|_| Node::new(fabric, NO_SECRET));
        let [ours, theirs] = connect(&nodes, 0, 1);
        let receive = nodes[1].receive(theirs.selector(None), 1);
        nodes[0].with(|endpoint| endpoint.remove_peer(ours.peer()));
        assert!(matches!(finish(&mut nodes, 1, receive), Err(Error::PeerLost { .. })));
        let [ours, theirs] = connect(&nodes, 0, 1);
        assert_carries(&mut nodes, (0, ours), (1, theirs));
    }
}

#[test]
fn each_failure_to_connect_names_its_cause_and_the_listener_lives_on() {
    let fabric = Fabric::plain()[0];
    let nodes = [SECRET, SECRET, NO_SECRET, "a secret that is not the same"];
    let nodes = nodes.map(|secret| Node::new(fabric, secret));
    let mut listener = listen(&nodes[0].endpoint);
    for node in &nodes[2..] {
        let error = try_connect(&node.endpoint, &mut listener).unwrap_err();
        assert!(error.to_string().contains("WEFTLINK_SECRET"), "{error}");
    }

    let bytes = listener.ticket().to_bytes();
    let socket = (Ipv4Addr::LOCALHOST, u16::from_le_bytes([bytes[5], bytes[6]]));
    let unsigned_card = [&200u32.to_le_bytes()[..], &[0; 200]].concat();
    let _strangers = [&b""[..], b"GET / HTTP/1.1\r\n\r\n", &unsigned_card].map(|words| {
        let mut stranger = TcpStream::connect(socket).unwrap();
        stranger.write_all(words).unwrap();
        stranger
    });
    try_connect(&nodes[1].endpoint, &mut listener).unwrap();
    assert!(listener.accept().unwrap().is_none());

    let ticket = listener.ticket();
    let failure = |timeout| match Connector::new(&nodes[1].endpoint, &ticket, timeout) {
        Ok(mut connector) => eventually(|| connector.poll().err()).to_string(),
        Err(error) => error.to_string(),
    };
    assert!(failure(Duration::from_millis(1)).contains("to accept"));
    drop(listener);
    assert!(failure(PATIENCE).contains("has been closed"));
}

#[test]
fn a_connector_that_a_silent_crowd_pushes_out_calls_again() {
    let nodes = [0, 1].map(|_| Node::new(Fabric::plain()[0], SECRET));
    let mut listener = listen(&nodes[0].endpoint);
    let bytes = listener.ticket().to_bytes();
    let socket = (Ipv4Addr::LOCALHOST, u16::from_le_bytes([bytes[5], bytes[6]]));
    let mut connector = Connector::new(&nodes[1].endpoint, &listener.ticket(), PATIENCE).unwrap();
    let mut crowd = Vec::from_iter((0..200).map(|_| TcpStream::connect(socket).unwrap()));
    crowd[0].set_nonblocking(true).unwrap();
    // The oldest go first, so by then the connector has been dropped.
    eventually(|| {
        assert!(listener.accept().unwrap().is_none());
        matches!(crowd[0].read(&mut [0; 100]), Ok(0)).then_some(())
    });
    eventually(|| {
        listener.accept().unwrap();
        connector.poll().unwrap()
    });
}

#[test]
fn a_listener_keeps_to_the_range_of_ports() {
    let taken = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let mut options = Options::default();
    options.settings.set("WEFTLINK_PORTS", taken.local_addr().unwrap().port().to_string());
    let domain = |name| Domain::new(&weftlink::backends(), Some(name), None).unwrap();
    let endpoint = SharedEndpoint::new(domain("shm").open(&options).unwrap(), Duration::ZERO);
    let listener = Listener::new(&endpoint, Ipv4Addr::LOCALHOST.into(), PATIENCE);
    for error in [listener.err(), domain("tcp").open(&options).err()] {
        assert!(error.as_ref().unwrap().to_string().contains("all of WEFTLINK_PORTS"), "{error:?}");
    }
}

#[test]
fn endpoints_on_chosen_devices_take_the_fastest_backend_that_both_have() {
    let domain = Domain::new(&weftlink::find_backends("tcp,shm").unwrap(), None, None).unwrap();
    let options = weftlink_transport::Options::default();
    let offers = domain.offers(&options).unwrap();
    assert_eq!(Vec::from_iter(offers.iter().map(|offer| &offer.backend)), ["shm", "tcp"]);
    let [both, also_both, tcp, shm] = [0..2, 0..2, 1..2, 0..1].map(|chosen| {
        SharedEndpoint::new(domain.open_on(&offers[chosen], &options).unwrap(), Duration::ZERO)
    });
    for (from, expected) in [(&also_both, "shm"), (&tcp, "tcp")] {
        let [_, accepted] = try_connect(from, &mut listen(&both)).unwrap();
        let route = |endpoint: &mut Endpoint| endpoint.route(accepted.peer()).unwrap().0.to_owned();
        // SAFETY: the endpoint stays in its place.
        assert_eq!(unsafe { both.with_endpoint(route) }, expected);
    }
    let error = try_connect(&tcp, &mut listen(&shm)).unwrap_err();
    assert!(error.to_string().contains("no backend reaches it"), "{error}");
}
