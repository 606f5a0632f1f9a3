//! The collectives on slices: each checks its lengths, and runs a [`Call`].

use bytemuck::Pod;
use weftlink_engine::{Error, Result};

use super::Communicator;
use crate::{Call, Collective, Element, Op};

impl Communicator {
    /// Returns when every rank has called it.
    ///
    /// # Errors
    /// [`Error::Mismatch`], [`Error::PeerLost`], [`Error::Abandoned`] or [`Error::Timeout`].
    #[inline]
    pub fn barrier(&self) -> Result<()> {
        self.run_on_slices::<u8>(Collective::Barrier, 0, &[], &mut [])
    }

    /// Copies the root's `data` to every rank's.
    ///
    /// # Errors
    /// [`Error::RankOutOfRange`], or as for [`barrier`](Self::barrier).
    pub fn broadcast<T: Pod>(&self, data: &mut [T], root: usize) -> Result<()> {
        self.run_on_slices(Collective::Broadcast { root }, size_of_val(data), &[], data)
    }

    /// Combines the ranks' inputs element by element. Every rank gets the same bits.
    ///
    /// # Errors
    /// [`Error::Length`], [`Error::UnsupportedOp`], or as for [`barrier`](Self::barrier).
    #[inline]
    pub fn allreduce<T: Element>(&self, input: &[T], output: &mut [T], op: Op) -> Result<()> {
        check_lengths("allreduce", ("output", output.len()), 1, ("input", input.len()))?;
        self.run_on_slices(Collective::Allreduce(T::TYPE, op), input.len(), input, output)
    }

    /// An [`allreduce`](Self::allreduce) whose result replaces its input.
    ///
    /// # Errors
    /// As for that call.
    #[inline]
    pub fn allreduce_in_place<T: Element>(&self, data: &mut [T], op: Op) -> Result<()> {
        self.run_in_place(Collective::Allreduce(T::TYPE, op), data.len(), data, (0, 0))
    }

    /// Combines the ranks' inputs, each of one block per rank, and gives rank r block r.
    ///
    /// # Errors
    /// As for [`allreduce`](Self::allreduce).
    pub fn reduce_scatter<T: Element>(&self, input: &[T], output: &mut [T], op: Op) -> Result<()> {
        check_lengths(
            "reduce-scatter",
            ("input", input.len()),
            self.size(),
            ("output", output.len()),
        )?;
        self.run_on_slices(Collective::ReduceScatter(T::TYPE, op), output.len(), input, output)
    }

    /// A [`reduce_scatter`](Self::reduce_scatter) whose result replaces this rank's own block.
    ///
    /// # Errors
    /// As for that call.
    pub fn reduce_scatter_in_place<T: Element>(&self, data: &mut [T], op: Op) -> Result<()> {
        let block = self.block_len("reduce-scatter", data)?;
        self.run_in_place(
            Collective::ReduceScatter(T::TYPE, op),
            block,
            data,
            (0, self.rank * block),
        )
    }

    /// Gives every rank all the ranks' inputs, in the order of their ranks.
    ///
    /// # Errors
    /// [`Error::Length`], or as for [`barrier`](Self::barrier).
    pub fn allgather<T: Pod>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        check_lengths("allgather", ("output", output.len()), self.size(), ("input", input.len()))?;
        self.run_on_slices(Collective::Allgather, size_of_val(input), input, output)
    }

    /// An [`allgather`](Self::allgather) whose input is this rank's own block of `data`.
    ///
    /// # Errors
    /// As for that call.
    pub fn allgather_in_place<T: Pod>(&self, data: &mut [T]) -> Result<()> {
        let block = self.block_len("allgather", data)?;
        self.run_in_place(
            Collective::Allgather,
            block * size_of::<T>(),
            data,
            (self.rank * block, 0),
        )
    }

    /// Sends block r of the input to rank r, and fills block r of the output from rank r.
    ///
    /// # Errors
    /// As for [`allgather`](Self::allgather).
    pub fn alltoall<T: Pod>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        check_lengths("all-to-all", ("output", output.len()), 1, ("input", input.len()))?;
        let block = self.block_len("all-to-all", input)?;
        self.run_on_slices(Collective::Alltoall, block * size_of::<T>(), input, output)
    }

    /// An [`alltoall`](Self::alltoall) whose result replaces its input.
    ///
    /// # Errors
    /// As for that call.
    pub fn alltoall_in_place<T: Pod>(&self, data: &mut [T]) -> Result<()> {
        let block = self.block_len("all-to-all", data)?;
        self.run_in_place(Collective::Alltoall, block * size_of::<T>(), data, (0, 0))
    }

    fn block_len<T>(&self, call: &str, data: &[T]) -> Result<usize> {
        let (len, ranks) = (data.len(), self.size());
        if !len.is_multiple_of(ranks) {
            let message = format!(
                "{call} needs one block per rank, but {len} elements do not divide among {ranks} ranks"
            );
            return Err(Error::Length(message));
        }
        Ok(len / ranks)
    }

    #[inline(always)]
    fn run_on_slices<T: Pod>(
        &self,
        collective: Collective,
        count: usize,
        input: &[T],
        output: &mut [T],
    ) -> Result<()> {
        // SAFETY: the callers have checked that the slices have the call's lengths.
        unsafe {
            self.run(Call { collective, count }, input.as_ptr().cast(), output.as_mut_ptr().cast())
        }
    }

    /// `starts` is where the input and the output lie in `data`, in elements.
    #[inline(always)]
    fn run_in_place<T: Pod>(
        &self,
        collective: Collective,
        count: usize,
        data: &mut [T],
        starts: (usize, usize),
    ) -> Result<()> {
        let data = data.as_mut_ptr();
        // SAFETY: the callers have checked that both lie within the slice.
        unsafe {
            self.run(
                Call { collective, count },
                data.add(starts.0).cast(),
                data.add(starts.1).cast(),
            )
        }
    }
}

/// Checks that the `whole` has `blocks` times the elements of the `block`.
#[inline(always)]
fn check_lengths(
    call: &str,
    whole: (&str, usize),
    blocks: usize,
    block: (&str, usize),
) -> Result<()> {
    let needed = block.1.saturating_mul(blocks);
    if whole.1 == needed {
        return Ok(());
    }
    Err(Error::Length(format!(
        "{call}'s {} has {} elements, so its {} needs {needed}, but has {}",
        block.0, block.1, whole.0, whole.1
    )))
}
