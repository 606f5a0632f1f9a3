//! Reading and writing.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;

use libc::{iovec, mmsghdr, msghdr, off_t, sockaddr, socklen_t, timespec};
use rustix::fs::SeekFrom;
use rustix::io::{Errno, Result};
use rustix::net::{RecvFlags, SendFlags};

use super::options::release_socket;
use super::returned;
use crate::report::Reason;
use crate::table::{self, Entry};
use crate::tally::{Mode, purpose};
use crate::transfer::{Buffers, Call};
use crate::{kernel, leaving, meeting, sharing};

/// How much of a file is read at once.
const FILE_PIECE: usize = 128 << 10;
/// The most that the kernel moves in one call.
const LONGEST_CALL: usize = 0x7fff_f000;

interpose! {
    fn read(fd: c_int, buffer: *mut c_void, len: usize) -> isize =
        |real| read_into(fd, &[piece(buffer, len)], real);
    fn readv(fd: c_int, pieces: *const iovec, count: c_int) -> isize =
        |real| with_pieces(fd, (pieces, count as usize), real, |pieces| read_into(fd, pieces, real));
    fn recv(fd: c_int, buffer: *mut c_void, len: usize, flags: c_int) -> isize =
        |real| receive(fd, &[piece(buffer, len)], flags, real, || {});
    fn recvfrom(fd: c_int, buffer: *mut c_void, len: usize, flags: c_int, from: *mut sockaddr, from_len: *mut socklen_t) -> isize =
        |real| receive(fd, &[piece(buffer, len)], flags, real, || {
            if let Some(len) = from_len.as_mut().filter(|_| !from.is_null()) {
                *len = 0;
            }
        });
    fn recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize =
        |real| receive_message(fd, message, flags, real);
    fn recvmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int, timeout: *mut timespec) -> c_int =
        |real| {
            if !timeout.is_null() {
                release_socket(fd, "recvmmsg with a timeout");
            }
            if table::socket(fd).is_none() || !timeout.is_null() || messages.is_null() {
                return real();
            }
            let later = if flags & libc::MSG_WAITFORONE != 0 { libc::MSG_DONTWAIT } else { 0 };
            let flags = |index| flags & !libc::MSG_WAITFORONE | if index > 0 { later } else { 0 };
            each_message(messages, count, |index, it| recvmsg(fd, it, flags(index)), |_| false)
        };
    fn __read_chk(fd: c_int, buffer: *mut c_void, len: usize, size: usize) -> isize =
        |real| if len <= size { read(fd, buffer, len) } else { real() };
    fn __recv_chk(fd: c_int, buffer: *mut c_void, len: usize, size: usize, flags: c_int) -> isize =
        |real| if len <= size { recv(fd, buffer, len, flags) } else { real() };
    fn __recvfrom_chk(fd: c_int, buffer: *mut c_void, len: usize, size: usize, flags: c_int, from: *mut sockaddr, from_len: *mut socklen_t) -> isize =
        |real| if len <= size { recvfrom(fd, buffer, len, flags, from, from_len) } else { real() };

    fn write(fd: c_int, bytes: *const c_void, len: usize) -> isize =
        |real| send_from(fd, &[piece(bytes, len)], 0, real);
    fn writev(fd: c_int, pieces: *const iovec, count: c_int) -> isize =
        |real| with_pieces(fd, (pieces, count as usize), real, |pieces| {
            if pieces.iter().all(|it| it.iov_len == 0) { real() } else { send_from(fd, pieces, 0, real) }
        });
    fn send(fd: c_int, bytes: *const c_void, len: usize, flags: c_int) -> isize =
        |real| send_from(fd, &[piece(bytes, len)], flags, real);
    fn sendto(fd: c_int, bytes: *const c_void, len: usize, flags: c_int, to: *const sockaddr, to_len: socklen_t) -> isize =
        |real| send_from(fd, &[piece(bytes, len)], flags, real);
    fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize =
        |real| send_message(fd, message, flags, real);
    fn sendmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int = |real| {
        if messages.is_null() {
            return real();
        }
        if table::socket(fd).is_some() {
            return each_message(messages, count, |_, it| sendmsg(fd, it, flags), |it| is_short(it));
        }
        for index in 0..(count as usize).min(libc::UIO_MAXIOV as usize) {
            release_passed_descriptors(&(*messages.add(index)).msg_hdr);
        }
        real()
    };
    fn sendfile(fd: c_int, file: c_int, offset: *mut off_t, len: usize) -> isize =
        |real| send_file(fd, file, offset, len, real);
    fn sendfile64(fd: c_int, file: c_int, offset: *mut off_t, len: usize) -> isize =
        |real| send_file(fd, file, offset, len, real);
}

