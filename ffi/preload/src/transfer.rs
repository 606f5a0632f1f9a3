//! Reads and writes of a socket that has a stream, with the kernel's rules for when they wait.

use std::os::fd::RawFd;
use std::ptr::slice_from_raw_parts_mut;
use std::time::Duration;

use libc::{iovec, pollfd};
use rustix::event::PollFlags;
use rustix::io::{Errno, Result};
use rustix::net::sockopt::{Timeout, socket_timeout};
use rustix::net::{RecvFlags, SendFlags};

use crate::channel::{receive_from_kernel, send_to_kernel};
use crate::inside::{self, Inside};
use crate::report::Reason;
use crate::table::{Entry, SocketKey};
use crate::waiting::{Polled, Wait};
use crate::world::{self, World};
use crate::{kernel, signals};

/// Pieces shorter than this are joined, up to so many bytes, to save messages.
const JOINED_FOR_STREAM: (usize, usize) = (4 << 10, 16 << 10);
/// On TCP a call stays whole, or the peer's answer to its first piece could fail its second.
const JOINED_FOR_KERNEL: (usize, usize) = (256 << 10, 256 << 10);
/// The most that is copied to be looked at or thrown away.
const ASIDE: usize = 4 << 20;

/// The part of a call's buffers that is left.
#[derive(Clone, Copy)]
pub(crate) struct Buffers<'a> {
    pieces: &'a [iovec],
    /// How much of the first is done.
    offset: usize,
    left: usize,
}

impl<'a> Buffers<'a> {
    /// # Safety
    /// The pieces are valid for the call that they are given to.
    #[inline]
    pub(crate) unsafe fn new(pieces: &'a [iovec]) -> Result<Self> {
        let add = |sum: usize, piece: &iovec| sum.checked_add(piece.iov_len);
        let left = pieces.iter().try_fold(0, add).filter(|&sum| sum <= isize::MAX as usize);
        Ok(Self { pieces, offset: 0, left: left.ok_or(Errno::INVAL)? }.after(0))
    }

    fn has_null(&self) -> bool {
        self.pieces.iter().any(|piece| piece.iov_base.is_null() && piece.iov_len > 0)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.left == 0
    }

    #[inline]
    fn first(&self) -> *mut [u8] {
        let Some(piece) = self.pieces.first() else { return &mut [] };
        let start = piece.iov_base.cast::<u8>().wrapping_add(self.offset);
        slice_from_raw_parts_mut(start, piece.iov_len - self.offset)
    }

    #[inline]
    fn after(mut self, count: usize) -> Self {
        (self.offset, self.left) = (self.offset + count, self.left - count);
        while let Some((piece, rest)) = self.pieces.split_first()
            && piece.iov_len <= self.offset
        {
            (self.pieces, self.offset) = (rest, self.offset - piece.iov_len);
        }
        self
    }

    /// The next bytes to write.
    #[inline]
    fn gather<'b>(mut self, joined: &'b mut Vec<u8>, (short, most): (usize, usize)) -> &'b [u8]
    where
        'a: 'b,
    {
        if self.first().len() >= short.min(self.left) {
            // SAFETY: the promise to `new`.
            return unsafe { &*self.first() };
        }
        joined.clear();
        while joined.len() < most && !self.is_empty() {
            // SAFETY: the same.
            let piece = unsafe { &*self.first() };
            let count = piece.len().min(most - joined.len());
            joined.extend_from_slice(&piece[..count]);
            self = self.after(count);
        }
        joined
    }

    fn scatter(mut self, mut bytes: &[u8]) {
        while let count @ 1.. = self.first().len().min(bytes.len()) {
            // SAFETY: the promise to `new`.
            unsafe { self.first().cast::<u8>().copy_from(bytes.as_ptr(), count) };
            (self, bytes) = (self.after(count), &bytes[count..]);
        }
    }
}

/// One read or write.
#[derive(Clone, Copy)]
pub(crate) struct Call {
    pub(crate) fd: RawFd,
    pub(crate) key: SocketKey,
}

/// When a call is over.
#[derive(Clone, Copy)]
struct Goal {
    direction: Timeout,
    total: usize,
    wants_all: bool,
    may_wait: bool,
}

