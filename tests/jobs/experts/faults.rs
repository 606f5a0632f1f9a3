//! A rank that dies, stalls or leaves is named by the others.

use std::time::Duration;

use weftlink::{Error, PeerName, Result};

use super::MODES;
use super::case::Case;
use crate::harness::{Fabric, Job, meet_making_progress, side_channel};

const VICTIM: usize = 1;

#[test]
fn the_survivors_of_a_death_between_the_halves_go_on_with_a_new_dispatcher() {
    for (fabric, mode) in
        [Fabric::Shm, Fabric::Tcp].into_iter().flat_map(|it| MODES.map(|m| (it, m)))
    {
        Job::new(3, fabric).killing(Some(VICTIM)).run(|world| {
            let case = Case { mode, ..Case::plain(3, 40, (6, 2000, 2)) };
            let (inputs, mut rows) = (case.inputs(world.rank()), vec![0.0; 240 * 2000]);
            let mut dispatcher = case.config().build::<f32>(&world).unwrap();
            meet_making_progress(&world, "built");
            let mut output = inputs.tokens.clone();
            let mut step = || -> Result<()> {
                dispatcher.dispatch_send(inputs.batch())?;
                if world.rank() == VICTIM {
                    side_channel::kill_this_rank();
                }
                let route = dispatcher.dispatch_receive(&mut rows)?;
                dispatcher.combine(&route, &rows, &mut output)
            };
            assert_fails!(step(), Error::PeerLost { peer: PeerName::Rank(VICTIM), .. });

            let survivors = world.shrink().unwrap();
            let case = Case { mode, ..Case::plain(2, 4, (6, 20, 2)) };
            case.round_trip(&survivors, &mut case.config().build::<f32>(&survivors).unwrap());
        });
    }
}

#[test]
fn a_rank_that_never_dispatches_is_named_at_the_timeout() {
    Job::new(2, Fabric::any()).run(|world| {
        for mode in MODES {
            let case = Case { mode, ..Case::plain(2, 2, (2, 4, 1)) };
            let config = case.config().timeout(Duration::from_millis(100));
            let mut dispatcher = config.build::<f32>(&world).unwrap();
            if world.rank() != VICTIM {
                let result = dispatcher.dispatch(case.inputs(0).batch(), &mut [0.0; 16]);
                assert_fails!(result, Error::Timeout { .. }, "100ms", "rank 1");
            }
            world.barrier().unwrap();
        }
    });
}

#[test]
fn a_dispatcher_that_is_dropped_between_the_halves_fails_the_others() {
    for fabric in [Fabric::Shm, Fabric::Tcp] {
        Job::new(2, fabric).run(|world| {
            for mode in MODES {
                let case = Case { mode, ..Case::plain(2, 4, (2, 4, 2)) };
                let mut dispatcher = case.config().build::<f32>(&world).unwrap();
                let inputs = case.inputs(world.rank());
                if world.rank() == VICTIM {
                    dispatcher.dispatch_send(inputs.batch()).unwrap();
                    continue;
                }
                let result = (0..2).try_for_each(|_| {
                    dispatcher.dispatch(inputs.batch(), &mut [0.0; 64]).map(drop)
                });
                assert_fails!(result, Error::Abandoned { .. }, "rank 1", "between the halves");
            }
            world.barrier().unwrap();
        });
    }
}
