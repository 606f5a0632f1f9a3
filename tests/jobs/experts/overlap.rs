//! What may happen between the halves of a call.

use weftlink::experts::Mode;

use super::MODES;
use super::case::Case;
use crate::harness::{Fabric, Job, side_channel};

/// Each batch is larger than the last, so in the throughput mode the window grows under a combine.
#[test]
fn one_batch_is_combined_while_the_next_is_dispatched() {
    for (size, fabric) in [(3, Fabric::Mixed), (2, Fabric::Tcp)] {
        Job::new(size, fabric).run(|world| {
            for mode in MODES {
                let rank = world.rank();
                let layer = Case { mode, ..Case::plain(size, 40, (7, 50, 3)) };
                let cases = [1, 3, 9, 40].map(|count| Case {
                    seed: count as u64,
                    tokens: vec![count; size],
                    ..layer.clone()
                });
                let mut dispatcher = layer.config().build::<f32>(&world).unwrap();
                dispatcher.dispatch_send(cases[0].inputs(rank).batch()).unwrap();
                let mut earlier = Vec::new();
                for (index, case) in cases.iter().enumerate() {
                    let (route, mut rows) = case.receive(&mut dispatcher, false);
                    case.check_and_compute(rank, &route, &mut rows);
                    dispatcher.combine_send(&route, &rows).unwrap();
                    if let Some(next) = cases.get(index + 1) {
                        dispatcher.dispatch_send(next.inputs(rank).batch()).unwrap();
                    }
                    let mut output = vec![f32::NAN; route.tokens() * case.hidden];
                    // A receive half needs no more of the others than that they are in some call.
                    (rank == 0).then(|| world.barrier().unwrap());
                    dispatcher.combine_receive(&mut output).unwrap();
                    (rank != 0).then(|| world.barrier().unwrap());
                    case.check_output(rank, &output);
                    earlier.push((route, rows, output));
                }
                // As a backward pass does.
                for (route, rows, output) in earlier.iter().rev() {
                    let mut again = vec![f32::NAN; output.len()];
                    dispatcher.combine(route, rows, &mut again).unwrap();
                    assert_eq!(again, *output);
                }
            }
        });
    }
}

/// Rank 0's send halves also return while rank 1 is in no call, so they have no round of counts.
#[test]
fn a_rank_that_is_a_call_ahead_does_not_write_over_what_is_unread() {
    for fabric in [Fabric::Shm, Fabric::Tcp] {
        Job::new(2, fabric).run(|world| {
            let layer = Case { mode: Mode::LowLatency, ..Case::plain(2, 6, (4, 20, 2)) };
            let mut dispatcher = layer.config().build::<f32>(&world).unwrap();
            let (rank, cases) =
                (world.rank(), [1, 2, 3, 4].map(|seed| Case { seed, ..layer.clone() }));
            let take_turn = |call: usize, send: &mut dyn FnMut()| {
                (rank == 1 && call == 0).then(|| side_channel::wait_for("sent 0"));
                send();
                match rank {
                    0 => side_channel::announce(&format!("sent {call}")),
                    _ if call < 7 && call != 3 => {
                        side_channel::wait_for(&format!("sent {}", call + 1))
                    }
                    _ => {}
                }
            };
            let mut dispatched = Vec::new();
            for (call, case) in cases.iter().enumerate() {
                take_turn(call, &mut || {
                    dispatcher.dispatch_send(case.inputs(rank).batch()).unwrap()
                });
                while !dispatcher.is_ready().unwrap() {
                    std::thread::yield_now();
                }
                let (route, mut rows) = case.receive(&mut dispatcher, false);
                case.check_and_compute(rank, &route, &mut rows);
                dispatched.push((route, rows));
            }
            for (call, (case, (route, rows))) in (4..).zip(cases.iter().zip(dispatched)) {
                take_turn(call, &mut || dispatcher.combine_send(&route, &rows).unwrap());
                let mut output = vec![f32::NAN; route.tokens() * case.hidden];
                dispatcher.combine_receive(&mut output).unwrap();
                case.check_output(rank, &output);
            }
        });
    }
}
