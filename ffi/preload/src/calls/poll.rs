//! `poll` and `select`.

use std::ffi::c_int;
use std::time::{Duration, Instant};

use libc::{fd_set, nfds_t, pollfd, sigset_t, timespec, timeval};
use rustix::io::{Errno, Result};

use super::returned;
use crate::inside::{self, Inside};
use crate::polling::{Limits, Selection, Survey};
use crate::{table, waiting};

interpose! {
    fn poll(fds: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int =
        |real| poll_all(fds, count, (milliseconds(timeout), None), real);
    fn ppoll(fds: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t) -> c_int =
        |real| match precisely(timeout.as_ref()) {
            Ok(timeout) => poll_all(fds, count, (timeout, mask.as_ref()), real),
            Err(_) => real(),
        };
    fn __poll_chk(fds: *mut pollfd, count: nfds_t, timeout: c_int, size: usize) -> c_int =
        |real| if fits(count, size) { poll(fds, count, timeout) } else { real() };
    fn __ppoll_chk(fds: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t, size: usize) -> c_int =
        |real| if fits(count, size) { ppoll(fds, count, timeout, mask) } else { real() };

    fn select(count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *mut timeval) -> c_int =
        |real| select_and_count_down(Selection::new(count, [read, write, except]), timeout, real);
    fn pselect(count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *const timespec, mask: *const sigset_t) -> c_int =
        |real| match precisely(timeout.as_ref()) {
            Ok(timeout) => {
                let selection = Selection::new(count, [read, write, except]);
                select_all(&selection, (timeout, mask.as_ref()), real, |_| {})
            }
            Err(_) => real(),
        };
}

fn fits(count: nfds_t, size: usize) -> bool {
    count as usize <= size / size_of::<pollfd>()
}

pub(super) fn milliseconds(timeout: c_int) -> Option<Duration> {
    timeout.try_into().ok().map(Duration::from_millis)
}

pub(super) fn precisely(timeout: Option<&timespec>) -> Result<Option<Duration>> {
    let convert = |time: &timespec| {
        let nanoseconds = time.tv_nsec.try_into().ok().filter(|&it| it < 1_000_000_000)?;
        Some(Duration::new(time.tv_sec.try_into().ok()?, nanoseconds))
    };
    timeout.map(|time| convert(time).ok_or(Errno::INVAL)).transpose()
}

/// Runs a wait that any signal ends. One that only `mask` lets through is delivered under it.
#[inline]
pub(super) fn interruptible(
    mask: Option<&sigset_t>,
    wait: impl FnOnce(&Inside) -> Result<usize>,
) -> c_int {
    inside::pthread_testcancel();
    let outcome = wait(&Inside::enter());
    if outcome == Err(Errno::INTR) && mask.is_some() {
        let _ = waiting::poll(&mut [], Some(Duration::ZERO), mask);
    }
    returned(outcome) as c_int
}

#[inline]
unsafe fn poll_all(
    fds: *mut pollfd,
    count: nfds_t,
    limits: Limits<'_>,
    real: impl FnOnce() -> c_int,
) -> c_int {
    if fds.is_null() || !table::has_place_for(count.try_into().unwrap_or(-1)) {
        return real();
    }
    // SAFETY: as for `poll`, there are that many.
    let survey = Survey::of((0..count as usize).map(|index| unsafe { fds.add(index).read() }));
    if !survey.has_streams() {
        return real();
    }
    // SAFETY: the same.
    let asked = unsafe { std::slice::from_raw_parts_mut(fds, count as usize) };
    interruptible(limits.1, |inside| {
        survey.wait(inside, asked, limits, |answer| answer.revents != 0)?;
        Ok(asked.iter().filter(|answer| answer.revents != 0).count())
    })
}

/// `after` is told how long the library has waited, if it has.
fn select_all(
    selection: &Selection,
    limits: Limits<'_>,
    real: impl FnOnce() -> c_int,
    after: impl FnOnce(Duration),
) -> c_int {
    let survey = Survey::of(selection.asked(table::limit()));
    if !survey.has_streams() {
        return real();
    }
    let began = limits.0.map(|_| Instant::now());
    let status = interruptible(limits.1, |inside| {
        let mut asked = waiting::Polled::from_iter(selection.asked(selection.limit()));
        survey.wait(inside, &mut asked, limits, Selection::counts)?;
        selection.answer(&asked)
    });
    if let Some(began) = began {
        after(began.elapsed());
    }
    status
}

/// Linux's `select` leaves the time that was left in its argument.
unsafe fn select_and_count_down(
    selection: Selection,
    time: *mut timeval,
    real: impl FnOnce() -> c_int,
) -> c_int {
    // SAFETY: as for `select`, it is null or valid.
    let timeout = match unsafe { time.as_ref() } {
        None => None,
        Some(&timeval { tv_sec: seconds @ 0.., tv_usec: micros @ 0.. }) => {
            Some(Duration::from_secs(seconds as u64) + Duration::from_micros(micros as u64))
        }
        Some(_) => return real(),
    };
    select_all(&selection, (timeout, None), real, |waited| {
        let left = timeout.unwrap_or_default().saturating_sub(waited);
        let left = timeval { tv_sec: left.as_secs() as _, tv_usec: left.subsec_micros().into() };
        // SAFETY: there is a timeout, so it is valid.
        unsafe { time.write(left) };
    })
}
