//! Jobs whose ranks are threads.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::{Duration, Instant};

use weftlink::{Communicator, PeerName, Tuning};
use weftlink_bootstrap::Secret;
use weftlink_collectives::{Chooser, Cluster, Hosts, Kind};
use weftlink_engine::{Domain, Endpoint, Environment, SharedEndpoint};
use weftlink_transport::{Backend, Options};

use crate::fabric::Fabric;

/// Miri's clock runs fast.
const TIMEOUT: Duration = Duration::from_secs(if cfg!(miri) { 3600 } else { 60 });

/// How the rest of a long message moves.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Way {
    Streamed,
    Read,
    Written,
}

/// Waits sleep at once, and on no descriptor.
struct Threads(AtomicU8);

impl Environment for Threads {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn sleep(&self, longest: Duration) {
        std::thread::sleep(longest);
    }

    fn endpoint_id(&self) -> [u8; 16] {
        [self.0.fetch_add(1, Ordering::Relaxed); _]
    }
}

/// The communicator of each rank.
pub(crate) fn open(ranks: usize, way: Way) -> Vec<Communicator> {
    let mut options = Options::default();
    options.settings.set("WEFTLINK_LTTNG", "off");
    let backend: Arc<dyn Backend> = Arc::new(Fabric::new(way != Way::Streamed));
    let domain = Domain::new(&[backend], None, Secret::from_key(&[1; _])).unwrap();
    let domain = domain.simulated(Arc::new(Threads(1.into())));
    let endpoints = Vec::from_iter((0..ranks).map(|_| domain.open(&options).unwrap()));
    let addresses = Vec::from_iter(endpoints.iter().map(|endpoint| endpoint.address().clone()));
    // Pricing the algorithms would take Miri longer than running them.
    let rule = |kind: &Kind| format!("{}:{},", kind.name(), kind.algorithms().next().unwrap());
    let tuning =
        Tuning::default().algorithms(&String::from_iter(Kind::ALL.iter().map(rule))).unwrap();
    let join = |(rank, mut endpoint): (usize, Endpoint)| {
        let named = addresses.iter().zip((0..).map(PeerName::Rank));
        let peers =
            Vec::from_iter(named.map(|(it, name)| endpoint.add_peer(it.clone(), Some(name))));
        let config = endpoint.config_mut();
        (config.crowded, config.receiver_pulls) = (true, Some(way == Way::Read));
        let hosts = Hosts::new((0..ranks).map(|_| 0));
        let chooser = Chooser::new(Cluster::default(), hosts, tuning.clone());
        Communicator::new(SharedEndpoint::new(endpoint, TIMEOUT), peers, rank, chooser)
    };
    endpoints.into_iter().enumerate().map(join).collect()
}

/// Runs `program` as each rank.
pub(crate) fn run(ranks: usize, way: Way, program: impl Fn(&Communicator) + Sync) {
    std::thread::scope(|scope| {
        for world in open(ranks, way) {
            let program = &program;
            scope.spawn(move || program(&world));
        }
    });
}

/// Miri lacks this call, by which an endpoint learns its limits.
#[cfg(miri)]
#[unsafe(no_mangle)]
extern "C" fn getrlimit64(_: libc::__rlimit_resource_t, limit: *mut libc::rlimit64) -> libc::c_int {
    let none = libc::RLIM64_INFINITY;
    // SAFETY: the caller has room for it.
    unsafe { limit.write(libc::rlimit64 { rlim_cur: none, rlim_max: none }) };
    0
}