impl Call {
    #[inline]
    pub(crate) fn receive(self, mut buffers: Buffers<'_>, flags: RecvFlags) -> Result<usize> {
        let goal = Goal {
            direction: Timeout::Recv,
            total: buffers.left,
            wants_all: flags.contains(RecvFlags::WAITALL),
            may_wait: !flags.contains(RecvFlags::DONTWAIT),
        };
        if buffers.has_null() && !flags.contains(RecvFlags::TRUNC) {
            return Err(Errno::FAULT);
        }
        if buffers.is_empty() || flags.intersects(RecvFlags::PEEK | RecvFlags::TRUNC) {
            return self.receive_aside(buffers, flags, goal);
        }
        let mut is_drained = false;
        self.run(goal, |world, done| {
            if std::mem::take(&mut is_drained) && !goal.wants_all {
                return Err(Errno::AGAIN);
            }
            // SAFETY: the promise to `Buffers::new`.
            let count = unsafe { world.read(self, buffers.first(), RecvFlags::empty(), done > 0) }?;
            is_drained = count < buffers.first().len();
            buffers = buffers.after(count);
            Ok(count)
        })
    }

    /// A receive that only looks, or only throws away. One of no bytes waits for the first.
    #[cold]
    fn receive_aside(self, buffers: Buffers<'_>, flags: RecvFlags, goal: Goal) -> Result<usize> {
        let peeks = flags.contains(RecvFlags::PEEK) || buffers.is_empty();
        let total = if peeks { goal.total.clamp(1, ASIDE) } else { goal.total };
        let mut aside = Vec::<u8>::new();
        let count = self.run(Goal { total, ..goal }, |world, done| {
            let len = if peeks { total } else { ASIDE.min(total - done) };
            aside.try_reserve(len).or(Err(Errno::NOMEM))?;
            let space = slice_from_raw_parts_mut(aside.as_mut_ptr(), len);
            let how = if peeks { RecvFlags::PEEK } else { RecvFlags::empty() };
            // SAFETY: the vector has that much room.
            let count = unsafe { world.read(self, space, how, done > 0) }?;
            if !peeks || count == 0 {
                return Ok(count);
            }
            if !flags.contains(RecvFlags::TRUNC) {
                // SAFETY: the read has written them.
                buffers.scatter(unsafe { std::slice::from_raw_parts(aside.as_ptr(), count) });
            }
            let ready = world.readiness(self.key).unwrap_or_else(|| kernel::events(self.fd));
            match count.saturating_sub(done) {
                0 if !ready.intersects(PollFlags::RDHUP | PollFlags::ERR) => Err(Errno::AGAIN),
                more => Ok(more),
            }
        })?;
        Ok(count.min(goal.total))
    }

    #[inline]
    pub(crate) fn send(self, mut buffers: Buffers<'_>, flags: SendFlags) -> Result<usize> {
        if buffers.has_null() {
            return Err(Errno::FAULT);
        }
        let may_wait = !flags.contains(SendFlags::DONTWAIT);
        let goal =
            Goal { direction: Timeout::Send, total: buffers.left, wants_all: true, may_wait };
        let outcome = self.run(goal, |world, done| {
            world
                .write(self, buffers, flags & SendFlags::MORE, done > 0)
                .inspect(|&count| buffers = buffers.after(count))
        });
        if outcome == Err(Errno::PIPE) && !flags.contains(SendFlags::NOSIGNAL) {
            // SAFETY: it takes no pointer.
            unsafe { libc::raise(libc::SIGPIPE) };
        }
        outcome
    }

    /// Repeats `step`, which is told how much is done, and gives 0 at the end of the file.
    #[inline]
    fn run(
        self,
        goal: Goal,
        mut step: impl FnMut(&mut World, usize) -> Result<usize>,
    ) -> Result<usize> {
        loop {
            inside::pthread_testcancel();
            let (inside, mut done) = (Inside::enter(), 0);
            let mut attempt = |world: &mut World| loop {
                match step(world, done) {
                    Ok(count) if count == 0 || count == goal.total - done => {
                        return Some(Ok(done + count));
                    }
                    Ok(count) => done += count,
                    Err(Errno::AGAIN) => return (done > 0 && !goal.wants_all).then_some(Ok(done)),
                    Err(errno) if done == 0 => return Some(Err(errno)),
                    Err(errno) => return Some(Ok((self.keep_error(errno), done).1)),
                }
            };
            let mut world = world::lock(&inside);
            let outcome = attempt(&mut world);
            world.attend();
            drop(world);
            if let Some(outcome) = outcome {
                return outcome;
            }
            let (mut timeout, mut outcome) = (None, Err(Errno::TIMEDOUT));
            if goal.may_wait && kernel::is_blocking(self.fd) {
                timeout = socket_timeout(kernel::borrow(self.fd), goal.direction).unwrap_or(None);
                outcome = self.wait(&inside, goal.direction, timeout, &mut attempt);
            }
            match outcome {
                Ok(outcome) => return outcome,
                Err(_) if done > 0 => return Ok(done),
                Err(Errno::TIMEDOUT) => return Err(Errno::AGAIN),
                Err(Errno::INTR) if timeout.is_none() && signals::restart_calls(&inside) => {}
                Err(errno) => return Err(errno),
            }
        }
    }

