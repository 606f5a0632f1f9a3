//! Operations of many steps, such as collectives, which advance during every call on the endpoint.
//!
//! A task has a [`Ticket`] like any other operation, so it is waited for, awaited, cancelled and
//! detached in the same way.

use std::collections::{HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::Waker;
use std::time::Instant;

use slotmap::{DefaultKey, Key, KeyData, SlotMap};

use super::wait::STALLED_AFTER;
use super::{GRACE, grace_after};
use crate::{Endpoint, Error, Outcome, PeerName, Result, Ticket};

/// How many tasks of one queue run at once. This bounds their memory, and the cost of an event.
const RUNNING_PER_QUEUE: usize = 8;
/// Set in a task's ticket. No op's index has it.
const TASK_BIT: u64 = 1 << 31;

/// How far a [`Task`] has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// It waits for operations that it has posted.
    Waiting,
    /// It needs a call of [`Task::work_unlocked`].
    NeedsUnlocking,
    /// It has succeeded, and none of its operations is left.
    Finished,
}

/// An operation that posts others.
pub trait Task: Send {
    /// Goes as far as it can without waiting. `stalled` says that nothing has happened for long.
    ///
    /// # Errors
    /// Whatever ends the task. [`give_up`](Self::give_up) is called next.
    fn advance(&mut self, endpoint: &mut Endpoint, stalled: bool) -> Result<Progress>;

    /// Does what must not be done under the endpoint's lock, such as running the user's code.
    fn work_unlocked(&mut self);

    /// Ends early, for this reason or else because it was cancelled. Returns its error, and its
    /// unfinished operations, which the task outlives.
    fn give_up(&mut self, endpoint: &mut Endpoint, error: Option<Error>) -> (Error, Vec<Ticket>);

    /// What it is waiting for, in words, and the peers at fault.
    fn describe(&self, endpoint: &Endpoint) -> (String, Vec<PeerName>);
}

enum Stage {
    Queued(Box<dyn Task>),
    Running(Box<dyn Task>),
    /// It is a [`Chore`]. It may have been told to give up meanwhile, with or without a reason.
    Away(Option<Option<Error>>),
    /// It has failed, and the fabric may still be using its memory.
    Draining {
        task: Box<dyn Task>,
        error: Error,
        unfinished: Vec<Ticket>,
        since: Instant,
    },
    Ended(Result<()>),
}

struct Entry {
    stage: Stage,
    queue: u32,
    waker: Option<Waker>,
    /// Nobody will take the outcome. These are the buffers to free afterwards.
    detached: Option<Option<Box<dyn Send>>>,
}

#[derive(Default)]
struct Queue {
    running: usize,
    waiting: VecDeque<DefaultKey>,
}

/// Something that may run the user's code, and so waits until the lock has been released.
pub(super) enum Chore {
    Work(DefaultKey, Box<dyn Task>),
    Wake(Waker),
    Free(Box<dyn Task>, Option<Box<dyn Send>>),
}

impl Chore {
    /// Returns a task that has to be [put back](Tasks::put_back).
    pub(super) fn run(self) -> Option<Returned> {
        // The caller may have buffers in flight, and must not be unwound past them.
        let shielded = |chore: &mut dyn FnMut()| {
            catch_unwind(AssertUnwindSafe(chore)).map_err(std::mem::forget).is_ok()
        };
        match self {
            Self::Work(key, mut task) => {
                let panicked = !shielded(&mut || task.work_unlocked());
                return Some(Returned { key, task, panicked });
            }
            Self::Wake(waker) => {
                let mut waker = Some(waker);
                shielded(&mut || waker.take().into_iter().for_each(Waker::wake))
            }
            Self::Free(task, buffers) => {
                let mut garbage = Some((task, buffers));
                shielded(&mut || garbage = None)
            }
        };
        None
    }
}

pub(super) struct Returned {
    key: DefaultKey,
    task: Box<dyn Task>,
    panicked: bool,
}

#[derive(Default)]
pub(super) struct Tasks {
    /// Some task is running, or some chore is due.
    is_busy: bool,
    entries: SlotMap<DefaultKey, Entry>,
    /// The tasks that have left their queues and have not ended, oldest first.
    running: Vec<DefaultKey>,
    queues: HashMap<u32, Queue>,
    chores: VecDeque<Chore>,
    awaited: usize,
    last_reminded: Option<Instant>,
}

