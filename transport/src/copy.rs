//! The copies that every message takes.

#[cfg(all(target_arch = "x86_64", not(miri)))]
mod x86;

/// Copies `len` bytes, without the call to `memcpy` where that would cost more than the copy.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline(always)]
pub unsafe fn bytes(source: *const u8, target: *mut u8, len: usize) {
    /// Copies `N..=2 * N` bytes as two pieces that may overlap.
    #[inline(always)]
    unsafe fn ends<const N: usize>(source: *const u8, target: *mut u8, len: usize) {
        // SAFETY: both pieces lie within `len`.
        unsafe {
            target.copy_from_nonoverlapping(source, N);
            target.add(len - N).copy_from_nonoverlapping(source.add(len - N), N);
        }
    }
    // SAFETY: the caller's promise, and each arm's length suits its `N`.
    unsafe {
        match len {
            0 => {}
            4..8 => ends::<4>(source, target, len),
            8..=16 => ends::<8>(source, target, len),
            17..=32 => ends::<16>(source, target, len),
            #[cfg(all(target_arch = "x86_64", not(miri)))]
            x86::SHORTEST.. => x86::long(source, target, len),
            _ => target.copy_from_nonoverlapping(source, len),
        }
    }
}

/// The same for ranges that may overlap.
///
/// # Safety
/// As for [`std::ptr::copy`].
#[inline(always)]
pub unsafe fn overlapping(source: *const u8, target: *mut u8, len: usize) {
    let are_apart = source.addr().abs_diff(target.addr()) >= len;
    // SAFETY: the caller's promise, and only ranges that are apart are taken to be.
    unsafe { if are_apart { bytes(source, target, len) } else { target.copy_from(source, len) } }
}

/// A header as three 64-bit words and one of 32 bits.
///
/// A load that spans several recent stores cannot be forwarded from them. It waits until they have
/// reached the cache, and so for every earlier store, which may be on its way to another core. So
/// whoever writes a header and whoever copies it both go by these words.
pub type HeaderWords = ([u64; 3], u32);

#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Unaligned<T>(T);

/// Loads each word by itself.
#[inline(always)]
pub fn header_words(header: &crate::Header) -> HeaderWords {
    let start = header.as_ptr();
    // SAFETY: the words fill the header's 28 bytes, and need no alignment. Volatile loads are not
    // merged into wider ones.
    unsafe {
        let word = |offset| start.add(offset).cast::<Unaligned<u64>>().read_volatile().0;
        ([word(0), word(8), word(16)], start.add(24).cast::<Unaligned<u32>>().read_volatile().0)
    }
}

/// Stores whole words.
#[inline(always)]
pub fn set_header_words(header: &mut crate::Header, (words, last): HeaderWords) {
    for (index, word) in words.into_iter().enumerate() {
        header[8 * index..][..8].copy_from_slice(&word.to_ne_bytes());
    }
    header[24..].copy_from_slice(&last.to_ne_bytes());
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_length_is_copied_exactly() {
        let source: Vec<u8> = (0..9000).map(|index| (index % 250 + 1) as u8).collect();
        for len in (0..200).chain([1023, 1024, 2047, 2048, 4097, 8999]) {
            let mut target = vec![0; len + 2];
            // SAFETY: both hold `len` bytes from there.
            unsafe { super::bytes(source[1..].as_ptr(), target[1..].as_mut_ptr(), len) };
            assert_eq!(target, [&[0], &source[1..=len], &[0]].concat());
        }
    }
}
