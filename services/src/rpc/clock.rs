//! Times, as nanoseconds of the monotonic clock. Reading it exactly costs a good part of a call, so
//! a distant deadline is taken from the kernel's last tick.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

pub(crate) type Time = u64;

pub(crate) const NEVER: Time = Time::MAX;
pub(crate) const MILLISECOND: Time = 1_000_000;
/// From here on, a tick more or less does not matter.
const DISTANT: Time = 1000 * MILLISECOND;
const LONGEST_TICK: Time = 10 * MILLISECOND;

#[inline(always)]
pub(crate) fn read(clock: ClockId) -> Time {
    let time = clock_gettime(clock);
    time.tv_sec as Time * 1_000_000_000 + time.tv_nsec as Time
}

#[inline(always)]
pub(crate) fn now() -> Time {
    read(ClockId::Monotonic)
}

#[inline(always)]
pub(crate) fn nanoseconds(duration: Duration) -> Time {
    duration.as_nanos().try_into().unwrap_or(NEVER)
}

pub(crate) fn after(duration: Duration) -> Time {
    now().saturating_add(nanoseconds(duration))
}

pub(crate) fn until(time: Time) -> Duration {
    Duration::from_nanos(time.saturating_sub(now()))
}

/// The kernel's last tick, as of the last look.
#[derive(Default)]
pub(super) struct Ticks(Time);

impl Ticks {
    /// Whether there has been another.
    #[inline(always)]
    pub(super) fn look(&mut self) -> bool {
        let tick = read(ClockId::MonotonicCoarse);
        std::mem::replace(&mut self.0, tick) != tick
    }

    #[inline(always)]
    pub(super) fn last(&self) -> Time {
        self.0
    }

    /// Just after a look: a time that is `wait` from now, or a little later.
    #[inline(always)]
    pub(super) fn deadline(&self, wait: Time) -> Time {
        if wait < DISTANT { now() + wait } else { (self.0 + LONGEST_TICK).saturating_add(wait) }
    }
}
