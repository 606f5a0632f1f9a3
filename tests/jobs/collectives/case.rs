//! Makes one collective call, and compares it with the reference.

use bytemuck::{cast_slice, cast_slice_mut};
use weftlink::{Communicator, Result};
use weftlink_collectives::{Call, Collective};

use super::reference::{Number, Reference};
use crate::harness::{Guarded, Memory, assert_same};

/// Ranks must agree on all but `in_place` and `memory`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Case {
    pub(super) collective: Collective,
    /// The elements of one block, or of the whole where there are no blocks.
    pub(super) count: usize,
    pub(super) seed: u64,
    pub(super) in_place: bool,
    pub(super) memory: Memory,
}

impl Case {
    pub(super) fn check<T: Number>(self, world: &Communicator) {
        println!("{self:?}");
        let reference = Reference::<T>::new(self.collective, self.count, world.size(), self.seed);
        let (input, output) = (reference.input(world.rank()), reference.output(world.rank()));
        let (input, output): (&[u8], &[u8]) = (cast_slice(&input), cast_slice(&output));

        if self.in_place || matches!(self.collective, Collective::Broadcast { .. }) {
            let start = |len: usize, other: usize| if len < other { world.rank() * len } else { 0 };
            let (from, to) = (start(input.len(), output.len()), start(output.len(), input.len()));
            let mut data = Guarded::new(input.len().max(output.len()), self.memory);
            data[from..][..input.len()].copy_from_slice(input);
            self.call_in_place::<T>(world, &mut data, from, to).unwrap();
            assert_same(&data[to..][..output.len()], output, "the output");
            if output.len() < input.len() {
                let end = to + output.len();
                assert_same(&data[..to], &input[..to], "the blocks before this rank's");
                assert_same(&data[end..], &input[end..], "the blocks after this rank's");
            }
        } else {
            let source = Guarded::holding(input, self.memory);
            let mut target = Guarded::new(output.len(), self.memory);
            self.call::<T>(world, &source, &mut target).unwrap();
            assert_same(&target, output, "the output");
            assert_same(&source, input, "the input");
        }
    }

    fn call<T: Number>(self, world: &Communicator, input: &[u8], output: &mut [u8]) -> Result<()> {
        if !input.as_ptr().cast::<T>().is_aligned() {
            // SAFETY: the reference gave both slices the call's lengths.
            return unsafe { world.run(self.raw::<T>(), input.as_ptr(), output.as_mut_ptr()) };
        }
        let (input, output) = (cast_slice::<u8, T>(input), cast_slice_mut(output));
        match self.collective {
            Collective::Allreduce(_, op) => world.allreduce(input, output, op),
            Collective::ReduceScatter(_, op) => world.reduce_scatter(input, output, op),
            Collective::Allgather => world.allgather(input, output),
            Collective::Alltoall => world.alltoall(input, output),
            other => unimplemented!("{other:?} has no separate input"),
        }
    }

    /// The input starts at byte `from`, and the output at byte `to`.
    fn call_in_place<T: Number>(
        self,
        world: &Communicator,
        data: &mut [u8],
        from: usize,
        to: usize,
    ) -> Result<()> {
        if !data.as_ptr().cast::<T>().is_aligned() {
            let data = data.as_mut_ptr();
            // SAFETY: the input and the output both lie within the slice.
            return unsafe { world.run(self.raw::<T>(), data.add(from), data.add(to)) };
        }
        let data = cast_slice_mut::<u8, T>(data);
        match self.collective {
            Collective::Broadcast { root } => world.broadcast(data, root),
            Collective::Allreduce(_, op) => world.allreduce_in_place(data, op),
            Collective::ReduceScatter(_, op) => world.reduce_scatter_in_place(data, op),
            Collective::Allgather => world.allgather_in_place(data),
            Collective::Alltoall => world.alltoall_in_place(data),
            other => unimplemented!("{other:?} has no data"),
        }
    }

    fn raw<T>(self) -> Call {
        let count = match self.collective {
            Collective::Allreduce(..) | Collective::ReduceScatter(..) => self.count,
            _ => self.count * size_of::<T>(),
        };
        Call { collective: self.collective, count }
    }
}
