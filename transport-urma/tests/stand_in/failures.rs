//! Peers that die, stall or talk nonsense, and devices that fail.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::process::{Child, Stdio};

use weftlink_transport::{Backend, ErrorKind, LinkId};
use weftlink_transport_urma::Urma;

use crate::build::RELEASES;
use crate::host::{self, BONDING, NEWEST, RC, RM};
use crate::node::{Node, assert_says, own_name, until};

/// A transport in another process, which ends when this one does.
struct Remote {
    process: Child,
    name: String,
    address: Vec<u8>,
}

impl Remote {
    /// It answers each message with the same one. In that process this does not return.
    fn start() -> Self {
        const IS_REMOTE: &str = "WEFTLINK_TEST_REMOTE";
        if std::env::var_os(IS_REMOTE).is_some() {
            Self::echo();
        }
        let mut command = host::this_test();
        command.env(IS_REMOTE, "1").stdin(Stdio::piped()).stdout(Stdio::null());
        let mut process = command.stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(process.stderr.as_mut().unwrap()).lines();
        let [name, address] = [(); 2].map(|()| lines.next().unwrap().unwrap());
        let address = address.split(' ').map(|byte| byte.parse().unwrap()).collect();
        Self { process, name, address }
    }

    fn echo() -> ! {
        std::thread::spawn(|| std::process::exit(std::io::stdin().lines().count() as i32));
        let mut node = Node::open();
        let address = Vec::from_iter(node.transport.address().iter().map(u8::to_string));
        eprintln!("{}\n{}", own_name(), address.join(" "));
        loop {
            node.poll();
            while let Some(&number) = node.received.last()
                && node.send(node.accepted[0], number) == Ok(true)
            {
                node.received.pop();
            }
            std::thread::yield_now();
        }
    }

