//! Telling a host that has vanished, or a network that has failed, from a process that is busy.
//!
//! A peer's kernel answers whatever its process does. Keepalives ask it on an idle link, and on any
//! other the kernel's own repeats do. `TCP_USER_TIMEOUT` would also end a link whose receiver has
//! only not read for a while.

use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use socket2::{Socket, TcpKeepalive};
use weftlink_transport::Result;
use weftlink_transport::interfaces::{TCP_TIMEOUT, tcp_timeout};
use weftlink_transport::settings::Settings;

const ESTABLISHED: u8 = 1;

pub(crate) struct Silence {
    limit: Duration,
    last_check: Instant,
}

impl Silence {
    pub(crate) fn new(settings: &Settings) -> Result<Self> {
        Ok(Self { limit: tcp_timeout(settings)?, last_check: Instant::now() })
    }

    /// Has the kernel probe a link when it is idle. It gives up later than we do.
    pub(crate) fn watch(&self, socket: &Socket) {
        let pause = (self.limit / 4).max(Duration::from_secs(1));
        let keepalive = TcpKeepalive::new().with_time(pause).with_interval(pause).with_retries(5);
        // It fails only on a socket that has ended, which its next poll reports.
        let _ = socket.set_tcp_keepalive(&keepalive);
    }

    pub(crate) fn is_check_due(&mut self) -> bool {
        let is_due = self.last_check.elapsed() >= self.limit / 8;
        if is_due {
            self.last_check = Instant::now();
        }
        is_due
    }

    /// Why a link must end, if its peer's kernel has been asked again and again, and is silent.
    pub(crate) fn check(&self, socket: &Socket) -> Option<String> {
        // SAFETY: it is plain numbers.
        let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
        let mut len = size_of_val(&info) as libc::socklen_t;
        // SAFETY: the kernel writes at most `len` bytes. If it fails, the state stays 0.
        unsafe {
            let (fd, value) = (socket.as_raw_fd(), (&raw mut info).cast());
            libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, value, &raw mut len)
        };
        let silent_for =
            Duration::from_millis(info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv).into());
        let has_asked = info.tcpi_retransmits.max(info.tcpi_probes) >= 2;
        (info.tcpi_state == ESTABLISHED && has_asked && silent_for >= self.limit).then(|| {
            format!(
                "has not answered for {:?}: its host or the network has failed; \
                 if that is only congested, raise {TCP_TIMEOUT}",
                self.limit
            )
        })
    }
}
