//! The AVX2 and AVX-512 kernels.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::scalar::Float;
use super::vector::{self, InstructionSet, Lanes};
use super::{Op, Table, table};

/// Defines `$name()`, which gives an instruction set's table only if the CPU has every feature
/// that it was compiled with.
macro_rules! kernels {
    ($name:ident, $set:ty, $($feature:tt),*) => {
        #[inline]
        pub(super) fn $name() -> Option<&'static Table> {
            $(#[target_feature(enable = $feature)])*
            unsafe fn reduce<T: Lanes, const OP: usize>(
                out: *mut u8,
                left: *const u8,
                right: *const u8,
                bytes: usize,
            ) {
                // SAFETY: the caller keeps `Kernel`'s rules, and the features are checked below.
                unsafe { vector::reduce::<$set, T, OP>(out, left, right, bytes) }
            }
            static TABLE: Table = table!(reduce);
            ($(is_x86_feature_detected!($feature))&&*).then_some(&TABLE)
        }
    };
}

kernels!(avx2, Avx2, "avx2", "f16c");
kernels!(avx512, Avx512, "avx512f", "avx512bw", "avx512dq", "avx512vl");

struct Avx2;

impl InstructionSet for Avx2 {
    type Halves = [u16; 8];

    #[inline(always)]
    unsafe fn combine_halves(op: Op, left: [u16; 8], right: [u16; 8]) -> [u16; 8] {
        // SAFETY: the caller vouches for the features, and any bits are valid in these types.
        unsafe {
            let left = _mm256_cvtph_ps(transmute::<[u16; 8], __m128i>(left));
            let right = _mm256_cvtph_ps(transmute::<[u16; 8], __m128i>(right));
            let wide = match op {
                Op::Sum => _mm256_add_ps(left, right),
                _ => _mm256_mul_ps(left, right),
            };
            let is_nan = _mm256_cmp_ps::<_CMP_UNORD_Q>(wide, wide);
            let wide = _mm256_blendv_ps(wide, _mm256_set1_ps(f32::QUIET_NAN), is_nan);
            transmute(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(wide))
        }
    }
}

struct Avx512;

impl InstructionSet for Avx512 {
    type Halves = [u16; 16];

    #[inline(always)]
    unsafe fn combine_halves(op: Op, left: [u16; 16], right: [u16; 16]) -> [u16; 16] {
        // SAFETY: the caller vouches for the features, and any bits are valid in these types.
        unsafe {
            let left = _mm512_cvtph_ps(transmute::<[u16; 16], __m256i>(left));
            let right = _mm512_cvtph_ps(transmute::<[u16; 16], __m256i>(right));
            let wide = match op {
                Op::Sum => _mm512_add_ps(left, right),
                _ => _mm512_mul_ps(left, right),
            };
            let is_nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(wide, wide);
            let wide = _mm512_mask_blend_ps(is_nan, wide, _mm512_set1_ps(f32::QUIET_NAN));
            transmute(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(wide))
        }
    }
}
