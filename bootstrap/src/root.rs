//! Rank 0's side of start-up: it admits the others, relays their shares, and tells them why when
//! the job cannot start.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use crate::connection::Connection;
use crate::deadline::Deadline;
use crate::handshake::VERSION;
use crate::lobby::{Arrival, Lobby};
use crate::wire::{self, Frame};
use crate::{Error, Job};

/// How long a root that has failed stays to tell latecomers, who would otherwise wait out their
/// whole timeout. It spans several of their longest pauses.
const LINGER: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub(crate) struct Root {
    size: usize,
    members: BTreeMap<usize, Connection>,
    pub(crate) deadline: Deadline,
    /// The timeout of the first rank, this one included, whose time has run out.
    expired: Option<Duration>,
}

impl Root {
    /// Returns once every rank has joined.
    pub(crate) fn gather(job: &Job, address: &str, deadline: Deadline) -> Result<Self, Error> {
        let mut lobby = Lobby::open(job, address)?;
        let mut root = Self { size: job.size, members: BTreeMap::new(), deadline, expired: None };
        let mut refused = Vec::new();
        if let Err(error) = root.admit_all(&mut lobby, &mut refused) {
            root.report(&error);
            if !matches!(error, Error::Timeout { .. }) {
                root.tell_latecomers(lobby, refused, &error);
            }
            return Err(error);
        }
        // A welcomed rank may start another job at this address, and must not reach this listener.
        drop(lobby);
        root.broadcast(&Frame::Welcome.encode()).inspect_err(|error| root.report(error))?;
        Ok(root)
    }

    /// The address by which the others reached this host.
    pub(crate) fn local_ip(&self) -> IpAddr {
        let addresses = self.members.values().map(Connection::local_ip);
        addresses.min_by_key(IpAddr::is_loopback).unwrap_or(Ipv4Addr::LOCALHOST.into())
    }

    pub(crate) fn allgather(&mut self, mine: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        let shares = self.collect(mine).inspect_err(|error| self.report(error))?;
        let table: Vec<_> = shares.iter().map(|share| wire::encode_share(share)).collect();
        self.broadcast(&table.concat()).inspect_err(|error| self.report(error))?;
        Ok(shares)
    }

    /// On failure, leaves in `refused` the arrivals that have yet to be told.
    fn admit_all(&mut self, lobby: &mut Lobby, refused: &mut Vec<Arrival>) -> Result<(), Error> {
        while self.members.len() + 1 < self.size {
            if let Some(after) = self.expired {
                let absent = (1..self.size).filter(|rank| !self.members.contains_key(rank));
                return Err(Error::timeout(after, absent, lobby.saw_wrong_secret()));
            }
            let members = self.members.values().map(Connection::readable);
            let ready = self.deadline.wait(members.chain(lobby.sockets()))?;
            if let Some(&(rank, _)) = self.hear(&ready)?.first() {
                return Err(Error::Protocol { rank });
            }
            let in_lobby: Vec<_> =
                ready.iter().filter_map(|at| at.checked_sub(self.members.len())).collect();
            let mut arrivals = lobby.serve(&in_lobby)?.into_iter();
            while let Some(arrival) = arrivals.next() {
                if let Err(error) = self.check(&arrival) {
                    refused.extend([arrival].into_iter().chain(arrivals));
                    return Err(error);
                }
                self.members.insert(arrival.rank, arrival.connection);
            }
        }
        Ok(())
    }

    fn check(&self, &Arrival { rank, size, version, .. }: &Arrival) -> Result<(), Error> {
        if version != VERSION {
            Err(Error::VersionMismatch { rank, version, root_version: VERSION })
        } else if size != self.size {
            Err(Error::SizeMismatch { rank, size, root_size: self.size })
        } else if rank >= size {
            Err(Error::Protocol { rank })
        } else if rank == 0 || self.members.contains_key(&rank) {
            Err(Error::DuplicateRank { rank })
        } else {
            Ok(())
        }
    }

    fn tell_latecomers(self, mut lobby: Lobby, mut arrivals: Vec<Arrival>, error: &Error) {
        let deadline = Deadline::after(LINGER.min(self.deadline.remaining()));
        let mut told: BTreeSet<_> = self.members.into_keys().chain([0]).collect();
        let mut size = self.size;
        loop {
            for arrival in arrivals {
                arrival.connection.report(error);
                told.insert(arrival.rank);
                size = size.max(arrival.size);
            }
            if told.len() >= size || deadline.has_passed() {
                return;
            }
            match deadline.wait(lobby.sockets()).and_then(|ready| lobby.serve(&ready)) {
                Ok(next) => arrivals = next,
                Err(_) => return,
            }
        }
    }

    fn collect(&mut self, mine: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        let mut shares = BTreeMap::from([(0, mine.to_vec())]);
        loop {
            // Ranks that have given their share are watched too, in case they exit.
            let ready = self.deadline.wait(self.members.values().map(Connection::readable))?;
            for (rank, share) in self.hear(&ready)? {
                if shares.insert(rank, share).is_some() {
                    return Err(Error::Protocol { rank });
                }
            }
            if shares.len() == self.size {
                return Ok(shares.into_values().collect());
            }
            if let Some(after) = self.expired {
                let absent = (1..self.size).filter(|rank| !shares.contains_key(rank));
                return Err(Error::timeout(after, absent, false));
            }
        }
    }

    /// Reads from the members whose positions are in `ready`, and gives the shares that came.
    fn hear(&mut self, ready: &[usize]) -> Result<Vec<(usize, Vec<u8>)>, Error> {
        if self.deadline.has_passed() {
            self.expired.get_or_insert(self.deadline.timeout());
        }
        let mut shares = Vec::new();
        for (at, (&rank, connection)) in self.members.iter_mut().enumerate() {
            if ready.binary_search(&at).is_ok() {
                match connection.take_frame(rank)? {
                    None => {}
                    Some(Frame::Share(share)) => shares.push((rank, share)),
                    Some(Frame::OutOfTime(after)) => _ = self.expired.get_or_insert(after),
                    Some(_) => return Err(Error::Protocol { rank }),
                }
            }
        }
        Ok(shares)
    }

    /// Sends `bytes` to all members at once. It carries on past one that has left, so that the
    /// others are between frames when they are told.
    fn broadcast(&mut self, bytes: &[u8]) -> Result<(), Error> {
        let mut outcome = Ok(());
        let mut unsent: BTreeMap<_, _> = self.members.keys().map(|&rank| (rank, bytes)).collect();
        loop {
            unsent.retain(|&rank, rest| {
                match self.members[&rank].send_some(rest) {
                    Ok(sent) => *rest = &rest[sent..],
                    Err(_) => (*rest, outcome) = (&[], Err(Error::RankLeft { rank })),
                }
                !rest.is_empty()
            });
            if unsent.is_empty() {
                return outcome;
            }
            if self.deadline.has_passed() {
                // These are in the middle of a frame, and would take a report for the rest of it.
                self.members.retain(|rank, _| !unsent.contains_key(rank));
                return Err(Error::timeout(self.deadline.timeout(), unsent.into_keys(), false));
            }
            self.deadline.wait(unsent.keys().map(|rank| self.members[rank].writable()))?;
        }
    }

    fn report(&self, error: &Error) {
        self.members.values().for_each(|connection| connection.report(error));
    }
}
