//! The AVX2 and AVX-512 kernels.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::formats::{Format, LANES, Lanes};
use super::{Kernels, kernels};
use crate::shape::Shape;

kernels!(avx2, F16c, "avx2", "f16c");
kernels!(avx512, F16Avx512, "avx512f", "avx512bw", "avx512dq", "avx512vl");

pub(super) fn available(shape: &Shape) -> impl Iterator<Item = Kernels> {
    let has_avx2 = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c");
    let has_avx512 = is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl");
    [has_avx2.then(|| avx2(shape)), has_avx512.then(|| avx512(shape))].into_iter().flatten()
}

/// Defines `f16` as one instruction set converts it. Only that set's kernels name the type.
macro_rules! f16_format {
    ($name:ident, $width:literal, $narrow:ty = $to_narrow:ident, $wide:ty = $to_wide:ident) => {
        struct $name;

        impl Format for $name {
            type Bits = u16;

            #[inline(always)]
            fn widen(bits: [u16; LANES]) -> Lanes {
                // SAFETY: the kernel has the features, and any bits are valid in these types.
                unsafe {
                    let narrow = transmute::<[u16; LANES], [$narrow; LANES / $width]>(bits);
                    let mut wide = transmute::<Lanes, [$wide; LANES / $width]>([0.0; LANES]);
                    for part in 0..LANES / $width {
                        wide[part] = $to_wide(narrow[part]);
                    }
                    transmute(wide)
                }
            }

            #[inline(always)]
            fn narrow(lanes: Lanes) -> [u16; LANES] {
                // SAFETY: as in `widen`.
                unsafe {
                    let wide = transmute::<Lanes, [$wide; LANES / $width]>(lanes);
                    let mut narrow =
                        transmute::<[u16; LANES], [$narrow; LANES / $width]>([0; LANES]);
                    for part in 0..LANES / $width {
                        narrow[part] = $to_narrow::<_MM_FROUND_TO_NEAREST_INT>(wide[part]);
                    }
                    transmute(narrow)
                }
            }
        }
    };
}

f16_format!(F16c, 8, __m128i = _mm256_cvtps_ph, __m256 = _mm256_cvtph_ps);
f16_format!(F16Avx512, 16, __m256i = _mm512_cvtps_ph, __m512 = _mm512_cvtph_ps);
