//! What holders have believed, and whether all of it can have been true.
//!
//! Each appends a line to one file whenever its belief changes. All read the same clock.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use weftlink::lock::{Client, Lease, Options};

use crate::common::scale;
use crate::harness::milliseconds;

pub(super) fn lease() -> Duration {
    milliseconds(200) * scale().min(8) as u32
}

fn now() -> u64 {
    let time = clock_gettime(ClockId::Boottime);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Takes locks in every way, for ever.
pub(super) fn record(client: &Client, path: &str) -> ! {
    let mut file = std::fs::File::options().create(true).append(true).open(path).unwrap();
    loop {
        let (is_shared, mut options) = (fastrand::u8(..3) == 0, Options::new().lease(lease()));
        options = if is_shared { options.shared() } else { options };
        options = if fastrand::bool() { options.fair() } else { options };
        let (names, asked) = ([&["a"][..], &["b"], &["b", "a"]][fastrand::usize(..3)], now());
        let Ok(mut leases) = client.lock_all(names, &options) else {
            std::thread::sleep(milliseconds(10));
            continue;
        };
        let granted = now();
        let mut note = |leases: &[Lease], goes_on: bool| {
            for lease in leases {
                let (name, token) = (lease.name(), lease.token());
                let (now, left) = (now(), lease.time_left().as_nanos() as u64);
                // One that has run out keeps the end that it had.
                if left > 0 {
                    let end = if goes_on { now + left } else { now };
                    let line = format!("{name} {token} {is_shared} {asked} {granted} {end}\n");
                    file.write_all(line.as_bytes()).unwrap();
                }
            }
        };
        note(&leases, true);
        std::thread::sleep(milliseconds(fastrand::u64(..4)));
        if fastrand::bool() && Lease::renew_all(&mut leases).is_ok() {
            note(&leases, true);
        }
        if fastrand::u8(..30) == 0 {
            // As a holder does that takes too long.
            wait_out(&leases);
        }
        note(&leases, false);
    }
}

fn wait_out(leases: &[Lease]) {
    std::thread::sleep(leases.iter().map(Lease::time_left).max().unwrap());
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Belief {
    name: String,
    token: u64,
    is_shared: bool,
    asked: u64,
    granted: u64,
    end: u64,
}

pub(super) struct History(Vec<Belief>);

impl History {
    pub(super) fn read(path: &str) -> Self {
        Self::parse(&std::fs::read_to_string(path).unwrap_or_default())
    }

    fn parse(text: &str) -> Self {
        let mut latest = BTreeMap::new();
        for line in text.split_inclusive('\n').filter(|line| line.ends_with('\n')) {
            let words = Vec::from_iter(line.split_whitespace());
            let [token, asked, granted, end] = [1, 3, 4, 5].map(|it| words[it].parse().unwrap());
            let (name, is_shared) = (words[0].to_owned(), words[2] == "true");
            latest.insert((asked, token), Belief { name, token, is_shared, asked, granted, end });
        }
        Self(latest.into_values().collect())
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn fault(&self) -> Option<(&'static str, [&Belief; 2])> {
        let pairs = self.0.iter().flat_map(|one| self.0.iter().map(move |other| [one, other]));
        let mut pairs = pairs.filter(|[one, other]| one != other && one.name == other.name);
        pairs.find_map(|pair @ [first, second]| {
            let exclude = !(first.is_shared && second.is_shared) && first.granted <= second.granted;
            if exclude && second.granted < first.end {
                Some(("two valid holders", pair))
            } else if (exclude || first.granted < second.asked) && second.token <= first.token {
                Some(("a token went back", pair))
            } else {
                None
            }
        })
    }
}

#[test]
fn a_wrong_history_is_found() {
    let after_a_reader =
        |line| History::parse(&format!("a 5 true 1 10 20\n{line}\n")).fault().map(|it| it.0);
    assert_eq!(after_a_reader("a 6 false 2 19 30"), Some("two valid holders"));
    assert_eq!(after_a_reader("a 5 false 2 20 30"), Some("a token went back"));
    assert_eq!(after_a_reader("a 4 true 11 12 30"), Some("a token went back"));
    assert_eq!(
        ["a 6 false 2 20 30", "a 4 true 2 12 30", "b 1 false 2 12 30"].map(after_a_reader),
        [None; 3]
    );
}
