//! Standing in front of the program's signal handlers, to hold them back while a thread is inside.

use std::ffi::{c_int, c_long, c_void};
use std::ptr::{null, null_mut};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use libc::{SA_SIGINFO, SIG_DFL, SIG_ERR, SIG_IGN, sighandler_t, siginfo_t};

use crate::inside::{self, Inside};
use crate::real::sigaction::real as real_sigaction;

type Handler = unsafe extern "C-unwind" fn(c_int, *mut siginfo_t, *mut c_void);

/// These come from the instruction that is running, and so cannot wait.
const FAULTS: [c_int; 7] = [
    libc::SIGABRT,
    libc::SIGBUS,
    libc::SIGFPE,
    libc::SIGILL,
    libc::SIGSEGV,
    libc::SIGSYS,
    libc::SIGTRAP,
];

/// By signal: the program's handler, and whether it has asked for `SA_SIGINFO`.
static HANDLERS: [(AtomicUsize, AtomicBool); 65] =
    [const { (AtomicUsize::new(0), AtomicBool::new(false)) }; _];

fn gate_address() -> sighandler_t {
    gate as Handler as sighandler_t
}

fn installed(signal: c_int) -> libc::sigaction {
    // SAFETY: zeros are a valid action, which the call only fills in.
    unsafe {
        let mut action = std::mem::zeroed();
        real_sigaction(signal, null(), &mut action);
        action
    }
}

unsafe extern "C-unwind" fn gate(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    if inside::is_inside() {
        // SAFETY: the kernel has passed them, because the gate is installed with `SA_SIGINFO`.
        return unsafe { postpone(signal, info, &mut *context.cast()) };
    }
    let address = HANDLERS[signal as usize].0.load(Relaxed);
    // SAFETY: it is the program's handler. One that takes one argument ignores the other registers.
    unsafe { std::mem::transmute::<usize, Handler>(address)(signal, info, context) }
}

/// Leaves a signal blocked and pending, so that the kernel delivers it again as the program asked.
unsafe fn postpone(signal: c_int, info: *mut siginfo_t, context: &mut libc::ucontext_t) {
    let errno = inside::errno();
    let mut action = installed(signal);
    // SAFETY: each pointer is to a local, or is the kernel's.
    unsafe {
        if action.sa_flags & libc::SA_RESETHAND != 0 && action.sa_sigaction == SIG_DFL {
            action.sa_sigaction = gate_address();
            real_sigaction(signal, &action, null_mut());
        }
        let mut only = std::mem::zeroed();
        libc::sigaddset(&mut only, signal);
        libc::pthread_sigmask(libc::SIG_BLOCK, &only, null_mut());
        inside::defer(signal, libc::sigismember(&context.uc_sigmask, signal) == 1);
        libc::sigaddset(&mut context.uc_sigmask, signal);
        let [process, thread, signal] = [libc::getpid(), libc::gettid(), signal].map(c_long::from);
        libc::syscall(libc::SYS_rt_tgsigqueueinfo, process, thread, signal, info);
    }
    inside::set_errno(errno);
}

/// `sigaction`, with the gate in the place of the handler.
///
/// # Safety
/// As for `sigaction`.
pub(crate) unsafe fn install(
    signal: c_int,
    new: *const libc::sigaction,
    old: *mut libc::sigaction,
) -> c_int {
    let slot = HANDLERS.get(signal as usize).filter(|_| !FAULTS.contains(&signal));
    // SAFETY: the caller's promise.
    unsafe {
        let Some((handler, takes_info)) = slot else { return real_sigaction(signal, new, old) };
        let before = (handler.load(Relaxed), takes_info.load(Relaxed));
        let mut new = new.as_ref().copied();
        if let Some(new) = &mut new
            && ![SIG_DFL, SIG_IGN, gate_address()].contains(&new.sa_sigaction)
        {
            handler.store(new.sa_sigaction, Relaxed);
            takes_info.store(new.sa_flags & SA_SIGINFO != 0, Relaxed);
            (new.sa_sigaction, new.sa_flags) = (gate_address(), new.sa_flags | SA_SIGINFO);
        }
        let status = real_sigaction(signal, new.as_ref().map_or(null(), |new| new), old);
        if let Some(old) =
            old.as_mut().filter(|it| status == 0 && it.sa_sigaction == gate_address())
        {
            old.sa_sigaction = before.0;
            old.sa_flags &= if before.1 { !0 } else { !SA_SIGINFO };
        }
        status
    }
}

/// Follows `signal` or one of its kin, which has given `old`. Returns what the program should get.
pub(crate) fn regain(signal: c_int, old: sighandler_t) -> sighandler_t {
    let Some((handler, _)) = HANDLERS.get(signal as usize).filter(|_| old != SIG_ERR) else {
        return old;
    };
    let old = if old == gate_address() { handler.load(Relaxed) } else { old };
    // SAFETY: the action is the one that is installed.
    unsafe { install(signal, &installed(signal), null_mut()) };
    old
}

/// Whether a call that the waiting signals have interrupted starts again after their handlers.
pub(crate) fn restart_calls(inside: &Inside) -> bool {
    inside.deferred_signals().all(|signal| installed(signal).sa_flags & libc::SA_RESTART != 0)
}
