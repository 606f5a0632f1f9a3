//! Meshes of ranks, and how a tensor lies on one.

use std::fmt;
use std::ops::Range;

use weftlink_engine::{Error, Result};

use super::{Flaw, Refusal};
use crate::{Op, hash};

/// How many runs of consecutive ranks a message shows.
const RUNS_SHOWN: usize = 8;

/// Some ranks of a communicator, arranged in a grid. It is checked where it is used.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Mesh {
    pub(super) digest: u64,
    pub(super) axes: Vec<usize>,
    pub(super) ranks: Vec<usize>,
}

impl Mesh {
    /// A grid whose axes have these sizes. The ranks fill it with the last axis varying fastest.
    pub fn new(
        axes: impl IntoIterator<Item = usize>,
        ranks: impl IntoIterator<Item = usize>,
    ) -> Self {
        let (axes, ranks) = (Vec::from_iter(axes), Vec::from_iter(ranks));
        let digest = hash([axes.len()].iter().chain(&axes).chain(&ranks).copied());
        Self { digest, axes, ranks }
    }

    /// A mesh of one axis.
    pub fn line(ranks: impl IntoIterator<Item = usize>) -> Self {
        let ranks = Vec::from_iter(ranks);
        Self::new([ranks.len()], ranks)
    }

    /// The size of each axis.
    pub fn axes(&self) -> &[usize] {
        &self.axes
    }

    /// Its ranks, with the last axis varying fastest.
    pub fn ranks(&self) -> &[usize] {
        &self.ranks
    }

    /// `name` is what an error calls it.
    fn check(&self, name: &str) -> Result<(), Refusal> {
        let (axes, listed) = (&self.axes, self.ranks.len());
        let places = axes.iter().fold(1, |places: usize, &size| places.saturating_mul(size));
        if places == 0 {
            return Err(Flaw::Mesh.because(format!("{name} is empty; give it at least one rank")));
        } else if places != listed {
            return Err(Flaw::Mesh.because(format!(
                "{name} has axes of {axes:?}, and so needs {places} ranks, but lists {listed}"
            )));
        }
        let mut sorted = self.ranks.clone();
        sorted.sort_unstable();
        sorted.windows(2).find(|pair| pair[0] == pair[1]).map_or(Ok(()), |pair| {
            let cause = format!("rank {} is listed twice in {name}; list each once", pair[0]);
            Err(Flaw::RankTwice.because(cause))
        })
    }
}

/// How a tensor lies along one axis of a mesh.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Placement {
    /// Each rank has a part of this dimension: OneFlow's S, and DTensor's `Shard`.
    Split(usize),
    /// Each has the same values: B, or `Replicate`.
    Broadcast,
    /// The tensor is the [`Sum`](Op::Sum), [`Min`](Op::Min) or [`Max`](Op::Max) of what the ranks
    /// have: P, or `Partial`.
    Partial(Op),
}

/// A mesh, and a [`Placement`] for each of its axes. It is checked where it is used.
///
/// A rank's *shard* is the block of the tensor that its splits leave it, stored by itself with the
/// last dimension varying fastest. If several axes split one dimension, each cuts up the parts that
/// the one before it has made. If several are partial, the last is reduced first.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub(super) mesh: Mesh,
    pub(super) placements: Vec<Placement>,
    is_chunked: bool,
}

impl Layout {
    /// It splits by OneFlow's rule: the parts differ by at most one, and the longer come first. So
    /// 5 rows on 4 ranks are 2, 1, 1 and 1.
    pub fn new(mesh: &Mesh, placements: impl IntoIterator<Item = Placement>) -> Self {
        Self { mesh: mesh.clone(), placements: Vec::from_iter(placements), is_chunked: false }
    }

    /// The same, but it splits as `torch.chunk` and DTensor do: each part is the quotient rounded
    /// up, until nothing is left. So 5 rows on 4 ranks are 2, 2, 1 and 0.
    #[must_use]
    pub fn chunked(self) -> Self {
        Self { is_chunked: true, ..self }
    }

    /// Where it lies.
    pub fn mesh(&self) -> &Mesh {
        &self.mesh
    }

    /// One for each axis of the mesh.
    pub fn placements(&self) -> &[Placement] {
        &self.placements
    }

    /// What a rank has of each dimension of a tensor, or `None` if it is not in the mesh.
    ///
    /// # Errors
    /// [`Error::Argument`] if the layout makes no sense, or none for this shape.
    pub fn shard(&self, shape: &[usize], rank: usize) -> Result<Option<Vec<Range<usize>>>> {
        self.check("the", shape).map_err(|refusal| refusal.error)?;
        let Some(place) = self.mesh.ranks.iter().position(|&it| it == rank) else {
            return Ok(None);
        };
        let mut shard = Vec::from_iter(shape.iter().map(|&len| 0..len));
        for Axis { placement, size, stride } in self.axes() {
            if let Placement::Split(dimension) = placement {
                shard[dimension] = self.part(&shard[dimension], place / stride % size, size);
            }
        }
        Ok(Some(shard))
    }

