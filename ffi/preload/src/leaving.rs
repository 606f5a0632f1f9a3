//! Returning connections to TCP before their descriptors go where the library cannot follow.

use std::ffi::{c_int, c_void};
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use crate::channel::Ending;
use crate::inside::{self, Inside};
use crate::kernel;
use crate::report::Reason;
use crate::sharing::{self, Whereabouts};
use crate::socket::Socket;
use crate::table::{self, Entry, SocketKey};
use crate::tally::Mode;
use crate::world::{self, World};

/// How long a peer may take to do its part. After that the connection is reset.
const PATIENCE: Duration = Duration::from_secs(10);
const TOO_LATE: &str = "it could not return to TCP in time";

/// Calls `is_done` until it is. Its argument says that time is up.
fn retry(mut is_done: impl FnMut(bool) -> bool) {
    let began = Instant::now();
    loop {
        let waited = began.elapsed();
        if is_done(waited > PATIENCE) {
            return;
        }
        let pause = (waited / 4).clamp(Duration::from_micros(20), Duration::from_millis(5));
        inside::uncancellable(|| std::thread::sleep(pause));
    }
}

/// Returns when the kernel has all of these connections, for good.
pub(crate) fn keep_on_tcp(inside: &Inside, mut keys: Vec<SocketKey>, reason: Reason) {
    let mut reason = Some(reason);
    retry(|is_late| {
        let mut world = world::lock(inside);
        match reason.take() {
            Some(reason) => keys.iter().for_each(|&key| world.start_leaving(key, reason.clone())),
            None => world.drive(),
        }
        keys.retain(|&key| !world.has_left(key, is_late));
        world.attend();
        keys.is_empty()
    });
}

/// The same for a descriptor of any kind. An epoll set takes its sockets along.
#[cold]
pub(crate) fn release(fd: RawFd, reason: Reason) {
    let Some(entry) = table::get(fd).filter(|_| sharing::is_own_process()) else { return };
    let inside = Inside::enter();
    match entry {
        Entry::Socket(key) => keep_on_tcp(&inside, vec![key], reason),
        Entry::Set(set) => loop {
            let mut world = world::lock(&inside);
            let mut keys = world.sockets_in(set);
            keys.retain(|&key| {
                !world.sockets[key].stays_on_tcp || key.tally().mode() != Mode::Kernel
            });
            if keys.is_empty() {
                return world.abandon_set(set);
            }
            drop(world);
            keep_on_tcp(&inside, keys, reason.clone());
        },
        Entry::Own => {}
    }
}

/// The same for each socket that `is_meant`.
pub(crate) fn release_all(reason: Reason, is_meant: impl Fn(SocketKey, &Socket) -> bool) {
    if sharing::is_own_process() {
        let inside = Inside::enter();
        let keys = world::lock(&inside).sockets_where(is_meant);
        keep_on_tcp(&inside, keys, reason);
    }
}

pub(crate) fn survives_exec(socket: &Socket) -> bool {
    socket.descriptors.iter().any(|&fd| kernel::survives_exec(fd))
}

/// Waits until all that has been said would arrive if the process ended now.
fn drain(world: &mut World) {
    retry(|is_late| {
        world.drive();
        is_late || world.fabric.as_mut().is_none_or(|it| it.mux.is_drained(&mut it.endpoint))
    });
}

/// The program goes on if the `exec` fails.
pub(crate) fn before_exec() {
    if sharing::is_own_process() {
        let is_ours = |key: SocketKey| key.tally().mode() != Mode::Unclaimed;
        release_all(Reason::Uses("exec"), |key, socket| is_ours(key) || survives_exec(socket));
        let inside = Inside::enter();
        let mut world = world::lock(&inside);
        drain(&mut world);
        for key in world.sockets_where(|_, _| true) {
            world.report(key);
            world.sockets[key].share.iter_mut().for_each(sharing::Share::let_go);
        }
    }
}

/// Frees the endpoint's descriptors for the program, which has chosen one of their numbers.
pub(crate) fn close_fabric(inside: &Inside) {
    loop {
        let mut world = world::lock(inside);
        let keys = world.sockets_where(|_, socket| socket.channel.is_some());
        if keys.is_empty() {
            drain(&mut world);
            world.fabric = None;
            world.sleepers.wake_all();
            return world.attend();
        }
        drop(world);
        keep_on_tcp(inside, keys, Reason::Uses("dup2 onto a descriptor of the library's"));
    }
}

/// Closes every connection as the kernel is about to. No other thread gets the lock afterwards.
pub(crate) fn before_exit() {
    if inside::is_inside() || !sharing::is_own_process() {
        return;
    }
    let inside = Inside::enter();
    let mut world = world::lock(&inside);
    table::all().for_each(|(fd, _)| world.forget(fd));
    retry(|is_late| {
        world.drive();
        for key in world.sockets_where(|_, socket| is_late && socket.channel.is_some()) {
            world.finish(key, Ending::Broken(TOO_LATE));
        }
        world.channels == 0
    });
    drain(&mut world);
    std::mem::forget((world, inside));
}

pub(crate) fn watch_exit() {
    unsafe extern "C" {
        fn __cxa_atexit(
            run: extern "C" fn(*mut c_void),
            data: *mut c_void,
            owner: *mut c_void,
        ) -> c_int;
    }
    extern "C" fn at_exit(_: *mut c_void) {
        before_exit();
    }
    // SAFETY: the library is never unloaded. With no owner, it runs after every destructor.
    unsafe { __cxa_atexit(at_exit, std::ptr::null_mut(), std::ptr::null_mut()) };
}

impl World {
    pub(crate) fn sockets_where(
        &self,
        is_meant: impl Fn(SocketKey, &Socket) -> bool,
    ) -> Vec<SocketKey> {
        let open = self.sockets.iter().filter(|(_, socket)| socket.fd().is_some());
        open.filter(|(key, socket)| is_meant(*key, socket)).map(|(key, _)| key).collect()
    }

    pub(crate) fn start_leaving(&mut self, key: SocketKey, reason: Reason) {
        let Some(socket) = self.sockets.get_mut(key) else { return };
        socket.stay_on_tcp(reason);
        socket.share.iter().for_each(sharing::Share::contest);
        socket.channel.iter_mut().for_each(|channel| channel.wants_out = true);
        self.end_search(key);
        self.advance(key);
    }

    fn has_left(&mut self, key: SocketKey, is_late: bool) -> bool {
        let Some(socket) = self.sockets.get_mut(key) else { return true };
        if socket.channel.is_some() {
            if is_late {
                self.finish(key, Ending::Broken(TOO_LATE));
            }
            return is_late;
        }
        if key.tally().mode() == Mode::Unclaimed {
            match socket.share.as_ref().map_or(Whereabouts::Kernel, sharing::Share::ask) {
                Whereabouts::Kernel => {}
                Whereabouts::Coming if !is_late => return false,
                Whereabouts::Coming | Whereabouts::Lost => {
                    socket.fd().into_iter().for_each(kernel::reset);
                    socket.reason = Reason::Reset("the process that had its bytes is gone");
                }
            }
            self.return_registrations(key);
            key.tally().set_mode(Mode::Kernel);
        }
        true
    }
}