#[inline(always)]
pub(super) fn is_task(ticket: Ticket) -> bool {
    ticket.to_bits() & TASK_BIT != 0
}

fn key_of(ticket: Ticket) -> DefaultKey {
    KeyData::from_ffi(ticket.to_bits() & !TASK_BIT).into()
}

impl Tasks {
    #[inline(always)]
    pub(super) fn is_busy(&self) -> bool {
        self.is_busy
    }

    pub(super) fn have_all_ended(&self) -> bool {
        self.running.is_empty()
    }

    pub(super) fn is_awaited(&self) -> bool {
        self.awaited > 0
    }

    pub(super) fn start(&mut self, queue: u32, task: Box<dyn Task>) -> Ticket {
        let entry = Entry { stage: Stage::Queued(task), queue, waker: None, detached: None };
        let key = self.entries.insert(entry);
        self.queues.entry(queue).or_default().waiting.push_back(key);
        self.admit(queue);
        Ticket::from_bits(key.data().as_ffi() | TASK_BIT)
    }

    fn admit(&mut self, name: u32) {
        let queue = self.queues.entry(name).or_default();
        while queue.running < RUNNING_PER_QUEUE
            && let Some(key) = queue.waiting.pop_front()
        {
            // It may have been cancelled while it waited.
            let Some(Entry { stage, .. }) = self.entries.get_mut(key) else { continue };
            *stage = match std::mem::replace(stage, Stage::Away(None)) {
                Stage::Queued(task) => {
                    queue.running += 1;
                    self.running.push(key);
                    Stage::Running(task)
                }
                other => other,
            };
        }
        if queue.running == 0 {
            self.queues.remove(&name);
        }
        self.is_busy = true;
    }

    /// Advances every running task. Returns whether a chore is due.
    #[inline(never)]
    pub(super) fn advance(&mut self, endpoint: &mut Endpoint, stalled: bool) -> bool {
        let mut index = 0;
        while let Some(&key) = self.running.get(index) {
            if self.advance_one(key, endpoint, stalled) {
                self.running.remove(index);
                let queue = self.entries[key].queue;
                self.queues.entry(queue).and_modify(|queue| queue.running -= 1);
                self.admit(queue);
                self.end(key, endpoint);
            } else {
                index += 1;
            }
        }
        !self.chores.is_empty()
    }

    /// Returns whether the task is over.
    fn advance_one(&mut self, key: DefaultKey, endpoint: &mut Endpoint, stalled: bool) -> bool {
        let stage = &mut self.entries[key].stage;
        match stage {
            Stage::Running(task) => match task.advance(endpoint, stalled) {
                Ok(Progress::Waiting) => false,
                Ok(Progress::Finished) => true,
                Ok(Progress::NeedsUnlocking) => {
                    if let Stage::Running(task) = std::mem::replace(stage, Stage::Away(None)) {
                        self.chores.push_back(Chore::Work(key, task));
                    }
                    false
                }
                Err(error) => {
                    self.give_up(key, endpoint, Some(error));
                    self.advance_one(key, endpoint, stalled)
                }
            },
            Stage::Draining { unfinished, since, error, .. } => {
                unfinished.retain(|&ticket| endpoint.take(ticket).is_none());
                let waited = endpoint.now() - *since;
                let is_over = unfinished.is_empty() && (endpoint.has_told_all() || waited >= GRACE)
                    || waited >= grace_after(Some(error));
                if is_over {
                    unfinished.drain(..).for_each(|ticket| endpoint.force_end(ticket));
                }
                is_over
            }
            _ => false,
        }
    }

    fn end(&mut self, key: DefaultKey, endpoint: &mut Endpoint) {
        let entry = &mut self.entries[key];
        let (task, result) = match std::mem::replace(&mut entry.stage, Stage::Away(None)) {
            Stage::Running(task) => (task, Ok(())),
            Stage::Draining { task, error, .. } => (task, Err(error)),
            _ => unreachable!("only these two stages end"),
        };
        entry.stage = Stage::Ended(result);
        if let Some(waker) = entry.waker.take() {
            self.awaited -= 1;
            self.chores.push_back(Chore::Wake(waker));
        }
        let detached = entry.detached.take();
        if detached.is_some() {
            self.entries.remove(key);
        }
        self.chores.push_back(Chore::Free(task, detached.flatten()));
        endpoint.stir();
    }

