//! Reads, writes and readiness, with the kernel's results. Nothing here blocks.

use std::os::fd::RawFd;
use std::ptr::slice_from_raw_parts_mut;
use std::sync::atomic::Ordering::Relaxed;

use rustix::event::PollFlags;
use rustix::io::{Errno, Result};
use rustix::net::{RecvFlags, SendFlags, Shutdown};
use weftlink_services::stream::{Flow, Signals};

use super::{Channel, Phase};
use crate::fabric::Fabric;
use crate::kernel;
use crate::tally::{Tally, purpose};

/// # Safety
/// The buffer is valid for writes.
pub(crate) unsafe fn receive_from_kernel(
    (fd, tally): (RawFd, &Tally),
    buffer: *mut [u8],
    flags: RecvFlags,
) -> Result<usize> {
    // SAFETY: the caller's promise.
    let count = unsafe { kernel::receive(fd, buffer, flags) }?;
    if !flags.contains(RecvFlags::PEEK) {
        tally.read.fetch_add(count as u64, Relaxed);
    }
    Ok(count)
}

pub(crate) fn send_to_kernel(
    (fd, tally): (RawFd, &Tally),
    bytes: &[u8],
    flags: SendFlags,
) -> Result<usize> {
    kernel::send(fd, bytes, flags)
        .inspect(|&count| _ = tally.written.fetch_add(count as u64, Relaxed))
}

impl Channel {
    #[inline]
    pub(crate) fn writes_to_stream(&self) -> bool {
        self.is_writing && self.is_running() && !self.shut.write
    }

    #[inline]
    pub(crate) fn could_start_reading(&self, fabric: &Fabric) -> bool {
        !fabric.mux[self.id].is_reading()
            && self.is_running()
            && !self.shut.read
            && !self.tally.is_in_kernel(purpose::READING)
    }

    #[inline]
    pub(crate) fn could_start_writing(&self, fabric: &Fabric) -> bool {
        !self.is_writing
            && self.is_running()
            && fabric.mux[self.id].may_write()
            && !self.shut.write
            && !self.tally.is_in_kernel(purpose::WRITING)
    }

    /// Lets the peer switch. Returns false if the kernel has seen reads that the library has not.
    pub(crate) fn start_reading(&mut self, fabric: &mut Fabric) -> bool {
        let read = self.tally.read.load(Relaxed);
        match kernel::total_read(self.fd) {
            Some(total) if total == read => {
                fabric.mux.count_read(&mut fabric.endpoint, self.id, read)
            }
            Some(_) => return kernel::events(self.fd).contains(PollFlags::RDHUP),
            None => {}
        }
        true
    }

    /// Switches. Returns false if the kernel has seen writes that the library has not.
    pub(crate) fn start_writing(&mut self, fabric: &mut Fabric, is_caller: bool) -> bool {
        let written = self.tally.written.load(Relaxed);
        match kernel::total_written(self.fd) {
            Some(total) if total == written + u64::from(is_caller) => {
                fabric.mux[self.id].start_writing(written);
                self.is_writing = true;
            }
            Some(_) => return !kernel::is_established(self.fd),
            None => {}
        }
        true
    }

    /// Whether the kernel's end of file, or its error, is the connection's too.
    #[inline]
    fn kernel_has_the_last_word(&self, fabric: &Fabric) -> bool {
        let flow = &fabric.mux[self.id];
        match self.phase {
            Phase::Linking | Phase::Draining => true,
            Phase::Running => {
                !flow.is_reading()
                    || flow.heard.contains(Signals::FINISH) && flow.left_elsewhere().is_none()
            }
            Phase::Leaving(_) => !flow.is_reading() || flow.heard.contains(Signals::SETTLED),
            Phase::Lost => !self.is_cut_short(fabric),
        }
    }

