//! The system calls on sockets. None blocks or raises SIGPIPE.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{RecvFlags, SendFlags, SocketFlags};
use socket2::{Domain, Socket, Type};
use weftlink_transport::{Error, ErrorKind, Ports, Result};

/// Bytes that only the kernel touches. They are no slice, since their owner may be using them.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub(crate) address: *mut u8,
    pub(crate) len: usize,
}

impl Span {
    pub(crate) const EMPTY: Self = Self { address: std::ptr::dangling_mut(), len: 0 };

    pub(crate) fn of(bytes: &[u8]) -> Self {
        Self { address: bytes.as_ptr().cast_mut(), len: bytes.len() }
    }

    pub(crate) fn skip(self, bytes: usize) -> Self {
        Self { address: self.address.wrapping_add(bytes), len: self.len - bytes }
    }

    fn iovec(self) -> libc::iovec {
        libc::iovec { iov_base: self.address.cast(), iov_len: self.len }
    }
}

fn tune(socket: &Socket, ip: IpAddr) -> io::Result<()> {
    if ip.is_loopback() {
        // BBR paces even loopback, where it makes 1 MiB take half as long again. Pacing outlives
        // a later change, so this precedes the handshake. A refusal costs only that speed.
        let _ = socket.set_tcp_congestion(b"reno");
    }
    socket.set_tcp_nodelay(true)
}

/// The sockets that it accepts inherit its options.
pub(crate) fn listen(ip: IpAddr, ports: Ports) -> Result<(Socket, SocketAddr)> {
    if ip.is_unspecified() || ip.is_multicast() {
        let remedy = "choose an address of this host that `weftlink info` lists";
        let cause = format_args!("peers cannot connect to {ip}; {remedy}");
        return Err(Error::new(ErrorKind::Invalid, cause));
    }
    let listener = ports.listen(ip)?;
    let (bound, socket) = (listener.local_addr(), Socket::from(listener));
    let bound = tune(&socket, ip).and(bound);
    Ok((socket, bound.map_err(|cause| Error::system(format_args!("listen on {ip}"), cause))?))
}

/// Starts a connection. Until it is made, the socket takes no bytes.
pub(crate) fn dial(peer: SocketAddr) -> Result<Socket> {
    let socket = Socket::new(Domain::for_address(peer), Type::STREAM.nonblocking(), None)
        .and_then(|socket| tune(&socket, peer.ip()).map(|()| socket))
        .map_err(|cause| Error::system(format_args!("open a socket for {}", peer.ip()), cause))?;
    match rustix::net::connect(&socket, &peer) {
        Ok(()) | Err(Errno::INPROGRESS | Errno::INTR) => Ok(socket),
        Err(cause) => Err(unreachable(peer, cause)),
    }
}

pub(crate) fn unreachable(peer: SocketAddr, cause: Errno) -> Error {
    let remedy =
        "check that the peer is running, and that no firewall is in the way (see WEFTLINK_PORTS)";
    Error::new(ErrorKind::Unreachable, format_args!("cannot connect to {peer}: {cause}; {remedy}"))
}

pub(crate) fn accept(listener: &Socket) -> Result<(Socket, SocketAddr), Errno> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let (socket, peer) = retry_on_intr(|| rustix::net::acceptfrom_with(listener, flags))?;
    Ok((socket.into(), peer.ok_or(Errno::CONNABORTED)?.try_into()?))
}

/// Sends as much of `head` and then `body` as the kernel takes, and returns how much that was.
///
/// # Safety
/// `body` must be valid for reads.
#[inline]
pub(crate) unsafe fn send(
    socket: &Socket,
    head: &[u8],
    body: Span,
    more: bool,
) -> Result<usize, Errno> {
    let flags = if more { SendFlags::NOSIGNAL | SendFlags::MORE } else { SendFlags::NOSIGNAL };
    let sent = if body.len == 0 {
        retry_on_intr(|| rustix::net::send(socket, head, flags))
    } else {
        let mut parts = [Span::of(head).iovec(), body.iovec()];
        // SAFETY: all zeros is a message with no address and no control data.
        let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
        message.msg_iov = parts.as_mut_ptr();
        message.msg_iovlen = 2;
        // SAFETY: both parts are valid for reads.
        count(|| unsafe {
            libc::sendmsg(socket.as_raw_fd(), &message, flags.bits() as libc::c_int)
        })
    };
    if sent == Err(Errno::AGAIN) { Ok(0) } else { sent }
}

/// The same for any number of parts.
pub(crate) fn send_parts(socket: &Socket, parts: &[io::IoSlice<'_>]) -> Result<usize, Errno> {
    let send = || rustix::net::sendmsg(socket, parts, &mut Default::default(), SendFlags::NOSIGNAL);
    let sent = retry_on_intr(send);
    if sent == Err(Errno::AGAIN) { Ok(0) } else { sent }
}

/// Receives into `first` and then `rest`. Zero means that the peer has closed.
///
/// # Safety
/// `first` must be valid for writes.
#[inline]
pub(crate) unsafe fn receive(
    socket: &Socket,
    first: Span,
    rest: &mut [u8],
) -> Result<usize, Errno> {
    if first.len == 0 {
        let received = retry_on_intr(|| rustix::net::recv(socket, &mut *rest, RecvFlags::empty()));
        return received.map(|(len, _)| len);
    }
    let parts = [first.iovec(), Span { address: rest.as_mut_ptr(), len: rest.len() }.iovec()];
    // SAFETY: both parts are valid for writes.
    count(|| unsafe { libc::readv(socket.as_raw_fd(), parts.as_ptr(), 2) })
}

/// How many of the bytes sent the peer's kernel has yet to acknowledge.
pub(crate) fn unacknowledged(socket: &Socket) -> Result<usize, Errno> {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request, which sockets know as SIOCOUTQ, stores one int.
    count(|| unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) } as isize)?;
    Ok(bytes as usize)
}

fn count(mut call: impl FnMut() -> isize) -> Result<usize, Errno> {
    let errno = || Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO);
    retry_on_intr(|| usize::try_from(call()).map_err(|_| errno()))
}
