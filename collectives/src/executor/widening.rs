//! Accumulates 16-bit floats in `f32`.
//!
//! The call is done a chunk at a time: the chunk of each input block is widened into scratch memory,
//! reduced there in place, and rounded into the output. So twice the bytes travel, and the result is
//! rounded only once.

use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use weftlink_engine::Result;

use super::devices::Devices;
use super::{Bound, Plan, Scratch};
use crate::blocks::Varying;
use crate::reduce::finish::finish;
use crate::{Blocks, DataType, Kind, Op};

const HALF: usize = size_of::<f16>();

/// How many bytes of each block are widened at once.
pub(super) fn chunk(kind: Kind, ranks: usize) -> usize {
    ((1 << 20) / kind.blocks_in_size(ranks) / HALF).max(1) * HALF
}

pub(super) struct Widening {
    narrow: Bound,
    /// The bytes of each block of the input.
    blocks: Vec<Range<usize>>,
    /// Which of them this rank gets the result of.
    own: usize,
    data_type: DataType,
    op: Op,
    chunk: usize,
    /// Where the chunk that is in `wide` starts, once there is one.
    start: Option<usize>,
    wide: Scratch,
    /// The elements of `wide` that hold this rank's result.
    result: Range<usize>,
}

impl Widening {
    pub(super) fn new(
        narrow: Bound,
        varying: Option<&Varying>,
        (rank, ranks): (usize, usize),
        (data_type, op): (DataType, Op),
    ) -> Self {
        let (count, whole) = (narrow.call.kind.blocks_in_size(ranks), narrow.whole);
        let block = |rank| varying.map_or(rank * whole..(rank + 1) * whole, |it| it.bytes(0, rank));
        Self {
            narrow,
            blocks: (0..count).map(block).collect(),
            own: if count > 1 { rank } else { 0 },
            data_type,
            op,
            chunk: chunk(narrow.call.kind, ranks),
            start: None,
            wide: Scratch::default(),
            result: 0..0,
        }
    }

    /// Rounds the last chunk into the output, and widens the next. Returns the call on that, and
    /// the counts of its blocks, or `None` at the end.
    ///
    /// # Safety
    /// The buffers are valid and aligned, and none of the last chunk's messages is under way.
    pub(super) unsafe fn next(
        &mut self,
        plan: &Plan,
        devices: &mut Devices,
    ) -> Result<Option<(Bound, Varying)>> {
        let start = match self.start {
            None => 0,
            Some(start) => {
                // SAFETY: the caller's promise.
                unsafe { self.round_off(start, plan, devices) }?;
                if start + self.chunk >= self.narrow.whole {
                    return Ok(None);
                }
                start + self.chunk
            }
        };
        self.start = Some(start);

        let count = |block: &Range<usize>| block.len().saturating_sub(start).min(self.chunk) / HALF;
        let counts: Vec<_> = self.blocks.iter().map(count).collect();
        let packed = Blocks::packed(&counts).expect("a chunk is small");
        let len = packed.extent() * size_of::<f32>();
        let wide: &mut [f32] = bytemuck::cast_slice_mut(&mut self.wide.at_least(len)?[..len]);
        for (block, place) in self.blocks.iter().zip(packed.ranges()).filter(|it| !it.1.is_empty())
        {
            let input = part(self.narrow.input.cast_mut(), block.start + start, place.len() * HALF);
            // SAFETY: the caller's promise.
            let input = unsafe {
                std::slice::from_raw_parts(devices.read(0, input.cast(), input.len())?, input.len())
            };
            match self.data_type {
                DataType::F16 => bytemuck::cast_slice::<_, f16>(input)
                    .convert_to_f32_slice(&mut wide[place.clone()]),
                _ => bytemuck::cast_slice::<_, bf16>(input)
                    .convert_to_f32_slice(&mut wide[place.clone()]),
            }
        }

        self.result = packed.ranges()[self.own].clone();
        let input: *mut [u8] = bytemuck::cast_slice_mut::<_, u8>(wide);
        let result = input.cast::<f32>().wrapping_add(self.result.start).cast();
        let output =
            std::ptr::slice_from_raw_parts_mut(result, self.result.len() * size_of::<f32>());
        let whole = 2 * (self.narrow.whole - start).min(self.chunk);
        let varying = Varying { sides: [packed, Blocks::default()], unit: size_of::<f32>() };
        Ok(Some((Bound { input, output, in_place: true, whole, ..self.narrow }, varying)))
    }

    unsafe fn round_off(&mut self, start: usize, plan: &Plan, devices: &mut Devices) -> Result<()> {
        if plan.contributions == 0 || self.result.is_empty() {
            return Ok(());
        }
        let wide: &mut [f32] = bytemuck::cast_slice_mut(self.wide.bytes());
        let result = &mut wide[self.result.clone()];
        if plan.needs_finishing {
            finish(bytemuck::cast_slice_mut(result), DataType::F32, self.op, plan.contributions);
        }
        let (output, is_f16) =
            (part(self.narrow.output, start, result.len() * HALF), self.data_type == DataType::F16);
        // SAFETY: the caller's promise.
        unsafe {
            devices.write(output, |output| match is_f16 {
                true => {
                    bytemuck::cast_slice_mut::<_, f16>(&mut *output).convert_from_f32_slice(result)
                }
                false => {
                    bytemuck::cast_slice_mut::<_, bf16>(&mut *output).convert_from_f32_slice(result)
                }
            })
        }
    }
}

/// It makes no reference, for the buffer may be a device's.
fn part(buffer: *mut [u8], start: usize, len: usize) -> *mut [u8] {
    assert!(start + len <= buffer.len(), "a chunk overran a buffer");
    std::ptr::slice_from_raw_parts_mut(buffer.cast::<u8>().wrapping_add(start), len)
}
