//! The same cases, run by offload servers.

use fastrand::Rng;
use weftlink::{Op, UserOp};
use weftlink_collectives::Kind;

use super::operations::check_widened;
use super::{Sweep, kinds, with_each_algorithm};
use crate::harness::{Fabric, is_long_run, scaled};
use crate::offload::Cast;

/// In elements of four bytes: more chunks of a vector than a server has slots.
const MANY_CHUNKS: usize = 600_001;

fn sweep(clients: usize, servers: usize, fabric: Fabric) {
    Cast::new(clients, servers, fabric).run(|client| {
        let world = &client.offload(&client.world).unwrap();
        let mut sweep = Sweep { world, random: Rng::with_seed((10 * clients + servers) as u64) };
        world.barrier().unwrap();
        sweep.small_counts::<u8>();
        sweep.every_root();
        sweep.every_op::<i16>();
        sweep.every_op::<f64>();
        if is_long_run() {
            sweep.every_type_and_op();
        }
        for kind in kinds() {
            let count = scaled(MANY_CHUNKS, 140_001) / kind.blocks_in_size(clients);
            sweep.check::<u32>(kind, count);
            // A varying block that fills its last chunk is followed by an empty one.
            sweep.check::<u8>(kind, 128 << 10);
        }
        check_widened(world, scaled(300_001, 1001));

        let mut greatest = [world.rank() as u64];
        let own = UserOp::commutative(|left: &[u64], right| right[0] = left[0].max(right[0]));
        world.allreduce_in_place(&mut greatest, &own).unwrap();
        world.allreduce_in_place(&mut greatest, Op::Sum).unwrap();
        assert_eq!(greatest, [((clients - 1) * clients) as u64]);
    });
}

#[test]
fn shm() {
    let more: &[_] = if is_long_run() { &[(2, 2), (4, 2), (5, 5), (8, 3)] } else { &[] };
    for &(clients, servers) in [(1, 1), (3, 1)].iter().chain(more) {
        sweep(clients, servers, Fabric::Shm);
    }
}

#[test]
fn tcp() {
    let more: &[_] = if is_long_run() { &[(2, 2), (3, 2), (5, 1)] } else { &[] };
    for &(clients, servers) in [(2, 1)].iter().chain(more) {
        sweep(clients, servers, Fabric::Tcp);
    }
}

#[test]
fn chaos() {
    for seed in 0..if is_long_run() { 8 } else { 1 } {
        sweep(2, 2, Fabric::ChaosShm(seed));
    }
}

#[test]
fn every_algorithm() {
    let more: &[_] = if is_long_run() { &[(4, Fabric::Mixed), (5, Fabric::Tcp)] } else { &[] };
    for &(clients, fabric) in [(3, Fabric::Shm)].iter().chain(more) {
        Cast::new(clients, 1, fabric).run(|client| {
            let mut random = Rng::with_seed(7);
            for &kind in Kind::ALL {
                with_each_algorithm(&client.world, kind, |tuned| {
                    let world = &client.offload(tuned).unwrap();
                    let mut sweep = Sweep { world, random: random.fork() };
                    match kind {
                        Kind::Barrier => world.barrier().unwrap(),
                        _ => sweep.check::<u32>(kind, 150_001 / kind.blocks_in_size(clients)),
                    }
                });
            }
        });
    }
}
