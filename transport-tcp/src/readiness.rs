//! Asks the kernel which sockets are ready, and holds the descriptor to sleep on.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};
use socket2::Socket;
use weftlink_transport::LinkId;

/// The most sockets that [`scan`] takes. Up to here it beats epoll, whose wake-up callback and
/// ready list add a tenth to the latency of loopback.
pub(crate) const MAX_SCANNED: usize = 8;

const NO_WAIT: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };
const LISTENER: u64 = u64::MAX;
const ALARM: u64 = u64::MAX - 1;

/// What a link's socket is awaited for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Interest {
    Input,
    InputOrRoom,
}

/// Something in the epoll set that is ready.
pub(crate) enum Ready {
    /// Reported once for each change, so that a failing accept does not spin.
    Listener,
    Alarm,
    Link(LinkId),
}

/// The epoll set: the listener, an alarm, and the links that are watched.
pub(crate) struct Watcher {
    epoll: OwnedFd,
    /// Wakes a sleeper for what no socket shows.
    alarm: OwnedFd,
    alarm_is_set: bool,
    ready: Vec<epoll::Event>,
}

impl Watcher {
    pub(crate) fn new(listener: &Socket) -> Result<Self, Errno> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let alarm = rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        epoll::add(
            &epoll,
            listener,
            EventData::new_u64(LISTENER),
            EventFlags::IN | EventFlags::ET,
        )?;
        epoll::add(&epoll, &alarm, EventData::new_u64(ALARM), EventFlags::IN)?;
        Ok(Self { epoll, alarm, alarm_is_set: false, ready: Vec::with_capacity(64) })
    }

    pub(crate) fn handle(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    /// Changes what a link is watched for. `None` is not at all.
    pub(crate) fn change(
        &self,
        link: LinkId,
        socket: &Socket,
        from: Option<Interest>,
        to: Option<Interest>,
    ) -> Result<(), Errno> {
        let data = EventData::new_u64(link.0.into());
        let flags = |interest| match interest {
            Interest::Input => EventFlags::IN,
            Interest::InputOrRoom => EventFlags::IN | EventFlags::OUT,
        };
        match (from, to) {
            (None, None) => Ok(()),
            (None, Some(interest)) => epoll::add(&self.epoll, socket, data, flags(interest)),
            (Some(_), Some(interest)) => epoll::modify(&self.epoll, socket, data, flags(interest)),
            (Some(_), None) => epoll::delete(&self.epoll, socket),
        }
    }

    /// Epoll takes turns among more than fit in one answer.
    pub(crate) fn ready(&mut self) -> impl Iterator<Item = Ready> {
        self.ready.clear();
        // Only a signal can fail this, and the next call finds the same.
        let _ = epoll::wait(&self.epoll, spare_capacity(&mut self.ready), Some(&NO_WAIT));
        self.ready.iter().map(|event| match event.data.u64() {
            LISTENER => Ready::Listener,
            ALARM => Ready::Alarm,
            link => Ready::Link(LinkId(link as u32)),
        })
    }

    /// Makes the handle readable after a delay above zero.
    pub(crate) fn set_alarm(&mut self, delay: Duration) {
        self.alarm_is_set = true;
        self.set_timer(delay);
    }

    pub(crate) fn clear_alarm(&mut self) {
        if std::mem::take(&mut self.alarm_is_set) {
            self.set_timer(Duration::ZERO);
        }
    }

    fn set_timer(&self, delay: Duration) {
        let it_value = Timespec::try_from(delay).expect("alarms are short");
        let time = Itimerspec { it_interval: NO_WAIT, it_value };
        rustix::time::timerfd_settime(&self.alarm, TimerfdTimerFlags::empty(), &time)
            .expect("the timer and the time are valid");
    }
}

/// Says which of a few sockets are ready, by their position, without an epoll set.
pub(crate) fn scan<'a>(
    sockets: impl Iterator<Item = (&'a Socket, Interest)>,
) -> impl Iterator<Item = usize> {
    let mut entries: arrayvec::ArrayVec<_, MAX_SCANNED> = sockets
        .map(|(socket, interest)| match interest {
            Interest::Input => PollFd::new(socket, PollFlags::IN),
            Interest::InputOrRoom => PollFd::new(socket, PollFlags::IN | PollFlags::OUT),
        })
        .collect();
    // After a failure, trying every socket is slower but as right.
    let failed = rustix::event::poll(&mut entries, Some(&NO_WAIT)).is_err();
    (0..entries.len()).filter(move |&position| failed || !entries[position].revents().is_empty())
}
