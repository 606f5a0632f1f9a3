//! `poll` and `select` over streams and other descriptors.

use std::ffi::{c_short, c_ulong};
use std::os::fd::RawFd;
use std::time::Duration;

use libc::{POLLERR, POLLHUP, POLLIN, POLLNVAL, POLLOUT, POLLPRI, fd_set, pollfd, sigset_t};
use rustix::io::{Errno, Result};
use smallvec::SmallVec;

use crate::inside::Inside;
use crate::report::Reason;
use crate::table::{self, Entry, SocketKey};
use crate::tally::{Mode, Pass, purpose};
use crate::waiting::{Polled, Wait};
use crate::{kernel, leaving, sharing};

pub(crate) type Limits<'a> = (Option<Duration>, Option<&'a sigset_t>);

const WRITABLE: c_short = POLLOUT | libc::POLLWRNORM | libc::POLLWRBAND;
/// For each of `select`'s sets: what it asks `poll`, and which answers count.
const SELECTED: [(c_short, c_short); 3] =
    [(POLLIN, POLLIN | POLLHUP | POLLERR), (POLLOUT, POLLOUT | POLLERR), (POLLPRI, POLLPRI)];

/// Who answers for each of a call's descriptors.
pub(crate) struct Survey {
    /// They keep the sockets that the kernel answers for from switching meanwhile.
    _passes: SmallVec<[Pass; 8]>,
    /// The library's, with their places in the call.
    streams: SmallVec<[(usize, SocketKey); 8]>,
}

impl Survey {
    #[inline]
    pub(crate) fn of(asked: impl Iterator<Item = pollfd>) -> Self {
        let (mut passes, mut streams) = (SmallVec::new(), SmallVec::new());
        for (index, pollfd { fd, events, .. }) in asked.enumerate() {
            let key = match table::get(fd) {
                Some(Entry::Socket(key)) => key,
                Some(Entry::Set(_)) => {
                    leaving::release(fd, Reason::Uses("an epoll set within a poll"));
                    continue;
                }
                _ => continue,
            };
            let writing = if events & WRITABLE != 0 { purpose::WRITING } else { 0 };
            let reading =
                if events & !WRITABLE != 0 || writing == 0 { purpose::READING } else { 0 };
            loop {
                match key.tally().admit(reading + writing) {
                    Ok(pass) => break passes.push(pass),
                    Err(Mode::Unclaimed) => sharing::claim(Entry::Socket(key)),
                    Err(_) => break streams.push((index, key)),
                }
            }
        }
        Self { _passes: passes, streams }
    }

    pub(crate) fn has_streams(&self) -> bool {
        !self.streams.is_empty()
    }

    /// Waits until an answer `counts`, and fills in all of them.
    pub(crate) fn wait(
        &self,
        inside: &Inside,
        asked: &mut [pollfd],
        limits: Limits<'_>,
        counts: impl Fn(&pollfd) -> bool,
    ) -> Result<()> {
        let mut polled = Polled::from_slice(asked);
        self.streams.iter().for_each(|&(index, _)| polled[index].fd = -1);
        let interests: SmallVec<[_; 8]> =
            self.streams.iter().map(|it| Entry::Socket(it.1)).collect();
        let outcome = Wait::new(inside, &interests).until(limits, &mut polled, |world, polled| {
            for &(index, key) in &self.streams {
                let ready = world.readiness(key).unwrap_or_else(|| {
                    polled[index].fd = asked[index].fd;
                    kernel::events(asked[index].fd)
                });
                let wanted = asked[index].events | POLLERR | POLLHUP | POLLNVAL;
                polled[index].revents = ready.bits() as c_short & wanted;
            }
            asked.iter_mut().zip(&*polled).for_each(|(asked, it)| asked.revents = it.revents);
            asked.iter().any(&counts).then_some(())
        });
        outcome.or_else(|errno| if errno == Errno::TIMEDOUT { Ok(()) } else { Err(errno) })
    }
}

/// The arguments of a `select`.
pub(crate) struct Selection {
    count: usize,
    sets: [*mut c_ulong; 3],
}

const WORD_BITS: usize = c_ulong::BITS as usize;

impl Selection {
    /// # Safety
    /// Each set is null, or valid for `count` bits.
    pub(crate) unsafe fn new(count: RawFd, sets: [*mut fd_set; 3]) -> Self {
        Self { count: count.max(0) as usize, sets: sets.map(|set| set.cast()) }
    }

    fn word(&self, set: usize, index: usize) -> c_ulong {
        // SAFETY: the promise to `new`.
        if self.sets[set].is_null() { 0 } else { unsafe { *self.sets[set].add(index) } }
    }

    /// Programs pass a count beyond their sets, for the kernel stops at the end of its own table.
    pub(crate) fn limit(&self) -> usize {
        let is_beyond = self.count > libc::FD_SETSIZE.max(table::limit());
        is_beyond.then(kernel::descriptor_table_size).flatten().unwrap_or(self.count)
    }

    /// The question as `poll` would be asked it, for the descriptors below `limit`.
    pub(crate) fn asked(&self, limit: usize) -> impl Iterator<Item = pollfd> {
        let limit = limit.min(self.count);
        let in_word = move |index| {
            let words = [0, 1, 2].map(|set| self.word(set, index));
            let mut left = words[0] | words[1] | words[2];
            std::iter::from_fn(move || {
                let bit = Some(left.trailing_zeros() as usize).filter(|_| left != 0)?;
                left &= left - 1;
                let is_in = |set: &usize| words[*set] & 1 << bit != 0;
                let events = (0..3).filter(is_in).fold(0, |all, set| all | SELECTED[set].0);
                let fd = Some(index * WORD_BITS + bit).filter(|&fd| fd < limit)?;
                Some(pollfd { fd: fd as RawFd, events, revents: 0 })
            })
        };
        (0..limit.div_ceil(WORD_BITS)).flat_map(in_word)
    }

    pub(crate) fn counts(answer: &pollfd) -> bool {
        answer.revents & POLLNVAL != 0 || (0..3).any(|set| is_selected(answer, set))
    }

    /// Writes the answers into the sets, and returns how many bits that has set.
    pub(crate) fn answer(&self, answers: &[pollfd]) -> Result<usize> {
        if answers.iter().any(|answer| answer.revents & POLLNVAL != 0) {
            return Err(Errno::BADF);
        }
        let mut count = 0;
        for answer in answers {
            let (index, bit) = (answer.fd as usize / WORD_BITS, answer.fd as usize % WORD_BITS);
            for set in (0..3).filter(|&set| answer.events & SELECTED[set].0 != 0) {
                let is_ready = is_selected(answer, set);
                count += usize::from(is_ready);
                // SAFETY: the promise to `new`, and the bit was read from there.
                unsafe { *self.sets[set].add(index) &= !(c_ulong::from(!is_ready) << bit) };
            }
        }
        Ok(count)
    }
}

fn is_selected(answer: &pollfd, set: usize) -> bool {
    answer.events & SELECTED[set].0 != 0 && answer.revents & SELECTED[set].1 != 0
}
