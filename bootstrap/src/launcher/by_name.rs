//! Meeting with no channel: by the job's name, on rank 0's host.
//!
//! The name picks a few ports, of which rank 0 takes one that is free. It also goes into the
//! secret, so two jobs that pick the same ports cannot join each other.

use std::ops::RangeInclusive;

use sha2::{Digest, Sha256};
use weftlink_transport::Ports;
use weftlink_transport::settings::Settings;

use super::{Round, note, reach_of};
use crate::start::Venue;
use crate::{Error, Job, Reach, RootListener, Secret, Start};

/// Below the ports that Linux hands out, Kubernetes' node ports and PyTorch's defaults.
const DEFAULT_PORTS: RangeInclusive<u16> = 20_000..=28_999;
const PORTS_PER_JOB: u16 = 16;

/// Rank 0's host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum RootHost {
    /// The whole job is on this host.
    This,
    Named(String),
    /// Only rank 0 knows, and leaves a note.
    Noted,
    /// This process is rank 0, but the others will look on another host.
    Unexpected,
}

impl RootHost {
    pub(super) fn reach(&self) -> Reach {
        reach_of(*self == Self::This)
    }
}

pub(super) fn start(
    job: &str,
    root: &RootHost,
    round: &Round,
    settings: &Settings,
) -> Result<Start, Error> {
    let name = round.name(job);
    let secret = Secret::of_user(settings)?.for_job(name.as_bytes());
    let ports = ports_of(&name, Ports::read(settings)?.range().unwrap_or(DEFAULT_PORTS));
    let venue = match root {
        RootHost::Unexpected => {
            let cause = "task 0 is not on the step's first node, where the others look for it; use \
                         `srun --mpi=pmix`, or name its host and a free port in WEFTLINK_ROOT";
            return Err(Error::Launcher { launcher: "Slurm", cause: cause.to_owned() });
        }
        _ if round.rank == 0 => {
            let leave_note = || note::write(&note::path(&name, settings)?);
            let note = (*root == RootHost::Noted).then(leave_note).transpose()?;
            let mut settings = settings.clone();
            settings.set("WEFTLINK_PORTS", format!("{}-{}", ports.start(), ports.end()));
            Venue::Host(RootListener::bind(root.reach(), &settings)?, note)
        }
        RootHost::Noted => {
            let host = note::wait_for(&note::path(&name, settings)?, round.timeout)?;
            Venue::Search { host, ports }
        }
        RootHost::This => Venue::Search { host: "127.0.0.1".to_owned(), ports },
        RootHost::Named(host) => Venue::Search { host: host.clone(), ports },
    };
    Ok(Start { job: Job::new((round.rank, round.size), secret, settings)?, venue })
}

fn ports_of(name: &str, allowed: RangeInclusive<u16>) -> RangeInclusive<u16> {
    let (lowest, highest) = allowed.into_inner();
    let span = (highest - lowest).min(PORTS_PER_JOB - 1);
    let digest = Sha256::digest(name);
    let choice = u32::from_le_bytes([digest[0], digest[1], digest[2], digest[3]]);
    let first = lowest + (choice % (u32::from(highest - span - lowest) + 1)) as u16;
    first..=first + span
}

pub(super) fn is_host(text: &str) -> bool {
    (1..=255).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._:%".contains(&byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jobs_ports_are_fixed_by_its_name_and_stay_within_those_allowed() {
        // From Python's `hashlib`. Ranks of different builds must pick alike.
        assert_eq!(ports_of("job", DEFAULT_PORTS), 24_184..=24_199);
        assert_eq!(ports_of("job", 7000..=7000), 7000..=7000);
        assert_eq!(ports_of("job", 65_530..=65_535), 65_530..=65_535);
        for job in 0..1000 {
            let ports = ports_of(&job.to_string(), 65_500..=65_535);
            assert!(*ports.start() >= 65_500 && ports.len() == 16, "{ports:?}");
        }
    }
}
