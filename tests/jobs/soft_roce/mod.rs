//! Checked allreduces while the network of `scripts/rdma-vm` fails. `scripts/test-verbs` runs these.
//!
//! Rank 0 has devices 0 and 1, and rank 1 has 2 and 3, for ranks that share one loop back inside
//! it. So one rail joins 0 and 2, and the other 1 and 3.

mod network;

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use weftlink::{Communicator, Error, Op, Result};

use self::network::{
    dropped, queue_counter, received_bytes, repair_everything, set_port, set_queues, times_down,
};
use crate::harness::{Fabric, Job, TIMEOUT, assert_same, noise, side_channel};

/// In elements: one message, several, and several segments.
const COUNTS: [usize; 3] = [2, 10_000, 100_000];
/// Enough to be striped and written, which a collective's segments need not be on a slow port.
const LONG: usize = 900_000;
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

struct Rank {
    world: Communicator,
    round: u32,
}

impl Rank {
    /// One checked allreduce, and at times a long message. Returns whether both ranks said yes.
    fn allreduce(&mut self, says_yes: bool) -> Result<bool> {
        self.round += 1;
        let (round, count) = (self.round, COUNTS[self.round as usize % COUNTS.len()]);
        let value = |index: usize| (index as u32).wrapping_mul(round) >> 2;
        let factor = self.world.rank() as u32 + 1;
        let mut data = Vec::from_iter((0..count).map(|index| value(index) * factor));
        data[0] = says_yes.into();
        self.world.allreduce_in_place(&mut data, Op::Sum)?;
        let wrong = (1..count).find(|&index| data[index] != 3 * value(index));
        assert_eq!(wrong, None, "round {round}");
        if count == COUNTS[0] {
            let (message, from) = (noise(round.into(), LONG), round as usize % 2);
            if self.world.rank() == from {
                self.world.send(&message, 1 - from, 0)?;
            } else {
                let mut buffer = vec![0; LONG];
                self.world.recv(&mut buffer, from, 0)?;
                assert_same(&buffer, &message, round);
            }
        }
        Ok(data[0] == 2)
    }

    /// Runs allreduces until the condition holds on both ranks.
    #[track_caller]
    fn until(&mut self, mut condition: impl FnMut() -> bool) {
        let started = Instant::now();
        while !self.allreduce(condition()).unwrap() {
            assert!(
                started.elapsed() < 2 * TIMEOUT,
                "it did not happen; the log has {:?}",
                warnings()
            );
        }
    }

    /// Has rank 0 change the network, in the midst of the traffic.
    fn inject(&mut self, change: impl FnOnce() + Send) {
        let acts = self.world.rank() == 0;
        std::thread::scope(|threads| {
            let running = threads.spawn(|| acts.then(change));
            self.until(|| running.is_finished());
        });
    }

