//! A link's socket, and the few things said on it.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use weftlink_transport::fork::Private;
use weftlink_transport::{Error, ErrorKind, Result};

use crate::FORMAT_VERSION;
use crate::address::Address;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub(crate) type Socket = Private<OwnedFd>;

/// A packet is the format's version and one of these.
#[derive(Clone, Copy)]
pub(crate) enum Packet {
    /// The first packet, from the end that connected, with the link's memfd.
    Segment = 1,
    /// Carries a memfd that later keys refer to.
    File = 2,
    Wake = 3,
}

/// What a socket had to say.
pub(crate) enum Heard {
    Nothing,
    Segment(OwnedFd),
    File(OwnedFd),
    Wake,
    Ended(Error),
}

fn open() -> Result<Socket> {
    rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)
        .map(Private::new)
        .map_err(|cause| Error::system("open a Unix socket", cause))
}

pub(crate) fn listen(address: &Address) -> Result<Socket> {
    let socket = open()?;
    rustix::net::bind(&socket, &address.socket_address())
        .and_then(|()| rustix::net::listen(&socket, i32::MAX))
        .map_err(|cause| Error::system("listen on a Unix socket", cause))?;
    Ok(socket)
}

pub(crate) fn accept(listener: &OwnedFd) -> rustix::io::Result<Socket> {
    rustix::net::accept_with(listener, FLAGS).map(Private::new)
}

/// A Unix socket connects at once, whether or not the listener is accepting.
pub(crate) fn connect(address: &Address) -> Result<Socket> {
    let socket = open()?;
    match rustix::net::connect(&socket, &address.socket_address()) {
        Ok(()) => Ok(socket),
        Err(Errno::CONNREFUSED) => {
            Err(Error::new(ErrorKind::Unreachable, "its shared-memory endpoint no longer exists"))
        }
        Err(Errno::AGAIN) => Err(Error::new(
            ErrorKind::Exhausted,
            "too many connections wait at its shared-memory endpoint; raise net.core.somaxconn",
        )),
        Err(cause) => Err(Error::system("connect a Unix socket", cause)),
    }
}

/// The process at the other end, which must be this user's. It is 0 if it lives in a PID
/// namespace that this one cannot see.
pub(crate) fn peer_process(socket: &OwnedFd) -> Result<libc::pid_t> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of::<libc::ucred>() as libc::socklen_t;
    // SAFETY: `peer` has room for `len` bytes. (rustix's wrapper cannot express a pid of 0.)
    let status = unsafe {
        let peer = (&raw mut peer).cast();
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, peer, &mut len)
    };
    if status != 0 {
        return Err(Error::system("identify a peer", std::io::Error::last_os_error()));
    }
    if peer.uid != rustix::process::geteuid().as_raw() {
        return Err(Error::new(ErrorKind::Unreachable, "it belongs to another user"));
    }
    Ok(peer.pid)
}

pub(crate) fn say(socket: &OwnedFd, packet: Packet, file: Option<BorrowedFd<'_>>) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if file.is_some() {
        control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    let bytes = [FORMAT_VERSION, packet as u8];
    match rustix::net::sendmsg(socket, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL) {
        Ok(_) => Ok(()),
        Err(Errno::PIPE | Errno::CONNRESET) => Err(closed()),
        // All of a user's processes together may have only `ulimit -n` descriptors on their way.
        Err(Errno::TOOMANYREFS) => Err(Error::new(
            ErrorKind::Exhausted,
            "too many descriptors are on their way between this user's processes; raise `ulimit -n`",
        )),
        Err(cause) => Err(Error::system("write to a Unix socket", cause)),
    }
}

pub(crate) fn hear(socket: &OwnedFd) -> Heard {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut bytes = [0; 2];
    let slices = &mut [IoSliceMut::new(&mut bytes)];
    match rustix::net::recvmsg(socket, slices, &mut control, RecvFlags::CMSG_CLOEXEC) {
        Err(Errno::AGAIN) => return Heard::Nothing,
        Ok(received) if received.bytes > 0 => {}
        _ => return Heard::Ended(closed()),
    }
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    const SEGMENT: u8 = Packet::Segment as u8;
    const FILE: u8 = Packet::File as u8;
    const WAKE: u8 = Packet::Wake as u8;
    match (bytes, file) {
        ([FORMAT_VERSION, SEGMENT], Some(file)) => Heard::Segment(file),
        ([FORMAT_VERSION, FILE], Some(file)) => Heard::File(file),
        // A file that found no free descriptor fails the imports that need it, and no more.
        ([FORMAT_VERSION, WAKE | FILE], None) => Heard::Wake,
        _ => Heard::Ended(Error::new(ErrorKind::Protocol, "it sent an unknown packet")),
    }
}

pub(crate) fn closed() -> Error {
    Error::new(ErrorKind::Closed, "its shared-memory link closed")
}
