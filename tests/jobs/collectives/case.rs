//! Makes one collective call, and compares it with the reference.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use weftlink::{
    Blocks, Collective, Communicator, Op, Operation, OwnedBuffers, Pod, Result, SharedBuffer,
};
use weftlink_collectives::{Call, Kind};

use super::reference::{Arithmetic, Number, Reference};
use crate::harness::{Guarded, Memory, assert_same};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Form {
    Blocking,
    Owned,
    Scoped,
    Persistent,
}

/// Ranks must agree on all but `in_place`, `memory`, and a `form` that is not persistent.
#[derive(Clone, Copy, Debug)]
pub(super) struct Case {
    pub(super) kind: Kind,
    pub(super) root: usize,
    /// The elements of the vector or of one block, or the most that a varying block has.
    pub(super) count: usize,
    pub(super) seed: u64,
    pub(super) form: Form,
    pub(super) in_place: bool,
    /// Of the input and the output.
    pub(super) memory: [Memory; 2],
}

/// A rank's buffers. In place there is no input.
struct Data<T> {
    input: Option<Vec<T>>,
    output: Vec<T>,
}

fn shared<T: Pod>(data: &[T]) -> SharedBuffer<T> {
    let mut buffer = SharedBuffer::zeroed(data.len()).unwrap();
    buffer.copy_from_slice(data);
    buffer
}

impl Case {
    pub(super) fn check_number<T: Number>(self, world: &Communicator, op: Op) {
        let arithmetic = Arithmetic {
            random: &|random| T::random(random, op),
            combine: &|left, right| left.combine(right, op),
            finish: &|sum, ranks| sum.finish(op, ranks),
        };
        let mut raw = Call::new(self.kind, self.count * size_of::<T>()).rooted_at(self.root);
        if self.kind.reduces() {
            raw = Call { count: self.count, ..raw }.reducing(T::TYPE, op);
        }
        let raw = (!self.kind.is_varying()).then_some(raw);
        self.check(world, &arithmetic, &|blocks| self.collective(op, blocks), raw);
    }

    pub(super) fn collective<T: Pod>(
        self,
        op: impl Operation<T>,
        [input, output]: &[Blocks; 2],
    ) -> Collective<T> {
        match self.kind {
            Kind::Broadcast => Collective::broadcast(self.root),
            Kind::Allreduce => Collective::allreduce(op),
            Kind::ReduceScatter => Collective::reduce_scatter(op),
            Kind::Allgather => Collective::allgather(),
            Kind::Alltoall => Collective::alltoall(),
            Kind::Reduce => Collective::reduce(op, self.root),
            Kind::Gather => Collective::gather(self.root),
            Kind::Scatter => Collective::scatter(self.root),
            Kind::Scan => Collective::scan(op),
            Kind::ExclusiveScan => Collective::exclusive_scan(op),
            Kind::GatherVarying => Collective::gather_varying(output, self.root),
            Kind::ScatterVarying => Collective::scatter_varying(input, self.root),
            Kind::AllgatherVarying => Collective::allgather_varying(output),
            Kind::ReduceScatterVarying => Collective::reduce_scatter_varying(op, input),
            Kind::AlltoallVarying => Collective::alltoall_varying(input, output),
            other => unimplemented!("{other} has no data"),
        }
    }

    /// `raw` is the same call for the C API's entry, which takes buffers at odd addresses.
    pub(super) fn check<T: Pod + Send>(
        self,
        world: &Communicator,
        arithmetic: &Arithmetic<'_, T>,
        collective: &dyn Fn(&[Blocks; 2]) -> Collective<T>,
        raw: Option<Call>,
    ) {
        println!("{self:?}");
        let (rank, kind) = (world.rank(), self.kind);
        let reference =
            Reference::new((kind, self.root, self.count), world.size(), self.seed, arithmetic);
        let blocks = reference.blocks(rank);
        let extent = |side: usize| blocks[side].iter().map(|block| block.end).max().unwrap_or(0);
        let in_place = match kind {
            Kind::Broadcast => true,
            Kind::AlltoallVarying => self.in_place && Reference::<T>::is_symmetric(self.seed),
            _ => self.in_place,
        };
        let starts = [0, 1].map(|side| match blocks[1 - side].get(rank) {
            Some(own) if in_place && blocks[side].len() == 1 => own.start,
            _ => 0,
        });

        let poison = bytemuck::pod_read_unaligned(&vec![0xee; size_of::<T>()]);
        let mut data = Data {
            input: (!in_place).then(|| vec![poison; extent(0)]),
            output: vec![poison; extent(1).max(if in_place { extent(0) } else { 0 })],
        };
        reference
            .fill_input(rank, &mut data.input.as_mut().unwrap_or(&mut data.output)[starts[0]..]);
        let mut expected = data.output.clone();
        reference.fill_output(rank, &mut expected[starts[1]..], arithmetic);
        if kind == Kind::Broadcast && rank == self.root {
            data.output.copy_from_slice(&expected);
        }

        let as_blocks = |ranges: &Vec<Range<usize>>| {
            let (counts, starts): (Vec<_>, Vec<_>) =
                ranges.iter().map(|it| (it.len(), it.start)).unzip();
            Blocks::at(&counts, &starts).unwrap()
        };
        let collective = collective(&blocks.each_ref().map(as_blocks));
        let check =
            |output: &[T]| assert_same(cast_slice(output), cast_slice(&expected), "the output");
        match self.form {
            Form::Owned | Form::Persistent => self.call_owned(world, &collective, data, &check),
            _ => self.call_borrowed(world, &collective, data, raw.map(|raw| (raw, starts)), &check),
        }
        .unwrap();
    }

