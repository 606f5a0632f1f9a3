//! The ways to read an input: as a list of choices, or from a socket.

use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

/// The rest of an input. After its end, every number is zero.
pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    /// The next `len` bytes, or all that are left.
    pub fn bytes(&mut self, len: usize) -> &'a [u8] {
        let bytes;
        (bytes, self.0) = self.0.split_at(len.min(self.0.len()));
        bytes
    }

    /// The next `N` bytes.
    pub fn array<const N: usize>(&mut self) -> [u8; N] {
        let (mut array, bytes) = ([0; N], self.bytes(N));
        array[..bytes.len()].copy_from_slice(bytes);
        array
    }

    /// The next byte.
    pub fn byte(&mut self) -> u8 {
        self.array::<1>()[0]
    }

    /// The next eight bytes, as a little-endian number.
    pub fn u64(&mut self) -> u64 {
        u64::from_le_bytes(self.array())
    }

    /// The bits of the next byte, from the lowest.
    pub fn flags<const N: usize>(&mut self) -> [bool; N] {
        let byte = self.byte();
        std::array::from_fn(|bit| byte >> bit & 1 == 1)
    }

    /// The place in a list of `len` that the next byte names. An empty list has none.
    pub fn index(&mut self, len: usize) -> Option<usize> {
        usize::from(self.byte()).checked_rem(len)
    }

    /// The one that the next byte names.
    pub fn choice<T: Copy, const N: usize>(&mut self, choices: [T; N]) -> T {
        choices[usize::from(self.byte()) % N]
    }
}

/// A socket that gives these bytes, and then ends. What is sent on it waits at the second.
///
/// # Panics
/// If the system gives none.
pub fn socket_with(bytes: &[u8]) -> (UnixStream, UnixStream) {
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    theirs.write_all(bytes).and_then(|()| theirs.shutdown(Shutdown::Write)).unwrap();
    (ours, theirs)
}
