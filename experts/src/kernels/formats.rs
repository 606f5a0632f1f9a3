//! Conversions between `f32` and each type of element. They have no branches, so that they
//! vectorise, and they round to nearest with ties to even.

use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;

use crate::view::{Source, Target};

/// How many elements are converted at a time.
pub(super) const LANES: usize = 32;

pub(super) type Lanes = [f32; LANES];

pub(super) trait Format {
    type Bits: Pod;

    fn widen(bits: [Self::Bits; LANES]) -> Lanes;

    fn narrow(lanes: Lanes) -> [Self::Bits; LANES];

    /// The `count` elements from `first` on, and then zeros.
    #[inline(always)]
    fn load(row: Source<'_>, first: usize, count: usize) -> Lanes {
        let row = row.part(first * size_of::<Self::Bits>(), count * size_of::<Self::Bits>());
        let mut bits = [bytemuck::Zeroable::zeroed(); LANES];
        // A copy of the whole would be taken for one wide integer, which vectorises badly.
        for (lane, bits) in bits.iter_mut().enumerate().take(count) {
            *bits = row.get(lane);
        }
        Self::widen(bits)
    }

    #[inline(always)]
    fn store(lanes: Lanes, row: &mut Target<'_>, first: usize, count: usize) {
        let mut row = row.part(first * size_of::<Self::Bits>(), count * size_of::<Self::Bits>());
        for (lane, &bits) in Self::narrow(lanes).iter().enumerate().take(count) {
            row.set(lane, bits);
        }
    }
}

/// A format that quantised values have.
pub(super) trait Byte: Format<Bits = u8> {
    /// `narrow` takes nothing that rounds to more than this.
    const GREATEST: f32;
}

/// Unlike `array::map`, it is sure to be inlined, and so compiled for the caller's CPU.
#[inline(always)]
pub(super) fn map<A: Copy, B: Pod>(from: [A; LANES], convert: impl Fn(A) -> B) -> [B; LANES] {
    let mut to = [B::zeroed(); LANES];
    for lane in 0..LANES {
        to[lane] = convert(from[lane]);
    }
    to
}

pub(super) struct F32;

impl Format for F32 {
    type Bits = f32;

    #[inline(always)]
    fn widen(bits: Lanes) -> Lanes {
        bits
    }

    #[inline(always)]
    fn narrow(lanes: Lanes) -> Lanes {
        lanes
    }
}

pub(super) struct Bf16;

impl Format for Bf16 {
    type Bits = u16;

    #[inline(always)]
    fn widen(bits: [u16; LANES]) -> Lanes {
        map(bits, |bits| f32::from_bits(u32::from(bits) << 16))
    }

    #[inline(always)]
    fn narrow(lanes: Lanes) -> [u16; LANES] {
        map(lanes, |value| {
            let bits = value.to_bits();
            let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
            (if value.is_nan() { 0x7fc0_0000 } else { rounded } >> 16) as u16
        })
    }
}

pub(super) struct F16;

impl Format for F16 {
    type Bits = half::f16;

    #[inline(always)]
    fn widen(bits: [half::f16; LANES]) -> Lanes {
        let mut lanes = [0.0; LANES];
        bits.convert_to_f32_slice(&mut lanes);
        lanes
    }

    #[inline(always)]
    fn narrow(lanes: Lanes) -> [half::f16; LANES] {
        let mut bits = [half::f16::ZERO; LANES];
        bits.convert_from_f32_slice(&lanes);
        bits
    }
}

pub(super) struct Int8;

impl Byte for Int8 {
    const GREATEST: f32 = 127.0;
}

impl Format for Int8 {
    type Bits = u8;

    #[inline(always)]
    fn widen(bits: [u8; LANES]) -> Lanes {
        map(bits, |bits| f32::from(bits as i8))
    }

    #[inline(always)]
    fn narrow(lanes: Lanes) -> [u8; LANES] {
        /// The last bit of a sum with this is worth 1, and its low byte is the other term.
        const ROUNDER: f32 = (3 << 22) as f32;
        map(lanes, |value| (value + ROUNDER).to_bits() as u8)
    }
}

/// A sign, four bits of exponent and three of mantissa. It has no infinity.
pub(super) struct Fp8;

impl Fp8 {
    const NAN: u32 = 0x7f;
    const DROPPED_BITS: u32 = 20;
    /// The exponents' biases differ by this much, in the place of an 8-bit exponent.
    const REBIAS: u32 = (127 - 7) << 3;
    const LEAST_NORMAL: f32 = 1.0 / 64.0;
    const LEAST: f32 = Self::LEAST_NORMAL / 8.0;
}

impl Byte for Fp8 {
    const GREATEST: f32 = 448.0;
}

impl Format for Fp8 {
    type Bits = u8;

    #[inline(always)]
    fn widen(bits: [u8; LANES]) -> Lanes {
        map(bits, |bits| {
            let (sign, magnitude) = (u32::from(bits & 0x80) << 24, u32::from(bits & 0x7f));
            let normal = (magnitude + Self::REBIAS) << Self::DROPPED_BITS;
            let subnormal = (magnitude as i32 as f32 * Self::LEAST).to_bits();
            let wide = if magnitude < 8 { subnormal } else { normal };
            f32::from_bits(sign | if magnitude == Self::NAN { f32::NAN.to_bits() } else { wide })
        })
    }

    #[inline(always)]
    fn narrow(lanes: Lanes) -> [u8; LANES] {
        /// The last bit of a sum with this is worth the least subnormal.
        const ROUNDER: f32 = Fp8::LEAST * (1 << 23) as f32;
        map(lanes, |value| {
            let (sign, magnitude) = (value.to_bits() >> 24 & 0x80, value.abs());
            let bits = magnitude.to_bits();
            let half = (1 << (Self::DROPPED_BITS - 1)) - 1 + (bits >> Self::DROPPED_BITS & 1);
            let normal = (bits.wrapping_add(half) >> Self::DROPPED_BITS).wrapping_sub(Self::REBIAS);
            let subnormal = (magnitude + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits());
            let narrow = if magnitude < Self::LEAST_NORMAL { subnormal } else { normal };
            (sign | narrow.min(Self::NAN)) as u8
        })
    }
}
