//! The transports' conformance suite, between real processes.

use weftlink::Communicator;
use weftlink::transport::Options;
use weftlink::transport::conformance::{self, Outcome};
use weftlink::transport::settings::Settings;

use crate::harness::{Fabric, Job, SIZES, TIMEOUT, named_backend};

struct Ranks(Communicator);

impl conformance::Job for Ranks {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn allgather(
        &mut self,
        mine: &[u8],
    ) -> Result<Vec<Vec<u8>>, Box<dyn std::error::Error + Send + Sync>> {
        let mut lens = vec![0; self.0.size()];
        self.0.allgather(&[mine.len()], &mut lens)?;
        let block = lens.iter().copied().fold(1, usize::max);
        let (mut padded, mut all) = (mine.to_vec(), vec![0; block * lens.len()]);
        padded.resize(block, 0);
        self.0.allgather(&padded, &mut all)?;
        Ok(all.chunks(block).zip(lens).map(|(bytes, len)| bytes[..len].to_vec()).collect())
    }
}

fn check(size: usize, tested: Fabric) {
    // The ranks keep in step over another fabric, unless only the tested one may be used.
    let is_named = named_backend().is_some();
    Job::new(size, if is_named { tested } else { Fabric::Shm }).run(|world| {
        let mut options = Options::default();
        options.settings = Settings::from_env();
        options.local_ip = tested.loopback();
        options.settings.set("WEFTLINK_TIMEOUT", TIMEOUT.as_secs().to_string());
        let report = conformance::run(&*tested.backend(), &options, &mut Ranks(world), &mut |_| {});
        let cases = report.unwrap().cases;
        let failed: Vec<_> =
            cases.iter().filter(|case| matches!(case.outcome, Outcome::Failed(_))).collect();
        assert!(failed.is_empty(), "{tested:?}: {failed:#?}");
        assert!(cases.iter().any(|case| case.outcome == Outcome::Passed));
    });
}

#[test]
fn shm() {
    SIZES.into_iter().for_each(|size| check(size, Fabric::Shm));
}

#[test]
fn tcp() {
    SIZES.into_iter().for_each(|size| check(size, Fabric::Tcp));
}

#[test]
fn tcp_on_ipv6() {
    check(2, Fabric::TcpV6);
}

#[test]
fn chaos_over_shm() {
    for size in SIZES {
        Fabric::seeds(size).into_iter().for_each(|seed| check(size, Fabric::ChaosShm(seed)));
    }
}

#[test]
fn chaos_over_tcp() {
    for size in SIZES {
        Fabric::seeds(size).into_iter().for_each(|seed| check(size, Fabric::ChaosTcp(seed)));
    }
}
