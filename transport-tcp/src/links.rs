//! All of a transport's links: accepting them, giving them turns, and sleeping on them.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use rustix::io::Errno;
use slab::Slab;
use socket2::Socket;
use weftlink_transport::fork::Private;
use weftlink_transport::{ACCEPTS_AT_ONCE, Error, ErrorKind, Event, LinkId, Result};

use crate::link::{Arrival, Events, Link};
use crate::readiness::{self, Interest, MAX_SCANNED, Ready, Watcher};
use crate::regions::Regions;
use crate::silence::Silence;
use crate::socket;
use crate::wire::Role;

/// Up to this many links, just trying each socket is quicker than asking which is ready.
const MAX_TRIED: usize = 2;
/// A socket in an epoll set costs each packet a callback, which is 4% of loopback's latency. So a
/// few links are watched only for a sleep, and for this many rounds of maintenance after it.
const WATCHED_ROUNDS: u8 = 8;
/// How soon a sleeper tries again to accept, after running out of descriptors.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

enum Slot {
    Open {
        link: Box<Link>,
        watched_for: Option<Interest>,
        /// Whether it is in the list of links that hold messages back.
        listed: bool,
    },
    /// It has ended, and keeps its id until it is disconnected.
    Ended(Error),
}

/// A link's chance to use its socket once, and then to deliver all that came.
struct Turn {
    id: LinkId,
    socket_used: bool,
}

pub(crate) struct Links {
    listener: Private<Socket>,
    instance: u64,
    watcher: Watcher,
    silence: Silence,
    slots: Slab<Slot>,
    open: Vec<LinkId>,
    last_serial: u64,
    events: Events,
    turns: VecDeque<Turn>,
    /// The links that may be holding messages back.
    holding: Vec<LinkId>,
    /// Whether callers wait for the next maintenance, which the listener will not say again.
    has_callers: bool,
    accept_failed: bool,
    /// Whether a busy post has got room since the last attempt to sleep.
    new_room: bool,
    /// Whether somebody may be asleep on the handle, and has not been woken.
    armed: bool,
    watched_rounds_left: u8,
}

impl Links {
    pub(crate) fn new(listener: Socket, instance: u64, silence: Silence) -> Result<Self> {
        let watcher =
            Watcher::new(&listener).map_err(|cause| Error::system("make an epoll set", cause))?;
        Ok(Self {
            listener: Private::new(listener),
            instance,
            watcher,
            silence,
            slots: Slab::new(),
            open: Vec::new(),
            last_serial: 0,
            events: Events::new(),
            turns: VecDeque::new(),
            holding: Vec::new(),
            has_callers: false,
            accept_failed: false,
            new_room: false,
            armed: false,
            watched_rounds_left: 0,
        })
    }

