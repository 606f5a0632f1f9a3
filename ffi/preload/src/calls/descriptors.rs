//! Making, duplicating, shutting down and closing sockets.

use std::ffi::{c_int, c_uint};
use std::net::SocketAddr;

use libc::{sockaddr, socklen_t};
use rustix::io::Errno;
use rustix::net::{Shutdown, SocketAddrAny};

use super::options::release_socket;
use super::{returned, with_world};
use crate::inside::{self, Inside};
use crate::report::{self, Reason};
use crate::table::{self, Entry};
use crate::tally::Mode;
use crate::{kernel, leaving, own, sharing};

interpose! {
    fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int = |real| {
        let is_tcp = [libc::AF_INET, libc::AF_INET6].contains(&family)
            && kind & !(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) == libc::SOCK_STREAM
            && [0, libc::IPPROTO_TCP].contains(&protocol);
        if is_tcp { track(real(), true) } else { real() }
    };
    fn accept(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int =
        |real| track(real(), false);
    fn accept4(fd: c_int, address: *mut sockaddr, len: *mut socklen_t, flags: c_int) -> c_int =
        |real| track(real(), false);
    fn listen(fd: c_int, backlog: c_int) -> c_int = |real| {
        let status = real();
        if status == 0 {
            forget(fd);
        }
        status
    };
    fn connect(fd: c_int, address: *const sockaddr, len: socklen_t) -> c_int =
        |real| connect_socket(fd, address, len, real);
    fn shutdown(fd: c_int, how: c_int) -> c_int = |real| shut_down(fd, how, real);

    fn close(fd: c_int) -> c_int = |real| {
        if is_ours(fd) {
            return returned(Err(Errno::BADF)) as c_int;
        }
        forget(fd);
        real()
    };
    fn close_range(first: c_uint, last: c_uint, flags: c_int) -> c_int = |real| {
        if flags != 0 || first > last || !sharing::is_own_process() {
            return real();
        }
        around_ours(first, last, |first, last| close_range::real(first, last, 0))
    };
    fn closefrom(first: c_int) -> c_int = |real| {
        if !sharing::is_own_process() {
            return real();
        }
        around_ours(first.max(0) as c_uint, c_uint::MAX, |first, last| match last {
            c_uint::MAX => (closefrom::real(first as c_int), 0).1,
            _ => (first..=last).fold(0, |_, fd| close::real(fd as c_int)),
        })
    };

    fn dup(old: c_int) -> c_int = |real| alias(old, real());
    fn dup2(old: c_int, new: c_int) -> c_int = |real| duplicate_onto(old, new, real);
    fn dup3(old: c_int, new: c_int, flags: c_int) -> c_int =
        |real| if flags & !libc::O_CLOEXEC == 0 { duplicate_onto(old, new, real) } else { real() };
    fn fcntl(fd: c_int, command: c_int, argument: usize) -> c_int =
        |real| control(fd, command, argument, real);
    fn fcntl64(fd: c_int, command: c_int, argument: usize) -> c_int =
        |real| control(fd, command, argument, real);
}

fn track(fd: c_int, is_caller: bool) -> c_int {
    if let Some(config) = crate::config().filter(|_| fd >= 0 && sharing::is_own_process()) {
        with_world(|world| world.track_socket(config, fd, is_caller));
    }
    fd
}

pub(super) fn forget(fd: c_int) {
    if table::get(fd).is_some() && sharing::is_own_process() {
        with_world(|world| world.forget(fd));
    }
}

fn is_ours(fd: c_int) -> bool {
    let could_be = own::may_exist() && table::get(fd).is_none_or(|entry| entry == Entry::Own);
    could_be && (Inside::enter(), own::is_own(fd)).1
}

/// Forgets a range of descriptors, and has `close` close all that are not the library's.
pub(super) fn around_ours(
    mut first: c_uint,
    last: c_uint,
    close: impl Fn(c_uint, c_uint) -> c_int,
) -> c_int {
    let number = |fd: c_uint| fd.try_into().unwrap_or(c_int::MAX);
    let range = number(first)..=number(last);
    let (status, errno) = with_world(|world| {
        table::within(range.clone()).for_each(|(fd, _)| world.forget(fd));
        let mut status = 0;
        for ours in own::all().into_iter().filter(|fd| range.contains(fd)).map(|fd| fd as c_uint) {
            status |= if first < ours { close(first, ours - 1) } else { 0 };
            first = ours + 1;
        }
        (status | if first <= last { close(first, last) } else { 0 }, inside::errno())
    });
    inside::set_errno(errno);
    status
}

fn alias(old: c_int, new: c_int) -> c_int {
    if new >= 0
        && (table::get(old).is_some() || table::get(new).is_some())
        && sharing::is_own_process()
    {
        with_world(|world| world.alias(old, new));
        if new <= libc::STDERR_FILENO {
            leaving::release(old, Reason::Uses("it as a standard stream"));
        } else if !table::has_place_for(new) {
            leaving::release(old, Reason::Uses("a descriptor above a million"));
        }
    }
    new
}

pub(super) fn duplicate_onto(old: c_int, new: c_int, real: impl FnOnce() -> c_int) -> c_int {
    let is_open = || old >= 0 && rustix::io::fcntl_getfd(kernel::borrow(old)).is_ok();
    if old == new || !is_open() {
        return real();
    }
    if is_ours(new) && sharing::is_own_process() {
        leaving::close_fabric(&Inside::enter());
        if is_ours(new) {
            return returned(Err(Errno::BUSY)) as c_int;
        }
    }
    forget(new);
    alias(old, real())
}

pub(super) fn control(
    fd: c_int,
    command: c_int,
    argument: usize,
    real: impl FnOnce() -> c_int,
) -> c_int {
    match command {
        libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => return alias(fd, real()),
        libc::F_SETFL if argument as c_int & libc::O_ASYNC != 0 => release_socket(fd, "O_ASYNC"),
        _ => {}
    }
    real()
}

unsafe fn connect_socket(
    fd: c_int,
    address: *const sockaddr,
    len: socklen_t,
    real: impl FnOnce() -> c_int,
) -> c_int {
    let Some(key) = table::socket(fd).filter(|_| !address.is_null() && len >= 2) else {
        return real();
    };
    // SAFETY: as for `connect`, the address has `len` bytes.
    if unsafe { (&raw const (*address).sa_family).read_unaligned() }
        == libc::AF_UNSPEC as libc::sa_family_t
    {
        release_socket(fd, "connect to end it");
    }
    let status = real();
    if report::is_on() && (status == 0 || inside::errno() == libc::EINPROGRESS) {
        // SAFETY: the same, and the kernel has accepted it.
        let peer = unsafe { SocketAddrAny::read(address.cast(), len) };
        let peer = SocketAddr::try_from(peer).ok().map(kernel::canonical);
        let ends = kernel::local_address(fd).zip(peer).map(Into::into);
        with_world(|world| world.sockets.get_mut(key).map(|socket| socket.ends = ends));
    }
    status
}

fn shut_down(fd: c_int, how: c_int, real: impl FnOnce() -> c_int) -> c_int {
    let (Some(key), how) = (
        table::socket(fd),
        match how {
            libc::SHUT_RD => Shutdown::Read,
            libc::SHUT_WR => Shutdown::Write,
            libc::SHUT_RDWR => Shutdown::Both,
            _ => return real(),
        },
    ) else {
        return real();
    };
    if key.tally().mode() == Mode::Unclaimed {
        sharing::claim(Entry::Socket(key));
    }
    let outcome = with_world(|world| {
        if key.tally().mode() != Mode::Library {
            let reason = world.sockets.get(key)?.reason.clone();
            world.start_leaving(key, reason);
        }
        world.channel(key)?;
        world.catch_up();
        let outcome = world.channel(key).map(|(channel, fabric)| channel.shutdown(fabric, how));
        world.advance(key);
        world.attend();
        outcome
    });
    outcome.map_or_else(real, |outcome| returned(outcome.map(|()| 0)) as c_int)
}
