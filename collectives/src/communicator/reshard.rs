//! Converting a tensor from one layout to another.

use std::ptr::slice_from_raw_parts_mut;
use std::sync::Arc;

use weftlink_engine::{Endpoint, Error, Request, Result, Ticket};
use weftlink_memory::device::Gpu;

use super::Communicator;
use crate::buffers::Lent;
use crate::executor::{Accepted, Resharding};
use crate::reshard::{Conversion, Flaw, Grain, Known, Layout, Planner, Refusal, Stamp};
use crate::{Buffers, Element, OwnedBuffers};

const SIDES: [&str; 2] = ["input", "output"];

/// The input and the output, and their GPUs.
type Bound = ([*mut [u8]; 2], [Option<Gpu>; 2]);

impl Communicator {
    /// Converts a tensor of this `shape` from one [`Layout`] to another. The buffers are
    /// `(&input, &mut output)`, each of the [`shard_len`](Layout::shard_len) of its layout. That of
    /// a mesh which this rank is not in is ignored. What the output held before never matters.
    ///
    /// It is a collective, so ranks that are in neither mesh call it too. The first time, it waits
    /// for all ranks and compares their arguments. After that a rank waits only for those that it
    /// swaps data with.
    ///
    /// # Errors
    /// [`Error::Argument`], [`Error::RankOutOfRange`] or [`Error::Length`] for this rank's own
    /// arguments. If every rank has made that mistake, the communicator still works, and otherwise
    /// the others get [`Error::Mismatch`]. The rest are as for [`run`](Self::run).
    pub fn reshard<T: Element>(
        &self,
        shape: &[usize],
        from: &Layout,
        to: &Layout,
        buffers: impl Buffers<T>,
    ) -> Result<()> {
        // SAFETY: the buffers are borrowed, and `wait` ends all use of them on every exit.
        let ticket = unsafe { self.launch_reshard(shape, [from, to], &buffers.lend()) }?;
        self.channel.endpoint().wait(ticket).map(drop)
    }

    /// Starts a [`reshard`](Self::reshard) on `(input, output)`, which the request then owns. It
    /// gives them back, with any of that call's errors.
    pub fn start_reshard<T: Element, B: OwnedBuffers<T>>(
        &self,
        shape: &[usize],
        from: &Layout,
        to: &Layout,
        mut buffers: B,
    ) -> Request<B> {
        // SAFETY: the request keeps the buffers, untouched, for as long as the ticket is in use.
        unsafe {
            let ticket = self.launch_reshard(shape, [from, to], &buffers.lend());
            Request::adopt(&self.channel, buffers, ticket)
        }
    }

    /// Starts a conversion on raw memory of any kind, or tells the others that this rank cannot.
    ///
    /// # Errors
    /// None that the ticket does not give.
    ///
    /// # Safety
    /// The input and the output have their shards' lengths, or are null. They stay valid, and
    /// otherwise unused, until the ticket has been waited for or cancelled.
    #[doc(hidden)]
    pub unsafe fn start_raw_reshard(
        &self,
        call: Result<(Conversion<'_>, [*mut u8; 2])>,
    ) -> Result<Ticket> {
        let accepted = match call {
            Ok((conversion, starts)) => self.accept(&conversion, |lens| {
                bind_raw(starts, lens.map(|len| len.unwrap_or(0) * conversion.data_type.size()))
            }),
            Err(error) => Err(Refusal { flaw: Flaw::Other, error }),
        };
        // SAFETY: the caller's promise.
        unsafe { Resharding::start(self.channel.endpoint(), &self.group, accepted) }
    }

    /// # Safety
    /// The buffers stay valid, and otherwise unused, until the ticket has been waited for or
    /// cancelled.
    unsafe fn launch_reshard<T: Element>(
        &self,
        shape: &[usize],
        layouts: [&Layout; 2],
        lent: &Lent<T>,
    ) -> Result<Ticket> {
        let conversion = Conversion { shape, data_type: T::TYPE, layouts };
        let accepted = self.accept(&conversion, |lens| bind(lent, lens));
        // SAFETY: the caller's promise.
        unsafe { Resharding::start(self.channel.endpoint(), &self.group, accepted) }
    }

    /// Finds or makes the plan. `bind` is given the elements of the shards that this rank has.
    fn accept(
        &self,
        conversion: &Conversion<'_>,
        bind: impl FnOnce([Option<usize>; 2]) -> Result<Bound>,
    ) -> Result<Accepted, Refusal> {
        let stamp = Stamp::of(conversion);
        let look = |it: &mut Endpoint| self.group.ledger(it).conversions.get(stamp).cloned();
        // SAFETY: the endpoint stays in its place.
        let cached = unsafe { self.channel.endpoint().with_endpoint(look) };
        let (known, is_new) = match cached.filter(|known| known.conversion() == *conversion) {
            Some(known) => (known, false),
            None => {
                conversion.check(self.size())?;
                let plan = Planner::new(conversion, Grain::of(self.chooser())).plan(self.rank());
                (Arc::new(Known::new(conversion, plan)), true)
            }
        };
        let (buffers, gpus) =
            bind(known.plan.lens).map_err(|error| Refusal { flaw: Flaw::Buffers, error })?;
        Ok(Accepted { stamp, known, is_new, buffers, gpus })
    }
}

fn bind<T>(lent: &Lent<T>, lens: [Option<usize>; 2]) -> Result<Bound> {
    let Some(input) = lent.input else {
        return Err(Error::Length(
            "reshard takes an input and an output, and not one buffer".into(),
        ));
    };
    let given = [input.cast_mut(), lent.output];
    for ((name, given), len) in SIDES.into_iter().zip(given).zip(lens) {
        if let Some(len) = len.filter(|&len| len != given.len()) {
            return Err(Error::Length(format!(
                "reshard's {name} has {} elements, but this rank's shard has {len}",
                given.len()
            )));
        }
    }
    let bytes = |side: usize| {
        slice_from_raw_parts_mut(given[side].cast(), lens[side].unwrap_or(0) * size_of::<T>())
    };
    Ok(([bytes(0), bytes(1)], lent.gpus))
}

fn bind_raw(starts: [*mut u8; 2], lens: [usize; 2]) -> Result<Bound> {
    let buffers = [0, 1].map(|side| slice_from_raw_parts_mut(starts[side], lens[side]));
    let mut gpus = [None; 2];
    for side in (0..2).filter(|&side| lens[side] > 0) {
        if starts[side].is_null() {
            let (name, len) = (SIDES[side], lens[side]);
            return Err(Error::Argument(format!("the {name} is NULL, but has {len} bytes")));
        }
        gpus[side] = Gpu::holding(starts[side])?;
        gpus[side].map(|gpu| gpu.allocation_of(buffers[side])).transpose()?;
    }
    let end = |side: usize| starts[side].addr().saturating_add(lens[side]);
    if starts[0].addr().max(starts[1].addr()) < end(0).min(end(1)) {
        return Err(Error::Length("reshard's input and output overlap; keep them apart".into()));
    }
    Ok((buffers, gpus))
}
