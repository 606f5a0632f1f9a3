//! The descriptor to sleep on, and all that it watches.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use arrayvec::ArrayVec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use weftlink_transport::LinkId;

const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
const AT_ONCE: usize = 32;

#[derive(Clone, Copy)]
pub(crate) enum Source {
    Completions,
    Device,
    Tick,
    Listener,
    /// A connection that has not sent its call yet.
    Stranger(u32),
    Lifeline(LinkId),
}

impl Source {
    fn encode(self) -> EventData {
        let (kind, index): (u64, u32) = match self {
            Self::Completions => (0, 0),
            Self::Device => (1, 0),
            Self::Tick => (2, 0),
            Self::Listener => (3, 0),
            Self::Stranger(number) => (4, number),
            Self::Lifeline(link) => (5, link.0),
        };
        EventData::new_u64(kind << 32 | u64::from(index))
    }

    fn decode(data: EventData) -> Self {
        match (data.u64() >> 32, data.u64() as u32) {
            (0, _) => Self::Completions,
            (1, _) => Self::Device,
            (2, _) => Self::Tick,
            (3, _) => Self::Listener,
            (4, number) => Self::Stranger(number),
            (_, link) => Self::Lifeline(LinkId(link)),
        }
    }

    fn interest(self) -> EventFlags {
        match self {
            Self::Completions | Self::Device | Self::Tick => EventFlags::IN,
            // A caller that cannot be accepted now must not keep a sleeper awake.
            Self::Listener | Self::Stranger(_) => EventFlags::IN | EventFlags::ET,
            Self::Lifeline(_) => EventFlags::IN | EventFlags::OUT | EventFlags::ET,
        }
    }
}

pub(crate) struct Watch {
    epoll: OwnedFd,
    timer: OwnedFd,
    is_tick_due: bool,
}

impl Watch {
    pub(crate) fn new() -> io::Result<Self> {
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let watch = Self { epoll, timer, is_tick_due: false };
        watch.add(&watch.timer, Source::Tick).map(|()| watch)
    }

    pub(crate) fn handle(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    pub(crate) fn add(&self, descriptor: impl AsFd, source: Source) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, descriptor, source.encode(), source.interest())?)
    }

    pub(crate) fn remove(&self, descriptor: impl AsFd) {
        // It fails only if the descriptor was never added.
        let _ = epoll::delete(&self.epoll, descriptor);
    }

    /// Some of the sources that are ready now.
    pub(crate) fn ready(&self) -> ArrayVec<Source, AT_ONCE> {
        let mut room = [MaybeUninit::uninit(); AT_ONCE];
        let found = epoll::wait(&self.epoll, &mut room, Some(&Timespec::default()));
        let events = found.map_or(&[][..], |(events, _)| events);
        events.iter().map(|event| Source::decode(event.data)).collect()
    }

    /// Asks for one tick, soon.
    pub(crate) fn request_tick(&mut self) {
        if !std::mem::replace(&mut self.is_tick_due, true) {
            self.set_timer(TICK);
        }
    }

    pub(crate) fn clear_tick(&mut self) {
        self.is_tick_due = false;
        self.set_timer(Timespec::default());
    }

    fn set_timer(&self, it_value: Timespec) {
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once)
            .expect("the timer and the time are valid");
    }
}
