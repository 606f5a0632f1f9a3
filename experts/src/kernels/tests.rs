//! Every set of kernels that this CPU can run, against plain arithmetic.

use half::{bf16, f16};
use weftlink_collectives::DataType;

use super::formats::{Format, Fp8, LANES};
use super::*;
use crate::{Config, Quantisation};

const TYPES: [DataType; 3] = [DataType::F32, DataType::Bf16, DataType::F16];
const WIDTHS: [usize; 7] = [1, 31, 32, 33, 128, 200, 1031];

fn shape(element: DataType, config: Config) -> Shape {
    Shape::new(&config, element, 0, 1).unwrap()
}

fn encode(element: DataType, values: &[f32]) -> Vec<u8> {
    let bytes = |&value: &f32| match element {
        DataType::Bf16 => bf16::from_f32(value).to_ne_bytes().to_vec(),
        DataType::F16 => f16::from_f32(value).to_ne_bytes().to_vec(),
        _ => value.to_ne_bytes().to_vec(),
    };
    values.iter().flat_map(bytes).collect()
}

fn decode(element: DataType, bytes: &[u8]) -> Vec<f32> {
    let value = |bytes: &[u8]| match element {
        DataType::Bf16 => bytemuck::pod_read_unaligned::<bf16>(bytes).to_f32(),
        DataType::F16 => bytemuck::pod_read_unaligned::<f16>(bytes).to_f32(),
        _ => bytemuck::pod_read_unaligned(bytes),
    };
    bytes.chunks(element.size()).map(value).collect()
}

/// From the format's definition.
fn fp8_value(bits: u8) -> f32 {
    let (exponent, mantissa) = (i32::from(bits >> 3 & 15), f32::from(bits & 7) / 8.0);
    let magnitude = match exponent {
        15 if bits & 7 == 7 => f32::NAN,
        0 => mantissa * 2f32.powi(-6),
        _ => (1.0 + mantissa) * 2f32.powi(exponent - 7),
    };
    if bits < 128 { magnitude } else { -magnitude }
}

fn same(found: f32, expected: f32) -> bool {
    found.to_bits() == expected.to_bits() || (found.is_nan() && expected.is_nan())
}

#[test]
fn fp8_holds_its_values_and_rounds_ties_to_even() {
    let narrow = |value: f32| Fp8::narrow([value; LANES])[0];
    for bits in 0..=255 {
        assert!(same(Fp8::widen([bits; LANES])[0], fp8_value(bits)), "{bits:#x}");
    }
    for (bits, sign) in (0..0x7e).flat_map(|bits| [(bits, 1.0), (bits | 0x80, -1.0)]) {
        let middle = (fp8_value(bits) + fp8_value(bits + 1)).abs() / 2.0;
        assert_eq!(narrow(fp8_value(bits)), bits);
        assert_eq!(narrow(sign * middle.next_down()), bits);
        assert_eq!(narrow(sign * middle), bits + bits % 2);
        assert_eq!(narrow(sign * middle.next_up()), bits + 1);
    }
    assert_eq!([448.0, 448f32.next_up(), f32::NAN].map(narrow), [0x7e, 0x7e, 0x7f]);
}

#[test]
fn sums_of_any_bits_are_those_of_scalar_arithmetic() {
    let mut random = fastrand::Rng::with_seed(1);
    for (element, hidden) in TYPES.into_iter().flat_map(|it| WIDTHS.map(|width| (it, width))) {
        for count in [0, 1, 2, 9] {
            let bytes = hidden * element.size();
            let mut row = || Vec::from_iter((0..=bytes).map(|_| random.u8(..)));
            let rows = Vec::from_iter((0..count).map(|_| row()));
            // One byte in, so that nothing is aligned.
            let term =
                |row| Term { row: Source::of(row).part(1, bytes), weight: random.f32() - 0.5 };
            let terms = Vec::from_iter(rows.iter().map(Vec::as_slice).map(term));
            let mut expected = vec![0.0; hidden];
            for (row, term) in rows.iter().zip(&terms) {
                let values = decode(element, &row[1..]);
                expected.iter_mut().zip(values).for_each(|(sum, it)| *sum += term.weight * it);
            }
            let expected = decode(element, &encode(element, &expected));
            for kernels in Kernels::available(&shape(element, Config::new(1, hidden, 1))) {
                let mut sum = vec![0xff; bytes];
                kernels.sum(&terms, Target::of(&mut sum));
                let found = decode(element, &sum);
                assert!(found.iter().zip(&expected).all(|(&a, &b)| same(a, b)), "{element}");
            }
        }
    }
}

