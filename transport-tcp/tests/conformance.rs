//! The conformance suite, on TCP and on the chaos backend over it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use weftlink_transport::chaos::Chaos;
use weftlink_transport::conformance::{Alone, Job, Outcome, Report, run, threads};
use weftlink_transport::{Backend, Options};
use weftlink_transport_tcp::Tcp;

fn conform(backend: &dyn Backend, ip: IpAddr, job: &mut dyn Job) -> Report {
    let mut options = Options::default();
    options.local_ip = ip;
    let report = run(backend, &options, job, &mut |_| {}).unwrap();
    assert!(report.passed(), "{report}");
    report
}

#[test]
fn only_what_tcp_lacks_is_left_out() {
    for case in conform(&Tcp, Ipv4Addr::LOCALHOST.into(), &mut Alone).cases {
        if let Outcome::NotOffered(what) = &case.outcome {
            let lacking = ["read", "atomic", "mapping", "one right without another"];
            assert!(lacking.contains(&what.as_str()), "{case}");
        }
    }
}

#[test]
fn ipv4() {
    for size in [2, 3, 5, 8] {
        threads(size, |job| conform(&Tcp, Ipv4Addr::LOCALHOST.into(), job));
    }
}

#[test]
fn ipv6() {
    conform(&Tcp, Ipv6Addr::LOCALHOST.into(), &mut Alone);
    threads(3, |job| conform(&Tcp, Ipv6Addr::LOCALHOST.into(), job));
}

#[test]
fn chaos() {
    for seed in 0..12 {
        println!("seed {seed}");
        let backend = Chaos::new(Arc::new(Tcp), seed);
        conform(&backend, Ipv4Addr::LOCALHOST.into(), &mut Alone);
        threads(2, |job| conform(&backend, Ipv4Addr::LOCALHOST.into(), job));
    }
}
