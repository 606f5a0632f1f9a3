//! The descriptor to sleep on, and the clock that paces the probing of idle links.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use arrayvec::ArrayVec;
use rustix::event::epoll;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use weftlink_transport::{Error, Result};

const TICK: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };
const ZERO: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };

#[derive(Clone, Copy)]
pub(crate) enum Source {
    Completions,
    Mail,
    Device,
    Tick,
}

const SOURCES: [Source; 4] = [Source::Completions, Source::Mail, Source::Device, Source::Tick];

pub(crate) struct Wake {
    epoll: OwnedFd,
    timer: OwnedFd,
}

impl Wake {
    pub(crate) fn new(
        completions: BorrowedFd<'_>,
        mail: BorrowedFd<'_>,
        device: BorrowedFd<'_>,
    ) -> Result<Self> {
        let create = || {
            let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            let timer = timerfd_create(
                TimerfdClockId::Monotonic,
                TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK,
            )?;
            for (source, handle) in (0..).zip([completions, mail, device, timer.as_fd()]) {
                epoll::add(
                    &epoll,
                    handle,
                    epoll::EventData::new_u64(source),
                    epoll::EventFlags::IN,
                )?;
            }
            Ok(Self { epoll, timer })
        };
        create().map_err(|cause: rustix::io::Errno| Error::system("create a wait handle", cause))
    }

    pub(crate) fn handle(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    /// The sources that are readable now.
    pub(crate) fn ready(&self) -> ArrayVec<Source, 4> {
        let mut room = [MaybeUninit::uninit(); SOURCES.len()];
        // After an interruption they are still readable at the next call.
        let Ok((ready, _)) = epoll::wait(&self.epoll, &mut room, Some(&ZERO)) else {
            return ArrayVec::new();
        };
        ready.iter().map(|event| SOURCES[event.data.u64() as usize]).collect()
    }

    /// Starts the time to the next tick afresh, or stops the clock.
    pub(crate) fn set_ticking(&self, ticking: bool) {
        let time = Itimerspec { it_interval: ZERO, it_value: if ticking { TICK } else { ZERO } };
        timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &time)
            .expect("the timer and the time are valid");
    }
}
