//! The functions by which a descriptor gets out of the library's sight.
//!
//! Each needs something done first, and is then the C library's alone. Some take any number of
//! arguments, and `vfork` returns twice, so the library jumps to them and leaves no frame behind.

use std::ffi::{c_int, c_long, c_uint};

use super::descriptors::{self, forget};
use super::options::release_socket;
use super::{io, with_world};
use crate::leaving::{self, survives_exec};
use crate::report::Reason;
use crate::{inside, table};

/// Saves the registers that may hold arguments, calls `$prepare`, and jumps to what that returns.
#[cfg(target_arch = "x86_64")]
macro_rules! detour {
    ($prepare:path) => {
        std::arch::naked_asm!(
            ".irp register, rdi, rsi, rdx, rcx, r8, r9, rax", "push \\register", ".endr",
            "sub rsp, 128",
            ".irp n, 0, 1, 2, 3, 4, 5, 6, 7", "movups [rsp + 16 * \\n], xmm\\n", ".endr",
            "call {}",
            "mov r11, rax",
            ".irp n, 0, 1, 2, 3, 4, 5, 6, 7", "movups xmm\\n, [rsp + 16 * \\n]", ".endr",
            "add rsp, 128",
            ".irp register, rax, r9, r8, rcx, rdx, rsi, rdi", "pop \\register", ".endr",
            "jmp r11",
            sym $prepare,
        )
    };
}

#[cfg(target_arch = "aarch64")]
macro_rules! detour {
    ($prepare:path) => {
        std::arch::naked_asm!(
            "sub sp, sp, 208",
            ".irp n, 0, 1, 2, 3, 4, 5, 6, 7", "str q\\n, [sp, 16 * \\n]", "str x\\n, [sp, 128 + 8 * \\n]", ".endr",
            "stp x8, x30, [sp, 192]",
            "bl {}",
            "mov x16, x0",
            "ldp x8, x30, [sp, 192]",
            ".irp n, 0, 1, 2, 3, 4, 5, 6, 7", "ldr q\\n, [sp, 16 * \\n]", "ldr x\\n, [sp, 128 + 8 * \\n]", ".endr",
            "add sp, sp, 208",
            "br x16",
            sym $prepare,
        )
    };
}

/// Defines C functions that run a closure on their first four arguments, and then go on to the C
/// library's function, or to the one that the closure returns.
macro_rules! precede {
    ($($($name:ident),+ => $action:expr;)*) => {$($(
        #[allow(non_snake_case)]
        mod $name {
            #[allow(unused_imports)]
            use super::*;

            next_definition!($name);

            pub(super) extern "C" fn prepare(a: usize, b: usize, c: usize, d: usize) -> usize {
                let action: fn([usize; 4]) -> _ = $action;
                if inside::is_inside() {
                    return NEXT.address();
                }
                Destination::or(action([a, b, c, d]), &NEXT)
            }
        }

        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            detour!($name::prepare)
        }
    )+)*};
}

trait Destination {
    fn or(self, next: &crate::real::Next) -> usize;
}

impl Destination for () {
    fn or(self, next: &crate::real::Next) -> usize {
        next.address()
    }
}

impl Destination for Option<usize> {
    fn or(self, next: &crate::real::Next) -> usize {
        self.unwrap_or_else(|| next.address())
    }
}

precede! {
    execve, execv, execvp, execvpe, execl, execlp, execle, fexecve, execveat => |_| leaving::before_exec();
    posix_spawn, posix_spawnp, pidfd_spawn, pidfd_spawnp, system, popen =>
        |_| leaving::release_all(Reason::Uses("exec"), |_, socket| survives_exec(socket));
    posix_spawn_file_actions_adddup2 => |[_, fd, ..]| leaving::release(fd as c_int, Reason::Uses("exec"));
    // They run no fork handlers, or end the parent out of sight.
    daemon, clone, _Fork => |_| release_everything("a fork that cannot be followed");
    // Its child could not wait for its parent to return a connection.
    vfork => |_| {
        let has_sockets = table::all().any(|(fd, _)| table::socket(fd).is_some());
        has_sockets.then_some(libc::fork as unsafe extern "C" fn() -> c_int as usize)
    };
    _exit, _Exit, quick_exit => |_| leaving::before_exit();

    // `fclose` closes it out of sight.
    fdopen => |[fd, ..]| (release_socket(fd as c_int, "stdio"), forget(fd as c_int)).0;
    dprintf, vdprintf, __dprintf_chk, __vdprintf_chk => |[fd, ..]| release_socket(fd as c_int, "stdio");
    splice => |[from, _, to, _]| [from, to].into_iter().for_each(|fd| release_socket(fd as c_int, "splice"));
    preadv2, preadv64v2, pwritev2, pwritev64v2 =>
        |[fd, ..]| release_socket(fd as c_int, "preadv2 or pwritev2");
    aio_read, aio_read64, aio_write, aio_write64 => |[request, ..]| {
        // SAFETY: as for `aio_read`, it points to a request.
        release_socket(unsafe { (*(request as *const libc::aiocb)).aio_fildes }, "POSIX AIO");
    };
    io_uring_queue_init, io_uring_queue_init_params, io_uring_setup => |_| stand_down("io_uring");

    syscall => |[number, arguments @ ..]| before_system_call(number as c_long, arguments);
}

