use half::{bf16, f16};

use super::*;

const GUARD: u8 = 0xa5;

/// The vector tables that this CPU can run, best first.
fn vector_tables() -> Vec<(&'static str, &'static Table)> {
    let tables: [(_, Option<_>); _] = [
        #[cfg(target_arch = "x86_64")]
        ("AVX-512", x86::avx512()),
        #[cfg(target_arch = "x86_64")]
        ("AVX2", x86::avx2()),
        #[cfg(target_arch = "aarch64")]
        ("NEON", neon::neon()),
    ];
    tables.into_iter().filter_map(|(name, table)| Some((name, table?))).collect()
}

/// Every kernel for this type and operation, the reference first.
fn kernels(data_type: DataType, op: Op) -> Vec<(&'static str, Kernel)> {
    let tables = [("scalar", &scalar::TABLE)].into_iter().chain(vector_tables());
    tables.map(|(name, table)| (name, table[data_type as usize][op as usize].unwrap())).collect()
}

fn valid_pairs() -> impl Iterator<Item = (DataType, Op)> {
    let pairs = DataType::ALL.iter().flat_map(|&ty| Op::ALL.iter().map(move |&op| (ty, op)));
    let in_table = |&(data_type, op): &(DataType, Op)| {
        let kernels = scalar::TABLE.get(data_type as usize);
        kernels.and_then(|kernels| *kernels.get(op as usize)?).is_some()
    };
    pairs.filter(in_table)
}

fn apply(kernel: Kernel, left: &[u8], right: &[u8]) -> Vec<u8> {
    assert_eq!(left.len(), right.len());
    let mut out = vec![0; left.len()];
    // SAFETY: the three buffers have one length, and `out` is apart from the others.
    unsafe { kernel(out.as_mut_ptr(), left.as_ptr(), right.as_ptr(), out.len()) };
    out
}

/// Checks every kernel, both ways round, at a length that uses every size of block.
#[track_caller]
fn assert_gives<T: Element>(op: Op, left: T, right: T, expected: T) {
    let [left, right, expected] =
        [left, right, expected].map(|x| bytemuck::bytes_of(&x).repeat(127));
    for (name, kernel) in kernels(T::TYPE, op) {
        assert!(apply(kernel, &left, &right) == expected, "{name} {} {op}", T::TYPE);
        assert!(apply(kernel, &right, &left) == expected, "{name} {} {op}, swapped", T::TYPE);
    }
}

/// Bit patterns at the edges of the type, in both signs.
fn extremes(data_type: DataType) -> Vec<u64> {
    let sign = 1 << (8 * data_type.size() - 1);
    let mut values = vec![0, 1, 2, 3, sign / 2, sign - 2, sign - 1];
    let fraction_bits = match data_type {
        DataType::F16 => Some(10),
        DataType::Bf16 => Some(7),
        DataType::F32 => Some(23),
        DataType::F64 => Some(52),
        _ => None,
    };
    if let Some(least_normal) = fraction_bits.map(|bits| 1u64 << bits) {
        let (infinity, one) = (sign - least_normal, sign / 2 - least_normal);
        for edge in [least_normal, one - least_normal, one, infinity, infinity + least_normal / 2] {
            values.extend([edge - 1, edge, edge + 1]);
        }
    }
    values.iter().flat_map(|&value| [value, value | sign]).collect()
}

fn pack(data_type: DataType, values: impl Iterator<Item = u64>) -> Vec<u8> {
    values.flat_map(|value| value.to_le_bytes().into_iter().take(data_type.size())).collect()
}

#[track_caller]
fn assert_match_reference(data_type: DataType, op: Op, left: &[u8], right: &[u8]) {
    let kernels = kernels(data_type, op);
    let expected = apply(kernels[0].1, left, right);
    for (name, kernel) in kernels {
        for actual in [apply(kernel, left, right), apply(kernel, right, left)] {
            let wrong = actual.iter().zip(&expected).position(|(a, b)| a != b);
            assert_eq!(wrong, None, "first wrong byte of {name} {data_type} {op}");
        }
    }
}

#[test]
fn types_and_operations_are_listed_in_order() {
    assert!(Op::ALL.iter().enumerate().all(|(at, &op)| op as usize == at));
    let ops: Vec<_> = Op::ALL.iter().map(Op::to_string).collect();
    assert_eq!(ops[..7].join(" "), "sum product min max bitand bitor bitxor");
    let types: Vec<_> = DataType::ALL.iter().map(|ty| format!("{ty}:{}", ty.size())).collect();
    assert_eq!(
        types[..12].join(" "),
        "i8:1 u8:1 i16:2 u16:2 i32:4 u32:4 i64:8 u64:8 f16:2 bf16:2 f32:4 f64:8"
    );
}

