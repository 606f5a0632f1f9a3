//! Turns calls into requests of the table, and its outcomes into replies.

use std::collections::HashMap;
use std::time::Duration;

use weftlink_tracing::Origin;

use super::ledger::Ledger;
use super::objects::Objects;
use super::table::{MOST_IN_ALL, Outcome, Places, Table};
use crate::lock::wire::{self, Head, Item, Operation, status};
use crate::rpc::clock::{self, MILLISECOND, Time};
use crate::rpc::{self, CallKey, ErrorKind, Handlers, Request};

pub(super) struct Desk {
    table: Table<Request>,
    objects: Objects,
    ledger: Ledger,
    /// The table's number for each call that waits.
    waiting: HashMap<CallKey, usize>,
    shard: [u16; 2],
    max_lease: Time,
    is_closing: bool,
    answer: Vec<u8>,
}

impl Desk {
    pub(super) fn new(ledger: Ledger, shard: [u16; 2], max_lease: Time) -> Self {
        let earlier = ledger.longest_lease();
        let opens_at = if earlier == 0 { 0 } else { clock::now().saturating_add(earlier) };
        Self {
            table: Table::new(ledger.last_token(), opens_at),
            objects: Objects::default(),
            ledger,
            waiting: HashMap::new(),
            shard,
            max_lease,
            is_closing: false,
            answer: Vec::new(),
        }
    }

    /// Writes the answer, or gives the waiter that the request is to become. An error is a refusal.
    #[inline(always)]
    fn serve(
        &mut self,
        operation: Operation,
        head: &Head,
        items: &[Item<'_>],
    ) -> Result<Option<(Time, Places)>, String> {
        if head.shard != self.shard {
            let [[ours, of], [theirs, of_theirs]] =
                [self.shard, head.shard].map(|it| it.map(u32::from));
            return Err(format!(
                "this server is shard {}/{of}, and the client takes it for {}/{of_theirs}; \
                 give every client the same list of servers, and each server its place in it",
                ours + 1,
                theirs + 1
            ));
        }
        if matches!(operation, Operation::Acquire | Operation::Renew) {
            self.prepare_lease(head.lease)?;
        }
        let now = clock::now();
        let held = match operation {
            Operation::Acquire => {
                return Ok(match self.table.acquire(now, head, items) {
                    Ok(outcome) => {
                        self.write_outcome(now, outcome);
                        None
                    }
                    Err(places) => Some((now, places)),
                });
            }
            Operation::Forget => {
                self.table.forget(now, head, items);
                Ok(())
            }
            Operation::Renew => self.table.renew(now, head.lease, items),
            Operation::Release => self.table.release(now, items),
            _ => {
                match self.objects.apply(operation, head, items[0])? {
                    Some(old) => wire::write_answer(status::DONE, &[old], &mut self.answer),
                    None => wire::write_answer(status::NO_OBJECT, &[], &mut self.answer),
                }
                return Ok(None);
            }
        };
        match held {
            Ok(()) => wire::write_answer(status::DONE, &[], &mut self.answer),
            Err(item) => wire::write_answer(status::NOT_HELD, &[item as u64], &mut self.answer),
        }
        Ok(None)
    }

    #[inline(always)]
    fn prepare_lease(&mut self, lease: Time) -> Result<(), String> {
        if !(MILLISECOND..=self.max_lease).contains(&lease) {
            let [lease, most] = [lease, self.max_lease].map(Duration::from_nanos);
            return Err(format!(
                "a lease of {lease:?} is not from 1ms to {most:?}; \
                 take a shorter one and renew it, or raise the server's maximum"
            ));
        }
        self.ledger.note_token(self.table.last_token);
        // Every waiter may be granted before the next request comes.
        self.ledger.prepare(lease, self.max_lease, 2 * MOST_IN_ALL as u64)
    }

    #[inline(always)]
    fn write_outcome(&mut self, now: Time, outcome: Outcome) {
        let (answer, left) = (&mut self.answer, self.table.opens_at.saturating_sub(now));
        match outcome {
            Outcome::Granted(grant) => wire::write_answer(status::DONE, &grant, answer),
            Outcome::Taken if left > 0 => wire::write_answer(status::RECOVERING, &[left], answer),
            Outcome::Taken => wire::write_answer(status::TAKEN, &[], answer),
            Outcome::Refused(cause) => *answer = [&[status::REFUSED], cause.as_bytes()].concat(),
        }
    }

    #[inline(always)]
    fn answer_waiters(&mut self) {
        if self.table.answers.is_empty() {
            return;
        }
        let (mut answers, now) = (std::mem::take(&mut self.table.answers), clock::now());
        for (mut request, outcome) in answers.drain(..) {
            self.waiting.remove(&request.key());
            self.write_outcome(now, outcome);
            request.reply(&self.answer);
        }
        self.table.answers = answers;
    }
}

fn turn_away(request: &mut Request) {
    let cause = "the lock server is shutting down";
    request.reject(&rpc::Error::before_running(ErrorKind::ShuttingDown, cause));
}

impl Handlers for Desk {
    #[inline]
    fn handle(&mut self, request: &mut Request) {
        let operation = Operation::of(request.method());
        if self.is_closing && operation == Some(Operation::Acquire) {
            return turn_away(request);
        }
        let Some((operation, (head, items))) =
            operation.zip(wire::read_request(request.argument()))
        else {
            let cause = "a lock server cannot read it";
            return request.reject(&rpc::Error::before_running(ErrorKind::Invalid, cause));
        };
        let served = self.serve(operation, &head, &items);
        drop(items);
        match served {
            Ok(None) => request.reply(&self.answer),
            Ok(Some((now, places))) => {
                let number = self.table.wait(now, &head, places, request.defer());
                self.waiting.insert(request.key(), number);
            }
            Err(cause) => {
                self.write_outcome(0, Outcome::Refused(cause));
                request.reply(&self.answer);
            }
        }
        self.answer_waiters();
    }

    fn name_of(&self, method: u64) -> Option<&str> {
        Operation::of(method).map(Operation::name)
    }

    fn on_start(&mut self, origin: Origin) {
        self.table.origin = origin;
    }

    fn on_cancelled(&mut self, key: CallKey) {
        if let Some(number) = self.waiting.remove(&key) {
            let request = self.table.stop_waiting(clock::now(), number);
            self.table.answers.push((request, Outcome::Taken));
            self.answer_waiters();
        }
    }

    #[inline(always)]
    fn alarm(&self) -> Time {
        self.table.alarm()
    }

    fn on_alarm(&mut self) {
        self.table.on_alarm(clock::now());
        self.answer_waiters();
    }

    fn on_closing(&mut self) {
        self.is_closing = true;
        self.waiting.clear();
        self.table.take_waiters().iter_mut().for_each(turn_away);
    }
}

impl Drop for Desk {
    fn drop(&mut self) {
        // After a panic the table may be wrong.
        if self.is_closing {
            self.ledger.close(self.table.last_end().saturating_sub(clock::now()));
        }
    }
}
