//! The loops over a row, written once for every format and CPU. None fuses a multiplication with an
//! addition, so all CPUs give the same bits.

use std::hint::black_box;
use std::ptr::slice_from_raw_parts;

use super::Term;
use super::ahead::{LINE, fetch};
use super::formats::{Byte, Format, LANES, map};
use crate::view::{Source, Target};

/// A group of lesser values is scaled as if it had this one, so that its scale is a normal number.
const LEAST_RANGE: f32 = 1e-30;

/// Runs `$body` on each run of [`LANES`] elements in a range, and then on what is left. In the first
/// the count is a constant.
macro_rules! for_lanes {
    ($range:expr, |$first:ident, $count:ident| $body:block) => {{
        let std::ops::Range { start: mut $first, end } = $range;
        while end - $first >= LANES {
            let $count = LANES;
            $body
            $first += LANES;
        }
        if $first < end {
            let $count = end - $first;
            $body
        }
    }};
}

#[inline(always)]
pub(super) fn sum<F: Format>(terms: &[Term<'_>], mut sum: Target<'_>) {
    assert!(terms.iter().all(|term| term.row.len() == sum.len()));
    for_lanes!(0..sum.len() / size_of::<F::Bits>(), |first, count| {
        let (offset, bytes) = (first * size_of::<F::Bits>(), count * size_of::<F::Bits>());
        let mut total = [0.0; LANES];
        fetch::<true>(sum.as_mut_ptr().wrapping_add(offset), bytes);
        for term in terms {
            let start = term.row.as_ptr().wrapping_add(offset);
            fetch::<false>(start, bytes);
            // SAFETY: these are bytes of the term, which is as long as the sum.
            let lanes =
                F::load(unsafe { Source::from_raw(slice_from_raw_parts(start, bytes)) }, 0, count);
            for lane in 0..LANES {
                total[lane] += term.weight * lanes[lane];
            }
        }
        // Seen together, adding and narrowing are cut into vectors of odd lengths.
        F::store(black_box(total), &mut sum, first, count);
    });
}

#[inline(always)]
pub(super) fn quantise<F: Format, Q: Byte>(row: Source<'_>, mut encoded: Target<'_>, group: usize) {
    let hidden = row.len() / size_of::<F::Bits>();
    for (index, start) in (0..hidden).step_by(group).enumerate() {
        let elements = start..hidden.min(start + group);
        // Compared as bits, so that an infinity or a NaN wins, and shows in the scale.
        let mut greatest = [LEAST_RANGE.to_bits(); LANES];
        for_lanes!(elements.clone(), |first, count| {
            let lanes = F::load(row, first, count);
            for lane in 0..LANES {
                greatest[lane] = greatest[lane].max(lanes[lane].abs().to_bits());
            }
        });
        let range = f32::from_bits(greatest.into_iter().fold(0, u32::max));
        let factor = Q::GREATEST / range;
        for_lanes!(elements, |first, count| {
            let scaled = map(F::load(row, first, count), |value| value * factor);
            Q::store(scaled, &mut encoded, first, count);
        });
        let scale = if range.is_finite() { range / Q::GREATEST } else { f32::NAN };
        encoded.part(hidden + index * size_of::<f32>(), size_of::<f32>()).set(0, scale);
    }
}

#[inline(always)]
pub(super) fn restore<F: Format, Q: Byte>(encoded: Source<'_>, mut row: Target<'_>, group: usize) {
    let hidden = row.len() / size_of::<F::Bits>();
    let scales = encoded.part(hidden, encoded.len() - hidden);
    for (index, start) in (0..hidden).step_by(group).enumerate() {
        let scale: f32 = scales.get(index);
        for_lanes!(start..hidden.min(start + group), |first, count| {
            let values = map(Q::load(encoded, first, count), |value| value * scale);
            F::store(values, &mut row, first, count);
        });
    }
}

/// The copies advance together, so that the row is read once and their misses overlap.
#[inline(always)]
pub(super) fn spread(row: Source<'_>, rows: &mut Target<'_>, places: &[usize]) {
    let (width, lines) = (row.len(), row.len() / LINE);
    for &place in places {
        let rest = row.part(lines * LINE, width % LINE);
        rows.row(place, width).part(lines * LINE, rest.len()).copy_from(rest);
    }
    for index in 0..lines {
        fetch::<false>(row.row(index, LINE).as_ptr(), LINE);
        let line: [u8; LINE] = row.get(index);
        for &place in places {
            let target = rows.as_mut_ptr().wrapping_add(place * width + index * LINE);
            fetch::<true>(target, LINE);
            // SAFETY: it is within a row, which the first loop has checked.
            unsafe { target.cast::<[u8; LINE]>().write_unaligned(line) };
        }
    }
}
