//! The user's own operations.

use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;

use super::{Element, Op};
use crate::Reduction;

/// The alignment of scratch memory, and so the most that an element may need.
const MAX_ALIGNMENT: usize = 64;

type Function = dyn Fn(&[u8], &mut [u8]) + Send + Sync;

/// A user's operation on bytes, which must be aligned for its elements.
#[derive(Clone)]
pub struct UserKernel(Arc<Function>);

impl UserKernel {
    /// The function gets a left and a right operand, and leaves the result in the right.
    pub fn new(function: impl Fn(&[u8], &mut [u8]) + Send + Sync + 'static) -> Self {
        Self(Arc::new(function))
    }

    /// Computes `into = left op right`. `spare` is as long as they are.
    ///
    /// # Safety
    /// As for [`Kernel`](super::Kernel), and `spare` is apart from the others.
    pub(crate) unsafe fn apply(
        &self,
        into: *mut [u8],
        left: *const u8,
        right: *const u8,
        spare: &mut [u8],
    ) {
        let (target, len) = (into.cast::<u8>(), into.len());
        // SAFETY: the caller's promise. The two slices that the function gets are apart.
        unsafe {
            let mut left = std::ptr::slice_from_raw_parts(left, len);
            if len == 0 {
                return;
            } else if left.cast() == target {
                spare.copy_from_slice(&*left);
                left = spare;
            }
            if right != target {
                target.copy_from_nonoverlapping(right, len);
            }
            self.0(&*left, &mut *into);
        }
    }
}

/// The user's own way to combine elements of any plain type. It is cheap to clone.
///
/// The function gets two slices of one length, and must set each `right[i]` to `left[i] op
/// right[i]`. The operation must be associative, and the same on every rank.
///
/// It runs on a thread that is in a Weftlink call, between polls and outside Weftlink's locks, so it
/// should not wait for a collective. If it panics, the collective fails. It is never offloaded.
#[derive(Clone)]
pub struct UserOp<T> {
    kernel: UserKernel,
    commutative: bool,
    element: PhantomData<fn(T)>,
}

impl<T: Pod> UserOp<T> {
    /// An operation whose operands may be swapped, which leaves every algorithm to choose from.
    pub fn commutative(function: impl Fn(&[T], &mut [T]) + Send + Sync + 'static) -> Self {
        Self { commutative: true, ..Self::ordered(function) }
    }

    /// An operation whose left operand always comes from lower ranks than its right.
    pub fn ordered(function: impl Fn(&[T], &mut [T]) + Send + Sync + 'static) -> Self {
        const {
            assert!(align_of::<T>() <= MAX_ALIGNMENT, "an element is aligned to at most 64 bytes");
            assert!(matches!(size_of::<T>(), 1..=0x1_0000), "an element has 1 to 65,536 bytes");
        }
        let on_bytes = move |left: &[u8], right: &mut [u8]| {
            function(bytemuck::cast_slice(left), bytemuck::cast_slice_mut(right));
        };
        Self { kernel: UserKernel::new(on_bytes), commutative: false, element: PhantomData }
    }
}

impl<T> std::fmt::Debug for UserOp<T> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter
            .debug_struct("UserOp")
            .field("commutative", &self.commutative)
            .finish_non_exhaustive()
    }
}

/// What combines elements of type `T`: an [`Op`], or a reference to a [`UserOp`].
pub trait Operation<T>: Sealed<T> {}

pub(crate) use sealed::Sealed;
mod sealed {
    pub trait Sealed<T> {
        fn describe(self) -> (crate::Reduction, Option<super::UserKernel>);
    }
}

impl<T: Element> Operation<T> for Op {}
impl<T: Element> Sealed<T> for Op {
    #[inline(always)]
    fn describe(self) -> (Reduction, Option<UserKernel>) {
        (Reduction::BuiltIn(T::TYPE, self), None)
    }
}

impl<T: Pod> Operation<T> for &UserOp<T> {}
impl<T: Pod> Sealed<T> for &UserOp<T> {
    fn describe(self) -> (Reduction, Option<UserKernel>) {
        let (element, commutative) = (size_of::<T>() as u32, self.commutative);
        (Reduction::User { element, commutative }, Some(self.kernel.clone()))
    }
}