    fn link_from(&self, node: &mut Node) -> LinkId {
        let (link, mut is_sent) = (node.transport.connect(&self.address).unwrap(), false);
        until("an echo", || {
            node.poll();
            is_sent = is_sent || node.send(link, 9).unwrap();
            node.received.pop() == Some(9)
        });
        link
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

#[test]
fn a_dead_peer_is_named_and_costs_no_other_link() {
    host::run_everywhere(|| {
        for has_traffic in [false, true] {
            let (remote, mut node, mut other) = (Remote::start(), Node::open(), Node::open());
            let (doomed, (healthy, _)) = (remote.link_from(&mut node), node.link_to(&mut other));
            let name = remote.name.clone();
            drop(remote);
            // In RM these are on the shared jetty, ahead of the healthy link's.
            while has_traffic && node.send(doomed, 1) == Ok(true) {}
            node.stream(healthy, &mut other, 200);
            let cause = node.await_close(doomed);
            assert_eq!(cause.kind(), ErrorKind::Closed);
            assert_says(&cause, &[&name, "has ended"]);
            assert!(node.closed.is_empty() && other.closed.is_empty());
        }
    });
}

#[test]
fn a_peer_that_does_not_poll_holds_up_no_other() {
    host::run_everywhere(|| {
        let [mut stalled, mut other] = [(); 2].map(|()| Node::open());
        let mut senders = [(); 5].map(|()| Node::open());
        let links = senders.each_mut().map(|sender| sender.link_to(&mut stalled).0);
        let mut sent = 0;
        for (sender, link) in senders.iter_mut().zip(links) {
            while sender.send(link, 1).unwrap() {
                sent += 1;
            }
            let (healthy, _) = sender.link_to(&mut other);
            sender.stream(healthy, &mut other, 100);
            until("a buffer for every message", || {
                sender.poll();
                sender.transport.is_drained(link)
            });
        }
        stalled.poll();
        assert_eq!(stalled.received.len(), sent);
    });
}

#[test]
fn a_failed_request_ends_its_link_alone() {
    host::run_everywhere(|| {
        for (status, name) in [(9, "ACK_TIMEOUT_ERR"), (10, "RNR_RETRY"), (4, "LOC_ACCESS_ERR")] {
            let (mut node, mut other) = (Node::open(), Node::open());
            let (doomed, healthy) = (node.link_to(&mut other), node.link_to(&mut other));
            host::inject(&format!("error={status} udma0"));
            assert_eq!(node.send(doomed.0, 1), Ok(true));
            assert_says(&node.await_close(doomed.0), &[&own_name(), name]);
            node.stream(healthy.0, &mut other, 100);
            assert_says(&other.await_close(doomed.1), &[&own_name(), "ended the link", name]);
            assert!(node.closed.is_empty() && other.closed.is_empty());
        }
    });
}

#[test]
fn what_a_shared_jetty_flushes_is_sent_again_and_arrives_once() {
    host::run(NEWEST, &[RM], || {
        let (mut node, mut other) = (Node::open(), Node::open());
        let (link, _) = node.link_to(&mut other);
        for _ in 0..20 {
            host::inject("error=11 udma0");
            node.stream(link, &mut other, 50);
        }
    });
}

#[test]
fn nothing_follows_a_lost_message() {
    host::run_everywhere(|| {
        let (mut node, mut other) = (Node::open(), Node::open());
        let (link, back) = node.link_to(&mut other);
        host::inject("error=9 udma0");
        (0..5).for_each(|number| assert_eq!(node.send(link, number), Ok(true)));
        node.await_close(link);
        other.await_close(back);
        // The fabric may have started with a later one.
        assert!(
            other.received.len() < 5 && (0..).zip(other.received).all(|(at, found)| at == found)
        );
    });
}

#[test]
fn a_device_event_closes_links_with_its_cause_and_new_ones_work() {
    host::run_everywhere(|| {
        let (mut node, mut other, name) = (Node::open(), Node::open(), own_name());
        for (fault, cause) in [
            ("port-down", "its port is down"),
            ("reset", "reset"),
            ("eid-change", "its EID has changed"),
            ("jfc-error", "completion queue"),
            ("jfr-error", "receive"),
            ("jetty-error", "jetty"),
            ("fatal", "fatal error"),
        ] {
            let (link, back) = node.link_to(&mut other);
            node.stream(link, &mut other, 50);
            while node.send(link, 1).unwrap() {}
            host::inject(&format!("{fault} udma0"));
            assert_says(&node.await_close(link), &[&name, cause]);
            other.await_close(back);
            other.received.clear();
            if let "port-down" | "fatal" = fault {
                let error = node.transport.connect(other.transport.address()).unwrap_err();
                assert_says(&error, &["udma0"]);
                until("a failed transport to sleep", || {
                    node.poll();
                    node.transport.arm() && !node.transport.maintain()
                });
                host::inject("port-up udma0");
            }
        }
    });
}

#[test]
fn a_device_that_is_plugged_in_again_serves_once_the_old_one_is_let_go() {
    host::run_everywhere(|| {
        let (mut node, mut other) = (Node::open(), Node::open());
        let (link, _) = node.link_to(&mut other);
        host::inject("replug udma0");
        // Listing it now would free the device under both transports.
        assert_eq!(Urma.devices(&host::options()).unwrap().len(), 1);
        assert_says(&node.await_close(link), &["udma0 has failed"]);
        drop((node, other));
        Node::open().link_to(&mut Node::open());
    });
}

#[test]
fn a_bonding_device_is_not_opened_again_after_a_reset() {
    host::run(NEWEST, &[BONDING, RC], || {
        let (mut node, mut other) = (Node::open(), Node::open());
        let (link, _) = node.link_to(&mut other);
        host::inject("fatal bonding_dev_0");
        node.await_close(link);
        let error = node.transport.connect(other.transport.address()).unwrap_err();
        assert_says(&error, &["bonding_dev_0 has been reset or removed"]);
    });
}

#[test]
fn ctp_on_a_bonding_device_reaches_other_hosts_only_and_sends_4_kib() {
    for release in RELEASES {
        host::run(release, &[BONDING], || {
            let (remote, mut node) = (Remote::start(), Node::open());
            assert_eq!(node.transport.attributes().max_payload, 4096 - 64);
            remote.link_from(&mut node);
            let own = node.transport.address().to_vec();
            assert!(node.transport.reaches(&remote.address) && !node.transport.reaches(&own));
            assert_says(&node.transport.connect(&own).unwrap_err(), &["no loopback"]);
        });
    }
}

#[test]
fn ends_that_disagree_say_how() {
    host::run(NEWEST, &[RM], || {
        let (mut node, mut options) = (Node::open(), host::options());
        options.settings.set("WEFTLINK_URMA_MODE", "rc");
        let other = Urma.open_preferred(&options).unwrap();
        assert!(!node.transport.reaches(other.address()));
        let error = node.transport.connect(other.address()).unwrap_err();
        assert_says(&error, &["RC over RTP", "RM over CTP", "WEFTLINK_URMA_MODE"]);
    });
}

#[test]
fn links_beyond_the_receive_queue_are_refused_until_some_end() {
    host::run(NEWEST, &[RM, ("URMA_STAND_IN_DEPTH", "32")], || {
        let (mut full, mut callers) = (Node::open(), Vec::new());
        for _ in 0..6 {
            let mut caller = Node::open();
            callers.push((caller.link_to(&mut full), caller));
        }
        let mut late = Node::open();
        let link = late.transport.connect(full.transport.address()).unwrap();
        until("a refusal", || {
            full.poll();
            late.poll();
            late.closed.contains_key(&link)
        });
        assert_says(&late.await_close(link), &[&own_name(), "serve no more links"]);
        full.transport.disconnect(callers[0].0.1);
        let (link, _) = late.link_to(&mut full);
        late.stream(link, &mut full, 100);
    });
}

#[test]
fn a_stranger_on_the_listener_gets_nothing() {
    host::run(NEWEST, &[], || {
        let (mut node, mut other) = (Node::open(), Node::open());
        let port = u16::from_le_bytes(*node.transport.address()[6..].first_chunk().unwrap());
        let mut random = fastrand::Rng::with_seed(1);
        let _silent = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
        // The last is a call in all but the random number of the address.
        for start in [&b"GET / HTTP/1.1\r\n"[..], &[2, 1], &[1, 9], &[1, 1]] {
            let mut bytes = start.to_vec();
            bytes.resize_with(1000, || random.u8(..));
            let mut stranger = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
            stranger.write_all(&bytes).unwrap();
            stranger.set_nonblocking(true).unwrap();
            until("a hang-up", || {
                node.poll();
                match stranger.read(&mut [0]) {
                    Ok(len) => (len == 0).then_some(true).expect("a stranger was answered"),
                    Err(cause) => cause.kind() != std::io::ErrorKind::WouldBlock,
                }
            });
        }
        assert_eq!(node.accepted, []);
        other.link_to(&mut node);
    });
}
