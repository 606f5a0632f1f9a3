//! epoll.

use std::ffi::c_int;
use std::time::{Duration, Instant};

use libc::{epoll_event, sigset_t, timespec};
use rustix::io::Errno;

use super::poll::{interruptible, milliseconds, precisely};
use super::{returned, with_world};
use crate::epoll::{Control, without_recall};
use crate::report::Reason;
use crate::table::{self, Entry};
use crate::tally::{Mode, purpose};
use crate::{inside, leaving, sharing};

interpose! {
    fn epoll_create(size: c_int) -> c_int = |real| track(real());
    fn epoll_create1(flags: c_int) -> c_int = |real| track(real());
    fn epoll_ctl(set: c_int, operation: c_int, fd: c_int, event: *mut epoll_event) -> c_int =
        |real| control(set, operation, fd, event, real);
    fn epoll_wait(fd: c_int, events: *mut epoll_event, room: c_int, timeout: c_int) -> c_int =
        |real| wait(fd, (events, room), (milliseconds(timeout), None), real);
    fn epoll_pwait(fd: c_int, events: *mut epoll_event, room: c_int, timeout: c_int, mask: *const sigset_t) -> c_int =
        |real| wait(fd, (events, room), (milliseconds(timeout), mask.as_ref()), real);
    fn epoll_pwait2(fd: c_int, events: *mut epoll_event, room: c_int, timeout: *const timespec, mask: *const sigset_t) -> c_int =
        |real| match precisely(timeout.as_ref()) {
            Ok(timeout) => wait(fd, (events, room), (timeout, mask.as_ref()), real),
            Err(_) => real(),
        };
}

fn track(fd: c_int) -> c_int {
    if fd >= 0 && sharing::is_own_process() {
        with_world(|world| world.track_set(fd));
    }
    fd
}

#[inline]
pub(super) unsafe fn control(
    set_fd: c_int,
    operation: c_int,
    fd: c_int,
    event: *mut epoll_event,
    real: impl FnOnce() -> c_int,
) -> c_int {
    let is_removal = operation == libc::EPOLL_CTL_DEL;
    let (key, set) = match (table::get(fd), table::epoll_set(set_fd)) {
        (Some(Entry::Socket(key)), Some(set)) if is_removal || !event.is_null() => (key, set),
        (Some(Entry::Socket(_)), None) | (Some(Entry::Set(_)), _) => {
            let status = real();
            if status == 0 && !is_removal {
                leaving::release(fd, Reason::Uses("a nested or inherited epoll set"));
            }
            return status;
        }
        _ => return real(),
    };
    let event = if is_removal {
        epoll_event { events: 0, u64: 0 }
    } else {
        // SAFETY: as for `epoll_ctl`, any other operation has an event.
        unsafe { event.read_unaligned() }
    };
    let control = Control { set, operation, fd, event };
    if set.tally().mode() == Mode::Unclaimed && !is_removal {
        sharing::claim(Entry::Set(set));
    }
    // A parent that leaves a socket to its child takes it out of its set first.
    let is_use =
        || !is_removal || with_world(|it| it.sockets.get(key).is_some_and(|it| it.is_adopted));
    if key.tally().mode() == Mode::Unclaimed && is_use() {
        sharing::claim(Entry::Socket(key));
    }
    let ask_kernel =
        || if real() == 0 { Ok(()) } else { Err(Errno::from_raw_os_error(inside::errno())) };
    let outcome = if let Ok(_pass) = key.tally().admit(purpose::REGISTERING) {
        let answer = ask_kernel();
        with_world(|world| world.conclude(key, control, answer))
    } else {
        with_world(|world| {
            world
                .control(key, control)
                .unwrap_or_else(|| world.conclude(key, control, ask_kernel()))
        })
    };
    returned(outcome.map(|()| 0)) as c_int
}

#[inline]
pub(super) unsafe fn wait(
    fd: c_int,
    (events, room): (*mut epoll_event, c_int),
    (mut timeout, mask): (Option<Duration>, Option<&sigset_t>),
    real: impl FnOnce() -> c_int,
) -> c_int {
    let Some(set) = table::epoll_set(fd).filter(|_| room > 0 && !events.is_null()) else {
        return real();
    };
    if set.tally().mode() == Mode::Unclaimed {
        sharing::claim(Entry::Set(set));
    }
    if let Ok(_pass) = set.tally().admit(purpose::READING) {
        let began = timeout.filter(|timeout| !timeout.is_zero()).map(|_| Instant::now());
        let found = real();
        if found <= 0 {
            return found;
        }
        // SAFETY: the kernel has written them.
        match unsafe { without_recall(events, found as usize) } {
            0 => timeout = timeout.map(|it| it.saturating_sub(began.map_or(it, |it| it.elapsed()))),
            left => return left as c_int,
        }
    }
    let events = std::ptr::slice_from_raw_parts_mut(events, room as usize);
    interruptible(mask, |inside| {
        // SAFETY: as for `epoll_wait`, there is that much room.
        match unsafe { crate::epoll::wait(inside, (fd, set), events, (timeout, mask)) } {
            Err(Errno::TIMEDOUT) => Ok(0),
            outcome => outcome,
        }
    })
}
