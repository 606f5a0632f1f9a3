//! The meeting at which a job's ranks learn about each other.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use crate::call::Callee;
use crate::deadline::Deadline;
use crate::handshake::NO_TAG;
use crate::lobby::Lobby;
use crate::network::{self, Host, Route};
use crate::tree::Tree;
use crate::{Contact, Error, Job, MAX_RANKS, MAX_SHARE_BYTES, RootListener, member, root, socket};

/// This rank's seat at its job's start-up. Dropping it closes its connections.
#[derive(Debug)]
pub struct Rendezvous {
    /// Or why the meeting has ended.
    tree: Result<Tree, Error>,
    local_ip: IpAddr,
    is_on_one_host: bool,
}

impl Rendezvous {
    /// Waits until every rank of `job` has joined at its `root`. They may start in any order.
    ///
    /// `timeout` bounds this call and every [`allgather`](Self::allgather) together. A rank may
    /// overrun it to learn who is missing, by half a second in a small job and three in the
    /// largest. Looking up the root's name takes as long as the system's resolver does.
    ///
    /// # Errors
    /// If the job cannot start. Every rank that has reached the root gets the same error, except
    /// that a wrong secret fails only the process that has it.
    pub fn join(job: &Job, timeout: Duration) -> Result<Self, Error> {
        let deadline = Deadline::after(timeout);
        match job.meeting_place()? {
            Some(root) if job.rank > 0 => Self::call(job, &Callee::Named(root), deadline),
            root => {
                let listeners = root.map(socket::listen_as).transpose()?.unwrap_or_default();
                Self::gather(job, Lobby::new(listeners, &job.secret, NO_TAG), deadline)
            }
        }
    }

    /// Like [`join`](Self::join), for rank 0 with a listener that it has bound.
    ///
    /// # Errors
    /// As for [`join`](Self::join), or if this is not rank 0.
    pub fn host(job: &Job, listener: RootListener, timeout: Duration) -> Result<Self, Error> {
        let lobby = Lobby::new(vec![listener.socket], &job.secret, listener.contact.tag);
        Self::gather(job, lobby, Deadline::after(timeout))
    }

    /// Like [`join`](Self::join), for another rank with that listener's contact.
    ///
    /// # Errors
    /// As for [`join`](Self::join).
    pub fn join_at(job: &Job, contact: &Contact, timeout: Duration) -> Result<Self, Error> {
        Self::call(job, &Callee::Contact(contact), Deadline::after(timeout))
    }

    /// Like [`join_at`](Self::join_at), for a rank that knows only the listener's host, and that it
    /// has one of a few `ports`. Other jobs and programs may have the rest.
    ///
    /// # Errors
    /// As for [`join`](Self::join). A wrong secret takes ten seconds to tell from another job's.
    pub fn search(
        job: &Job,
        host: &str,
        ports: RangeInclusive<u16>,
        timeout: Duration,
    ) -> Result<Self, Error> {
        Self::call(job, &Callee::Among(host, ports), Deadline::after(timeout))
    }

    fn gather(job: &Job, lobby: Lobby, deadline: Deadline) -> Result<Self, Error> {
        if job.rank != 0 || !(1..=MAX_RANKS).contains(&job.size) {
            let cause =
                format!("rank {} of {} has its listener; give it to rank 0", job.rank, job.size);
            return Err(Error::BadContact { cause });
        }
        let host = Host::current();
        let (tree, networks, from) = root::gather(job, lobby, &host, deadline)?;
        Self::settle(tree, &host, &networks, Route { from, to: (from, 0).into() })
    }

    fn call(job: &Job, root: &Callee<'_>, deadline: Deadline) -> Result<Self, Error> {
        let host = Host::current();
        let (tree, networks, route) = member::join(job, root, deadline)?;
        Self::settle(tree, &host, &networks, route)
    }

    fn settle(
        mut tree: Tree,
        host: &Host,
        networks: &[IpAddr],
        route: Route,
    ) -> Result<Self, Error> {
        let local_ip = network::choose(&host.ways_to(networks, route), route.from, |share| {
            tree.allgather(share)
        })?;
        Ok(Self { tree: Ok(tree), local_ip, is_on_one_host: networks.is_empty() })
    }

    /// Gives the calls from now on `timeout` in all, in place of what was left.
    pub fn restart_timeout(&mut self, timeout: Duration) {
        if let Ok(tree) = &mut self.tree {
            tree.deadline = Deadline::after(timeout);
        }
    }

    /// The address of this host that the other ranks can reach. It is loopback if they are all here.
    pub fn local_ip(&self) -> IpAddr {
        self.local_ip
    }

    /// Whether all ranks have the same loopback interface.
    pub fn is_on_one_host(&self) -> bool {
        self.is_on_one_host
    }

    #[cfg(test)]
    pub(crate) fn children(&self) -> usize {
        self.tree.as_ref().unwrap().children.len()
    }

    /// Gives `mine` to every rank, and returns what each gave, by rank. Lengths may differ.
    ///
    /// # Errors
    /// If `mine` is above [`MAX_SHARE_BYTES`], a rank leaves, or the time runs out. That ends the
    /// meeting for all, and later calls give the same error.
    pub fn allgather(&mut self, mine: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        let shares = match &mut self.tree {
            Err(error) => Err(error.clone()),
            _ if mine.len() > MAX_SHARE_BYTES => Err(Error::TooLarge { bytes: mine.len() }),
            Ok(tree) => tree.allgather(mine),
        };
        shares.inspect_err(|error| self.tree = Err(error.clone()))
    }
}
