//! The async handlers that a polling thread is running.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker};

use slab::Slab;

use super::poller::Home;

pub(super) type Task = Pin<Box<dyn Future<Output = ()>>>;

#[derive(Default)]
pub(super) struct Tasks(Slab<(Task, Waker)>);

/// One that outlives its task only costs the next in that place a poll.
struct Reminder {
    home: Weak<Home>,
    index: usize,
}

impl Wake for Reminder {
    fn wake(self: Arc<Self>) {
        let Some(home) = self.home.upgrade() else { return };
        let _ = home.hub.with(home.entry(), |endpoint, sessions| {
            sessions.woken_tasks.push(self.index);
            endpoint.stir();
        });
    }
}

impl Tasks {
    pub(super) fn start(&mut self, home: &Arc<Home>, task: Task) {
        let index = self.0.vacant_key();
        self.0.insert((task, Arc::new(Reminder { home: Arc::downgrade(home), index }).into()));
        self.resume(index);
    }

    pub(super) fn resume(&mut self, index: usize) {
        let Some((task, waker)) = self.0.get_mut(index) else { return };
        // A panic drops the task's request, which fails its call.
        let poll = || task.as_mut().poll(&mut Context::from_waker(waker));
        if !matches!(catch_unwind(AssertUnwindSafe(poll)), Ok(Poll::Pending)) {
            drop(self.0.remove(index));
        }
    }
}