#[test]
fn each_operation_has_a_kernel_for_the_types_that_it_suits() {
    use Op::*;
    for &data_type in DataType::ALL {
        let ops = Op::ALL.iter().copied().filter(|&op| kernel(data_type, op).is_some());
        let expected = match data_type as usize {
            ..8 => &Op::ALL[..=Average as usize],
            8..12 => &[Sum, Product, Min, Max, Average],
            _ => &[MinLocation, MaxLocation],
        };
        assert_eq!(ops.collect::<Vec<_>>(), expected, "{data_type}");
    }
    assert_eq!(valid_pairs().count(), 8 * 10 + 4 * 4);
}

#[test]
fn a_located_value_keeps_the_lowest_location_of_the_winner() {
    let nan = f32::from_bits(0x7fc0_0000);
    for (op, left, right, expected) in [
        (Op::MinLocation, (1.0, 7), (2.0, 3), (1.0, 7)),
        (Op::MaxLocation, (1.0, 7), (2.0, 9), (2.0, 9)),
        (Op::MaxLocation, (2.0, 7), (2.0, 3), (2.0, 3)),
        (Op::MinLocation, (0.0, 1), (-0.0, 2), (-0.0, 2)),
        (Op::MinLocation, (-nan, 5), (-1.0, 2), (nan, 5)),
        (Op::MaxLocation, (-nan, 5), (nan, 6), (nan, 5)),
    ] {
        let [left, right, expected] = [left, right, expected].map(|(value, location)| {
            bytemuck::bytes_of(&Located::<f32> { value, location }).repeat(3)
        });
        let kernel = kernel(DataType::LocatedF32, op).unwrap();
        assert_eq!(apply(kernel, &left, &right), expected);
        assert_eq!(apply(kernel, &right, &left), expected);
    }
}

#[test]
#[cfg(target_arch = "aarch64")]
fn neon_is_chosen() {
    assert!(std::ptr::eq(best_table(), neon::neon().unwrap()));
}

#[test]
#[cfg(target_arch = "x86_64")]
fn the_widest_instruction_set_is_chosen() {
    let expected = if is_x86_feature_detected!("avx512bw") {
        x86::avx512().unwrap()
    } else if is_x86_feature_detected!("avx2") {
        x86::avx2().unwrap()
    } else {
        &scalar::TABLE
    };
    assert!(std::ptr::eq(best_table(), expected));
}

#[test]
fn integers_wrap_and_compare_by_their_signedness() {
    macro_rules! check {
        ($($integer:ty),*) => {$(
            let (min, max) = (<$integer>::MIN, <$integer>::MAX);
            assert_gives(Op::Sum, max, 1, min);
            assert_gives(Op::Product, max, max, 1);
            assert_gives(Op::Product, max, 2, !1);
            assert_gives(Op::Min, min, max, min);
            assert_gives(Op::Max, min, max, max);
            for (op, expected) in [(Op::LogicalAnd, 0), (Op::LogicalOr, 1), (Op::LogicalXor, 1)] {
                assert_gives(op, max, 0, expected);
                assert_gives::<$integer>(op, 0, 0, 0);
            }
            let known = [22, 120, 10, 12, 0b1000, 0b1110, 0b0110, 1, 1, 0];
            for (&op, expected) in Op::ALL.iter().zip(known) {
                assert_gives::<$integer>(op, 0b1100, 0b1010, expected);
            }
        )*};
    }
    check!(i8, u8, i16, u16, i32, u32, i64, u64);
}

