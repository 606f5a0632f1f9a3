//! Checks that buffers suit a collective, and works out its count from them.

use std::ptr::{slice_from_raw_parts, slice_from_raw_parts_mut};

use weftlink_engine::{Error, Result};

use super::Communicator;
use crate::blocks::Varying;
use crate::buffers::Lent;
use crate::executor::Bound;
use crate::{Call, Collective, Kind, Reduction};

const SIDES: [&str; 2] = ["input", "output"];

impl Communicator {
    pub(super) fn bind<T>(&self, collective: &Collective<T>, lent: &Lent<T>) -> Result<Bound> {
        let Some(varying) = &collective.varying else {
            let (call, input, output) = self.count(collective.call, lent)?;
            return Bound::even(&self.group, call, input, output);
        };
        let input = lent.input.map(|input| (input.cast(), input.len()));
        self.bind_varying(collective.call, varying, input, (lent.output.cast(), lent.output.len()))
    }

    /// For blocks of one length. Returns the whole call, and where its input and output start.
    #[inline(always)]
    pub(super) fn count<T>(
        &self,
        call: Call,
        lent: &Lent<T>,
    ) -> Result<(Call, *const u8, *mut u8)> {
        let (kind, data) = (call.kind, lent.output.cast::<T>());
        let blocks: [_; 2] = kind.blocks(self.rank() == call.root, self.size()).into();
        let (count, input, output) = match lent.input {
            Some(_) if kind == Kind::Broadcast => {
                return Err(Error::Length("a broadcast takes one buffer, and not two".to_owned()));
            }
            Some(input) => {
                (block_of_two(kind, [input.len(), lent.output.len()], blocks)?, input.cast(), data)
            }
            None => {
                let count = block_of(kind, lent.output.len(), blocks[0].max(blocks[1]))?;
                let start = |side: usize| {
                    let is_own_block = blocks[side] == 1 && blocks[1 - side] > 1;
                    data.wrapping_add(if is_own_block { self.rank() * count } else { 0 })
                };
                (count, start(0).cast_const(), start(1))
            }
        };
        let count = if call.reduction == Reduction::None { count * size_of::<T>() } else { count };
        Ok((Call { count, ..call }, input.cast(), output.cast()))
    }

    /// The buffers' lengths are in elements.
    pub(super) fn bind_varying(
        &self,
        call: Call,
        varying: &Varying,
        input: Option<(*const u8, usize)>,
        (output, output_len): (*mut u8, usize),
    ) -> Result<Bound> {
        let (kind, rank, ranks, unit) = (call.kind, self.rank(), self.size(), varying.unit);
        let refuse = |cause: String| Err(Error::Length(format!("{kind}'s {cause}")));
        // Asked as if there were two ranks, since one block for each of one rank is not one block.
        let blocks: [_; 2] = kind.blocks(rank == call.root, 2).into();
        let (start, input_len) = input.unwrap_or((output, output_len));
        let mut buffers = [(start, input_len), (output.cast_const(), output_len)];

        let mut own = [None, None];
        for side in (0..2).filter(|&side| blocks[side] == 2) {
            let (given, name, len) = (&varying.sides[side], SIDES[side], buffers[side].1);
            let (count, extent) = (given.ranges().len(), given.extent());
            if count != ranks {
                return refuse(format!("{name} has {count} blocks, but there are {ranks} ranks"));
            } else if extent > len {
                return refuse(format!("{name} has {len} elements, but its blocks need {extent}"));
            }
            own[side] = Some(given.ranges()[rank].clone());
        }
        if input.is_none() && blocks == [2, 2] && varying.sides[0] != varying.sides[1] {
            return refuse("input and output must have the same blocks in place".to_owned());
        }
        for side in 0..2 {
            let Some(other) = &own[1 - side] else { continue };
            if input.is_none() && blocks[side] == 1 {
                buffers[side] = (start.wrapping_add(other.start * unit), other.len());
            }
            let len = own[side].as_ref().map_or(buffers[side].1, |block| block.len());
            if len != other.len() {
                let (name, count) = (SIDES[side], other.len());
                return refuse(format!(
                    "{name} has {len} elements for this rank's own block, whose count is {count}"
                ));
            }
        }

        let bytes = |side: usize| if blocks[side] == 0 { 0 } else { buffers[side].1 * unit };
        let (whole, typical) = match own {
            [None, None] => (bytes(0).max(bytes(1)), 0),
            _ => (varying.lengths().max().unwrap_or(0), varying.lengths().sum::<usize>() / ranks),
        };
        Ok(Bound {
            call,
            input: slice_from_raw_parts(buffers[0].0, bytes(0)),
            output: slice_from_raw_parts_mut(buffers[1].0.cast_mut(), bytes(1)),
            in_place: input.is_none(),
            whole,
            typical,
        })
    }
}

/// The elements in each of a buffer's blocks.
#[inline(always)]
fn block_of(kind: Kind, len: usize, blocks: usize) -> Result<usize> {
    match blocks {
        0 => Ok(0),
        1 => Ok(len),
        _ if len.is_multiple_of(blocks) => Ok(len / blocks),
        _ => Err(Error::Length(format!(
            "{kind} needs one block per rank, but {len} elements do not divide among {blocks} ranks"
        ))),
    }
}

/// The same, for an input and an output that have to agree. A side with no blocks is ignored.
#[inline(always)]
fn block_of_two(kind: Kind, lens: [usize; 2], blocks: [usize; 2]) -> Result<usize> {
    let short = usize::from(blocks[0] == 0 || (1..blocks[0]).contains(&blocks[1]));
    let long = 1 - short;
    let needed = lens[short].saturating_mul(if blocks[short] == 1 { blocks[long] } else { 1 });
    if blocks[long] == 0 || lens[long] == needed {
        return block_of(kind, lens[short], blocks[short]);
    }
    Err(Error::Length(format!(
        "{kind}'s {} has {} elements, so its {} needs {needed}, but has {}",
        SIDES[short], lens[short], SIDES[long], lens[long]
    )))
}
