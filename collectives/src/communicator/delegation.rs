//! Both ends of handing collectives to another process, for the offload crate.

use std::ptr::{dangling_mut, without_provenance_mut};
use std::sync::Arc;

use weftlink_engine::{Borrowed, Error, PeerId, Result, SharedEndpoint, Ticket};
use weftlink_memory::device::Gpu;

use super::derive::Ids;
use super::{CONTEXTS, Communicator};
use crate::blocks::Varying;
use crate::executor::{Bound, Plan, Remote};
use crate::{
    Blocks, Chooser, Cluster, Collective, Delegate, Hosts, Kind, Order, Reduction, Tuning,
    algorithms,
};

/// What a chooser gives, with some room for rounding to elements.
const SEGMENTS: std::ops::RangeInclusive<usize> = 64 << 10..=1 << 20;

#[doc(hidden)]
impl Communicator {
    /// Has `delegate` run its built-in collectives from now on.
    pub fn delegating_to(self, delegate: Arc<dyn Delegate>) -> Self {
        Self { delegate: Some(delegate), ..self }
    }

    /// The number by which its job knows it.
    pub fn id(&self) -> u32 {
        self.group.context / CONTEXTS
    }

    /// The context of its collectives' messages, and one that it uses only among its ranks.
    pub fn contexts(id: u32) -> Option<[u32; 2]> {
        (id < u32::MAX / CONTEXTS).then(|| [CONTEXTS * id + 1, CONTEXTS * id + 2])
    }

    /// The number of a rank's host.
    pub fn host_of(&self, rank: usize) -> usize {
        self.group.chooser.hosts.host_of(rank)
    }

    /// What stands in for one rank of the communicator with this id, among others that do. It shares
    /// that one's contexts, so a failure at either is one at both. It is only for
    /// [`start_order`](Self::start_order).
    pub fn stand_in(
        endpoint: SharedEndpoint,
        id: u32,
        (peers, hosts): (Vec<PeerId>, Hosts),
        rank: usize,
    ) -> Self {
        let ids = Arc::new(Ids::new(rank, peers.len()));
        let chooser = Chooser::new(Cluster::default(), hosts, Tuning::default());
        Self::assemble(endpoint, (id, ids), peers, rank, Arc::new(chooser))
    }

    /// Starts another process's collective, on a source and a target that it has lent.
    ///
    /// # Errors
    /// If the order makes no sense, or does not suit the buffers.
    ///
    /// # Safety
    /// They are this endpoint's, and are not given back before the ticket has ended.
    pub unsafe fn start_order(&self, order: Order, borrowed: [Borrowed; 2]) -> Result<Ticket> {
        let Order { number, call, algorithm, segment, blocks: (sides, unit) } = order;
        let malformed = |what| Error::Malformed(format!("an order for {} has {what}", call.kind));
        let named = algorithms::of(call.kind).get(algorithm);
        let named = named.filter(|it| it.algorithm.suits(&self.group.chooser.hosts));
        let named =
            named.filter(|_| SEGMENTS.contains(&segment)).ok_or_else(|| malformed("no plan"))?;
        let is_built_in = matches!(call.reduction, Reduction::BuiltIn(..) | Reduction::Widened(..));
        if is_built_in != call.kind.reduces() || matches!(call.reduction, Reduction::User { .. }) {
            return Err(malformed("the wrong operation"));
        }
        let blocks: [_; 2] = call.kind.blocks(self.rank() == call.root, 2).into();
        let used =
            |side: usize| if blocks[side] == 2 { sides[side].clone() } else { Blocks::default() };
        let varying = call.kind.is_varying().then(|| Varying { sides: [0, 1].map(used), unit });
        let lens = borrowed.each_ref().map(Borrowed::bytes);
        // Only the lengths count, so the addresses merely lie apart.
        let (input, output) = (dangling_mut(), without_provenance_mut(1 << 63));
        let bound = match &varying {
            Some(_) if is_built_in && unit != call.reduction.element() => {
                return Err(malformed("the wrong elements"));
            }
            Some(varying) => {
                let [from, to] = lens.map(|len| len.checked_div(unit).unwrap_or(0));
                let has_room = |side: &Blocks| side.extent().checked_mul(unit).is_some();
                if !varying.sides.iter().all(has_room) {
                    return Err(malformed("blocks that overflow"));
                }
                self.bind_varying(call, varying, Some((input, from)), (output, to))?
            }
            None => Bound::even(&self.group, call, input, output)?,
        };
        let plan = Plan::by(&self.group, &bound, Some((named, segment)))?;
        if bound.lent(self.rank(), &plan).map(|it| it.len()) != lens
            || borrowed.each_ref().map(Borrowed::is_for_writing) != [false, true]
            || call.kind == Kind::Barrier && call.count != 0
        {
            return Err(malformed("the wrong buffers"));
        }
        // SAFETY: the caller's promise.
        unsafe {
            Remote::start(
                self.channel.endpoint(),
                &self.group,
                number,
                (plan, bound),
                varying,
                borrowed,
            )
        }
    }
}

impl Communicator {
    pub(super) fn check_delegate_reaches(&self, gpus: [Option<Gpu>; 2]) -> Result<()> {
        if self.delegate.is_some() && gpus.iter().any(Option::is_some) {
            let cause = "an offloaded collective takes only host memory; \
                         use the communicator that this one was made from";
            return Err(Error::Argument(cause.to_owned()));
        }
        Ok(())
    }

    /// # Safety
    /// The buffers are valid, and nothing else uses them during the call. The blocks do not vary.
    #[inline(never)]
    pub(super) unsafe fn run_delegated(&self, bound: &Bound) -> Result<()> {
        let planned = (Plan::new(&self.group, bound)?, *bound);
        // SAFETY: the caller's promise.
        unsafe { self.run_planned(&Collective::untyped(bound.call, None), planned, [None; 2]) }
    }
}