    fn give_up(&mut self, key: DefaultKey, endpoint: &mut Endpoint, error: Option<Error>) {
        let Some(Entry { stage, queue, .. }) = self.entries.get_mut(key) else { return };
        if matches!(stage, Stage::Queued(_)) {
            self.queues.entry(*queue).or_default().running += 1;
            self.running.push(key);
        }
        *stage = match std::mem::replace(stage, Stage::Away(None)) {
            Stage::Queued(mut task) | Stage::Running(mut task) => {
                let (error, unfinished) = task.give_up(endpoint, error);
                unfinished.iter().for_each(|&ticket| endpoint.withdraw(ticket));
                Stage::Draining { task, error, unfinished, since: endpoint.now() }
            }
            Stage::Away(told) => Stage::Away(told.or(Some(error))),
            other => other,
        };
    }

    /// Makes a task end soon, with this error or as cancelled.
    pub(super) fn fail(&mut self, ticket: Ticket, endpoint: &mut Endpoint, error: Option<Error>) {
        self.give_up(key_of(ticket), endpoint, error);
    }

    pub(super) fn next_chore(&mut self) -> Option<Chore> {
        let chore = self.chores.pop_front();
        self.is_busy = !self.running.is_empty() || !self.chores.is_empty();
        chore
    }

    pub(super) fn put_back(&mut self, returned: Returned, endpoint: &mut Endpoint) {
        let Returned { key, task, panicked } = returned;
        let stage = std::mem::replace(&mut self.entries[key].stage, Stage::Running(task));
        if let Stage::Away(Some(error)) = stage {
            self.give_up(key, endpoint, error);
        } else if panicked {
            self.give_up(key, endpoint, Some(Error::OperationPanicked));
        }
        endpoint.stir();
    }

    /// Stands in for a wait's sense of time, for a caller that only ever tests.
    pub(super) fn remind(&mut self, endpoint: &mut Endpoint) {
        let now = endpoint.now();
        let is_due = now - *self.last_reminded.get_or_insert(now) >= STALLED_AFTER;
        if is_due {
            self.last_reminded = None;
        }
        self.advance(endpoint, is_due);
    }

    #[cold]
    pub(super) fn take(&mut self, ticket: Ticket) -> Option<Result<Outcome>> {
        let key = key_of(ticket);
        if self.entries.get(key).is_some_and(|entry| !matches!(entry.stage, Stage::Ended(_))) {
            return None;
        }
        self.last_reminded = None;
        Some(match self.entries.remove(key).map(|entry| entry.stage) {
            Some(Stage::Ended(result)) => result.map(|()| Outcome::default()),
            _ => Err(Error::StaleRequest),
        })
    }

    /// Returns the buffers if the task has ended already.
    pub(super) fn detach(
        &mut self,
        ticket: Ticket,
        buffers: Option<Box<dyn Send>>,
    ) -> Option<Box<dyn Send>> {
        if self.take(ticket).is_some() {
            return buffers;
        }
        self.entries[key_of(ticket)].detached = Some(buffers);
        None
    }

    /// Returns a waker to drop outside the lock, and false if the task has ended.
    pub(super) fn set_waker(
        &mut self,
        ticket: Ticket,
        waker: Option<Waker>,
    ) -> (Option<Waker>, bool) {
        let entry = self.entries.get_mut(key_of(ticket));
        let Some(entry) = entry.filter(|entry| !matches!(entry.stage, Stage::Ended(_))) else {
            return (waker, false);
        };
        self.awaited += usize::from(waker.is_some());
        let old = std::mem::replace(&mut entry.waker, waker);
        self.awaited -= usize::from(old.is_some());
        (old, true)
    }

    pub(super) fn describe(&self, ticket: Ticket, endpoint: &Endpoint) -> (String, Vec<PeerName>) {
        let Some(entry) = self.entries.get(key_of(ticket)) else { return Default::default() };
        // A task in a queue waits for whatever the oldest before it does.
        let mut running = self.running.iter().map(|&key| &self.entries[key]);
        let oldest = running.find(|other| other.queue == entry.queue).unwrap_or(entry);
        match (&entry.stage, &oldest.stage) {
            (Stage::Running(task), _) | (Stage::Queued(_), Stage::Running(task)) => {
                task.describe(endpoint)
            }
            _ => ("this rank's own reduction".to_owned(), Vec::new()),
        }
    }
}
