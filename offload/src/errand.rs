//! The client's side of one collective: a task that sends the order and waits for the report.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use weftlink_collectives::{Delegate, Delegated};
use weftlink_engine::{
    Endpoint, Envelope, Error, Lent, PeerId, PeerName, Progress, Result, Selector, Sink, Task,
    Ticket,
};

use crate::line::Line;
use crate::wire::{self, TALK};

/// A communicator's link to its proxy.
pub(crate) struct Attachment {
    pub(crate) line: Line,
    pub(crate) max_queue: usize,
    queue: SharedQueue,
}

/// Locked only under the endpoint's lock.
#[derive(Clone, Default)]
struct SharedQueue(Arc<Mutex<Queue>>);

/// Counts of errands.
#[derive(Default)]
struct Queue {
    made: u64,
    ordered: u64,
    answered: u64,
    ended: u64,
    /// The communicator has been dropped.
    is_closed: bool,
}

impl SharedQueue {
    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The end of its link is what ends a proxy.
    fn dismiss_if_unused(&self, endpoint: &mut Endpoint, proxy: PeerId) {
        let queue = self.lock();
        if queue.is_closed && queue.ended == queue.made {
            endpoint.remove_peer(proxy);
        }
    }
}

impl Attachment {
    pub(crate) fn new(line: Line) -> Self {
        Self { line, max_queue: 1, queue: SharedQueue::default() }
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        // SAFETY: the endpoint stays in its place.
        let mut endpoint = unsafe { self.line.endpoint.lock_endpoint() };
        if endpoint.check_process().is_ok() {
            self.queue.lock().is_closed = true;
            self.queue.dismiss_if_unused(&mut endpoint, self.line.peer);
        }
    }
}

impl Delegate for Attachment {
    unsafe fn take(&self, endpoint: &mut Endpoint, collective: Delegated) -> Box<dyn Task> {
        let proxy = self.line.peer;
        // A forked child may have its parent's lock, held by a thread that it lacks.
        let queue = if endpoint.check_process().is_ok() {
            self.queue.clone()
        } else {
            SharedQueue::default()
        };
        // SAFETY: the caller's promise, and the errand reclaims them before it ends.
        let loans =
            [0, 1].map(|side| unsafe { endpoint.lend(proxy, collective.buffers[side], side == 1) });
        if loans.iter().any(Lent::is_served) && endpoint.check_process().is_ok() {
            self.line.endpoint.serve_loans();
        }
        let place = queue.lock().made;
        queue.lock().made += 1;
        let mut errand = Box::new(Errand {
            collective,
            proxy,
            context: self.line.contexts[0],
            max_queue: self.max_queue as u64,
            queue,
            place,
            loans: Some(loans),
            stage: Stage::Queued,
            report: vec![0; Error::MAX_BYTES],
        });
        // Now, for the caller may not come back until it wants the result. An error shows again later.
        let _ = errand.send_order(endpoint);
        errand
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// The server's queue is full.
    Queued,
    /// The proxy may be using the buffers. This receives its report.
    Ordered(Ticket),
    /// It may have been, when its link ended.
    Lost,
    Reported,
}

struct Errand {
    collective: Delegated,
    proxy: PeerId,
    context: u32,
    max_queue: u64,
    queue: SharedQueue,
    /// How many were made before it.
    place: u64,
    loans: Option<[Lent; 2]>,
    stage: Stage,
    report: Vec<u8>,
}

impl Errand {
    fn send_order(&mut self, endpoint: &mut Endpoint) -> Result<()> {
        self.collective.check(endpoint)?;
        let mut queue = self.queue.lock();
        let is_next =
            queue.ordered == self.place && queue.ordered - queue.answered < self.max_queue;
        let Some(loans) = self.loans.as_ref().filter(|_| is_next) else { return Ok(()) };
        let (context, order) = (self.context, &self.collective.order);
        let selector = Selector { peer: Some(self.proxy), context, tag: Some(order.number) };
        let order = wire::write_order(order, loans.each_ref().map(Lent::terms));
        let envelope = Envelope { context, tag: TALK, stamp: 0 };
        // SAFETY: the endpoint keeps the order, and the task outlives the receive.
        unsafe {
            let sent = endpoint.post_send(self.proxy, envelope, &raw const order[..], false)?;
            endpoint.detach(sent, Some(Box::new(order)));
            (queue.ordered, self.stage) = (queue.ordered + 1, Stage::Lost);
            let sink = Sink { buffer: &raw mut self.report[..], combine: None };
            self.stage = Stage::Ordered(endpoint.post_receive(selector, sink)?);
        }
        Ok(())
    }

    /// Returns whether the collective has succeeded.
    fn hear_report(&mut self, endpoint: &mut Endpoint) -> Result<bool> {
        if self.stage == Stage::Queued {
            self.send_order(endpoint)?;
        }
        let receive = match self.stage {
            Stage::Ordered(receive) => receive,
            Stage::Queued => return Ok(false),
            _ => return Err(Error::peer_lost(PeerName::OffloadServer, "its link has ended")),
        };
        let Some(outcome) = endpoint.take(receive) else { return Ok(false) };
        self.stage = Stage::Lost;
        let len = outcome?.len;
        self.stage = Stage::Reported;
        self.queue.lock().answered += 1;
        if len == 0 {
            Ok(true)
        } else {
            Err(wire::read_error(PeerName::OffloadServer, &self.report[..len]))
        }
    }

    fn end(&mut self, endpoint: &mut Endpoint) {
        let was_returned = matches!(self.stage, Stage::Queued | Stage::Reported);
        for loan in self.loans.take().into_iter().flatten() {
            endpoint.reclaim(loan, was_returned);
        }
        self.queue.lock().ended += 1;
        self.queue.dismiss_if_unused(endpoint, self.proxy);
    }
}

/// A proxy takes another for the rank that it stands in for.
fn allow_for_servers(error: Error) -> Error {
    match error {
        Error::PeerLost { peer: peer @ PeerName::Rank(_), cause, .. }
            if !cause.contains("offload") =>
        {
            Error::peer_lost(peer, format_args!("it or its offload server has ended: {cause}"))
        }
        error => error,
    }
}

impl Task for Errand {
    fn advance(&mut self, endpoint: &mut Endpoint, _: bool) -> Result<Progress> {
        match self.hear_report(endpoint) {
            Ok(false) => Ok(Progress::Waiting),
            Ok(true) => {
                self.collective.finish(endpoint);
                self.end(endpoint);
                Ok(Progress::Finished)
            }
            Err(error) => {
                Err(allow_for_servers(self.collective.check(endpoint).err().unwrap_or(error)))
            }
        }
    }

    fn work_unlocked(&mut self) {}

    fn give_up(&mut self, endpoint: &mut Endpoint, error: Option<Error>) -> (Error, Vec<Ticket>) {
        let error = self.collective.give_up(endpoint, error);
        // The proxy should have the reason before it loses its link.
        endpoint.catch_up();
        self.end(endpoint);
        (error, if let Stage::Ordered(receive) = self.stage { vec![receive] } else { Vec::new() })
    }

    fn describe(&self, endpoint: &Endpoint) -> (String, Vec<PeerName>) {
        self.collective.describe_wait(endpoint, self.proxy)
    }
}
