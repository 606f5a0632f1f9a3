//! Conversions of tensors that lie in GPUs.

use weftlink::reshard::{Layout, Mesh, Placement};
use weftlink::{DeviceBuffer, Op};

use crate::jobs::{RANKS, run, values};

#[test]
fn a_conversion_gives_the_same_in_device_memory() {
    use Placement::{Broadcast, Partial, Split};
    for backend in ["shm", "nic"] {
        run(backend, |world, gpu| {
            // Rows that are moved together, and rows so far apart that each is moved alone.
            for (turn, shape) in [[211, 1003], [7, 50_000]].iter().enumerate() {
                for (from, to) in [
                    (Partial(Op::Sum), Split(1)),
                    (Partial(Op::Max), Broadcast),
                    (Split(1), Broadcast),
                    (Split(0), Split(1)),
                    (Split(1), Partial(Op::Min)),
                ] {
                    let [from, to] = [from, to].map(|it| Layout::new(&Mesh::line(0..RANKS), [it]));
                    let input = values(world.rank(), from.shard_len(shape, world.rank())?);
                    let mut expected = vec![0; to.shard_len(shape, world.rank())?];
                    world.reshard(shape, &from, &to, (&input, &mut expected))?;

                    let on_device = DeviceBuffer::from_slice(gpu, &input)?;
                    let mut output = DeviceBuffer::zeroed(gpu, expected.len())?;
                    let mut found = vec![0; expected.len()];
                    let place = (world.rank() + turn) % RANKS;
                    match place {
                        0 => world.reshard(shape, &from, &to, (&on_device, &mut found))?,
                        1 => world.reshard(shape, &from, &to, (&on_device, &mut output))?,
                        _ => world.reshard(shape, &from, &to, (&input, &mut output))?,
                    }
                    let found = if place == 0 { found } else { output.to_vec()? };
                    assert!(found == expected, "{shape:?} from {from} to {to}");
                }
            }
            world.barrier()
        });
    }
}
