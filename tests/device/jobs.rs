//! The safe calls, with a thread for each rank.

use std::sync::Arc;
use std::time::Duration;

use weftlink::{
    Blocks, Builder, Collective, Communicator, DeviceBuffer, Error, Gpu, Op, Pod, Result, UserOp,
    Vendor, f16,
};

use crate::nic::Nic;
use crate::runtimes::{Turn, fail_copy, open, usable};

pub(crate) const RANKS: usize = 3;

/// Rank 0 gets a CUDA device, and the others ROCm devices.
pub(crate) fn run(backend: &str, body: impl Fn(&Communicator, Gpu) -> Result<()> + Sync) {
    let _turn = Turn::take();
    let root = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let job = Builder::new().size(RANKS).root(root).secret("the secret of these tests");
    let job = job.register(Arc::new(Nic::new(true, true))).backend(usable(backend));
    std::thread::scope(|scope| {
        for (rank, (vendor, ordinal)) in
            [(Vendor::Cuda, 0), (Vendor::Rocm, 0), (Vendor::Rocm, 1)].into_iter().enumerate()
        {
            let (job, body) = (job.clone().rank(rank).timeout(Duration::from_secs(60)), &body);
            scope.spawn(move || body(&job.init().unwrap(), open(vendor, ordinal)).unwrap());
        }
    });
}

pub(crate) fn values(rank: usize, len: usize) -> Vec<i32> {
    (0..len).map(|index| (index % 1009 * 7 + rank * 3) as i32).collect()
}

#[test]
fn messages_puts_and_gets_take_device_memory_in_every_form() {
    for backend in ["shm", "tcp", "nic"] {
        run(backend, |world, gpu| {
            let (rank, len) = (world.rank(), 150_001);
            let (next, last) = ((rank + 1) % RANKS, (rank + RANKS - 1) % RANKS);
            let (ours, theirs) =
                (DeviceBuffer::from_slice(gpu, &values(rank, len))?, values(last, len));
            let fresh = || DeviceBuffer::<i32>::zeroed(gpu, len);

            let request = world.start_recv(fresh()?, last, 0);
            world.send_device(&ours, next, 0)?;
            let (status, buffer) = request.wait();
            assert!(status?.bytes == 4 * len && buffer.to_vec()? == theirs);
            let (request, mut buffer) = (world.start_send(buffer, next, 1), fresh()?);
            world.recv_device(&mut buffer, last, 1)?;
            request.wait().0?;
            assert!(buffer.to_vec()? == values(next, len));
            world.scope(|scope| {
                scope.send_device(ours.slice(5..9), next, 2)?;
                let (status, buffer) = scope.recv_device(&mut buffer, last, 2)?.wait()?;
                assert!(status.source == last && buffer.slice(..4).to_vec()? == theirs[5..9]);
                Ok(())
            })?;

            let (window, half) = (world.window(4 * len)?, len / 2);
            window.put_device(ours.slice(..half), next, 0)?;
            world.scope(|scope| {
                scope.put_device(&window, ours.slice(half..), next, 4 * half)?.wait()
            })?;
            window.flush(next)?;
            world.barrier()?;
            let (front, back) = buffer.slice_mut(..).split_at(half);
            window.get_device(front, rank, 0)?;
            world.scope(|scope| scope.get_device(&window, back, rank, 4 * half).map(drop))?;
            let (result, got) = window.start_get(fresh()?, next, 0).wait();
            result?;
            assert!(buffer.to_vec()? == theirs && got.to_vec()? == values(rank, len));
            world.barrier()
        });
    }
}

/// Runs a collective on the host, and then with each rank's buffers in other places.
fn compare<T: Pod>(
    (world, gpu): (&Communicator, Gpu),
    collective: Collective<T>,
    input: &[T],
    output_len: Option<usize>,
) -> Result<()> {
    let same = |found: &[T], expected: &[T]| {
        let [found, expected] = [found, expected].map(bytemuck::cast_slice::<T, u8>);
        assert!(found == expected, "{collective:?} of {} on rank {}", input.len(), world.rank());
    };
    let mut on_device = DeviceBuffer::from_slice(gpu, input)?;
    let Some(len) = output_len else {
        let mut expected = input.to_vec();
        world.run(&collective, &mut expected)?;
        if world.rank() == 1 {
            let mut on_host = input.to_vec();
            return world.run(&collective, &mut on_host).map(|()| same(&on_host, &expected));
        }
        world.run(&collective, &mut on_device)?;
        same(&on_device.to_vec()?, &expected);
        return Ok(());
    };
    let mut expected = vec![T::zeroed(); len];
    world.run(&collective, (input, &mut expected))?;
    for turn in 0..2 {
        let other_gpu = open(Vendor::Cuda, 2);
        let mut output = DeviceBuffer::zeroed(if turn == 0 { gpu } else { other_gpu }, len)?;
        let mut on_host = vec![T::zeroed(); len];
        match (world.rank() + turn) % RANKS {
            0 => world.run(&collective, (&on_device, &mut output))?,
            1 => world.run(&collective, (input, &mut output))?,
            _ => {
                world.run(&collective, (&on_device.slice(..), &mut on_host))?;
                output.copy_from(&on_host)?;
            }
        }
        same(&output.to_vec()?, &expected);
    }
    Ok(())
}

