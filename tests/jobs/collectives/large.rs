//! Long messages need little memory beyond their buffers.

use weftlink::{Collective, Communicator, Op, UserOp, bf16};

use crate::harness::{Fabric, Job, is_long_run, named_backend, scaled};

/// The most memory that this process has had at once.
fn peak_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

/// A place above 4 GiB differs from the one that it would be mistaken for.
fn value(rank: usize, index: usize) -> u64 {
    (index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ rank as u64
}

fn check(
    world: &Communicator,
    data: &mut [u64],
    collective: &Collective<u64>,
    due: impl Fn(usize) -> u64,
) {
    println!("{collective:?}");
    data.iter_mut().enumerate().for_each(|(index, it)| *it = value(world.rank(), index));
    world.run(collective, &mut *data).unwrap();
    assert_eq!(data.iter().enumerate().position(|(index, it)| *it != due(index)), None);
}

/// The full run has buffers above 4 GiB, and needs 9 GiB of memory. A backend sees only the slices,
/// so that is not repeated on each.
#[test]
fn scratch_memory_stays_under_64_mib_at_any_size() {
    let is_full = is_long_run() && named_backend().is_none();
    let bytes = if is_full { (4 << 30) + (24 << 10) } else { scaled(160 << 20, 4 << 20) };
    Job::new(2, Fabric::any()).run(|world| {
        let (rank, before) = (world.rank(), peak_bytes());
        let mut data = vec![0u64; bytes / 16 * 2];
        let (data, half) = (&mut data[..], bytes / 16);
        let sum = |index| value(0, index).wrapping_add(value(1, index));
        let add = UserOp::ordered(|left: &[u64], right| {
            left.iter().zip(right).for_each(|(left, right)| *right = left.wrapping_add(*right));
        });
        check(&world, data, &Collective::broadcast(1), |index| value(1, index));
        check(&world, data, &Collective::allreduce(Op::Sum), sum);
        check(&world, data, &Collective::reduce(&add, 1), |index| {
            if rank == 1 { sum(index) } else { value(0, index) }
        });
        check(&world, data, &Collective::exclusive_scan(Op::Sum), |index| value(0, index));
        check(&world, data, &Collective::allgather(), |index| value(index / half, index));
        check(&world, data, &Collective::alltoall(), |index| {
            value(index / half, rank * half + index % half)
        });

        let halves: &mut [bf16] = bytemuck::cast_slice_mut(data);
        halves.fill(bf16::ONE);
        world.run(&Collective::allreduce(Op::Sum).accumulate_in_f32(), &mut *halves).unwrap();
        assert!(halves.iter().all(|sum| sum.to_bits() == bf16::from_f32_const(2.0).to_bits()));

        let beyond_the_buffer = peak_bytes().saturating_sub(before + bytes);
        println!("{beyond_the_buffer} bytes beyond the buffer");
        assert!(beyond_the_buffer < 64 << 20);
    });
}
