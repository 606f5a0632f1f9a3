//! All that the library knows of the process, and the turning of events into readiness.

use std::collections::BTreeSet;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use rustix::event::PollFlags;
use slotmap::SlotMap;
use smallvec::SmallVec;
use weftlink_bootstrap::Secret;
use weftlink_services::stream::{Change, Signals};

use crate::channel::{Channel, Ending};
use crate::epoll::EpollSet;
use crate::fabric::Fabric;
use crate::inside::Inside;
use crate::kernel;
use crate::meeting::Doors;
use crate::report::Reason;
use crate::service::Service;
use crate::socket::Socket;
use crate::table::{Entry, SetKey, SocketKey};
use crate::tally::Mode;
use crate::waiting::Sleepers;

static WORLD: LazyLock<Mutex<World>> = LazyLock::new(Mutex::default);

pub(crate) type Locked = MutexGuard<'static, World>;

#[inline]
pub(crate) fn lock(_: &Inside) -> Locked {
    WORLD.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Default)]
pub(crate) struct World {
    pub(crate) sockets: SlotMap<SocketKey, Socket>,
    pub(crate) sets: SlotMap<SetKey, EpollSet>,
    /// They are closed, but a call in the kernel still counts in their tallies.
    pub(crate) retired: Vec<Entry>,
    /// How many sockets have a channel.
    pub(crate) channels: usize,
    /// Those whose channel has a deadline.
    pub(crate) timed: BTreeSet<SocketKey>,

    /// Read for the first socket, because a server may give up its rights afterwards.
    pub(crate) secret: Option<Result<Secret, Reason>>,
    /// What the program uses that keeps every connection on TCP.
    pub(crate) stands_down: Option<&'static str>,
    /// What other processes know this one by.
    pub(crate) token: u64,
    /// These two are opened when a connection first looks for its peer, and the third when it has one.
    pub(crate) service: Option<Service>,
    pub(crate) doors: Option<Doors>,
    pub(crate) fabric: Option<Fabric>,

    pub(crate) sleepers: Sleepers,
    /// Where short pieces of one write are joined.
    pub(crate) gathered: Vec<u8>,
}

impl World {
    /// A socket's channel, once it is linked.
    #[inline]
    pub(crate) fn channel(&mut self, key: SocketKey) -> Option<(&mut Channel, &mut Fabric)> {
        let channel = self.sockets.get_mut(key)?.channel.as_mut().filter(|it| it.is_linked())?;
        Some((channel, self.fabric.as_mut()?))
    }

    /// What `poll` would say of everything, unless that is for the kernel to say.
    #[inline]
    pub(crate) fn readiness(&mut self, key: SocketKey) -> Option<PollFlags> {
        let (channel, fabric) = self.channel(key)?;
        let mut ready = channel.readiness(fabric);
        ready.set(PollFlags::RDNORM, ready.contains(PollFlags::IN));
        ready.set(PollFlags::WRNORM, ready.contains(PollFlags::OUT));
        Some(ready)
    }

    /// Takes what waits in the links, but little of a bulk transfer. Returns whether there was any.
    #[inline]
    pub(crate) fn skim(&mut self) -> bool {
        let happened = self.fabric.as_mut().is_some_and(|it| it.mux.skim(&mut it.endpoint, 1));
        self.take_changes();
        happened
    }

    /// Takes all that waits in the links.
    pub(crate) fn catch_up(&mut self) {
        if let Some(Fabric { mux, endpoint, .. }) = &mut self.fabric {
            mux.catch_up(endpoint);
        }
        self.take_changes();
    }

    /// Finds new links and deaths.
    pub(crate) fn maintain(&mut self) {
        if let Some(Fabric { mux, endpoint, .. }) = &mut self.fabric {
            mux.maintain(endpoint);
        }
        self.take_changes();
    }

    /// Acts on what has happened to the kernel's sockets.
    pub(crate) fn look_at_kernel(&mut self) {
        let stirred = self.fabric.as_ref().map(Fabric::stirred).unwrap_or_default();
        if stirred.is_empty() {
            return;
        }
        // What a peer said before it closed explains the kernel's news.
        self.catch_up();
        let mut is_explained = true;
        for key in stirred {
            if let Some((channel, _)) = self.channel(key) {
                channel.forget_kernel_events();
                self.advance(key);
                is_explained &= !self.timed.contains(&key);
            }
        }
        if !is_explained {
            self.maintain();
        }
    }

    /// Everything that a caller who waits has to do.
    pub(crate) fn drive(&mut self) {
        self.maintain();
        self.look_at_kernel();
    }

