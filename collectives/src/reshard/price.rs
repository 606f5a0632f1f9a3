//! What a conversion would cost.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Mutex, PoisonError};

use weftlink_engine::Result;

use super::plan::Plan;
use super::{Conversion, Direction, Grain, Planner, Work};
use crate::Chooser;
use crate::plan::{Algorithm, Cut, Shape, Span, Steps};
use crate::simulator::Simulator;

/// A prediction.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Estimate {
    /// For a conversion that has been made before.
    pub nanoseconds: f64,
    /// Those of the first rank of each mesh, whose shards are the largest.
    pub loads: Vec<Load>,
}

/// What one rank does.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Load {
    pub rank: usize,
    pub rounds: usize,
    pub bytes_sent: usize,
    pub bytes_received: usize,
    pub scratch_bytes: usize,
}

/// The ranks' plans as the simulator takes them, each made when it is first looked at.
struct Priced<'a> {
    planner: Planner<'a>,
    plans: Mutex<HashMap<usize, Plan>>,
    pacemaker: usize,
    rounds: usize,
}

impl Priced<'_> {
    fn with_plan<T>(&self, rank: usize, look: impl FnOnce(&Plan) -> T) -> T {
        let mut plans = self.plans.lock().unwrap_or_else(PoisonError::into_inner);
        look(plans.entry(rank).or_insert_with(|| self.planner.plan(rank)))
    }
}

impl Algorithm for Priced<'_> {
    fn rounds(&self, _: &Shape<'_>) -> usize {
        self.rounds
    }

    fn round(&self, shape: &Shape<'_>, round: usize, steps: &mut dyn Steps) {
        self.with_plan(shape.rank, |plan| {
            let Ok(()) = plan.work(round, |work| {
                match work {
                    Work::Copy { from, into, rows } => {
                        steps.copy(from, Span { len: rows.count * rows.len, ..into });
                    }
                    Work::Reduce { into, left, right, .. } => steps.reduce(into, left, right),
                    Work::Identity { .. } => {}
                }
                Ok::<_, Infallible>(())
            });
            plan.messages(round).for_each(|(direction, peer, span)| match direction {
                Direction::Send => steps.send(peer, span),
                Direction::Receive => steps.receive(peer, span),
            });
        });
    }

    fn pacemaker(&self, _: &Shape<'_>, _: usize) -> usize {
        self.pacemaker
    }
}

impl Conversion<'_> {
    /// Prices it on a chooser's cluster.
    ///
    /// # Errors
    /// As for [`validate`](Self::validate).
    pub fn estimate(&self, chooser: &Chooser) -> Result<Estimate> {
        let (Chooser { cluster, hosts, .. }, grain) = (chooser, Grain::of(chooser));
        self.validate(hosts.ranks())?;
        let planner = Planner::new(self, grain);
        let mut priced = Priced { planner, plans: Mutex::default(), pacemaker: 0, rounds: 0 };
        let load = |rank| {
            priced.with_plan(rank, |plan| Load {
                rank,
                rounds: plan.rounds,
                bytes_sent: plan.traffic(Direction::Send),
                bytes_received: plan.traffic(Direction::Receive),
                scratch_bytes: plan.scratch_bytes,
            })
        };
        let mut firsts = self.layouts.map(|layout| layout.mesh.ranks[0]).to_vec();
        firsts.dedup();
        let loads = Vec::from_iter(firsts.into_iter().map(load));

        priced.rounds = loads.iter().map(|load| load.rounds).max().unwrap_or(0);
        let simulator = Simulator { cluster, hosts, mapped: false, is_one_way: false };
        let cut = Cut { element: 1, segment: grain.segment, slice: usize::MAX };
        let time = |load: &Load| {
            priced.pacemaker = load.rank;
            simulator.price(&priced, 0, cut)
        };
        Ok(Estimate { nanoseconds: loads.iter().map(time).fold(0.0, f64::max), loads })
    }
}