#[test]
fn every_collective_gives_what_it_gives_on_the_host() {
    for (backend, block) in [("shm", 5), ("shm", 100_003), ("nic", 70_001)] {
        run(backend, |world, gpu| {
            let (at, rank, all) = ((world, gpu), world.rank(), RANKS * block);
            let (one, each) = (values(rank, block), values(rank, all));
            compare(at, Collective::broadcast(2), &each, None)?;
            compare(at, Collective::gather(0), &one, Some(all))?;
            compare(at, Collective::scatter(1), &each, Some(block))?;
            compare(at, Collective::allgather(), &one, Some(all))?;
            compare(at, Collective::reduce(Op::Max, 0), &each, Some(all))?;
            compare(at, Collective::reduce_scatter(Op::Sum), &each, Some(block))?;
            compare(at, Collective::scan(Op::LogicalAnd), &one, Some(block))?;
            compare(at, Collective::exclusive_scan(Op::Sum), &one, Some(block))?;
            let last_wins = UserOp::ordered(|left: &[i32], right: &mut [i32]| {
                right
                    .iter_mut()
                    .zip(left)
                    .filter(|(right, _)| **right % 2 == 0)
                    .for_each(|(right, left)| *right = *left);
            });
            for output in [None, Some(all)] {
                compare(at, Collective::alltoall(), &each, output)?;
                compare(at, Collective::allreduce(Op::Average), &each, output)?;
                compare(at, Collective::allreduce(&last_wins), &each, output)?;
            }
            let halves = Vec::from_iter(each.iter().map(|&value| f16::from_f32(value as f32)));
            compare(
                at,
                Collective::allreduce(Op::Average).accumulate_in_f32(),
                &halves,
                Some(all),
            )?;

            let counts = [block, 0, 2 * block];
            let (blocks, own) = (Blocks::packed(&counts)?, &each[..counts[rank]]);
            compare(at, Collective::gather_varying(&blocks, 0), own, Some(all))?;
            compare(at, Collective::allgather_varying(&blocks), own, Some(all))?;
            compare(at, Collective::scatter_varying(&blocks, 2), &each, Some(own.len()))?;
            compare(
                at,
                Collective::reduce_scatter_varying(Op::Sum, &blocks),
                &each,
                Some(own.len()),
            )?;
            let from_each = Blocks::packed(&[own.len(); RANKS])?;
            compare(
                at,
                Collective::alltoall_varying(&blocks, &from_each),
                &each,
                Some(RANKS * own.len()),
            )
        });
    }
}

#[test]
fn every_form_of_a_collective_takes_device_memory() {
    run("tcp", |world, gpu| {
        let sum = Collective::allreduce(Op::Sum);
        let (result, mut data) =
            world.start(&sum, DeviceBuffer::from_slice(gpu, &[1u32, 2])?).wait();
        result?;
        let scoped =
            world.scope(|scope| Ok(world.start_in(scope, &sum, &mut data)?.wait()?.to_vec()?))?;
        assert_eq!(scoped, [9, 18]);

        let mut persistent =
            world.persistent(&sum, (data, DeviceBuffer::<u32>::zeroed(gpu, 2)?))?;
        assert!(
            matches!(persistent.input_mut(), Err(Error::Argument(_)))
                && persistent.output().is_err()
        );
        for value in [5, 7] {
            persistent.device_input_mut()?.copy_from(&[value; 2])?;
            persistent.start()?;
            persistent.wait()?;
            assert_eq!(persistent.device_output()?.to_vec()?, [3 * value; 2]);
        }
        Ok(())
    });
}

#[test]
fn a_gpu_that_fails_in_a_reduction_fails_every_rank() {
    run("shm", |world, gpu| {
        let mut data = DeviceBuffer::from_slice(gpu, &values(0, 100_000))?;
        world.barrier()?;
        if world.rank() == 0 {
            fail_copy(Vendor::Cuda, 1);
        }
        let error = world.run(&Collective::allreduce(Op::Sum), &mut data).unwrap_err();
        let has_cause = error.to_string().contains("on CUDA device 0: an illegal memory access");
        let is_told = matches!(error, Error::Abandoned { .. });
        assert!(if world.rank() == 0 { has_cause } else { is_told }, "{error}");
        Ok(())
    });
}
