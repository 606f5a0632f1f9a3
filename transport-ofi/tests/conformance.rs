//! The conformance suite, on each provider that needs no hardware.

mod common;

use std::net::Ipv6Addr;
use std::sync::Arc;

use common::options;
use weftlink_transport::chaos::Chaos;
use weftlink_transport::conformance::{Alone, Job, Outcome, Report, run, threads};
use weftlink_transport::{Backend, Options};
use weftlink_transport_ofi::Ofi;

fn conform(backend: &dyn Backend, options: &Options, job: &mut dyn Job) -> Report {
    let report = run(backend, options, job, &mut |_| {}).unwrap();
    assert!(report.passed(), "{report}");
    report
}

/// Also makes sure that these cases are not among those that the backend does not offer.
fn check(provider: &str, offered: &[&str]) {
    let report = conform(&Ofi, &options(provider), &mut Alone);
    for name in offered {
        let case = report.cases.iter().find(|case| case.name == *name).unwrap();
        assert_eq!(case.outcome, Outcome::Passed, "{name}");
    }
    threads(2, |job| conform(&Ofi, &options(provider), job));
}

#[test]
fn tcp() {
    check("tcp", &["host memory: read", "host memory: notification"]);
}

#[test]
fn shm() {
    // Later releases read only from other processes, which `scripts/test-ofi` checks.
    let reads = Ofi.devices(&options("shm")).unwrap()[0].description.contains("libfabric 1.17");
    check("shm", &[if reads { "host memory: revoked mid-transfer" } else { "messages: fairness" }]);
}

#[test]
fn sockets() {
    check("sockets", &["host memory: read", "host memory: notification", "host memory: atomics"]);
}

#[test]
fn ipv6() {
    let mut options = options("tcp");
    options.local_ip = Ipv6Addr::LOCALHOST.into();
    conform(&Ofi, &options, &mut Alone);
}

#[test]
fn chaos() {
    conform(&Chaos::new(Arc::new(Ofi), 1), &options("shm"), &mut Alone);
}
