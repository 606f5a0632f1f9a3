//! Asking the kernel about a connection, and ending one. Nothing here blocks.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, RawFd};
use std::time::Duration;

use libc::{IPPROTO_TCP, SOL_SOCKET};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::OFlags;
use rustix::io::Result;
use rustix::net::{RecvFlags, SendFlags, sockopt};

use crate::real::{getsockopt, ioctl};

const ESTABLISHED: u8 = 1;

pub(crate) fn borrow(fd: RawFd) -> BorrowedFd<'static> {
    // SAFETY: each caller has the number from the program's call or from the table. If the program
    // has closed it meanwhile, the system call fails as the program's own would.
    unsafe { BorrowedFd::borrow_raw(fd) }
}

/// As much of an option as the kernel gives, and zeros after that.
fn option<const BYTES: usize>(fd: RawFd, level: c_int, name: c_int) -> Option<[u8; BYTES]> {
    let (mut value, mut len) = ([0; BYTES], BYTES as libc::socklen_t);
    // SAFETY: the value has `len` bytes.
    let status = unsafe { getsockopt::real(fd, level, name, value.as_mut_ptr().cast(), &mut len) };
    (status == 0).then_some(value)
}

fn number(fd: RawFd, level: c_int, name: c_int) -> Option<c_int> {
    option(fd, level, name).map(c_int::from_ne_bytes)
}

pub(crate) fn is_tcp(fd: RawFd) -> bool {
    number(fd, SOL_SOCKET, libc::SO_PROTOCOL) == Some(IPPROTO_TCP)
        && number(fd, SOL_SOCKET, libc::SO_TYPE) == Some(libc::SOCK_STREAM)
}

/// An IPv4 address is the same whether or not its socket is one of IPv6.
pub(crate) fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

pub(crate) fn local_address(fd: RawFd) -> Option<SocketAddr> {
    rustix::net::getsockname(borrow(fd)).ok()?.try_into().ok().map(canonical)
}

pub(crate) fn peer_address(fd: RawFd) -> Option<SocketAddr> {
    rustix::net::getpeername(borrow(fd)).ok()??.try_into().ok().map(canonical)
}

/// The options that act on a connection's bytes, each with the value at which it does not.
pub(crate) const KERNEL_ONLY_OPTIONS: [(c_int, c_int, c_int, &str); 8] = [
    (SOL_SOCKET, libc::SO_RCVLOWAT, 1, "SO_RCVLOWAT"),
    (SOL_SOCKET, libc::SO_PEEK_OFF, -1, "SO_PEEK_OFF"),
    (SOL_SOCKET, libc::SO_TIMESTAMP, 0, "SO_TIMESTAMP"),
    (SOL_SOCKET, libc::SO_TIMESTAMPING, 0, "SO_TIMESTAMPING"),
    (SOL_SOCKET, 60, 0, "SO_ZEROCOPY"),
    (IPPROTO_TCP, libc::TCP_INQ, 0, "TCP_INQ"),
    (IPPROTO_TCP, libc::TCP_REPAIR, 0, "TCP_REPAIR"),
    (IPPROTO_TCP, libc::TCP_ULP, 0, "TCP_ULP"),
];

/// One of them that is set. A socket may have it from its listener.
pub(crate) fn kernel_only_option(fd: RawFd) -> Option<&'static str> {
    if rustix::fs::fcntl_getfl(borrow(fd)).is_ok_and(|flags| flags.contains(OFlags::ASYNC)) {
        return Some("O_ASYNC");
    }
    let is_set = |&(level, name, off, _): &_| number(fd, level, name).is_some_and(|it| it != off);
    KERNEL_ONLY_OPTIONS.into_iter().find(is_set).map(|(.., name)| name)
}

pub(crate) fn is_blocking(fd: RawFd) -> bool {
    rustix::fs::fcntl_getfl(borrow(fd)).is_ok_and(|flags| !flags.contains(OFlags::NONBLOCK))
}

