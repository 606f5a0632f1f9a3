//! A line for each connection, which says what carried its bytes, and why.

use std::fmt::{self, Display, Formatter};
use std::io::Write;
use std::sync::atomic::Ordering::Relaxed;

use weftlink_services::stream::SocketSettings;

use crate::inside::uncancellable;
use crate::socket::Socket;
use crate::tally::Tally;

/// Why a connection is on TCP.
#[derive(Clone, PartialEq)]
pub(crate) enum Reason {
    Brief,
    OtherPort,
    OtherHost,
    NoPeer,
    NoFabric,
    Failed(Box<str>),
    /// The name of a call or an option.
    Uses(&'static str),
    Unseen,
    Forked,
    PeerLeft,
    Reset(&'static str),
}

impl Reason {
    pub(crate) fn failed(cause: impl Display) -> Self {
        Self::Failed(cause.to_string().into())
    }
}

impl Display for Reason {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Brief => write!(out, "it ended before it was worth moving; see --after"),
            Self::OtherPort => write!(out, "--ports lists neither of its ports"),
            Self::OtherHost => write!(out, "the peer is on another host; see --discovery"),
            Self::NoPeer => write!(
                out,
                "the peer did not answer: it does not run Weftlink, has another secret, or keeps \
                 the connection on TCP"
            ),
            Self::NoFabric => write!(
                out,
                "no backend reaches the peer: shared memory joins only one user's processes on one \
                 host; see `weftlink info`"
            ),
            Self::Failed(cause) => write!(out, "set-up failed: {cause}"),
            Self::Uses(what) => write!(out, "the program uses {what}"),
            Self::Unseen => {
                write!(out, "the program makes calls that a preload library cannot see")
            }
            Self::Forked => write!(out, "another process has it too"),
            Self::PeerLeft => write!(out, "the peer has returned it to TCP"),
            Self::Reset(cause) => write!(out, "it was reset, because {cause}"),
        }
    }
}

/// What the fast path has carried.
#[derive(Clone, Default)]
pub(crate) struct Carried {
    pub(crate) backend: Option<Box<str>>,
    pub(crate) sent: u64,
    pub(crate) received: u64,
}

pub(crate) fn is_on() -> bool {
    crate::config().is_some_and(|config| config.sockets.report.is_some())
}

/// In one piece, so that the lines of several processes do not mix.
fn print(line: &str) {
    let _ = rustix::io::write(crate::kernel::borrow(libc::STDERR_FILENO), line.as_bytes());
}

pub(crate) fn warn(message: fmt::Arguments<'_>) {
    print(&format!("weftlink: {message}\n"));
}

pub(crate) fn connection(socket: &Socket, tally: &Tally) {
    let path = crate::config().and_then(|config| config.sockets.report.as_ref());
    let (Some(path), Some([local, peer])) = (path, socket.ends) else { return };
    let Carried { backend, sent, received } = &socket.carried;
    let backend = backend.as_deref().filter(|_| sent + received > 0);
    let (tcp_sent, tcp_received) = (tally.written.load(Relaxed), tally.read.load(Relaxed));
    let mut line = format!(
        "weftlink: pid={} local={local} peer={peer} path={} fast_sent={sent} \
         fast_received={received} tcp_sent={tcp_sent} tcp_received={tcp_received}",
        std::process::id(),
        backend.unwrap_or("kernel"),
    );
    if backend.is_none() || socket.reason != Reason::Brief {
        line += &format!(" ({})", socket.reason);
    }
    line.push('\n');
    let append = || {
        let mut file = std::fs::File::options().append(true).create(true).open(path)?;
        file.write_all(line.as_bytes())
    };
    if path.as_os_str() == SocketSettings::STDERR || uncancellable(append).is_err() {
        print(&line);
    }
}
