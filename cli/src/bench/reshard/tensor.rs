//! The tensor that is converted, and how its shards are checked.

use std::ops::Range;

use weftlink::reshard::{Layout, Placement};
use weftlink::{Communicator, Op, Result};

use crate::bench::data::{self, Pattern};
use crate::bench::workloads::Workload;
use crate::conversion::ConversionArguments;
use crate::error::Error;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Method {
    Library,
    /// OneFlow's eager partial-to-broadcast, on the library's send and receive.
    AllPairs,
}

pub(super) struct Tensor<'a> {
    world: &'a Communicator,
    shape: &'a [usize],
    layouts: &'a [Layout; 2],
    /// The destination's, with its partial axes reduced. Only that can be checked.
    reduced: Layout,
    method: Method,
    pattern: Pattern,
    input: Vec<f32>,
    output: Vec<f32>,
    spare: Vec<f32>,
}

fn buffer(len: usize) -> crate::error::Result<Vec<f32>> {
    let bytes = len * size_of::<f32>();
    let mut buffer = data::reserve(bytes).map_err(|_| Error::ShardTooLarge { bytes })?;
    data::poison(&mut buffer, len);
    Ok(buffer)
}

/// Where an element of a shard is in the whole tensor.
fn position(shape: &[usize], shard: &[Range<usize>], mut index: usize) -> usize {
    let (mut position, mut stride) = (0, 1);
    for (len, part) in shape.iter().zip(shard).rev() {
        position += (part.start + index % part.len()) * stride;
        (index, stride) = (index / part.len(), stride * len);
    }
    position
}

impl<'a> Tensor<'a> {
    pub(super) fn new(
        world: &'a Communicator,
        arguments: &'a ConversionArguments,
        layouts: &'a [Layout; 2],
    ) -> crate::error::Result<Self> {
        let ([from, to], shape) = (layouts, &arguments.shape[..]);
        let placements = to.placements().iter().map(|&placement| match placement {
            Placement::Partial(_) => Placement::Broadcast,
            other => other,
        });
        let reduced = arguments.layout(to.mesh(), &Vec::from_iter(placements));
        let output = buffer(to.shard_len(shape, world.rank())?)?;
        Ok(Self {
            input: buffer(from.shard_len(shape, world.rank())?)?,
            spare: buffer(if reduced == *to { 0 } else { output.len() })?,
            output,
            world,
            shape,
            layouts,
            reduced,
            method: Method::Library,
            pattern: Pattern::default(),
        })
    }

    pub(super) fn choose(&mut self, method: Method) -> crate::error::Result<()> {
        self.method = method;
        if method == Method::AllPairs {
            self.spare = buffer(self.output.len())?;
        }
        Ok(())
    }

    /// The sizes and placements of the source's axes.
    fn axes(&self) -> impl Iterator<Item = (usize, Placement)> {
        let from = &self.layouts[0];
        from.mesh().axes().iter().copied().zip(from.placements().iter().copied())
    }

    /// Small enough that any sum of them is exact.
    fn term(&self, term: usize, position: usize) -> f32 {
        let terms = self.layouts[0].mesh().ranks().len() as u64;
        (self.pattern.noise(term, position) % ((1 << f32::MANTISSA_DIGITS) / terms)) as f32
    }

    /// Reduces the terms whose place on the partial axes before these is `outer`.
    fn value(&self, partials: &[(usize, Op)], outer: usize, position: usize) -> f32 {
        let [(size, op), inner @ ..] = partials else { return self.term(outer, position) };
        let values = (0..*size).map(|index| self.value(inner, outer * size + index, position));
        match op {
            Op::Min => values.fold(f32::INFINITY, f32::min),
            Op::Max => values.fold(f32::NEG_INFINITY, f32::max),
            _ => values.sum(),
        }
    }

    fn own_term(&self) -> usize {
        let ranks = self.layouts[0].mesh().ranks();
        let place = ranks.iter().position(|&rank| rank == self.world.rank()).unwrap_or(0);
        let mut stride = ranks.len();
        self.axes().fold(0, |term, (size, placement)| {
            stride /= size;
            let is_partial = matches!(placement, Placement::Partial(_));
            if is_partial { term * size + place / stride % size } else { term }
        })
    }

    /// Every source sends its whole tensor to every destination, which adds them up in turn.
    fn send_all_pairs(&mut self) -> Result<()> {
        let (rank, [from, to]) = (self.world.rank(), self.layouts);
        self.output.fill(0.0);
        for &source in from.mesh().ranks() {
            for &destination in to.mesh().ranks() {
                let term = match (source == rank, destination == rank) {
                    (false, false) => continue,
                    (true, false) => {
                        self.world.send(&self.input, destination, 0)?;
                        continue;
                    }
                    (false, true) => {
                        self.world.recv(&mut self.spare, source, 0)?;
                        &self.spare
                    }
                    (true, true) => &self.input,
                };
                self.output.iter_mut().zip(term).for_each(|(sum, term)| *sum += term);
            }
        }
        Ok(())
    }
}

impl Workload for Tensor<'_> {
    fn prepare(&mut self, _: usize, pattern: Pattern) -> Result<()> {
        self.pattern = pattern;
        let shard = self.layouts[0].shard(self.shape, self.world.rank())?.unwrap_or_default();
        let (mut input, term) = (std::mem::take(&mut self.input), self.own_term());
        for (index, value) in input.iter_mut().enumerate() {
            *value = self.term(term, position(self.shape, &shard, index));
        }
        self.input = input;
        self.output.fill(f32::NAN);
        Ok(())
    }

    fn run(&mut self, iterations: u64) -> Result<()> {
        let [from, to] = self.layouts;
        (0..iterations).try_for_each(|_| match self.method {
            Method::Library => {
                self.world.reshard(self.shape, from, to, (&self.input, &mut self.output))
            }
            Method::AllPairs => self.send_all_pairs(),
        })
    }

    fn count_wrong(&mut self, _: u64) -> Result<u64> {
        let (to, reduced) = (&self.layouts[1], &self.reduced);
        if reduced != to {
            self.world.reshard(self.shape, to, reduced, (&self.output, &mut self.spare))?;
        }
        let shard = to.shard(self.shape, self.world.rank())?.unwrap_or_default();
        let partials = Vec::from_iter(self.axes().filter_map(|axis| match axis {
            (size, Placement::Partial(op)) => Some((size, op)),
            _ => None,
        }));
        let found = if reduced == to { &self.output } else { &self.spare };
        Ok(data::count_wrong(found, |at| {
            self.value(&partials, 0, position(self.shape, &shard, at))
        }))
    }
}
