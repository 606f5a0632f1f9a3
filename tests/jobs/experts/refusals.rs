//! One rank's mistake gives every rank an error that names it, and never a timeout.

use weftlink::experts::{Batch, Config, Dispatcher, Mode, Quantisation, Route};
use weftlink::{Communicator, Error, PeerName, Result, bf16};

use super::MODES;
use super::case::Case;
use crate::harness::{Fabric, Job};

const CULPRIT: usize = 1;
const TOKENS: [f32; 8] = [1.0; 8];

fn layer(mode: Mode) -> Config {
    Config::new(6, 4, 2).mode(mode).max_tokens(2)
}

/// Every rank of three gets some rows.
fn batch() -> Batch<'static, f32> {
    Batch::new(&TOKENS, &[0, 2, 4, 3], &[1.0; 4])
}

fn dispatch(dispatcher: &mut Dispatcher<f32>) -> Result<Route> {
    dispatcher.dispatch(batch(), &mut [0.0; 48])
}

fn combine(dispatcher: &mut Dispatcher<f32>, route: &Route) -> Result<()> {
    dispatcher.combine(route, &[0.0; 48], &mut [0.0; 8])
}

/// A rank that needs nothing more of the culprit learns in its next call.
fn until_error(dispatcher: &mut Dispatcher<f32>) -> Result<()> {
    loop {
        let route = dispatch(dispatcher)?;
        combine(dispatcher, &route)?;
    }
}

fn on_three_ranks(body: fn(&Communicator)) {
    for fabric in [Fabric::Shm, Fabric::Tcp] {
        Job::new(3, fabric).run(|world| {
            body(&world);
            // The communicator is unharmed.
            let case = Case::plain(3, 2, (6, 4, 2));
            case.round_trip(&world, &mut case.config().build::<f32>(&world).unwrap());
        });
    }
}

#[test]
fn bad_input_fails_the_dispatcher_on_every_rank() {
    type Mistake = fn(&mut Dispatcher<f32>, &Route) -> Result<()>;
    const MISTAKES: [(Mistake, &str); 14] = [
        (
            |it, _| it.dispatch_send(Batch::new(&TOKENS, &[0, 1, 2, 6], &[1.0; 4])),
            "token 1 chooses expert 6, which is out of range: the experts are 0 to 5",
        ),
        (
            |it, _| it.dispatch_send(Batch::new(&TOKENS, &[-2, 1, 2, 3], &[1.0; 4])),
            "token 0 chooses expert -2",
        ),
        (
            |it, _| it.dispatch_send(Batch::new(&[0.0; 12], &[0; 6], &[1.0; 6])),
            "the batch has 3 tokens, but max_tokens is 2; raise that",
        ),
        (
            |it, _| it.dispatch_send(Batch::new(&TOKENS[1..], &[0; 4], &[1.0; 4])),
            "has 7 elements, 4 choices and 4 weights",
        ),
        (|it, _| it.dispatch_send(Batch::new(&TOKENS, &[0; 4], &[1.0; 3])), "and 3 weights"),
        (
            |it, _| it.dispatch(batch(), &mut [0.0; 23]).map(drop),
            "23 elements, but needs 6 rows of 4",
        ),
        (|it, _| it.incoming_rows().map(drop), "no dispatch is under way"),
        (|it, _| it.combine_receive(&mut [0.0; 8]), "no combine is under way"),
        (
            |it, _| it.dispatch_send(batch()).and_then(|()| it.dispatch_send(batch())),
            "a dispatch is",
        ),
        (|it, _| it.dispatch_receive_quantised(&mut [], &mut []).map(drop), "are not quantised"),
        (|it, foreign| combine(it, foreign), "the route is another dispatcher's"),
        (
            |it, _| dispatch(it).and_then(|route| it.combine_send(&route, &TOKENS)),
            "the buffer of results has 8 elements",
        ),
        (
            |it, _| dispatch(it).and_then(|route| it.combine(&route, &[0.0; 24], &mut [0.0; 7])),
            "the output has 7 elements, but needs 2 rows",
        ),
        (
            |it, _| {
                it.abort("out of patience");
                it.is_ready().map(drop)
            },
            "out of patience",
        ),
    ];
    on_three_ranks(|world| {
        let foreign = dispatch(&mut layer(Mode::Throughput).build(world).unwrap()).unwrap();
        for (mode, (mistake, cause)) in MODES.into_iter().flat_map(|it| MISTAKES.map(|m| (it, m))) {
            let mut dispatcher = layer(mode).build(world).unwrap();
            if world.rank() == CULPRIT {
                let result = mistake(&mut dispatcher, &foreign);
                assert_fails!(result, Error::Argument(_) | Error::Length(_), cause);
                assert_fails!(dispatch(&mut dispatcher), _, cause);
            } else {
                let result = until_error(&mut dispatcher);
                assert_fails!(
                    result,
                    Error::Abandoned { peer: PeerName::Rank(CULPRIT), .. },
                    cause
                );
            }
        }
    });
}

