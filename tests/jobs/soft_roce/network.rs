//! The guest's interfaces and its switch. Devices `n` and `n ^ 2` are the ends of one rail.

use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::process::Command;

use crate::harness::side_channel::wait_until;

pub(super) fn assert_present() {
    assert!(Path::new("/sys/class/net/switch/brif/port3").exists(), "run scripts/test-verbs");
}

fn tc(arguments: &str) -> String {
    let output = Command::new("tc").args(arguments.split(' ')).output().unwrap();
    assert!(output.status.success(), "tc {arguments}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Not with `ip`, which takes longer to start than a short flap lasts.
pub(super) fn set_port(device: usize, is_up: bool) {
    let socket = UnixDatagram::unbound().unwrap();
    // SAFETY: zeros are a valid request, which is the argument of both calls.
    unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        for (place, byte) in request.ifr_name.iter_mut().zip(format!("rail{device}").bytes()) {
            *place = byte as _;
        }
        assert_eq!(libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFFLAGS, &raw mut request), 0);
        request.ifr_ifru.ifru_flags &= !libc::IFF_UP as i16;
        request.ifr_ifru.ifru_flags |= if is_up { libc::IFF_UP as i16 } else { 0 };
        assert_eq!(libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &raw mut request), 0);
    }
}

/// Sets the switch's queues towards both ends of a device's rail.
pub(super) fn set_queues(device: usize, rule: &str) {
    for end in [device, device ^ 2] {
        tc(&format!("qdisc replace dev port{end} root {rule}"));
    }
}

/// Undoes what an earlier test has left.
pub(super) fn repair_everything() {
    let queues = tc("qdisc show");
    for device in 0..4 {
        set_port(device, true);
        let port = format!("dev port{device} root");
        if queues.lines().any(|queue| queue.contains("netem") && queue.contains(&port)) {
            tc(&format!("qdisc delete {port}"));
        }
        let state = format!("/sys/class/infiniband/rxe{device}/ports/1/state");
        wait_until(|| std::fs::read_to_string(&state).unwrap().contains("ACTIVE"));
    }
}

fn read_number(path: String) -> u64 {
    std::fs::read_to_string(path).unwrap().trim().parse().unwrap()
}

/// How often a device has lost its port. Packets for one that is down are counted nowhere.
pub(super) fn times_down(device: usize) -> u64 {
    read_number(format!("/sys/class/infiniband/rxe{device}/ports/1/hw_counters/link_downed"))
}

pub(super) fn received_bytes(device: usize) -> u64 {
    read_number(format!("/sys/class/net/rail{device}/statistics/rx_bytes"))
}

/// A counter of the switch's queue towards a device: `drops`, or `qlen` for the packets in it.
pub(super) fn queue_counter(device: usize, name: &str) -> u64 {
    let text = tc(&format!("-json -statistics qdisc show dev port{device}"));
    let (_, rest) = text.split_once(&format!("\"{name}\":")).unwrap();
    rest.split([',', '}']).next().unwrap().parse().unwrap()
}

/// The packets of a device's rail that the switch has dropped.
pub(super) fn dropped(device: usize) -> u64 {
    queue_counter(device, "drops") + queue_counter(device ^ 2, "drops")
}
