//! Traffic, cancellations, timeouts and recoveries without end leave memory and descriptors flat.

use std::time::{Duration, Instant};

use weftlink::{Any, Collective, Communicator, Error, Op};

use super::assert_consists_of;
use crate::common::is_long_run;
use crate::harness::{Fabric, Job, memory_bytes, side_channel};

const SIZE: usize = 3;
/// Enough to fill every pool, and every list of what is remembered.
const WARM_UP_ROUNDS: u64 = 600;

fn round(world: Communicator, number: u64) -> Communicator {
    let next = (world.rank() + 1) % SIZE;
    let len = [8, 3000, 300_000][number as usize % 3];
    let sent = world.start_send(vec![number as u8; len], next, 0);
    let (result, received) = world.start_recv(vec![0u8; len], Any, 0).wait();
    assert!(result.is_ok() && sent.wait().0.is_ok() && received[len - 1] == number as u8);
    assert_fails!(world.start_recv(vec![0u8; len], next, 1).cancel().0, Error::Cancelled(_));
    assert_fails!(
        world.with_timeout(Duration::from_micros(50)).probe(next, 1),
        Error::Timeout { .. }
    );
    if number.is_multiple_of(8) {
        let window = world.window(4096).unwrap();
        window.fetch_add(1, next, 0).unwrap();
        assert_consists_of(&world.split(Some(0), 0).unwrap().unwrap(), &[0, 1, 2]);
    }
    assert_eq!(world.agree(number).unwrap().flags, number);

    let _stranded = world.start_send(vec![0u8; len], next, 2);
    if world.rank() as u64 == number % SIZE as u64 {
        world.abort("it is time").unwrap();
    }
    let (result, _) = world.start(&Collective::allreduce(Op::Sum), vec![0u8; len]).wait();
    assert_fails!(result, Error::Abandoned { .. }, "it is time");
    world.shrink().unwrap()
}

fn footprint() -> (usize, usize) {
    (memory_bytes("RssAnon"), std::fs::read_dir("/proc/self/fd").unwrap().count())
}

#[test]
fn memory_and_descriptors_stay_flat() {
    let length = Duration::from_secs(if is_long_run() { 600 } else { 1 });
    let job = Job::new(SIZE, Fabric::Mixed)
        .variables(|it| drop(it.insert("WEFTLINK_FLIGHT_DIR", "off".into())));
    job.run(|world| {
        let mut world = (0..WARM_UP_ROUNDS).fold(world, round);
        let (began, (memory, descriptors)) = (Instant::now(), footprint());
        let mut rounds = WARM_UP_ROUNDS;
        while world.agree((began.elapsed() < length).into()).unwrap().flags == 1 {
            (world, rounds) = (round(world, rounds), rounds + 1);
        }
        let after = footprint();
        side_channel::note(format_args!(
            "{rounds} rounds: {:?} became {after:?}",
            (memory, descriptors)
        ));
        assert!(
            after.0 < memory + (3 << 20) && after.1 <= descriptors + 1,
            "{memory} and {descriptors} became {after:?}"
        );
    });
}