    /// Whether the stream says that a read with no bytes gives end of file.
    #[inline]
    fn is_at_an_end(&self, flow: &Flow) -> bool {
        let is_finished = flow.heard.contains(Signals::FINISH) && flow.left_elsewhere().is_some();
        self.shut.read && !self.is_leaving() || is_finished && self.is_running()
    }

    /// `flags` may have `PEEK`.
    ///
    /// # Safety
    /// The buffer is valid for writes, and not empty.
    #[inline]
    pub(crate) unsafe fn read(
        &mut self,
        fabric: &mut Fabric,
        buffer: *mut [u8],
        flags: RecvFlags,
    ) -> Result<usize> {
        let flow = &fabric.mux[self.id];
        // SAFETY: the caller's promise.
        unsafe {
            if self.is_running() && flow.left_elsewhere() == Some(0) {
                return match self.read_stream(fabric, buffer, flags) {
                    0 if !self.is_at_an_end(&fabric.mux[self.id]) => Err(Errno::AGAIN),
                    count => Ok(count),
                };
            }
            self.read_across(fabric, buffer, flags)
        }
    }

    /// A read near one of the places where the bytes change their path.
    unsafe fn read_across(
        &mut self,
        fabric: &mut Fabric,
        buffer: *mut [u8],
        flags: RecvFlags,
    ) -> Result<usize> {
        fabric.mux.catch_up(&mut fabric.endpoint);
        let flow = &fabric.mux[self.id];
        let before_stream = flow.left_elsewhere().filter(|_| flow.unread() > 0);
        let wanted = before_stream.map_or(buffer.len(), |left| buffer.len().min(left as usize));
        let mut done = 0;
        if wanted > 0 {
            if !self.kernel_has_the_last_word(fabric) && kernel::unread(self.fd) == 0 {
                let is_over = before_stream.is_none() && self.is_at_an_end(flow);
                return if is_over { Ok(0) } else { Err(Errno::AGAIN) };
            }
            self.forget_kernel_events();
            let part = slice_from_raw_parts_mut(buffer.cast::<u8>(), wanted);
            // SAFETY: the caller's promise.
            done = unsafe { receive_from_kernel((self.fd, self.tally), part, flags) }?;
            if done == 0 && before_stream.is_some() {
                return Err(if self.shut.read { Errno::AGAIN } else { Errno::CONNRESET });
            }
            if flow.is_reading() && !flags.contains(RecvFlags::PEEK) {
                fabric.mux.count_read(&mut fabric.endpoint, self.id, done as u64);
            }
        }
        if before_stream == Some(done as u64) && done < buffer.len() {
            let rest = buffer.cast::<u8>().wrapping_add(done);
            let rest = slice_from_raw_parts_mut(rest, buffer.len() - done);
            // SAFETY: the caller's promise.
            done += unsafe { self.read_stream(fabric, rest, flags) };
        }
        Ok(done)
    }

    #[inline]
    unsafe fn read_stream(
        &mut self,
        fabric: &mut Fabric,
        buffer: *mut [u8],
        flags: RecvFlags,
    ) -> usize {
        let Fabric { mux, endpoint, .. } = fabric;
        // SAFETY: the caller's promise.
        unsafe {
            if flags.contains(RecvFlags::PEEK) {
                mux.catch_up(endpoint);
                return mux[self.id].peek(buffer);
            }
            let count = mux.read(endpoint, self.id, buffer);
            self.received += count as u64;
            count
        }
    }

    /// `FIONREAD`.
    pub(crate) fn unread(&self, fabric: &Fabric) -> u64 {
        let (flow, in_kernel) = (&fabric.mux[self.id], kernel::unread(self.fd));
        let has_gap = flow.left_elsewhere().is_some_and(|left| in_kernel < left);
        in_kernel + if has_gap { 0 } else { flow.unread() as u64 }
    }

    /// Whether the bytes that the peer hands back have yet to go before any new ones.
    fn is_holding_writes(&self) -> bool {
        self.is_writing && matches!(&self.phase, Phase::Leaving(handback) if !handback.is_flushed)
    }

