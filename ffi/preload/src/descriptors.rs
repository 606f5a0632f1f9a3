//! Keeping track of the descriptors that name sockets and epoll sets, as they come and go.

use std::os::fd::{AsRawFd, RawFd};

use weftlink_bootstrap::Secret;

use crate::channel::Ending;
use crate::epoll::EpollSet;
use crate::inside::uncancellable;
use crate::report::{self, Reason};
use crate::socket::Socket;
use crate::table::{self, Entry, SocketKey};
use crate::tally::{MOST_SETS, MOST_SOCKETS, Mode, index_of};
use crate::world::World;
use crate::{Config, kernel, own};

/// Every system call fails on it.
const NO_DESCRIPTOR: RawFd = RawFd::MAX;

impl World {
    pub(crate) fn track_socket(&mut self, config: &Config, fd: RawFd, is_caller: bool) {
        self.forget_stale(fd);
        let read_secret = || Secret::of_user(&config.variables).map_err(Reason::failed);
        self.secret.get_or_insert_with(|| uncancellable(read_secret));
        let key = self.sockets.insert(Socket::new(fd, is_caller));
        if index_of(key) >= MOST_SOCKETS || !table::has_place_for(fd) {
            self.sockets.remove(key);
            return;
        }
        let socket = &mut self.sockets[key];
        if fd <= libc::STDERR_FILENO {
            socket.stay_on_tcp(Reason::Uses("it as a standard stream"));
        }
        self.stands_down.into_iter().for_each(|used| socket.stay_on_tcp(Reason::Uses(used)));
        if !is_caller && report::is_on() && kernel::is_tcp(fd) {
            socket.ends = kernel::local_address(fd).zip(kernel::peer_address(fd)).map(Into::into);
        }
        key.tally().reset();
        key.tally().knock_after(config.sockets.after);
        table::put(fd, Some(Entry::Socket(key)));
    }

    pub(crate) fn track_set(&mut self, fd: RawFd) {
        self.forget_stale(fd);
        let key = self.sets.insert(EpollSet::new(fd));
        if index_of(key) >= MOST_SETS || !table::has_place_for(fd) {
            self.sets.remove(key);
            return;
        }
        key.tally().reset();
        table::put(fd, Some(Entry::Set(key)));
    }

    /// Notes that `new` is a duplicate of `old`.
    pub(crate) fn alias(&mut self, old: RawFd, new: RawFd) {
        self.forget_stale(new);
        let entry = table::get(old).filter(|_| table::has_place_for(new));
        match entry {
            Some(Entry::Socket(key)) => self.sockets[key].descriptors.push(new),
            Some(Entry::Set(key)) => self.sets[key].descriptors.push(new),
            _ => return,
        }
        table::put(new, entry);
    }

    /// Prepares for a number that the kernel has just given out. If it is known, then it has been
    /// closed out of sight, and now names something else.
    fn forget_stale(&mut self, fd: RawFd) {
        if let Some(key) = table::socket(fd)
            && let Some(channel) = self.sockets[key].channel.as_mut().filter(|it| it.fd == fd)
        {
            channel.fd = NO_DESCRIPTOR;
        }
        self.forget(fd);
        self.retired.retain(|&entry| match entry {
            Entry::Socket(key) => key.tally().is_in_use() || self.sockets.remove(key).is_none(),
            Entry::Set(key) => key.tally().is_in_use() || self.sets.remove(key).is_none(),
            Entry::Own => false,
        });
    }

    /// Prepares for a descriptor's close.
    pub(crate) fn forget(&mut self, fd: RawFd) {
        match table::get(fd) {
            Some(Entry::Socket(key)) => self.forget_socket(key, fd),
            Some(Entry::Set(key)) => {
                self.sets[key].descriptors.retain(|&mut other| other != fd);
                if self.sets[key].descriptors.is_empty() {
                    self.empty_set(key);
                    self.retired.push(Entry::Set(key));
                }
            }
            _ => return,
        }
        table::put(fd, None);
    }

    fn forget_socket(&mut self, key: SocketKey, fd: RawFd) {
        if self.sockets[key].channel.is_some() {
            self.catch_up();
        }
        let socket = &mut self.sockets[key];
        socket.descriptors.retain(|&mut other| other != fd);
        if let Some(&other) = socket.descriptors.first() {
            return self.move_channel(key, other);
        }
        self.drop_registrations(key, |_| true);
        let socket = &mut self.sockets[key];
        let Some((channel, fabric)) = socket.channel.as_mut().zip(self.fabric.as_ref()) else {
            return self.dispose(key);
        };
        let is_shared = socket.share.as_ref().is_some_and(|share| share.has_other_holders());
        if !channel.is_linked() {
            self.finish(key, Ending::NeverLinked(Reason::NoPeer));
        } else if is_shared || channel.is_leaving() {
            channel.wants_out = is_shared;
            self.linger(key);
        } else {
            channel.close(fabric);
            socket.share.iter().for_each(|share| share.abandon());
            self.finish(key, Ending::Orderly);
        }
        self.attend();
    }

    /// Keeps a closed socket open until it has returned to TCP, so that `close` need not wait.
    fn linger(&mut self, key: SocketKey) {
        let socket = &mut self.sockets[key];
        let fd = socket.channel.as_ref().map_or(NO_DESCRIPTOR, |channel| channel.fd);
        let Ok(copy) = own::duplicate(kernel::borrow(fd)) else {
            return self.finish(key, Ending::Broken("there was no descriptor left"));
        };
        socket.stay_on_tcp(Reason::Forked);
        let copy = socket.lingering.insert(copy).as_raw_fd();
        self.move_channel(key, copy);
        self.advance(key);
    }

    fn move_channel(&mut self, key: SocketKey, fd: RawFd) {
        let channel = self.sockets[key].channel.as_mut().filter(|channel| channel.fd != fd);
        let Some((channel, fabric)) = channel.zip(self.fabric.as_ref()) else { return };
        fabric.unwatch(std::mem::replace(&mut channel.fd, fd));
        if fabric.watch(fd, key).is_err() {
            self.finish(key, Ending::Broken("the kernel refused to watch it"));
        }
    }

    /// Reports a closed socket that has no channel, and lets go of it.
    pub(crate) fn dispose(&mut self, key: SocketKey) {
        self.end_search(key);
        self.report(key);
        let socket = &mut self.sockets[key];
        (socket.share, socket.lingering) = (None, None);
        self.retired.push(Entry::Socket(key));
    }

    /// Does so once, and not for a socket that this process has only inherited.
    pub(crate) fn report(&mut self, key: SocketKey) {
        let socket = &mut self.sockets[key];
        if !(socket.is_inherited && key.tally().mode() == Mode::Unclaimed) {
            report::connection(socket, key.tally());
            socket.ends = None;
        }
    }
}
