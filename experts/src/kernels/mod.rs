//! The arithmetic on rows, in the widest vectors that the CPU has.

mod ahead;
mod formats;
mod loops;
#[cfg(test)]
mod tests;
#[cfg(target_arch = "x86_64")]
mod x86;

use crate::shape::Shape;
use crate::view::{Source, Target};

/// One row of a weighted sum.
#[derive(Clone, Copy)]
pub(crate) struct Term<'a> {
    pub(crate) row: Source<'a>,
    pub(crate) weight: f32,
}

/// The functions need nothing but a CPU with their features, which is checked when they are chosen.
#[derive(Clone, Copy)]
pub(crate) struct Kernels {
    sum: unsafe fn(&[Term<'_>], Target<'_>),
    spread: unsafe fn(Source<'_>, &mut Target<'_>, &[usize]),
    pub(crate) quantiser: Option<Quantiser>,
}

#[derive(Clone, Copy)]
pub(crate) struct Quantiser {
    quantise: unsafe fn(Source<'_>, Target<'_>, usize),
    restore: unsafe fn(Source<'_>, Target<'_>, usize),
    group: usize,
}

/// Defines `$name(shape)`, which gives kernels that are compiled with these features.
macro_rules! kernels {
    ($(#[$attribute:meta])* $name:ident, $f16:ty $(, $feature:tt)*) => {
        $(#[$attribute])*
        fn $name(shape: &Shape) -> Kernels {
            use weftlink_collectives::DataType;
            use $crate::Quantisation;
            use $crate::kernels::formats::{Bf16, Byte, F32, Format, Fp8, Int8};
            use $crate::kernels::{Quantiser, Term, loops};
            use $crate::view::{Source, Target};

            $(#[target_feature(enable = $feature)])*
            fn sum<F: Format>(terms: &[Term<'_>], sum: Target<'_>) {
                loops::sum::<F>(terms, sum);
            }
            $(#[target_feature(enable = $feature)])*
            fn spread(row: Source<'_>, rows: &mut Target<'_>, places: &[usize]) {
                loops::spread(row, rows, places);
            }
            $(#[target_feature(enable = $feature)])*
            fn quantise<F: Format, Q: Byte>(row: Source<'_>, encoded: Target<'_>, group: usize) {
                loops::quantise::<F, Q>(row, encoded, group);
            }
            $(#[target_feature(enable = $feature)])*
            fn restore<F: Format, Q: Byte>(encoded: Source<'_>, row: Target<'_>, group: usize) {
                loops::restore::<F, Q>(encoded, row, group);
            }
            fn quantiser<F: Format, Q: Byte>(group: usize) -> Quantiser {
                Quantiser { quantise: quantise::<F, Q>, restore: restore::<F, Q>, group }
            }
            fn all<F: Format>(shape: &Shape) -> Kernels {
                let quantiser = shape.quantisation.map(|quantisation| match quantisation {
                    Quantisation::Int8 => quantiser::<F, Int8>(shape.scale_group),
                    Quantisation::Fp8 => quantiser::<F, Fp8>(shape.scale_group),
                });
                Kernels { sum: sum::<F>, spread, quantiser }
            }
            match shape.element {
                DataType::Bf16 => all::<Bf16>(shape),
                DataType::F16 => all::<$f16>(shape),
                _ => all::<F32>(shape),
            }
        }
    };
}
#[cfg(target_arch = "x86_64")]
use kernels;

kernels!(portable, formats::F16);

impl Kernels {
    /// All that this CPU can run, the fastest last.
    fn available(shape: &Shape) -> Vec<Self> {
        let all = [portable(shape)].into_iter();
        #[cfg(target_arch = "x86_64")]
        let all = all.chain(x86::available(shape));
        all.collect()
    }

    pub(crate) fn best(shape: &Shape) -> Self {
        Self::available(shape).pop().expect("the portable kernels run anywhere")
    }

    /// Adds in `f32`, in order, and rounds once. The sum of no terms is zeros.
    pub(crate) fn sum(self, terms: &[Term<'_>], sum: Target<'_>) {
        // SAFETY: the CPU has its features.
        unsafe { (self.sum)(terms, sum) }
    }

    /// Copies a row to these places among rows of its length.
    pub(crate) fn spread(self, row: Source<'_>, rows: &mut Target<'_>, places: &[usize]) {
        // SAFETY: the CPU has its features.
        unsafe { (self.spread)(row, rows, places) }
    }
}

impl Quantiser {
    /// Writes a row's values, and then its scales. That of a group which is not all finite is NaN.
    pub(crate) fn quantise(self, row: Source<'_>, encoded: Target<'_>) {
        // SAFETY: the CPU has its features.
        unsafe { (self.quantise)(row, encoded, self.group) }
    }

    pub(crate) fn restore(self, encoded: Source<'_>, row: Target<'_>) {
        // SAFETY: the CPU has its features.
        unsafe { (self.restore)(encoded, row, self.group) }
    }
}
