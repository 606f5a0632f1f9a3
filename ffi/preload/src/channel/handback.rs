//! Returning a connection to TCP.
//!
//! Both ends say `LEAVE`, and stop writing. Each then hands its unread bytes back, and says
//! `RETURNED`. Their writer sends them again by TCP, before anything new. It says `SETTLED` once its
//! death would reset the connection, rather than cut it short.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{SendFlags, sockopt};
use weftlink_services::stream::Signals;

use super::{Channel, Ending, Phase};
use crate::fabric::Fabric;
use crate::kernel::{self, borrow};

/// TCP takes this much though nobody reads. An end that need not leave keeps a greater backlog, so
/// that the other end can.
const SURE_TO_FIT: usize = 128 << 10;

#[derive(Default)]
pub(super) struct Handback {
    has_returned_bytes: bool,
    /// How many of the peer's returned bytes have gone by TCP.
    resent: usize,
    /// The program's `SO_LINGER`, while ours is in its place.
    linger: Option<Option<Duration>>,
    has_raised_buffer: bool,
    pub(super) is_flushed: bool,
}

impl Channel {
    pub(super) fn leave(&mut self, fabric: &mut Fabric) -> Result<Option<Phase>, Ending> {
        let (Phase::Leaving(handback), id) = (&mut self.phase, self.id) else { return Ok(None) };
        let Fabric { mux, endpoint, .. } = fabric;
        let flow = &mux[id];
        if flow.heard.contains(Signals::LEAVE) && !flow.said.contains(Signals::RETURNED) {
            if !flow.is_severed() && (self.wants_out || flow.unread() <= SURE_TO_FIT) {
                handback.has_returned_bytes = flow.unread() > 0;
                mux.hand_back(endpoint, id);
            }
            mux.say(endpoint, id, Signals::RETURNED);
        }
        if mux[id].heard.contains(Signals::RETURNED) && !handback.is_flushed {
            let before = handback.resent;
            handback.resend(self.fd, &mux[id].returned);
            self.tally.written.fetch_add((handback.resent - before) as u64, Relaxed);
            self.kernel_events = None;
            mux.say(endpoint, id, Signals::SETTLED);
        }
        let flow = &mux[id];
        if flow.is_severed() && !flow.heard.contains(Signals::SETTLED) {
            let has_begun = flow.heard.contains(Signals::RETURNED) || !flow.returned.is_empty();
            if handback.has_returned_bytes || has_begun && !handback.is_flushed {
                return Err(Ending::Broken("the peer was lost while it returned to TCP"));
            }
            return Ok(Some(self.after_the_stream(fabric)));
        }
        if !(handback.is_flushed && flow.heard.contains(Signals::SETTLED)) {
            return Ok(None);
        }
        self.pay_shutdowns();
        Ok(Some(Phase::Draining))
    }
}

impl Handback {
    fn resend(&mut self, fd: i32, bytes: &[u8]) {
        while self.resent < bytes.len() {
            match kernel::send(fd, &bytes[self.resent..], SendFlags::empty()) {
                Ok(count) => self.resent += count,
                Err(Errno::AGAIN) if !std::mem::replace(&mut self.has_raised_buffer, true) => {
                    let size = sockopt::socket_send_buffer_size(borrow(fd)).unwrap_or(0);
                    if size < 2 * SURE_TO_FIT {
                        let _ = sockopt::set_socket_send_buffer_size(borrow(fd), 2 * SURE_TO_FIT);
                    }
                }
                Err(Errno::AGAIN) => {
                    self.linger.get_or_insert_with(|| {
                        sockopt::socket_linger(borrow(fd)).unwrap_or_default()
                    });
                    return kernel::reset_on_close(fd);
                }
                // The connection is over. This call has taken its error, so it needs a new one.
                Err(_) => {
                    kernel::reset(fd);
                    break;
                }
            }
        }
        if let Some(linger) = self.linger.take() {
            let _ = sockopt::set_socket_linger(borrow(fd), linger);
        }
        self.is_flushed = true;
    }
}
