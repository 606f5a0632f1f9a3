//! A channel's part in deadlines, mismatches and recovery. The communicator documents the calls.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::{Channel, Parts};
use crate::{Decision, Error, History, Result, SharedEndpoint, Vote};

/// How long a finishing rank waits to hear that the others made the same last collective.
const CONFIRMED_WITHIN: Duration = Duration::from_secs(5);

/// What the endpoint knows of a channel, for as long as any handle to it lives.
pub(super) struct Registration {
    endpoint: SharedEndpoint,
    context: u32,
    /// The context of its collectives.
    history: OnceLock<u32>,
}

impl Registration {
    pub(super) fn new(endpoint: &SharedEndpoint, context: u32) -> Self {
        Self { endpoint: endpoint.clone(), context, history: OnceLock::new() }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.endpoint.with(|endpoint| {
            endpoint.forget_members(self.context);
            if let Some(&context) = self.history.get() {
                // Those that wait in it still have to hear of a mismatch.
                endpoint.inspect_history(context);
                endpoint.forget_history(context);
            }
        });
    }
}

impl Channel {
    /// The same channel, on a handle with another timeout.
    pub fn through(&self, endpoint: SharedEndpoint) -> Self {
        let Parts { context, members, registration, .. } = &*self.0;
        let (members, registration) = (members.clone(), registration.clone());
        Self(Arc::new(Parts { endpoint, context: *context, members, registration }))
    }

    /// Says where the collectives of its members are found. It is called once.
    pub fn set_history(&self, context: u32, history: Arc<dyn History>) {
        self.0.registration.history.get_or_init(|| context);
        self.endpoint().with(|it| it.set_history(context, history, self.0.members.clone()));
    }

    /// Fails its messages and collectives at every member.
    ///
    /// # Errors
    /// [`Error::Forked`].
    pub fn abort(&self, reason: &str) -> Result<()> {
        self.endpoint().with(|endpoint| {
            let error = endpoint.reason_to_give_up(reason);
            for &context in self.0.registration.history.get().into_iter().chain([&self.0.context]) {
                endpoint.abort_everywhere(context, error.clone());
            }
            endpoint.check_process()
        })?;
        // It waits a little for the notices to leave.
        self.endpoint().cancel(&[]);
        Ok(())
    }

    /// Joins the members' next agreement, or waits again for one that has timed out.
    ///
    /// # Errors
    /// [`Error::Timeout`], or [`Error::PeerLost`] if the decision is that this `rank` is lost.
    pub fn agree(&self, rank: usize, vote: Vote) -> Result<Decision> {
        let (shared, context) = (self.endpoint(), self.0.context);
        let mut guard = shared.lock();
        guard.check_process()?;
        guard.start_agreement(context, self.0.members.clone(), vote);
        let error = match shared.wait_locked(guard, |endpoint, _| endpoint.take_decision(context)) {
            Some(decision) if !decision.lost.contains(&rank) => {
                shared.cancel(&[]);
                return Ok(decision);
            }
            Some(_) => Error::PeerLost {
                peer: shared.with(|endpoint| endpoint.name(self.peers()[rank])),
                cause: "a link to it has failed, so the other ranks go on without it".to_owned(),
            },
            None => {
                let absent = shared.with(|endpoint| endpoint.awaited_in_agreement(context));
                shared.timed_out((format!("{} to agree", crate::PeerName::list(&absent)), absent))
            }
        };
        Err(shared.failed(error))
    }

    /// Looks for a mismatch among its collectives. If nothing else is left of the job, it first gives
    /// the linked members some time to get past the `unconfirmed` one.
    ///
    /// # Errors
    /// The [`Error::Mismatch`], or [`Error::Forked`].
    pub fn confirm(&self, unconfirmed: Option<u64>) -> Result<()> {
        let Some(&context) = self.0.registration.history.get() else { return Ok(()) };
        let shared = self.endpoint();
        let mut guard = shared.lock();
        guard.check_process()?;
        guard.catch_up();
        let is_last = guard.has_one_history() && Arc::strong_count(&self.0.registration) == 1;
        drop(guard);
        if let Some(number) = unconfirmed.filter(|_| is_last) {
            shared.with_timeout(shared.timeout().min(CONFIRMED_WITHIN)).wait_until(
                |endpoint, stalled| {
                    let is_aborted = endpoint.check_context(context, number).is_err();
                    (is_aborted || endpoint.have_all_passed((context, number), stalled))
                        .then_some(())
                },
            );
        }
        let aborted = shared.with(|endpoint| {
            endpoint.inspect_history(context);
            endpoint.check_context(context, u64::MAX)
        });
        match aborted {
            Err(mismatch @ Error::Mismatch(_)) => Err(shared.failed(mismatch)),
            _ => Ok(()),
        }
    }
}