#[test]
fn a_row_is_spread_to_its_places_and_no_others() {
    let mut random = fastrand::Rng::with_seed(2);
    for kernels in Kernels::available(&shape(DataType::F32, Config::new(1, 1, 1))) {
        for (width, skew) in (1..200).chain([1024, 4099]).zip((0..70).cycle()) {
            let row = Vec::from_iter((0..width).map(|_| random.u8(1..)));
            let places = Vec::from_iter((0..12).filter(|_| random.bool()));
            let mut rows = vec![0; skew + 12 * width];
            kernels.spread(Source::of(&row), &mut Target::of(&mut rows[skew..]), &places);
            let mut expected = vec![0; rows.len()];
            places
                .iter()
                .for_each(|at| expected[skew + at * width..][..width].copy_from_slice(&row));
            assert!(rows == expected, "{width} bytes");
        }
    }
}

/// What each set of kernels makes of a row, on which they must agree.
fn round_trip(shape: &Shape, row: &[u8]) -> Vec<f32> {
    let mut all = Kernels::available(shape).into_iter().map(|kernels| {
        let (mut encoded, mut restored) = (vec![0; shape.encoded_bytes()], vec![0; row.len()]);
        kernels.quantiser.unwrap().quantise(Source::of(row), Target::of(&mut encoded));
        kernels.quantiser.unwrap().restore(Source::of(&encoded), Target::of(&mut restored));
        decode(shape.element, &restored)
    });
    let first = all.next().unwrap();
    all.for_each(|other| assert!(first.iter().zip(other).all(|(&a, b)| same(a, b))));
    first
}

#[test]
fn a_quantised_value_is_within_half_a_step() {
    let mut random = fastrand::Rng::with_seed(3);
    for (element, hidden) in TYPES.into_iter().flat_map(|it| WIDTHS.map(|width| (it, width))) {
        for (quantisation, group) in [Quantisation::Int8, Quantisation::Fp8]
            .into_iter()
            .flat_map(|it| [1, 40, 128, hidden].map(|group| (it, group)))
        {
            let config = Config::new(1, hidden, 1).quantisation(quantisation).scale_group(group);
            let value = |at: usize| (random.f32() - 0.5) * [1.0, 1e3, 0.0][at / group % 3];
            let row = encode(element, &Vec::from_iter((0..hidden).map(value)));
            let (exact, found) = (decode(element, &row), round_trip(&shape(element, config), &row));
            for (exact, found) in exact.chunks(group).zip(found.chunks(group)) {
                let range = exact.iter().fold(0f32, |range, value| range.max(value.abs()));
                for (exact, found) in exact.iter().zip(found) {
                    let step = match quantisation {
                        Quantisation::Int8 => range / 127.0,
                        Quantisation::Fp8 => (exact.abs() / 8.0).max(range / 448.0 / 512.0),
                    };
                    let rounding = found.abs() / if element == DataType::F32 { 1e6 } else { 256.0 };
                    assert!((found - exact).abs() <= step / 2.0 + rounding, "{found} for {exact}");
                }
            }
        }
    }
}

#[test]
fn a_group_that_is_not_finite_is_restored_as_nan() {
    for quantisation in [Quantisation::Int8, Quantisation::Fp8] {
        let config = Config::new(1, 8, 1).quantisation(quantisation).scale_group(2);
        let row = [1.0, f32::NAN, f32::NEG_INFINITY, 2.0, 1e-44, 0.0, -1e38, 0.0];
        let found = round_trip(&shape(DataType::F32, config), bytemuck::cast_slice(&row));
        assert!(found[..4].iter().all(|value| value.is_nan()), "{found:?}");
        assert!(found[4..6] == [0.0; 2] && (found[6] / row[6] - 1.0).abs() < 1e-6, "{found:?}");
    }
}