fn piece(start: *const c_void, len: usize) -> iovec {
    iovec { iov_base: start.cast_mut(), iov_len: len }
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Read,
    Peek,
    Write,
}

/// Gives a call to the kernel and counts it, or has the library serve it.
#[inline]
fn route(
    fd: c_int,
    kind: Kind,
    real: impl FnOnce() -> isize,
    serve: impl FnOnce(Call) -> Result<usize>,
) -> isize {
    let Some(key) = table::socket(fd) else { return real() };
    let tally = key.tally();
    let (purpose, total) = match kind {
        Kind::Write => (purpose::WRITING, &tally.written),
        Kind::Read | Kind::Peek => (purpose::READING, &tally.read),
    };
    loop {
        if tally.mode() == Mode::Kernel && tally.is_due_to_knock() {
            meeting::knock(key);
            if table::socket(fd).is_none() {
                return real();
            }
        }
        match tally.admit(purpose) {
            Ok(_pass) => {
                let count = real();
                if count > 0 && kind != Kind::Peek {
                    tally.count(total, count as u64);
                }
                return count;
            }
            Err(Mode::Unclaimed) => sharing::claim(Entry::Socket(key)),
            Err(_) => return returned(serve(Call { fd, key })),
        }
    }
}

/// Leaves an array that is no good to the kernel, which refuses it.
#[inline]
unsafe fn with_pieces(
    fd: c_int,
    (pieces, count): (*const iovec, usize),
    real: impl FnOnce() -> isize,
    action: impl FnOnce(&[iovec]) -> isize,
) -> isize {
    if table::socket(fd).is_none()
        || count > libc::UIO_MAXIOV as usize
        || pieces.is_null() && count > 0
    {
        return real();
    }
    // SAFETY: as for `readv`, there are that many.
    action(if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(pieces, count) } })
}

#[inline]
unsafe fn read_into(fd: c_int, pieces: &[iovec], real: impl FnOnce() -> isize) -> isize {
    // SAFETY: as for `readv`, the pieces are valid.
    route(fd, Kind::Read, real, |call| match unsafe { Buffers::new(pieces) }? {
        buffers if buffers.is_empty() => Ok(0),
        buffers => call.receive(buffers, RecvFlags::empty()),
    })
}

/// `clear_address` says that TCP names no sender.
#[inline]
unsafe fn receive(
    fd: c_int,
    pieces: &[iovec],
    flags: c_int,
    real: impl FnOnce() -> isize,
    clear_address: impl FnOnce(),
) -> isize {
    if flags & (libc::MSG_OOB | libc::MSG_ERRQUEUE) != 0 {
        return real();
    }
    let kind = if flags & libc::MSG_PEEK != 0 { Kind::Peek } else { Kind::Read };
    route(fd, kind, real, |call| {
        // SAFETY: as for `recvmsg`, the pieces are valid.
        let buffers = unsafe { Buffers::new(pieces) }?;
        call.receive(buffers, RecvFlags::from_bits_retain(flags as u32))
            .inspect(|_| clear_address())
    })
}

unsafe fn receive_message(
    fd: c_int,
    message: *mut msghdr,
    flags: c_int,
    real: impl Fn() -> isize,
) -> isize {
    if message.is_null() {
        return real();
    }
    // SAFETY: as for `recvmsg`, the message is valid.
    unsafe {
        let clear = || {
            let message = &mut *message;
            message.msg_namelen *= socklen_t::from(message.msg_name.is_null());
            (message.msg_controllen, message.msg_flags) = (0, flags & libc::MSG_CMSG_CLOEXEC);
        };
        let pieces = ((*message).msg_iov.cast_const(), (*message).msg_iovlen);
        with_pieces(fd, pieces, &real, |pieces| receive(fd, pieces, flags, &real, clear))
    }
}

#[inline]
unsafe fn send_from(
    fd: c_int,
    pieces: &[iovec],
    flags: c_int,
    real: impl FnOnce() -> isize,
) -> isize {
    if flags & libc::MSG_OOB != 0 {
        release_socket(fd, "MSG_OOB");
    }
    let flags = SendFlags::from_bits_retain(flags as u32);
    // SAFETY: as for `sendmsg`, the pieces are valid.
    route(fd, Kind::Write, real, |call| call.send(unsafe { Buffers::new(pieces) }?, flags))
}

unsafe fn send_message(
    fd: c_int,
    message: *const msghdr,
    flags: c_int,
    real: impl Fn() -> isize,
) -> isize {
    // SAFETY: as for `sendmsg`, the message is valid.
    unsafe {
        let Some(message) = message.as_ref() else { return real() };
        release_passed_descriptors(message);
        let pieces = (message.msg_iov.cast_const(), message.msg_iovlen);
        with_pieces(fd, pieces, &real, |pieces| send_from(fd, pieces, flags, &real))
    }
}

