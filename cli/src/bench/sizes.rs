//! Which sizes a benchmark runs at.

use weftlink::transport::settings::parse_bytes;

use crate::error::{Error, Result};

const DEFAULT: SizeRange = SizeRange { min: 8, max: 4 << 20 };

#[derive(clap::Args)]
pub(super) struct SizeArguments {
    /// The first size, such as 64 or 4k. Each size is twice the last [default: 8]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_negative_numbers = true)]
    min_bytes: Option<usize>,

    /// The size not to go beyond [default: 4M]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_negative_numbers = true)]
    max_bytes: Option<usize>,
}

pub(super) fn parse_size(text: &str) -> Result<usize, &'static str> {
    parse_bytes(text).ok_or("a size must be a number of bytes, such as 4096, 64k or 1.5MiB")
}

/// Holds at least one size.
#[derive(Clone, Copy)]
pub(super) struct SizeRange {
    pub(super) min: usize,
    pub(super) max: usize,
}

impl SizeArguments {
    /// A default gives way to a limit that was asked for.
    pub(super) fn range(&self) -> Result<SizeRange> {
        let max = self.max_bytes.unwrap_or(DEFAULT.max.max(self.min_bytes.unwrap_or(0)));
        let min = self.min_bytes.unwrap_or(DEFAULT.min.min(max));
        if min <= max { Ok(SizeRange { min, max }) } else { Err(Error::EmptyRange { min, max }) }
    }
}

/// The sizes that an operation can have. As in nccl-tests, they count a rank's larger buffer.
#[derive(Clone, Copy)]
pub(super) enum Sizes {
    Only(usize),
    Bytes,
    Floats,
    /// One equal block for each rank.
    FloatsForEachRank,
}

impl Sizes {
    /// Doubles through the range. Each size is rounded down to one that fits, but never to nothing.
    pub(super) fn within(self, range: SizeRange, ranks: usize) -> Vec<usize> {
        let unit = match self {
            Self::Only(bytes) => return vec![bytes],
            Self::Bytes => 1,
            Self::Floats => size_of::<f32>(),
            Self::FloatsForEachRank => size_of::<f32>() * ranks,
        };
        let double = |bytes: &usize| Some(bytes.checked_mul(2)?.max(1));
        let mut sizes: Vec<_> = std::iter::successors(Some(range.min), double)
            .take_while(|&bytes| bytes <= range.max)
            .map(|bytes| if bytes == 0 { 0 } else { (bytes / unit).max(1) * unit })
            .collect();
        sizes.dedup();
        sizes
    }
}