    /// The elements in a rank's [`shard`](Self::shard). A rank that is not in the mesh has none.
    ///
    /// # Errors
    /// As for that call, or [`Error::Length`] if no buffer can be so long.
    pub fn shard_len(&self, shape: &[usize], rank: usize) -> Result<usize> {
        let Some(shard) = self.shard(shape, rank)? else { return Ok(0) };
        volume(shard.iter().map(Range::len))
            .ok_or_else(|| Error::Length(format!("a shard of {shape:?} is larger than any buffer")))
    }

    /// `which` is "the source" or the like.
    pub(super) fn check(&self, which: &str, shape: &[usize]) -> Result<(), Refusal> {
        self.mesh.check(&format!("{which} mesh"))?;
        let (axes, given) = (self.mesh.axes.len(), self.placements.len());
        let refuse =
            |cause: String| Err(Flaw::Placement.because(format!("{which} layout {cause}")));
        if axes != given {
            return refuse(format!("needs one placement for each of {axes} axes, but has {given}"));
        }
        self.placements.iter().try_for_each(|placement| match *placement {
            Placement::Split(dimension) if dimension >= shape.len() => refuse(format!(
                "splits dimension {dimension}, which a tensor of {shape:?} does not have; \
                 dimensions count from 0"
            )),
            Placement::Partial(op) if !matches!(op, Op::Sum | Op::Min | Op::Max) => {
                refuse(format!("is partial by {op}; use sum, min or max"))
            }
            _ => Ok(()),
        })
    }

    /// For a layout that has been checked.
    pub(super) fn axes(&self) -> impl Iterator<Item = Axis> {
        let mut stride = self.mesh.ranks.len();
        self.placements.iter().zip(&self.mesh.axes).map(move |(&placement, &size)| {
            stride /= size;
            Axis { placement, size, stride }
        })
    }

    /// One of the `parts` that a split makes.
    pub(super) fn part(&self, whole: &Range<usize>, index: usize, parts: usize) -> Range<usize> {
        if !self.is_chunked {
            return balanced(whole, index, parts);
        }
        let start = |index| whole.len().div_ceil(parts).saturating_mul(index).min(whole.len());
        whole.start + start(index)..whole.start + start(index + 1)
    }

    /// Of all but the mesh.
    pub(super) fn digest(&self) -> u64 {
        let words = self.placements.iter().flat_map(|placement| match *placement {
            Placement::Split(dimension) => [0, dimension],
            Placement::Broadcast => [1, 0],
            Placement::Partial(op) => [2, op as usize],
        });
        hash(words.chain([self.is_chunked.into()]))
    }
}

pub(super) struct Axis {
    pub(super) placement: Placement,
    pub(super) size: usize,
    /// How far apart its neighbours are in the mesh's list of ranks.
    pub(super) stride: usize,
}

/// One of `parts` nearly equal ones.
pub(super) fn balanced(whole: &Range<usize>, index: usize, parts: usize) -> Range<usize> {
    let start = |index: usize| whole.len() / parts * index + index.min(whole.len() % parts);
    whole.start + start(index)..whole.start + start(index + 1)
}

/// Their product, if a buffer can be that long.
pub(super) fn volume(lens: impl IntoIterator<Item = usize>) -> Option<usize> {
    Some(lens.into_iter().fold(1, usize::saturating_mul)).filter(|&it| it <= isize::MAX as usize)
}

impl fmt::Display for Placement {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Split(dimension) => write!(formatter, "S{dimension}"),
            Self::Broadcast => write!(formatter, "B"),
            Self::Partial(op) => write!(formatter, "P({op})"),
        }
    }
}

impl fmt::Display for Mesh {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.axes.len() > 1 {
            let sizes = Vec::from_iter(self.axes.iter().map(usize::to_string));
            write!(formatter, "a {} mesh of ", sizes.join("x"))?;
        }
        let runs = self.ranks.chunk_by(|&rank, &next| rank.checked_add(1) == Some(next));
        let words = runs.take(RUNS_SHOWN + 1).enumerate().map(|(index, run)| match run {
            _ if index == RUNS_SHOWN => "...".to_owned(),
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        let plural = if self.ranks.len() == 1 { "" } else { "s" };
        write!(formatter, "rank{plural} {}", Vec::from_iter(words).join(","))
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let placements = Vec::from_iter(self.placements.iter().map(Placement::to_string));
        let rule = if self.is_chunked { " in chunks" } else { "" };
        write!(formatter, "{}{rule} on {}", placements.join(","), self.mesh)
    }
}