pub(super) unsafe fn release_passed_descriptors(message: &msghdr) {
    let end = (message.msg_control as usize).saturating_add(message.msg_controllen);
    // SAFETY: as for `sendmsg`, the control data is valid, and nothing is read past its end.
    unsafe {
        let mut next =
            if message.msg_control.is_null() { null_mut() } else { libc::CMSG_FIRSTHDR(message) };
        while !next.is_null() {
            let (header, data) = (next.read_unaligned(), libc::CMSG_DATA(next).cast::<c_int>());
            let data_end = (next as usize).saturating_add(header.cmsg_len).min(end);
            if (header.cmsg_level, header.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS) {
                for index in 0..data_end.saturating_sub(data as usize) / size_of::<c_int>() {
                    leaving::release(data.add(index).read_unaligned(), Reason::Uses("SCM_RIGHTS"));
                }
            }
            next = libc::CMSG_NXTHDR(message, next);
        }
    }
}

/// Whether a message has been sent only in part.
unsafe fn is_short(message: &mmsghdr) -> bool {
    let msghdr { msg_iov: pieces, msg_iovlen: count, .. } = message.msg_hdr;
    // SAFETY: as for `sendmsg`, there are that many.
    let total: usize = (0..count).map(|index| unsafe { (*pieces.add(index)).iov_len }).sum();
    (message.msg_len as usize) < total
}

/// Stops at a failure, and after a message that `is_last`.
unsafe fn each_message(
    messages: *mut mmsghdr,
    count: c_uint,
    call: impl Fn(usize, *mut msghdr) -> isize,
    is_last: impl Fn(&mmsghdr) -> bool,
) -> c_int {
    let count = (count as usize).min(libc::UIO_MAXIOV as usize);
    for index in 0..count {
        // SAFETY: as for `sendmmsg`, there are that many.
        let message = unsafe { &mut *messages.add(index) };
        match call(index, &mut message.msg_hdr) {
            ..0 if index == 0 => return -1,
            ..0 => return index as c_int,
            len => message.msg_len = len as c_uint,
        }
        if is_last(message) {
            return index as c_int + 1;
        }
    }
    count as c_int
}

unsafe fn send_file(
    fd: c_int,
    file: c_int,
    offset: *mut off_t,
    len: usize,
    real: impl FnOnce() -> isize,
) -> isize {
    release_socket(file, "sendfile from it");
    let is_served = table::socket(fd).is_some_and(|key| key.tally().mode() == Mode::Library);
    let position = || rustix::fs::seek(kernel::borrow(file), SeekFrom::Current(0));
    if is_served && file >= 0 && position() == Err(Errno::SPIPE) {
        release_socket(fd, "sendfile from a pipe");
    }
    route(fd, Kind::Write, real, |call| {
        if file < 0 {
            return Err(Errno::BADF);
        }
        // SAFETY: as for `sendfile`, it is null or valid.
        let offset = unsafe { offset.as_mut() };
        let start = offset
            .as_ref()
            .map_or_else(position, |it| u64::try_from(**it).or(Err(Errno::INVAL)))?;
        let done = copy_file(call, file, start, len.min(LONGEST_CALL))?;
        match offset {
            Some(offset) => *offset += done as off_t,
            None => {
                _ = rustix::fs::seek(kernel::borrow(file), SeekFrom::Start(start + done as u64))
            }
        }
        Ok(done)
    })
}

/// Reads without the lock, because a disk may be slow.
fn copy_file(call: Call, file: c_int, start: u64, len: usize) -> Result<usize> {
    let (mut bytes, mut done) = (Vec::<u8>::new(), 0);
    bytes.try_reserve(len.min(FILE_PIECE)).or(Err(Errno::NOMEM))?;
    while done < len {
        let space = &mut bytes.spare_capacity_mut()[..FILE_PIECE.min(len - done)];
        let step = rustix::io::pread(kernel::borrow(file), space, start + done as u64).and_then(
            |(read, _)| {
                let pieces = [piece(read.as_ptr().cast(), read.len())];
                // SAFETY: the piece is the bytes that have just been read.
                let buffers = unsafe { Buffers::new(&pieces) }?;
                let flags = if done > 0 { SendFlags::NOSIGNAL } else { SendFlags::empty() };
                Ok((if read.is_empty() { 0 } else { call.send(buffers, flags)? }, read.len()))
            },
        );
        match step {
            Ok((sent, read)) if sent < read || sent == 0 => return Ok(done + sent),
            Ok((sent, _)) => done += sent,
            Err(errno) if done == 0 => return Err(errno),
            Err(errno) => {
                call.keep_error(errno);
                break;
            }
        }
    }
    Ok(done)
}