pub(crate) fn survives_exec(fd: RawFd) -> bool {
    rustix::io::fcntl_getfd(borrow(fd)).is_ok_and(|flags| flags.is_empty())
}

pub(crate) fn descriptor_table_size() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    status.lines().find_map(|line| line.strip_prefix("FDSize:"))?.trim().parse().ok()
}

/// What `poll` would say of everything.
pub(crate) fn events(fd: RawFd) -> PollFlags {
    let all = PollFlags::IN | PollFlags::PRI | PollFlags::OUT | PollFlags::RDHUP;
    let all = all | PollFlags::RDNORM | PollFlags::WRNORM;
    let mut polled = [PollFd::from_borrowed_fd(borrow(fd), all)];
    while rustix::event::poll(&mut polled, Some(&Timespec::default()))
        == Err(rustix::io::Errno::INTR)
    {}
    polled[0].revents()
}

pub(crate) fn unread(fd: RawFd) -> u64 {
    rustix::io::ioctl_fionread(borrow(fd)).unwrap_or(0)
}

fn unacknowledged(fd: RawFd) -> u64 {
    let mut count: c_int = 0;
    // SAFETY: this request writes an int.
    unsafe { ioctl::real(fd, libc::TIOCOUTQ, (&raw mut count).cast()) };
    count as u64
}

/// Of `struct tcp_info`, whose layout only ever grows.
#[derive(PartialEq)]
struct Progress {
    state: u8,
    acknowledged: u64,
    received: u64,
}

fn progress(fd: RawFd) -> Option<Progress> {
    let info = option::<136>(fd, IPPROTO_TCP, libc::TCP_INFO)?;
    let word = |offset: usize| info[offset..].first_chunk().copied().map(u64::from_ne_bytes);
    Some(Progress { state: info[0], acknowledged: word(120)?, received: word(128)? })
}

/// Whether neither end has closed or reset it.
pub(crate) fn is_established(fd: RawFd) -> bool {
    progress(fd).is_some_and(|it| it.state == ESTABLISHED)
}

/// A sum of the counters and a queue, if no packet has come between the looks at them.
fn at_one_moment(fd: RawFd, sum: impl FnOnce(&Progress) -> u64) -> Option<u64> {
    let before = progress(fd)?;
    let sum = sum(&before);
    (progress(fd)? == before).then_some(sum)
}

/// How many bytes anyone has read, and 1 more after the peer's FIN.
pub(crate) fn total_read(fd: RawFd) -> Option<u64> {
    at_one_moment(fd, |it| it.received.wrapping_sub(unread(fd)))
}

/// How many bytes anyone has written, and 1 more at the end that sent the first SYN.
pub(crate) fn total_written(fd: RawFd) -> Option<u64> {
    at_one_moment(fd, |it| it.acknowledged + unacknowledged(fd))
}

/// # Safety
/// The buffer is valid for writes.
pub(crate) unsafe fn receive(fd: RawFd, buffer: *mut [u8], flags: RecvFlags) -> Result<usize> {
    // SAFETY: the caller's promise.
    let buffer = unsafe { &mut *(buffer as *mut [std::mem::MaybeUninit<u8>]) };
    rustix::net::recv(borrow(fd), buffer, flags | RecvFlags::DONTWAIT).map(|(_, count)| count)
}

pub(crate) fn send(fd: RawFd, bytes: &[u8], flags: SendFlags) -> Result<usize> {
    rustix::net::send(borrow(fd), bytes, flags | SendFlags::DONTWAIT | SendFlags::NOSIGNAL)
}

/// Makes the last close a reset, even that of a process that is killed.
pub(crate) fn reset_on_close(fd: RawFd) {
    let _ = sockopt::set_socket_linger(borrow(fd), Some(Duration::ZERO));
}

/// Resets it now, for every process that has it. Each end's next call gives `ECONNRESET`.
pub(crate) fn reset(fd: RawFd) {
    if rustix::net::connect_unspec(borrow(fd)).is_err() {
        reset_on_close(fd);
    }
}
