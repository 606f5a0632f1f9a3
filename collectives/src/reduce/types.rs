//! What can be reduced, and how.

use std::fmt;

use half::{bf16, f16};

use super::Located;

/// How a reduction combines two elements.
///
/// Every operation is commutative to the bit, and gives the same bits on every CPU:
///
/// - Integers wrap on overflow and never saturate. Unsigned ones compare as unsigned.
/// - Each floating-point sum or product is rounded to the element's own type, to nearest with
///   ties to even. Overflow gives an infinity. Subnormals are kept, in `f16` and `bf16` too,
///   unless the program has itself put the CPU in a flush-to-zero mode.
/// - [`Min`](Self::Min) and [`Max`](Self::Max) give NaN if either element is NaN, and order −0
///   below +0, as IEEE 754's `minimum` and `maximum` do and [`f32::min`] does not.
/// - A NaN that results is always the positive quiet one with no payload.
///
/// Floating-point sums and products are not associative, so a reduction over more than two ranks
/// also depends on the order in which its algorithm combines them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// Addition.
    Sum,
    /// Multiplication.
    Product,
    /// The lesser.
    Min,
    /// The greater.
    Max,
    /// Bitwise and, for integers only.
    BitAnd,
    /// Bitwise or, for integers only.
    BitOr,
    /// Bitwise exclusive or, for integers only.
    BitXor,
    /// 1 if no element is 0, and otherwise 0. For integers only.
    LogicalAnd,
    /// 1 if any element is not 0, and otherwise 0. For integers only.
    LogicalOr,
    /// 1 if an odd number of elements are not 0, and otherwise 0. For integers only.
    LogicalXor,
    /// The [`Sum`](Self::Sum), divided once by the number of ranks that went into it. So it
    /// overflows where the sum does. An integer's quotient is rounded towards zero.
    Average,
    /// The [`Min`](Self::Min) of [`Located`] values, with the lowest location that has it.
    MinLocation,
    /// The [`Max`](Self::Max) of [`Located`] values, with the lowest location that has it.
    MaxLocation,
}

impl Op {
    /// Every operation, each at the index that `as usize` gives it.
    #[doc(hidden)]
    pub const ALL: &[Self] = &[
        Self::Sum,
        Self::Product,
        Self::Min,
        Self::Max,
        Self::BitAnd,
        Self::BitOr,
        Self::BitXor,
        Self::LogicalAnd,
        Self::LogicalOr,
        Self::LogicalXor,
        Self::Average,
        Self::MinLocation,
        Self::MaxLocation,
    ];
}

impl fmt::Display for Op {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Sum => "sum",
            Self::Product => "product",
            Self::Min => "min",
            Self::Max => "max",
            Self::BitAnd => "bitand",
            Self::BitOr => "bitor",
            Self::BitXor => "bitxor",
            Self::LogicalAnd => "logical and",
            Self::LogicalOr => "logical or",
            Self::LogicalXor => "logical xor",
            Self::Average => "average",
            Self::MinLocation => "min with location",
            Self::MaxLocation => "max with location",
        })
    }
}

/// A type that an [`Op`] works on: an integer of 8 to 64 bits, a float of 16 to 64 bits, or a
/// [`Located`]. No other type can implement it.
pub trait Element: bytemuck::Pod + Send + Sync + Sealed {
    /// Its name at run time.
    #[doc(hidden)]
    const TYPE: DataType;
}

mod sealed {
    pub trait Sealed {}
}
use sealed::Sealed;

macro_rules! data_types {
    ($($variant:ident = $element:ty),*) => {
        /// An [`Element`] type, named at run time.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DataType {
            $(#[doc = concat!("`", stringify!($element), "`.")] $variant,)*
        }

        impl DataType {
            /// Every type, each at the index that `as usize` gives it.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The bytes in one element.
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$element>(),)*
                }
            }
        }

        impl fmt::Display for DataType {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.pad(match self {
                    $(Self::$variant => stringify!($element),)*
                })
            }
        }

        $(
            impl Sealed for $element {}

            impl Element for $element {
                const TYPE: DataType = DataType::$variant;
            }
        )*
    };
}

impl DataType {
    pub(crate) fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64)
    }
}

data_types! {
    I8 = i8, U8 = u8, I16 = i16, U16 = u16, I32 = i32, U32 = u32, I64 = i64, U64 = u64,
    F16 = f16, Bf16 = bf16, F32 = f32, F64 = f64,
    LocatedI32 = Located<i32>, LocatedU32 = Located<u32>, LocatedF32 = Located<f32>,
    LocatedI64 = Located<i64>, LocatedU64 = Located<u64>, LocatedF64 = Located<f64>
}