#[test]
fn configurations_that_differ_or_make_no_sense_are_refused_on_every_rank() {
    on_three_ranks(|world| {
        let usual = layer(Mode::Throughput);
        let build =
            |odd: &Config| if world.rank() == CULPRIT { odd } else { &usual }.build::<f32>(world);
        for (odd, setting, value) in [
            (Config::new(7, 4, 2).max_tokens(2), "number of experts", "7"),
            (Config::new(6, 5, 2).max_tokens(2), "hidden size", "5"),
            (Config::new(6, 4, 3).max_tokens(2), "top_k", "3"),
            (layer(Mode::LowLatency), "mode", "low latency"),
            (usual.clone().max_tokens(9), "max_tokens", "9"),
            (usual.clone().quantisation(Quantisation::Fp8), "quantisation", "fp8"),
            (usual.clone().experts_per_rank(&[1, 2, 3]), "experts_per_rank", "hash"),
        ] {
            assert_fails!(build(&odd), Error::Mismatch(_), setting, value);
        }
        let other_type = match world.rank() {
            CULPRIT => usual.build::<bf16>(world).map(drop),
            _ => usual.build::<f32>(world).map(drop),
        };
        assert_fails!(other_type, Error::Mismatch(_), "element type", "bf16", "f32");

        for (odd, cause) in [
            (Config::new(0, 4, 2), "the number of experts is 0"),
            (Config::new(6, usize::MAX, 2), "the hidden size is"),
            (Config::new(6, 4, 0), "top_k is 0"),
            (Config::new(6, 4, 2).mode(Mode::LowLatency), "give max_tokens"),
            (usual.clone().max_tokens(usize::MAX), "max_tokens is"),
            (usual.clone().quantisation(Quantisation::Int8).scale_group(0), "scale_group is 0"),
            (usual.clone().experts_per_rank(&[3, 3]), "6 experts on 2 ranks"),
            (usual.clone().experts_per_rank(&[usize::MAX, 3, 4]), "but there are 6 experts"),
        ] {
            match world.rank() {
                CULPRIT => assert_fails!(build(&odd), Error::Argument(_), cause),
                _ => assert_fails!(build(&odd), Error::Mismatch(_), "rank 1 has refused"),
            }
        }
        let huge = Config::new(6, 1 << 24, 2).mode(Mode::LowLatency).max_tokens(1 << 30);
        assert_fails!(huge.build::<f32>(world), Error::System(_), "more memory than this host has");
    });
}

#[test]
fn ranks_that_make_different_calls_are_told_so() {
    on_three_ranks(|world| {
        for (mode, other_route) in MODES.into_iter().flat_map(|it| [(it, false), (it, true)]) {
            let mut dispatcher = layer(mode).build(world).unwrap();
            let routes = [(); 2].map(|()| dispatch(&mut dispatcher).unwrap());
            world.barrier().unwrap();
            let result = match (world.rank(), other_route) {
                (CULPRIT, true) => combine(&mut dispatcher, &routes[1]),
                (CULPRIT, false) => dispatch(&mut dispatcher).map(drop),
                _ => combine(&mut dispatcher, &routes[0]),
            };
            let cause = if other_route { "along the route of call" } else { "in a dispatch" };
            assert_fails!(
                result,
                Error::Mismatch(_) | Error::Abandoned { .. },
                cause,
                "the same calls"
            );
        }
    });
}
