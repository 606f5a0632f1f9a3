//! DPU-MPI's queue of jobs, which have an index and a cookie.

use std::ffi::c_int;

use weftlink::{Communicator, Error};
use weftlink_collectives::{Call, Kind, Untyped};
use weftlink_engine::{SharedEndpoint, Ticket};

use crate::arguments::bad;
use crate::result::Failed;

pub(super) struct Queue {
    communicator: Communicator,
    slots: Vec<Slot>,
    last_cookie: c_int,
}

#[derive(Clone, Default)]
struct Slot {
    /// That of its last job, or 0.
    cookie: c_int,
    state: State,
}

#[derive(Clone, Default)]
enum State {
    #[default]
    Free,
    Running(Ticket),
    /// A poll has reported it, and a test has yet to free it.
    Ended(Option<Error>),
}

impl Queue {
    pub(super) fn new(communicator: Communicator, depth: usize) -> Self {
        Self { communicator, slots: vec![Slot::default(); depth], last_cookie: 0 }
    }

    pub(super) fn ranks(&self) -> usize {
        self.communicator.size()
    }

    fn endpoint(&self) -> &SharedEndpoint {
        self.communicator.channel().endpoint()
    }

    fn running(&self) -> (Vec<usize>, Vec<Ticket>) {
        let running = |(index, slot): (usize, &Slot)| match slot.state {
            State::Running(ticket) => Some((index, ticket)),
            _ => None,
        };
        self.slots.iter().enumerate().filter_map(running).unzip()
    }

    /// Starts an all-to-all, and gives its index.
    ///
    /// # Safety
    /// Both buffers have a block for each rank, and stay valid until the job has ended.
    pub(super) unsafe fn start(
        &mut self,
        input: *const u8,
        output: *mut u8,
        block: usize,
    ) -> Result<usize, Failed> {
        let index = self.slots.iter().position(|slot| matches!(slot.state, State::Free));
        let index = index.ok_or_else(|| {
            bad(format_args!(
                "the queue is full, with {} jobs; DPU_MPI_Test or DPU_MPI_Wait frees a place",
                self.slots.len()
            ))
        })?;
        let call = Call::new(Kind::Alltoall, block);
        let planned = self.communicator.plan(Untyped {
            call,
            blocks: Default::default(),
            user: None,
            input,
            output,
        })?;
        self.last_cookie = self.last_cookie % c_int::MAX + 1;
        while self.slots.iter().any(|slot| slot.cookie == self.last_cookie) {
            self.last_cookie = self.last_cookie % c_int::MAX + 1;
        }
        // SAFETY: the caller's promise.
        let state = State::Running(unsafe { planned.start() });
        self.slots[index] = Slot { cookie: self.last_cookie, state };
        Ok(index)
    }

    pub(super) fn cookie(&self, index: c_int) -> Result<c_int, Failed> {
        let slot = self.slots.get(index as usize).filter(|slot| slot.cookie != 0);
        slot.map(|slot| slot.cookie)
            .ok_or_else(|| bad(format_args!("no job has had the index {index}")))
    }

    /// Frees a job that has ended, and gives its index.
    pub(super) fn take(&mut self, cookie: c_int, waits: bool) -> Result<Option<usize>, Failed> {
        let is_meant = |slot: &Slot| slot.cookie == cookie && !matches!(slot.state, State::Free);
        let index = self.slots.iter().position(is_meant).ok_or_else(|| {
            bad(format_args!(
                "the cookie {cookie} is unknown, or its job has been waited for already"
            ))
        })?;
        let error = match self.slots[index].state.clone() {
            State::Running(ticket) if waits => self.endpoint().wait(ticket).err(),
            State::Running(ticket) => match self.endpoint().test(ticket) {
                Some(outcome) => outcome.err(),
                None => return Ok(None),
            },
            State::Ended(error) => error,
            State::Free => None,
        };
        self.slots[index].state = State::Free;
        error.map_or(Ok(Some(index)), |error| Err(error.into()))
    }

    /// The index of a job that has ended since the last poll.
    pub(super) fn poll(&mut self, waits: bool) -> Result<Option<usize>, Failed> {
        let ((indices, tickets), endpoint) = (self.running(), self.endpoint());
        let ended = if waits && !tickets.is_empty() {
            let late = || endpoint.timed_out(("any job to end".to_owned(), Vec::new()));
            let (place, outcome) = endpoint.wait_any(&tickets, || false).ok_or_else(late)?;
            Some((place, outcome.map_err(|error| endpoint.failed(error))))
        } else {
            tickets.iter().enumerate().find_map(|(place, &it)| Some((place, endpoint.test(it)?)))
        };
        let Some((place, outcome)) = ended else { return Ok(None) };
        self.slots[indices[place]].state = State::Ended(outcome.clone().err());
        Ok(outcome.map(|_| Some(indices[place]))?)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.endpoint().cancel(&self.running().1);
    }
}
