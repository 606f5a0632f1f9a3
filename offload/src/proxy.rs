//! What stands in for one rank at its server.

use std::collections::HashSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use weftlink_collectives::{Communicator, Hosts};
use weftlink_engine::{
    Borrowed, Endpoint, Envelope, Error, PeerId, PeerName, Result, SharedEndpoint, Sink, Ticket,
};

use crate::line::Line;
use crate::wire::{self, MAX_ROSTER_BYTES, Roster};

pub(crate) struct Proxy {
    communicator: Communicator,
    client: Line,
    name: PeerName,
    /// That of its collectives.
    context: u32,
    max_queue: usize,
    next_number: u64,
    /// Two lists that go together.
    tickets: Vec<Ticket>,
    work: Vec<Work>,
}

/// What a ticket is for, and what has to outlive it.
enum Work {
    NextOrder(Vec<u8>),
    Collective { number: u64, borrowed: [Borrowed; 2] },
    Report { _bytes: Vec<u8> },
}

fn locked<T>(endpoint: &SharedEndpoint, action: impl FnOnce(&mut Endpoint) -> T) -> T {
    // SAFETY: nothing here moves the endpoint.
    unsafe { endpoint.with_endpoint(action) }
}

impl Proxy {
    /// Waits for the client's link, and then for its list of ranks.
    pub(crate) fn meet_client(
        endpoint: SharedEndpoint,
        id: u32,
        max_queue: usize,
        is_stopping: &AtomicBool,
    ) -> Result<Self> {
        let is_stopping = || is_stopping.load(Relaxed);
        let contexts = Communicator::contexts(id);
        let [context, talk] =
            contexts.ok_or_else(|| Error::Malformed(format!("no communicator has id {id}")))?;
        // No other proxy dials this one before its client has had every answer.
        // SAFETY: the endpoint stays in its place.
        let client = endpoint.wait_locked(unsafe { endpoint.lock_endpoint() }, |endpoint, _| {
            endpoint.accept().map(Some).or(is_stopping().then_some(None))
        });
        let absent = || endpoint.timed_out(("a client's link".to_owned(), Vec::new()));
        let client =
            Line { peer: client.flatten().ok_or_else(absent)?, contexts: [talk; 2], endpoint };
        client.send(&wire::write_answer(Ok(&max_queue.to_le_bytes())))?;

        // The other ranks may take any time, and the client's link shows that it lives.
        let patient = Line { endpoint: client.endpoint.with_timeout(Duration::MAX), ..client };
        let roster = Roster::from_bytes(&patient.receive(MAX_ROSTER_BYTES, is_stopping)?);
        let known = roster.and_then(|it| {
            Ok((locked(&client.endpoint, |at| add_members(at, &it, client.peer))?, it))
        });
        client.send(&wire::write_answer(known.as_ref().map(|_| &[][..])))?;
        let (peers, Roster { rank, members }) = known?;

        let name = PeerName::Rank(members[rank].job_rank);
        log::info!("serving {name}, in a communicator of {}", members.len());
        let hosts = Hosts::new(members.iter().map(|member| member.host));
        let communicator = Communicator::stand_in(client.endpoint, id, (peers, hosts), rank);
        let (tickets, work) = (Vec::new(), Vec::new());
        Ok(Self {
            communicator,
            client: patient,
            name,
            context,
            max_queue,
            next_number: 0,
            tickets,
            work,
        })
    }

    /// Runs the client's orders until it has gone, and then fails all that would wait for it.
    pub(crate) fn serve(mut self, is_stopping: &AtomicBool) {
        let Err(cause) = self.run_orders(is_stopping);
        let error = match cause {
            Error::PeerLost { cause, .. } => {
                let words = "it has ended, or has dropped its offloaded communicator";
                Error::peer_lost(self.name, format_args!("{words} ({cause})"))
            }
            cause => Error::abandoned(self.name, cause),
        };
        log::info!("{error}");
        let unfinished = self.work.iter().filter_map(|work| match work {
            Work::Collective { number, .. } => Some(*number),
            _ => None,
        });
        let first = unfinished.min().unwrap_or(self.next_number);
        locked(&self.client.endpoint, |it| it.abort_context(self.context, first, error));
    }

