//! Collectives whose types are known only at run time, on raw memory of any kind.

use std::ptr::slice_from_raw_parts;

use weftlink_engine::{Error, Result, Ticket};
use weftlink_memory::device::Gpu;

use super::Communicator;
use crate::blocks::Varying;
use crate::executor::{Bound, Plan};
use crate::reduce::UserKernel;
use crate::{Blocks, Call, Collective, Reduction};

/// A call, with all that a [`Collective`] and its buffers would say.
#[doc(hidden)]
pub struct Untyped {
    /// If the blocks vary, its count is the elements of a side that is one block.
    pub call: Call,
    /// The blocks of the input and of the output, if they vary, and the bytes in their elements.
    pub blocks: ([Blocks; 2], usize),
    /// For [`Reduction::User`].
    pub user: Option<UserKernel>,
    /// The call is in place if the shorter of these is this rank's block of the longer.
    pub input: *const u8,
    /// Neither is null.
    pub output: *mut u8,
}

/// An [`Untyped`] call that has been checked and planned.
#[doc(hidden)]
pub struct Planned {
    communicator: Communicator,
    collective: Collective<u8>,
    plan: Plan,
    bound: Bound,
    gpus: [Option<Gpu>; 2],
}

impl Communicator {
    /// Checks and plans a call. Nothing is sent, and the buffers are not touched.
    ///
    /// # Errors
    /// As for [`start_in`](Self::start_in), or [`Error::System`] for a buffer that overruns its
    /// device's allocation.
    #[doc(hidden)]
    pub fn plan(&self, untyped: Untyped) -> Result<Planned> {
        let Untyped { call, blocks: (sides, unit), user, input, output } = untyped;
        let mut collective = Collective::untyped(call, user);
        let bound = if call.kind.is_varying() {
            let varying = Varying { sides, unit };
            collective.call.count = 0;
            collective = collective.with_blocks(varying.clone());
            self.bind_addresses(collective.call, &varying, call.count, [input, output])?
        } else {
            Bound::even(&self.group, call, input, output)?
        };
        let mut gpus = [None; 2];
        for (gpu, bytes) in gpus.iter_mut().zip([bound.input, bound.output.cast_const()]) {
            if bytes.is_empty() {
                continue;
            } else if matches!(call.reduction, Reduction::Widened(..)) && bytes.addr() % 2 != 0 {
                return Err(Error::Argument("a buffer of 16-bit floats is not aligned".to_owned()));
            }
            *gpu = Gpu::holding(bytes.cast())?;
            gpu.map(|gpu| gpu.allocation_of(bytes)).transpose()?;
        }
        self.check_delegate_reaches(gpus)?;
        let plan = Plan::new(&self.group, &bound)?;
        Ok(Planned { communicator: self.share(), collective, plan, bound, gpus })
    }

    /// Takes each buffer to be as long as its blocks need, or as `count`.
    fn bind_addresses(
        &self,
        call: Call,
        varying: &Varying,
        count: usize,
        starts: [*const u8; 2],
    ) -> Result<Bound> {
        // Asked as if there were two ranks, since one block for each of one rank is not one block.
        let blocks: [_; 2] = call.kind.blocks(self.rank() == call.root, 2).into();
        let lens = [0, 1].map(|side| [0, count, varying.sides[side].extent()][blocks[side]]);
        let bytes = |side: usize| {
            let len =
                lens[side].checked_mul(varying.unit).filter(|&len| len <= isize::MAX as usize);
            len.map(|len| slice_from_raw_parts(starts[side], len))
                .ok_or_else(|| Error::Length(format!("{} is larger than any buffer", call.kind)))
        };
        let [input, output] = [bytes(0)?, bytes(1)?];
        let end = |bytes: *const [u8]| bytes.addr().saturating_add(bytes.len());
        let side = |side: usize| (starts[side].cast_mut(), lens[side]);
        let apart = self.bind_varying(call, varying, Some((starts[0], lens[0])), side(1))?;
        if input.addr().max(output.addr()) >= end(input).min(end(output)) {
            return Ok(apart);
        }
        let in_place = self.bind_varying(call, varying, None, side(usize::from(blocks[1] == 2)))?;
        if (in_place.input.addr(), in_place.output.addr()) != (input.addr(), output.addr()) {
            let cause = format!("{}'s input and output overlap, but not as in place", call.kind);
            return Err(Error::Length(cause));
        }
        Ok(in_place)
    }
}

impl Planned {
    /// The name of its algorithm.
    pub fn algorithm(&self) -> &'static str {
        self.plan.name
    }

    /// Plans it as [`Communicator::persistent`] would, which is a collective.
    ///
    /// # Errors
    /// As for that call.
    pub fn make_persistent(&mut self) -> Result<()> {
        self.bound.call.mapped = self.communicator.can_all_map(&self.bound)?;
        self.plan = Plan::new(&self.communicator.group, &self.bound)?;
        Ok(())
    }

    /// Runs it to its end.
    ///
    /// # Errors
    /// As for [`Communicator::run`].
    ///
    /// # Safety
    /// The buffers are valid, and nothing else uses them during the call.
    pub unsafe fn run(&self) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            self.communicator.run_planned(&self.collective, (self.plan, self.bound), self.gpus)
        }
    }

    /// Starts it.
    ///
    /// # Safety
    /// The buffers stay valid, and otherwise unused, until the ticket has been waited for or
    /// cancelled.
    pub unsafe fn start(&self) -> Ticket {
        // SAFETY: the caller's promise.
        unsafe { self.communicator.launch(&self.collective, (self.plan, self.bound), self.gpus) }
    }
}
