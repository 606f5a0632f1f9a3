//! Rank 0's side of start-up: it admits the others, finds each a parent in the tree, and tells them
//! why when the job cannot start.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use crate::deadline::Deadline;
use crate::handshake::VERSION;
use crate::lobby::{Arrival, Lobby};
use crate::network::{Host, MAX_NETWORKS};
use crate::tree::{FAN_OUT, Neighbour, Tree};
use crate::wire::Frame;
use crate::{Error, Job};

/// How long a root that has failed stays to tell latecomers, who would otherwise wait out their
/// whole timeout. It spans several of their longest pauses.
const LINGER: Duration = Duration::from_millis(500);

/// The ranks that called one address of the root. They are likely to reach each other too.
#[derive(Default)]
struct Group {
    roots_children: usize,
    /// Those that can take children, in the order of their coming, with how many they have.
    parents: VecDeque<(usize, SocketAddr, usize)>,
    from_other_hosts: usize,
}

/// A rank that has been sent on to a parent, and has yet to say whether it got there.
struct Mover {
    neighbour: Neighbour,
    address: SocketAddr,
}

struct Root<'a> {
    tree: Tree,
    lobby: Lobby,
    host: &'a Host,
    /// The ranks that have called, and how many of them are in the tree.
    arrived: BTreeSet<usize>,
    seated: usize,
    groups: BTreeMap<IpAddr, Group>,
    movers: Vec<Mover>,
    /// Arrivals that have not been answered.
    waiting: VecDeque<Arrival>,
}

/// Returns once every rank has joined. Gives the addresses that other hosts called, the most
/// popular first, and the loopback address that this host's ranks did.
pub(crate) fn gather(
    job: &Job,
    lobby: Lobby,
    host: &Host,
    deadline: Deadline,
) -> Result<(Tree, Vec<IpAddr>, IpAddr), Error> {
    let mut root = Root {
        tree: Tree::new(0, job.size, deadline),
        lobby,
        host,
        arrived: BTreeSet::from([0]),
        seated: 1,
        groups: BTreeMap::new(),
        movers: Vec::new(),
        waiting: VecDeque::new(),
    };
    root.tree.parents = vec![0; job.size];
    if let Err(error) = root.admit_all() {
        root.tell_everyone(&error);
        return Err(error);
    }
    let Root { mut tree, lobby, groups, .. } = root;
    // A welcomed rank may start another job at this address, and must not reach this listener.
    drop(lobby);
    let mut networks = Vec::from_iter(groups.keys().copied());
    networks.retain(|ip| groups[ip].from_other_hosts > 0);
    networks.sort_by_key(|ip| Reverse(groups[ip].from_other_hosts));
    networks.truncate(MAX_NETWORKS);
    tree.send_down(Frame::Welcome(networks.clone()).encode());
    tree.finish_sending()?;
    let loopback = groups.into_keys().find(IpAddr::is_loopback);
    Ok((tree, networks, loopback.unwrap_or(Ipv4Addr::LOCALHOST.into())))
}

