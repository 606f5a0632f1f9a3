//! The NEON kernels.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::scalar::Float;
use super::vector::{self, InstructionSet, Lanes};
use super::{Op, Table, table};

#[inline]
pub(super) fn neon() -> Option<&'static Table> {
    static TABLE: Table = table!(reduce);
    is_aarch64_feature_detected!("neon").then_some(&TABLE)
}

#[target_feature(enable = "neon")]
unsafe fn reduce<T: Lanes, const OP: usize>(
    out: *mut u8,
    left: *const u8,
    right: *const u8,
    bytes: usize,
) {
    // SAFETY: the caller keeps `Kernel`'s rules, and `neon` has checked the feature.
    unsafe { vector::reduce::<Neon, T, OP>(out, left, right, bytes) }
}

struct Neon;

impl InstructionSet for Neon {
    type Halves = [u16; 4];

    #[inline(always)]
    unsafe fn combine_halves(op: Op, left: [u16; 4], right: [u16; 4]) -> [u16; 4] {
        // SAFETY: the caller vouches for NEON, and each pointer is to an array of four.
        unsafe {
            let (left, right) = (widen(vld1_u16(left.as_ptr())), widen(vld1_u16(right.as_ptr())));
            let wide = match op {
                Op::Sum => vaddq_f32(left, right),
                _ => vmulq_f32(left, right),
            };
            let wide = vbslq_f32(vceqq_f32(wide, wide), wide, vdupq_n_f32(f32::QUIET_NAN));
            let mut results = [0; 4];
            vst1_u16(results.as_mut_ptr(), narrow(wide));
            results
        }
    }
}

// Every NEON CPU has these two conversions. Assembly avoids asking for the optional `fp16`
// feature, which the first BlueField and Graviton lack.

#[inline]
#[target_feature(enable = "neon")]
fn widen(halves: uint16x4_t) -> float32x4_t {
    let wide;
    // SAFETY: touches only these registers.
    unsafe {
        asm!(
            "fcvtl {:v}.4s, {:v}.4h",
            lateout(vreg) wide,
            in(vreg) halves,
            options(pure, nomem, nostack),
        );
    }
    wide
}

#[inline]
#[target_feature(enable = "neon")]
fn narrow(wide: float32x4_t) -> uint16x4_t {
    let halves;
    // SAFETY: touches only these registers.
    unsafe {
        asm!(
            "fcvtn {:v}.4h, {:v}.4s",
            lateout(vreg) halves,
            in(vreg) wide,
            options(pure, nomem, nostack),
        );
    }
    halves
}
