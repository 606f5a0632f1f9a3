//! The one way to name a collective, whichever form then runs it.

use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;

#[cfg(doc)]
use crate::Communicator;
use crate::blocks::Varying;
use crate::call::hash;
use crate::reduce::UserKernel;
use crate::{Blocks, Call, Kind, Operation, Reduction};

/// A collective on elements of type `T`, apart from its buffers.
///
/// | Form | Call | The buffers |
/// | --- | --- | --- |
/// | Blocking | [`Communicator::run`] | Are borrowed for the call |
/// | Owned | [`Communicator::start`] | Move into a request, which is also a future |
/// | Scoped | [`Communicator::start_in`] | Are borrowed until the scope ends |
/// | Persistent | [`Communicator::persistent`] | Move into something that is started many times |
///
/// The buffers are an input and an output, or one buffer *in place*. That is then the longer of the
/// two, and the shorter is this rank's own block of it. Where only the root has an input or an
/// output, the other ranks' is ignored, and may be empty.
#[derive(Clone)]
#[must_use = "it does nothing until a communicator runs it"]
pub struct Collective<T> {
    /// Its count is that of the buffers, unless the blocks vary.
    pub(crate) call: Call,
    pub(crate) varying: Option<Arc<Varying>>,
    pub(crate) user: Option<UserKernel>,
    element: PhantomData<fn(T)>,
}

impl Collective<u8> {
    /// Ends when every rank has begun it. Its buffers are `()`.
    #[inline(always)]
    pub fn barrier() -> Self {
        Self::moving(Kind::Barrier, 0)
    }

    pub(crate) fn untyped(call: Call, user: Option<UserKernel>) -> Self {
        Self { call, varying: None, user, element: PhantomData }
    }
}

impl<T: Pod> Collective<T> {
    #[inline(always)]
    fn moving(kind: Kind, root: usize) -> Self {
        let call = Call::new(kind, 0).rooted_at(root);
        Self { call, varying: None, user: None, element: PhantomData }
    }

    #[inline(always)]
    fn reducing(kind: Kind, root: usize, op: impl Operation<T>) -> Self {
        let (reduction, user) = op.describe();
        let call = Call { reduction, ..Call::new(kind, 0).rooted_at(root) };
        Self { call, varying: None, user, element: PhantomData }
    }

    fn varying(self, input: Option<&Blocks>, output: Option<&Blocks>) -> Self {
        let sides = [input, output].map(|blocks| blocks.cloned().unwrap_or_default());
        self.with_blocks(Varying { sides, unit: size_of::<T>() })
    }

    pub(crate) fn with_blocks(mut self, varying: Varying) -> Self {
        if self.call.kind.has_common_counts() {
            let blocks = varying.sides.iter().flat_map(Blocks::ranges);
            let lengths = blocks.map(|block| block.len().wrapping_mul(varying.unit));
            self.call.count = hash(lengths) as u32 as usize;
        }
        Self { varying: Some(Arc::new(varying)), ..self }
    }

    /// Copies the root's data to every rank's. It is always in place.
    #[inline(always)]
    pub fn broadcast(root: usize) -> Self {
        Self::moving(Kind::Broadcast, root)
    }

    /// Gives the root all the ranks' inputs, in the order of their ranks.
    #[inline(always)]
    pub fn gather(root: usize) -> Self {
        Self::moving(Kind::Gather, root)
    }

    /// Gives rank r block r of the root's input.
    #[inline(always)]
    pub fn scatter(root: usize) -> Self {
        Self::moving(Kind::Scatter, root)
    }

    /// Gives every rank all the ranks' inputs, in the order of their ranks.
    #[inline(always)]
    pub fn allgather() -> Self {
        Self::moving(Kind::Allgather, 0)
    }

    /// Sends block r of the input to rank r, and fills block r of the output from rank r.
    #[inline(always)]
    pub fn alltoall() -> Self {
        Self::moving(Kind::Alltoall, 0)
    }

    /// Combines the ranks' inputs element by element, and gives the root the result.
    #[inline(always)]
    pub fn reduce(op: impl Operation<T>, root: usize) -> Self {
        Self::reducing(Kind::Reduce, root, op)
    }

    /// Combines the ranks' inputs element by element. Every rank gets the same bits.
    #[inline(always)]
    pub fn allreduce(op: impl Operation<T>) -> Self {
        Self::reducing(Kind::Allreduce, 0, op)
    }

    /// Combines the ranks' inputs, each of one block per rank, and gives rank r block r.
    #[inline(always)]
    pub fn reduce_scatter(op: impl Operation<T>) -> Self {
        Self::reducing(Kind::ReduceScatter, 0, op)
    }

    /// Gives rank r the inputs of ranks 0 to r, combined.
    #[inline(always)]
    pub fn scan(op: impl Operation<T>) -> Self {
        Self::reducing(Kind::Scan, 0, op)
    }

    /// Gives rank r the inputs of ranks 0 to r − 1, combined. Rank 0's output is left as it is.
    #[inline(always)]
    pub fn exclusive_scan(op: impl Operation<T>) -> Self {
        Self::reducing(Kind::ExclusiveScan, 0, op)
    }

    /// A [`gather`](Self::gather) into these blocks of the root's output. Only the root's matter.
    pub fn gather_varying(output: &Blocks, root: usize) -> Self {
        Self::moving(Kind::GatherVarying, root).varying(None, Some(output))
    }

    /// A [`scatter`](Self::scatter) of these blocks of the root's input. Only the root's matter.
    pub fn scatter_varying(input: &Blocks, root: usize) -> Self {
        Self::moving(Kind::ScatterVarying, root).varying(Some(input), None)
    }

    /// An [`allgather`](Self::allgather) into these blocks. All ranks give the same counts.
    pub fn allgather_varying(output: &Blocks) -> Self {
        Self::moving(Kind::AllgatherVarying, 0).varying(None, Some(output))
    }

    /// A [`reduce_scatter`](Self::reduce_scatter) of these blocks. All ranks give the same counts.
    pub fn reduce_scatter_varying(op: impl Operation<T>, input: &Blocks) -> Self {
        Self::reducing(Kind::ReduceScatterVarying, 0, op).varying(Some(input), None)
    }

    /// An [`alltoall`](Self::alltoall) of these blocks. In place, the two must be the same.
    pub fn alltoall_varying(input: &Blocks, output: &Blocks) -> Self {
        Self::moving(Kind::AlltoallVarying, 0).varying(Some(input), Some(output))
    }

    /// Has a reduction of `f16` or `bf16` accumulate in `f32`, and round only its result. Twice the
    /// bytes travel. It changes nothing for the user's own operation, and is an error for any other
    /// type.
    pub fn accumulate_in_f32(mut self) -> Self {
        if let Reduction::BuiltIn(data_type, op) = self.call.reduction {
            self.call.reduction = Reduction::Widened(data_type, op);
        }
        self
    }
}

impl<T> std::fmt::Debug for Collective<T> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Call { kind, reduction, root, .. } = self.call;
        let mut fields = formatter.debug_struct("Collective");
        fields.field("kind", &kind).field("reduction", &reduction).field("root", &root);
        fields.finish_non_exhaustive()
    }
}
