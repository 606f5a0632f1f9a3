//! Hints that bring a cache line to this core before it is needed.

macro_rules! prefetch {
    ($address:expr, x86_64: $x86:literal, aarch64: $arm:literal) => {
        #[cfg(all(target_arch = "x86_64", not(miri)))]
        // SAFETY: a prefetch never faults and changes nothing.
        unsafe {
            std::arch::asm!($x86, in(reg) $address, options(nostack, readonly, preserves_flags));
        }
        #[cfg(all(target_arch = "aarch64", not(miri)))]
        // SAFETY: as above.
        unsafe {
            std::arch::asm!($arm, in(reg) $address, options(nostack, readonly, preserves_flags));
        }
        let _ = $address;
    };
}

#[inline(always)]
pub(crate) fn to_read<T>(line: *const T) {
    prefetch!(line, x86_64: "prefetcht0 [{}]", aarch64: "prfm pldl1keep, [{}]");
}

#[inline(always)]
pub(crate) fn to_write<T>(line: *const T) {
    prefetch!(line, x86_64: "prefetchw [{}]", aarch64: "prfm pstl1keep, [{}]");
}
