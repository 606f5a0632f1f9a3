//! How the two ends of a busy connection find each other, without a byte in the connection.
//!
//! On one host, each tries to bind an abstract Unix socket with the connection's name. The first
//! leaves that beacon lit for a while, and the second sends its invitation there. Between hosts, each
//! knocks at the other's UDP ports, and the end with the lower address invites.

use std::collections::{HashMap, VecDeque};
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use rustix::net::addr::SocketAddrArg;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use slotmap::{Key as _, KeyData};
use weftlink_bootstrap::Secret;
use weftlink_services::stream::{ConnectionName, Greeting, PortList, StreamId};

use crate::Config;
use crate::channel::{Channel, Ending};
use crate::fabric::Fabric;
use crate::inside::{Inside, uncancellable};
use crate::own::{self, Own};
use crate::report::{self, Reason};
use crate::service::Service;
use crate::table::SocketKey;
use crate::world::{self, World};
use crate::{kernel, sharing};

/// Each beacon takes a descriptor.
const MOST_BEACONS: usize = 128;
const BEACON_LIFE: Duration = Duration::from_secs(2);
/// A peer that has talked under a lit beacon for this long, and so many calls in all, is a plain one.
const PLAIN_AFTER: (Duration, u64) = (Duration::from_millis(100), 256);
const LONGEST_DATAGRAM: usize = 8 << 10;
/// So that a flood of datagrams does not keep the lock.
const DATAGRAMS_AT_ONCE: usize = 64;

// What the doors' epoll set reports: a socket's key, or these.
const RELATIVES: u64 = 0;
const HOSTS: u64 = 1;

/// A connection that has looked for its peer.
pub(crate) struct Search {
    name: ConnectionName,
    beacon: Option<Own>,
    /// When it began, and how many bytes had been read by then.
    since: (Instant, u64),
}

/// Where other processes reach this one.
pub(crate) struct Doors {
    set: Own,
    /// Processes that have inherited a socket ask for it here. It also sends invitations.
    relatives: Own,
    /// The UDP socket, and whether it is one of IPv6.
    hosts: Option<(Own, bool)>,
    searches: HashMap<ConnectionName, SocketKey>,
    /// The oldest first.
    beacons: VecDeque<(Instant, SocketKey)>,
}

pub(crate) fn datagram_socket(family: AddressFamily) -> rustix::io::Result<Own> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    own::duplicate(rustix::net::socket_with(family, SocketType::DGRAM, flags, None)?)
}

pub(crate) fn abstract_address(name: u128) -> SocketAddrUnix {
    let name = format!("weftlink-sockets-{name:032x}");
    SocketAddrUnix::new_abstract_name(name.as_bytes()).expect("the name is short")
}

fn bound(family: AddressFamily, address: &impl SocketAddrArg) -> rustix::io::Result<Own> {
    let socket = datagram_socket(family)?;
    rustix::net::bind(&socket, address).map(|()| socket)
}

fn listen(set: &Own, socket: &Own, name: u64) -> rustix::io::Result<()> {
    epoll::add(set, socket, epoll::EventData::new_u64(name), epoll::EventFlags::IN)
}

impl Doors {
    fn open(token: u64) -> rustix::io::Result<Self> {
        let set = own::epoll_set()?;
        let relatives = bound(AddressFamily::UNIX, &abstract_address(token.into()))?;
        listen(&set, &relatives, RELATIVES)?;
        Ok(Self { set, relatives, hosts: None, searches: HashMap::new(), beacons: VecDeque::new() })
    }

    pub(crate) fn descriptor(&self) -> RawFd {
        self.set.as_raw_fd()
    }

    pub(crate) fn has_beacons(&self) -> bool {
        !self.beacons.is_empty()
    }

    pub(crate) fn is_expecting(&self) -> bool {
        self.has_beacons() || !self.searches.is_empty()
    }