    fn call_borrowed<T: Pod>(
        self,
        world: &Communicator,
        collective: &Collective<T>,
        data: Data<T>,
        raw: Option<(Call, [usize; 2])>,
        check: &dyn Fn(&[T]),
    ) -> Result<()> {
        let is_odd = |memory| matches!(memory, Memory::Odd | Memory::SharedOdd);
        let raw =
            raw.filter(|_| self.form == Form::Blocking && self.memory.into_iter().any(is_odd));
        let memory = self.memory.map(|memory| match memory {
            Memory::Odd if raw.is_none() => Memory::Heap,
            Memory::SharedOdd if raw.is_none() => Memory::Shared,
            memory => memory,
        });
        let source =
            data.input.as_ref().map(|input| Guarded::holding(cast_slice(input), memory[0]));
        let mut target = Guarded::holding(cast_slice(&data.output), memory[1]);
        if let Some((call, starts)) = raw {
            let start = target.as_mut_ptr();
            let [input, output] = starts.map(|at| start.wrapping_add(at * size_of::<T>()));
            let input = source.as_ref().map_or(input.cast_const(), |source| source.as_ptr());
            // SAFETY: the reference gave the buffers the call's lengths.
            unsafe { world.run_raw(call, input, output) }?;
        } else {
            let input = source.as_ref().map(|source| cast_slice::<u8, T>(source));
            let output = cast_slice_mut::<u8, T>(&mut target);
            match (self.form, input) {
                (Form::Blocking, None) => world.run(collective, output),
                (Form::Blocking, Some(input)) => world.run(collective, (input, output)),
                (_, None) => {
                    world.scope(|scope| world.start_in(scope, collective, output).map(drop))
                }
                (_, Some(input)) => world.scope(|scope| {
                    world.start_in(scope, collective, (input, output))?.wait().map(|it| check(it))
                }),
            }?;
        }
        let mut output = data.output;
        cast_slice_mut(&mut output).copy_from_slice(&target);
        check(&output);
        if let Some((source, input)) = source.zip(data.input) {
            assert_same(&source, cast_slice(&input), "the input");
        }
        Ok(())
    }

    fn call_owned<T: Pod + Send>(
        self,
        world: &Communicator,
        collective: &Collective<T>,
        Data { input, output }: Data<T>,
        check: &dyn Fn(&[T]),
    ) -> Result<()> {
        let fresh = input.clone().unwrap_or_else(|| output.clone());
        macro_rules! call {
            ($buffers:expr $(, $output:tt)?) => {
                check(&self.call_with(world, collective, $buffers, &fresh)?$(.$output)?)
            };
        }
        match (input, self.memory.map(|it| matches!(it, Memory::Shared | Memory::SharedOdd))) {
            (None, [_, false]) => call!(output),
            (None, [_, true]) => call!(shared(&output)),
            (Some(input), [false, false]) => call!((input, output), 1),
            (Some(input), [false, true]) => call!((input, shared(&output)), 1),
            (Some(input), [true, false]) => call!((shared(&input), output), 1),
            (Some(input), [true, true]) => call!((shared(&input), shared(&output)), 1),
        }
        Ok(())
    }

    /// A persistent one first runs on other data.
    fn call_with<T: Pod, B: OwnedBuffers<T>>(
        self,
        world: &Communicator,
        collective: &Collective<T>,
        buffers: B,
        fresh: &[T],
    ) -> Result<B> {
        let (result, buffers) = if self.form == Form::Owned {
            world.start(collective, buffers).wait()
        } else {
            let mut persistent = world.persistent(collective, buffers)?;
            persistent.input_mut()?.reverse();
            persistent.start()?;
            persistent.wait()?;
            persistent.input_mut()?.copy_from_slice(fresh);
            persistent.start()?;
            persistent.into_buffers()
        };
        result.map(|()| buffers)
    }
}
