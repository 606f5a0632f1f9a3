//! Reading what the package passes.

use std::ptr::{NonNull, slice_from_raw_parts_mut, with_exposed_provenance_mut};
use std::time::Duration;

use weftlink::{Error, Op, Result};
use weftlink_collectives::DataType;

/// A century is as good as for ever, and can be added to any time.
const LONGEST_TIME: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// An address and a length in bytes.
pub(crate) type Span = (usize, usize);

pub(crate) fn bytes((address, len): Span) -> Result<*mut [u8]> {
    match (address, len) {
        (_, 0) => Ok(slice_from_raw_parts_mut(NonNull::dangling().as_ptr(), 0)),
        (0, _) => Err(Error::Argument(format!("a buffer of {len} bytes has no memory"))),
        _ => Ok(slice_from_raw_parts_mut(with_exposed_provenance_mut(address), len)),
    }
}

pub(crate) fn rank(rank: i64) -> Result<usize> {
    rank.try_into().map_err(|_| Error::Argument(format!("rank {rank} is negative")))
}

pub(crate) fn duration(seconds: f64) -> Result<Duration> {
    if seconds.is_nan() || seconds < 0.0 {
        return Err(Error::Argument(format!("a timeout of {seconds} s is not a length of time")));
    }
    Ok(Duration::from_secs_f64(seconds.min(LONGEST_TIME.as_secs_f64())))
}

/// The value that has this name, whatever its letter case and hyphens.
pub(crate) fn named<T: Copy>(what: &str, name: &str, known: &[(&str, T)]) -> Result<T> {
    let find = |name: &str| known.iter().find(|it| it.0 == name).map(|it| it.1);
    find(name).or_else(|| find(&name.trim().to_lowercase().replace([' ', '-'], "_"))).ok_or_else(
        || {
            let names = Vec::from_iter(known.iter().map(|it| it.0)).join(", ");
            Error::Argument(format!("{what} is {name:?}, but must be one of: {names}"))
        },
    )
}

/// By the name that NumPy and PyTorch have for it.
pub(crate) fn data_type(name: &str) -> Result<DataType> {
    use DataType::*;
    const KNOWN: &[(&str, DataType)] = &[
        ("float32", F32),
        ("bfloat16", Bf16),
        ("float16", F16),
        ("float64", F64),
        ("int8", I8),
        ("int16", I16),
        ("int32", I32),
        ("int64", I64),
        ("uint8", U8),
        ("uint16", U16),
        ("uint32", U32),
        ("uint64", U64),
    ];
    named("the type", name, KNOWN)
}

pub(crate) fn op(name: &str) -> Result<Op> {
    use Op::*;
    const KNOWN: &[(&str, Op)] = &[
        ("sum", Sum),
        ("average", Average),
        ("product", Product),
        ("min", Min),
        ("max", Max),
        ("bit_and", BitAnd),
        ("bit_or", BitOr),
        ("bit_xor", BitXor),
    ];
    named("the operation", name, KNOWN)
}
