//! Options and questions. The kernel's socket answers nearly all of them.

use std::ffi::{c_int, c_ulong, c_void};

use libc::socklen_t;

use super::with_world;
use crate::report::Reason;
use crate::table::{self, Entry};
use crate::tally::Mode;
use crate::transfer::Call;
use crate::{kernel, leaving, sharing};

/// The level of `getsockopt` that gives the bytes that the fast path has sent and received.
const SOL_WEFTLINK: c_int = 0x574c;
const FAST_BYTES: c_int = 1;

interpose! {
    fn getsockopt(fd: c_int, level: c_int, name: c_int, value: *mut c_void, len: *mut socklen_t) -> c_int =
        |real| match (level, name) {
            (SOL_WEFTLINK, FAST_BYTES) => fast_bytes(fd, value, len).unwrap_or_else(real),
            _ => real(),
        };
    fn setsockopt(fd: c_int, level: c_int, name: c_int, value: *const c_void, len: socklen_t) -> c_int =
        |real| {
            let number = (!value.is_null() && len >= 4).then(|| value.cast::<c_int>().read_unaligned());
            prepare_for_option(fd, (level, name), number);
            real()
        };
    fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int = |real| {
        match request as u32 as c_ulong {
            libc::FIONREAD if !argument.is_null() => match unread(fd) {
                Some(count) => (argument.cast::<c_int>().write_unaligned(count), 0).1,
                None => real(),
            },
            libc::FIOASYNC => (release_socket(fd, "O_ASYNC"), real()).1,
            _ => real(),
        }
    };
}

pub(super) fn release_socket(fd: c_int, used: &'static str) {
    if table::socket(fd).is_some() {
        leaving::release(fd, Reason::Uses(used));
    }
}

fn prepare_for_option(fd: c_int, option: (c_int, c_int), value: Option<c_int>) {
    for (level, name, off, known_as) in kernel::KERNEL_ONLY_OPTIONS {
        if (level, name) == option && value != Some(off) {
            release_socket(fd, known_as);
        }
    }
}

fn unread(fd: c_int) -> Option<c_int> {
    let key = table::socket(fd)?;
    if key.tally().mode() == Mode::Unclaimed {
        sharing::claim(Entry::Socket(key));
    }
    let ask = || with_world(|world| (world.unread(Call { fd, key }), world.attend()).0);
    (key.tally().mode() == Mode::Library).then(ask).map(|it| it.try_into().unwrap_or(c_int::MAX))
}

unsafe fn fast_bytes(fd: c_int, value: *mut c_void, len: *mut socklen_t) -> Option<c_int> {
    let key = table::socket(fd)?;
    let counts: [u64; 2] = with_world(|world| match world.channel(key) {
        Some((channel, fabric)) => Some([fabric.mux[channel.id].sent, channel.received]),
        None => world.sockets.get(key).map(|it| [it.carried.sent, it.carried.received]),
    })?;
    // SAFETY: as for `getsockopt`, `value` has room for `len` bytes.
    unsafe {
        let len = len
            .as_mut()
            .filter(|len| !value.is_null() && **len as usize >= size_of_val(&counts))?;
        value.cast::<[u64; 2]>().write_unaligned(counts);
        *len = size_of_val(&counts) as socklen_t;
    }
    Some(0)
}
