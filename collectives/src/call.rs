//! What one collective call asks for, and the fingerprint by which ranks compare their calls.

use std::fmt;

use weftlink_engine::{Error, Result};

use crate::{DataType, Op};

macro_rules! kinds {
    ($($variant:ident = $name:literal,)*) => {
        /// Which collective a call is. [`Collective`](crate::Collective) describes each.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Kind {
            $(#[doc = concat!("`", $name, "`.")] $variant,)*
        }

        impl Kind {
            /// Every kind, each at the index that `as usize` gives it.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// What settings and the command call it.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

kinds! {
    Barrier = "barrier",
    Broadcast = "broadcast",
    Allreduce = "allreduce",
    ReduceScatter = "reduce-scatter",
    Allgather = "allgather",
    Alltoall = "alltoall",
    Reduce = "reduce",
    Gather = "gather",
    Scatter = "scatter",
    Scan = "scan",
    ExclusiveScan = "exclusive-scan",
    GatherVarying = "gather-varying",
    ScatterVarying = "scatter-varying",
    AllgatherVarying = "allgather-varying",
    ReduceScatterVarying = "reduce-scatter-varying",
    AlltoallVarying = "alltoall-varying",
}

impl Kind {
    /// Whether it combines elements.
    pub fn reduces(self) -> bool {
        use Kind::*;
        matches!(
            self,
            Allreduce | Reduce | Scan | ExclusiveScan | ReduceScatter | ReduceScatterVarying
        )
    }

    /// Whether one rank has a part unlike the others'.
    pub fn has_root(self) -> bool {
        use Kind::*;
        matches!(self, Broadcast | Reduce | Gather | Scatter | GatherVarying | ScatterVarying)
    }

    /// Whether its blocks may differ in length.
    #[inline(always)]
    pub fn is_varying(self) -> bool {
        self as usize >= Self::GatherVarying as usize
    }

    /// Whether its blocks vary, and every rank knows all their lengths.
    pub(crate) fn has_common_counts(self) -> bool {
        matches!(self, Self::AllgatherVarying | Self::ReduceScatterVarying)
    }

    /// Whether its blocks vary, and a rank knows only its own. Then no choice depends on its size.
    pub fn has_private_counts(self) -> bool {
        self.is_varying() && !self.has_common_counts()
    }

    /// Reads a name, whatever its letter case and hyphens. MPI's names are known too.
    pub fn named(name: &str) -> Option<Self> {
        let name = letters(name).replace("bcast", "broadcast").replace("exscan", "exclusivescan");
        let name = name.strip_suffix('v').map(|stem| format!("{stem}varying")).unwrap_or(name);
        Self::ALL.iter().copied().find(|kind| letters(kind.name()) == name)
    }

    /// How many blocks a rank's input and output have.
    #[inline(always)]
    pub fn blocks(self, is_root: bool, ranks: usize) -> (usize, usize) {
        let at_root = |blocks| if is_root { blocks } else { 0 };
        match self {
            Self::Barrier => (0, 0),
            Self::Broadcast => (0, 1),
            Self::Allreduce | Self::Scan | Self::ExclusiveScan => (1, 1),
            Self::Reduce => (1, at_root(1)),
            Self::Gather | Self::GatherVarying => (1, at_root(ranks)),
            Self::Scatter | Self::ScatterVarying => (at_root(ranks), 1),
            Self::Allgather | Self::AllgatherVarying => (1, ranks),
            Self::ReduceScatter | Self::ReduceScatterVarying => (ranks, 1),
            Self::Alltoall | Self::AlltoallVarying => (ranks, ranks),
        }
    }

    /// How many blocks the root's longer buffer has. A call's *size* is that buffer's bytes.
    pub fn blocks_in_size(self, ranks: usize) -> usize {
        let (input, output) = self.blocks(true, ranks);
        input.max(output).max(1)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

/// How a call combines elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// It only moves bytes.
    None,
    /// With one of Weftlink's operations.
    BuiltIn(DataType, Op),
    /// The same, on 16-bit floats that are accumulated in `f32`.
    Widened(DataType, Op),
    /// With the user's operation, on elements of this many bytes.
    User {
        /// The bytes in an element.
        element: u32,
        /// Whether its operands may be swapped.
        commutative: bool,
    },
}

impl Reduction {
    #[inline(always)]
    pub(crate) fn element(self) -> usize {
        match self {
            Self::None => 1,
            Self::BuiltIn(data_type, _) | Self::Widened(data_type, _) => data_type.size(),
            Self::User { element, .. } => element as usize,
        }
    }
}

/// A collective and its size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    /// What to do.
    pub kind: Kind,
    /// How to combine elements.
    pub reduction: Reduction,
    /// 0 for a kind that has none.
    pub root: usize,
    /// Elements for a reduction, and otherwise bytes. For a collective that has a block for each
    /// rank, it is the length of one block. If they vary, it is a hash of what all ranks know.
    pub count: usize,
    /// The ranks have agreed that each can map the others' buffers.
    pub mapped: bool,
}

// The fingerprint's fields, from the lowest bit. The root and the count keep their low bits.
pub(crate) const KIND_BITS: u32 = 5;
const TYPE_BITS: u32 = 5;
const OP_BITS: u32 = 4;
const FAMILY_BITS: u32 = 2;
const MAPPED_BITS: u32 = 1;
const ROOT_BITS: u32 = 13;

impl Call {
    /// A call with no root that only moves bytes.
    #[inline(always)]
    pub const fn new(kind: Kind, count: usize) -> Self {
        Self { kind, reduction: Reduction::None, root: 0, count, mapped: false }
    }

    /// The same call, with a root.
    #[inline(always)]
    pub const fn rooted_at(self, root: usize) -> Self {
        Self { root, ..self }
    }

    /// The same call, as a reduction.
    #[inline(always)]
    pub const fn reducing(self, data_type: DataType, op: Op) -> Self {
        Self { reduction: Reduction::BuiltIn(data_type, op), ..self }
    }

    /// The lengths in bytes of one rank's input and output, if the blocks do not vary.
    ///
    /// # Errors
    /// [`Error::Length`] if no buffer can be that long.
    #[inline(always)]
    pub fn bytes(&self, rank: usize, ranks: usize) -> Result<(usize, usize)> {
        let (input_blocks, output_blocks) = self.kind.blocks(rank == self.root, ranks);
        let block = self.count.saturating_mul(self.reduction.element());
        if block.saturating_mul(input_blocks.max(output_blocks)) > isize::MAX as usize {
            return Err(self.too_large());
        }
        Ok((block * input_blocks, block * output_blocks))
    }

    /// It takes a copy, so that the usual path need not keep the call in memory.
    #[cold]
    fn too_large(self) -> Error {
        Error::Length(format!("{self} is larger than any buffer"))
    }

    /// Every message of the call carries this, so a mismatch costs no round trip to find.
    #[inline(always)]
    pub(crate) fn fingerprint(&self) -> u64 {
        let (family, data_type, op) = match self.reduction {
            Reduction::None => (0, 0, 0),
            Reduction::BuiltIn(data_type, op) => (1, data_type as usize, op as usize),
            Reduction::Widened(data_type, op) => (2, data_type as usize, op as usize),
            Reduction::User { element, commutative } => (3, element as usize, commutative.into()),
        };
        let fields = [
            (self.root, ROOT_BITS),
            (self.mapped.into(), MAPPED_BITS),
            (family, FAMILY_BITS),
            (op, OP_BITS),
            (data_type, TYPE_BITS),
            (self.kind as usize, KIND_BITS),
        ];
        let append = |bits: u64, &(field, width): &(usize, u32)| {
            (bits << width) + field as u64 % (1u64 << width)
        };
        fields.iter().fold(self.count as u64, append)
    }

    pub(crate) fn from_fingerprint(mut bits: u64) -> Option<Self> {
        let [kind, data_type, op, family, mapped, root] =
            [KIND_BITS, TYPE_BITS, OP_BITS, FAMILY_BITS, MAPPED_BITS, ROOT_BITS].map(|width| {
                let field = bits % (1 << width);
                bits >>= width;
                field as usize
            });
        let reduction = match family {
            0 => Reduction::None,
            1 => Reduction::BuiltIn(*DataType::ALL.get(data_type)?, *Op::ALL.get(op)?),
            2 => Reduction::Widened(*DataType::ALL.get(data_type)?, *Op::ALL.get(op)?),
            _ => Reduction::User { element: data_type as u32, commutative: op == 1 },
        };
        let kind = *Kind::ALL.get(kind)?;
        Some(Self { kind, reduction, root, count: bits as usize, mapped: mapped == 1 })
    }
}

impl fmt::Display for Call {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, root, count, .. } = *self;
        let (how, what): (_, &dyn fmt::Display) = match &self.reduction {
            Reduction::None => (String::new(), &"bytes"),
            Reduction::BuiltIn(data_type, op) => (format!(" ({op})"), data_type),
            Reduction::Widened(data_type, op) => (format!(" ({op} in f32)"), data_type),
            Reduction::User { commutative: true, .. } => {
                (" (a commutative operation)".to_owned(), &"elements")
            }
            Reduction::User { .. } => (" (an ordered operation)".to_owned(), &"elements"),
        };
        write!(formatter, "{}{kind}{how}", if self.mapped { "persistent " } else { "" })?;
        if kind.has_common_counts() {
            write!(formatter, " of {what} whose counts hash to {count:08x}")?;
        } else if kind != Kind::Barrier && !kind.is_varying() {
            let per_rank = if kind.blocks_in_size(2) == 2 { " per rank" } else { "" };
            write!(formatter, " of {count} {what}{per_rank}")?;
        }
        match kind {
            Kind::Broadcast | Kind::Scatter | Kind::ScatterVarying => {
                write!(formatter, " from root {root}")
            }
            _ if kind.has_root() => write!(formatter, " to root {root}"),
            _ => Ok(()),
        }
    }
}

/// What two names are compared by.
pub(crate) fn letters(name: &str) -> String {
    name.to_lowercase().replace(|letter: char| letter.is_whitespace() || "-_".contains(letter), "")
}

/// FNV-1a by words. Unlike the standard library's hashers, it is the same in every build.
#[doc(hidden)]
pub fn hash(words: impl IntoIterator<Item = usize>) -> u64 {
    words.into_iter().fold(0xcbf2_9ce4_8422_2325, |hash: u64, word| {
        let mixed = (hash ^ word as u64).wrapping_mul(0x100_0000_01b3);
        mixed ^ mixed >> 32
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fingerprint_gives_its_call_back() {
        let mut reductions = vec![Reduction::None, Reduction::Widened(DataType::Bf16, Op::Average)];
        reductions
            .extend([true, false].map(|commutative| Reduction::User { element: 24, commutative }));
        for &data_type in DataType::ALL {
            reductions.extend(Op::ALL.iter().map(|&op| Reduction::BuiltIn(data_type, op)));
        }
        for &kind in Kind::ALL {
            for &reduction in &reductions {
                for (root, count) in [(0, 0), (1, 1000), (8191, (1 << 34) - 1)] {
                    let call = Call { kind, reduction, root, count, mapped: root == 1 };
                    assert_eq!(Call::from_fingerprint(call.fingerprint()), Some(call));
                }
            }
        }
        assert_eq!(Call::from_fingerprint(u64::MAX), None);
    }

    #[test]
    fn the_fingerprint_is_that_of_wire_version_1() {
        let call = Call::new(Kind::Allreduce, 1).reducing(DataType::F32, Op::Max);
        assert_eq!(call.fingerprint(), 1 << 30 | 1 << 14 | 3 << 10 | 10 << 5 | 2);
    }
}