fn release_everything(used: &'static str) {
    leaving::release_all(Reason::Uses(used), |_, _| true);
}

/// For a program that may wait for any socket out of sight: those that it makes later stay too.
fn stand_down(used: &'static str) {
    if with_world(|world| world.stands_down.replace(used)).is_none() {
        release_everything(used);
    }
}

/// Runtimes make some calls by number, and most through the C library.
#[inline]
fn before_system_call(number: c_long, [first, second, third]: [usize; 3]) -> Option<usize> {
    const RAW: &str = "raw system calls";
    extern "C" fn close(_: c_long, fd: c_int) -> c_long {
        // SAFETY: it is the program's own call.
        unsafe { libc::close(fd) }.into()
    }
    extern "C" fn close_range(_: c_long, first: c_uint, last: c_uint) -> c_long {
        // SAFETY: the same.
        let close = |first: c_uint, last: c_uint| unsafe {
            libc::syscall(libc::SYS_close_range, first, last, 0) as c_int
        };
        descriptors::around_ours(first, last, close).into()
    }
    let fd = first as c_int;
    match number {
        libc::SYS_close => return Some(close as extern "C" fn(c_long, c_int) -> c_long as usize),
        libc::SYS_close_range
            if third as c_int == 0
                && first as c_uint <= second as c_uint
                && crate::sharing::is_own_process() =>
        {
            return Some(close_range as extern "C" fn(c_long, c_uint, c_uint) -> c_long as usize);
        }
        libc::SYS_read
        | libc::SYS_readv
        | libc::SYS_recvfrom
        | libc::SYS_recvmsg
        | libc::SYS_recvmmsg
        | libc::SYS_write
        | libc::SYS_writev
        | libc::SYS_sendto
        | libc::SYS_sendmmsg
        | libc::SYS_shutdown
        | libc::SYS_dup
        | libc::SYS_epoll_pwait
        | libc::SYS_epoll_pwait2 => {
            leaving::release(fd, Reason::Uses(RAW));
        }
        libc::SYS_sendmsg => {
            release_socket(fd, RAW);
            // SAFETY: as for `sendmsg`, the message is null or valid.
            unsafe {
                (second as *const libc::msghdr)
                    .as_ref()
                    .map(|it| io::release_passed_descriptors(it))
            };
        }
        libc::SYS_dup3 if first != second => {
            leaving::release(fd, Reason::Uses(RAW));
            leaving::release(second as c_int, Reason::Uses(RAW));
            forget(second as c_int);
        }
        SYS_SENDFILE => [fd, second as c_int].into_iter().for_each(|fd| release_socket(fd, RAW)),
        libc::SYS_splice => [fd, third as c_int].into_iter().for_each(|fd| release_socket(fd, RAW)),
        libc::SYS_epoll_ctl => release_socket(third as c_int, RAW),
        libc::SYS_ppoll | libc::SYS_pselect6 => stand_down(RAW),
        libc::SYS_io_uring_setup => stand_down("io_uring"),
        libc::SYS_clone | libc::SYS_clone3 => release_everything(RAW),
        libc::SYS_execve | libc::SYS_execveat => leaving::before_exec(),
        libc::SYS_exit_group => leaving::before_exit(),
        #[cfg(target_arch = "x86_64")]
        _ => before_old_system_call(number, [first, second, third]),
        #[cfg(not(target_arch = "x86_64"))]
        _ => {}
    }
    None
}

const SYS_SENDFILE: c_long = if cfg!(target_arch = "x86_64") { 40 } else { 71 };

/// Those that newer architectures have only in their later form.
#[cfg(target_arch = "x86_64")]
fn before_old_system_call(number: c_long, arguments: [usize; 3]) {
    let later = match number {
        libc::SYS_dup2 => libc::SYS_dup3,
        libc::SYS_epoll_wait => libc::SYS_epoll_pwait,
        libc::SYS_poll | libc::SYS_select => libc::SYS_ppoll,
        libc::SYS_fork => libc::SYS_clone,
        _ => return,
    };
    before_system_call(later, arguments);
}