    /// Waits until this device's rail has carried much more than its upkeep, both ways.
    #[track_caller]
    fn see_traffic(&mut self, device: usize) {
        let ends = [device, device ^ 2].map(|end| (end, received_bytes(end) + (200 << 10)));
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

    /// The rail fails when it is switched off, as the counter shows, and returns when it is on.
    #[track_caller]
    fn ride_out(
        &mut self,
        device: usize,
        switch: impl Fn(bool) + Sync,
        counter: impl Fn() -> bool,
    ) {
        let earlier = warnings().len();
        self.inject(|| switch(false));
        self.see_change(earlier, device, FAILED);
        assert!(counter(), "the rail did not meet the fault");
        self.see_traffic(device ^ 1);
        self.inject(|| switch(true));
        self.see_change(earlier + 1, device, RETURNED);
        self.see_traffic(device);
        assert_eq!(warnings().len(), earlier + 2, "{:#?}", warnings());
    }

    #[track_caller]
    fn ride_out_port_down(&mut self, device: usize) {
        let before = times_down(device);
        self.world.barrier().unwrap();
        self.ride_out(device, |is_up| set_port(device, is_up), || times_down(device) > before);
    }
}

fn on_two_rails(body: impl FnOnce(Rank)) {
    static NETWORK: Mutex<()> = Mutex::new(());
    let _ours = NETWORK.lock().unwrap_or_else(PoisonError::into_inner);
    network::assert_present();
    let job = Job::new(2, Fabric::Tcp).variables(|variables| {
        let devices = if variables["WEFTLINK_RANK"] == "0" { "rxe0,rxe1" } else { "rxe2,rxe3" };
        variables.insert("WEFTLINK_DEVICES", devices.to_owned());
        variables.insert("WEFTLINK_BACKEND", "verbs".to_owned());
    });
    job.run_unstarted(|number, builder| {
        log::set_logger(&Log).unwrap();
        log::set_max_level(log::LevelFilter::Warn);
        if number == 0 {
            repair_everything();
        }
        side_channel::meet("repaired", number, 2);
        let mut rank = Rank { world: builder.init().unwrap(), round: 0 };
        (0..2).for_each(|device| rank.see_traffic(device));
        body(rank);
        side_channel::meet("finished", number, 2);
        if number == 0 {
            repair_everything();
        }
    });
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
        let switch = |is_up| set_queues(0, if is_up { "netem loss 0%" } else { "netem loss 100%" });
        rank.ride_out(0, switch, || dropped(0) > 0);
    });
}

#[test]
#[ignore = "needs four Soft-RoCE devices"]
fn both_rails_lose_one_packet_in_a_hundred() {
    on_two_rails(|mut rank| {
        rank.inject(|| (0..2).for_each(|device| set_queues(device, "netem loss 1%")));
        let mut pace = (0..COUNTS.len()).cycle();
        rank.until(|| pace.next() == Some(0) && (0..2).all(|device| dropped(device) >= 2));
        assert_eq!(warnings(), [""; 0]);
    });
}

#[test]
#[ignore = "needs four Soft-RoCE devices"]
fn a_rail_flaps() {
    on_two_rails(|mut rank| {
        rank.ride_out_port_down(2);
        // A link may or may not outlast these.
        let before = times_down(0);
        rank.world.barrier().unwrap();
        rank.inject(|| {
            for pause in [0, 300, 10, 600, 100] {
                set_port(0, false);
                std::thread::sleep(Duration::from_millis(pause));
                set_port(0, true);
                std::thread::sleep(Duration::from_millis(700));
            }
        });
        assert!(times_down(0) > before);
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
        let switch = |is_up| {
            set_queues(0, &format!("netem limit 100000 delay {}s", if is_up { 0 } else { 10 }))
        };
        let held = || queue_counter(0, "qlen") + queue_counter(2, "qlen");
        rank.ride_out(0, switch, || held() > 0);
        rank.until(|| held() == 0);
        rank.see_traffic(0);
        assert_eq!((warnings().len(), dropped(0)), (2, 0), "{:#?}", warnings());
    });
}

#[test]
#[ignore = "needs four Soft-RoCE devices"]
fn with_all_rails_down_every_rank_gets_an_error() {
    let faults: [fn(usize); 2] =
        [|device| set_port(device, false), |device| set_queues(device, "netem loss 100%")];
    for fault in faults {
        on_two_rails(|mut rank| {
            let harm = |device| times_down(device) + dropped(device);
            let before = [0, 1].map(harm);
            rank.world.barrier().unwrap();
            let other = 1 - rank.world.rank();
            let error = std::thread::scope(|threads| {
                threads.spawn(|| (other == 1).then(|| [0, 1].map(fault)));
                std::iter::repeat_with(|| rank.allreduce(false)).find(Result::is_err).unwrap()
            });
            assert_fails!(error, Error::PeerLost { .. }, format!("rank {other}"));
            assert!((0..2).all(|device| harm(device) > before[device]));
        });
    }
}