#[test]
fn floats_keep_the_documented_rules() {
    macro_rules! check {
        ($($float:ty: $from:expr, $nan:literal;)*) => {$(
            let (value, bits): (fn(f32) -> $float, _) = ($from, <$float>::from_bits);
            let (zero, one, infinity, nan) = (bits(0), value(1.0), <$float>::INFINITY, bits($nan));
            for (&op, expected) in Op::ALL.iter().zip([-0.5, -5.0, -2.5, 2.0]) {
                assert_gives(op, value(2.0), value(-2.5), value(expected));
                for odd_nan in [bits(!0), bits(infinity.to_bits() + 1)] {
                    for other in [one, infinity, -infinity, -nan] {
                        assert_gives(op, odd_nan, other, nan);
                    }
                }
            }
            assert_gives(Op::Min, value(-1.0), value(-2.0), value(-2.0));
            assert_gives(Op::Max, value(-1.0), -infinity, value(-1.0));

            // Ties go to the even neighbour: down, then up.
            let half_step = <$float>::EPSILON * value(0.5);
            assert_gives(Op::Sum, one, half_step, one);
            assert_gives(Op::Sum, bits(one.to_bits() + 1), half_step, bits(one.to_bits() + 2));

            assert_gives(Op::Sum, bits(1), bits(2), bits(3));
            assert_gives(Op::Product, bits(3), value(0.5), bits(2));
            assert_gives(Op::Product, bits(1), value(0.5), zero);
            assert_gives(Op::Max, bits(1), zero, bits(1));

            assert_gives(Op::Sum, <$float>::MAX, <$float>::MAX, infinity);
            assert_gives(Op::Sum, infinity, -infinity, nan);
            assert_gives(Op::Product, infinity, zero, nan);

            assert_gives(Op::Sum, -zero, zero, zero);
            assert_gives(Op::Sum, -zero, -zero, -zero);
            assert_gives(Op::Product, -one, zero, -zero);
            assert_gives(Op::Min, -zero, zero, -zero);
            assert_gives(Op::Max, -zero, zero, zero);
        )*};
    }
    check! {
        f16: f16::from_f32, 0x7e00;
        bf16: bf16::from_f32, 0x7fc0;
        f32: f32::from, 0x7fc0_0000;
        f64: f64::from, 0x7ff8_0000_0000_0000;
    }
}

#[test]
fn every_pair_of_extremes_matches_the_reference() {
    for (data_type, op) in valid_pairs() {
        let values = extremes(data_type);
        let pairs = values.iter().flat_map(|&left| values.iter().map(move |&right| (left, right)));
        let left = pack(data_type, pairs.clone().map(|pair| pair.0));
        assert_match_reference(data_type, op, &left, &pack(data_type, pairs.map(|pair| pair.1)));
    }
}

#[test]
fn every_16_bit_float_matches_the_reference() {
    let mut random = fastrand::Rng::with_seed(16);
    for data_type in [DataType::F16, DataType::Bf16] {
        let all = pack(data_type, 0..1 << 16);
        // Flipping only low bits gives a near neighbour, whose sum has to be rounded.
        for flips in [1 << 11, 1 << 16] {
            let others = pack(data_type, (0..1 << 16).map(|bits| bits ^ random.u64(..flips)));
            for op in [Op::Sum, Op::Product, Op::Min, Op::Max] {
                assert_match_reference(data_type, op, &all, &others);
            }
        }
    }
}

#[test]
fn any_length_alignment_and_aliasing_changes_only_the_output() {
    let mut random = fastrand::Rng::with_seed(2);
    for (data_type, op) in valid_pairs() {
        let (kernels, extremes) = (kernels(data_type, op), extremes(data_type));
        for count in (0..=200 / data_type.size()).chain([255, 256, 257, 1027]) {
            let inputs = [(); 2].map(|()| {
                let value = |_| match random.bool() {
                    true => random.u64(..),
                    false => extremes[random.usize(..extremes.len())],
                };
                pack(data_type, (0..count).map(value))
            });
            let bytes = inputs[0].len();
            let room = bytes + 192;
            let starts = [0, 1, 2].map(|slot| slot * room + 64 + random.usize(..64));
            let mut before = vec![GUARD; 3 * room];
            before[starts[0]..][..bytes].copy_from_slice(&inputs[0]);
            before[starts[1]..][..bytes].copy_from_slice(&inputs[1]);

            for (out, right) in [(2, 1), (0, 1), (1, 1), (0, 0)] {
                let mut expected = before.clone();
                let results = apply(kernels[0].1, &inputs[0], &inputs[right]);
                expected[starts[out]..][..bytes].copy_from_slice(&results);
                for (name, kernel) in &kernels {
                    let mut memory = before.clone();
                    let base = memory.as_mut_ptr();
                    let at = starts.map(|start| base.wrapping_add(start));
                    // SAFETY: each slot holds `bytes` bytes, and slots do not overlap.
                    unsafe { kernel(at[out], at[0], at[right], bytes) };
                    assert!(
                        memory == expected,
                        "{name} {data_type} {op} of {count} into slot {out}"
                    );
                }
            }
        }
    }
}
