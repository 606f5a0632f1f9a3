//! Asks for cache lines before they are needed. Rows lie apart and span pages, so the CPU's own
//! prefetcher loses them often, and a store that misses holds up all those behind it.

pub(super) const LINE: usize = 64;
const DISTANCE: usize = 8 * LINE;

/// Fetches what lies some way after these bytes, to be written or only read.
#[inline(always)]
pub(super) fn fetch<const TO_WRITE: bool>(start: *const u8, bytes: usize) {
    for line in 0..bytes / LINE {
        hint::<TO_WRITE>(start.wrapping_add(DISTANCE + line * LINE));
    }
}

#[inline(always)]
fn hint<const TO_WRITE: bool>(_line: *const u8) {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    macro_rules! issue {
        ($instruction:literal) => {
            // SAFETY: a prefetch of any address changes nothing, and never faults.
            unsafe { std::arch::asm!($instruction, in(reg) _line, options(nostack, readonly, preserves_flags)) }
        };
    }
    #[cfg(target_arch = "x86_64")]
    if TO_WRITE {
        issue!("prefetchw [{}]")
    } else {
        issue!("prefetcht0 [{}]")
    }
    #[cfg(target_arch = "aarch64")]
    if TO_WRITE { issue!("prfm pstl1keep, [{}]") } else { issue!("prfm pldl1keep, [{}]") }
}
