//! Fairness, push-back and shutdown, with a server in this process that the test can hold up.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};

use weftlink::rpc::{Client, Config, Method, Responder, RunOn, Server, Service};

use crate::harness::{ANY_PORT, Fabric, PATIENCE, milliseconds, wait_until};

const STEP: Method<u8, ()> = Method::new("step");
const PARK: Method<(), u8> = Method::new("park");
const PING: Method<(), ()> = Method::new("ping");

struct Rig {
    server: Server,
    clients: [Client; 2],
    /// Each `STEP` says who it is, and then waits to be let go.
    steps: Receiver<u8>,
    go: Sender<()>,
    parked: Receiver<Responder<u8>>,
}

fn rig(fabric: Fabric, run_on: RunOn, config: Config) -> Rig {
    let ((step, steps), (go, gone), (park, parked)) = (channel(), channel(), channel());
    let gone = Arc::new(Mutex::new(gone));
    let service = Service::new()
        .method(STEP, run_on, move |_, who| {
            step.send(who)?;
            Ok(gone.lock().unwrap().recv_timeout(PATIENCE)?)
        })
        .deferred(PARK, move |responder, ()| park.send(responder).unwrap())
        .method(PING, RunOn::Poller, |_, ()| Ok(()));
    let server = fabric.server().rpc_server(ANY_PORT, service, &config.workers(1)).unwrap();
    let clients =
        [(); 2].map(|()| fabric.client().rpc_client(&server.address().to_string()).unwrap());
    Rig { server, clients, steps, go, parked }
}

#[test]
fn a_client_with_one_call_does_not_wait_for_all_of_anothers() {
    Fabric::for_each(|fabric| {
        for run_on in [RunOn::Poller, RunOn::Workers] {
            let Rig { server: _server, clients, steps, go, .. } =
                rig(fabric, run_on, Config::new());
            // Each has a thread, for a fabric may take no more while the server is held up.
            let call = |who: u8, count| {
                let client = clients[usize::from(who)].clone();
                std::thread::spawn(move || {
                    let calls = Vec::from_iter((0..count).map(|_| client.start(STEP, &who)));
                    calls.into_iter().for_each(|call| call.wait().unwrap());
                })
            };
            let many = call(0, 100);
            assert_eq!(steps.recv_timeout(PATIENCE).unwrap(), 0);
            std::thread::sleep(milliseconds(30));
            let one = call(1, 1);
            let is_first_clients = |_: &u32| {
                // The time for the other's call to arrive, on the slowest of backends.
                std::thread::sleep(milliseconds(10));
                go.send(()).unwrap();
                steps.recv_timeout(PATIENCE).unwrap() == 0
            };
            let ahead = (0..100).take_while(is_first_clients).count();
            (0..101).for_each(|_| go.send(()).unwrap());
            assert!(ahead < 50, "{ahead} on {run_on:?}");
            many.join().and(one.join()).unwrap();
        }
    });
}

#[test]
fn a_call_that_is_cancelled_while_it_waits_for_a_worker_never_runs() {
    Fabric::for_each(|fabric| {
        let Rig { server: _server, clients: [client, _], steps, go, .. } =
            rig(fabric, RunOn::Workers, Config::new());
        let [first, second, third] = [1, 2, 3].map(|who| client.start(STEP, &who));
        client.call(PING, &()).unwrap();
        drop(second);
        client.call(PING, &()).unwrap();
        (0..2).for_each(|_| go.send(()).unwrap());
        first.wait().and(third.wait()).unwrap();
        assert_eq!(Vec::from_iter(steps.try_iter()), [1, 3]);
    });
}

#[test]
fn a_full_window_holds_calls_back_and_a_full_server_refuses_them() {
    Fabric::for_each(|fabric| {
        let Rig { server: _server, clients: [greedy, modest], parked, .. } = rig(
            fabric,
            RunOn::Poller,
            Config::new().max_calls_per_client(2).max_calls_per_thread(2),
        );
        let calls = [(); 2].map(|()| greedy.start(PARK, &()));
        let responders = [(); 2].map(|()| parked.recv_timeout(PATIENCE).unwrap());
        let held_back = greedy.with_timeout(milliseconds(30)).call(PING, &());
        assert_fails!(held_back, Timeout, false, "to answer earlier calls");

        let own = modest.start(PARK, &());
        assert_fails!(modest.call(PING, &()), Busy, false, "the server is full");
        let waiting = greedy.start(PING, &());
        parked.recv_timeout(PATIENCE).unwrap().reply(Ok(3));
        responders.into_iter().for_each(|responder| responder.reply(Ok(4)));
        assert_eq!((own.wait().unwrap(), calls.map(|call| call.wait().unwrap())), (3, [4, 4]));
        waiting.wait().unwrap();
    });
}

#[test]
fn a_server_that_shuts_down_answers_its_open_calls_and_takes_no_more() {
    Fabric::for_each(|fabric| {
        let Rig { server, clients: [client, idle], parked, .. } =
            rig(fabric, RunOn::Poller, Config::new());
        let (call, responder) = (client.start(PARK, &()), parked.recv_timeout(PATIENCE).unwrap());
        let shutdown = std::thread::spawn(|| server.shutdown(PATIENCE));
        wait_until(|| client.call(PING, &()).is_err());
        assert_fails!(client.call(PING, &()), ShuttingDown, false);
        assert!(!shutdown.is_finished());
        responder.reply(Ok(9));
        assert_eq!(call.wait().unwrap(), 9);
        assert!(shutdown.join().unwrap());
        assert!(!idle.call(PING, &()).unwrap_err().may_have_run());
    });
}

#[test]
fn a_call_that_outlasts_the_grace_is_cancelled_and_may_have_run() {
    Fabric::for_each(|fabric| {
        let Rig { server, clients: [client, _], parked, .. } =
            rig(fabric, RunOn::Poller, Config::new());
        let (call, responder) = (client.start(PARK, &()), parked.recv_timeout(PATIENCE).unwrap());
        assert!(!responder.is_cancelled() && !server.shutdown(milliseconds(20)));
        assert!(responder.is_cancelled());
        assert_fails!(call.wait(), ConnectionLost, true);
    });
}
