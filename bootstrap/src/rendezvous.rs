//! The meeting at which a job's ranks learn about each other.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use crate::deadline::Deadline;
use crate::member::Member;
use crate::root::Root;
use crate::{Error, Job, MAX_SHARE_BYTES};

/// This rank's seat at its job's start-up. Dropping it closes its connections.
#[derive(Debug)]
pub struct Rendezvous {
    role: Role,
    local_ip: IpAddr,
}

#[derive(Debug)]
enum Role {
    Alone,
    Root(Root),
    Member(Member),
    Failed(Error),
}

impl Rendezvous {
    /// Waits until every rank of `job` has joined. They may start in any order.
    ///
    /// `timeout` bounds this call and every [`allgather`](Self::allgather) together. A rank may
    /// overrun it by half a second to learn who is missing, and looking up the root's name takes
    /// as long as the system's resolver does.
    ///
    /// # Errors
    /// If the job cannot start. Every rank that has reached the root gets the same error, except
    /// that a wrong secret fails only the process that has it.
    pub fn join(job: &Job, timeout: Duration) -> Result<Self, Error> {
        let deadline = Deadline::after(timeout);
        Ok(match job.meeting_place()? {
            None => Self { local_ip: Ipv4Addr::LOCALHOST.into(), role: Role::Alone },
            Some(address) if job.rank == 0 => {
                let root = Root::gather(job, address, deadline)?;
                Self { local_ip: root.local_ip(), role: Role::Root(root) }
            }
            Some(address) => {
                let member = Member::join(job, address, deadline)?;
                Self { local_ip: member.local_ip(), role: Role::Member(member) }
            }
        })
    }

    /// Gives the calls from now on `timeout` in all, in place of what was left.
    pub fn restart_timeout(&mut self, timeout: Duration) {
        match &mut self.role {
            Role::Root(root) => root.deadline = Deadline::after(timeout),
            Role::Member(member) => member.deadline = Deadline::after(timeout),
            Role::Alone | Role::Failed(_) => {}
        }
    }

    /// This host's address on its route to the root. For the root, it is an address that ranks
    /// reached it by, and loopback only if they all did.
    pub fn local_ip(&self) -> IpAddr {
        self.local_ip
    }

    /// Gives `mine` to every rank, and returns what each gave, by rank. Lengths may differ.
    ///
    /// # Errors
    /// If `mine` is above [`MAX_SHARE_BYTES`], a rank leaves, or the time runs out. That ends the
    /// meeting for all, and later calls give the same error.
    pub fn allgather(&mut self, mine: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        let shares = match &mut self.role {
            Role::Failed(error) => Err(error.clone()),
            _ if mine.len() > MAX_SHARE_BYTES => Err(Error::TooLarge { bytes: mine.len() }),
            Role::Alone => Ok(vec![mine.to_vec()]),
            Role::Root(root) => root.allgather(mine),
            Role::Member(member) => member.allgather(mine),
        };
        shares.inspect_err(|error| self.role = Role::Failed(error.clone()))
    }
}
