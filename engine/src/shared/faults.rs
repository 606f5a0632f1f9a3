//! What is done when a call fails, and in a forked child.

use std::path::PathBuf;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use weftlink_transport::{fork, unwind};

use super::lock::BiasedLock;
use super::{Guard, Inner, SharedEndpoint, State, interruption};
use crate::flight::{ErrorRecord, Folder, Record, Recorder};
use crate::{Endpoint, Error, PeerId, PeerName, Result};

/// For the generation, while a thread replaces the state.
const BEING_DISOWNED: u32 = u32::MAX;
/// How long a rank waits at start-up for its neighbours' links. They are made later otherwise.
const NEIGHBOURS_WITHIN: Duration = Duration::from_secs(5);

impl Inner {
    /// Gives a forked child an endpoint with no peers. The parent's is leaked: it shares memory and
    /// sockets with the parent, and a thread that the child lacks may have been changing it.
    #[cold]
    pub(super) fn disown(&self) {
        loop {
            let seen = self.generation.load(Acquire);
            if seen == fork::generation() {
                return;
            } else if seen != BEING_DISOWNED
                && self.generation.compare_exchange(seen, BEING_DISOWNED, Acquire, Acquire).is_ok()
            {
                // SAFETY: no code of the user's runs under the lock, so the thread that forked does
                // not hold it. Any other thread of the child waits here.
                unsafe {
                    self.lock.get().write(BiasedLock::new());
                    self.state.get().write(State::new(Endpoint::of_forked_child()));
                }
                self.generation.store(fork::generation(), Release);
            }
            std::thread::yield_now();
        }
    }

    /// Does without the lock while it writes.
    pub(super) fn write_record(&self, guard: Guard<'_>) -> Result<PathBuf> {
        let recorder =
            self.recorder.get().ok_or(Error::Argument("it belongs to no job".to_owned()))?;
        guard.check_process()?;
        let mut record =
            Record { error: guard.failure().and_then(ErrorRecord::of), ..recorder.blank() };
        guard.fill_record(&mut record);
        drop(guard);
        recorder.write(&record)
    }

    pub(super) fn write_record_if_requested(&self) {
        if self.recorder.get().is_some_and(Recorder::take_request) {
            log_record(self.write_record(self.lock()));
        }
    }
}

fn log_record(written: Result<PathBuf>) {
    match written {
        Ok(path) => unwind::contain(|| log::info!("wrote a flight record to {}", path.display())),
        Err(Error::System(cause)) => unwind::contain(|| log::warn!("{cause}")),
        Err(_) => {}
    }
}

impl SharedEndpoint {
    /// Makes it a rank of a job: it keeps a flight record, and is linked to its neighbours, so that
    /// its crash is seen even if it never talks to anyone.
    pub fn join_job(&self, folder: Option<Folder>, peers: &[PeerId], rank: usize) {
        let job = self.with(|endpoint| endpoint.short_id(peers[0]));
        self.owner.inner.recorder.get_or_init(|| Recorder::new(folder, job, rank, peers.len()));
        if peers.len() > 2 {
            let neighbours = [peers.len() - 1, 1].map(|step| peers[(rank + step) % peers.len()]);
            let patient = self.with_timeout(self.timeout.min(NEIGHBOURS_WITHIN));
            patient.wait_until(|endpoint, stalled| {
                endpoint.link_neighbours(neighbours, stalled).then_some(())
            });
            self.with(Endpoint::stop_linking_neighbours);
        }
    }

    /// Every error of a call on a peer passes through here, without the lock, on its way to the
    /// caller. The other ranks are told, and the first since a recovery is recorded.
    #[cold]
    #[inline(never)]
    pub fn failed(&self, error: Error) -> Error {
        let mut guard = self.lock();
        if let Err(forked) = guard.check_process() {
            return forked;
        }
        if ErrorRecord::of(&error).is_some() && guard.announce_failure(&error) {
            log_record(self.owner.inner.write_record(guard));
        }
        error
    }

    /// Writes this rank's flight record now, and gives the file's path.
    ///
    /// # Errors
    /// If records are off, or the file cannot be written.
    pub fn write_flight_record(&self) -> Result<PathBuf> {
        self.owner.inner.write_record(self.lock())
    }

    /// The error of a blocking call that was still waiting for this, and for these peers, at the
    /// timeout or when it was [interrupted](crate::interruptible).
    #[cold]
    pub fn timed_out(&self, (waiting_for, absent): (String, Vec<PeerName>)) -> Error {
        if interruption::has_happened() {
            return Error::Cancelled(format!("the wait for {waiting_for}"));
        }
        Error::Timeout { after: self.timeout, waiting_for, absent: absent.into() }
    }
}
