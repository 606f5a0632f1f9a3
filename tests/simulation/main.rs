//! Whole jobs in one thread: the real engine and plans, on a network and a clock that a seed decides.
//!
//! A failure prints its seed. `WEFTLINK_TEST_SEED=N cargo test --test simulation every_schedule` replays it, and
//! prints what each rank did.

mod network;
mod program;
mod schedule;
mod transport;
mod world;

use self::schedule::Schedule;

fn seeds() -> std::ops::Range<u64> {
    let is_long_run = std::env::var("WEFTLINK_TEST_LONG").is_ok_and(|it| !matches!(&*it, "" | "0"));
    match std::env::var("WEFTLINK_TEST_SEED") {
        Ok(seed) => seed.trim().parse().map(|seed| seed..seed + 1).expect("the seed is a number"),
        Err(_) => 0..if is_long_run { 100_000 } else { 300 },
    }
}

/// Gives a digest of every event, and of its time.
fn simulate(seed: u64) -> u64 {
    let schedule = Schedule::new(seed);
    program::say(format_args!("{schedule:?}"));
    program::run_job(&schedule)
}

#[test]
fn every_schedule_ends_with_right_results_or_the_right_error() {
    let fails = |&seed: &u64| std::panic::catch_unwind(|| simulate(seed)).is_err();
    let search = |parity| Vec::from_iter(seeds().skip(parity).step_by(2).filter(fails).take(5));
    let failed = std::thread::scope(|threads| {
        let odd = threads.spawn(|| search(1));
        [search(0), odd.join().unwrap()].concat()
    });
    assert!(failed.is_empty(), "WEFTLINK_TEST_SEED replays each of {failed:?}");
}

#[test]
fn a_seed_replays_every_event() {
    let digests = || Vec::from_iter((0..30).map(simulate));
    let first = digests();
    assert_eq!(first, digests());
    assert_eq!(std::collections::BTreeSet::from_iter(&first).len(), first.len());
}