    #[inline]
    pub(crate) fn write(
        &mut self,
        fabric: &mut Fabric,
        bytes: &[u8],
        flags: SendFlags,
    ) -> Result<usize> {
        if self.owed.write {
            return Err(Errno::PIPE);
        }
        if self.writes_to_stream() {
            return match fabric.mux.write(&mut fabric.endpoint, self.id, bytes) {
                0 if !bytes.is_empty() => Err(Errno::AGAIN),
                count => Ok(count),
            };
        }
        if self.is_holding_writes() && !self.shut.write {
            return Err(Errno::AGAIN);
        }
        if matches!(self.phase, Phase::Lost) && self.may_have_a_survivor(fabric) {
            // They must not follow a gap. As on a network, the reset comes later.
            return Ok(bytes.len());
        }
        self.forget_kernel_events();
        send_to_kernel((self.fd, self.tally), bytes, flags)
    }

    pub(crate) fn shutdown(&mut self, fabric: &mut Fabric, how: Shutdown) -> Result<()> {
        let flow = &fabric.mux[self.id];
        let is_over = self.shut.write && flow.heard.contains(Signals::FINISH);
        let is_live = !matches!(self.phase, Phase::Draining);
        let mut outcome = Ok(());
        let mut tell_kernel = |how| {
            outcome = outcome.and(rustix::net::shutdown(kernel::borrow(self.fd), how));
        };
        let (reads, writes) = (how != Shutdown::Write, how != Shutdown::Read);
        let defers_read = reads && is_live && flow.is_reading();
        let has_sent = flow.sent > 0 || self.is_holding_writes();
        let defers_write = writes && is_live && has_sent;
        match (reads && !defers_read, writes && !defers_write) {
            (true, true) => tell_kernel(Shutdown::Both),
            (true, false) => tell_kernel(Shutdown::Read),
            (false, true) => tell_kernel(Shutdown::Write),
            (false, false) => {}
        }
        (self.shut.read, self.shut.write) = (self.shut.read | reads, self.shut.write | writes);
        (self.owed.read, self.owed.write) =
            (self.owed.read | defers_read, self.owed.write | defers_write);
        if writes {
            fabric.mux.say(&mut fabric.endpoint, self.id, Signals::FINISH);
        }
        self.forget_kernel_events();
        if is_over { Err(Errno::NOTCONN) } else { outcome }
    }

    /// What `poll` would say of everything.
    #[inline]
    pub(crate) fn readiness(&mut self, fabric: &mut Fabric) -> PollFlags {
        let (kernel, flow) = (self.kernel_events(), &fabric.mux[self.id]);
        let has_gap = flow.unread() > 0 && flow.left_elsewhere() != Some(0);
        let mut ready = PollFlags::empty();
        ready.set(PollFlags::IN, flow.unread() > 0 && !has_gap);
        if self.kernel_has_the_last_word(fabric) {
            ready |= kernel - PollFlags::OUT;
        } else {
            let is_only_bytes = !kernel.intersects(PollFlags::RDHUP | PollFlags::ERR);
            if kernel.contains(PollFlags::IN) && (is_only_bytes || kernel::unread(self.fd) > 0) {
                ready |= PollFlags::IN;
            }
            if self.is_at_an_end(flow) && (!has_gap || ready.contains(PollFlags::IN)) {
                ready |= PollFlags::IN | PollFlags::RDHUP;
            }
        }
        if self.shut.write && ready.contains(PollFlags::RDHUP) {
            ready |= PollFlags::HUP;
        }
        let is_writable = self.shut.write
            || if self.writes_to_stream() {
                fabric.mux.has_ample_room(self.id)
            } else {
                !self.is_holding_writes() && kernel.contains(PollFlags::OUT)
            };
        ready.set(PollFlags::OUT, is_writable);
        ready
    }
}
