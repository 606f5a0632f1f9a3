//! A port is one endpoint, with its comms, registrations and requests.
//!
//! All its comms with one peer share that peer's links. The endpoint's lock guards the plugin's
//! tables too, so a call takes one lock, and from the usual thread no locked instruction.

use std::cell::UnsafeCell;
use std::collections::VecDeque;
use std::net::IpAddr;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use weftlink_engine::{Claim, Connection, Endpoint, Registration, SharedEndpoint};

use crate::abi::ncclSystemError;
use crate::attendant::Attendant;
use crate::failure::{Failure, Result};
use crate::handle::{Handle, Kind, MAX_PORTS, Table};
use crate::requests::Request;
use crate::slots::Slots;

/// How long closing waits for what has been sent to arrive.
const LINGER: Duration = Duration::from_secs(2);

/// By the number that their handles carry.
static PORTS: [AtomicPtr<Port>; MAX_PORTS] = [const { AtomicPtr::new(null_mut()) }; _];

pub(crate) struct Port {
    // First, so that the endpoint's last handle is this port's.
    pub(crate) attendant: Attendant,
    endpoint: SharedEndpoint,
    book: UnsafeCell<Book>,
    name: String,
}

// SAFETY: the book is `Send`, and reached only under the endpoint's lock.
unsafe impl Sync for Port {}

#[derive(Default)]
pub(crate) struct Book {
    /// The port's place in `PORTS`.
    number: Option<usize>,
    pub(crate) comms: Table<Option<Comm>>,
    pub(crate) memories: Table<Option<Memory>>,
    pub(crate) requests: Table<Request>,
}

pub(crate) struct Comm {
    pub(crate) connection: Connection,
    pub(crate) other_end: IpAddr,
    /// Its requests that have not been reported done, the oldest first.
    pub(crate) unfinished: VecDeque<Handle>,
    pub(crate) slots: Slots,
    /// Why it takes no more.
    pub(crate) failure: Option<Failure>,
}

pub(crate) struct Memory {
    pub(crate) registration: Registration,
    pub(crate) addresses: Range<usize>,
    pub(crate) is_host: bool,
}

impl Port {
    pub(crate) fn open(endpoint: Endpoint, name: String, is_attended: bool) -> Result<Arc<Self>> {
        let endpoint = SharedEndpoint::new(endpoint, LINGER);
        let attendant = Attendant::start(&endpoint, is_attended)?;
        let port = Arc::new(Self { attendant, endpoint, book: UnsafeCell::default(), name });
        let pointer = Arc::as_ptr(&port).cast_mut();
        let claim = |place: &AtomicPtr<Self>| {
            place.compare_exchange(null_mut(), pointer, Release, Relaxed).is_ok()
        };
        let number = PORTS.iter().position(claim).ok_or_else(|| {
            let cause = "endpoints are open, which is the limit; destroy some communicators";
            Failure::new(ncclSystemError, format_args!("{MAX_PORTS} {cause}"))
        })?;
        port.with(|_, book| book.number = Some(number));
        Ok(port)
    }

    /// The port that gave a handle, if that is still open. `what` is for the error.
    ///
    /// # Safety
    /// Its context is not finalized while the reference is in use.
    #[inline(always)]
    pub(crate) unsafe fn of<'a>(handle: Handle, what: &str) -> Result<&'a Self> {
        // SAFETY: a port leaves the list before it is freed, and the caller's promise.
        unsafe { PORTS[handle.port()].load(Acquire).as_ref() }.ok_or_else(|| handle.refused(what))
    }

    pub(crate) fn endpoint(&self) -> &SharedEndpoint {
        &self.endpoint
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    #[inline(always)]
    pub(crate) fn with<T>(&self, action: impl FnOnce(&mut Endpoint, &mut Book) -> T) -> T {
        // SAFETY: nothing here moves the endpoint, and its lock is never taken twice.
        unsafe { self.endpoint.with_endpoint(|endpoint| action(endpoint, &mut *self.book.get())) }
    }

    pub(crate) fn has_comms(&self) -> bool {
        self.with(|_, book| !book.comms.is_empty())
    }

    pub(crate) fn add_comm(
        &self,
        kind: Kind,
        connection: Connection,
        ip: IpAddr,
    ) -> Result<Handle> {
        self.with(|endpoint, book| {
            let way = if kind == Kind::SendComm { "sends to" } else { "receives from" };
            let (backend, _) = endpoint.route(connection.peer())?;
            log::info!("{} {way} {ip} by {backend}", self.name);
            let (unfinished, slots) = Default::default();
            let comm = Comm { connection, other_end: ip, unfinished, slots, failure: None };
            book.comms.insert(kind, book.number.unwrap_or_default(), comm)
        })
    }

    /// Cancels its requests.
    pub(crate) fn close_comm(&self, comm: Handle, what: &str) -> Result<()> {
        self.break_comm(comm, &Failure::usage("the comm has been closed"));
        let was_last = self.with(|_, book| {
            for request in book.comms.remove(comm)?.unfinished {
                book.requests.release(request);
            }
            Some(book.comms.is_empty())
        });
        if was_last.ok_or_else(|| comm.refused(what))? {
            self.linger();
        }
        Ok(())
    }

    /// The process may end next, and that would lose what is still on its way.
    fn linger(&self) {
        let deadline = Instant::now() + LINGER;
        let is_drained = |endpoint: &mut Endpoint, _: &mut Book| {
            endpoint.catch_up();
            endpoint.is_drained()
        };
        while !self.with(is_drained) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_micros(100));
        }
    }

    /// The handle serves every comm of the port.
    ///
    /// # Safety
    /// The memory stays valid until it is deregistered.
    pub(crate) unsafe fn register(
        &self,
        comm: Handle,
        bytes: *mut [u8],
        claim: Claim<'_>,
    ) -> Result<Handle> {
        self.with(|endpoint, book| {
            book.comms.find(comm).ok_or_else(|| comm.refused("comm"))?;
            let is_host = matches!(claim, Claim::Host);
            // SAFETY: the caller's promise.
            let registration = unsafe { endpoint.register(bytes, claim) }?;
            let addresses = bytes.addr()..bytes.addr() + bytes.len();
            book.memories.insert(
                Kind::Memory,
                comm.port(),
                Memory { registration, addresses, is_host },
            )
        })
    }

    /// The memory may be freed next, so an unfinished request in it is cancelled. That leaves a gap
    /// in its comm's order, which therefore ends too.
    pub(crate) fn deregister(&self, memory: Handle) -> Result<()> {
        let (registration, mut users) = self.with(|endpoint, book| {
            let removed = book.memories.remove(memory);
            let registration = removed.ok_or_else(|| memory.refused("memory handle"))?.registration;
            let comm_if_in_use = |(_, request): (_, &mut Request)| {
                (request.names(memory) && !request.settle(endpoint)).then_some(request.comm)
            };
            let users = Vec::from_iter(book.requests.iter_mut().filter_map(comm_if_in_use));
            Ok::<_, Failure>((registration, users))
        })?;
        users.dedup();
        for comm in users {
            let cause = "memory was deregistered while a request on this comm was using it";
            self.break_comm(comm, &Failure::usage(cause));
        }
        self.with(|endpoint, _| endpoint.deregister(registration));
        Ok(())
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        let Book { number, comms, .. } = self.book.get_mut();
        number.iter().for_each(|&number| PORTS[number].store(null_mut(), Release));
        for comm in Vec::from_iter(comms.iter_mut().map(|(comm, _)| comm)) {
            self.break_comm(comm, &Failure::usage("the communicator has been finalized"));
        }
    }
}
