//! What one collective call asks for, and the fingerprint by which ranks compare their calls.

use std::fmt;

use weftlink_engine::{Error, Result};

use crate::{DataType, Op};

/// A collective operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Collective {
    /// See [`Communicator::barrier`](crate::Communicator::barrier).
    Barrier,
    /// See [`Communicator::broadcast`](crate::Communicator::broadcast).
    Broadcast {
        /// The rank that has the data.
        root: usize,
    },
    /// See [`Communicator::allreduce`](crate::Communicator::allreduce).
    Allreduce(DataType, Op),
    /// See [`Communicator::reduce_scatter`](crate::Communicator::reduce_scatter).
    ReduceScatter(DataType, Op),
    /// See [`Communicator::allgather`](crate::Communicator::allgather).
    Allgather,
    /// See [`Communicator::alltoall`](crate::Communicator::alltoall).
    Alltoall,
}

/// A collective and its size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    /// What to do.
    pub collective: Collective,
    /// Elements for a reduction, and otherwise bytes. For a collective that has a block for each
    /// rank, it is the length of one block.
    pub count: usize,
}

// The fingerprint's fields, from the lowest bit. The root and the count keep their low bits.
const KIND_BITS: u32 = 5;
const TYPE_BITS: u32 = 4;
const OP_BITS: u32 = 4;
const ROOT_BITS: u32 = 13;

impl Call {
    #[inline(always)]
    pub(crate) fn reduction(&self) -> Option<(DataType, Op)> {
        match self.collective {
            Collective::Allreduce(data_type, op) | Collective::ReduceScatter(data_type, op) => {
                Some((data_type, op))
            }
            _ => None,
        }
    }

    #[inline(always)]
    pub(crate) fn element(&self) -> usize {
        self.reduction().map_or(1, |(data_type, _)| data_type.size())
    }

    /// The lengths in bytes of the input and the output, among `ranks` ranks.
    ///
    /// # Errors
    /// [`Error::Length`] if no buffer can be that long.
    #[inline(always)]
    pub fn bytes(&self, ranks: usize) -> Result<(usize, usize)> {
        let (input_blocks, output_blocks) = match self.collective {
            Collective::Barrier => (0, 0),
            Collective::Broadcast { .. } => (0, 1),
            Collective::Allreduce(..) => (1, 1),
            Collective::ReduceScatter(..) => (ranks, 1),
            Collective::Allgather => (1, ranks),
            Collective::Alltoall => (ranks, ranks),
        };
        let block = self.count.saturating_mul(self.element());
        if block.saturating_mul(input_blocks.max(output_blocks)) > isize::MAX as usize {
            return Err(Error::Length(format!("{self} is larger than any buffer")));
        }
        Ok((block * input_blocks, block * output_blocks))
    }

    /// Every message of the call carries this, so a mismatch costs no round trip to find.
    #[inline(always)]
    pub(crate) fn fingerprint(&self) -> u64 {
        let (kind, root) = match self.collective {
            Collective::Barrier => (0, 0),
            Collective::Broadcast { root } => (1, root as u64 % (1 << ROOT_BITS)),
            Collective::Allreduce(..) => (2, 0),
            Collective::ReduceScatter(..) => (3, 0),
            Collective::Allgather => (4, 0),
            Collective::Alltoall => (5, 0),
        };
        let (data_type, op) =
            self.reduction().map_or((0, 0), |(data_type, op)| (data_type as u64, op as u64));
        ((((self.count as u64) << ROOT_BITS | root) << OP_BITS | op) << TYPE_BITS | data_type)
            << KIND_BITS
            | kind
    }

    pub(crate) fn from_fingerprint(mut bits: u64) -> Option<Self> {
        let mut take = |width: u32| {
            let field = bits % (1 << width);
            bits >>= width;
            field as usize
        };
        let (kind, data_type, op, root) =
            (take(KIND_BITS), take(TYPE_BITS), take(OP_BITS), take(ROOT_BITS));
        let (data_type, op) = (*DataType::ALL.get(data_type)?, *Op::ALL.get(op)?);
        let collective = match kind {
            0 => Collective::Barrier,
            1 => Collective::Broadcast { root },
            2 => Collective::Allreduce(data_type, op),
            3 => Collective::ReduceScatter(data_type, op),
            4 => Collective::Allgather,
            5 => Collective::Alltoall,
            _ => return None,
        };
        Some(Self { collective, count: bits as usize })
    }
}

impl fmt::Display for Call {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = self.count;
        match self.collective {
            Collective::Barrier => write!(formatter, "barrier"),
            Collective::Broadcast { root } => {
                write!(formatter, "broadcast of {count} bytes from root {root}")
            }
            Collective::Allreduce(data_type, op) => {
                write!(formatter, "allreduce ({op}) of {count} {data_type}")
            }
            Collective::ReduceScatter(data_type, op) => {
                write!(formatter, "reduce-scatter ({op}) of {count} {data_type} per rank")
            }
            Collective::Allgather => write!(formatter, "allgather of {count} bytes per rank"),
            Collective::Alltoall => write!(formatter, "all-to-all of {count} bytes per rank"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fingerprint_gives_its_call_back() {
        let mut collectives =
            vec![Collective::Barrier, Collective::Allgather, Collective::Alltoall];
        collectives.extend([0, 1, 8191].map(|root| Collective::Broadcast { root }));
        for (&data_type, &op) in
            DataType::ALL.iter().flat_map(|t| Op::ALL.iter().map(move |op| (t, op)))
        {
            collectives.extend([
                Collective::Allreduce(data_type, op),
                Collective::ReduceScatter(data_type, op),
            ]);
        }
        for collective in collectives {
            for count in [0, 1, 1000, (1 << 38) - 1] {
                let call = Call { collective, count };
                assert_eq!(Call::from_fingerprint(call.fingerprint()), Some(call));
            }
        }
        assert_eq!(Call::from_fingerprint(u64::MAX), None);
    }

    #[test]
    fn the_fingerprint_is_that_of_wire_version_1() {
        let call = Call { collective: Collective::Allreduce(DataType::F32, Op::Max), count: 1 };
        assert_eq!(call.fingerprint(), 1 << 26 | 3 << 9 | 10 << 5 | 2);
    }
}
