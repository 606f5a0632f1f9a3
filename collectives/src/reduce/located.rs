//! Values that carry a location, and their min and max.

use bytemuck::{Pod, Zeroable, bytes_of};

use super::scalar::Scalar;
use super::{DataType, Element, Kernel, Op};

/// A value and where it came from, for [`Op::MinLocation`] and [`Op::MaxLocation`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct Located<T: Locatable> {
    /// What is compared.
    pub value: T,
    /// A rank, an index, or anything else. It is as wide as the value, so there is no padding.
    pub location: T::Location,
}

/// The value of a [`Located`]: a 32-bit or a 64-bit number. No other type can implement it.
pub trait Locatable: Element {
    /// `u32` or `u64`.
    type Location: Pod + Ord + Default + std::fmt::Debug + Send + Sync;
}

macro_rules! locatable {
    ($($data_type:ident: $value:ty, $location:ty;)*) => {
        $(
            impl Locatable for $value {
                type Location = $location;
            }
            // SAFETY: it is two numbers of one size.
            unsafe impl Zeroable for Located<$value> {}
            // SAFETY: as above, so it has no padding.
            unsafe impl Pod for Located<$value> {}
        )*

        pub(super) fn kernel(data_type: DataType, op: Op) -> Option<Kernel> {
            match (data_type, op) {
                $(
                    (DataType::$data_type, Op::MinLocation) => Some(reduce::<$value, true>),
                    (DataType::$data_type, Op::MaxLocation) => Some(reduce::<$value, false>),
                )*
                _ => None,
            }
        }
    };
}

locatable! {
    LocatedI32: i32, u32;
    LocatedU32: u32, u32;
    LocatedF32: f32, u32;
    LocatedI64: i64, u64;
    LocatedU64: u64, u64;
    LocatedF64: f64, u64;
}

/// # Safety
/// As for [`Kernel`].
unsafe fn reduce<T: Locatable + Scalar, const IS_MIN: bool>(
    out: *mut u8,
    left: *const u8,
    right: *const u8,
    bytes: usize,
) {
    let op = if IS_MIN { Op::Min } else { Op::Max };
    let (left, right) = (left.cast::<Located<T>>(), right.cast::<Located<T>>());
    for at in 0..bytes / size_of::<Located<T>>() {
        // SAFETY: the caller vouches for `bytes` bytes at each pointer.
        let (left, right) =
            unsafe { (left.add(at).read_unaligned(), right.add(at).read_unaligned()) };
        let value = T::combine(op, left.value, right.value);
        // Combining a value with itself makes all NaNs alike.
        let wins = |own: T| bytes_of(&T::combine(op, own, own)) == bytes_of(&value);
        let location = match (wins(left.value), wins(right.value)) {
            (true, true) => left.location.min(right.location),
            (true, false) => left.location,
            (false, _) => right.location,
        };
        // SAFETY: as above.
        unsafe { out.cast::<Located<T>>().add(at).write_unaligned(Located { value, location }) };
    }
}