    /// Takes the first of the ports that is free.
    fn open_to_hosts(&mut self, ports: &PortList) -> Result<(), Reason> {
        let bind = |port| {
            let socket = datagram_socket(AddressFamily::INET6).and_then(|socket| {
                rustix::net::sockopt::set_ipv6_v6only(&socket, false).map(|()| socket)
            });
            let Ok(socket) = socket else {
                let any = SocketAddr::from((Ipv4Addr::UNSPECIFIED, port));
                return Some((bound(AddressFamily::INET, &any).ok()?, false));
            };
            rustix::net::bind(&socket, &SocketAddr::from((Ipv6Addr::UNSPECIFIED, port))).ok()?;
            Some((socket, true))
        };
        if self.hosts.is_none() {
            let taken =
                || Reason::failed("no port of --discovery is free; give one for each process");
            let hosts = ports.ports().find_map(bind).ok_or_else(taken)?;
            listen(&self.set, &hosts.0, HOSTS).map_err(Reason::failed)?;
            self.hosts = Some(hosts);
        }
        Ok(())
    }

    fn send_to_host(&self, datagram: &[u8], ip: IpAddr, port: u16) -> bool {
        let Some((socket, is_v6)) = &self.hosts else { return false };
        let ip = match ip {
            IpAddr::V4(ip) if *is_v6 => ip.to_ipv6_mapped().into(),
            ip => ip,
        };
        rustix::net::sendto(socket, datagram, SendFlags::empty(), &SocketAddr::new(ip, port))
            .is_ok()
    }
}

#[cold]
pub(crate) fn knock(key: SocketKey) {
    let (inside, Some(config)) = (Inside::enter(), crate::config()) else { return };
    let mut world = world::lock(&inside);
    key.tally().knock_later();
    // An invitation may be waiting for the library's thread.
    uncancellable(|| world.answer_door(key.data().as_ffi()));
    if let Err(reason) = uncancellable(|| world.look_for_peer(config, key)) {
        world.sockets[key].stay_on_tcp(reason);
        world.end_search(key);
        // Nothing is left to count, so its calls can go straight to the C library.
        if !report::is_on() && sharing::is_own_process() {
            world.sockets[key].descriptors.clone().into_iter().for_each(|fd| world.forget(fd));
        }
    }
    world.attend();
}

impl World {
    fn secret(&self) -> Result<Secret, Reason> {
        self.secret.clone().unwrap_or_else(|| Err(Reason::failed("there is no secret")))
    }

    /// The descriptor of a socket that could get a channel now.
    fn if_free(&self, key: SocketKey) -> Option<RawFd> {
        self.sockets.get(key).filter(|it| !it.stays_on_tcp && it.channel.is_none())?.fd()
    }

    fn look_for_peer(&mut self, config: &Config, key: SocketKey) -> Result<(), Reason> {
        let Some(fd) = self.if_free(key) else { return Ok(()) };
        if let Some(Search { beacon: Some(_), since: (lit, read), .. }) = self.sockets[key].search {
            let is_plain = lit.elapsed() > PLAIN_AFTER.0
                && key.tally().calls() > PLAIN_AFTER.1
                && key.tally().read.load(Relaxed) > read + PLAIN_AFTER.1;
            return if is_plain { Err(Reason::NoPeer) } else { Ok(()) };
        }
        if !kernel::is_tcp(fd) {
            return Err(Reason::Uses("another protocol"));
        }
        let Some((local, peer)) = kernel::local_address(fd).zip(kernel::peer_address(fd)) else {
            return Ok(());
        };
        self.sockets[key].ends = Some([local, peer]);
        let is_listed =
            |ports: &PortList| ports.contains(local.port()) || ports.contains(peer.port());
        if !config.sockets.ports.as_ref().is_none_or(is_listed) {
            return Err(Reason::OtherPort);
        }
        let is_on_this_host = peer.ip() == local.ip() || peer.ip().is_loopback();
        let ports = match &config.sockets.discovery {
            _ if is_on_this_host => None,
            ports => Some(ports.as_ref().ok_or(Reason::OtherHost)?),
        };
        if let Some(option) = kernel::kernel_only_option(fd) {
            return Err(Reason::Uses(option));
        }
        let secret = self.secret()?;
        let name = Greeting::name(&secret, [local, peer]);
        self.open_doors()?;
        let (socket, since) =
            (&mut self.sockets[key], (Instant::now(), key.tally().read.load(Relaxed)));
        socket.reason = Reason::NoPeer;
        socket.search.get_or_insert(Search { name, beacon: None, since });
        let Some(doors) = &mut self.doors else { return Ok(()) };
        let Some(ports) = ports else { return self.meet_on_this_host(config, key) };
        doors.open_to_hosts(ports)?;
        doors.searches.insert(name, key);
        let knock = Greeting::Knock.seal(&secret, [local, peer]);
        for port in ports.ports() {
            doors.send_to_host(&knock, peer.ip(), port);
        }
        Ok(())
    }

