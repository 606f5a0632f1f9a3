//! The conformance suite fails a backend that breaks a promise, and says which.

mod faulty;

use std::sync::Arc;

use faulty::{Fault, Faulty};
use weftlink_transport::chaos::Chaos;
use weftlink_transport::conformance::{Alone, Job, Outcome, run, run_matching, threads};
use weftlink_transport::{Backend, ErrorKind, Options};
use weftlink_transport_shm::Shm;
use weftlink_transport_tcp::Tcp;

fn assert_caught(inner: impl Backend + 'static, fault: Fault, case: &str, reason: &str) {
    let mut options = Options::default();
    if reason.starts_with("timed out") {
        options.settings.set("WEFTLINK_TIMEOUT", "1s");
    }
    let backend = Faulty(Arc::new(inner), fault);
    let report = run_matching(case, &backend, &options, &mut Alone, &mut |_| {}).unwrap();
    assert!(!report.passed(), "{fault:?} passed:\n{report}");
    for case in &report.cases {
        let caught = matches!(&case.outcome, Outcome::Failed(why) if why.contains(reason));
        assert!(caught, "{fault:?} should fail with {reason:?}, but {case}");
    }
}

#[test]
fn the_wrapper_passes_without_a_fault() {
    for inner in [Arc::new(Tcp) as Arc<dyn Backend>, Arc::new(Shm)] {
        let backend = Faulty(inner, Fault::None);
        let report = run(&backend, &Options::default(), &mut Alone, &mut |_| {}).unwrap();
        assert!(report.passed(), "{report}");
    }
}

#[test]
fn spoilt_messages_are_caught() {
    let shuffling = Chaos::new(Arc::new(Tcp), 0);
    assert_caught(shuffling, Fault::ClaimsOrder, "every size", "out of order");
    assert_caught(Tcp, Fault::Duplicates, "every size", "arrived twice");
    assert_caught(Tcp, Fault::Corrupts, "every size", "corrupt");
    assert_caught(Tcp, Fault::Drops, "every size", "out of order");
    assert_caught(Tcp, Fault::Panics, "every size", "panicked: on purpose");
    assert_caught(Tcp, Fault::ClaimsToBeDrained, "once drained", "closed after only");
}

#[test]
fn a_lost_message_is_caught_without_order() {
    let shuffling = Chaos::new(Arc::new(Tcp), 0);
    assert_caught(shuffling, Fault::Drops, "every size", "timed out waiting for messages");
}

#[test]
fn wrong_completions_are_caught() {
    assert_caught(Tcp, Fault::CompletesTwice, "held for more", "not pending");
    assert_caught(Tcp, Fault::NeverCompletes, "pending posts", "timed out waiting for the posts");
}

#[test]
fn a_handle_that_never_wakes_is_caught() {
    std::thread::scope(|scope| {
        for cause in ["a message", "a link", "a close", "room", "a notification"] {
            scope.spawn(move || {
                let case = format!("woken by {cause}");
                assert_caught(Tcp, Fault::NeverWakes, &case, "timed out waiting for a wake-up");
            });
        }
    });
}

#[test]
fn sleeping_on_a_buffered_message_is_caught() {
    assert_caught(Tcp, Fault::ArmsRegardless, "message waiting", "timed out waiting for a wake-up");
}

#[test]
fn wrong_one_sided_operations_are_caught() {
    assert_caught(Shm, Fault::ReadsShort, "shared memory: read", "wrong after a read");
    assert_caught(Tcp, Fault::WritesShort, "memory: write", "wrong after a write");
    assert_caught(Tcp, Fault::NotifiesEarly, "memory: notification", "at its notification");
    assert_caught(Tcp, Fault::SkipsFlushes, "memory: flush", "wrong after a flush");
    assert_caught(Shm, Fault::Compares32Bits, "shared memory: atomics", "after CompareSwap");
}

#[test]
fn access_that_should_be_refused_is_caught() {
    assert_caught(Tcp, Fault::IgnoresRevoke, "a revoked key", "with a revoked key gave Ok");
    assert_caught(Tcp, Fault::IgnoresRevoke, "host memory: revoked mid", "after access had ended");
    assert_caught(
        Shm,
        Fault::IgnoresRevoke,
        "shared memory: revoked mid",
        "after access had ended",
    );
    assert_caught(
        Tcp,
        Fault::IgnoresAbort,
        "host memory: aborted by the target",
        "access had ended",
    );
    assert_caught(Shm, Fault::IgnoresRights, "shared memory: rights", "without the right gave Ok");
}

#[test]
fn all_ranks_learn_of_one_ranks_failure_and_go_on() {
    let reports = threads(3, |job| {
        let fault = if job.rank() == 1 { Fault::Corrupts } else { Fault::None };
        let backend = Faulty(Arc::new(Tcp), fault);
        run_matching("messages:", &backend, &Options::default(), job, &mut |_| {}).unwrap()
    });
    assert!(reports.iter().all(|report| *report == reports[0]));
    let [every_size, above_the_limit, ..] = &reports[0].cases[..] else { panic!("too few cases") };
    assert!(every_size.to_string().contains("FAILED: rank 1: a message of"), "{every_size}");
    assert_eq!(above_the_limit.outcome, Outcome::Passed);
}

#[test]
fn a_rank_that_cannot_open_the_backend_stops_all() {
    let errors = threads(2, |job| {
        let mut options = Options::default();
        if job.rank() == 1 {
            options.local_ip = [0, 0, 0, 0].into();
        }
        run(&Tcp, &options, job, &mut |_| {}).unwrap_err()
    });
    assert_eq!(errors[0].kind(), ErrorKind::Unavailable);
    assert_eq!(errors[0].to_string(), format!("rank 1: {}", errors[1]));
}

#[test]
fn a_lost_rank_ends_the_run() {
    let results = threads(2, |job| {
        (job.rank() == 0).then(|| run(&Tcp, &Options::default(), job, &mut |_| {}).unwrap_err())
    });
    assert!(results[0].as_ref().unwrap().to_string().contains("rank 1 has ended"));
}
