//! How far a transfer has got. It has a lock of its own, so that looking costs the agent nothing.

use std::sync::{Condvar, Mutex, PoisonError};
use std::task::{Poll, Waker};

use weftlink_engine::Result;

use super::lock;

#[derive(Default)]
pub(super) struct Status {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    layers_done: usize,
    result: Option<Result<()>>,
    /// The fewest layers that a thread waits for. No other layer is worth a wake-up.
    wanted: Option<usize>,
    waker: Option<Waker>,
}

impl Status {
    pub(super) fn set_layers_done(&self, count: usize) {
        let mut state = lock(&self.state);
        state.layers_done = count;
        if state.wanted.take_if(|wanted| *wanted <= count).is_some() {
            self.changed.notify_all();
        }
    }

    /// Returns a waker to wake outside the endpoint's lock.
    pub(super) fn finish(&self, result: Result<()>) -> Option<Waker> {
        let mut state = lock(&self.state);
        state.result = Some(result);
        let waker = state.waker.take();
        drop(state);
        self.changed.notify_all();
        waker
    }

    pub(super) fn layers_done(&self) -> usize {
        lock(&self.state).layers_done
    }

    pub(super) fn is_done(&self) -> bool {
        lock(&self.state).result.is_some()
    }

    /// Waits for that many layers, or for the end. The agent's thread bounds the time.
    pub(super) fn wait(&self, layers: usize) -> Result<()> {
        let mut state = lock(&self.state);
        while state.layers_done < layers {
            if let Some(result) = &state.result {
                return result.clone();
            }
            state.wanted = Some(state.wanted.map_or(layers, |wanted| wanted.min(layers)));
            state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
        Ok(())
    }

    pub(super) fn poll(&self, waker: &Waker) -> Poll<Result<()>> {
        // Cloned and dropped outside the lock, for both run the executor's code.
        let mut waker = Some(waker.clone());
        let mut state = lock(&self.state);
        if state.result.is_none() {
            std::mem::swap(&mut state.waker, &mut waker);
        }
        state.result.clone().map_or(Poll::Pending, Poll::Ready)
    }
}
