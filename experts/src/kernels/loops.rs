//! The loops over a row, written once for every format and CPU. None fuses a multiplication with an
//! addition, so all CPUs give the same bits.

use super::Term;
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
    for_lanes!(0..sum.len() / size_of::<F::Bits>(), |first, count| {
        let mut total = [0.0; LANES];
        for term in terms {
            let lanes = F::load(term.row, first, count);
            for lane in 0..LANES {
                total[lane] += term.weight * lanes[lane];
            }
        }
        F::store(total, &mut sum, first, count);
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

#[inline(always)]
pub(super) fn spread(row: Source<'_>, rows: &mut Target<'_>, places: &[usize]) {
    for &place in places {
        rows.row(place, row.len()).copy_from(row);
    }
}
