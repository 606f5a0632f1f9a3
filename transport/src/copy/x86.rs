//! Long copies to and from memory that another core has in its cache. The C library is tuned for
//! other copies, and what is best for these depends on the maker.

use std::arch::x86_64::{__cpuid, _mm256_loadu_si256, _mm256_storeu_si256};
use std::sync::LazyLock;

/// Below this, the C library's loop is as fast as anything.
pub(super) const SHORTEST: usize = 2 << 10;
const SHORTEST_BY_STRING: usize = 4 << 10;
const LONGEST_BY_VECTORS: usize = 64 << 10;

#[derive(Clone, Copy)]
enum Method {
    /// On Intel's cores, `rep movsb` takes half as long again as a loop.
    Vectors,
    /// On AMD's, a loop first fetches each line that it overwrites. From another die, that takes
    /// three times as long as `rep movsb`, which does not.
    String,
    Library,
}

static METHOD: LazyLock<Method> = LazyLock::new(|| match &__cpuid(0).ebx.to_le_bytes() {
    b"Genu" if is_x86_feature_detected!("avx") => Method::Vectors,
    b"Auth" if is_x86_feature_detected!("ermsb") => Method::String,
    _ => Method::Library,
});

/// # Safety
/// As for [`bytes`](super::bytes), with at least [`SHORTEST`] of them.
pub(super) unsafe fn long(source: *const u8, target: *mut u8, len: usize) {
    // SAFETY: the caller's promise, and the CPU has been asked.
    unsafe {
        match *METHOD {
            Method::Vectors if len <= LONGEST_BY_VECTORS => by_vectors(source, target, len),
            Method::String if len >= SHORTEST_BY_STRING => by_string(source, target, len),
            _ => target.copy_from_nonoverlapping(source, len),
        }
    }
}

unsafe fn by_string(source: *const u8, target: *mut u8, len: usize) {
    // SAFETY: it moves just those bytes, and the ABI has the direction flag clear.
    unsafe {
        std::arch::asm!(
            "rep movsb",
            inout("rsi") source => _,
            inout("rdi") target => _,
            inout("rcx") len => _,
            options(nostack, preserves_flags),
        );
    }
}

#[target_feature(enable = "avx")]
unsafe fn by_vectors(source: *const u8, target: *mut u8, len: usize) {
    // SAFETY: each line that is asked for lies within `len`.
    let copy_line = |offset: usize| unsafe {
        let (source, target) = (source.add(offset), target.add(offset));
        let halves = [_mm256_loadu_si256(source.cast()), _mm256_loadu_si256(source.add(32).cast())];
        _mm256_storeu_si256(target.cast(), halves[0]);
        _mm256_storeu_si256(target.add(32).cast(), halves[1]);
    };
    copy_line(0);
    // All but the first and the last fill one line of the target.
    let mut offset = 64 - target.addr() % 64;
    while offset < len - 64 {
        copy_line(offset);
        offset += 64;
    }
    copy_line(len - 64);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_method_copies_exactly_whoever_made_this_cpu() {
        let source = Vec::from_iter((0..9000).map(|index| (index % 250 + 1) as u8));
        let mut methods: Vec<unsafe fn(*const u8, *mut u8, usize)> = vec![by_string];
        methods.extend(is_x86_feature_detected!("avx").then_some(by_vectors as unsafe fn(_, _, _)));
        for (copy, len) in
            methods.iter().flat_map(|copy| (SHORTEST..SHORTEST + 130).map(move |len| (copy, len)))
        {
            let (skip, mut target) = (len % 67, vec![0; len + 70]);
            // SAFETY: both hold `len` bytes from there, and the CPU has been asked.
            unsafe { copy(source[1..].as_ptr(), target[skip..].as_mut_ptr(), len) };
            assert_eq!(target, [&vec![0; skip], &source[1..=len], &vec![0; 70 - skip]].concat());
        }
    }
}
