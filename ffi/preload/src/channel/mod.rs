//! The stream that stands in for a connection, from its linking until the kernel has it again.
//!
//! A reader gets the bytes that went by TCP, then those of the stream, and then TCP's again.

mod handback;
mod io;

use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::net::Shutdown;
use weftlink_services::stream::{Signals, StreamId};

use self::handback::Handback;
pub(crate) use self::io::{receive_from_kernel, send_to_kernel};
use crate::fabric::Fabric;
use crate::kernel;
use crate::report::Reason;
use crate::tally::{Mode, Tally};

const LINKING_PATIENCE: Duration = Duration::from_secs(10);
/// How long the stream may lag behind the kernel in saying that the peer has closed.
const SIGNAL_PATIENCE: Duration = Duration::from_secs(10);
/// How long a dead peer's socket may outlast its link. After that, someone else has it.
const DEATH_PATIENCE: Duration = Duration::from_secs(1);

enum Phase {
    Linking,
    /// Each direction switches when it can.
    Running,
    Leaving(Handback),
    /// The stream has ended in good order, and has bytes left to be read.
    Draining,
    /// The peer has died, or its link has.
    Lost,
}

/// How a channel has ended.
pub(crate) enum Ending {
    NeverLinked(Reason),
    /// The kernel has all that is left of the connection.
    Orderly,
    /// Bytes are missing, so the connection has to be reset.
    Broken(&'static str),
}

pub(crate) struct Channel {
    pub(crate) id: StreamId,
    pub(crate) fd: RawFd,
    tally: &'static Tally,
    phase: Phase,
    pub(crate) deadline: Option<Instant>,
    /// This end needs the kernel to have the connection again.
    pub(crate) wants_out: bool,
    is_writing: bool,
    /// The directions that the program has shut, and those of them that the kernel knows nothing of.
    /// A FIN would leave no way to send the bytes that the peer may hand back.
    shut: Directions,
    owed: Directions,
    /// What the kernel last said, unless something has happened since.
    kernel_events: Option<PollFlags>,
    /// How many bytes the program has read from the stream.
    pub(crate) received: u64,
}

#[derive(Clone, Copy, Default)]
struct Directions {
    read: bool,
    write: bool,
}

impl Channel {
    pub(crate) fn new(id: StreamId, fd: RawFd, tally: &'static Tally) -> Self {
        Self {
            id,
            fd,
            tally,
            phase: Phase::Linking,
            deadline: Some(Instant::now() + LINKING_PATIENCE),
            wants_out: false,
            is_writing: false,
            shut: Directions::default(),
            owed: Directions::default(),
            kernel_events: None,
            received: 0,
        }
    }

    pub(crate) fn is_linked(&self) -> bool {
        !matches!(self.phase, Phase::Linking)
    }

