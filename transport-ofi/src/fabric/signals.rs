//! Keeps libfabric from taking over the program's signals.
//!
//! The PSM libraries install handlers when they are loaded, and the `shm` provider when its first
//! endpoint opens. Python, the JVM and Rust's own stack guard all depend on theirs.

use std::sync::{Mutex, PoisonError};

use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGINT, SIGSEGV, SIGTERM, c_int, sigaction};

const TAKEN: [c_int; 7] = [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGINT, SIGSEGV, SIGTERM];

/// Runs `action`, and then puts back the handlers that it changed. Calls must not nest.
pub(super) fn preserved<T>(action: impl FnOnce() -> T) -> T {
    // Otherwise one thread could save the handlers that another is about to remove.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let saved = TAKEN.map(current);
    let result = action();
    for (signal, before) in TAKEN.into_iter().zip(saved) {
        if current(signal).sa_sigaction != before.sa_sigaction {
            // SAFETY: this is the action that the program itself had installed.
            unsafe { sigaction(signal, &before, std::ptr::null_mut()) };
        }
    }
    result
}

fn current(signal: c_int) -> sigaction {
    // SAFETY: zeros are a valid `sigaction`, and the call only fills it in.
    unsafe {
        let mut action = std::mem::zeroed();
        sigaction(signal, std::ptr::null(), &mut action);
        action
    }
}