    fn open_doors(&mut self) -> Result<(), Reason> {
        if self.doors.is_none() {
            let doors = Doors::open(self.token()?).map_err(Reason::failed)?;
            self.service = Some(Service::start().map_err(Reason::failed)?);
            self.doors = Some(doors);
        }
        Ok(())
    }

    fn meet_on_this_host(&mut self, config: &Config, key: SocketKey) -> Result<(), Reason> {
        let search = self.sockets[key].search.as_mut().filter(|search| search.beacon.is_none());
        let Some((search, doors)) = search.zip(self.doors.as_mut()) else { return Ok(()) };
        let address = abstract_address(u128::from_le_bytes(search.name));
        match bound(AddressFamily::UNIX, &address) {
            Ok(beacon) => {
                listen(&doors.set, &beacon, key.data().as_ffi()).map_err(Reason::failed)?;
                search.beacon = Some(beacon);
                doors.beacons.push_back((Instant::now(), key));
                self.put_out_old_beacons();
                Ok(())
            }
            Err(Errno::ADDRINUSE) => self.invite(config, key, |doors, datagram| {
                rustix::net::sendto(&doors.relatives, datagram, SendFlags::empty(), &address)
                    .is_ok()
            }),
            Err(cause) => Err(Reason::failed(cause)),
        }
    }

    pub(crate) fn put_out_old_beacons(&mut self) {
        while let Some(doors) = &mut self.doors
            && let Some(&(since, key)) = doors.beacons.front()
            && (doors.beacons.len() > MOST_BEACONS || since.elapsed() > BEACON_LIFE)
        {
            doors.beacons.pop_front();
            self.end_search(key);
        }
    }

    pub(crate) fn end_search(&mut self, key: SocketKey) {
        let search = self.sockets.get_mut(key).and_then(|socket| socket.search.take());
        let Some((search, doors)) = search.zip(self.doors.as_mut()) else { return };
        doors.searches.remove(&search.name);
        if let Some(beacon) = search.beacon {
            let _ = epoll::delete(&doors.set, &beacon);
            doors.beacons.retain(|&(_, other)| other != key);
        }
    }

    /// Gives a socket a channel, unless another process may be using it.
    fn add_channel(&mut self, config: &Config, key: SocketKey) -> Result<Option<StreamId>, Reason> {
        let (Some(fd), Some([local, _])) = (self.if_free(key), self.sockets[key].ends) else {
            return Ok(None);
        };
        let secret = self.secret()?;
        let fabric = match &mut self.fabric {
            Some(fabric) => fabric,
            none => none.insert(Fabric::open(config, secret, local.ip())?),
        };
        let socket = &mut self.sockets[key];
        if socket.share.as_ref().is_some_and(|share| !share.take(self.token)) {
            return Ok(None);
        }
        let id = fabric.mux.invite(key.data().as_ffi(), config.sockets.buffer);
        let id = id.expect("a mux has room for more streams than there can be sockets");
        socket.channel = Some(Channel::new(id, fd, key.tally()));
        self.channels += 1;
        self.timed.insert(key);
        if let Err(cause) = fabric.watch(fd, key) {
            self.finish(key, Ending::NeverLinked(Reason::failed(cause)));
            return Ok(None);
        }
        self.end_search(key);
        Ok(Some(id))
    }