    pub(crate) fn wait_handle(&self) -> BorrowedFd<'_> {
        self.watcher.handle()
    }

    #[inline]
    pub(crate) fn get(&self, id: LinkId) -> Result<&Link> {
        match self.slots.get(id.0 as usize) {
            Some(Slot::Open { link, .. }) => Ok(link),
            Some(Slot::Ended(cause)) => Err(Error::new(ErrorKind::Closed, cause)),
            None => Err(Error::new(ErrorKind::Invalid, format_args!("there is no link {}", id.0))),
        }
    }

    /// Does something with an open link, and then attends to what that changed.
    #[inline]
    pub(crate) fn with<T>(
        &mut self,
        id: LinkId,
        action: impl FnOnce(&mut Link, &mut Events) -> Result<T>,
    ) -> Result<T> {
        let Some(Slot::Open { link, listed, .. }) = self.slots.get_mut(id.0 as usize) else {
            return Err(self.get(id).err().expect("the link is not open"));
        };
        let result = action(link, &mut self.events);
        if link.is_holding() && !std::mem::replace(listed, true) {
            self.holding.push(id);
        }
        self.new_room |= link.take_new_room();
        self.update_watch(id);
        self.wake_if_due();
        result
    }

    pub(crate) fn add(
        &mut self,
        socket: Socket,
        peer: SocketAddr,
        role: Role,
        instance: u64,
    ) -> LinkId {
        self.last_serial += 1;
        if !peer.ip().is_loopback() {
            self.silence.watch(&socket);
        }
        let mut link = Box::new(Link::new(socket, peer, role, instance, self.last_serial));
        link.transmit(&mut self.events);
        let id =
            LinkId(self.slots.insert(Slot::Open { link, watched_for: None, listed: false }) as u32);
        self.open.push(id);
        if role == Role::Listener {
            self.events.push_back(Event::Accepted { link: id });
        }
        if self.open.len() == MAX_SCANNED + 1 {
            self.update_watches();
        } else {
            self.update_watch(id);
        }
        self.wake_if_due();
        id
    }

    pub(crate) fn disconnect(&mut self, id: LinkId) {
        self.end(id, Error::new(ErrorKind::Closed, "the link was disconnected at this end"));
        self.slots.try_remove(id.0 as usize);
        self.events.retain(|event| match event {
            Event::Accepted { link } | Event::Closed { link, .. } => *link != id,
            _ => true,
        });
        self.wake_if_due();
    }

    #[inline]
    pub(crate) fn poll(&mut self, regions: &Regions) -> Option<Event<'_>> {
        self.send_held();
        let mut surveyed = false;
        let (link, arrival) = loop {
            if let Some(event) = self.events.pop_front() {
                self.armed = false;
                return Some(event);
            }
            if let Some(&Turn { id, .. }) = self.turns.front() {
                match self.continue_turn(regions) {
                    Ok(Some(arrival)) => break (id, arrival),
                    Ok(None) => drop(self.turns.pop_front()),
                    Err(cause) => self.end(id, cause),
                }
            } else if std::mem::replace(&mut surveyed, true) {
                return None;
            } else {
                self.survey();
            }
        };
        self.armed = false;
        Some(match arrival {
            Arrival::Notification(value) => Event::Notified { link, value },
            Arrival::Message(place) => {
                let (header, payload) = self.get(link).ok()?.message(place);
                Event::Message { link, header, payload }
            }
        })
    }

    pub(crate) fn maintain(&mut self) -> bool {
        let mut found = false;
        for ready in self.watcher.ready() {
            found = true;
            self.has_callers |= matches!(ready, Ready::Listener);
        }
        if self.has_callers || self.accept_failed {
            self.accept();
        }
        if self.silence.is_check_due() {
            self.stop_silent_links();
        }
        found |= !self.events.is_empty() || !self.turns.is_empty();
        if !found && !self.is_watching() && !self.open.is_empty() {
            found = scan(&self.open, &self.slots).next().is_some();
        }
        if found {
            self.armed = false;
            self.watcher.clear_alarm();
        }
        if !self.armed && self.watched_rounds_left > 0 {
            self.watched_rounds_left -= 1;
            if !self.is_watching() {
                self.update_watches();
            }
        }
        found
    }

    pub(crate) fn arm(&mut self) -> bool {
        self.send_held();
        let was_watching = self.is_watching();
        self.watched_rounds_left = WATCHED_ROUNDS;
        if !was_watching {
            self.update_watches();
        }
        let has_work = self.has_callers || !self.events.is_empty() || !self.turns.is_empty();
        if std::mem::take(&mut self.new_room) || has_work {
            return false;
        }
        if self.accept_failed {
            self.watcher.set_alarm(ACCEPT_RETRY);
        } else {
            self.watcher.clear_alarm();
        }
        self.armed = true;
        true
    }

    #[inline]
    fn send_held(&mut self) {
        while let Some(id) = self.holding.pop() {
            if let Some(Slot::Open { listed, .. }) = self.slots.get_mut(id.0 as usize) {
                *listed = false;
            }
            // A link that has ended holds nothing.
            let _ = self.with(id, |link, events| {
                link.transmit(events);
                Ok(())
            });
        }
    }

    /// Gives a turn to each link that may have something to do.
    #[inline]
    fn survey(&mut self) {
        let turn = |id| Turn { id, socket_used: false };
        if self.open.len() <= MAX_TRIED {
            self.turns.extend(self.open.iter().copied().map(turn));
        } else if self.open.len() <= MAX_SCANNED {
            self.turns.extend(scan(&self.open, &self.slots).map(turn));
        } else {
            for ready in self.watcher.ready() {
                match ready {
                    Ready::Link(id) => self.turns.push_back(turn(id)),
                    Ready::Listener => self.has_callers = true,
                    Ready::Alarm => {}
                }
            }
        }
    }

    #[inline]
    fn continue_turn(&mut self, regions: &Regions) -> Result<Option<Arrival>> {
        let turn = &mut self.turns[0];
        let (id, socket_used) = (turn.id, std::mem::replace(&mut turn.socket_used, true));
        self.with(id, |link, events| {
            if !socket_used {
                if link.is_blocked() {
                    link.transmit(events);
                }
                if !link.receive(regions)? {
                    return Ok(None);
                }
            }
            link.next_arrival(regions, events)
        })
    }

    fn stop_silent_links(&mut self) {
        for &id in &self.open {
            if let Slot::Open { link, .. } = &mut self.slots[id.0 as usize]
                && let Some(cause) = self.silence.check(&link.socket)
            {
                let cause = Error::new(ErrorKind::Closed, format_args!("{} {cause}", link.peer));
                link.stop(&cause, &mut self.events);
                // Its turn delivers what has come, and then finds the end of the stream.
                self.turns.push_back(Turn { id, socket_used: false });
            }
        }
    }

    fn accept(&mut self) {
        let refusal = (0..ACCEPTS_AT_ONCE).find_map(|_| match socket::accept(&self.listener) {
            Ok((socket, peer)) => {
                self.add(socket, peer, Role::Listener, self.instance);
                None
            }
            Err(errno) => Some(errno).filter(|&errno| errno != Errno::CONNABORTED),
        });
        self.has_callers = refusal.is_none();
        self.accept_failed = refusal.is_some_and(|errno| errno != Errno::AGAIN);
        if self.accept_failed && self.armed {
            self.wake();
        }
    }

    /// Closes a link's socket, if it is open, and reports that.
    #[cold]
    fn end(&mut self, id: LinkId, cause: Error) {
        let Some(slot) = self.slots.get_mut(id.0 as usize) else { return };
        let Slot::Open { link, watched_for, .. } = slot else { return };
        // Closing would leave it in the set if a forked child holds it too. Removal cannot fail.
        let _ = self.watcher.change(id, &link.socket, *watched_for, None);
        link.stop(&cause, &mut self.events);
        *slot = Slot::Ended(cause.clone());
        self.open.retain(|open| *open != id);
        self.turns.retain(|turn| turn.id != id);
        self.events.push_back(Event::Closed { link: id, cause });
        if self.open.len() == MAX_SCANNED {
            // Lets maintenance take the rest out of the set.
            self.watched_rounds_left = WATCHED_ROUNDS;
        }
    }

    #[inline]
    fn is_watching(&self) -> bool {
        self.watched_rounds_left > 0 || self.open.len() > MAX_SCANNED
    }

    fn update_watches(&mut self) {
        for position in 0..self.open.len() {
            self.update_watch(self.open[position]);
        }
    }

    #[inline]
    fn update_watch(&mut self, id: LinkId) {
        let watching = self.is_watching();
        let Slot::Open { link, watched_for, .. } = &mut self.slots[id.0 as usize] else { return };
        let wanted = watching.then(|| interest(link));
        if *watched_for == wanted {
            return;
        }
        match self.watcher.change(id, &link.socket, *watched_for, wanted) {
            Ok(()) => *watched_for = wanted,
            Err(errno) => {
                link.stop(&Error::system("watch a socket", errno), &mut self.events);
                // Its turn finds the end of the stream, or tries this again.
                self.turns.push_back(Turn { id, socket_used: false });
            }
        }
    }

    /// Wakes a sleeper if a call has found what the sockets will no longer show.
    #[inline]
    fn wake_if_due(&mut self) {
        if self.armed && (self.new_room || !self.events.is_empty()) {
            self.wake();
        }
    }

    #[cold]
    fn wake(&mut self) {
        self.armed = false;
        self.watcher.set_alarm(Duration::from_nanos(1));
    }
}

fn interest(link: &Link) -> Interest {
    if link.is_blocked() { Interest::InputOrRoom } else { Interest::Input }
}

fn scan<'a>(open: &'a [LinkId], slots: &'a Slab<Slot>) -> impl Iterator<Item = LinkId> + 'a {
    let sockets = open.iter().map(|id| match &slots[id.0 as usize] {
        Slot::Open { link, .. } => (&*link.socket, interest(link)),
        Slot::Ended(_) => unreachable!("a link that ends leaves the list of open ones"),
    });
    readiness::scan(sockets).map(|position| open[position])
}