    fn run_orders(&mut self, is_stopping: &AtomicBool) -> Result<std::convert::Infallible> {
        self.await_order(vec![0; wire::max_order_bytes(self.communicator.size())])?;
        loop {
            let ended = self.client.endpoint.wait_any(&self.tickets, || is_stopping.load(Relaxed));
            let stopped = || Error::Argument("its offload server has been stopped".to_owned());
            let (index, outcome) = ended.ok_or_else(stopped)?;
            let _ = self.tickets.remove(index);
            match self.work.remove(index) {
                Work::NextOrder(bytes) => {
                    self.start(&bytes[..outcome?.len])?;
                    self.await_order(bytes)?;
                }
                Work::Collective { number, borrowed } => {
                    locked(&self.client.endpoint, |it| borrowed.map(|loan| it.give_back(loan)));
                    self.report(number, outcome.err())?;
                }
                Work::Report { .. } => drop(outcome?),
            }
        }
    }

    fn add(&mut self, ticket: Ticket, work: Work) {
        self.tickets.push(ticket);
        self.work.push(work);
    }

    fn await_order(&mut self, mut bytes: Vec<u8>) -> Result<()> {
        let (selector, sink) =
            (self.client.selector(), Sink { buffer: &raw mut bytes[..], combine: None });
        // SAFETY: the bytes are kept until the ticket has ended.
        let ticket =
            locked(&self.client.endpoint, |it| unsafe { it.post_receive(selector, sink) })?;
        self.add(ticket, Work::NextOrder(bytes));
        Ok(())
    }

    fn start(&mut self, bytes: &[u8]) -> Result<()> {
        // A report may arrive, and free its place at the client, before its send has ended here.
        if self.work.len() >= 2 * self.max_queue {
            return Err(Error::Argument(format!(
                "it has overrun its offload server's queue of {}",
                self.max_queue
            )));
        }
        let ((order, terms), endpoint) = (wire::read_order(bytes)?, &self.client.endpoint);
        // After an error the endpoint is dropped, and with it whatever was borrowed.
        let [source, target] =
            terms.map(|terms| locked(endpoint, |it| it.borrow(self.client.peer, terms)));
        let (number, borrowed) = (order.number, [source?, target?]);
        // SAFETY: they are kept until the ticket has ended.
        let ticket = unsafe { self.communicator.start_order(order, borrowed.clone()) }?;
        self.next_number = number + 1;
        self.add(ticket, Work::Collective { number, borrowed });
        Ok(())
    }

    fn report(&mut self, number: u64, error: Option<Error>) -> Result<()> {
        let bytes = error.map(|error| error.to_bytes()).unwrap_or_default();
        let envelope = Envelope { context: self.client.contexts[0], tag: number, stamp: 0 };
        // SAFETY: the bytes are kept until the ticket has ended.
        let post = |it: &mut Endpoint| unsafe {
            it.post_send(self.client.peer, envelope, &raw const bytes[..], false)
        };
        let ticket = locked(&self.client.endpoint, post)?;
        self.add(ticket, Work::Report { _bytes: bytes });
        Ok(())
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.client.endpoint.cancel(&self.tickets);
    }
}

/// Makes the other proxies its peers, by the names of their ranks.
fn add_members(endpoint: &mut Endpoint, roster: &Roster, client: PeerId) -> Result<Vec<PeerId>> {
    let mut distinct = HashSet::from([client]);
    let is_own = roster.members[roster.rank].proxy.to_bytes() == endpoint.address().to_bytes();
    let add = |member: &wire::Member| {
        let name = PeerName::Rank(member.job_rank);
        let peer = endpoint.add_peer(member.proxy.clone(), Some(name));
        if !(is_own && distinct.insert(peer)) {
            return Err(Error::Malformed(format!("{name} has been given the wrong proxy")));
        }
        endpoint.route(peer).map(|_| peer).map_err(|cause| {
            Error::Argument(format!(
                "it cannot reach the offload server of {name}, so each must listen at an address \
                 that the others reach ({cause})"
            ))
        })
    };
    roster.members.iter().map(add).collect()
}