    fn invite(
        &mut self,
        config: &Config,
        key: SocketKey,
        send: impl FnOnce(&Doors, &[u8]) -> bool,
    ) -> Result<(), Reason> {
        let (secret, id) = (self.secret()?, self.add_channel(config, key)?);
        if let (Some(id), Some(ends), Some(fabric), Some(doors)) =
            (id, self.sockets[key].ends, &self.fabric, &self.doors)
        {
            let invitation = Greeting::Invitation(id, fabric.endpoint.address().clone());
            if !send(doors, &invitation.seal(&secret, ends)) {
                self.finish(key, Ending::NeverLinked(Reason::NoPeer));
            }
        }
        Ok(())
    }

    /// `port` is where a datagram from another host came from.
    fn on_greeting(&mut self, key: SocketKey, datagram: &[u8], port: u16) -> Result<(), Reason> {
        let ends = self.if_free(key).and_then(|_| self.sockets[key].ends);
        let (Some([local, peer]), Some(config)) = (ends, crate::config()) else { return Ok(()) };
        let secret = self.secret()?;
        let answer = |doors: &Doors, datagram: &[u8]| doors.send_to_host(datagram, peer.ip(), port);
        match Greeting::open(datagram, &secret, [peer, local]) {
            Some(Greeting::Knock) if local < peer => self.invite(config, key, answer)?,
            Some(Greeting::Knock) => {
                let knock = Greeting::Knock.seal(&secret, [local, peer]);
                self.doors.as_ref().map(|doors| answer(doors, &knock));
            }
            Some(Greeting::Invitation(theirs, address)) => {
                let id = self.add_channel(config, key)?;
                if let (Some(id), Some(Fabric { mux, endpoint, .. })) = (id, &mut self.fabric) {
                    let process = endpoint.add_peer(address, None);
                    let is_apart = endpoint.route(process).is_err();
                    mux.join(endpoint, id, (process, theirs));
                    if is_apart {
                        return Err(Reason::NoFabric);
                    }
                }
            }
            None => {}
        }
        Ok(())
    }

    /// Reads what other processes have sent.
    pub(crate) fn answer_doors(&mut self) {
        let Some(doors) = &self.doors else { return };
        let mut space = [MaybeUninit::uninit(); DATAGRAMS_AT_ONCE];
        let ready = epoll::wait(&doors.set, &mut space, Some(&Timespec::default()));
        for event in ready.map_or(&[][..], |(ready, _)| ready) {
            self.answer_door(event.data.u64());
        }
    }

    fn answer_door(&mut self, door: u64) {
        let Some(doors) = &self.doors else { return };
        let beacon_of = |key: SocketKey| self.sockets.get(key)?.search.as_ref()?.beacon.as_ref();
        let socket = match door {
            RELATIVES => Some(&doors.relatives),
            HOSTS => doors.hosts.as_ref().map(|(socket, _)| socket),
            key => beacon_of(KeyData::from_ffi(key).into()),
        };
        let mut space = [0; LONGEST_DATAGRAM];
        let heard = socket.map(|it| rustix::net::recvfrom(it, &mut space[..], RecvFlags::empty()));
        let Some(Ok((len, _, sender))) = heard else { return };
        let datagram = &space[..len];
        let key = match door {
            RELATIVES => return sharing::answer_relatives(self),
            HOSTS => {
                Greeting::name_in(datagram).and_then(|name| doors.searches.get(&name).copied())
            }
            key => Some(KeyData::from_ffi(key).into()),
        };
        let port = sender.and_then(|it| SocketAddr::try_from(it).ok()).map_or(0, |it| it.port());
        if let Some(key) = key
            && let Err(reason) = self.on_greeting(key, datagram, port)
        {
            self.sockets[key].stay_on_tcp(reason);
        }
    }
}