    #[inline]
    pub(crate) fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Running)
    }

    pub(crate) fn is_leaving(&self) -> bool {
        matches!(self.phase, Phase::Leaving(_))
    }

    pub(crate) fn forget_kernel_events(&mut self) {
        self.kernel_events = None;
    }

    #[inline]
    fn kernel_events(&mut self) -> PollFlags {
        self.kernel_events.unwrap_or_else(|| {
            // No event says that another call has read the bytes, or `SO_ERROR` the error.
            let is_alone = self.tally.mode() == Mode::Library && !self.tally.is_in_use();
            let events = kernel::events(self.fd);
            self.kernel_events = (is_alone && !events.contains(PollFlags::ERR)).then_some(events);
            events
        })
    }

    pub(crate) fn is_overdue(&self) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= Instant::now())
    }

    /// Acts on whatever has happened.
    pub(crate) fn advance(&mut self, fabric: &mut Fabric) -> Option<Ending> {
        loop {
            let next = match self.phase {
                Phase::Linking => self.link(fabric),
                Phase::Running => self.run(fabric),
                Phase::Leaving(_) => self.leave(fabric),
                Phase::Draining => self.drain(fabric),
                Phase::Lost => self.mourn(fabric),
            };
            match next {
                Ok(Some(phase)) => (self.phase, self.deadline) = (phase, None),
                Ok(None) => return None,
                Err(ending) => return Some(ending),
            }
        }
    }

    fn link(&mut self, fabric: &Fabric) -> Result<Option<Phase>, Ending> {
        let flow = &fabric.mux[self.id];
        if flow.is_linked {
            return Ok(Some(Phase::Running));
        }
        match &flow.loss {
            Some(loss) => Err(Ending::NeverLinked(Reason::failed(loss))),
            None if flow.is_severed() || self.wants_out || self.is_overdue() => {
                Err(Ending::NeverLinked(Reason::NoPeer))
            }
            None => Ok(None),
        }
    }

    fn run(&mut self, fabric: &mut Fabric) -> Result<Option<Phase>, Ending> {
        let heard = fabric.mux[self.id].heard;
        let is_over = self.shut.write && (self.shut.read || heard.contains(Signals::FINISH));
        if is_over && !heard.contains(Signals::LEAVE) && !fabric.mux[self.id].is_severed() {
            // No more bytes can pass, so the rest is the kernel's, as after a close.
            fabric.mux.say(&mut fabric.endpoint, self.id, Signals::GONE);
        }
        let (flow, events) = (&fabric.mux[self.id], self.kernel_events());
        if flow.heard.contains(Signals::LEAVE) || self.wants_out && !flow.is_severed() {
            fabric.mux.say(&mut fabric.endpoint, self.id, Signals::LEAVE);
            return Ok(Some(Phase::Leaving(Handback::default())));
        }
        if (events.contains(PollFlags::IN) || flow.is_severed())
            && flow.left_elsewhere().is_some_and(|left| kernel::unread(self.fd) > left)
        {
            return Err(Ending::Broken("the peer wrote to it by a call that cannot be seen"));
        }
        if flow.is_severed() || self.is_overdue() {
            return Ok(Some(self.after_the_stream(fabric)));
        }
        let is_closed = events.contains(PollFlags::RDHUP) && !self.shut.read;
        let is_unexplained =
            events.contains(PollFlags::ERR) || is_closed && !flow.heard.contains(Signals::FINISH);
        let patience = if flow.is_on_shared_memory { DEATH_PATIENCE } else { SIGNAL_PATIENCE };
        self.deadline =
            is_unexplained.then(|| self.deadline.unwrap_or_else(|| Instant::now() + patience));
        Ok(None)
    }

    fn after_the_stream(&mut self, fabric: &Fabric) -> Phase {
        self.forget_kernel_events();
        let flow = &fabric.mux[self.id];
        if !(flow.heard | flow.said).contains(Signals::GONE) {
            return Phase::Lost;
        }
        self.pay_shutdowns();
        Phase::Draining
    }

    fn drain(&mut self, fabric: &Fabric) -> Result<Option<Phase>, Ending> {
        match fabric.mux[self.id].unread() {
            0 => Err(Ending::Orderly),
            _ if self.wants_out => Err(Ending::Broken("the peer could not take its bytes back")),
            _ => Ok(None),
        }
    }

    /// Whether the peer may have written bytes that will never come.
    fn is_cut_short(&self, fabric: &Fabric) -> bool {
        let flow = &fabric.mux[self.id];
        flow.is_reading() && !flow.is_on_shared_memory && !flow.heard.contains(Signals::FINISH)
    }

    /// Whether a process that this one cannot reach may still read, and would miss what was sent.
    fn may_have_a_survivor(&self, fabric: &Fabric) -> bool {
        fabric.mux[self.id].sent > 0 && kernel::is_established(self.fd)
    }

    fn mourn(&mut self, fabric: &Fabric) -> Result<Option<Phase>, Ending> {
        let has_unread = fabric.mux[self.id].unread() > 0;
        let is_cut_short = self.is_cut_short(fabric);
        if !has_unread && !is_cut_short && !self.may_have_a_survivor(fabric) {
            self.pay_shutdowns();
            return Err(Ending::Orderly);
        }
        // A reset drops what has not been read.
        let is_read = !has_unread && kernel::unread(self.fd) == 0;
        if self.wants_out || is_read && (is_cut_short || self.is_overdue()) {
            return Err(Ending::Broken("the peer or its link was lost"));
        }
        self.deadline =
            is_read.then(|| self.deadline.unwrap_or_else(|| Instant::now() + DEATH_PATIENCE));
        Ok(None)
    }

    fn pay_shutdowns(&mut self) {
        let owed = std::mem::take(&mut self.owed);
        for (is_owed, how) in [(owed.write, Shutdown::Write), (owed.read, Shutdown::Read)] {
            if is_owed {
                let _ = rustix::net::shutdown(kernel::borrow(self.fd), how);
                self.forget_kernel_events();
            }
        }
    }

    /// Prepares for the last close, of a channel that is not leaving.
    pub(crate) fn close(&mut self, fabric: &Fabric) {
        let is_lost = matches!(self.phase, Phase::Lost) && self.may_have_a_survivor(fabric);
        if !is_lost {
            self.pay_shutdowns();
        }
        // As the kernel does for bytes that nobody has read, unless both ends have finished.
        let flow = &fabric.mux[self.id];
        if is_lost || flow.unread() > 0 && !(flow.said & flow.heard).contains(Signals::FINISH) {
            kernel::reset_on_close(self.fd);
        }
    }
}
