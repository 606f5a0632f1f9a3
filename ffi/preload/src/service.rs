//! The thread that answers other processes, and serves the links while the program does not.

use std::os::fd::AsRawFd;
use std::time::Duration;

use crate::fabric;
use crate::inside::Inside;
use crate::own::{self, Own};
use crate::waiting::{self, Polled, readable};
use crate::world::{self, World};

/// While the program makes calls, the thread only looks in this often, and no message wakes it.
const NAP: Duration = Duration::from_millis(2);
/// How late a deadline may be noticed.
const TICK: Duration = Duration::from_millis(100);

pub(crate) struct Service {
    bell: Own,
    is_attended: bool,
    /// It would not look in by itself.
    is_asleep: bool,
}

impl Service {
    pub(crate) fn start() -> std::io::Result<Self> {
        let bell = own::bell()?;
        weftlink_transport::thread::spawn_without_signals("weftlink", serve)?;
        Ok(Self { bell, is_attended: false, is_asleep: false })
    }

    #[inline]
    pub(crate) fn note_call(&mut self) {
        self.is_attended = true;
        if std::mem::take(&mut self.is_asleep) {
            own::ring(self.bell.as_raw_fd());
        }
    }
}

fn serve() {
    let inside = Inside::enter();
    let mut polled = Polled::new();
    loop {
        let mut world = world::lock(&inside);
        let longest = world.look_in(&mut polled);
        // The kernel's calls cost a process more while it has a second thread.
        if world.is_service_needless() {
            (world.service, world.doors) = (None, None);
            return;
        }
        drop(world);
        // An interrupted sleep is just a short one.
        let _ = waiting::poll(&mut polled, longest, None);
    }
}

impl World {
    fn is_service_needless(&self) -> bool {
        self.fabric.is_none()
            && self.service.as_ref().is_some_and(|service| service.is_asleep)
            && self.doors.as_ref().is_some_and(|doors| !doors.is_expecting())
    }

    /// Returns the longest sleep. `polled` is what the last one was on, and what the next is.
    fn look_in(&mut self, polled: &mut Polled) -> Option<Duration> {
        let has_rung = |index: usize| polled.get(index).is_none_or(|it| it.revents != 0);
        let (has_been_woken, has_callers) = (has_rung(0), has_rung(1));
        if has_callers {
            self.answer_doors();
        }
        self.drive();
        self.put_out_old_beacons();
        let is_due =
            |key: &&_| self.sockets[**key].channel.as_ref().is_some_and(|it| it.is_overdue());
        for key in Vec::from_iter(self.timed.iter().filter(is_due).copied()) {
            self.advance(key);
        }
        self.keep_leader_armed();

        let (service, doors) = self.service.as_mut().zip(self.doors.as_ref())?;
        if has_been_woken {
            own::silence(&service.bell);
        }
        *polled =
            [service.bell.as_raw_fd(), doors.descriptor()].map(readable).into_iter().collect();
        service.is_asleep = !std::mem::take(&mut service.is_attended);
        let mut longest = (doors.has_beacons() || !self.timed.is_empty()).then_some(TICK);
        if !service.is_asleep {
            longest = Some(NAP);
        } else if let Some(fabric) = self.fabric.as_mut().filter(|_| !self.sleepers.has_leader()) {
            let for_links = fabric.prepare_to_sleep().unwrap_or(Some(Duration::ZERO));
            longest = waiting::shorter(longest, for_links);
            polled.extend(fabric.handles().chain([fabric::watch_descriptor()]).map(readable));
        }
        longest
    }
}
