//! The fingerprint by which ranks compare their conversions.
//!
//! A conversion does not fit in one, so it has a short digest of each argument, which tells what
//! differs, and a longer one of them all, which tells that something does.

use weftlink_engine::Error;

use super::Conversion;
use crate::call::{KIND_BITS, hash};

/// What errors and traces call it.
pub(crate) const NAME: &str = "reshard";

/// Kinds that no [`Call`](crate::Call) has.
const ACCEPTED: u64 = (1 << KIND_BITS) - 1;
const REFUSED: u64 = ACCEPTED - 1;

const FIELD_BITS: u32 = 6;
const FIELDS: [&str; 6] = [
    "element type",
    "shape",
    "source mesh",
    "source layout",
    "destination mesh",
    "destination layout",
];

/// What is wrong with a rank's own arguments, as far as the other ranks are told.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Flaw {
    Shape,
    Mesh,
    RankTwice,
    RankOutOfRange,
    Placement,
    Buffers,
    Other,
}

const FLAWS: [&str; Flaw::Other as usize + 1] = [
    "a shape that is too large",
    "a mesh that its ranks do not fill",
    "a rank listed twice",
    "a rank out of range",
    "a layout that suits neither its mesh nor the tensor",
    "buffers that do not suit its shards",
    "a bad argument",
];

#[derive(Debug)]
pub(crate) struct Refusal {
    pub(crate) flaw: Flaw,
    pub(crate) error: Error,
}

impl Flaw {
    pub(crate) fn because(self, cause: String) -> Refusal {
        let is_length = matches!(self, Self::Buffers);
        let error = if is_length { Error::Length(cause) } else { Error::Argument(cause) };
        Refusal { flaw: self, error }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Stamp(pub(crate) u64);

impl Stamp {
    pub(crate) fn of(conversion: &Conversion<'_>) -> Self {
        let Conversion { shape, data_type, layouts: [from, to] } = *conversion;
        let shape = hash([shape.len()].iter().chain(shape).copied());
        let digests =
            [data_type as u64, shape, from.mesh.digest, from.digest(), to.mesh.digest, to.digest()];
        let all = hash(digests.map(|digest| digest as usize));
        let append = |bits: u64, digest: &u64| (bits << FIELD_BITS) + digest % (1 << FIELD_BITS);
        Self(digests.iter().rev().fold(all, append) << KIND_BITS | ACCEPTED)
    }

    pub(crate) fn refused(flaw: Flaw) -> Self {
        Self((flaw as u64) << KIND_BITS | REFUSED)
    }

    fn kind(self) -> u64 {
        self.0 % (1 << KIND_BITS)
    }

    fn field(self, index: usize) -> u64 {
        (self.0 >> (KIND_BITS + index as u32 * FIELD_BITS)) % (1 << FIELD_BITS)
    }

    /// What can be said of it from its bits, and from those of a call that it differs from.
    pub(crate) fn describe(self, other: Option<Self>) -> Option<String> {
        match (self.kind(), other.filter(|other| other.kind() == ACCEPTED)) {
            (REFUSED, _) => {
                FLAWS.get((self.0 >> KIND_BITS) as usize).map(|it| format!("{NAME} with {it}"))
            }
            (ACCEPTED, None) => Some(NAME.to_owned()),
            (ACCEPTED, Some(other)) => {
                let differing = (0..FIELDS.len()).filter(|&it| self.field(it) != other.field(it));
                let names = Vec::from_iter(differing.map(|it| FIELDS[it])).join(" and another ");
                let names = if names.is_empty() { "shape, mesh or layout" } else { &names };
                Some(format!("{NAME} with another {names}"))
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::reshard::{Layout, Mesh, Placement};
    use crate::{Call, DataType};

    #[test]
    fn the_fingerprint_is_that_of_wire_version_1() {
        let layout = Layout::new(&Mesh::line(0..2), [Placement::Split(0)]);
        let conversion =
            Conversion { shape: &[3, 4], data_type: DataType::F32, layouts: [&layout; 2] };
        let stamps = [Stamp::of(&conversion).0, Stamp::refused(Flaw::RankTwice).0];
        assert_eq!(stamps, [0xdc99_043c_e3ce_715f, 2 << 5 | 30]);
        assert_eq!(stamps.map(Call::from_fingerprint), [None; 2]);
    }
}
