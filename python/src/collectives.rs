//! Collectives and conversions, from the package's description of them.

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use weftlink::reshard::{Layout, Mesh, Placement};
use weftlink::{Blocks, Communicator, Error, Op, Result};
use weftlink_collectives::{Call, DataType, Kind, Planned, Reduction, Untyped};

use crate::arguments::{self, Span};

/// A call's input or output.
pub(crate) enum Side {
    Whole(Span),
    /// One for each rank, anywhere in the same kind of memory.
    Blocks(Vec<Span>),
}

impl<'py> FromPyObject<'_, 'py> for Side {
    type Error = PyErr;

    fn extract(side: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        if side.is_instance_of::<pyo3::types::PyTuple>() {
            side.extract().map(Self::Whole)
        } else {
            side.extract().map(Self::Blocks)
        }
    }
}

impl Side {
    /// Where it starts, its bytes if it is whole, and its blocks in elements of `unit` bytes.
    fn place(&self, unit: usize) -> Result<(*mut u8, usize, Blocks)> {
        let spans = match self {
            Self::Whole(span) => {
                return Ok((arguments::bytes(*span)?.cast(), span.1, Blocks::default()));
            }
            Self::Blocks(spans) => spans,
        };
        let lowest = spans.iter().copied().filter(|span| span.1 > 0).min().unwrap_or_default();
        let offsets = || spans.iter().map(|span| span.0.saturating_sub(lowest.0));
        if offsets().zip(spans).any(|(offset, span)| span.1 > 0 && offset % unit != 0) {
            return Err(Error::Argument("a block is not aligned for its elements".to_owned()));
        }
        let counts = Vec::from_iter(spans.iter().map(|span| span.1 / unit));
        let blocks = Blocks::at(&counts, &Vec::from_iter(offsets().map(|it| it / unit)))?;
        Ok((arguments::bytes(lowest)?.cast(), 0, blocks))
    }
}

/// The names of an element type and of an operation.
pub(crate) type Combination = (PyBackedStr, PyBackedStr);

pub(crate) fn plan(
    communicator: &Communicator,
    kind: &str,
    sides: [Side; 2],
    combination: Option<Combination>,
    root: i64,
) -> Result<Planned> {
    let known = Kind::ALL.iter().copied().find(|it| it.name() == kind);
    let kind = known.ok_or_else(|| Error::Argument(format!("{kind:?} is no collective")))?;
    let (reduction, unit) = match combination {
        None => (Reduction::None, 1),
        Some((data_type, op)) => match (arguments::data_type(&data_type)?, arguments::op(&op)?) {
            // The sum would overflow long before the average does.
            (DataType::F16, Op::Average) => (Reduction::Widened(DataType::F16, Op::Average), 2),
            (data_type, op) => (Reduction::BuiltIn(data_type, op), data_type.size()),
        },
    };
    let (root, rank, size) = (arguments::rank(root)?, communicator.rank(), communicator.size());
    communicator.channel().peer(root)?;
    let (input, input_bytes, input_blocks) = sides[0].place(unit)?;
    let (output, output_bytes, output_blocks) = sides[1].place(unit)?;

    let (lens, shares) =
        ([input_bytes, output_bytes], <[_; 2]>::from(kind.blocks(rank == root, 2)));
    let one_block = (0..2).find(|&side| shares[side] == 1).map(|side| lens[side]);
    let count = one_block.unwrap_or(input_bytes / size) / unit;
    let call = Call { reduction, ..Call::new(kind, count).rooted_at(root) };
    if !kind.is_varying() {
        let needed: [_; 2] = call.bytes(rank, size)?.into();
        if let Some(side) = (0..2).find(|&side| shares[side] > 0 && lens[side] != needed[side]) {
            let (name, len, needed) = (["input", "output"][side], lens[side], needed[side]);
            let cause = format!("{kind}'s {name} has {len} bytes, but needs {needed}");
            return Err(Error::Length(cause));
        }
    }
    let blocks = ([input_blocks, output_blocks], unit);
    communicator.plan(Untyped { call, blocks, user: None, input, output })
}

/// A mesh's axes and ranks, for each axis a dimension or a name, and whether it is chunked.
#[derive(FromPyObject)]
pub(crate) struct Described(Vec<usize>, Vec<usize>, Vec<Along>, bool);

#[derive(FromPyObject)]
enum Along {
    Dimension(usize),
    Named(String),
}

impl Described {
    pub(crate) fn layout(self) -> Result<Layout> {
        let Self(axes, ranks, placements, is_chunked) = self;
        let placement = |along| match along {
            Along::Dimension(dimension) => Ok(Placement::Split(dimension)),
            Along::Named(name) if name == "broadcast" => Ok(Placement::Broadcast),
            Along::Named(name) => arguments::op(&name).map(Placement::Partial),
        };
        let placements = placements.into_iter().map(placement).collect::<Result<Vec<_>>>()?;
        let layout = Layout::new(&Mesh::new(axes, ranks), placements);
        Ok(if is_chunked { layout.chunked() } else { layout })
    }
}