    /// Acts on what has happened to the streams. Returns those with more news than bytes and room.
    #[inline]
    pub(crate) fn take_changes(&mut self) -> SmallVec<[SocketKey; 2]> {
        let mut advanced = SmallVec::new();
        while let Some(fabric) = &mut self.fabric
            && let Some((id, change)) = fabric.mux.next_change()
        {
            let key = slotmap::KeyData::from_ffi(fabric.mux[id].owner).into();
            let channel = self.sockets.get(key).and_then(|socket| socket.channel.as_ref());
            let Some(channel) = channel else { continue };
            if change == Change::STATE || !channel.is_running() {
                self.advance(key);
                advanced.push(key);
            } else {
                let is_bytes = change == Change::BYTES;
                let (bytes, room) =
                    (PollFlags::IN | PollFlags::RDNORM, PollFlags::OUT | PollFlags::WRNORM);
                self.touch(key, if is_bytes { bytes } else { room });
            }
        }
        advanced
    }

    /// Has a socket's channel act on whatever has happened, and tells those who wait for it.
    pub(crate) fn advance(&mut self, key: SocketKey) {
        let (Some(socket), Some(fabric)) = (self.sockets.get_mut(key), &mut self.fabric) else {
            return;
        };
        let Some(channel) = &mut socket.channel else { return };
        let was_linked = channel.is_linked();
        let mut ending = channel.advance(fabric);
        if ending.is_none() && !was_linked && channel.is_linked() {
            let route = fabric.mux[channel.id].peer().and_then(|it| fabric.endpoint.route(it).ok());
            socket.carried.backend = route.map(|(backend, _)| backend.into());
            if !socket.stays_on_tcp {
                socket.reason = Reason::Brief;
            }
            key.tally().set_mode(Mode::Library);
        }
        let is_abandoned = socket.lingering.is_some() && !channel.wants_out;
        if is_abandoned && kernel::unread(channel.fd) > 0 {
            ending = ending.or(Some(Ending::Broken("bytes came after it had been closed")));
        }
        if let Some(ending) = ending {
            return self.finish(key, ending);
        }
        if channel.deadline.is_some() {
            self.timed.insert(key);
        } else {
            self.timed.remove(&key);
        }
        self.touch(key, PollFlags::all());
    }

    /// Ends a socket's channel. The kernel serves its calls again.
    pub(crate) fn finish(&mut self, key: SocketKey, ending: Ending) {
        let (Some(socket), Some(fabric)) = (self.sockets.get_mut(key), &mut self.fabric) else {
            return;
        };
        let Some(channel) = socket.channel.take() else { return };
        let flow = &fabric.mux[channel.id];
        (socket.carried.sent, socket.carried.received) = (flow.sent, channel.received);
        match ending {
            Ending::NeverLinked(Reason::NoPeer) => {}
            Ending::NeverLinked(reason) => socket.stay_on_tcp(reason),
            Ending::Orderly if flow.heard.contains(Signals::LEAVE) => {
                socket.stay_on_tcp(Reason::PeerLeft);
            }
            Ending::Orderly => socket.stays_on_tcp = true,
            Ending::Broken(cause) => {
                kernel::reset(channel.fd);
                (socket.stays_on_tcp, socket.reason) = (true, Reason::Reset(cause));
            }
        }
        fabric.unwatch(channel.fd);
        fabric.mux.remove(&mut fabric.endpoint, channel.id);
        socket.share.iter().for_each(|share| share.release());
        let is_closed = socket.descriptors.is_empty();
        self.channels -= 1;
        self.timed.remove(&key);
        self.return_registrations(key);
        key.tally().set_mode(Mode::Kernel);
        self.touch(key, PollFlags::all());
        if is_closed {
            self.dispose(key);
        }
    }

    /// Tells those who wait for a socket that it may have become ready in these ways.
    #[inline]
    pub(crate) fn touch(&mut self, key: SocketKey, ways: PollFlags) {
        let Some(socket) = self.sockets.get_mut(key) else { return };
        socket.sleepers.iter().for_each(|&sleeper| self.sleepers.wake(sleeper));
        if socket.is_adopted {
            for registration in &mut socket.registrations {
                registration.offer(key, ways, &mut self.sets, &mut self.sleepers);
            }
        }
    }

    /// Ends every turn of a program's thread, which may have taken a wake-up from one that sleeps.
    #[inline]
    pub(crate) fn attend(&mut self) {
        self.take_changes();
        self.keep_leader_armed();
        if let Some(service) = &mut self.service {
            service.note_call();
        }
    }
}
