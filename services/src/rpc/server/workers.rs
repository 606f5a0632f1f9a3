//! The threads that run slow handlers. Clients take turns at them.

use std::collections::VecDeque;
use std::collections::hash_map::{Entry, HashMap};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use weftlink_transport::thread::spawn_without_signals;

use super::Request;
use super::poller::answer;
use super::service::Handler;

type Job = (Request, Arc<Handler>);

#[derive(Default)]
struct Jobs {
    by_client: HashMap<u64, VecDeque<Job>>,
    turns: VecDeque<u64>,
    is_closed: bool,
}

#[derive(Default)]
struct Queue {
    jobs: Mutex<Jobs>,
    changed: Condvar,
}

/// When it is dropped, each thread ends once it has nothing to do.
pub(super) struct Workers(Arc<Queue>);

impl Workers {
    pub(super) fn start(count: usize) -> std::io::Result<Self> {
        let workers = Self(Arc::default());
        for _ in 0..count {
            let queue = workers.0.clone();
            spawn_without_signals("weftlink-worker", move || {
                while let Some((mut request, handler)) = queue.next() {
                    if request.skip_if_cancelled() {
                        answer(&mut request, &*handler);
                    }
                }
            })?;
        }
        Ok(workers)
    }

    pub(super) fn add(&self, job: Job) {
        let Jobs { by_client, turns, .. } = &mut *self.0.lock();
        let queue = by_client.entry(job.0.client()).or_default();
        turns.extend(queue.is_empty().then(|| job.0.client()));
        queue.push_back(job);
        self.0.changed.notify_one();
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.0.lock().is_closed = true;
        self.0.changed.notify_all();
    }
}

impl Queue {
    fn lock(&self) -> MutexGuard<'_, Jobs> {
        self.jobs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn next(&self) -> Option<Job> {
        let waited =
            self.changed.wait_while(self.lock(), |it| it.turns.is_empty() && !it.is_closed);
        let Jobs { by_client, turns, .. } = &mut *waited.unwrap_or_else(PoisonError::into_inner);
        let client = turns.pop_front()?;
        let Entry::Occupied(mut queue) = by_client.entry(client) else { return None };
        let job = queue.get_mut().pop_front();
        if queue.get().is_empty() {
            queue.remove();
        } else {
            turns.push_back(client);
        }
        job
    }
}