    fn wait<T>(
        self,
        inside: &Inside,
        direction: Timeout,
        timeout: Option<Duration>,
        mut attempt: impl FnMut(&mut World) -> Option<T>,
    ) -> Result<T> {
        let events = if direction == Timeout::Recv { libc::POLLIN } else { libc::POLLOUT };
        let mut polled = Polled::from_slice(&[pollfd { fd: -1, events, revents: 0 }]);
        let interests = [Entry::Socket(self.key)];
        Wait::new(inside, &interests).until((timeout, None), &mut polled, |world, polled| {
            let outcome = attempt(world);
            if world.channel(self.key).is_none() {
                polled[0].fd = self.fd;
            }
            outcome
        })
    }

    /// The kernel gives an error only once. If a call that has to return its count has taken it, the
    /// next one must not see a clean end of file.
    #[cold]
    pub(crate) fn keep_error(self, errno: Errno) {
        if [Errno::CONNRESET, Errno::TIMEDOUT, Errno::HOSTUNREACH, Errno::NETUNREACH]
            .contains(&errno)
        {
            kernel::reset(self.fd);
        }
    }
}

impl World {
    /// Returns false if the call should end with what it has done, and leave an error to the next.
    #[inline]
    fn may_go_on(&mut self, call: Call, has_begun: bool) -> Result<bool> {
        if self.sockets.get(call.key).is_none_or(|socket| socket.descriptors.is_empty()) {
            return Err(Errno::BADF);
        }
        let is_running = self.channel(call.key).is_some_and(|(channel, _)| channel.is_running());
        Ok(!has_begun || is_running || !kernel::events(call.fd).contains(PollFlags::ERR))
    }

    /// # Safety
    /// The buffer is valid for writes, and not empty.
    #[inline]
    unsafe fn read(
        &mut self,
        call: Call,
        buffer: *mut [u8],
        flags: RecvFlags,
        has_begun: bool,
    ) -> Result<usize> {
        let key = call.key;
        loop {
            if !self.may_go_on(call, has_begun)? && self.unread(call) == 0 {
                return Ok(0);
            }
            if self
                .channel(key)
                .is_some_and(|(channel, fabric)| channel.could_start_reading(fabric))
                && self.adopt(key, |_| false)
                && self.channel(key).is_some_and(|(channel, fabric)| !channel.start_reading(fabric))
            {
                self.start_leaving(key, Reason::Unseen);
            }
            let Some((channel, fabric)) = self.channel(key) else {
                // SAFETY: the caller's promise.
                return unsafe { receive_from_kernel((call.fd, key.tally()), buffer, flags) };
            };
            // SAFETY: the same.
            let outcome = unsafe { channel.read(fabric, buffer, flags) };
            if outcome.is_ok() && !channel.is_running() {
                self.advance(key);
            }
            if outcome != Err(Errno::AGAIN) || !self.take_changes().contains(&key) {
                return outcome;
            }
        }
    }

    #[inline]
    fn write(
        &mut self,
        call: Call,
        buffers: Buffers<'_>,
        flags: SendFlags,
        has_begun: bool,
    ) -> Result<usize> {
        let key = call.key;
        self.skim();
        if !self.may_go_on(call, has_begun)? {
            return Ok(0);
        }
        let is_caller = self.sockets[key].is_caller;
        if self.channel(key).is_some_and(|(channel, fabric)| channel.could_start_writing(fabric))
            && self.adopt(key, |_| false)
            && self.channel(key).is_some_and(|(it, fabric)| !it.start_writing(fabric, is_caller))
        {
            self.start_leaving(key, Reason::Unseen);
        }
        let mut joined = std::mem::take(&mut self.gathered);
        let outcome = match self.channel(key) {
            Some((channel, fabric)) => {
                let rule =
                    if channel.writes_to_stream() { JOINED_FOR_STREAM } else { JOINED_FOR_KERNEL };
                channel.write(fabric, buffers.gather(&mut joined, rule), flags)
            }
            None => send_to_kernel(
                (call.fd, key.tally()),
                buffers.gather(&mut joined, JOINED_FOR_KERNEL),
                flags,
            ),
        };
        self.gathered = joined;
        outcome
    }

    /// `FIONREAD`.
    pub(crate) fn unread(&mut self, call: Call) -> u64 {
        self.catch_up();
        match self.channel(call.key) {
            Some((channel, fabric)) => channel.unread(fabric),
            None => kernel::unread(call.fd),
        }
    }
}
