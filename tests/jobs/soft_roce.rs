//! Checked allreduces while the network of `scripts/rdma-vm` fails. `scripts/test-verbs` runs these.
//!
//! Rank 0 has devices 0 and 1, and rank 1 has 2 and 3, for ranks that share one loop back inside
//! it. So one rail joins 0 and 2, and the other 1 and 3.

use std::path::Path;
use std::process::Command;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use weftlink::{Communicator, Error, Op, Result};

use crate::harness::{Fabric, Job, TIMEOUT, side_channel};

/// In elements: one message, several, and enough to be striped and written.
const COUNTS: [usize; 3] = [2, 20_000, 700_000];
const FAILED: &str = "has failed";
const RETURNED: &str = "is in use again";

static WARNINGS: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct Log;

impl log::Log for Log {
    fn enabled(&self, about: &log::Metadata<'_>) -> bool {
        about.level() <= log::Level::Warn
    }

    fn log(&self, record: &log::Record<'_>) {
        println!("{}", record.args());
        WARNINGS.lock().unwrap().push(record.args().to_string());
    }

    fn flush(&self) {}
}

fn warnings() -> Vec<String> {
    WARNINGS.lock().unwrap().clone()
}

fn shell(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn read_number(path: String) -> u64 {
    std::fs::read_to_string(path).unwrap().trim().parse().unwrap()
}

/// The packets that the devices of a rail could not send, or had to send again.
fn failed_packets(device: usize) -> u64 {
    let of = |device: usize, name: &str| {
        read_number(format!("/sys/class/infiniband/rxe{device}/ports/1/hw_counters/{name}"))
    };
    let both = |name| of(device, name) + of(device ^ 2, name);
    both("send_errors") + both("completer_retry_err")
}

fn received_bytes(device: usize) -> u64 {
    read_number(format!("/sys/class/net/rail{device}/statistics/rx_bytes"))
}

/// A counter of the switch's queue towards a device: `drops`, or `qlen` for the packets in it.
fn queue_counter(device: usize, name: &str) -> u64 {
    let text = shell(&format!("tc -json -statistics qdisc show dev port{device}"));
    let (_, rest) = text.split_once(&format!("\"{name}\":")).unwrap();
    rest.split([',', '}']).next().unwrap().parse().unwrap()
}

struct Rank {
    world: Communicator,
    round: u32,
}

impl Rank {
    /// One checked allreduce. Returns whether both ranks said yes.
    fn allreduce(&mut self, says_yes: bool) -> Result<bool> {
        self.round += 1;
        let (round, count) = (self.round, COUNTS[self.round as usize % COUNTS.len()]);
        let value = |index: usize| (index as u32).wrapping_mul(round) % 1_000_003;
        let factor = self.world.rank() as u32 + 1;
        let mut data = Vec::from_iter((0..count).map(|index| value(index) * factor));
        data[0] = says_yes.into();
        self.world.allreduce_in_place(&mut data, Op::Sum)?;
        let wrong = (1..count).find(|&index| data[index] != 3 * value(index));
        assert_eq!(wrong, None, "round {round}");
        Ok(data[0] == 2)
    }

    /// Runs allreduces until the condition holds on both ranks.
    #[track_caller]
    fn until(&mut self, mut condition: impl FnMut() -> bool) {
        let started = Instant::now();
        while !self.allreduce(condition()).unwrap() {
            assert!(started.elapsed() < TIMEOUT, "it did not happen; the log has {:?}", warnings());
        }
    }

    /// Has rank 0 run a script, in the midst of the traffic.
    fn inject(&mut self, script: &str) {
        let acts = self.world.rank() == 0;
        std::thread::scope(|threads| {
            let running = threads.spawn(|| acts.then(|| shell(script)));
            self.until(|| running.is_finished());
        });
    }

    /// Waits until this device's rail has carried much more than its upkeep, both ways.
    #[track_caller]
    fn see_traffic(&mut self, device: usize) {
        let ends = [device, device ^ 2].map(|end| (end, received_bytes(end) + (500 << 10)));
        self.until(|| ends.iter().all(|&(end, enough)| received_bytes(end) > enough));
    }

    /// Waits for the one warning that follows the `earlier` ones, about this device's rail.
    #[track_caller]
    fn see_change(&mut self, earlier: usize, device: usize, words: &str) {
        self.until(|| warnings().len() > earlier);
        let (log, own) = (warnings(), format!("rxe{}:1", device % 2 + 2 * self.world.rank()));
        assert!(log.len() == earlier + 1 && log[earlier].contains(words), "{log:#?}");
        assert!(log[earlier].contains(&own), "{log:#?}");
    }

    /// The rail fails after `fault`, as the counter shows, and returns after `repair`.
    #[track_caller]
    fn ride_out(&mut self, device: usize, [fault, repair]: [&str; 2], counter: impl Fn() -> bool) {
        let earlier = warnings().len();
        self.inject(fault);
        self.see_change(earlier, device, FAILED);
        assert!(counter(), "no packet met the fault");
        self.see_traffic(device ^ 1);
        self.inject(repair);
        self.see_change(earlier + 1, device, RETURNED);
        self.see_traffic(device);
        assert_eq!(warnings().len(), earlier + 2, "{:#?}", warnings());
    }

    #[track_caller]
    fn ride_out_port_down(&mut self, device: usize) {
        let before = failed_packets(device);
        self.world.barrier().unwrap();
        let [down, up] = ["down", "up"].map(|state| format!("ip link set rail{device} {state}"));
        self.ride_out(device, [&down, &up], || failed_packets(device) > before);
    }
}

fn on_two_rails(body: impl FnOnce(Rank)) {
    static NETWORK: Mutex<()> = Mutex::new(());
    let _ours = NETWORK.lock().unwrap_or_else(PoisonError::into_inner);
    assert!(Path::new("/sys/class/net/switch/brif/port3").exists(), "run scripts/test-verbs");
    let job = Job::new(2, Fabric::Tcp).variables(|variables| {
        let devices = if variables["WEFTLINK_RANK"] == "0" { "rxe0,rxe1" } else { "rxe2,rxe3" };
        variables.insert("WEFTLINK_DEVICES", devices.to_owned());
        variables.insert("WEFTLINK_BACKEND", "verbs".to_owned());
    });
    job.run_unstarted(|rank, builder| {
        log::set_logger(&Log).unwrap();
        log::set_max_level(log::LevelFilter::Warn);
        if rank == 0 {
            shell(
                "for n in 0 1 2 3; do
                    echo link set rail$n up
                done | ip -batch -
                for n in 0 1 2 3; do
                    echo qdisc replace dev port$n root pfifo
                    echo qdisc delete dev port$n root
                done | tc -batch -
                for n in 0 1 2 3; do
                    until grep -q ACTIVE /sys/class/infiniband/rxe$n/ports/1/state; do sleep 0.1; done
                done",
            );
        }
        side_channel::meet("repaired", rank, 2);
        let mut rank = Rank { world: builder.init().unwrap(), round: 0 };
        (0..2).for_each(|device| rank.see_traffic(device));
        body(rank);
    });
}

/// A script that changes the switch's queues towards both ends of this device's rail.
fn queues(verb: &str, device: usize, rule: &str) -> String {
    format!("for n in {device} {}; do tc qdisc {verb} dev port$n root {rule}; done", device ^ 2)
}

#[test]
#[ignore = "needs four Soft-RoCE devices"]
fn a_rail_goes_down_at_either_end() {
    on_two_rails(|mut rank| [0, 3].into_iter().for_each(|device| rank.ride_out_port_down(device)));
}

#[test]
#[ignore = "needs four Soft-RoCE devices"]
fn a_rail_silently_drops_everything() {
    on_two_rails(|mut rank| {
        let scripts = [&*queues("add", 0, "netem loss 100%"), &queues("delete", 0, "")];
        rank.ride_out(0, scripts, || queue_counter(0, "drops") + queue_counter(2, "drops") > 0);
    });
}

#[test]
#[ignore = "needs four Soft-RoCE devices"]
fn both_rails_lose_one_packet_in_a_hundred() {
    on_two_rails(|mut rank| {
        rank.inject(&[0, 1].map(|device| queues("add", device, "netem loss 1%")).join(";"));
        let mut pace = (0..COUNTS.len()).cycle();
        rank.until(|| {
            pace.next() == Some(0) && (0..4).all(|device| queue_counter(device, "drops") >= 3)
        });
        assert_eq!(warnings(), [""; 0]);
    });
}

#[test]
#[ignore = "needs four Soft-RoCE devices"]
fn a_rail_flaps() {
    on_two_rails(|mut rank| {
        (0..2).for_each(|_| rank.ride_out_port_down(2));
        // A link may or may not outlast these.
        let before = failed_packets(0);
        let flap = |pause| format!("ip link set rail0 down; sleep {pause}; ip link set rail0 up");
        rank.inject(&[0.0, 0.3, 0.05, 0.6, 0.1].map(flap).join("; sleep 0.4;"));
        assert!(failed_packets(0) > before, "no packet met the fault");
        rank.see_traffic(0);
        rank.until(|| warnings().len().is_multiple_of(2));
        rank.see_traffic(0);
        for (warning, words) in warnings().iter().zip([FAILED, RETURNED].iter().cycle()) {
            assert!(warning.contains(words), "{:#?}", warnings());
        }
    });
}

#[test]
#[ignore = "needs four Soft-RoCE devices"]
fn packets_arrive_after_their_rail_has_failed_over() {
    on_two_rails(|mut rank| {
        // Packets keep the delay that they came with, so the rail's next link overtakes them.
        let delay = |verb, time| queues(verb, 0, &format!("netem limit 100000 delay {time}"));
        let held = || queue_counter(0, "qlen") + queue_counter(2, "qlen");
        rank.ride_out(0, [&delay("add", "12s"), &delay("change", "0s")], || held() > 0);
        rank.until(|| held() == 0);
        rank.see_traffic(0);
        assert_eq!((warnings().len(), queue_counter(0, "drops")), (2, 0), "{:#?}", warnings());
    });
}

#[test]
#[ignore = "needs four Soft-RoCE devices"]
fn with_all_rails_down_every_rank_gets_an_error() {
    for script in [
        "ip link set rail0 down; ip link set rail1 down".to_owned(),
        [0, 1].map(|device| queues("add", device, "netem loss 100%")).join(";"),
    ] {
        on_two_rails(|mut rank| {
            let before = [0, 1].map(failed_packets);
            rank.world.barrier().unwrap();
            let other = 1 - rank.world.rank();
            let error = std::thread::scope(|threads| {
                threads.spawn(|| (other == 1).then(|| shell(&script)));
                std::iter::repeat_with(|| rank.allreduce(false)).find(Result::is_err).unwrap()
            });
            assert_fails!(error, Error::PeerLost { .. }, format!("rank {other}"));
            assert!((0..2).any(|device| failed_packets(device) > before[device]));
        });
    }
}
