//! The ranks that run the suite together.

use std::error::Error;
use std::sync::mpsc::{Receiver, Sender, channel};

/// A group of ranks, with a way to talk that does not use the transports under test.
pub trait Job {
    /// This rank's number, below [`size`](Self::size).
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// Waits for all ranks to call it, and returns each one's bytes. Their lengths may differ.
    ///
    /// # Errors
    /// If a rank is lost, which ends the run.
    fn allgather(&mut self, mine: &[u8]) -> Result<Vec<Vec<u8>>, Box<dyn Error + Send + Sync>>;
}

/// The job of one rank.
#[derive(Clone, Copy, Debug, Default)]
pub struct Alone;

impl Job for Alone {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        1
    }

    fn allgather(&mut self, mine: &[u8]) -> Result<Vec<Vec<u8>>, Box<dyn Error + Send + Sync>> {
        Ok(vec![mine.to_vec()])
    }
}

/// One rank of a job of [`threads`].
#[derive(Debug)]
pub struct Thread {
    rank: usize,
    to: Vec<Sender<Vec<u8>>>,
    from: Vec<Receiver<Vec<u8>>>,
}

/// Calls `rank` on each of `size` threads that form a job, and returns the results in order.
pub fn threads<T: Send>(size: usize, rank: impl Fn(&mut Thread) -> T + Sync) -> Vec<T> {
    let mut jobs: Vec<_> =
        (0..size).map(|rank| Thread { rank, to: Vec::new(), from: Vec::new() }).collect();
    for sender in 0..size {
        for receiver in 0..size {
            let (to, from) = channel();
            jobs[sender].to.push(to);
            jobs[receiver].from.push(from);
        }
    }
    std::thread::scope(|scope| {
        let rank = &rank;
        let running: Vec<_> =
            jobs.into_iter().map(|mut job| scope.spawn(move || rank(&mut job))).collect();
        let results = running.into_iter().map(|thread| thread.join());
        results
            .map(|result| result.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

impl Job for Thread {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.to.len()
    }

    fn allgather(&mut self, mine: &[u8]) -> Result<Vec<Vec<u8>>, Box<dyn Error + Send + Sync>> {
        let lost = |rank| format!("rank {rank} has ended").into();
        for to in &self.to {
            // Receiving from that rank fails too.
            let _ = to.send(mine.to_vec());
        }
        self.from
            .iter()
            .enumerate()
            .map(|(rank, from)| from.recv().map_err(|_| lost(rank)))
            .collect()
    }
}
