//! A pair of fences that puts the whole cost on the rare side.
//!
//! A thread that stores, calls [`light`] and loads is ordered against one that stores, calls
//! [`heavy`] and loads, just as if both had used a sequentially consistent fence. The kernel
//! makes that so by interrupting the cores that run registered processes (`membarrier(2)`).

use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;

use rustix::thread::{MembarrierCommand, membarrier};

/// Registers this process, and says whether the pair works in it. Where it does not, as under
/// some system-call filters, both sides must use ordinary fences.
pub fn available() -> bool {
    static AVAILABLE: OnceLock<bool> = OnceLock::new();
    let register = || membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok();
    cfg!(miri) || *AVAILABLE.get_or_init(register)
}

/// The frequent side. It costs no instruction.
#[inline(always)]
pub fn light() {
    #[cfg(not(loom))]
    std::sync::atomic::compiler_fence(SeqCst);
    // Loom and Miri check the protocols against what the kernel promises of the pair.
    #[cfg(loom)]
    loom::sync::atomic::fence(SeqCst);
    #[cfg(miri)]
    std::sync::atomic::fence(SeqCst);
}

/// The rare side. It costs microseconds, and returns false if the kernel refused.
#[must_use]
pub fn heavy() -> bool {
    light();
    cfg!(any(loom, miri)) || membarrier(MembarrierCommand::GlobalExpedited).is_ok()
}
