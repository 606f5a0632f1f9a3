//! All that is checked and worked out before a call moves a byte.

use std::ptr::{slice_from_raw_parts, slice_from_raw_parts_mut};

use weftlink_engine::{Error, Result};

use crate::algorithms::Named;
use crate::group::Group;
use crate::plan::{Algorithm, Cut, Shape};
use crate::reduce::{self, Kernel, finish};
use crate::{Call, DataType, Kind, Op, Question, Reduction};

/// A call on buffers that suit it.
#[derive(Clone, Copy)]
pub(crate) struct Bound {
    pub(crate) call: Call,
    pub(crate) input: *const [u8],
    pub(crate) output: *mut [u8],
    pub(crate) in_place: bool,
    /// The bytes of the vector, or of the longest block that this rank knows of.
    pub(crate) whole: usize,
    /// The bytes of the vector, or of the average block.
    pub(crate) typical: usize,
}

impl Bound {
    /// For a call whose blocks do not vary.
    #[inline(always)]
    pub(crate) fn even(
        group: &Group,
        call: Call,
        input: *const u8,
        output: *mut u8,
    ) -> Result<Self> {
        let (input_len, output_len) = call.bytes(group.rank, group.peers.len())?;
        let whole = call.count.wrapping_mul(call.reduction.element());
        let (from, to) = (input.addr(), output.addr());
        let in_place = from.max(to) < (from + input_len).min(to + output_len);
        let own_block = |shorter: bool| if shorter { group.rank * whole } else { 0 };
        if in_place
            && from + own_block(output_len < input_len) != to + own_block(input_len < output_len)
        {
            return Err(overlap(call));
        }
        let (input, output) =
            (slice_from_raw_parts(input, input_len), slice_from_raw_parts_mut(output, output_len));
        Ok(Self { call, input, output, in_place, whole, typical: whole })
    }
}

impl Bound {
    /// What a collective reads at this rank, and what it writes.
    pub(crate) fn lent(&self, rank: usize, plan: &Plan) -> [*mut [u8]; 2] {
        let nothing = slice_from_raw_parts_mut(self.output.cast(), 0);
        match self.call.kind {
            Kind::Broadcast if rank == self.call.root => [self.output, nothing],
            _ if plan.contributions == 0 => [self.input.cast_mut(), nothing],
            _ => [self.input.cast_mut(), self.output],
        }
    }
}

#[cold]
fn overlap(call: Call) -> Error {
    Error::Length(format!("the input and the output of {call} overlap, but not as in place"))
}

/// How a call is carried out. It holds for any buffers.
#[derive(Clone, Copy)]
pub(crate) struct Plan {
    pub(crate) stamp: u64,
    pub(crate) name: &'static str,
    pub(crate) algorithm: &'static dyn Algorithm,
    pub(crate) cut: Cut,
    /// Those of the first slice.
    pub(crate) rounds: usize,
    pub(crate) scratch_bytes: usize,
    pub(crate) kernel: Kernel,
    /// How many ranks go into this rank's result.
    pub(crate) contributions: usize,
    pub(crate) needs_finishing: bool,
}

/// For a barrier, whose plans may combine empty messages.
unsafe fn no_kernel(_: *mut u8, _: *const u8, _: *const u8, _: usize) {}

fn kernel_for(data_type: DataType, op: Op) -> Result<Kernel> {
    reduce::kernel(data_type, op).ok_or_else(|| {
        let remedy = match op {
            Op::MinLocation | Op::MaxLocation => "use Located values",
            _ if data_type.is_float() => "use an integer type",
            _ => "use min or max with location",
        };
        Error::UnsupportedOp(format!("{op} is not defined for {data_type}; {remedy}"))
    })
}

impl Plan {
    /// The plan of a widened call is that of a chunk of it, in `f32`.
    #[inline(never)]
    pub(crate) fn new(group: &Group, bound: &Bound) -> Result<Self> {
        Self::by(group, bound, None)
    }

    /// The same, with an algorithm and a segment that another process may have chosen.
    pub(crate) fn by(
        group: &Group,
        bound: &Bound,
        chosen: Option<(&'static Named, usize)>,
    ) -> Result<Self> {
        let (Bound { call, mut whole, mut typical, .. }, ranks) = (*bound, group.peers.len());
        if call.root >= ranks {
            return Err(Error::rank_out_of_range(call.root, ranks));
        }
        let chooser = &group.chooser;
        let rounds_off = |data_type: DataType, op| {
            data_type.is_float() && matches!(op, Op::Sum | Op::Product | Op::Average)
        };
        let (kernel, element, is_ordered, op): (Kernel, _, _, _) = match call.reduction {
            Reduction::None if call.kind.reduces() => {
                return Err(Error::UnsupportedOp(format!("{} needs an operation", call.kind)));
            }
            Reduction::None => (no_kernel, 1, false, None),
            Reduction::BuiltIn(data_type, op) => {
                let is_ordered = chooser.tuning.is_reproducible() && rounds_off(data_type, op);
                (kernel_for(data_type, op)?, data_type.size(), is_ordered, Some(op))
            }
            Reduction::Widened(data_type @ (DataType::F16 | DataType::Bf16), op) => {
                kernel_for(data_type, op)?;
                let chunk = super::widening::chunk(call.kind, ranks);
                (whole, typical) = (2 * whole.min(chunk), 2 * typical.min(chunk));
                let is_ordered = chooser.tuning.is_reproducible() && rounds_off(data_type, op);
                (kernel_for(DataType::F32, op)?, size_of::<f32>(), is_ordered, Some(op))
            }
            Reduction::Widened(data_type, _) => {
                let message = format!("only f16 and bf16 accumulate in f32, and not {data_type}");
                return Err(Error::UnsupportedOp(message));
            }
            Reduction::User { element, commutative } => (
                no_kernel,
                element as usize,
                chooser.tuning.is_reproducible() || !commutative,
                None,
            ),
        };
        let question =
            Question { kind: call.kind, len: typical, is_ordered, is_mapped: call.mapped };
        let named = chosen.map_or_else(|| chooser.choose(question), |(named, _)| named);
        let cut = match chosen {
            Some((_, segment)) => Cut::new(named.algorithm, &chooser.hosts, element, segment),
            None => chooser.cut(named, element),
        };
        let shape =
            Shape { root: call.root, ..Shape::first(&chooser.hosts, group.rank, whole, cut) };
        let contributions = match call.kind {
            Kind::Scan => group.rank + 1,
            Kind::ExclusiveScan => group.rank,
            Kind::Reduce if group.rank != call.root => 0,
            _ => ranks,
        };
        Ok(Self {
            stamp: call.fingerprint(),
            name: named.name,
            algorithm: named.algorithm,
            cut,
            rounds: named.algorithm.rounds(&shape),
            scratch_bytes: named.algorithm.scratch_bytes(&shape),
            kernel,
            contributions,
            needs_finishing: op.is_some_and(|op| finish::is_needed(op, contributions)),
        })
    }
}