impl Root<'_> {
    fn admit_all(&mut self) -> Result<(), Error> {
        while self.seated < self.tree.size {
            self.tree.watch_children()?;
            if let Some(after) = self.tree.check_time()? {
                let is_moving = |rank| self.movers.iter().any(|it| it.neighbour.rank == rank);
                let is_absent = |&rank: &usize| !self.arrived.contains(&rank) || is_moving(rank);
                let absent = (1..self.tree.size).filter(is_absent);
                return Err(Error::timeout(after, absent, self.lobby.saw_wrong_secret()));
            }
            let moving = self.movers.len();
            self.lobby.places_taken = moving;
            let movers = self.movers.iter().map(|mover| mover.neighbour.connection.readable());
            let sockets = movers.chain(self.lobby.sockets());
            let ready = self.tree.wait(sockets, self.lobby.longest_wait())?;
            let (movers, callers) = ready.split_at(ready.partition_point(|&at| at < moving));
            movers.iter().rev().try_for_each(|&mover| self.hear_mover(mover))?;
            let callers = Vec::from_iter(callers.iter().map(|at| at - moving));
            self.waiting.extend(self.lobby.serve(&callers)?);
            while let Some(arrival) = self.waiting.pop_front() {
                match self.check(&arrival) {
                    Ok(address) => self.admit(arrival, address),
                    Err(error) => {
                        self.waiting.push_back(arrival);
                        return Err(error);
                    }
                }
            }
        }
        Ok(())
    }

    fn check(&self, arrival: &Arrival) -> Result<SocketAddr, Error> {
        let &Arrival { rank, size, version, address, .. } = arrival;
        match address {
            None => Err(Error::VersionMismatch { rank, version, root_version: VERSION }),
            _ if size != self.tree.size => {
                Err(Error::SizeMismatch { rank, size, root_size: self.tree.size })
            }
            _ if rank >= size => Err(Error::Protocol { rank }),
            _ if self.arrived.contains(&rank) => Err(Error::DuplicateRank { rank }),
            Some(address) => Ok(address),
        }
    }

    fn admit(&mut self, Arrival { mut connection, rank, .. }: Arrival, address: SocketAddr) {
        self.arrived.insert(rank);
        let group = self.groups.entry(connection.local_ip()).or_default();
        group.from_other_hosts += usize::from(!self.host.has(address.ip()));
        match group.parents.front_mut() {
            Some((parent, at, children)) if group.roots_children >= FAN_OUT => {
                connection.send(Frame::Redirect(*parent, *at).encode());
                self.tree.parents[rank] = *parent;
                *children += 1;
                if *children == FAN_OUT {
                    group.parents.pop_front();
                }
                self.movers.push(Mover { neighbour: Neighbour { rank, connection }, address });
            }
            _ => self.seat(Mover { neighbour: Neighbour { rank, connection }, address }, false),
        }
    }

    fn hear_mover(&mut self, index: usize) -> Result<(), Error> {
        let neighbour = &mut self.movers[index].neighbour;
        match neighbour.hear()? {
            None => {}
            Some(Frame::Moved(has_moved)) => {
                let mover = self.movers.swap_remove(index);
                self.seat(mover, has_moved);
            }
            Some(_) => return Err(Error::Protocol { rank: neighbour.rank }),
        }
        Ok(())
    }

    /// Counts a rank in, as a child of the root unless it has moved.
    fn seat(&mut self, Mover { neighbour, address }: Mover, has_moved: bool) {
        self.seated += 1;
        let group = self.groups.entry(neighbour.connection.local_ip()).or_default();
        if address.port() != 0 {
            group.parents.push_back((neighbour.rank, address, 0));
        }
        if !has_moved {
            group.roots_children += 1;
            self.tree.parents[neighbour.rank] = 0;
            self.tree.adopt(neighbour);
        }
    }

    fn tell_everyone(mut self, error: &Error) {
        self.tree.report(error);
        self.movers.drain(..).for_each(|mut it| it.neighbour.connection.report(error, 0));
        self.lobby.places_taken = 0;
        let linger = if matches!(error, Error::Timeout { .. }) { Duration::ZERO } else { LINGER };
        let (deadline, mut size) = (self.tree.deadline.at_most(linger), self.tree.size);
        loop {
            for mut arrival in self.waiting.drain(..) {
                arrival.connection.report(error, 0);
                self.arrived.insert(arrival.rank);
                size = size.max(arrival.size);
            }
            if self.arrived.len() >= size || deadline.has_passed() {
                return;
            }
            let ready = deadline.at_most(self.lobby.longest_wait()).wait(self.lobby.sockets());
            match ready.and_then(|ready| self.lobby.serve(&ready)) {
                Ok(arrivals) => self.waiting.extend(arrivals),
                Err(_) => return,
            }
        }
    }
}
